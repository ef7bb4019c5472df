//! Which `RunLog` to create, fill or delete next.

mod lookup;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use self::lookup::{Stores, automatic_log};
use super::fill::{FillSpec, LogError, LogErrorReason};
use crate::api::{
    Owner, ReleaseEvent, ReleaseGroup, RunLog, RunLogOutline, RunLogPhase, RunLogState, RunLogStatus, RunRecord,
    WorkerCluster,
};
use crate::runtime::backoff::after;
use crate::runtime::cache::{Cache, Delta};
use crate::runtime::client::ApiError;
use crate::runtime::controller::Controller;
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};
use crate::runtime::watch::Change;
use crate::runtime::work_queue::WorkQueue;

/// An older failure gets no automatic log. The retention applies instead if it is shorter, so that a log that has
/// expired is not created again.
const MAX_FAILURE_AGE: Duration = Duration::from_secs(3600);
/// How long a requested log is kept, unless the configured retention is shorter.
const REQUESTED_RETENTION: Duration = Duration::from_secs(3600);
/// How far the hub's cache of a release may lag behind what the user has seen.
const CACHE_LAG: Duration = Duration::from_secs(3);

/// How many automatic and how many requested logs a namespace keeps. Each takes up to 128 KiB of etcd.
const MAX_AUTOMATIC: usize = 100;
const MAX_REQUESTED: usize = 20;

pub enum Input {
    Logs(Change<RunLogOutline>),
    Releases(Change<ReleaseEvent>),
    Groups(Change<ReleaseGroup>),
    Clusters(Change<WorkerCluster>),
    Created(Key, Result<Arc<RunLogOutline>, ApiError>),
    ReleaseRead(Key, Result<Option<Arc<ReleaseEvent>>, ApiError>),
    /// The end of any other job.
    Done(Key, Result<Option<Arc<RunLogOutline>>, ApiError>),
}

#[derive(Debug)]
pub enum Job {
    Create(Box<RunLog>),
    /// Read this release for the log, since it may be retired.
    ReadRelease(Arc<RunLogOutline>, Key),
    /// Read the steps of the record's run, and store the resulting status.
    Fill(Box<FillSpec>, Box<RunRecord>),
    Store(Arc<RunLogOutline>, Box<RunLogStatus>),
    Delete(Arc<RunLogOutline>),
}

impl Job {
    pub fn key(&self) -> Key {
        match self {
            Self::Create(log) => log.key(),
            Self::Fill(fill_spec, _) => fill_spec.log.key(),
            Self::ReadRelease(log, _) | Self::Store(log, _) | Self::Delete(log) => log.key(),
        }
    }
}

/// A failed attempt that is recent enough to get an automatic log.
struct RecentFailure {
    log: RunLog,
    time: Timestamp,
    /// The log has been created, or refused for good. The hub does not create it again, even if a user deletes it.
    is_log_created: bool,
}

/// A namespace, and whether the logs are automatic. Each pool has its own limit, so requested logs cannot evict
/// automatic ones.
type Pool = (String, bool);

#[derive(Default)]
pub struct RunLogController {
    retention: Duration,
    logs: Cache<RunLogOutline>,
    stores: Stores,
    /// By the key of each failure's automatic log.
    failures: BTreeMap<Key, RecentFailure>,
    /// The logs that have an outcome, by when they expire.
    finished: Index<Pool, (Timestamp, Key)>,
    /// By namespace: the requested logs that are being read, or wait for a permit.
    requests_in_progress: Index<String, Key>,
    queue: WorkQueue<Key>,
}

impl Controller for RunLogController {
    type Input = Input;
    type Job = Job;

    fn observe(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        match input {
            Input::Logs(change) => self.logs.apply(change).iter().for_each(|delta| self.handle_log_change(delta)),
            Input::Releases(change) => {
                let changed = self.stores.releases.apply(change).into_iter().filter_map(|delta| delta.new);
                changed.for_each(|release| self.record_failures(&Owner::Release(release), now));
            }
            Input::Groups(change) => {
                let changed = self.stores.groups.apply(change).into_iter().filter_map(|delta| delta.new);
                changed.for_each(|group| self.record_failures(&Owner::Group(group), now));
            }
            Input::Clusters(change) => drop(self.stores.clusters.apply(change)),
            Input::Created(key, result) => {
                // A quota, or a namespace that is being deleted, would refuse every retry too.
                let is_final = result.as_ref().err().is_none_or(|error| matches!(error.code(), Some(403 | 404)));
                self.failures.entry(key.clone()).and_modify(|failure| failure.is_log_created |= is_final);
                self.handle_job_end(key, result.map(Some), now);
            }
            Input::ReleaseRead(key, result) => {
                self.queue.finish_job(key.clone(), &result, now);
                if let Ok(release) = result {
                    self.stores.read_releases.insert(key.clone(), release);
                    self.queue.enqueue(key);
                }
            }
            Input::Done(key, result) => self.handle_job_end(key, result, now),
        }
        Vec::new()
    }

