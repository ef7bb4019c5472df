//! Checking whether a stage is approved and, if it is not, working out what to ask approvers for.
//!
//! An approval covers its stage and those that need it, up to the next approval gate. A sealed release's revision and
//! params change only by an Amend, which voids the approval. That leaves two things to check: the followed definitions
//! and, at the stage where the approval was given, the worker and the results so far.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use kube::ResourceExt;

use super::rules::{ApprovalGate, check_authors_known};
use crate::api::names::Digest;
use crate::api::{ApprovalRecord, Environment, GoBackStatus, OwnerKind, Reason, ReleaseRevision, RunRecord, Stage};
use crate::follower::DefinitionsUnknown;
use crate::release::execution::draft::{NewApproval, PlanDraft};
use crate::release::model::definition::{revision_not_found, revision_of_followers};
use crate::release::model::wait::{Because, Blocked, Gate, name_list};
use crate::release::run_spec::spec::{DIGEST_LENGTH, RunSpec};
use crate::release::run_spec::trial_render::TrialRender;
use crate::release::stage::next_run::scope_of_stage;
use crate::release::stage::owner::StageOwner;
use crate::release::stage::trial_render::trial_render;
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;

/// Whether a stage has the approval that it needs.
#[derive(Clone, Debug)]
pub enum ApprovalState {
    NotRequired,
    Given {
        /// The revision with the followed definitions that the approval covers, if there are any.
        followers: Option<Arc<ReleaseRevision>>,
        /// The approval was counted under an `approvalPolicy`, so it is valid only if user names are verified.
        needs_verified_names: bool,
    },
    Missing(Box<ApprovalRequest>),
}

/// An approval that a stage still needs. It displays as `needs 2 approvals, has 1 (from alice)`.
#[derive(Clone, Debug)]
pub struct ApprovalRequest {
    pub gate: ApprovalGate,
    /// The stage that lacks the approval. `record` may be for another stage behind the same gate.
    pub stage: String,
    /// The stored record or, if nobody has approved yet, the record that the first Approve will store.
    pub record: ApprovalRecord,
    /// The revision with the followed definitions that the approval will cover, if there are any.
    pub followers: Option<Arc<ReleaseRevision>>,
    /// The users who have approved so far, and whose approvals count.
    pub approvers: BTreeSet<String>,
    /// Why the last approval at this gate is void.
    pub void_reason: Option<String>,
}

impl ApprovalState {
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Missing(_))
    }

    /// Ties the spec to the followed definitions that were approved. Without an approval, the spec is unchanged.
    pub fn applied_to(&self, spec: Arc<RunSpec>) -> Arc<RunSpec> {
        match self {
            Self::Given { followers, .. } => Arc::new(spec.approved_with(followers.clone())),
            Self::NotRequired | Self::Missing(_) => spec,
        }
    }

    /// An `approvalPolicy` relies on user names, so it needs the admission policies that verify them.
    pub fn check_names_verified(&self, view: &View) -> Gate {
        let needs_verified_names = match self {
            Self::NotRequired => false,
            Self::Given { needs_verified_names, .. } => *needs_verified_names,
            Self::Missing(request) => request.gate.policy.is_some(),
        };
        if needs_verified_names { view.admission_policies().check_installed() } else { Ok(()) }
    }
}

impl fmt::Display for ApprovalRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (needs, has) = (self.gate.count(), self.approvers.len());
        write!(f, "needs {needs} approval{}, has {has}", if needs == 1 { "" } else { "s" })?;
        if has > 0 {
            write!(f, " (from {})", name_list(self.approvers.iter().map(String::as_str)))?;
        }
        self.void_reason.iter().try_for_each(|why| write!(f, "; the last is void, as {why}"))
    }
}

/// Whether `stage` needs approvals, and has them. Voids a stored approval if a definition that it covers has changed.
pub fn check_approval<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &'a Stage,
    spec: &Result<Arc<RunSpec>, Blocked>,
) -> Result<ApprovalState, Blocked> {
    let mut so_far = ApprovalState::NotRequired;
    for gate in approval_gates_for(owner.plan(), calendar, stage) {
        let spec = spec.as_ref().map_err(Blocked::clone)?;
        let state = match existing_approval(owner.plan_mut(), &gate, spec)? {
            Some(state) => state,
            None => ask_for_approval(owner, calendar, stage, gate, spec)?,
        };
        so_far = match (so_far, state) {
            (_, missing @ ApprovalState::Missing(_)) => return Ok(missing),
            // Each approval has the same text of the definitions that this stage uses, or it would be void.
            (
                ApprovalState::Given { followers, needs_verified_names: first },
                ApprovalState::Given { needs_verified_names, .. },
            ) => ApprovalState::Given { followers, needs_verified_names: first || needs_verified_names },
            (_, given) => given,
        };
    }
    Ok(so_far)
}

