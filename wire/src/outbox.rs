use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use crate::memory::{Charge, Share};
use crate::transport::WriteHalf;

/// Below this, copying is cheaper than one more element in a vectored write.
const SHARED_BYTES_MIN: usize = 2 << 10;
/// While memory is scarce, a peer must take this much, or all that waits for it, in each span.
const PACE_BYTES: usize = 64 << 10;
const PACE_SPAN: Duration = Duration::from_secs(2);
/// How often an empty outbox looks whether its share has room again.
const ROOM_POLL: Duration = Duration::from_millis(50);
/// An idle outbox keeps the buffers of a write up to this size.
const IDLE_BYTES_MAX: usize = 1 << 10;

/// The bytes waiting to be written to one connection. Any task may add to it; one task writes it out.
///
/// Adding never waits. Whoever adds in bulk bounds the queue by [`Outbox::has_room`] and [`Outbox::room`].
#[derive(Clone, Default)]
pub struct Outbox(Arc<OutboxState>);

#[derive(Default)]
struct OutboxState {
    sink: Mutex<Sink>,
    queued_bytes: AtomicUsize,
    filled: Notify,
    drained: Notify,
    /// Held by the first of those who wait in turn.
    turn: tokio::sync::Mutex<()>,
    share: Option<Share>,
    /// Set under the sink's lock.
    is_closed: AtomicBool,
    is_evicted: AtomicBool,
    evicted: Notify,
}

#[derive(Default)]
pub struct Sink {
    chunks: Vec<Bytes>,
    chunk_bytes: usize,
    tail: BytesMut,
    charge: Option<Charge>,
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
    /// One that is charged to `share`. While that is scarce, a peer that stops reading is given up on.
    pub fn within(share: &Share) -> Self {
        let sink = Mutex::new(Sink { charge: Some(share.charge(0)), ..Sink::default() });
        Self(Arc::new(OutboxState { sink, share: Some(share.clone()), ..OutboxState::default() }))
    }

    /// Lets `write` append whole frames. Does nothing once the outbox is closed.
    pub fn push(&self, write: impl FnOnce(&mut Sink)) {
        let mut sink = self.0.sink.lock();
        if self.is_closed() {
            return;
        }
        let before = sink.len();
        write(&mut sink);
        let after = sink.len();
        self.0.queued_bytes.fetch_add(after - before, Ordering::Relaxed);
        sink.charge.iter_mut().for_each(|charge| charge.cover(after));
        drop(sink);
        if before == 0 {
            self.0.filled.notify_one();
        }
    }

    pub fn queued_bytes(&self) -> usize {
        self.0.queued_bytes.load(Ordering::Relaxed)
    }

    /// Whether it holds less than `limit`, and less than `times_free` times what its share has free.
    pub fn has_room(&self, limit: usize, times_free: usize) -> bool {
        let queued = self.queued_bytes();
        queued < limit && self.0.share.as_ref().is_none_or(|share| queued < times_free * share.free())
    }

    /// Waits until [`Outbox::has_room`], or the outbox is closed.
    pub async fn room(&self, limit: usize, times_free: usize) {
        loop {
            let drained = self.0.drained.notified();
            if self.has_room(limit, times_free) || self.is_closed() {
                return;
            } else if self.queued_bytes() > 0 {
                drained.await;
            } else {
                tokio::time::sleep(ROOM_POLL).await;
            }
        }
    }

    /// Like [`Outbox::room`], for one of many. Each write then wakes only those that it has made room for.
    pub async fn room_in_turn(&self, limit: usize) {
        let _turn = self.0.turn.lock().await;
        self.room(limit, 1).await;
    }

    /// Resolves once its peer has been given up on for reading too slowly.
    pub async fn evicted(&self) {
        let evicted = self.0.evicted.notified();
        if !self.0.is_evicted.load(Ordering::Acquire) {
            evicted.await;
        }
    }

