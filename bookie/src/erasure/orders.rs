//! A node's copy of all orders.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use geminga_metadata::record::unreadable;
use geminga_metadata::{Error, Item, Metadata, Mirror, Revision, Snapshot};
use parking_lot::Mutex;

use super::filter::Rule;
use super::{Filter, HashedKeys, Order};
use crate::keys::{ERASURES, ORDERS, hashed_keys_key, order_key, orders_prefix, parse_order_key};

/// Entries that are being written are held against this many of a log's ended orders. Only a copy that was on its way
/// at the time can need one.
const RECENT_MAX: usize = 64;

/// An order as it is stored.
#[derive(Clone)]
pub struct Placed {
    pub log: u64,
    pub number: u64,
    pub erasure: u64,
    pub order: Order,
    pub revision: Revision,
}

impl Placed {
    fn read(item: &Item) -> Result<Self, Error> {
        let [log, number, erasure] =
            parse_order_key(&item.key).ok_or_else(|| unreadable(&item.key, "it names no log"))?;
        Ok(Self { log, number, erasure, order: item.decode()?, revision: item.revision })
    }

    pub fn key(&self) -> String {
        order_key(self.log, self.number, self.erasure)
    }
}

/// The orders of one log.
#[derive(Default)]
pub struct LogOrders {
    pub all: Filter,
    /// Those that have not ended, and the latest that have.
    pub recent: Filter,
    /// The highest number, or 0.
    pub latest: u64,
    /// Every order up to this number has ended.
    pub settled: u64,
    /// One of them cannot be read, so nobody may confirm it.
    pub damage: Option<Error>,
}

impl LogOrders {
    /// The erasures that have not ended.
    pub fn unended(&self) -> impl Iterator<Item = u64> {
        self.recent.rules().iter().filter(|rule| rule.order.ended_at.is_none()).map(|rule| rule.erasure)
    }
}

#[derive(Default)]
struct Decoded {
    /// Of the snapshot that `logs` is from.
    version: u64,
    logs: BTreeMap<u64, Arc<LogOrders>>,
    /// A namespace's logs share them.
    keys: BTreeMap<u64, Weak<HashedKeys>>,
}

impl Decoded {
    fn keys_of(&mut self, copy: &Snapshot, erasure: u64) -> Result<Arc<HashedKeys>, Error> {
        if let Some(keys) = self.keys.get(&erasure).and_then(Weak::upgrade) {
            return Ok(keys);
        }
        let key = hashed_keys_key(erasure);
        let keys = Arc::new(copy.read::<HashedKeys>(&key)?.ok_or_else(|| unreadable(&key, "it is missing"))?.0);
        self.keys.insert(erasure, Arc::downgrade(&keys));
        Ok(keys)
    }

    fn build(&mut self, copy: &Snapshot, prefix: &str) -> LogOrders {
        let (mut orders, mut rules) = (LogOrders::default(), Vec::new());
        for item in copy.under(prefix) {
            orders.latest = parse_order_key(&item.key).map_or(orders.latest, |[_, number, _]| number);
            let rule = Placed::read(item).and_then(|Placed { number, erasure, order, .. }| {
                Ok(Rule::new(number, erasure, order, self.keys_of(copy, erasure)?))
            });
            rules.extend(rule.map(Arc::new).map_err(|error| orders.damage = Some(error)));
        }
        let has_ended = |rule: &Rule| rule.order.ended_at.is_some();
        let first_recent = rules.len().saturating_sub(RECENT_MAX);
        let recent = rules.iter().enumerate().filter(|(index, rule)| *index >= first_recent || !has_ended(rule));
        LogOrders {
            recent: Filter::new(recent.map(|(_, rule)| rule.clone())),
            settled: rules.iter().take_while(|rule| has_ended(rule)).last().map_or(0, |rule| rule.number),
            all: Filter::new(rules.into_iter()),
            ..orders
        }
    }
}

pub struct Orders {
    mirror: Mirror,
    decoded: Mutex<Decoded>,
}

impl Orders {
    pub async fn start(metadata: Metadata) -> Result<Self, Error> {
        Ok(Self { mirror: Mirror::start(metadata, ERASURES).await?, decoded: Mutex::default() })
    }

    /// Of all that is under [`ERASURES`].
    pub fn mirror(&self) -> &Mirror {
        &self.mirror
    }

    /// `None` if the log has none.
    pub fn of(&self, log: u64) -> Option<Arc<LogOrders>> {
        self.mirror.with(|copy| {
            let prefix = (copy.count() > 0).then(|| orders_prefix(log))?;
            copy.under(&prefix).next()?;
            let decoded = &mut *self.decoded.lock();
            if std::mem::replace(&mut decoded.version, copy.version()) != copy.version() {
                decoded.keys.retain(|_, keys| keys.strong_count() > 0);
                decoded.logs.clear();
            }
            let orders = decoded.logs.get(&log).cloned().unwrap_or_else(|| decoded.build(copy, &prefix).into());
            Some(decoded.logs.entry(log).or_insert(orders).clone())
        })
    }

    pub fn latest(&self, log: u64) -> u64 {
        self.of(log).map_or(0, |orders| orders.latest)
    }

    pub fn keys_of(&self, erasure: u64) -> Result<Arc<HashedKeys>, Error> {
        self.mirror.with(|copy| self.decoded.lock().keys_of(copy, erasure))
    }

    /// Each log that has any, with its highest number.
    pub(crate) fn logs(&self) -> BTreeMap<u64, u64> {
        let ids = |item: &Item| parse_order_key(&item.key).map(|[log, number, _]| (log, number));
        self.mirror.with(|copy| copy.under(ORDERS).filter_map(ids).collect())
    }

    /// Those of one erasure, in one log or in all.
    pub fn placed_by(&self, erasure: u64, log: Option<u64>) -> Result<Vec<Placed>, Error> {
        let (prefix, suffix) = (log.map_or(ORDERS.into(), orders_prefix), format!("-{erasure:016x}"));
        self.mirror
            .with(|copy| copy.under(&prefix).filter(|item| item.key.ends_with(&suffix)).map(Placed::read).collect())
    }

    /// Those that can be read, and that `is_wanted`.
    pub fn placed(&self, is_wanted: impl Fn(&Placed) -> bool) -> Vec<Placed> {
        self.mirror
            .with(|copy| copy.under(ORDERS).filter_map(|item| Placed::read(item).ok()).filter(is_wanted).collect())
    }
}
