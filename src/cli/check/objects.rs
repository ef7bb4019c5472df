//! Checking the objects that the hub serves: workers, calendars, schedules, buckets and freezes.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;

use super::finding::{CheckResult, Verdict, or_passed};
use crate::api::{ReleaseFreeze, WorkerCluster};
use crate::operations::lookup::StaticKind;
use crate::release::overview::format_elapsed;
use crate::runtime::client::{ApiError, Client, Selector};
use crate::runtime::conditions;

/// A ready worker's status is written about once a minute.
const MAX_CONTACT_AGE: SignedDuration = SignedDuration::from_mins(5);

pub async fn list_all<K: StaticKind>(client: &Client) -> Result<Vec<Arc<K>>, ApiError> {
    client.objects::<K>("").pages(Selector::default()).all().await
}

pub async fn check_workers(client: &Client) -> CheckResult {
    let (workers, now) = (list_all::<WorkerCluster>(client).await?, Timestamp::now());
    if workers.is_empty() {
        let fix = "there are none: register one with `yardmaster cluster add CONTEXT`";
        return Ok(vec![(Verdict::Warning, fix.to_owned())]);
    }
    let problems = workers.iter().filter_map(|worker| worst_problem_of(worker, now));
    or_passed(problems.collect(), format!("ready: {}", workers.len()))
}

fn worst_problem_of(worker: &WorkerCluster, now: Timestamp) -> Option<(Verdict, String)> {
    let (name, status) = (worker.name_any(), worker.status.clone().unwrap_or_default());
    let overdue_contact = status.last_contact.as_ref().filter(|time| now.duration_since(time.0) > MAX_CONTACT_AGE);
    if !worker.is_ready() {
        let (state, message) = worker.health_summary();
        Some((Verdict::Failed, format!("{name} is not ready ({state}): {message}")))
    } else if let Some(time) = overdue_contact {
        Some((Verdict::Failed, format!("no hub has reported on {name} for {}", format_elapsed(time.0, now))))
    } else if let Some(forbidden) = conditions::find(&status.conditions, WorkerCluster::NAMESPACE_FORBIDDEN) {
        Some((Verdict::Failed, format!("{name}: {}", forbidden.message)))
    } else if let Some(duplicate) = conditions::find(&status.conditions, WorkerCluster::DUPLICATE) {
        Some((Verdict::Warning, format!("{name}: {}", duplicate.message)))
    } else {
        worker.spec.paused.then(|| (Verdict::Warning, format!("{name} is paused: `yardmaster cluster resume {name}`")))
    }
}

/// Reports objects with a false condition. A tenant's mistake is not a fault of the installation, so a namespaced
/// object gives only a warning.
pub async fn check_conditions<K: StaticKind>(
    client: &Client,
    conditions: impl Fn(&K) -> Option<&Vec<Condition>>,
) -> CheckResult {
    let objects = list_all::<K>(client).await?;
    let problem_of = |object: &Arc<K>| {
        let is_a_fault =
            |it: &&Condition| it.status == "False" && ["Ready", "Archiving", "Notifying"].contains(&&*it.type_);
        let verdict = if object.namespace().is_some() { Verdict::Warning } else { Verdict::Failed };
        Some((verdict, format!("{}: {}", object.key(), conditions(object)?.iter().find(is_a_fault)?.message)))
    };
    let healthy = if objects.is_empty() { "there are none".to_owned() } else { format!("healthy: {}", objects.len()) };
    or_passed(objects.iter().filter_map(problem_of).collect(), healthy)
}

pub async fn check_freezes(client: &Client) -> CheckResult {
    let freezes = list_all::<ReleaseFreeze>(client).await?;
    let active = freezes.iter().filter(|freeze| freeze.spec.is_active_at(Timestamp::now()));
    let describe = |freeze: &Arc<ReleaseFreeze>| {
        let caveat = if freeze.is_acknowledged() { "" } else { ". No hub has acknowledged it yet" };
        (Verdict::Warning, freeze.summary() + caveat)
    };
    or_passed(active.map(describe).collect(), "none is active now".to_owned())
}
