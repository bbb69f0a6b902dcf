//! One run: a storm of faults under load, and then a calm in which all must come right by itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use geminga_client::{Admin, ErrorKind};
use geminga_wire::admin::{Policy, PolicyKind, Retention, Scope, TopicAction};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::clients::{consumers, failovers, producers, raw, readers, transactions};
use crate::features::Feature;
use crate::machine::Role;
use crate::network::RETRANSMISSION_MAX;
use crate::oracle::Reading;
use crate::plan::Plan;
use crate::trace::{self, sleep};
use crate::world::{World, world};
use crate::{abroad, accidents, audits, chance, faults, nodes, operator, safeguards};

/// How long each step after the storm may take. A dead connection alone can hold a subscription for two minutes.
const PATIENCE: u64 = 300_000;

pub fn run(seed: u64, log_level: Option<tracing::Level>) {
    chance::seed(seed);
    // With no I/O driver, it cannot open a real socket.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        trace::begin(log_level);
        let world = World::create(Plan::draw());
        note!(info, "{:?}", world.plan);
        world.machines.iter().copied().for_each(nodes::boot);
        finish("the cluster starts", vec![on_a_client(operator::set_up())]).await;
        let (listeners, tables) = storm().await;
        eventually("no committed entry is lost", || world.oracle().forgotten()).await;
        eventually("every transaction ends", || world.oracle().transaction_of_the_storm()).await;
        replicate_everything().await;
        fail_over().await;
        serve_everything(tables).await;
        read_what_came_back().await;
        eventually("a budget counts what is stored", || world.oracle().miscounted()).await;
        eventually("each message is stored whole, and once", || world.oracle().misstored()).await;
        if chance::one_in(2) {
            let topic = fastrand::usize(..world.plan.topics.len());
            finish("the backlog ends at 0", vec![on_a_client(audits::audit(topic))]).await;
        }
        eventually("everything is repaired", || world.oracle().under_replicated()).await;
        eventually("an erased message is on no disk or store", || world.oracle().unerased()).await;
        eventually("everything behind a fence is reclaimed", || world.oracle().unreclaimed()).await;
        eventually("every message crosses once, in order", || world.oracle().unreplicated()).await;
        delete_more_than_a_page().await;
        expire_everything(listeners).await;
        finish("the audit log has every deletion", vec![on_a_client(audits::audit_log_is_whole())]).await;
        trace::report();
        std::process::exit(0)
    })
}

pub fn on_a_client(work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    world().any(Role::Client).process().unwrap().spawn(work)
}

async fn eventually(invariant: &str, mut complaint: impl FnMut() -> Option<String>) {
    note!(info, "waiting until {invariant}");
    let (deadline, mut backoff) = (trace::now() + PATIENCE, geminga_wire::Backoff::from_millis(100, 2000));
    while let Some(complaint) = complaint() {
        if trace::now() > deadline {
            trace::fail(invariant, format_args!("{complaint}"));
        }
        backoff.wait().await;
    }
}

async fn finish(invariant: &str, tasks: Vec<JoinHandle<()>>) {
    eventually(invariant, || {
        Some(format!("client {} still waits", tasks.iter().position(|task| !task.is_finished())?))
    })
    .await;
}

/// What a reader of a topic has been told.
type Readings = Vec<(usize, Arc<Mutex<Reading>>)>;

