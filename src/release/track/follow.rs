//! Following a claimed run to its end, and recording how it ended.

use std::sync::Arc;

use super::{Progress, Track};
use crate::api::{
    MANY_RESULTS, Phase, RunPhase, RunRecord, RunStatus, bounded_names, results_size, results_within, stored_size,
};
use crate::fleet::{Health, RunKey};
use crate::release::gates::worker_allows;
use crate::release::history::{ABANDONED, ORPHANED, OUTCOME_LOST, REPLACED, RUN_DELETED, WITHDRAWN};
use crate::release::requests::{Answer, Request, Target};
use crate::release::wait::{Blocked, Gate, Reason, wait_if};
use crate::runtime::conditions::{whole_seconds, whole_seconds_up};
use crate::tekton::{Run, Stamp, Tasks};

/// Only about this many of the latest records keep their messages, which could otherwise fill a status.
const RECORDS_WITH_MESSAGES: usize = 8;

/// The names of omitted results, over all records.
const MAX_OMITTED_BYTES: usize = 64 << 10;

enum Sighting {
    Seen(Arc<Run>),
    Deleted,
    /// Its worker is not registered, and a person has cancelled it.
    GivenUp,
    /// Its worker is not registered, and its release is being deleted.
    Orphaned,
}

impl Track<'_> {
    /// Brings the open records up to date and, if none is left, draws the consequences. Returns where
    /// things stand if there is nothing to do but wait for the runs.
    pub fn follow(&mut self) -> Option<Result<Progress, Blocked>> {
        let records = self.ledger.pipeline_runs.iter().cloned().enumerate();
        for (position, mut record) in records.filter(|(_, record)| !record.status.has_ended()).collect::<Vec<_>>() {
            let update = self.update(&mut record);
            self.note(update);
            self.store(position, record);
        }
        if let Err(blocked) = self.draw_consequences() {
            return Some(Err(blocked));
        }
        let first = self.ledger.open().next()?;
        let has_more_to_do = match self.ledger.rollbacks_owed.first() {
            Some(_) => self.rollbacks_due().next().is_some(),
            None => !self.held.is_empty() || self.ledger.placement(&first.pipeline).is_some(),
        };
        if self.ledger.cancelling || self.is_halted() {
            return Some(self.wind_down());
        }
        (!has_more_to_do).then(|| self.standing())
    }

    /// Appends a record that has ended.
    pub fn close(&mut self, record: RunRecord) {
        self.ledger.pipeline_runs.push(RunRecord::default());
        self.store(self.ledger.pipeline_runs.len() - 1, record);
    }

    /// Puts a record in its place, within the bounds of a status.
    pub(super) fn store(&mut self, position: usize, mut record: RunRecord) {
        if record.status.has_ended() {
            record.observed_time.get_or_insert_with(|| whole_seconds_up(self.now));
            let records = &mut self.ledger.pipeline_runs;
            let is_superseded = |earlier: &&mut RunRecord| {
                (&earlier.pipeline, &earlier.rollback_of, earlier.replica)
                    == (&record.pipeline, &record.rollback_of, record.replica)
                    && (!record.is_rollback() || earlier.cluster == record.cluster)
            };
            for earlier in records.iter_mut().filter(is_superseded).filter(|_| record.may_have_run()) {
                (earlier.results, earlier.omitted_results) = Default::default();
            }
            let with_messages = records.iter_mut().rev().filter(|other| other.message.is_some());
            with_messages.skip(RECORDS_WITH_MESSAGES).for_each(|earlier| earlier.message = None);

            let used: usize = records.iter().map(|earlier| results_size(&earlier.results)).sum();
            let (results, omitted) = results_within(&record.results, Run::MAX_RESULT_BYTES.saturating_sub(used));
            record.omitted_results.extend(omitted);
            let names = records.iter().chain([&record]).flat_map(|other| &other.omitted_results);
            let size: usize = names.map(|name| stored_size(name)).sum();
            if size > MAX_OMITTED_BYTES && !record.omitted_results.is_empty() {
                record.omitted_results = vec![MANY_RESULTS.to_owned()];
            }
            record =
                RunRecord { results, omitted_results: bounded_names(record.omitted_results), moving: None, ..record };
            self.settle_rollback(&record);
        }
        if let Some(place) = self.ledger.pipeline_runs.get_mut(position) {
            *place = record;
        }
    }

    pub(super) fn target_of(&self, record: &RunRecord) -> Target {
        let key = RunKey::new(&record.cluster, self.calendar.sibling(&record.name));
        Target { key, uid: record.uid.clone().unwrap_or_default() }
    }

    fn update(&mut self, record: &mut RunRecord) -> Gate {
        let target = self.target_of(record);
        let (is_cancelling, is_moving) = (self.ledger.cancelling, record.moving.is_some() && !self.ledger.cancelling);
        match self.find(&target, record)? {
            Sighting::Seen(run) if run.is_withdrawn && is_cancelling => {
                self.end(record, RunStatus::Cancelled, WITHDRAWN, "it was cancelled before it started");
            }
            Sighting::Seen(run) if run.is_withdrawn => {
                self.end(record, RunStatus::Cancelled, REPLACED, "it was out of date before it started");
            }
            Sighting::Seen(run) if !run.phase.has_ended() => return self.still_open(record, run),
            Sighting::Seen(run) if run.phase == RunPhase::Succeeded || !is_moving => {
                if run.phase == RunPhase::Cancelled {
                    self.tasks_have_ended(target)?;
                }
                self.record_outcome(record, &run);
            }
            // It may well have succeeded, so a person says what follows: no retry, and no rollback.
            Sighting::Deleted if self.is_from_before_the_restore(record) => {
                self.tasks_have_ended(target)?;
                let message =
                    "the PipelineRun went after the snapshot was taken: Skip the stage if it succeeded, or Retry it";
                self.end(record, RunStatus::Cancelled, OUTCOME_LOST, message);
            }
            Sighting::Deleted if !is_moving => {
                self.tasks_have_ended(target)?;
                let status = if is_cancelling { RunStatus::Cancelled } else { RunStatus::Failed };
                self.end(record, status, RUN_DELETED, "the PipelineRun was deleted before it ended");
            }
            Sighting::Seen(_) | Sighting::Deleted => {
                let tasks = self.tasks_have_ended(target)?;
                self.end_as_moved(record, tasks);
            }
            Sighting::Orphaned => {
                self.end(
                    record,
                    RunStatus::Cancelled,
                    ORPHANED,
                    "its worker is not registered, and the release was deleted",
                );
            }
            Sighting::GivenUp => {
                self.end(
                    record,
                    RunStatus::Cancelled,
                    ABANDONED,
                    "its worker is not registered; it is cancelled if that returns",
                );
            }
        }
        Ok(())
    }

    fn still_open(&mut self, record: &mut RunRecord, run: Arc<Run>) -> Gate {
        record.status = if run.is_held { RunStatus::Pending } else { RunStatus::Running };
        record.start_time.clone_from(&run.start_time);
        if !run.is_held && self.phase == Phase::Pending {
            self.phase = Phase::Running;
        }
        let (name, cluster) = (&record.name, &record.cluster);
        if !self.ledger.cancelling && record.moving.is_none() {
            self.held.extend(run.is_held.then(|| run.clone()));
            return wait_if(!run.is_held && run.phase == RunPhase::Pending, || {
                Reason::AwaitingTekton.because(format!(
                    "Tekton on {cluster} has yet to take up PipelineRun {name}; if this lasts, check its controller"
                ))
            });
        }
        if run.is_held {
            self.withdraw(&run)?;
        } else if !run.is_cancelling {
            self.send(Request::Cancel(Target::of(&run)))?;
        }
        Err(match self.ledger.cancelling {
            true => Reason::Cancelling.because(format!("PipelineRun {name} on {cluster} is being cancelled")),
            false => {
                Reason::Moving.because(format!("PipelineRun {name} on {cluster} must end before it runs elsewhere"))
            }
        })
    }

    fn find(&mut self, target: &Target, record: &mut RunRecord) -> Result<Sighting, Blocked> {
        let known =
            self.view.run(&target.key).into_iter().chain(&self.memory.removed_runs).find(|run| run.uid == target.uid);
        // An end is final, so even old news of it is true. But one that was stopped ends only with its tasks.
        let was_stopped =
            |run: &Run| run.phase == RunPhase::Cancelled || record.moving.is_some() && !self.ledger.cancelling;
        if let Some(run) =
            known.filter(|run| run.phase == RunPhase::Succeeded || run.phase.has_ended() && !was_stopped(run))
        {
            return Ok(Sighting::Seen(run.clone()));
        }
        // Absence of news is not news: a run on a worker that is down or removed is waited for.
        let cluster = &record.cluster;
        match self.view.worker(cluster) {
            // A run in a namespace that is no longer watched is out of sight too.
            Some(Health::Ready) => worker_allows(self.view, &target.key)?,
            Some(Health::Connecting) => return Err(Blocked::Unsure),
            Some(Health::Down(outage)) => return Err(Reason::ClusterNotReady.because(outage.summary(cluster))),
            None if self.ledger.cancelling => return Ok(Sighting::GivenUp),
            None if self.is_deleting => return Ok(Sighting::Orphaned),
            None => {
                let message = format!(
                    "worker {cluster} was removed while it had this run: register it again, or cancel the release"
                );
                record.status = RunStatus::Unknown;
                return Err(Reason::ClusterNotFound.because(message));
            }
        }
        match known.filter(|run| !run.is_deleting || run.phase.has_ended()) {
            Some(run) => Ok(Sighting::Seen(run.clone())),
            None => self.read_live(target, record),
        }
    }

    /// Only the worker itself can say that a run was deleted.
    fn read_live(&mut self, target: &Target, record: &RunRecord) -> Result<Sighting, Blocked> {
        let read = Request::Read(target.clone());
        match self.answer(&read) {
            Some(Answer::Absent) => return Ok(Sighting::Deleted),
            Some(Answer::Run(run)) if run.uid != target.uid => return Ok(Sighting::Deleted),
            Some(Answer::Run(run)) => {
                let stamp = self.stamp_of(record, run);
                if !run.stamp.has_same_owner(&stamp) {
                    self.send(read.clone()).and(self.send(Request::Restamp(target.clone(), Box::new(stamp))))?;
                    return Err(Blocked::Unsure);
                } else if run.phase.has_ended() {
                    return Ok(Sighting::Seen(run.clone()));
                } else if run.is_deleting {
                    return Ok(Sighting::Deleted);
                }
            }
            _ => {}
        }
        self.send(read)?;
        Err(Blocked::Unsure)
    }

    /// The marks that the record's run should have.
    fn stamp_of(&self, record: &RunRecord, run: &Run) -> Stamp {
        Stamp {
            rollback: record.is_rollback().then(|| record.pipeline.clone()),
            cluster: record.cluster.clone(),
            attempt: record.attempt,
            replica: record.replica,
            digest: run.stamp.digest.clone(),
            ..self.stamp_for(record.stage())
        }
    }

    /// Tekton can call a run cancelled, or forget it, while one of its TaskRuns goes on deploying.
    fn tasks_have_ended(&mut self, target: Target) -> Result<Tasks, Blocked> {
        let (cluster, request) = (target.key.cluster.clone(), Request::StopTasks(target));
        let unfinished = match self.answer(&request) {
            Some(Answer::Tasks(tasks)) if tasks.unfinished == 0 => return Ok(*tasks),
            Some(Answer::Tasks(tasks)) => Some(tasks.unfinished),
            _ => None,
        };
        self.send(request)?;
        Err(unfinished.map_or(Blocked::Unsure, |count| {
            Reason::StoppingTasks
                .because(format!("the run was stopped; {count} of its TaskRuns on {cluster} have yet to end"))
        }))
    }

    fn record_outcome(&self, record: &mut RunRecord, run: &Run) {
        record.status = match run.phase {
            RunPhase::Succeeded => RunStatus::Completed,
            RunPhase::Cancelled => RunStatus::Cancelled,
            _ => RunStatus::Failed,
        };
        record.reason.clone_from(&run.reason);
        record.message = run.message.clone().filter(|_| run.phase != RunPhase::Succeeded);
        record.start_time.clone_from(&run.start_time);
        record.completion_time = run.completion_time.clone().or_else(|| Some(whole_seconds(self.now)));
        (record.results, record.omitted_results) = (run.results.clone(), run.omitted_results.clone());
    }

    /// For an end that the hub knows better than Tekton does.
    pub(super) fn end(&self, record: &mut RunRecord, status: RunStatus, reason: &str, message: &str) {
        record.status = status;
        (record.reason, record.message) = (Some(reason.to_owned()), Some(message.to_owned()));
        record.completion_time = Some(whole_seconds(self.now));
    }
}
