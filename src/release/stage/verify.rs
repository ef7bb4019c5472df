//! Checking a stage, or one wave of a rollout, by its metrics.
//!
//! A round of checks is no open attempt, since it changes nothing on a worker. So it ends as soon as its stage is
//! cancelled, skipped or superseded, and gets a record only once it has passed or failed.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;

use super::gates::pause::check_not_held;
use super::next_run::scope_of_stage;
use super::owner::StageOwner;
use super::placement::rollout::runs_to_verify;
use crate::api::end_reasons::{CHECK_FAILED, INCONCLUSIVE, VERIFIED};
use crate::api::names::{Digest, abridge};
use crate::api::{
    Check, EnvironmentState, Phase, Reason, RunRecord, RunStatus, Stage, Verification, VerificationState, Verify,
};
use crate::checks::{self, Reading, Rules};
use crate::release::effects::request::{Answer, Query, Request};
use crate::release::execution::choose_rollbacks::runs_not_undone;
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::previous::previous_for_stage;
use crate::release::execution::records::{
    append_record, check_room_for_record, check_room_with_rollbacks, end_attempt, record_without_run,
};
use crate::release::execution::seal::{check_releases_sealed, seal};
use crate::release::execution::stage_end::handle_stage_end;
use crate::release::model::time::time_after;
use crate::release::model::wait::{Because, Blocked, name_list};
use crate::release::run_spec::params::PREVIOUS;
use crate::release::run_spec::spec::RunSpec;
use crate::release::store::calendar::Calendar;
use crate::runtime::conditions::{MAX_MESSAGE, whole_seconds, whole_seconds_up};
use crate::template::{Param, Params};

/// What one round of checks is about.
struct Subject<'s> {
    stage: &'s Stage,
    rules: Rules<'s>,
    /// The runs of the wave. Empty for a stage with `verify`.
    wave: Vec<RunRecord>,
    digest: String,
}

impl<'s> Subject<'s> {
    fn new(
        plan: &PlanDraft,
        stage: &'s Stage,
        spec: &RunSpec,
        verify: &'s Verify,
        wave: Vec<RunRecord>,
    ) -> Result<Self, Blocked> {
        let records = plan.execution.pipeline_runs.iter().filter(|record| record.stage() == stage.name).count();
        // An Amend may have an earlier stage run that was skipped, and older samples say nothing of that run.
        let amendments: i32 = plan.releases.iter().map(|release| release.amendment_count()).sum();
        let inputs = json!([plan.execution.round, records, amendments, spec.identity.digest, verify]);
        let rules = Rules::new(verify).map_err(|why| Reason::InvalidCalendar.because(why))?;
        Ok(Self { stage, rules, wave, digest: format!("{:.16}", Digest::of(&[&inputs.to_string()])) })
    }

    fn round_under_way(&self, plan: &PlanDraft) -> Option<Verification> {
        let round = plan.execution.verification(&self.stage.name);
        round.filter(|it| it.state == VerificationState::Running && it.digest == self.digest).cloned()
    }

    fn title(&self) -> String {
        match name_list(self.wave.iter().map(|record| record.cluster.as_str())) {
            workers if workers.is_empty() => format!("stage {}", self.stage.name),
            workers => format!("stage {} on {workers}", self.stage.name),
        }
    }
}

/// Takes the checks that are under way, or that a wave has become due for, one step further. Like a run that has
/// started, they pass no gate. Returns `None` if there are none.
pub fn continue_checks<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    spec: &RunSpec,
) -> Option<Result<Progress, Blocked>> {
    let plan = owner.plan_mut();
    plan.releases.iter().copied().try_for_each(check_not_held).ok()?;
    let subject = match (&stage.verify, spec.checks_after_wave()) {
        (Some(verify), _) => {
            Subject::new(plan, stage, spec, verify, Vec::new()).ok().filter(|it| it.round_under_way(plan).is_some())?
        }
        (None, Some(verify)) => {
            let wave = Some(runs_to_verify(plan, &stage.name)).filter(|runs| !runs.is_empty())?;
            Subject::new(plan, stage, spec, verify, wave).ok()?
        }
        // The policy may have had checks when the runs were claimed.
        (None, None) => return waive_checks(plan, &stage.name).then_some(Ok(Progress::Settled)),
    };
    Some(advance(owner, calendar, &subject))
}

