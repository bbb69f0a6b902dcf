//! Against a broker that the test plays, for what a real one does not do on demand.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use geminga_client::{Client, ClientBuilder, ErrorKind, Position};
use geminga_test_support::harness::*;
use geminga_wire::pulsar::commands::{self, LookupType, ServerError};
use geminga_wire::pulsar::{self, Command, Compression, MessageMetadata, Payload};
use geminga_wire::{FrameReader, Outbox, Task};
use tokio::net::TcpListener;

struct Stage(TcpListener);

impl Stage {
    async fn new() -> (Self, ClientBuilder) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let builder = Client::builder(&format!("pulsar://{}", listener.local_addr().unwrap()));
        (Self(listener), builder)
    }

    async fn accept(&self) -> (Peer, commands::Connect) {
        let ((read, write), outbox) = (soon(self.0.accept()).await.unwrap().0.into_split(), Outbox::default());
        let writer = outbox.clone();
        let _writer = Task::spawn(async move { drop(writer.write_to(Box::new(write)).await) });
        let mut peer = Peer { frames: FrameReader::new(Box::new(read), 1 << 20), outbox, _writer };
        let Command::Connect(connect) = peer.next().await else { panic!("no greeting") };
        (peer, connect)
    }

    async fn welcome(&self) -> Peer {
        let (peer, _) = self.accept().await;
        peer.outbox.send(commands::Connected::default());
        peer
    }
}

struct Peer {
    frames: FrameReader,
    outbox: Outbox,
    _writer: Task,
}

impl Peer {
    /// The next command that is no lookup.
    async fn next(&mut self) -> Command {
        loop {
            match pulsar::decode(soon(self.frames.next()).await.unwrap()).unwrap().0 {
                Command::Ping(_) => self.outbox.send(commands::Pong {}),
                Command::PartitionedMetadata(ask) => self
                    .outbox
                    .send(commands::PartitionedMetadataResponse { request_id: ask.request_id, ..Default::default() }),
                Command::Lookup(ask) => self.outbox.send(commands::LookupResponse {
                    request_id: ask.request_id,
                    response: Some(LookupType::Connect.into()),
                    proxy_through_service_url: Some(true),
                    broker_service_url: Some("pulsar://scripted".into()),
                    is_here: Some(true),
                    ..Default::default()
                }),
                command => return command,
            }
        }
    }

    /// Accepts the next producer or consumer, and returns its id.
    async fn admit(&mut self) -> u64 {
        loop {
            match self.next().await {
                Command::Producer(ask) => {
                    self.outbox.send(commands::ProducerSuccess { request_id: ask.request_id, ..Default::default() });
                    return ask.producer_id;
                }
                Command::Subscribe(ask) => {
                    self.outbox.send(commands::Success { request_id: ask.request_id });
                    return ask.consumer_id;
                }
                _ => {}
            }
        }
    }

    async fn permits(&mut self) -> u32 {
        let Command::Flow(flow) = self.next().await else { panic!("no permits") };
        flow.message_permits
    }

    async fn confirm_acks(&mut self) {
        loop {
            if let Command::Ack(commands::Ack { request_id: request_id @ Some(_), .. }) = self.next().await {
                return self.outbox.send(commands::AckResponse { request_id, ..Default::default() });
            }
        }
    }

    fn deliver(&self, consumer_id: u64, entry: u64, metadata: &MessageMetadata, content: &[u8]) {
        let message_id = Position { segment: 1, entry }.into();
        let delivery = commands::Delivery { consumer_id, message_id, ..Default::default() };
        self.outbox.push(|sink| sink.frame(&delivery.into(), &Payload::encode(metadata, content)));
    }
}

async fn connect() -> (Stage, Client, Peer) {
    let (stage, builder) = Stage::new().await;
    let (client, peer) = tokio::join!(builder.connect(), stage.welcome());
    (stage, client.unwrap(), peer)
}

#[tokio::test]
async fn every_challenge_and_connection_gets_a_fresh_token() {
    let ((stage, builder), count) = (Stage::new().await, Arc::new(AtomicU32::new(0)));
    let builder = builder.token_supplier(move || {
        let number = count.fetch_add(1, Ordering::Relaxed);
        async move { if number < 3 { Ok(format!("secret-{number}\n")) } else { Err("the vault is sealed") } }
    });
    let (client, mut peer) = tokio::join!(builder.clone().connect(), async {
        let (peer, connect) = stage.accept().await;
        assert_eq!((connect.auth_method_name(), connect.auth_data()), ("token", &b"secret-0"[..]));
        assert!(connect.feature_flags.unwrap().supports_auth_refresh());
        peer.outbox.send(commands::Connected::default());
        peer
    });
    peer.outbox.send(commands::AuthChallenge::default());
    let Command::AuthResponse(answer) = peer.next().await else { panic!("no answer") };
    assert_eq!(answer.response.unwrap().auth_data(), b"secret-1");
    drop(client.unwrap());

    let (refused, _peer) = tokio::join!(builder.clone().connect(), async {
        let (peer, connect) = stage.accept().await;
        assert_eq!(connect.auth_data(), b"secret-2");
        peer.outbox.send(commands::Error { error: ServerError::Authentication.into(), ..Default::default() });
        peer
    });
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unauthorized);
    let error = builder.clone().connect().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unauthorized && error.to_string().contains("the vault is sealed"));
    assert!(!format!("{:?}", builder.token("secret")).contains("secret"));
}

