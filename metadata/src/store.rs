use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bincode::{Decode, Encode};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use geminga_wire::Backoff;
use tokio::time::Instant;

use crate::Error;
use crate::record::{self, Record};

/// Counts the store's changes. A key's revision is that of the transaction that last wrote it.
/// Transactions that are committed at the same time, on different keys, may share one.
pub type Revision = u64;
pub type LeaseId = u64;

/// The revision of a key that does not exist.
pub const ABSENT: Revision = 0;
/// etcd's default, which every back end enforces.
pub const OPERATIONS_MAX: usize = 128;
/// etcd's default of 1.5 MiB, less room for the keys' prefix and the encoding.
pub const REQUEST_BYTES_MAX: usize = 1408 << 10;
pub const PAGE_ITEMS: u32 = 512;

const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Item {
    pub key: String,
    pub value: Vec<u8>,
    pub revision: Revision,
}

impl Item {
    pub fn decode<R: Record>(&self) -> Result<R, Error> {
        record::decode(&self.key, &self.value)
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Page {
    pub items: Vec<Item>,
    /// The keys among them that belong to a lease.
    pub leased: Vec<String>,
    /// The store's revision when the page was read.
    pub revision: Revision,
    pub has_more: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Change {
    pub key: String,
    /// `None` for a deletion.
    pub value: Option<Vec<u8>>,
    pub revision: Revision,
    pub is_leased: bool,
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Operation {
    Put { key: String, value: Vec<u8>, lease: Option<LeaseId> },
    Delete { key: String },
    DeletePrefix { prefix: String },
}

/// Operations that all happen, if every guard holds. As in etcd, no key may be both put and touched again.
#[derive(Clone, Debug, Default, Encode, Decode)]
#[must_use]
pub struct Txn {
    pub guards: Vec<(String, Revision)>,
    /// Prefixes under which there must be no key.
    pub empty_prefixes: Vec<String>,
    pub operations: Vec<Operation>,
}

impl Txn {
    pub fn guard(mut self, key: impl Into<String>, revision: Revision) -> Self {
        self.guards.push((key.into(), revision));
        self
    }

    pub fn guard_empty(mut self, prefix: impl Into<String>) -> Self {
        self.empty_prefixes.push(prefix.into());
        self
    }

    pub fn put(self, key: impl Into<String>, value: &impl Record) -> Self {
        self.with(Operation::Put { key: key.into(), value: record::encode(value), lease: None })
    }

    /// A put that is guarded by the key's own revision.
    pub fn replace(self, key: impl Into<String>, revision: Revision, value: &impl Record) -> Self {
        let key = key.into();
        self.guard(key.clone(), revision).put(key, value)
    }

    /// Like [`Txn::replace`], as the operation that [`Metadata::settle`] reads the outcome back from.
    pub fn replace_first(self, key: impl Into<String>, revision: Revision, value: &impl Record) -> Self {
        let mut txn = self.replace(key, revision, value);
        txn.operations.rotate_right(1);
        txn
    }

    /// The key is deleted when the lease ends.
    pub fn put_leased(self, key: impl Into<String>, value: &impl Record, lease: LeaseId) -> Self {
        self.with(Operation::Put { key: key.into(), value: record::encode(value), lease: Some(lease) })
    }

    pub fn delete(self, key: impl Into<String>) -> Self {
        self.with(Operation::Delete { key: key.into() })
    }

    pub fn delete_prefix(self, prefix: impl Into<String>) -> Self {
        self.with(Operation::DeletePrefix { prefix: prefix.into() })
    }

    /// With the guards and operations of `other` too.
    pub fn and(mut self, other: Self) -> Self {
        self.guards.extend(other.guards);
        self.empty_prefixes.extend(other.empty_prefixes);
        self.operations.extend(other.operations);
        self
    }

    pub fn with(mut self, operation: Operation) -> Self {
        self.operations.push(operation);
        self
    }

    /// What counts against [`OPERATIONS_MAX`].
    pub(crate) fn width(&self) -> usize {
        self.operations.len().max(self.guards.len() + self.empty_prefixes.len())
    }

    /// What counts against [`REQUEST_BYTES_MAX`].
    pub(crate) fn bytes(&self) -> usize {
        let guard_bytes = self.guards.iter().map(|(key, _)| key).chain(&self.empty_prefixes).map(String::len);
        let operation_bytes = self.operations.iter().map(|operation| match operation {
            Operation::Put { key, value, .. } => key.len() + value.len(),
            Operation::Delete { key } | Operation::DeletePrefix { prefix: key } => key.len(),
        });
        guard_bytes.chain(operation_bytes).sum()
    }

    pub(crate) fn has_put(&self) -> bool {
        self.operations.iter().any(|operation| matches!(operation, Operation::Put { .. }))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let (count, bytes) = (self.width(), self.bytes());
        if count > OPERATIONS_MAX || bytes > REQUEST_BYTES_MAX {
            return Err(Error::Invalid(format!("{count} operations and {bytes} bytes are over the limits")));
        }
        for operation in &self.operations {
            let Operation::Put { key, .. } = operation else { continue };
            let touches = |other: &&Operation| match other {
                Operation::Put { key: other, .. } | Operation::Delete { key: other } => other == key,
                Operation::DeletePrefix { prefix } => key.starts_with(prefix),
            };
            if self.operations.iter().filter(touches).count() > 1 {
                return Err(Error::Invalid(format!("{key} is written twice")));
            }
        }
        Ok(())
    }
}

/// Batches of changes, in order, each of whole revisions. It ends after its first error.
pub type Watch = BoxStream<'static, Result<Vec<Change>, Error>>;

/// What a store must offer. Every call is linearizable, shows only durable state, and ends within a bounded time.
pub trait Backend: Send + Sync + 'static {
    fn get(&self, key: &str) -> BoxFuture<'static, Result<Option<Item>, Error>>;
    /// Up to `limit` keys that start with `prefix` and sort after `after`.
    fn list(&self, prefix: &str, after: &str, limit: u32) -> BoxFuture<'static, Result<Page, Error>>;
    /// The same, of the keys that sort before `end`. etcd goes through the whole range, whatever the limit.
    fn list_before(&self, prefix: &str, after: &str, end: &str, limit: u32) -> BoxFuture<'static, Result<Page, Error>> {
        let (page, end) = (self.list(prefix, after, limit), end.to_owned());
        Box::pin(async move {
            let mut page = page.await?;
            page.has_more &= page.items.last().is_some_and(|last| last.key < end);
            page.items.retain(|item| item.key < end);
            page.leased.retain(|key| *key < end);
            Ok(page)
        })
    }
    fn commit(&self, txn: Txn) -> BoxFuture<'static, Result<Revision, Error>>;
    /// The changes under `prefix` that are later than `after`.
    fn watch(&self, prefix: &str, after: Revision) -> Watch;
    fn grant(&self, ttl: Duration) -> BoxFuture<'static, Result<LeaseId, Error>>;
    fn renew(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>>;
    /// Ends a lease, if it has not ended.
    fn revoke(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>>;
}

/// How [`Metadata::update`] sends each of its transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteMode {
    /// By [`Backend::commit`]: an unknown outcome ends the update with `Unavailable`.
    Commit,
    /// By [`Metadata::settle`], whose rules the transaction must follow.
    Settle,
}

/// A handle on any back end.
#[derive(Clone)]
pub struct Metadata {
    backend: Arc<dyn Backend>,
    watches_end: tokio::sync::watch::Sender<()>,
}

impl Deref for Metadata {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.backend
    }
}

impl Metadata {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, watches_end: Default::default() }
    }

