//! `yardmaster bench tunnel`: the same releases on workers that the hub dials, and on workers that dial home.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use futures::future::try_join_all;
use serde_json::json;

use super::agents::Agents;
use super::error::Result;
use super::figures::{AtMost, Table, millis, percentile};
use super::hub::HubProcess;
use super::milestones::{Milestone, Milestones};
use super::process::MeasuredProcess;
use super::setup::Setup;
use super::testbed::{NAMESPACE, Testbed};
use super::workload::{self, YARDMASTER, names};

/// The three routes take turns, so that a slow period of the machine slows each alike.
const ROUNDS: usize = 60;
const WARM_UP_ROUNDS: usize = 3;
const BURST_RELEASES: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Direct,
    ToTheLeader,
    RelayedByAStandby,
}

pub async fn run(setup: &Setup) -> Result<Table> {
    (setup.progress)("Starting a hub and two workers for each route");
    let (first, second, third) = tokio::try_join!(Testbed::start(), Testbed::start(), Testbed::start())?;
    let setup = &Setup { hub: install_as_on_a_node(&setup.hub, first.sandbox.dir())?, ..setup.clone() };
    let trials = [
        Trial::start(setup, &first, Route::Direct).await?,
        Trial::start(setup, &second, Route::ToTheLeader).await?,
        Trial::start(setup, &third, Route::RelayedByAStandby).await?,
    ];
    let mut hand_overs = [(); 3].map(|()| Vec::new());
    for (round, name) in names("t", WARM_UP_ROUNDS + setup.scaled(ROUNDS)).iter().enumerate() {
        for (trial, times) in trials.iter().zip(&mut hand_overs) {
            trial.run_release(name).await?;
            workload::until_cleaned_up(&trial.milestones, std::slice::from_ref(name)).await?;
            let measured = workload::hand_overs(&trial.milestones, name).await?;
            times.extend(measured.into_iter().filter(|_| round >= WARM_UP_ROUNDS).map(|it| it.end - it.start));
        }
    }
    let mut peaks = Vec::new();
    for trial in &trials {
        peaks.push(trial.peak_of_agents_after_a_burst(setup).await?);
    }

    let medians @ [direct, ..] = hand_overs.map(|times| millis(percentile(times, 50)));
    let mut table = Table::new(["TUNNEL", "RELAYED", "DIRECT"].map(String::from));
    let mut add = |name, mut values: Vec<Option<f64>>, target| {
        values.rotate_left(1);
        table.add(name, values, target);
    };
    add("Hand-over, median (ms)", medians.map(Some).into(), None);
    add("  as a percentage of direct", medians.map(|it| Some(100.0 * it / direct)).into(), Some(AtMost(125.0)));
    add("Peak memory of an agent (MiB)", peaks, Some(AtMost(20.0)));
    Ok(table)
}

/// Copies the program in writes of the size that containerd unpacks an image with.
///
/// Linux caches a file in pieces as large as the writes that made it, and counts a whole piece as resident once a process
/// touches it. So a program that comes straight from the linker seems several MiB larger.
fn install_as_on_a_node(program: &Path, folder: &Path) -> Result<PathBuf> {
    let path = folder.join("yardmaster");
    let mut copy = File::create(&path)?;
    fs::read(program)?.chunks(32 * 1024).try_for_each(|chunk| copy.write_all(chunk))?;
    copy.set_permissions(fs::metadata(program)?.permissions())?;
    Ok(path)
}

struct Trial<'a> {
    testbed: &'a Testbed,
    milestones: Milestones,
    leader: HubProcess,
    agents: Vec<MeasuredProcess>,
    _kept_running: (HubProcess, Agents<'a>),
}

impl<'a> Trial<'a> {
    async fn start(setup: &'a Setup, testbed: &'a Testbed, route: Route) -> Result<Self> {
        let (dialled, mut agents) = (Agents::new(setup, testbed).await?, Vec::new());
        let config = json!({"tunnels": dialled.config});
        let leader = HubProcess::start_with(setup, testbed, config.clone()).await?;
        let standby = HubProcess::spawn(setup, testbed, &testbed.hub.kubeconfig(), config).await?;
        dialled.service.forward_to(if route == Route::ToTheLeader { &leader } else { &standby }.agents_address());
        if route == Route::Direct {
            testbed.register_both_workers().await?;
        } else {
            agents = try_join_all(testbed.workers.iter().map(|worker| dialled.invite(worker))).await?;
        }
        leader.until_workers_are_up(testbed.workers.len()).await?;
        YARDMASTER.install_calendar(&testbed.hub).await?;
        let milestones = Milestones::watch(testbed, YARDMASTER.releases(&testbed.hub, NAMESPACE))?;
        Ok(Self { testbed, milestones, leader, agents, _kept_running: (standby, dialled) })
    }

    async fn run_release(&self, name: &str) -> Result<()> {
        YARDMASTER.submit(&self.testbed.hub, NAMESPACE, name).await?;
        self.leader.process.while_running(self.milestones.time_of(Milestone::Completed, name)).await.map(drop)
    }

    async fn peak_of_agents_after_a_burst(&self, setup: &Setup) -> Result<Option<f64>> {
        if !self.agents.is_empty() {
            try_join_all(names("b", setup.scaled(BURST_RELEASES)).iter().map(|name| self.run_release(name))).await?;
        }
        let peaks = self.agents.iter().map(|agent| agent.peak_mib()).collect::<Result<Vec<_>>>()?;
        Ok(peaks.into_iter().reduce(f64::max))
    }
}
