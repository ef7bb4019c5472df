//! `yardmaster bench history`: a hub with many finished releases, their reports, and many collected runs.

use std::time::{Duration, Instant};

use kube::ResourceExt;
use serde_json::json;

use super::error::{Error, Result};
use super::figures::{Table, Target, millis};
use super::hub::{HubProcess, IDLE_WINDOW};
use super::milestones::{Milestone, Milestones};
use super::setup::Setup;
use super::testbed::{NAMESPACE, Testbed, for_each_concurrently};
use super::wait::poll_until;
use super::workload::{self, STAGES, YARDMASTER};
use crate::api::names::{Digest, unique_name};
use crate::api::{ReleaseEvent, ReleaseEventStatus, ReportSource, labels};

const RELEASES: usize = 10_000;
const RUNS_PER_RELEASE: usize = 2;

/// The finished releases share this many names, so that each series is long.
const RELEASE_NAMES: usize = 100;

/// How many releases are run for each measurement.
const SAMPLE_SIZE: usize = 50;

/// How long the idle hub is measured: two of the collector's passes.
const IDLE_PERIOD: Duration = Duration::from_secs(20);

/// A small history takes little time to reconcile, so the idle window shrinks with it, down to this.
const MIN_IDLE_WINDOW: Duration = Duration::from_millis(250);

struct Figures {
    hand_over_ms: f64,
    ready_after_seconds: f64,
    cpu_per_stage_ms: f64,
    idle_percent: f64,
    peak_mib: f64,
}

/// A number of finished releases, and how many stages each of them ran.
#[derive(Clone, Copy, Default)]
pub(super) struct HistorySize {
    pub releases: usize,
    pub stages: usize,
}

impl HistorySize {
    fn reports(self) -> usize {
        self.releases * (self.stages + RUNS_PER_RELEASE)
    }
}

/// Measures an empty hub, a tenth of the history, all of it, and then all of it with more stages in each release.
pub async fn run(setup: &Setup) -> Result<Table> {
    let testbed = Testbed::start().await?;
    testbed.register_both_workers().await?;
    YARDMASTER.install_calendar(&testbed.hub).await?;
    let source = json!({"metadata": {"name": "foreign"}, "spec": {"selector": {"matchLabels": {"foreign": "yes"}}}});
    testbed.hub.create::<ReportSource>(NAMESPACE, source).await?;

    let empty = measure(setup, &testbed, HistorySize::default()).await?;
    let model = YARDMASTER.releases(&testbed.hub, NAMESPACE).get::<ReleaseEvent>("at0n0").await?;
    let model = model.and_then(|release| release.status.clone()).ok_or("the first release has no status")?;
    let (releases, mut current) = (setup.scaled(RELEASES), HistorySize::default());
    let mut grow_and_measure = async |releases, stages| {
        let size = HistorySize { releases, stages };
        (setup.progress)(&format!("Growing to {releases} releases and {} reports", size.reports()));
        grow_history(setup, &testbed, &model, std::mem::replace(&mut current, size), size).await?;
        Ok::<_, Error>((format!("{releases} × {stages}"), measure(setup, &testbed, size).await?))
    };
    let (tenth, full) = (grow_and_measure(releases.div_ceil(10), 1).await?, grow_and_measure(releases, 1).await?);
    let more_stages = grow_and_measure(releases, STAGES.len()).await?;

    let limit = 1.2 * empty.hand_over_ms;
    let columns = [full, tenth, ("EMPTY".to_owned(), empty), more_stages];
    let mut table = Table::new(columns.iter().map(|(heading, _)| heading.clone()));
    let mut add = |name: &str, figure: fn(&Figures) -> f64, limit: Option<f64>| {
        table.add(name, columns.iter().map(|(_, figures)| Some(figure(figures))), limit.map(Target::AtMost));
    };
    add("Peak memory (MiB)", |it| it.peak_mib, Some(200.0));
    add("Hand-over, median (ms)", |it| it.hand_over_ms, Some(limit));
    add("CPU per stage (ms)", |it| it.cpu_per_stage_ms, None);
    add("Idle CPU (% of a core)", |it| it.idle_percent, None);
    add("Ready after (s)", |it| it.ready_after_seconds, None);
    Ok(table)
}

