//! Connections, topic ownership, dispatch, quota admission and the admin API.
//!
//! This crate is internal and may change in any release. Programs should use `geminga-client`.
//!
//! The modules, from lowest to highest. Each imports only from those before it in this list.
//!
//! - `base`: errors, metadata keys, shared records, counters and signals to the scheduler
//! - `auth`: who is calling, and what they may do
//! - `config`: a broker's settings
//! - `catalog`: clusters, tenants, namespaces, topics, partitions, policies and legal holds in metadata
//! - `schemas`: the schema registry
//! - `ownership`: which broker serves a topic, handovers and load balancing
//! - `replication`: connections and producers to other clusters
//! - `topic`: the open topics, each on its own task
//! - `audit`: writes and reads the audit log
//! - `undo`: brings back deleted topics and namespaces, and hidden messages
//! - `search`: finds messages in one topic or partition
//! - `routing`: operators' requests to topics, whichever brokers own them
//! - `transactions`: opens and ends transactions, and removes their records
//! - `erasure`: erases keys and single messages, and signs the receipts
//! - `background`: the scheduler, deletions, repairs, backups and the search after a restore
//! - `monitoring`: metrics and health probes
//! - `connection`: Pulsar's binary protocol, and its relay to other brokers
//! - `web`: WebSocket and REST, as clients of that protocol
//! - `replay`: sends dead letters back
//! - `admin`: the HTTP API and the console
//! - `rebuild`: makes metadata anew from what the bookies have
//! - `broker`: builds, starts and stops all of these

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod admin;
mod audit;
mod auth;
mod background;
mod base;
mod broker;
mod catalog;
mod config;
mod connection;
mod erasure;
pub mod monitoring;
mod ownership;
pub mod rebuild;
mod replay;
mod replication;
mod routing;
mod schemas;
mod search;
mod topic;
mod transactions;
mod undo;
mod web;

pub use admin::{guard_metrics, list_routes};
pub use auth::{Authentication, Authenticator, KeyError, KeySource, OidcSettings, check_role, tokens};
pub use base::{Addresses, BrokerError, NamedListener};
pub use broker::{Broker, router, serve_clients};
pub use config::{BackupConfig, BrokerConfig, TransactionLimits, system_secret};
pub use schemas::Decoder;