/// Returns the consumers and readers, which go on, and what the readers of compacted views have.
async fn storm() -> (Vec<JoinHandle<()>>, Readings) {
    let (plan, mut senders, mut listeners) = (&world().plan, Vec::new(), Vec::new());
    let mut tables = Vec::new();
    for (index, topic) in plan.topics.iter().enumerate() {
        senders.extend((0..topic.producers).map(|_| on_a_client(producers::produce(index))));
        senders.extend(topic.is_replicated.then(|| on_a_client(abroad::produce(index))));
        senders.extend(topic.has(Feature::Transactions).then(|| on_a_client(transactions::produce(index))));
        let needs_raw = topic.has(Feature::Encryption) || topic.has(Feature::Schemas);
        senders.extend(needs_raw.then(|| on_a_client(raw::produce(index))));
        for subscription in &topic.subscriptions {
            listeners
                .extend((0..subscription.consumers()).map(|_| on_a_client(consumers::consume(index, subscription))));
        }
        listeners.extend(topic.has(Feature::Readers).then(|| on_a_client(readers::read(index, false, Arc::default()))));
        if topic.has(Feature::CompactedReaders) {
            let reading = Arc::new(Mutex::new(Reading::new(true)));
            listeners.push(on_a_client(readers::read(index, true, reading.clone())));
            tables.push((index, reading));
        }
    }
    let saboteurs = (0..plan.saboteurs).map(|_| tokio::spawn(faults::sabotage()));
    let operators = [&plan.actions, &plan.actions_on_messages].map(|actions| on_a_client(operator::meddle(actions)));
    let troublemakers: Vec<_> = saboteurs.chain(operators).collect();
    sleep(plan.storm).await;
    world().calm_down();
    join_all(troublemakers).await;
    sleep(world().last_late_packet().saturating_sub(trace::now()) + RETRANSMISSION_MAX).await;
    on_a_client(operator::unblock_recoveries());
    on_a_client(accidents::keep_resuming_deletion());
    on_a_client(safeguards::keep_lifting());
    // Other machines would vouch for the right time.
    if plan.is_one_host && plan.has_wrong_clocks() && world().harm.lock().has_lost_the_time {
        senders.push(on_a_client(accidents::confirm_clock()));
    }
    on_a_client(safeguards::keep_deciding());
    senders.push(on_a_client(operator::tidy_up()));
    finish("service resumes", senders).await;
    (listeners, tables)
}

async fn replicate_everything() {
    for (index, _) in world().plan.topics.iter().enumerate().filter(|(_, topic)| topic.is_replicated) {
        on_a_client(abroad::read(index));
    }
    eventually("every message crosses once, in order", || world().oracle().unreplicated()).await;
}

/// In the other cluster, each replicated subscription has just what nobody has acknowledged.
async fn fail_over() {
    for (topic, plan) in world().plan.topics.iter().enumerate() {
        for subscription in plan.subscriptions.iter().filter(|it| it.is_replicated) {
            finish("acknowledgements cross", vec![on_a_client(failovers::await_quiet(topic, subscription))]).await;
            let consumer = on_a_client(failovers::look_abroad(topic, subscription));
            // Also where nothing is owed, so that a repeat has the time to come.
            sleep(1000).await;
            let skipped = || world().oracle().skipped_abroad(topic, &subscription.name);
            eventually("a failover skips no unacknowledged message", skipped).await;
            consumer.abort();
        }
    }
    world().has_failed_over.store(true, Ordering::Relaxed);
}

/// Each topic takes a message, a new reader gets all that is readable, and each subscription all that it is owed.
async fn serve_everything(tables: Readings) {
    let topics = world().plan.topics.iter().enumerate();
    let sends = topics.clone().map(|(index, topic)| on_a_client(producers::send_one(index, topic.name.clone())));
    finish("service resumes", sends.collect()).await;
    let await_reader = async |topic, reading: &Mutex<Reading>| {
        let unread =
            || world().oracle().unread(topic, &reading.lock()).map(|complaint| format!("a reader {complaint}"));
        eventually("no committed entry is lost", unread).await;
    };
    for (index, topic) in topics {
        for is_compacted in [false].into_iter().chain(topic.has(Feature::Compaction).then_some(true)) {
            let reading = Arc::new(Mutex::new(Reading::new(is_compacted)));
            let reader = on_a_client(readers::read(index, is_compacted, reading.clone()));
            await_reader(index, &reading).await;
            reader.abort();
        }
    }
    // A reader's place in a deleted topic means nothing in the next.
    for (topic, reading) in tables.iter().filter(|(topic, _)| !world().oracle().was_ever_deleted(*topic)) {
        await_reader(*topic, reading).await;
    }
    eventually("every skip has its gap notice", || world().oracle().unaccounted()).await;
}

