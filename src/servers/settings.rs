//! The servers' settings. Each is a flag, a `GEMINGA_*` variable and a key of the config file.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::Args;
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use geminga_bookie::BookieConfig;
use geminga_bookie::store::{Fsync, Identity};
use geminga_broker::{BackupConfig, BrokerConfig};
use geminga_ledger::offload::{self, OffloadConfig};
use geminga_ledger::{Allowances, LedgerConfig};
use geminga_wire::clock::{Millis, SystemClock};
use geminga_wire::cluster::certificates::Certificates;
use geminga_wire::cluster::{ClusterTransport, Runner};
use geminga_wire::memory::{self, Memory};
use geminga_wire::transport::{TcpDialer, join_address};
use geminga_wire::units::{DAY, GIB, HOUR, KIB, MIB, SECOND, format_size};

use super::logs::LogFormat;
use super::serving::Listeners;
use crate::cli::values::{size, span};

fn choice<T: Clone + Send + Sync + 'static>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name)).try_map(|given| {
        choices.iter().find(|(name, _)| *name == given).map(|(_, value)| value.clone()).ok_or("it is not a choice")
    })
}

pub fn plain_name(text: &str) -> Result<String, &'static str> {
    geminga_wire::check_tenant_name(text)
        .map(|()| text.into())
        .map_err(|_| "use 1 to 255 letters, digits and - _ = : .")
}

/// As a browser writes it.
fn origin(text: &str) -> Result<String, &'static str> {
    let is_site = |url: &url::Url| matches!(url.scheme(), "http" | "https") && url.path() == "/" && !text.contains('*');
    let url = text
        .parse()
        .ok()
        .filter(is_site)
        .ok_or("write http://HOST[:PORT] or https://HOST[:PORT], with no * or path")?;
    Ok(url.origin().ascii_serialization())
}

#[derive(Args)]
pub struct Process {
    /// A TOML file whose keys are these flags' names; flags and variables override it
    #[arg(long, env = "GEMINGA_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address to listen on
    #[arg(long, env = "GEMINGA_BIND", value_name = "IP", default_value = "127.0.0.1")]
    pub bind: IpAddr,
    /// The host that others are told to dial [default: the address listened on]
    #[arg(long, env = "GEMINGA_ADVERTISED_ADDRESS", value_name = "HOST", value_parser = plain_name)]
    advertised_address: Option<String>,
    /// Allow settings that can lose receipted messages
    #[arg(long, env = "GEMINGA_UNSAFE_DEV", value_parser = BoolishValueParser::new())]
    pub unsafe_dev: bool,
    /// The memory that the process keeps within [default: 2G, or half of the machine's or container's if that is less]
    #[arg(long, env = "GEMINGA_MEMORY_LIMIT", value_name = "SIZE", value_parser = size(memory::LIMIT_MIN as u64..=1 << 40))]
    memory_limit: Option<u64>,
    /// error, warn, info, debug or trace
    #[arg(long, env = "GEMINGA_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
    /// How the log is written
    #[arg(long, env = "GEMINGA_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

impl Process {
    pub fn memory_limit(&self) -> usize {
        self.memory_limit.map_or_else(super::memory::default_limit, |limit| limit as usize)
    }

    pub fn socket(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.bind, port)
    }

    pub fn host(&self) -> String {
        self.advertised_address
            .clone()
            .unwrap_or_else(|| if self.bind.is_unspecified() { "localhost".into() } else { self.bind.to_string() })
    }

    pub fn advertised(&self, port: u16) -> String {
        join_address(&self.host(), port)
    }

    /// Other machines cannot dial "every address".
    pub fn check_reachable(&self) -> anyhow::Result<()> {
        if self.bind.is_unspecified() && self.advertised_address.is_none() {
            bail!("--bind {} needs --advertised-address HOST, the name by which other nodes reach this one", self.bind);
        }
        Ok(())
    }

