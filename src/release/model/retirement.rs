//! Which finished releases no plan will read again, so that the hub can [retire](crate::retired) them.
//!
//! A plan looks back for the nearest release of a name that serves some purpose, such as being `_previous`. A release is
//! *replaced* once newer ones serve each of its purposes. Only final releases count as replacements, since any other
//! could yet be rolled back. That cannot be undone, so a stale cache can only delay a retirement.

use std::collections::{BTreeMap, BTreeSet};

use internment::ArcIntern;
use jiff::Timestamp;

use super::calendar_ref::CalendarRef;
use super::series::SeriesKey;
use crate::api::end_reasons::LEFT_RUNNING;
use crate::api::{DeploymentOrder, Phase, ReleaseEvent, RunRecord, RunStatus, labels};
use crate::retired::Outline;
use crate::runtime::object::{Key, Object};
use crate::runtime::watch::Change;

/// Why a plan may look for a release.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
enum Purpose {
    /// To number the next release.
    Sequence,
    /// As the predecessor that a `runAfter` picks.
    Predecessor,
    /// As a release that supersedes an older one that waits.
    Successor,
    /// As `_previous`.
    Previous,
    /// As `_previous` of this stage, if it is in an environment, or as a failure there that has yet to be mended.
    PreviousAt(String),
    /// To write into the `DeploymentRecord` what a stage has left on a worker.
    Unrecorded { stage: String, cluster: String },
}

/// What the rule reads of one release.
pub struct Standing {
    is_final: bool,
    is_ordinary: bool,
    time: Option<Timestamp>,
    order: DeploymentOrder,
    /// What it may be needed for, and what it serves in the place of an older release.
    purposes: ArcIntern<(BTreeSet<Purpose>, BTreeSet<Purpose>)>,
}

impl Standing {
    pub fn of(release: &ReleaseEvent) -> Self {
        let (execution, phase) = (release.execution(), release.phase());
        let has_completed = |stage: &&str| execution.has_deployed_stage(stage);
        let stages = BTreeSet::from_iter(execution.pipeline_runs.iter().map(RunRecord::stage));
        let mut needed_for: BTreeSet<_> = [
            Some(Purpose::Sequence),
            (phase != Phase::Superseded).then_some(Purpose::Predecessor),
            (!matches!(phase, Phase::Superseded | Phase::Cancelled)).then_some(Purpose::Successor),
            release.is_deployed().then_some(Purpose::Previous),
        ]
        .into_iter()
        .flatten()
        .chain(stages.into_iter().filter(has_completed).map(|stage| Purpose::PreviousAt(stage.to_owned())))
        .collect();

        let target = |it: &RunRecord| Purpose::Unrecorded { stage: it.stage().to_owned(), cluster: it.cluster.clone() };
        let runs = execution.pipeline_runs.iter().filter(|record| record.uid.is_some());
        let deployed = runs.clone().filter(|record| release.is_deployed() && record.status == RunStatus::Completed);
        let serves = needed_for.iter().cloned().chain(deployed.map(target)).collect();
        // The delivery metrics count a failure as restored by the next deployment, even across a restart.
        let failed = runs.clone().filter(|record| record.status != RunStatus::Completed && phase == Phase::Failed);
        needed_for.extend(failed.map(|record| Purpose::PreviousAt(record.stage().to_owned())));
        // The record is written before the annotation, which a release from an earlier version lacks.
        needed_for.extend(runs.filter(|_| !release.has_sealed_annotation()).map(target));
        Self {
            is_final: release.is_final() && !release.is_deleting() && !execution.is_from_a_later_version(),
            is_ordinary: release.is_ordinary(),
            time: release.time(),
            order: release.deployment_order(),
            purposes: ArcIntern::new((needed_for, serves)),
        }
    }

    /// `newer` is the rest of the series, nearest first. No more of it is taken than is needed to tell.
    pub fn is_replaced_by(&self, newer: impl Iterator<Item = impl std::borrow::Borrow<Self>>) -> bool {
        let mut unserved = Vec::from_iter(&self.purposes.0);
        for other in newer {
            let other = other.borrow();
            // That release can still run, and would look back past the newer ones.
            if !other.is_final {
                return false;
            }
            if other.is_ordinary && other.time >= self.time && other.order >= self.order {
                unserved.retain(|purpose| !other.purposes.1.contains(purpose));
            }
            if unserved.is_empty() {
                return true;
            }
        }
        false
    }
}

/// Whether the release's own state lets it be retired.
pub fn may_be_retired(release: &ReleaseEvent) -> bool {
    let execution = release.execution();
    // If such a run turns up, its record says whether to stop it.
    let may_still_run = |record: &RunRecord| record.was_closed_unobserved() || record.has_reason(LEFT_RUNNING);
    release.is_final()
        && !release.is_deleting()
        && !execution.is_from_a_later_version()
        && !labels::RELEASE_FINALIZERS.iter().any(|finalizer| release.has_finalizer(finalizer))
        && release.notifications().is_empty()
        && !execution.pipeline_runs.iter().any(may_still_run)
        // A group reads its members, and a `runAfter` picks one of its own group however old.
        && release.group().is_none()
}

/// The predecessors that the release is bound to. Only the hub binds, and only where the predecessor's namespace allows
/// it, so a `runAfter` alone keeps nothing in another namespace.
pub fn bound_predecessors(release: &ReleaseEvent) -> Vec<Key> {
    let own_namespace = release.metadata.namespace.as_deref().unwrap_or_default();
    let bindings = release.status.iter().flat_map(|status| &status.run_after);
    bindings.map(|binding| Key::new(binding.namespace.as_deref().unwrap_or(own_namespace), &binding.release)).collect()
}

/// The highest `status.sequence` that a retired release of each series has. If someone deletes the newer releases, the
/// next one must not repeat it.
#[derive(Default)]
pub struct RetiredSequences(BTreeMap<SeriesKey, i64>);

impl RetiredSequences {
    pub fn apply(&mut self, change: Change<Outline>) {
        match change {
            Change::Listed(all, _) => {
                self.0.clear();
                all.iter().for_each(|release| self.add(release));
            }
            Change::Applied(release) => self.add(&release),
            Change::Deleted(..) => {}
        }
    }

    pub fn highest(&self, series: &SeriesKey) -> i64 {
        self.0.get(series).copied().unwrap_or(0)
    }

    fn add(&mut self, release: &Outline) {
        let calendar = CalendarRef::new(&release.key().namespace, &release.shared.calendar);
        let highest = self.0.entry(SeriesKey { name: release.shared.release_name.clone(), calendar }).or_default();
        *highest = release.finish_order.map_or(0, |order| order.sequence).max(*highest);
    }
}
