//! Clients send a broker commands that are nearly right. It must not panic, hang, leak or stop serving others.

use geminga_wire::pulsar::acks::{AckSet, Origin};
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use geminga_ledger::LedgerConfig;
use geminga_ledger::keys::POLICIES;
use geminga_ledger::policy::{Rules, Subject};
use geminga_metadata::{Engine, Metadata, Mirror};
use geminga_wire::admin::{Policy, PolicyChange, Rate};
use geminga_wire::clock::SystemClock;
use geminga_wire::pulsar::commands::*;
use geminga_wire::pulsar::{
    self, Command, Compression, MessageIdData, MessageMetadata, Payload, SingleMessageMetadata, push_to_batch,
};
use geminga_wire::{FrameReader, Outbox, Sink, Task};

use super::choices::Choices;
use crate::world::{Port, let_others_run, simulate, start_broker, stream_of};

const TOPICS: [&str; 4] = ["t", "t", "t", "non-persistent://public/default/t"];
const AVRO: &str = r#"{"type":"record","name":"R","fields":[{"name":"a","type":["null","R"],"default":null}]}"#;

struct Client {
    outbox: Outbox,
    frames: FrameReader,
    _writer: Task,
    /// The ids that it has been told of.
    ids: Vec<MessageIdData>,
    /// The number of the latest that it has opened.
    transaction: Option<u64>,
}

impl Client {
    /// With producer 0 and consumer 0 on `topic`.
    async fn connect(port: &Port, topic: &str, sub_type: i32) -> Self {
        let (stream, outbox) = (stream_of(port.connect()), Outbox::default());
        let writer = outbox.clone();
        let _writer = Task::spawn(async move { drop(writer.write_to(stream.write).await) });
        let feature_flags = Some(FeatureFlags { supports_geminga: Some(true), ..Default::default() });
        outbox.send(Connect { feature_flags, ..Default::default() });
        outbox.send(Producer { topic: topic.into(), ..Default::default() });
        outbox.send(Subscribe { topic: topic.into(), subscription: "s".into(), sub_type, ..Default::default() });
        let mut frames = FrameReader::new(stream.read, 1 << 20);
        for _ in 0..3 {
            frames.next().await.expect("the broker answers a sound client");
        }
        outbox.send(Flow { consumer_id: 0, message_permits: 20 });
        Self {
            outbox,
            frames,
            _writer,
            ids: vec![MessageIdData::earliest(), MessageIdData::latest()],
            transaction: None,
        }
    }

    /// Takes what the broker has to say for now. `false` if it has closed the connection.
    async fn listen(&mut self) -> bool {
        while let Ok(frame) = tokio::time::timeout(Duration::from_millis(2), self.frames.next()).await {
            let Ok(frame) = frame else { return false };
            match pulsar::decode(frame).expect("the broker's frames are sound").0 {
                Command::Delivery(delivery) => self.ids.push(delivery.message_id),
                Command::SendReceipt(receipt) => self.ids.extend(receipt.message_id),
                Command::NewTxnResponse(opened) => self.transaction = Some(opened.least_bits),
                _ => {}
            }
        }
        true
    }
}

fn any_id(choose: &mut Choices, known: &[MessageIdData]) -> MessageIdData {
    let ack_set = (0..choose.pick(&[0, 0, 1, 3])).map(|_| choose.number() as i64).collect();
    MessageIdData { ack_set, batch_index: Some(0), ..choose.pick(known) }
}

/// Now and then puts `command` into the client's transaction, or one of a transaction's commands in its place.
fn in_transaction(choose: &mut Choices, command: Command, least_bits: Option<u64>) -> Command {
    let (topic, request_id, most_bits) = (choose.pick(&TOPICS).to_owned(), 1, Some(0));
    match (choose.below(16), command) {
        (0..8, Command::Ack(ack)) => Ack { txnid_least_bits: least_bits, ..ack }.into(),
        (0..8, Command::Send(send)) => Send { txnid_least_bits: least_bits, ..send }.into(),
        (0, _) => NewTxn { request_id, timeout_ms: Some(choose.number()), coordinator: most_bits }.into(),
        (1, _) => AddPartition { request_id, most_bits, least_bits, topics: vec![topic] }.into(),
        (2, _) => {
            let subscriptions = vec![TopicSubscription { topic, subscription: "s".into() }];
            AddSubscription { request_id, most_bits, least_bits, subscriptions }.into()
        }
        (3, _) if choose.one_in(3) => {
            EndTxn { request_id, most_bits, least_bits, action: Some(choose.below(3) as i32) }.into()
        }
        (_, command) => command,
    }
}

