//! Turns credentials into a role.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use geminga_wire::clock::{Clock, Millis, SystemClock};
use geminga_wire::cluster::{AUTH_FAILURES, Holder, key_files};
use geminga_wire::transport::Security;
use geminga_wire::{Renewable, Task};
use tokio::sync::{Semaphore, watch};

use super::caller::Principal;
use super::oidc::{Oidc, TokenError};
use super::passwords::{Entry, Passwords};
use super::session::{Basis, Credentials, Presented, Session};
use super::tokens::Checker;
use super::{Actor, Caller, KeyError, KeySource, OidcSettings, Permission, check_role};
use crate::base::BrokerError;

/// Callers beyond those that wait for a password to be hashed are told to try again.
const HASHES_WAITING_MAX: usize = 256;

/// With no key, issuer, file or authority, it is off and everyone may do everything.
#[derive(Clone, Default)]
pub struct Authentication {
    pub secret_key: Option<KeySource>,
    pub public_key: Option<KeySource>,
    pub audience: Option<String>,
    pub oidc: Option<OidcSettings>,
    pub password_file: Option<PathBuf>,
    /// The listeners read it, and check certificates in the handshake.
    pub client_authority: Option<PathBuf>,
    pub superusers: BTreeSet<String>,
    pub metrics_roles: BTreeSet<String>,
    pub legal_hold_roles: BTreeSet<String>,
    pub read_only_roles: BTreeSet<String>,
    pub proxy_roles: BTreeSet<String>,
    pub anonymous_role: Option<String>,
}

impl Authentication {
    pub fn is_on(&self) -> bool {
        self.takes_tokens() || self.password_file.is_some() || self.client_authority.is_some()
    }

    fn takes_tokens(&self) -> bool {
        self.has_token_keys() || self.oidc.is_some()
    }

    fn has_token_keys(&self) -> bool {
        self.secret_key.is_some() || self.public_key.is_some()
    }
}

/// Why a caller was refused, for the metric.
#[derive(Clone, Copy)]
pub(crate) enum Reason {
    Missing,
    Invalid,
    Expired,
    Forbidden,
}

/// In the order of [`Reason`]. The last is counted in the TLS handshake.
const REASONS: [&str; 5] = ["missing", "invalid", "expired", "forbidden", "certificate"];

#[derive(Default)]
struct Keys {
    tokens: Vec<Checker>,
    passwords: Option<Passwords>,
}

pub struct Authenticator {
    settings: Authentication,
    keys: Renewable<Keys>,
    oidc: Option<Oidc>,
    reloads: watch::Sender<()>,
    /// One hash at a time, so that guesses at passwords take one core at most.
    hasher: Arc<Semaphore>,
    hash_queue: Semaphore,
    logged_second: AtomicU64,
}

impl Default for Authenticator {
    fn default() -> Self {
        Self {
            settings: Authentication::default(),
            keys: Renewable::default(),
            oidc: None,
            reloads: watch::Sender::default(),
            hasher: Arc::new(Semaphore::new(1)),
            hash_queue: Semaphore::new(HASHES_WAITING_MAX),
            logged_second: 0.into(),
        }
    }
}

impl Authenticator {
    pub fn load(settings: Authentication) -> Result<Arc<Self>, KeyError> {
        let reloads = watch::Sender::default();
        let oidc = settings.oidc.clone().map(|settings| Oidc::new(settings, &reloads)).transpose()?;
        let authenticator = Self { settings, oidc, reloads, ..Self::default() };
        authenticator.reload().map(|()| Arc::new(authenticator))
    }

    fn reload(&self) -> Result<(), KeyError> {
        let Authentication { secret_key, public_key, audience, password_file, .. } = &self.settings;
        let mut tokens = Vec::new();
        if let Some(source) = secret_key {
            tokens.push(Checker::with_secret(source, audience.as_deref())?);
        }
        if let Some(source) = public_key {
            tokens.extend(Checker::with_public_keys(source, audience.as_deref())?);
        }
        let read = |path| Passwords::read(path, self.keys.current().passwords.as_ref());
        let passwords = password_file.as_deref().map(read).transpose()?;
        self.keys.renew(Keys { tokens, passwords });
        self.reloads.send_replace(());
        Ok(())
    }

