//! Checking the gates of a stage, in the order in which the status shows them.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::freezes::ActiveFreezes;
use super::pause::{check_not_held, check_not_paused, check_release_not_paused};
use super::providers::check_providers_known;
use super::time::{EnvironmentWindow, check_calendar_open, check_window_open, local_time, window_of};
use super::watches;
use super::worker::{check_worker_ready, check_worker_takes_stages};
use crate::api::{Environment, ExecutionStatus, Reason, ReleaseCalendar, ReleaseEvent, SchedulingMode, Stage, Waiting};
use crate::calendar::{Offset, Timetable};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::visible_results::records_seen_by_stage;
use crate::release::model::templates::TemplateSource;
use crate::release::model::time::time_after;
use crate::release::model::wait::{Because, Blocked, Gate, name_list, wait_if};
use crate::release::model::watches::Watched;
use crate::release::run_spec::spec::RunSpec;
use crate::release::stage::approval::check::ApprovalState;
use crate::release::stage::approval::rules::{ApprovalGate, check_authors_known};
use crate::release::stage::owner::StageOwner;
use crate::release::stage::unrecorded_runs::mention_unrecorded_runs;
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;

/// Other releases' plans read these reasons from the status, so no other wait may hide them.
const READ_BY_OTHERS: [Reason; 3] = [Reason::PredecessorFailed, Reason::GroupMembers, Reason::MemberFailed];

/// Returns the wait at the first closed gate. Mistakes are checked before the routine waits that would hide them.
///
/// `prepared` is the stage's spec with its approval state, or why those could not be worked out.
pub fn check_gates<'a>(
    owner: &impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    prepared: &Result<(Arc<RunSpec>, ApprovalState), Blocked>,
) -> Gate {
    let plan = owner.plan();
    if calendar.spec.is_finally(&stage.name) {
        return check_gates_of_finally(plan, prepared);
    } else if plan.execution.goes_back_without_gates() {
        return check_gates_of_going_back(owner, calendar, stage, prepared);
    }
    let (spec, approval) = check_release_gates(owner, calendar, stage, prepared.as_ref().map_err(Blocked::clone))?;
    check_providers_ahead(plan, calendar, spec)?;
    let gates = StageGates::new(owner, calendar, stage, (spec, approval))?;
    gates.check()?;
    let sources = sources_relied_on(plan, calendar.object()?, &gates.environments_to_enter);
    watches::check_for_stage_start(plan.view, sources)
}

/// The gates that need a person and lie behind those of time, or behind the calendar's pause, apart from the worker's.
pub fn check_gates_behind_time<'a>(
    owner: &impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    prepared: &Result<(Arc<RunSpec>, ApprovalState), Blocked>,
) -> Gate {
    let plan = owner.plan();
    if calendar.spec.is_finally(&stage.name) {
        return Ok(());
    }
    watches::check_listed(plan.view, Watched::FOR_STARTS)?;
    check_before_first_stage(owner, calendar, owner.leader()?)?;
    let (spec, approval) = prepared.as_ref().map_err(Blocked::clone)?;
    unless_timed(owner.check_other_releases(calendar, stage))?;
    check_providers_ahead(plan, calendar, spec)?;
    StageGates::new(owner, calendar, stage, (spec, approval))?.check_behind_time()
}

/// The rules of time that hold a stage, apart from `ReleaseFreeze`s and the soak between its waves.
#[derive(Default)]
pub struct TimeRules<'a> {
    /// When the stage is due and has soaked.
    pub not_before: Option<Timestamp>,
    pub calendar: Option<&'a Timetable>,
    pub windows: Vec<EnvironmentWindow<'a>>,
    /// Whether only hard freezes apply.
    pub is_expedited: bool,
}

/// What [`check_gates`] holds the stage to, now and later.
pub fn time_rules<'a: 's, 's>(
    owner: &'s impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &'s Stage,
    (spec, approval): &'s (Arc<RunSpec>, ApprovalState),
) -> Result<TimeRules<'s>, Blocked> {
    match calendar.spec.is_finally(&stage.name) {
        true => Ok(TimeRules { is_expedited: true, ..TimeRules::default() }),
        false => StageGates::new(owner, calendar, stage, (spec, approval))?.time_rules(),
    }
}

