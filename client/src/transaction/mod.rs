mod coordinator;

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use geminga_wire::TopicName;
use geminga_wire::pulsar::commands::{AddPartition, AddSubscription, COMMIT_MEMORY_MIN, NewTxn, TxnAction};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::receiver::TransactionalAcks;
use crate::{Client, Consumer, Error, ErrorKind, MessageId, OutgoingMessage, Producer, Receipt, Result, TransactionId};

impl Client {
    /// Runs `work` in a transaction, which is committed if `work` succeeds, and aborted if it fails or is dropped.
    ///
    /// After [`ErrorKind::TransactionAborted`] nothing has happened, and what it has acknowledged comes again.
    ///
    /// ```no_run
    /// # async fn example(client: geminga_client::Client) -> geminga_client::Result<()> {
    /// use futures_util::StreamExt;
    ///
    /// let mut orders = client.consumer("orders", "billing").subscribe().await?;
    /// let invoices = client.producer("invoices").create().await?;
    /// while let Some(order) = orders.next().await.transpose()? {
    ///     let work = async |transaction: &geminga_client::Transaction| {
    ///         transaction.ack(&orders, order.id())?;
    ///         transaction.send(&invoices, order.payload().clone()).await
    ///     };
    ///     match client.transact(work).await {
    ///         Err(error) if error.kind() != geminga_client::ErrorKind::TransactionAborted => return Err(error),
    ///         _ => {}
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn transact<T, E: From<Error>>(
        &self,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.transaction().run(work).await
    }

    /// Like [`Client::transact`], with settings, or to commit and abort by hand.
    pub fn transaction(&self) -> TransactionBuilder {
        TransactionBuilder { client: self.clone(), timeout: Duration::from_secs(60) }
    }

    /// Commits one that any client of this role has handed over, or whose commit had an unknown outcome.
    ///
    /// It can be repeated until the transaction's time-out is over, and for at least a minute. After that the broker
    /// has forgotten the commit, and answers [`ErrorKind::NotFound`]. So it does for one that its client has aborted.
    pub async fn commit_transaction(&self, id: TransactionId) -> Result<()> {
        coordinator::end(self, id, TxnAction::Commit).await
    }

    /// Aborts one by its id. It fails with [`ErrorKind::Conflict`] if that has been committed, and with
    /// [`ErrorKind::NotFound`] if it is another role's, or is not remembered.
    pub async fn abort_transaction(&self, id: TransactionId) -> Result<()> {
        coordinator::end(self, id, TxnAction::Abort).await
    }
}

/// The settings of a [`Transaction`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TransactionBuilder {
    client: Client,
    timeout: Duration,
}

impl TransactionBuilder {
    /// The broker aborts it if it is still open after this long. 60 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Opens it.
    pub async fn begin(self) -> Result<Transaction> {
        let timeout_ms = Some(self.timeout.as_millis().clamp(1, u64::MAX.into()) as u64);
        let opened =
            coordinator::ask(&self.client, 0, |request_id| NewTxn { request_id, timeout_ms, coordinator: Some(0) })
                .await?;
        let id = TransactionId { coordinator: opened.most_bits, number: opened.least_bits };
        Ok(Transaction {
            client: self.client,
            id,
            topics: Default::default(),
            work: Mutex::default(),
            aborts_on_drop: true,
        })
    }

    /// As [`Client::transact`].
    pub async fn run<T, E: From<Error>>(self, work: impl AsyncFnOnce(&Transaction) -> Result<T, E>) -> Result<T, E> {
        let transaction = self.begin().await?;
        match work(&transaction).await {
            Ok(value) => Ok(transaction.commit().await.map(|()| value)?),
            Err(error) => {
                // Otherwise it times out.
                let _ = transaction.abort().await;
                Err(error)
            }
        }
    }
}

#[derive(Default)]
struct Work {
    /// One for each entry.
    receipts: Vec<Receipt>,
    acks: Vec<TransactionalAcks>,
    /// Why it must not be committed.
    failure: Option<Error>,
}

/// Sends and acknowledgements that all happen, or none. Dropping it aborts it in the background.
///
/// Nobody can read its messages, or later ones of the same partitions, until it ends. So keep it short.
pub struct Transaction {
    client: Client,
    id: TransactionId,
    /// Those that the coordinator knows that it sends to.
    topics: tokio::sync::Mutex<BTreeSet<TopicName>>,
    work: Mutex<Work>,
    aborts_on_drop: bool,
}

impl Transaction {
    /// As `geminga transactions list` shows it.
    pub fn id(&self) -> TransactionId {
        self.id
    }