/// Makes the request for a new approval. Of the stages behind one gate, the first that asks decides the digest, so that
/// approvers get one request.
fn ask_for_approval<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &'a Stage,
    gate: ApprovalGate,
    spec: &Arc<RunSpec>,
) -> Result<ApprovalState, Blocked> {
    let asked = match owner.plan().asked_approvals.get(&gate.name) {
        Some(asked) => asked.clone(),
        None => trial_of_covered_stages(owner, calendar, stage, &gate, spec)
            .and_then(|trial| new_approval(owner.plan_mut(), calendar, &gate, spec, trial)),
    };
    let plan = owner.plan_mut();
    plan.asked_approvals.insert(gate.name.clone(), asked.clone());
    let (record, followers) = asked?;
    let void_reason = plan.execution.approval(&gate.name).map(|last| {
        last.voided.clone().unwrap_or_else(|| format!("the params or workers of stage {} have changed", last.stage))
    });
    let request =
        ApprovalRequest { gate, stage: stage.name.clone(), record, followers, approvers: BTreeSet::new(), void_reason };
    Ok(ApprovalState::Missing(Box::new(request)))
}

/// The render that finds which definitions the gate's remaining stages use. `None` if the namespace follows none.
fn trial_of_covered_stages<'a>(
    owner: &impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &'a Stage,
    gate: &ApprovalGate,
    spec: &Arc<RunSpec>,
) -> Result<Option<TrialRender>, Blocked> {
    let plan = owner.plan();
    if !may_use_followers(plan)? {
        return Ok(None);
    }
    let is_covered = |other: &&Stage| {
        let is_behind = || approval_gates_for(plan, calendar, other).iter().any(|it| it.name == gate.name);
        !calendar.definition.graph.is_ancestor(&other.name, &stage.name) && is_behind()
    };
    let covered = calendar.definition.stages_in_order().filter(is_covered);
    TrialRender::of(spec)
        .with_stages(plan.view, &scope_of_stage(owner, calendar, stage)?, &plan.execution, covered)
        .map(Some)
}

/// The approval gates that the stage must pass.
pub fn approval_gates_for(plan: &PlanDraft, calendar: Calendar, stage: &Stage) -> Vec<ApprovalGate> {
    match &plan.execution.go_back {
        None => gates_covering(plan, calendar, stage),
        Some(GoBackStatus { gated_because: None, .. }) => Vec::new(),
        Some(GoBackStatus { environment, .. }) => gates_of_going_back(plan, calendar, stage, environment),
    }
}

/// The old revision may lack a stage that is a gate today, and the release may leave one out. The environment's gate
/// then stands in for it.
fn gates_of_going_back(plan: &PlanDraft, calendar: Calendar, stage: &Stage, environment: &str) -> Vec<ApprovalGate> {
    let runs = |stage: &&Stage| !plan.execution.current_attempts(&stage.name).values().any(|it| it.was_not_needed());
    let own = calendar.spec.stages_in(environment).filter(runs).flat_map(|it| gates_covering(plan, calendar, it));
    let own = BTreeSet::from_iter(own.map(|gate| gate.name));
    let today = plan.current_calendar().into_iter();
    let today = today.flat_map(|live| ApprovalGate::covering_environment(live, environment, &plan.execution));
    let mut missing = Vec::from_iter(today.filter(|gate| !own.contains(&gate.name)));
    let mut gates = gates_covering(plan, calendar, stage);
    if !missing.is_empty() {
        missing.extend(gates.extract_if(.., |gate| Environment::of_gate(&gate.name) == Some(environment)));
    }
    ApprovalGate::in_place_of(missing, environment).into_iter().chain(gates).collect()
}