fn unless_timed(gate: Gate) -> Gate {
    gate.or_else(|blocked| if blocked.waiting().is_some_and(Waiting::is_timed) { Ok(()) } else { Err(blocked) })
}

/// Nothing is deployed that a later check could then not look at.
fn check_providers_ahead(plan: &PlanDraft, calendar: Calendar, spec: &RunSpec) -> Gate {
    let checks_ahead = calendar.spec.pipelines.iter().filter(|it| it.verify.is_some() && !plan.execution.is_done(it));
    let checks_ahead = checks_ahead.flat_map(|it| &it.verify).chain(spec.checks_after_wave());
    check_providers_known(plan.view, &plan.calendar.namespace, checks_ahead)
}

/// The gates that a stage passes before it is skipped for its `when`. Until then, the params may still be edited.
pub fn check_gates_of_condition<'a>(owner: &impl StageOwner<'a>, calendar: Calendar<'a>, stage: &Stage) -> Gate {
    let plan = owner.plan();
    if calendar.spec.is_finally(&stage.name) {
        return check_none_held(plan);
    }
    check_release_gates(owner, calendar, stage, Ok(()))?;
    let (timetable, time) = (calendar.timetable()?, owner.time_of(owner.leader()?));
    check_due(stage, timetable, time.min(due_time(stage, timetable, time)), plan.now)?;
    watches::check_for_stage_start(plan.view, sources_relied_on(plan, calendar.object()?, &[]))
}

/// The gates that concern the release rather than the stage's run. If they are open, this returns `prepared`, whose
/// error goes before a routine wait for other releases.
fn check_release_gates<'a, T>(
    owner: &impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    prepared: Result<T, Blocked>,
) -> Result<T, Blocked> {
    let plan = owner.plan();
    check_none_held(plan)?;
    let other_releases = owner.check_other_releases(calendar, stage);
    if other_releases.as_ref().is_err_and(|blocked| blocked.is_any_of(&READ_BY_OTHERS)) {
        other_releases.clone()?;
    }
    let leader = owner.leader()?;
    wait_if(plan.is_deleting || leader.is_deleting(), || {
        Reason::Deleting.because(format!("release {} is being deleted, so no further stage starts", leader.name_any()))
    })?;
    check_not_paused(leader, calendar)?;
    watches::check_listed(plan.view, Watched::FOR_STARTS)?;
    check_before_first_stage(owner, calendar, leader)?;
    prepared.and_then(|prepared| other_releases.map(|()| prepared))
}

/// Only a hard freeze holds a `finally` stage back.
fn check_gates_of_finally(plan: &PlanDraft, prepared: &Result<(Arc<RunSpec>, ApprovalState), Blocked>) -> Gate {
    check_none_held(plan)?;
    watches::check_listed(plan.view, Watched::FOR_STARTS)?;
    let (spec, _) = prepared.as_ref().map_err(Blocked::clone)?;
    check_not_frozen(plan.view, spec, true, plan.now)?;
    if spec.placement_request().is_none() {
        check_worker_ready(plan.view, spec)?;
    }
    watches::check_for_stage_start(plan.view, Vec::new())
}

/// Like a rollback that a person has asked for, going back to what was approved there passes all rules of time, all
/// freezes, and every pause but its own.
fn check_gates_of_going_back<'a>(
    owner: &impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    prepared: &Result<(Arc<RunSpec>, ApprovalState), Blocked>,
) -> Gate {
    let plan = owner.plan();
    check_none_held(plan)?;
    check_release_not_paused(owner.leader()?)?;
    owner.check_other_releases(calendar, stage)?;
    watches::check_listed(plan.view, Watched::FOR_STARTS)?;
    let (spec, _) = prepared.as_ref().map_err(Blocked::clone)?;
    if spec.placement_request().is_none() {
        check_worker_ready(plan.view, spec)?;
    }
    watches::check_working(plan.view, [Watched::Releases, Watched::DeploymentRecords])
}

