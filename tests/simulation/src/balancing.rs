//! A run without faults, in which many brokers have to even out the topics of one namespace.

use std::time::Duration;

use geminga_client::Client;

use crate::machine::Role;
use crate::nodes::CLIENT_PORT;
use crate::plan::Plan;
use crate::run::on_a_client;
use crate::trace::{self, sleep};
use crate::world::{World, world};
use crate::{chance, nodes, operator};

const TOPICS_PER_BROKER: usize = 24;
const PATIENCE: u64 = 900_000;
/// How long the loads must stay even, without a split or a move.
const STILL_TIME: u64 = 60_000;

pub fn run(brokers: usize) {
    chance::seed(0);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        trace::begin(None);
        let plan = Plan { brokers, is_single_address: false, latency_max: 1, preemption: None, ..Plan::draw() };
        World::create(plan).machines.iter().copied().for_each(nodes::boot);
        sleep(2000).await;
        on_a_client(load_and_watch(brokers)).await.unwrap();
    });
    // A simulated process runs no destructors.
    std::mem::forget(runtime);
}

/// The topics store nothing, since the oracle knows only those of the plan.
async fn produce(client: Client, number: usize) {
    let topic = format!("non-persistent://public/default/t{number}");
    let payload = bytes::Bytes::from(vec![0; fastrand::usize(..world().plan.message_bytes_max.min(64 << 10) / 2)]);
    let producer = loop {
        match client.producer(&topic).create().await {
            Ok(producer) => break producer,
            Err(_) => sleep(500).await,
        }
    };
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        producer.send(payload.clone()).await.unwrap().await.unwrap();
    }
}

async fn load_and_watch(brokers: usize) {
    let client = Client::connect(&format!("pulsar://{}:{CLIENT_PORT}", world().any(Role::Broker).name)).await.unwrap();
    let producers = Vec::from_iter((0..brokers * TOPICS_PER_BROKER).map(|it| on_a_client(produce(client.clone(), it))));
    let (mut earlier, mut still_since) = (Vec::new(), 0);
    loop {
        sleep(5000).await;
        let statuses = operator::admin().broker_statuses().await.unwrap();
        let loads = statuses.iter().map(|it| it.load.bytes_per_second + it.load.topics_with_clients * (64 << 10));
        let (least, most) = (loads.clone().min().unwrap(), loads.clone().max().unwrap());
        let (mean, bundles) =
            (loads.sum::<u64>() / brokers as u64, Vec::from_iter(statuses.iter().map(|it| it.bundles)));
        if std::mem::replace(&mut earlier, bundles) != earlier || statuses.len() < brokers {
            still_since = trace::now();
        }
        let report = format!(
            "after {} s, {} bundles; loads from {}% to {}% of the mean",
            still_since / 1000,
            earlier.iter().sum::<u64>(),
            100 * least / mean.max(1),
            100 * most / mean.max(1)
        );
        assert!(trace::now() < PATIENCE && producers.iter().all(|task| !task.is_finished()), "{report}");
        if trace::now() >= still_since + STILL_TIME {
            println!("{report}");
            return assert!(most <= mean * 5 / 4 && least >= mean * 3 / 4, "{report}");
        }
    }
}