    /// The back end's watch, until [`Metadata::end_watches`].
    pub fn watch(&self, prefix: &str, after: Revision) -> Watch {
        let (kept, mut end) = (self.watches_end.clone(), self.watches_end.subscribe());
        let ended = async move {
            let _kept = kept;
            end.changed().await
        };
        Box::pin(futures_util::StreamExt::take_until(self.backend.watch(prefix, after), ended))
    }

    /// For a store that has gone back in time. A watch that began at a revision of its lost past misses changes.
    pub fn end_watches(&self) {
        self.watches_end.send_replace(());
    }

    pub async fn read<R: Record>(&self, key: &str) -> Result<Option<(R, Revision)>, Error> {
        self.get(key).await?.map(|item| Ok((item.decode()?, item.revision))).transpose()
    }

    /// Every page. The revision is the first page's, so a watch from it misses nothing.
    pub async fn list_all(&self, prefix: &str) -> Result<Page, Error> {
        let mut all = self.list(prefix, "", PAGE_ITEMS).await?;
        while let Some(last) = all.items.last().filter(|_| all.has_more) {
            let page = self.list(prefix, &last.key, PAGE_ITEMS).await?;
            all.has_more = page.has_more;
            all.items.extend(page.items);
            all.leased.extend(page.leased);
        }
        Ok(all)
    }

