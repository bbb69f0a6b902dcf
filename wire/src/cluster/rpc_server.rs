use std::sync::Arc;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::task::JoinSet;

use super::{FRAME_BYTES_MAX, Protocol, Service, codec};
use crate::memory::{Account, Memory};
use crate::transport::{Listener, ReadHalf};
use crate::{FrameError, FrameReader, Outbox};

// A connection is not read while it is over any of these.
const CALLS_MAX: usize = 16_384;
const REQUEST_BYTES_MAX: usize = 64 << 20;
const RESPONSE_BYTES_MAX: usize = 32 << 20;

/// Serves every connection of `listener`. Dropping the future closes them all.
pub async fn serve<P: Protocol>(listener: Listener, service: Arc<dyn Service<P>>) {
    serve_within(listener, service, Memory::for_node(crate::memory::LIMIT_DEFAULT)).await;
}

/// Like [`serve`], with the connections' frames, requests and responses charged to `memory`.
pub async fn serve_within<P: Protocol>(mut listener: Listener, service: Arc<dyn Service<P>>, memory: Memory) {
    let mut connections = JoinSet::new();
    while let Some(stream) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let (service, memory) = (service.clone(), memory.clone());
        crate::spawn_in(&mut connections, async move {
            let outbox = Outbox::within(&memory.outboxes);
            let ended = tokio::select! {
                ended = answer(stream.read, &outbox, &*service, &memory) => ended,
                written = outbox.write_to(stream.write) => written.map_err(FrameError::Io),
            };
            if let Some(error) = ended.err().filter(FrameError::count_as_fault) {
                tracing::warn!(peer = %stream.peer, %error, "closing a node's connection");
            }
        });
    }
}

async fn answer<P: Protocol>(
    read: ReadHalf,
    outbox: &Outbox,
    service: &dyn Service<P>,
    memory: &Memory,
) -> Result<(), FrameError> {
    let mut frames = FrameReader::new(read, FRAME_BYTES_MAX).within(&memory.frames);
    let account = Account::new(&memory.sends);
    let mut calls = FuturesUnordered::new();
    let mut request_bytes = 0;
    loop {
        let may_pause = frames.settle();
        let has_room = !may_pause || (calls.len() < CALLS_MAX && request_bytes < REQUEST_BYTES_MAX);
        let next_frame = async {
            if may_pause {
                account.room().await;
            }
            if may_pause && outbox.queued_bytes() > 0 {
                outbox.room(RESPONSE_BYTES_MAX, 1).await;
            }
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
                let debit = account.charge(size);
                calls.push(async move {
                    let _debit = debit;
                    (call, size, reply.await)
                });
            }
        }
    }
}
