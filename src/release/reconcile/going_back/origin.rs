//! What the new release of a GoBack runs with, and whether it must pass the environment's gates.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use super::old_release::OldRelease;
use super::records::{carried_records, last_attempts};
use crate::api::end_reasons::CONDITION_FALSE;
use crate::api::names::{suggestion, unique_name};
use crate::api::{
    CalendarDefinition, CalendarParam, ClampedTime, Environment, ExecutionStatus, GoBack, GoBackPolicy, GoBackStatus,
    Param, Reason, ReleaseAction, ReleaseCalendarSpec, ReleaseEvent, ReleaseEventSpec, ReleaseRevision, RunRecord,
    RunStatus, Stage, StageGraph,
};
use crate::release::actions::refusal::Refusal;
use crate::release::effects::requester::Requester;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::series::SeriesKey;
use crate::release::model::wait::{Because, Gate};
use crate::release::model::worker_params::worker_setting;
use crate::release::stage::approval::rules::ApprovalGate;
use crate::release::store::view::View;
use crate::runtime::object::{Key, Object};

/// As many as `spec.authors` takes.
const MAX_AUTHORS: usize = 128;

pub struct Origin {
    old: Arc<ReleaseEvent>,
    params: Vec<Param>,
    /// The revision with the calendar.
    pub revision: Arc<ReleaseRevision>,
    /// The revisions with the followed definitions.
    pub followers: Vec<Arc<ReleaseRevision>>,
    pub status: GoBackStatus,
    pub records: Vec<RunRecord>,
}

/// The release that the hub creates for the action.
pub fn release_key_for(action: &ReleaseAction) -> Key {
    let name = unique_name(&format!("back-to-{}", action.spec.release), &[&action.uid().unwrap_or_default()]);
    action.key().sibling(&name)
}

impl Origin {
    pub fn load(view: &View, action: &ReleaseAction, requester: &mut Requester) -> Result<Self, Refusal> {
        let (old, environment) =
            (OldRelease::find(view, action, requester)?, action.spec.environment.as_deref().unwrap_or_default());
        let (release, execution) = (&old.release, old.release.execution());
        let live = view.calendar(&CalendarRef::of(release))?.live()?;
        check_can_go_back(release, live, environment)?;

        let last_run = execution
            .pipeline_runs
            .iter()
            .rfind(|it| it.is_main_attempt() && it.is_in(environment) && it.may_have_run());
        let name = last_run.and_then(|run| run.revision.as_ref()).or(execution.revision.as_ref());
        let revision = old.revision(view, name.ok_or_else(|| Refusal::Because("it never ran a stage".to_owned()))?)?;
        let no_calendar = CalendarDefinition::default();
        let spec = revision.spec.calendar.as_ref().unwrap_or(&no_calendar);
        check_environment_unmoved(spec, live, environment)?;
        let graph = StageGraph::new(&spec.pipelines).map_err(Refusal::Because)?;

        let gated_because = why_gated(view, &old, spec, &graph, environment, last_run);
        let runs_again = |stage: &&Stage| {
            let live = live.pipelines.iter().find(|it| it.name == stage.name);
            let opts_out = live.into_iter().chain([*stage]).any(|it| it.go_back_policy == Some(GoBackPolicy::Skip));
            let was_ruled_out =
                last_attempts(execution, &stage.name).iter().any(|it| it.has_reason(CONDITION_FALSE) && !it.resumed);
            // After an incident, metrics stay bad for a while. A check would then stop the very release that mends it.
            !opts_out && !was_ruled_out && (stage.verify.is_none() || gated_because.is_some())
        };
        let to_run = Vec::from_iter(spec.stages_in(environment).filter(runs_again));
        Refusal::unless(
            to_run.iter().any(|stage| stage.verify.is_none()),
            format!("no stage of environment {environment} would run, by its goBackPolicy and its when"),
        )?;

        let mut followers = BTreeMap::new();
        for stage in &to_run {
            let name = last_attempts(execution, &stage.name).into_iter().find_map(|record| record.followers.as_ref());
            followers.extend(name.map(|name| old.revision(view, name)).transpose()?.map(|it| (stage.name.clone(), it)));
        }
        Ok(Self {
            params: last_run
                .map_or_else(|| release.params(), |run| release.params_of(run))
                .into_iter()
                .cloned()
                .collect(),
            records: carried_records(execution, spec, &graph, environment, &to_run)?,
            status: GoBackStatus {
                release: execution.go_back.as_ref().map_or_else(|| release.name_any(), |it| it.release.clone()),
                environment: environment.to_owned(),
                approved_at: if gated_because.is_none() { gates_passed(execution) } else { Vec::new() },
                gated_because,
                followers: followers.iter().map(|(stage, revision)| (stage.clone(), revision.name_any())).collect(),
                ..GoBackStatus::default()
            },
            followers: followers.into_values().collect(),
            revision: revision.clone(),
            old: old.release.clone(),
        })
    }

    /// The new release's spec. It has the old one's time and group, which are params, and its authors, who may
    /// not approve it.
    pub fn spec_for(&self, action: &ReleaseAction) -> ReleaseEventSpec {
        let (release, environment) = (self.old.name_any(), self.status.environment.clone());
        ReleaseEventSpec {
            calendar: self.old.spec.calendar.clone(),
            release_name: Some(SeriesKey::of(&self.old).name),
            params: self.params.clone(),
            time: self.old.time().map(ClampedTime),
            group: self.old.spec.group.clone(),
            requested_by: Some(action.spec.by.clone()),
            authors: BTreeSet::from_iter(self.old.authors()).into_iter().take(MAX_AUTHORS).cloned().collect(),
            note: action.spec.reason.clone(),
            go_back: Some(GoBack { action: action.name_any(), release, environment }),
            ..ReleaseEventSpec::default()
        }
    }
}

