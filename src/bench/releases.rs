//! `yardmaster bench releases`: releases one after another, then in a burst, and then with runs that take a while.
//!
//! The same releases are given to three contenders: the hub, the [floor](super::floor) and the [peer](super::peer).

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use kube::ResourceExt;

use super::error::Result;
use super::figures::{AtMost, Table, millis};
use super::floor::FloorClient;
use super::hub::HubProcess;
use super::milestones::{Milestone, Milestones};
use super::peer::{self, Peer};
use super::process::MeasuredProcess;
use super::setup::Setup;
use super::testbed::{NAMESPACE, Testbed};
use super::wait::poll_until;
use super::workload::{self, ApiVersion, STAGES, YARDMASTER, names};
use crate::api::ReleaseEvent;
use crate::runtime::client::Selector;
use crate::sandbox::ApiCall;

const SEQUENTIAL_RELEASES: usize = 20;
const BURST_RELEASES: usize = 200;
const SLOW_RELEASES: usize = 10;
const SLOW_RUN: Duration = Duration::from_secs(5);
const UNRELATED_RUNS: usize = 5000;
const UNRELATED_RUN_BYTES: usize = 10_000;

/// Enough to outlast the delay that an API server adds to creates while their CRD is new.
const WARM_UP_RELEASES: usize = 3;

/// After this long without a request about a release, the benchmark expects no more.
const QUIET_PERIOD: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum ContenderKind<'a> {
    Hub,
    Floor,
    Peer(&'a Peer),
}

enum Contender {
    Hub(HubProcess),
    Floor(FloorClient),
    Peer(MeasuredProcess),
}

struct Figures {
    hand_over_ms: f64,
    stages_per_second: f64,
    /// From the burst's end until the last report is written and the last finalizer removed.
    cleanup_seconds: Option<f64>,
    cpu_per_stage_ms: Option<f64>,
    peak_mib: Option<f64>,
    requests_per_stage: f64,
    /// `None` for the floor, which makes its runs itself.
    requests_per_slow_stage: Option<f64>,
    events_per_stage: f64,
    reads_per_stage: f64,
    other_requests_per_stage: f64,
    /// Events are not counted.
    writes_per_release: f64,
    /// `None` for the floor and the peer, which do not seal releases.
    sealing: Option<SealingWrites>,
}

/// The writes that seal a release: of its sealed annotation, its finalizer, its revision and its DeploymentRecord.
#[derive(Clone, Copy)]
struct SealingWrites {
    per_release: f64,
    during_hand_overs: f64,
}

pub async fn run(setup: &Setup, peer: Option<&Peer>, with_unrelated_runs: bool) -> Result<Table> {
    let unrelated = if with_unrelated_runs { setup.scaled(UNRELATED_RUNS) } else { 0 };
    let (hub, floor) =
        (run_trial(setup, ContenderKind::Hub, 0).await?, run_trial(setup, ContenderKind::Floor, 0).await?);
    let (mut peer_figures, mut other, mut peaks_with_unrelated) = (None, None, [None; 4]);
    if let Some(peer) = peer {
        peer_figures = Some(run_trial(setup, ContenderKind::Peer(peer), 0).await?);
    }
    if let Some(setup) = setup.other() {
        other = Some(run_trial(&setup, ContenderKind::Hub, 0).await?);
    }
    for (peak, kind) in
        peaks_with_unrelated.iter_mut().zip([Some(ContenderKind::Hub), None, peer.map(ContenderKind::Peer)])
    {
        if let Some(kind) = kind.filter(|_| unrelated > 0) {
            *peak = run_trial(setup, kind, unrelated).await?.peak_mib;
        }
    }

    let mut table = Table::new(["HUB", "FLOOR", "PEER", "OTHER"].map(String::from));
    let at_most =
        |share: f64, figure: fn(&Figures) -> Option<f64>| Some(AtMost(share * figure(peer_figures.as_ref()?)?));
    let mut add = |name: &str, figure: fn(&Figures) -> Option<f64>, target| {
        let columns = [Some(&hub), Some(&floor), peer_figures.as_ref(), other.as_ref()];
        table.add(name, columns.map(|figures| figure(figures?)), target);
    };
    add("Hand-over, median (ms)", |it| Some(it.hand_over_ms), None);
    add("Stages a second in the burst", |it| Some(it.stages_per_second), None);
    add("Reports and finalizers trail by (s)", |it| it.cleanup_seconds, None);
    add("CPU per stage (ms)", |it| it.cpu_per_stage_ms, at_most(0.5, |it| it.cpu_per_stage_ms));
    let slow = |it: &Figures| it.requests_per_slow_stage;
    add(&format!("Requests per stage whose run takes {:?}", setup.scaled_duration(SLOW_RUN)), slow, at_most(1.2, slow));
    add("Requests per stage", |it| Some(it.requests_per_stage), None);
    add("  of which Events", |it| Some(it.events_per_stage), None);
    add("  of which reads", |it| Some(it.reads_per_stage), Some(AtMost(0.0)));
    add("Other requests meanwhile, per stage", |it| Some(it.other_requests_per_stage), None);
    add("Writes per release, without Events", |it| Some(it.writes_per_release), None);
    add("  of which for sealing", |it| Some(it.sealing?.per_release), Some(AtMost(4.0)));
    add("Sealing writes during hand-overs", |it| Some(it.sealing?.during_hand_overs), Some(AtMost(0.0)));
    add("Peak memory (MiB)", |it| it.peak_mib, None);
    if unrelated > 0 {
        table.add(&format!("  with {unrelated} unrelated runs"), peaks_with_unrelated, Some(AtMost(40.0)));
    }
    Ok(table)
}

