//! Who a client is and what it may do, when it connects and for as long as it stays.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{AuthChallenge, AuthData, AuthResponse, CloseConsumer, CloseProducer, Connect};
use geminga_wire::transport::Security;
use geminga_wire::{FrameError, Outbox};
use tokio::sync::watch;
use tokio::time::Instant;

use super::permissions::{dismissal, permissions_for, refusal_of, subscription_of};
use super::{Attachment, consumers, producers};
use crate::auth::{AccessControl, Caller, Credentials, Permission, Presented, Reason, Resource, Session};
use crate::base::BrokerError;
use crate::topic::NO_REQUEST;

/// What tells a stock client to fetch its credentials anew.
const REFRESH: &[u8] = b"PulsarAuthRefresh";
/// With the time to close the connection, it is under 10 s.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(9);
const CHALLENGES_APART: Duration = Duration::from_secs(1);
/// The wall clock can jump, so expiry is looked at this often at least.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// A recognised client.
pub(super) struct ClientAuth {
    access: Arc<AccessControl>,
    session: Session,
    security: Security,
    method: Option<String>,
    can_refresh: bool,
    /// It has been challenged, and must answer by then.
    answer_by: Option<Instant>,
    /// Its answer was of no use yet, and it is asked again then.
    challenge_at: Option<Instant>,
    next_look: Option<Instant>,
    /// In a set, which costs the connection's loop nothing until one fires. Empty where authentication is off.
    alarms: FuturesUnordered<BoxFuture<'static, Alarm>>,
}

pub(super) enum Alarm {
    Grants(watch::Receiver<()>),
    Keys(watch::Receiver<()>),
    Time(Instant),
}

fn credentials(method: Option<&str>, data: Option<Bytes>) -> Credentials {
    match method {
        Some("token") => Credentials::Token(data.unwrap_or_default()),
        Some("basic") => Credentials::Basic(data.unwrap_or_default()),
        _ => Credentials::None,
    }
}

fn presented_in(connect: &Connect) -> Presented {
    let forwarded = connect.original_auth_data.clone().filter(|data| !data.is_empty());
    Presented {
        credentials: credentials(connect.auth_method_name.as_deref(), connect.auth_data.clone()),
        original_role: connect.original_principal.clone(),
        original_credentials: forwarded
            .map(|data| credentials(connect.original_auth_method.as_deref(), Some(data.into())))
            .unwrap_or_default(),
    }
}

impl ClientAuth {
    pub(super) async fn authenticate(
        access: &Arc<AccessControl>,
        connect: &Connect,
        security: Security,
    ) -> Result<Self, BrokerError> {
        // Before the keys are used, so that no reload is missed.
        let reloads = access.authenticator().reloads();
        let session = access.authenticator().identify(presented_in(connect), &security).await?;
        // A proxy passes challenges on to its client, whose certificate the proxy's own must not stand in for.
        let (method, security) = match session.is_proxied() {
            true => (connect.original_auth_method.clone(), Security::Plain),
            false => (connect.auth_method_name.clone(), security),
        };
        let can_refresh = connect.feature_flags.as_ref().is_some_and(|flags| flags.supports_auth_refresh());
        let mut auth = Self {
            access: access.clone(),
            session,
            security,
            method,
            can_refresh,
            answer_by: None,
            challenge_at: None,
            next_look: None,
            alarms: FuturesUnordered::new(),
        };
        if *auth.session.caller() != Caller::Unchecked {
            auth.listen(access.changes(), Alarm::Grants);
            auth.listen(reloads, Alarm::Keys);
            auth.set_timer();
        }
        Ok(auth)
    }

    pub(super) async fn alarm(&mut self) -> Option<Alarm> {
        self.alarms.next().await
    }

    fn listen(&mut self, mut changes: watch::Receiver<()>, alarm: fn(watch::Receiver<()>) -> Alarm) {
        self.alarms.push(Box::pin(async move {
            if changes.changed().await.is_err() {
                std::future::pending().await
            }
            alarm(changes)
        }));
    }

    fn time_left(&self) -> Option<Duration> {
        self.session.expires_at().map(|at| Duration::from_millis(at.saturating_sub(SystemClock.now())))
    }

    /// A timer that fires sooner sets the next one.
    fn set_timer(&mut self) {
        let asked = self.answer_by.into_iter().chain(self.challenge_at).min();
        let due = asked.or(self.time_left().map(|left| Instant::now() + left.min(EXPIRY_INTERVAL)));
        if let Some(due) = due.filter(|due| self.next_look.is_none_or(|next| *due < next)) {
            self.next_look = Some(due);
            self.alarms.push(tokio::time::sleep_until(due).map(move |()| Alarm::Time(due)).boxed());
        }
    }

    fn is_exempt(&self) -> bool {
        self.access.authenticator().entitles(self.session.caller(), Permission::Superuser)
    }

    pub(super) fn caller(&self) -> Caller {
        self.session.caller().clone()
    }

    /// Whether `command` may be carried out. If not, it has been answered.
    pub(super) async fn permits(&mut self, command: &Command, outbox: &Outbox) -> bool {
        let Some((permissions, name)) = permissions_for(command).filter(|_| !self.is_exempt()) else { return true };
        let (access, caller) = (&self.access, self.session.caller());
        let verdict = async {
            let resource = match command {
                Command::GetTopicsOfNamespace(_) | Command::WatchTopicList(_) => Resource::Namespace(name.parse()?),
                _ => Resource::Topic(name.parse()?),
            };
            for permission in permissions {
                access.admit(caller, *permission, &resource).await?;
            }
            match (&resource, subscription_of(command)) {
                (Resource::Topic(topic), Some(name)) => {
                    access.admit_subscription(caller, topic.namespace(), name).await
                }
                _ => Ok(()),
            }
        };
        verdict.await.map_err(|error| outbox.send(refusal_of(command, &error))).is_ok()
    }

