//! What an action needs to know of a stage that its release is at.

use std::sync::Arc;

use crate::api::{Stage, Verb};
use crate::release::model::wait::Blocked;
use crate::release::run_spec::spec::RunSpec;
use crate::release::stage::approval::check::{ApprovalState, check_approval};
use crate::release::stage::condition::is_ruled_out;
use crate::release::stage::next_run::run_spec;
use crate::release::stage::owner::StageOwner;
use crate::release::store::calendar::Calendar;

/// A stage that an owner is at, with the spec that it would run and its approval state.
pub struct NextStage<'a> {
    pub stage: &'a Stage,
    pub spec: Result<Arc<RunSpec>, Blocked>,
    pub approval: Result<ApprovalState, Blocked>,
}

/// Describes `stage` for an action. The approval is checked only for the verbs that need it.
pub fn next_stage_for<'a>(
    owner: &mut impl StageOwner<'a>,
    verb: Verb,
    calendar: Calendar<'a>,
    stage: &'a Stage,
) -> NextStage<'a> {
    let spec = run_spec(owner, calendar, stage);
    let approval = match verb {
        Verb::Approve | Verb::Reject | Verb::Skip => match is_ruled_out(owner, calendar, stage) {
            Ok(true) => Ok(ApprovalState::NotRequired),
            outcome => check_approval(owner, calendar, stage, &outcome.and(spec.clone())),
        },
        _ => Ok(ApprovalState::NotRequired),
    };
    NextStage { stage, spec, approval }
}
