//! Reads, writes, lists and deletes objects, in the same way for S3 and for a folder.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};

use super::access::StorageAccess;
use super::error::{self, StorageError};
use super::{provider, s3};
use crate::api::{ProviderKind, StorageFault};
use crate::backup::layout;

/// Larger than any object that the hub writes. A larger object is not read.
pub const MAX_OBJECT_BYTES: u64 = 64 << 20;

/// Each object takes a request of its own, since not every server has S3's bulk delete.
const CONCURRENT_DELETES: usize = 8;

/// A client for the objects under one prefix of a bucket or folder. All paths are relative to that prefix.
#[derive(Clone)]
pub struct Storage {
    objects: Arc<dyn ObjectStore>,
    container: Container,
    /// The bucket or folder with its prefix, for messages.
    pub location: String,
}

#[derive(Clone)]
enum Container {
    Bucket(Arc<s3::BucketClient>),
    /// The folder, and the prefix within it.
    Folder(PathBuf, Path),
}

pub struct ListedObject {
    pub path: String,
    pub modified: Timestamp,
}

impl Storage {
    /// Makes no request, and reads only proxies and trusted certificates from the environment.
    pub fn open(access: &StorageAccess) -> Result<Self, StorageError> {
        let (provider, location) = (&access.provider, provider::location(&access.provider));
        let invalid = |error: &dyn std::error::Error| StorageError::invalid(format!("{location}: {error}"));
        let prefix = Path::parse(provider.prefix.as_deref().unwrap_or_default()).map_err(|error| invalid(&error))?;
        let (objects, container): (Arc<dyn ObjectStore>, _) = match provider.kind {
            ProviderKind::S3 => {
                let (objects, bucket) = s3::open(access)?;
                (Arc::new(PrefixStore::new(objects, prefix)), Container::Bucket(Arc::new(bucket)))
            }
            ProviderKind::Filesystem => {
                let folder = PathBuf::from(provider.path.as_deref().unwrap_or_default());
                let root = Path::from_absolute_path(&folder).map_err(|error| invalid(&error))?;
                let root = Path::from_iter(root.parts().chain(prefix.parts()));
                let files = LocalFileSystem::new().with_fsync(true);
                (Arc::new(PrefixStore::new(files, root)), Container::Folder(folder, prefix))
            }
        };
        Ok(Self { objects, container, location })
    }

    /// Writes atomically: a reader never sees part of the object.
    pub async fn put(&self, path: &str, bytes: impl Into<Bytes>) -> Result<(), StorageError> {
        let written = self.objects.put(&self.path(path)?, bytes.into().into()).await;
        written.map(drop).map_err(self.classifier("write to"))
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>, StorageError> {
        match self.objects.get(&self.path(path)?).await {
            Ok(found) if found.meta.size > MAX_OBJECT_BYTES => {
                Err(StorageError::new(StorageFault::Failed, format!("{path} is too large to be the hub's")))
            }
            Ok(found) => found.bytes().await.map(Some).map_err(self.classifier("read from")),
            Err(error) if error::is_object_missing(&error) => Ok(None),
            Err(error) => Err(self.classifier("read from")(error)),
        }
    }

    pub async fn delete(&self, path: &str) -> Result<(), StorageError> {
        let deleted = self.objects.delete(&self.path(path)?).await;
        if let Some(error) = deleted.err().filter(|error| !error::is_object_missing(error)) {
            return Err(self.classifier("delete from")(error));
        }
        Ok(())
    }

    /// Everything under a folder, at any depth and in no order.
    pub fn list(&self, folder: &str) -> impl Stream<Item = Result<ListedObject, StorageError>> + Send + use<'_> {
        let entries = self.objects.list(Some(&Path::from(folder))).map_err(self.classifier("list"));
        entries.map_ok(|object| ListedObject {
            path: object.location.to_string(),
            modified: Timestamp::from_second(object.last_modified.timestamp()).unwrap_or(Timestamp::MAX),
        })
    }

    /// The names of the folders in a folder, in order.
    pub async fn list_folders(&self, folder: &str) -> Result<Vec<String>, StorageError> {
        let listed =
            self.objects.list_with_delimiter(Some(&self.path(folder)?)).await.map_err(self.classifier("list"))?;
        let mut names: Vec<_> = listed.common_prefixes.iter().filter_map(|path| path.filename()).collect();
        names.sort_unstable();
        Ok(names.into_iter().map(str::to_owned).collect())
    }

