//! `substrate.ateapi.v1.Control`.

use futures::future::try_join_all;
use hibernal_api::ate::*;
use hibernal_store::Scope;

use super::given;
use crate::errors::{Result, check_guards};
use crate::fleet::show_assignment;
use crate::lifecycle;
use crate::locks::Taker;
use crate::paging::within;

serve! {
    control_server::Control, |control, request, caller|

    create_atespace(CreateAtespaceRequest) -> Atespace {
        control.create_atespace(given(request.atespace)).await
    }
    get_atespace(GetAtespaceRequest) -> Atespace {
        control.addressed(&given(request.atespace)).await
    }
    list_atespaces(ListAtespacesRequest) -> ListAtespacesResponse {
        let (atespaces, next_page_token) = control.page(Scope::All, request.options).await?;
        Ok(ListAtespacesResponse { atespaces, next_page_token })
    }
    delete_atespace(DeleteAtespaceRequest) -> Atespace {
        control.delete_atespace(&caller, given(request.atespace), given(request.options)).await
    }

    create_actor_template(CreateActorTemplateRequest) -> ActorTemplate {
        control.create_template(given(request.actor_template)).await
    }
    get_actor_template(GetActorTemplateRequest) -> ActorTemplate {
        Ok(control.show_template(control.addressed(&given(request.actor_template)).await?))
    }
    list_actor_templates(ListActorTemplatesRequest) -> ListActorTemplatesResponse {
        let (records, next_page_token) = control.page(within(&request.atespace), request.options).await?;
        let actor_templates = records.into_iter().map(|record| control.show_template(record)).collect();
        Ok(ListActorTemplatesResponse { actor_templates, next_page_token })
    }
    delete_actor_template(DeleteActorTemplateRequest) -> ActorTemplate {
        control.delete_template(given(request.actor_template), given(request.options)).await
    }

    create_actor(CreateActorRequest) -> Actor {
        Ok(control.show_actor(control.create_actor(given(request.actor)).await?).await)
    }
    get_actor(GetActorRequest) -> Actor {
        Ok(control.show_actor(control.addressed(&given(request.actor)).await?).await)
    }
    list_actors(ListActorsRequest) -> ListActorsResponse {
        control.list_actors(request).await
    }
    update_actor(UpdateActorRequest) -> Actor {
        Ok(control.show_actor(control.update_actor(given(request.actor)).await?).await)
    }
    delete_actor(DeleteActorRequest) -> Actor {
        let DeleteOptions { uid, version } = given(request.options);
        Ok(control.delete_actor(&given(request.actor), |actor| check_guards(actor, &uid, version)).await?.actor)
    }
    resume_actor(ResumeActorRequest) -> ResumeActorResponse {
        let (_lock, record, resumed) = control.lock_awake(&given(request.actor), Taker::Call).await?;
        Ok(ResumeActorResponse { actor: Some(control.show_actor(record).await), resumed })
    }
    suspend_actor(SuspendActorRequest) -> SuspendActorResponse {
        let record = control.suspend(&given(request.actor), Taker::Call, given(request.options)).await?;
        Ok(SuspendActorResponse { actor: Some(control.show_actor(record).await) })
    }
    revert_actor(RevertActorRequest) -> RevertActorResponse {
        let record = control.revert(&given(request.actor)).await?;
        Ok(RevertActorResponse { actor: Some(control.show_actor(record).await) })
    }

    create_actor_egress_policy(CreateActorEgressPolicyRequest) -> EgressPolicy {
        control.create_egress_policy(given(request.actor), given(request.egress_policy)).await
    }
    get_actor_egress_policy(GetActorEgressPolicyRequest) -> EgressPolicy {
        control.get_attached(&given(request.actor)).await
    }
    update_actor_egress_policy(UpdateActorEgressPolicyRequest) -> EgressPolicy {
        control.update_attached(given(request.actor), given(request.egress_policy), &control.epochs.rules).await
    }
    delete_actor_egress_policy(DeleteActorEgressPolicyRequest) -> EgressPolicy {
        control.delete_attached(&given(request.actor), given(request.options), &control.epochs.rules).await
    }
    mint_actor_jwt(MintActorJwtRequest) -> MintActorJwtResponse {
        let actor = lifecycle::id(&control.addressed(&given(request.actor)).await?)?;
        let (actor_jwt, expiry) = control.mint_jwt(&actor, &request.audiences, request.expiration_seconds)?;
        Ok(MintActorJwtResponse { actor_jwt, expire_time: Some(expiry.into()) })
    }

    create_global_access_policy(CreateGlobalAccessPolicyRequest) -> AccessPolicy {
        control.create_attached(ObjectRef::default(), given(request.access_policy), &control.access.epoch).await
    }
    get_global_access_policy(GetGlobalAccessPolicyRequest) -> AccessPolicy {
        control.get_attached(&ObjectRef::default()).await
    }
    update_global_access_policy(UpdateGlobalAccessPolicyRequest) -> AccessPolicy {
        control.update_attached(ObjectRef::default(), given(request.access_policy), &control.access.epoch).await
    }
    create_atespace_access_policy(CreateAtespaceAccessPolicyRequest) -> AccessPolicy {
        let atespace = given(request.atespace);
        control.referenced::<Atespace>(&atespace).await?;
        control.create_attached(atespace, given(request.access_policy), &control.access.epoch).await
    }
    get_atespace_access_policy(GetAtespaceAccessPolicyRequest) -> AccessPolicy {
        control.get_attached(&given(request.atespace)).await
    }
    update_atespace_access_policy(UpdateAtespaceAccessPolicyRequest) -> AccessPolicy {
        control.update_attached(given(request.atespace), given(request.access_policy), &control.access.epoch).await
    }
    delete_atespace_access_policy(DeleteAtespaceAccessPolicyRequest) -> AccessPolicy {
        control.delete_attached(&given(request.atespace), given(request.options), &control.access.epoch).await
    }

    create_tag(CreateTagRequest) -> Tag {
        let live = request.live.then(|| request.fidelity());
        control.create_tag(given(request.tag), live).await
    }
    get_tag(GetTagRequest) -> Tag {
        control.addressed(&given(request.tag)).await
    }
    list_tags(ListTagsRequest) -> ListTagsResponse {
        let (tags, next_page_token) = control.page(within(&request.atespace), request.options).await?;
        Ok(ListTagsResponse { tags, next_page_token })
    }
    update_tag(UpdateTagRequest) -> Tag {
        control.update_tag(given(request.tag)).await
    }
    delete_tag(DeleteTagRequest) -> Tag {
        control.delete_tag(given(request.tag), given(request.options)).await
    }

    create_worker(CreateWorkerRequest) -> Worker {
        control.create_worker(given(request.worker)).await
    }
    get_worker(GetWorkerRequest) -> Worker {
        control.show_worker(control.addressed(&given(request.worker)).await?).await
    }
    list_workers(ListWorkersRequest) -> ListWorkersResponse {
        let (records, next_page_token) = control.page(Scope::All, request.options).await?;
        let workers = try_join_all(records.into_iter().map(|it| control.show_worker(it))).await?;
        Ok(ListWorkersResponse { workers, next_page_token })
    }
    update_worker(UpdateWorkerRequest) -> Worker {
        control.update_worker(given(request.worker)).await
    }
    delete_worker(DeleteWorkerRequest) -> Worker {
        control.delete_worker(given(request.worker), given(request.options)).await
    }
    drain_worker(DrainWorkerRequest) -> DrainWorkerResponse {
        let worker = control.mark_worker(given(request.worker), WorkerState::Draining).await?;
        Ok(DrainWorkerResponse { worker: Some(worker) })
    }
    mark_worker_available(MarkWorkerAvailableRequest) -> MarkWorkerAvailableResponse {
        let worker = control.mark_worker(given(request.worker), WorkerState::Active).await?;
        Ok(MarkWorkerAvailableResponse { worker: Some(worker) })
    }
    mark_worker_unavailable(MarkWorkerUnavailableRequest) -> MarkWorkerUnavailableResponse {
        let worker = control.mark_worker(given(request.worker), WorkerState::Unavailable).await?;
        Ok(MarkWorkerUnavailableResponse { worker: Some(worker) })
    }
    list_worker_actor_assignments(ListWorkerActorAssignmentsRequest) -> ListWorkerActorAssignmentsResponse {
        let worker = given(request.worker);
        control.addressed::<Worker>(&worker).await?;
        let (actors, next_page_token) = control.page(Scope::Worker(&worker.name), request.options).await?;
        let actor_assignments = actors.into_iter().map(show_assignment).collect();
        Ok(ListWorkerActorAssignmentsResponse { actor_assignments, next_page_token })
    }
}
