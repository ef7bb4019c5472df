//! Whether an Amend may move a release to the latest revision of its calendar.

use std::collections::BTreeSet;

use super::planner::ReleasePlanner;
use crate::api::{CalendarDefinition, ExecutionStatus, Param, ReleaseActionSpec, RunRecord, StageGraph};
use crate::release::actions::refusal::Refusal;
use crate::release::execution::choose_rollbacks::{environment_of_rollback, rollbacks_of_stages};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::next_stages::superseded_in;
use crate::release::model::definition::Definition;
use crate::release::model::wait::Blocked;

impl<'a> ReleasePlanner<'a> {
    /// The calendar definition that the Amend moves the release to. `None` if the release keeps its revision.
    pub(super) fn latest_definition(
        &self,
        spec: &ReleaseActionSpec,
        current: Option<&Definition>,
        params: &[&Param],
    ) -> Result<Option<&'a Definition>, Refusal> {
        let Some(sealed) = self.plan.execution.revision.as_ref().filter(|_| spec.latest_calendar) else {
            return Ok(None);
        };
        let calendar = self.plan.current_calendar()?;
        calendar.check_usable()?;
        let latest = calendar.definition;
        Refusal::unless(
            spec.revision.as_ref().is_none_or(|seen| *seen == latest.name),
            "the calendar has changed again since you looked: look at the difference once more",
        )?;
        if latest.name == *sealed {
            return Ok(None);
        }
        latest.check_params(params)?;
        Refusal::unless(
            self.plan.execution.finally_owed().is_empty(),
            "its finally stages have yet to end: wait for them",
        )?;
        check_stages_that_ran(&self.plan.execution, current.map(|current| &current.spec), &latest.spec)?;
        check_environments_kept(&self.plan.execution, current, latest)?;
        check_rollbacks_stay_in_environments(&self.plan, latest)?;
        let changed = current.filter(|current| !current.has_same_shared_stages(latest));
        if let Some(group) = changed.and_then(|current| self.group_that_may_be_sealed(&current.spec.pipelines)) {
            return Err(Refusal::Because(format!(
                "the calendar's shared stages are no longer those of its group {group}"
            )));
        }
        Ok(Some(latest))
    }
}

/// Refuses a move to `new` if a stage could then run twice or out of order. A renamed stage looks the same as one that
/// was removed and another that was added, so both are refused.
fn check_stages_that_ran(
    execution: &ExecutionStatus,
    old: Option<&CalendarDefinition>,
    new: &CalendarDefinition,
) -> Result<(), Refusal> {
    let stages: BTreeSet<_> =
        execution.pipeline_runs.iter().filter(|it| !it.finally).map(|record| record.stage()).collect();
    let has_run = |stage: &&str| {
        execution.current_attempts(stage).values().any(|it| it.counts_as_done() || !it.status.has_ended())
    };
    let graph_of = |list: &CalendarDefinition| StageGraph::new(&list.pipelines).unwrap_or_default();
    let (old, new_graph) = (old.map(graph_of), graph_of(new));
    let to_run = || new.pipelines.iter().filter(|stage| !execution.is_done(stage)).map(|stage| stage.name.as_str());
    for ran in stages.into_iter().filter(has_run) {
        let refuse = |why: String| Err(Refusal::Because(format!("{why}: create a new release")));
        if new_graph.position(ran).is_none() {
            let is_new = |name: &&str| old.as_ref().is_none_or(|old| old.position(name).is_none());
            match to_run().find(is_new) {
                Some(added) => {
                    return refuse(format!("stage {ran} has run, and might run twice as the new stage {added}"));
                }
                None if execution.finished_stage_records(ran).is_none() => {
                    return refuse(format!("stage {ran} is under way, and would be gone"));
                }
                None => continue,
            }
        }
        let was_before = |name: &str| old.as_ref().is_some_and(|old| old.is_ancestor(name, ran));
        if let Some(late) = to_run().find(|name| new_graph.is_ancestor(name, ran) && !was_before(name)) {
            return refuse(format!("stage {late} would run after {ran}, which it should precede"));
        }
    }
    Ok(())
}

