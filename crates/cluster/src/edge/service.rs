//! The control plane's side. Each member is told only what its role, and its own actors, need.

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use hibernal_api::access::Proof;
use hibernal_api::ate::{EgressRule, ObjectRef};
use hibernal_api::cached::{Epoch, Valid, Validity};
use hibernal_api::cluster::{Epochs, Oracle, Route};
use hibernal_api::egress::Certificate;
use hibernal_api::names::ActorKey;
use hibernal_api::node::ActorId;
use hibernal_telemetry::traces;
use http::Uri;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use crate::proto::edge_server::{Edge, EdgeServer};
use crate::proto::inquiry::About;
use crate::proto::{self, ChangeNotice, EntryInquiry, FoundRoute, GatewaySettings, Inquiry, Ruling, Topic};
use crate::{Peer, Role};

const MEMBERS: &[Role] = &[Role::Gateway, Role::Node];
/// Stands for every actor of an atespace. Port 0 is never public, and no link is for it.
const ANY_ACTOR: &str = "any";

pub struct Service {
    oracle: Arc<dyn Oracle>,
    gateway_url: Option<Uri>,
    replica: u64,
    stop: CancellationToken,
}

/// `stop` ends the members' streams, for which a server that is stopping would otherwise wait.
pub fn service(
    oracle: Arc<dyn Oracle>,
    gateway_url: Option<Uri>,
    stop: CancellationToken,
) -> EdgeServer<Service> {
    EdgeServer::new(Service { oracle, gateway_url, replica: fastrand::u64(1..), stop })
}

#[async_trait]
impl Edge for Service {
    async fn find_route(&self, request: Request<ObjectRef>) -> Result<Response<FoundRoute>, Status> {
        Peer::calling(&request, MEMBERS)?;
        let (metadata, _, ObjectRef { atespace, name }) = request.into_parts();
        let (actor, oracle) = (actor_key(&atespace, &name)?, self.oracle.clone());
        let span = tracing::info_span!("route", otel.kind = "server");
        traces::continue_from(&metadata.into_headers(), &span);
        // A wake must not stop half way because its caller has left.
        let routed = tokio::spawn(async move { oracle.route(&actor).await }.instrument(span)).await;
        let Route { worker, relay } = routed.map_err(|_| Status::internal("the wake failed"))??;
        Ok(Response::new(FoundRoute { worker, relay }))
    }

    async fn inquire(&self, request: Request<Inquiry>) -> Result<Response<Ruling>, Status> {
        let about = request.get_ref().about.clone();
        let about = about.ok_or_else(|| Status::unimplemented("this control plane is too old to say"))?;
        let roles = match about {
            About::Entry(_) => &[Role::Gateway],
            About::Viewer(_) => MEMBERS,
            _ => &[Role::Node],
        };
        let (ruling, validity) = self.rule(&Peer::calling(&request, roles)?, about).await?;
        Ok(Response::new(Ruling {
            replica: self.replica,
            fresh_for: validity.time_left().try_into().ok(),
            expire_time: validity.expiry().map(Into::into),
            ..ruling
        }))
    }

    type WatchChangesStream = BoxStream<'static, Result<ChangeNotice, Status>>;

    async fn watch_changes(
        &self,
        request: Request<()>,
    ) -> Result<Response<Self::WatchChangesStream>, Status> {
        let Epochs { access, links, ports, rules, credentials } = self.oracle.epochs();
        let mut topics = vec![ends(Topic::Access, access)];
        match Peer::calling(&request, MEMBERS)?.role {
            Role::Gateway => topics.extend([ends(Topic::Links, links), ends(Topic::Ports, ports)]),
            _ => topics.extend([ends(Topic::Rules, rules), ends(Topic::Credentials, credentials)]),
        }
        let replica = self.replica;
        let notices = stream::iter([Topic::Unspecified])
            .chain(stream::select_all(topics))
            .map(move |topic| Ok(ChangeNotice { replica, topic: topic.into() }));
        Ok(Response::new(notices.take_until(self.stop.clone().cancelled_owned()).boxed()))
    }

