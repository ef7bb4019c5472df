//! Whether a `rollbackRef` would have an earlier deployment to go back to.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::api::{DeploymentRecord, ReleaseEvent, SchedulingMode};
use crate::release::model::completed_runs::CompletedRuns;
use crate::release::model::deployments::{StageTarget, previous_deployment};
use crate::release::model::series::{Rank, SeriesKey};
use crate::runtime::object::Key;

/// What the reader could find out about the deployments of a release's name. By default, that is nothing.
#[derive(Default)]
pub struct DeploymentHistory {
    /// It has what the releases that have ended deployed, even if they were deleted since.
    pub record: Option<Arc<DeploymentRecord>>,
    /// The releases of the series, newest first.
    releases: Vec<Arc<ReleaseEvent>>,
    /// Whether the record and the releases were both read, so that a deployment which they lack does not exist.
    pub is_complete: bool,
}

impl DeploymentHistory {
    pub fn record_key(release: &ReleaseEvent) -> Key {
        SeriesKey::of(release).deployment_record_key()
    }

    /// Adds those of `all` that have the calendar and the release name of `release`.
    pub fn with_releases<'a>(self, release: &ReleaseEvent, all: impl Iterator<Item = &'a Arc<ReleaseEvent>>) -> Self {
        let series = SeriesKey::of(release);
        let mut releases = Vec::from_iter(all.filter(|other| SeriesKey::of(other) == series).cloned());
        releases.sort_by_cached_key(|other| Reverse(Rank::of(other)));
        Self { releases, ..self }
    }

    /// Whether another release is known to be deployed wherever `release` has run in an environment.
    pub fn covers_every_run_of(&self, release: &ReleaseEvent) -> bool {
        let mut runs = release.execution().pipeline_runs.iter().filter(|run| run.environment.is_some() && !run.finally);
        runs.all(|run| !run.may_have_run() || self.has_previous(release, run.stage(), &run.cluster))
    }

    /// Whether the rollback of `stage` on `cluster` is known to get a `_previous`.
    pub(super) fn has_previous(&self, release: &ReleaseEvent, stage: &str, cluster: &str) -> bool {
        // A `Single` or `Divide` policy may have picked another worker last time, so any worker counts.
        let any_worker_counts =
            release.execution().placement(stage).is_some_and(|it| it.mode != SchedulingMode::Duplicate);
        let target = StageTarget { stage, cluster: (!any_worker_counts).then_some(cluster) };
        let all_runs = Vec::from_iter(self.releases.iter().map(|other| CompletedRuns::own(other)));
        previous_deployment(self.record.as_deref(), &all_runs, &BTreeSet::from([release.run_key()]), target).is_some()
    }
}
