//! Where a release stands with each of its environments.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::definition::VisibleDefinition;
use super::deployment_history::DeploymentHistory;
use super::stages::StageView;
use crate::api::{ReleaseEvent, RunStatus, StageState, Waiting};

pub struct EnvironmentView<'a> {
    pub name: &'a str,
    pub standing: Standing<'a>,
    /// When the release first entered.
    pub entered: Option<Timestamp>,
    /// What a Rollback could still undo there. `None` if there has been nothing to undo.
    pub rollback: Option<String>,
}

/// Users see the names of the variants.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Standing<'a> {
    #[strum(to_string = "Not entered")]
    NotEntered,
    /// The release waits to enter.
    Waiting(&'a Waiting),
    Inside,
    /// The release has been there, and no newer one has since.
    Newest,
    /// The newer release of this name has entered.
    Overtaken(&'a str),
    /// All of its stages there were skipped.
    Skipped,
    /// The release records what was there before.
    Imported,
}

impl EnvironmentView<'_> {
    /// What the name of the standing leaves out.
    pub fn detail(&self) -> Option<String> {
        match self.standing {
            Standing::Waiting(wait) => Some(wait.reason.clone()),
            Standing::Overtaken(newer) if self.entered.is_some() => Some(format!("{newer} has entered since")),
            Standing::Overtaken(newer) => Some(format!("{newer} entered first")),
            Standing::NotEntered | Standing::Inside | Standing::Newest | Standing::Skipped | Standing::Imported => None,
        }
    }
}

/// The environments of the release's `stages`, in their order.
pub fn environments<'a>(
    release: &'a ReleaseEvent,
    definition: Option<VisibleDefinition>,
    stages: &[StageView<'a>],
    history: &DeploymentHistory,
) -> Vec<EnvironmentView<'a>> {
    let view = |name: &'a str| {
        let own = Vec::from_iter(stages.iter().filter(|it| it.environment == Some(name) && !it.is_finally));
        let entered = release.execution().environment(name).and_then(|it| Some(it.entered.as_ref()?.0));
        let rollback = possible_rollback(release, definition, name, &own, history);
        EnvironmentView { name, standing: standing(release, name, &own), entered, rollback }
    };
    let mut seen = BTreeSet::new();
    stages.iter().filter_map(|stage| stage.environment).filter(|name| seen.insert(*name)).map(view).collect()
}

