//! Deciding which reports to write, and when.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::dispatched::DispatchedRuns;
use super::pass::{Outcome, Pass};
use super::sources::{CollectedRun, Effects, Sources, WatchKey, WatchSpec};
use super::write::{NextWrite, Write};
use super::write_queues::{NextReport, QueueKey, WriteQueues};
use crate::api::{
    PipelineRunReport, ReleaseEvent, ReleaseGroup, ReportSource, ReportSourceStatus, RunPhase, WorkerCluster,
};
use crate::fleet::{ClusterChange, ClusterEvent, Health, WorkerStore};
use crate::retired::Outline;
use crate::runtime::backoff;
use crate::runtime::cache::{Cache, Delta};
use crate::runtime::client::ApiError;
use crate::runtime::config::Config;
use crate::runtime::controller::Controller;
use crate::runtime::object::Key;
use crate::runtime::watch::Change;
use crate::runtime::work_queue::WorkQueue;

/// How long a changed report waits for further changes, so that several quick updates to a run make one write.
const REPORT_DELAY: Duration = Duration::from_millis(500);

/// The same for a source's status, whose counts change with every run.
const SOURCE_STATUS_DELAY: Duration = Duration::from_secs(2);

pub enum Input {
    Fleet(ClusterEvent),
    Releases(Change<ReleaseEvent>),
    Retired(Change<Outline>),
    Groups(Change<ReleaseGroup>),
    Reports(Change<PipelineRunReport>),
    Sources(Change<ReportSource>),
    Clusters(Change<WorkerCluster>),
    SourceRuns(WatchKey, u64, Result<Change<CollectedRun>, ApiError>),
    Written(Key, Result<Option<Arc<PipelineRunReport>>, ApiError>),
    Acknowledged(Key, Result<Arc<CollectedRun>, ApiError>),
    StatusWritten(Key, Result<Arc<ReportSource>, ApiError>),
}

#[derive(Debug)]
pub enum Job {
    Write(Key, Write),
    WriteStatus(Arc<ReportSource>, ReportSourceStatus),
    /// Starts a watch, in place of any with that key.
    StartWatch(WatchKey, WatchSpec),
    StopWatch(WatchKey),
    CountRuns(String, BTreeMap<RunPhase, i64>),
    PassEnded {
        cluster: String,
        began: Timestamp,
        outcome: Outcome,
    },
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum ReconcileKey {
    Report(Key),
    Queue(QueueKey),
    Source(Key),
    /// A worker's next periodic pass.
    Pass(String),
}

pub struct CollectorController {
    interval: Duration,
    workers: WorkerStore,
    reports: Cache<PipelineRunReport>,
    /// `None` in a shard, which has no releases.
    dispatched: Option<DispatchedRuns>,
    sources: Sources,
    writes: WriteQueues,
    passes: BTreeMap<String, Pass>,
    /// For each report that a pass is waiting for, the worker whose pass that is.
    pass_by_report: BTreeMap<Key, String>,
    work_queue: WorkQueue<ReconcileKey>,
}

impl Controller for CollectorController {
    type Input = Input;
    type Job = Job;

    fn observe(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        let (mut concerned, mut job) = (Vec::new(), None);
        match input {
            Input::Fleet(event) => concerned = self.cluster_changed(event, now),
            Input::Releases(change) => {
                concerned =
                    self.dispatched.as_mut().map(|dispatched| dispatched.releases_changed(change)).unwrap_or_default();
            }
            Input::Retired(change) => self.dispatched.iter_mut().for_each(|it| it.retired_changed(change.clone())),
            Input::Groups(change) => {
                concerned =
                    self.dispatched.as_mut().map(|dispatched| dispatched.groups_changed(change)).unwrap_or_default();
            }
            Input::Reports(change) => {
                concerned = self.reports.apply(change).into_iter().map(|delta| self.report_changed(delta)).collect();
            }
            Input::Sources(change) => self.sources.sources_changed(change),
            Input::Clusters(change) => self.sources.clusters_changed(change),
            Input::SourceRuns(key, id, result) => self.sources.runs_changed(&key, id, result),
            Input::Written(key, result) => {
                job = self.write_ended(&key, "write a report", &result, now);
                let delta = result.ok().flatten().and_then(|report| self.reports.apply_reply(report));
                concerned.extend(delta.map(|delta| self.report_changed(delta)));
            }
            Input::Acknowledged(key, result) => {
                job = self.write_ended(&key, "acknowledge a run", &result, now);
                result.into_iter().for_each(|run| self.sources.run_acknowledged(&key, run));
            }
            Input::StatusWritten(key, result) => {
                self.work_queue.finish_job(ReconcileKey::Source(key), &result, now);
                result.into_iter().for_each(|source| self.sources.source_written(source));
            }
        }
        self.apply_effects(concerned, now).chain(job).collect()
    }

