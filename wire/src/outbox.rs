use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use crate::transport::WriteHalf;

/// Below this, copying is cheaper than one more element in a vectored write.
const SHARED_BYTES_MIN: usize = 2 << 10;

/// The bytes waiting to be written to one connection. Any task may add to it; one task writes it out.
///
/// Adding never waits. Whoever adds in bulk bounds the queue by [`Outbox::queued_bytes`] and [`Outbox::below`].
#[derive(Clone, Default)]
pub struct Outbox(Arc<Shared>);

#[derive(Default)]
struct Shared {
    sink: Mutex<Sink>,
    queued_bytes: AtomicUsize,
    filled: Notify,
    drained: Notify,
}

#[derive(Default)]
pub struct Sink {
    chunks: Vec<Bytes>,
    chunk_bytes: usize,
    tail: BytesMut,
    closed: bool,
}

impl Sink {
    pub fn buffer(&mut self) -> &mut BytesMut {
        &mut self.tail
    }

    /// Appends `bytes`, without copying them if they are many.
    pub fn share(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARED_BYTES_MIN {
            return self.tail.extend_from_slice(bytes);
        }
        self.cut_tail();
        self.chunk_bytes += bytes.len();
        self.chunks.push(bytes.clone());
    }

    fn cut_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunk_bytes += self.tail.len();
            self.chunks.push(self.tail.split().freeze());
        }
    }

    fn len(&self) -> usize {
        self.chunk_bytes + self.tail.len()
    }
}

impl Outbox {
    /// Lets `write` append whole frames. Does nothing once the outbox is closed.
    pub fn push(&self, write: impl FnOnce(&mut Sink)) {
        let mut sink = self.0.sink.lock();
        if sink.closed {
            return;
        }
        let before = sink.len();
        write(&mut sink);
        self.0.queued_bytes.fetch_add(sink.len() - before, Ordering::Relaxed);
        drop(sink);
        if before == 0 {
            self.0.filled.notify_one();
        }
    }

    pub fn queued_bytes(&self) -> usize {
        self.0.queued_bytes.load(Ordering::Relaxed)
    }

    /// Waits until fewer than `limit` bytes are queued, or the outbox is closed.
    pub async fn below(&self, limit: usize) {
        loop {
            let drained = self.0.drained.notified();
            if self.queued_bytes() < limit || self.is_closed() {
                return;
            }
            drained.await;
        }
    }

    /// What is already queued is still written.
    pub fn close(&self) {
        self.0.sink.lock().closed = true;
        self.0.filled.notify_one();
        self.0.drained.notify_waiters();
    }

    pub fn is_closed(&self) -> bool {
        self.0.sink.lock().closed
    }

    /// Writes until the outbox is closed and empty. However it ends, the outbox is closed afterwards.
    pub async fn write_to(&self, mut stream: WriteHalf) -> io::Result<()> {
        let _close = CloseOnDrop(self);
        let mut chunks = Vec::new();
        loop {
            let closed = {
                let mut sink = self.0.sink.lock();
                sink.cut_tail();
                sink.chunk_bytes = 0;
                std::mem::swap(&mut chunks, &mut sink.chunks);
                sink.closed
            };
            if !chunks.is_empty() {
                self.write_chunks(&mut stream, &chunks).await?;
                chunks.clear();
            } else if closed {
                return stream.shutdown().await;
            } else {
                self.0.filled.notified().await;
            }
        }
    }

    async fn write_chunks(&self, stream: &mut WriteHalf, chunks: &[Bytes]) -> io::Result<()> {
        let mut slices: Vec<IoSlice<'_>> = chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let count = stream.write_vectored(rest).await?;
            if count == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut rest, count);
            self.0.queued_bytes.fetch_sub(count, Ordering::Relaxed);
            self.0.drained.notify_waiters();
        }
        stream.flush().await
    }
}

struct CloseOnDrop<'a>(&'a Outbox);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        *self.0.0.sink.lock() = Sink { closed: true, ..Sink::default() };
        self.0.0.drained.notify_waiters();
    }
}
