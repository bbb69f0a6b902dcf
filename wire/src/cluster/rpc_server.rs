use std::sync::Arc;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::task::JoinSet;

use super::{FRAME_BYTES_MAX, Protocol, Service, codec};
use crate::transport::{Listener, ReadHalf};
use crate::{FrameError, FrameReader, Outbox};

// A connection is not read while it is over any of these.
const CALLS_MAX: usize = 16_384;
const REQUEST_BYTES_MAX: usize = 64 << 20;
const RESPONSE_BYTES_MAX: usize = 32 << 20;

/// Serves every connection of `listener`. Dropping the future closes them all.
pub async fn serve<P: Protocol>(mut listener: Listener, service: Arc<dyn Service<P>>) {
    let mut connections = JoinSet::new();
    while let Some(stream) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let service = service.clone();
        crate::spawn_in(&mut connections, async move {
            let outbox = Outbox::default();
            let ended = tokio::select! {
                ended = answer(stream.read, &outbox, &*service) => ended,
                written = outbox.write_to(stream.write) => written.map_err(FrameError::Io),
            };
            if let Err(error @ (FrameError::Malformed(_) | FrameError::TooLarge { .. })) = ended {
                tracing::warn!(peer = %stream.peer, %error, "closing a node's connection");
            }
        });
    }
}

async fn answer<P: Protocol>(read: ReadHalf, outbox: &Outbox, service: &dyn Service<P>) -> Result<(), FrameError> {
    let mut frames = FrameReader::new(read, FRAME_BYTES_MAX);
    let mut calls = FuturesUnordered::new();
    let mut request_bytes = 0;
    loop {
        let has_room = calls.len() < CALLS_MAX && request_bytes < REQUEST_BYTES_MAX;
        let next_frame = async {
            outbox.below(RESPONSE_BYTES_MAX).await;
            frames.next().await
        };
        tokio::select! {
            biased;
            Some((call, size, response)) = calls.next() => {
                request_bytes -= size;
                let Ok(response) = response else { return Err(FrameError::Closed) };
                outbox.push(|sink| codec::encode::<P, _>(sink, call, &response));
            }
            frame = next_frame, if has_room => {
                let frame = frame?;
                let size = frame.len();
                let (call, request) = codec::decode::<P, P::Request>(frame)?;
                let reply = service.call(request);
                request_bytes += size;
                calls.push(async move { (call, size, reply.await) });
            }
        }
    }
}
