//! Signed links, which lend their maker's rights over one port of one actor for a while.
//!
//! A link is base64url of a MAC, its expiry and its maker. The MAC also covers the actor's uid and the port.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use hibernal_api::hibernal::{CreateActorLinkRequest, CreateActorLinkResponse};
use hibernal_api::hosts::{ENTER_PATH, host_of};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Caller;
use crate::errors::Result;
use crate::{Control, lifecycle};

impl Control {
    pub(crate) async fn create_link(
        &self,
        caller: &Caller,
        request: CreateActorLinkRequest,
    ) -> Result<CreateActorLinkResponse> {
        let actor = lifecycle::id(&self.addressed(&request.actor.unwrap_or_default()).await?)?;
        let expiry =
            SystemTime::now() + request.lifetime.unwrap_or_default().try_into().unwrap_or(Duration::ZERO);
        let millis = expiry.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        let (port, claims) =
            (request.port as u16, [&millis.to_be_bytes(), caller.user().as_bytes()].concat());
        let signed =
            BASE64.encode([self.link_mac(&actor.uid, port, &claims).await.as_bytes(), &claims[..]].concat());

        let gateway = &self.config.access.gateway;
        let scheme = gateway.scheme_str().unwrap_or_default();
        let host = host_of(&actor.key, port, self.config.access.domain.as_deref());
        let url = match (scheme, gateway.port_u16()) {
            ("http", Some(80)) | ("https", Some(443)) | (_, None) => format!("{scheme}://{host}"),
            (_, Some(port)) => format!("{scheme}://{host}:{port}"),
        };
        let mut link = format!("{url}{ENTER_PATH}?link={signed}");
        if !request.path.is_empty() {
            link.extend(["&path="].into_iter().chain(utf8_percent_encode(&request.path, NON_ALPHANUMERIC)));
        }
        Ok(CreateActorLinkResponse { link, url, expire_time: Some(expiry.into()) })
    }

    /// Its maker and expiry, if it is good for this actor and port now.
    pub(super) async fn verify_link(&self, link: &str, uid: &str, port: u16) -> Option<(String, SystemTime)> {
        let signed = BASE64.decode(link).ok()?;
        let (mac, claims) = signed.split_first_chunk::<32>()?;
        let (millis, maker) = claims.split_first_chunk()?;
        let expiry =
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(u64::from_be_bytes(*millis)))?;
        let is_good = self.link_mac(uid, port, claims).await == *mac && expiry > SystemTime::now();
        Some((String::from_utf8(maker.into()).ok()?, expiry)).filter(|_| is_good)
    }

    async fn link_mac(&self, uid: &str, port: u16, claims: &[u8]) -> blake3::Hash {
        let key = self.keys.ring.read().await.link_key();
        blake3::keyed_hash(&key, &[uid.as_bytes(), &port.to_be_bytes(), claims].concat())
    }
}