/// Refuses a move to `new` that would take a stage that has run to another environment, get a superseded release past
/// the newer one, or make the release superseded.
fn check_environments_kept(
    execution: &ExecutionStatus,
    old: Option<&Definition>,
    new: &Definition,
) -> Result<(), Refusal> {
    let has_moved =
        |record: &&RunRecord| new.spec.stage(record.stage()).is_some_and(|it| it.environment != record.environment);
    if let Some(record) = execution.pipeline_runs.iter().filter(|record| record.may_have_run()).find(has_moved) {
        let stage = record.stage();
        return Err(Refusal::Because(format!(
            "stage {stage} has run, and would be in another environment: create a new release"
        )));
    }
    // Without environments, any stage may deploy where the newer release did.
    let overtaken = execution.environments.iter().find_map(|it| Some((&it.name, it.overtaken_by.as_ref()?)));
    if let Some((environment, newer)) = overtaken.filter(|_| !new.has_environments()) {
        return Err(Refusal::Because(format!(
            "release {newer} has entered environment {environment}, and the calendar has no environments any more: \
             go on without --latest-calendar, or create a new release"
        )));
    }
    let Some(old) = old else { return Ok(()) };
    match (superseded_in(execution, old), superseded_in(execution, new)) {
        (Some((environment, newer)), _) if !old.has_same_environments(new) => Err(Refusal::Because(format!(
            "release {newer} has entered environment {environment}, and an environment never goes backwards"
        ))),
        (None, Some((environment, newer))) => Err(Refusal::Because(format!(
            "the calendar has a new stage in environment {environment}, which release {newer} has entered since: \
             go on without --latest-calendar, or create a new release"
        ))),
        _ => Ok(()),
    }
}

/// Refuses a move to a calendar with environments if a run could then be rolled back outside all of them. A run keeps
/// the rollback that it was made with, and the release would no longer take turns there.
fn check_rollbacks_stay_in_environments(plan: &PlanDraft, new: &Definition) -> Result<(), Refusal> {
    if !new.has_environments() {
        return Ok(());
    }
    let rollbacks = match rollbacks_of_stages(plan, |_| true) {
        // The rollbacks of a lost revision are lost with it.
        Err(Blocked::Waiting(_)) => Vec::new(),
        rollbacks => rollbacks?,
    };
    let is_kept = |name: &String| new.spec.environments.iter().any(|environment| environment.name == *name);
    let outside = rollbacks.iter().find(|it| !environment_of_rollback(&plan.execution, it).is_some_and(is_kept));
    outside.map_or(Ok(()), |rollback| {
        Err(Refusal::Because(format!(
            "stage {} has run outside the calendar's environments, so its rollback could undo a newer release: \
             go on without --latest-calendar, or create a new release",
            rollback.stage
        )))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_stages_may_change_only_where_none_runs_twice_or_out_of_order() {
        let list = |names: &str| {
            let stages: Value = names.split(' ').map(|name| json!({"name": name})).collect();
            serde_json::from_value::<CalendarDefinition>(json!({"pipelines": stages})).unwrap()
        };
        // `a` has completed, and `b` has this status.
        let cases = [
            ("Failed", "a b c", None),
            ("Failed", "a new b renamed", None),
            ("Failed", "a renamed c", None),
            ("Failed", "b c", None),
            ("Failed", "renamed b c", Some("might run twice")),
            ("Failed", "new a b c", Some("should precede")),
            ("Failed", "c a b", Some("should precede")),
            ("Completed", "b a c", None),
            ("Running", "a b new c", None),
            ("Running", "a new b c", Some("should precede")),
            ("Running", "a c", Some("under way")),
        ];
        for (status, new, expected) in cases {
            let record = |stage, status| json!({"pipeline": stage, "attempt": 1, "uid": "u", "status": status});
            let execution = json!({"pipelineRuns": [record("a", "Completed"), record("b", status)]});
            match check_stages_that_ran(&serde_json::from_value(execution).unwrap(), Some(&list("a b c")), &list(new)) {
                Err(Refusal::Because(why)) => assert!(expected.is_some_and(|part| why.contains(part)), "{new}: {why}"),
                _ => assert_eq!(expected, None, "{new}"),
            }
        }
    }
}
