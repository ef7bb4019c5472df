//! The flag `--until`: the stage or the environment that a wait is for.

use std::collections::BTreeSet;

use super::stage_name::{require_stage, stage_names};
use crate::api::{Environment, ReleaseCalendar, ReleaseEvent, StageState};
use crate::cli::error::Error;
use crate::operations::lookup;
use crate::release::overview::{DeploymentHistory, StageView, environments, stages};

/// Fails if the release is known to have no stage or environment that `until` names.
pub fn require_target(until: &str, release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>) -> Result<(), Error> {
    let (Some(names), views) = (stage_names(release, calendar), stages(release, calendar)) else { return Ok(()) };
    let environments =
        Vec::from_iter(environments(release, None, &views, &DeploymentHistory::default()).iter().map(|it| it.name));
    let message = match (Environment::of_gate(until), environments.join(", ")) {
        _ if names.contains(&until) || !targets(until, &views).is_empty() => return Ok(()),
        (None, _) if environments.is_empty() => return require_stage(until, release, calendar),
        (Some(name), _) if environments.is_empty() => format!("no environment is called {name}: the release has none"),
        (Some(name), known) => {
            let hint = lookup::suggestion(until, environments.iter().map(|it| Environment::gate_name(it)));
            format!("no environment is called {name}, only {known}{hint}")
        }
        (None, known) => format!(
            "no stage or environment is called {until}, only the stages {} and the environments {known}{}",
            names.join(", "),
            lookup::suggestion(until, names.iter().chain(&environments))
        ),
    };
    Err(message.into())
}

/// The stage that `until` names, or else the stages of that environment, without its `finally` stages.
pub fn targets<'v, 'a>(until: &str, stages: &'v [StageView<'a>]) -> Vec<&'v StageView<'a>> {
    if let Some(stage) = stages.iter().find(|stage| stage.name == until) {
        return vec![stage];
    }
    let environment = Environment::of_gate(until).unwrap_or(until);
    stages.iter().filter(|stage| stage.environment == Some(environment) && !stage.is_finally).collect()
}

/// Whether the release is on its way to the `targets`, and gets there without the stage `blocked`.
pub fn goes_on_without(blocked: &str, targets: &[&StageView], stages: &[StageView]) -> bool {
    let (mut needed, mut pending) = (BTreeSet::new(), targets.to_vec());
    while let Some(stage) = pending.pop() {
        if needed.insert(stage.name) {
            pending.extend(stages.iter().filter(|other| waits_for(stage, other, stages)));
        }
    }
    let is_under_way = |stage: &StageView| matches!(stage.state, StageState::Running | StageState::Waiting);
    !needed.contains(blocked) && stages.iter().any(|stage| needed.contains(stage.name) && is_under_way(stage))
}

/// A stage in an environment also waits for whatever the others there need from outside.
fn waits_for(stage: &StageView, other: &StageView, stages: &[StageView]) -> bool {
    let is_outside = stage.environment.is_some() && other.environment != stage.environment;
    let is_needed_there =
        || stages.iter().any(|it| it.environment == stage.environment && it.needs.contains(&other.name));
    stage.is_finally && !other.is_finally || stage.needs.contains(&other.name) || is_outside && is_needed_there()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::overview::examples::release;

    #[test]
    fn a_name_means_the_stage_before_the_environment_and_an_unknown_one_gets_a_suggestion() {
        let release = release("build staging@staging check@staging deploy@production !clean@staging");
        let cases = [
            ("staging", Ok("staging")),
            ("environment/staging", Ok("staging check")),
            ("production", Ok("deploy")),
            ("clean", Ok("clean")),
            ("prodution", Err("and the environments staging, production; did you mean production?")),
            ("biuld", Err("did you mean build?")),
            ("environment/stagng", Err("only staging, production; did you mean environment/staging?")),
        ];
        for (until, expected) in cases {
            let found = Vec::from_iter(targets(until, &stages(&release, None)).iter().map(|it| it.name)).join(" ");
            match (require_target(until, &release, None), expected) {
                (Ok(()), Ok(names)) => assert_eq!(found, names),
                (Err(error), Err(part)) => assert!(error.to_string().ends_with(part), "{error}"),
                (checked, _) => panic!("{until}: {checked:?}"),
            }
        }
    }
}
