//! Amend, the only way to change a sealed release. Also the parts of the status that tell users when they need it.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::names::{abridge, suggestion};
use crate::api::{
    ActionRecord, Amendment, CalendarDefinition, Difference, ExecutionStatus, Param, Phase, Reason, ReleaseActionSpec,
    RunRecord, StageGraph, amended, stored_size,
};
use crate::release::actions::refusal::{Refusal, refusal_for_sealing, too_late_message};
use crate::release::execution::choose_rollbacks::{environment_of_rollback, rollbacks_of_stages};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::next_stages::superseded_in;
use crate::release::execution::seal::store_definition;
use crate::release::model::definition::Definition;
use crate::release::model::difference;
use crate::release::model::wait::Blocked;
use crate::release::run_spec::params::check_params_size;
use crate::release::stage::condition::reconsider_skipped_stages;
use crate::runtime::conditions::MAX_MESSAGE;

/// The most bytes of JSON in all of a release's amendments. With its spec and its runs, that stays within etcd's limit.
const MAX_AMENDMENT_BYTES: usize = 320 << 10;
const MAX_PARAMS: usize = 256;

/// Begins the advice at the end of a waiting message. The message is cut here for a release that does not exist yet,
/// and so cannot be amended.
pub const AMEND_ADVICE: &str = " (to change the release: ";

/// The waits that a change to the release's own params may end.
const ABOUT_PARAMS: [Reason; 7] = [
    Reason::ConditionError,
    Reason::InvalidParams,
    Reason::NoCluster,
    Reason::ResultTooLarge,
    Reason::TemplateError,
    Reason::ClusterNotFound,
    Reason::PolicyNotFound,
];

impl<'a> ReleasePlanner<'a> {
    /// Applies an Amend: records the new params and any new revision, and voids the approvals.
    pub(super) fn amend(&mut self, action: &ActionRecord, spec: &ReleaseActionSpec) -> Result<(), Refusal> {
        Refusal::unless(
            !matches!(self.plan.phase, Phase::Completed | Phase::Superseded),
            too_late_message(&self.plan),
        )?;
        Refusal::unless(!self.plan.is_deleting, "it is being deleted")?;
        self.check_not_overtaken()?;
        let before = self.release.params();
        if let Some(name) = spec.unset.iter().find(|name| before.iter().all(|param| param.name != **name)) {
            let hint = suggestion(name, before.iter().map(|param| &param.name));
            return Err(Refusal::Because(format!("the release has no param {name} to unset{hint}")));
        }
        let after = amended(before.clone(), &spec.params, &spec.unset);
        Refusal::unless(after.len() <= MAX_PARAMS, format!("a release may have {MAX_PARAMS} params: unset some"))?;
        check_params_size("release", after.iter().copied())?;

        let current = self.calendar().map(|calendar| calendar.definition);
        let latest = self.latest_definition(spec, current.as_ref().ok().copied(), &after)?;
        if let (None, Ok(current)) = (latest, &current) {
            current.check_params_allowed(&after)?;
            current.misspelt_worker_param(&spec.params).map_or(Ok(()), |why| Err(Refusal::Because(why)))?;
        }
        let mut changes = Difference::of_params(&before, &after);
        if let Some(latest) = latest {
            let revision =
                Difference::between("revision".into(), self.plan.execution.revision.as_deref(), Some(&latest.name));
            changes.extend(revision);
            changes.extend(current.iter().flat_map(|current| difference::between(&current.spec, &latest.spec)));
        }
        Refusal::unless(!changes.is_empty() || self.release.benefits_from_empty_amend(), "that would change nothing")?;

        let amendment = Amendment {
            action: action.uid.clone(),
            by: action.by.clone(),
            time: action.time.clone(),
            params: spec.params.clone(),
            unset: spec.unset.clone(),
            revision: latest.map(|latest| latest.name.clone()),
            previous_version: self.status.version.clone(),
            changes: difference::bounded(changes),
        };
        let size = stored_size(&serde_json::json!([self.status.amendments, amendment]).to_string());
        Refusal::unless(
            size <= MAX_AMENDMENT_BYTES,
            "its amendments would take more than 320 KiB: create a new release",
        )?;
        if let Some(latest) = latest {
            store_definition(&mut self.plan, latest).map_err(|blocked| refusal_for_sealing(&self.plan, blocked))?;
            let lost = self.plan.execution.revision.replace(latest.name.clone()).filter(|_| current.is_err());
            // If the old revision is lost, these attempts' rollbacks would otherwise wait for it for ever.
            let records = self.plan.execution.pipeline_runs.iter_mut();
            records
                .filter(|record| lost.is_some() && record.revision == lost)
                .for_each(|record| record.revision = None);
        }
        self.plan.execution.void_approvals(&format!("{} amended the release", action.by));
        if let Some(definition) = latest.or(current.ok()) {
            reconsider_skipped_stages(&mut self.plan, &definition.graph);
        }
        self.status.amendments.push(amendment);
        (self.status.calendar_changed, self.status.version) = (None, None);
        Ok(())
    }

