//! Timing placement decisions in the real controller, without any server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::input::Input;
use super::job::Job;
use super::state_machine::ReleaseController;
use crate::api::ReleaseEvent;
use crate::fleet::{ClusterChange, ClusterEvent, Health};
use crate::release::effects::output::SchedulingResult;
use crate::release::model::writes::{Write, Written};
use crate::runtime::controller::Controller;
use crate::runtime::object::{Object, Version};
use crate::runtime::watch::Change;

const EPOCH: &str = "2020-01-01T00:00:00Z";

/// How long it took to place one release.
pub struct Timing {
    /// The plan that chose the worker.
    pub decision: Duration,
    /// That plan and the one before it, in which the release only joins the workers' queues.
    pub all_plans: Duration,
}

/// Places `releases` one after another on `workers`. Their statuses are stored at once, and their runs stay on their way.
pub fn time_placements(workers: usize, releases: usize) -> serde_json::Result<Vec<Timing>> {
    let now = Timestamp::now();
    let (mut controller, mut timings) = (controller_with(workers, now)?, Vec::new());
    for number in 0..releases {
        controller.observe(new_release(number)?, now);
        let (arrived, mut decision, mut all_jobs) = (Instant::now(), None, Vec::new());
        while let (began, Some(jobs)) = (Instant::now(), controller.decide(now)) {
            let is_placed = jobs.iter().any(|job| matches!(job, Job::CountSchedulingAttempt(SchedulingResult::Placed)));
            decision = decision.or(is_placed.then(|| began.elapsed()));
            all_jobs.extend(jobs);
        }
        timings.extend(decision.map(|decision| Timing { decision, all_plans: arrived.elapsed() }));
        while let Some(job) = all_jobs.pop() {
            stored_status(job).into_iter().for_each(|reply| drop(controller.observe(reply, now)));
            all_jobs.extend(std::iter::from_fn(|| controller.decide(now)).flatten());
        }
    }
    Ok(timings)
}

/// Every default plugin has work to do, most workers pass the filters, and all have a `maxConcurrentRuns`.
fn controller_with(workers: usize, now: Timestamp) -> serde_json::Result<ReleaseController> {
    let mut controller = ReleaseController::new("hub".to_owned(), None);
    let calendar = json!({"pipelines": [{"name": "build", "pipelineRef": {"name": "build"}}]});
    let policy = json!({
        "clusterSelector": {"tier": "build"},
        "clusterAffinity": [{"matchExpressions": [{"key": "zone", "operator": "Gt", "values": ["0"]}]}],
        "preferredAffinity": [
            {"weight": 10, "matchExpressions": [{"key": "zone", "operator": "In", "values": ["1", "2"]}]},
        ],
        "resourceRequest": {"cpu": "2", "memory": "4Gi"},
    });
    let inputs = [
        Input::Calendars(listed([object("it", calendar)])?),
        Input::Policies(listed([object("it", policy)])?),
        Input::Clusters(listed((0..workers).map(worker))?),
        Input::Releases(listed([])?),
        Input::Groups(listed([])?),
        Input::Actions(listed([])?),
        Input::Freezes(listed([])?),
        Input::Namespaces(listed([])?),
        Input::ClusterPolicies(listed([])?),
        Input::Profiles(listed([])?),
        Input::Webhooks(listed([])?),
    ];
    let ready = (0..workers).map(|number| {
        Input::Fleet(ClusterEvent { cluster: name(number), change: ClusterChange::Health(Health::Ready) })
    });
    inputs.into_iter().chain(Input::empty_lists()).chain(ready).for_each(|input| drop(controller.observe(input, now)));
    Ok(controller)
}

fn new_release(number: usize) -> serde_json::Result<Input> {
    let spec = json!({"calendar": "it", "params": [{"name": "_placement", "value": "it"}]});
    let mut release: ReleaseEvent = serde_json::from_value(object(&format!("r{number}"), spec))?;
    release.status =
        serde_json::from_value(json!({"sequence": 1, "arrival": number, "firstSeen": EPOCH, "time": EPOCH}))?;
    Ok(Input::Releases(Change::Applied(Arc::new(release))))
}

/// The API server's reply, if the job writes a release's status.
fn stored_status(job: Job) -> Option<Input> {
    let Job::Write(key, Write::Release(seen, status), _) = job else { return None };
    let mut release = ReleaseEvent { status: Some(*status), ..(*seen).clone() };
    release.metadata.resource_version = Some((seen.version().0 + 1).to_string());
    Some(Input::Done(key, Ok(Written::Release(Arc::new(release)))))
}

fn name(number: usize) -> String {
    format!("worker-{number}")
}

fn worker(number: usize) -> Value {
    let taints = (number % 20 == 7).then(|| json!({"key": "drain", "effect": "NoSchedule"}));
    let free = json!({"cpu": (number % 61 + 3).to_string(), "memory": format!("{}Gi", number % 251 + 5)});
    json!({
        "metadata": {
            "name": name(number), "resourceVersion": "1",
            "labels": {"tier": "build", "zone": (number % 30).to_string()},
        },
        "spec": {"secretRef": {"name": "s"}, "maxConcurrentRuns": 20, "taints": Vec::from_iter(taints)},
        "status": {"resources": {"allocatable": {"cpu": "64", "memory": "256Gi"}, "free": free}},
    })
}

fn object(name: &str, spec: Value) -> Value {
    json!({"metadata": {"namespace": "team", "name": name, "uid": name, "resourceVersion": "1"}, "spec": spec})
}

fn listed<T: DeserializeOwned>(objects: impl IntoIterator<Item = Value>) -> serde_json::Result<Change<T>> {
    let objects = objects.into_iter().map(|object| serde_json::from_value(object).map(Arc::new));
    Ok(Change::Listed(objects.collect::<Result<_, _>>()?, Version(1)))
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, VecDeque};

    use super::*;

    #[test]
    fn every_release_of_the_benchmark_is_placed_once() {
        assert_eq!(time_placements(100, 300).unwrap().len(), 300);
    }

    #[test]
    fn placed_releases_that_wait_for_a_slow_api_server_come_to_rest_and_are_all_stored() {
        const RELEASES: usize = 100;
        let now = Timestamp::now();
        let (mut controller, mut plans) = (controller_with(100, now).unwrap(), 0);
        let mut settle_after = |input| {
            controller.observe(input, now);
            let decisions = std::iter::from_fn(|| controller.decide(now)).inspect(|_| {
                plans += 1;
                assert!(plans < 30 * RELEASES, "the releases keep waking each other");
            });
            Vec::from_iter(decisions.flatten())
        };
        let mut unanswered = VecDeque::new();
        (0..RELEASES).for_each(|number| unanswered.extend(settle_after(new_release(number).unwrap())));

        let mut placed = BTreeSet::new();
        while let Some(job) = unanswered.pop_front() {
            if let Job::Write(key, Write::Release(_, status), _) = &job {
                placed.extend(status.execution.placement("build").map(|_| key.clone()));
            }
            unanswered.extend(stored_status(job).into_iter().flat_map(&mut settle_after));
        }
        assert_eq!(placed.len(), RELEASES);
    }
}
