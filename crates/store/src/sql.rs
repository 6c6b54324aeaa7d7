//! Statements and rows, in a form that both databases take.
//!
//! Only names and constants from this crate are ever formatted into a statement's text.

use std::borrow::Cow;

use prost::Message;
use sqlx::{ColumnIndex, Database, Decode, TypeInfo, ValueRef};

use crate::Error;

/// Bounds a statement's parameters, and how many forms of it a connection prepares.
pub const ROWS_AT_ONCE: usize = 64;

#[derive(Clone, Debug)]
pub enum Value {
    /// Only text is ever NULL.
    Text(Option<String>),
    Integer(i64),
    Bytes(Vec<u8>),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(Some(text.to_owned()))
    }
}

impl From<&String> for Value {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<Option<String>> for Value {
    fn from(text: Option<String>) -> Self {
        Self::Text(text)
    }
}

impl From<i64> for Value {
    fn from(integer: i64) -> Self {
        Self::Integer(integer)
    }
}

impl From<Vec<u8>> for Value {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

pub struct Statement {
    pub text: Cow<'static, str>,
    pub values: Vec<Value>,
}

/// A statement, from its text and the values of `$1`, `$2` and so on.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::sql::Statement { text: $text.into(), values: vec![$($value.into()),*] }
    };
}

pub(crate) use sql;

/// `target` is a table, with its columns unless the rows have all of them in order.
pub fn inserts(target: &str, rows: impl IntoIterator<Item = Vec<Value>>) -> Vec<Statement> {
    let (mut rows, mut statements) = (rows.into_iter().peekable(), Vec::new());
    while rows.peek().is_some() {
        let (mut tuples, mut values) = (Vec::new(), Vec::new());
        for row in rows.by_ref().take(ROWS_AT_ONCE) {
            tuples.push(format!("({})", places(values.len(), row.len())));
            values.extend(row);
        }
        let text = format!("INSERT INTO {target} VALUES {}", tuples.join(", "));
        statements.push(Statement { text: text.into(), values });
    }
    statements
}

/// The placeholders that follow the first `used`.
pub fn places(used: usize, count: usize) -> String {
    Vec::from_iter((used + 1..=used + count).map(|place| format!("${place}"))).join(", ")
}

/// Is given each row, and says whether it wants more.
pub type Reader<'a> = &'a mut (dyn FnMut(Row) -> bool + Send);

pub struct Row(pub Vec<Value>);

impl Row {
    pub fn decode<R: sqlx::Row>(row: &R) -> Result<Self, Error>
    where
        usize: ColumnIndex<R>,
        for<'r> Option<String>: Decode<'r, R::Database>,
        for<'r> i64: Decode<'r, R::Database>,
        for<'r> Vec<u8>: Decode<'r, R::Database>,
    {
        let decode = |column: usize| {
            let raw: <R::Database as Database>::ValueRef<'_> = row.try_get_raw(column)?;
            Ok(match raw.type_info().name() {
                _ if raw.is_null() => Value::Text(None),
                "INTEGER" | "INT8" => Value::Integer(row.try_get_unchecked(column)?),
                "TEXT" => Value::Text(row.try_get_unchecked(column)?),
                _ => Value::Bytes(row.try_get_unchecked(column)?),
            })
        };
        (0..row.len()).map(decode).collect::<Result<_, Error>>().map(Self)
    }

    pub fn text(&self, column: usize) -> Result<String, Error> {
        match self.0.get(column) {
            Some(Value::Text(Some(text))) => Ok(text.clone()),
            _ => Err(Error::Damaged("text")),
        }
    }

    pub fn integer(&self, column: usize) -> Result<i64, Error> {
        match self.0.get(column) {
            Some(Value::Integer(integer)) => Ok(*integer),
            _ => Err(Error::Damaged("integer")),
        }
    }

    pub fn bytes(&self, column: usize) -> Result<&[u8], Error> {
        match self.0.get(column) {
            Some(Value::Bytes(bytes)) => Ok(bytes),
            _ => Err(Error::Damaged("bytes")),
        }
    }

    /// The inverse of [`seal`].
    pub fn record<R: Message + Default>(&self, column: usize) -> Result<R, Error> {
        (self.bytes(column)?.split_first_chunk())
            .filter(|(checksum, message)| crc32fast::hash(message).to_le_bytes() == **checksum)
            .and_then(|(_, message)| R::decode(message).ok())
            .ok_or(Error::Damaged(std::any::type_name::<R>()))
    }
}

/// The form of a record in a database.
pub fn seal(record: &impl Message) -> Value {
    let message = record.encode_to_vec();
    Value::Bytes([&crc32fast::hash(&message).to_le_bytes()[..], &message].concat())
}
