//! The Rust SDK of Geminga, a Pulsar-compatible message broker. It runs on tokio.
//!
//! A [`Client`] makes [`Producer`]s, [`Consumer`]s and [`Reader`]s, which connect again by themselves. [`Admin`] sets
//! policies and asks why data is still there. All but Geminga's additions works against Apache Pulsar too.
//!
//! ```no_run
//! # async fn example() -> geminga_client::Result<()> {
//! use futures_util::StreamExt;
//! use geminga_client::Client;
//!
//! let client = Client::connect("pulsar://localhost:6650").await?;
//! let mut consumer = client.consumer("orders", "billing").subscribe().await?;
//! let producer = client.producer("orders").create().await?;
//!
//! // The first await queues the message, and the second waits until it is on disk.
//! producer.send("one coffee").await?.await?;
//!
//! if let Some(message) = consumer.next().await {
//!     consumer.ack(message?.id());
//! }
//! consumer.close().await
//! # }
//! ```

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]
#![warn(missing_docs)]

mod admin_client;
mod client;
mod cluster;
mod connection;
mod consumer;
mod credentials;
mod directory;
mod discovery;
#[doc(hidden)]
pub mod embedded;
mod error;
mod failover;
mod gap;
mod id;
mod liveness;
mod message;
mod oauth2;
mod producer;
#[doc(hidden)]
pub mod raw;
mod reader;
mod receiver;
mod tls;
mod transaction;

pub use admin_client::{Admin, AdminBuilder};
pub use client::{Client, ClientBuilder};
pub use consumer::{Consumer, ConsumerBuilder, InitialPosition, SubscriptionType};
pub use error::{Error, ErrorKind, Result};
pub use gap::Gap;
pub use geminga_wire::Position;
pub use geminga_wire::admin::TransactionId;
pub use id::{MessageId, Start};
pub use message::{Event, Message, OutgoingMessage};
pub use oauth2::OAuth2;
pub use producer::{AccessMode, Compression, KeyHash, Producer, ProducerBuilder, Receipt};
pub use reader::{Reader, ReaderBuilder};
pub use receiver::DeadLetter;
pub use transaction::{Transaction, TransactionBuilder};

/// What [`Admin`] takes and returns.
pub mod admin {
    pub use crate::admin_client::{Audit, Erasures, LegalHolds, Messages, StoredMessage, Transactions, Undo};
    pub use geminga_wire::admin::{
        AppliedPolicies, AuditFilter, AuditPage, AuditRecord, AuditVerdict, Author, AutoTopicCreation, BacklogQuota,
        BackupStatus, BookieAction, BookieState, BookieStatus, BookieUsage, BrokerLoad, BrokerStatus, Caller, Cause,
        Cluster, ClusterStatus, Compaction, CompactionState, Config, ConfigPlan, Confirmation, ConfirmedClock,
        ConsumerStats, DelayedDelivery, Deleted, Deletion, Delivery, DeliveryState, Difference, DifferenceKind, Erase,
        ErasePreview, ErasedIn, ErasureHolder, ErasureId, ErasurePage, ErasureReceipt, ErasureState, Explanation,
        FoundMessage, Hold, HoldReason, HoldScope, HolderKind, HolderMarks, ImportStats, InactiveMode, InactiveTopics,
        LeftLetter, LegalHold, Level, Loss, LostRange, Mark, Marks, MessageFilter, NamespaceAction, NamespaceConfig,
        NamespaceExplanation, OffloadThreshold, Offloading, OffloadingState, Owner, PartitionedStats, Permission,
        Persistence, Policies, Policy, PolicyChange, PolicyKind, Preview, Problem, PublisherStats, QuotaAction, Rate,
        Rebalance, Recovered, Recovery, Replay, ReplayPage, ReplicationStats, Retention, Rollover, Schema,
        SchemaCompatibility, SchemaVersion, Scope, Search, SearchPage, SignOn, StopVerdict, StoredBackup, StoredId,
        SubscriptionStats, Target, Tenant, TenantConfig, TenantLimit, TenantLimits, TenantUsage, TopicAction,
        TopicConfig, TopicPreview, TopicStats, TopicSummary, TopicTrouble, TopicUsage, TransactionInfo,
        TransactionState, Trouble, Undelete, Unsearched, ViewPreview,
    };
}
