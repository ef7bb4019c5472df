//! A hub that has been at work for long: many finished releases with their reports, and many collected runs.

use std::ops::Range;
use std::time::{Duration, Instant};

use serde_json::json;

use super::figures::{Table, Target, millis};
use super::milestones::{Milestone, Milestones};
use super::program::Hub;
use super::rig::{Rig, TEAM, for_each, until};
use super::workload::{self, OURS, STAGES};
use super::{Result, Setup};
use crate::api::names::{Digest, unique};
use crate::api::{ReleaseEvent, ReleaseEventStatus, ReportSource};

const RELEASES: usize = 10_000;
const RUNS_PER_RELEASE: usize = 2;

/// The releases are of this many names, so that each has a long line.
const NAMES: usize = 100;

/// Releases for each median.
const SAMPLE: usize = 50;

struct Figures {
    releases: usize,
    hand_over: f64,
    ready: f64,
    cpu: f64,
    peak: f64,
}

pub async fn run(setup: &Setup) -> Result<Table> {
    let rig = Rig::start().await?;
    rig.register_both().await?;
    OURS.install(&rig.hub).await?;
    let source = json!({"metadata": {"name": "foreign"}, "spec": {"selector": {"matchLabels": {"foreign": "yes"}}}});
    rig.hub.create::<ReportSource>(TEAM, source).await?;

    let (full, mut all) = (setup.scaled(RELEASES), vec![measure(setup, &rig, 0).await?]);
    let model = OURS.releases(&rig.hub, TEAM).get::<ReleaseEvent>("at0n0").await?;
    let model = model.and_then(|release| release.status.clone()).ok_or("the first release has no status")?;
    let mut size = 0;
    for next in [full.div_ceil(10), full] {
        (setup.progress)(&format!("Growing to {next} releases and {} collected runs", next * RUNS_PER_RELEASE));
        grow(setup, &rig, &model, std::mem::replace(&mut size, next)..next).await?;
        all.insert(0, measure(setup, &rig, size).await?);
    }

    let mut table = Table::new(all.iter().map(|figures| format!("{} RELEASES", figures.releases)));
    let mut add = |name: &str, figure: fn(&Figures) -> f64, limit: Option<f64>| {
        table.add(name, all.iter().map(figure).map(Some), limit.map(Target::AtMost));
    };
    add("Peak memory (MiB)", |it| it.peak, Some(200.0));
    add("Hand-over, median (ms)", |it| it.hand_over, all.last().map(|empty| 1.2 * empty.hand_over));
    add("CPU per stage (ms)", |it| it.cpu, None);
    add("Ready after (s)", |it| it.ready, None);
    Ok(table)
}

/// Starts a hub, lets it read and look at everything, and then gives it releases one after another.
async fn measure(setup: &Setup, rig: &Rig, releases: usize) -> Result<Figures> {
    (setup.progress)(&format!("Measuring with {releases} releases"));
    let began = Instant::now();
    let (hub, ready) = (Hub::start(setup, rig).await?, began.elapsed().as_secs_f64());
    let milestones = Milestones::watch(rig, OURS.releases(&rig.hub, TEAM))?;
    let release = async |name: &str| {
        OURS.submit(&rig.hub, TEAM, name).await?;
        hub.program.during(milestones.when(Milestone::Completed, name)).await
    };
    release(&format!("at{releases}warm")).await?;
    hub.until_it_rests().await?;

    let (names, before) = (workload::names(&format!("at{releases}n"), setup.scaled(SAMPLE)), hub.program.cpu()?);
    for name in &names {
        release(name).await?;
    }
    workload::until_tidy(&milestones, &names).await?;
    let cpu = millis(hub.program.cpu()? - before) / (names.len() * STAGES.len()) as f64;
    let (hand_over, peak) = (millis(workload::hand_over(&milestones, &names).await?), hub.program.peak_mib()?);
    hub.stop().await?;
    Ok(Figures { releases, hand_over, ready, cpu, peak })
}

/// The releases are copies of one that ran, and their runs have been pruned. A hub writes all the reports.
async fn grow(setup: &Setup, rig: &Rig, model: &ReleaseEventStatus, numbers: Range<usize>) -> Result<()> {
    let releases = OURS.releases(&rig.hub, TEAM);
    for_each(numbers.clone(), async |number| {
        let mut release: ReleaseEvent = serde_json::from_value(OURS.release(&format!("old{number}")))?;
        release.spec.release_name = Some(format!("service{}", number % NAMES));
        let release = releases.create::<ReleaseEvent>(&release).await?;
        releases.replace_status(&*release, &as_finished(model, &release, number)).await?;
        Ok(())
    })
    .await?;
    workload::add_foreign_runs(rig, numbers.start * RUNS_PER_RELEASE..numbers.end * RUNS_PER_RELEASE, 0).await?;

    let (hub, due) = (Hub::start(setup, rig).await?, numbers.len() * (STAGES.len() + RUNS_PER_RELEASE));
    let has_written = async || Ok((hub.metric("cluster_reports_total").await? >= due as f64).then_some(()));
    until("the reports", Duration::from_millis(500), has_written).await?;
    hub.stop().await
}

fn as_finished(model: &ReleaseEventStatus, release: &ReleaseEvent, number: usize) -> ReleaseEventStatus {
    let mut status = ReleaseEventStatus {
        key: release.run_key().to_owned(),
        release_name: release.spec.release_name.clone().unwrap_or_default(),
        sequence: i64::try_from(number / NAMES + 1).ok(),
        overtaken_by: Some(format!("old{}", number + NAMES)),
        ..model.clone()
    };
    for record in &mut status.ledger.pipeline_runs {
        record.name = unique(&format!("old{number}-{}", record.pipeline), &[&status.key]);
        record.uid = Some(Digest::of(&[&record.name]).chars().take(status.key.len()).collect());
    }
    status
}
