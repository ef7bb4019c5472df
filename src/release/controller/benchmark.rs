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
use crate::runtime::controller::Controller;
use crate::runtime::object::Version;
use crate::runtime::watch::Change;

const EPOCH: &str = "2020-01-01T00:00:00Z";

/// How long it took to place one release.
pub struct Timing {
    /// The plan that chose the worker.
    pub decision: Duration,
    /// That plan and the one before it, in which the release only joins the workers' queues.
    pub all_plans: Duration,
}

/// Places `releases` one after another on `workers`. Every default plugin has work to do, most workers pass the
/// filters, and all have a `maxConcurrentRuns`.
pub fn time_placements(workers: usize, releases: usize) -> serde_json::Result<Vec<Timing>> {
    let (mut controller, now) = (ReleaseController::new("hub".to_owned(), None), Timestamp::now());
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

    let mut timings = Vec::new();
    for number in 0..releases {
        let spec = json!({"calendar": "it", "params": [{"name": "_placement", "value": "it"}]});
        let mut release: ReleaseEvent = serde_json::from_value(object(&format!("r{number}"), spec))?;
        release.status =
            serde_json::from_value(json!({"sequence": 1, "arrival": number, "firstSeen": EPOCH, "time": EPOCH}))?;
        controller.observe(Input::Releases(Change::Applied(Arc::new(release))), now);
        let (arrived, mut decision) = (Instant::now(), None);
        while let (began, Some(jobs)) = (Instant::now(), controller.decide(now)) {
            let is_placed = jobs.iter().any(|job| matches!(job, Job::CountSchedulingAttempt(SchedulingResult::Placed)));
            decision = decision.or(is_placed.then(|| began.elapsed()));
        }
        timings.extend(decision.map(|decision| Timing { decision, all_plans: arrived.elapsed() }));
    }
    Ok(timings)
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
    #[test]
    fn every_release_of_the_benchmark_is_placed_once() {
        assert_eq!(super::time_placements(50, 20).unwrap().len(), 20);
    }
}
