use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;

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
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl FrameError {
    pub fn malformed(reason: impl ToString) -> Self {
        Self::Malformed(reason.to_string())
    }
}

/// Cuts a stream into frames, each preceded by its big-endian 32-bit length.
pub struct FrameReader {
    stream: ReadHalf,
    buffer: BytesMut,
    /// Grows with the traffic, so that quiet connections stay small.
    read_bytes: usize,
    limit: usize,
}

impl FrameReader {
    pub fn new(stream: ReadHalf, limit: usize) -> Self {
        Self { stream, buffer: BytesMut::new(), read_bytes: READ_BYTES_MIN, limit }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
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

    async fn fill(&mut self) -> Result<(), FrameError> {
        let held = self.buffer.len();
        let spare = self.buffer.capacity() - held;
        match self.next_size()? {
            // A large frame is read into the buffer that it will keep, along with the start of the next.
            Some(size) if size >= SHARED_BYTES_MIN => {
                if held + spare < PREFIX_BYTES + size {
                    self.move_to_buffer_of(PREFIX_BYTES + size + READ_BYTES_MIN);
                }
            }
            _ if spare >= self.read_bytes / 2 || self.buffer.try_reclaim(self.read_bytes) => {}
            _ => self.move_to_buffer_of(held + self.read_bytes),
        }
        let count = self.stream.read_buf(&mut self.buffer).await?;
        if count == 0 {
            return Err(FrameError::Closed);
        }
        let is_large = self.next_size()?.is_some_and(|size| size >= SHARED_BYTES_MIN);
        if is_large {
            self.read_bytes = READ_BYTES_MIN;
        } else if count >= self.read_bytes / 2 {
            self.read_bytes = (self.read_bytes * 2).min(READ_BYTES_MAX);
        }
        Ok(())
    }

    fn move_to_buffer_of(&mut self, capacity: usize) {
        let mut buffer = BytesMut::with_capacity(capacity);
        buffer.extend_from_slice(&self.buffer);
        self.buffer = buffer;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn frames_survive_any_split_of_the_stream() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let frames: Vec<Vec<u8>> = (0..50).map(|n| vec![n; random.usize(..1 << 18) >> random.u32(..18)]).collect();
            let (mut near, far) = tokio::io::duplex(random.usize(100..100_000));
            let sent = frames.clone();
            tokio::spawn(async move {
                for frame in sent {
                    near.write_u32(frame.len() as u32).await.unwrap();
                    near.write_all(&frame).await.unwrap();
                }
            });
            let mut reader = FrameReader::new(Box::new(far), 1 << 18);
            for frame in frames {
                assert_eq!(reader.next().await.unwrap(), frame);
            }
            assert!(matches!(reader.next().await, Err(FrameError::Closed)));
        }
    }

    #[tokio::test]
    async fn an_oversized_frame_is_refused_before_it_is_read() {
        let mut reader = FrameReader::new(Box::new(&b"GET / HTTP/1.1"[..]), 1 << 20);
        assert!(matches!(reader.next().await, Err(FrameError::TooLarge { .. })));
    }
}
