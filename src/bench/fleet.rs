//! `yardmaster bench fleet`: one hub with many workers, a tenth of which hang.

use std::time::{Duration, Instant};

use serde_json::json;

use super::error::Result;
use super::figures::{AtMost, Table, millis, percentile};
use super::first_run::FirstRuns;
use super::hub::HubProcess;
use super::milestones::{Milestone, Milestones};
use super::setup::Setup;
use super::testbed::{NAMESPACE, Testbed, for_each_concurrently};
use super::workload::{self, CALENDAR, STAGES, YARDMASTER};
use crate::api::{ReleaseCalendar, ReleaseEvent, WorkerCluster};
use crate::sandbox::Relay;

const WORKERS: [usize; 3] = [1000, 200, 20];
const RELEASES: usize = 100;

/// This many workers have a real API server, at most. The others are idle stand-ins.
const REAL_WORKERS: usize = 110;

/// How long the idle hub is measured. It is long enough for each of its periodic jobs to run once.
const IDLE_PERIOD: Duration = Duration::from_secs(60);

struct Figures {
    heading: String,
    workers: usize,
    end_to_release: Vec<Duration>,
    end_to_report: Vec<Duration>,
    connected_after: Duration,
    idle_percent: f64,
    /// For each healthy worker.
    idle_requests_a_minute: f64,
    peak_mib: f64,
    sockets: f64,
    failover: Duration,
}

/// Measures fleets of three sizes. Another build gets the two smaller ones.
pub async fn run(setup: &Setup) -> Result<Table> {
    let mut sizes = Vec::from(WORKERS.map(|workers| setup.scaled(workers).max(2)));
    sizes.dedup();
    let (mut hubs, mut others) = (Vec::new(), Vec::new());
    for (position, workers) in sizes.into_iter().enumerate() {
        hubs.push(run_trial(setup, workers, workers.to_string()).await?);
        if let Some(other) = setup.other().filter(|_| position > 0) {
            others.push(run_trial(&other, workers, format!("OTHER {workers}")).await?);
        }
    }
    Ok(table(&hubs, &others))
}

/// Each list ends with its smallest fleet.
fn table(hubs: &[Figures], others: &[Figures]) -> Table {
    let mut table = Table::new(hubs.iter().chain(others).map(|figures| figures.heading.clone()));
    // `figure` also gets the smallest fleet of the same build.
    let mut add = |name: &str, figure: &dyn Fn(&Figures, &Figures) -> Option<f64>, limit: Option<f64>| {
        let values = [hubs, others].into_iter().flat_map(|all| all.iter().map(move |it| figure(it, all.last()?)));
        table.add(name, values, limit.map(AtMost));
    };
    let time = |times: &[Duration], percent| Some(millis(percentile(times.iter().copied(), percent)));
    let for_each_worker = |figure: fn(&Figures) -> f64| {
        move |it: &Figures, smallest: &Figures| {
            let more = Some(it.workers - smallest.workers).filter(|more| *more > 0)?;
            Some((figure(it) - figure(smallest)) / more as f64)
        }
    };
    let slowest = hubs.last().and_then(|smallest| time(&smallest.end_to_release, 99));
    add("A run's end to its release, median (ms)", &|it, _| time(&it.end_to_release, 50), None);
    add("  99th percentile", &|it, _| time(&it.end_to_release, 99), slowest.map(|it| (3.0 * it).max(250.0)));
    add("A run's end to its report, median (ms)", &|it, _| time(&it.end_to_report, 50), None);
    add("  99th percentile", &|it, _| time(&it.end_to_report, 99), None);
    add("All workers connected after (s)", &|it, _| Some(it.connected_after.as_secs_f64()), None);
    add("Idle CPU (% of a core)", &|it, _| Some(it.idle_percent), None);
    let half_of_the_other = others.first().map(|other| other.idle_requests_a_minute / 2.0);
    add("Idle requests to a worker, a minute", &|it, _| Some(it.idle_requests_a_minute), half_of_the_other);
    add("Peak memory (MiB)", &|it, _| Some(it.peak_mib), None);
    add("  for each further worker", &for_each_worker(|it| it.peak_mib), Some(0.15));
    add("Sockets", &|it, _| Some(it.sockets), None);
    add("  for each further worker", &for_each_worker(|it| it.sockets), Some(1.2));

    // This target is for the second of three fleets.
    let failovers = hubs.iter().chain(others).map(|it| Some(it.failover.as_secs_f64()));
    let limit = hubs.get(2).map(|smallest| AtMost(2.0 * smallest.failover.as_secs_f64()));
    table.add_with_target_for(1, "From SIGTERM to the standby's first run (s)", failovers, limit);
    table
}

