//! Starting hub processes, and connecting them to the network and the watches.

use http::Method;
use serde_json::json;

use super::api_server::history::SendContext;
use super::api_server::objects::Kind;
use super::api_server::rest_api::{HttpResponse, Server};
use super::api_server::store::whole_seconds;
use super::clients::ReplySender;
use super::hub_process::HubProcess;
use super::json::Json;
use super::names::Worker;
use super::state::Simulation;
use super::watch_stream::WatchEvent;
use super::{network, watches};

pub fn start_hub(simulation: &mut Simulation) {
    simulation.hubs_started += 1;
    let hub = HubProcess::new(&simulation.features);
    simulation.hubs.insert(simulation.hubs_started, hub);
    watches::open_watches(simulation, simulation.hubs_started);
}

pub fn restart_hub(simulation: &mut Simulation) {
    simulation.hubs.clear();
    start_hub(simulation);
}

/// Sends the requests that a hub has made since the last call, and starts its watch of templates if it wants one.
pub fn forward_requests(simulation: &mut Simulation, id: usize) {
    let hub = simulation.hubs.get_mut(&id).unwrap();
    let requests = hub.take_requests().into_iter().map(|(server, request, reply_sender, decision)| {
        let is_repeated_create =
            request.method == Method::POST && !hub.requested_creates.insert(request.object_name().to_owned());
        // A write to a release or a group may wait for live reads. What the hub learns meanwhile had no part in the
        // decision.
        let is_planned = matches!(request.kind, Kind::Release | Kind::Group);
        let (at, known) = if is_planned { decision } else { (simulation.now, hub.known.clone()) };
        (server, request, SendContext { hub: id, at, known, is_repeated_create }, reply_sender)
    });
    let requests: Vec<_> = requests.collect();
    if hub.wants_templates() && !hub.watches.contains_key(&Kind::Templates) {
        watches::list(simulation, id, Kind::Templates);
    }
    for (server, request, sent, reply_sender) in requests {
        network::send(simulation, server, request, sent, reply_sender);
    }
}

pub fn deliver_reply(
    simulation: &mut Simulation,
    id: usize,
    reply_sender: ReplySender,
    response: HttpResponse,
    reveals: Option<Kind>,
) {
    let Some(hub) = simulation.hubs.get_mut(&id) else { return };
    let was_awaited = reply_sender.send(response.clone().map(|body| serde_json::to_string(&body).unwrap())).is_ok();
    if let (true, Some(kind), Ok(object)) = (was_awaited, reveals, &response) {
        hub.record_reply(kind, object);
    }
    hub.poll(simulation.now);
    forward_requests(simulation, id);
}

pub fn deliver_watch_event(simulation: &mut Simulation, id: usize, kind: Kind, watch: usize, event: &WatchEvent) {
    let pause = simulation.random.millis(0..=4);
    let Some(hub) = simulation.hubs.get_mut(&id) else { return };
    if hub.watches.get(&kind).is_none_or(|current| current.id != watch) {
        return;
    }
    if hub.busy_until < simulation.now {
        hub.busy_until = simulation.now + pause;
    }
    hub.receive(kind, event, simulation.now);
    simulation.trace(|| match event {
        WatchEvent::Listed(_, version) => format!("  hub {id} lists {kind:?} at v{version}"),
        WatchEvent::Changed(name, _, version) => format!("  hub {id} sees v{version} {name}"),
        WatchEvent::WorkerHealth(health) => format!("  hub {id} learns that {kind:?} is {health:?}"),
        WatchEvent::WatchHealth(health) => format!("  hub {id} learns that its watch of {kind:?} is {health:?}"),
        WatchEvent::WorkerRemoved => format!("  hub {id} learns that {kind:?} is removed"),
    });
    forward_requests(simulation, id);
}

/// Writes the worker's `Ready` condition, as the hub's fleet controller would.
pub fn write_ready_condition(simulation: &mut Simulation, worker: Worker) {
    let (status, now) = (if simulation.is_down(Server::Worker(worker)) { "False" } else { "True" }, simulation.now);
    simulation.edit(Kind::Cluster, worker, |cluster| {
        if cluster.at("status.conditions")[0]["status"] != status {
            let since = whole_seconds(now);
            cluster["status"]["conditions"] = json!([
                {"type": "Ready", "status": status, "reason": "Probe", "message": "", "lastTransitionTime": since}
            ]);
        }
    });
}