/// The approval gates that cover the stage. A gate that was added to the calendar after the owner had passed it is left
/// out, so the gate before it still applies. So is a stage that was skipped for its `when`.
fn gates_covering(plan: &PlanDraft, calendar: Calendar, stage: &Stage) -> Vec<ApprovalGate> {
    let is_ahead = |gate: &ApprovalGate| match Environment::of_gate(&gate.name) {
        Some(environment) => stage.is_in(environment) && !plan.execution.is_inside(environment),
        None => gate.name == stage.name,
    };
    let was_ruled_out = |gate: &ApprovalGate| {
        let by_all_members = || plan.releases.iter().all(|member| gate.was_ruled_out(member.execution()));
        gate.was_ruled_out(&plan.execution) || plan.identity.owner_kind == OwnerKind::Group && by_all_members()
    };
    ApprovalGate::covering(calendar, &stage.name, |gate| {
        (gate.is_sealed || is_ahead(gate) || plan.execution.approval(&gate.name).is_some()) && !was_ruled_out(gate)
    })
}

/// Whether the stage still lacks an approval. Unlike [`check_approval`], this does not check the followed definitions.
pub fn lacks_approval(plan: &PlanDraft, gate: &ApprovalGate, spec: &RunSpec) -> bool {
    current_approval(plan, gate, spec).is_none_or(|approval| !has_enough_approvers(plan, approval, gate, spec))
}

/// The revision with the followed definitions of an approval, by its name.
pub fn approved_followers(plan: &PlanDraft, name: &str) -> Result<Arc<ReleaseRevision>, Blocked> {
    plan.view.revisions(name).get(name).cloned().ok_or_else(|| revision_not_found("ReleaseRevision", name))
}

/// The stored approval at the gate, unless it is void or was given for a different run of this stage.
fn current_approval<'p>(plan: &'p PlanDraft, gate: &ApprovalGate, spec: &RunSpec) -> Option<&'p ApprovalRecord> {
    let is_for_another_run =
        |it: &ApprovalRecord| it.stage == spec.identity.stage && it.run_digest != spec.identity.digest;
    plan.execution.approval(&gate.name).filter(|it| it.voided.is_none() && !is_for_another_run(it))
}

/// Approvers are counted only until the approval has let its stage run, which took enough of them.
fn has_enough_approvers(plan: &PlanDraft, approval: &ApprovalRecord, gate: &ApprovalGate, spec: &RunSpec) -> bool {
    has_let_its_stage_run(plan, approval, spec)
        || gate.approvers(plan.view, &plan.releases, &approval.by).len() >= gate.count()
}

/// Whether the owner got past the approval's stage with this approval. A run with other params or definitions started
/// under an earlier approval, so its end says nothing of how many have given this one.
fn has_let_its_stage_run(plan: &PlanDraft, approval: &ApprovalRecord, spec: &RunSpec) -> bool {
    let started_earlier = |record: &RunRecord| {
        record.may_have_run() && (record.amendment != spec.origin.amendment || record.followers != approval.followers)
    };
    is_past(plan, approval, spec)
        && !plan.execution.current_attempts(&approval.stage).into_values().any(started_earlier)
}

/// Whether the approval was given at a stage before that of `spec`, and not at it or beside it.
fn is_past(plan: &PlanDraft, approval: &ApprovalRecord, spec: &RunSpec) -> bool {
    match plan.calendar().ok().map(|calendar| &calendar.definition.graph).filter(|graph| !graph.is_chain()) {
        Some(graph) => graph.is_ancestor(&approval.stage, &spec.identity.stage),
        None => approval.stage != spec.identity.stage,
    }
}