fn check_none_held(plan: &PlanDraft) -> Gate {
    plan.releases.iter().copied().try_for_each(check_not_held).map_err(|held| mention_unrecorded_runs(plan, held))
}

/// When the stage's `soakBefore` is over, if it has one.
fn soak_end(plan: &PlanDraft, calendar: Calendar, stage: &Stage) -> Option<Timestamp> {
    let soak = Offset::duration(stage.soak_before.as_deref()?).ok()?;
    Some(time_after(ancestors_completed_at(plan, calendar, stage)?, soak))
}

/// When the last of the stage's ancestors ended.
fn ancestors_completed_at(plan: &PlanDraft, calendar: Calendar, stage: &Stage) -> Option<Timestamp> {
    if calendar.definition.graph.is_chain() {
        let executions = plan.releases.iter().map(|release| release.execution()).chain([&plan.execution]);
        return executions.filter_map(|execution| execution.last_completion()).max();
    }
    let records = records_seen_by_stage(&plan.execution, calendar.definition, &stage.name);
    records.into_iter().filter_map(|record| Some(record.observed_end()?.0)).max()
}

/// The objects with the holidays that hold the stage and, until the owner is sealed, the one with its templates.
fn sources_relied_on(plan: &PlanDraft, calendar: &ReleaseCalendar, environments: &[&str]) -> Vec<TemplateSource> {
    let is_sealed = plan.execution.revision.is_some() || plan.inherited_revision.is_some();
    let windows = environments.iter().filter_map(|name| calendar.spec.environment(name)?.window.as_ref());
    let files = calendar.spec.holidays.iter().chain(windows.flat_map(|window| &window.holidays));
    let holidays = files.map(|file| TemplateSource::of_holidays(calendar, file));
    holidays.chain(TemplateSource::of(calendar).filter(|_| !is_sealed)).collect()
}

fn due_time(stage: &Stage, timetable: &Timetable, release_time: Timestamp) -> Timestamp {
    // The timetable has already validated the stage's offset.
    timetable.shift(release_time, stage.time_offset.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default())
}

fn check_due(stage: &Stage, timetable: &Timetable, due: Timestamp, now: Timestamp) -> Gate {
    wait_if(now < due, || {
        Reason::NotDue.because(format!("stage {} is due at {}", stage.name, local_time(timetable, due))).until(due)
    })
}

/// A placed stage has no worker yet. Each of its runs passes its worker's freezes later.
fn check_not_frozen(view: &View, spec: &RunSpec, is_expedited: bool, now: Timestamp) -> Gate {
    let freezes = ActiveFreezes::new(view, &spec.key.run.namespace, is_expedited, now);
    match spec.has_worker() {
        true => freezes.check_worker(view.worker_labels(&spec.key.cluster)),
        false => freezes.check_fleet_wide(),
    }
}

/// Finds, before the first run, the mistakes that would otherwise stop the release at a later stage.
fn check_before_first_stage<'a>(owner: &impl StageOwner<'a>, calendar: Calendar<'a>, leader: &ReleaseEvent) -> Gate {
    let plan = owner.plan();
    if plan.execution.has_started() || leader.execution().has_started() {
        return Ok(());
    }
    calendar.timetable()?;
    calendar.definition.check_params(&leader.params())?;
    ApprovalGate::all(calendar).try_for_each(|gate| check_authors_known(plan.view, &plan.releases, &gate))
}

/// The gates of a stage that do not depend on other releases: time, freezes, approval and the worker.
struct StageGates<'a> {
    view: &'a View<'a>,
    calendar: Calendar<'a>,
    stage: &'a Stage,
    /// The stage's environment, unless the release is inside it, and any that it was put in since the seal.
    environments_to_enter: Vec<&'a str>,
    spec: &'a RunSpec,
    approval: &'a ApprovalState,
    execution: &'a ExecutionStatus,
    /// The `status.time` that the stage's offset counts from.
    time: Timestamp,
    soak_end: Option<Timestamp>,
    is_expedited: bool,
    now: Timestamp,
}

