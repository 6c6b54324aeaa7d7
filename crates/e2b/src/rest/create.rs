//! New sandboxes: from a template, a snapshot or another sandbox.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use futures::future::join_all;
use hibernal_api::ate::{
    Actor, ActorTemplate, EgressPolicyTemplate, GetActorTemplateRequest, ListActorTemplatesRequest,
    ListOptions, ObjectRef, ResourceMetadata,
};
use hibernal_api::hibernal::{self, ForkActorRequest, LaunchActorRequest};
use hibernal_api::names::Label;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;
use uuid::Uuid;

use super::Caller;
use super::info::Size;
use super::snapshots::bare;
use crate::network::Network;
use crate::sandbox::{DEFAULT_TIMEOUT, Options, Sandbox, after, labels};
use crate::wire::{self, Response, Unserved};
use hibernal_api::client::{Result, optional, patiently};

const FORK_TIMEOUT: u32 = 15;
/// As in the SDKs.
const MOST_FORKS: u32 = 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template_id: String,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<NonZeroU32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<NetworkOptions>,
    /// Older SDKs ask for the token that every sandbox here has.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(flatten)]
    size: Size,
    #[serde(flatten)]
    unserved: Unserved,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NetworkOptions {
    allow_public_traffic: Option<bool>,
    #[serde(flatten)]
    egress: Network,
    #[serde(flatten)]
    unserved: Unserved,
}

#[derive(Deserialize)]
pub struct Fork {
    count: Option<u32>,
    timeout: Option<u32>,
    #[serde(flatten)]
    unserved: Unserved,
}

impl Create {
    fn options(self, may_be_public: bool) -> Result<Options> {
        let network = self.network.unwrap_or_default();
        self.unserved.refuse().and(network.unserved.refuse())?;
        let options = Options {
            template: self.template_id,
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            metadata: self.metadata.unwrap_or_default(),
            env_vars: self.env_vars.unwrap_or_default(),
            auto_pause: self.auto_pause.unwrap_or(false),
            auto_pause_memory: self.auto_pause_memory.unwrap_or(true),
            auto_resume: self.auto_resume.is_some_and(|it| it.enabled),
            paused_retention_seconds: self.paused_retention_seconds.map(NonZeroU32::get),
            public_ports: network.allow_public_traffic.unwrap_or(may_be_public),
            network: Network { allow_internet_access: self.allow_internet_access, ..network.egress },
        };
        let is_unfit = |(name, value): (&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        Err(Status::invalid_argument(if options.public_ports && !may_be_public {
            "allowPublicTraffic needs a server that was started with `--e2b-public-ports`"
        } else if options.auto_resume && !options.auto_pause_memory {
            "autoResume needs autoPauseMemory"
        } else if options.env_vars.iter().any(is_unfit) {
            "envVars: a name is empty or has '=', or a name or value has NUL"
        } else {
            return Ok(options);
        }))
    }
}

impl Caller {
    pub async fn create(&self, request: Create, idempotency_key: Option<&str>) -> Result<Response> {
        let (size, options) = (request.size, request.options(self.e2b.config.public_ports)?);
        let (template, source_tag) = self.origin(&options.template).await?;
        size.check(&template)?;
        let rules = options.network.rules(self.e2b.config.egress, &template)?;
        let actor = Actor {
            metadata: Some(ResourceMetadata { atespace: self.atespace.clone(), ..Default::default() }),
            actor_template: template.metadata.map(|it| ObjectRef { atespace: it.atespace, name: it.name }),
            source_tag,
            labels: labels(),
            annotations: options.annotations(),
            alarms: options.alarms(after(options.timeout)),
            ..Default::default()
        };
        let request = LaunchActorRequest {
            actor: Some(actor),
            egress_policy: rules.map(|rules| EgressPolicyTemplate { rules }),
            idempotency_key: idempotency_key.unwrap_or_default().into(),
            image: None,
        };
        let actor = patiently(async || self.api.hibernal().launch_actor(request.clone()).await).await?;
        Ok(wire::json(StatusCode::CREATED, &self.handle(&Sandbox::new(actor.into_inner())?)))
    }

    pub async fn fork(&self, source: &Sandbox, request: Fork) -> Result<Response> {
        request.unserved.refuse()?;
        let count = request.count.unwrap_or(1);
        if !(1..=MOST_FORKS).contains(&count) {
            return Err(Status::invalid_argument(format!("count must be from 1 to {MOST_FORKS}")));
        }
        let clone = |_| hibernal::Clone {
            name: format!("e2b-{}", Uuid::new_v4().simple()),
            alarms: source.options.alarms(after(request.timeout.unwrap_or(FORK_TIMEOUT))),
            ..Default::default()
        };
        let forked = patiently(async || {
            let clones = (0..count).map(clone).collect();
            self.api
                .hibernal()
                .fork_actor(ForkActorRequest { actor: source.reference(), clones, names: vec![] })
                .await
        });
        let start = async |actor| match self.start_fork(actor).await {
            Ok(handle) => json!({"sandbox": handle}),
            Err(status) => json!({"error": wire::error_body(wire::http_status(&status), &status)}),
        };
        let results = join_all(forked.await?.into_inner().actors.into_iter().map(start)).await;
        Ok(wire::json(StatusCode::CREATED, &results))
    }

    async fn start_fork(&self, actor: Actor) -> Result<Value> {
        let fork = Sandbox::new(actor)?;
        if let Err(failure) = self.wake(&fork).await {
            // Its id is never told. If this fails too, its deadline deals with it.
            let _ = self.kill(&fork).await;
            return Err(failure);
        }
        Ok(self.handle(&fork))
    }

    pub fn named(&self, name: &str) -> ObjectRef {
        ObjectRef { atespace: self.atespace.clone(), name: name.into() }
    }

    pub async fn template(&self, name: &str) -> Result<Option<ActorTemplate>> {
        if name.parse::<Label>().is_err() {
            return Ok(None);
        }
        let request = GetActorTemplateRequest { actor_template: Some(self.named(name)) };
        optional(self.api.control().get_actor_template(request).await)
    }

    /// The template that an id stands for, and the tag if it is a snapshot's.
    async fn origin(&self, id: &str) -> Result<(ActorTemplate, Option<ObjectRef>)> {
        if let Some(template) = self.template(bare(id)).await? {
            return Ok((template, None));
        }
        let Some(snapshot) = self.snapshots_named(id).await?.pop() else {
            let (name, atespace) = (bare(id), &self.atespace);
            return Err(Status::not_found(format!(
                "atespace {atespace} has no template or snapshot {id:?}; make one with \
                 `hibernal create e2b-template IMAGE --name {name} -a {atespace}`"
            )));
        };
        Ok((self.template_with_uid(&snapshot.template_uid).await?, Some(self.named(&snapshot.tag))))
    }

    async fn template_with_uid(&self, uid: &str) -> Result<ActorTemplate> {
        let mut options = ListOptions::default();
        loop {
            let request =
                ListActorTemplatesRequest { atespace: self.atespace.clone(), options: Some(options) };
            let page = self.api.control().list_actor_templates(request).await?.into_inner();
            let has_uid = |it: &ActorTemplate| it.metadata.as_ref().is_some_and(|it| it.uid == uid);
            if let Some(template) = page.actor_templates.into_iter().find(has_uid) {
                return Ok(template);
            } else if page.next_page_token.is_empty() {
                return Err(Status::failed_precondition("the snapshot's template has been deleted"));
            }
            options = ListOptions { page_token: page.next_page_token, page_size: 0 };
        }
    }
}
