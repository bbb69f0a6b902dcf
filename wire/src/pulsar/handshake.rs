//! How a client opens a connection to a broker. The SDK and the replicator both do so.

use std::time::Duration;

use tokio::io::AsyncWriteExt;

use super::commands::{self, Connect, FeatureFlags};
use super::{Command, MESSAGE_BYTES_DEFAULT, PROTOCOL_VERSION, decode};
use crate::transport::WriteHalf;
use crate::{FrameError, FrameReader};

/// What the broker has said of itself.
pub struct Greeting {
    pub message_bytes_max: usize,
    pub features: FeatureFlags,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("{}", .0.message)]
    Refused(commands::Error),
    #[error(transparent)]
    Broken(FrameError),
    #[error("it does not answer as a broker does; check the port and the scheme")]
    NoBroker,
}

/// For a connection that has no outbox yet.
pub async fn write_command(write: &mut WriteHalf, command: impl Into<Command>) -> std::io::Result<()> {
    let mut frame = bytes::BytesMut::new();
    super::write_head(&mut frame, &command.into(), 0);
    write.write_all(&frame).await?;
    write.flush().await
}

/// Sends `connect`, with the protocol's version and Geminga's flag added, and reads the answer.
pub async fn handshake(
    frames: &mut FrameReader,
    write: &mut WriteHalf,
    mut connect: Connect,
    timeout: Duration,
) -> Result<Greeting, HandshakeError> {
    connect.protocol_version = Some(PROTOCOL_VERSION);
    connect.feature_flags.get_or_insert_default().supports_geminga = Some(true);
    let exchange = async {
        write_command(write, connect).await?;
        frames.next().await.and_then(decode)
    };
    match tokio::time::timeout(timeout, exchange).await {
        Ok(Ok((Command::Connected(connected), _))) => Ok(Greeting {
            message_bytes_max: connected.max_message_size.map_or(MESSAGE_BYTES_DEFAULT, |size| size.max(0) as usize),
            features: connected.feature_flags.unwrap_or_default(),
        }),
        Ok(Ok((Command::Error(refusal), _))) => Err(HandshakeError::Refused(refusal)),
        Ok(Err(error @ (FrameError::Closed | FrameError::Io(_)))) => Err(HandshakeError::Broken(error)),
        _ => Err(HandshakeError::NoBroker),
    }
}
