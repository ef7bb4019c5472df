//! The faults that the soak injects into the hubs, the API servers and the network between them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::Resource;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::json;
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

use super::holidays::{self, Holidays};
use super::replicas::{Replica, until_leader, until_leader_other_than};
use super::retry::retry_request;
use super::script::TEAM_NAMESPACES;
use crate::api::ReleaseFreeze;
use crate::bench::agents::Agents;
use crate::bench::error::Result;
use crate::bench::process::MeasuredProcess;
use crate::bench::testbed::{NAMESPACE, RelayedCluster, Testbed, with_type_meta};
use crate::bench::wait::poll_until;
use crate::bench::workload;
use crate::runtime::client::{ApiError, Selector};
use crate::sandbox::{ApiCall, Relay, RelayFault};
use crate::tekton::{self, Run};

/// Each variant's name is a row of the soak's table.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd, strum::Display)]
pub enum Fault {
    KillLeader,
    /// Stops the leader for longer than its Lease lasts, and wakes it only once the standby has taken over.
    FreezeLeader,
    RestartHubServer,
    /// One of the [`LINK_FAULTS`], between the leader and the management cluster.
    BreakHubLink,
    RestartWorkerServer,
    CutLink,
    SilenceLink,
    SilenceWatches,
    DelayLink,
    DropReply,
    /// A write arrives after its sender has given up on it.
    LandLate,
    RotateCredentials,
    /// Kills the agent and starts another, which rotates its credential.
    RestartAgent,
    CutTunnel,
    SilenceTunnel,
    /// Deletes every run that has ended, whether or not the hub has seen its end.
    PruneRuns,
    /// A hard freeze, while slow workers have a backlog.
    HaltABacklog,
    /// A hard freeze that the hubs cannot see, since their watches of freezes are refused.
    HaltUnseen,
    /// Closes the window of production with a holiday.
    DeclareHoliday,
    /// Closes the window of production with a file that is no iCalendar file.
    SpoilHolidays,
}

use Fault::*;

/// Each of these may make the leader exit.
pub const HUB_FAULTS: [Fault; 4] = [KillLeader, FreezeLeader, RestartHubServer, BreakHubLink];
pub const LINK_FAULTS: [Fault; 6] = [CutLink, SilenceLink, SilenceWatches, DelayLink, DropReply, LandLate];
pub const WORKER_FAULTS: [Fault; 3] = [RestartWorkerServer, RotateCredentials, PruneRuns];
pub const TUNNEL_FAULTS: [Fault; 3] = [RestartAgent, CutTunnel, SilenceTunnel];
pub const WINDOW_FAULTS: [Fault; 2] = [DeclareHoliday, SpoilHolidays];

/// No fault of a hub, a link or a worker overlaps one of these,
/// so that no request is in flight for longer than `IN_FLIGHT_GRACE`.
pub const HALT_FAULTS: [Fault; 2] = [HaltABacklog, HaltUnseen];

/// The worker that has an agent. The hub dials the other.
const DIALS_HOME: usize = 1;

const SLOW_WRITE: Duration = Duration::from_secs(2);

/// Time for a start that was sent before a halt to arrive, and for Tekton to begin its run, on a busy machine.
const IN_FLIGHT_GRACE: Duration = Duration::from_secs(7);
/// How long a halt stays in force after that grace. No stage may start in this time.
const CHECKED_HALT: Duration = Duration::from_secs(5);

/// Longer than the Lease, and than any request's deadline.
const PAST_DEADLINES: Duration = Duration::from_secs(18);

/// Time for a hub whose watches work to see an edit, on a busy machine.
const WATCH_DELAY: Duration = Duration::from_secs(7);
/// Time for a hub to notice that a watch is silent or broken, and to open it again.
const WATCH_RECOVERY: SignedDuration = SignedDuration::from_secs(60);

