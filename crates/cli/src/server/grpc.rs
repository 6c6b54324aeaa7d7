//! The API, as users reach it.

use futures::FutureExt;
use hibernal_cluster::Door;
use hibernal_control::Endpoint;

pub fn for_users(tls: &rustls::ServerConfig, endpoint: Endpoint) -> Door {
    Door::new(tls.clone(), move |request, caller| {
        endpoint.clone().answer(request, caller.certified.clone(), caller.is_known.clone()).boxed()
    })
}
