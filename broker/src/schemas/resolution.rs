//! Whether data written with one Avro definition can be read with another.
//!
//! These are the rules that Pulsar applies: a record's name and an enum's symbols may change. The Avro crate's own
//! check refuses both, and does not follow a reference to a named type.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::discriminant;

use apache_avro::Schema;
use apache_avro::schema::{Name, RecordField, RecordSchema};
use serde_json::Value;

use super::avro::{FALLBACK, FORMERLY};

/// Every named type of one definition may meet every one of the other.
const STEPS_MAX: usize = 2_000_000;

pub(super) fn check_readable(writer: &Schema, reader: &Schema) -> Result<(), String> {
    let mut walk = Walk {
        written: named_types(writer),
        read: named_types(reader),
        pending: vec![(writer, reader, None)],
        steps: 0,
    };
    let mut seen = HashSet::new();
    while let Some((writer, reader, field)) = walk.pending.pop() {
        let (writer, reader) = (follow(&walk.written, writer), follow(&walk.read, reader));
        if seen.insert((std::ptr::from_ref(writer), std::ptr::from_ref(reader))) {
            walk.compare(writer, reader, field).map_err(|reason| match field {
                Some(field) => format!("in the field {field:?}, {reason}"),
                None => reason,
            })?;
        }
    }
    Ok(())
}

type Named<'a> = HashMap<&'a Name, &'a Schema>;

/// It keeps a list in place of the stack, since references can chain far deeper than JSON may nest.
struct Walk<'a> {
    written: Named<'a>,
    read: Named<'a>,
    /// The writer's type, the reader's, and the field that they belong to.
    pending: Vec<(&'a Schema, &'a Schema, Option<&'a str>)>,
    steps: usize,
}

impl<'a> Walk<'a> {
    fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps += steps;
        if self.steps > STEPS_MAX { Err("the definitions are too intricate to compare".into()) } else { Ok(()) }
    }

    fn compare(&mut self, writer: &'a Schema, reader: &'a Schema, field: Option<&'a str>) -> Result<(), String> {
        let mismatch = || format!("{} cannot be read as {}", describe(writer), describe(reader));
        match (writer, reader) {
            (Schema::Union(union), _) => {
                self.spend(union.variants().len())?;
                self.pending.extend(union.variants().iter().map(|branch| (branch, reader, field)));
            }
            (_, Schema::Union(union)) => {
                let branch = self.choose_branch(writer, union.variants())?.ok_or_else(mismatch)?;
                self.pending.push((writer, branch, field));
            }
            (Schema::Record(written), Schema::Record(read)) => {
                for wanted in &read.fields {
                    match self.source_of(written, wanted)? {
                        Some(source) => self.pending.push((&source.schema, &wanted.schema, Some(&wanted.name))),
                        None if has_default(wanted) => {}
                        None => return Err(format!("the field {:?} is missing and has no default", wanted.name)),
                    }
                }
            }
            (Schema::Array(written), Schema::Array(read)) => self.pending.push((&written.items, &read.items, field)),
            (Schema::Map(written), Schema::Map(read)) => self.pending.push((&written.types, &read.types, field)),
            (Schema::Fixed(written), Schema::Fixed(read)) if written.size != read.size => return Err(mismatch()),
            _ if self.is_namesake(writer, reader)? => {}
            _ if is_promoted(writer, reader) => {}
            _ => return Err(mismatch()),
        }
        Ok(())
    }

    /// The branch of the same kind and name, or else a record with fitting fields, or else a wider type.
    fn choose_branch(&mut self, writer: &'a Schema, branches: &'a [Schema]) -> Result<Option<&'a Schema>, String> {
        self.spend(branches.len())?;
        let branches: Vec<_> = branches.iter().map(|branch| follow(&self.read, branch)).collect();
        if let Some(same) = branches.iter().find(|one| is_same_kind(writer, one) && writer.name() == one.name()) {
            return Ok(Some(same));
        }
        let mut chosen = None;
        for branch in branches {
            let fits = match (writer, branch) {
                (Schema::Record(written), Schema::Record(read)) => {
                    read.fields.iter().try_fold(true, |fits, wanted| {
                        self.source_of(written, wanted).map(|source| fits && (source.is_some() || has_default(wanted)))
                    })?
                }
                _ => is_promoted(writer, branch) || self.is_namesake(writer, branch)?,
            };
            if fits && (chosen.is_none() || self.is_namesake(writer, branch)?) {
                chosen = Some(branch);
            }
        }
        Ok(chosen)
    }

    fn aliases<'b>(&mut self, attributes: Option<&'b BTreeMap<String, Value>>) -> Result<&'b [Value], String> {
        let aliases = attributes.and_then(|all| all.get(FORMERLY)?.as_array()).map_or(&[][..], Vec::as_slice);
        self.spend(1 + aliases.len()).map(|()| aliases)
    }

    fn source_of(
        &mut self,
        written: &'a RecordSchema,
        wanted: &RecordField,
    ) -> Result<Option<&'a RecordField>, String> {
        let aliases = self.aliases(Some(&wanted.custom_attributes))?.iter().filter_map(Value::as_str);
        let mut names = std::iter::once(wanted.name.as_str()).chain(aliases);
        Ok(names.find_map(|name| written.fields.get(*written.lookup.get(name)?)))
    }

    /// Of one kind and, whatever their namespaces, of one name.
    fn is_namesake(&mut self, writer: &Schema, reader: &Schema) -> Result<bool, String> {
        let (name, aliases) = (short_name(writer), self.aliases(reader.custom_attributes())?);
        let is_alias = aliases.iter().any(|alias| alias.as_str() == name);
        Ok(is_same_kind(writer, reader) && (name == short_name(reader) || is_alias))
    }
}

fn named_types(root: &Schema) -> Named<'_> {
    let (mut named, mut pending) = (Named::new(), vec![root]);
    while let Some(schema) = pending.pop() {
        match schema {
            Schema::Ref { .. } => continue,
            Schema::Record(record) => pending.extend(record.fields.iter().map(|field| &field.schema)),
            Schema::Union(union) => pending.extend(union.variants()),
            Schema::Array(array) => pending.push(&array.items),
            Schema::Map(map) => pending.push(&map.types),
            _ => {}
        }
        named.extend(schema.name().map(|name| (name, schema)));
    }
    named
}

fn follow<'a>(named: &Named<'a>, schema: &'a Schema) -> &'a Schema {
    if let Schema::Ref { name } = schema { named.get(name).unwrap_or(&schema) } else { schema }
}

fn has_default(field: &RecordField) -> bool {
    field.custom_attributes.contains_key(FALLBACK)
}

fn is_same_kind(one: &Schema, other: &Schema) -> bool {
    discriminant(one) == discriminant(other)
}

fn short_name(schema: &Schema) -> Option<&str> {
    schema.name().map(Name::name)
}

fn is_promoted(writer: &Schema, reader: &Schema) -> bool {
    use Schema::{Bytes, Double, Float, Int, Long, String};
    matches!(
        (writer, reader),
        (Int, Long | Float | Double) | (Long, Float | Double) | (Float, Double) | (String, Bytes) | (Bytes, String)
    )
}

fn describe(schema: &Schema) -> String {
    let kind = format!("{:?}", apache_avro::schema::SchemaKind::from(schema)).to_lowercase();
    match schema {
        Schema::Fixed(fixed) => format!("{} of {} bytes", fixed.name.name(), fixed.size),
        Schema::Union(_) => "any branch of the union".into(),
        _ => short_name(schema).map_or_else(|| kind.clone(), |name| format!("{kind} {name}")),
    }
}
