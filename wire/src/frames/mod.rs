mod budget;

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;

use self::budget::{Budget, PACE_SPAN_MIN};
use crate::memory::FrameShares;
use crate::transport::ReadHalf;

const PREFIX_BYTES: usize = 4;
const READ_BYTES_MIN: usize = 4 << 10;
const READ_BYTES_MAX: usize = 128 << 10;
/// Smaller frames are copied out, so that one kept in a cache does not pin a whole read buffer.
const SHARED_BYTES_MIN: usize = 32 << 10;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the connection was closed")]
    Closed,
    #[error("a frame of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("malformed frame: {0}")]
    Malformed(String),
    #[error("a frame came too slowly while others were waiting for its memory")]
    SlowSender,
    #[error("it read too slowly while others were waiting for its memory")]
    SlowReader,
    #[error("its sends are over the publish rate, and there is no memory left to hold them back in")]
    OverRate,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl FrameError {
    pub fn malformed(reason: impl ToString) -> Self {
        Self::Malformed(reason.to_string())
    }

    /// For a server that closes a connection. Counts a refusal, if it is one, and says whether the peer is to blame.
    #[cfg(feature = "cluster")]
    pub fn count_as_fault(&self) -> bool {
        use crate::Limit;
        match self {
            Self::Closed | Self::Io(_) => return false,
            Self::Malformed(_) => {}
            Self::TooLarge { .. } => Limit::FrameSize.count_refusal(),
            Self::SlowSender => Limit::SlowSender.count_refusal(),
            Self::SlowReader => Limit::SlowReader.count_refusal(),
            Self::OverRate => Limit::PublishRate.count_refusal(),
        }
        true
    }
}

/// Cuts a stream into frames, each preceded by its big-endian 32-bit length.
pub struct FrameReader {
    stream: ReadHalf,
    buffer: BytesMut,
    /// Grows with the traffic, so that quiet connections stay small.
    read_bytes: usize,
    limit: usize,
    /// The buffer was made for one large frame.
    is_oversized: bool,
    /// The buffer is shared with a large frame, which it would keep in memory.
    is_pinning: bool,
    budget: Option<Budget>,
}

impl FrameReader {
    pub fn new(stream: ReadHalf, limit: usize) -> Self {
        let (buffer, read_bytes) = (BytesMut::new(), READ_BYTES_MIN);
        Self { stream, buffer, read_bytes, limit, is_oversized: false, is_pinning: false, budget: None }
    }

    /// A frame of more than a few KiB is then read only once `shares` have room for all of it. It is paid for until
    /// the next call of [`FrameReader::settle`], or the next read.
    pub fn within(self, shares: &FrameShares) -> Self {
        Self { budget: Some(Budget::new(shares)), ..self }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// All that follows the frames that were taken.
    pub fn into_rest(self) -> ReadHalf {
        Box::new(AsyncReadExt::chain(io::Cursor::new(self.buffer.to_vec()), self.stream))
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Bytes, FrameError> {
        loop {
            if let Some(frame) = self.buffered()? {
                return Ok(frame);
            }
            self.fill().await?;
        }
    }

    /// The next frame, if it has already been read.
    pub fn buffered(&mut self) -> Result<Option<Bytes>, FrameError> {
        let Some(size) = self.next_size()?.filter(|size| self.buffer.len() >= PREFIX_BYTES + size) else {
            return Ok(None);
        };
        self.buffer.advance(PREFIX_BYTES);
        self.is_pinning |= std::mem::take(&mut self.is_oversized);
        if size >= SHARED_BYTES_MIN {
            return Ok(Some(self.buffer.split_to(size).freeze()));
        }
        let frame = Bytes::copy_from_slice(&self.buffer[..size]);
        self.buffer.advance(size);
        Ok(Some(frame))
    }

    fn next_size(&self) -> Result<Option<usize>, FrameError> {
        match self.buffer.first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize) {
            Some(size) if size > self.limit => Err(FrameError::TooLarge { size, limit: self.limit }),
            size => Ok(size),
        }
    }

    /// Gives back the memory of the frames that were taken. Returns whether the caller may now pause: it may not in
    /// the middle of a large frame, whose memory others may be waiting for.
    pub fn settle(&mut self) -> bool {
        if std::mem::take(&mut self.is_pinning) {
            // No more than the start of the next frame is left in it.
            self.move_to_buffer_of(self.buffer.len());
            if let Some(budget) = &mut self.budget {
                budget.reservation = None;
                budget.has_used_a_reservation = true;
            }
        }
        !self.is_oversized && !self.awaits_memory()
    }

    pub fn awaits_memory(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| budget.waiting.is_some())
    }

