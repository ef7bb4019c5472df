//! `yardmaster bench growth`: whether ten times the work takes about ten times the CPU time, and what waiting costs.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::PartialObjectMeta;
use serde_json::{Value, json};

use super::error::{Error, Result};
use super::figures::{AtMost, Table, millis};
use super::hub::HubProcess;
use super::milestones::Milestones;
use super::setup::Setup;
use super::testbed::{NAMESPACE, Testbed, WORKERS, for_each_concurrently};
use super::wait::poll_until;
use super::workload::{self, YARDMASTER};
use crate::api::{Phase, ReleaseAction, ReleaseCalendar, ReleaseEvent};
use crate::runtime::client::Selector;

/// Each with its larger size. A release takes at most 128 actions, and each further attempt needs one.
const WORKLOADS: [(Workload, &str, usize); 3] = [
    (Workload::Queue, "releases of one name", 300),
    (Workload::Attempts, "attempts of one release", 120),
    (Workload::Burst, "releases at once", 1000),
];

const WAITING_RELEASES: usize = 1000;
const WAITING_PERIOD: Duration = Duration::from_secs(30);

/// No worker has it.
const MISSING_NAMESPACE: &str = "missing";

#[derive(Clone, Copy)]
enum Workload {
    Queue,
    Attempts,
    Burst,
}

pub async fn run(setup: &Setup) -> Result<Table> {
    let setups = Vec::from_iter([setup.clone()].into_iter().chain(setup.other()));
    let mut table = Table::new(["HUB", "OTHER"].into_iter().take(setups.len()).map(String::from));
    for (workload, name, full) in WORKLOADS {
        let (small, mut times) = (setup.scaled(full / 10), Vec::new());
        for setup in &setups {
            (setup.progress)(&format!("{small} and {} {name}", small * 10));
            times.push(cpu_times(setup, &start_testbed().await?, workload, small).await?);
        }
        table.add(&format!("CPU for {small} {name} (ms)"), times.iter().map(|[small, _]| Some(millis(*small))), None);
        let factors = times.iter().map(|[small, large]| (!small.is_zero()).then(|| large.div_duration_f64(*small)));
        table.add(&format!("  for {}, as a multiple", small * 10), factors, Some(AtMost(12.0)));
    }
    let (waiting, mut rates) = (setup.scaled(WAITING_RELEASES), Vec::new());
    for setup in &setups {
        (setup.progress)(&format!("{waiting} releases that wait for a namespace"));
        rates.push(Some(requests_a_second_while_waiting(setup, waiting).await?));
    }
    table.add(&format!("Requests a second while {waiting} wait for a namespace"), rates, Some(AtMost(1.0)));
    Ok(table)
}

async fn start_testbed() -> Result<Testbed> {
    let testbed = Testbed::start().await?;
    testbed.register_both_workers().await?;
    YARDMASTER.install_calendar(&testbed.hub).await?;
    let mut run = workload::run_manifest("0s", "failing", "1");
    json_patch::merge(&mut run, &json!({"metadata": {"annotations": {"sandbox.yardmaster.dev/outcome": "Failed"}}}));
    let templates = json!({"metadata": {"name": "failing"}, "data": {"build": serde_saphyr::to_string(&run)?}});
    testbed.hub.create::<ConfigMap>(NAMESPACE, templates).await?;
    testbed.hub.create::<ReleaseCalendar>(NAMESPACE, one_stage_calendar("failing", "failing")).await?;
    Ok(testbed)
}

fn one_stage_calendar(name: &str, templates: &str) -> Value {
    let spec = json!({
        "templateRef": {"namespace": NAMESPACE, "name": templates},
        "params": [{"name": "_cluster", "value": WORKERS.first()}],
        "pipelines": [{"name": "build"}],
    });
    json!({"metadata": {"name": name}, "spec": spec})
}