    /// Creates the bucket or folder if it is missing. Returns whether this call created it.
    pub async fn create(&self) -> Result<bool, StorageError> {
        match &self.container {
            Container::Bucket(bucket) => match self.list_folders("").await {
                Err(error) if error.fault == StorageFault::BucketNotFound => bucket.create().await,
                listed => listed.map(|_| false),
            },
            Container::Folder(folder, _) if tokio::fs::try_exists(folder).await.unwrap_or(false) => Ok(false),
            Container::Folder(folder, _) => {
                let created = tokio::fs::create_dir_all(folder).await;
                created.map(|()| true).map_err(|error| error::from_io_error(&error, "create", &self.location))
            }
        }
    }

    /// Proves that objects can be written, read and deleted.
    pub async fn probe(&self, hub_id: &str) -> Result<(), StorageError> {
        let (path, text) = (layout::probe(hub_id), "Yardmaster writes this to test the bucket, and deletes it.\n");
        self.put(&path, text).await?;
        if self.get(&path).await?.is_none_or(|read| read != text) {
            return Err(StorageError::new(
                StorageFault::Failed,
                format!("{} lost what was written to it", self.location),
            ));
        }
        self.delete(&path).await
    }

    /// Deletes what the hub wrote under a folder.
    pub async fn delete_own_objects(&self, hub_id: &str, folder: &str) -> Result<(), StorageError> {
        let own = self.list(folder).try_filter(|entry| std::future::ready(layout::is_written_by(hub_id, &entry.path)));
        let delete = |entry: ListedObject| async move { self.delete(&entry.path).await };
        own.boxed().try_for_each_concurrent(CONCURRENT_DELETES, delete).await?;
        if let Container::Folder(root, prefix) = &self.container {
            remove_empty_folders(root.join(prefix.as_ref()).join(folder)).await;
        }
        Ok(())
    }

    /// Removes the bucket or folder, unless anything is in it.
    pub async fn remove_if_empty(&self) -> Result<(), StorageError> {
        match &self.container {
            Container::Bucket(bucket) => bucket.remove_if_empty().await,
            Container::Folder(root, prefix) => {
                for folder in root.join(prefix.as_ref()).ancestors().take_while(|folder| folder.starts_with(root)) {
                    let _ = tokio::fs::remove_dir(folder).await;
                }
                Ok(())
            }
        }
    }

    fn path(&self, path: &str) -> Result<Path, StorageError> {
        Path::parse(path).map_err(|error| StorageError::invalid(error.to_string()))
    }

    fn classifier(&self, step: &'static str) -> impl Fn(object_store::Error) -> StorageError + Send + '_ {
        move |error| error::classify(&error, step, &self.location)
    }
}

/// Errors are ignored: a folder that is not empty cannot be removed, and is meant to stay.
async fn remove_empty_folders(folder: PathBuf) {
    fn remove(folder: &std::path::Path) {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .for_each(|entry| remove(&entry.path()));
        let _ = std::fs::remove_dir(folder);
    }
    let _ = tokio::task::spawn_blocking(move || remove(&folder)).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Provider;
    use crate::backup::storage::access::S3Credentials;

    #[test]
    fn a_provider_that_cannot_work_is_refused_before_any_request() {
        let credentials = S3Credentials::new(
            "the test",
            |name| Some(if name == "AWS_ACCESS_KEY_ID" { "id" } else { "hidden" }.to_owned()),
            None,
        )
        .ok();
        let text = |text: &str| Some(text.to_owned());
        let good = Provider { bucket: text("b"), endpoint: text("http://127.0.0.1:1"), ..Provider::default() };
        let cases = [
            (Provider { endpoint: text("ftp://host"), ..good.clone() }, "endpoint"),
            (Provider { endpoint: text("http://a b"), ..good.clone() }, "endpoint"),
            (Provider { endpoint: text("http://host:99999"), ..good.clone() }, "endpoint"),
            (Provider { endpoint: text("https://ann:hidden@host"), ..good.clone() }, "endpoint"),
            (Provider { region: text("eu\nwest"), ..good.clone() }, "region"),
            (Provider { bucket: text("a/b"), ..good.clone() }, "bucket"),
            (Provider { bucket: text(".."), ..good.clone() }, "bucket"),
            (Provider { prefix: text("a/../b"), ..good.clone() }, ".."),
        ];
        for (provider, field) in cases {
            let error = Storage::open(&StorageAccess { provider, credentials: credentials.clone() }).err().unwrap();
            assert!(error.to_string().contains(field) && !error.to_string().contains("hidden"), "{error}");
        }
    }
}