pub struct FaultInjector<'a> {
    testbed: &'a Testbed,
    replicas: &'a [Replica],
    agents: &'a Agents<'a>,
    agent: Mutex<Option<MeasuredProcess>>,
    next_account: AtomicUsize,
    next_unrelated_run: AtomicUsize,
    /// A halt locks this for writing, and every other fault for reading.
    halt_lock: RwLock<()>,
    /// The periods in which no stage may start.
    pub halts: Mutex<Vec<Range<Timestamp>>>,
    /// Until then, a fault may have left the hubs' watches behind.
    watches_disturbed_until: Mutex<Timestamp>,
    /// The periods in which no release may enter production.
    pub closed_windows: Mutex<Vec<Range<Timestamp>>>,
    pub counts: Mutex<BTreeMap<Fault, usize>>,
}

impl<'a> FaultInjector<'a> {
    pub fn new(testbed: &'a Testbed, replicas: &'a [Replica], agents: &'a Agents<'a>) -> Self {
        let (next_account, next_unrelated_run, halt_lock, halts, closed_windows, counts) = Default::default();
        let watches_disturbed_until = Mutex::new(Timestamp::MIN);
        Self {
            testbed,
            replicas,
            agents,
            agent: Mutex::default(),
            next_account,
            next_unrelated_run,
            halt_lock,
            halts,
            watches_disturbed_until,
            closed_windows,
            counts,
        }
    }

    /// Injects each of `faults` once, in a random order, and repeats that while `should_continue` is true.
    pub async fn inject_repeatedly(
        &self,
        faults: &[Fault],
        pause: Duration,
        mut random: Rng,
        should_continue: impl Fn() -> bool,
    ) -> Result<()> {
        let (mut shuffled, mut is_first_round) = (faults.to_vec(), true);
        while is_first_round || should_continue() {
            random.shuffle(&mut shuffled);
            for &fault in shuffled.iter().take_while(|_| is_first_round || should_continue()) {
                sleep(pause.mul_f64(0.5 + random.f64())).await;
                self.inject(fault, &mut random).await?;
                *self.counts.lock().entry(fault).or_default() += 1;
            }
            is_first_round = false;
        }
        Ok(())
    }

    async fn inject(&self, fault: Fault, random: &mut Rng) -> Result<()> {
        if HALT_FAULTS.contains(&fault) {
            let _exclusive = self.halt_lock.write().await;
            return self.disturbing_watches(self.halt(fault)).await;
        } else if WINDOW_FAULTS.contains(&fault) {
            let holidays = if fault == DeclareHoliday { Holidays::Today } else { Holidays::Unreadable };
            return self.close_window(holidays, Duration::from_millis(random.u64(500..6000))).await;
        }
        let _shared = self.halt_lock.read().await;
        let injection = self.break_something(fault, random);
        if HUB_FAULTS.contains(&fault) { self.disturbing_watches(injection).await } else { injection.await }
    }

    async fn disturbing_watches(&self, injection: impl Future<Output = Result<()>>) -> Result<()> {
        *self.watches_disturbed_until.lock() = Timestamp::MAX;
        let result = injection.await;
        *self.watches_disturbed_until.lock() = Timestamp::now() + WATCH_RECOVERY;
        result
    }

    /// Keeps the window closed for `time` after the hub should have seen that. The period is checked only if no other
    /// fault can have hidden the edit from the hub.
    pub async fn close_window(&self, holidays: Holidays, time: Duration) -> Result<()> {
        let (hub, edited) = (&self.testbed.hub.client, Timestamp::now());
        holidays::write(hub, holidays).await?;
        sleep(WATCH_DELAY).await;
        let (from, was_seen) = (Timestamp::now(), *self.watches_disturbed_until.lock() < edited);
        sleep(time).await;
        self.closed_windows.lock().extend(was_seen.then(|| from..Timestamp::now()));
        holidays::write(hub, Holidays::LongAgo).await
    }

