//! One run of the soak, from setting it up to its table.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tokio::time::sleep;

use super::check::RunHistory;
use super::check::merges::MergeHistory;
use super::faults::{FaultInjector, HALT_FAULTS, HUB_FAULTS, LINK_FAULTS, TUNNEL_FAULTS, WINDOW_FAULTS, WORKER_FAULTS};
use super::going_back;
use super::holidays::{self, Holidays};
use super::hub_records;
use super::leaks::{ResourceUsage, check_for_leaks};
use super::observations::{StartedRun, SubmittedRelease};
use super::replicas::{Replica, until_leader};
use super::retry::{poll_until_settled, retry_request};
use super::script::{self, PLATFORM_NAMESPACE, ScriptedRelease, TEAM_NAMESPACES};
use super::stalled_runs;
use super::users::Users;
use crate::api::{BackupBucket, PipelineRunReport, ReleaseFreeze, ReleaseSchedule};
use crate::bench::agents::Agents;
use crate::bench::error::Result;
use crate::bench::figures::{AtMost, Table};
use crate::bench::setup::Setup;
use crate::bench::testbed::{NAMESPACE, Testbed};
use crate::runtime::conditions::whole_seconds;
use crate::sandbox::{Programs, Sandbox};

const RELEASES: usize = 1000;
const CONCURRENT_RELEASES: usize = 60;

/// The hub's limit on requests to each worker. With more, a slow worker's backlog would be gone before a halt is
/// checked.
const REQUESTS_PER_WORKER: usize = 4;

/// A small soak spreads its releases over this long, so that they meet each of the faults.
const MIN_DURATION: Duration = Duration::from_secs(50);
const COMPACTION_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_FREEZE: SignedDuration = SignedDuration::from_secs(8);
/// Production is closed this long at the start, so that even a small soak has merges that wait for its window.
const FIRST_HOLIDAY: Duration = Duration::from_secs(20);

/// Runs the soak. Returns its table and, separately, an error if it found a violation.
pub async fn run(setup: &Setup, seed: u64) -> Result<(Table, Result<()>)> {
    let mut sandbox = Sandbox::start(&Programs::ensure().await?).await?;
    sandbox.compact_every(COMPACTION_INTERVAL);
    let testbed = Testbed::in_sandbox(sandbox).await?;
    let replicas = [Replica::new(&testbed).await?, Replica::new(&testbed).await?];
    let agents = Agents::new(setup, &testbed).await?;
    let faults = FaultInjector::new(&testbed, &replicas, &agents);
    let soak = Soak { setup, testbed: &testbed, replicas: &replicas, agents: &agents, faults, seed };
    soak.create_objects().await?;

    let (sink, notifications) = (tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?, Arc::default());
    let url = format!("http://{}/", sink.local_addr()?);
    let sinks = json!({"soak": {"type": "cloudevents", "url": url}});
    let config = json!({
        "notifications": {"sinks": sinks},
        "retireAfter": "5s",
        "backup": {"revisionGracePeriod": "10s"},
        "workers": {"maxConcurrentRequests": REQUESTS_PER_WORKER},
        "tunnels": agents.config,
    });
    let count: Arc<AtomicUsize> = Arc::clone(&notifications);
    let count_post = move || std::future::ready(_ = count.fetch_add(1, Ordering::Relaxed));
    let [first, second] =
        replicas.each_ref().map(|replica| replica.keep_running(setup, &testbed, &config, &agents.service));
    tokio::select! {
        result = soak.run_and_check(&notifications) => result,
        Err(error) = futures::future::try_join(first, second) => Err(error),
        Err(error) = axum::serve(sink, axum::Router::new().fallback(count_post)).into_future() => Err(error.into()),
    }
}

struct Soak<'a> {
    setup: &'a Setup,
    testbed: &'a Testbed,
    replicas: &'a [Replica],
    agents: &'a Agents<'a>,
    faults: FaultInjector<'a>,
    seed: u64,
}