async fn run_trial(setup: &Setup, workers: usize, heading: String) -> Result<Figures> {
    let (testbed, names) = (Testbed::start().await?, workload::names("w", workers));
    let (real, stand_ins) = names.split_at(workers.min(setup.scaled(REAL_WORKERS).max(2)));
    let relays = [add_workers(&testbed, real).await?, add_stand_ins(&testbed, stand_ins).await?];
    let workers = names.iter().zip(relays.iter().flatten()).enumerate();
    let (hanging, healthy): (Vec<_>, Vec<_>) = workers.partition(|(number, _)| number % 10 == 0);
    (setup.progress)(&format!("{} workers, {} of them real, {} hanging", names.len(), real.len(), hanging.len()));
    let milestones = &Milestones::watch(&testbed, testbed.hub.client.objects::<ReleaseEvent>(""))?;
    let (began, hub) = (Instant::now(), HubProcess::start(setup, &testbed).await?);
    hub.until_workers_are_up(names.len()).await?;
    let connected_after = began.elapsed();
    hub.until_quiet(setup).await?;

    // Each real worker that hangs has a run under way. The other releases begin before the hub has noticed.
    for_each_concurrently(&hanging, async |(number, (name, relay))| {
        if *number < real.len() {
            YARDMASTER.submit(&testbed.hub, name, name).await?;
            milestones.time_of(Milestone::Started, &format!("{name}-build")).await?;
        }
        relay.silence();
        Ok(())
    })
    .await?;
    let busy = Vec::from_iter(healthy.iter().filter(|(number, _)| *number < real.len()).map(|(_, (name, _))| *name));
    let releases = workload::names("r", setup.scaled(RELEASES));
    let submit = async |(release, worker): (&String, &&String)| YARDMASTER.submit(&testbed.hub, worker, release).await;
    for_each_concurrently(releases.iter().zip(busy.iter().cycle()), submit).await?;
    hub.process.while_running(workload::until_cleaned_up(milestones, &releases)).await?;
    let (mut end_to_release, mut end_to_report) = (Vec::new(), Vec::new());
    for stage in workload::stage_ids(&releases) {
        let ended = milestones.time_of(Milestone::Ended, &stage).await?;
        end_to_release.push(milestones.time_of(Milestone::Recorded, &stage).await? - ended);
        end_to_report.push(milestones.time_of(Milestone::Reported, &stage).await? - ended);
    }

    let take_requests = || healthy.iter().map(|(_, (_, relay))| relay.take_calls().len()).sum::<usize>() as f64;
    let (period, _) = (setup.scaled_duration(IDLE_PERIOD), take_requests());
    let idle_percent = hub.process.percent_busy_for(period).await?;
    let namespace = busy.first().ok_or("no worker is healthy")?;
    Ok(Figures {
        heading,
        workers: names.len(),
        end_to_release,
        end_to_report,
        connected_after,
        idle_percent,
        idle_requests_a_minute: take_requests() / healthy.len() as f64 * 60.0 / period.as_secs_f64(),
        peak_mib: hub.process.peak_mib()?,
        sockets: hub.process.sockets()? as f64,
        failover: FirstRuns { setup, testbed: &testbed, milestones, namespace }.after_a_failover(hub).await?,
    })
}

async fn add_stand_ins(testbed: &Testbed, names: &[String]) -> Result<Vec<Relay>> {
    let mut relays = Vec::new();
    for name in names {
        relays.push(Relay::to_an_idle_worker(name).await?);
    }
    let register =
        async |(name, relay): (&String, &Relay)| testbed.register_worker(name, &relay.kubeconfig("any")).await;
    for_each_concurrently(names.iter().zip(&relays), register).await?;
    Ok(relays)
}

/// Registers a worker for each name: a namespace on one of the two API servers, behind a relay of its own. Each also
/// gets a calendar that runs on it.
async fn add_workers(testbed: &Testbed, names: &[String]) -> Result<Vec<Relay>> {
    workload::add_templates(&testbed.hub, "1s").await?;
    // The last stage has `soakBefore`, so that the outcome before it cannot share a status write with the next claim.
    let stages = STAGES.map(|name| json!({"name": name, "soakBefore": if name == "deploy" { "2s" } else { "0s" }}));
    let mut relays = Vec::new();
    for (number, name) in names.iter().enumerate() {
        let (worker, metadata) = (testbed.worker(number), json!({"name": name}));
        let relay = worker.cluster.relay().await?;
        tokio::try_join!(worker.add_namespace(name), testbed.hub.add_namespace(name))?;
        let spec = json!({"secretRef": metadata, "namespaces": [name]});
        testbed.hub.create::<WorkerCluster>("", json!({"metadata": metadata, "spec": spec})).await?;
        testbed.register_worker(name, &relay.kubeconfig(worker.cluster.admin_token())).await?;
        let params = json!([{"name": "_cluster", "value": name}]);
        let spec =
            json!({"templateRef": {"namespace": NAMESPACE, "name": "stages"}, "params": params, "pipelines": stages});
        testbed.hub.create::<ReleaseCalendar>(name, json!({"metadata": {"name": CALENDAR}, "spec": spec})).await?;
        relays.push(relay);
    }
    Ok(relays)
}
