//! One page of a list in order of time, picked from items that come in any order.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::{SystemTime, UNIX_EPOCH};

use http::{HeaderValue, StatusCode};
use serde_json::Value;
use tonic::Status;

use crate::wire::{self, Query, Response};
use hibernal_api::client::Result;

const MOST_ITEMS: usize = 100;

pub struct Page<T> {
    limit: usize,
    is_ascending: bool,
    /// The place of the last item of the page before.
    after: String,
    /// By place, as text that sorts in the list's order.
    items: BTreeMap<String, T>,
    has_more: bool,
}

impl<T> Page<T> {
    pub fn new(query: &Query) -> Result<Self> {
        let limit = query.parse("limit")?.unwrap_or(MOST_ITEMS);
        if !(1..=MOST_ITEMS).contains(&limit) {
            return Err(Status::invalid_argument(format!("limit must be from 1 to {MOST_ITEMS}")));
        }
        let is_ascending = match query.get("order") {
            Some("asc") => true,
            Some("desc") | None => false,
            Some(_) => return Err(Status::invalid_argument("order must be asc or desc")),
        };
        let after = query.get("nextToken").unwrap_or_default().into();
        Ok(Self { limit, is_ascending, after, items: BTreeMap::new(), has_more: false })
    }

    pub fn offer(&mut self, time: SystemTime, id: impl Display, item: T) {
        let nanos = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let place = format!("{:016x}{id}", if self.is_ascending { nanos } else { !nanos });
        if place > self.after {
            self.items.insert(place, item);
        }
        if self.items.len() > self.limit {
            self.items.pop_last();
            self.has_more = true;
        }
    }

    pub fn items(&self) -> impl Iterator<Item = &T> {
        self.items.values()
    }

    pub fn respond(&self, shown: &[Value]) -> Response {
        let mut response = wire::json(StatusCode::OK, &shown);
        let last = self.items.last_key_value().filter(|_| self.has_more);
        if let Some(token) = last.and_then(|(place, _)| HeaderValue::try_from(place).ok()) {
            response.headers_mut().insert("x-next-token", token);
        }
        response
    }
}
