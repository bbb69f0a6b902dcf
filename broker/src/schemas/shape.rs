//! What a definition means, and which other definitions it goes with. All of this may take long.

use apache_avro::Schema;
use bytes::Bytes;
use geminga_wire::admin::SchemaCompatibility;
use geminga_wire::checksum;

use super::avro::{Avro, Remarks};
use super::resolution::{check_defaults, check_readable};
use super::{Definition, protobuf};

const PAIR_DEPTH_MAX: usize = 8;

/// A definition that is valid.
pub(super) struct Shape {
    pub(super) kind: &'static str,
    /// Definitions of one type with the same identity are one version.
    identity: Bytes,
    pub(super) structure: Structure,
    pub(super) remarks: Remarks,
}

pub(super) enum Structure {
    Opaque,
    Avro(Box<Schema>),
    /// The root message's name.
    Protobuf(String),
    KeyValue(Box<[Shape; 2]>),
}

impl Shape {
    pub(super) fn of(definition: &Definition) -> Result<Self, String> {
        Self::at_depth(definition, 0)
    }

    fn at_depth(definition: &Definition, depth: usize) -> Result<Self, String> {
        let (kind, mut identity, mut remarks) = (definition.kind(), definition.data.clone(), Remarks::default());
        let structure = match kind {
            "AVRO" | "JSON" | "PROTOBUF" => {
                let Avro { root, canonical, remarks: found } = Avro::parse(&definition.data)?;
                if kind == "AVRO" && matches!(root, Schema::Union(_)) {
                    return Err("an AVRO schema cannot be a union".into());
                }
                (identity, remarks) =
                    (canonical.into(), Remarks { ill_typed_default: check_defaults(&root).err(), ..found });
                Structure::Avro(root.into())
            }
            "PROTOBUF_NATIVE" => Structure::Protobuf(protobuf::root_message(&definition.data)?),
            "KEY_VALUE" if depth == PAIR_DEPTH_MAX => return Err("its keys and values nest too deeply".into()),
            "KEY_VALUE" => {
                let [key, value] = definition.halves()?.map(|half| Self::at_depth(&half, depth + 1));
                let halves = [key?, value?];
                remarks.flaw = halves.iter().find_map(|half| half.remarks.flaw.clone());
                Structure::KeyValue(halves.into())
            }
            "AUTO_CONSUME" | "UNKNOWN" => return Err(format!("a topic cannot have the type {kind}")),
            "NONE" | "EXTERNAL" => Structure::Opaque,
            // The Python client gives `null` for a string.
            _ if definition.data.is_empty() || (kind == "STRING" && definition.data == "null") => Structure::Opaque,
            _ => return Err(format!("the type {kind} takes no definition")),
        };
        Ok(Self { kind, identity, structure, remarks })
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self.kind == other.kind && self.identity == other.identity
    }

    /// Equal for shapes that are the same, and seldom for others.
    pub(super) fn fingerprint(&self) -> u32 {
        checksum::crc32c_append(checksum::crc32c(self.kind.as_bytes()), &self.identity)
    }

    /// Whether `strategy` lets this come after `old`.
    pub(super) fn check_after(&self, old: &Self, strategy: SchemaCompatibility) -> Result<(), String> {
        use SchemaCompatibility::*;
        match (&old.structure, &self.structure) {
            _ if strategy == AlwaysCompatible => Ok(()),
            _ if old.kind != self.kind => Err(format!("the type {} differs from {}", self.kind, old.kind)),
            _ if self.is_same_as(old) => Ok(()),
            _ if strategy == AlwaysIncompatible => Err("the strategy allows no change".into()),
            (Structure::Avro(old), Structure::Avro(new)) => {
                if !matches!(strategy, Forward | ForwardTransitive) {
                    check_readable(old, new)
                        .map_err(|reason| format!("it cannot read that version's data: {reason}"))?;
                }
                if !matches!(strategy, Backward | BackwardTransitive) {
                    check_readable(new, old)
                        .map_err(|reason| format!("that version cannot read its data: {reason}"))?;
                }
                Ok(())
            }
            (Structure::Protobuf(old), Structure::Protobuf(new)) if old != new => {
                Err(format!("the root message {new} differs from {old}"))
            }
            (Structure::KeyValue(old), Structure::KeyValue(new)) => {
                new[0].check_after(&old[0], strategy).map_err(|reason| format!("for the key, {reason}"))?;
                new[1].check_after(&old[1], strategy).map_err(|reason| format!("for the value, {reason}"))
            }
            _ => Ok(()),
        }
    }
}
