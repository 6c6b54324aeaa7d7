//! Browsers cannot set our headers. They follow a signed link once, and keep it as a cookie.

use std::time::SystemTime;

use hibernal_api::access::Proof;
use hibernal_api::hosts::is_own_path;
use hibernal_proxy::headers::{authority, only_value};
use hibernal_proxy::{Refusal, Reply};
use http::header::{CACHE_CONTROL, COOKIE, LOCATION, ORIGIN, REFERRER_POLICY, SET_COOKIE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};
use percent_encoding::percent_decode_str;

use crate::gateway::Worker;
use crate::session::Answer;
use crate::{admission, target};

const COOKIE_NAME: &str = "hibernal-link";
/// Keeps sibling hosts from setting the cookie. Browsers take it only over TLS.
const HOST_ONLY: &str = "__Host-";
/// Without TLS a sibling can add its own, so the first is not always ours.
const MOST_COOKIES: usize = 4;

static FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
static FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
static FETCH_DESTINATION: HeaderName = HeaderName::from_static("sec-fetch-dest");

pub async fn enter(worker: &Worker, head: &Parts, is_secure: bool) -> Answer {
    let parameter = |name| {
        let mut pairs = head.uri.query()?.split('&').filter_map(|pair| pair.split_once('='));
        percent_decode_str(pairs.find(|(key, _)| *key == name)?.1).decode_utf8().ok()
    };
    let (link, path) = (parameter("link").unwrap_or_default(), parameter("path"));
    let target = target::of(head, worker.domain.as_deref())?;
    let admission =
        worker.warden.admit(Proof::Link(&link), Some((&target::actor(&target)?, target.port))).await;

    let mut response = Response::builder()
        .status(StatusCode::SEE_OTHER)
        .header(LOCATION, path.as_deref().filter(|path| is_own_path(path)).unwrap_or("/"))
        .header(CACHE_CONTROL, "no-store")
        .header(REFERRER_POLICY, "no-referrer");
    if let Some(expiry) = admission.map_err(admission::refusal)?.link_expiry {
        let seconds = expiry.duration_since(SystemTime::now()).unwrap_or_default().as_secs() + 1;
        let (prefix, secure) = if is_secure { (HOST_ONLY, "; Secure") } else { ("", "") };
        let attributes = format!("Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}");
        response = response.header(SET_COOKIE, format!("{prefix}{COOKIE_NAME}={link}; {attributes}"));
    }
    response.body(Reply::empty()).map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, error.to_string()))
}

/// The links that a request carries.
pub fn cookies(headers: &HeaderMap, is_secure: bool) -> impl Iterator<Item = &str> {
    let ours =
        all_cookies(headers).filter(move |cookie| !is_secure || cookie.starts_with(HOST_ONLY.as_bytes()));
    ours.filter_map(|cookie| str::from_utf8(link_in(cookie)?).ok()).take(MOST_COOKIES)
}

/// An actor that saw its link could hand it to anyone.
pub fn hide_cookie(headers: &mut HeaderMap) {
    if all_cookies(headers).any(|cookie| link_in(cookie).is_some()) {
        let others: Vec<_> = all_cookies(headers).filter(|cookie| link_in(cookie).is_none()).collect();
        match HeaderValue::from_bytes(&others.join(&b"; "[..])) {
            Ok(value) if !value.is_empty() => headers.insert(COOKIE, value),
            _ => headers.remove(COOKIE),
        };
    }
}

/// `SameSite` is no guard here, since all actors are of one site. Following a link is allowed.
pub fn is_from_another_site(head: &Parts) -> bool {
    let value = |name| only_value(&head.headers, name);
    let is_own = |origin: &str| origin.split_once("://").map(|(_, host)| host) == authority(head);
    let is_navigation =
        head.method == Method::GET && value(&FETCH_DESTINATION).is_none_or(|it| it == "document");
    match value(&FETCH_SITE) {
        // A page could name another actor, or another port, in a request to its own host.
        Some(_) if head.headers.keys().any(target::is_gateways) => true,
        Some("same-origin" | "none") => false,
        Some(_) if !is_navigation || value(&FETCH_MODE) != Some("navigate") => true,
        _ => only_value(&head.headers, &ORIGIN).is_some_and(|origin| !is_own(origin)),
    }
}

fn all_cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(COOKIE).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b';')).map(<[u8]>::trim_ascii)
}

fn link_in(cookie: &[u8]) -> Option<&[u8]> {
    let cookie = cookie.strip_prefix(HOST_ONLY.as_bytes()).unwrap_or(cookie);
    cookie.strip_prefix(COOKIE_NAME.as_bytes())?.strip_prefix(b"=")
}
