//! An operator who searches for messages, and acknowledges or erases single ones.

use geminga_client::admin::{Erase, FoundMessage, MessageFilter, Scope, Search, TopicAction};
use geminga_client::{Admin, Result};

use crate::chance::{one_in, pick};
use crate::features::{Feature, met};
use crate::oracle::key_name;
use crate::trace;
use crate::world::world;

/// Goes on to the end, or to a page that brings `enough` messages.
pub async fn find(admin: &Admin, name: &str, filter: MessageFilter, enough: usize) -> Result<Vec<FoundMessage>> {
    let mut search = Search { filter, limit: Some(pick(&[7, 100, 1000])), ..Search::default() };
    let mut found = Vec::<FoundMessage>::new();
    loop {
        let fences = (trace::now(), world().oracle().fences());
        let page = admin.messages().find(name, &search).await?;
        for message in page.messages {
            world().oracle().found(&message, found.last(), &search.filter, &fences);
            found.push(message);
        }
        search.after = page.next;
        if search.after.is_none() || found.len() >= enough {
            return Ok(found);
        }
    }
}

pub async fn search(admin: &Admin, topic: usize) -> Result<()> {
    let filter = MessageFilter { key: one_in(2).then(|| key_name(fastrand::u8(..4))), ..MessageFilter::default() };
    find(admin, &world().plan.topics[topic].name, filter, 500).await.map(drop)
}

/// Takes a few of the oldest messages that a subscription has not acknowledged.
pub async fn acknowledge(admin: &Admin, topic: usize) -> Result<()> {
    let plan = &world().plan.topics[topic];
    let Some(subscription) = fastrand::choice(&plan.subscriptions).map(|it| &it.name) else { return Ok(()) };
    let filter = MessageFilter { subscription: Some(subscription.clone()), ..MessageFilter::default() };
    let oldest = find(admin, &plan.name, filter, 1).await?;
    for FoundMessage { id, .. } in (0..pick(&[1, 5])).filter_map(|_| fastrand::choice(&oldest)) {
        note!(info, "the operator acknowledges {id} for {subscription}");
        world().oracle().skipping(subscription, *id);
        admin
            .act_on_topic(
                &plan.name,
                &TopicAction::Acknowledge { subscription: subscription.clone(), id: *id, whole_batch: false },
            )
            .await?;
        world().oracle().skipped(subscription, *id);
        trace::count("single messages acknowledged");
        met(topic, Feature::SingleAcks);
    }
    Ok(())
}

/// A key, in the topic or in all its namespace, or else a few messages by their ids.
pub async fn erase(admin: &Admin, topic: usize) -> Result<()> {
    let plan = &world().plan.topics[topic];
    let key = (plan.has(Feature::Keys) && !one_in(3)).then(|| fastrand::u8(..4));
    let mut found = if key.is_some() { Vec::new() } else { find(admin, &plan.name, Default::default(), 500).await? };
    let name = fastrand::choice(&found).map_or(plan.name.clone(), |message| message.topic.clone());
    found.retain(|message| message.topic == name && message.unreadable.is_none());
    let ids = Vec::from_iter((0..pick(&[1, 3, 20])).filter_map(|_| fastrand::choice(&found)).map(|it| it.id));
    let (scope, erase) = match key.map(|key| Erase::keys([key_name(key)])) {
        Some(erase) if one_in(3) => (Scope::Namespace(&plan.namespace), erase),
        Some(erase) => (Scope::Topic(&name), erase),
        None if ids.is_empty() => return Ok(()),
        None => (Scope::Topic(&name), Erase::messages(ids.clone())),
    };
    if one_in(4) {
        admin.erasures().preview(scope, &erase).await?;
    }
    note!(info, "the operator erases {erase:?} in {scope:?}");
    let index = world().oracle().erasing(topic, key, &ids);
    let receipt = admin.erasures().erase(scope, &erase).await?;
    note!(info, "erasure {} is {}", receipt.id, receipt.state);
    world().oracle().erasure_answered(index, &receipt);
    Ok(())
}
