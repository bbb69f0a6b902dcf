use std::sync::Arc;
use std::time::Duration;

use geminga_wire::cluster::{RpcMessage, Service};
use geminga_wire::stable_hash;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::protocol::{Operation, Request, Response};
use crate::store::Append;
use crate::{
    BookieError, BookieProtocol, CatalogFile, Copies, Entry, Fence, FileCopy, Found, Holding, Inventory, Origin,
    ReadRange, SegmentKey, Status, Unerased, Usage, Witness,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Twice what a broker lets producers have in flight, so only a bookie that lags behind its quorum reaches it.
const UNANSWERED_BYTES_MAX: usize = 128 << 20;

/// Calls one bookie. A request is sent when its method is called, and in that order.
#[derive(Clone)]
pub struct BookieClient {
    service: Arc<dyn Service<BookieProtocol>>,
    addressee: u64,
    unanswered: Arc<Semaphore>,
    last_answer: Arc<Mutex<Instant>>,
}

/// Sends a request, and takes a value out of the response that it expects.
macro_rules! call {
    ($client:expr, $operation:expr, $expected:pat => $value:expr) => {{
        let response = $client.call($operation.into());
        async move { if let $expected = response.await?.header { Ok($value) } else { Err(misfit()) } }
    }};
}

fn misfit() -> BookieError {
    BookieError::Failed("the answer does not fit the request".into())
}

/// What comes as a blob beside an answer, where a node that does not know it passes over it.
fn beside<T: prost::Message + Default>(blobs: Vec<bytes::Bytes>) -> T {
    blobs.into_iter().next().and_then(|blob| T::decode(blob).ok()).unwrap_or_default()
}

impl BookieClient {
    pub fn new(id: &str, service: Arc<dyn Service<BookieProtocol>>) -> Self {
        Self {
            service,
            addressee: stable_hash(&[id.as_bytes()]),
            unanswered: Arc::new(Semaphore::new(UNANSWERED_BYTES_MAX)),
            last_answer: Arc::new(Mutex::new(Instant::now())),
        }
    }

    /// Of the appends that it was sent.
    pub fn unanswered_bytes(&self) -> usize {
        UNANSWERED_BYTES_MAX - self.unanswered.available_permits()
    }

    /// The time since it last answered an append.
    pub fn silence(&self) -> Duration {
        self.last_answer.lock().elapsed()
    }

    fn call(
        &self,
        request: RpcMessage<Operation>,
    ) -> impl Future<Output = Result<RpcMessage<Response>, BookieError>> + use<> {
        let header = Request { addressee: self.addressee, operation: request.header };
        let reply = self.service.call(RpcMessage { header, blobs: request.blobs });
        async move {
            match tokio::time::timeout(CALL_TIMEOUT, reply).await {
                Ok(Ok(RpcMessage { header, blobs })) => Ok(RpcMessage { header: header?, blobs }),
                Ok(Err(error)) => Err(BookieError::Unreachable(error.0)),
                Err(_) => Err(BookieError::Unreachable("timed out".into())),
            }
        }
    }

    /// Makes the segment's file, which must come before its appends.
    pub fn create(&self, key: SegmentKey, origin: Origin) -> impl Future<Output = Result<(), BookieError>> + use<> {
        call!(self, Operation::Create { key, origin }, Response::Done => ())
    }

    pub fn append(&self, append: Append) -> impl Future<Output = Result<(), BookieError>> + use<> {
        let Append { key, entries, committed, origin } = append;
        let bytes: usize = entries.iter().map(Entry::size).sum();
        let sent = self.unanswered.clone().try_acquire_many_owned(bytes as u32).map(|place| {
            let (ids, blobs) = Entry::pack(entries);
            (place, self.call(RpcMessage { header: Operation::Append { key, ids, committed, origin }, blobs }))
        });
        let last_answer = self.last_answer.clone();
        async move {
            let (_place, response) = sent.map_err(|_| BookieError::Unreachable("it lags too far behind".into()))?;
            response.await.map(|_| *last_answer.lock() = Instant::now())
        }
    }

    /// Returns the highest count of committed entries that the bookie was sent.
    pub fn seal_off(&self, key: SegmentKey) -> impl Future<Output = Result<u64, BookieError>> + use<> {
        call!(self, Operation::SealOff { key }, Response::SealedOff { committed } => committed)
    }

    /// The same. It also returns one more than the highest id that the bookie has ever acknowledged, or 0.
    pub async fn seal_off_for_salvage(&self, key: SegmentKey) -> Result<(u64, u64), BookieError> {
        let answer = self.call(Operation::SealOff { key }.into()).await?;
        let RpcMessage { header: Response::SealedOff { committed }, blobs } = answer else { return Err(misfit()) };
        Ok((committed, beside(blobs)))
    }

    pub fn read(
        &self,
        key: SegmentKey,
        range: ReadRange,
        seal_off: bool,
    ) -> impl Future<Output = Result<Found, BookieError>> + use<> {
        let response = self.call(Operation::Read { key, range, seal_off }.into());
        async move {
            match response.await? {
                RpcMessage { header: Response::Found { ids, through, missing }, blobs } => {
                    Ok(Found { entries: Entry::unpack(ids, blobs)?, through, missing })
                }
                _ => Err(misfit()),
            }
        }
    }

    pub fn trim(&self, key: SegmentKey, fence: Fence) -> impl Future<Output = Result<(), BookieError>> + use<> {
        call!(self, Operation::Trim { key, fence }, Response::Done => ())
    }

    pub fn delete(&self, key: SegmentKey) -> impl Future<Output = Result<(), BookieError>> + use<> {
        call!(self, Operation::Delete { key }, Response::Done => ())
    }

    pub fn discard(&self, key: SegmentKey) -> impl Future<Output = Result<(), BookieError>> + use<> {
        call!(self, Operation::Discard { key }, Response::Done => ())
    }

    /// Which entries a read would return.
    pub fn verify(
        &self,
        key: SegmentKey,
        range: ReadRange,
    ) -> impl Future<Output = Result<Inventory, BookieError>> + use<> {
        call!(self, Operation::Verify { key, range }, Response::Inventory(inventory) => inventory)
    }

    pub fn adopted(&self, keys: Vec<SegmentKey>) -> impl Future<Output = Result<Holding, BookieError>> + use<> {
        call!(self, Operation::Adopted { keys }, Response::Adopted(holding) => holding)
    }

    pub fn status(&self) -> impl Future<Output = Result<Status, BookieError>> + use<> {
        call!(self, Operation::Status, Response::Status(status) => status)
    }

    pub fn witnessed_status(&self) -> impl Future<Output = Result<(Status, Witness), BookieError>> + use<> {
        let response = self.call(Operation::Status.into());
        async move {
            let RpcMessage { header: Response::Status(status), blobs } = response.await? else { return Err(misfit()) };
            Ok((status, beside(blobs)))
        }
    }

    /// Has it compare its mark with metadata's, and raise both. If metadata has gone back, it then says so there.
    pub fn raise_mark(&self) -> impl Future<Output = Result<(), BookieError>> + use<> {
        let response = self.call(RpcMessage { header: Operation::Status, blobs: vec![bytes::Bytes::new()] });
        async move { response.await.map(drop) }
    }

    /// All that it has of a log.
    pub async fn copies_of(&self, log: u64) -> Result<Copies, BookieError> {
        let mut files = Vec::<FileCopy>::new();
        loop {
            let first = files.last().map_or(0, |last| last.segment.saturating_add(1));
            let page = call!(self, Operation::Describe { log, first }, Response::Copies(page) => *page).await?;
            let is_last = !page.has_more || page.files.last().is_none_or(|last| last.segment < first);
            files.extend(page.files);
            if is_last {
                return Ok(Copies { files, has_more: false, ..page });
            }
        }
    }

    /// Waits for its erasures in flight, and until its copy of the catalog has `keys` as they are now.
    pub fn settle(&self, keys: Vec<String>) -> impl Future<Output = Result<(), BookieError>> + use<> {
        call!(self, Operation::Settle { keys }, Response::Done => ())
    }

    /// `None` if it has no such file, or that is damaged.
    pub async fn catalog_file(&self, number: u8) -> Result<Option<CatalogFile>, BookieError> {
        let mut content = Vec::new();
        loop {
            let answer = self.call(Operation::Catalog { number, offset: content.len() as u64 }.into()).await?;
            match answer.blobs.first().filter(|part| !part.is_empty()) {
                Some(part) => content.extend_from_slice(part),
                None => return Ok(CatalogFile::parse(&content)),
            }
        }
    }

    /// `orders` are logs, each with the number of an order.
    pub fn unerased(&self, orders: Vec<(u64, u64)>) -> impl Future<Output = Result<Unerased, BookieError>> + use<> {
        call!(self, Operation::Unerased { orders }, Response::Unerased(left) => left)
    }

    pub fn usage(&self) -> impl Future<Output = Result<Usage, BookieError>> + use<> {
        call!(self, Operation::Usage, Response::Usage(usage) => usage)
    }
}
