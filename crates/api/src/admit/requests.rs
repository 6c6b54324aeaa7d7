//! The rules for requests about actors and what they are made from.

use std::time::Duration;

use super::common::{self, Scope};
use super::{actor, policy, rules, template};
use crate::field::{Checked, Field};
use crate::{ate, hibernal, pre_v1};

const MAX_CLONES: usize = 1000;
const LONGEST_HOLD: Duration = Duration::from_secs(24 * 3600);

rules! {
    ate::CreateAtespaceRequest => |request, _| {
        let at = Field::root("atespace");
        let atespace = at.required(request.atespace.as_mut())?;
        atespace.made_for.clear();
        super::access::quota(&at.child("quota"), atespace.quota)?;
        common::new_metadata(&at, &mut atespace.metadata, Scope::Global)
    }
    ate::GetAtespaceRequest, hibernal::GetQuotaRequest => |request, _| {
        common::reference(&Field::root("atespace"), &request.atespace, Scope::Global)
    }
    ate::DeleteAtespaceRequest => |request, _| {
        common::reference(&Field::root("atespace"), &request.atespace, Scope::Global)?;
        common::delete_options(&request.options)
    }

    ate::ListAtespacesRequest, ate::ListWorkersRequest, hibernal::ListTokensRequest => |request, _| {
        common::list_options(&mut request.options)
    }
    ate::ListActorsRequest => |request, _| {
        common::optional_label(&Field::root("atespace"), &request.atespace)?;
        actor::selector(&request.selector, 0)?;
        if !request.uid.is_empty() {
            common::uid(&Field::root("uid"), &request.uid)?;
        }
        common::list_options(&mut request.options)
    }
    ate::ListActorTemplatesRequest, ate::ListTagsRequest, hibernal::ListSecretsRequest => |request, _| {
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

    ate::CreateActorRequest => |request, preview| {
        let at = Field::root("actor");
        let actor = at.required(request.actor.as_mut())?;
        common::new_metadata(&at, &mut actor.metadata, Scope::Atespace)?;
        actor::body(&at, actor).map(|()| preview.pass_on(actor))
    }
    ate::UpdateActorRequest => |request, _| {
        let at = Field::root("actor");
        let actor = at.required(request.actor.as_mut())?;
        common::updated_metadata(&at, &actor.metadata, Scope::Atespace)?;
        actor::body(&at, actor)
    }
    ate::GetActorRequest, ate::ResumeActorRequest, ate::RevertActorRequest, pre_v1::SuspendActorRequest, pre_v1::DeleteActorRequest => |request, _| {
        actor_reference(&request.actor)
    }
    ate::SuspendActorRequest => |request, _| {
        default_mode(&mut request.options.get_or_insert_default().mode);
        actor_reference(&request.actor)
    }
    ate::DeleteActorRequest => |request, _| {
        actor_reference(&request.actor)?;
        common::delete_options(&request.options)
    }

    ate::CreateTagRequest => |request, _| {
        let at = Field::root("tag");
        let tag = at.required(request.tag.as_mut())?;
        common::new_metadata(&at, &mut tag.metadata, Scope::Atespace)?;
        Field::root("fidelity").ensure(request.live || request.fidelity == 0, "needs `live`")?;
        tag_body(&at, tag)
    }
    ate::UpdateTagRequest => |request, _| {
        let at = Field::root("tag");
        let tag = at.required(request.tag.as_mut())?;
        common::updated_metadata(&at, &tag.metadata, Scope::Atespace)?;
        tag_body(&at, tag)
    }
    ate::GetTagRequest => |request, _| {
        common::reference(&Field::root("tag"), &request.tag, Scope::Atespace)
    }
    ate::DeleteTagRequest => |request, _| {
        common::reference(&Field::root("tag"), &request.tag, Scope::Atespace)?;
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
        Field::root("tail").ensure((0..=100_000).contains(&request.tail()), "must be from 0 to 100000")?;
        common::optional_label(&Field::root("container"), &request.container)
    }
    hibernal::PullImageRequest => |request, _| {
        common::image(&Field::root("reference"), &request.reference)
    }

    hibernal::CheckpointActorRequest => |request, _| {
        default_mode(&mut request.mode);
        actor_reference(&request.actor)
    }
    hibernal::RollBackActorRequest => |request, _| {
        actor_reference(&request.actor)?;
        Field::root("generation").ensure(request.generation > 0, "must be above 0; use one from status.snapshots")
    }
    hibernal::ForkActorRequest => |request, _| {
        actor_reference(&request.actor)?;
        let (names, clones) = (Field::root("names"), Field::root("clones"));
        names.count(request.names.len() + request.clones.len(), 1..=MAX_CLONES)?;
        names.each(&request.names, 0..=MAX_CLONES, |at, name| common::label(at, name))?;
        names.distinct("", &request.names)?;
        for (index, clone) in request.clones.iter_mut().enumerate() {
            let at = clones.index(index);
            common::label(&at.child("name"), &clone.name)?;
            actor::own_data(&at, &clone.labels, &clone.parameters, &clone.annotations)?;
            actor::alarms(&at, &mut clone.alarms)?;
        }
        // The handler sees only `clones`.
        request.clones.splice(..0, request.names.drain(..).map(|name| hibernal::Clone { name, ..Default::default() }));
        clones.distinct("name", request.clones.iter().map(|clone| &clone.name))
    }
    hibernal::DemoteActorRequest => |request, _| {
        use ate::Tier::{Frozen, Local, Packed, Remote};
        actor_reference(&request.actor)?;
        Field::root("tier").ensure(
            matches!(request.tier(), Frozen | Local | Packed | Remote),
            "use TIER_FROZEN, TIER_LOCAL, TIER_PACKED or TIER_REMOTE",
        )
    }
    hibernal::HoldActorRequest => |request, _| {
        actor_reference(&request.actor)?;
        common::label(&Field::root("name"), &request.name)?;
        let duration = *request.duration.get_or_insert_default();
        policy::duration(&Field::root("duration"), duration, Duration::from_millis(1)..=LONGEST_HOLD)
    }
    hibernal::PreviewTemplateChangeRequest => |request, _| {
        actor_reference(&request.actor)?;
        common::reference(&Field::root("actor_template"), &request.actor_template, Scope::Atespace)
    }

    hibernal::RotateSnapshotKeyRequest,
    hibernal::ListRuntimesRequest,
    hibernal::CheckStorageRequest,
    hibernal::SignInRequest,
    hibernal::ListSigningKeysRequest,
    hibernal::ImportImageRequest => |_request, _| {
        Ok(())
    }
    hibernal::RetireRuntimeRequest => |request, _| {
        let at = Field::root("name");
        at.text(&request.name, 128)?;
        let digest = ["runsc-", "microvm-", "guest-"].iter().find_map(|kind| request.name.strip_prefix(kind));
        at.ensure(
            digest.is_some_and(|digest| !digest.is_empty() && digest.bytes().all(|byte| byte.is_ascii_hexdigit())),
            "is not runsc-DIGEST, microvm-DIGEST or guest-DIGEST; `hibernal get runtimes` lists the names",
        )
    }
}

fn default_mode(mode: &mut i32) {
    if *mode == ate::DurabilityMode::Unspecified as i32 {
        *mode = ate::DurabilityMode::Asynchronous.into();
    }
}

pub fn actor_reference(actor: &Option<ate::ObjectRef>) -> Checked {
    common::reference(&Field::root("actor"), actor, Scope::Atespace)
}

fn worker_reference(worker: &Option<ate::ObjectRef>) -> Checked {
    common::reference(&Field::root("worker"), worker, Scope::Global)
}

fn tag_body(at: &Field, tag: &mut ate::Tag) -> Checked {
    tag.status = None;
    at.child("scope").ensure(
        tag.scope() != ate::TagScope::Unspecified,
        "is required; use TAG_SCOPE_ATESPACE or TAG_SCOPE_PUBLISHED",
    )?;
    common::reference(&at.child("source_actor"), &tag.source_actor, Scope::Atespace)?;
    at.child("source_actor.atespace").ensure(
        tag.source_actor.as_ref().map(|it| &it.atespace) == tag.metadata.as_ref().map(|it| &it.atespace),
        "differs from the tag's; create the tag in the actor's atespace, and publish it for use in others",
    )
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