    /// Follows the files of keys and passwords, and the issuers' keys, until the task is dropped.
    pub fn follow(self: &Arc<Self>) -> Task {
        metrics::describe_counter!(AUTH_FAILURES, "Callers that were not recognised, or asked for more than they may");
        REASONS.into_iter().for_each(|reason| metrics::counter!(AUTH_FAILURES, "reason" => reason).increment(0));
        let Authentication { secret_key, public_key, password_file, .. } = &self.settings;
        let secrets = secret_key.iter().filter_map(KeySource::path).chain(password_file.as_deref());
        secrets.clone().for_each(key_files::warn_unless_private);
        let paths = secrets.chain(public_key.iter().filter_map(KeySource::path)).map(PathBuf::from).collect();
        let (authenticator, own) = (self.clone(), self.clone());
        let reloader = key_files::follow("the keys and passwords", paths, move || authenticator.reload());
        let Some(_) = self.oidc else { return reloader };
        Task::spawn(async move {
            let _reloader = reloader;
            OptionFuture::from(own.oidc.as_ref().map(Oidc::follow)).await;
        })
    }

    pub(crate) fn oidc(&self) -> Option<&Oidc> {
        self.oidc.as_ref()
    }

    pub fn client_authority(&self) -> Option<&Path> {
        self.settings.client_authority.as_deref()
    }

    pub fn is_on(&self) -> bool {
        self.settings.is_on()
    }

    pub(crate) fn admits_strangers(&self) -> bool {
        !self.is_on() || self.settings.anonymous_role.is_some()
    }

    pub(crate) fn reloads(&self) -> watch::Receiver<()> {
        self.reloads.subscribe()
    }

    /// Who calls, by themselves or through a proxy.
    pub(crate) async fn identify(&self, given: Presented, security: &Security) -> Result<Session, BrokerError> {
        let own = self.authenticate(given.credentials, security).await?;
        let is_proxy = |role: &str| self.settings.proxy_roles.contains(role);
        let forbidden = |why: String| Err(self.refuse(Reason::Forbidden, why));
        // To pass over an original role, or its absence, would lend a proxy's rights to all its users.
        let original = match (own.caller.role(), given.original_role.filter(|role| !role.is_empty())) {
            _ if own.caller == Caller::Unchecked => return Ok(own),
            (Some(role), Some(original)) if is_proxy(role) && !is_proxy(&original) => original,
            (Some(role), _) if is_proxy(role) => {
                return forbidden(format!(
                    "role {role:?} is a --proxy-role, and must name the client that it acts for"
                ));
            }
            // Pulsar's proxy may pass the client's own credentials on as they are.
            (role, original) if original.is_none() || original.as_deref() == role => return Ok(own),
            _ => return forbidden("only a --proxy-role may act for another role".into()),
        };
        check_role(&original).map_err(|why| self.refuse(Reason::Invalid, why))?;
        let session = match given.original_credentials {
            forwarded if self.checks(&forwarded) => self.authenticate(forwarded, &Security::Plain).await?,
            _ => Session::lasting(Principal::named(&original)),
        };
        if session.caller.role() != Some(&original) {
            return forbidden(format!("the credentials that the proxy has passed on are not those of {original:?}"));
        }
        Ok(session.behind(own))
    }

    fn checks(&self, given: &Credentials) -> bool {
        match given {
            Credentials::None => false,
            Credentials::Token(_) => self.settings.takes_tokens(),
            Credentials::Basic(_) => self.settings.password_file.is_some(),
        }
    }

