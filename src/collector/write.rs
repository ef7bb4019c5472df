//! What the collector can decide to do about a report.

use std::sync::Arc;

use jiff::Timestamp;

use crate::api::{OwnerKind, PipelineRunReport, ReportSource, WorkerCluster};
use crate::runtime::object::Key;

#[derive(Debug)]
pub enum Write {
    Create(Box<PipelineRunReport>),
    Replace {
        stored: Arc<PipelineRunReport>,
        desired: Box<PipelineRunReport>,
    },
    /// Set `goneSince` on a report whose run is gone.
    Retain {
        desired: Box<PipelineRunReport>,
        absence: Absence,
    },
    Delete {
        stored: Arc<PipelineRunReport>,
        absence: Absence,
    },
    /// Label the report of the retired release with this object name.
    Retire(Arc<PipelineRunReport>, String),
    /// Annotate the run of a report that is stored.
    Acknowledge(Arc<PipelineRunReport>),
}

impl Write {
    pub fn report(&self) -> &PipelineRunReport {
        match self {
            Self::Create(desired) | Self::Replace { desired, .. } | Self::Retain { desired, .. } => desired,
            Self::Delete { stored, .. } | Self::Retire(stored, _) | Self::Acknowledge(stored) => stored,
        }
    }

    pub fn create_or_replace(desired: PipelineRunReport, stored: Option<&Arc<PipelineRunReport>>) -> Self {
        match stored.cloned() {
            Some(stored) => Self::Replace { stored, desired: Box::new(desired) },
            None => Self::Create(Box::new(desired)),
        }
    }
}

/// What is gone, so that a report is no longer needed. The cache may be behind, so a write that rests on this waits for
/// a live read to agree.
#[derive(Debug)]
pub enum Absence {
    /// The report's release or group, with this UID, is gone.
    Owner(OwnerKind, Key, String),
    /// The report's source, with this UID, is gone.
    Source(Key, String),
    /// The report's `WorkerCluster` is gone.
    Worker,
    /// The source and the worker, as they are here, do not cover the run's namespace.
    Scope(Arc<ReportSource>, Arc<WorkerCluster>),
    /// The worker has no such run with labels that match this selector.
    Run(String),
}

/// What a report needs.
#[derive(Debug, Default)]
pub enum NextWrite {
    #[default]
    Nothing,
    Now(Write),
    /// No write is needed until then.
    CheckAgainAt(Timestamp),
}

impl From<Option<Write>> for NextWrite {
    fn from(write: Option<Write>) -> Self {
        write.map_or(Self::Nothing, Self::Now)
    }
}
