//! The last step of the plan for a release or a group.

use super::runners::StageRunners;
use crate::api::{ExecutionStatus, Phase, Reason, Waiting};
use crate::release::effects::output::Effects;
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::model::upgrade::upgraded;
use crate::release::model::wait::Blocked;
use crate::release::stage::capacity::{give_up_slots_if_unwritable, reserve_resources};
use crate::release::stage::verify::stop_abandoned_checks;

/// Returns the execution status and the phase to store, and the plan's effects. `stored` is the execution status that
/// the plan began with.
pub fn finish(
    mut plan: PlanDraft,
    runners: &StageRunners,
    stored: &ExecutionStatus,
    progress: &Result<Progress, Blocked>,
) -> (ExecutionStatus, Phase, Effects) {
    let all = runners.steps.iter().map(|step| &step.progress).chain([progress]);
    all.filter_map(|progress| progress.as_ref().err()?.waiting())
        .for_each(|wait| wake_when_it_changes(&mut plan, wait));
    // Another hub replica may yet decide an action differently, so no request is sent until the decision is stored.
    if (plan.execution.decided_action_count(), plan.execution.round) != (stored.decided_action_count(), stored.round) {
        plan.effects.requests.clear();
    }
    stop_abandoned_checks(&mut plan);
    give_up_slots_if_unwritable(&mut plan, &runners.pending_runs());
    reserve_resources(&mut plan);
    if plan.phase == Phase::Pending && plan.execution.pipeline_runs.iter().any(|record| record.start_time.is_some()) {
        plan.phase = Phase::Running;
    }
    // An owner that has settled is not rewritten only to upgrade its format.
    if stored.format.is_none() && plan.is_settled() && plan.execution == upgraded(stored.clone()) {
        plan.execution = stored.clone();
    }
    (plan.execution, plan.phase, plan.effects)
}

/// Has the owner planned again when the wait ends. The message of a closed calendar or window says why it is closed,
/// and that can change before it opens.
fn wake_when_it_changes(plan: &mut PlanDraft, wait: &Waiting) {
    let timetables = || plan.current_calendar().ok()?.timetables().ok();
    let closed: Vec<_> = match wait {
        wait if Reason::CalendarClosed.is(wait) => Vec::from_iter(timetables().map(|it| &it.calendar)),
        wait if Reason::WindowClosed.is(wait) => timetables().into_iter().flat_map(|it| it.windows.values()).collect(),
        _ => Vec::new(),
    };
    let changes = closed.into_iter().filter_map(|timetable| timetable.next_reason_change(plan.now));
    if let Some(time) = changes.chain(wait.until.as_ref().map(|until| until.0)).filter(|time| *time > plan.now).min() {
        plan.effects.wake_by(time);
    }
}