fn any_command(choose: &mut Choices, known: &[MessageIdData]) -> Command {
    let (topic, id, request_id) = (choose.pick(&TOPICS).to_owned(), choose.pick(&[0, 0, 0, 1]), 1);
    let (kind, data) = choose.pick(&[(4, AVRO), (2, "[\"int\"]"), (15, "\0\0\0\0\0\0\0\0"), (20, "{}"), (1, "")]);
    let schema = Schema { kind, schema_data: data.into(), ..Default::default() };
    let (consumer_id, producer_id, flag) = (id, id, Some(choose.one_in(2)));
    match choose.below(28) {
        0 | 1 => Producer {
            topic,
            producer_id,
            producer_access_mode: Some(choose.pick(&[0, 0, 1, 2, 3])),
            topic_epoch: choose.one_in(4).then(|| choose.number()),
            initial_subscription_name: choose.one_in(4).then(|| "i".into()),
            schema: choose.one_in(4).then_some(schema),
            ..Default::default()
        }
        .into(),
        2..=5 => Subscribe {
            topic,
            consumer_id,
            subscription: choose.pick(&["s", "r"]).into(),
            sub_type: choose.below(4) as i32,
            durable: flag,
            priority_level: Some(choose.number() as i32),
            read_compacted: Some(choose.one_in(3)),
            initial_position: Some(1),
            start_message_id: choose.one_in(2).then(|| any_id(choose, known)),
            start_message_rollback_duration_sec: choose.one_in(4).then(|| choose.number()),
            key_shared_meta: choose.one_in(2).then(|| KeySharedMeta {
                mode: 1,
                hash_ranges: vec![IntRange { start: choose.number() as i32, end: choose.number() as i32 }],
                allow_out_of_order_delivery: flag,
            }),
            ..Default::default()
        }
        .into(),
        6..=8 => {
            let (message_id, ack_type) = (vec![any_id(choose, known)], choose.below(2) as i32);
            Ack {
                consumer_id,
                ack_type,
                message_id,
                request_id: choose.one_in(2).then_some(request_id),
                ..Default::default()
            }
            .into()
        }
        9 | 10 => Flow { consumer_id, message_permits: choose.number() as u32 }.into(),
        11 => {
            let message_ids = (0..choose.below(2)).map(|_| any_id(choose, known)).collect();
            Redeliver { consumer_id, message_ids, consumer_epoch: Some(choose.number()) }.into()
        }
        12 => {
            let (message_id, time) = (choose.one_in(2).then(|| any_id(choose, known)), choose.number());
            Seek { consumer_id, request_id, message_id, message_publish_time: Some(time) }.into()
        }
        13 => choose.pick(&[
            Unsubscribe { consumer_id, request_id, force: flag }.into(),
            CloseConsumer { consumer_id, request_id }.into(),
            CloseProducer { producer_id, request_id, is_drained: None }.into(),
        ]),
        16 if flag == Some(true) => {
            let (mut acks, origin) = (AckSet::default(), Origin(choose.pick(&[0, 1, u64::MAX])));
            let [first, last] = [(); 2].map(|()| any_id(choose, known).position().unwrap_or_default());
            acks.add_range(origin, first..last);
            acks.add_part(origin.at(last), &[choose.number() as i64]);
            let (acks, subscription) = (acks.to_list(), "shared".into());
            let start = choose.one_in(2).then(|| acks.clone());
            ShareAcks { request_id, topic, subscription, acks, start, ..Default::default() }.into()
        }
        14..=16 => choose.pick(&[
            GetLastMessageId { consumer_id, request_id }.into(),
            ConsumerStats { consumer_id, request_id }.into(),
            GapSeen { consumer_id, number: 0 }.into(),
            Lookup { topic: topic.clone(), ..Default::default() }.into(),
            PartitionedMetadata { topic: topic.clone(), ..Default::default() }.into(),
            GetTopicsOfNamespace { namespace: "public/default".into(), ..Default::default() }.into(),
            GetSchema { request_id, topic: topic.clone(), schema_version: Some(vec![0; 8].into()) }.into(),
            GetOrCreateSchema { request_id, topic, schema }.into(),
            AuthResponse::default().into(),
            Command::Other { number: 64, request_id: Some(request_id) },
        ]),
        _ => Send { sequence_id: choose.number(), highest_sequence_id: Some(choose.number()), ..Default::default() }
            .into(),
    }
}

