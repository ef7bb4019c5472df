//! What a stage needs from the release or the group that runs it.
//!
//! The two differ only in whose params a stage gets, and in which other releases they wait for.

use jiff::Timestamp;

use crate::api::{ReleaseEvent, RunRecord, Stage, Waiting};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::wait::{Blocked, Gate};
use crate::release::run_spec::params::ParamScope;
use crate::release::store::calendar::Calendar;

/// The planner of a release or a group, as a stage sees it.
pub trait StageOwner<'a> {
    fn plan(&self) -> &PlanDraft<'a>;

    fn plan_mut(&mut self) -> &mut PlanDraft<'a>;

    /// The release whose params, time and pause apply to the stages: the release itself, or the group's leader.
    fn leader(&self) -> Result<&'a ReleaseEvent, Blocked>;

    /// The sources of the params of `stage`: the calendar, `release`, and the results in the owner's `records`.
    fn param_scope<'s>(
        &'s self,
        calendar: Calendar<'s>,
        stage: Option<&Stage>,
        release: &'s ReleaseEvent,
        records: Vec<&'s RunRecord>,
    ) -> ParamScope<'s>;

    /// The `status.time` of `release`, which is the owner itself or one of its members.
    fn time_of(&self, release: &ReleaseEvent) -> Timestamp;

    fn is_expedited(&self) -> bool;

    /// What the stage waits for according to the stored status.
    fn stored_wait_at(&self, stage: &str) -> Option<&'a Waiting>;

    /// Closed while the stage must wait for other releases: older ones, predecessors, or the group's members.
    fn check_other_releases(&self, calendar: Calendar<'a>, stage: &Stage) -> Gate;

    /// Closed while another release goes first in the environment that the stage would enter. This is checked once all
    /// of the stage's own gates are open.
    fn check_may_enter(&mut self, _: Calendar<'a>, _: &Stage) -> Gate {
        Ok(())
    }

    /// Takes the turn from older releases. It is the last step before a claim, and is repeated before the start.
    fn take_turn(&mut self, calendar: Calendar<'a>, stage: &Stage) -> Gate;

    /// Closed while a stray run may still be changing what a run of `stage`, or its rollback, would change.
    fn check_no_stray_run(&self, stage: &str) -> Gate;
}
