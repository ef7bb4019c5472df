//! Checking, before the first stage, that no stage would pass Tekton a param that contains a variable such as
//! `$(params.x)`, which Tekton would expand.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::SignedDuration;

use crate::api::{DefinitionKind, DefinitionName, PipelineRef, Reason, Stage};
use crate::fleet::{Health, RunKey};
use crate::follower::DefinitionsUnknown;
use crate::release::effects::request::{Answer, Request};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::wait::{Because, Blocked, Gate};
use crate::release::run_spec::params::{ParamScope, WorkerChoice};
use crate::release::run_spec::spec::RunSpec;
use crate::release::run_spec::trial_render::TrialRender;
use crate::release::stage::owner::StageOwner;
use crate::release::stage::trial_render::trial_render;
use crate::release::store::calendar::Calendar;
use crate::tekton::variables;

/// How often to reread a Pipeline that declares such a param, in case it has been edited.
const REREAD_PERIOD: SignedDuration = SignedDuration::from_secs(10);

type CheckResult = Result<(), String>;

/// What to check. It is a separate value because building it borrows the owner, and running it changes the owner's
/// plan.
struct ExpansionCheck {
    spec: Arc<RunSpec>,
    templates: TrialRender,
    /// Each stage's Pipeline, with its worker if a param names one.
    pipelines: Vec<(PipelineRef, Option<String>)>,
    /// The names of the release's params that contain a variable.
    params: BTreeSet<String>,
}

/// Until the first run is claimed, checks that no stage or rollback uses a param that Tekton would expand.
pub fn check_expandable_params<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    spec: &Arc<RunSpec>,
) -> Gate {
    let leader = owner.leader()?;
    if owner.plan().execution.has_started() || leader.execution().has_started() {
        return Ok(());
    }
    let check = expansion_check(owner.plan(), &owner.param_scope(calendar, Some(stage), leader, Vec::new()), spec)?;
    check.map_or(Ok(()), |check| run_expansion_check(owner.plan_mut(), check))
}

/// `None` if no param of the release contains a Tekton variable.
fn expansion_check(
    plan: &PlanDraft,
    scope: &ParamScope,
    spec: &Arc<RunSpec>,
) -> Result<Option<ExpansionCheck>, Blocked> {
    let params = scope.release_params.iter().filter(|param| variables(&param.value).next().is_some());
    let params: BTreeSet<_> = params.map(|param| param.name.clone()).collect();
    if params.is_empty() {
        return Ok(None);
    }
    let worker = |stage: &Stage| match scope.choose_worker(stage, plan.view.default_cluster()) {
        Ok(WorkerChoice::Cluster { name, .. }) => Some(name),
        _ => None,
    };
    let stages = scope.calendar.spec.all_stages();
    let pipelines = stages.filter_map(|it| Some((it.pipeline_ref.clone()?, worker(it)))).collect();
    Ok(Some(ExpansionCheck {
        spec: spec.clone(),
        templates: TrialRender::checking_params(spec, scope)?,
        pipelines,
        params,
    }))
}

fn run_expansion_check(
    plan: &mut PlanDraft,
    ExpansionCheck { spec, templates, pipelines, params }: ExpansionCheck,
) -> Gate {
    for (reference, worker) in pipelines {
        let Some(pipeline) = reference.local_name() else {
            spec.expandable
                .check_none_for_resolver(&reference, params.iter())
                .map_err(|why| Reason::InvalidParams.because(why))?;
            continue;
        };
        let check_declared = |declared: &BTreeSet<String>| spec.expandable.check_not_declared(pipeline, declared);
        let result = match (followed_params(plan, pipeline)?, worker) {
            (Some(declared), _) => check_declared(&declared),
            (None, Some(worker)) => {
                check_pipeline_on_worker(plan, &RunKey::new(&worker, plan.calendar.sibling(pipeline)), check_declared)?
            }
            (None, None) => {
                check_declared(&params).map_err(|why| format!("unless it is followed, the hub takes it that {why}"))
            }
        };
        result.map_err(|why| Reason::InvalidParams.because(why))?;
    }
    trial_render(plan, templates).map(drop)
}

/// The params that a Pipeline declares, if it is followed and so can be read in the management cluster.
fn followed_params(plan: &PlanDraft, pipeline: &str) -> Result<Option<BTreeSet<String>>, Blocked> {
    let namespace = &plan.calendar.namespace;
    let name = DefinitionName { kind: DefinitionKind::Pipeline, name: pipeline.to_owned() };
    match plan.view.followed(namespace).declared_params(namespace, &name) {
        Ok(declared) => Ok(declared),
        Err(DefinitionsUnknown::Loading) => Err(Blocked::Undetermined),
        Err(DefinitionsUnknown::Unreadable(..)) => Ok(None),
    }
}

/// Reads the Pipeline from its worker, and checks its params. If the worker is down, the release waits for it, rather
/// than being reported as invalid.
fn check_pipeline_on_worker(
    plan: &mut PlanDraft,
    pipeline: &RunKey,
    check_declared: impl Fn(&BTreeSet<String>) -> CheckResult,
) -> Result<CheckResult, Blocked> {
    match plan.view.worker_health(&pipeline.cluster) {
        Some(Health::Ready) => {}
        Some(Health::Connecting) => return Err(Blocked::Undetermined),
        Some(Health::Down(outage)) => {
            return Err(Reason::ClusterNotReady.because(outage.summary(&pipeline.cluster)));
        }
        // The worker is not registered. The stage that needs it waits for that later.
        None => return Ok(Ok(())),
    }
    let request = Request::ReadPipeline(pipeline.clone());
    let Some(Answer::DeclaredParams(declared)) = plan.answer(&request) else {
        return plan.send(request).and(Err(Blocked::Undetermined));
    };
    Ok(check_declared(declared).inspect_err(|_| _ = plan.requester().poll(request, REREAD_PERIOD)))
}
