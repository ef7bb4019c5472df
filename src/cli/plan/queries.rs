//! Finding the checks by metrics whose queries would never give an answer.

use super::documents::Document;
use super::problem::Problem;
use super::scenario::Origins;
use crate::api::{PlacementPolicySpec, Verify};
use crate::checks::{Rules, check_query};
use crate::release::calendar_of;
use crate::release::preview::{Forecast, Scenario, UnrenderedQuery};
use crate::runtime::object::{Key, Object};

/// A `verify`, and where the manifests have it.
struct Located<'a> {
    verify: &'a Verify,
    document: &'a Document,
    /// The calendar or the policy.
    owner: Key,
    path: String,
}

/// The hub checks a calendar's `verify` by itself, but a policy's only once a release uses it.
pub fn policy_problems(scenario: &Scenario, origins: &Origins) -> Vec<Problem> {
    let mut problems = Vec::new();
    for Located { verify, document, path, .. } in in_policies(scenario, origins) {
        problems.extend(Rules::new(verify).err().map(|why| document.problem(&path, why)));
        for (index, check) in verify.checks.iter().enumerate() {
            let path = format!("{path}.checks[{index}].query");
            problems.extend(check_query(check).err().map(|why| document.problem(&path, why)));
        }
    }
    problems
}

/// One problem for each release and query that does not render with that release's params.
pub fn render_problems(scenario: &Scenario, forecast: &Forecast, origins: &Origins) -> Vec<Problem> {
    let (of_calendars, of_policies) = (in_calendars(scenario, origins), in_policies(scenario, origins));
    let problem = |UnrenderedQuery { owner, check, why }: &UnrenderedQuery| {
        let calendar = forecast.releases.get(owner).map(|release| calendar_of(release));
        let mut all = of_calendars.iter().filter(|it| Some(&it.owner) == calendar.as_ref()).chain(&of_policies);
        let (at, index) = all.find_map(|it| Some((it, it.verify.checks.iter().position(|other| other == check)?)))?;
        let hint = ". If it is an earlier stage's result, pass --result STAGE.NAME=VALUE";
        let hint = if why.contains("is missing") { hint } else { "" };
        let message = format!("for release {}, check {} cannot be asked: {why}{hint}", owner.name, check.name);
        Some(at.document.problem(&format!("{}.checks[{index}].query", at.path), message))
    };
    forecast.unrendered_queries.iter().filter_map(problem).collect()
}

fn in_calendars<'a>(scenario: &'a Scenario, origins: &Origins<'a>) -> Vec<Located<'a>> {
    let mut found = Vec::new();
    for calendar in &scenario.calendars {
        let document = origins.get(&("ReleaseCalendar".to_owned(), calendar.key())).copied();
        found.extend(calendar.spec.pipelines.iter().enumerate().filter_map(|(index, stage)| {
            let path = format!("spec.pipelines[{index}].verify");
            Some(Located { verify: stage.verify.as_ref()?, document: document?, owner: calendar.key(), path })
        }));
    }
    found
}

fn in_policies<'a>(scenario: &'a Scenario, origins: &Origins<'a>) -> Vec<Located<'a>> {
    let own = scenario.policies.iter().map(|it| ("PlacementPolicy", it.key(), &it.spec));
    let shared = scenario.cluster_policies.iter().map(|it| ("ClusterPlacementPolicy", it.key(), &it.spec.policy));
    let locate = |(kind, owner, spec): (&str, Key, &'a PlacementPolicySpec)| {
        let document = *origins.get(&(kind.to_owned(), owner.clone()))?;
        Some(Located {
            verify: spec.rollout.as_ref()?.verify.as_ref()?,
            document,
            owner,
            path: "spec.rollout.verify".into(),
        })
    };
    own.chain(shared).filter_map(locate).collect()
}
