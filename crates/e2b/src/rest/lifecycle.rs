//! Calls that change a sandbox.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::{Duration, SystemTime};

use hibernal_api::ate::{
    CreateActorEgressPolicyRequest, DeleteActorEgressPolicyRequest, DeleteActorRequest, DeleteOptions,
    EgressPolicy, EgressRule, GetActorEgressPolicyRequest, ResourceMetadata, ResumeActorRequest,
    SuspendActorRequest, SuspendOptions, UpdateActorEgressPolicyRequest,
};
use hibernal_api::hibernal::StatFileRequest;
use hibernal_api::names::ONLY_NAME;
use http::StatusCode;
use serde::Deserialize;
use tokio::time::timeout;
use tonic::Status;

use super::Caller;
use super::info::Size;
use crate::network::Network;
use crate::sandbox::{DEFAULT_TIMEOUT, Sandbox, after, fidelity};
use crate::wire::{self, Response, Unserved};
use hibernal_api::client::{Result, optional, patiently};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    size: Size,
    #[serde(flatten)]
    unserved: Unserved,
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    unserved: Unserved,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<NonZeroU32>,
}

#[derive(Deserialize)]
pub struct NetworkUpdate {
    #[serde(flatten)]
    network: Network,
    #[serde(flatten)]
    unserved: Unserved,
}

impl Caller {
    pub async fn kill(&self, sandbox: &Sandbox) -> Result<Response> {
        let options = Some(DeleteOptions { uid: sandbox.id.uid(), version: 0 });
        let request = DeleteActorRequest { actor: sandbox.reference(), options };
        patiently(async || self.api.control().delete_actor(request.clone()).await).await?;
        self.e2b.door.epoch.end();
        Ok(wire::no_content())
    }

    pub async fn connect(&self, sandbox: &Sandbox, request: Connect) -> Result<Response> {
        request.unserved.refuse()?;
        if request.size.is_given() {
            request.size.check(&self.template_of(sandbox).await?)?;
        }
        let was_paused = sandbox.deadline().is_none();
        // The deadline comes first, so that the actor is never awake without one.
        let extended = self.revise(sandbox, |it| {
            it.run_for_at_least(request.timeout.unwrap_or(DEFAULT_TIMEOUT));
            Ok(())
        });
        extended.await?;
        let resumed = async {
            if was_paused && request.memory == Some(false) && sandbox.has_memory() {
                self.suspend(sandbox, false).await?;
            }
            // Even if it is running: only an editor can make this call, and so be given the tokens.
            self.wake(sandbox).await
        };
        match resumed.await {
            // A deadline would delete it.
            Err(failure) if was_paused => self.put_back(sandbox).await.and(Err(failure)),
            resumed => resumed,
        }?;
        Ok(wire::json(if was_paused { StatusCode::CREATED } else { StatusCode::OK }, &self.handle(sandbox)))
    }

    pub async fn set_timeout(&self, sandbox: &Sandbox, request: Timeout) -> Result<Response> {
        let revised = self.revise(sandbox, |it| {
            it.deadline().ok_or_else(|| Status::not_found(format!("sandbox {} is paused", it.id)))?;
            it.run_until(after(request.timeout));
            Ok(())
        });
        revised.await
    }

    pub async fn pause(&self, sandbox: &Sandbox, request: Pause) -> Result<Response> {
        request.unserved.refuse()?;
        if request.require_healthy_guest == Some(true) && sandbox.deadline().is_some() {
            self.check_guest(sandbox).await?;
        }
        // The deadline goes first, so that traffic is refused and cannot wake it again.
        let before = Cell::new(None);
        let revised = self.revise(sandbox, |it| {
            it.deadline()
                .ok_or_else(|| Status::already_exists(format!("sandbox {} is already paused", it.id)))?;
            before.set(Some(it.clone()));
            it.pause_at(SystemTime::now());
            Ok(())
        });
        let (response, before) = (revised.await?, before.take());
        let before = before.as_ref().unwrap_or(sandbox);
        match self.suspend(before, request.memory.unwrap_or(true)).await {
            Ok(()) => Ok(response),
            Err(failure) => self.put_back(before).await.and(Err(failure)),
        }
    }

