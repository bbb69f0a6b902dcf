//! JSON calls to the two clusters. A dry run's writes to the target end here.

use std::fmt;

use geminga_client::{Admin, ErrorKind};
use geminga_wire::admin::Level;
use geminga_wire::http::{self, Method};
use geminga_wire::{Backoff, NamespaceName, TopicName};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub const PULSAR: &str = "/admin/v2";
pub const GEMINGA: &str = "/admin/geminga/v1";
const ATTEMPTS_MAX: usize = 4;
/// The status of an import that has been ended, as by a cut-over.
pub const GONE: u16 = 410;
/// Pulsar's reasons may hold a whole stack trace.
const REASON_CHARS_MAX: usize = 300;

/// A namespace or a topic.
#[derive(Clone)]
pub struct Subject {
    pub name: String,
    pub is_topic: bool,
    path: String,
    namespace: NamespaceName,
}

impl Subject {
    pub fn namespace(name: &NamespaceName) -> Self {
        Self { name: name.to_string(), is_topic: false, path: format!("namespaces/{name}"), namespace: name.clone() }
    }

    pub fn topic(name: &TopicName) -> Self {
        Self {
            name: name.to_string(),
            is_topic: true,
            path: http::topic_path(name),
            namespace: name.namespace().clone(),
        }
    }

    pub fn path(&self) -> String {
        format!("{PULSAR}/{}", self.path)
    }

    pub fn route(&self, rest: &str) -> String {
        format!("{}/{rest}", self.path())
    }

    pub fn geminga_route(&self, rest: &str) -> String {
        format!("{GEMINGA}/{}/{rest}", self.path)
    }

    pub fn level(&self) -> Level {
        if self.is_topic { Level::Topic } else { Level::Namespace }
    }

    /// Geminga's routes for the policies in force on it, and on each level above it.
    pub fn policy_routes(&self) -> impl Iterator<Item = String> + use<> {
        let above = [Self::namespace(&self.namespace).geminga_route("policies"), format!("{GEMINGA}/cluster/policies")];
        self.is_topic.then(|| self.geminga_route("policies")).into_iter().chain(above)
    }
}

/// Why a call did not succeed.
#[derive(Clone, Debug)]
pub struct Trouble {
    /// `None` if no answer came.
    pub status: Option<u16>,
    /// The target has understood a write and will not have it, so trying again is of no use.
    pub is_refusal: bool,
    reason: String,
}

impl Trouble {
    /// An answer has come, and is of no use.
    pub fn new(reason: &str) -> Self {
        Self { status: Some(200), is_refusal: false, reason: reason.into() }
    }

    /// The import itself will not make a write.
    pub fn refusal(reason: &str) -> Self {
        Self { is_refusal: true, ..Self::new(reason) }
    }

    /// A connection has ended, or a broker cannot serve for now.
    pub fn passing(reason: &str) -> Self {
        Self { status: None, ..Self::new(reason) }
    }

    /// Whether another attempt may succeed as things are.
    pub fn may_pass(&self) -> bool {
        matches!(self.status, None | Some(429 | 500..))
    }

    /// For a failure of the binary protocol on the side that is named.
    pub fn of(side: &str, error: &geminga_client::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => None,
            ErrorKind::Terminated => Some(GONE),
            _ => Some(400),
        };
        Self { status, ..Self::new(&format!("the {side}: {error}")) }
    }

    /// With what follows from it.
    pub fn explained(self, consequence: &str) -> Self {
        Self { reason: format!("{consequence}; {}", self.reason), ..self }
    }
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Trouble {}

struct Side {
    admin: Admin,
    name: &'static str,
}

impl Side {
    fn trouble(&self, status: Option<u16>, reason: impl fmt::Display) -> Trouble {
        let words = reason.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        let (name, words) = (self.name, words.chars().take(REASON_CHARS_MAX).collect::<String>());
        let reason = match status {
            Some(status) => format!("the {name} answers {status}: {}", words.trim_start_matches(&format!("{status} "))),
            None => format!("the {name}: {words}"),
        };
        Trouble { status, is_refusal: false, reason }
    }

    async fn call<T: DeserializeOwned>(&self, method: Method, path: &str, body: &Value) -> Result<T, Trouble> {
        let (mut backoff, mut attempts) = (Backoff::from_millis(200, 2000), 0);
        let answer = loop {
            let answer = self.admin.raw_call(method.clone(), path, body.clone()).await;
            let may_pass = match &answer {
                Ok(answer) => matches!(answer.status().as_u16(), 429 | 502..=504),
                Err(error) => matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown),
            };
            attempts += 1;
            if !may_pass || attempts == ATTEMPTS_MAX {
                break answer.map_err(|error| self.trouble(None, error))?;
            }
            backoff.wait().await;
        };
        let status = Some(answer.status().as_u16());
        let body = http::successful(answer).map_err(|error| self.trouble(status, error))?.into_body();
        // An unset value is an empty body, and a few routes answer in plain text.
        let value = match body.trim_ascii() {
            [] => Value::Null,
            text => serde_json::from_slice(text).unwrap_or_else(|_| String::from_utf8_lossy(text).into()),
        };
        T::deserialize(value).map_err(|_| self.trouble(status, format!("its {path} is not what a broker gives")))
    }

    async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Trouble> {
        match self.call(Method::GET, path, &Value::Null).await {
            Err(Trouble { status: Some(404), .. }) => Ok(None),
            outcome => outcome,
        }
    }
}

pub struct Source(Side);

impl Source {
    pub fn new(admin: Admin) -> Self {
        Self(Side { admin, name: "source" })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Trouble> {
        self.0.call(Method::GET, path, &Value::Null).await
    }

    /// `None` if it is unset, or there is no such thing or route.
    pub async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Trouble> {
        self.0.find(path).await
    }

    /// For the subscription that holds an import's place, and for a cut-over.
    pub async fn write(&self, method: Method, path: &str, body: &Value) -> Result<(), Trouble> {
        self.0.call::<Value>(method, path, body).await.map(drop)
    }
}

pub struct Target {
    side: Side,
    is_dry_run: bool,
}

impl Target {
    pub fn new(admin: Admin, is_dry_run: bool) -> Self {
        Self { side: Side { admin, name: "target" }, is_dry_run }
    }

    /// Like [`Source::find`].
    pub async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Trouble> {
        self.side.find(path).await
    }

    /// A POST that changes nothing.
    pub async fn ask(&self, path: &str, body: &Value) -> Result<Value, Trouble> {
        self.side.call(Method::POST, path, body).await
    }

    /// A dry run's answer is null.
    pub async fn write(&self, method: Method, path: &str, body: &Value) -> Result<Value, Trouble> {
        if self.is_dry_run {
            return Ok(Value::Null);
        }
        self.side.call(method, path, body).await.map_err(|trouble| Trouble {
            is_refusal: matches!(trouble.status, Some(400 | 405 | 406 | 409 | 412 | 413 | 422)),
            ..trouble
        })
    }

    /// Succeeds too if it exists by now, as after an attempt whose answer was lost.
    pub async fn create(&self, path: &str, body: &Value) -> Result<(), Trouble> {
        match self.write(Method::PUT, path, body).await {
            Ok(_) | Err(Trouble { status: Some(409), .. }) => Ok(()),
            Err(trouble) => Err(trouble),
        }
    }
}
