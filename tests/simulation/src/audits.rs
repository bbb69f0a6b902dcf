//! Once all is quiet: what the cluster says of a topic must be what then comes of it.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use geminga_client::admin::{AuditFilter, Policy, PolicyKind, Scope, SubscriptionStats, Target, TopicAction};
use geminga_client::{Admin, Consumer, Event, InitialPosition, MessageId, Start, SubscriptionType};
use geminga_wire::http::Method;
use tokio::time::timeout;

use crate::chance::one_in;
use crate::clients::open;
use crate::clients::raw::{RawProducer, definition};
use crate::features::Feature;
use crate::operator::{admin, set_policy};
use crate::oracle::Draft;
use crate::plan::TopicPlan;
use crate::trace::{self, sleep};
use crate::world::world;
use crate::{abroad, operator, singles};

const NAME: &str = "audit";
/// Longer than any delay.
const SILENCE: Duration = Duration::from_secs(12);

async fn ask<T, F: Future<Output = geminga_client::Result<T>>>(call: impl Fn(Admin) -> F) -> T {
    loop {
        match call(admin()).await {
            Ok(answer) => return answer,
            Err(error) => tracing::debug!(%error, "the audit asks again"),
        }
        sleep(200).await;
    }
}

/// Under a pause, so that no policy changes the figures meanwhile.
pub async fn audit(topic: usize) {
    let plan = &world().plan.topics[topic];
    if plan.has(Feature::Schemas) && plan.is_replicated && !plan.has(Feature::Partitions) {
        replicas_name_their_schemas(topic, plan).await;
    }
    set_policy(plan, Policy::DeletionPaused(true)).await;
    sleep(3000).await;
    let Some((name, position)) = world().oracle().any_position(topic) else { return };
    if world().oracle().messages_in(&name).is_some() {
        if one_in(2) {
            dry_run_is_the_deletion(topic, &name, TopicAction::Trim { before: Target::At(position) }, position).await;
        }
        let whole = &name;
        let found =
            ask(|admin| async move { singles::find(&admin, whole, Default::default(), usize::MAX).await }).await;
        world().oracle().check_search_is_complete(&name, &found);
        stats_are_what_a_drain_returns(&name).await;
    }
    let scope = Scope::Namespace(&plan.namespace);
    operator::insist(|admin| async move { admin.remove_policy(scope, PolicyKind::DeletionPaused).await }).await;
}

async fn dry_run_is_the_deletion(topic: usize, name: &str, trim: TopicAction, before: geminga_wire::Position) {
    let (trim, earlier) = (&trim, world().oracle().stored_in(name));
    let foretold = ask(|admin| async move { admin.preview_on_topic(name, trim).await }).await;
    world().oracle().permits[topic].allow_trim(before);
    ask(|admin| async move { admin.act_on_topic(name, trim).await }).await;
    let gone = earlier.zip(world().oracle().stored_in(name)).map(|(earlier, now)| earlier - now);
    ensure!(gone == Some(foretold.messages), "the dry run is the deletion", "{gone:?} have gone, after {foretold:?}");
    trace::count("dry runs compared");
}

async fn stats_are_what_a_drain_returns(name: &str) {
    let stats = async || -> SubscriptionStats {
        ask(|admin| async move { admin.stats(name).await }).await.subscriptions.remove(NAME).unwrap_or_default()
    };
    let create = |admin: Admin| async move {
        admin.create_subscription(name, NAME, Start::Earliest).await.or(admin.stats(name).await.map(drop))
    };
    while !stats().await.is_durable {
        ask(create).await;
    }
    let (before, stored) = (stats().await, world().oracle().messages_in(name));
    ensure!(Some(before.backlog_messages) == stored, "stats are true", "{stored:?} are stored, against {before:?}");
    let mut consumer = open(|client| {
        let builder = client.consumer(name, NAME).subscription_type(SubscriptionType::Shared);
        builder.initial_position(InitialPosition::Earliest).subscribe()
    })
    .await;
    let (count, held) = drain(&mut consumer).await;
    let (after, counts) = (stats().await, (count, held.len()));
    // A topic that moved to another broker meanwhile has sent some again.
    if after.msg_out_counter == count {
        // An erased message counts in a backlog until dispatch has passed it.
        let (most, erased) = (before.backlog_messages - after.total_msg_skipped, world().oracle().erased_in(name));
        let is_true = (most.saturating_sub(erased)..=most).contains(&count)
            && [after.unacked_messages, after.backlog_messages] == [held.len() as u64; 2];
        ensure!(is_true, "stats are true", "{counts:?} have come and are held, between {before:?} and {after:?}");
        trace::count("drains compared");
    }
    held.into_iter().for_each(|id| consumer.ack(id));
    while stats().await.msg_backlog > 0 {
        drain(&mut consumer).await.1.into_iter().for_each(|id| consumer.ack(id));
    }
    let _ = consumer.close().await;
}