    /// Credentials of a kind that is set up must be right. Without such, the certificate counts, and then anonymity.
    pub(crate) async fn authenticate(&self, given: Credentials, security: &Security) -> Result<Session, BrokerError> {
        let given = if self.checks(&given) { given } else { Credentials::None };
        let (principal, expires_at, basis) = match (given, security, &self.settings.anonymous_role) {
            _ if !self.is_on() => return Ok(Session::lasting(Caller::Unchecked)),
            (_, Security::Node, _) => return Ok(Session::lasting(Caller::Node)),
            (Credentials::Token(token), ..) => {
                let (principal, expires_at) = self.read_token(token.trim_ascii()).await?;
                // A copy, so that it does not keep the buffer that it arrived in.
                (principal, expires_at, Basis::Token(Bytes::copy_from_slice(&token)))
            }
            (Credentials::Basic(pair), ..) => {
                let known = self.check_password(pair).await?;
                let (user, entry) =
                    known.ok_or_else(|| self.refuse(Reason::Invalid, "the user or password is wrong"))?;
                (Principal::named(user), None, Basis::Password(entry))
            }
            (_, Security::Tls(Some(certificate)), _) => match Holder::of(certificate) {
                Some(Holder { common_name: Some(role), expires_at }) => {
                    (Principal::named(role), Some(expires_at), Basis::Lasting)
                }
                _ => return Err(self.refuse(Reason::Invalid, "the certificate needs one common name, as its role")),
            },
            (.., Some(anonymous)) => return Ok(Session::lasting(Principal::named(anonymous))),
            _ => return Err(self.refuse(Reason::Missing, format!("authenticate with {}", self.ways()))),
        };
        let role = &principal.role;
        check_role(role).map_err(|why| self.refuse(Reason::Invalid, why))?;
        if expires_at.is_some_and(|at| at <= SystemClock.now()) {
            return Err(self.refuse(Reason::Expired, format!("the credentials of role {role:?} have expired")));
        }
        Ok(Session { expires_at, basis, ..Session::lasting(principal) })
    }

    fn ways(&self) -> String {
        let ways = [
            self.settings.takes_tokens().then_some("a token"),
            self.settings.password_file.as_ref().map(|_| "a user and password"),
            self.settings.client_authority.as_ref().map(|_| "a client certificate"),
        ];
        ways.into_iter().flatten().collect::<Vec<_>>().join(" or ")
    }

    /// A token that names a listed issuer is checked with that issuer's keys alone.
    async fn read_token(&self, token: &[u8]) -> Result<(Principal, Option<Millis>), BrokerError> {
        let why = match OptionFuture::from(self.oidc.as_ref().map(|oidc| oidc.read(token))).await.flatten() {
            Some(Ok((principal, expires_at))) => return Ok((principal, Some(expires_at))),
            Some(Err(TokenError::Unreachable)) => {
                return Err(BrokerError::NotReady(
                    "the token's key is not known, and its issuer does not answer".into(),
                ));
            }
            Some(Err(TokenError::OtherKey)) => "the token was not signed with a key that its issuer lists".into(),
            Some(Err(TokenError::Invalid(why))) => why,
            None if !self.settings.has_token_keys() => "the token is not from an --oidc-issuer of this cluster".into(),
            None => match Checker::check_with_any(&self.keys.current().tokens, token) {
                Ok((role, expires_at)) => return Ok((Principal::named(role), expires_at)),
                Err(why) if self.oidc.is_some() => format!("{why}, and it is not from an --oidc-issuer"),
                Err(why) => why.into(),
            },
        };
        Err(self.refuse(Reason::Invalid, why))
    }