    /// For a new producer or consumer that has been permitted.
    pub(super) fn required_grant(&self, permission: Permission, topic: &str) -> Option<(Permission, Resource)> {
        if self.is_exempt() { None } else { Some((permission, Resource::Topic(topic.parse().ok()?))) }
    }

    /// Calls `end_revoked` if grants may have changed.
    pub(super) fn handle_alarm(
        &mut self,
        alarm: Alarm,
        outbox: &Outbox,
        keep_alive: Duration,
        end_revoked: impl FnOnce(&AccessControl, &Caller),
    ) -> Result<(), FrameError> {
        match alarm {
            Alarm::Grants(changes) => {
                self.listen(changes, Alarm::Grants);
                end_revoked(&self.access, self.session.caller());
            }
            Alarm::Keys(reloads) => {
                self.listen(reloads, Alarm::Keys);
                self.access.authenticator().review(&mut self.session);
            }
            Alarm::Time(due) => drop(self.next_look.take_if(|next| *next == due)),
        }
        let has_lapsed = self.time_left() == Some(Duration::ZERO);
        match self.answer_by {
            None if has_lapsed && self.can_refresh && self.session.is_renewable() => {
                self.challenge_at = Some(Instant::now());
                self.answer_by = Some(Instant::now() + REFRESH_TIMEOUT.min(keep_alive));
            }
            deadline if has_lapsed && deadline.is_none_or(|deadline| deadline <= Instant::now()) => {
                let why = "the connection's credentials have lapsed, and were not renewed";
                return Err(dismiss(outbox, &self.access.authenticator().refuse(Reason::Expired, why)));
            }
            _ => {}
        }
        if self.challenge_at.take_if(|at| *at <= Instant::now()).is_some() {
            let challenge = AuthData { auth_method_name: self.method.clone(), auth_data: Some(REFRESH.into()) };
            outbox.send(AuthChallenge { challenge: Some(challenge) });
        }
        self.set_timer();
        Ok(())
    }

    pub(super) async fn refresh(
        &mut self,
        AuthResponse { response, .. }: AuthResponse,
        outbox: &Outbox,
    ) -> Result<(), FrameError> {
        let (authenticator, response) = (self.access.authenticator(), response.unwrap_or_default());
        let given = credentials(self.method.as_deref(), response.auth_data);
        let is_same = self.session.rests_on(&given);
        match authenticator.authenticate(given, &self.security).await {
            Ok(session) if session.caller().role() != self.session.caller().role() => {
                return Err(dismiss(
                    outbox,
                    &authenticator.refuse(Reason::Invalid, "a connection cannot change its role"),
                ));
            }
            // Its producers and consumers were admitted with more rights. It connects again, and is judged anew.
            Ok(session) if !session.caller().keeps_groups_of(self.session.caller()) => return Err(FrameError::Closed),
            Ok(session) => {
                self.session.renew(session);
                (self.answer_by, self.challenge_at) = (None, None);
            }
            // Clients answer from a cache, which some renew only once all of a token's time has passed.
            Err(error)
                if self.answer_by.is_some()
                    && (is_same || matches!(error, BrokerError::Expired(_) | BrokerError::NotReady(_))) =>
            {
                self.challenge_at = Some(Instant::now() + CHALLENGES_APART);
            }
            Err(error) => return Err(dismiss(outbox, &error)),
        }
        self.set_timer();
        Ok(())
    }
}

fn dismiss(outbox: &Outbox, error: &BrokerError) -> FrameError {
    outbox.send(dismissal(error));
    FrameError::Closed
}

/// Ends the producers and consumers whose grants are gone. Their clients try again, and are then told why not.
pub(super) fn end_revoked(
    producers: &BTreeMap<u64, Attachment>,
    consumers: &mut BTreeMap<u64, Attachment>,
    outbox: &Outbox,
    access: &AccessControl,
    caller: &Caller,
) {
    let revoke = |Attachment { client, name, topic }: &Attachment| {
        let Some((permission, resource)) = client.required_grant() else { return false };
        let is_kept_out = match (permission, resource) {
            (Permission::Consume, Resource::Topic(on)) => {
                !access.allows_subscription(caller, on.namespace(), Some(name))
            }
            _ => false,
        };
        if (access.allows(caller, *permission, resource) && !is_kept_out) || !client.close() {
            return false;
        }
        let role = caller.role().unwrap_or_default();
        tracing::info!(?role, need = ?permission, "ended a client of {resource}, whose grant is gone");
        // One that is still being made finds its handle closed, and leaves by itself.
        topic.is_some()
    };
    // A producer stays listed, as its sends may still be on their way.
    for producer in producers.values().filter(|producer| revoke(producer)) {
        let close = CloseProducer { producer_id: producer.client.id(), request_id: NO_REQUEST, is_drained: None };
        geminga_wire::spawn(producers::leave(producer.clone(), Some(close.into())));
    }
    consumers.retain(|id, consumer| {
        let is_revoked = revoke(consumer);
        if is_revoked {
            outbox.send(CloseConsumer { consumer_id: *id, request_id: NO_REQUEST });
            geminga_wire::spawn(consumers::leave(consumer.clone()));
        }
        !is_revoked
    });
}