/// Without a checksum, which the broker adds: a wrong one would hide everything behind it.
fn any_payload(choose: &mut Choices) -> Vec<u8> {
    let (key, mut content) = (Some(choose.pick(&["a", "b", "="]).to_owned()), choose.bytes(4));
    let mut metadata =
        MessageMetadata { partition_key: key.clone(), partition_key_b64_encoded: Some(false), ..Default::default() };
    match choose.below(4) {
        0 => metadata.deliver_at_time = Some(choose.number() as i64),
        1 => {
            metadata.uuid = key;
            (metadata.num_chunks_from_msg, metadata.chunk_id) = (Some(3), Some(choose.below(3) as i32));
        }
        _ => {
            let single =
                SingleMessageMetadata { partition_key: key, payload_size: content.len() as i32, ..Default::default() };
            let (mut batch, count) = (Vec::new(), choose.pick(&[1, 3, 70]));
            (0..count).for_each(|_| push_to_batch(&mut batch, &single, &content));
            let compression = Compression::try_from(choose.below(5) as i32).unwrap();
            (metadata.num_messages_in_batch, metadata.compression) = (Some(count), Some(compression.into()));
            metadata.uncompressed_size = Some(batch.len() as u32);
            content = compression.compress(batch.into()).unwrap().into();
        }
    }
    let mut metadata = Payload::encode(&metadata, &[])[10..].to_vec();
    if choose.one_in(2) {
        metadata = choose.change_field(&metadata);
    }
    if choose.one_in(4) {
        choose.garble(&mut content);
    }
    [&(metadata.len() as u32).to_be_bytes()[..], &metadata, &content].concat()
}

fn any_frame(choose: &mut Choices, known: &[MessageIdData], transaction: Option<u64>) -> Vec<u8> {
    let command = any_command(choose, known);
    let (command, mut sink) = (in_transaction(choose, command, transaction), Sink::default());
    let payload = if matches!(command, Command::Send(_)) { any_payload(choose) } else { Vec::new() };
    sink.frame(&command, &Bytes::new());
    // The command's type, and then its body as the only other field.
    let mut encoded = sink.buffer()[8..].to_vec();
    if choose.one_in(3) {
        let body = encoded.split_off(if command.number() < 128 { 2 } else { 3 });
        encoded.extend(choose.change_field(&body));
    }
    let mut frame = Vec::new();
    frame.put_u32((4 + encoded.len() + payload.len()) as u32);
    frame.put_u32(encoded.len() as u32);
    frame.extend(encoded.into_iter().chain(payload));
    if choose.one_in(40) {
        choose.garble(&mut frame);
    }
    frame
}

async fn set_policies(metadata: &Metadata, choose: &mut Choices<'_>) {
    let rate = Rate::per_second(Some(50), None);
    let all = [
        Policy::Deduplication(true),
        Policy::CompactionThreshold(1),
        Policy::MessageTtl(3_600_000),
        Policy::PublishRate(rate),
        Policy::SubscriptionDispatchRate(rate),
        Policy::MaxUnackedPerConsumer(2),
    ];
    let changes: Vec<_> = all.into_iter().filter(|_| choose.one_in(3)).map(PolicyChange::Set).collect();
    let mirror = Mirror::start(metadata.clone(), POLICIES).await.unwrap();
    let rules = mirror.with(|copy| Rules::read(copy, &Subject::Cluster)).unwrap();
    metadata.commit(rules.change(&changes).unwrap()).await.unwrap();
    let_others_run().await;
}

pub fn run(input: &[u8]) {
    let choose = &mut Choices::new(input);
    simulate(async {
        let metadata = Metadata::served_by(Arc::new(Engine::in_memory()));
        let config = LedgerConfig::default();
        let memory = config.memory.clone();
        let (broker, port, _server) = start_broker(&metadata, Arc::new(SystemClock), config).await;
        set_policies(&metadata, choose).await;

        let (mut clients, sub_type) = ([None, None], choose.below(4) as i32);
        while !choose.is_empty() {
            let place = &mut clients[choose.below(2)];
            let client = match place {
                Some(client) => client,
                None => place.insert(Client::connect(&port, "t", sub_type).await),
            };
            let frame = any_frame(choose, &client.ids, client.transaction);
            client.outbox.push(|sink| sink.buffer().extend_from_slice(&frame));
            if choose.one_in(50) {
                tokio::time::sleep(Duration::from_secs(3)).await;
            }
            if !choose.one_in(4) && !client.listen().await {
                *place = None;
            }
        }

        let mut bystander = Client::connect(&port, "other", 0).await;
        bystander.outbox.push(|sink| sink.frame(&Send::default().into(), &Payload::encode(&Default::default(), b"x")));
        while bystander.ids.len() < 4 {
            assert!(bystander.listen().await, "a sound client is closed");
        }
        drop((clients, bystander));
        broker.stop().await;
        // A connection that is not being read is found dead by a ping.
        while memory.usage().any(|(_, _, used)| used > 0) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
}