    async fn check_password(&self, pair: Bytes) -> Result<Option<(String, Arc<Entry>)>, BrokerError> {
        let keys = self.keys.current();
        let (Some(passwords), Some(colon)) = (&keys.passwords, pair.iter().position(|byte| *byte == b':')) else {
            return Ok(None);
        };
        let (user, password) = (String::from_utf8_lossy(&pair[..colon]).into_owned(), pair.slice(colon + 1..));
        let own = passwords.entry(&user).cloned();
        let is_seen = || own.as_ref().is_some_and(|entry| entry.has_seen(&password));
        if !is_seen() {
            let busy = || BrokerError::NotReady("too many passwords are being checked; try again".into());
            let _place = self.hash_queue.try_acquire().map_err(|_| busy())?;
            let turn = self.hasher.clone().acquire_owned().await.map_err(|_| busy())?;
            // Another call of the same user may have gone before.
            if !is_seen() {
                let entry = own.clone().or(passwords.decoy().cloned());
                let hash = move || (entry.is_some_and(|entry| entry.matches(&password)), drop(turn)).0;
                if !tokio::task::spawn_blocking(hash).await.unwrap_or(false) {
                    return Ok(None);
                }
            }
        }
        Ok(own.map(|entry| (user, entry)))
    }

    /// Has it expire unless the keys and passwords as they are now would still let it in.
    pub(crate) fn review(&self, session: &mut Session) {
        let keys = self.keys.current();
        let is_upheld = match &session.basis {
            Basis::Lasting => true,
            Basis::Token(token) => (self.oidc.as_ref().and_then(|oidc| oidc.upholds(token.trim_ascii())))
                .unwrap_or_else(|| Checker::check_with_any(&keys.tokens, token.trim_ascii()).is_ok()),
            Basis::Password(entry) => {
                let now = keys.passwords.as_ref().zip(session.caller.role()).and_then(|(all, user)| all.entry(user));
                now.is_some_and(|now| Arc::ptr_eq(now, entry))
            }
        };
        if !is_upheld {
            session.expires_at = Some(0);
        }
        session.proxy.iter_mut().for_each(|proxy| self.review(proxy));
    }

    /// Whether the settings alone give `caller` what is needed, whatever metadata says.
    pub(crate) fn entitles(&self, caller: &Caller, permission: Permission) -> bool {
        match (caller, permission) {
            (Caller::Role(principal), _) => principal.parties().all(|party| self.entitles_party(party, permission)),
            (Caller::Unchecked, _) | (_, Permission::Public) | (Caller::Node, Permission::Node) => true,
            _ => false,
        }
    }

    pub(super) fn entitles_party(&self, party: &Principal, permission: Permission) -> bool {
        match permission {
            Permission::Public | Permission::Role => true,
            Permission::Node => false,
            Permission::Metrics if party.is_among(&self.settings.metrics_roles) => true,
            Permission::LegalHolds if party.is_among(&self.settings.legal_hold_roles) => true,
            _ => party.is_among(&self.settings.superusers),
        }
    }

    /// Whether the caller may look at whatever needs `permission`, without changing it.
    pub(crate) fn lets_look(&self, caller: &Caller, permission: Permission) -> bool {
        let Authentication { read_only_roles, superusers, .. } = &self.settings;
        let sees_all = |party: &Principal| party.is_among(read_only_roles) || party.is_among(superusers);
        caller.principal().is_some_and(|principal| principal.parties().all(sees_all))
            && !matches!(permission, Permission::Payload | Permission::Secrets | Permission::Node)
    }

    pub(crate) fn actor(&self, caller: &Caller) -> Actor {
        Actor { role: caller.role().map(Into::into), is_superuser: self.entitles(caller, Permission::Superuser) }
    }

    /// Counts a refusal, and logs one a second at most.
    pub(crate) fn refuse(&self, reason: Reason, why: impl Into<String>) -> BrokerError {
        let (label, why, second) = (REASONS[reason as usize], why.into(), SystemClock.now() / 1000);
        metrics::counter!(AUTH_FAILURES, "reason" => label).increment(1);
        if self.logged_second.swap(second, Ordering::Relaxed) != second {
            tracing::info!(reason = label, ?why, "refused a caller");
        }
        match reason {
            Reason::Forbidden => BrokerError::Forbidden(why),
            Reason::Expired => BrokerError::Expired(why),
            Reason::Missing | Reason::Invalid => BrokerError::Unauthenticated(why),
        }
    }
}
