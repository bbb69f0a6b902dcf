//! A client that speaks Pulsar's protocol frame by frame, and reads only when it is told to.

use bytes::Bytes;
use geminga_wire::pulsar::commands::{self, InitialPosition, SubType};
use geminga_wire::pulsar::{self, Command, MessageMetadata, Payload};
use geminga_wire::transport::{Dialer, Stream, TcpDialer};
use geminga_wire::{FrameReader, Outbox, Task};

use crate::harness::{Server, soon};

pub struct Raw {
    pub outbox: Outbox,
    pub frames: FrameReader,
    _writer: Task,
}

impl Raw {
    /// Without the handshake.
    pub async fn open(server: &Server) -> Self {
        Self::over(TcpDialer::default().dial(&format!("{}:6750", server.host)).await.unwrap())
    }

    pub fn over(stream: Stream) -> Self {
        let outbox = Outbox::default();
        let writer = outbox.clone();
        let _writer = Task::spawn(async move { drop(writer.write_to(stream.write).await) });
        Self { outbox, frames: FrameReader::new(stream.read, 8 << 20), _writer }
    }

    pub async fn connect(server: &Server) -> Self {
        let mut raw = Self::open(server).await;
        let answer = raw.ask(commands::Connect::default(), &[]).await;
        assert!(matches!(answer, Some(Command::Connected(_))), "{answer:?}");
        raw
    }

    /// `None` once the broker has closed the connection.
    pub async fn hear(&mut self) -> Option<Command> {
        soon(self.frames.next()).await.ok().map(|frame| pulsar::decode(frame).unwrap().0)
    }

    pub fn tell(&self, command: impl Into<Command>, payload: &[u8]) {
        self.outbox.push(|sink| sink.frame(&command.into(), &Bytes::copy_from_slice(payload)));
    }

    pub async fn ask(&mut self, command: impl Into<Command>, payload: &[u8]) -> Option<Command> {
        self.tell(command, payload);
        self.hear().await
    }

    pub async fn produce(&mut self, producer_id: u64, topic: &str) -> Option<Command> {
        self.ask(commands::Producer { topic: topic.into(), producer_id, ..Default::default() }, &[]).await
    }

    pub fn send(&self, producer_id: u64, sequence_id: u64, content: &[u8]) {
        let payload = Payload::encode(&MessageMetadata { sequence_id, ..Default::default() }, content);
        self.tell(commands::Send { producer_id, sequence_id, ..Default::default() }, &payload);
    }

    /// A Shared consumer, from the earliest message.
    pub async fn subscribe(&mut self, consumer_id: u64, topic: &str, subscription: &str) -> Option<Command> {
        let request = commands::Subscribe {
            topic: topic.into(),
            subscription: subscription.into(),
            sub_type: SubType::Shared.into(),
            consumer_id,
            initial_position: Some(InitialPosition::Earliest.into()),
            ..Default::default()
        };
        self.ask(request, &[]).await
    }

    pub fn flow(&self, consumer_id: u64, message_permits: u32) {
        self.tell(commands::Flow { consumer_id, message_permits }, &[]);
    }
}
