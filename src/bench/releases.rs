//! Releases one after another and then all at once: the hub, beside the floor and the peer.

use std::time::{Duration, Instant};

use futures::future::try_join_all;

use super::figures::{Table, Target, millis};
use super::floor::Floor;
use super::milestones::{Milestone, Milestones};
use super::peer::{self, Peer};
use super::program::{Hub, Program};
use super::rig::{Rig, TEAM};
use super::workload::{self, Dialect, OURS, STAGES, names};
use super::{Result, Setup};
use crate::sandbox::Call;

const IN_TURN: usize = 20;
const TOGETHER: usize = 200;
const FOREIGN_RUNS: usize = 5000;
const FOREIGN_BYTES: usize = 10_000;

/// Enough to outlast the pause that a server puts on creates while their CRD is new.
const WARM_UP: usize = 3;

/// After this long without a request about a release, no more are coming.
const QUIET: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum Entrant<'a> {
    Hub,
    Floor,
    Peer(&'a Peer),
}

enum Contender {
    Hub(Hub),
    Floor(Floor),
    Peer(Program),
}

struct Figures {
    hand_over: f64,
    stages_a_second: f64,
    /// From the burst's end until the last report and finalizer.
    trail: Option<f64>,
    cpu: Option<f64>,
    peak: Option<f64>,
    /// Per stage, as are the next three.
    requests: f64,
    events: f64,
    reads: f64,
    upkeep: f64,
    /// Per release, without Events.
    writes: f64,
    /// Only the hub seals.
    sealing: Option<Sealing>,
}

/// The writes of marks, finalizers, revisions and deployment records.
#[derive(Clone, Copy)]
struct Sealing {
    per_release: f64,
    during_hand_overs: f64,
}

pub async fn run(setup: &Setup, peer: Option<&Peer>, with_foreign_runs: bool) -> Result<Table> {
    let foreign = if with_foreign_runs { setup.scaled(FOREIGN_RUNS) } else { 0 };
    let (hub, floor) = (trial(setup, Entrant::Hub, 0).await?, trial(setup, Entrant::Floor, 0).await?);
    let (mut theirs, mut crowded) = (None, [None, None, None]);
    if let Some(peer) = peer {
        theirs = Some(trial(setup, Entrant::Peer(peer), 0).await?);
    }
    for (peak, entrant) in crowded.iter_mut().zip([Some(Entrant::Hub), None, peer.map(Entrant::Peer)]) {
        if let Some(entrant) = entrant.filter(|_| foreign > 0) {
            *peak = trial(setup, entrant, foreign).await?.peak;
        }
    }

    let mut table = Table::new(["HUB", "FLOOR", "PEER"].map(String::from));
    let of_peer = |share: f64, figure: fn(&Figures) -> Option<f64>| Some(share * figure(theirs.as_ref()?)?);
    let mut add = |name: &str, figure: fn(&Figures) -> Option<f64>, target| {
        table.add(name, [Some(&hub), Some(&floor), theirs.as_ref()].map(|figures| figure(figures?)), target);
    };
    add("Hand-over, median (ms)", |it| Some(it.hand_over), of_peer(0.75, |it| Some(it.hand_over)).map(Target::AtMost));
    let pace = of_peer(1.25, |it| Some(it.stages_a_second)).unwrap_or(0.0).max(0.8 * floor.stages_a_second);
    add("Stages a second in the burst", |it| Some(it.stages_a_second), Some(Target::AtLeast(pace)));
    add("Reports and finalizers trail by (s)", |it| it.trail, None);
    add("CPU per stage (ms)", |it| it.cpu, of_peer(0.25, |it| it.cpu).map(Target::AtMost));
    add("Requests per stage", |it| Some(it.requests), Some(Target::AtMost(6.0)));
    add("  of which Events", |it| Some(it.events), None);
    add("  of which reads", |it| Some(it.reads), Some(Target::AtMost(0.0)));
    add("Other requests meanwhile, per stage", |it| Some(it.upkeep), None);
    add("Writes per release, without Events", |it| Some(it.writes), None);
    add("  of which for sealing", |it| Some(it.sealing?.per_release), Some(Target::AtMost(4.0)));
    add("Sealing writes during hand-overs", |it| Some(it.sealing?.during_hand_overs), Some(Target::AtMost(0.0)));
    add("Peak memory (MiB)", |it| it.peak, None);
    if foreign > 0 {
        table.add(&format!("  with {foreign} unrelated runs"), crowded, Some(Target::AtMost(40.0)));
    }
    Ok(table)
}

/// On servers of its own, so that no contender finds what another has left.
async fn trial(setup: &Setup, entrant: Entrant<'_>, foreign_runs: usize) -> Result<Figures> {
    let (name, dialect) = match entrant {
        Entrant::Hub => ("hub", OURS),
        Entrant::Floor => ("floor", OURS),
        Entrant::Peer(_) => ("peer", peer::DIALECT),
    };
    (setup.progress)(&format!("The {name}, with {foreign_runs} unrelated runs on the workers"));
    let rig = Rig::start().await?;
    workload::add_foreign_runs(&rig, 0..foreign_runs, FOREIGN_BYTES).await?;
    rig.register_both().await?;
    let contender = match entrant {
        Entrant::Hub => Contender::Hub(Hub::start(setup, &rig).await?),
        Entrant::Floor => Contender::Floor(Floor::new(&rig)?),
        Entrant::Peer(peer) => Contender::Peer(peer.start(&rig).await?),
    };
    dialect.install(&rig.hub).await?;
    let milestones = Milestones::watch(&rig, dialect.releases(&rig.hub, TEAM))?;
    let trial = Trial { rig: &rig, contender: &contender, dialect, milestones };
    match contender.program() {
        Some(program) => program.during(trial.measure(setup)).await,
        None => trial.measure(setup).await,
    }
}

