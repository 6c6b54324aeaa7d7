//! The least that each call needs. A call that is not listed here does not compile.
//!
//! Requests are not validated yet. A missing atespace reads as the empty one, where only global roles count.

use hibernal_api::access::Role::{self, Editor, Owner, Viewer};
use hibernal_api::ate::*;
use hibernal_api::egress::GATEWAY_SPIFFE_ID;
use hibernal_api::{hibernal, pre_v1};

const ROUTER_SPIFFE_ID: &str = "spiffe://cluster.local/ns/ate-system/sa/atenet-router";
pub const CONTROLLER_SPIFFE_ID: &str = "spiffe://cluster.local/ns/ate-system/sa/ate-controller";

pub enum Need<'a> {
    /// In an atespace, or globally if that is empty.
    Role(Role, &'a str),
    /// The same, unless the caller is this system identity.
    RoleUnless(Role, &'a str, &'static str),
    EditorAnywhere,
    System(&'static str),
}

pub trait Guarded {
    /// All of them.
    fn needs(&self) -> Vec<Need<'_>>;
}

macro_rules! needs {
    ($($($request:ty),+ => |$message:pat_param| $needs:expr;)*) => {$($(
        impl Guarded for $request {
            fn needs(&self) -> Vec<Need<'_>> {
                let $message = self;
                $needs.into_iter().collect()
            }
        }
    )+)*};
}

