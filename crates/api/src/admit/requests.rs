//! The rules for each request.

use tonic::Status;

use super::common::{self, Scope};
use super::{Admit, Preview, template};
use crate::field::{Checked, Field};
use crate::{ate, hibernal};

/// Implements [`Admit`] for each listed request with the rules that follow it.
macro_rules! rules {
    ($($($request:ty),+ => |$message:ident, $preview:pat_param| $body:block)*) => {$($(
        impl Admit for $request {
            fn admit(&mut self, preview: Preview<'_>) -> Result<(), Status> {
                fn check($message: &mut $request, $preview: Preview<'_>) -> Checked $body
                check(self, preview).map_err(|violation| Status::invalid_argument(violation.to_string()))
            }
        }
    )+)*};
}

rules! {
    ate::CreateAtespaceRequest => |request, _| {
        let at = Field::root("atespace");
        common::new_metadata(&at, &mut at.required(request.atespace.as_mut())?.metadata, Scope::Global)
    }
    ate::GetAtespaceRequest => |request, _| {
        common::reference(&Field::root("atespace"), &request.atespace, Scope::Global)
    }
    ate::DeleteAtespaceRequest => |request, _| {
        common::reference(&Field::root("atespace"), &request.atespace, Scope::Global)?;
        common::delete_options(&request.options)
    }

    ate::ListAtespacesRequest, ate::ListWorkersRequest => |request, _| {
        common::list_options(&mut request.options)
    }
    ate::ListActorTemplatesRequest, ate::ListActorsRequest => |request, _| {
        common::optional_label(&Field::root("atespace"), &request.atespace)?;
        common::list_options(&mut request.options)
    }

    ate::CreateActorTemplateRequest => |request, preview| {
        let at = Field::root("actor_template");
        template::admit(&at, at.required(request.actor_template.as_mut())?, preview)
    }
    ate::GetActorTemplateRequest => |request, _| {
        common::reference(&Field::root("actor_template"), &request.actor_template, Scope::Atespace)
    }
    ate::DeleteActorTemplateRequest => |request, _| {
        common::reference(&Field::root("actor_template"), &request.actor_template, Scope::Atespace)?;
        common::delete_options(&request.options)
    }

    ate::CreateActorRequest => |request, _| {
        let at = Field::root("actor");
        let actor = at.required(request.actor.as_mut())?;
        common::new_metadata(&at, &mut actor.metadata, Scope::Atespace)?;
        actor_body(&at, actor)
    }
    ate::UpdateActorRequest => |request, _| {
        let at = Field::root("actor");
        let actor = at.required(request.actor.as_mut())?;
        common::updated_metadata(&at, &actor.metadata, Scope::Atespace)?;
        actor_body(&at, actor)
    }
    ate::GetActorRequest, ate::ResumeActorRequest, ate::RevertActorRequest => |request, _| {
        actor_reference(&request.actor)
    }
    ate::SuspendActorRequest => |request, _| {
        let options = request.options.get_or_insert_default();
        if options.mode == ate::DurabilityMode::Unspecified as i32 {
            options.set_mode(ate::DurabilityMode::Asynchronous);
        }
        actor_reference(&request.actor)
    }
    ate::DeleteActorRequest => |request, _| {
        actor_reference(&request.actor)?;
        common::delete_options(&request.options)
    }

    ate::CreateWorkerRequest => |request, _| {
        let at = Field::root("worker");
        let worker = at.required(request.worker.as_mut())?;
        common::new_metadata(&at, &mut worker.metadata, Scope::Global)?;
        worker_body(&at, worker)
    }
    ate::UpdateWorkerRequest => |request, _| {
        let at = Field::root("worker");
        let worker = at.required(request.worker.as_mut())?;
        common::updated_metadata(&at, &worker.metadata, Scope::Global)?;
        worker_body(&at, worker)
    }
    ate::GetWorkerRequest,
    ate::DrainWorkerRequest,
    ate::MarkWorkerAvailableRequest,
    ate::MarkWorkerUnavailableRequest => |request, _| {
        worker_reference(&request.worker)
    }
    ate::DeleteWorkerRequest => |request, _| {
        worker_reference(&request.worker)?;
        common::delete_options(&request.options)
    }
    ate::ListWorkerActorAssignmentsRequest => |request, _| {
        worker_reference(&request.worker)?;
        common::list_options(&mut request.options)
    }

    hibernal::StreamLogsRequest => |request, _| {
        if request.source == hibernal::LogSource::Unspecified as i32 {
            request.set_source(hibernal::LogSource::Containers);
        }
        actor_reference(&request.actor)?;
        common::optional_label(&Field::root("container"), &request.container)
    }
    hibernal::PullImageRequest => |request, _| {
        common::image(&Field::root("reference"), &request.reference)
    }
}

fn actor_reference(actor: &Option<ate::ObjectRef>) -> Checked {
    common::reference(&Field::root("actor"), actor, Scope::Atespace)
}

fn worker_reference(worker: &Option<ate::ObjectRef>) -> Checked {
    common::reference(&Field::root("worker"), worker, Scope::Global)
}

fn actor_body(at: &Field, actor: &mut ate::Actor) -> Checked {
    actor.status = None;
    common::reference(&at.child("actor_template"), &actor.actor_template, Scope::Atespace)?;
    if actor.source_tag.is_some() {
        common::reference(&at.child("source_tag"), &actor.source_tag, Scope::Atespace)?;
    }
    common::worker_selector(at, &actor.worker_selector)
}

fn worker_body(at: &Field, worker: &mut ate::Worker) -> Checked {
    worker.status = None;
    for (name, value) in [
        ("worker_namespace", &worker.worker_namespace),
        ("worker_pool", &worker.worker_pool),
        ("worker_pod", &worker.worker_pod),
        ("worker_pod_uid", &worker.worker_pod_uid),
        ("node_name", &worker.node_name),
    ] {
        at.child(name).text(value, 253)?;
    }
    at.child("worker_spiffe_id").at_most(&worker.worker_spiffe_id, 2048)?;
    common::labels(&at.child("labels"), &worker.labels, 0..=64)
}