    async fn get_gateway_settings(&self, request: Request<()>) -> Result<Response<GatewaySettings>, Status> {
        Peer::calling(&request, &[Role::Gateway])?;
        let url = self.gateway_url.as_ref().map(Uri::to_string).unwrap_or_default();
        Ok(Response::new(GatewaySettings { e2b_key: self.oracle.e2b_key().into(), url }))
    }
}

impl Service {
    async fn rule(&self, peer: &Peer, about: About) -> Result<Valid<Ruling>, Status> {
        let (oracle, plain) = (&self.oracle, Ruling::default());
        Ok(match about {
            About::Entry(entry) => (plain, self.admit(entry).await?),
            About::Viewer(shown) => (plain, oracle.admit_viewer(shown.read(&mut None)).await?),
            About::Rules(actor) => {
                let (rules, validity) = oracle.rules(&self.hosted(peer, actor).await?).await?;
                (Ruling { rules, ..plain }, validity)
            }
            About::Credential(inquiry) => {
                let actor = self.hosted(peer, inquiry.actor.unwrap_or_default()).await?;
                let ((rules, _), header) = (oracle.rules(&actor).await?, inquiry.header.unwrap_or_default());
                let mut effects = rules.iter().filter_map(EgressRule::parts).filter_map(|rule| rule.effects);
                if !effects.any(|effects| effects.replace_headers.contains(&header)) {
                    return Err(Status::permission_denied("no rule of the actor's egress policy names it"));
                }
                let (secret, validity) = oracle.credential(&actor, &header).await?;
                (Ruling { secret, ..plain }, validity)
            }
            About::ActorCertificate(actor) => {
                certified(oracle.actor_certificate(&self.hosted(peer, actor).await?).await?)
            }
            About::HostCertificate(host) => certified(oracle.host_certificate(&host).await?),
        })
    }

    async fn admit(
        &self,
        EntryInquiry { proof, atespace, name, port }: EntryInquiry,
    ) -> Result<Validity, Status> {
        let (shown, mut certified) = (proof.unwrap_or_default(), None);
        let proof = shown.read(&mut certified);
        let name = if name.is_empty() { ANY_ACTOR } else { &name };
        let actor = (!atespace.is_empty()).then(|| actor_key(&atespace, name)).transpose()?;
        let port = port.try_into().map_err(|_| Status::invalid_argument("there is no such port"))?;
        let admission = self.oracle.admit(proof, actor.as_ref().map(|actor| (actor, port))).await?;
        if admission.is_public && !matches!(proof, Proof::Nothing) {
            return Err(Status::unauthenticated("the credential is wrong or has expired"));
        }
        Ok(admission.validity)
    }

    async fn hosted(&self, peer: &Peer, actor: proto::ActorId) -> Result<ActorId, Status> {
        let actor = actor.try_into()?;
        self.oracle.check_hosts(&peer.name, &actor).await.map(|()| actor)
    }
}

fn actor_key(atespace: &str, name: &str) -> Result<ActorKey, Status> {
    let label = |text: &str| text.parse().map_err(|error| Status::invalid_argument(format!("{error}")));
    Ok(ActorKey { atespace: label(atespace)?, name: label(name)? })
}

fn certified((Certificate { chain, pkcs8 }, validity): Valid<Certificate>) -> Valid<Ruling> {
    (Ruling { chain, secret: pkcs8, ..Default::default() }, validity)
}

/// Those from this call on. Ends that come faster than they are read are told as one.
fn ends(topic: Topic, epoch: Epoch) -> BoxStream<'static, Topic> {
    let seen = epoch.ended(u64::MAX).now_or_never().expect("no epoch has ended that often");
    let next = move |(epoch, seen): (Epoch, u64)| async move {
        let seen = epoch.ended(seen).await;
        Some((topic, (epoch, seen)))
    };
    stream::unfold((epoch, seen), next).boxed()
}