/// A topic that was undeleted under another name gives a reader all that it had.
async fn read_what_came_back() {
    let undeleted = world().oracle().undeleted_aside();
    for (log, topic, name) in undeleted {
        let reading = Arc::new(Mutex::new(Reading::new(false)));
        let reader = on_a_client(readers::read_named(topic, name, false, reading.clone()));
        eventually("what comes back equals what was there", || world().oracle().unread_in(log, &reading.lock())).await;
        reader.abort();
    }
}

/// Deletions that wait for a bookie must hold up no later one.
async fn delete_more_than_a_page() {
    let (topic, page) = (&world().plan.topics[0], world().plan.queue_page);
    if page > 2 || !chance::one_in(3) {
        return;
    }
    trace::count("queues longer than a page");
    let keep = Retention::UNLIMITED;
    world().oracle().permits[0].retentions.push(keep);
    let names: Vec<_> = (0..page + 2).map(|number| format!("{}-{number}", topic.name)).collect();
    let fill = move |names: Vec<String>| async move {
        operator::set_policy(topic, Policy::Retention(keep)).await;
        for name in names {
            producers::send_one(0, name.clone()).await;
            operator::insist(|admin| {
                let name = &name;
                async move { admin.unload_topic(name).await }
            })
            .await;
        }
    };
    finish("service resumes", vec![on_a_client(fill(names.clone()))]).await;
    let bookies = world().all(Role::Bookie);
    bookies.iter().for_each(|bookie| {
        faults::take(bookie);
        faults::kill(bookie, false)
    });
    let delete = |name: String| {
        world().oracle().permits[0].deletions += 1;
        on_a_client(
            async move { drop(operator::admin().act_on_topic(&name, &TopicAction::Delete { force: true }).await) },
        )
    };
    finish("service resumes", names.into_iter().map(delete).collect()).await;
    eventually("a deleted topic is fenced, whatever waits before it", || world().oracle().unfenced()).await;
    join_all(bookies.into_iter().map(|bookie| faults::give_back(bookie, false, 10, || ()))).await;
}

/// With no client left, and some topics closed, a short retention must empty every disk.
async fn expire_everything(listeners: Vec<JoinHandle<()>>) {
    listeners.iter().for_each(JoinHandle::abort);
    let limit = Duration::from_secs(2);
    let expire = |(index, topic): (usize, &'static crate::plan::TopicPlan)| {
        on_a_client(async move {
            if fastrand::bool() {
                operator::insist(|admin| async move { admin.unload_topic(&topic.name).await }).await;
            }
            let retention = Retention::new(Some(limit), None).with_hard(true);
            world().oracle().permits[index].retentions.push(retention);
            let scope = Scope::Namespace(&topic.namespace);
            operator::insist(|admin| async move { admin.remove_policy(scope, PolicyKind::DeletionPaused).await }).await;
            operator::set_policy(topic, Policy::Retention(retention)).await;
            let paused = world().oracle().paused_topics(index);
            for name in &paused {
                let resume = |admin: Admin| async move {
                    let outcome = admin.remove_policy(Scope::Topic(name), PolicyKind::DeletionPaused).await;
                    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
                };
                operator::insist(resume).await;
            }
        })
    };
    finish("service resumes", world().plan.topics.iter().enumerate().map(expire).collect()).await;
    eventually("everything expired is reclaimed", || {
        let oracle = world().oracle();
        oracle.any_segment().or_else(|| oracle.unreclaimed()).or_else(|| oracle.remains_of_transactions())
    })
    .await;
}