    /// The keys under `prefix`, less the prefix.
    pub async fn names(&self, prefix: &str) -> Result<Vec<String>, Error> {
        Ok(self.list_all(prefix).await?.items.into_iter().map(|item| item.key[prefix.len()..].into()).collect())
    }

    /// Commits, and retries until the outcome is known: `Conflict` then means that it has not landed and never will.
    ///
    /// The outcome is read back from the key of the first operation, which only the caller may write. Unless the
    /// transaction guards that key, landing twice must do no harm.
    pub async fn settle(&self, txn: Txn) -> Result<Revision, Error> {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        let (mut backoff, mut may_have_landed) = (Backoff::from_millis(20, 1000), false);
        loop {
            let outcome = match self.commit(txn.clone()).await {
                Err(Error::Conflict) if may_have_landed => self.landed(&txn).await,
                // A refusal, say of a password that has just changed, tells nothing of the earlier try.
                Err(Error::Invalid(reason)) if may_have_landed => Err(Error::Unavailable(reason)),
                outcome => outcome,
            };
            if !matches!(outcome, Err(Error::Unavailable(_))) || Instant::now() >= deadline {
                return outcome;
            }
            may_have_landed = true;
            backoff.wait().await;
        }
    }

    /// Settles one after another, and returns the last one's revision. Each lands only while the latest of their first
    /// puts still stands, since the store may go back in time between two.
    pub async fn settle_in_turn(&self, txns: impl IntoIterator<Item = Txn>) -> Result<Revision, Error> {
        let (mut earlier, mut revision) = (None, ABSENT);
        for mut txn in txns {
            txn.guards.extend(earlier.clone());
            let key = match txn.operations.first() {
                Some(Operation::Put { key, .. }) => Some(key.clone()),
                _ => None,
            };
            revision = self.settle(txn).await?;
            earlier = key.map(|key| (key, revision)).or(earlier);
        }
        Ok(revision)
    }

    /// Writes the transaction that `plan` makes from what it reads, and plans again after a conflict.
    ///
    /// Returns the write's revision and the value that came with its plan, or `Conflict` after `attempts` of them. A
    /// plan without operations writes nothing, and has no revision.
    pub async fn update<T, E: From<Error>, F: Future<Output = Result<(Txn, T), E>>>(
        &self,
        mode: WriteMode,
        attempts: usize,
        mut plan: impl FnMut() -> F,
    ) -> Result<(Revision, T), E> {
        for _ in 0..attempts {
            let (txn, value) = plan().await?;
            let outcome = match mode {
                _ if txn.operations.is_empty() => Ok(ABSENT),
                WriteMode::Commit => self.commit(txn).await,
                WriteMode::Settle => self.settle(txn).await,
            };
            if outcome != Err(Error::Conflict) {
                return Ok((outcome?, value));
            }
        }
        Err(Error::Conflict.into())
    }

    async fn landed(&self, txn: &Txn) -> Result<Revision, Error> {
        match txn.operations.first() {
            Some(Operation::Put { key, value, .. }) => {
                let is_ours = |item: &Item| item.value == *value && !txn.guards.contains(&(key.clone(), item.revision));
                self.get(key).await?.filter(is_ours).map(|item| item.revision).ok_or(Error::Conflict)
            }
            Some(Operation::Delete { key }) => {
                let page = self.list(key, "", 1).await?;
                if page.items.iter().any(|item| item.key == *key) { Err(Error::Conflict) } else { Ok(page.revision) }
            }
            _ => Err(Error::Invalid("its outcome cannot be read back".into())),
        }
    }
}
