//! What going back to a release would run, and which gates it would meet.
//!
//! The hub decides this from the old release's revision, which a tenant cannot read. So this is a forecast, from the
//! release's status and the current calendar. `reconcile/going_back/origin.rs` has the rules that it follows.

use super::go_back_target::{Target, completed_runs, last_run_in};
use crate::api::end_reasons::CONDITION_FALSE;
use crate::api::{Environment, GoBackPolicy, ReleaseCalendar, ReleaseEvent};
use crate::release::present::overview::VisibleDefinition;

#[derive(Debug, PartialEq)]
pub struct GoBackPreview {
    pub gates: ExpectedGates,
    /// The environment's stages that would run. Empty if neither the release nor the calendar tells them.
    pub runs: Vec<String>,
    /// Its other stages, each with the reason.
    pub left_out: Vec<(String, &'static str)>,
}

#[derive(Debug, PartialEq)]
pub enum ExpectedGates {
    None,
    /// The release completed there without an approval, and the calendar cannot be read.
    OnlyIfApprovalIsRequired,
    /// What follows the release's name in the reason.
    All(&'static str),
}

impl GoBackPreview {
    pub fn of(target: &Target, environment: &str, calendar: Option<&ReleaseCalendar>) -> Self {
        let (gates, release) = (expected_gates(target, environment, calendar), target.release.as_deref());
        let live = || calendar.into_iter().flat_map(|calendar| &calendar.spec.pipelines);
        let stages: Vec<_> = match release.map(ReleaseEvent::stages).filter(|stages| !stages.is_empty()) {
            Some(listed) => {
                let there = listed.iter().filter(|it| !it.finally && it.environment.as_deref() == Some(environment));
                there.map(|stage| (&stage.name, stage.verify)).collect()
            }
            None => live().filter(|it| it.is_in(environment)).map(|it| (&it.name, it.verify.is_some())).collect(),
        };
        let why_left_out = |name: &str, is_a_check: bool| {
            let sealed = release.and_then(|release| VisibleDefinition::of(release, calendar)?.stage(name));
            let mut defined = live().filter(|stage| stage.name == name).chain(sealed);
            let last = release.and_then(|it| it.execution().pipeline_runs.iter().rfind(|it| it.is_attempt_at(name)));
            match () {
                () if last.is_some_and(|it| it.has_reason(CONDITION_FALSE) && !it.resumed) => {
                    Some("its when was false")
                }
                () if defined.any(|it| it.go_back_policy == Some(GoBackPolicy::Skip)) => Some("goBackPolicy: Skip"),
                () => (is_a_check && !matches!(gates, ExpectedGates::All(_))).then_some("a check by metrics"),
            }
        };
        let (mut runs, mut left_out) = (Vec::new(), Vec::new());
        for (name, is_a_check) in stages {
            match why_left_out(name, is_a_check) {
                Some(why) => left_out.push((name.clone(), why)),
                None => runs.push(name.clone()),
            }
        }
        let is_listed = |name: &String| runs.contains(name) || left_out.iter().any(|(stage, _)| stage == name);
        let added = Vec::from_iter(live().filter(|it| it.is_in(environment) && !is_listed(&it.name)));
        left_out.extend(added.into_iter().map(|stage| (stage.name.clone(), "added since")));
        Self { gates, runs, left_out }
    }
}

fn expected_gates(target: &Target, environment: &str, calendar: Option<&ReleaseCalendar>) -> ExpectedGates {
    let Some(release) = target.release.as_deref().filter(|_| target.is_on_the_hub) else {
        return ExpectedGates::All("is known only from the archive");
    };
    let (runs, last) = (completed_runs(release, environment), last_run_in(release, environment));
    let last = last.map(|run| (&run.revision, run.amendment));
    ExpectedGates::All(match was_approved(release, environment, calendar) {
        _ if release.is_imported() => "was imported",
        _ if runs.is_empty() => "did not complete there, or was rolled back",
        _ if runs.iter().any(|run| Some((&run.revision, run.amendment)) != last) => "was amended while it was there",
        Some(false) => "was never approved for it",
        Some(true) => return ExpectedGates::None,
        None => return ExpectedGates::OnlyIfApprovalIsRequired,
    })
}

/// Whether the release has an approval at every gate that covers the environment now. `None` if that cannot be told.
fn was_approved(release: &ReleaseEvent, environment: &str, calendar: Option<&ReleaseCalendar>) -> Option<bool> {
    let execution = release.execution();
    let has_approval = |gate: &str| execution.approval(gate).is_some_and(|approval| !approval.by.is_empty());
    if execution.goes_back_without_gates() {
        return Some(true);
    }
    let Some(definition) = calendar.and_then(|calendar| VisibleDefinition::of_revision(None, calendar)) else {
        return has_approval(&Environment::gate_name(environment)).then_some(true);
    };
    let (graph, stages) = (definition.graph(), definition.stages.iter().filter(|stage| stage.is_in(environment)));
    let mut gates = stages.flat_map(|stage| definition.gates_covering(&graph, &stage.name, (None, execution)));
    Some(gates.all(|gate| has_approval(&gate)))
}

#[cfg(test)]
mod tests {
    use super::super::examples::{calendar, history, without_releases};
    use super::super::go_back_target::target_by_name;
    use super::*;

    #[test]
    fn only_a_release_that_was_approved_and_completed_there_is_expected_to_pass_the_gates() {
        let calendar = ReleaseCalendar::new("shop", calendar());
        let cases = [
            ("approved eu us~", true, ExpectedGates::None),
            ("approved eu", false, ExpectedGates::None),
            ("eu", true, ExpectedGates::All("was never approved for it")),
            ("eu", false, ExpectedGates::OnlyIfApprovalIsRequired),
            ("approved eu -eu", true, ExpectedGates::All("did not complete there, or was rolled back")),
            ("approved eu us!", true, ExpectedGates::All("did not complete there, or was rolled back")),
            ("import:eu", true, ExpectedGates::All("was imported")),
        ];
        for (text, is_readable, expected) in cases {
            let target = target_by_name(&history(text), "production", "cart-1").unwrap();
            let preview = GoBackPreview::of(&target, "production", is_readable.then_some(&calendar));
            assert_eq!(preview.gates, expected, "{text}");
        }
    }

    #[test]
    fn the_stages_that_are_left_out_are_named_even_for_a_deleted_release() {
        let (calendar, whole) = (ReleaseCalendar::new("shop", calendar()), history("migrate:eu eu; eu"));
        let cases = [
            (&whole, "cart-1", "goBackPolicy: Skip"),
            (&whole, "cart-2", "its when was false"),
            (&without_releases(&whole), "cart-2", "goBackPolicy: Skip"),
        ];
        for (history, name, why) in cases {
            let target = target_by_name(history, "production", name).unwrap();
            let preview = GoBackPreview::of(&target, "production", Some(&calendar));
            assert_eq!((preview.runs, preview.left_out), (vec!["deploy".into()], vec![("migrate".into(), why)]));
        }
    }
}
