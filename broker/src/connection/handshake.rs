//! Takes a new connection through its handshake, and has it served here or relayed.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use geminga_wire::pulsar::commands::Connect;
use geminga_wire::pulsar::{Command, FRAME_PADDING_BYTES};
use geminga_wire::transport::{Stream, WriteHalf};
use geminga_wire::{FrameError, FrameReader, Limit, Outbox, pulsar};
use tokio::io::AsyncWriteExt;

use super::access::ClientAuth;
use super::budget::ConnectionSlot;
use super::permissions::dismissal;
use super::relay::{self, Relay};
use super::{Arrival, ClientServices, Connection, Entrance, HANDSHAKE_BYTES_MAX, ProducerNames, Visitor};
use crate::base::BrokerError;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection from its first byte until it is served or relayed.
pub(super) struct Newcomer {
    pub(super) services: Arc<ClientServices>,
    pub(super) names: Arc<ProducerNames>,
    pub(super) entrance: Entrance,
    pub(super) visitor: Option<Visitor>,
    pub(super) _slot: ConnectionSlot,
}

enum Welcome {
    Here(Box<(Connect, ClientAuth)>),
    Relayed(Relay),
}

impl Newcomer {
    pub(super) async fn serve(self, Stream { read, mut write, peer, security }: Stream) {
        let cluster = self.services.config.cluster_name.clone();
        let connections = metrics::gauge!("pulsar_active_connections", "cluster" => cluster);
        connections.increment(1);
        let mut frames = FrameReader::new(read, HANDSHAKE_BYTES_MAX).within(&self.services.context.memory().frames);
        let greeting = tokio::time::timeout(HANDSHAKE_TIMEOUT, frames.next()).await;
        let ended = match greeting.map(|frame| pulsar::decode(frame?)) {
            Ok(Ok((Command::Connect(connect), _))) => match self.welcome(connect, Arrival { peer, security }).await {
                Ok(Welcome::Here(client)) => self.converse(*client, peer, frames, write).await,
                Ok(Welcome::Relayed(relay)) => {
                    relay.run(&self.services, frames.into_rest(), write).await;
                    FrameError::Closed
                }
                Err(refusal) => {
                    let refuse = async {
                        pulsar::write_command(&mut write, dismissal(&refusal)).await?;
                        write.shutdown().await
                    };
                    let _ = tokio::time::timeout(FLUSH_TIMEOUT, refuse).await;
                    FrameError::Closed
                }
            },
            Ok(Ok(_)) => FrameError::malformed("the first command must be CONNECT"),
            Ok(Err(error)) => error,
            Err(_) => {
                Limit::HandshakeTime.count_refusal();
                FrameError::Closed
            }
        };
        if ended.count_as_fault() {
            tracing::warn!(%peer, error = %ended, "closing a client's connection");
        }
        connections.decrement(1);
    }

    async fn welcome(&self, connect: Connect, arrival: Arrival) -> Result<Welcome, BrokerError> {
        let connect = if let Some(visitor) = &self.visitor { visitor.sign(connect) } else { connect };
        // Before a relay too, or strangers could tie up connections between brokers.
        let auth = ClientAuth::authenticate(&self.services.access, &connect, arrival.security.clone()).await?;
        let target = if self.entrance == Entrance::Relay { None } else { relay::target_of(&self.services, &connect)? };
        Ok(match target {
            Some(target) => Welcome::Relayed(Box::pin(Relay::open(&self.services, target, &arrival, connect)).await?),
            None => Welcome::Here((connect, auth).into()),
        })
    }

    async fn converse(
        &self,
        (connect, auth): (Connect, ClientAuth),
        peer: SocketAddr,
        mut frames: FrameReader,
        write: WriteHalf,
    ) -> FrameError {
        let (services, names) = (self.services.clone(), self.names.clone());
        let outbox = Outbox::within(&services.context.memory().outboxes);
        let mut writer = geminga_wire::spawn({
            let outbox = outbox.clone();
            async move { outbox.write_to(write).await }
        });
        frames.set_limit(services.config.message_bytes_max + FRAME_PADDING_BYTES);
        let mut connection = Connection::accept(services, names, outbox.clone(), (peer, self.entrance), connect, auth);
        let Err(ended) = connection.run(frames).await;
        outbox.close();
        connection.leave_topics().await;
        drop(connection);
        if tokio::time::timeout(FLUSH_TIMEOUT, &mut writer).await.is_err() {
            writer.abort();
        }
        ended
    }
}
