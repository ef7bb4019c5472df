//! In a graph, a stage needs an approval at the nearest gate on each path to it, and at its environment's gate.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::release::tests::simulation::check::approval_log::Approval;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::definitions::{
    amendments, authors, definition_at, is_a_person, params, revision_content,
};
use crate::release::tests::simulation::check::query::{conditions, environments, graph};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

/// A release with the calendar, both as a hub knew them.
pub struct Gates<'a> {
    facts: &'a Facts,
    release: &'a Value,
    sealed: &'a Value,
    live: &'a Value,
}

/// An approval gate: a stage or an environment.
struct Gate<'a> {
    /// Its name in `status.approvals`.
    name: String,
    sealed: &'a Value,
    live: &'a Value,
    /// Whether the release is only now passing the gate, so that the live calendar's rules apply too.
    is_being_passed: bool,
}

impl<'a> Gates<'a> {
    pub fn new(facts: &'a Facts, release: &'a Value, live: &'a Value) -> Self {
        Self {
            facts,
            release,
            sealed: Some(definition_at(release.text("status.revision"), &facts.truth))
                .filter(|_| release.has("status.revision"))
                .unwrap_or(live),
            live,
        }
    }

    pub fn check_start(&self, stage: &str, coverage: &mut Coverage) -> CheckResult {
        let mut gates = Vec::new();
        self.collect_gates(stage, stage, &mut gates);
        let names: BTreeSet<_> = gates.iter().map(|gate| &gate.name).collect();
        coverage.record_if(names.len() > 1, "start:twoGates");
        gates.iter().try_for_each(|gate| self.check_is_approved(gate, stage, coverage))
    }

    pub fn check_entry(&self, environment: &str, coverage: &mut Coverage) -> CheckResult {
        let is_first = !environments::has_entered(self.release, environment);
        let Some(gate) = self.gate("environments", environment, is_first) else { return Ok(()) };
        coverage.record(if gate.sealed["approval"] == "Required" { "entry:approved" } else { "entry:addedGate" });
        self.check_is_approved(&gate, "", coverage)
    }

    /// Walks back from `stage` to the nearest gate on each path. A gated environment hides the gates before it.
    fn collect_gates(&self, stage: &str, starting: &str, gates: &mut Vec<Gate<'a>>) {
        let environment_of =
            |stage: &str| self.sealed.named("pipelines", stage).map_or("", |it| it.text("environment"));
        let environment = environment_of(stage);
        // A release that goes back past an environment, or skips all its stages, is still asked at its gate.
        let was_asked = || self.approvals_at(&format!("environment/{environment}")).next().is_some();
        let applies = environments::has_entered(self.release, environment) || was_asked();
        let of_environment = self.gate("environments", environment, false).filter(|_| applies);
        let hides_earlier = of_environment.is_some();
        gates.extend(of_environment);
        let is_skipped = conditions::was_skipped_by_condition(self.release, stage);
        match self.gate("pipelines", stage, stage == starting).filter(|_| !is_skipped) {
            Some(gate) => gates.push(gate),
            None => graph::needs(self.sealed, stage)
                .into_iter()
                .filter(|need| !hides_earlier || environment_of(need) == environment)
                .for_each(|need| self.collect_gates(need, starting, gates)),
        }
    }

    /// A gate that only the live calendar has counts unless the release had passed it before.
    fn gate(&self, list: &str, name: &str, is_being_passed: bool) -> Option<Gate<'a>> {
        let (sealed, live) = (self.sealed.named(list, name)?, self.live.named(list, name).unwrap_or(&Value::Null));
        let added = environments::added_at(name, self.sealed, self.live).filter(|_| live["approval"] != "Required");
        let live = added.unwrap_or(live);
        let name = if list == "environments" { format!("environment/{name}") } else { name.to_owned() };
        let has_asked = is_being_passed || self.approvals_at(&name).next().is_some();
        let is_a_gate = sealed["approval"] == "Required" || (live["approval"] == "Required" && has_asked);
        is_a_gate.then_some(Gate { name, sealed, live, is_being_passed })
    }

    fn approvals_at(&self, gate: &str) -> impl Iterator<Item = &'a Approval> {
        let given = self.facts.approvals.given.iter();
        given.filter(move |approval| approval.gate == gate && approval.amendments.contains_key(self.release.uid()))
    }

    /// Whether the approval is for what the release would now run, with no Amend or rollback since.
    fn is_valid(&self, approval: &Approval) -> bool {
        let (Facts { approvals, truth, .. }, release) = (self.facts, self.release);
        let (shown, mut rollbacks) =
            (&approvals.shown[&approval.digest], approvals.rollbacks.get(release.uid()).into_iter().flatten());
        shown.content == revision_content(release.text("status.revision"), truth)
            && shown.params[release.name()] == params(release, truth)
            && approval.amendments[release.uid()] >= amendments(release, truth).count()
            && !rollbacks.any(|version| (approval.version..=release.version()).contains(version))
    }

    fn check_is_approved(&self, gate: &Gate, stage: &str, coverage: &mut Coverage) -> CheckResult {
        let valid: Vec<_> = self.approvals_at(&gate.name).filter(|approval| self.is_valid(approval)).collect();
        ensure!(!valid.is_empty(), "it went on with no valid approval at the gate {}", gate.name);
        let rules = [Some(gate.sealed), gate.is_being_passed.then_some(gate.live)];
        let policies: Vec<_> = rules.into_iter().flatten().filter_map(|rule| rule.get("approvalPolicy")).collect();
        let allows_authors = !gate.is_being_passed || policies.iter().all(|policy| policy.flag("allowAuthor"));
        let is_an_author = |user: &str| authors(self.release, &self.facts.truth).any(|author| author == user);
        let counts = |by: &&String| policies.is_empty() || is_a_person(by) && (allows_authors || !is_an_author(by));
        let approvers = |digest: &str| {
            let people = valid.iter().filter(|it| it.digest == digest).map(|it| &it.by).filter(counts);
            people.collect::<BTreeSet<_>>().len() as i64
        };
        let needed = policies.iter().map(|policy| policy.number("count")).max().unwrap_or(1);
        ensure!(valid.iter().any(|it| approvers(&it.digest) >= needed), "too few people had approved {}", gate.name);
        coverage.record_if(needed > 1 && stage.is_empty(), "entry:approvedByTwo");
        let is_beside = |approval: &&Approval| {
            !stage.is_empty() && approval.stage != stage && !graph::is_ancestor(self.sealed, &approval.stage, stage)
        };
        coverage.record_if(valid.iter().any(is_beside), "start:approvedAtASibling");
        Ok(())
    }
}