/// The hub's CPU time for this much work, and for ten times as much. It warms up with the former.
async fn cpu_times(setup: &Setup, testbed: &Testbed, workload: Workload, small: usize) -> Result<[Duration; 2]> {
    let hub = HubProcess::start(setup, testbed).await?;
    let milestones = Milestones::watch(testbed, YARDMASTER.releases(&testbed.hub, NAMESPACE))?;
    let cpu_time = async |prefix: &str, size: usize| {
        let (before, names) = (hub.process.cpu_time()?, workload::names(prefix, size));
        let work = async {
            match workload {
                Workload::Queue => submit_all(testbed, &names, Some(prefix)).await?,
                Workload::Burst => submit_all(testbed, &names, None).await?,
                Workload::Attempts => return fail_repeatedly(testbed, prefix, size).await,
            }
            workload::until_cleaned_up(&milestones, &names).await
        };
        hub.process.while_running(work).await?;
        Ok::<_, Error>(hub.process.cpu_time()?.saturating_sub(before))
    };
    cpu_time("warm", small).await?;
    Ok([cpu_time("small", small).await?, cpu_time("large", small * 10).await?])
}

async fn submit_all(testbed: &Testbed, names: &[String], release_name: Option<&str>) -> Result<()> {
    for_each_concurrently(names, async |name| {
        let mut release = YARDMASTER.release_manifest(name);
        json_patch::merge(&mut release, &json!({"spec": {"releaseName": release_name}}));
        YARDMASTER.releases(&testbed.hub, NAMESPACE).create::<PartialObjectMeta>(&release).await?;
        Ok(())
    })
    .await
}

/// Retries a release each time that it has failed.
async fn fail_repeatedly(testbed: &Testbed, name: &str, attempts: usize) -> Result<()> {
    let release = json!({"metadata": {"name": name}, "spec": {"calendar": "failing"}});
    testbed.hub.create::<ReleaseEvent>(NAMESPACE, release).await?;
    let releases = YARDMASTER.releases(&testbed.hub, NAMESPACE);
    for attempt in 1..=attempts {
        let has_failed =
            |it: &ReleaseEvent| it.phase() == Phase::Failed && it.execution().pipeline_runs.len() >= attempt;
        let failed = async || Ok(releases.get::<ReleaseEvent>(name).await?.filter(|it| has_failed(it)).map(drop));
        poll_until("the attempt to fail", Duration::from_millis(50), failed).await?;
        if attempt < attempts {
            let spec = json!({"release": name, "action": "Retry", "by": "admin"});
            let retry = json!({"metadata": {"name": format!("{name}-{attempt}")}, "spec": spec});
            testbed.hub.create::<ReleaseAction>(NAMESPACE, retry).await?;
        }
    }
    Ok(())
}

/// Counts the requests about that namespace to all three clusters, once every release says why it waits.
async fn requests_a_second_while_waiting(setup: &Setup, count: usize) -> Result<f64> {
    let testbed = start_testbed().await?;
    testbed.hub.add_namespace(MISSING_NAMESPACE).await?;
    let calendar = one_stage_calendar(workload::CALENDAR, "stages");
    testbed.hub.create::<ReleaseCalendar>(MISSING_NAMESPACE, calendar).await?;
    let hub = HubProcess::start(setup, &testbed).await?;
    let submit = async |name: String| YARDMASTER.submit(&testbed.hub, MISSING_NAMESPACE, &name).await;
    for_each_concurrently(workload::names("r", count), submit).await?;
    let all_wait = async || {
        let all = YARDMASTER.releases(&testbed.hub, MISSING_NAMESPACE).pages::<ReleaseEvent>(Selector::default()).all();
        let lacks_it = |release: &ReleaseEvent| release.waiting().is_some_and(|it| it.reason == "NamespaceNotFound");
        Ok(all.await?.iter().all(lacks_it).then_some(()))
    };
    hub.process.while_running(poll_until("the releases to wait", Duration::from_secs(2), all_wait)).await?;

    let take_requests = || {
        let calls = testbed.clusters().into_iter().flat_map(|cluster| cluster.relay.take_calls());
        calls.filter(|call| call.path.contains(&format!("/namespaces/{MISSING_NAMESPACE}/"))).count()
    };
    let period = setup.scaled_duration(WAITING_PERIOD);
    // The first period has the releases' Events, and the short pauses that come before the longest.
    tokio::time::sleep(period).await;
    take_requests();
    tokio::time::sleep(period).await;
    Ok(take_requests() as f64 / period.as_secs_f64())
}
