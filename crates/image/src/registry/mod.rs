//! A client of the OCI distribution API, for pulling.

mod auth;
mod credentials;
mod transfer;

use std::{net::IpAddr, path::Path};

use reqwest::{Client, RequestBuilder, Response, StatusCode, Url, header};

pub use self::transfer::download;
use self::{
    auth::Authenticator,
    transfer::{Transfer, client_builder, read_document, retry, unreachable},
};
use crate::{
    Options,
    digest::Digest,
    error::{Error, Result},
    manifest::Descriptor,
    reference::{DOCKER_HUB, Reference},
    room::Room,
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

pub struct Repository {
    client: Client,
    /// `scheme://host/v2/name`
    url: String,
    auth: Authenticator,
}

impl Repository {
    pub async fn connect(reference: &Reference, options: &Options) -> Result<Self> {
        let host =
            if reference.registry == DOCKER_HUB { "registry-1.docker.io" } else { &reference.registry };
        let url =
            Url::parse(&format!("https://{host}/v2/")).map_err(|error| Error::Invalid(error.to_string()))?;
        let name = url.host_str().unwrap_or_default();
        let loopback = name == "localhost"
            || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let insecure =
            loopback || options.insecure_registries.iter().any(|entry| entry == host || entry == name);

        let builder = client_builder().tls_danger_accept_invalid_certs(insecure);
        let client = if loopback { builder.no_proxy() } else { builder }.build().map_err(unreachable)?;
        let plain = insecure && client.get(url).send().await.is_err();
        let scheme = if plain { "http" } else { "https" };
        Ok(Self {
            url: format!("{scheme}://{host}/v2/{}", reference.repository),
            auth: Authenticator::new(client.clone(), reference, options.docker_config.clone(), insecure),
            client,
        })
    }

    /// Fetches a manifest or an index by its tag or digest.
    pub async fn manifest(&self, version: &str, expected: Option<Digest>) -> Result<Vec<u8>> {
        let url = format!("{}/manifests/{version}", self.url);
        let fetch = || async {
            read_document(self.send(|| self.client.get(&url).header(header::ACCEPT, MANIFEST_TYPES)).await?)
                .await
        };
        let bytes = retry(fetch).await.map_err(|error| match error {
            Error::NotFound(why) => Error::NotFound(format!(
                "{why}; check the name and tag, or load the image with `hibernal import image`"
            )),
            other => other,
        })?;
        if let Some(expected) = expected {
            expected.verify(Digest::of(&bytes), "the manifest")?;
        }
        Ok(bytes)
    }

    /// Completes and verifies the file at `partial`. `report` hears how many bytes that holds.
    pub async fn blob(&self, blob: &Descriptor, partial: &Path, report: &(dyn Fn(u64) + Sync)) -> Result<()> {
        let url = &format!("{}/blobs/{}", self.url, blob.digest);
        let room = Some(Room::at(partial));
        let transfer = Transfer { path: partial, digest: blob.digest, size: Some(blob.size), room, report };
        let outcome =
            transfer.run(|range| self.send(move || self.client.get(url).headers(range.clone()))).await;
        outcome.map_err(|error| error.during(format_args!("blob {}", blob.digest)))
    }

    /// Sends a request, and once more if the registry asks for credentials or a fresh token.
    async fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Response> {
        let mut response = self.auth.sign(request()).send().await.map_err(unreachable)?;
        // Where a redirect leads may be anyone's server, which is not given the registry's credentials.
        if response.status() == StatusCode::UNAUTHORIZED
            && Url::parse(&self.url).is_ok_and(|url| url.origin() == response.url().origin())
        {
            self.auth.answer(response.headers()).await?;
            response = self.auth.sign(request()).send().await.map_err(unreachable)?;
        }
        transfer::check_status(response).await.map_err(|error| self.auth.explain(error))
    }
}