    fn decide(&mut self, now: Timestamp) -> Option<Vec<Job>> {
        let jobs = match self.is_synced().then(|| self.work_queue.pop(now))?? {
            ReconcileKey::Report(key) => self.reconcile_report(key, now).into_iter().collect(),
            ReconcileKey::Queue(queue) => self.start_next_write(queue, now).into_iter().collect(),
            ReconcileKey::Source(key) => self.reconcile_source_status(key, now).into_iter().collect(),
            ReconcileKey::Pass(cluster) => self.begin_pass(cluster, now),
        };
        Some(self.apply_effects(Vec::new(), now).chain(jobs).collect())
    }

    fn next_due(&self) -> Option<Timestamp> {
        self.work_queue.next_due().filter(|_| self.is_synced())
    }

    fn depth(&self) -> usize {
        self.work_queue.depth()
    }
}

impl CollectorController {
    pub fn new(config: &Config, hub_id: String) -> Self {
        let shard = config.shard.clone().map(|key| key.0);
        Self {
            interval: config.collector.interval.0,
            workers: WorkerStore::default(),
            reports: Cache::default(),
            dispatched: shard.is_none().then(DispatchedRuns::default),
            sources: Sources::new(hub_id, config.namespace.0.clone(), shard),
            writes: WriteQueues::default(),
            passes: BTreeMap::new(),
            pass_by_report: BTreeMap::new(),
            work_queue: WorkQueue::default(),
        }
    }

    fn is_synced(&self) -> bool {
        self.reports.is_synced()
            && self.sources.is_synced()
            && self.dispatched.as_ref().is_none_or(DispatchedRuns::is_synced)
    }

    fn cluster_changed(&mut self, event: ClusterEvent, now: Timestamp) -> Vec<Key> {
        let cluster = event.cluster.clone();
        match &event.change {
            ClusterChange::Health(health) => {
                self.work_queue.enqueue_at(ReconcileKey::Pass(cluster.clone()), backoff::after(now, self.interval));
                self.sources.health_changed(&cluster, Some(health.clone()));
            }
            ClusterChange::Removed => self.sources.health_changed(&cluster, None),
            _ => {}
        }
        let deltas = self.workers.apply(event).into_iter();
        deltas.filter_map(|delta| Some(self.dispatched.as_mut()?.run_changed(&cluster, delta))).collect()
    }

    fn report_changed(&mut self, delta: Delta<PipelineRunReport>) -> Key {
        self.sources.report_changed(&delta);
        delta.key
    }

    /// Queues the `concerned` reports and whatever the sources' last changes concern. Returns the jobs that start and
    /// stop watches.
    fn apply_effects(&mut self, concerned: Vec<Key>, now: Timestamp) -> impl Iterator<Item = Job> + use<> {
        let Effects { reports, sources, watches } = self.sources.take_effects();
        for key in concerned.into_iter().chain(reports) {
            self.work_queue.enqueue_at(ReconcileKey::Report(key), backoff::after(now, REPORT_DELAY));
        }
        for key in sources {
            self.work_queue.enqueue_at(ReconcileKey::Source(key), backoff::after(now, SOURCE_STATUS_DELAY));
        }
        watches.into_iter().map(|(key, watch)| match watch {
            Some(spec) => Job::StartWatch(key, spec),
            None => Job::StopWatch(key),
        })
    }

    fn next_write(&self, key: &Key, now: Timestamp) -> NextWrite {
        let stored = self.reports.get(key);
        if self.sources.is_source_report(key, stored) {
            self.sources.next_write(key, stored, now)
        } else {
            self.dispatched.as_ref().and_then(|dispatched| dispatched.next_write(key, stored, &self.workers)).into()
        }
    }

    fn reconcile_report(&mut self, key: Key, now: Timestamp) -> Option<Job> {
        match self.next_write(&key, now) {
            // The report is reconciled again when its write ends.
            _ if self.writes.is_writing(&key) => return None,
            NextWrite::Now(write) => {
                let queue = QueueKey::of(&key, &write);
                self.writes.enqueue(queue.clone(), key);
                self.work_queue.enqueue(ReconcileKey::Queue(queue));
                return None;
            }
            NextWrite::CheckAgainAt(time) => self.work_queue.enqueue_at(ReconcileKey::Report(key.clone()), time),
            NextWrite::Nothing => {}
        }
        self.work_queue.reset_failures(&ReconcileKey::Report(key.clone()));
        self.sources.mark_up_to_date(&key);
        self.dispatched.iter_mut().for_each(|dispatched| dispatched.mark_up_to_date(&key));
        self.advance_pass(&key, Outcome::Success)
    }

