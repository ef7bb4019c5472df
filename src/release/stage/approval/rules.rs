//! Which stages need approval, which stages an approval covers, and whose approval counts.

use std::cell::Cell;
use std::collections::BTreeSet;

use jiff::SignedDuration;
use kube::ResourceExt;

use crate::api::end_reasons::CONDITION_FALSE;
use crate::api::{
    ApprovalPolicy, ApprovalRequirement, Environment, ExecutionStatus, Reason, ReleaseEvent, Stage, as_count,
};
use crate::calendar::Offset;
use crate::release::model::wait::{Because, Gate};
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;

/// A stage or an environment that needs approval. Its rules are the stricter of the sealed ones and those in the
/// current calendar.
#[derive(Clone, Debug)]
pub struct ApprovalGate {
    /// The gate's name in `status.approvals`: the stage's, or [`Environment::gate_name`].
    pub name: String,
    /// `None` without an `approvalPolicy`: one approval is then enough, from anyone who may approve.
    pub policy: Option<ApproverRules>,
    /// False if the gate was added to the calendar after the owner was sealed.
    pub is_sealed: bool,
}

/// An `approvalPolicy`, parsed.
#[derive(Clone, Copy, Debug)]
pub struct ApproverRules {
    pub count: usize,
    allows_authors: bool,
    pub timeout: Option<SignedDuration>,
}

/// The fields `approval` and `approvalPolicy` of a stage or an environment.
type WrittenRules<'r> = (ApprovalRequirement, &'r Option<ApprovalPolicy>);

impl ApprovalGate {
    /// The gates that cover `stage`, among those that `apply`. See [`StageGraph::gates_covering`].
    pub fn covering(calendar: Calendar, stage: &str, apply: impl Fn(&Self) -> bool) -> Vec<Self> {
        calendar.definition.graph.gates_covering(
            stage,
            |name| Self::of_stage(calendar, name).filter(&apply),
            |name| Self::of_environment(calendar, name).filter(&apply),
        )
    }

    /// The gates that cover any of the environment's stages, except those whose stages `execution` has ruled out.
    pub fn covering_environment(calendar: Calendar, environment: &str, execution: &ExecutionStatus) -> Vec<Self> {
        let covering = |stage: &Stage| Self::covering(calendar, &stage.name, |gate| !gate.was_ruled_out(execution));
        calendar.spec.stages_in(environment).flat_map(covering).collect()
    }

    /// One gate for the environment that is as strict as each of `gates`. `None` if there are none.
    pub fn in_place_of(gates: Vec<Self>, environment: &str) -> Option<Self> {
        let policy = gates.iter().filter_map(|gate| gate.policy).reduce(ApproverRules::stricter);
        (!gates.is_empty()).then(|| Self { name: Environment::gate_name(environment), policy, is_sealed: true })
    }

    /// The gates of all stages and environments.
    pub fn all(calendar: Calendar) -> impl Iterator<Item = Self> {
        let stages = calendar.spec.pipelines.iter().filter_map(move |it| Self::of_stage(calendar, &it.name));
        stages.chain(calendar.spec.environments.iter().filter_map(move |it| Self::of_environment(calendar, &it.name)))
    }

    /// `None` if the stage is not an approval gate.
    pub fn of_stage(calendar: Calendar, stage: &str) -> Option<Self> {
        let gate = Self::as_written_on_stage(calendar, stage)?;
        Some(gate.at_least_as_strict_as_before(calendar, [stage]))
    }

    /// `None` if the environment needs no approval.
    pub fn of_environment(calendar: Calendar, environment: &str) -> Option<Self> {
        let gate = Self::as_written_on_environment(calendar, environment)?;
        Some(
            gate.at_least_as_strict_as_before(
                calendar,
                calendar.spec.stages_in(environment).map(|it| it.name.as_str()),
            ),
        )
    }

    fn as_written_on_stage(calendar: Calendar, name: &str) -> Option<Self> {
        let live = calendar.live().ok().and_then(|live| live.pipelines.iter().find(|it| it.name == name));
        let [sealed, live] =
            [calendar.spec.stage(name), live].map(|it| it.map(|it| (it.approval, &it.approval_policy)));
        let added = calendar.environment_added_at(name).map(|it| (it.approval, &it.approval_policy));
        Self::stricter_of(name.to_owned(), sealed, [live, added])
    }

    fn as_written_on_environment(calendar: Calendar, name: &str) -> Option<Self> {
        let live = calendar.live().ok().and_then(|live| live.environment(name));
        let [sealed, live] =
            [calendar.spec.environment(name), live].map(|it| it.map(|it| (it.approval, &it.approval_policy)));
        Self::stricter_of(Environment::gate_name(name), sealed, [live])
    }