impl Contender {
    fn program(&self) -> Option<&Program> {
        match self {
            Self::Hub(hub) => Some(&hub.program),
            Self::Floor(_) => None,
            Self::Peer(program) => Some(program),
        }
    }
}

struct Trial<'a> {
    rig: &'a Rig,
    contender: &'a Contender,
    dialect: Dialect,
    milestones: Milestones,
}

impl Trial<'_> {
    async fn measure(&self, setup: &Setup) -> Result<Figures> {
        let program = self.contender.program();
        let [warm_up, in_turn, together] =
            [names("w", WARM_UP), names("t", setup.scaled(IN_TURN)), names("b", setup.scaled(TOGETHER))];
        self.in_turn(&warm_up).await?;
        self.calls_until_quiet().await;

        let cpu_before = program.map(Program::cpu).transpose()?;
        self.in_turn(&in_turn).await?;
        let mut calls = self.calls_until_quiet().await;
        let began = Instant::now();
        let ended = try_join_all(together.iter().map(|name| self.release(name))).await?.into_iter().max();
        let (ended, mut trail) = (ended.unwrap_or(began), None);
        if let Contender::Hub(_) = self.contender {
            workload::until_tidy(&self.milestones, &together).await?;
            trail = Some(ended.elapsed().as_secs_f64());
        }
        calls.extend(self.calls_until_quiet().await);

        let stages = ((in_turn.len() + together.len()) * STAGES.len()) as f64;
        let per_stage = |counts: fn(&Call) -> bool| calls.iter().filter(|call| counts(call)).count() as f64 / stages;
        let per_release = |counts| per_stage(counts) * STAGES.len() as f64;
        let cpu = program.map(Program::cpu).transpose()?.zip(cpu_before);
        let sealing = Sealing {
            per_release: per_release(is_for_sealing),
            during_hand_overs: self.sealing_during_hand_overs(&calls, in_turn.iter().chain(&together)).await? as f64,
        };
        Ok(Figures {
            hand_over: millis(workload::hand_over(&self.milestones, &in_turn).await?),
            stages_a_second: (together.len() * STAGES.len()) as f64 / (ended - began).as_secs_f64(),
            trail,
            cpu: cpu.map(|(after, before)| millis(after - before) / stages),
            peak: program.map(Program::peak_mib).transpose()?,
            requests: per_stage(is_about_a_release),
            events: per_stage(|call| is_about_a_release(call) && call.path.ends_with("/events")),
            reads: per_stage(|call| is_about_a_release(call) && !call.is_write()),
            upkeep: per_stage(|call| !is_about_a_release(call)),
            writes: per_release(|call| {
                is_for_sealing(call) || is_about_a_release(call) && call.is_write() && !call.path.ends_with("/events")
            }),
            sealing: matches!(self.contender, Contender::Hub(_)).then_some(sealing),
        })
    }

    async fn sealing_during_hand_overs(
        &self,
        calls: &[Call],
        releases: impl Iterator<Item = &String>,
    ) -> Result<usize> {
        let (sealing, mut count): (Vec<_>, _) = (calls.iter().filter(|call| is_for_sealing(call)).collect(), 0);
        for release in releases {
            let (times, name) = (workload::hand_overs(&self.milestones, release).await?, format!("{release:?}"));
            // A revision is every release's.
            let is_its = |call: &Call| !is_about_a_release(call) || call.body.contains(&name);
            count +=
                sealing.iter().filter(|call| times.iter().any(|it| it.contains(&call.time)) && is_its(call)).count();
        }
        Ok(count)
    }

    async fn in_turn(&self, releases: &[String]) -> Result<()> {
        for name in releases {
            self.release(name).await?;
        }
        Ok(())
    }

    /// Returns when it was seen to be completed.
    async fn release(&self, name: &str) -> Result<Instant> {
        match self.contender {
            Contender::Floor(floor) => floor.release(self.rig, &self.milestones, name).await?,
            _ => self.dialect.submit(&self.rig.hub, TEAM, name).await?,
        }
        self.milestones.when(Milestone::Completed, name).await
    }

    /// The contender's requests since the last call of this.
    async fn calls_until_quiet(&self) -> Vec<Call> {
        let take = || self.rig.sites().into_iter().flat_map(|site| site.relay.take_calls()).collect::<Vec<_>>();
        let mut calls = take();
        loop {
            tokio::time::sleep(QUIET).await;
            let more = take();
            let is_quiet = !more.iter().any(is_about_a_release);
            calls.extend(more);
            if is_quiet {
                return calls;
            }
        }
    }
}

/// The others come by the clock: watches, probes, the Lease and the workers' statuses.
fn is_about_a_release(call: &Call) -> bool {
    call.path.contains(&format!("/namespaces/{TEAM}/")) && !call.is_watch()
}

fn is_for_sealing(call: &Call) -> bool {
    let is_to = |kind| call.path.contains(kind) && !call.path.ends_with("/status");
    call.is_write() && ["/releaseevents/", "/releaserevisions", "/deploymentrecords"].into_iter().any(is_to)
}
