//! Another cluster, on one machine, that keeps everything. Some topics are replicated to it and from it.

use std::time::Duration;

use geminga_client::admin::{Cause, Cluster, NamespaceAction, Policy, Retention, Scope, Tenant};
use geminga_client::{Admin, Client, Event};

use crate::chance::{pick, spread};
use crate::features::Feature;
use crate::machine::Role;
use crate::nodes::{CLIENT_PORT, CLUSTER, HTTP_PORT};
use crate::operator::{admin, create_partitions, insist};
use crate::oracle::Draft;
use crate::plan::TopicPlan;
use crate::trace::sleep;
use crate::world::world;

/// Of the cluster, and of its machine.
pub const NAME: &str = "abroad";

pub fn admin_abroad() -> Admin {
    Admin::new(&format!("http://{NAME}:{HTTP_PORT}")).unwrap()
}

pub async fn client() -> Client {
    loop {
        match Client::connect(&format!("pulsar://{NAME}:{CLIENT_PORT}")).await {
            Ok(client) => return client,
            Err(_) => sleep(200).await,
        }
    }
}

fn record_of(role: Role) -> Cluster {
    let hosts =
        |port| world().all(role).iter().map(|machine| format!("{}:{port}", machine.name)).collect::<Vec<_>>().join(",");
    Cluster {
        service_url: Some(format!("http://{}", hosts(HTTP_PORT))),
        broker_service_url: Some(format!("pulsar://{}", hosts(CLIENT_PORT))),
        ..Cluster::default()
    }
}

pub async fn set_up() {
    let clusters = || vec![CLUSTER.to_owned(), NAME.to_owned()];
    let sides: [(fn() -> Admin, _, _); 2] = [(admin_abroad, CLUSTER, Role::Broker), (admin, NAME, Role::Abroad)];
    insist(|_| async { admin_abroad().set_policy(Scope::Cluster, Policy::Retention(Retention::UNLIMITED)).await })
        .await;
    for (admin, other, role) in sides {
        insist(|_| async move { admin().create_cluster(other, &record_of(role)).await }).await;
        let tenant = &Tenant { allowed_clusters: clusters(), ..Tenant::default() };
        insist(|_| async move { admin().update_tenant("public", tenant).await }).await;
        for topic @ TopicPlan { namespace, .. } in world().plan.topics.iter().filter(|topic| topic.is_replicated) {
            if other == CLUSTER {
                insist(|_| async move { admin().create_namespace(namespace).await }).await;
                create_partitions(topic, admin).await;
            }
            let action = &NamespaceAction::SetClusters { clusters: clusters() };
            insist(|_| async move { admin().act_on_namespace(namespace, action).await.map(drop) }).await;
        }
    }
}

/// Ends once the storm is over and each of its messages has an outcome.
pub async fn produce(topic: usize) {
    let (pace, client) = (pick(&[100, 300, 2000]), client().await);
    while !world().is_calm() {
        let builder = client.producer(&world().plan.topics[topic].name).batch_bytes(pick(&[0, 1000]));
        let Ok(producer) = builder.send_timeout(Some(Duration::from_secs(10))).create().await else { continue };
        let mut receipts = Vec::new();
        while !world().is_calm() {
            let draft = Draft { topic, size: Some(spread(8, 600) as usize), ..Draft::default() };
            let (number, payload) = world().oracle().new_message(draft);
            world().oracle().sent_abroad(topic, number);
            receipts.extend(producer.send(payload).await.ok().map(|receipt| (number, receipt)));
            sleep(pick(&[0, 1, 1]) * fastrand::u64(..2 * pace)).await;
        }
        for (number, receipt) in receipts {
            if receipt.await.is_ok() {
                world().oracle().receipted_abroad(topic, number);
            }
        }
    }
}

/// Shows the oracle all that the topic holds there.
pub async fn read(topic: usize) {
    let plan = &world().plan.topics[topic];
    let mut reader = loop {
        if let Ok(reader) = client().await.reader(&plan.name).create().await {
            break reader;
        }
    };
    loop {
        match reader.next_event().await {
            Some(Ok(Event::Message(message))) => world().oracle().found_abroad(topic, &message),
            // An encrypted batch, or the end of a message whose beginning the replicator was moved past.
            Some(Err(error)) if error.message_id().is_some() && plan.has(Feature::Encryption) => {}
            Some(Ok(Event::Gap(gap))) if gap.cause == Cause::Lost && plan.has(Feature::Chunks) => {}
            other => violated!("no committed entry is lost", "a reader of the other cluster gets {other:?}"),
        }
    }
}
