//! The control plane, to the ingress and the egress of a member.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::FutureExt;
use hibernal_api::access::{Admission, Proof, Warden};
use hibernal_api::ate::{CredentialHeader, EgressRule};
use hibernal_api::cached::{Epoch, Valid};
use hibernal_api::cluster::{Route, Router};
use hibernal_api::egress::{Authority, Certificate};
use hibernal_api::names::ActorKey;
use hibernal_api::node::ActorId;
use hibernal_telemetry::traces;
use http::{HeaderMap, Uri};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status};

use super::changes::Changes;
use super::memory::{LONGEST, Memory, is_no_answer};
use crate::Link;
use crate::proto::edge_client::EdgeClient;
use crate::proto::inquiry::About;
use crate::proto::{CredentialInquiry, EntryInquiry, FoundRoute, Inquiry, Ruling, ShownProof};

/// Two of these fit in the time that a new connection has to be let in.
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(4);
/// The control plane may have to ask a provider.
const CREDENTIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// A provider's secret can change with no notice.
const CREDENTIAL_LEEWAY: Duration = Duration::from_secs(30);
/// Longer than a request waits for a wake.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(90);
/// How often it may try another replica, in case only this one has lost the database.
const MOVING_PERIOD: Duration = Duration::from_secs(5);
/// A policy can be as large as its template.
const MAX_RULING_BYTES: usize = 32 << 20;
/// Above any token that an issuer makes.
const MAX_PROOF_BYTES: usize = 16 << 10;
/// Strangers choose what is asked, and must not take the database's connections from the leases.
const ADMISSIONS_AT_ONCE: usize = 8;

/// Each kind of ruling has its own memory, so that a flood of one cannot push out another.
pub struct Edge {
    replica: Arc<Replica>,
    changes: Arc<Changes>,
    admissions: Arc<Memory>,
    rules: Arc<Memory>,
    credentials: Arc<Memory>,
    certificates: Arc<Memory>,
}

pub struct Settings {
    pub e2b_key: [u8; 32],
    /// Where users reach the gateways, if the operator has said.
    pub url: Option<Uri>,
}

struct Replica {
    link: Link,
    next_move: Mutex<Instant>,
    admitting: Semaphore,
}

impl Edge {
    /// Its calls and its upkeep run on the current runtime, for as long as that does.
    pub fn start(link: Link) -> Arc<Self> {
        let changes = Arc::new(Changes::default());
        tokio::spawn(changes.clone().follow(link.clone()));
        let replica = Arc::new(Replica {
            link,
            next_move: Instant::now().into(),
            admitting: Semaphore::new(ADMISSIONS_AT_ONCE),
        });
        let memory = |most, leeway| {
            let (replica, heard) = (replica.clone(), changes.clone());
            let ask = move |inquiry| replica.clone().inquire(inquiry, heard.clone()).boxed();
            Memory::start(most, leeway, &changes, Box::new(ask))
        };
        Arc::new(Self {
            admissions: memory(1 << 16, LONGEST),
            rules: memory(1 << 14, LONGEST),
            credentials: memory(1 << 14, CREDENTIAL_LEEWAY),
            certificates: memory(1 << 13, LONGEST),
            replica,
            changes,
        })
    }

    pub async fn gateway_settings(&self) -> Result<Settings, Status> {
        let given = within(INQUIRY_TIMEOUT, self.replica.client().get_gateway_settings(())).await?;
        let e2b_key = given.e2b_key.try_into().map_err(|_| Status::internal("its key has the wrong size"))?;
        Ok(Settings { e2b_key, url: given.url.parse().ok() })
    }

    /// Ends whenever this member turns to another replica, or to one that has restarted.
    pub fn reconnections(&self) -> &Epoch {
        &self.changes.stream
    }

    /// Whether the proof is that of somebody who may read metrics.
    pub async fn admit_viewer(&self, proof: Proof<'_>) -> Result<(), Status> {
        let inquiry = about(About::Viewer(shown(proof)?));
        self.admissions.get(&inquiry, &self.changes.access).await.map(drop)
    }

    async fn enter(&self, proof: Proof<'_>, target: Option<(&ActorKey, u16)>) -> Result<Admission, Status> {
        let is_user = matches!(proof, Proof::Bearer(_) | Proof::Certificate(_));
        let mut entry = EntryInquiry { proof: Some(shown(proof)?), ..Default::default() };
        if let Some((actor, port)) = target {
            entry.atespace = actor.atespace.to_string();
            // A role is over a whole atespace, so one ruling serves for all its actors.
            if !is_user {
                (entry.name, entry.port) = (actor.name.to_string(), port.into());
            }
        }
        let epoch = match proof {
            Proof::Bearer(_) | Proof::Certificate(_) => &self.changes.access,
            Proof::Link(_) => &self.changes.links,
            Proof::Nothing => &self.changes.ports,
        };
        let (_, validity) = self.admissions.get(&about(About::Entry(entry)), epoch).await?;
        let link_expiry = validity.expiry().filter(|_| matches!(proof, Proof::Link(_)));
        Ok(Admission { validity, link_expiry, is_public: matches!(proof, Proof::Nothing) })
    }