#[tokio::test]
async fn a_send_is_refused_unless_it_went_out_unanswered() {
    let (stage, client, mut peer) = connect().await;
    let builder = client.producer("t").send_timeout(Some(Duration::from_secs(2)));
    let (producer, producer_id) = tokio::join!(builder.create(), peer.admit());
    let producer = producer.unwrap();
    let refused = producer.send("refused").await.unwrap();
    let Command::Send(commands::Send { sequence_id, .. }) = peer.next().await else { panic!("no send") };
    let error = ServerError::NotAllowed.into();
    peer.outbox.send(commands::SendError { producer_id, sequence_id, error, message: String::new() });
    assert_eq!(soon(refused).await.unwrap_err().kind(), ErrorKind::Invalid);

    let in_doubt = producer.send("unanswered").await.unwrap();
    assert!(matches!(peer.next().await, Command::Send(_)));
    drop((peer, stage));
    assert_eq!(soon(in_doubt).await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    let unsent = producer.send("never sent").await.unwrap();
    assert_eq!(soon(unsent).await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_flush_says_once_that_acknowledgements_went_with_a_connection() {
    let (stage, client, mut peer) = connect().await;
    let (consumer, _) = tokio::join!(client.consumer("t", "s").subscribe(), peer.admit());
    let consumer = consumer.unwrap();
    consumer.ack(Position::default().into());
    while !matches!(peer.next().await, Command::Ack(_)) {}
    drop(peer);
    let mut peer = stage.welcome().await;
    peer.admit().await;
    peer.permits().await;
    for expected in [Err(ErrorKind::OutcomeUnknown), Ok(())] {
        let (flushed, ()) = tokio::join!(consumer.flush(), peer.confirm_acks());
        assert_eq!(flushed.map_err(|error| error.kind()), expected);
    }
}

#[tokio::test]
async fn a_waiting_producer_outlasts_the_operation_timeout() {
    let (stage, builder) = Stage::new().await;
    let (client, mut peer) = tokio::join!(builder.operation_timeout(Duration::from_secs(3)).connect(), stage.welcome());
    let builder = client.unwrap().producer("t").access_mode(geminga_client::AccessMode::WaitForExclusive);
    let (producer, ()) = tokio::join!(soon(builder.create()), async {
        let Command::Producer(commands::Producer { request_id, .. }) = peer.next().await else { panic!("no producer") };
        let answer =
            |is_ready| commands::ProducerSuccess { request_id, producer_ready: is_ready, ..Default::default() };
        peer.outbox.send(answer(Some(false)));
        tokio::time::sleep(Duration::from_secs(4)).await;
        peer.outbox.send(answer(Some(true)));
    });
    producer.unwrap();
}

#[tokio::test]
async fn every_compression_is_read_and_what_cannot_be_is_named() {
    let (_stage, client, mut peer) = connect().await;
    let (consumer, id) = tokio::join!(client.consumer("t", "s").subscribe(), peer.admit());
    let (mut consumer, content) = (consumer.unwrap(), Bytes::from(numbered(1, 5000)));
    let of = |number, size| MessageMetadata {
        compression: Some(number),
        uncompressed_size: Some(size),
        ..Default::default()
    };
    let encrypted = MessageMetadata { encryption_keys: vec![Bytes::new()], ..Default::default() };
    for (entry, metadata) in (0..).zip([of(1, u32::MAX), of(3, 5000), of(99, 5000), encrypted]) {
        peer.deliver(id, entry, &metadata, &content);
        let error = soon(consumer.next()).await.unwrap().unwrap_err();
        assert_eq!((error.kind(), error.message_id().unwrap().position().entry), (ErrorKind::Malformed, entry));
    }
    for compression in [Compression::Lz4, Compression::Zlib, Compression::Zstd, Compression::Snappy] {
        peer.deliver(id, 9, &of(compression.into(), 5000), &compression.compress(content.clone()).unwrap());
        assert!(*next(&mut consumer).await.payload() == content);
    }
}

#[tokio::test]
async fn permits_follow_the_size_of_messages_and_a_flood_is_cut_off() {
    let (_stage, client, mut peer) = connect().await;
    let (consumer, id) = tokio::join!(client.consumer("t", "s").prefetch_bytes(4 << 20).subscribe(), peer.admit());
    let (_consumer, metadata) = (consumer.unwrap(), MessageMetadata::default());
    assert_eq!(peer.permits().await, 4);
    peer.deliver(id, 0, &metadata, b"small");
    assert_eq!(peer.permits().await, 996);
    (1..=21).for_each(|entry| peer.deliver(id, entry, &metadata, &vec![0; 1 << 20]));
    let Command::CloseConsumer(close) = peer.next().await else { panic!("it takes more") };
    peer.outbox.send(commands::Success { request_id: close.request_id });
    peer.admit().await;
    assert_eq!(peer.permits().await, 3);
}