/// Starts a hub, waits until it has reconciled the whole history, and then runs releases one after another.
async fn measure(setup: &Setup, testbed: &Testbed, size: HistorySize) -> Result<Figures> {
    (setup.progress)(&format!("Measuring with {} releases", size.releases));
    let (began, prefix) = (Instant::now(), format!("at{}", size.reports()));
    let (hub, ready_after_seconds) = (HubProcess::start(setup, testbed).await?, began.elapsed().as_secs_f64());
    let milestones = Milestones::watch(testbed, YARDMASTER.releases(&testbed.hub, NAMESPACE))?;
    let release = async |name: &str| {
        YARDMASTER.submit(&testbed.hub, NAMESPACE, name).await?;
        hub.process.while_running(milestones.time_of(Milestone::Completed, name)).await
    };
    release(&format!("{prefix}warm")).await?;
    hub.until_idle(setup.scaled_duration(IDLE_WINDOW).max(MIN_IDLE_WINDOW)).await?;

    let (names, before) = (workload::names(&format!("{prefix}n"), setup.scaled(SAMPLE_SIZE)), hub.process.cpu_time()?);
    for name in &names {
        release(name).await?;
    }
    workload::until_cleaned_up(&milestones, &names).await?;
    let cpu_per_stage_ms = millis(hub.process.cpu_time()? - before) / (names.len() * STAGES.len()) as f64;
    let hand_over_ms = millis(workload::median_hand_over(&milestones, &names).await?);
    let idle_percent = hub.process.percent_busy_for(setup.scaled_duration(IDLE_PERIOD)).await?;
    let peak_mib = hub.process.peak_mib()?;
    hub.stop().await?;
    Ok(Figures { hand_over_ms, ready_after_seconds, cpu_per_stage_ms, idle_percent, peak_mib })
}

/// Adds finished releases and runs to collect, and then runs a hub until it has written all the reports.
async fn grow_history(
    setup: &Setup,
    testbed: &Testbed,
    model: &ReleaseEventStatus,
    from: HistorySize,
    to: HistorySize,
) -> Result<()> {
    add_finished_releases(setup, testbed, model, from, to).await?;
    workload::add_unrelated_runs(testbed, from.releases * RUNS_PER_RELEASE..to.releases * RUNS_PER_RELEASE, 0).await?;

    let (hub, expected) = (HubProcess::start(setup, testbed).await?, (to.reports() - from.reports()) as f64);
    let has_written = async || Ok((hub.metric("cluster_reports_total").await? >= expected).then_some(()));
    hub.process.while_running(poll_until("the reports", Duration::from_millis(500), has_written)).await?;
    hub.stop().await
}

/// Their statuses are copies of `model`, and their runs are gone as if pruned.
pub(super) async fn add_finished_releases(
    setup: &Setup,
    testbed: &Testbed,
    model: &ReleaseEventStatus,
    from: HistorySize,
    to: HistorySize,
) -> Result<()> {
    let (releases, mut model) = (YARDMASTER.releases(&testbed.hub, NAMESPACE), model.clone());
    model.execution.pipeline_runs.truncate(to.stages);
    let names = setup.scaled(RELEASE_NAMES);
    // If the number of stages changes, the releases that exist need new statuses too.
    let first = if from.stages == to.stages { from.releases } else { 0 };
    for_each_concurrently(first..to.releases, async |number| {
        let mut release: ReleaseEvent = serde_json::from_value(YARDMASTER.release_manifest(&format!("old{number}")))?;
        release.spec.release_name = Some(format!("service{}", number % names));
        release.annotations_mut().insert(labels::SEALED.to_owned(), format!("old{number}"));
        let release = match number < from.releases {
            true => releases.get(&release.name_any()).await?.ok_or("a release has gone")?,
            false => releases.create::<ReleaseEvent>(&release).await?,
        };
        releases.replace_status(&*release, &finished_status(&model, &release, number, names)).await?;
        Ok(())
    })
    .await
}

/// The status of the finished release with this `number`, where the releases share `names` names round-robin.
fn finished_status(
    model: &ReleaseEventStatus,
    release: &ReleaseEvent,
    number: usize,
    names: usize,
) -> ReleaseEventStatus {
    let mut status = ReleaseEventStatus {
        key: release.run_key().to_owned(),
        release_name: release.spec.release_name.clone().unwrap_or_default(),
        sequence: i64::try_from(number / names + 1).ok(),
        overtaken_by: Some(format!("old{}", number + names)),
        ..model.clone()
    };
    for record in &mut status.execution.pipeline_runs {
        record.name = unique_name(&format!("old{number}-{}", record.pipeline), &[&status.key]);
        record.uid = Some(Digest::of(&[&record.name]).chars().take(status.key.len()).collect());
    }
    status
}
