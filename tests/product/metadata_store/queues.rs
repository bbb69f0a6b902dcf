//! The scheduler, in simulated time, with queues that are longer than its page.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use geminga_bookie::{Bookie, BookieProtocol};
use geminga_broker::{Broker, BrokerConfig};
use geminga_ledger::keys::POLICIES;
use geminga_ledger::keys::{DUE, PENDING_DELETIONS};
use geminga_ledger::policy::{Rules, Subject};
use geminga_ledger::{Allowances, Context, LedgerConfig, ManagedLog, NewEntry};
use geminga_metadata::{Engine, Metadata, Mirror, Operation, Txn};
use geminga_test_support::{MemoryDisk, bookie_config};
use geminga_wire::TopicName;
use geminga_wire::clock::SimulatedClock;
use geminga_wire::cluster::{Protocol, Reply, RpcError, RpcMessage, Service};
use tokio::time::sleep;

use crate::world::broker_config;

const SECOND: Duration = Duration::from_secs(1);
const TOPICS: usize = 7;

struct Link {
    bookie: Bookie,
    is_down: AtomicBool,
    panics_once: AtomicBool,
}

impl Service<BookieProtocol> for Link {
    fn call(&self, request: RpcMessage<<BookieProtocol as Protocol>::Request>) -> Reply<BookieProtocol> {
        if matches!(request.header.operation, geminga_bookie::Operation::Delete { .. })
            && self.panics_once.swap(false, Ordering::Relaxed)
        {
            panic!("a fault in the deletion");
        }
        match self.is_down.load(Ordering::Relaxed) {
            true => Box::pin(async { Err(RpcError("connection refused".into())) }),
            false => self.bookie.call(request),
        }
    }
}

struct World {
    metadata: Metadata,
    link: Arc<Link>,
    clock: Arc<SimulatedClock>,
    context: Arc<Context>,
}

fn name(number: usize) -> TopicName {
    format!("t{number}").parse().unwrap()
}

impl World {
    /// No broker runs in it yet.
    async fn new(config: LedgerConfig) -> Self {
        let metadata = Metadata::served_by(Arc::new(Engine::in_memory()));
        let clock = Arc::new(SimulatedClock::starting_at(1_800_000_000_000));
        let settings = bookie_config(clock.clone());
        let bookie = Bookie::start(Arc::new(MemoryDisk::default()), metadata.clone(), settings).await.unwrap();
        let link = Arc::new(Link { bookie, is_down: false.into(), panics_once: false.into() });
        let reached = link.clone();
        let context = Context::start(metadata.clone(), Arc::new(move |_, _| reached.clone()), clock.clone(), config);
        let world = Self { context: context.await.unwrap(), metadata, link, clock };
        // The first broker makes the namespace.
        world.start_broker().await.stop().await;
        world
    }

    async fn start_broker(&self) -> Arc<Broker> {
        let config = BrokerConfig { connections_max: 1, topics_per_round: 256, queue_page: 2, ..broker_config() };
        Broker::start(self.context.clone(), config).await.unwrap()
    }

    /// Each gets one message, and is then deleted or closed.
    async fn make_topics(&self, numbers: std::ops::Range<usize>, are_deleted: bool) {
        let policies = Mirror::start(self.metadata.clone(), POLICIES).await.unwrap();
        for topic in numbers.map(name) {
            let id = self.context.create_log(&topic, Txn::default()).await.unwrap();
            let rules = policies.with(|copy| Rules::read(copy, &Subject::Topic(topic)));
            let mut log = ManagedLog::open(self.context.clone(), id, Txn::default(), rules).await.unwrap();
            log.writer().append(NewEntry { body: "x".into(), messages: 1, ..NewEntry::default() });
            run_until(&mut log, |log| log.committed().sequence == 1).await;
            log.begin_closing();
            run_until(&mut log, ManagedLog::is_closable).await;
            if are_deleted {
                let rules = log.rules().unwrap().clone();
                log.mark_deleted(log.gate().order().unwrap(), &rules, None, None).await.unwrap()
            } else {
                log.release().await.unwrap()
            }
        }
    }

    /// How many topics have lost their message, and of how many it is erased.
    async fn fenced_and_erased(&self) -> (usize, usize) {
        let mut all = Vec::new();
        for number in 0..TOPICS {
            all.extend(geminga_ledger::cluster::deletions::deletions(&self.metadata, &name(number)).await.unwrap());
        }
        (all.len(), all.iter().filter(|it| it.holders.iter().all(|holder| holder.confirmed_at.is_some())).count())
    }

    async fn keys(&self, prefix: &str) -> Vec<String> {
        self.metadata.list_all(prefix).await.unwrap().items.into_iter().map(|item| item.key).collect()
    }

    async fn spoil(&self, key: &str) {
        let put = Operation::Put { key: key.into(), value: vec![0xff], lease: None };
        self.metadata.commit(Txn::default().with(put)).await.unwrap();
    }

    /// Of the deleted topics' logs. Each opening raises one.
    async fn epochs(&self) -> Vec<u64> {
        let items = self.metadata.list_all("/logs/").await.unwrap().items;
        let is_fenced = |log: &str| items.iter().any(|item| item.key.strip_suffix("/fence") == Some(log));
        items
            .iter()
            .filter(|item| item.key.strip_suffix("/epoch").is_some_and(is_fenced))
            .map(|item| item.revision)
            .collect()
    }

    async fn fences(&self) -> usize {
        self.keys("/logs/").await.iter().filter(|key| key.ends_with("/fence")).count()
    }
}