    pub async fn set_retention(&self, sandbox: &Sandbox, request: Retention) -> Result<Response> {
        let revised = self.revise(sandbox, |it| {
            it.options.paused_retention_seconds = request.paused_retention_seconds.map(NonZeroU32::get);
            match it.deadline() {
                Some(deadline) => it.run_until(deadline),
                None => it.pause_at(it.end()),
            }
            Ok(())
        });
        revised.await
    }

    pub async fn set_network(&self, sandbox: &Sandbox, request: NetworkUpdate) -> Result<Response> {
        request.unserved.refuse()?;
        let rules = request.network.rules(self.e2b.config.egress, &self.template_of(sandbox).await?)?;
        patiently(async || self.set_egress(sandbox, rules.clone()).await).await?;
        let revised = self.revise(sandbox, |it| {
            it.options.network = request.network.clone();
            Ok(())
        });
        revised.await
    }

    pub async fn wake(&self, sandbox: &Sandbox) -> Result<()> {
        let request = ResumeActorRequest { actor: sandbox.reference() };
        patiently(async || self.api.control().resume_actor(request.clone()).await).await.map(drop)
    }

    async fn suspend(&self, sandbox: &Sandbox, keeps_memory: bool) -> Result<()> {
        let options = Some(SuspendOptions { fidelity: fidelity(keeps_memory).into(), ..Default::default() });
        let request = SuspendActorRequest { actor: sandbox.reference(), options };
        patiently(async || self.api.control().suspend_actor(request.clone()).await).await.map(drop)
    }

    async fn check_guest(&self, sandbox: &Sandbox) -> Result<()> {
        let request = StatFileRequest { actor: sandbox.reference(), path: "/".into(), ..Default::default() };
        let reply = timeout(HEALTH_TIMEOUT, self.api.workspace().stat_file(request)).await;
        reply.map_err(|_| Status::unavailable("the sandbox's guest does not answer"))?.map(drop)
    }

    async fn revise(
        &self,
        sandbox: &Sandbox,
        change: impl Fn(&mut Sandbox) -> Result<()>,
    ) -> Result<Response> {
        sandbox.revise(&self.api, change).await?;
        self.e2b.door.epoch.end();
        Ok(wire::no_content())
    }

    /// Gives it the alarms that it had, after a step that failed.
    async fn put_back(&self, before: &Sandbox) -> Result<Response> {
        let revised = self.revise(before, |it| {
            it.actor.alarms.clone_from(&before.actor.alarms);
            Ok(())
        });
        revised.await
    }

    async fn set_egress(&self, sandbox: &Sandbox, rules: Option<Vec<EgressRule>>) -> Result<()> {
        let (mut control, actor, name) = (self.api.control(), sandbox.reference(), ONLY_NAME.to_owned());
        let old = GetActorEgressPolicyRequest { actor: actor.clone(), name: name.clone() };
        match (optional(control.get_actor_egress_policy(old).await)?, rules) {
            (None, None) => Ok(()),
            (Some(_), None) => {
                let request = DeleteActorEgressPolicyRequest { actor, name, options: None };
                control.delete_actor_egress_policy(request).await.map(drop)
            }
            (Some(old), Some(rules)) => {
                let egress_policy = Some(EgressPolicy { rules, ..old });
                control
                    .update_actor_egress_policy(UpdateActorEgressPolicyRequest { actor, egress_policy })
                    .await
                    .map(drop)
            }
            (None, Some(rules)) => {
                let metadata =
                    Some(ResourceMetadata { atespace: self.atespace.clone(), name, ..Default::default() });
                let egress_policy = Some(EgressPolicy { metadata, rules });
                control
                    .create_actor_egress_policy(CreateActorEgressPolicyRequest { actor, egress_policy })
                    .await
                    .map(drop)
            }
        }
    }
}