    fn start_next_write(&mut self, queue: QueueKey, now: Timestamp) -> Option<Job> {
        let key = match self.writes.pop(&queue, now) {
            NextReport::Ready(key) => key,
            NextReport::PausedUntil(time) => {
                self.work_queue.enqueue_at(ReconcileKey::Queue(queue), time);
                return None;
            }
            NextReport::None => return None,
        };
        self.work_queue.enqueue(ReconcileKey::Queue(queue.clone()));
        match self.next_write(&key, now) {
            NextWrite::Now(write) if QueueKey::of(&key, &write) == queue => {
                self.writes.start(queue, key.clone());
                Some(Job::Write(key, write))
            }
            _ => self.reconcile_report(key, now),
        }
    }

    fn reconcile_source_status(&mut self, key: Key, now: Timestamp) -> Option<Job> {
        let outdated = self.sources.status(&key, now).filter(|(source, status)| source.status.as_ref() != Some(status));
        let job = outdated.map(|(source, status)| Job::WriteStatus(source.clone(), status));
        match job {
            Some(_) => self.work_queue.start_job(ReconcileKey::Source(key)),
            None => self.work_queue.reset_failures(&ReconcileKey::Source(key)),
        }
        job
    }

    fn write_ended<T>(&mut self, key: &Key, action: &str, result: &Result<T, ApiError>, now: Timestamp) -> Option<Job> {
        let refusal = result.as_ref().err().filter(|error| error.code().is_some() && !error.is_conflict());
        refusal.into_iter().for_each(|error| self.sources.write_refused(key, format!("cannot {action}: {error}")));
        self.writes
            .finish(key, refusal.is_some(), now)
            .into_iter()
            .for_each(|queue| self.work_queue.enqueue(ReconcileKey::Queue(queue)));
        if self.work_queue.finish_job(ReconcileKey::Report(key.clone()), result, now) == 0 {
            self.work_queue.enqueue_at(ReconcileKey::Report(key.clone()), backoff::after(now, REPORT_DELAY));
        }
        self.advance_pass(key, if result.is_ok() { Outcome::Success } else { Outcome::Error })
    }

    /// Compares all of a worker's runs with their reports. It reads only caches, which the watches keep up to date
    /// while the worker is ready.
    fn begin_pass(&mut self, cluster: String, now: Timestamp) -> Vec<Job> {
        // A pass whose repairs outlast the interval is carried on by the next.
        let unfinished = self.passes.remove(&cluster);
        let began = unfinished.as_ref().map_or(now, |unfinished| unfinished.began);
        unfinished.iter().flat_map(|pass| &pass.differing).for_each(|key| drop(self.pass_by_report.remove(key)));
        let Some(health) = self.workers.health(&cluster) else { return Vec::new() };
        let is_fully_watched = *health == Health::Ready && self.sources.are_watches_healthy(&cluster);
        self.work_queue.enqueue_at(ReconcileKey::Pass(cluster.clone()), backoff::after(now, self.interval));

        let reports = self.dispatched.iter().flat_map(|dispatched| dispatched.reports_of(&cluster));
        let reports = reports.chain(self.sources.reports_of(&cluster));
        let differs = |key: &&Key| match self.next_write(key, now) {
            NextWrite::Now(write) => !matches!(write, Write::Acknowledge(_)),
            _ => false,
        };
        let differing = reports.filter(differs).cloned().collect();
        let pass = Pass { began, differing, outcome: if is_fully_watched { Outcome::Success } else { Outcome::Error } };
        for key in &pass.differing {
            self.work_queue.enqueue(ReconcileKey::Report(key.clone()));
            self.pass_by_report.insert(key.clone(), cluster.clone());
        }
        self.passes.insert(cluster.clone(), pass);
        let count = Job::CountRuns(cluster.clone(), self.sources.count_runs(&cluster));
        [count].into_iter().chain(self.end_pass_if_done(&cluster)).collect()
    }

    fn advance_pass(&mut self, report: &Key, outcome: Outcome) -> Option<Job> {
        let cluster = self.pass_by_report.remove(report)?;
        self.passes.get_mut(&cluster)?.record_repair(report, outcome);
        self.end_pass_if_done(&cluster)
    }

    fn end_pass_if_done(&mut self, cluster: &str) -> Option<Job> {
        let is_done = self.passes.get(cluster)?.differing.is_empty();
        let (cluster, Pass { began, outcome, .. }) = is_done.then(|| self.passes.remove_entry(cluster))??;
        Some(Job::PassEnded { cluster, began, outcome })
    }
}
