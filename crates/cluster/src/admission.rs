//! The control plane's door for members: it gives out certificates, and turns away the expelled.

use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use hibernal_api::ate::Worker;
use hibernal_api::cluster::{Application, PodAccount, Roll, TokenReviewer};
use hibernal_api::egress::is_host_name;
use hibernal_api::hibernal::Member;
use rcgen::{CertificateSigningRequestParams, PKCS_ECDSA_P256_SHA256, PublicKey, PublicKeyData};
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};

use crate::authority::of_member;
use crate::link::FOR_USER;
use crate::listener::call;
use crate::proto::members_server::{self, MembersServer};
use crate::proto::{JoinRequest, JoinResponse};
use crate::{Authority, Door, Identity, Peer, Role};

const PACKAGE: &str = "/hibernal.cluster.v1.";
/// Anyone may send these.
const MAX_JOIN_BYTES: usize = 64 << 10;
const P256_POINT_BYTES: usize = 65;
const MOST_SERVER_NAMES: usize = 100;

pub struct Admission {
    pub authority: Arc<Authority>,
    pub roll: Arc<dyn Roll>,
    pub lifetime: Duration,
    /// In every gateway's certificate, besides those that it asks for.
    pub gateway_names: Vec<String>,
    /// What clients check for the API and the like, which no member may pass for.
    pub reserved_names: Vec<String>,
    pub reviewer: Option<Arc<dyn TokenReviewer>>,
    /// Whose Pods may join, and as what.
    pub accounts: Vec<(Role, Account)>,
}

/// NAMESPACE/NAME, where the namespace may be `*`.
#[derive(Clone, Debug)]
pub struct Account {
    namespace: String,
    name: String,
}

impl FromStr for Account {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = hibernal_api::names::is_subdomain;
        match text.trim().split_once('/') {
            Some((namespace, name)) if (namespace == "*" || is_name(namespace)) && is_name(name) => {
                Ok(Self { namespace: namespace.into(), name: name.into() })
            }
            _ => Err("write it as NAMESPACE/NAME, or as */NAME for every namespace"),
        }
    }
}

impl Account {
    fn runs(&self, pod: &PodAccount) -> bool {
        self.name == pod.account && (self.namespace == "*" || self.namespace == pod.namespace)
    }
}

impl Admission {
    /// `routes` are the members' services. Any other call is answered as at the door for `users`.
    pub fn door(self, identity: &Identity, routes: Routes, users: Door) -> Door {
        let roll = self.roll.clone();
        let routes = routes.add_service(MembersServer::new(self).max_decoding_message_size(MAX_JOIN_BYTES));
        let routes = routes.prepare();
        Door::new(
            identity.server_config_with(&[Role::Node, Role::Gateway], false),
            move |mut request, caller| {
                let (roll, routes, users, mut caller) =
                    (roll.clone(), routes.clone(), users.clone(), caller.clone());
                let answer = async move {
                    if let Some(pass) = &caller.pass {
                        match roll.member(pass.peer.role.joining(), &pass.peer.name, &pass.uid).await {
                            Ok(member) => drop(request.extensions_mut().insert(member)),
                            Err(refusal) => return refusal.into_http(),
                        }
                    }
                    if request.headers().contains_key(FOR_USER) {
                        caller.certified = None;
                        (users.answer)(request, &caller).await
                    } else if request.uri().path().starts_with(PACKAGE) {
                        request.extensions_mut().insert(caller.address);
                        call(&routes, request).await
                    } else {
                        (users.answer)(request, &caller).await
                    }
                };
                answer.boxed()
            },
        )
    }

    async fn review(&self, role: Role, token: &str) -> Result<PodAccount, Status> {
        let unable = || Status::failed_precondition("service accounts need `hibernal control --kubernetes`");
        let pod = self.reviewer.as_ref().ok_or_else(unable)?.review(token).await?;
        if self.accounts.iter().any(|(allowed, account)| *allowed == role && account.runs(&pod)) {
            return Ok(pod);
        }
        let (PodAccount { namespace, account, .. }, role) = (pod, role.name());
        Err(Status::permission_denied(format!(
            "service account {namespace}/{account} may not join as a {role}; list it in --{role}-account"
        )))
    }

