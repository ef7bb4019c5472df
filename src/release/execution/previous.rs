//! The value of the param `_previous`, for a stage and for a rollback.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use kube::ResourceExt;

use super::draft::PlanDraft;
use crate::api::{OwedRollback, OwnerKind, ReleaseEvent, SchedulingMode, Stage};
use crate::release::model::completed_runs::CompletedRuns;
use crate::release::model::deployments::{self, StageTarget, check_record_format};
use crate::release::model::series::{Rank, SeriesKey};
use crate::release::model::wait::Blocked;
use crate::release::model::writes::Precondition;
use crate::release::run_spec::params::{values_of_completed, values_of_deployed};
use crate::release::store::view::View;
use crate::runtime::object::Object;
use crate::template::Param;

/// `_previous` for a stage: the values of the last older release in the series that completed and was not rolled back.
/// For a stage in an environment, it is enough that the release completed that stage.
pub fn previous_for_stage(plan: &PlanDraft, release: &ReleaseEvent, stage: &Stage) -> Option<Param> {
    let (series, rank) = (SeriesKey::of(release), Rank::of(release));
    let counts = |older: &ReleaseEvent| {
        if stage.environment.is_some() {
            older.execution().has_deployed_stage(&stage.name)
        } else {
            older.is_deployed()
        }
    };
    // Releases that go back or are imported do not deploy in the order of their creation.
    let mut candidates = Vec::new();
    if release.goes_back() {
        candidates.extend(plan.view.series(&series).filter(|other| other.key() != release.key() && counts(other)));
    } else {
        candidates.extend(plan.view.not_overtaken_untracked(&series).filter(|it| !it.is_ordinary() && counts(it)));
        for older in plan.view.older(&series, &rank).filter(|older| counts(older)) {
            candidates.push(older);
            if older.is_ordinary() {
                break;
            }
        }
    }
    candidates.into_iter().max_by_key(|it| it.deployment_order()).map(|last| values_of_completed(last))
}

/// `_previous` for a rollback: the values of the last other release that completed the stage on that worker, and was
/// not rolled back there.
pub fn previous_for_rollback(plan: &PlanDraft, owed: &OwedRollback) -> Result<Option<Param>, Blocked> {
    let stored = plan.view.deployment_record(&series(plan)).map(|record| &**record);
    check_record_format(stored, &series(plan).deployment_record_key())?;
    // A `Single` or `Divide` policy may have picked another worker last time, so any worker counts.
    let any_worker_counts =
        plan.execution.placement(&owed.stage).is_some_and(|placement| placement.mode != SchedulingMode::Duplicate);
    let stage_target = StageTarget { stage: &owed.stage, cluster: (!any_worker_counts).then_some(&owed.cluster) };
    let (all_runs, undone) = completed_runs(plan);
    let Some(deployment) = deployments::previous_deployment(stored, &all_runs, &undone, stage_target) else {
        return Ok(None);
    };
    let revision = deployment.revision.as_ref().map(|name| plan.view.calendar_at(&plan.calendar, Some(name)));
    // A rollback must not wait for a revision that was lost. It does without the calendar's params then: the release's
    // own are in the record.
    let calendar_params = revision.and_then(Result::ok).map_or(&[][..], |calendar| &calendar.definition.default_params);
    let targets = deployment.targets.iter().filter(|target| stage_target.covers(target));
    let target = targets.min_by_key(|target| target.cluster != owed.cluster);
    Ok(target.map(|target| values_of_deployed(&deployment, target, calendar_params)))
}

/// Makes the status write depend on a live read of the `DeploymentRecord`. The caches may show that an earlier release
/// was deleted before they show the record that it left.
pub fn require_current_deployment_record(plan: &mut PlanDraft) {
    let version = plan.view.deployment_record(&series(plan)).map(|record| record.version());
    plan.effects
        .preconditions
        .push(Precondition::DeploymentRecordVersion(series(plan).deployment_record_key(), version));
}

/// The series whose `DeploymentRecord` the owner uses. For a group, the name is empty.
fn series(plan: &PlanDraft) -> SeriesKey {
    SeriesKey { calendar: plan.calendar.clone(), name: plan.identity.release_name.clone() }
}

/// The completed runs in the cached statuses, newest first, which may be newer than the `DeploymentRecord`. Also the
/// `status.key` of each release that this rollback undoes.
fn completed_runs<'a>(plan: &PlanDraft<'a>) -> (Vec<CompletedRuns<'a>>, BTreeSet<&'a str>) {
    let mut undone: BTreeSet<_> = plan.releases.iter().map(|release| release.run_key()).collect();
    if plan.identity.owner_kind == OwnerKind::Release {
        return (
            plan.view.series(&series(plan)).rev().map(|release| own_completed_runs(plan.view, release)).collect(),
            undone,
        );
    }
    let mut groups: Vec<_> = plan.view.groups_untracked(&plan.calendar).collect();
    groups.sort_by_key(|group| Reverse(group.execution().last_completion()));
    let mut all_runs = Vec::new();
    for group in groups {
        undone.extend(
            group
                .members()
                .iter()
                .map(|member| member.key.as_str())
                .filter(|_| group.name_any() == plan.identity.owner),
        );
        let leaders: BTreeSet<_> =
            group.execution().pipeline_runs.iter().filter_map(|it| group.leader_of(it)).collect();
        for member in group.members().iter().filter(|member| leaders.contains(&member.id)) {
            let leader =
                plan.view.release_untracked(&plan.calendar.sibling(&member.id)).filter(|it| it.run_key() == member.key);
            all_runs.extend(leader.map(|leader| CompletedRuns::shared(leader, group)));
        }
    }
    (all_runs, undone)
}

/// The runs of the release's own stages.
pub fn own_completed_runs<'a>(view: &View<'a>, release: &'a ReleaseEvent) -> CompletedRuns<'a> {
    // A `rollbackRef` must get exactly what its stage saw, so it needs the graph even in a chain.
    let definition = view.sealed_definition_untracked(release).filter(|definition| {
        !definition.graph.is_chain() || definition.spec.pipelines.iter().any(|stage| stage.rollback_ref.is_some())
    });
    CompletedRuns::own(release).in_graph(definition.map(|definition| &definition.graph))
}
