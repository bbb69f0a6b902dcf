//! This crate's keys in metadata. `docs/formats.md` has the whole map.

pub use geminga_bookie::records::{
    HIDDEN, HOLDS, REBUILDING_KEY, hidden_key, holds_prefix, log_prefix, segments_prefix,
};
pub(crate) use geminga_bookie::records::{epoch_key, fence_key};
use geminga_wire::clock::Millis;
use geminga_wire::{NamespaceName, TopicName};

pub const POLICIES: &str = "/policies/";
/// Then `tenant/namespace`. A namespace exists as long as its record does.
pub const NAMESPACE_POLICIES: &str = "/policies/namespaces/";
/// Then `tenant/namespace/topic`. Once made, a record stays as long as its topic, so "absent" is a sound guard.
/// Partitions share their topic's record.
pub const TOPIC_POLICIES: &str = "/policies/topics/";
/// The last trusted time.
pub(crate) const CLOCK_KEY: &str = "/clock";
/// It is there from a restore until every forgotten log has been seen to, and is true once holds have been recalled.
pub const SEARCH_KEY: &str = "/forgotten-logs";
/// The id in the name of the marker, an object by which every broker knows the cluster's store.
pub(crate) const MARKER_KEY: &str = "/offload-store";
/// Then `tenant/namespace/topic`: a `TopicRecord`.
pub const TOPICS: &str = "/topics/";
/// Then a log's id: a `LogRef` for each log that an owner has open, or had when it died.
pub const ACTIVE: &str = "/active/";
/// Then a time and a log's id: a `LogRef` for a closed log that has work to do at that time.
pub const DUE: &str = "/due/";
/// Then a log's id: a `LogRef` for a log that is no topic's, and whose bytes are not all gone.
pub const PENDING_DELETIONS: &str = "/doomed/";
/// Then a namespace, a partitioned topic, or nothing for the whole cluster. All its topics are to be made due.
pub const WALKS: &str = "/walks/";
/// Then a topic's path and a line break: the index of its schemas, with each version under it.
pub const SCHEMAS: &str = "/schemas/";
pub const ANNOTATIONS: &str = "/annotations/";

/// Then `tenant/namespace/` and an id: a `Tombstone`.
pub const TOMBSTONES: &str = "/deleted/";
/// Then a tombstone's id: the policies, annotations and schemas that come back with it.
pub const KEPT: &str = "/kept/";
/// Then the id of a log that has no name yet: nothing, under the lease of the broker that is filling it.
pub const DRAFTS: &str = "/drafts/";
/// Then a tenant and a log's id: the bytes that the log counts for. Only tenants with a budget have any.
pub(crate) const USAGE: &str = "/usage/";
/// Then a time and a token: a record on its way to the audit log.
pub const AUDIT_QUEUE: &str = "/audit/queue/";
/// Then an hour, a log's id, a policy and a sequence number: deletions that go to the audit log once that hour is over.
pub const AUDIT_HOURLY: &str = "/audit/hourly/";
/// The audit log's latest record.
pub const AUDIT_HEAD_KEY: &str = "/audit/head";

/// Then a number: a `TransactionRecord`, until all its topics have stored its outcome.
pub const TRANSACTIONS: &str = "/transactions/";
/// Then the high bits of their numbers, and a page's name: how some transactions have ended.
pub(crate) const TRANSACTION_OUTCOMES: &str = "/transaction-outcomes/";
/// Then a time and a number: the key of such a page, which is removed at that time.
pub(crate) const OUTCOME_EXPIRIES: &str = "/transaction-expiries/";

pub fn transaction_key(number: u64) -> String {
    format!("{TRANSACTIONS}{number:016x}")
}

/// What a log knows of transactions as of one of its entries.
pub(crate) fn checkpoint_key(log: u64) -> String {
    log_prefix(log) + "transactions/checkpoint"
}

/// Then a last and a first sequence number: a page of aborted spans.
pub(crate) fn aborted_prefix(log: u64) -> String {
    log_prefix(log) + "transactions/aborted/"
}

