//! The text that `cluster list` and `cluster describe` print.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::{ReleaseEvent, Resources, WorkerCluster, quantity};
use crate::cli::colour::{Cell, Tone};
use crate::cli::output::{labelled_values, section, table};
use crate::release::overview::{attempt_duration, attempt_title, format_elapsed};
use crate::runtime::object::Object;

pub fn list(workers: &[Arc<WorkerCluster>]) -> String {
    let row = |worker: &Arc<WorkerCluster>| {
        let version = worker.status.as_ref().and_then(|status| status.server_version.clone()).unwrap_or_default();
        let contact = time_since_contact(worker).unwrap_or_default();
        [
            worker.name_any().into(),
            state_cell(worker),
            worker.load_summary().into(),
            version.into(),
            contact.into(),
            status_cell(worker),
        ]
    };
    table(&["NAME", "STATE", "RUNS", "VERSION", "CONTACT", "STATUS"], workers.iter().map(row))
}

pub fn describe(worker: &WorkerCluster, releases: &[Arc<ReleaseEvent>]) -> String {
    let (name, spec, status) = (worker.name_any(), &worker.spec, worker.status.clone().unwrap_or_default());
    let joined = |items: Vec<String>| (!items.is_empty()).then(|| Cell::from(items.join(", ")));
    let free = |Resources { free, allocatable }: Resources| {
        let [cpu, total_cpu] = [&free, &allocatable].map(|it| quantity::from_millicores(it.millicores()));
        let [memory, total_memory] = [&free, &allocatable].map(|it| quantity::from_bytes(it.bytes()));
        (allocatable.millicores() > 0)
            .then(|| format!("{cpu} of {total_cpu} CPUs, {memory} of {total_memory} memory").into())
    };
    let duplicate = status.conditions.iter().find(|condition| condition.type_ == WorkerCluster::DUPLICATE);
    let secret =
        spec.secret_ref.namespace.iter().chain([&spec.secret_ref.name]).map(String::as_str).collect::<Vec<_>>();
    let taint = |taint: &crate::api::Taint| format!("{}:{}", taint.key, taint.effect);
    let head = labelled_values([
        ("Worker", Some(name.as_str().into())),
        ("State", Some(state_cell(worker))),
        ("Status", Some(status_cell(worker))),
        ("Duplicate", duplicate.map(|condition| Tone::Attention.cell(&condition.message))),
        ("Contact", time_since_contact(worker).map(|ago| format!("{ago} ago").into())),
        ("Kubernetes", status.server_version.map(Cell::from)),
        ("Tekton API", joined(status.tekton_versions)),
        ("Secret", Some(secret.join("/").into())),
        ("Labels", joined(worker.labels().iter().map(|(key, value)| format!("{key}={value}")).collect())),
        ("Taints", joined(spec.taints.iter().map(taint).collect())),
        ("Namespaces", joined(spec.namespaces.clone())),
        ("Runs", Some(worker.load_summary().into())),
        ("Free", status.resources.and_then(free)),
    ]);
    let runs = releases.iter().flat_map(|release| {
        let here = release.execution().open_attempts().filter(|record| record.cluster == name);
        here.map(|it| {
            [
                release.key().to_string(),
                attempt_title(it),
                attempt_duration(it, Timestamp::now()).unwrap_or_default(),
                it.name.clone(),
            ]
        })
    });
    head + &section(&["RELEASE", "STAGE", "FOR", "RUN"], runs)
}

/// Such as `Paused` or, for a paused worker that is not ready, `Unreachable,Paused`.
fn state_cell(worker: &WorkerCluster) -> Cell {
    let pause = if worker.spec.paused && !worker.is_ready() { ",Paused" } else { "" };
    Tone::of_worker(worker).cell(format!("{}{pause}", worker.health_summary().0))
}

fn status_cell(worker: &WorkerCluster) -> Cell {
    let pause = worker.pause_summary().map(|pause| format!("{pause}; ")).unwrap_or_default();
    format!("{pause}{}", worker.health_summary().1).into()
}

fn time_since_contact(worker: &WorkerCluster) -> Option<String> {
    Some(format_elapsed(worker.status.as_ref()?.last_contact.as_ref()?.0, Timestamp::now()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_that_is_paused_and_unreachable_shows_both() {
        let ready = serde_json::json!({
            "type": "Ready", "status": "False", "reason": "Unreachable", "message": "no route",
            "lastTransitionTime": Timestamp::UNIX_EPOCH,
        });
        let spec = serde_json::json!({"secretRef": {"name": "s"}, "paused": true});
        let worker = serde_json::json!({"metadata": {"name": "eu"}, "spec": spec, "status": {"conditions": [ready]}});
        let worker: Arc<WorkerCluster> = serde_json::from_value(worker).unwrap();
        for text in [describe(&worker, &[]), list(&[worker])] {
            assert!(text.contains("Unreachable,Paused") && text.contains("paused; no route"), "{text}");
        }
    }
}