impl Soak<'_> {
    async fn create_objects(&self) -> Result<()> {
        let (hub, folder) = (&self.testbed.hub, self.testbed.sandbox.dir().join("bucket"));
        std::fs::create_dir(&folder)?;
        let spec = json!({"provider": {"type": "filesystem", "path": folder}});
        hub.create::<BackupBucket>("", json!({"metadata": {"name": "folder"}, "spec": spec})).await?;
        hub.cluster.apply(include_str!("objects.yaml")).await?;
        self.faults.register_workers().await?;
        for worker in &self.testbed.workers {
            let metadata = json!({"name": "nightly", "namespace": NAMESPACE});
            let pipeline = json!({"apiVersion": "tekton.dev/v1", "kind": "Pipeline", "metadata": metadata, "spec": {}});
            worker.cluster.apply(&pipeline.to_string()).await?;
        }
        self.create_objects_for_merges().await
    }

    async fn create_objects_for_merges(&self) -> Result<()> {
        let (hub, [_, second_team]) = (&self.testbed.hub, TEAM_NAMESPACES);
        hub.add_namespace(PLATFORM_NAMESPACE).await?;
        for cluster in self.testbed.clusters() {
            cluster.add_namespace(second_team).await?;
        }
        hub.cluster.apply(include_str!("merges.yaml")).await?;
        for (worker, namespace) in self.testbed.workers.iter().flat_map(|it| TEAM_NAMESPACES.map(|team| (it, team))) {
            let pipeline = json!({
                "apiVersion": "tekton.dev/v1",
                "kind": "Pipeline",
                "metadata": {"name": "restore", "namespace": namespace},
                "spec": {"params": [{"name": "version"}, {"name": "image"}]},
            });
            worker.cluster.apply(&pipeline.to_string()).await?;
        }
        holidays::write(&hub.client, Holidays::LongAgo).await
    }

    async fn run_and_check(&self, notifications: &AtomicUsize) -> Result<(Table, Result<()>)> {
        let (began, users) = (Instant::now(), Users::new(&self.testbed.hub, self.testbed.worker(1))?);
        users.editor.edit().await?;
        self.faults.move_tunnel_to_leader().await?;
        warm_up(&users).await?;
        let baseline = ResourceUsage::of(&until_leader(self.replicas).await?.hub).await?;

        self.replicas.iter().flat_map(Replica::agents_address).for_each(|address| self.agents.service.add(address));

        let (freeze_start, freeze_end) = (Timestamp::now(), whole_seconds(Timestamp::now() + FIRST_FREEZE).0);
        let freeze = json!({"metadata": {"name": "first"}, "spec": {"to": freeze_end, "hard": true}});
        self.testbed.hub.create::<ReleaseFreeze>("", freeze).await?;
        self.faults.halts.lock().push(freeze_start + FIRST_FREEZE / 2..freeze_end);
        let releases = match self.run_releases_under_faults(&users).await {
            Ok(releases) => releases,
            Err(error) => return Err(stalled_runs::add_to(error, self.testbed).await),
        };

        (self.setup.progress)("The faults are over; waiting for the hub to come to rest");
        let schedules = self.testbed.hub.client.objects::<ReleaseSchedule>(NAMESPACE);
        retry_request(async || {
            schedules.merge_patch::<ReleaseSchedule>("nightly", json!({"spec": {"suspend": true}})).await
        })
        .await?;
        let history = || RunHistory::new(&releases, StartedRun::all_on(self.testbed), self.faults.halts.lock().clone());
        let discrepancies = poll_until_settled(
            async || hub_records::discrepancies(self.testbed, history().runs()).await,
            Vec::is_empty,
        )
        .await?;
        let (history, mut table) = (history(), Table::new([format!("SEED {}", self.seed)]));
        let merges = MergeHistory::new(&history, self.faults.closed_windows.lock().clone());
        let mut violations = Vec::new();
        for (name, found) in [
            ("Repeated runs", history.repeated_runs()),
            ("Lost outcomes", history.lost_outcomes()),
            ("Starts that came too early", history.early_starts()),
            ("Starts after a halt", history.starts_after_a_halt()),
            ("Runs beside one that had not ended", history.overlaps()),
            ("Runs that differ from what was approved", history.unapproved_contents()),
            ("Rollbacks to the wrong release", history.wrong_rollbacks()),
            ("Runs that break their graph", merges.graph_violations()),
            ("Runs that break their environment's rules", merges.environment_violations()),
            ("Wrong or missing finally runs", merges.finally_violations()),
            ("Merges that did not finish", merges.unfinished()),
            ("Records and reports that differ from their runs", discrepancies),
        ] {
            table.add(name, [Some(found.len() as f64)], Some(AtMost(0.0)));
            violations.extend(found.into_iter().take(5));
        }
        self.faults.move_tunnel_to_leader().await?;
        violations.extend(check_for_leaks(self.setup, self.replicas, baseline, &mut table).await?);
        violations.extend(
            going_back::to_retired_releases(self.setup, self.testbed, self.replicas, &users, &releases, &mut table)
                .await?,
        );
        let notifications = notifications.load(Ordering::Relaxed);
        violations.extend(self.add_counts(&releases, history.runs(), notifications, &mut table).await?);
        table.add("Minutes", [Some(began.elapsed().as_secs_f64() / 60.0)], None);
        Ok((table, if violations.is_empty() { Ok(()) } else { Err(violations.join("\n").into()) }))
    }

    /// No hub is killed during the last third of the releases, so that the last leader lives long enough to show a
    /// leak.
    async fn run_releases_under_faults(&self, users: &Users) -> Result<Vec<SubmittedRelease>> {
        let (mut random, count) = (Rng::with_seed(self.seed), self.setup.scaled(RELEASES));
        let (scripts, submitted) = (script::releases(&mut random, count), Cell::new(0));
        let submit_all = async {
            let (mut under_way, mut releases) = (FuturesUnordered::new(), Vec::new());
            for (position, script) in scripts.into_iter().enumerate() {
                let spaced = async { tokio::join!(users.submit(script), sleep(MIN_DURATION.div_f64(count as f64))).0 };
                let mut next = std::pin::pin!(spaced);
                let release = loop {
                    tokio::select! {
                        release = &mut next, if under_way.len() < CONCURRENT_RELEASES => break release?,
                        Some(done) = under_way.next() => releases.push(done?),
                    }
                };
                under_way.push(async move { users.drive_to_end(release).await.map(|release| (position, release)) });
                submitted.set(position + 1);
                if submitted.get().is_multiple_of(100) {
                    (self.setup.progress)(&format!("{} releases submitted", submitted.get()));
                }
            }
            releases.extend(under_way.try_collect::<Vec<_>>().await?);
            releases.sort_by_key(|(position, _)| *position);
            Ok(releases.into_iter().map(|(_, release)| release).collect())
        };
        let mut inject = |faults, pause, thirds: usize| {
            let should_continue = {
                let submitted = &submitted;
                move || submitted.get() * 3 < count * thirds
            };
            self.faults.inject_repeatedly(faults, Duration::from_secs(pause), random.fork(), should_continue)
        };
        let hubs_pause = (count as u64 / 50).max(2);
        let injections = [
            inject(&HUB_FAULTS, hubs_pause, 2),
            inject(&LINK_FAULTS, hubs_pause / 3, 3),
            inject(&WORKER_FAULTS, 6, 3),
            inject(&TUNNEL_FAULTS, hubs_pause * 2, 3),
            inject(&HALT_FAULTS, hubs_pause * 5, 2),
        ];
        let window_faults = inject(&WINDOW_FAULTS, hubs_pause, 3);
        let closures = async {
            self.faults.close_window(Holidays::Today, FIRST_HOLIDAY).await?;
            window_faults.await
        };
        let the_rest = async {
            // Waits until the hub has seen the first freeze and the first holiday, and any run that the ReleaseSchedule
            // caused just before them has begun.
            sleep(FIRST_FREEZE.unsigned_abs() / 2).await;
            let edits = users.editor.keep_editing(|| submitted.get() < count);
            Ok(tokio::try_join!(submit_all, futures::future::try_join_all(injections), edits)?.0)
        };
        Ok(tokio::try_join!(the_rest, closures)?.0)
    }

    /// Adds the numbers of releases, runs and faults, which show how much the soak covered. At the full size, it
    /// returns a violation for each that is zero, since the checks would then pass with nothing to check.
    async fn add_counts(
        &self,
        releases: &[SubmittedRelease],
        runs: &[StartedRun],
        notifications: usize,
        table: &mut Table,
    ) -> Result<Vec<String>> {
        let reports = hub_records::list_on_hub::<PipelineRunReport>(self.testbed).await?;
        let runs_that = |test: fn(&StartedRun) -> bool| runs.iter().filter(|run| test(run)).count();
        let counts = [
            ("Releases", releases.len()),
            ("  merges", releases.iter().filter(|release| release.script.is_merge()).count()),
            ("  superseded merges", runs_that(|run| run.stage == "teardown" && run.first_param == "Superseded")),
            ("Actions", releases.iter().map(|release| release.actions.len()).sum()),
            ("  amendments", releases.iter().filter(|release| release.version == "amended").count()),
            ("Created again", releases.iter().filter(|release| release.recreated.is_some()).count()),
            ("Runs", runs.len()),
            ("  later attempts", runs_that(|run| run.attempt != "1")),
            ("  rollbacks", runs_that(|run| run.is_rollback)),
            ("  by a rollbackRef", runs_that(|run| run.is_rollback && run.params.contains_key("image"))),
            ("  finally", runs_that(StartedRun::is_finally)),
            (
                "  outlived by a task",
                runs_that(|run| {
                    run.end.is_some_and(|(reason, _)| matches!(reason, "PipelineRunTimeout" | "CouldntGetTask"))
                }),
            ),
            ("  shared", runs_that(|run| run.stage == "open" || run.stage == "close")),
            ("  scheduled", runs_that(|run| run.owner.starts_with("nightly"))),
            ("Collected runs", reports.iter().filter(|report| report.spec.source.is_some()).count()),
            ("Notifications", notifications),
            ("Closed windows that were checked", self.faults.closed_windows.lock().len()),
        ];
        let faults = self.faults.counts.lock().clone().into_iter().map(|(fault, count)| (fault.to_string(), count));
        let mut violations = Vec::new();
        for (name, count) in counts.map(|(name, count)| (name.to_owned(), count)).into_iter().chain(faults) {
            table.add(&name, [Some(count as f64)], None);
            if count == 0 && self.setup.is_full_size() {
                violations.push(format!("the soak tested none of these: {}", name.trim()));
            }
        }
        Ok(violations)
    }
}

/// The first approval gate, holidays and predecessor in another namespace make the hub start watches that stay open. So
/// this runs a release with each, before the baseline for leaks is taken.
async fn warm_up(users: &Users) -> Result<()> {
    let chains = [("first", "shop"), ("second", "changing")].map(|(name, calendar)| ScriptedRelease {
        name: name.into(),
        release_name: name.into(),
        calendar,
        ..ScriptedRelease::default()
    });
    let merges = script::merges_in_order_across_namespaces(["third".into(), "fourth".into()], Duration::ZERO);
    let run = async |script| users.drive_to_end(users.submit(script).await?).await;
    futures::future::try_join_all(chains.into_iter().chain(merges).map(run)).await.map(drop)
}