fn check_can_go_back(old: &ReleaseEvent, live: &ReleaseCalendarSpec, environment: &str) -> Result<(), Refusal> {
    let (name, execution) = (old.name_any(), old.execution());
    let known = || live.environments.iter().map(|it| &it.name);
    Refusal::unless(
        !live.environments.is_empty(),
        "its calendar has no environments, so the hub cannot tell which stages deploy: create a new release of that \
         version",
    )?;
    Refusal::unless(
        live.environment(environment).is_some(),
        format!("its calendar has no environment {environment}{}", suggestion(environment, known())),
    )?;
    Refusal::unless(
        old.phase().is_finished() || execution.has_entered(environment),
        format!("release {name} is still on its way to environment {environment}: let it go there instead"),
    )?;
    match execution.go_back.as_ref().filter(|it| it.environment != environment) {
        Some(GoBackStatus { release, environment, .. }) => Err(Refusal::Because(format!(
            "release {name} went back in environment {environment} only: go back to {release}"
        ))),
        None => Ok(()),
    }
}

/// Closed unless the environment is, in the current calendar, on the workers where the `sealed` stages would run.
pub fn check_environment_unmoved(sealed: &CalendarDefinition, live: &ReleaseCalendarSpec, name: &str) -> Gate {
    let has_left = |stage: &&Stage| live.pipelines.iter().any(|it| it.name == stage.name && !it.is_in(name));
    let has_moved = |stage: &Stage| {
        let is_kept = live.pipelines.iter().any(|it| it.name == stage.name);
        // A stage that is gone has no param of its own any more, so only its environment can be compared.
        let [then, now] = [&sealed.params, &live.params].map(|params| if is_kept { &params[..] } else { &[] });
        stage.verify.is_none()
            && workers_of(stage, &sealed.environments, then) != workers_of(stage, &live.environments, now)
    };
    let change = match (sealed.environment(name), live.environment(name), sealed.stages_in(name).find(has_left)) {
        (None, ..) => format!("the calendar had no environment {name} when that release ran"),
        (_, None, _) => format!("the calendar no longer has environment {name}"),
        (_, _, Some(stage)) => format!("stage {} has left environment {name} since that release ran", stage.name),
        _ if sealed.stages_in(name).any(has_moved) => {
            format!("environment {name} has moved to other workers since that release ran")
        }
        _ => return Ok(()),
    };
    Err(Reason::EnvironmentMoved.because(format!("{change}: create a new release of that version")))
}

/// The name that a calendar gives for the stage's workers, and whether that is a policy's.
fn workers_of<'a>(
    stage: &Stage,
    environments: &'a [Environment],
    params: &'a [CalendarParam],
) -> Option<(&'a str, bool)> {
    let lookup = |name: &str| params.iter().find(|it| it.param.name == name).map(|it| it.param.value.as_str());
    worker_setting(stage, environments, lookup).map(|setting| (setting.name, setting.is_policy))
}

/// `None` if the old release was approved for the environment and completed there, all as `last_run` did.
fn why_gated(
    view: &View,
    old: &OldRelease,
    spec: &CalendarDefinition,
    graph: &StageGraph,
    environment: &str,
    last_run: Option<&RunRecord>,
) -> Option<String> {
    let execution = old.release.execution();
    let done: Option<Vec<_>> =
        spec.stages_in(environment).map(|it| execution.finished_stage_records(&it.name)).collect();
    let runs = Vec::from_iter(
        done.iter().flatten().flatten().filter(|it| it.status == RunStatus::Completed && !it.is_check()),
    );
    let is_alike = |run: &&&RunRecord| {
        last_run.is_some_and(|last| (&run.revision, run.amendment) == (&last.revision, last.amendment))
    };
    let needed = BTreeSet::from_iter(graph.needed_by_environment(environment));
    let since_first_run =
        execution.pipeline_runs.iter().skip_while(|it| !runs.iter().any(|run| std::ptr::eq(**run, *it)));
    let has_other_results =
        since_first_run.filter(|it| it.is_main_attempt() && it.may_have_run()).any(|it| needed.contains(it.stage()));
    let was_approved = || {
        let (reference, approved) = (CalendarRef::of(&old.release), gates_passed(execution));
        let revision = last_run.and_then(|run| run.revision.as_ref());
        // Today's calendar may have a gate on a stage that the old one lacks.
        [view.calendar_at(&reference, revision), view.calendar(&reference)].into_iter().all(|calendar| {
            let gates = calendar.map(|it| ApprovalGate::covering_environment(it, environment, execution));
            gates.is_ok_and(|gates| gates.iter().all(|gate| approved.contains(&gate.name)))
        })
    };
    let why = match () {
        () if old.archived.is_some() => "is known only from the archive",
        () if old.release.is_imported() => "was imported",
        () if runs.is_empty() => "did not complete there, or was rolled back",
        () if !runs.iter().all(is_alike) => "was amended while it was there",
        () if has_other_results => "has run its earlier stages again since it was there",
        () if !was_approved() => "was never approved for it",
        () => return None,
    };
    Some(format!("release {} {why}", old.release.name_any()))
}

/// The gates at which the release was approved or, if it went back itself, the one that it went back to.
fn gates_passed(execution: &ExecutionStatus) -> Vec<String> {
    let own = execution.approvals.iter().filter(|approval| !approval.by.is_empty()).map(|approval| &approval.gate);
    own.chain(execution.go_back.iter().flat_map(|go_back| &go_back.approved_at)).cloned().collect()
}
