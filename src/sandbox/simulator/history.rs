//! The simulator's record of the runs that it started. Tests read it to check what ran, and when.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::DynamicObject;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::objects::RunView;

/// A PipelineRun that started. A run that was cancelled or failed before it had a TaskRun does not count.
#[derive(Clone, Debug)]
pub struct RunStart {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The run as it was when it started.
    pub object: Value,
    pub time: Timestamp,
    /// Tekton's reason for the run's end, and a time just before any client could have seen that end.
    pub end: Option<(&'static str, Timestamp)>,
    /// A time just before the first of its cancelled TaskRuns ended. That may be after the run ended.
    pub task_stopped: Option<Timestamp>,
}

/// What the simulator remembers of a run's start, beyond what the run's status holds.
#[derive(Clone)]
pub struct StartState {
    /// More precise than `startTime`, which has whole seconds.
    pub at: Instant,
    /// The Pipeline as it was, because deleting it does not disturb a run that has begun.
    pub pipeline: Option<Arc<DynamicObject>>,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum ChildEvent {
    Created,
    Cancelled,
}

#[derive(Default)]
pub struct SimulatorHistory(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    starts: Vec<RunStart>,
    /// By the run's UID, with its position in `starts`.
    start_states: HashMap<String, (usize, StartState)>,
    /// When each event of a child was first seen, by the child's UID.
    first_seen: HashMap<(String, ChildEvent), Instant>,
}

impl SimulatorHistory {
    /// Records that `run` starts now, unless an earlier try has recorded that.
    pub fn record_start(&self, run: RunView, pipeline: Option<Arc<DynamicObject>>) {
        let mut entries = self.0.lock();
        if entries.start_states.contains_key(run.uid()) {
            return;
        }
        let position = entries.starts.len();
        entries.start_states.insert(run.uid().to_owned(), (position, StartState { at: Instant::now(), pipeline }));
        entries.starts.push(RunStart {
            namespace: run.namespace().to_owned(),
            name: run.name().to_owned(),
            uid: run.uid().to_owned(),
            object: json!(run.0),
            time: Timestamp::now(),
            end: None,
            task_stopped: None,
        });
    }

    /// Notes how `run` is about to end. If that write fails, the next try may have another reason.
    pub fn record_end(&self, run: RunView, reason: &'static str) {
        let Entries { starts, start_states, .. } = &mut *self.0.lock();
        if let Some(start) = start_states.get(run.uid()).and_then(|(position, _)| starts.get_mut(*position)) {
            start.end = start.end.filter(|(earlier, _)| *earlier == reason).or(Some((reason, Timestamp::now())));
        }
    }

    /// Notes that a cancelled TaskRun is about to end, unless an earlier try did.
    pub fn record_task_stop(&self, task: &DynamicObject) {
        let Entries { starts, start_states, .. } = &mut *self.0.lock();
        let run = task.metadata.owner_references.iter().flatten().find_map(|owner| start_states.get(&owner.uid));
        if let Some(start) = run.and_then(|(position, _)| starts.get_mut(*position)) {
            start.task_stopped.get_or_insert_with(Timestamp::now);
        }
    }

    /// The time since the first call for this child and event.
    pub fn time_since(&self, child: &DynamicObject, event: ChildEvent) -> Duration {
        let uid = child.metadata.uid.clone().unwrap_or_default();
        self.0.lock().first_seen.entry((uid, event)).or_insert_with(Instant::now).elapsed()
    }

    pub fn start_state(&self, run: RunView) -> Option<StartState> {
        self.0.lock().start_states.get(run.uid()).map(|(_, start_state)| start_state.clone())
    }

    pub fn starts(&self) -> Vec<RunStart> {
        self.0.lock().starts.clone()
    }
}