    /// Goes back to the smallest buffer, if little is in it. Traffic makes it grow again.
    pub fn shrink(&mut self) {
        if self.settle() && self.read_bytes > READ_BYTES_MIN && self.buffer.len() < READ_BYTES_MIN {
            self.set_read_bytes(READ_BYTES_MIN);
            self.move_to_buffer_of(self.buffer.len());
        }
    }

    async fn fill(&mut self) -> Result<(), FrameError> {
        self.settle();
        let held = self.buffer.len();
        let spare = self.buffer.capacity() - held;
        match self.next_size()? {
            Some(_) if self.is_oversized => {}
            // A large frame is read into the buffer that it will keep, along with the start of the next.
            Some(size) if size >= SHARED_BYTES_MIN || (size > self.read_bytes && !self.try_burst_of(2 * size)) => {
                if self.budget.is_some() && held < READ_BYTES_MIN / 2 {
                    // A mere announcement gets no memory.
                    self.reserve(READ_BYTES_MIN - held);
                } else {
                    let capacity = PREFIX_BYTES + size + READ_BYTES_MIN;
                    if let Some(budget) = &mut self.budget {
                        budget.reserve(capacity).await;
                    }
                    self.move_to_buffer_of(capacity);
                    self.is_oversized = true;
                    self.set_read_bytes(READ_BYTES_MIN);
                }
            }
            _ if spare >= self.read_bytes / 2 => {}
            _ => self.reserve(self.read_bytes),
        }
        let count = self.read().await?;
        if count == 0 {
            return Err(FrameError::Closed);
        }
        let is_large = self.is_oversized || self.next_size()?.is_some_and(|size| size >= SHARED_BYTES_MIN);
        if !is_large && count >= self.read_bytes / 2 && self.read_bytes < READ_BYTES_MAX {
            self.try_burst_of(self.read_bytes * 2);
        }
        Ok(())
    }

    async fn read(&mut self) -> Result<usize, FrameError> {
        let Some(reservation) = self.budget.as_mut().and_then(|budget| budget.reservation.as_mut()) else {
            return Ok(self.stream.read_buf(&mut self.buffer).await?);
        };
        loop {
            // What has come meanwhile counts, so a delay of our own is not held against the sender.
            let read = tokio::time::timeout(PACE_SPAN_MIN / 2, self.stream.read_buf(&mut self.buffer)).await.ok();
            let count = read.transpose()?;
            if self.buffer.capacity() - self.buffer.len() > READ_BYTES_MIN {
                reservation.check_pace(self.buffer.len())?;
            }
            if let Some(count) = count {
                return Ok(count);
            }
        }
    }

    fn try_burst_of(&mut self, bytes: usize) -> bool {
        let bytes = bytes.next_power_of_two().min(READ_BYTES_MAX);
        let may_grow = |budget: &Budget| budget.waiting.is_none() && budget.shares.bursts().free() >= 8 * bytes;
        let has_room = self.budget.as_ref().is_none_or(may_grow);
        if has_room {
            self.set_read_bytes(bytes);
        }
        has_room
    }

    fn set_read_bytes(&mut self, bytes: usize) {
        self.read_bytes = bytes;
        if let Some(budget) = &mut self.budget {
            budget.burst = (bytes > READ_BYTES_MIN).then(|| budget.shares.bursts().charge(bytes));
        }
    }

    fn reserve(&mut self, bytes: usize) {
        if !self.buffer.try_reclaim(bytes) {
            self.move_to_buffer_of(self.buffer.len() + bytes);
        }
    }

    fn move_to_buffer_of(&mut self, capacity: usize) {
        let mut buffer = BytesMut::with_capacity(capacity);
        buffer.extend_from_slice(&self.buffer);
        self.buffer = buffer;
    }
}

#[cfg(test)]
mod tests;
