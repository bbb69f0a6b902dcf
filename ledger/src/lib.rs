//! Quorum-replicated segments, the managed ledger, cursors, the lifecycle decision and the deleter.
//!
//! This crate is internal and may change in any release. Programs should use `geminga-client`.
//!
//! Each module imports only from those on earlier lines:
//!
//! | Modules | What they are for |
//! |---|---|
//! | `keys`, `model` | Metadata keys, and entries, stamps, records and errors |
//! | `ids`, `clock`, `policy`, `cursor`, `lifecycle` | Ids, trusted time, and the pure decision of what may go |
//! | `audit`, `tombstone`, `budget`, `transaction` | What goes to the audit log, deleted topics that can come back, what tenants store, and the records of transactions |
//! | `bookies`, `rollback`, `gate`, `offload` | The bookies, the watch for metadata that has gone back, the gate on deletion, and the offload store |
//! | `context` | What all the logs of one broker share |
//! | `segment`, `repair`, `restore`, `upload` | Reading, recovering, repairing and uploading one segment, and what holders know after a restore |
//! | `log` | One topic's log, as its owner holds it |
//! | `erasure` | Orders to erase keys and single messages |
//! | `undo`, `cluster` | Copies of what is hidden, and audits, counts and orders for the whole cluster |

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod audit;
mod bookies;
mod budget;
mod clock;
pub mod cluster;
mod context;
mod cursor;
pub mod erasure;
pub mod gate;
mod ids;
pub mod keys;
mod lifecycle;
mod log;
mod model;
pub mod offload;
pub mod policy;
mod repair;
pub mod restore;
mod rollback;
mod segment;
pub mod tombstone;
pub mod transaction;
pub mod undo;
mod upload;

pub use bookies::pool::{BookiePool, Connector};
pub use budget::Budgets;
pub use clock::Doubt;
pub use context::{Context, LedgerConfig};
pub use cursor::{Cursor, Gap, Peer, Sharing};
pub use geminga_bookie::holds::{HoldRecord, scope_and_name};
pub use geminga_bookie::records::{REPAIRS, RepairRequest, Stamp};
pub use ids::time_of_id;
pub use lifecycle::Allowances;
pub use log::{
    AckKind, AckRefusal, Appended, Browse, Browsed, BrowsedBatch, COMPACTION, ChunkWalk, CompactionStatus, Cumulative,
    CursorControl, CursorId, Cut, EndedAck, Extent, Fetched, Imported, LogReader, LogWriter, ManagedLog, OffloadOrder,
    PendingAck, PositionAccess, ProducerSequence, ProposedChange, QuotaBreach, ReadLane, Remedy, Replication, Report,
    Scan, Single, SingleRefusal, SourceSearch, Standing, Step, Terms, Ticket, TransactionAccess, UnnamedLog,
    ViewAccess, ViewReader, Walked, bare_hold, chunks_before, has_index, is_reserved,
};
pub use model::amount::Amount;
pub use model::chunks::Chunk;
pub use model::entry::{Entry, EntryHeader, EntrySource, NewEntry, TransactionalSend};
pub use model::error::{Blocked, DeletionBar, LedgerError};
pub use model::key_filter::kept_in_batch;
use model::shared_fence::SharedFence;
pub use model::{history, records};
