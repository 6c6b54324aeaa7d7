//! Objects in a directory, S3 or GCS. Each is written by one PUT, so no upload is ever left half done.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use hibernal_api::location::{Location, Service};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, PutPayload, RetryConfig};
use parking_lot::Mutex;

use crate::{Error, aws_profile, blocking, if_present};

/// Callers retry for longer, and say meanwhile what is wrong.
const RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(15);
/// Time for a full pack on a slow link. The endpoint's own scheme decides on TLS.
const CLIENT: [(ClientConfigKey, &str); 2] =
    [(ClientConfigKey::Timeout, "2m"), (ClientConfigKey::AllowHttp, "true")];

#[derive(Default)]
pub struct Storage(Mutex<HashMap<Service, Arc<dyn ObjectStore>>>);

impl Storage {
    pub async fn put(&self, uri: &str, object: Vec<u8>) -> Result<(), Error> {
        let (store, path, location) = self.locate(uri)?;
        let object = PutPayload::from(object);
        let mut put = store.put(&path, object.clone()).await;
        if put.is_err() && location.service == Service::Files {
            // Another node may have tidied the directory away just as this one made it.
            put = store.put(&path, object).await;
        }
        match put.map_err(about(uri)) {
            Err(Error::Missing { uri }) => {
                Err(Error::Refused { uri, cause: "there is no such bucket".into() })
            }
            put => put.map(drop),
        }
    }

    /// An object that is larger than any we write is damaged, and is not read.
    pub async fn get(&self, uri: &str) -> Result<Vec<u8>, Error> {
        const MOST_BYTES: u64 = 256 << 20;
        let (store, path, _) = self.locate(uri)?;
        let found = store.get(&path).await.map_err(about(uri))?;
        if found.meta.size > MOST_BYTES {
            return Err(Error::Damaged { uri: uri.into(), how: "it is too large" });
        }
        Ok(found.bytes().await.map_err(about(uri))?.into())
    }

    pub async fn size(&self, uri: &str) -> Result<u64, Error> {
        let (store, path, _) = self.locate(uri)?;
        Ok(store.head(&path).await.map_err(about(uri))?.size)
    }

    /// The names of the objects directly in a folder.
    pub async fn list(&self, uri: &str) -> Result<Vec<String>, Error> {
        let (store, path, _) = self.locate(uri)?;
        let found = store.list_with_delimiter(Some(&path)).await.map_err(about(uri))?;
        Ok(found.objects.iter().filter_map(|it| it.location.filename()).map(String::from).collect())
    }

    /// It may be repeated.
    pub async fn delete(&self, uri: &str) -> Result<(), Error> {
        self.delete_leaving_folders(uri).await?;
        match self.locate(uri)?.2 {
            Location { service: Service::Files, path } => blocking(move || Ok(tidy(&path)?)).await,
            _ => Ok(()),
        }
    }

    pub(crate) async fn delete_leaving_folders(&self, uri: &str) -> Result<(), Error> {
        let (store, path, _) = self.locate(uri)?;
        if_present(store.delete(&path).await.map_err(about(uri))).map(drop)
    }

    fn locate(&self, uri: &str) -> Result<(Arc<dyn ObjectStore>, Path, Location), Error> {
        let refused = |cause: &dyn ToString| Error::Refused { uri: uri.into(), cause: cause.to_string() };
        let location: Location = uri.parse().map_err(|error| refused(&error))?;
        let path = Path::parse(location.path.to_string_lossy()).map_err(|error| refused(&error))?;
        let mut stores = self.0.lock();
        let store = match stores.get(&location.service) {
            Some(store) => store.clone(),
            None => connect(&location.service).map_err(|error| refused(&error))?,
        };
        stores.insert(location.service.clone(), store.clone());
        Ok((store, path, location))
    }
}

fn connect(service: &Service) -> object_store::Result<Arc<dyn ObjectStore>> {
    let retry = RetryConfig { max_retries: RETRIES, retry_timeout: RETRY_TIMEOUT, ..Default::default() };
    Ok(match service {
        Service::Files => Arc::new(LocalFileSystem::new().with_fsync(true)),
        Service::S3(bucket) => {
            let builder = CLIENT.into_iter().fold(AmazonS3Builder::from_env(), |builder, (key, value)| {
                builder.with_config(AmazonS3ConfigKey::Client(key), value)
            });
            let builder = aws_profile::apply(builder).with_disable_bulk_delete(true);
            Arc::new(builder.with_bucket_name(bucket).with_retry(retry).build()?)
        }
        Service::Gcs(bucket) => {
            let builder =
                CLIENT.into_iter().fold(GoogleCloudStorageBuilder::from_env(), |builder, (key, value)| {
                    builder.with_config(GoogleConfigKey::Client(key), value)
                });
            Arc::new(
                builder.with_disable_bulk_delete(true).with_bucket_name(bucket).with_retry(retry).build()?,
            )
        }
    })
}

/// Removes what a killed write staged for a deleted file, and the directories that it leaves empty.
fn tidy(deleted: &std::path::Path) -> io::Result<()> {
    let (Some(dir), Some(name)) = (deleted.parent(), deleted.file_name()) else { return Ok(()) };
    let staged = format!("{}#", name.display());
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(&staged) {
            fs::remove_file(entry.path())?;
        }
    }
    // Not those that others write in, whose writes this would race.
    let own = dir.ancestors().take(3).take_while(|dir| !dir.ends_with("tags"));
    let _ = own.into_iter().try_for_each(fs::remove_dir);
    Ok(())
}

fn about(uri: &str) -> impl FnOnce(object_store::Error) -> Error {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let uri = uri.to_owned();
    move |error| {
        let root = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source()).last();
        let cause = format!("{:.400}", root.unwrap_or(&error).to_string());
        match error {
            NotFound { .. } => Error::Missing { uri },
            PermissionDenied { .. } | Unauthenticated { .. } => Error::Refused { uri, cause },
            _ => Error::Unreachable { uri, cause },
        }
    }
}
