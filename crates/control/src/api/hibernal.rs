//! `hibernal.v1.Hibernal`.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::ate::Actor;
use hibernal_api::hibernal::*;
use hibernal_api::node::Node;
use hibernal_store::{SecretRecord, TemplateRecord};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Streaming};

use super::given;
use crate::Control;
use crate::errors::Result;
use crate::launch::Batch;
use crate::paging::within;

serve! {
    hibernal_server::Hibernal, |control, request, caller|

    checkpoint_actor(CheckpointActorRequest) -> Actor {
        let mode = request.mode();
        Ok(control.show_actor(control.checkpoint(&given(request.actor), mode).await?).await)
    }
    roll_back_actor(RollBackActorRequest) -> Actor {
        Ok(control.show_actor(control.roll_back(&given(request.actor), request.generation).await?).await)
    }
    fork_actor(ForkActorRequest) -> ForkActorResponse {
        let clones = control.fork(&given(request.actor), request.clones).await?;
        Ok(ForkActorResponse { actors: control.show_actors(clones).await })
    }
    demote_actor(DemoteActorRequest) -> Actor {
        let tier = request.tier();
        Ok(control.show_actor(control.demote(&given(request.actor), tier).await?).await)
    }
    hold_actor(HoldActorRequest) -> Actor {
        let duration = given(request.duration).try_into().unwrap_or_default();
        Ok(control.show_actor(control.hold(&given(request.actor), &request.name, duration).await?).await)
    }
    preview_template_change(PreviewTemplateChangeRequest) -> PreviewTemplateChangeResponse {
        let kept = control.preview_template_change(&given(request.actor), &given(request.actor_template)).await?;
        Ok(PreviewTemplateChangeResponse { fidelity: kept.fidelity.into(), reason: kept.reason.into() })
    }

    launch_actor(LaunchActorRequest) -> Actor {
        Ok(control.show_actor(control.launch(request, &Batch::default()).await?).await)
    }
    launch_actors(LaunchActorsRequest) -> BoxStream<ActorResult> {
        Ok(control.launch_all(request.actors))
    }
    delete_actors(DeleteActorsRequest) -> BoxStream<ActorResult> {
        Ok(control.delete_actors(request))
    }
    move_actors(MoveActorsRequest) -> BoxStream<ActorResult> {
        control.referenced::<TemplateRecord>(&given(request.actor_template.clone())).await?;
        Ok(control.move_actors(request))
    }
    watch_actors(WatchActorsRequest) -> BoxStream<ActorChange> {
        control.watch_actors(request).await
    }
    stream_events(StreamEventsRequest) -> BoxStream<Event> {
        control.stream_events(request).await
    }
    list_usage(ListUsageRequest) -> ListUsageResponse {
        let request = &request;
        let each = control.fleet.each(|node| async move { node.usage(&request.atespace, &request.name).await }).await;
        let mut actors: Vec<_> = each.into_iter().flatten().flatten().collect();
        actors.sort_by_cached_key(|it| it.actor.clone().map(|actor| (actor.atespace, actor.name)));
        Ok(ListUsageResponse { actors })
    }
    list_wakes(ListWakesRequest) -> ListWakesResponse {
        Ok(ListWakesResponse { wakes: control.wakes.list(&request.atespace) })
    }

    rotate_snapshot_key(RotateSnapshotKeyRequest) -> RotateSnapshotKeyResponse {
        let rewrapped = control.rotate_key().await? as i64;
        Ok(RotateSnapshotKeyResponse { rewrapped, key_file: control.keys.file.display().to_string() })
    }
    list_runtimes(ListRuntimesRequest) -> ListRuntimesResponse {
        Ok(ListRuntimesResponse { runtimes: control.list_runtimes().await? })
    }
    retire_runtime(RetireRuntimeRequest) -> Runtime {
        control.retire_runtime(request.name).await
    }
    check_storage(CheckStorageRequest) -> BoxStream<CheckStorageResponse> {
        control.check_storage().await
    }

    create_secret(CreateSecretRequest) -> Secret {
        control.create_secret(given(request.secret), &request.value).await
    }
    get_secret(GetSecretRequest) -> Secret {
        Ok(control.addressed::<SecretRecord>(&given(request.secret)).await?.secret)
    }
    list_secrets(ListSecretsRequest) -> ListSecretsResponse {
        let (records, next_page_token) = control.page::<SecretRecord>(within(&request.atespace), request.options).await?;
        Ok(ListSecretsResponse { secrets: records.into_iter().map(|record| record.secret).collect(), next_page_token })
    }
    update_secret(UpdateSecretRequest) -> Secret {
        control.update_secret(given(request.secret), &request.value).await
    }
    delete_secret(DeleteSecretRequest) -> Secret {
        control.delete_secret(&given(request.secret), given(request.options)).await
    }

    sign_in(SignInRequest) -> SignInResponse {
        control.sign_in(&caller).await
    }
    create_token(CreateTokenRequest) -> CreateTokenResponse {
        control.create_token(&caller, request).await
    }
    list_tokens(ListTokensRequest) -> ListTokensResponse {
        control.list_tokens(&caller, request.options).await
    }
    delete_token(DeleteTokenRequest) -> Token {
        control.delete_token(&caller, &given(request.token)).await
    }
    create_actor_link(CreateActorLinkRequest) -> CreateActorLinkResponse {
        control.create_link(&caller, request).await
    }

    create_join_token(CreateJoinTokenRequest) -> CreateJoinTokenResponse {
        control.create_join_token(request).await
    }
    list_members(ListMembersRequest) -> ListMembersResponse {
        control.list_members(request.options).await
    }
    delete_member(DeleteMemberRequest) -> Member {
        control.delete_member(request.role(), &request.name).await
    }

    get_quota(GetQuotaRequest) -> QuotaStatus {
        control.show_quota(&control.addressed(&given(request.atespace)).await?).await
    }
    set_quota(SetQuotaRequest) -> QuotaStatus {
        control.set_quota(&given(request.atespace), request.quota).await
    }

    list_signing_keys(ListSigningKeysRequest) -> ListSigningKeysResponse {
        Ok(ListSigningKeysResponse { keys: control.signers.list(request.pool()) })
    }
    add_signing_key(AddSigningKeyRequest) -> SigningKey {
        control.add_signing_key(request.pool(), &request.algorithm, &request.id).await
    }
    activate_signing_key(ActivateSigningKeyRequest) -> SigningKey {
        control.activate_signing_key(request.pool(), &request.id).await
    }
    remove_signing_key(RemoveSigningKeyRequest) -> SigningKey {
        control.remove_signing_key(request.pool(), &request.id).await
    }

    stream_logs(StreamLogsRequest) -> BoxStream<LogBatch> {
        control.stream_logs(request).await
    }
    pull_image(PullImageRequest) -> BoxStream<PullImageResponse> {
        Ok(pull(control.any_node().await?, request.reference))
    };

    async fn import_image(
        &self,
        request: Request<Streaming<ImportImageRequest>>,
    ) -> Result<Response<ImportImageResponse>> {
        let (metadata, extensions, pieces) = request.into_parts();
        self.let_in(Request::from_parts(metadata, extensions, ImportImageRequest::default())).await?;
        import(&self.0, pieces).await.map(Response::new)
    }
}

async fn import(control: &Control, mut pieces: Streaming<ImportImageRequest>) -> Result<ImportImageResponse> {
    let ImportImageRequest { chunk, name } = pieces.message().await?.unwrap_or_default();
    let archive = stream::iter([Ok(chunk)]).chain(pieces.map_ok(|piece| piece.chunk));
    let images = control
        .any_node()
        .await?
        .import_image(Some(name).filter(|it| !it.is_empty()), Box::pin(archive))
        .await?;
    Ok(ImportImageResponse { images })
}

fn pull(node: Arc<dyn Node>, reference: String) -> BoxStream<PullImageResponse> {
    // A slow reader skips progress, and always gets the last message.
    let (latest, replies) = watch::channel(Ok(PullImageResponse::default()));
    tokio::spawn(async move {
        let report = |it| drop(latest.send(Ok(PullImageResponse { progress: Some(it), image: None })));
        let pulled = node.pull_image(&reference, &report).await;
        let _ = latest.send(pulled.map(|image| PullImageResponse { progress: None, image: Some(image) }));
    });
    Box::pin(WatchStream::from_changes(replies))
}
