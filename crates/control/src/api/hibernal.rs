//! `hibernal.v1.Hibernal`: logs and images.

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::admit::admit;
use hibernal_api::hibernal::hibernal_server::Hibernal;
use hibernal_api::hibernal::{
    ImportImageRequest, ImportImageResponse, LogBatch, PullImageRequest, PullImageResponse, StreamLogsRequest,
};
use hibernal_store::ActorRecord;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::Api;
use crate::errors::Result;
use crate::lifecycle;

#[async_trait]
impl Hibernal for Api {
    async fn stream_logs(
        &self,
        request: Request<StreamLogsRequest>,
    ) -> Result<Response<BoxStream<LogBatch>>> {
        let logs = self.answer(request, |control, request| async move {
            let actor: ActorRecord = control.addressed(&request.actor.clone().unwrap_or_default()).await?;
            let containers = control.template(&actor.template_uid).await?.template.containers;
            let names: Vec<_> = containers.into_iter().map(|container| container.name).collect();
            if !request.container.is_empty() && !names.contains(&request.container) {
                let (given, names) = (request.container, names.join(", "));
                return Err(Status::invalid_argument(format!(
                    "container: there is no {given:?}; it has {names}"
                )));
            }
            Ok(control.node.logs(&lifecycle::id(&actor)?, request))
        });
        logs.await
    }

    async fn import_image(
        &self,
        request: Request<Streaming<ImportImageRequest>>,
    ) -> Result<Response<ImportImageResponse>> {
        let mut pieces = request.into_inner();
        let ImportImageRequest { chunk, name } = pieces.message().await?.unwrap_or_default();
        let archive = stream::iter([Ok(chunk)]).chain(pieces.map_ok(|piece| piece.chunk));
        let images =
            self.0.node.import_image(Some(name).filter(|it| !it.is_empty()), Box::pin(archive)).await?;
        Ok(Response::new(ImportImageResponse { images }))
    }

    async fn pull_image(
        &self,
        request: Request<PullImageRequest>,
    ) -> Result<Response<BoxStream<PullImageResponse>>> {
        let (reference, node) = (admit(request, &self.0.config.gates)?.reference, self.0.node.clone());
        // A slow reader skips progress, and always gets the last message.
        let (latest, replies) = watch::channel(Ok(PullImageResponse::default()));
        tokio::spawn(async move {
            let report = |it| drop(latest.send(Ok(PullImageResponse { progress: Some(it), image: None })));
            let pulled = node.pull_image(&reference, &report).await;
            let _ = latest.send(pulled.map(|image| PullImageResponse { progress: None, image: Some(image) }));
        });
        Ok(Response::new(Box::pin(WatchStream::from_changes(replies))))
    }
}
