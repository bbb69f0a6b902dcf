//! A broker's settings.

use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::offload::Objects;
use geminga_wire::clock::Millis;
use geminga_wire::transport::Dialer;

use crate::auth::Authenticator;
use crate::base::Addresses;

#[derive(Clone)]
pub struct BrokerConfig {
    /// The same across restarts, so that a restart need not wait for the old lease to end.
    pub id: String,
    pub cluster_name: String,
    pub addresses: Addresses,
    /// Clients stay on the address that they dialled, so that a mapped port works.
    pub is_standalone: bool,
    /// Clients reach the brokers only through a balancer, so each broker relays to the others.
    pub is_single_address: bool,
    /// E and Qw where no policy sets them. Only the first broker of a new cluster has a say.
    pub default_copies: u32,
    pub message_bytes_max: usize,
    pub connections_max: usize,
    pub keep_alive: Duration,
    /// How many closed topics the scheduler opens at a time.
    pub topics_per_round: usize,
    /// How many items of a queue in metadata are listed, and worked on, at a time.
    pub queue_page: u32,
    /// Where schemas are parsed and compared.
    pub runner: geminga_wire::cluster::Runner,
    /// Whether it hands bundles to brokers that have less to do.
    pub balances_load: bool,
    /// How many topics have series of their own in the metrics.
    pub metrics_topics: usize,
    /// The names by which browsers may reach it without credentials, besides the advertised one.
    pub http_hosts: Vec<String>,
    /// The origins of other sites whose pages may use WebSocket and REST.
    pub allowed_origins: Vec<String>,
    /// Reaches other brokers' admin ports, as a node.
    pub http_dialer: Arc<dyn Dialer>,
    /// Reaches other clusters where their URLs say plain text.
    pub plain_dialer: Arc<dyn Dialer>,
    /// For salts and signing keys. Outside the simulator it is [`system_secret`].
    pub secrets: fn() -> Option<[u8; 32]>,
    pub authenticator: Arc<Authenticator>,
    /// The admin API then serves only its public routes in plain text.
    pub is_tls_only: bool,
    pub backups: Option<BackupConfig>,
    pub transactions: TransactionLimits,
}

#[derive(Clone)]
pub struct BackupConfig {
    pub store: Arc<dyn Objects>,
    pub interval: Millis,
    /// How many of the latest stay.
    pub keep: usize,
}

#[derive(Clone, Copy)]
pub struct TransactionLimits {
    pub timeout_max: Millis,
    /// For each role.
    pub open_max: usize,
}

impl Default for TransactionLimits {
    /// Flink asks for three hours.
    fn default() -> Self {
        Self { timeout_max: 3 * geminga_wire::units::HOUR, open_max: 10_000 }
    }
}

impl BrokerConfig {
    pub const QUEUE_PAGE: u32 = 512;
}

/// `None` if the system gives no random numbers.
pub fn system_secret() -> Option<[u8; 32]> {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret).ok().map(|()| secret)
}