/// Measures one contender on new API servers, so that it finds nothing that another has left.
async fn run_trial(setup: &Setup, kind: ContenderKind<'_>, unrelated_runs: usize) -> Result<Figures> {
    let (name, api_version) = match kind {
        ContenderKind::Hub => ("hub", YARDMASTER),
        ContenderKind::Floor => ("floor", YARDMASTER),
        ContenderKind::Peer(_) => ("peer", peer::API_VERSION),
    };
    (setup.progress)(&format!("The {name}, with {unrelated_runs} unrelated runs on the workers"));
    let testbed = Testbed::start().await?;
    workload::add_unrelated_runs(&testbed, 0..unrelated_runs, UNRELATED_RUN_BYTES).await?;
    testbed.register_both_workers().await?;
    let contender = match kind {
        ContenderKind::Hub => Contender::Hub(HubProcess::start(setup, &testbed).await?),
        ContenderKind::Floor => Contender::Floor(FloorClient::new(&testbed)?),
        ContenderKind::Peer(peer) => Contender::Peer(peer.start(&testbed).await?),
    };
    api_version.install_calendar(&testbed.hub).await?;
    let milestones = Milestones::watch(&testbed, api_version.releases(&testbed.hub, NAMESPACE))?;
    let trial = Trial { testbed: &testbed, contender: &contender, api_version, milestones };
    match contender.process() {
        Some(process) => process.while_running(trial.measure(setup)).await,
        None => trial.measure(setup).await,
    }
}

impl Contender {
    fn process(&self) -> Option<&MeasuredProcess> {
        match self {
            Self::Hub(hub) => Some(&hub.process),
            Self::Floor(_) => None,
            Self::Peer(process) => Some(process),
        }
    }
}

struct Trial<'a> {
    testbed: &'a Testbed,
    contender: &'a Contender,
    api_version: ApiVersion,
    milestones: Milestones,
}