    /// As [`Producer::send`]. The commit waits for the receipt, so nobody else has to.
    pub async fn send(&self, producer: &Producer, message: impl Into<OutgoingMessage>) -> Result<Receipt> {
        let message = OutgoingMessage { transaction: Some(self.id), ..message.into() };
        let (index, topic) = producer.partition_for(&message);
        let mut topics = self.topics.lock().await;
        if !topics.contains(&topic) {
            let (most_bits, least_bits) = (Some(self.id.coordinator), Some(self.id.number));
            let request =
                |request_id| AddPartition { request_id, most_bits, least_bits, topics: vec![topic.to_string()] };
            coordinator::ask(&self.client, self.id.coordinator, request)
                .await
                .map_err(|error| self.not_committed(error))?;
            topics.insert(topic);
        }
        drop(topics);
        let receipt = producer.send_to(Some(index), message).await?;
        self.work.lock().receipts.extend(receipt.for_entry());
        Ok(receipt)
    }

    /// Acknowledges a message if the transaction is committed. Otherwise the consumer asks for it again.
    ///
    /// The commit fails if the message has been acknowledged already, or is given here twice.
    pub fn ack(&self, consumer: &Consumer, id: MessageId) -> Result<()> {
        let work = &mut *self.work.lock();
        TransactionalAcks::add(&mut work.acks, consumer.receiver(), id)
            .inspect_err(|error| work.failure = Some(error.clone()))
    }

    /// After any error but [`ErrorKind::OutcomeUnknown`] nothing has happened. After that one, call
    /// [`Client::commit_transaction`] to find out.
    pub async fn commit(self) -> Result<()> {
        let mut this = self.flush().await?;
        this.aborts_on_drop = false;
        let began = Instant::now();
        match coordinator::end(&this.client, this.id, TxnAction::Commit).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let is_aborted = began.elapsed() < Duration::from_millis(COMMIT_MEMORY_MIN);
                let kind = if is_aborted { ErrorKind::TransactionAborted } else { ErrorKind::OutcomeUnknown };
                Err(Error::new(kind, error.to_string()))
            }
            outcome => outcome.map(|()| this.work.get_mut().acks.clear()),
        }
    }

    /// Nothing of it happens. Should this fail, the broker aborts it at its time-out.
    pub async fn abort(mut self) -> Result<()> {
        let outcome = coordinator::end(&self.client, self.id, TxnAction::Abort).await;
        self.aborts_on_drop = false;
        // An abort whose answer was lost leaves nothing to find.
        outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    /// Waits until the brokers have all of it, and leaves it open for [`Client::commit_transaction`] or
    /// [`Client::abort_transaction`], which another process may call.
    pub async fn hand_over(self) -> Result<TransactionId> {
        let mut this = self.flush().await?;
        this.aborts_on_drop = false;
        this.work.get_mut().acks.clear();
        Ok(this.id)
    }

    /// A failure aborts it.
    async fn flush(mut self) -> Result<Self> {
        let (client, id, Work { receipts, acks, failure }) = (&self.client, self.id, self.work.get_mut());
        let acknowledged = async {
            if acks.is_empty() {
                return Ok(Vec::new());
            }
            let (most_bits, least_bits) = (Some(id.coordinator), Some(id.number));
            let subscriptions = Vec::from_iter(acks.iter().map(TransactionalAcks::subscription));
            let request = |request_id| AddSubscription {
                request_id,
                most_bits,
                least_bits,
                subscriptions: subscriptions.clone(),
            };
            coordinator::ask(client, id.coordinator, request).await?;
            try_join_all(Vec::from_iter(acks.iter().map(|acks| acks.send(id)))).await
        };
        let outcome = async move {
            failure.take().map_or(Ok(()), Err)?;
            try_join(try_join_all(std::mem::take(receipts)), acknowledged).await.map(drop)
        };
        let outcome = outcome.await;
        let Err(error) = outcome.map_err(|error| self.not_committed(error)) else { return Ok(self) };
        let _ = self.abort().await;
        Err(error)
    }

    /// An error that another try would not meet again says just that.
    fn not_committed(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Unavailable | ErrorKind::OutcomeUnknown | ErrorKind::Conflict => {
                let error =
                    Error::new(ErrorKind::TransactionAborted, format!("transaction {} is given up: {error}", self.id));
                self.work.lock().failure.insert(error).clone()
            }
            _ => error,
        }
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.work.get_mut().acks.drain(..).for_each(TransactionalAcks::give_back);
        if self.aborts_on_drop && tokio::runtime::Handle::try_current().is_ok() {
            let (client, id) = (self.client.clone(), self.id);
            geminga_wire::spawn(async move { drop(client.abort_transaction(id).await) });
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("id", &self.id).finish_non_exhaustive()
    }
}
