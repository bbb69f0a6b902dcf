//! Turns the names and patterns that an application gives into the topics and partitions that brokers serve.

use std::collections::BTreeSet;

use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{GetTopicsOfNamespace, Outcome, PartitionedMetadata, TopicsMode};
use geminga_wire::{NamespaceName, TopicName};
use regex_lite::Regex;

use crate::connection::misfit;
use crate::{Client, Error, ErrorKind, Result};

const PARTITIONS_MAX: u32 = 1 << 20;
/// How many of its topics or partitions one producer or consumer connects to at a time.
pub(crate) const CONNECTING_MAX: usize = 16;

impl Client {
    /// The topic itself if it has no partitions.
    pub(crate) async fn partitions_of(&self, topic: &TopicName) -> Result<Vec<TopicName>> {
        let ask = |request_id| {
            PartitionedMetadata { topic: topic.to_string(), request_id, metadata_auto_creation_enabled: None }.into()
        };
        let read = |answer| match answer {
            Command::PartitionedMetadataResponse(answer) if answer.response() == Outcome::Failed => {
                Err(Error::refused(answer.error(), answer.message()))
            }
            Command::PartitionedMetadataResponse(answer) if answer.partitions() <= PARTITIONS_MAX => {
                Ok(answer.partitions())
            }
            _ => Err(misfit()),
        };
        let count = if topic.as_partition().is_some() { 0 } else { self.ask(topic.as_str(), ask, read).await? };
        Ok(if count == 0 { vec![topic.clone()] } else { (0..count).map(|index| topic.partition(index)).collect() })
    }
}

/// What a consumer or reader was asked to read.
#[derive(Clone, Debug)]
pub(crate) struct Topics {
    pub(crate) names: Vec<String>,
    pub(crate) pattern: Option<String>,
}

/// One topic or partition to read.
pub(crate) struct Found {
    pub(crate) topic: TopicName,
    /// Only the pattern asks for it, so it may come and go.
    pub(crate) is_match: bool,
}

impl Topics {
    pub(crate) fn named(name: &str) -> Self {
        Self { names: vec![name.into()], pattern: None }
    }

    pub(crate) fn matching(pattern: &str) -> Self {
        Self { names: Vec::new(), pattern: Some(pattern.into()) }
    }

    /// Whether looking again could find more.
    pub(crate) fn can_grow(&self, found: &[Found]) -> bool {
        let is_named = |topic: &TopicName| self.names.iter().any(|name| name.parse().as_ref() == Ok(topic));
        self.pattern.is_some() || !found.iter().all(|found| is_named(&found.topic))
    }

    pub(crate) async fn find(&self, client: &Client) -> Result<Vec<Found>> {
        let mut named = BTreeSet::new();
        for name in &self.names {
            named.extend(client.partitions_of(&name.parse()?).await?);
        }
        let matches = match &self.pattern {
            Some(pattern) => &Pattern::parse(pattern)?.find(client).await? - &named,
            None => BTreeSet::new(),
        };
        let found = |topics: BTreeSet<_>, is_match| topics.into_iter().map(move |topic| Found { topic, is_match });
        Ok(found(named, false).chain(found(matches, true)).collect())
    }
}

struct Pattern {
    mode: TopicsMode,
    namespace: NamespaceName,
    local: Regex,
}

impl Pattern {
    fn parse(text: &str) -> Result<Self> {
        let invalid = |why: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Invalid, format!("{text:?} is not a pattern of topics: {why}"))
        };
        let (mode, path) = match text.strip_prefix("non-persistent://") {
            Some(path) => (TopicsMode::NonPersistent, path),
            None => (TopicsMode::Persistent, text.strip_prefix("persistent://").unwrap_or(text)),
        };
        let (namespace, local) = match path.match_indices('/').nth(1) {
            Some((at, _)) => (path[..at].parse().map_err(|error| invalid(&error))?, &path[at + 1..]),
            None if !text.contains('/') => (NamespaceName::public_default(), path),
            None => return Err(invalid(&"write EXPRESSION or TENANT/NAMESPACE/EXPRESSION")),
        };
        let local = Regex::new(local).and_then(|_| Regex::new(&format!("^(?:{local})$")));
        Ok(Self { mode, namespace, local: local.map_err(|error| invalid(&error))? })
    }

    /// Pulsar's own topics begin with two underscores.
    fn matches(&self, topic: &TopicName) -> bool {
        !topic.local().starts_with("__") && self.local.is_match(topic.whole().local())
    }

    async fn find(&self, client: &Client) -> Result<BTreeSet<TopicName>> {
        let (namespace, mode) = (self.namespace.as_str(), Some(self.mode.into()));
        let ask = |request_id| GetTopicsOfNamespace { request_id, namespace: namespace.into(), mode }.into();
        let read = |answer| match answer {
            Command::GetTopicsOfNamespaceResponse(answer) => Ok(answer.topics),
            _ => Err(misfit()),
        };
        let names = client.ask(namespace, ask, read).await?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).filter(|topic| self.matches(topic)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_in_one_namespace() {
        let pattern = Pattern::parse("non-persistent://shop/eu/a|b[^/]").unwrap();
        assert_eq!((pattern.mode, pattern.namespace.as_str()), (TopicsMode::NonPersistent, "shop/eu"));
        let matches = |name: &str| pattern.matches(&name.parse().unwrap());
        assert_eq!(["a", "bc", "bc-partition-3", "ax", "xbc"].map(matches), [true, true, true, false, false]);
        for text in ["(", "a)|(b", "shop/.*", "persistent://.*", ".*/eu/a"] {
            assert_eq!(Pattern::parse(text).err().map(|error| error.kind()), Some(ErrorKind::Invalid), "{text}");
        }
    }
}