    async fn break_something(&self, fault: Fault, random: &mut Rng) -> Result<()> {
        let (worker, time) = (self.testbed.worker(random.usize(..)), Duration::from_millis(random.u64(500..12_000)));
        match fault {
            KillLeader => until_leader(self.replicas).await?.hub.process.signal(Signal::KILL)?,
            FreezeLeader => {
                let hub = until_leader(self.replicas).await?.hub;
                hub.process.signal(Signal::STOP)?;
                sleep(PAST_DEADLINES).await;
                until_leader_other_than(self.replicas, Some(&hub)).await?;
                hub.process.signal(Signal::CONT)?;
            }
            RestartHubServer => self.testbed.sandbox.restart(&self.testbed.hub.cluster).await?,
            BreakHubLink => {
                let fault = random.choice(LINK_FAULTS).unwrap_or(CutLink);
                break_link(until_leader(self.replicas).await?.relay, fault, time).await;
            }
            RestartWorkerServer => self.testbed.sandbox.restart(&worker.cluster).await?,
            RotateCredentials => self.rotate_credentials(self.testbed.worker(0)).await?,
            RestartAgent => {
                self.agent.lock().take().ok_or("no agent runs")?.check_running()?;
                *self.agent.lock() = Some(self.agents.start(self.testbed.worker(DIALS_HOME))?);
            }
            CutTunnel => self.agents.service.close_connections(),
            SilenceTunnel => {
                self.agents.service.silence_connections();
                sleep(PAST_DEADLINES).await;
            }
            PruneRuns => self.prune_runs().await?,
            _ => break_link(&worker.relay, fault, time).await,
        }
        Ok(())
    }

    async fn halt(&self, fault: Fault) -> Result<()> {
        let (freezes, mut refusals) = (self.testbed.hub.client.objects::<ReleaseFreeze>(""), Vec::new());
        if fault == HaltABacklog {
            self.testbed.workers.iter().for_each(|worker| worker.relay.delay(SLOW_WRITE));
            sleep(SLOW_WRITE * 2).await;
        } else {
            for Replica { relay, .. } in self.replicas {
                refusals.push(relay.forbid(|call| call.path.contains("releasefreezes")));
                relay.cut();
                sleep(Duration::from_millis(100)).await;
                relay.restore();
            }
        }
        let freeze = with_type_meta::<ReleaseFreeze>(json!({"metadata": {"name": "halt"}, "spec": {"hard": true}}));
        retry_request(async || freezes.create::<ReleaseFreeze>(&freeze).await).await?;
        let in_force = async || {
            let freeze = freezes.get::<ReleaseFreeze>("halt").await.ok().flatten();
            Ok(freeze.filter(|freeze| fault == HaltUnseen || freeze.is_acknowledged()))
        };
        poll_until("the halt to be acknowledged", Duration::from_millis(100), in_force).await?;
        sleep(IN_FLIGHT_GRACE).await;
        let from = Timestamp::now();
        sleep(CHECKED_HALT).await;
        self.halts.lock().push(from..Timestamp::now());
        let lift = async || match freezes.get::<ReleaseFreeze>("halt").await? {
            Some(freeze) => freezes.delete(&*freeze).await.map(|()| false),
            None => Ok(true),
        };
        poll_until("the halt to be lifted", Duration::from_millis(100), async || {
            Ok(lift().await.ok().filter(|is_gone| *is_gone))
        })
        .await?;
        self.testbed.workers.iter().for_each(|worker| worker.relay.restore());
        Ok(())
    }

    pub async fn register_workers(&self) -> Result<()> {
        let agent = self.agents.invite(self.testbed.worker(DIALS_HOME)).await?;
        *self.agent.lock() = Some(agent);
        self.rotate_credentials(self.testbed.worker(0)).await
    }

    /// A leader that has the tunnel has other tasks and sockets than one that uses a relay.
    pub async fn move_tunnel_to_leader(&self) -> Result<()> {
        let leader = until_leader(self.replicas).await?.hub;
        self.agents.move_tunnel(self.testbed.worker(DIALS_HOME), &leader).await?;
        leader.until_workers_are_up(self.testbed.workers.len()).await
    }

