//! Reading archived releases from buckets.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;

use super::bucket_access::BucketArgs;
use super::cluster_access::ClusterArgs;
use super::error::Error;
use crate::api::ReleaseEvent;
use crate::backup::archive::{self, ArchiveQuery, Record};
use crate::backup::{self, Storage};

/// Whether every record could be read. A command prints what it did read, and then ends with this.
pub type Completeness = Result<(), Error>;

/// Passes each record that matches `query` to `visit`. An unreadable record is skipped, and reported in the result.
pub async fn for_each_record(
    storages: &[Storage],
    query: ArchiveQuery<'_>,
    mut visit: impl FnMut(Record),
) -> Result<Completeness, Error> {
    let (mut first_error, mut count) = (None, 0);
    for storage in storages {
        let mut records = archive::read(storage, query).await?;
        while let Some(record) = records.next().await {
            match record {
                Ok(record) => visit(record),
                Err(error @ backup::Error::Storage(_)) => return Err(error.into()),
                Err(error) => (first_error, count) = (first_error.or(Some(error)), count + 1),
            }
        }
    }
    Ok(first_error.map_or(Ok(()), |error| {
        Err(format!("archive records that could not be read, and are left out: {count}; {error}").into())
    }))
}

/// The archived releases that match `query`. Of several copies of one release, only the latest is returned.
pub async fn read_releases(
    cluster: &ClusterArgs,
    bucket: &BucketArgs,
    query: ArchiveQuery<'_>,
) -> Result<(Vec<Arc<ReleaseEvent>>, Completeness), Error> {
    let (storages, mut by_key) = (bucket.open_all(cluster).await?, BTreeMap::<_, Arc<ReleaseEvent>>::new());
    let keep_the_latest = |record: Record| {
        let known = by_key.entry(record.release.run_key().to_owned()).or_insert(record.release.clone());
        if progress(known) < progress(&record.release) {
            *known = record.release;
        }
    };
    let completeness = for_each_record(&storages, query, keep_the_latest).await?;
    Ok((by_key.into_values().collect(), completeness))
}

/// The latest record of the newest release that has had this object name.
pub async fn find_record(
    cluster: &ClusterArgs,
    bucket: &BucketArgs,
    namespace: &str,
    name: &str,
) -> Result<(Option<Record>, Completeness), Error> {
    let (query, mut records) = (ArchiveQuery { namespace, name: Some(name), since: None }, Vec::new());
    let completeness = for_each_record(&bucket.open_all(cluster).await?, query, |record| records.push(record)).await?;
    Ok((records.into_iter().max_by_key(|it| (it.release.created(), progress(&it.release))), completeness))
}

pub fn not_found_message(namespace: &str, name: &str) -> String {
    format!("the archive has no release {namespace}/{name}: see `yardmaster release list --archived`")
}

/// Of two copies of one release, the later has the greater value.
fn progress(release: &ReleaseEvent) -> (i32, usize) {
    (release.execution().round, release.execution().decided_action_count())
}
