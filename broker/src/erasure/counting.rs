//! Reads through each log that has an order, for the receipt, and stores the count with the order.

use std::collections::BTreeMap;

use futures_util::stream::{self, StreamExt};
use geminga_ledger::erasure::{Order, Placed, Survey, Tally};
use geminga_metadata::Txn;
use geminga_wire::Backoff;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::Erasures;
use crate::base::BrokerError;

const LOGS_AT_ONCE: usize = 8;

pub(super) struct Counting<'a> {
    erasures: &'a Erasures,
    id: u64,
    /// Bounds the reads of all erasures together.
    turns: &'a Semaphore,
    /// By order: how far a count that failed had come.
    interrupted: Mutex<BTreeMap<String, (u64, Tally)>>,
    problem: Mutex<Option<String>>,
}

impl<'a> Counting<'a> {
    pub(super) fn new(erasures: &'a Erasures, id: u64, turns: &'a Semaphore) -> Self {
        Self { erasures, id, turns, interrupted: Mutex::default(), problem: Mutex::default() }
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// It never ends, since more orders may come.
    pub(super) async fn run(&self) {
        let mut backoff = Backoff::from_millis(20, 2000);
        loop {
            let mut orders = self.erasures.context.erasures().placed_by(self.id, None).unwrap_or_default();
            orders.retain(|placed| placed.order.tally.is_none());
            let counts = Vec::from_iter(orders.into_iter().map(|placed| async move {
                let outcome = self.count(&placed).await;
                outcome.map_err(|error| format!("{} cannot be read through: {error}", placed.order.topic))
            }));
            let outcomes: Vec<_> = stream::iter(counts).buffer_unordered(LOGS_AT_ONCE).collect().await;
            if outcomes.iter().any(Result::is_ok) {
                backoff.reset();
            }
            *self.problem.lock() = outcomes.into_iter().filter_map(Result::err).min();
            backoff.wait().await;
        }
    }

    async fn count(&self, placed: &Placed) -> Result<(), BrokerError> {
        let (Erasures { context, config, .. }, key) = (self.erasures, placed.key());
        let mut survey = Survey::new(placed.log, self.id, placed.order.clone(), context.erasures().keys_of(self.id)?);
        (survey.after, survey.tally) = self.interrupted.lock().remove(&key).unwrap_or_default();
        let counted = async {
            loop {
                let (_turn, began) = (self.turns.acquire().await, Instant::now());
                if survey.step(context, config.runner).await?.is_none() {
                    break;
                }
                // Producers and consumers keep half of the disk.
                tokio::time::sleep(began.elapsed()).await;
            }
            let order = Order { tally: Some(survey.tally), ..placed.order.clone() };
            context.metadata().settle(Txn::default().replace(&key, placed.revision, &order)).await?;
            Ok(context.erasures().mirror().catch_up(&key).await?)
        };
        counted.await.inspect_err(|_| _ = self.interrupted.lock().insert(key, (survey.after, survey.tally)))
    }
}
