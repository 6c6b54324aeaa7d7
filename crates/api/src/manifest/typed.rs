//! From a tree to a message, led by the message's descriptor.

use std::collections::HashSet;

use prost_reflect::{DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MapKey, MessageDescriptor};
use prost_types::Timestamp;

use super::tree::{Entry, Node, Value};
use super::{Mistake, parse_duration};
use crate::field::Field;
use crate::proto::descriptor;
use crate::quantity;
use crate::suggest::suggest;

type Typed = prost_reflect::Value;

pub fn read<M: prost::Name + Default>(node: &Node) -> Result<M, Mistake> {
    let top = Field::default();
    let message = message(&top, node, descriptor::<M>())?;
    message.transcode_to().map_err(|error| Mistake::new(node.line, &top, error))
}

fn message(at: &Field, node: &Node, schema: MessageDescriptor) -> Result<DynamicMessage, Mistake> {
    let Value::Map(entries) = &node.value else {
        let example =
            schema.fields().next().map_or("{}".into(), |field| format!("`{}: ...`", field.json_name()));
        return Err(mismatch(at, node, &format!("a map, such as {example}")));
    };
    let mut message = DynamicMessage::new(schema.clone());
    let mut seen = HashSet::new();
    for entry in entries {
        let at = at.child(&entry.key);
        let Some(field) = schema.fields().find(|field| entry.is(field.json_name())) else {
            return Err(Mistake::new(
                entry.line,
                &at,
                format_args!("unknown field; {}", fix_key(entry, &schema)),
            ));
        };
        if !seen.insert(field.number()) {
            return Err(Mistake::new(
                entry.line,
                &at,
                "is given twice, perhaps in two spellings; remove one",
            ));
        }
        if !matches!(entry.node.value, Value::Null) {
            message.set_field(&field, field_value(&at, &entry.node, &field)?);
        }
    }
    Ok(message)
}

fn fix_key(entry: &Entry, schema: &MessageDescriptor) -> String {
    if entry.is("apiVersion") || entry.is("kind") || entry.is("spec") {
        "this is not a Kubernetes object: leave out apiVersion and kind, and put spec's fields at the top"
            .into()
    } else if entry.is("namespace") {
        "did you mean atespace?".into()
    } else {
        suggest(&entry.key, schema.fields().map(|field| field.json_name().to_owned()))
    }
}

fn field_value(at: &Field, node: &Node, field: &FieldDescriptor) -> Result<Typed, Mistake> {
    match &node.value {
        // Every map in the API is from string to string.
        Value::Map(entries) if field.is_map() => {
            let pair = |entry: &Entry| {
                let value = text(&at.child(&entry.key), &entry.node)?;
                Ok((MapKey::String(entry.key.clone()), Typed::String(value.to_owned())))
            };
            entries.iter().map(pair).collect::<Result<_, _>>().map(Typed::Map)
        }
        _ if field.is_map() => Err(mismatch(at, node, "a map of `key: value` pairs")),
        Value::List(items) if field.is_list() => {
            let item = |(index, item)| single(&at.index(index), item, field);
            items.iter().enumerate().map(item).collect::<Result<_, _>>().map(Typed::List)
        }
        _ if field.is_list() => Err(mismatch(at, node, "a list; start each item with `- `, or write [a, b]")),
        _ => single(at, node, field),
    }
}

fn single(at: &Field, node: &Node, field: &FieldDescriptor) -> Result<Typed, Mistake> {
    let typed = match field.kind() {
        Kind::Message(schema) if schema.full_name() == "google.protobuf.Timestamp" => {
            let time = text(at, node)?.parse::<Timestamp>();
            well_known(time.map_err(|_| "is not a time; write one like 2026-01-31T12:00:00Z"), schema)
        }
        Kind::Message(schema) if schema.full_name() == "google.protobuf.Duration" => {
            well_known(parse_duration(text(at, node)?), schema)
        }
        Kind::Message(schema) => return message(at, node, schema).map(Typed::Message),
        Kind::Enum(values) => enum_number(text(at, node)?, &values).map(Typed::EnumNumber),
        Kind::String => Ok(Typed::String(text(at, node)?.to_owned())),
        Kind::Bool => boolean(text(at, node)?).map(Typed::Bool),
        Kind::Int32 => integer(text(at, node)?).map(Typed::I32),
        Kind::Int64 => amount(text(at, node)?, field.name()).map(Typed::I64),
        _ => Err("cannot be set in a manifest; remove it".into()),
    };
    typed.map_err(|problem| Mistake::new(node.line, at, problem))
}

pub fn text<'a>(at: &Field, node: &'a Node) -> Result<&'a str, Mistake> {
    node.text().ok_or_else(|| mismatch(at, node, "a single value; if it is meant as text, put it in quotes"))
}

pub fn mismatch(at: &Field, node: &Node, expected: &str) -> Mistake {
    let found = match node.value {
        Value::Null => "null",
        Value::Text(_) => "a single value",
        Value::List(_) => "a list",
        Value::Map(_) => "a map",
    };
    Mistake::new(node.line, at, format_args!("is {found}, but must be {expected}"))
}

/// One of protobuf's own messages, which are written as text.
fn well_known(
    parsed: Result<impl prost::Message, impl ToString>,
    schema: MessageDescriptor,
) -> Result<Typed, String> {
    let value = parsed.map_err(|error| error.to_string())?;
    let mut message = DynamicMessage::new(schema);
    message.transcode_from(&value).map_err(|error| error.to_string())?;
    Ok(Typed::Message(message))
}

fn enum_number(text: &str, values: &EnumDescriptor) -> Result<i32, String> {
    let value = values.get_value_by_name(text).or_else(|| values.get_value(text.parse().ok()?));
    value.map(|value| value.number()).ok_or_else(|| {
        let names = values.values().filter(|value| value.number() != 0).map(|value| value.name().to_owned());
        format!("{text:?} is not a {}; {}", values.name(), suggest(text, names))
    })
}

fn boolean(text: &str) -> Result<bool, String> {
    text.to_ascii_lowercase()
        .parse()
        .map_err(|_| format!("{text:?} is neither true nor false; write one of them"))
}

/// Sizes and CPU limits may also be quantities, where those can mean only one thing.
fn amount(text: &str, field: &str) -> Result<i64, String> {
    if field.ends_with("_bytes") {
        quantity::parse_bytes(text).map_err(|error| error.to_string())
    } else if field.ends_with("_millicores") {
        integer(text.strip_suffix('m').unwrap_or(text)).map_err(|_| {
            format!("{text:?} is not a whole number of millicores; write 500 or 500m for half a CPU")
        })
    } else {
        integer(text)
    }
}

/// Decimal only, and without leading zeros, which some YAML readers take for octal.
fn integer<T: TryFrom<i64>>(text: &str) -> Result<T, String> {
    let digits = text.strip_suffix(".0").unwrap_or(text);
    let number = digits.parse::<i64>().ok().filter(|number| *number == 0 || !digits.starts_with('0'));
    let number = number.ok_or_else(|| {
        format!("{text:?} is not a plain whole number; write digits only, with no unit or leading zero")
    })?;
    T::try_from(number).map_err(|_| format!("{text} is out of range; use a smaller number"))
}