fn standing<'a>(release: &'a ReleaseEvent, name: &str, stages: &[&StageView<'a>]) -> Standing<'a> {
    let execution = release.execution();
    let wait = stages.iter().filter(|stage| stage.state == StageState::Waiting).find_map(|stage| stage.waiting);
    match (execution.overtaker_in(name), wait) {
        _ if execution.is_inside(name) => Standing::Inside,
        _ if stages.iter().flat_map(|stage| &stage.records).any(|it| it.is_imported()) => Standing::Imported,
        (Some(newer), _) => Standing::Overtaken(newer),
        (None, Some(wait)) => Standing::Waiting(wait),
        _ if execution.has_entered(name) => Standing::Newest,
        _ if !stages.is_empty() && stages.iter().all(|stage| stage.state == StageState::Skipped) => Standing::Skipped,
        _ => Standing::NotEntered,
    }
}

fn possible_rollback(
    release: &ReleaseEvent,
    definition: Option<VisibleDefinition>,
    name: &str,
    stages: &[&StageView],
    history: &DeploymentHistory,
) -> Option<String> {
    let has_a_rollback =
        |stage: &str| definition.is_none_or(|it| it.stage(stage).is_some_and(|it| it.rollback_name().is_some()));
    let left = stages.iter().filter(|stage| has_a_rollback(stage.name) && !workers_to_undo(stage).is_empty());
    let left = Vec::from_iter(left);
    let is_unpinned = release.execution().go_back.as_ref().is_some_and(|go_back| go_back.unpinned);
    if left.is_empty() {
        return None;
    } else if is_unpinned || release.execution().overtaker_in(name).or(release.overtaken_by()).is_some() {
        return Some("no longer possible".to_owned());
    }
    let has_previous = |stage: &StageView| {
        workers_to_undo(stage).iter().any(|worker| history.has_previous(release, stage.name, worker))
    };
    let when = if release.phase().is_finished() { "" } else { ", once the release has ended" };
    let Some(definition) = definition else {
        let is_certain = left.iter().all(|stage| has_previous(stage));
        let unless = if is_certain { "" } else { " (a rollbackRef only if an earlier release has deployed there)" };
        return Some(format!("possible for any stage that has one{unless}{when}"));
    };
    // A `rollbackRef` puts back what was there. A template may do without that.
    let needs_previous = |stage: &str| definition.stage(stage).is_some_and(|it| it.rollback_ref.is_some());
    let names = left.iter().filter_map(|stage| match !needs_previous(stage.name) || has_previous(stage) {
        true => Some(stage.name.to_owned()),
        false if history.is_complete => None,
        false => Some(format!("{} (if an earlier release has deployed there)", stage.name)),
    });
    Some(match Vec::from_iter(names).join(", ") {
        names if names.is_empty() => "not possible: no earlier release has deployed there".to_owned(),
        names => format!("possible for {names}{when}"),
    })
}

/// The workers on which the stage has run, and has not been rolled back since.
fn workers_to_undo<'a>(stage: &'a StageView) -> BTreeSet<&'a String> {
    let mut workers = BTreeSet::new();
    for record in stage.records.iter().filter(|record| record.may_have_run()) {
        if !record.is_rollback() {
            workers.insert(&record.cluster);
        } else if record.status == RunStatus::Completed {
            workers.remove(&record.cluster);
        }
    }
    workers
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::super::examples::{calendar, release};
    use super::super::stages::stages;
    use super::*;
    use crate::release::model::completed_runs::CompletedRuns;
    use crate::release::model::deployments::updated_record;

    #[test]
    fn a_release_can_be_rolled_back_only_where_it_ran_and_is_still_the_newest() {
        let time = Timestamp::UNIX_EPOCH;
        let cases = [
            ("a@prod", json!({}), "Not entered"),
            ("a@prod=Skipped", json!({}), "Skipped"),
            ("a@prod=Waiting/WindowClosed", json!({"state": "Ready"}), "Waiting; WindowClosed"),
            (
                "a@prod=Running",
                json!({"state": "Inside", "entered": time}),
                "Inside; possible for a, once the release has ended",
            ),
            ("Superseded: a@prod=Completed", json!({"entered": time}), "Newest; possible for a"),
            ("Superseded: a@prod", json!({"overtakenBy": "v9"}), "Overtaken; v9 entered first"),
            (
                "Completed: a@prod=Completed",
                json!({"entered": time, "overtakenBy": "v9"}),
                "Overtaken; v9 has entered since; no longer possible",
            ),
        ];
        for (text, mut environment, expected) in cases {
            let (mut release, calendar) = (release(text), calendar("a@prod"));
            environment["name"] = json!("prod");
            release.status.as_mut().unwrap().execution.environments.push(serde_json::from_value(environment).unwrap());
            let definition = VisibleDefinition::of(&release, Some(&calendar));
            let view =
                environments(&release, definition, &stages(&release, Some(&calendar)), &DeploymentHistory::default())
                    .remove(0);
            let parts = [Some(view.standing.to_string()), view.detail(), view.rollback];
            assert_eq!(Vec::from_iter(parts.into_iter().flatten()).join("; "), expected, "{text}");
        }
    }

    #[test]
    fn a_rollback_ref_is_possible_only_where_an_earlier_release_has_deployed() {
        let deployed = |key: &str, name: &str, cluster: &str| {
            let mut release = release("Completed: a@prod=Completed");
            let status = release.status.as_mut().unwrap();
            (status.key, status.release_name) = (key.to_owned(), name.to_owned());
            status.execution.pipeline_runs[0].cluster = cluster.to_owned();
            Arc::new(release)
        };
        let (own, earlier) = (deployed("v2", "cart", "eu"), deployed("v1", "cart", "eu"));
        let (on_another_worker, of_another_name) = (deployed("v1", "cart", "us"), deployed("v1", "web", "eu"));
        let mut calendar = calendar("a@prod");
        calendar.spec.pipelines[0].rollback = None;
        calendar.spec.pipelines[0].rollback_ref = serde_json::from_value(json!({"name": "a"})).unwrap();

        let refused = "not possible: no earlier release has deployed there";
        // The release in the record, the other release on the hub, and whether both could be read.
        let cases = [
            (Some(&own), None, true, refused),
            (None, Some(&on_another_worker), true, refused),
            (None, Some(&of_another_name), true, refused),
            (Some(&earlier), None, true, "possible for a"),
            (None, Some(&earlier), false, "possible for a"),
            (None, None, false, "possible for a (if an earlier release has deployed there)"),
        ];
        for (recorded, other, is_complete, expected) in cases {
            let mut history = DeploymentHistory::default().with_releases(&own, other.into_iter().chain([&own]));
            history.record =
                recorded.map(|it| Arc::new(updated_record(None, &CompletedRuns::own(it), |_| false).unwrap()));
            history.is_complete = is_complete;
            let definition = VisibleDefinition::of(&own, Some(&calendar));
            let view = environments(&own, definition, &stages(&own, Some(&calendar)), &history).remove(0);
            assert_eq!(view.rollback.as_deref(), Some(expected));
        }
    }
}
