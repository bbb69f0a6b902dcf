//! Sends dead letters back to the topics that they came from, in the caller's name.
//!
//! A letter is acknowledged once its copy is stored. So a failure in between repeats it, and none is lost.

use std::collections::BTreeMap;
use std::time::Duration;

use geminga_wire::admin::{
    AuditRecord, DeliveryState, FoundMessage, LeftLetter, Replay, ReplayPage, Search, SearchPage,
};
use geminga_wire::pulsar::keys::java_hash;
use geminga_wire::pulsar::{KeyValue, MessageMetadata};
use geminga_wire::{Backoff, StoredId, TopicName};
use tokio::time::Instant;

use crate::auth::{AccessControl, Caller, Permission, Resource};
use crate::base::BrokerError;
use crate::catalog::Catalog;
use crate::connection::Visitor;
use crate::erasure::between_erasures;
use crate::routing::{TopicAdmin, TopicRouter, requests, search};
use crate::schemas::SchemaRegistry;
use crate::web::{Draft, Job, Outcome, Publisher};

/// For acknowledging letters. It outlasts a handover of their topic.
const PATIENCE: Duration = Duration::from_secs(10);
const ORIGIN: &str = "REAL_TOPIC";
const ORIGIN_ID: &str = "ORIGIN_MESSAGE_ID";
/// What clients add to a dead letter or a retry. Without them, a message has all its tries again.
const ADDED: [&str; 7] =
    [ORIGIN, ORIGIN_ID, "REAL_SUBSCRIPTION", "RETRY_TOPIC", "RECONSUMETIMES", "DELAY_TIME", "ORIGIN_MESSAGE_IDY_TIME"];

pub(crate) struct Replayer<'a> {
    pub(crate) access: &'a AccessControl,
    pub(crate) catalog: &'a Catalog,
    pub(crate) schemas: &'a SchemaRegistry,
    pub(crate) router: &'a TopicRouter,
    pub(crate) topic_admin: &'a TopicAdmin,
    pub(crate) publisher: &'a Publisher,
    pub(crate) caller: &'a Caller,
    pub(crate) visitor: &'a Visitor,
}

/// A version of one topic's schema or the other's. The two number theirs differently.
#[derive(Clone, Copy, PartialEq)]
enum Schema {
    OfLetter(u64),
    OfDestination(u64),
}

/// Clients write `LEDGER:ENTRY:PARTITION`, or `(LEDGER,ENTRY,PARTITION,INDEX)`.
fn former_partition(letter: &FoundMessage) -> Option<u32> {
    letter.properties.get(ORIGIN_ID)?.trim_matches(['(', ')']).split([':', ',']).nth(2)?.parse().ok()
}

fn draft_of(letter: &FoundMessage) -> Draft {
    let kept = letter.properties.iter().filter(|(name, _)| !ADDED.contains(&name.as_str()));
    let metadata = MessageMetadata {
        properties: kept.map(|(key, value)| KeyValue { key: key.clone(), value: value.clone() }).collect(),
        partition_key: letter.key.clone(),
        partition_key_b64_encoded: letter.is_key_base64.then_some(true),
        ordering_key: letter.ordering_key().map(Into::into),
        event_time: letter.event_time,
        replicate_to: letter.replicate_to.clone(),
        null_value: letter.is_null.then_some(true),
        ..MessageMetadata::default()
    };
    Draft { metadata, payload: letter.payload_bytes().unwrap_or_default(), sequence_id: None, may_be_chunked: true }
}

