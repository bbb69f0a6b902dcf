//! Orders to erase keys or single messages from a log, as brokers and bookies both apply them.
//!
//! An order says which messages go, and nothing of where their copies are. Brokers blank what they read, which hides it
//! at once. Each bookie goes through its own files, so it also meets the copies that no segment's record accounts for.

mod filter;
mod orders;
mod records;

pub use self::filter::{Filter, Head};
pub use self::orders::{LogOrders, Orders, Placed};
pub use self::records::{ClusterPlace, HashedKeys, Order, Tally, Target};
pub use crate::keys::{ERASURES, HASHED_KEYS, ORDERS, RECEIPTS, hashed_keys_key, order_key, parse_order_key};
