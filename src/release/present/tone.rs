//! How good or alarming a state is. The terminal and the pages each give every tone a colour.

use super::overview::{StageView, Standing, Urgency};
use crate::api::{CheckStatus, ReleaseEvent, RunRecord, RunStatus, Waiting, WorkerCluster};

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Plain,
    Good,
    Busy,
    Attention,
    Bad,
}

/// A text and its tone, such as one cell of a table.
pub struct Cell {
    pub text: String,
    pub tone: Tone,
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Tone::Plain.cell(text)
    }
}

impl Tone {
    pub fn cell(self, text: impl Into<String>) -> Cell {
        Cell { text: text.into(), tone: self }
    }

    pub fn of_release(release: &ReleaseEvent) -> Self {
        match Urgency::of(release) {
            Urgency::Stuck | Urgency::Failed => Self::Bad,
            Urgency::Approval => Self::Attention,
            Urgency::Running => Self::Busy,
            Urgency::Finished if release.is_deployed() => Self::Good,
            Urgency::Waiting | Urgency::Finished => Self::Plain,
        }
    }

    pub fn of_wait(wait: &Waiting) -> Self {
        match wait {
            _ if wait.is_or_hides_a_fault() => Self::Bad,
            _ if wait.is_or_hides_an_approval() => Self::Attention,
            _ => Self::Plain,
        }
    }

    /// The release's own tone, unless that comes from another stage.
    pub fn of_waiting_stage(stage: &StageView, release: &ReleaseEvent) -> Self {
        match stage.waiting {
            _ if release.phase().is_finished() && !stage.is_finally => Self::of_release(release),
            Some(wait) => Self::of_wait(wait),
            None => Self::Busy,
        }
    }

    pub fn of_standing(standing: Standing) -> Self {
        match standing {
            Standing::Waiting(wait) => Self::of_wait(wait),
            Standing::Inside => Self::Busy,
            Standing::NotEntered
            | Standing::Newest
            | Standing::Overtaken(_)
            | Standing::Skipped
            | Standing::Imported => Self::Plain,
        }
    }

    pub fn of_run(record: &RunRecord) -> Self {
        match record.status {
            // A run that was cancelled and then undone has the status `Rollback`, like one that failed.
            _ if record.was_cancelled() => Self::Plain,
            RunStatus::Completed => Self::Good,
            RunStatus::Pending | RunStatus::Running => Self::Busy,
            RunStatus::Failed | RunStatus::Rollback | RunStatus::Unknown => Self::Bad,
            RunStatus::Cancelled | RunStatus::Skipped => Self::Plain,
        }
    }

    pub fn of_check(check: &CheckStatus) -> Self {
        if check.bad_samples > 0 { Self::Bad } else { Self::Plain }
    }

    pub fn of_worker(worker: &WorkerCluster) -> Self {
        match (worker.is_ready(), worker.spec.paused) {
            (true, false) => Self::Good,
            (true, true) => Self::Attention,
            (false, _) => Self::Bad,
        }
    }
}