/// Begins the checks of a stage with `verify`, once its gates are open and it has the turn.
pub fn begin_checks<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    verify: &Verify,
    spec: &RunSpec,
) -> Result<Progress, Blocked> {
    let plan = owner.plan_mut();
    check_room_with_rollbacks(plan, calendar.spec.finally.len())?;
    seal(plan)?;
    check_releases_sealed(plan)?;
    if let Some(environment) = &stage.environment {
        plan.execution.edit_environment(environment, |it| it.state = EnvironmentState::Inside);
    }
    plan.phase = Phase::Running;
    let subject = Subject::new(plan, stage, spec, verify, Vec::new())?;
    advance(owner, calendar, &subject)
}

/// Lets the stage's runs count without the checks that they await. Returns whether any did.
pub fn waive_checks(plan: &mut PlanDraft, stage: &str) -> bool {
    let records =
        plan.execution.pipeline_runs.iter_mut().filter(|it| it.is_attempt_at(stage) && it.awaits_its_checks());
    let has_any = records.map(|record| record.unverified = false).count() > 0;
    stop_checks(plan, |_, name| has_any && name == stage);
    has_any
}

/// Marks the rounds as stopped whose stages will take no further sample.
pub fn stop_abandoned_checks(plan: &mut PlanDraft) {
    stop_checks(plan, |plan, stage| plan.phase.is_finished() || plan.execution.finished_stage_records(stage).is_some());
}

fn stop_checks(plan: &mut PlanDraft, is_over: impl Fn(&PlanDraft, &str) -> bool) {
    let mut rounds = std::mem::take(&mut plan.execution.verifications);
    for round in rounds.iter_mut().filter(|it| it.state == VerificationState::Running && is_over(plan, &it.stage)) {
        round.state = VerificationState::Stopped;
    }
    plan.execution.verifications = rounds;
}

fn advance<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    subject: &Subject,
) -> Result<Progress, Blocked> {
    let (Subject { stage, rules, digest, .. }, now) = (subject, owner.plan().now);
    let round = subject.round_under_way(owner.plan());
    let mut round = round.unwrap_or_else(|| checks::begin(&stage.name, digest.clone(), rules, whole_seconds_up(now)));
    if next_sample_at(&round, rules) <= now {
        let params = Arc::new(query_params(owner, calendar, subject)?);
        if let Some(answers) = sample(owner.plan_mut(), subject, &round, &params) {
            checks::add_sample(&mut round, rules, &answers, whole_seconds(now));
        }
    }
    let plan = owner.plan_mut();
    match plan.execution.verifications.iter_mut().find(|stored| stored.stage == stage.name) {
        Some(stored) => stored.clone_from(&round),
        None => plan.execution.verifications.push(round.clone()),
    }
    checks::drop_excess_values(&mut plan.execution.verifications);
    if round.state == VerificationState::Running {
        plan.requester().is_past(next_sample_at(&round, rules));
        return Err(wait_for(subject, &round));
    }
    record_outcome(plan, subject, &round);
    handle_stage_end(plan).map(|()| Progress::Settled)
}

fn next_sample_at(round: &Verification, rules: &Rules) -> Timestamp {
    time_after(round.sample_time.as_ref().unwrap_or(&round.start_time).0, rules.interval)
}

