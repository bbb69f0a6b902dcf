//! The topics that this broker has open.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use dashmap::{DashMap, DashSet};
use geminga_ledger::Ticket;
use geminga_ledger::keys::TOPIC_POLICIES;
use geminga_ledger::policy::Subject;
use geminga_wire::TopicName;
use tokio::sync::mpsc;

use super::{JobError, Topic, TopicContext, TopicHandle, task};
use crate::base::BrokerError;
use crate::catalog::format::audit_topic;
use crate::catalog::{PolicyListener, reserved_tenant};
use crate::ownership::{BundleGuard, LoadSource, Location, TopicLoad};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// The job changes nothing, so it holds up no other.
    Look,
    Change,
    /// Also makes the topic if there is none.
    Create,
    /// The same for a producer, which must not queue behind a job that waits for the offload store.
    Join,
    /// The same for an operator's non-persistent topic, whatever the policy on automatic creation.
    Found,
}

pub(crate) struct TopicRegistry {
    services: Arc<TopicContext>,
    topics: DashMap<TopicName, TopicHandle>,
    /// The topics that an operator is recovering with `--accept-loss`.
    pub(super) accepting_loss: DashSet<TopicName>,
}

impl TopicRegistry {
    pub(crate) fn new(services: TopicContext) -> Self {
        // The default follows the number of cores, and the order of iteration with it.
        let topics = DashMap::with_shard_amount(64);
        Self { services: Arc::new(services), topics, accepting_loss: DashSet::new() }
    }

    pub(crate) fn open_count(&self) -> usize {
        self.topics.len().saturating_sub(self.is_open(&audit_topic()).into())
    }

    pub(crate) fn is_open(&self, name: &TopicName) -> bool {
        self.topics.contains_key(name)
    }

    /// `None` unless it is open.
    pub(crate) fn handle_of(&self, name: &TopicName) -> Option<TopicHandle> {
        self.topics.get(name).map(|handle| handle.clone())
    }

    /// Those of tenants.
    pub(crate) fn loaded_topics(&self) -> Vec<(TopicName, TopicHandle)> {
        self.topics
            .iter()
            .filter(|entry| !entry.key().namespace().is_system())
            .map(|entry| (entry.key().clone(), entry.value().clone()))
            .collect()
    }

    pub(crate) async fn locate(&self, topic: &TopicName, is_authoritative: bool) -> Result<Location, BrokerError> {
        self.services.catalog.check_namespace(topic.namespace()).await?;
        self.services.ownership.locate(topic, is_authoritative).await
    }

    async fn open_topic(self: &Arc<Self>, name: &TopicName, access: Access) -> Result<TopicHandle, BrokerError> {
        if let Some(handle) = self.topics.get(name) {
            return Ok(handle.clone());
        }
        let Location::Here(held) = self.locate(name, false).await? else { return Err(BrokerError::NotOwner) };
        // No share pays for an open topic. An operator and the scheduler can still open one, to free something.
        let is_for_client = matches!(access, Access::Create | Access::Join);
        if is_for_client && self.services.context.memory().whole.free() == 0 {
            return Err(BrokerError::out_of_memory("another open topic"));
        }
        let log = match (name.is_persistent(), is_for_client || access == Access::Found) {
            (true, true) => Some(self.services.catalog.ensure_topic(name).await?.0),
            (true, false) => Some(self.services.catalog.log_of(name).await?.0),
            (false, true) => self.services.catalog.admit(name, is_for_client).await.map(|_| None)?,
            (false, false) => return Err(BrokerError::NoTopic(name.clone())),
        };
        let bundle_guard = self.services.ownership.register(&held).ok_or(BrokerError::Unloaded)?;
        let spawn = || self.clone().spawn(name.clone(), log, bundle_guard);
        Ok(self.topics.entry(name.clone()).or_insert_with(spawn).clone())
    }

    /// Starts a topic's task. A non-persistent topic has no `log`.
    fn spawn(self: Arc<Self>, name: TopicName, log: Option<u64>, bundle_guard: BundleGuard) -> TopicHandle {
        let (sender, mut mailbox) = mpsc::channel(task::MAILBOX);
        let handle = TopicHandle { mailbox: sender, signals: Arc::default() };
        let signals = handle.signals.clone();
        geminga_wire::spawn(async move {
            // Dropped before the mailbox, panic or not, so that whoever finds that closed opens the topic afresh.
            let registration = Registration { registry: &self, name: &name };
            let accepts_loss = self.accepting_loss.contains(&name);
            if let Err(error) =
                task::run(&self.services, &name, log, accepts_loss, &bundle_guard, &mut mailbox, &signals).await
            {
                tracing::warn!(topic = %name, %error, "the topic is closed, and will be opened again");
                self.services.signals.note_unrecovered();
                let _ = signals.failure.set(error);
            }
            drop(registration);
            // Merely dropped, it would keep mail that is being sent just now, whose sender would wait for ever.
            mailbox.close();
            while mailbox.recv().await.is_some() {}
        });
        handle
    }

