//! API calls as the verbs want them: whole lists, retries, and errors that say what was tried.

mod additions;
mod credentials;
mod policies;
mod tags;

use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_api::ate::{self, Actor, ActorTemplate, Atespace, ObjectRef, ResourceMetadata, Worker};
use hibernal_api::names::Label;
pub use policies::Write;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::Connection;

/// How long to wait for another operation on the same resource to finish.
const RETRY_BUDGET: Duration = Duration::from_secs(60);
/// Most operations take a few milliseconds, so the pause starts short and doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl Connection {
    pub async fn create_atespace(&self, name: &Label) -> Result<Atespace> {
        let atespace = Some(Atespace { metadata: metadata(&global(name)), ..Default::default() });
        let reply = self.control().create_atespace(ate::CreateAtespaceRequest { atespace }).await;
        Ok(reply.with_context(|| format!("cannot create atespace {name}"))?.into_inner())
    }

    /// Says whether it had to be made.
    pub async fn ensure_atespace(&self, name: &Label) -> Result<bool> {
        // Asked first, since a user may have an atespace and no right to create one.
        Ok(unless(Code::NotFound, self.atespace(name).await)?.is_none()
            && unless(Code::AlreadyExists, self.create_atespace(name).await)?.is_some())
    }

    /// The one that was made for the user at sign-in, or else `default`.
    pub async fn own_atespace(&self) -> Result<Label> {
        let own = self.sign_in().await?.atespace;
        Ok(if own.is_empty() { "default" } else { &own }.parse()?)
    }

    pub async fn atespace(&self, name: &Label) -> Result<Atespace> {
        let reply =
            self.control().get_atespace(ate::GetAtespaceRequest { atespace: Some(global(name)) }).await;
        Ok(reply.with_context(|| format!("cannot get atespace {name}"))?.into_inner())
    }

    pub async fn atespaces(&self) -> Result<Vec<Atespace>> {
        all_pages("atespaces", async |options| {
            let page =
                self.control().list_atespaces(ate::ListAtespacesRequest { options }).await?.into_inner();
            Ok((page.atespaces, page.next_page_token))
        })
        .await
    }

    pub async fn delete_atespace(&self, name: &Label) -> Result<Atespace> {
        let request = ate::DeleteAtespaceRequest { atespace: Some(global(name)), options: None };
        let reply = self.control().delete_atespace(request).await;
        Ok(reply.with_context(|| format!("cannot delete atespace {name}"))?.into_inner())
    }

    /// The caller knows best where the template came from, so it adds the context.
    pub async fn create_template(&self, template: ActorTemplate) -> Result<ActorTemplate> {
        let request = ate::CreateActorTemplateRequest { actor_template: Some(template) };
        Ok(self.control().create_actor_template(request).await?.into_inner())
    }

    pub async fn template(&self, template: &ObjectRef) -> Result<ActorTemplate> {
        let request = ate::GetActorTemplateRequest { actor_template: Some(template.clone()) };
        let reply = self.control().get_actor_template(request).await;
        Ok(reply.with_context(|| cannot("get template", template))?.into_inner())
    }

    pub async fn templates(&self, atespace: &str) -> Result<Vec<ActorTemplate>> {
        all_pages("templates", async |options| {
            let request = ate::ListActorTemplatesRequest { atespace: atespace.into(), options };
            let page = self.control().list_actor_templates(request).await?.into_inner();
            Ok((page.actor_templates, page.next_page_token))
        })
        .await
    }

    pub async fn delete_template(&self, template: &ObjectRef) -> Result<ActorTemplate> {
        let request =
            ate::DeleteActorTemplateRequest { actor_template: Some(template.clone()), options: None };
        let reply =
            retry_aborted(async || Ok(self.control().delete_actor_template(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("delete template", template))?.into_inner())
    }

    pub async fn create_actor(&self, actor: &ObjectRef, template: ObjectRef) -> Result<Actor> {
        self.create_actor_with(actor, Actor { actor_template: Some(template), ..Default::default() }).await
    }

    pub async fn create_actor_with(&self, actor: &ObjectRef, settings: Actor) -> Result<Actor> {
        let new = Actor { metadata: metadata(actor), ..settings };
        let reply = self.control().create_actor(ate::CreateActorRequest { actor: Some(new) }).await;
        Ok(reply.with_context(|| cannot("create actor", actor))?.into_inner())
    }

    pub async fn actor(&self, actor: &ObjectRef) -> Result<Actor> {
        let reply = self.control().get_actor(ate::GetActorRequest { actor: Some(actor.clone()) }).await;
        Ok(reply.with_context(|| cannot("get actor", actor))?.into_inner())
    }

    pub async fn actors(&self, atespace: &str) -> Result<Vec<Actor>> {
        self.selected_actors(atespace, None).await
    }

    pub async fn selected_actors(
        &self,
        atespace: &str,
        selector: Option<ate::Selector>,
    ) -> Result<Vec<Actor>> {
        all_pages("actors", async |options| {
            let (atespace, selector) = (atespace.into(), selector.clone());
            let request = ate::ListActorsRequest { atespace, options, selector, uid: String::new() };
            let page = self.control().list_actors(request).await?.into_inner();
            Ok((page.actors, page.next_page_token))
        })
        .await
    }

    /// Reads, changes and writes back, starting over if someone else wrote in between.
    pub async fn update_actor(&self, actor: &ObjectRef, change: impl Fn(&mut Actor)) -> Result<Actor> {
        retry_aborted(async || {
            let mut changed = self.actor(actor).await?;
            change(&mut changed);
            changed.status = None;
            let reply = self.control().update_actor(ate::UpdateActorRequest { actor: Some(changed) }).await;
            Ok(reply.with_context(|| cannot("update actor", actor))?.into_inner())
        })
        .await
    }

    pub async fn resume(&self, actor: &ObjectRef) -> Result<Actor> {
        let request = ate::ResumeActorRequest { actor: Some(actor.clone()) };
        let reply = retry_aborted(async || Ok(self.control().resume_actor(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("resume actor", actor))?.into_inner().actor.unwrap_or_default())
    }

    pub async fn suspend(&self, actor: &ObjectRef, options: ate::SuspendOptions) -> Result<Actor> {
        let request = ate::SuspendActorRequest { actor: Some(actor.clone()), options: Some(options) };
        let reply = retry_aborted(async || Ok(self.control().suspend_actor(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("suspend actor", actor))?.into_inner().actor.unwrap_or_default())
    }

    pub async fn revert(&self, actor: &ObjectRef) -> Result<Actor> {
        let request = ate::RevertActorRequest { actor: Some(actor.clone()) };
        let reply = retry_aborted(async || Ok(self.control().revert_actor(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("revert actor", actor))?.into_inner().actor.unwrap_or_default())
    }

    pub async fn delete_actor(&self, actor: &ObjectRef) -> Result<Actor> {
        let request = ate::DeleteActorRequest { actor: Some(actor.clone()), options: None };
        let reply = retry_aborted(async || Ok(self.control().delete_actor(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("delete actor", actor))?.into_inner())
    }

    pub async fn worker(&self, name: &Label) -> Result<Worker> {
        let reply = self.control().get_worker(ate::GetWorkerRequest { worker: Some(global(name)) }).await;
        Ok(reply.with_context(|| format!("cannot get worker {name}"))?.into_inner())
    }

    pub async fn drain_worker(&self, name: &Label) -> Result<Worker> {
        let request = ate::DrainWorkerRequest { worker: Some(global(name)) };
        let reply = retry_aborted(async || Ok(self.control().drain_worker(request.clone()).await?)).await;
        Ok(reply
            .with_context(|| format!("cannot drain worker {name}"))?
            .into_inner()
            .worker
            .unwrap_or_default())
    }

    pub async fn delete_worker(&self, name: &Label) -> Result<Worker> {
        let request = ate::DeleteWorkerRequest { worker: Some(global(name)), options: None };
        let reply = retry_aborted(async || Ok(self.control().delete_worker(request.clone()).await?)).await;
        Ok(reply.with_context(|| format!("cannot delete worker {name}"))?.into_inner())
    }

    pub async fn workers(&self) -> Result<Vec<Worker>> {
        all_pages("workers", async |options| {
            let page = self.control().list_workers(ate::ListWorkersRequest { options }).await?.into_inner();
            Ok((page.workers, page.next_page_token))
        })
        .await
    }
}

/// The gRPC code behind an error, if a call caused it.
pub fn code(error: &anyhow::Error) -> Option<Code> {
    error.downcast_ref::<Status>().map(Status::code)
}

/// Turns one expected failure into `None`.
pub fn unless<T>(expected: Code, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if code(&error) == Some(expected) => Ok(None),
        other => other.map(Some),
    }
}

pub fn metadata(reference: &ObjectRef) -> Option<ResourceMetadata> {
    let ObjectRef { atespace, name } = reference.clone();
    Some(ResourceMetadata { atespace, name, ..Default::default() })
}

pub fn reference(metadata: &Option<ResourceMetadata>) -> ObjectRef {
    let ResourceMetadata { atespace, name, .. } = metadata.clone().unwrap_or_default();
    ObjectRef { atespace, name }
}

/// `atespace/name`
pub fn path(reference: &ObjectRef) -> String {
    format!("{}/{}", reference.atespace, reference.name)
}

pub fn global(name: &Label) -> ObjectRef {
    ObjectRef { atespace: String::new(), name: name.to_string() }
}

fn cannot(action: &str, object: &ObjectRef) -> String {
    format!("cannot {action} {}", path(object))
}

async fn retry_aborted<T>(call: impl AsyncFn() -> Result<T>) -> Result<T> {
    let (deadline, mut pause) = (Instant::now() + RETRY_BUDGET, FIRST_PAUSE);
    loop {
        match call().await {
            Err(error) if code(&error) == Some(Code::Aborted) && Instant::now() < deadline => {
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            result => return result,
        }
    }
}

pub async fn all_pages<T>(
    what: &str,
    page: impl AsyncFn(Option<ate::ListOptions>) -> Result<(Vec<T>, String), Status>,
) -> Result<Vec<T>> {
    let mut all = Vec::new();
    let mut page_token = String::new();
    loop {
        let options = Some(ate::ListOptions { page_size: 0, page_token });
        let (items, next) = page(options).await.with_context(|| format!("cannot list {what}"))?;
        all.extend(items);
        if next.is_empty() {
            return Ok(all);
        }
        page_token = next;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn only_an_empty_token_ends_a_list() {
        let all = all_pages("numbers", async |options| {
            Ok(match options.unwrap().page_token.as_str() {
                "" => (vec![1, 2], "empty".into()),
                "empty" => (vec![], "last".into()),
                _ => (vec![3], String::new()),
            })
        });
        assert_eq!(all.await.unwrap(), [1, 2, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn aborted_calls_are_retried_within_the_budget() {
        let calls = Cell::new(0);
        let started = Instant::now();
        let result = retry_aborted::<()>(async || {
            calls.set(calls.get() + 1);
            Err(if calls.get() < 3 { Status::aborted("busy") } else { Status::not_found("gone") }.into())
        });
        assert_eq!((code(&result.await.unwrap_err()), calls.get()), (Some(Code::NotFound), 3));

        let result = retry_aborted::<()>(async || Err(Status::aborted("busy")).context("still")).await;
        assert_eq!(code(&result.unwrap_err()), Some(Code::Aborted));
        assert!(started.elapsed() >= RETRY_BUDGET);
    }
}
