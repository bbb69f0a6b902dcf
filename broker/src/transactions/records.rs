//! Reads and changes transactions' records. Changes to one take turns here, and are guarded against other brokers'.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::Context;
use geminga_ledger::keys::{TRANSACTIONS, transaction_key};
use geminga_ledger::transaction::{self, COORDINATORS, TransactionRecord, id_of, number_of};
use geminga_metadata::{ABSENT, Error, Item, Mirror, Revision, Txn};
use geminga_wire::Backoff;
use geminga_wire::admin::{TransactionId, TransactionInfo};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Addition;
use crate::auth::Actor;
use crate::base::BrokerError;

/// Long enough for etcd to elect a leader.
const PATIENCE: Duration = Duration::from_secs(5);
const ATTEMPTS_MAX: usize = 50;
/// Others are read from metadata each time.
const CACHED_MAX: usize = 20_000;

pub(super) struct Found {
    pub(super) number: u64,
    pub(super) record: TransactionRecord,
    pub(super) revision: Revision,
}

impl Found {
    fn decode(item: &Item) -> Option<Self> {
        let number = u64::from_str_radix(item.key.strip_prefix(TRANSACTIONS)?, 16).ok()?;
        Some(Self { number, record: item.decode().ok()?, revision: item.revision })
    }
}

#[derive(Default)]
pub(super) struct Slot {
    /// As this broker last read or wrote it.
    known: tokio::sync::Mutex<Option<(TransactionRecord, Revision)>>,
    /// What waits for its turn to be added. One write takes all of it.
    pub(super) wanted: Mutex<Vec<(Actor, Vec<Addition>)>>,
}

pub(crate) struct Records {
    context: Arc<Context>,
    copy: Mirror,
    slots: Mutex<BTreeMap<u64, Arc<Slot>>>,
}

impl Records {
    pub(crate) async fn start(context: Arc<Context>) -> Result<Self, Error> {
        let copy = Mirror::start(context.metadata().clone(), TRANSACTIONS).await?;
        Ok(Self { context, copy, slots: Mutex::default() })
    }

    pub(super) fn copy(&self) -> &Mirror {
        &self.copy
    }

    /// From this broker's copy, which may lag. One that cannot be read is left out, and so is kept.
    pub(super) fn copied(&self) -> Vec<Found> {
        self.copy.with(|copy| copy.under(TRANSACTIONS).filter_map(Found::decode).collect())
    }

    /// Those that have not ended, as metadata has them now.
    pub(crate) async fn open(&self) -> Result<Vec<TransactionInfo>, Error> {
        let items = self.context.metadata().list_all(TRANSACTIONS).await?.items;
        let open = items.iter().filter_map(Found::decode).filter(|it| it.record.ending().is_none());
        Ok(open.map(|it| it.record.info(it.number)).collect())
    }

    pub(crate) async fn show(&self, id: TransactionId) -> Result<TransactionInfo, BrokerError> {
        let number = number_of(id).ok_or_else(|| BrokerError::unknown_transaction(id))?;
        Ok(self.read(number).await?.0.info(number))
    }

    async fn read(&self, number: u64) -> Result<(TransactionRecord, Revision), BrokerError> {
        let found = transaction::find(self.context.metadata(), number).await?;
        found.ok_or_else(|| BrokerError::unknown_transaction(id_of(number)))
    }

    /// Each attempt takes a new id: a write that arrives late must not bring back a record that has since been removed.
    pub(super) async fn create(&self, coordinator: u64, record: TransactionRecord) -> Result<u64, BrokerError> {
        let (deadline, mut backoff) = (Instant::now() + PATIENCE, Backoff::from_millis(20, 500));
        loop {
            let number = number_of(TransactionId { coordinator, number: self.context.new_id().await? })
                .ok_or_else(|| BrokerError::NotAllowed(format!("the coordinators are 0 to {}", COORDINATORS - 1)))?;
            let txn = Txn::default().replace(transaction_key(number), ABSENT, &record);
            match self.context.metadata().commit(txn).await {
                Err(Error::Unavailable(_)) if Instant::now() < deadline => backoff.wait().await,
                written => {
                    let revision = written?;
                    *self.slot(number).known.lock().await = Some((record, revision));
                    return Ok(number);
                }
            }
        }
    }

    pub(super) fn slot(&self, number: u64) -> Arc<Slot> {
        let mut slots = self.slots.lock();
        if slots.len() >= CACHED_MAX {
            slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        }
        slots.entry(number).or_default().clone()
    }

    /// Another broker may have ended any of them.
    pub(super) fn forget_unless(&self, is_wanted: impl Fn(u64) -> bool) {
        self.slots.lock().retain(|number, slot| is_wanted(*number) || Arc::strong_count(slot) > 1);
    }

    /// Stores what `plan` makes of the record, along with the rest of its `Txn`. Returns the record, and whether that
    /// is this call's doing. `plan` runs again if the record has changed meanwhile.
    pub(super) async fn change<F: Future<Output = Result<Option<(TransactionRecord, Txn)>, BrokerError>>>(
        &self,
        number: u64,
        slot: &Slot,
        plan: impl Fn(TransactionRecord) -> F,
    ) -> Result<(TransactionRecord, bool), BrokerError> {
        let (deadline, mut backoff) = (Instant::now() + PATIENCE, Backoff::from_millis(20, 500));
        let mut known = slot.known.lock().await;
        for _ in 0..ATTEMPTS_MAX {
            let attempt = async {
                let (record, revision) = match known.take() {
                    Some(known) => known,
                    None => self.read(number).await?,
                };
                let Some((next, txn)) = plan(record.clone()).await? else { return Ok((record, revision, false)) };
                let revision =
                    self.context.metadata().commit(txn.replace(transaction_key(number), revision, &next)).await?;
                Ok((next, revision, true))
            };
            match attempt.await {
                Ok((record, revision, has_changed)) => {
                    match record.ending() {
                        None => *known = Some((record.clone(), revision)),
                        Some(_) => drop(self.slots.lock().remove(&number)),
                    }
                    return Ok((record, has_changed));
                }
                Err(BrokerError::Metadata(Error::Conflict)) => {}
                Err(BrokerError::Metadata(Error::Unavailable(_))) if Instant::now() < deadline => backoff.wait().await,
                Err(error) => return Err(error),
            }
        }
        Err(BrokerError::Contended)
    }
}
