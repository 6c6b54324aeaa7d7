//! YAML (and so JSON) as a tree whose scalars keep their text: `1.10` stays `1.10`, and `no` stays `no`.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{NonFiniteFloatPolicy, Spanned};

const MAX_DEPTH: usize = 32;
/// Counts what aliases expand to as well.
const MAX_NODES: usize = 200_000;

#[derive(Debug)]
pub struct Node {
    pub line: u64,
    pub value: Value,
}

#[derive(Debug)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug)]
pub struct Entry {
    pub key: String,
    /// The line of the key.
    pub line: u64,
    pub node: Node,
}

impl Entry {
    /// Whether the key is `json_name` or its snake_case form.
    pub fn is(&self, json_name: &str) -> bool {
        let snake_case = json_name
            .chars()
            .flat_map(|c| c.is_ascii_uppercase().then_some('_').into_iter().chain([c.to_ascii_lowercase()]));
        self.key == json_name || self.key.chars().eq(snake_case)
    }
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    pub fn entry(&mut self, key: &str) -> Option<&mut Entry> {
        let Value::Map(entries) = &mut self.value else { return None };
        entries.iter_mut().find(|entry| entry.is(key))
    }

    pub fn get(&mut self, key: &str) -> Option<&mut Node> {
        self.entry(key).map(|entry| &mut entry.node)
    }

    pub fn take(&mut self, key: &str) -> Option<Node> {
        let Value::Map(entries) = &mut self.value else { return None };
        Some(entries.remove(entries.iter().position(|entry| entry.is(key))?).node)
    }

    /// Adds an entry, if this is a map.
    pub fn push(&mut self, key: &str, node: Node) {
        if let Value::Map(entries) = &mut self.value {
            entries.push(Entry { key: key.to_owned(), line: node.line, node });
        }
    }

    pub fn items(&mut self) -> &mut [Node] {
        if let Value::List(items) = &mut self.value { items } else { &mut [] }
    }
}

/// The documents that are not empty.
pub fn parse(source: &str) -> Result<Vec<Node>, String> {
    let source = source.trim_start_matches('\u{feff}');
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_depth: MAX_DEPTH, max_nodes: MAX_NODES },
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        reject_unsupported_tags: true,
        with_snippet: false,
    };
    let documents: Vec<Spanned<Parsed>> =
        serde_saphyr::from_multiple_with_options(source, options).map_err(|error| {
            let problem = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            format!("cannot be read as YAML or JSON: {problem}{}", likely_cause(source).unwrap_or_default())
        })?;
    documents.into_iter().map(|document| resolve(document, source)).collect()
}

/// Slips that the parser reports only by their effects.
fn likely_cause(source: &str) -> Option<String> {
    source.lines().zip(1..).find_map(|(text, line)| {
        if text.contains('\u{a0}') {
            Some(format!("; line {line} has a non-breaking space, so type a plain one"))
        } else {
            text.trim_start().starts_with("//").then(|| format!("; start the comment on line {line} with #"))
        }
    })
}

/// The parser hands over numbers and booleans already converted, so their text comes from the source.
enum Parsed {
    Null,
    Converted,
    Text(String),
    List(Vec<Spanned<Parsed>>),
    Map(Vec<(Spanned<String>, Spanned<Parsed>)>),
}

fn resolve(parsed: Spanned<Parsed>, source: &str) -> Result<Node, String> {
    let line = parsed.referenced.line();
    let value = match parsed.value {
        Parsed::Null => Value::Null,
        Parsed::Text(text) => Value::Text(text),
        Parsed::Converted => {
            let span = parsed.defined.span();
            let text = span.byte_offset().zip(span.byte_len());
            let text = text.and_then(|(start, length)| source.get(start as usize..(start + length) as usize));
            let text = text.filter(|text| !text.starts_with(['"', '\'', '|', '>']));
            Value::Text(
                text.ok_or_else(|| format!("line {line}: write this value without a tag"))?.to_owned(),
            )
        }
        Parsed::List(items) => {
            Value::List(items.into_iter().map(|item| resolve(item, source)).collect::<Result<_, _>>()?)
        }
        Parsed::Map(entries) => {
            let entry = |(key, value): (Spanned<String>, _)| {
                Ok(Entry { line: key.referenced.line(), key: key.value, node: resolve(value, source)? })
            };
            Value::Map(entries.into_iter().map(entry).collect::<Result<_, String>>()?)
        }
    };
    Ok(Node { line, value })
}

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

macro_rules! converted {
    ($($visit:ident($type:ty)),*) => {$(
        fn $visit<E>(self, _: $type) -> Result<Parsed, E> {
            Ok(Parsed::Converted)
        }
    )*};
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Parsed;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number, a list or a map")
    }

    converted!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128),
        visit_f64(f64)
    );

    fn visit_unit<E>(self) -> Result<Parsed, E> {
        Ok(Parsed::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Parsed, E> {
        Ok(Parsed::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Parsed, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Parsed::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Parsed, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Parsed::Map)
    }
}
