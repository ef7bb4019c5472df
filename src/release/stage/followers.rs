//! Keeping the followed definitions that a run in an environment uses, so that a release can go back to them.
//!
//! An approval keeps the definitions that it covers. This does the same for the stages that need none.

use std::sync::Arc;

use super::approval::check::approved_followers;
use super::next_run::scope_of_stage;
use super::owner::StageOwner;
use super::trial_render::trial_render;
use crate::api::{ReleaseRevision, Stage};
use crate::follower::DefinitionsUnknown;
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::seal::store_revision;
use crate::release::model::definition::revision_of_followers;
use crate::release::model::wait::{Blocked, Gate};
use crate::release::run_spec::spec::RunSpec;
use crate::release::run_spec::trial_render::TrialRender;
use crate::release::store::calendar::Calendar;
use crate::runtime::object::Object;

/// Ties the spec to the definitions that the old release ran with if this one goes back, or else to the current ones.
pub fn with_kept_followers<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    spec: Arc<RunSpec>,
) -> Result<Arc<RunSpec>, Blocked> {
    let plan = owner.plan();
    let followers = match plan.execution.go_back.as_ref().and_then(|go_back| go_back.followers.get(&stage.name)) {
        Some(name) => with_approved_additions(plan, approved_followers(plan, name)?, &spec)?,
        None if spec.approval.is_some() || spec.environment.is_none() || spec.is_finally || spec.is_check() => {
            return Ok(spec);
        }
        None => match current_followers(owner, calendar, stage, &spec)? {
            Some(followers) => Arc::new(followers),
            None => return Ok(spec),
        },
    };
    let mut kept = spec.approved_with(Some(followers));
    kept.allows_other_followers = spec.approval.is_none();
    Ok(Arc::new(kept))
}

/// The old definitions may use others that are followed only now. An approval then covers those.
fn with_approved_additions(
    plan: &PlanDraft,
    old: Arc<ReleaseRevision>,
    spec: &RunSpec,
) -> Result<Arc<ReleaseRevision>, Blocked> {
    let approved = spec.approval.iter().flatten().flat_map(|revision| &revision.spec.followers);
    let added = Vec::from_iter(approved.filter(|it| old.spec.followers.iter().all(|known| known.id != it.id)));
    if added.is_empty() {
        return Ok(old);
    }
    revision_of_followers(plan.view.hub_namespace(), old.spec.followers.iter().chain(added).cloned().collect())
        .map(Arc::new)
}

/// `None` if the stage uses none. That they cannot be listed, or are too large to keep, holds up no stage.
fn current_followers<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
    spec: &Arc<RunSpec>,
) -> Result<Option<ReleaseRevision>, Blocked> {
    let (view, namespace) = (owner.plan().view, owner.plan().calendar.namespace.clone());
    match view.followed(&namespace).has_any_in(&namespace) {
        Ok(true) => {}
        Err(DefinitionsUnknown::Loading) => return Err(Blocked::Undetermined),
        Ok(false) | Err(DefinitionsUnknown::Unreadable(..)) => return Ok(None),
    }
    let scope = scope_of_stage(owner, calendar, stage)?;
    let trial = TrialRender::of(spec).with_stages(view, &scope, &owner.plan().execution, [stage].into_iter())?;
    let definitions = view.followed(&namespace).reachable_from(&namespace, trial_render(owner.plan_mut(), trial)?);
    Ok(Some(definitions)
        .filter(|it| !it.is_empty())
        .and_then(|it| revision_of_followers(view.hub_namespace(), it).ok()))
}

/// Open once the revision with the spec's definitions is stored. Call this only when the stage's gates are open, since
/// a revision that no status names is deleted after a while.
pub fn store_followers(plan: &mut PlanDraft, spec: &RunSpec) -> Gate {
    spec.approval.iter().flatten().try_for_each(|it| store_revision(plan, &it.key().name, || ((**it).clone(), None)))
}
