//! Why an action is not applied, and the checks that several actions share.

use crate::api::{ActionRecord, Reason, RunRecord};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::wait::Blocked;

pub const UNDER_WAY: &str = "a run is under way: wait for it, or cancel it";

/// Why an action is not applied.
pub enum Refusal {
    /// The action is refused for good, with this message.
    Because(String),
    /// The hub cannot tell yet, so the action stays undecided. Later actions wait too, which keeps them in order.
    NotYet,
}

impl From<Blocked> for Refusal {
    fn from(blocked: Blocked) -> Self {
        blocked.waiting().map_or(Self::NotYet, |waiting| Self::Because(waiting.message.clone()))
    }
}

impl Refusal {
    pub fn unless(condition: bool, why: impl Into<String>) -> Result<(), Self> {
        if condition { Ok(()) } else { Err(Self::Because(why.into())) }
    }
}

/// An action waits while the seal is being written. If those writes keep failing, it is refused, since it would block a
/// later Cancel.
pub fn refusal_for_sealing(plan: &PlanDraft, blocked: Blocked) -> Refusal {
    if blocked.is_any_of(&[Reason::Sealing]) && !plan.state.is_unwritable { Refusal::NotYet } else { blocked.into() }
}

pub fn too_late_message(plan: &PlanDraft) -> String {
    format!("it is already {}", plan.phase)
}

/// Refuses while a run, a cancel or a rollback is under way.
pub fn check_idle(plan: &PlanDraft) -> Result<(), Refusal> {
    check_no_rollback_owed(plan)?;
    Refusal::unless(!plan.execution.has_open_attempt() && !plan.execution.cancelling, UNDER_WAY)
}

/// Like [`check_idle`], but only [`runs_in_the_way`] count.
pub fn check_stage_idle(plan: &PlanDraft, stage: &str) -> Result<(), Refusal> {
    check_no_rollback_owed(plan)?;
    Refusal::unless(runs_in_the_way(plan, stage).next().is_none() && !plan.execution.cancelling, UNDER_WAY)
}

/// The open attempts that an action on `stage` must reckon with. Those of the stages beside it, and of `finally`
/// stages, are left out.
pub fn runs_in_the_way<'p>(plan: &'p PlanDraft, stage: &'p str) -> impl Iterator<Item = &'p RunRecord> {
    let is_chain = plan.is_chain();
    plan.execution.open_attempts().filter(move |record| !record.finally && (is_chain || record.stage() == stage))
}

/// Whether a stage other than `stage` has failed or was cancelled, so that the release cannot go on yet.
pub fn has_another_failure(plan: &PlanDraft, stage: &str) -> bool {
    !plan.is_chain() && plan.execution.unresolved_failures().any(|record| record.pipeline != stage)
}

pub fn check_no_rollback_owed(plan: &PlanDraft) -> Result<(), Refusal> {
    Refusal::unless(
        plan.execution.rollbacks_owed.is_empty(),
        "a rollback is owed or running: wait for it, or cancel it",
    )
}

/// Refuses an action that names another stage than `current`, and fills the stage in if it names none.
pub fn check_named_stage(action: &mut ActionRecord, current: &str) -> Result<String, Refusal> {
    let named = action.stage.get_or_insert_with(|| current.to_owned());
    Refusal::unless(named == current, format!("it stands at stage {current}, not {named}")).map(|()| current.to_owned())
}
