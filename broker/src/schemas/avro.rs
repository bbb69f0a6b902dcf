//! Avro definitions, which Pulsar's types AVRO, JSON and PROTOBUF all use.

use std::collections::BTreeSet;

use apache_avro::Schema;
use serde_json::{Map, Value, json};

const NAME_BYTES_MAX: usize = 512;
const PRIMITIVES: [&str; 8] = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];
/// Stands for the lack of a namespace, so that no name inherits one a second time.
const NO_NAMESPACE: &str = "_";
/// Where a field keeps its default. The parser would refuse one of the wrong type, which stock clients do send.
pub(super) const FALLBACK: &str = "fallback";
/// Where a field or a named type keeps its aliases. The parser would copy the whole type for each.
pub(super) const FORMERLY: &str = "formerly";

pub(super) struct Avro {
    pub(super) root: Schema,
    /// Equal for definitions that differ only in layout, order of attributes, documentation and aliases.
    pub(super) canonical: String,
}

impl Avro {
    /// The JSON parser's limit of 128 levels bounds every recursion here and in the Avro parser.
    pub(super) fn parse(text: &[u8]) -> Result<Self, String> {
        let simplified = |keeps_aliases| {
            let written = serde_json::from_slice(text).map_err(|error| format!("it is not JSON: {error}"))?;
            Simplifier { defined: BTreeSet::new(), keeps_aliases }.simplify(written, NO_NAMESPACE)
        };
        let root = Schema::parse(simplified(true)?).map_err(|error| error.to_string())?;
        Ok(Self { root, canonical: simplified(false)?.to_string() })
    }
}

struct Simplifier {
    /// The full names so far.
    defined: BTreeSet<String>,
    keeps_aliases: bool,
}

impl Simplifier {
    /// Spells names out, and moves whatever has no bearing on the encoding, such as a logical type, under `extras`.
    fn simplify(&mut self, schema: Value, namespace: &str) -> Result<Value, String> {
        let mut parts = match schema {
            Value::String(name) => return self.refer(&name, namespace).map(Value::String),
            Value::Array(branches) => return branches.into_iter().map(|one| self.simplify(one, namespace)).collect(),
            Value::Object(parts) => parts,
            _ => return Err("a type must be a name, an object or an array".into()),
        };
        let kind = take_text(&mut parts, "type")?;
        let mut plain = json!({"type": kind});
        match kind.as_str() {
            "array" => plain["items"] = self.simplify(take(&mut parts, "items")?, namespace)?,
            "map" => plain["values"] = self.simplify(take(&mut parts, "values")?, namespace)?,
            "record" | "error" | "enum" | "fixed" => self.define(&mut plain, &mut parts, namespace)?,
            primitive if PRIMITIVES.contains(&primitive) => {}
            name => return self.refer(name, namespace).map(Value::String),
        }
        self.add_extras(&mut plain, parts);
        Ok(if PRIMITIVES.contains(&kind.as_str()) && plain.get("extras").is_none() { kind.into() } else { plain })
    }

    fn define(&mut self, plain: &mut Value, parts: &mut Map<String, Value>, outer: &str) -> Result<(), String> {
        let namespace = parts.remove("namespace");
        let name = full_name(&take_text(parts, "name")?, namespace.as_ref().and_then(Value::as_str).unwrap_or(outer))?;
        self.defined.insert(name.clone());
        match plain["type"].as_str() {
            Some("fixed") => plain["size"] = take(parts, "size")?,
            Some("enum") => {
                let escaped = |symbol: Value| symbol.as_str().map(escape).into();
                plain["symbols"] = Value::Array(take_list(parts, "symbols")?.into_iter().map(escaped).collect());
            }
            _ => {
                let inner = name.rsplit_once('.').map_or(NO_NAMESPACE, |(namespace, _)| namespace);
                let fields = take_list(parts, "fields")?.into_iter().map(|field| self.simplify_field(field, inner));
                (plain["type"], plain["fields"]) = ("record".into(), fields.collect::<Result<_, _>>()?);
            }
        }
        plain["name"] = name.into();
        Ok(())
    }

    fn simplify_field(&mut self, field: Value, namespace: &str) -> Result<Value, String> {
        let Value::Object(mut parts) = field else { return Err("a field must be an object".into()) };
        let mut plain = json!({"name": escape(&take_text(&mut parts, "name")?)});
        plain["type"] = self.simplify(take(&mut parts, "type")?, namespace)?;
        if let Some(default) = parts.remove("default") {
            plain[FALLBACK] = default;
        }
        self.add_extras(&mut plain, parts);
        Ok(plain)
    }

    fn add_extras(&self, plain: &mut Value, mut rest: Map<String, Value>) {
        if let Some(Value::Array(aliases)) = rest.remove("aliases").filter(|_| self.keeps_aliases) {
            let short = |alias: &Value| alias.as_str()?.rsplit('.').next().map(escape);
            plain[FORMERLY] = aliases.iter().filter_map(short).collect();
        }
        rest.remove("doc");
        if !rest.is_empty() {
            plain["extras"] = rest.into();
        }
    }

    fn refer(&self, name: &str, namespace: &str) -> Result<String, String> {
        if PRIMITIVES.contains(&name) {
            return Ok(name.into());
        }
        let candidates = [full_name(name, namespace)?, full_name(name, NO_NAMESPACE)?];
        candidates.into_iter().find(|full| self.defined.contains(full)).ok_or_else(|| format!("{name:?} is not a type"))
    }
}

fn full_name(name: &str, namespace: &str) -> Result<String, String> {
    let (namespace, name) = name.rsplit_once('.').unwrap_or((namespace, name));
    if namespace.len() + name.len() > NAME_BYTES_MAX {
        return Err(format!("a name is longer than {NAME_BYTES_MAX} bytes"));
    }
    Ok(escape(&format!("{}.{name}", if namespace.is_empty() { NO_NAMESPACE } else { namespace })))
}

/// Pulsar allows `$`, which Java's nested classes have, and any script's letters. The parser allows neither.
fn escape(name: &str) -> String {
    let mut escaped = String::with_capacity(name.len());
    for letter in name.chars() {
        if letter == '$' || (!letter.is_ascii() && letter.is_alphanumeric()) {
            escaped += &format!("_u{:x}_", u32::from(letter));
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

fn take(parts: &mut Map<String, Value>, key: &str) -> Result<Value, String> {
    parts.remove(key).ok_or_else(|| format!("{key:?} is missing"))
}

fn take_text(parts: &mut Map<String, Value>, key: &str) -> Result<String, String> {
    if let Value::String(text) = take(parts, key)? { Ok(text) } else { Err(format!("{key:?} must be a string")) }
}

fn take_list(parts: &mut Map<String, Value>, key: &str) -> Result<Vec<Value>, String> {
    if let Value::Array(list) = take(parts, key)? { Ok(list) } else { Err(format!("{key:?} must be an array")) }
}