impl Trial<'_> {
    async fn measure(&self, setup: &Setup) -> Result<Figures> {
        let process = self.contender.process();
        let [warm_up, sequential, burst] = [
            names("w", WARM_UP_RELEASES),
            names("t", setup.scaled(SEQUENTIAL_RELEASES)),
            names("b", setup.scaled(BURST_RELEASES)),
        ];
        self.run_sequentially(&warm_up).await?;
        self.calls_until_quiet().await?;

        let cpu_before = process.map(MeasuredProcess::cpu_time).transpose()?;
        self.run_sequentially(&sequential).await?;
        let mut calls = self.calls_until_quiet().await?;
        let began = Instant::now();
        let ended = try_join_all(burst.iter().map(|name| self.run_release(name))).await?.into_iter().max();
        let (ended, mut cleanup_seconds) = (ended.unwrap_or(began), None);
        if let Contender::Hub(_) = self.contender {
            workload::until_cleaned_up(&self.milestones, &burst).await?;
            cleanup_seconds = Some(ended.elapsed().as_secs_f64());
        }
        calls.extend(self.calls_until_quiet().await?);

        let stages = ((sequential.len() + burst.len()) * STAGES.len()) as f64;
        let per_stage = |counts: fn(&ApiCall) -> bool| calls.iter().filter(|call| counts(call)).count() as f64 / stages;
        let per_release = |counts| per_stage(counts) * STAGES.len() as f64;
        let cpu = process.map(MeasuredProcess::cpu_time).transpose()?.zip(cpu_before);
        let sealing = SealingWrites {
            per_release: per_release(is_for_sealing),
            during_hand_overs: self.count_sealing_writes_in_hand_overs(&calls, sequential.iter().chain(&burst)).await?
                as f64,
        };
        Ok(Figures {
            hand_over_ms: millis(workload::median_hand_over(&self.milestones, &sequential).await?),
            stages_per_second: (burst.len() * STAGES.len()) as f64 / (ended - began).as_secs_f64(),
            cleanup_seconds,
            cpu_per_stage_ms: cpu.map(|(after, before)| millis(after - before) / stages),
            peak_mib: process.map(MeasuredProcess::peak_mib).transpose()?,
            requests_per_stage: per_stage(is_about_a_release),
            events_per_stage: per_stage(|call| is_about_a_release(call) && call.path.ends_with("/events")),
            reads_per_stage: per_stage(|call| is_about_a_release(call) && !call.is_write()),
            other_requests_per_stage: per_stage(|call| !is_about_a_release(call)),
            writes_per_release: per_release(|call| {
                is_for_sealing(call) || is_about_a_release(call) && call.is_write() && !call.path.ends_with("/events")
            }),
            sealing: matches!(self.contender, Contender::Hub(_)).then_some(sealing),
            requests_per_slow_stage: self.count_requests_per_slow_stage(setup).await?,
        })
    }

    /// The releases begin a second apart, so that they are no burst.
    async fn count_requests_per_slow_stage(&self, setup: &Setup) -> Result<Option<f64>> {
        if self.contender.process().is_none() {
            return Ok(None);
        }
        workload::add_templates(&self.testbed.hub, &format!("{}ms", setup.scaled_duration(SLOW_RUN).as_millis()))
            .await?;
        self.calls_until_quiet().await?;
        let releases = names("s", setup.scaled(SLOW_RELEASES));
        let run = async |(name, second): (&String, u64)| {
            tokio::time::sleep(Duration::from_secs(second)).await;
            self.run_release(name).await
        };
        try_join_all(releases.iter().zip(0..).map(run)).await?;
        let requests = self.calls_until_quiet().await?.into_iter().filter(is_about_a_release).count();
        Ok(Some(requests as f64 / (releases.len() * STAGES.len()) as f64))
    }

    async fn count_sealing_writes_in_hand_overs(
        &self,
        calls: &[ApiCall],
        releases: impl Iterator<Item = &String>,
    ) -> Result<usize> {
        let (sealing, mut count): (Vec<_>, _) = (calls.iter().filter(|call| is_for_sealing(call)).collect(), 0);
        for release in releases {
            let (times, name) = (workload::hand_overs(&self.milestones, release).await?, format!("{release:?}"));
            // A revision belongs to no one release, so its write counts for each.
            let concerns_it = |call: &ApiCall| !is_about_a_release(call) || call.body.contains(&name);
            count += sealing
                .iter()
                .filter(|call| times.iter().any(|it| it.contains(&call.time)) && concerns_it(call))
                .count();
        }
        Ok(count)
    }

    async fn run_sequentially(&self, releases: &[String]) -> Result<()> {
        for name in releases {
            self.run_release(name).await?;
        }
        Ok(())
    }

    /// Submits the release, and returns the time at which it was seen to be completed.
    async fn run_release(&self, name: &str) -> Result<Instant> {
        match self.contender {
            Contender::Floor(floor) => floor.run_release(self.testbed, &self.milestones, name).await?,
            _ => self.api_version.submit(&self.testbed.hub, NAMESPACE, name).await?,
        }
        self.milestones.time_of(Milestone::Completed, name).await
    }

    /// Waits until the contender stops making requests about releases, and returns all its requests since the last
    /// call.
    async fn calls_until_quiet(&self) -> Result<Vec<ApiCall>> {
        if let Contender::Hub(_) = self.contender {
            self.until_no_release_has_a_finalizer().await?;
        }
        let take =
            || self.testbed.clusters().into_iter().flat_map(|cluster| cluster.relay.take_calls()).collect::<Vec<_>>();
        let mut calls = take();
        loop {
            tokio::time::sleep(QUIET_PERIOD).await;
            let more = take();
            let is_quiet = !more.iter().any(is_about_a_release);
            calls.extend(more);
            if is_quiet {
                return Ok(calls);
            }
        }
    }

    /// On a busy machine, the writes that end a release's sealing may be further apart than [`QUIET_PERIOD`].
    async fn until_no_release_has_a_finalizer(&self) -> Result<()> {
        let have_none = async || {
            let releases = self.api_version.releases(&self.testbed.hub, NAMESPACE);
            let all = releases.pages::<ReleaseEvent>(Selector::default()).all().await?;
            Ok(all.iter().all(|release| release.finalizers().is_empty()).then_some(()))
        };
        poll_until("the releases to lose their finalizers", Duration::from_millis(500), have_none).await
    }
}

/// False for the periodic requests: watches, probes, the Lease and the workers' statuses.
fn is_about_a_release(call: &ApiCall) -> bool {
    call.path.contains(&format!("/namespaces/{NAMESPACE}/")) && !call.is_watch()
}

fn is_for_sealing(call: &ApiCall) -> bool {
    let is_to = |kind| call.path.contains(kind) && !call.path.ends_with("/status");
    call.is_write() && ["/releaseevents/", "/releaserevisions", "/deploymentrecords"].into_iter().any(is_to)
}