/// Acknowledges all but the second message of each batch. Returns how many have come, and those.
async fn drain(consumer: &mut Consumer) -> (u64, Vec<MessageId>) {
    let (mut count, mut held) = (0, Vec::new());
    while let Ok(event) = timeout(SILENCE, consumer.next_event()).await {
        let id = match event {
            Some(Ok(Event::Message(message))) => message.id(),
            Some(Ok(_)) => continue,
            Some(Err(error)) if error.message_id().is_some() => error.message_id().unwrap(),
            ended => violated!("a consumer goes on by itself", "the audit gets {ended:?}"),
        };
        count += world().oracle().drained(NAME, id);
        if id.batch_index() == Some(1) { held.push(id) } else { consumer.ack(id) }
    }
    (count, held)
}

/// A version is given anew once the schemas are deleted by force, here or there.
async fn replicas_name_their_schemas(topic: usize, plan: &TopicPlan) {
    let name = &plan.name;
    for variant in 10..13 {
        let draft = Draft { topic, size: Some(10), ..Draft::default() };
        let sent = async { RawProducer::open(name, Some(variant)).await?.send(vec![draft]).await };
        let (Some(_), number) = (sent.await, world().oracle().latest_number(topic)) else { return };
        sleep(1000).await;
        let path = format!("/admin/v2/{}/examinemessage?initialPosition=latest", name.replace("://", "/"));
        let Ok(answer) = abroad::admin_abroad().raw_call(Method::GET, &path, ().into()).await else { return };
        if answer.body()[..] != world().oracle().payload_of(number) {
            return;
        }
        let version =
            answer.headers().get("x-pulsar-base64-schema-version").map(|it| BASE64_STANDARD.decode(it).unwrap());
        let version = version.and_then(|bytes| bytes.try_into().ok()).map(u64::from_be_bytes);
        let named = abroad::admin_abroad().schema(name, version).await.map(|it| it.data).ok();
        ensure!(
            named == Some(definition(variant)),
            "a replica names its schema",
            "{number} has {version:?}: {named:?}"
        );
        trace::count("replicas' schemas compared");
        for side in [admin(), abroad::admin_abroad()].iter().filter(|_| !one_in(3)) {
            let _ = side.delete_schemas(name, true).await;
        }
    }
}

/// Its chain is intact, and its deletions add up to what the fences have passed.
pub async fn audit_log_is_whole() {
    if world().oracle().deleted_messages().is_none() {
        return;
    }
    let verdict = ask(|admin| async move { admin.audit().verify().await }).await;
    // The answer may have waited for an operator who accepts a loss.
    if world().oracle().deleted_messages().is_none() {
        return;
    }
    ensure!(verdict.faults.is_empty() && verdict.records > 0, "the audit log is intact", "{verdict:?}");
    let (mut next, mut recorded) = (Some(0), 0);
    while let Some(after) = next {
        let page = ask(|admin| async move { admin.audit().list(&AuditFilter::default(), after).await }).await;
        let deletions = page.records.iter().filter(|it| it.action == "messages_deleted" && !it.detail.contains("view"));
        recorded += deletions.map(|record| record.messages).sum::<u64>();
        next = page.next;
    }
    let deleted = world().oracle().deleted_messages();
    ensure!(deleted == Some(recorded), "the audit log has every deletion", "it has {recorded} of {deleted:?}");
    trace::count("audit logs compared");
}
