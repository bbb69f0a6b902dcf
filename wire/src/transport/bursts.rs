use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

const BUFFER_BYTES: usize = 256 << 10;
const LENT_MAX: usize = 32;
/// A read of this much is taken as a sign of more to come.
const BUSY_BYTES: usize = 2 << 10;

/// The buffers that accepted sockets share, and how many more are lent out.
static POOL: Mutex<(Vec<BytesMut>, usize)> = Mutex::new((Vec::new(), 0));

/// A socket beneath TLS. rustls asks for a few KiB at a time, so a buffer saves most system calls.
pub(super) struct Bursts {
    socket: TcpStream,
    buffer: Option<BytesMut>,
    is_borrower: bool,
    is_busy: bool,
}

impl Bursts {
    pub(super) fn with_own_buffer(socket: TcpStream) -> Self {
        Self { socket, buffer: Some(BytesMut::with_capacity(BUFFER_BYTES)), is_borrower: false, is_busy: false }
    }

    /// For one of thousands. It has a buffer only while data flows, and does without if all are lent out.
    pub(super) fn borrowing(socket: TcpStream) -> Self {
        Self { socket, buffer: None, is_borrower: true, is_busy: false }
    }

    fn borrow() -> Option<BytesMut> {
        let (spare, lent) = &mut *POOL.lock();
        (*lent < LENT_MAX).then(|| {
            *lent += 1;
            spare.pop().unwrap_or_default()
        })
    }

    fn give_back(&mut self) {
        if let Some(mut buffer) = self.buffer.take_if(|_| self.is_borrower) {
            buffer.clear();
            let (spare, lent) = &mut *POOL.lock();
            *lent -= 1;
            spare.push(buffer);
        }
    }
}

impl Drop for Bursts {
    fn drop(&mut self) {
        self.give_back();
    }
}

impl AsyncRead for Bursts {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.buffer.is_none() && this.is_busy {
            this.buffer = Self::borrow();
        }
        let Some(buffer) = &mut this.buffer else {
            let room = into.remaining();
            ready!(Pin::new(&mut this.socket).poll_read(cx, into))?;
            this.is_busy = room - into.remaining() >= BUSY_BYTES;
            return Poll::Ready(Ok(()));
        };
        if buffer.is_empty() {
            buffer.reserve(BUFFER_BYTES);
            let Poll::Ready(count) = pin!(this.socket.read_buf(buffer)).poll(cx) else {
                this.give_back();
                return Poll::Pending;
            };
            this.is_busy = count? >= BUSY_BYTES;
        }
        let count = buffer.len().min(into.remaining());
        into.put_slice(&buffer[..count]);
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Bursts {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
