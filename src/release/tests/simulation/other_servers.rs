//! The metric provider and the archive. Their requests cross the same network as all others, and meet its faults.

use std::sync::Arc;

use serde_json::{Value, json};

use super::api_server::history::{StoredWrite, Writer};
use super::api_server::objects::Kind;
use super::api_server::rest_api::{HttpRequest, HttpResponse};
use super::check::query::progress::is_busy;
use super::json::Json;
use super::state::Simulation;

pub fn serve(simulation: &mut Simulation, request: &HttpRequest) -> HttpResponse {
    let question = request.body.as_str().unwrap();
    Ok(if request.kind == Kind::Sample { take_sample(simulation, question) } else { archived(simulation, question) })
}

/// Stores each sample, so that the checker can count them. Above 0.5, a value is bad.
fn take_sample(simulation: &mut Simulation, query: &str) -> Arc<Value> {
    let labels: Vec<_> = query.split('"').skip(1).step_by(2).collect();
    let (version, stage, workers) = (labels[0], labels[1], labels[2]);
    let value = match version.chars().last() {
        Some('0') => Some(1),
        Some('1') if simulation.random.chance(70) => None,
        _ => simulation.random.pick_weighted(&[(18, Some(0)), (1, Some(1)), (1, None)]),
    };
    let name = format!("sample-{}", simulation.store.history.len());
    let spec = json!({"version": version, "stage": stage, "workers": workers, "value": value});
    simulation.session(Writer::Tekton).create(Kind::Sample, json!({"metadata": {"name": name}, "spec": spec})).unwrap()
}

/// The archive has each release that had finished when it went.
fn archived(simulation: &Simulation, uid: &str) -> Arc<Value> {
    let gone = simulation.store.history.iter().filter(|write| write.kind == Kind::Release && write.new.is_none());
    gone.filter_map(|write| write.old.clone()).find(|it| it.uid() == uid && it.is_finished()).unwrap_or_default()
}

/// Stands in for the archiver, which removes its finalizer once a release has settled.
pub fn react_to_write(simulation: &mut Simulation, write: &StoredWrite) {
    let is_due = |release: &Value| {
        *release.at("metadata.finalizers") == json!(["yardmaster.dev/archive"])
            && release.is_finished()
            && !is_busy(release)
    };
    if write.kind == Kind::Release && simulation.store.objects.get(Kind::Release, &write.name).is_some_and(is_due) {
        simulation.edit(Kind::Release, &write.name, |release| release["metadata"]["finalizers"] = json!([]));
    }
}
