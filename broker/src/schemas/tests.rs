//! Hostile definitions. What Pulsar makes of ordinary ones is in the product's tests.

use geminga_wire::admin::SchemaCompatibility::Full;
use geminga_wire::pulsar::{KeyValue, commands};
use serde_json::{Value, json};

use super::{Definition, Shape};

fn shape(schema: &str) -> Result<Shape, String> {
    Shape::of(&Definition::from_text("JSON", schema.into(), [].into())?)
}

fn record(name: &str, types: impl IntoIterator<Item = Value>) -> Value {
    let field = |(index, kind)| json!({"name": format!("f{index}"), "type": kind});
    json!({"type": "record", "name": name, "fields": types.into_iter().enumerate().map(field).collect::<Vec<_>>()})
}

#[test]
fn deep_nesting_is_parsed_or_refused_within_a_threads_stack() {
    let arrays = |depth| format!(r#"{}"int"{}"#, r#"{"type":"array","items":"#.repeat(depth), "}".repeat(depth));
    assert_eq!(shape(&arrays(127)).unwrap().check_after(&shape(&arrays(127)).unwrap(), Full), Ok(()));
    assert!(shape(&arrays(20_000)).err().unwrap().contains("recursion limit"));
}

#[test]
fn a_long_chain_of_references_is_followed_to_its_end() {
    let chain = |first: &str, last: &str| {
        let inner = |index: usize| if index == 0 { first.into() } else { format!("R{}", index - 1) };
        let mut links = record("Links", (0..4000).map(|index| record(&format!("R{index}"), [json!(inner(index))])));
        links["fields"].as_array_mut().unwrap().push(json!({"name": "last", "type": last}));
        shape(&links.to_string()).unwrap()
    };
    assert_eq!(chain("int", "R3999").check_after(&chain("int", "R3999"), Full), Ok(()));
    assert!(chain("int", "R3999").check_after(&chain("int", "R3998"), Full).is_err());
    assert!(chain("int", "R3999").check_after(&chain("string", "R3999"), Full).is_err());
}

#[test]
fn a_comparison_of_everything_with_everything_is_given_up() {
    let union = |name: &str| {
        shape(&Value::from_iter((0..2000).map(|index| record(&format!("{name}{index}"), []))).to_string()).unwrap()
    };
    assert!(union("A").check_after(&union("B"), Full).unwrap_err().contains("too intricate"));
}

#[test]
fn damaged_definitions_never_panic() {
    let color = json!({"type": "enum", "name": "a.Color", "symbols": ["R", "G"], "default": "R"});
    let digest = json!({"type": "fixed", "name": "Digest", "size": 16, "logicalType": "uuid"});
    let sound = record("Né$", [json!(["null", "Né$"]), color, json!({"type": "map", "values": "a.Color"}), digest]);
    let (sound, mut random, mut valid) = (sound.to_string(), fastrand::Rng::with_seed(1), 0);
    let original = shape(&sound).unwrap();
    for _ in 0..5000 {
        let mut words: Vec<_> = sound.split('"').collect();
        let (from, to) = (random.usize(..words.len() / 2), random.usize(..words.len() / 2));
        words[2 * to + 1] = random.choice([words[2 * from + 1], "", ".", "a..b", "record", "1"]).unwrap();
        if let Ok(damaged) = shape(&words.join("\"")) {
            valid += 1;
            assert!(!damaged.is_same_as(&original) || damaged.check_after(&original, Full).is_ok());
            assert_eq!(damaged.check_after(&damaged, Full), Ok(()));
        }
    }
    assert!((500..4500).contains(&valid), "{valid}");
}

#[test]
fn a_key_value_schema_with_false_lengths_is_refused() {
    for data in [&b""[..], b"\0\0\0\0", b"\x7f\xff\xff\xff", b"\0\0\0\0\0\0\0\x02a"] {
        let properties = vec![KeyValue { key: "key.schema.type".into(), value: "STRING".into() }];
        let schema = commands::Schema { name: String::new(), schema_data: data.into(), kind: 15, properties };
        assert_eq!(Shape::of(&Definition::from_wire(schema).unwrap()).err().unwrap(), "the data is cut short");
    }
}

#[test]
fn the_type_none_is_a_schema_and_auto_consume_is_not() {
    let kind_of = |kind| Definition::from_wire(commands::Schema { kind, ..Default::default() }).map(|one| one.kind());
    assert_eq!([0, 21].map(kind_of), [Some("NONE"), None]);
}