/// The stage's params, and `_clusters`: the wave's workers, or else those of the stage before.
fn query_params<'a>(owner: &impl StageOwner<'a>, calendar: Calendar<'a>, subject: &Subject) -> Result<Params, Blocked> {
    let scope = scope_of_stage(owner, calendar, subject.stage)?;
    let mut workers = Vec::from_iter(BTreeSet::from_iter(subject.wave.iter().map(|record| record.cluster.clone())));
    if workers.is_empty() {
        workers = scope.previous_workers();
    }
    let mut params = scope.params("")?;
    params.retain(|name, _| !["tekton_id", "_tekton_id"].contains(&name.as_str()));
    params.insert("_clusters".to_owned(), Param::List(workers.into_iter().map(Param::Text).collect()));
    if subject.rules.verify.checks.iter().any(|check| check.query.contains(PREVIOUS)) {
        let previous = previous_for_stage(owner.plan(), scope.release, subject.stage);
        params.extend(previous.map(|values| (PREVIOUS.to_owned(), values)));
    }
    Ok(params)
}

/// Asks for each check's next value. Returns the answers once all are there.
fn sample(
    plan: &mut PlanDraft,
    subject: &Subject,
    round: &Verification,
    params: &Arc<Params>,
) -> Option<Vec<Result<Reading, String>>> {
    let (owner, number) =
        (plan.calendar.sibling(&plan.identity.owner), round.samples.saturating_add(round.unusable_samples));
    let ask = |check: &Check| {
        let id = format!("{} {number} {}", round.digest, check.name);
        let request = Request::Query(Arc::new(Query::new(owner.clone(), id, check.clone(), params.clone())));
        match plan.answer(&request) {
            Some(Answer::Sample(answer)) => Some(answer.clone()),
            Some(other) => Some(Err(other.failure().map(ToString::to_string).unwrap_or_default())),
            None => plan.send(request).ok().and(None),
        }
    };
    // Every check is asked, even if an earlier one has no answer yet.
    Vec::from_iter(subject.rules.verify.checks.iter().map(ask)).into_iter().collect()
}

fn wait_for(subject: &Subject, round: &Verification) -> Blocked {
    let (rules, title) = (&subject.rules, subject.title());
    let after = |samples: i32| time_after(next_sample_at(round, rules), rules.interval.saturating_mul(samples - 1));
    let progress = format!("{} of {} samples", round.samples, rules.samples);
    if let Some(problem) = &round.problem {
        let end = after(rules.unusable_samples - round.unusable_samples);
        return Reason::Inconclusive
            .because(format!("{title} has {progress}, and fails at {end:.0} if this lasts: {problem}"))
            .until(end);
    }
    let values = Some(checks::describe_values(round)).filter(|it| !it.is_empty()).map(|it| format!(": {it}"));
    Reason::Verifying
        .because(format!("{title} is being checked, and has {progress}{}", values.unwrap_or_default()))
        .until(after(rules.samples - round.samples))
}

/// A wave that has failed gets a failed record for each of its runs, so that a Retry repeats them.
fn record_outcome(plan: &mut PlanDraft, Subject { stage, rules, wave, .. }: &Subject, round: &Verification) {
    let (status, reason, message) = match round.state {
        VerificationState::Passed => (RunStatus::Completed, VERIFIED, checks::describe_values(round)),
        VerificationState::Inconclusive => (RunStatus::Failed, INCONCLUSIVE, checks::describe_failure(round, rules)),
        _ => (RunStatus::Failed, CHECK_FAILED, checks::describe_failure(round, rules)),
    };
    if status == RunStatus::Completed && !wave.is_empty() {
        let verified = plan.execution.pipeline_runs.iter_mut().filter(|record| wave.contains(record));
        return verified.for_each(|record| record.unverified = false);
    }
    let runs = wave.iter().map(|run| (run.replica, run.cluster.clone())).chain(wave.is_empty().then(Default::default));
    let reserve = runs_not_undone(plan).len();
    for (position, (replica, cluster)) in runs.enumerate() {
        if position > 0 && check_room_for_record(plan, reserve).is_err() {
            break;
        }
        let mut record = RunRecord {
            cluster,
            start_time: Some(round.start_time.clone()),
            ..record_without_run(plan, &stage.name, replica)
        };
        end_attempt(plan, &mut record, status, reason, &abridge(&message, MAX_MESSAGE));
        append_record(plan, record);
    }
}