async fn run_until(log: &mut ManagedLog, is_done: impl Fn(&ManagedLog) -> bool) {
    log.drive();
    while !is_done(log) {
        geminga_test_support::harness::soon(log.progress()).await;
        log.drive();
    }
}

fn with_grace(grace_time: u64) -> LedgerConfig {
    LedgerConfig { allowances: Allowances { grace_time, ..Allowances::default() }, ..LedgerConfig::default() }
}

#[tokio::test(start_paused = true)]
async fn every_deleted_topic_is_fenced_while_earlier_ones_wait_for_the_delay() {
    let world = World::new(LedgerConfig { delete_delay: 60_000, ..LedgerConfig::default() }).await;
    world.make_topics(0..TOPICS, true).await;
    let _broker = world.start_broker().await;
    sleep(SECOND).await;
    assert_eq!(world.fences().await, TOPICS);
    sleep(10 * SECOND).await;
    let epochs = world.epochs().await;
    sleep(45 * SECOND).await;
    assert_eq!((epochs.len(), world.epochs().await), (TOPICS, epochs), "those that wait cost no work");
    sleep(10 * SECOND).await;
    assert_eq!((world.fenced_and_erased().await, world.keys(PENDING_DELETIONS).await.len()), ((TOPICS, TOPICS), 0));
}

#[tokio::test(start_paused = true)]
async fn every_deleted_topic_is_fenced_while_earlier_ones_wait_for_a_bookie() {
    let world = World::new(LedgerConfig::default()).await;
    world.make_topics(0..TOPICS, true).await;
    world.link.is_down.store(true, Ordering::Relaxed);
    let _broker = world.start_broker().await;
    sleep(SECOND).await;
    assert_eq!((world.fences().await, world.keys(PENDING_DELETIONS).await.len()), (TOPICS, TOPICS));
    world.link.is_down.store(false, Ordering::Relaxed);
    sleep(20 * SECOND).await;
    assert_eq!(world.fenced_and_erased().await, (TOPICS, TOPICS));
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_panics_is_tried_again() {
    let world = World::new(LedgerConfig::default()).await;
    world.make_topics(0..1, true).await;
    world.link.panics_once.store(true, Ordering::Relaxed);
    let _broker = world.start_broker().await;
    sleep(5 * SECOND).await;
    assert_eq!((world.link.panics_once.load(Ordering::Relaxed), world.fenced_and_erased().await), (false, (1, 1)));
}

#[tokio::test(start_paused = true)]
async fn unreadable_items_stop_no_other_work_and_lose_none_of_their_own() {
    let world = World::new(with_grace(5000)).await;
    world.make_topics(0..3, true).await;
    world.make_topics(3..TOPICS, false).await;
    let (doomed, due) = (world.keys(PENDING_DELETIONS).await, world.keys(DUE).await);
    for key in [&*doomed[0], &due[0], "/doomed/0", "/doomed/!", "/due/0", "/active/0", "/expiring-history/0"] {
        world.spoil(key).await;
    }
    // Only the walk of all topics finds the last one.
    world.metadata.commit(Txn::default().delete(&due[3])).await.unwrap();
    for key in ["/walks/", "/topics/public/default/a", "/walks/a/b", "/policies/namespaces/a/b"] {
        world.spoil(key).await;
    }
    let _broker = world.start_broker().await;
    sleep(30 * SECOND).await;
    assert_eq!(world.fenced_and_erased().await, (TOPICS, TOPICS));
    assert_eq!(world.keys("/expiring-history/").await.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_order_to_delete_does_not_touch_a_live_topic() {
    let world = World::new(with_grace(3_600_000)).await;
    world.make_topics(0..1, false).await;
    let (due, _broker) = (world.keys(DUE).await, world.start_broker().await);
    sleep(5 * SECOND).await;
    let epochs = world.epochs().await;
    world.spoil(&format!("{PENDING_DELETIONS}{}", due[0].rsplit('/').next().unwrap())).await;
    sleep(5 * SECOND).await;
    assert_eq!(world.epochs().await, epochs);
}

#[tokio::test(start_paused = true)]
async fn a_shorter_setting_reaches_the_topics_that_were_closed_under_the_longer() {
    let mut world = World::new(with_grace(3_600_000)).await;
    world.make_topics(0..TOPICS, false).await;
    let broker = world.start_broker().await;
    sleep(10 * SECOND).await;
    broker.stop().await;
    assert_eq!(world.fenced_and_erased().await, (0, 0));

    let (link, clock) = (world.link.clone(), world.clock.clone());
    let context = Context::start(world.metadata.clone(), Arc::new(move |_, _| link.clone()), clock, with_grace(1000));
    world.context = context.await.unwrap();
    let _broker = world.start_broker().await;
    sleep(10 * SECOND).await;
    assert_eq!(world.fenced_and_erased().await, (TOPICS, TOPICS));
}

#[tokio::test]
async fn all_histories_whose_time_is_up_go_at_once() {
    let metadata = Metadata::served_by(Arc::new(Engine::in_memory()));
    for time in 0..200u64 {
        let history = format!("/history/{time:03}");
        let txn = Txn::default().put(format!("/expiring-history/{time:020}/0"), &history).put(history, &time);
        metadata.commit(txn).await.unwrap();
    }
    geminga_ledger::history::forget_expired(&metadata, 199).await.unwrap();
    assert_eq!(metadata.names("/history/").await.unwrap(), ["199"]);
}
