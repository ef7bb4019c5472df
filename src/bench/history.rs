//! `yardmaster bench history`: a hub with many finished three-stage releases, and their reports.

use std::time::{Duration, Instant};

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::error::Result;
use super::figures::{AtMost, Table};
use super::finished_releases;
use super::first_run::FirstRuns;
use super::hub::HubProcess;
use super::milestones::Milestones;
use super::setup::Setup;
use super::testbed::{NAMESPACE, Testbed, hub_namespace};
use super::wait::poll_until;
use super::workload::{STAGES, YARDMASTER};
use crate::api::ReleaseEvent;
use crate::hub::RETIREMENT_MARKER;

const RELEASES: usize = 20_000;

/// The releases ended within this long. It is less than the longest `retireAfter`.
const PERIOD: SignedDuration = SignedDuration::from_hours(29 * 24);

const POLL_INTERVAL: Duration = Duration::from_millis(500);

struct Figures {
    heading: String,
    peak_mib: f64,
    restart: Duration,
    failover: Duration,
    upgrade: Option<Upgrade>,
}

/// The first start of a hub that finds no release retired.
struct Upgrade {
    ready_after: Duration,
    done_after: Duration,
    peak_mib: f64,
}

/// Measures the whole history, a tenth of it, and none.
pub async fn run(setup: &Setup) -> Result<Table> {
    let (releases, mut hubs, mut others) = (setup.scaled(RELEASES), Vec::new(), Vec::new());
    for size in [releases, releases / 10, 0] {
        let (hub, other) = run_trial(setup, size).await?;
        hubs.push(hub);
        others.extend(other);
    }
    let mut table = Table::new(hubs.iter().chain(&others).map(|figures| figures.heading.clone()));
    let mut add = |name: &str, figure: fn(&Figures) -> Option<f64>, times_empty: Option<f64>| {
        let limit = times_empty.and_then(|factor| Some(factor * figure(hubs.last()?)?));
        table.add(name, hubs.iter().chain(&others).map(figure), limit.map(AtMost));
    };
    add("Peak memory (MiB)", |it| Some(it.peak_mib), Some(1.5));
    add("From a restart to the first run (s)", |it| Some(it.restart.as_secs_f64()), Some(3.0));
    add("From SIGTERM to the standby's first run (s)", |it| Some(it.failover.as_secs_f64()), Some(2.0));
    add("The first start: ready after (s)", |it| Some(it.upgrade.as_ref()?.ready_after.as_secs_f64()), None);
    add("  all labelled after (s)", |it| Some(it.upgrade.as_ref()?.done_after.as_secs_f64()), None);
    add("  peak memory (MiB)", |it| Some(it.upgrade.as_ref()?.peak_mib), None);
    Ok(table)
}

/// If there is another build, that one writes the history and is measured first, as before an upgrade.
async fn run_trial(setup: &Setup, releases: usize) -> Result<(Figures, Option<Figures>)> {
    (setup.progress)(&format!("Writing {releases} releases and {} reports", releases * STAGES.len()));
    let (testbed, other) = (Testbed::start().await?, setup.other());
    testbed.register_both_workers().await?;
    YARDMASTER.install_calendar(&testbed.hub).await?;
    let retiring_none = if other.is_some() { json!({}) } else { json!({"retireAfter": "720h"}) };
    write_history(other.as_ref().unwrap_or(setup), &testbed, releases, retiring_none).await?;
    let of_other = match &other {
        Some(other) => Some(measure(other, &testbed, format!("OTHER {releases}")).await?),
        None => None,
    };
    let upgrade = Some(start_for_the_first_time(setup, &testbed).await?);
    Ok((Figures { upgrade, ..measure(setup, &testbed, releases.to_string()).await? }, of_other))
}

/// Has a hub run one release, copies that, and has a hub write the copies' reports.
async fn write_history(setup: &Setup, testbed: &Testbed, count: usize, config: serde_json::Value) -> Result<()> {
    let (hub, releases) = (HubProcess::start(setup, testbed).await?, YARDMASTER.releases(&testbed.hub, NAMESPACE));
    YARDMASTER.submit(&testbed.hub, NAMESPACE, "model").await?;
    let settled = async || {
        let model = releases.get::<ReleaseEvent>("model").await?.filter(|release| release.is_settled());
        Ok(model.and_then(|release| release.status.clone()))
    };
    let model = hub.process.while_running(poll_until("the first release", POLL_INTERVAL, settled)).await?;
    hub.stop().await?;
    finished_releases::add(setup, testbed, &model, (count, PERIOD)).await?;

    let (hub, expected) = (HubProcess::start_with(setup, testbed, config).await?, (count * STAGES.len()) as f64);
    let has_written = async || Ok((hub.metric("cluster_reports_total").await? >= expected).then_some(()));
    hub.process.while_running(poll_until("the reports", POLL_INTERVAL, has_written)).await?;
    hub.stop().await
}

async fn start_for_the_first_time(setup: &Setup, testbed: &Testbed) -> Result<Upgrade> {
    (setup.progress)("Retiring them");
    let markers = testbed.hub.client.objects::<ConfigMap>(&hub_namespace());
    if markers.get::<ConfigMap>(RETIREMENT_MARKER).await?.is_some() {
        markers.delete_by_name(RETIREMENT_MARKER).await?;
    }
    let began = Instant::now();
    let (hub, ready_after) = (HubProcess::start(setup, testbed).await?, began.elapsed());
    let is_done = async || Ok(markers.get::<ConfigMap>(RETIREMENT_MARKER).await?.map(|_| began.elapsed()));
    let done_after = hub.process.while_running(poll_until("the labels", POLL_INTERVAL, is_done)).await?;
    hub.until_quiet(setup).await?;
    let peak_mib = hub.process.peak_mib()?;
    hub.stop().await.map(|()| Upgrade { ready_after, done_after, peak_mib })
}

async fn measure(setup: &Setup, testbed: &Testbed, heading: String) -> Result<Figures> {
    (setup.progress)(&format!("Measuring {heading}"));
    let milestones = &Milestones::watch_runs(testbed)?;
    let first_runs = FirstRuns { setup, testbed, milestones, namespace: NAMESPACE };
    let (restart, hub) = first_runs.after_a_restart().await?;
    hub.until_quiet(setup).await?;
    let peak_mib = hub.process.peak_mib()?;
    Ok(Figures { heading, peak_mib, restart, failover: first_runs.after_a_failover(hub).await?, upgrade: None })
}
