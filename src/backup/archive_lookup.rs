//! Reading one release from the hub's own archive, to go back to it.

use std::time::Duration;

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::archive::Record;
use super::{Error, S3Credentials, Storage, StorageAccess, layout};
use crate::release::{ArchiveLookup, ArchivedRelease};
use crate::runtime::client::{Client, Selector};
use crate::runtime::config::BucketUrl;

/// A person waits for the answer, and `release rollback` gives up after 30 seconds.
const DEADLINE: Duration = Duration::from_secs(20);

/// The error is for a tenant, so it names nothing of the bucket but the `BackupBucket`.
pub async fn find(
    hub: &Client,
    (hub_id, hub_namespace): (&str, &str),
    aws_identity_buckets: &[BucketUrl],
    lookup: &ArchiveLookup,
) -> Result<Option<ArchivedRelease>, String> {
    let read = async { read(&open(hub, hub_namespace, aws_identity_buckets, lookup).await?, hub_id, lookup).await };
    let cause = match tokio::time::timeout(DEADLINE, read).await {
        Ok(Ok(found)) => {
            return Ok(found.map(|Record { release, revisions, .. }| ArchivedRelease { release, revisions }));
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("it did not answer within {DEADLINE:?}"),
    };
    let bucket = lookup.bucket.name_any();
    tracing::warn!(bucket, release = %lookup.release, cause, "cannot read the archive");
    Err(format!(
        "the hub cannot read it from BackupBucket {bucket}: see `kubectl get backupbucket {bucket}`, and try again"
    ))
}

async fn open(
    hub: &Client,
    hub_namespace: &str,
    aws_identity_buckets: &[BucketUrl],
    lookup: &ArchiveLookup,
) -> Result<Storage, Error> {
    let spec = &lookup.bucket.spec;
    let credentials = if let Some(name) = spec.secret_ref.as_ref().map(|secret| &secret.name) {
        let found = hub.objects::<Secret>(hub_namespace).pages::<Secret>(Selector::name(name)).all().await;
        let secret = found.ok().and_then(|mut found| found.pop());
        let secret = secret.ok_or_else(|| Error::Refused(format!("cannot read Secret {name}")))?;
        Some(S3Credentials::from_secret(&secret)?)
    } else {
        S3Credentials::without_secret(&spec.provider, aws_identity_buckets)?
    };
    Ok(Storage::open(&StorageAccess { provider: spec.provider.clone(), credentials })?)
}

async fn read(storage: &Storage, hub_id: &str, lookup: &ArchiveLookup) -> Result<Option<Record>, Error> {
    let (namespace, name) = (&lookup.release.namespace, &lookup.release.name);
    let paths = match &lookup.run_key {
        Some(key) => vec![layout::record(hub_id, namespace, name, key)],
        None => {
            let folder = format!("{}/{namespace}", layout::archive(hub_id));
            let prefix = format!("{folder}/{}.", layout::record_stem(name));
            let paths = storage.list(&folder).map_ok(|entry| entry.path);
            paths.try_filter(|path| std::future::ready(path.starts_with(&prefix))).try_collect().await?
        }
    };
    let mut latest: Option<Record> = None;
    for path in paths.iter().filter(|path| path.rsplit('/').next().is_some_and(layout::is_record)) {
        let record = storage.get(path).await?.map(|bytes| Record::decode(path, &bytes)).transpose()?;
        let is_wanted =
            |it: &Record| it.release.name_any() == *name && it.release.namespace().as_ref() == Some(namespace);
        latest = latest.into_iter().chain(record.filter(is_wanted)).max_by_key(|it| it.release.created());
    }
    Ok(latest)
}
