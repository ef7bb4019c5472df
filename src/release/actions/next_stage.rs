//! What an action needs to know of a stage that its release is at.

use std::sync::Arc;

use crate::api::{ActionRecord, Stage, Verb};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::wait::Blocked;
use crate::release::run_spec::spec::RunSpec;
use crate::release::stage::approval::check::{ApprovalState, approval_gates_for, check_approval};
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

/// Whether the action's digest is that of an approval which is stored for `stage`. In a graph, one that was given at
/// another stage behind the same gate counts too.
pub fn repeats_an_approval(plan: &PlanDraft, action: &ActionRecord, stage: &Stage) -> bool {
    let covers_it = |gate: &str| {
        plan.calendar().is_ok_and(|calendar| approval_gates_for(plan, calendar, stage).iter().any(|it| it.name == gate))
    };
    let mut approvals = plan.execution.approvals.iter().filter(|it| Some(&it.digest) == action.digest.as_ref());
    approvals.any(|it| it.stage == stage.name || !plan.is_chain() && covers_it(&it.gate))
}
