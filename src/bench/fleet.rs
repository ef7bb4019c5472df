//! Many workers, a tenth of them hanging.

use std::time::{Duration, Instant};

use serde_json::json;

use super::figures::{Table, Target, millis, percentile};
use super::milestones::{Milestone, Milestones};
use super::program::Hub;
use super::rig::{Rig, TEAM, for_each};
use super::workload::{self, CALENDAR, OURS, STAGES};
use super::{Result, Setup};
use crate::api::{ReleaseCalendar, ReleaseEvent, WorkerCluster};
use crate::sandbox::Relay;

const WORKERS: usize = 200;

/// The time over which each sound worker gets one release, and for which the idle hub is watched. It
/// holds one of everything that the hub does by the clock.
const PERIOD_MS: usize = 60_000;

struct Figures {
    workers: usize,
    to_release: Vec<Duration>,
    to_report: Vec<Duration>,
    idle_percent: f64,
    peak: f64,
    sockets: usize,
    ready: Duration,
    connected: Duration,
}

pub async fn run(setup: &Setup) -> Result<Table> {
    let workers = setup.scaled(WORKERS).max(2);
    let mut all = vec![trial(setup, workers).await?];
    if workers / 10 >= 2 {
        all.push(trial(setup, workers / 10).await?);
    }
    let mut table = Table::new(all.iter().map(|figures| format!("{} WORKERS", figures.workers)));
    let mut add = |name: &str, figure: fn(&Figures) -> f64, limit: Option<f64>| {
        table.add(name, all.iter().map(figure).map(Some), limit.map(Target::AtMost));
    };
    add("A run's end to its release, median (ms)", |it| millis(percentile(it.to_release.clone(), 50)), None);
    add("  99th percentile", |it| millis(percentile(it.to_release.clone(), 99)), Some(250.0));
    add("A run's end to its report, median (ms)", |it| millis(percentile(it.to_report.clone(), 50)), None);
    add("  99th percentile", |it| millis(percentile(it.to_report.clone(), 99)), Some(2000.0));
    add("Ready after (s)", |it| it.ready.as_secs_f64(), Some(5.0));
    add("All sound workers connected after (s)", |it| it.connected.as_secs_f64(), None);
    add("Idle CPU (% of a core)", |it| it.idle_percent, Some(3.0));
    add("Peak memory (MiB)", |it| it.peak, None);
    add("Sockets", |it| it.sockets as f64, None);
    Ok(table)
}

async fn trial(setup: &Setup, workers: usize) -> Result<Figures> {
    let (hanging, period) = (workers.div_ceil(10), Duration::from_millis(setup.scaled(PERIOD_MS) as u64));
    (setup.progress)(&format!("{workers} workers, {hanging} of them hanging"));
    let (rig, names) = (Rig::start().await?, workload::names("w", workers));
    let relays = add_workers(&rig, &names).await?;
    let milestones = Milestones::watch(&rig, rig.hub.client.objects::<ReleaseEvent>(""))?;
    let hub = Hub::start(setup, &rig).await?;
    hub.until_workers_are_up(workers).await?;

    // Each of these goes silent with a run under way. The hub has yet to notice when the others' releases begin.
    let (doomed, sound) = names.split_at(hanging);
    for_each(doomed.iter().zip(&relays), async |(name, relay)| {
        OURS.submit(&rig.hub, name, name).await?;
        milestones.when(Milestone::Started, &format!("{name}-build")).await.map(|_| relay.silence())
    })
    .await?;
    let mut ticks = tokio::time::interval(period / u32::try_from(sound.len())?);
    for name in sound {
        ticks.tick().await;
        OURS.submit(&rig.hub, name, name).await?;
    }
    hub.program.during(workload::until_tidy(&milestones, sound)).await?;
    let (mut to_release, mut to_report) = (Vec::new(), Vec::new());
    for stage in workload::stages(sound) {
        let ended = milestones.when(Milestone::Ended, &stage).await?;
        to_release.push(milestones.when(Milestone::Recorded, &stage).await? - ended);
        to_report.push(milestones.when(Milestone::Reported, &stage).await? - ended);
    }

    let idle_percent = hub.program.percent_busy_for(period).await?;
    let (peak, sockets) = (hub.program.peak_mib()?, hub.program.sockets()?);

    hub.stop().await?;
    let began = Instant::now();
    let (hub, ready) = (Hub::start(setup, &rig).await?, began.elapsed());
    hub.until_workers_are_up(sound.len()).await?;
    Ok(Figures { workers, to_release, to_report, idle_percent, peak, sockets, ready, connected: began.elapsed() })
}

/// Each is a namespace on one of the two API servers, behind a relay of its own, with a calendar that uses it.
async fn add_workers(rig: &Rig, names: &[String]) -> Result<Vec<Relay>> {
    workload::add_templates(&rig.hub, "1s").await?;
    // The last stage soaks, so that one outcome in three has no claim to share a write with.
    let stages = STAGES.map(|name| json!({"name": name, "soakBefore": if name == "deploy" { "2s" } else { "0s" }}));
    let mut relays = Vec::new();
    for (number, name) in names.iter().enumerate() {
        let (site, metadata) = (rig.worker(number), json!({"name": name}));
        let relay = site.cluster.relay().await?;
        tokio::try_join!(site.add_namespace(name), rig.hub.add_namespace(name))?;
        let spec = json!({"secretRef": metadata, "namespaces": [name]});
        rig.hub.create::<WorkerCluster>("", json!({"metadata": metadata, "spec": spec})).await?;
        rig.register(name, &relay.kubeconfig(site.cluster.admin_token())).await?;
        let params = json!([{"name": "_cluster", "value": name}]);
        let spec = json!({"templateRef": {"namespace": TEAM, "name": "stages"}, "params": params, "pipelines": stages});
        rig.hub.create::<ReleaseCalendar>(name, json!({"metadata": {"name": CALENDAR}, "spec": spec})).await?;
        relays.push(relay);
    }
    Ok(relays)
}