impl Replayer<'_> {
    pub(crate) async fn page(
        &self,
        topic: &TopicName,
        replay: Replay,
        is_dry_run: bool,
    ) -> Result<ReplayPage, BrokerError> {
        let _turn = self.publisher.await_turn(&topic.whole(), Replay::SUBSCRIPTION, Instant::now()).await;
        let _turn = _turn.map_err(|_| BrokerError::NotReady(format!("another replay of {topic} is under way")))?;
        let mut page = ReplayPage::default();
        let work = self.fill(&mut page, topic, replay, is_dry_run);
        if is_dry_run {
            return work.await.map(|()| page);
        }
        let outcome = between_erasures(self.catalog.context().metadata(), topic, work).await;
        match (outcome, page.sent.values().sum::<u64>()) {
            (Ok(()), _) => Ok(page),
            (Err(error), 0) => Err(error),
            (Err(error), sent) => {
                Err(BrokerError::NotReady(format!("{sent} further letters were sent back, and then: {error}")))
            }
        }
    }

    async fn fill(
        &self,
        page: &mut ReplayPage,
        topic: &TopicName,
        Replay { mut filter, destination, after }: Replay,
        is_dry_run: bool,
    ) -> Result<(), BrokerError> {
        let destination = destination.map(|name| name.parse::<TopicName>()).transpose()?;
        let subscription = filter.subscription.get_or_insert_with(|| Replay::SUBSCRIPTION.into()).clone();
        let is_own = subscription == Replay::SUBSCRIPTION;
        // It would hold a backlog, so it is not made on a topic that turns out to have no letter to send.
        let mut is_missing = !search::has_subscription(self.router, topic, &subscription, true).await?;
        match (is_own, is_missing) {
            (false, true) => return Err(BrokerError::NoSubscription(subscription)),
            (true, true) => filter.subscription = None,
            (true, false) if after.is_none() && !is_dry_run => {
                self.topic_admin.ensure_subscription(topic, &subscription).await?
            }
            _ => {}
        }
        let search = Search { filter, after, limit: Some(search::MESSAGES_MAX), ..Search::default() };
        let SearchPage { messages, next, progress, unsearched, .. } = search::find(self.router, topic, search).await?;
        *page = ReplayPage { next, progress, unsearched, ..ReplayPage::default() };
        let (mut checked, mut shares) = (BTreeMap::new(), BTreeMap::<TopicName, Vec<FoundMessage>>::new());
        for letter in messages {
            match self.address(topic, destination.as_ref(), &letter, &mut checked).await {
                Ok(to) => shares.entry(to).or_default().push(letter),
                Err(reason) => page.left.push(LeftLetter { id: letter.id, reason }),
            }
        }
        for (to, letters) in shares {
            if !is_dry_run && std::mem::take(&mut is_missing) {
                self.topic_admin.ensure_subscription(topic, &subscription).await?;
            }
            let (schemas, mut rest) = (self.schemas_of(&to, &letters).await?, &letters[..]);
            for same in schemas.chunk_by(|a, b| a == b) {
                let letters;
                (letters, rest) = rest.split_at(same.len());
                let left =
                    if is_dry_run { Vec::new() } else { self.send(&subscription, &to, same[0], letters).await? };
                let sent = (letters.len() - left.len()) as u64;
                if sent > 0 {
                    *page.sent.entry(to.whole().to_string()).or_default() += sent;
                }
                page.left.extend(left);
            }
        }
        Ok(())
    }

    /// Python's and C++'s clients give a letter their consumer's schema, and others none, whatever it was written with.
    async fn schemas_of(&self, to: &TopicName, letters: &[FoundMessage]) -> Result<Vec<Option<Schema>>, BrokerError> {
        let is_in_doubt = |letter: &FoundMessage| letter.schema_version.and(letter.decoded.as_ref()).is_none();
        let payloads = letters.iter().filter(|it| is_in_doubt(it)).map(|it| it.payload_bytes().unwrap_or_default());
        let payloads = Vec::from_iter(payloads);
        let fitting =
            if payloads.is_empty() { Vec::new() } else { self.schemas.versions_fitting(to, payloads).await? };
        let mut fitting = fitting.into_iter();
        let schema_of = |letter: &FoundMessage| {
            let fitting = is_in_doubt(letter).then(|| fitting.next()).flatten().flatten();
            fitting.map(Schema::OfDestination).or(letter.schema_version.map(Schema::OfLetter))
        };
        Ok(letters.iter().map(schema_of).collect())
    }

    /// The topic or partition that a letter goes to, or why it stays. `checked` has the answers of earlier letters' topics.
    async fn address(
        &self,
        from: &TopicName,
        destination: Option<&TopicName>,
        letter: &FoundMessage,
        checked: &mut BTreeMap<TopicName, Result<u32, String>>,
    ) -> Result<TopicName, String> {
        letter.unreadable.clone().map_or(Ok(()), Err)?;
        if letter.is_cut {
            return Err("it is larger than 16 MiB".into());
        } else if letter.delivery.as_ref().is_some_and(|it| it.state == DeliveryState::InTransaction) {
            return Err("an open transaction has acknowledged it".into());
        }
        let named = letter.properties.get(ORIGIN).and_then(|name| name.parse::<TopicName>().ok());
        let to =
            destination.or(named.as_ref()).ok_or("it does not name the topic that it came from; give a destination")?;
        if to.whole() == from.whole() {
            return Err("it would go to the dead-letter topic itself".into());
        } else if destination.is_none() && to.namespace().tenant() != from.namespace().tenant() {
            // Whoever can write dead letters must not get the caller's rights elsewhere.
            return Err(format!("it names {to}, which is another tenant's; give that as the destination"));
        } else if !checked.contains_key(to) {
            checked.insert(to.clone(), self.partitions_of(to).await.map_err(|error| error.to_string()));
        }
        let count = checked[to].clone()?;
        let former = former_partition(letter).filter(|index| *index < count && named.as_ref() == Some(to));
        let hash = || letter.key.as_deref().map_or_else(|| self.publisher.next_turn(), |key| java_hash(key).into());
        Ok(if count == 0 {
            to.clone()
        } else {
            to.partition(former.unwrap_or_else(|| (hash() % u64::from(count)) as u32))
        })
    }

    /// Of a topic that exists, and that the caller may produce to.
    async fn partitions_of(&self, topic: &TopicName) -> Result<u32, BrokerError> {
        self.access.require(self.caller, Permission::Produce, &Resource::Topic(topic.clone())).await?;
        match self.catalog.partition_count(topic).await? {
            _ if !topic.is_persistent() => Err(BrokerError::NotAllowed(format!("{topic} stores no messages"))),
            0 if !self.catalog.has_topic(topic).await? => Err(BrokerError::NoTopic(topic.clone())),
            count => Ok(count),
        }
    }

    /// For letters of one partition and one schema. Returns those that stay.
    async fn send(
        &self,
        subscription: &str,
        to: &TopicName,
        schema: Option<Schema>,
        letters: &[FoundMessage],
    ) -> Result<Vec<LeftLetter>, BrokerError> {
        let from: TopicName = letters[0].topic.parse()?;
        let published = async {
            let schema = match schema {
                None => None,
                Some(schema @ (Schema::OfLetter(version) | Schema::OfDestination(version))) => {
                    let topic = if schema == Schema::OfLetter(version) { &from } else { to };
                    let definition = self.schemas.definition(topic, Some(version)).await?;
                    Some(definition.ok_or_else(|| BrokerError::NoSchema(topic.clone()))?.into_wire(to.local().into()))
                }
            };
            let job = Job {
                visitor: self.visitor,
                topic: to.clone(),
                name: None,
                schema: schema.as_ref(),
                began: Instant::now(),
            };
            self.publisher.publish(job, letters.iter().map(draft_of).collect()).await
        };
        let outcomes = published
            .await
            .map_or_else(|error| vec![Outcome::Failed(error.to_string()); letters.len()], |it| it.outcomes);
        let (mut ids, mut left) = (Vec::new(), Vec::new());
        for (FoundMessage { id, .. }, outcome) in letters.iter().zip(outcomes) {
            match outcome {
                Outcome::Stored(_) => ids.push(*id),
                Outcome::Duplicate => left.push(LeftLetter { id: *id, reason: "deduplication has dropped it".into() }),
                Outcome::Failed(reason) => left.push(LeftLetter { id: *id, reason }),
            }
        }
        metrics::counter!("geminga_replayed_messages_total").increment(ids.len() as u64);
        if ids.is_empty() {
            return Ok(left);
        }
        let count = ids.len() as u64;
        let record = AuditRecord {
            time: self.catalog.context().now(),
            action: "letters_replayed".into(),
            scope: from.path().into(),
            role: self.caller.role().map(String::from),
            detail: format!("to {to}, for the subscription {subscription:?}"),
            messages: count,
            ..AuditRecord::default()
        };
        let (recorded, consumed) =
            tokio::join!(self.catalog.store_record(&record), self.consume(&from, subscription, ids));
        let failure =
            |rest, error| BrokerError::NotReady(format!("{count} letters were sent to {to}, {rest}: {error}"));
        consumed.map_err(|error| failure("and another replay may send them again", error))?;
        recorded.map_err(|error| failure("but the audit log may not say so", error))?;
        Ok(left)
    }

    async fn consume(&self, topic: &TopicName, subscription: &str, ids: Vec<StoredId>) -> Result<(), BrokerError> {
        let (deadline, mut backoff) = (Instant::now() + PATIENCE, Backoff::from_millis(20, 500));
        let request = requests::Consume { subscription: subscription.into(), ids };
        loop {
            match self.router.ask(topic, request.clone()).await.map_err(BrokerError::from) {
                Err(error) if error.status() > 500 && Instant::now() < deadline => backoff.wait().await,
                outcome => return outcome,
            }
        }
    }
}
