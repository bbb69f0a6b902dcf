// The bodies that the console reads. The Rust types in wire/src/admin describe each field.

type Level = "cluster" | "namespace" | "topic";

interface Identity {
  authentication: boolean;
  role: string | null;
  superuser: boolean;
  cluster: string;
  read_only?: boolean;
  legal_holds?: boolean;
  admin_of: string[];
  grants: Record<string, string[]>;
}

interface SignOn {
  client_id: string;
  audience: string;
  scope: string;
  authorization_endpoint: string | null;
}

interface Tokens {
  access_token: string;
  refresh_token: string | null;
  expires_in: number | null;
}

interface Totals {
  topics: number;
  open_topics: number;
  disk_bytes: number;
  bytes: number;
  backlog_bytes: number;
  bytes_in_per_second: number;
  bytes_out_per_second: number;
}

interface Ranking {
  age_ms: number;
  totals: Totals;
  matches: number;
  rows: (Totals & { name: string; partitions: number })[];
  silent_nodes: number;
}

interface Retention {
  time_ms: number | null;
  size_bytes: number | null;
  hard: boolean;
}

interface Quota {
  size_bytes: number | null;
  age_ms: number | null;
  action: string;
}

interface Policies {
  retention?: Retention;
  message_ttl_ms?: number;
  size_quota?: Quota;
  age_quota?: Quota;
  subscription_expiry_ms?: number;
  deletion_paused?: boolean;
  undo_window_ms?: number;
}

interface AppliedPolicies {
  values: Policies;
  sources: Record<string, Level | undefined>;
  retention_cap?: Retention;
  tenant_cap?: Retention;
  legal_holds?: string[];
  version: number;
}

type PolicyChange = { set: Record<string, unknown> & { size_quota?: Quota } } | { remove: string };

interface Hold {
  reason: string;
  name: string | null;
  messages: number;
  bytes: number;
  releases_at: number | null;
  detail: string;
  command: string | null;
  in_view?: boolean;
}

interface TopicPreview {
  topic: string;
  messages: number;
  bytes: number;
  limit: string | null;
  overridden: boolean;
  subscriptions: { name: string; messages: number; bytes: number; cause: string }[];
  compacted?: { messages: number; bytes: number; kept_messages: number; kept_bytes: number };
  deleted_subscriptions?: string[];
  aborted_transactions?: string[];
  deletes_topic?: boolean;
  producer_refusal?: string;
  stopped_producers?: string[];
  on_resume?: TopicPreview;
  undo_window_ms?: number;
  erased_messages?: number;
  erased_bytes?: number;
  erases_topic?: boolean;
  legal_holds?: string[];
  on_release?: TopicPreview;
}

interface Preview {
  /** Only in the dry run of an erasure. */
  erased?: number;
  messages: number;
  bytes: number;
  topics: TopicPreview[];
}

interface CursorPlace {
  name: string;
  is_reader: boolean;
  is_replicator: boolean;
  is_replicated: boolean;
  is_connected: boolean;
  at: number;
  unacked_messages: number;
  passed_messages: number;
}

interface SegmentRun {
  first_id: number;
  count: number;
  from: number;
  to: number;
  messages: number;
  is_open: boolean;
  is_offloaded: boolean;
  bookies: string[];
}

interface Layout {
  explanation: {
    topic: string;
    now: number;
    messages: number;
    bytes: number;
    policies: AppliedPolicies;
    marks: { fence: { position: string; messages: number } | null; end: { time: number } | null };
    held_by: Hold[];
  };
  partitions: number;
  reclaimed: number;
  fence: number;
  end: number;
  samples: [sequence: number, time: number, place: number][];
  segments: SegmentRun[];
  cursors: CursorPlace[];
  cursor_count: number;
  acknowledged: number;
  proposal: { preview: TopicPreview; fence: number; moves: { name: string; to: number; cause: string }[] } | null;
}

interface Deletion {
  first: string;
  last: string;
  messages: number;
  bytes: number;
  cause: string;
  hidden_at: number;
  role?: string | null;
  holders: {
    bookie: string;
    confirmed_at: number | null;
    is_assumed: boolean;
    keeps_copy?: boolean;
    may_keep_copy?: boolean;
  }[];
}

interface Trouble {
  under_replicated_segments: number;
  under_replicated_bytes: number;
  endangered_segments: number;
  overdue_segments: number;
  overdue_bytes: number;
}

