//! What became of each thing that the source has.

use parking_lot::Mutex;
use serde::Serialize;

use super::calls::Trouble;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Cluster,
    Tenant,
    Namespace,
    Topic,
    Schema,
    Subscription,
    Policy,
    Permission,
    Property,
    Messages,
    Position,
    Function,
    Sink,
    Source,
}

impl Kind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Cluster => "cluster",
            Self::Tenant => "tenant",
            Self::Namespace => "namespace",
            Self::Topic => "topic",
            Self::Schema => "schema",
            Self::Subscription => "subscription",
            Self::Policy => "policy",
            Self::Permission => "permission",
            Self::Property => "property",
            Self::Messages => "messages",
            Self::Position => "position",
            Self::Function => "function",
            Self::Sink => "sink",
            Self::Source => "source",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Created,
    Updated,
    Unchanged,
    /// It is Pulsar's own.
    LeftOut,
    /// Another run would end the same way.
    NotCarried,
    /// Another run may succeed.
    Failed,
}

#[derive(Serialize)]
pub struct Item {
    pub kind: Kind,
    /// The tenant, namespace or topic that it is or belongs to. Empty for the whole cluster.
    pub subject: String,
    /// Which of the subject's it is, such as a role. Empty for the subject itself.
    pub name: String,
    pub outcome: Outcome,
    /// The reason, if it was not copied.
    pub detail: String,
}

/// An outcome with its detail.
pub struct Verdict(pub Outcome, pub String);

impl Verdict {
    pub fn not_carried(reason: impl ToString) -> Self {
        Self(Outcome::NotCarried, reason.to_string())
    }

    pub fn left_out() -> Self {
        Self(Outcome::LeftOut, "it is Pulsar's own".into())
    }

    pub fn is_copied(&self) -> bool {
        matches!(self.0, Outcome::Created | Outcome::Updated | Outcome::Unchanged)
    }
}

impl From<Outcome> for Verdict {
    fn from(outcome: Outcome) -> Self {
        Self(outcome, String::new())
    }
}

impl From<Trouble> for Verdict {
    fn from(trouble: Trouble) -> Self {
        Self(if trouble.is_refusal { Outcome::NotCarried } else { Outcome::Failed }, trouble.to_string())
    }
}

impl From<Result<Verdict, Trouble>> for Verdict {
    fn from(outcome: Result<Verdict, Trouble>) -> Self {
        outcome.unwrap_or_else(Self::from)
    }
}

#[derive(Default)]
pub struct Report(Mutex<Vec<Item>>);

impl Report {
    /// Returns whether the target has it now.
    pub fn add(&self, kind: Kind, subject: &str, name: &str, verdict: impl Into<Verdict>) -> bool {
        let verdict = verdict.into();
        let (is_copied, Verdict(outcome, detail)) = (verdict.is_copied(), verdict);
        self.0.lock().push(Item { kind, subject: subject.into(), name: name.into(), outcome, detail });
        is_copied
    }

    /// The value, or else `None` with the trouble reported.
    pub fn unless_failed<T>(&self, kind: Kind, subject: &str, name: &str, outcome: Result<T, Trouble>) -> Option<T> {
        outcome.map_err(|trouble| self.add(kind, subject, name, trouble)).ok()
    }

    /// Whether something that `is_meant` picks has failed.
    pub fn has_failed(&self, is_meant: impl Fn(&Item) -> bool) -> bool {
        self.0.lock().iter().any(|item| item.outcome == Outcome::Failed && is_meant(item))
    }

    pub fn drop_unless(&self, stays: impl Fn(&Item) -> bool) {
        self.0.lock().retain(stays);
    }

    /// Each tenant is followed by its namespaces, and each of those by its topics.
    pub fn take_items(&self) -> Vec<Item> {
        let mut items = std::mem::take(&mut *self.0.lock());
        items.sort_by_cached_key(|item| {
            let path = item.subject.split_once("://").map_or(item.subject.as_str(), |(_, path)| path);
            (path.split('/').map(String::from).collect::<Vec<_>>(), item.subject.clone(), item.kind)
        });
        items
    }
}
