//! Pulsar's binary protocol.
//!
//! A frame is its length, the command's length, the command and, for sends and deliveries, a [`Payload`].

pub mod acks;
pub mod blanks;
pub mod commands;
mod compression;
mod envelope;
mod handshake;
pub mod keys;
pub mod markers;
mod metadata;
mod payload;
pub mod replica;

use bytes::{Buf, BufMut, Bytes, BytesMut};
pub use compression::Compression;
pub use envelope::Command;
pub use handshake::{Greeting, HandshakeError, handshake, write_command};
pub use metadata::{KeyValue, MessageIdData, MessageMetadata, RoutingMetadata, SingleMessageMetadata};
pub use payload::{Payload, PayloadError, next_in_batch, push_to_batch, uncompressed};

use crate::{FrameError, Outbox, Sink};

pub const PROTOCOL_VERSION: i32 = 21;
pub const MESSAGE_BYTES_DEFAULT: usize = 5 << 20;
/// How much larger than the largest message a frame may be.
pub const FRAME_PADDING_BYTES: usize = 10 << 10;

/// The largest command that a client may send, without its payload. Decoded, it can take many times as much.
pub const REQUEST_BYTES_MAX: usize = 1 << 20;

/// Like [`decode`], for a frame from a client.
pub fn decode_request(frame: Bytes) -> Result<(Command, Bytes), FrameError> {
    match frame.first_chunk().map(|size| u32::from_be_bytes(*size) as usize) {
        Some(size) if size > REQUEST_BYTES_MAX => Err(FrameError::TooLarge { size, limit: REQUEST_BYTES_MAX }),
        _ => decode(frame),
    }
}

/// Splits a frame into its command and whatever follows.
pub fn decode(mut frame: Bytes) -> Result<(Command, Bytes), FrameError> {
    let size = frame.try_get_u32().ok().map(|size| size as usize).filter(|size| *size <= frame.len());
    let size = size.ok_or_else(|| FrameError::malformed("the command is longer than its frame"))?;
    let command = Command::decode(&frame[..size])?;
    frame.advance(size);
    Ok((command, frame))
}

/// Appends all of a frame that comes before its payload.
#[inline]
fn write_head(buffer: &mut BytesMut, command: &Command, payload_bytes: usize) {
    let start = buffer.len();
    buffer.put_u64(0);
    command.encode(buffer);
    let command_size = buffer.len() - start - 8;
    let mut sizes = &mut buffer[start..];
    sizes.put_u32((4 + command_size + payload_bytes) as u32);
    sizes.put_u32(command_size as u32);
}

impl Sink {
    /// Appends one frame. `payload` is empty for all but sends and deliveries.
    pub fn frame(&mut self, command: &Command, payload: &Bytes) {
        write_head(self.buffer(), command, payload.len());
        self.share(payload);
    }

    /// The same, for a payload that is `head` and then `content`.
    pub fn frame_in_two(&mut self, command: &Command, head: &[u8], content: &Bytes) {
        write_head(self.buffer(), command, head.len() + content.len());
        self.buffer().extend_from_slice(head);
        self.share(content);
    }
}

impl Outbox {
    pub fn send(&self, command: impl Into<Command>) {
        self.push(|sink| sink.frame(&command.into(), &Bytes::new()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_command_has_the_bytes_that_pulsar_defines() {
        let command = Command::from(commands::Flow { consumer_id: 0, message_permits: 1000 });
        let mut sink = Sink::default();
        sink.frame(&command, &Bytes::new());
        let frame = sink.buffer().split().freeze();
        assert_eq!(&frame[..], [0, 0, 0, 13, 0, 0, 0, 9, 0x08, 11, 0x5a, 5, 0x08, 0, 0x10, 0xe8, 0x07]);
        assert_eq!(decode(frame.slice(4..)).unwrap(), (command, Bytes::new()));
    }

    #[test]
    fn damaged_frames_never_panic() {
        let mut sink = Sink::default();
        let payload = Payload::encode(&MessageMetadata::default(), b"hello");
        sink.frame(&commands::Send::default().into(), &payload);
        let frame = sink.buffer()[4..].to_vec();
        let (mut random, mut refused) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..20_000 {
            let mut frame = frame[..random.usize(1..=frame.len())].to_vec();
            let at = random.usize(..frame.len());
            frame[at] = random.u8(..);
            refused += usize::from(!decode(frame.into()).is_ok_and(|(_, rest)| Payload::parse(rest).is_ok()));
        }
        assert!(refused > 15_000);
    }
}
