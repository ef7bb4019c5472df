//! The state of one release's plan, which the other files of this folder work on.

use jiff::Timestamp;

use crate::api::names::abridge;
use crate::api::{Phase, ReleaseEvent, ReleaseEventStatus};
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::model::series::{Rank, SeriesKey};
use crate::release::model::wait::Blocked;
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;
use crate::runtime::conditions::MAX_MESSAGE;

pub(super) struct ReleasePlanner<'a> {
    pub view: &'a View<'a>,
    pub release: &'a ReleaseEvent,
    pub series: SeriesKey,
    pub rank: Rank,
    pub now: Timestamp,
    /// The new status, except for the execution status and phase, which are in `plan`.
    pub status: ReleaseEventStatus,
    pub plan: PlanDraft<'a>,
}

impl<'a> ReleasePlanner<'a> {
    pub(super) fn calendar(&self) -> Result<Calendar<'a>, Blocked> {
        self.plan.calendar()
    }

    /// The release's `status.time`, as this plan has set it.
    pub(super) fn time(&self) -> Timestamp {
        self.status.time.as_ref().map_or(self.now, |time| time.0)
    }

    /// Ends a release that goes back or is imported, and that the hub does not accept.
    pub(super) fn refuse(&mut self, why: &str) -> Progress {
        self.status.refusal = Some(abridge(why, MAX_MESSAGE));
        self.end_as(Phase::Failed)
    }

    pub(super) fn end_as(&mut self, phase: Phase) -> Progress {
        self.plan.phase = phase;
        Progress::Settled
    }
}
