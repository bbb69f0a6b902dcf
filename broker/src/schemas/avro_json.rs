//! From Avro's JSON encoding to its binary one. The Avro crate does not read the former, which names a union's branch.

use std::collections::BTreeMap;

use apache_avro::Schema;
use prost::encoding::encode_varint;
use serde_json::Value;

use super::avro::{NO_NAMESPACE, escape};
use super::resolution::{Named, follow, named_types};

/// The JSON parser's limit on nesting bounds the recursion.
pub(super) fn to_binary(root: &Schema, value: &Value) -> Result<Vec<u8>, String> {
    let mut writer = Writer { named: named_types(root), bytes: Vec::new() };
    writer.write(root, value).map(|()| writer.bytes)
}

struct Writer<'a> {
    named: Named<'a>,
    bytes: Vec<u8>,
}

/// Each character stands for a byte.
fn bytes_in(value: &Value) -> Option<Vec<u8>> {
    value.as_str()?.chars().map(|letter| u8::try_from(letter).ok()).collect()
}

fn is_named(schema: &Schema, label: &str) -> bool {
    let plain = match schema {
        Schema::Null => "null",
        Schema::Boolean => "boolean",
        Schema::Int => "int",
        Schema::Long => "long",
        Schema::Float => "float",
        Schema::Double => "double",
        Schema::Bytes => "bytes",
        Schema::String => "string",
        Schema::Array(_) => "array",
        Schema::Map(_) => "map",
        _ => {
            let full = if label.contains('.') { escape(label) } else { escape(&format!("{NO_NAMESPACE}.{label}")) };
            return schema.name().is_some_and(|name| name.to_string() == full);
        }
    };
    plain == label
}

impl<'a> Writer<'a> {
    fn long(&mut self, number: i64) {
        encode_varint((number << 1 ^ number >> 63) as u64, &mut self.bytes);
    }

    fn sized(&mut self, bytes: &[u8]) {
        self.long(bytes.len() as i64);
        self.bytes.extend(bytes);
    }

    fn write(&mut self, schema: &'a Schema, value: &Value) -> Result<(), String> {
        let unfit = || format!("{:.40} is not of its type", value.to_string());
        match (follow(&self.named, schema), value) {
            (Schema::Null, Value::Null) => {}
            (Schema::Boolean, Value::Bool(truth)) => self.bytes.push((*truth).into()),
            (Schema::Int, _) => self.long(value.as_i64().filter(|it| i32::try_from(*it).is_ok()).ok_or_else(unfit)?),
            (Schema::Long, _) => self.long(value.as_i64().ok_or_else(unfit)?),
            (Schema::Float, _) => {
                let number = value.as_f64().map(|number| number as f32).filter(|number| number.is_finite());
                self.bytes.extend(number.ok_or_else(unfit)?.to_le_bytes())
            }
            (Schema::Double, _) => self.bytes.extend(value.as_f64().ok_or_else(unfit)?.to_le_bytes()),
            (Schema::String, Value::String(text)) => self.sized(text.as_bytes()),
            (Schema::Bytes, _) => self.sized(&bytes_in(value).ok_or_else(unfit)?),
            (Schema::Fixed(fixed), _) => {
                self.bytes.extend(bytes_in(value).filter(|bytes| bytes.len() == fixed.size).ok_or_else(unfit)?)
            }
            (Schema::Enum(choice), Value::String(symbol)) => {
                self.long(choice.symbols.iter().position(|known| *known == escape(symbol)).ok_or_else(unfit)? as i64)
            }
            (Schema::Array(array), Value::Array(items)) => {
                self.long(items.len() as i64);
                items.iter().try_for_each(|item| self.write(&array.items, item))?;
                self.bytes.extend((!items.is_empty()).then_some(0));
            }
            (Schema::Map(map), Value::Object(pairs)) => {
                self.long(pairs.len() as i64);
                for (key, item) in pairs {
                    self.sized(key.as_bytes());
                    self.write(&map.types, item)?;
                }
                self.bytes.extend((!pairs.is_empty()).then_some(0));
            }
            (Schema::Record(record), Value::Object(given)) => {
                let mut given = BTreeMap::from_iter(given.iter().map(|(name, value)| (escape(name), value)));
                for field in &record.fields {
                    let value =
                        given.remove(&field.name).ok_or_else(|| format!("it lacks the field {:?}", field.name))?;
                    self.write(&field.schema, value).map_err(|why| format!("in the field {:?}, {why}", field.name))?;
                }
                given.into_keys().try_for_each(|name| Err(format!("the schema has no field {name:.40}")))?;
            }
            (Schema::Union(union), _) => {
                let (label, inner) =
                    match value.as_object().filter(|pairs| pairs.len() == 1).and_then(|it| it.iter().next()) {
                        Some((label, inner)) => (label.as_str(), inner),
                        None if value.is_null() => ("null", value),
                        None => {
                            return Err("write a union's value as null, or with its type: {\"string\": \"x\"}".into());
                        }
                    };
                let index = union.variants().iter().position(|it| is_named(follow(&self.named, it), label));
                let index = index.ok_or_else(|| format!("the union has no type {label:.40}"))?;
                self.long(index as i64);
                self.write(&union.variants()[index], inner)?;
            }
            _ => return Err(unfit()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::schemas::avro::Avro;

    #[test]
    fn it_writes_what_the_avro_crate_reads_and_refuses_what_does_not_fit() {
        let text = json!({"type": "record", "name": "Order", "namespace": "shop", "fields": [
            {"name": "id", "type": "long"},
            {"name": "size", "type": {"type": "enum", "name": "Size", "symbols": ["S", "L"]}},
            {"name": "prices", "type": {"type": "map", "values": {"type": "array", "items": "double"}}},
            {"name": "next", "type": ["null", "string", "Order"]},
        ]});
        let root = Avro::parse(text.to_string().as_bytes()).unwrap().root;
        let order =
            |id: Value, next: Value| json!({"id": id, "size": "L", "prices": {"a": [1.5], "b": []}, "next": next});
        let written = to_binary(&root, &order(json!(-3), json!({"shop.Order": order(json!(1u64 << 40), json!(null))})));
        let schema = Schema::parse(text).unwrap();
        let reader = apache_avro::reader::datum::GenericDatumReader::builder(&schema).build().unwrap();
        let read = Value::try_from(reader.read_value(&mut &written.unwrap()[..]).unwrap()).unwrap();
        assert_eq!(read, order(json!(-3), order(json!(1u64 << 40), json!(null))));
        for unfit in
            [order(json!(1.5), json!(null)), order(json!(1), json!("x")), order(json!(1), json!({"int": 1})), json!({})]
        {
            assert!(to_binary(&root, &unfit).is_err(), "{unfit}");
        }
    }
}