    fn stricter_of<'r>(
        name: String,
        sealed: Option<WrittenRules<'r>>,
        current: impl IntoIterator<Item = Option<WrittenRules<'r>>>,
    ) -> Option<Self> {
        let is_required = |(approval, _): &WrittenRules| *approval == ApprovalRequirement::Required;
        let required = Vec::from_iter(current.into_iter().chain([sealed]).flatten().filter(is_required));
        let policies = required.iter().filter_map(|(_, policy)| policy.as_ref()).map(ApproverRules::from);
        let (policy, is_sealed) = (policies.reduce(ApproverRules::stricter), sealed.as_ref().is_some_and(is_required));
        (!required.is_empty()).then_some(Self { name, policy, is_sealed })
    }

    /// A gate that was added after the seal takes over its `stages` from the gates before it, so it must be at least as
    /// strict as those, back to the sealed ones.
    fn at_least_as_strict_as_before<'s>(self, calendar: Calendar, stages: impl IntoIterator<Item = &'s str>) -> Self {
        let policy = Cell::new(self.policy);
        let take_over = |gate: Self| {
            policy.set(policy.get().into_iter().chain(gate.policy).reduce(ApproverRules::stricter));
            gate.is_sealed.then_some(())
        };
        for stage in stages.into_iter().filter(|_| !self.is_sealed) {
            calendar.definition.graph.gates_covering(
                stage,
                |name| Self::as_written_on_stage(calendar, name).and_then(take_over),
                |name| Self::as_written_on_environment(calendar, name).and_then(take_over),
            );
        }
        Self { policy: policy.get(), ..self }
    }

    /// Whether the gate's stage was skipped for its `when`. It is then no gate for this release.
    pub fn was_ruled_out(&self, execution: &ExecutionStatus) -> bool {
        execution
            .finished_stage_records(&self.name)
            .is_some_and(|records| records.iter().all(|it| it.has_reason(CONDITION_FALSE)))
    }

    /// Such as `stage deploy` or `environment production`.
    pub fn title(&self) -> String {
        Environment::of_gate(&self.name)
            .map_or_else(|| format!("stage {}", self.name), |name| format!("environment {name}"))
    }

    /// How many different approvers the gate needs.
    pub fn count(&self) -> usize {
        self.policy.map_or(1, |policy| policy.count)
    }

    /// Why an approval by the user `name` would not count for a stage that runs for `releases`. `None` if it counts.
    pub fn why_not_counted(&self, view: &View, releases: &[&ReleaseEvent], name: &str) -> Option<String> {
        let policy = self.policy?;
        if !view.is_a_person(name) {
            return Some(format!("{} needs approval by people, and {name} is not a person", self.title()));
        }
        let authored = releases.iter().find(|release| policy.bars_as_author(release, name))?;
        Some(format!("{name} is an author of release {}, so somebody else must approve it", authored.name_any()))
    }

    /// The users among `names` whose approvals count.
    pub fn approvers(&self, view: &View, releases: &[&ReleaseEvent], names: &[String]) -> BTreeSet<String> {
        names.iter().filter(|name| self.why_not_counted(view, releases, name).is_none()).cloned().collect()
    }
}

impl From<&ApprovalPolicy> for ApproverRules {
    /// The calendar's timetable has already validated the timeout.
    fn from(policy: &ApprovalPolicy) -> Self {
        let timeout = policy.timeout.as_deref().and_then(|text| Offset::duration(text).ok());
        Self { count: as_count(policy.count).max(1), allows_authors: policy.allow_author, timeout }
    }
}

impl ApproverRules {
    /// Whether the user's approval does not count, because the user is an author of the release.
    pub fn bars_as_author(self, release: &ReleaseEvent, user: &str) -> bool {
        !self.allows_authors && release.authors().any(|author| author == user)
    }

    fn stricter(self, other: Self) -> Self {
        Self {
            count: self.count.max(other.count),
            allows_authors: self.allows_authors && other.allows_authors,
            timeout: self.timeout.into_iter().chain(other.timeout).min(),
        }
    }
}

/// Under an `approvalPolicy`, each release must name a person as its creator or author. Otherwise the hub could not
/// keep authors from approving their own release.
pub fn check_authors_known(view: &View, releases: &[&ReleaseEvent], gate: &ApprovalGate) -> Gate {
    let is_anonymous = |release: &ReleaseEvent| release.spec.requested_by.is_none() && release.spec.authors.is_empty();
    let names_a_person = |release: &ReleaseEvent| match release.is_recreated() {
        // Nobody has verified the names in a re-created release's spec.
        true => release.amendments().iter().any(|amendment| view.is_a_person(&amendment.by)),
        // An Amend names its own author, but not whoever created the release.
        false if is_anonymous(release) => false,
        false => release.authors().any(|name| view.is_a_person(name)),
    };
    let lacks_an_author = |release: &&&ReleaseEvent| !release.phase().is_finished() && !names_a_person(release);
    let Some(release) = releases.iter().find(lacks_an_author).filter(|_| gate.policy.is_some()) else { return Ok(()) };
    let fix = match release.is_recreated() {
        true => "it was restored, so a person must amend it",
        false => "add one to its spec.authors, or create it with --author",
    };
    Err(Reason::NoAuthor.because(format!(
        "{} has an approvalPolicy, and release {} names no person as its creator or author: {fix}",
        gate.title(),
        release.name_any()
    )))
}