impl<'a> StageGates<'a> {
    fn new<'o: 'a>(
        owner: &'a impl StageOwner<'o>,
        calendar: Calendar<'a>,
        stage: &'a Stage,
        (spec, approval): (&'a RunSpec, &'a ApprovalState),
    ) -> Result<Self, Blocked> {
        let plan = owner.plan();
        let sealed = stage.environment.as_deref().filter(|name| !plan.execution.is_inside(name));
        let added = calendar
            .environment_added_at(&stage.name)
            .filter(|_| plan.execution.started_rollout(&stage.name).is_none());
        Ok(Self {
            view: plan.view,
            calendar,
            stage,
            environments_to_enter: sealed.into_iter().chain(added.map(|it| it.name.as_str())).collect(),
            spec,
            approval,
            execution: &plan.execution,
            time: owner.time_of(owner.leader()?),
            soak_end: soak_end(plan, calendar, stage),
            is_expedited: owner.is_expedited(),
            now: plan.now,
        })
    }

    fn check(&self) -> Gate {
        let timetable = self.calendar.timetable()?;
        check_due(self.stage, timetable, due_time(self.stage, timetable, self.time), self.now)?;
        self.check_soak(timetable)?;
        if !self.is_expedited {
            check_calendar_open(timetable, self.now)?;
            self.environments_to_enter.iter().try_for_each(|name| check_window_open(self.calendar, name, self.now))?;
        }
        check_not_frozen(self.view, self.spec, self.is_expedited, self.now)?;
        self.check_approved()?;
        // Each run of a placed stage passes its worker's gates later.
        if self.spec.has_worker() { check_worker_takes_stages(self.view, self.spec) } else { Ok(()) }
    }

    /// A calendar or a window that stays closed until someone corrects it is no matter of time.
    fn check_behind_time(&self) -> Gate {
        if !self.is_expedited {
            unless_timed(check_calendar_open(self.calendar.timetable()?, self.now))?;
            let mut environments = self.environments_to_enter.iter();
            environments.try_for_each(|name| unless_timed(check_window_open(self.calendar, name, self.now)))?;
        }
        self.check_approved()
    }

    fn time_rules(&self) -> Result<TimeRules<'a>, Blocked> {
        let timetable = self.calendar.timetable()?;
        let environments = self.environments_to_enter.iter().filter(|_| !self.is_expedited);
        let windows = environments.filter_map(|name| window_of(self.calendar, name).transpose());
        Ok(TimeRules {
            not_before: self.soak_end.max(Some(due_time(self.stage, timetable, self.time))),
            calendar: (!self.is_expedited).then_some(timetable),
            windows: windows.collect::<Result<_, _>>()?,
            is_expedited: self.is_expedited,
        })
    }

    fn check_soak(&self, timetable: &Timetable) -> Gate {
        let Some(end) = self.soak_end else { return Ok(()) };
        wait_if(self.now < end, || {
            Reason::Soaking
                .because(format!("the stage before {} soaks until {}", self.stage.name, local_time(timetable, end)))
                .until(end)
        })
    }

    fn check_approved(&self) -> Gate {
        let stage = &self.stage.name;
        self.approval.check_names_verified(self.view)?;
        let ApprovalState::Missing(request) = self.approval else { return Ok(()) };
        let cluster = match self.spec.placement_request().map(|placed| (placed, self.execution.placement(stage))) {
            Some((placed, Some(placement))) if placed.mode == SchedulingMode::Duplicate => {
                name_list(placement.clusters.iter().map(|assignment| assignment.cluster.as_str()))
            }
            Some((placed, _)) => format!("the choice of {}", placed.policy.title),
            None if self.spec.is_check() => "the hub".to_owned(),
            None => self.spec.key.cluster.clone(),
        };
        Err(Reason::Approval.because(match Environment::of_gate(&request.gate.name) {
            Some(environment) => format!("environment {environment}, with stage {stage} on {cluster}, {request}"),
            None => format!("stage {stage} on {cluster} {request}"),
        }))
    }
}
