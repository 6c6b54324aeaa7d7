//! The Model Context Protocol, as a translation to Hibernal's API.
//!
//! The entry points return boxed futures so that rmcp's generic code is compiled here, with this crate's
//! light optimisation, and not in the program's crate.

mod caller;
mod handler;
pub mod http;
mod text;
mod tools;

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use hibernal_api::ate::EgressRule;
use hibernal_api::client::Channel;
use hibernal_api::names::Label;
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;

use caller::Caller;
use handler::Handler;

pub struct Settings {
    /// For names that come without one. With none, each caller's own is used.
    pub atespace: Option<Label>,
    /// Reads hosts as `hibernal launch --allow` does.
    pub egress_rules: fn(&[String]) -> Result<Vec<EgressRule>, String>,
}

/// Serves one client until its input ends or `stop` comes. `channel` adds the user's credential.
pub fn serve_stdio(
    channel: Channel,
    settings: Settings,
    stop: BoxFuture<'static, ()>,
) -> BoxFuture<'static, io::Result<()>> {
    let handler = Handler::new(Some(Caller::new(channel, Arc::new(settings))));
    Box::pin(async move {
        let serve = async {
            match handler.clone().serve(rmcp::transport::stdio_pipes()).await {
                Ok(service) => service.waiting().await.map(drop).map_err(io::Error::other),
                Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
                Err(error) => Err(io::Error::other(error)),
            }
        };
        let served = tokio::select! {
            served = serve => served,
            () = stop => Ok(()),
        };
        handler.cancel_all().await;
        served
    })
}