    fn server_names(
        &self,
        role: Role,
        mut asked: Vec<String>,
        from: Option<SocketAddr>,
    ) -> Result<Vec<String>, Status> {
        let reserved = |name: &String| self.reserved_names.iter().find(|it| covers(name, it));
        let from = from.map(|it| it.ip().to_canonical().to_string()).filter(|it| reserved(it).is_none());
        if role != Role::Gateway {
            // For whoever scrapes its metrics.
            return Ok(from.into_iter().collect());
        }
        let is_address = |name: &String| name.parse::<std::net::IpAddr>().is_ok();
        // It asks for the address that it listens on, which it may share with control.
        asked.retain(|name| !is_address(name) || reserved(name).is_none());
        let is_fit = |name: &&String| {
            is_address(name) || is_host_name(&name.trim_start_matches("*.").to_ascii_lowercase())
        };
        if let Some(unfit) = asked.iter().find(|name| !is_fit(name)) {
            return Err(Status::invalid_argument(format!("--tls-name {unfit:?} is no host name or address")));
        } else if let Some(name) = asked.iter().find_map(reserved) {
            return Err(Status::permission_denied(format!(
                "no gateway may have the name {name}, which is the control plane's"
            )));
        } else if asked.len() > MOST_SERVER_NAMES {
            return Err(Status::invalid_argument(format!("a gateway can have {MOST_SERVER_NAMES} names")));
        }
        let mut names = [asked, self.gateway_names.clone()].concat();
        names.extend(from);
        names.sort();
        names.dedup();
        Ok(names)
    }
}

#[async_trait]
impl members_server::Members for Admission {
    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>, Status> {
        let from = request.extensions().get().copied();
        let request = request.into_inner();
        let role = [Role::Node, Role::Gateway].into_iter().find(|role| role.joining() == request.role());
        let role = role.ok_or_else(|| Status::invalid_argument("role: is required"))?;
        // Parsing checks that it is signed with the key that it holds.
        let signed = CertificateSigningRequestParams::from_der(&request.signing_request[..].into()).ok();
        let key = signed.map(|it| it.public_key).filter(is_p256);
        let key = key.ok_or_else(|| Status::invalid_argument("signing_request: must be for a P-256 key"))?;
        let names = self.server_names(role, request.server_names, from)?;
        let (pod, unreviewed) = match request.service_account_token.as_str() {
            "" => (None, None),
            token => match self.review(role, token).await {
                Ok(pod) => (Some(pod), None),
                // A member can renew while Kubernetes is down.
                Err(down) if down.code() == Code::Unavailable => (None, Some(down)),
                Err(refusal) => return Err(refusal),
            },
        };
        let peer = Peer { role, name: pod.as_ref().map_or(request.name, PodAccount::member_name) };
        let application = Application {
            role: role.joining(),
            name: peer.name.clone(),
            key: key.der_bytes().into(),
            endorsement: (request.signing_request, request.endorsement),
            join_token: request.join_token,
            pod,
        };
        let member = self.roll.enrol(application).await.map_err(|refusal| unreviewed.unwrap_or(refusal))?;
        let certificate = of_member(&peer, &member.metadata.unwrap_or_default().uid, names, self.lifetime)
            .and_then(|params| self.authority.sign(params, &key))
            .map_err(|error| Status::internal(format!("cannot make a certificate: {error}")))?;
        Ok(Response::new(JoinResponse { certificate, lifetime: self.lifetime.try_into().ok() }))
    }
}

/// The algorithm alone is only that of the request's signature.
fn is_p256(key: &PublicKey) -> bool {
    key.algorithm() == &PKCS_ECDSA_P256_SHA256 && key.der_bytes().len() == P256_POINT_BYTES
}

fn covers(pattern: &str, host: &str) -> bool {
    let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
    wildcard.as_deref().into_iter().chain([host]).any(|name| name.eq_ignore_ascii_case(pattern))
}

/// A node that joined with a service account's token is that token's Pod, and no other. Any other is none.
pub(crate) fn bind_to_pod(worker: &mut Worker, member: Option<Member>) -> Result<(), Status> {
    let Some(member) = member.filter(|member| !member.pod.is_empty()) else {
        let refusal = || Status::permission_denied("--worker-pod-uid needs its service account's token");
        return worker.worker_pod_uid.is_empty().then_some(()).ok_or_else(refusal);
    };
    for (flag, claimed, proved) in [
        ("--worker-namespace", &mut worker.worker_namespace, member.pod_namespace),
        ("--worker-pod", &mut worker.worker_pod, member.pod),
        ("--worker-pod-uid", &mut worker.worker_pod_uid, member.pod_uid),
    ] {
        if !claimed.is_empty() && *claimed != proved {
            return Err(Status::permission_denied(format!(
                "{flag} must be {proved}, as its service account's token says"
            )));
        }
        *claimed = proved;
    }
    Ok(())
}