    fn decide(&mut self, now: Timestamp) -> Option<Vec<Job>> {
        let key = self.is_synced().then(|| self.queue.pop(now))??;
        self.update_failure(&key, now);
        if self.logs.get(&key).is_none_or(|log| log.outcome().is_some()) {
            self.stores.read_releases.remove(&key);
        }
        let job = match self.logs.get(&key).cloned() {
            Some(log) => self.plan(log, now),
            None => self.plan_create(&key),
        };
        match job {
            Some(_) => self.queue.start_job(key),
            None => self.queue.reset_failures(&key),
        }
        Some(Vec::from_iter(job))
    }

    fn next_due(&self) -> Option<Timestamp> {
        self.queue.next_due().filter(|_| self.is_synced())
    }

    fn depth(&self) -> usize {
        self.queue.depth()
    }
}

impl RunLogController {
    pub fn new(retention: Duration) -> Self {
        Self { retention, ..Self::default() }
    }

    fn is_synced(&self) -> bool {
        self.logs.is_synced() && self.stores.is_synced()
    }

    fn handle_job_end(&mut self, key: Key, result: Result<Option<Arc<RunLogOutline>>, ApiError>, now: Timestamp) {
        self.requests_in_progress.update(&key, [key.namespace.clone()], []);
        self.queue.finish_job(key, &result, now);
        if let Some(delta) = result.ok().flatten().and_then(|log| self.logs.apply_reply(log)) {
            self.handle_log_change(&delta);
        }
    }

    fn handle_log_change(&mut self, delta: &Delta<RunLogOutline>) {
        self.finished.apply_delta(delta, pool_entry);
        self.queue.enqueue(delta.key.clone());
        if let Some((pool, _)) = delta.new.as_deref().and_then(pool_entry) {
            self.finished.get(&pool).rev().skip(capacity(&pool)).for_each(|(_, key)| self.queue.enqueue(key.clone()));
        }
    }

    fn record_failures(&mut self, owner: &Owner, now: Timestamp) {
        for record in &owner.execution().pipeline_runs {
            let Some(time) = record.failed_at().filter(|time| now < self.recent_until(*time)) else { continue };
            let log = automatic_log(owner, record);
            if !self.failures.contains_key(&log.key()) {
                self.queue.enqueue(log.key());
                self.failures.insert(log.key(), RecentFailure { log, time, is_log_created: false });
            }
        }
    }

    fn recent_until(&self, failed_at: Timestamp) -> Timestamp {
        after(failed_at, MAX_FAILURE_AGE.min(self.retention))
    }

    /// Notes that the failure has its log, and forgets it once it is no longer recent.
    fn update_failure(&mut self, key: &Key, now: Timestamp) {
        let Some(end) = self.failures.get(key).map(|failure| self.recent_until(failure.time)) else { return };
        if now >= end {
            self.failures.remove(key);
            return;
        }
        let has_its_log = self.logs.get(key).and_then(|log| log.status.as_ref()).is_some_and(|it| it.automatic);
        self.failures.entry(key.clone()).and_modify(|failure| failure.is_log_created |= has_its_log);
        self.queue.enqueue_at(key.clone(), end);
    }

    /// Creates a failure's automatic log, unless newer logs have evicted it or would do so at once.
    fn plan_create(&self, key: &Key) -> Option<Job> {
        let RecentFailure { log, time, .. } = self.failures.get(key).filter(|failure| !failure.is_log_created)?;
        let oldest = self.oldest_retained(&(key.namespace.clone(), true));
        let has_room = oldest.is_none_or(|(expires, _)| *expires < after(*time, self.retention));
        (has_room && self.stores.find_attempt(key, &log.spec).is_ok()).then(|| Job::Create(Box::new(log.clone())))
    }

    /// The oldest log that the pool keeps, if the pool is full.
    fn oldest_retained(&self, pool: &Pool) -> Option<&(Timestamp, Key)> {
        self.finished.get(pool).nth_back(capacity(pool) - 1)
    }