/// Then a transaction's number: what it acknowledges in this log if it commits.
pub(crate) fn pending_acks_prefix(log: u64) -> String {
    log_prefix(log) + "transactions/acks/"
}

pub fn tenant_limits_key(tenant: &str) -> String {
    format!("{POLICIES}tenants/{tenant}")
}

pub fn tombstones_prefix(namespace: &NamespaceName) -> String {
    format!("{TOMBSTONES}{namespace}/")
}

pub fn tombstone_key(namespace: &NamespaceName, id: u64) -> String {
    format!("{}{id:016x}", tombstones_prefix(namespace))
}

pub fn kept_prefix(tombstone: u64) -> String {
    format!("{KEPT}{tombstone:016x}/")
}

pub(crate) fn usage_key(tenant: &str, log: u64) -> String {
    format!("{USAGE}{tenant}/{log:016x}")
}

pub(crate) fn draft_key(log: u64) -> String {
    format!("{DRAFTS}{log:016x}")
}

/// When each stretch between the log's floor and its fence was hidden.
pub(crate) fn undo_key(log: u64) -> String {
    log_prefix(log) + "undo"
}

pub fn topic_key(topic: &TopicName) -> String {
    format!("{TOPICS}{}", topic.path())
}

pub fn topics_prefix(namespace: &NamespaceName) -> String {
    format!("{TOPICS}{namespace}/")
}

pub fn schemas_prefix(topic: &TopicName) -> String {
    format!("{SCHEMAS}{}\n", topic.path())
}

pub fn due_key(time: Millis, log: u64) -> String {
    format!("{DUE}{time:020}/{log:016x}")
}

/// A namespace's properties and permissions are at this very key, and its topics' under it.
pub fn annotations_prefix(namespace: &NamespaceName) -> String {
    format!("{ANNOTATIONS}{namespace}/")
}

pub fn annotations_key(topic: &TopicName) -> String {
    format!("{}{}/{}", annotations_prefix(topic.namespace()), topic.domain(), topic.local())
}

pub(crate) fn active_key(log: u64) -> String {
    format!("{ACTIVE}{log:016x}")
}

pub fn pending_deletion_key(log: u64) -> String {
    format!("{PENDING_DELETIONS}{log:016x}")
}

pub(crate) fn end_key(log: u64) -> String {
    log_prefix(log) + "end"
}

/// Then an erasure's id: its job, until it has ended.
pub const JOBS: &str = "/erasures/jobs/";

pub fn job_key(erasure: u64) -> String {
    format!("{JOBS}{erasure:016x}")
}

/// The key of its latest order to erase messages. Each new one is guarded by it, so their numbers rise.
pub(crate) fn latest_order_key(log: u64) -> String {
    log_prefix(log) + "erasure"
}

pub(crate) fn state_key(log: u64) -> String {
    log_prefix(log) + "state"
}

/// Then the id of a compacted view that is in use, or being built, or was left behind by a crash.
pub(crate) fn views_prefix(log: u64) -> String {
    log_prefix(log) + "views/"
}

pub(crate) fn cursors_prefix(log: u64) -> String {
    log_prefix(log) + "cursors/"
}

/// Written by each deletion of a cursor, with the owner's claim. Its revision guards each creation of one.
pub(crate) fn cursor_list_key(log: u64) -> String {
    log_prefix(log) + "roster"
}

/// No name holds a line break, so one name is never a prefix of another's pages.
pub(crate) fn pages_prefix(log: u64, cursor: &str) -> String {
    format!("{}pages/{cursor}\n", log_prefix(log))
}

pub(crate) fn view_key(log: u64, view: u64) -> String {
    format!("{}{view:016x}", views_prefix(log))
}

/// Then a time and a log's id: the key of a deleted topic's history, which goes at that time.
pub(crate) const EXPIRING: &str = "/expiring-history/";

pub(crate) fn history_prefix(topic: &TopicName) -> String {
    format!("/history/{}\n", topic.path())
}

pub(crate) fn history_key(topic: &TopicName, log: u64) -> String {
    format!("{}{log:016x}", history_prefix(topic))
}
