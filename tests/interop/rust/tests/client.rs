//! The `pulsar` crate, unchanged. tests/interop/run sets the environment.

use std::collections::{BTreeMap, BTreeSet};
use std::env::var;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt};
use pulsar::compression::Compression;
use pulsar::consumer::{ConsumerBuilder, DeadLetterPolicy, InitialPosition, Message};
use pulsar::proto::{Schema, schema};
use pulsar::{ConsumerOptions, OperationRetryOptions, ProducerOptions, Pulsar, SubType, TokioExecutor};

type Consumer = pulsar::Consumer<Vec<u8>, TokioExecutor>;
type Producer = pulsar::Producer<TokioExecutor>;

struct Topic {
    client: Pulsar<TokioExecutor>,
    name: String,
}

impl Topic {
    async fn new(name: &str) -> Self {
        let retries = OperationRetryOptions { max_retries: Some(2), ..Default::default() };
        let retries = OperationRetryOptions { retry_delay: Duration::from_millis(200), ..retries };
        let client = Pulsar::builder(var("GEMINGA_URL").unwrap(), TokioExecutor).with_operation_retry_options(retries);
        Self {
            client: client.build().await.unwrap(),
            name: format!("persistent://{}/{name}", var("NAMESPACE").unwrap()),
        }
    }