    fn plan(&mut self, log: Arc<RunLogOutline>, now: Timestamp) -> Option<Job> {
        let (key, created) = (log.key(), log.metadata.creation_timestamp.as_ref().map_or(now, |time| time.0));
        if log.metadata.deletion_timestamp.is_some() {
            return status_without_text(&log).map(|status| Job::Store(log, status));
        }
        let expires = log
            .status
            .as_ref()
            .and_then(|it| it.expires.as_ref())
            .map_or(after(created, REQUESTED_RETENTION), |it| it.0);
        let is_surplus = pool_entry(&log)
            .is_some_and(|(pool, entry)| self.oldest_retained(&pool).is_some_and(|oldest| entry < *oldest));
        // A user may have created a log with the name that an automatic log needs.
        let awaiting_log = self.failures.get(&key).filter(|failure| !failure.is_log_created);
        let blocks_automatic_log =
            awaiting_log.is_some_and(|failure| failure.log.spec != log.spec || log.outcome().is_some());
        if now >= expires || is_surplus || blocks_automatic_log {
            return Some(Job::Delete(log));
        }
        self.queue.enqueue_at(key, expires);
        if log.outcome().is_some() { None } else { self.plan_fill(log, created, now) }
    }

    fn plan_fill(&mut self, log: Arc<RunLogOutline>, created: Timestamp, now: Timestamp) -> Option<Job> {
        let (key, retention) = (log.key(), REQUESTED_RETENTION.min(self.retention));
        let mut fill_spec = FillSpec { log: log.clone(), record: None, failed_at: None, retention };
        let refuse =
            |fill_spec: FillSpec, error| Some(Job::Store(log.clone(), Box::new(fill_spec.status(Err(error), now)?)));
        if let Some(release) = self.stores.release_to_read(&key, &log.spec) {
            return Some(Job::ReadRelease(log, release));
        }
        let (owner, record) = match self.stores.find_attempt(&key, &log.spec) {
            Ok(found) => found,
            Err(LogError(LogErrorReason::AttemptNotFound, _)) if now < after(created, CACHE_LAG) => {
                self.queue.enqueue_at(key, after(created, CACHE_LAG));
                return None;
            }
            Err(error) => return refuse(fill_spec, error),
        };
        let automatic = automatic_log(&owner, &record);
        fill_spec.failed_at = record.failed_at().filter(|_| automatic.key() == key && automatic.spec == log.spec);
        fill_spec.record = Some(record.clone());
        if fill_spec.failed_at.is_some() {
            fill_spec.retention = self.retention;
        }
        if let Err(error) = self.stores.check_worker_access(&record.cluster, &key.namespace) {
            return refuse(fill_spec, error);
        } else if fill_spec.failed_at.is_none() {
            if self.requests_in_progress.count(&key.namespace) >= MAX_REQUESTED {
                let why =
                    format!("{MAX_REQUESTED} other RunLogs of this namespace are being read: create it again later");
                return refuse(fill_spec, LogError(LogErrorReason::TooMany, why));
            }
            self.requests_in_progress.update(&key, [], [key.namespace.clone()]);
        }
        Some(Job::Fill(Box::new(fill_spec), Box::new(record)))
    }
}

fn capacity((_, is_automatic): &Pool) -> usize {
    if *is_automatic { MAX_AUTOMATIC } else { MAX_REQUESTED }
}

/// The log's entry in [`RunLogController::finished`], if it belongs there.
fn pool_entry(log: &RunLogOutline) -> Option<(Pool, (Timestamp, Key))> {
    let (key, outcome) = (log.key(), log.outcome().filter(|_| log.metadata.deletion_timestamp.is_none())?);
    Some(((key.namespace.clone(), outcome.automatic), (outcome.expires.as_ref()?.0, key)))
}

/// The status for a deleted log that someone's finalizer keeps, so that its text does not outlive the deletion.
fn status_without_text(log: &RunLogOutline) -> Option<Box<RunLogStatus>> {
    let state = RunLogState {
        phase: RunLogPhase::Expired,
        reason: "Expired".to_owned(),
        message: "it was deleted, and only a finalizer keeps it".to_owned(),
        ..log.status.clone().filter(|status| status.phase == RunLogPhase::Collected)?
    };
    Some(Box::new(RunLogStatus { state, steps: Vec::new() }))
}
