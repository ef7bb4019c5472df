//! Going back to the oldest retired release of each name, while a standby takes over.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use rustix::process::Signal;

use super::hub_records::list_on_hub;
use super::observations::{StartedRun, SubmittedRelease};
use super::replicas::{Replica, until_leader};
use super::users::Users;
use crate::api::ReleaseEvent;
use crate::bench::error::Result;
use crate::bench::figures::{AtMost, Table};
use crate::bench::setup::Setup;
use crate::bench::testbed::Testbed;

const MAX_NAMES: usize = 10;

/// Adds its rows to the table, and returns the violations.
pub async fn to_retired_releases(
    setup: &Setup,
    testbed: &Testbed,
    replicas: &[Replica],
    users: &Users,
    submitted: &[SubmittedRelease],
    table: &mut Table,
) -> Result<Vec<String>> {
    let retired = list_on_hub::<ReleaseEvent>(testbed).await?.into_iter().filter(ReleaseEvent::is_retired);
    let retired = BTreeMap::from_iter(retired.map(|release| (release.name_any(), release)));
    let mut names = BTreeSet::new();
    let is_the_oldest_deployed = |it: &&SubmittedRelease| {
        let release = retired.get(&it.script.name).filter(|release| it.script.is_merge() && release.is_deployed());
        release.is_some_and(|it| names.insert((it.namespace(), it.spec.calendar.clone(), it.spec.release_name.clone())))
    };
    let (oldest, mut violations) =
        (Vec::from_iter(submitted.iter().filter(is_the_oldest_deployed).take(MAX_NAMES)), Vec::new());
    until_leader(replicas).await?.hub.process.signal(Signal::TERM)?;
    for old in &oldest {
        let name = &old.script.name;
        match users.go_back_to(&old.script).await?.map(|new| [deployed_by(testbed, name), deployed_by(testbed, &new)]) {
            Ok([then, now]) if then == now && !then.is_empty() => {}
            outcome => violations.push(format!("going back to {name} did not deploy what it had: {outcome:?}")),
        }
    }
    table.add("Going back that deployed something else", [Some(violations.len() as f64)], Some(AtMost(0.0)));
    table.add("Retired releases", [Some(retired.len() as f64)], None);
    table.add("  gone back to", [Some(oldest.len() as f64)], None);
    if oldest.is_empty() && setup.is_full_size() {
        violations.push("the hub retired no deployed merge, so going back to one was not tested".to_owned());
    }
    Ok(violations)
}

/// The workers on which the release's stage `deploy` ran, each with the image that it got.
fn deployed_by(testbed: &Testbed, release: &str) -> BTreeSet<(String, String)> {
    let runs = StartedRun::all_on(testbed).into_iter();
    let deploys = runs.filter(|run| run.owner == release && run.stage == "deploy" && !run.is_rollback);
    deploys.map(|run| (run.worker, run.first_param)).collect()
}