    /// What is already queued is still written.
    pub fn close(&self) {
        drop(self.lock_and_close());
        self.0.filled.notify_one();
        self.0.drained.notify_waiters();
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed.load(Ordering::SeqCst)
    }

    fn lock_and_close(&self) -> MutexGuard<'_, Sink> {
        let sink = self.0.sink.lock();
        self.0.is_closed.store(true, Ordering::SeqCst);
        sink
    }

    /// Writes until the outbox is closed and empty. However it ends, the outbox is closed afterwards.
    pub async fn write_to(&self, mut stream: WriteHalf) -> io::Result<()> {
        let _close = CloseOnDrop(self);
        let (mut chunks, mut largest) = (Vec::new(), 0);
        loop {
            let (closed, charge) = {
                let mut sink = self.0.sink.lock();
                sink.cut_tail();
                largest = largest.max(std::mem::take(&mut sink.chunk_bytes));
                std::mem::swap(&mut chunks, &mut sink.chunks);
                if chunks.is_empty() && self.0.share.is_some() && std::mem::take(&mut largest) > IDLE_BYTES_MAX {
                    chunks = Default::default();
                    sink.chunks = Default::default();
                    sink.tail = Default::default();
                }
                (
                    self.is_closed(),
                    sink.charge.as_mut().filter(|charge| charge.bytes() > 0).map(|charge| charge.split_off(usize::MAX)),
                )
            };
            if !chunks.is_empty() {
                self.write_chunks(&mut stream, &chunks).await?;
                chunks.clear();
                if charge.is_some() {
                    drop(charge);
                    self.0.drained.notify_waiters();
                }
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
            self.at_pace(async {
                let mut written = 0;
                while written < PACE_BYTES && !rest.is_empty() {
                    let count = stream.write_vectored(rest).await?;
                    if count == 0 {
                        return Err(io::ErrorKind::WriteZero.into());
                    }
                    IoSlice::advance_slices(&mut rest, count);
                    written += count;
                    self.0.queued_bytes.fetch_sub(count, Ordering::Relaxed);
                    self.0.drained.notify_waiters();
                }
                Ok(())
            })
            .await?;
        }
        self.at_pace(stream.flush()).await
    }

    async fn at_pace(&self, write: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let Some(share) = &self.0.share else { return write.await };
        let mut write = std::pin::pin!(write);
        // Most writes end at once, and need no timer.
        if let Some(written) = write.as_mut().now_or_never() {
            return written;
        }
        loop {
            match tokio::time::timeout(PACE_SPAN, &mut write).await {
                Ok(written) => return written,
                Err(_) if share.is_scarce() => {
                    self.0.is_evicted.store(true, Ordering::Release);
                    self.0.evicted.notify_waiters();
                    return Err(io::ErrorKind::TimedOut.into());
                }
                Err(_) => {}
            }
        }
    }
}

struct CloseOnDrop<'a>(&'a Outbox);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        *self.0.lock_and_close() = Sink::default();
        self.0.0.drained.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_stops_reading_is_given_up_on_only_while_memory_is_scarce() {
        let share = Share::new(8 << 20);
        let (outbox, (near, _far)) = (Outbox::within(&share), tokio::io::duplex(1000));
        let writer = outbox.clone();
        tokio::spawn(async move { writer.write_to(Box::new(near)).await });
        while outbox.has_room(usize::MAX, 1) {
            outbox.push(|sink| sink.share(&vec![0; 64 << 10].into()));
        }
        assert_eq!(share.used(), 4 << 20);
        assert!(tokio::time::timeout(Duration::from_secs(60), outbox.evicted()).await.is_err());

        let (others, newcomer) = (share.charge(4 << 20), Outbox::within(&share));
        assert!(!newcomer.has_room(1, 1));
        tokio::time::timeout(2 * PACE_SPAN, newcomer.room(1, 1)).await.unwrap();
        outbox.evicted().await;
        assert_eq!(share.used(), others.bytes());
    }
}
