//! One page of a list in order of time, picked from items that come in any order.
//!
//! A token is `PLACE.TIME`: the place of the last item sent, and when the first page was asked for.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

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
    /// `None` on the first page.
    list_began: Option<SystemTime>,
    began: SystemTime,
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
        let token = query.get("nextToken").unwrap_or_default();
        let (after, nanos) = token.rsplit_once('.').unwrap_or((token, ""));
        Ok(Self {
            limit,
            is_ascending,
            after: after.into(),
            list_began: nanos.parse().ok().map(|nanos| UNIX_EPOCH + Duration::from_nanos(nanos)),
            began: SystemTime::now(),
            items: BTreeMap::new(),
            has_more: false,
        })
    }

    pub fn is_ascending(&self) -> bool {
        self.is_ascending
    }

    pub fn after(&self) -> &str {
        &self.after
    }

    pub fn list_began(&self) -> Option<SystemTime> {
        self.list_began
    }

    /// How many more items it takes to fill it, and to show that there is a next page.
    pub fn room(&self) -> usize {
        if self.has_more { 0 } else { self.limit + 1 - self.items.len() }
    }

    /// The lowest comes first.
    pub fn rank(&self, time: SystemTime) -> u64 {
        if self.is_ascending { nanos(time) } else { !nanos(time) }
    }

    pub fn offer(&mut self, time: SystemTime, id: impl Display, item: T) {
        let place = place(self.rank(time), id);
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
        let began = nanos(self.list_began.unwrap_or(self.began));
        if let Some(token) =
            last.and_then(|(place, _)| HeaderValue::try_from(format!("{place}.{began}")).ok())
        {
            response.headers_mut().insert("x-next-token", token);
        }
        response
    }
}

pub fn place(rank: u64, id: impl Display) -> String {
    format!("{rank:016x}{id}")
}

fn nanos(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
