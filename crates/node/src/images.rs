//! The image store as the API shows it.

use std::io;

use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::try_join_all;
use hibernal_api::node::{NeverFits, OnProgress};
use hibernal_api::{ate, hibernal};
use hibernal_image::{Error, Image, ImageStore};
use hibernal_sandbox::blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::Status;
use tonic::codegen::BoxStream;

use crate::workload::Images;

pub async fn of_template(store: &ImageStore, template: &ate::ActorTemplate) -> Result<Images, Error> {
    let pulls = template.image_references().map(async |reference| {
        store.pull(reference, |_| {}).await.map(|image| (reference.to_owned(), image))
    });
    Ok(try_join_all(pulls.collect::<Vec<_>>()).await?.into_iter().collect())
}

pub async fn pull(
    store: &ImageStore,
    reference: &str,
    report: OnProgress<'_>,
) -> Result<hibernal::Image, Status> {
    let pulled = store.pull(reference, |progress| {
        let (done_bytes, total_bytes) =
            (progress.done_bytes.cast_signed(), progress.total_bytes.cast_signed());
        report(ate::Progress { phase: "pulling".into(), done_bytes, total_bytes });
    });
    pulled.await.map(|image| describe(&image)).map_err(status)
}

pub async fn import(
    store: ImageStore,
    name: Option<String>,
    archive: BoxStream<Bytes>,
) -> Result<Vec<hibernal::Image>, Status> {
    let archive = SyncIoBridge::new(StreamReader::new(archive.map_err(io::Error::other)));
    let images = blocking(move || store.import(archive, name.as_deref())).await.map_err(status)?;
    Ok(images.iter().map(|image| describe(image)).collect())
}

fn describe(image: &Image) -> hibernal::Image {
    let exposed_ports = image.config.exposed_ports.iter().copied().map(i32::from).collect();
    hibernal::Image { reference: image.reference.clone(), exposed_ports }
}

fn status(error: Error) -> Status {
    match error {
        Error::NotFound(message) => Status::not_found(message),
        Error::Denied(message) => Status::failed_precondition(message),
        Error::Invalid(message) => Status::invalid_argument(message),
        Error::Unavailable(message) | Error::Storage(message) => Status::unavailable(message),
        Error::Io(..) if error.is_lack_of_room() => {
            // A caller that waited for room would fill the disk again at each try.
            NeverFits::mark(Status::resource_exhausted(error.to_string()), true)
        }
        Error::Io(..) => Status::internal(error.to_string()),
    }
}