    async fn certificate(&self, inquiry: About) -> Result<Valid<Certificate>, Status> {
        let (ruling, validity) = self.certificates.get(&about(inquiry), &self.changes.credentials).await?;
        Ok((Certificate { chain: ruling.chain.clone(), pkcs8: ruling.secret.clone() }, validity))
    }
}

impl Replica {
    fn client(&self) -> EdgeClient<Link> {
        EdgeClient::new(self.link.clone()).max_decoding_message_size(MAX_RULING_BYTES)
    }

    async fn inquire(self: Arc<Self>, inquiry: Inquiry, changes: Arc<Changes>) -> Result<Ruling, Status> {
        let is_credential = matches!(inquiry.about, Some(About::Credential(_)));
        let longest = if is_credential { CREDENTIAL_TIMEOUT } else { INQUIRY_TIMEOUT };
        let call = async {
            let _turn = match inquiry.about {
                Some(About::Entry(_) | About::Viewer(_)) => Some(self.admitting.acquire().await),
                _ => None,
            };
            self.client().inquire(inquiry).await
        };
        let outcome = within(longest, call).await;
        match outcome {
            Ok(ruling) => {
                changes.ruled_by(ruling.replica);
                Ok(ruling)
            }
            // A provider's failure is worded for the actor, and no other replica would do better.
            Err(status) if is_no_answer(&status) && !is_credential => {
                tracing::debug!("the control plane gave no ruling: {status}");
                self.move_on();
                Err(Status::unavailable("the control plane does not answer"))
            }
            Err(status) => Err(status),
        }
    }

    fn move_on(&self) {
        let mut next = self.next_move.lock();
        if *next <= Instant::now() {
            *next = Instant::now() + MOVING_PERIOD;
            self.link.move_on();
        }
    }
}

#[async_trait]
impl Router for Edge {
    async fn route(&self, actor: &ActorKey) -> Result<Route, Status> {
        let mut headers = HeaderMap::new();
        traces::pass_on(&mut headers);
        let request =
            Request::from_parts(MetadataMap::from_headers(headers), Default::default(), actor.to_ref());
        match within(ROUTE_TIMEOUT, self.replica.client().find_route(request)).await {
            Ok(FoundRoute { worker, relay }) => Ok(Route { worker, relay }),
            // The link's own words name the replicas' addresses.
            Err(status) if crate::was_not_sent(&status) => {
                Err(Status::unavailable("the control plane cannot be reached"))
            }
            Err(status) => Err(status),
        }
    }
}

#[async_trait]
impl Warden for Edge {
    /// Public ports are asked about apart, so that no stranger's made-up token is ever remembered.
    async fn admit(&self, proof: Proof<'_>, target: Option<(&ActorKey, u16)>) -> Result<Admission, Status> {
        match self.enter(proof, target).await {
            Err(refusal) if target.is_some() && !matches!(proof, Proof::Nothing) => {
                self.enter(Proof::Nothing, target).await.or(Err(refusal))
            }
            outcome => outcome,
        }
    }
}

#[async_trait]
impl Authority for Edge {
    fn expect(&self, actor: &ActorId) {
        self.rules.renew(&about(About::Rules(actor.into())), &self.changes.rules);
    }

    async fn rules(&self, actor: &ActorId) -> Result<Valid<Vec<EgressRule>>, Status> {
        let (ruling, validity) =
            self.rules.get(&about(About::Rules(actor.into())), &self.changes.rules).await?;
        Ok((ruling.rules.clone(), validity))
    }

    async fn credential(&self, actor: &ActorId, header: &CredentialHeader) -> Result<Valid<Vec<u8>>, Status> {
        let inquiry = CredentialInquiry { actor: Some(actor.into()), header: Some(header.clone()) };
        let found = self.credentials.get(&about(About::Credential(inquiry)), &self.changes.credentials).await;
        found.map(|(ruling, validity)| (ruling.secret.clone(), validity))
    }

    async fn actor_certificate(&self, actor: &ActorId) -> Result<Valid<Certificate>, Status> {
        self.certificate(About::ActorCertificate(actor.into())).await
    }

    async fn host_certificate(&self, host: &str) -> Result<Valid<Certificate>, Status> {
        self.certificate(About::HostCertificate(host.into())).await
    }
}

fn about(about: About) -> Inquiry {
    Inquiry { about: Some(about) }
}

fn shown(proof: Proof<'_>) -> Result<ShownProof, Status> {
    let shown = Some(ShownProof::of(proof)).filter(|it| prost::Message::encoded_len(it) <= MAX_PROOF_BYTES);
    shown.ok_or_else(|| Status::unauthenticated("the credential is longer than 16 KiB"))
}

async fn within<T>(
    longest: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    let reply = timeout(longest, call).await;
    Ok(reply.map_err(|_| Status::unavailable("the control plane does not answer"))??.into_inner())
}
