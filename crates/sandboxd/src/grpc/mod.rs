//! sandboxd's gRPC services.

mod process;
mod watcher;

use std::convert::Infallible;
use std::sync::Arc;

use hyper::body::Incoming;
use tonic::body::Body;
use tower::ServiceExt;

use self::process::proto::process_service_server::ProcessServiceServer;
use self::watcher::proto::file_watcher_service_server::{self, FileWatcherServiceServer};
use crate::Workspace;
use crate::token::Token;

#[derive(Clone)]
pub struct Api(pub Arc<Workspace>);

impl Api {
    pub async fn answer(
        self,
        request: http::Request<Incoming>,
        token: Token,
    ) -> Result<http::Response<Body>, Infallible> {
        if let Err(refusal) = token.check(request.headers()) {
            Ok(refusal.into_http())
        } else if request.uri().path().split('/').nth(1) == Some(file_watcher_service_server::SERVICE_NAME) {
            FileWatcherServiceServer::new(self).oneshot(request).await
        } else {
            // It says UNIMPLEMENTED to all that is not its own.
            ProcessServiceServer::new(self).oneshot(request).await
        }
    }
}
