//! Applications that send in transactions, and that transform each message of a subscription into one of another topic.

use std::time::Duration;

use geminga_client::{Client, Consumer, ErrorKind, Event, Producer, Receipt, Result, Transaction, TransactionId};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::producers::{any_draft, collect_receipts, connect};
use super::{IDLE_CHECK, is_now, open, plan_of};
use crate::chance::{one_in, pick, spread};
use crate::features::{Feature, met};
use crate::oracle::Draft;
use crate::plan::SubscriptionPlan;
use crate::trace::{self, sleep};
use crate::world::world;

const PATIENCE: Duration = Duration::from_secs(5);

struct Output {
    topic: usize,
    producer: Producer,
    receipts: mpsc::Sender<(u32, Receipt)>,
}

impl Output {
    /// `None` if a quota or a fault keeps it out for now.
    async fn open(topic: usize) -> Option<Self> {
        let (producer, is_compressed) = timeout(PATIENCE, connect(topic, Some(PATIENCE))).await.ok()?;
        let (receipts, queue) = mpsc::channel(64);
        geminga_wire::spawn(collect_receipts(topic, is_compressed, queue));
        Some(Self { topic, producer, receipts })
    }

    fn draft(&self, id: TransactionId) -> Draft {
        let large_odds = if plan_of(self.topic).has(Feature::Chunks) { 6 } else { 200 };
        Draft { transaction: Some(id.number), ..any_draft(self.topic, large_odds) }
    }

    async fn send(&self, transaction: &Transaction, is_derived: bool) -> Result<()> {
        let (number, message) = world().oracle().new_message(Draft { is_derived, ..self.draft(transaction.id()) });
        self.receipts.send((number, transaction.send(&self.producer, message).await?)).await.unwrap();
        Ok(())
    }

    /// Into a transaction that has been ended by its id.
    async fn send_late(&self, transaction: &Transaction) {
        let (number, message) = world().oracle().new_message(self.draft(transaction.id()));
        match async { transaction.send(&self.producer, message).await?.await }.await {
            Ok(id) => world().oracle().receipted_late(id, number),
            Err(_) => trace::count("late sends refused"),
        }
    }
}

fn any_target() -> usize {
    let topics = world().plan.topics.iter().enumerate().filter(|(_, topic)| topic.has(Feature::Transactions));
    pick(&Vec::from_iter(topics.map(|(index, _)| index)))
}

async fn any_client() -> Client {
    open(async |client| Ok(client)).await
}

async fn begin(client: &Client) -> Result<Transaction> {
    client.transaction().timeout(Duration::from_millis(pick(&[1000, 4000, 15_000]))).begin().await
}

fn note_commit(id: TransactionId, outcome: &Result<()>) {
    note!(debug, "the commit of {id} gives {outcome:?}");
    if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutcomeUnknown) {
        world().oracle().told_of_commit(id, outcome.is_ok());
    }
}

/// In the storm, in any of the ways in which applications do.
async fn finish(client: &Client, transaction: Transaction, output: Option<&Output>) {
    let id = transaction.id();
    match if world().is_calm() { u8::MAX } else { fastrand::u8(..24) } {
        0..3 => drop(transaction.abort().await),
        3 => drop(transaction),
        // Its process dies.
        4 => drop(transaction.hand_over().await),
        5 | 6 if transaction_has_only_sends(id) => {
            let ended =
                if fastrand::bool() { client.abort_transaction(id).await } else { client.commit_transaction(id).await };
            sleep(pick(&[0, 0, 100, 5000])).await;
            if let Some(output) = output.filter(|_| ended.is_ok()) {
                output.send_late(&transaction).await;
            }
        }
        7 | 8 => {
            if transaction.hand_over().await.is_ok() {
                sleep(spread(1, 3000)).await;
                let other = any_client().await;
                for _ in 0..2 {
                    note_commit(id, &other.commit_transaction(id).await);
                }
            }
        }
        _ => note_commit(id, &transaction.commit().await),
    }
}

/// The SDK sends its acknowledgements only when it commits or hands over.
fn transaction_has_only_sends(id: TransactionId) -> bool {
    !world().oracle().has_inputs(id)
}

/// Ends once the storm is over.
pub async fn produce(topic: usize) {
    let pace = pick(&[50, 300, 1500]);
    while !world().is_calm() {
        let (client, own, other) = (any_client().await, Output::open(topic).await, Output::open(any_target()).await);
        let outputs = Vec::from_iter(own.into_iter().chain(other));
        while !outputs.is_empty() && !world().is_calm() && !one_in(30) {
            let Ok(transaction) = begin(&client).await else { break };
            let mut output = &outputs[0];
            for _ in 0..pick(&[0, 1, 1, 3, 8]) {
                output = &outputs[fastrand::usize(..outputs.len())];
                if output.send(&transaction, false).await.is_err() {
                    break;
                }
                sleep(if is_now(40) { spread(100, 5000) } else { pick(&[0, 0, 20]) }).await;
            }
            finish(&client, transaction, Some(output)).await;
            sleep(fastrand::u64(..2 * pace)).await;
        }
        sleep(100).await;
    }
}

/// Ends when the consumer leaves. After the storm it only acknowledges, so that everything comes to rest.
pub async fn transform(topic: usize, subscription: &SubscriptionPlan, consumer: &mut Consumer, opened_at: u64) {
    let (name, client) = (&subscription.name, any_client().await);
    let output = if world().is_calm() { None } else { Output::open(any_target()).await };
    while !is_now(40) {
        let (mut inputs, mut patience) = (Vec::new(), IDLE_CHECK);
        while inputs.len() < pick(&[1, 3, 20]) {
            match timeout(std::mem::replace(&mut patience, Duration::from_millis(20)), consumer.next_event()).await {
                Ok(Some(Ok(Event::Message(message)))) => {
                    world().oracle().consumed(subscription, opened_at, &message);
                    inputs.push((message.id(), !world().oracle().is_derived(&message)));
                }
                Ok(Some(Ok(Event::Gap(gap)))) => world().oracle().consumer_told(name, &gap),
                Ok(Some(Err(error))) if error.message_id().is_some() => {
                    let id = error.message_id().unwrap();
                    world().oracle().consumed_encrypted(name, id);
                    inputs.push((id, true));
                }
                Ok(_) if world().oracle().may_have_lost_partitions(topic) => return,
                Ok(ended) => violated!("a consumer goes on by itself", "{name} gets {ended:?}"),
                Err(_) => break,
            }
        }
        if inputs.is_empty() {
            continue;
        }
        let Ok(transaction) = begin(&client).await else { return };
        for (id, _) in &inputs {
            world().oracle().transforming(transaction.id(), name, *id);
            let _ = transaction.ack(consumer, *id);
        }
        met(topic, subscription.kind);
        let mut is_whole = true;
        for _ in inputs.iter().filter(|(_, has_output)| *has_output && !world().is_calm()) {
            if let Some(output) = output.as_ref().filter(|_| is_whole) {
                is_whole = output.send(&transaction, true).await.is_ok();
            }
        }
        if is_whole {
            finish(&client, transaction, output.as_ref()).await;
        }
    }
}