needs! {
    hibernal::SignInRequest,
    hibernal::CreateTokenRequest,
    hibernal::ListTokensRequest,
    hibernal::DeleteTokenRequest,
    hibernal::ListSigningKeysRequest => |_| [];

    GetAtespaceRequest,
    GetAtespaceAccessPolicyRequest,
    hibernal::GetQuotaRequest => |it| [Need::Role(Viewer, name(&it.atespace))];
    ListActorsRequest,
    ListActorTemplatesRequest,
    ListTagsRequest,
    hibernal::WatchActorsRequest,
    hibernal::ListUsageRequest,
    hibernal::ListWakesRequest,
    hibernal::ListSecretsRequest => |it| [Need::Role(Viewer, &it.atespace)];
    GetActorRequest, GetActorEgressPolicyRequest, hibernal::StreamLogsRequest, hibernal::StreamEventsRequest => |it| [over(Viewer, &it.actor)];
    GetActorTemplateRequest => |it| [over(Viewer, &it.actor_template)];
    GetTagRequest => |it| [over(Viewer, &it.tag)];
    hibernal::GetSecretRequest => |it| [over(Viewer, &it.secret)];
    hibernal::PreviewTemplateChangeRequest => |it| [over(Viewer, &it.actor), over(Viewer, &it.actor_template)];

    DeleteActorRequest,
    SuspendActorRequest,
    RevertActorRequest,
    CreateActorEgressPolicyRequest,
    UpdateActorEgressPolicyRequest,
    DeleteActorEgressPolicyRequest,
    hibernal::CheckpointActorRequest,
    hibernal::RollBackActorRequest,
    hibernal::ForkActorRequest,
    hibernal::DemoteActorRequest,
    hibernal::HoldActorRequest,
    hibernal::CreateActorLinkRequest,
    hibernal::ExecRequest,
    hibernal::AttachRequest,
    hibernal::SendInputRequest,
    hibernal::SignalRequest,
    hibernal::ResizeRequest,
    hibernal::ListProcessesRequest,
    hibernal::ReadFileRequest,
    hibernal::WriteFileRequest,
    hibernal::StatFileRequest,
    hibernal::ListFilesRequest,
    hibernal::MakeDirectoryRequest,
    hibernal::MoveFileRequest,
    hibernal::RemoveFileRequest,
    hibernal::WatchFilesRequest,
    hibernal::ReadArchiveRequest,
    hibernal::WriteArchiveRequest,
    hibernal::ForwardPortRequest,
    pre_v1::SuspendActorRequest,
    pre_v1::DeleteActorRequest,
    pre_v1::CreateActorEgressPolicyRequest => |it| [over(Editor, &it.actor)];
    ResumeActorRequest => |it| [Need::RoleUnless(Editor, atespace(&it.actor), ROUTER_SPIFFE_ID)];
    CreateActorRequest, pre_v1::CreateActorRequest => |it| match &it.actor {
        Some(actor) => write_actor(&actor.metadata, &actor.actor_template, &actor.source_tag),
        None => vec![write(None)],
    };
    hibernal::LaunchActorRequest => |it| match &it.actor {
        Some(actor) => write_actor(&actor.metadata, &actor.actor_template, &actor.source_tag),
        None => vec![write(None)],
    };
    hibernal::LaunchActorsRequest => |it| match &it.actors[..] {
        [] => vec![write(None)],
        actors => actors.iter().flat_map(Guarded::needs).collect(),
    };
    hibernal::DeleteActorsRequest => |it| [Need::Role(Editor, &it.atespace)];
    hibernal::MoveActorsRequest => |it| [Need::Role(Editor, &it.atespace), over(Viewer, &it.actor_template)];
    UpdateActorRequest => |it| match &it.actor {
        Some(actor) => write_actor(&actor.metadata, &actor.actor_template, &None),
        None => vec![write(None)],
    };
    CreateActorTemplateRequest => |it| [write(it.actor_template.as_ref().and_then(|it| it.metadata.as_ref()))];
    DeleteActorTemplateRequest => |it| [over(Editor, &it.actor_template)];
    CreateTagRequest, UpdateTagRequest => |it| [write(it.tag.as_ref().and_then(|it| it.metadata.as_ref()))];
    DeleteTagRequest => |it| [over(Editor, &it.tag)];
    hibernal::CreateSecretRequest,
    hibernal::UpdateSecretRequest => |it| [write(it.secret.as_ref().and_then(|it| it.metadata.as_ref()))];
    hibernal::DeleteSecretRequest => |it| [over(Editor, &it.secret)];
    hibernal::PullImageRequest => |_| [Need::EditorAnywhere];

    DeleteAtespaceRequest,
    CreateAtespaceAccessPolicyRequest,
    UpdateAtespaceAccessPolicyRequest,
    DeleteAtespaceAccessPolicyRequest => |it| [Need::Role(Owner, name(&it.atespace))];

    ListAtespacesRequest, GetGlobalAccessPolicyRequest, hibernal::ListRuntimesRequest, hibernal::ListMembersRequest => |_| [Need::Role(Viewer, "")];
    GetWorkerRequest,
    ListWorkersRequest,
    ListWorkerActorAssignmentsRequest => |_| [Need::RoleUnless(Viewer, "", CONTROLLER_SPIFFE_ID)];

    CreateAtespaceRequest,
    CreateGlobalAccessPolicyRequest,
    UpdateGlobalAccessPolicyRequest,
    hibernal::ImportImageRequest,
    hibernal::RotateSnapshotKeyRequest,
    hibernal::RetireRuntimeRequest,
    hibernal::CheckStorageRequest,
    hibernal::SetQuotaRequest,
    hibernal::CreateJoinTokenRequest,
    hibernal::DeleteMemberRequest,
    hibernal::AddSigningKeyRequest,
    hibernal::ActivateSigningKeyRequest,
    hibernal::RemoveSigningKeyRequest => |_| [Need::Role(Owner, "")];
    CreateWorkerRequest,
    UpdateWorkerRequest,
    DeleteWorkerRequest,
    DrainWorkerRequest,
    MarkWorkerAvailableRequest,
    MarkWorkerUnavailableRequest => |_| [Need::RoleUnless(Owner, "", CONTROLLER_SPIFFE_ID)];

    MintActorJwtRequest => |_| [Need::System(GATEWAY_SPIFFE_ID)];
}

fn name(reference: &Option<ObjectRef>) -> &str {
    reference.as_ref().map_or("", |reference| &reference.name)
}

fn atespace(reference: &Option<ObjectRef>) -> &str {
    reference.as_ref().map_or("", |reference| &reference.atespace)
}

fn over(role: Role, resource: &Option<ObjectRef>) -> Need<'_> {
    Need::Role(role, atespace(resource))
}

fn write(metadata: Option<&ResourceMetadata>) -> Need<'_> {
    Need::Role(Editor, metadata.map_or("", |metadata| &metadata.atespace))
}

fn write_actor<'a>(
    metadata: &'a Option<ResourceMetadata>,
    template: &'a Option<ObjectRef>,
    tag: &'a Option<ObjectRef>,
) -> Vec<Need<'a>> {
    let used = [(Viewer, template), (Editor, tag)].into_iter().filter(|(_, used)| !atespace(used).is_empty());
    [write(metadata.as_ref())].into_iter().chain(used.map(|(role, used)| over(role, used))).collect()
}
