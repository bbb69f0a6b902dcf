//! Where a deletion ends, why it happens, and what holds it back.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Position;

/// Stands where a bookie's id would, for the copy that the offload store holds.
pub const OFFLOAD_STORE: &str = "offload store";

/// A place in a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub enum Target {
    /// The oldest readable entry.
    Earliest,
    /// The next entry to be published.
    Latest,
    /// This entry, or the first after it.
    At(Position),
    /// The first entry appended at or after this time, in milliseconds since the Unix epoch.
    Time(u64),
    /// The first entry that is younger than this many milliseconds, by the broker's clock.
    Age(u64),
}

macro_rules! causes {
    ($($(#[$doc:meta])* $cause:ident = $name:literal,)*) => {
        /// Why messages were deleted, or a subscription was moved past them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Cause {
            $($(#[$doc])* #[serde(rename = $name)] $cause,)*
            /// The record is too old, or this program is.
            #[serde(rename = "unknown", other)]
            Unknown,
        }

        impl Cause {
            /// All that this program knows.
            #[cfg(feature = "cluster")]
            pub const ALL: &[Self] = &[$(Self::$cause),*];

            /// The name in JSON, metrics and logs.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$cause => $name,)*
                    Self::Unknown => "unknown",
                }
            }

            /// The inverse of [`Cause::as_str`].
            pub fn from_name(name: &str) -> Self {
                match name {
                    $($name => Self::$cause,)*
                    _ => Self::Unknown,
                }
            }
        }
    };
}

causes! {
    /// Older than the retention time.
    RetentionTime = "retention_time",
    /// Beyond the retention size.
    RetentionSize = "retention_size",
    /// Retention is 0/0.
    NoRetention = "no_retention",
    /// No retention is set, and the grace ran out.
    GraceOver = "grace_over",
    /// Older than the hard retention time.
    HardRetentionTime = "hard_retention_time",
    /// Beyond the hard retention size.
    HardRetentionSize = "hard_retention_size",
    /// Unacknowledged for longer than the TTL.
    Ttl = "ttl",
    /// Evicted by the backlog size quota.
    SizeQuota = "size_quota",
    /// Evicted by the backlog age quota.
    AgeQuota = "age_quota",
    /// An operator trimmed or truncated the topic.
    Trim = "trim",
    /// An operator skipped, expired or cleared the subscription's backlog, or moved it forward.
    Operator = "operator",
    /// The subscription was deleted.
    SubscriptionDeleted = "subscription_deleted",
    /// The topic was deleted.
    TopicDeleted = "topic_deleted",
    /// No bookie has a sound copy any more.
    Lost = "lost",
    /// Deleted after the backup that the cluster's metadata was restored from.
    Restore = "restore",
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// What keeps bytes on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub enum HoldReason {
    /// A legal hold covers the topic.
    LegalHold,
    /// Deletion is paused.
    DeletionPaused,
    /// The broker does not trust its clock.
    DoubtfulClock,
    /// They begin with a message of a transaction that is still open, so nobody can read them yet.
    Transaction,
    /// A subscription has not acknowledged them.
    Subscription,
    /// The topic is compacted, and they are not in its view yet.
    Compaction,
    /// They are the compacted view, from which only hard retention and operators delete.
    CompactedView,
    /// They are within the retention limits.
    Retention,
    /// No retention is set, and they are recent.
    Grace,
    /// A connected reader has not read them, and they are recent.
    Reader,
    /// They are acknowledged, but that is not yet stored.
    CursorNotDurable,
    /// They are hidden or deleted, and can be brought back until the undo window ends.
    UndoWindow,
    /// They are unreadable, and the delete delay is running.
    DeleteDelay,
    /// They are unreadable, and a bookie that holds them does not answer.
    UnreachableBookie,
    /// They are unreadable, and about to be erased.
    PendingReclaim,
    /// Another cluster does not have them yet.
    Replication,
    /// They are due to be offloaded, and only bookies have them yet.
    OffloadPending,
    /// They are offloaded, and bookies keep their copies for the deletion lag.
    OffloadLag,
    /// They are unreadable, and the offload store has not erased them yet.
    OffloadReclaim,
    /// Only the offload store has them, and it does not give them.
    OffloadUnreadable,
    /// They are deleted from the offload store, which keeps or may keep a copy.
    OffloadCopy,
    /// Too few bookies have confirmed that metadata has not gone back in time.
    UnconfirmedMetadata,
    /// They begin with the first chunks of a message that is held, or is still arriving.
    ChunkedMessage,
    /// An erasure has hidden some messages, and not every holder has confirmed that they are gone.
    Erasure,
    /// A reason that this program does not know.
    #[serde(other)]
    Unknown,
}

impl HoldReason {
    /// Such a hold says where bytes are, and not why they are kept. It is listed after the others.
    #[cfg(feature = "cluster")]
    pub fn is_about_offloading(self) -> bool {
        matches!(
            self,
            Self::OffloadPending
                | Self::OffloadLag
                | Self::OffloadReclaim
                | Self::OffloadUnreadable
                | Self::OffloadCopy
        )
    }

    /// The name in JSON and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::LegalHold => "legal_hold",
            Self::UndoWindow => "undo_window",
            Self::DeletionPaused => "deletion_paused",
            Self::DoubtfulClock => "doubtful_clock",
            Self::UnconfirmedMetadata => "unconfirmed_metadata",
            Self::Transaction => "transaction",
            Self::Subscription => "subscription",
            Self::Compaction => "compaction",
            Self::CompactedView => "compacted_view",
            Self::Retention => "retention",
            Self::Grace => "grace",
            Self::Reader => "reader",
            Self::ChunkedMessage => "chunked_message",
            Self::CursorNotDurable => "cursor_not_durable",
            Self::DeleteDelay => "delete_delay",
            Self::UnreachableBookie => "unreachable_bookie",
            Self::PendingReclaim => "pending_reclaim",
            Self::Replication => "replication",
            Self::OffloadPending => "offload_pending",
            Self::OffloadLag => "offload_lag",
            Self::OffloadReclaim => "offload_reclaim",
            Self::OffloadUnreadable => "offload_unreadable",
            Self::OffloadCopy => "offload_copy",
            Self::Erasure => "erasure",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for HoldReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