    /// The calendar definition that the Amend moves the release to. `None` if the release keeps its revision.
    fn latest_definition(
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

    /// Keeps `status.calendarChanged` up to date. Only a release that may yet run a stage depends on its calendar for
    /// this.
    pub(super) fn note_calendar_change(&mut self) {
        let execution = &self.plan.execution;
        let is_deployed = self.plan.phase == Phase::Completed && !execution.is_rolled_back();
        let Some(sealed) = execution.revision.as_ref().filter(|_| !is_deployed && self.status.overtaken_by.is_none())
        else {
            return self.status.calendar_changed = None;
        };
        let live = self.plan.current_calendar();
        let latest = match live.and_then(|live| {
            if live.definition.name == *sealed { Ok(live) } else { live.check_usable().map(|()| live) }
        }) {
            Err(Blocked::Undetermined) => return,
            latest => latest.ok().map(|calendar| calendar.definition),
        };
        let (name, known) = (latest.map(|latest| &latest.name), self.status.calendar_changed.as_ref());
        if name == Some(sealed) {
            self.status.calendar_changed = None;
        } else if known.is_none_or(|known| known.revision.as_ref() != name) {
            let current = self.calendar().ok().map(|calendar| calendar.definition);
            self.status.calendar_changed = current.map(|current| difference::calendar_change(current, latest));
        }
    }

    /// Adds the amend command to a wait that an Amend may end. A rollback gets no such advice, since no Amend changes
    /// it.
    pub(super) fn advise_amend(&self, blocked: Blocked) -> Blocked {
        let execution = &self.plan.execution;
        let is_about_params = blocked.is_any_of(&ABOUT_PARAMS);
        let is_about_the_calendar =
            execution.revision.is_some() && (is_about_params || blocked.is_any_of(&[Reason::RevisionNotFound]));
        if execution.has_work_left() || !self.release.is_ordinary() || !(is_about_params || is_about_the_calendar) {
            return blocked;
        }
        let stage = self.status.stage.as_ref().and_then(|name| self.calendar().ok()?.spec.stage(name));
        let is_shared = stage.is_some_and(|stage| self.release.is_shared_stage(stage));
        let name = self.status.leader.clone().filter(|_| is_shared).unwrap_or_else(|| self.release.name_any());
        let flags = match (is_about_params, is_about_the_calendar) {
            (true, true) => "-p NAME=VALUE, --unset NAME or --latest-calendar",
            (true, false) => "-p NAME=VALUE or --unset NAME",
            (false, _) => "--latest-calendar",
        };
        let advice = format!("{AMEND_ADVICE}`yardmaster release amend {name}`, with {flags})");
        blocked.edit_waiting(|waiting| {
            waiting.message = abridge(&waiting.message, MAX_MESSAGE.saturating_sub(advice.len())) + &advice;
        })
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