    pub fn check_durable(&self, directory: &Path, fsync: Fsync) -> anyhow::Result<()> {
        if fsync == Fsync::Never && !self.unsafe_dev {
            bail!("--fsync never loses receipted messages in a power cut; use always or everysec, or add --unsafe-dev");
        }
        if geminga_bookie::disk::is_in_memory(directory) && !self.unsafe_dev {
            bail!(
                "the data directory {} is in memory, and a reboot empties it; choose one on a disk, or add --unsafe-dev",
                directory.display()
            );
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Transport {
    /// What carries traffic between nodes, the same on all of them
    #[arg(long, env = "GEMINGA_CLUSTER_TRANSPORT", value_name = "KIND", default_value = "tls")]
    #[arg(value_parser = choice(&[("tls", ClusterTransport::Tls), ("quic", ClusterTransport::Quic)]))]
    pub cluster_transport: ClusterTransport,
}

#[derive(Args)]
#[command(next_help_heading = "Storage")]
pub struct Storage {
    /// When messages are synced to disk; only `always` does so before their receipt
    #[arg(long, env = "GEMINGA_FSYNC", value_name = "WHEN", default_value = "always")]
    #[arg(value_parser = choice(&[("always", Fsync::Always), ("everysec", Fsync::EverySecond), ("never", Fsync::Never)]))]
    pub fsync: Fsync,
    /// The most that a bookie's files may take, reserve included [default: the whole disk]
    #[arg(long, env = "GEMINGA_DISK_LIMIT", value_name = "SIZE", value_parser = size(16 * MIB..=1 << 60))]
    pub disk_limit: Option<u64>,
    /// The free space at which appends stop [default: 5% of the disk, from 8M to 1G]
    #[arg(long, env = "GEMINGA_DISK_RESERVE", value_name = "SIZE", value_parser = size(MIB..=1 << 60))]
    disk_reserve: Option<u64>,
    /// The rack or zone, which a segment's copies are spread over [default: none]
    #[arg(long, env = "GEMINGA_RACK", value_name = "NAME", value_parser = plain_name)]
    rack: Option<String>,
    /// How often every stored message is read and checked
    #[arg(long, env = "GEMINGA_SCRUB_INTERVAL", value_name = "TIME", default_value = "7d", value_parser = span(SECOND..=365 * DAY))]
    scrub_interval: Millis,
    /// How much that reads a second
    #[arg(long, env = "GEMINGA_SCRUB_RATE", value_name = "SIZE", default_value = "16M", value_parser = size(KIB..=1 << 40))]
    scrub_rate: u64,
}

impl Storage {
    pub fn bookie_config(
        &self,
        process: &Process,
        cluster_id: &str,
        bookie_id: String,
        address: String,
    ) -> BookieConfig {
        BookieConfig {
            identity: Identity { cluster_id: cluster_id.into(), bookie_id, instance: fastrand::u64(..) },
            address,
            rack: self.rack.clone().unwrap_or_default(),
            scrub_interval: Duration::from_millis(self.scrub_interval),
            scrub_rate: self.scrub_rate,
            fsync: self.fsync,
            reserve_bytes: self.disk_reserve,
            memory_bytes: process.memory_limit() as u64,
            is_unsafe: process.unsafe_dev,
            is_alone: false,
            is_dry_run: false,
            runner: Runner::Threads,
            clock: Arc::new(SystemClock),
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Broker")]
pub struct Serving {
    /// The port for clients: TCP, and QUIC over UDP
    #[arg(long, env = "GEMINGA_PORT", default_value_t = 6650)]
    pub port: u16,
    /// The port for the admin API and metrics, over HTTP and HTTPS
    #[arg(long, env = "GEMINGA_HTTP_PORT", value_name = "PORT", default_value_t = 8080)]
    pub http_port: u16,
    /// The port for clients over TLS [default: a free one, which is kept; for `broker`, the next after --port]
    #[arg(long, env = "GEMINGA_TLS_PORT", value_name = "PORT")]
    pub tls_port: Option<u16>,
    /// The PEM certificate chain that clients are shown [default: the cluster's own]
    #[arg(long, env = "GEMINGA_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, env = "GEMINGA_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve nothing in plain text but the health probes
    #[arg(long, env = "GEMINGA_TLS_ONLY", value_parser = BoolishValueParser::new())]
    pub tls_only: bool,
    /// Have clients stay on the address that they dialled, such as a load balancer's; brokers relay to each other
    #[arg(long, env = "GEMINGA_SINGLE_ADDRESS", value_parser = BoolishValueParser::new())]
    single_address: bool,
    /// The cluster's name in the admin API and metrics, by which other clusters know it too
    #[arg(long, env = "GEMINGA_CLUSTER_NAME", value_name = "NAME", default_value = "standalone", value_parser = plain_name)]
    cluster_name: String,
    /// The size at which a segment is sealed
    #[arg(long, env = "GEMINGA_SEGMENT_SIZE", value_name = "SIZE", default_value = "256M", value_parser = size(KIB..=16 * GIB))]
    segment_size: u64,
    /// The age at which a segment is sealed
    #[arg(long, env = "GEMINGA_SEGMENT_AGE", value_name = "TIME", default_value = "1h", value_parser = span(100..=30 * DAY))]
    segment_age: Millis,
    /// How long unreadable data stays on disk
    #[arg(long, env = "GEMINGA_DELETE_DELAY", value_name = "TIME", default_value = "0", value_parser = span(0..=365 * DAY))]
    delete_delay: Millis,
    /// The largest message or batch
    #[arg(long, env = "GEMINGA_MAX_MESSAGE_SIZE", value_name = "SIZE", default_value = "5M", value_parser = size(KIB..=32 * MIB))]
    max_message_size: u64,
    /// The memory for recent entries that consumers have not yet been sent [default: 1/16 of --memory-limit, up to 64M]
    #[arg(long, env = "GEMINGA_CACHE_SIZE", value_name = "SIZE", value_parser = size(0..=1 << 40))]
    cache_size: Option<u64>,
    /// The most connections of clients [default: as many as --memory-limit and the limit on open files allow]
    #[arg(long, env = "GEMINGA_MAX_CONNECTIONS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: Option<u32>,
    /// How long messages stay where no retention is set
    #[arg(long, env = "GEMINGA_GRACE_TIME", value_name = "TIME", default_value = "10m", value_parser = span(0..=365 * DAY))]
    grace_time: Millis,
    /// How much of a topic stays where no retention is set
    #[arg(long, env = "GEMINGA_GRACE_SIZE", value_name = "SIZE", default_value = "256M", value_parser = size(0..=1 << 50))]
    grace_size: u64,
    /// Up to what age a connected reader holds the entries that it has not read
    #[arg(long, env = "GEMINGA_READER_HOLD", value_name = "TIME", default_value = "10s", value_parser = span(0..=365 * DAY))]
    reader_hold: Millis,
    /// How often clients are pinged; one that stays silent for twice as long is dropped
    #[arg(long, env = "GEMINGA_KEEP_ALIVE", value_name = "TIME", default_value = "30s", value_parser = span(SECOND / 10..=HOUR))]
    keep_alive: Millis,
    /// Whether a busy broker hands topics to those that have less to do: on or off
    #[arg(long, env = "GEMINGA_LOAD_BALANCING", value_name = "WHETHER", default_value = "on", action = clap::ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new())]
    load_balancing: bool,
    /// The longest time-out that a transaction may ask for; Flink's is 3h
    #[arg(long, env = "GEMINGA_MAX_TRANSACTION_TIMEOUT", value_name = "TIME", default_value = "3h", value_parser = span(SECOND..=24 * 30 * HOUR))]
    max_transaction_timeout: Millis,
    /// How many transactions one role may have open
    #[arg(long, env = "GEMINGA_MAX_OPEN_TRANSACTIONS", value_name = "N", default_value_t = 10_000)]
    max_open_transactions: usize,
    /// How many topics have series of their own in /metrics; the others are summed by namespace
    #[arg(long, env = "GEMINGA_METRICS_TOPICS", value_name = "N", default_value_t = 1000)]
    metrics_topics: u32,
    /// A DNS name by which browsers may reach the admin port without credentials; give several with commas
    #[arg(long, env = "GEMINGA_HTTP_HOST", value_name = "NAME", value_delimiter = ',', value_parser = plain_name)]
    http_host: Vec<String>,
    /// Another site whose pages may use WebSocket and REST, such as https://shop.example; give several with commas
    #[arg(long, env = "GEMINGA_ALLOWED_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    allowed_origin: Vec<String>,
    /// How many idle topics are opened at a time to apply their policies
    #[arg(long, env = "GEMINGA_TOPICS_PER_ROUND", value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    topics_per_round: u16,
    /// How many of a topic's segments one bookie is asked to delete at a time
    #[arg(long, env = "GEMINGA_SEGMENTS_PER_ROUND", value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    segments_per_round: u16,
    /// How long a bookie that is down is waited for before its copies are made anew
    #[arg(long, env = "GEMINGA_REPAIR_DELAY", value_name = "TIME", default_value = "1m", value_parser = span(0..=30 * DAY))]
    repair_delay: Millis,
    /// How much a broker copies and checks a second, for repairs and moves
    #[arg(long, env = "GEMINGA_REPAIR_RATE", value_name = "SIZE", default_value = "32M", value_parser = size(KIB..=1 << 40))]
    repair_rate: u64,
    /// The store for offloaded segments, the same on all brokers: s3://BUCKET/PATH, gs://, az:// or file:///DIR
    #[arg(long, env = "GEMINGA_OFFLOAD_URL", value_name = "URL")]
    offload_url: Option<String>,
    /// Where backups of metadata go, the same on all brokers: s3://BUCKET/PATH, gs://, az:// or file:///DIR
    #[arg(long, env = "GEMINGA_BACKUP_URL", value_name = "URL")]
    backup_url: Option<String>,
    /// How often a backup is written there
    #[arg(long, env = "GEMINGA_BACKUP_INTERVAL", value_name = "TIME", default_value = "1h", value_parser = span(SECOND..=30 * DAY))]
    backup_interval: Millis,
    /// How many of the latest backups stay there
    #[arg(long, env = "GEMINGA_BACKUP_KEEP", value_name = "COUNT", default_value = "24", value_parser = clap::value_parser!(u16).range(1..))]
    backup_keep: u16,
    /// How long deleted messages may stay in an object before it is written again without them
    #[arg(long, env = "GEMINGA_OFFLOAD_REWRITE_DELAY", value_name = "TIME", default_value = "1h", value_parser = span(0..=365 * DAY))]
    offload_rewrite_delay: Millis,
}

impl Serving {
    pub fn own_certificate(&self) -> Option<(&Path, &Path)> {
        self.tls_cert.as_deref().zip(self.tls_key.as_deref())
    }

    pub fn memory(&self, process: &Process) -> anyhow::Result<Memory> {
        let (limit, cache) = (process.memory_limit(), self.cache_size.unwrap_or(0));
        ensure!(
            cache <= limit as u64 / 8,
            "--cache-size {} is over an eighth of the memory limit, {}; lower it, or raise --memory-limit",
            format_size(cache),
            format_size(limit as u64)
        );
        Ok(Memory::for_broker(limit))
    }

    pub fn ledger_config(&self, process: &Process, memory: &Memory, cluster_id: &str) -> anyhow::Result<LedgerConfig> {
        let objects = self.offload_url.as_deref().map(|url| offload::open(url, cluster_id)).transpose()?;
        if let Some(directory) = objects.as_ref().and_then(|objects| objects.directory()) {
            super::private::close_offloaded(directory.into());
        }
        Ok(LedgerConfig {
            segment_bytes: self.segment_size,
            segment_age: self.segment_age,
            delete_delay: self.delete_delay,
            cache_bytes: self.cache_size.unwrap_or(memory.default_cache_bytes() as u64),
            memory: memory.clone(),
            allowances: Allowances {
                grace_time: self.grace_time,
                grace_bytes: self.grace_size,
                reader_hold: self.reader_hold,
            },
            segments_per_round: self.segments_per_round.into(),
            inline_ack_bytes: LedgerConfig::INLINE_ACK_BYTES,
            repair_delay: Duration::from_millis(self.repair_delay),
            repair_rate: self.repair_rate,
            offload: OffloadConfig { objects, rewrite_delay: self.offload_rewrite_delay, ..OffloadConfig::default() },
            is_unsafe: process.unsafe_dev,
        })
    }

    /// For a broker of a cluster, which is known by its address.
    pub fn broker_config(
        &self,
        listeners: &Listeners,
        certificates: &Certificates,
        default_copies: u32,
    ) -> anyhow::Result<BrokerConfig> {
        let store = self.backup_url.as_deref().map(|url| offload::open(url, &certificates.cluster_id)).transpose();
        let store =
            store.map_err(|error| anyhow::anyhow!(error.to_string().replace("the offload URL", "--backup-url")))?;
        Ok(BrokerConfig {
            backups: store.map(|store| BackupConfig {
                store,
                interval: self.backup_interval,
                keep: self.backup_keep.into(),
            }),
            id: listeners.addresses.tcp.clone(),
            cluster_name: self.cluster_name.clone(),
            addresses: listeners.addresses.clone(),
            is_standalone: false,
            default_copies,
            message_bytes_max: self.max_message_size as usize,
            connections_max: self.max_connections.map_or_else(super::process::spare_files, |count| count as usize),
            keep_alive: Duration::from_millis(self.keep_alive),
            topics_per_round: self.topics_per_round.into(),
            queue_page: BrokerConfig::QUEUE_PAGE,
            runner: Runner::Threads,
            transactions: geminga_broker::TransactionLimits {
                timeout_max: self.max_transaction_timeout,
                open_max: self.max_open_transactions,
            },
            metrics_topics: self.metrics_topics as usize,
            balances_load: self.load_balancing,
            http_hosts: self.http_host.clone(),
            allowed_origins: self.allowed_origin.clone(),
            is_single_address: self.single_address,
            http_dialer: ClusterTransport::Tls.dialer(certificates),
            plain_dialer: Arc::new(TcpDialer::default()),
            secrets: geminga_broker::system_secret,
            authenticator: listeners.authenticator.clone(),
            is_tls_only: self.tls_only,
        })
    }
}