interface ClusterStatus {
  brokers: {
    id: string;
    version: string;
    is_draining: boolean;
    doubts_clock: boolean;
    is_unresponsive?: boolean;
    bundles: number;
    topics: number;
    load: { bytes_per_second: number };
  }[];
  absent_brokers: string[];
  bookies: {
    id: string;
    address: string;
    rack: string;
    state: string;
    is_up: boolean;
    segments: number;
    bytes: number;
    free_bytes: number;
    full_in_seconds: number | null;
    is_filling: boolean;
    orphan_bytes: number;
  }[];
  segments: number;
  trouble: Trouble;
  troubled_topics: { topic: string; trouble: Trouble }[];
  pending_moves: number;
  is_deletion_paused: boolean;
  deletion_barred_by: string | null;
}

interface LegalHold {
  name: string;
  scope: { tenant: string } | { namespace: string } | { topic: string };
  reason: string;
  role: string | null;
  placed_at: number;
  unconfirmed?: string[];
}

interface ErasedIn {
  topic: string;
  messages: number;
  opaque_batches: number;
}

interface ErasureReceipt {
  id: string;
  scope: string;
  keys: number;
  message_ids: string[];
  role: string | null;
  ordered_in: string | null;
  ordered_at: number;
  hidden_at: number | null;
  ended_at: number | null;
  state: string;
  problem: string | null;
  messages: number;
  topics: ErasedIn[];
  holders: { kind: string; name: string; confirmed_at: number | null; problem: string | null }[];
  out_of_reach: string[];
}

interface ErasurePage {
  receipts: ErasureReceipt[];
  next: string | null;
}

interface Deleted {
  id: number;
  name: string;
  is_namespace: boolean;
  partitions: number;
  messages: number;
  bytes: number;
  deleted_at: number;
  role: string | null;
  until: number;
  legal_holds?: string[];
  undeleting_as?: string;
}

interface Recovered {
  topics: string[];
  messages: number;
  bytes: number;
}

interface TenantLimits {
  storage_budget_bytes?: number;
  max_retention?: Retention;
}

interface TenantUsage extends TenantLimits {
  bytes: number;
  hidden_bytes: number;
  namespaces: Record<string, number>;
}

interface AuditRecord {
  number: number | null;
  time: number;
  action: string;
  scope: string;
  role: string | null;
  detail: string;
  messages: number;
  bytes: number;
}

interface AuditVerdict {
  records: number;
  first: number | null;
  last: number | null;
  last_hash: string | null;
  faults: string[];
}

interface BackupStatus {
  interval_ms: number | null;
  backups: { name: string; taken_at: number; bytes: number }[];
  error: string | null;
}

interface SubscriptionStats {
  type: string;
  durable: boolean;
  lagSeconds: number | null;
  backlogMessages: number;
  totalMsgExpired: number;
  totalMsgEvicted: number;
  totalMsgSkipped: number;
  consumers: {
    consumerName: string;
    address: string;
    clientVersion: string;
    unackedMessages: number;
    lastAckedTimestamp: number;
    blockedConsumerOnUnackedMsgs: boolean;
  }[];
}

interface TopicStats {
  storageSize: number;
  storageMessages: number;
  backlogSize: number;
  msgThroughputIn: number;
  msgThroughputOut: number;
  publishers: { producerName: string; accessMode: string; address: string; clientVersion: string }[];
  subscriptions: Record<string, SubscriptionStats>;
  partitions?: Record<string, TopicStats>;
}

interface FoundMessage {
  topic: string;
  id: string;
  producer: string;
  publish_time: number;
  stored_time: number;
  event_time?: number;
  deliver_at?: number;
  key: string | null;
  properties: Record<string, string>;
  schema_version?: number;
  size: number;
  payload?: string;
  payload_hex?: string;
  decoded?: string;
  is_null?: boolean;
  is_cut?: boolean;
  unreadable?: string;
  delivery?: { state: string; consumer: string | null; address: string | null; redeliveries: number; age_ms: number };
}

interface SearchPage {
  messages: FoundMessage[];
  next: string | null;
  progress: number;
  unsearched: { encrypted: number; unreadable: number; held_back: number };
}

/** How many dead letters have gone to each topic, and how many stay for each reason. */
interface Replayed {
  sent: Map<string, number>;
  left: Map<string, number>;
}

/** What a page is given. The signal ends when the page is left. */
interface Visit {
  who: Identity;
  signal: AbortSignal;
}

type Child = Node | string | false | null | undefined | Child[];