    /// Runs `job` on a topic that this broker owns, opening it if need be. See [`TopicHandle::call`].
    pub(crate) async fn with_topic<T: Send + 'static>(
        self: &Arc<Self>,
        name: &TopicName,
        access: Access,
        job: impl FnMut(&mut Topic) -> Result<T, JobError> + Clone + Send + 'static,
    ) -> Result<(T, TopicHandle), BrokerError> {
        if access != Access::Look && name.namespace().is_system() {
            return Err(reserved_tenant());
        }
        // A topic that was just closing is opened again.
        for _ in 0..5 {
            let handle = match self.open_topic(name, access).await {
                Err(BrokerError::Unloaded) => continue,
                opened => opened?,
            };
            let is_free = matches!(access, Access::Look | Access::Join);
            match if is_free { handle.look(job.clone()).await } else { handle.call(job.clone()).await } {
                Err(BrokerError::Unloaded) => {}
                outcome => return outcome.map(|output| (output, handle)),
            }
        }
        Err(BrokerError::Unloaded)
    }

    /// Like [`TopicRegistry::with_topic`], and waits until what `job` has changed is durable.
    pub(crate) async fn change_durably(
        self: &Arc<Self>,
        name: &TopicName,
        access: Access,
        mut job: impl FnMut(&mut Topic) -> Result<Ticket, JobError> + Clone + Send + 'static,
    ) -> Result<(), BrokerError> {
        let job = move |topic: &mut Topic| job(topic).map(|ticket| topic.when_durable([ticket]));
        self.with_topic(name, access, job).await?.0.await
    }

    /// Whether it has messages or producers. It is opened, and stays open for a moment.
    pub(crate) async fn is_in_use(self: &Arc<Self>, topic: &TopicName, access: Access) -> Result<bool, BrokerError> {
        let is_in_use = |topic: &mut Topic| {
            topic.stay_for_admin();
            let metrics = topic.inspector().metrics();
            Ok(metrics.stored_bytes > 0 || metrics.producers > 0)
        };
        Ok(self.with_topic(topic, access, is_in_use).await?.0)
    }

    /// Looks at a topic that this broker owns, and keeps it open for the operator's next call.
    pub(crate) async fn inspect<T: Send + 'static>(
        self: &Arc<Self>,
        name: &TopicName,
        job: impl Fn(&mut Topic) -> Result<T, JobError> + Clone + Send + 'static,
    ) -> Result<T, BrokerError> {
        let job = move |topic: &mut Topic| {
            topic.stay_for_admin();
            job(topic)
        };
        Ok(self.with_topic(name, Access::Look, job).await?.0)
    }
}

impl PolicyListener for TopicRegistry {
    fn announce_policy(&self, key: Option<&str>) {
        let named = key.and_then(|key| key.strip_prefix(TOPIC_POLICIES)?.parse::<TopicName>().ok());
        if let Some(handle) = named.as_ref().and_then(|topic| self.topics.get(topic)) {
            return handle.reread_policies();
        }
        let is_affected = |topic: &TopicName| match (&named, key) {
            (Some(named), _) => topic.as_str().starts_with(named.as_str()) && topic.whole() == *named,
            (None, Some(key)) => {
                key == Subject::Cluster.key() || key == Subject::Namespace(topic.namespace().clone()).key()
            }
            (None, None) => true,
        };
        self.topics.iter().filter(|entry| is_affected(entry.key())).for_each(|entry| entry.reread_policies());
    }
}

impl LoadSource for TopicRegistry {
    fn take_loads(&self) -> Vec<TopicLoad> {
        let load = |(name, handle): (TopicName, TopicHandle)| {
            let activity = &handle.signals.activity;
            let has_clients = activity.has_clients.load(Ordering::Relaxed);
            TopicLoad { name, has_clients, bytes: activity.bytes.swap(0, Ordering::Relaxed) }
        };
        self.loaded_topics().into_iter().map(load).collect()
    }
}

struct Registration<'a> {
    registry: &'a TopicRegistry,
    name: &'a TopicName,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.registry.topics.remove(self.name);
    }
}
