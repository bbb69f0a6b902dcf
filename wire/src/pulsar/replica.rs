//! What a message carries from one cluster to another.

use bytes::Bytes;
use prost::Message;

use super::{KeyValue, Payload, PayloadError};
use crate::Position;

/// Then the other cluster's name for a replicator's cursor, and `FROM-->TO` for its producer.
pub const REPLICATOR_PREFIX: &str = "pulsar.repl.";
/// In place of a cluster's name, for a message that goes to none.
pub const LOCAL_ONLY: &str = "__local__";
const ARROW: &str = "-->";
/// Pulsar's property for `LEDGER:ENTRY` in the cluster that a message comes from.
const POSITION_PROPERTY: &str = "__MSG_PROP_REPL_SOURCE_POSITION";

/// For a field of a message's metadata.
pub(super) fn is_position_property(tag: u32, value: &[u8]) -> bool {
    tag == 4 && KeyValue::decode_length_delimited(value).is_ok_and(|property| property.key == POSITION_PROPERTY)
}

pub fn replicator_name(from: &str, to: &str) -> String {
    format!("{REPLICATOR_PREFIX}{from}{ARROW}{to}")
}

/// The cluster that a producer of this name sends from, if it is a replicator.
pub fn replicated_cluster(producer: &str) -> Option<&str> {
    producer.strip_prefix(REPLICATOR_PREFIX)?.split(ARROW).next()
}

/// Where a replica stands in the cluster that it comes from.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Source {
    /// Positions compare only within one. Pulsar has none, which is 0.
    #[prost(fixed64, tag = 1)]
    pub run: u64,
    #[prost(uint64, tag = 2)]
    pub segment: u64,
    #[prost(uint64, tag = 3)]
    pub entry: u64,
    /// So many entries right before it in its segment are no messages of that cluster's own.
    #[prost(uint32, tag = 4)]
    pub covers: u32,
    /// Its producer has named the clusters that it goes to.
    #[prost(bool, tag = 5)]
    pub is_restricted: bool,
}

impl Source {
    pub fn at(run: u64, Position { segment, entry }: Position) -> Self {
        Self { run, segment, entry, ..Self::default() }
    }

    pub fn position(&self) -> Position {
        Position { segment: self.segment, entry: self.entry }
    }
}

/// The part of a message's metadata that replication acts on.
#[derive(Clone, PartialEq, Message)]
pub struct ReplicaMetadata {
    #[prost(string, tag = 1)]
    pub producer_name: String,
    #[prost(uint64, tag = 2)]
    pub sequence_id: u64,
    #[prost(uint64, tag = 3)]
    pub publish_time: u64,
    #[prost(message, repeated, tag = 4)]
    properties: Vec<KeyValue>,
    #[prost(string, tag = 5)]
    pub replicated_from: String,
    /// If there are any, it goes to these clusters alone.
    #[prost(string, repeated, tag = 7)]
    pub replicate_to: Vec<String>,
    #[prost(bytes = "bytes", tag = 16)]
    pub schema_version: Bytes,
    /// Pulsar's brokers write markers for each other, which are no messages.
    #[prost(int32, optional, tag = 20)]
    pub marker_type: Option<i32>,
    #[prost(uint64, optional, tag = 24)]
    pub highest_sequence_id: Option<u64>,
    #[prost(message, optional, tag = 1000)]
    source: Option<Source>,
}

impl ReplicaMetadata {
    pub(super) fn of_marker(kind: i32, cluster: &str) -> Self {
        Self { marker_type: Some(kind), replicated_from: cluster.into(), ..Self::default() }
    }

    /// Older Pulsars do not say.
    pub fn source(&self) -> Option<Source> {
        self.source.or_else(|| {
            // An application may have copied an earlier one along with other properties.
            let given = self.properties.iter().rfind(|property| property.key == POSITION_PROPERTY)?;
            Some(Source::at(0, given.value.parse().ok()?))
        })
    }
}

/// What a replicator writes into a message's metadata.
pub struct Label<'a> {
    pub cluster: &'a str,
    pub source: Source,
    /// As the other cluster numbers it. Empty for none.
    pub schema_version: Bytes,
    pub is_for_geminga: bool,
}

impl Payload {
    /// As it is sent to another cluster.
    pub fn labelled(
        &self,
        Label { cluster, source, schema_version, is_for_geminga }: Label<'_>,
    ) -> Result<Bytes, PayloadError> {
        let position = || KeyValue { key: POSITION_PROPERTY.into(), value: source.position().to_string() };
        let amendment = ReplicaMetadata {
            replicated_from: cluster.into(),
            properties: (!is_for_geminga).then(position).into_iter().collect(),
            source: is_for_geminga.then_some(source),
            schema_version,
            ..ReplicaMetadata::default()
        };
        self.amended(&amendment, |tag, field| {
            is_position_property(tag, field) || matches!(tag, 5 | 7 | 16 | 20 | 22 | 23 | 1000)
        })
    }

    /// As an import stores it: without its transaction, and with the target's number for its schema.
    pub fn imported(&self, source: Source, schema_version: Bytes) -> Result<Bytes, PayloadError> {
        let amendment = ReplicaMetadata { source: Some(source), schema_version, ..ReplicaMetadata::default() };
        self.amended(&amendment, |tag, _| matches!(tag, 16 | 22 | 23 | 1000))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pulsar::MessageMetadata;

    #[test]
    fn a_label_replaces_an_earlier_one_and_leaves_the_rest() {
        let own = KeyValue { key: "table".into(), value: "7".into() };
        let metadata = MessageMetadata {
            producer_name: "till".into(),
            properties: vec![own.clone()],
            schema_version: Some(vec![1; 8].into()),
            event_time: Some(5),
            ..MessageMetadata::default()
        };
        let mut payload = Payload::parse(Payload::encode(&metadata, b"coffee")).unwrap();
        for (entry, is_for_geminga) in [(1, false), (2, true), (3, false), (4, false)] {
            let source = Source::at(is_for_geminga.into(), Position { segment: 9, entry });
            let label = Label { cluster: "east", source, schema_version: Bytes::new(), is_for_geminga };
            payload = Payload::parse(payload.labelled(label).unwrap()).unwrap();
            let replica: ReplicaMetadata = payload.metadata().unwrap();
            assert_eq!((replica.source(), replica.replicated_from.as_str()), (Some(source), "east"));
            let mut rest: MessageMetadata = payload.metadata().unwrap();
            assert_eq!(rest.properties.split_off(1).len(), usize::from(!is_for_geminga));
            assert_eq!(rest, MessageMetadata { schema_version: None, ..metadata.clone() });
            assert_eq!(payload.content(), "coffee");
        }
    }
}
