//! When each run and release reached each milestone.
//!
//! The times come from the benchmark's own watches, so taking them puts no load on the process that is measured.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use kube::ResourceExt;
use kube::api::DynamicObject;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::SetOnce;
use tokio::task::JoinSet;

use super::error::Result;
use super::testbed::{Testbed, new_watch};
use super::wait::with_timeout;
use crate::api::PipelineRunReport;
use crate::runtime::client::{Collection, Selector};
use crate::runtime::object::{Object, text_at};
use crate::runtime::watch::Change;
use crate::tekton::{self, Run};

/// The label on each run that the benchmark waits for.
pub const RUN_LABEL: &str = "benchmark";

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Milestone {
    /// The run exists, and is not pending.
    Started,
    Ended,
    /// The release's status records the run as completed.
    Recorded,
    /// The run's PipelineRunReport says that it has ended.
    Reported,
    /// The run has ended, and no longer has the hub's finalizer.
    FinalizerRemoved,
    /// The release's phase is `Completed`. This is the only milestone of a release and not of a run.
    Completed,
}

/// Keyed by the milestone and an id: `<release>-<stage>` for a run, and `<release>` for a release.
type Times = Mutex<BTreeMap<(Milestone, String), Arc<SetOnce<Instant>>>>;

#[derive(Default)]
pub struct Milestones {
    times: Arc<Times>,
    watches: JoinSet<()>,
}

impl Milestones {
    /// Starts watching only the runs.
    pub fn watch_runs(testbed: &Testbed) -> Result<Self> {
        let mut milestones = Self::default();
        for worker in &testbed.workers {
            let runs = worker.client.collection_at(tekton::runs_path(""));
            milestones.record_from(runs, Selector::labels(RUN_LABEL), reached_by_run)?;
        }
        Ok(milestones)
    }

    /// Starts watching runs, reports and `releases`. Those may be the hub's or the peer's, whose statuses have the same
    /// shape.
    pub fn watch(testbed: &Testbed, releases: Collection) -> Result<Self> {
        let mut milestones = Self::watch_runs(testbed)?;
        milestones.record_from(
            testbed.hub.client.objects::<PipelineRunReport>(""),
            Selector::default(),
            reached_by_report,
        )?;
        milestones.record_from(releases, Selector::default(), reached_by_release)?;
        Ok(milestones)
    }

    /// When `id` reached `milestone`. Waits if it has yet to.
    pub async fn time_of(&self, milestone: Milestone, id: &str) -> Result<Instant> {
        with_timeout(&format!("{id} to be {milestone:?}"), time_cell(&self.times, (milestone, id.to_owned())).wait())
            .await
            .copied()
    }

    fn record_from<T: Object>(
        &mut self,
        objects: Collection,
        selector: Selector,
        read: fn(&T) -> Reached,
    ) -> Result<()> {
        let times = self.times.clone();
        self.watches.spawn(new_watch(objects, selector)?.run(move |change| {
            let now = Instant::now();
            let objects = match change {
                Ok(Change::Listed(objects, _)) => objects,
                Ok(Change::Applied(object)) => vec![object],
                Ok(Change::Deleted(..)) | Err(_) => Vec::new(),
            };
            // Only the first sighting counts.
            objects.iter().flat_map(|object| read(object)).for_each(|reached| _ = time_cell(&times, reached).set(now));
            std::future::ready(())
        }));
        Ok(())
    }
}

fn time_cell(times: &Times, key: (Milestone, String)) -> Arc<SetOnce<Instant>> {
    times.lock().entry(key).or_default().clone()
}

type Reached = Vec<(Milestone, String)>;

/// The `<release>-<stage>` of a run. The hub, the floor and the peer all name a run `<release>-<stage>-<suffix>`.
fn stage_id(run: &str) -> String {
    run.rsplit_once('-').unwrap_or_default().0.to_owned()
}

fn reached_by_run(run: &Run) -> Reached {
    let has_ended = run.phase.has_ended();
    let all = [
        (Milestone::Started, !run.is_spec_pending),
        (Milestone::Ended, has_ended),
        (Milestone::FinalizerRemoved, has_ended && run.finalizer_index.is_none()),
    ];
    all.into_iter().filter(|(_, is_reached)| *is_reached).map(|(it, _)| (it, stage_id(&run.key.name))).collect()
}

fn reached_by_report(report: &PipelineRunReport) -> Reached {
    let has_ended = report.status.as_ref().is_some_and(|status| status.phase.has_ended());
    Vec::from_iter(has_ended.then(|| (Milestone::Reported, stage_id(&report.spec.name))))
}

fn reached_by_release(release: &DynamicObject) -> Reached {
    let records = release.data.pointer("/status/pipelineRuns").and_then(Value::as_array).into_iter().flatten();
    let recorded = records.filter(|record| text_at(record, "/status") == "Completed");
    let is_completed = text_at(&release.data, "/status/phase") == "Completed";
    recorded
        .map(|record| (Milestone::Recorded, stage_id(text_at(record, "/name"))))
        .chain(is_completed.then(|| (Milestone::Completed, release.name_any())))
        .collect()
}
