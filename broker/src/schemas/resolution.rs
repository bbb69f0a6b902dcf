//! Whether data written with one Avro definition can be read with another.
//!
//! These are the rules that Pulsar applies: a record's name and an enum's symbols may change. The Avro crate's own
//! check refuses both, and does not follow a reference to a named type.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::iter::repeat;
use std::mem::discriminant;

use apache_avro::Schema;
use apache_avro::schema::{Name, RecordField, RecordSchema};
use serde_json::Value;

use super::avro::{FALLBACK, FORMERLY, escape};

/// A record's default may take its fields' defaults, which may be of that record again.
const DEFAULT_DEPTH_MAX: usize = 128;
/// Every named type of one definition may meet every one of the other.
const STEPS_MAX: usize = 2_000_000;

pub(super) fn check_readable(writer: &Schema, reader: &Schema) -> Result<(), String> {
    let mut walk = Walk {
        written: named_types(writer),
        read: named_types(reader),
        pending: vec![(writer, reader, None)],
        ..Walk::default()
    };
    walk.apply_aliases()?;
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

/// Whether every default is of its field's type. As in Pulsar, that of an enum need not be a symbol until it is used.
pub(super) fn check_defaults(root: &Schema) -> Result<(), String> {
    let mut walk = Walk { read: named_types(root), takes_any_symbol: true, ..Walk::default() };
    for schema in Vec::from_iter(walk.read.values().copied()) {
        let Schema::Record(record) = schema else { continue };
        for field in &record.fields {
            let default = field.custom_attributes.get(FALLBACK);
            if default.map(|default| walk.fits(default, &field.schema, DEFAULT_DEPTH_MAX)).transpose()? == Some(false) {
                return Err(ill_typed(field));
            }
        }
    }
    Ok(())
}

fn ill_typed(field: &RecordField) -> String {
    format!("the default of {:?} is not of its type", field.name)
}

pub(super) type Named<'a> = HashMap<&'a Name, &'a Schema>;

/// It keeps a list in place of the stack, since references can chain far deeper than JSON may nest.
#[derive(Default)]
struct Walk<'a> {
    written: Named<'a>,
    read: Named<'a>,
    /// The reader's names for the writer's types, and for the fields of each record.
    renamed: HashMap<&'a Name, &'a Name>,
    fields: HashMap<(&'a Name, &'a str), &'a RecordField>,
    /// The writer's type, the reader's, and the field that they belong to.
    pending: Vec<(&'a Schema, &'a Schema, Option<&'a str>)>,
    steps: usize,
    takes_any_symbol: bool,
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
                    match (self.source_of(written, wanted)?, wanted.custom_attributes.get(FALLBACK)) {
                        (Some(source), _) => self.pending.push((&source.schema, &wanted.schema, Some(&wanted.name))),
                        (None, Some(default)) if self.fits(default, &wanted.schema, DEFAULT_DEPTH_MAX)? => {}
                        (None, Some(_)) => return Err(ill_typed(wanted)),
                        (None, None) => {
                            return Err(format!("the field {:?} is missing and has no default", wanted.name));
                        }
                    }
                }
            }
            (Schema::Array(written), Schema::Array(read)) => self.pending.push((&written.items, &read.items, field)),
            (Schema::Map(written), Schema::Map(read)) => self.pending.push((&written.types, &read.types, field)),
            (Schema::Fixed(written), Schema::Fixed(read)) if written.size != read.size => return Err(mismatch()),
            _ if self.is_namesake(writer, reader) => {}
            _ if is_promoted(writer, reader) => {}
            _ => return Err(mismatch()),
        }
        Ok(())
    }

    /// The branch of the same kind and name, or else a record with fitting fields, or else a wider type.
    fn choose_branch(&mut self, writer: &'a Schema, branches: &'a [Schema]) -> Result<Option<&'a Schema>, String> {
        self.spend(branches.len())?;
        let branches: Vec<_> = branches.iter().map(|branch| follow(&self.read, branch)).collect();
        if let Some(same) = branches.iter().find(|one| is_same_kind(writer, one) && self.name_of(writer) == one.name())
        {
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
                _ => is_promoted(writer, branch) || self.is_namesake(writer, branch),
            };
            if fits && (chosen.is_none() || self.is_namesake(writer, branch)) {
                chosen = Some(branch);
            }
        }
        Ok(chosen)
    }

    /// An alias renames the writer's type of that full name. One of a field counts only in the record of its own name.
    fn apply_aliases(&mut self) -> Result<(), String> {
        let mut by_alias = BTreeMap::new();
        // In order, so that an alias which two types claim always goes to the same.
        for (name, schema) in BTreeMap::from_iter(self.read.iter().map(|it| (it.0.to_string(), it))).into_values() {
            by_alias.extend(aliases(schema.custom_attributes()).zip(repeat(*name)));
        }
        for (name, schema) in self.written.clone() {
            let new_name = by_alias.get(&*name.to_string()).copied().unwrap_or(name);
            self.renamed.insert(name, new_name);
            let Schema::Record(record) = schema else { continue };
            let wanted = if let Some(Schema::Record(read)) = self.read.get(new_name) { &read.fields[..] } else { &[] };
            let with_name = |field: &'a RecordField| aliases(Some(&field.custom_attributes)).zip(repeat(&*field.name));
            let field_by_alias: HashMap<_, _> = wanted.iter().flat_map(with_name).collect();
            self.spend(wanted.len() + field_by_alias.len())?;
            for field in &record.fields {
                let new_name = field_by_alias.get(&*field.name).copied().unwrap_or(&field.name);
                if self.fields.insert((name, new_name), field).is_some() {
                    return Err(format!("by an alias, two fields would be read as {new_name:?}"));
                }
            }
        }
        Ok(())
    }

    fn source_of(
        &mut self,
        written: &'a RecordSchema,
        wanted: &'a RecordField,
    ) -> Result<Option<&'a RecordField>, String> {
        self.spend(1).map(|()| self.fields.get(&(&written.name, &*wanted.name)).copied())
    }

    fn name_of(&self, writer: &Schema) -> Option<&'a Name> {
        self.renamed.get(writer.name()?).copied()
    }

    /// Of one kind and, whatever their namespaces, of one name.
    fn is_namesake(&self, writer: &Schema, reader: &Schema) -> bool {
        is_same_kind(writer, reader) && self.name_of(writer).map(Name::name) == short_name(reader)
    }

    fn fits(&mut self, default: &Value, schema: &'a Schema, depth: usize) -> Result<bool, String> {
        self.spend(1)?;
        let inner: Vec<(&Value, &Schema)> = match (follow(&self.read, schema), default) {
            _ if depth == 0 => return Ok(false),
            (Schema::Enum(it), Value::String(text)) => {
                return Ok(self.takes_any_symbol || it.symbols.contains(&escape(text)));
            }
            (Schema::Union(union), _) => {
                let mut branches = union.variants().iter();
                return branches.try_fold(false, |any, branch| Ok(any || self.fits(default, branch, depth - 1)?));
            }
            (Schema::Array(array), Value::Array(items)) => items.iter().zip(repeat(&*array.items)).collect(),
            (Schema::Map(map), Value::Object(items)) => items.values().zip(repeat(&*map.types)).collect(),
            (Schema::Record(record), Value::Object(given)) => {
                let given: HashMap<_, _> = given.iter().map(|(name, value)| (escape(name), value)).collect();
                self.spend(given.len() + record.fields.len())?;
                let value_of = |field: &'a RecordField| {
                    Some((given.get(&field.name).copied().or(field.custom_attributes.get(FALLBACK))?, &field.schema))
                };
                let Some(values) = record.fields.iter().map(value_of).collect() else { return Ok(false) };
                values
            }
            (other, _) => return Ok(is_plain_value_of(other, default)),
        };
        inner.into_iter().try_fold(true, |all, (value, schema)| Ok(all && self.fits(value, schema, depth - 1)?))
    }
}

fn aliases(attributes: Option<&BTreeMap<String, Value>>) -> impl Iterator<Item = &str> {
    attributes.and_then(|all| all.get(FORMERLY)?.as_array()).into_iter().flatten().filter_map(Value::as_str)
}

fn is_plain_value_of(schema: &Schema, value: &Value) -> bool {
    match schema {
        Schema::Null => value.is_null(),
        Schema::Boolean => value.is_boolean(),
        Schema::Int => value.as_i64().is_some_and(|number| i32::try_from(number).is_ok()),
        Schema::Long => value.is_i64(),
        Schema::Float | Schema::Double => {
            value.is_number() || value.as_str().is_some_and(|it| it.parse::<f64>().is_ok())
        }
        Schema::String | Schema::Bytes | Schema::Fixed(_) => value.is_string(),
        _ => false,
    }
}

pub(super) fn named_types(root: &Schema) -> Named<'_> {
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

pub(super) fn follow<'a>(named: &Named<'a>, schema: &'a Schema) -> &'a Schema {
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