    fn admin(&self, method: &str, route: &str, body: &str) -> String {
        let host = var("GEMINGA_ADMIN_URL").unwrap().replace("http://", "");
        let (mut socket, mut answer) = (std::net::TcpStream::connect(&host).unwrap(), String::new());
        let head = format!("Host: {host}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        let path = self.name.replace("://", "/");
        socket
            .write_all(format!("{method} /admin/v2/{path}{route} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes())
            .unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer[9..].starts_with('2'), "{answer}");
        answer
    }

    /// Runs a command on this topic, and so the SDK.
    fn geminga(&self, command: &str, flags: &str) -> String {
        let mut process = std::process::Command::new(var("GEMINGA").unwrap());
        let output = process.args([command, &self.name]).args(flags.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    async fn producer(&self, options: ProducerOptions) -> Result<Producer, pulsar::Error> {
        self.client.producer().with_topic(&self.name).with_options(options).build().await
    }

    async fn publish(&self, numbers: std::ops::Range<u32>, keys: u32) {
        let mut producer = self.producer(ProducerOptions::default()).await.unwrap();
        for number in numbers {
            let message = producer.create_message().with_content(number.to_string());
            message.with_key(format!("key-{}", number % keys)).send_non_blocking().await.unwrap().await.unwrap();
        }
        producer.close().await.unwrap();
    }

    fn consumer(&self, kind: SubType) -> ConsumerBuilder<TokioExecutor> {
        let builder = self.client.consumer().with_topic(&self.name).with_subscription("s");
        builder.with_subscription_type(kind).with_options(earliest())
    }

    async fn subscribe(&self, kind: SubType) -> Consumer {
        self.consumer(kind).build().await.unwrap()
    }
}

fn earliest() -> ConsumerOptions {
    ConsumerOptions::default().with_initial_position(InitialPosition::Earliest)
}

async fn take<T>(stream: &mut (impl Stream<Item = T> + Unpin), count: usize) -> Vec<T> {
    tokio::time::timeout(Duration::from_secs(60), stream.take(count).collect()).await.unwrap()
}

async fn receive(consumer: &mut Consumer, count: usize) -> Vec<Message<Vec<u8>>> {
    take(&mut consumer.map(Result::unwrap), count).await
}

fn number(message: &Message<Vec<u8>>) -> u32 {
    std::str::from_utf8(&message.payload.data).unwrap().parse().unwrap()
}

async fn numbers(consumer: &mut Consumer, count: usize) -> Vec<u32> {
    receive(consumer, count).await.iter().map(number).collect()
}

#[tokio::test]
async fn batches_in_every_compression_reach_this_client_and_the_sdk() {
    let topic = Topic::new("compression").await;
    let (lz4, zlib) = (Compression::Lz4(Default::default()), Compression::Zlib(Default::default()));
    let (zstd, snappy) = (Compression::Zstd(Default::default()), Compression::Snappy(Default::default()));
    // This client frames Snappy in a way of its own, which no other reads. So that comes last.
    for (index, compression) in [Compression::None, lz4, zlib, zstd, snappy].into_iter().enumerate() {
        let options = ProducerOptions { compression: Some(compression), batch_size: Some(10), ..Default::default() };
        let mut producer = topic.producer(options).await.unwrap();
        let receipts = producer.send_all((0..10).map(|number| (index * 10 + number).to_string())).await.unwrap();
        futures::future::try_join_all(receipts).await.unwrap();
    }
    assert_eq!(numbers(&mut topic.subscribe(SubType::Exclusive).await, 50).await, Vec::from_iter(0..50));
    assert_eq!(topic.geminga("consume", "-n 40"), (0..40).map(|number| format!("{number}\n")).collect::<String>());
}

#[tokio::test]
async fn the_sdks_messages_reach_this_client_over_tls() {
    let mut topic = Topic::new("from-sdk").await;
    let secure = Pulsar::builder(var("TLS_URL").unwrap(), TokioExecutor);
    topic.client = secure.with_certificate_chain_file(var("TLS_CA").unwrap()).unwrap().build().await.unwrap();
    topic.geminga("produce", "--key k -m 1 -m 2");
    let messages = receive(&mut topic.subscribe(SubType::Exclusive).await, 2).await;
    let found: Vec<_> = messages.iter().map(|message| (number(message), message.key())).collect();
    assert_eq!(found, [(1, Some("k".into())), (2, Some("k".into()))]);
}

#[tokio::test]
async fn failover_hands_the_unacknowledged_to_the_next_consumer() {
    let topic = Topic::new("failover").await;
    let mut first = topic.consumer(SubType::Failover).with_consumer_name("a").build().await.unwrap();
    let mut second = topic.consumer(SubType::Failover).with_consumer_name("b").build().await.unwrap();
    topic.publish(0..4, 1).await;
    let messages = receive(&mut first, 4).await;
    first.cumulative_ack(&messages[1]).await.unwrap();
    // Its answer comes after the acknowledgement has been sent.
    first.check_connection().await.unwrap();
    first.close().await.unwrap();
    assert_eq!(numbers(&mut second, 2).await, [2, 3]);
}

#[tokio::test]
async fn key_shared_keeps_each_key_at_one_consumer() {
    let topic = Topic::new("key-shared").await;
    let tagged = async |tag| topic.subscribe(SubType::KeyShared).await.map(move |one| (tag, number(&one.unwrap())));
    let mut both = futures::stream::select(tagged(0).await, tagged(1).await);
    topic.publish(0..90, 30).await;
    let mut owners = BTreeMap::new();
    for (tag, number) in take(&mut both, 90).await {
        assert_eq!(*owners.entry(number % 30).or_insert(tag), tag);
    }
    assert_eq!(BTreeSet::from_iter(owners.into_values()).len(), 2);
}

#[tokio::test]
async fn the_better_priority_gets_everything() {
    let topic = Topic::new("priority").await;
    let ranked = async |level| -> Consumer {
        topic.consumer(SubType::Shared).with_options(earliest().with_priority_level(level)).build().await.unwrap()
    };
    let (_worse, mut better) = (ranked(1).await, ranked(0).await);
    topic.publish(0..10, 1).await;
    assert_eq!(numbers(&mut better, 10).await, Vec::from_iter(0..10));
}

#[tokio::test]
async fn a_pattern_finds_partitions_that_have_grown() {
    let topic = Topic::new("grown").await;
    topic.admin("PUT", "/partitions", "2");
    topic.publish(0..20, 20).await;
    topic.admin("POST", "/partitions", "3");
    topic.publish(20..40, 20).await;
    let pattern = topic.client.consumer().with_topic_regex(regex::Regex::new("/grown").unwrap());
    let pattern = pattern.with_lookup_namespace(var("NAMESPACE").unwrap()).with_options(earliest());
    let messages = receive(&mut pattern.build().await.unwrap(), 40).await;
    assert_eq!(BTreeSet::from_iter(messages.iter().map(number)), BTreeSet::from_iter(0..40));
    assert_eq!(BTreeSet::from_iter(messages.iter().map(|message| &message.topic)).len(), 3);
}

#[tokio::test]
async fn negative_acknowledgements_lead_to_the_dead_letter_topic() {
    let (topic, dead) = (Topic::new("nack").await, Topic::new("nack-dead").await);
    let policy = DeadLetterPolicy { max_redeliver_count: 2, dead_letter_topic: dead.name.clone() };
    let mut consumer = topic.consumer(SubType::Shared).with_dead_letter_policy(policy).build().await.unwrap();
    topic.publish(7..8, 1).await;
    for _ in 0..2 {
        let messages = receive(&mut consumer, 1).await;
        consumer.nack(&messages[0]).await.unwrap();
    }
    assert_eq!(numbers(&mut dead.subscribe(SubType::Exclusive).await, 1).await, [7]);
}

#[tokio::test]
async fn a_delayed_message_waits() {
    let topic = Topic::new("delay").await;
    let (mut consumer, started) = (topic.subscribe(SubType::Shared).await, Instant::now());
    let mut producer = topic.producer(ProducerOptions::default()).await.unwrap();
    let message = producer.create_message().with_content("1").delay(Duration::from_secs(2)).unwrap();
    message.send_non_blocking().await.unwrap().await.unwrap();
    assert_eq!(numbers(&mut consumer, 1).await, [1]);
    assert!(started.elapsed() >= Duration::from_millis(1990));
}

#[tokio::test]
async fn a_producer_is_refused_beside_an_exclusive_one_and_after_termination() {
    let topic = Topic::new("refused").await;
    let exclusive = || topic.producer(ProducerOptions { access_mode: Some(1), ..Default::default() });
    let mut first = exclusive().await.unwrap();
    assert!(format!("{:?}", exclusive().await.err()).contains("ProducerFenced"));
    first.close().await.unwrap();
    topic.admin("POST", "/terminate", "");
    assert!(format!("{:?}", exclusive().await.err()).contains("TopicTerminated"));
}

#[tokio::test]
async fn a_non_persistent_topic_serves_only_those_present() {
    let mut topic = Topic::new("volatile").await;
    topic.name.insert_str(0, "non-");
    topic.publish(0..1, 1).await;
    let mut consumer = topic.subscribe(SubType::Exclusive).await;
    topic.publish(1..2, 1).await;
    assert_eq!(numbers(&mut consumer, 1).await, [1]);
}

#[tokio::test]
async fn compaction_keeps_each_keys_last_value() {
    let topic = Topic::new("compaction").await;
    topic.publish(0..10, 3).await;
    topic.admin("PUT", "/compaction", "");
    let is_done = async {
        while !topic.admin("GET", "/compaction", "").contains("SUCCESS") {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), is_done).await.unwrap();
    let compacted = topic.consumer(SubType::Exclusive).with_options(earliest().read_compacted(true));
    assert_eq!(numbers(&mut compacted.build().await.unwrap(), 3).await, [7, 8, 9]);
}

#[tokio::test]
async fn a_schema_is_stored_and_enforced() {
    let topic = Topic::new("schema").await;
    let avro = |kind: &str| Schema {
        r#type: schema::Type::Avro.into(),
        schema_data: format!(r#"{{"type":"record","name":"R","fields":[{{"name":"a","type":"{kind}"}}]}}"#).into(),
        ..Default::default()
    };
    let producer = |kind| topic.producer(ProducerOptions { schema: Some(avro(kind)), ..Default::default() });
    producer("int").await.unwrap();
    assert!(format!("{:?}", producer("string").await.err()).contains("IncompatibleSchema"));
    let wider = topic.consumer(SubType::Exclusive).with_options(earliest().with_schema(avro("long")));
    let mut consumer: Consumer = wider.build().await.unwrap();
    let stored = consumer.get_schema(&topic.name, Some(vec![0; 8])).await.unwrap().unwrap();
    assert_eq!(stored.schema_data, avro("int").schema_data);
}