/// The state of the stored approval, or `None` if a new one is needed. Voids the stored one if a definition has
/// changed.
fn existing_approval(
    plan: &mut PlanDraft,
    gate: &ApprovalGate,
    spec: &RunSpec,
) -> Result<Option<ApprovalState>, Blocked> {
    let Some(approval) = current_approval(plan, gate, spec) else { return Ok(None) };
    let followers = approval.followers.as_ref().map(|name| approved_followers(plan, name)).transpose()?;
    if let Some(why) =
        followers.as_deref().map(|revision| first_changed_definition(plan, revision)).transpose()?.flatten()
    {
        plan.execution.void_approval(&gate.name, &why);
        return Ok(None);
    }
    let is_counted = !has_let_its_stage_run(plan, approval, spec);
    if is_counted {
        check_authors_known(plan.view, &plan.releases, gate)?;
    }
    if has_enough_approvers(plan, approval, gate, spec) {
        plan.execution.awaiting_approval.remove(&gate.name);
        return Ok(Some(ApprovalState::Given { followers, needs_verified_names: is_counted && gate.policy.is_some() }));
    }
    let (record, approvers) = (approval.clone(), gate.approvers(plan.view, &plan.releases, &approval.by));
    let request = ApprovalRequest {
        gate: gate.clone(),
        stage: spec.identity.stage.clone(),
        record,
        followers,
        approvers,
        void_reason: None,
    };
    Ok(Some(ApprovalState::Missing(Box::new(request))))
}

/// Works out what a new approval covers. `trial` finds the definitions that the covered stages use, and is `None` if
/// the namespace has no followed definitions.
fn new_approval(
    plan: &mut PlanDraft,
    calendar: Calendar,
    gate: &ApprovalGate,
    spec: &RunSpec,
    trial: Option<TrialRender>,
) -> Result<NewApproval, Blocked> {
    check_authors_known(plan.view, &plan.releases, gate)?;
    let (namespace, last) = (plan.calendar.namespace.clone(), plan.execution.approval(&gate.name).cloned());

    let ApprovalRecord { digest: last_digest, found_later, .. } = last.unwrap_or_default();
    let mut names = trial.map(|trial| trial_render(plan, trial)).transpose()?.unwrap_or_default();
    names.extend(found_later.iter().cloned());
    let definitions = plan.view.followed(&namespace).reachable_from(&namespace, names);
    let followers = (!definitions.is_empty()).then(|| revision_of_followers(plan.view.hub_namespace(), definitions));
    let followers = followers.transpose()?.map(Arc::new);
    let name = followers.as_ref().map(|revision| revision.name_any());

    // The last digest goes into the new one, so that an Approve meant for the last approval cannot count for this one.
    let mut digest = Digest::new();
    let parts = [&spec.identity.digest, &calendar.definition.name, name.as_deref().unwrap_or_default(), &last_digest];
    let params = plan.releases.iter().flat_map(|release| release.params());
    parts.into_iter().chain(params.flat_map(|it| [&*it.name, &*it.value])).for_each(|part| digest.add(part));
    // In a graph, one stage may be behind several gates, and an Approve meant for one must not count for another.
    if !calendar.definition.graph.is_chain() {
        digest.add(&gate.name);
    }
    let record = ApprovalRecord {
        gate: gate.name.clone(),
        stage: spec.identity.stage.clone(),
        digest: format!("{:.DIGEST_LENGTH$}", digest.finish()),
        run_digest: spec.identity.digest.clone(),
        followers: name,
        found_later,
        ..ApprovalRecord::default()
    };
    Ok((record, followers))
}

fn may_use_followers(plan: &PlanDraft) -> Result<bool, Blocked> {
    // A release that goes back uses the old one's definitions, which cannot change.
    if plan.execution.go_back.as_ref().is_some_and(|go_back| !go_back.followers.is_empty()) {
        return Ok(false);
    }
    let namespace = &plan.calendar.namespace;
    plan.view.followed(namespace).has_any_in(namespace).map_err(followers_unknown)
}

/// Describes the first approved definition that has changed or is gone, if any has.
fn first_changed_definition(plan: &PlanDraft, approved: &ReleaseRevision) -> Result<Option<String>, Blocked> {
    let namespace = &plan.calendar.namespace;
    for definition in &approved.spec.followers {
        match plan.view.followed(namespace).digest(namespace, &definition.id).map_err(followers_unknown)? {
            Some(digest) if digest == definition.digest => {}
            Some(_) => return Ok(Some(format!("{} has changed", definition.id))),
            None => return Ok(Some(format!("{} is gone, or no longer followed", definition.id))),
        }
    }
    Ok(None)
}

fn followers_unknown(cause: DefinitionsUnknown) -> Blocked {
    match cause {
        DefinitionsUnknown::Loading => Blocked::Undetermined,
        DefinitionsUnknown::Unreadable(kind, error) => Reason::Followers.because(format!(
            "an approval covers the followed {kind}s, and the hub cannot list them at present: {error}"
        )),
    }
}