    /// Registers the worker with the token of a new ServiceAccount, and deletes the earlier ServiceAccounts.
    async fn rotate_credentials(&self, worker: &RelayedCluster) -> Result<()> {
        let name = format!("hub-{}", self.next_account.fetch_add(1, Ordering::Relaxed));
        let (metadata, accounts) = (json!({"name": name}), worker.client.objects::<ServiceAccount>(NAMESPACE));
        let earlier =
            retry_request(async || accounts.clone().pages::<ServiceAccount>(Selector::default()).all().await).await?;
        let binding = json!({
            "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": name}],
        });
        let (bindings, binding) =
            (worker.client.objects::<ClusterRoleBinding>(""), with_type_meta::<ClusterRoleBinding>(binding));
        retry_request(async || accounts.create::<ServiceAccount>(&json!({"metadata": metadata})).await).await?;
        retry_request(async || bindings.create::<ClusterRoleBinding>(&binding).await).await?;

        let tokens =
            worker.client.collection_at(format!("{}/{name}/token", ServiceAccount::url_path(&(), Some(NAMESPACE))));
        let request = with_type_meta::<TokenRequest>(json!({"spec": {"audiences": [], "expirationSeconds": 86_400}}));
        let granted = retry_request(async || tokens.create::<TokenRequest>(&request).await).await?;
        let token = granted.and_then(|granted| Some(granted.status.clone()?.token)).ok_or("no token was granted")?;
        let kubeconfig = worker.relay.kubeconfig(&token);
        let register = async || Ok(self.testbed.register_worker(worker.cluster.name(), &kubeconfig).await.ok());
        poll_until("the management cluster", Duration::from_millis(100), register).await?;
        for account in earlier.unwrap_or_default() {
            retry_request(async || accounts.delete(&account).await).await?;
        }
        Ok(())
    }

    /// Deletes all runs that have ended. Then adds two runs for the `ReportSource` to collect, which the next call
    /// deletes.
    async fn prune_runs(&self) -> Result<()> {
        for (worker, namespace) in self.testbed.workers.iter().flat_map(|it| TEAM_NAMESPACES.map(|team| (it, team))) {
            let runs = worker.client.collection_at(tekton::runs_path(namespace));
            let all = retry_request(async || runs.clone().pages::<Run>(Selector::default()).all().await).await?;
            for run in all.iter().flatten().filter(|run| run.phase.has_ended() && !run.is_deleting) {
                // A pruner that meets an error, or a run that has changed, leaves it for its next round.
                let _: std::result::Result<(), ApiError> = runs.delete(run).await;
            }
        }
        let first = self.next_unrelated_run.fetch_add(2, Ordering::Relaxed);
        let _ = workload::add_unrelated_runs(self.testbed, first..first + 2, 0).await;
        Ok(())
    }
}

async fn break_link(relay: &Relay, fault: Fault, time: Duration) {
    // Lease renewals are left alone, since losing their replies would test nothing new.
    let is_about_a_release = |call: &ApiCall| call.is_write() && call.path.contains(NAMESPACE);
    match fault {
        CutLink => relay.cut(),
        SilenceLink => relay.silence(),
        SilenceWatches => return relay.silence_watches(),
        DelayLink => relay.delay(time / 10),
        DropReply => {
            let traps = [(); 8].map(|()| relay.trap(RelayFault::DropReply, is_about_a_release));
            return drop(timeout(time, futures::future::join_all(traps.iter().map(|trap| trap.triggered()))).await);
        }
        _ => {
            let traps = [(); 4].map(|()| relay.trap(RelayFault::PauseRequest, is_about_a_release));
            sleep(PAST_DEADLINES).await;
            return drop(timeout(time / 10, futures::future::join_all(traps.map(|trap| trap.release()))).await);
        }
    }
    sleep(time).await;
    relay.restore();
}
