//! Whether a request may go on. A refusal tells a stranger nothing of what exists.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use hibernal_api::access::Proof;
use hibernal_api::cached::Validity;
use hibernal_api::hosts::Target;
use hibernal_api::names::ActorKey;
use hibernal_proxy::Refusal;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use tonic::{Code, Status};

use crate::session::{Origin, Session};
use crate::{browser, target};

/// The last token that a connection was let in with, and where to.
pub struct Admitted {
    token: Box<[u8]>,
    actor: ActorKey,
    port: u16,
    validity: Validity,
}

/// Whether it is enough that the port is public.
#[derive(Clone, Copy, PartialEq)]
pub enum Public {
    Suffices,
    Refused,
}

impl Session {
    pub fn is_admitted(&self, head: &Parts, target: &Target<'_>) -> bool {
        self.admitted.borrow().as_ref().zip(self.token(head)).is_some_and(|(last, token)| {
            verify_slices_are_equal(&last.token, token.as_bytes()).is_ok()
                && (last.port == target.port && target::is(target, &last.actor))
                && last.validity.holds()
        })
    }

    pub async fn admit<'a>(
        &self,
        head: &Parts,
        target: Result<Target<'a>, Refusal>,
        public: Public,
    ) -> Result<Target<'a>, Refusal> {
        let (actor, target) = match target.and_then(|target| Ok((target::actor(&target)?, target))) {
            Ok(named) => named,
            Err(refusal) => return self.authenticate(head).await.and(Err(refusal)),
        };
        let admit = async |proof| match self.worker.warden.admit(proof, Some((&actor, target.port))).await? {
            admission if admission.is_public && public == Public::Refused => Err(Status::unauthenticated(
                "this needs an editor's token, certificate or link, even at a public port",
            )),
            admission => Ok(admission),
        };
        let is_secure = !matches!(self.origin, Origin::Listener { is_secure: false, .. });
        let mut links = browser::cookies(&head.headers, is_secure);
        // A link gets in wherever nothing would, and saves asking for a refusal, which nobody remembers.
        let mut admission = match self.proof(head) {
            Proof::Nothing => admit(links.next().map_or(Proof::Nothing, Proof::Link)).await,
            proof => admit(proof).await,
        };
        for link in links {
            if admission.is_err() {
                admission = admit(Proof::Link(link)).await;
            }
        }
        let admission = admission.map_err(refusal)?;
        // A browser sends its cookie or certificate whichever page is asking.
        let is_ambient = admission.link_expiry.is_some() || matches!(self.proof(head), Proof::Certificate(_));
        if is_ambient && browser::is_from_another_site(head) {
            let reason = "this request was made by a page of another host, actor or port";
            admit(Proof::Nothing).await.map_err(|_| Refusal::new(StatusCode::FORBIDDEN, reason))?;
        }
        if let Some(token) = self.token(head).filter(|_| !is_ambient) {
            let (token, validity) = (token.as_bytes().into(), admission.validity);
            self.admitted.replace(Some(Admitted { token, actor, port: target.port, validity }));
        }
        Ok(target)
    }

    /// Checks only that the request is somebody's.
    pub async fn authenticate(&self, head: &Parts) -> Result<(), Refusal> {
        self.worker.warden.admit(self.proof(head), None).await.map(drop).map_err(refusal)
    }

    fn token<'a>(&'a self, head: &'a Parts) -> Option<&'a HeaderValue> {
        match &self.origin {
            Origin::Listener { .. } | Origin::Router(_) => head.headers.get(&target::TOKEN),
            Origin::Tunnel { token, .. } => token.as_ref(),
        }
    }

    fn proof<'a>(&'a self, head: &'a Parts) -> Proof<'a> {
        Proof::of(self.token(head).map(HeaderValue::as_bytes), self.certified.as_ref())
    }
}

pub fn refusal(status: Status) -> Refusal {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        _ => return Refusal::unavailable("the credential cannot be checked now; try again"),
    };
    Refusal::new(code, status.message().to_owned())
}
