//! Filling a cluster with finished releases, as copies of one that a hub has run.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::error::Result;
use super::setup::Setup;
use super::testbed::{NAMESPACE, Testbed, for_each_concurrently};
use super::workload::YARDMASTER;
use crate::api::names::{Digest, unique_name};
use crate::api::{ReleaseEvent, ReleaseEventStatus, labels};
use crate::runtime::conditions::whole_seconds;

/// The releases share this many names, so that each series is long.
const RELEASE_NAMES: usize = 40;

/// Adds `count` releases, which ended evenly over the last `period`. Their runs are gone as if pruned.
pub async fn add(
    setup: &Setup,
    testbed: &Testbed,
    model: &ReleaseEventStatus,
    (count, period): (usize, SignedDuration),
) -> Result<()> {
    let (releases, names, now) =
        (YARDMASTER.releases(&testbed.hub, NAMESPACE), setup.scaled(RELEASE_NAMES), Timestamp::now());
    for_each_concurrently(0..count, async |number| {
        let mut release: ReleaseEvent = serde_json::from_value(YARDMASTER.release_manifest(&format!("old{number}")))?;
        release.spec.release_name = Some(format!("service{}", number % names));
        release.annotations_mut().insert(labels::SEALED.to_owned(), format!("old{number}"));
        let release = releases.create::<ReleaseEvent>(&release).await?;
        let mut status = status_of(model, &release, number, names);
        let ended = whole_seconds(now - period.mul_f64(1.0 - number as f64 / count as f64));
        status.conditions.iter_mut().for_each(|condition| condition.last_transition_time = ended.clone());
        status.overtaken_by = (number + names < count).then(|| format!("old{}", number + names));
        releases.replace_status(&*release, &status).await?;
        Ok(())
    })
    .await
}

/// The status of the release with this `number`, where the releases share `names` names round-robin.
fn status_of(model: &ReleaseEventStatus, release: &ReleaseEvent, number: usize, names: usize) -> ReleaseEventStatus {
    let mut status = ReleaseEventStatus {
        key: release.run_key().to_owned(),
        release_name: release.spec.release_name.clone().unwrap_or_default(),
        sequence: i64::try_from(number / names + 1).ok(),
        ..model.clone()
    };
    for record in &mut status.execution.pipeline_runs {
        record.name = unique_name(&format!("old{number}-{}", record.pipeline), &[&status.key]);
        record.uid = Some(Digest::of(&[&record.name]).chars().take(status.key.len()).collect());
    }
    status
}
