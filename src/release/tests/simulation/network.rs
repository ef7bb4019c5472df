//! Carrying requests to the servers and replies back, or losing, delaying or repeating them.

use http::Method;
use jiff::SignedDuration;
use serde_json::json;

use super::api_server::history::{SendContext, Writer};
use super::api_server::objects::Kind;
use super::api_server::rest_api::{HttpRequest, HttpResponse, Server};
use super::clients::ReplySender;
use super::event::{Event, InFlightRequest};
use super::other_servers;
use super::state::Simulation;
use crate::runtime::client::ApiError;

/// The names of the variants are features in [`super::coverage`].
#[derive(Clone, Copy, Debug)]
enum RequestFault {
    LostRequest,
    LostReply,
    /// The request times out, and reaches the server afterwards.
    LateRequest,
    /// The request is answered, and a copy reaches the server afterwards.
    RepeatedRequest,
    ServerError,
    /// A 404 that names no object, as from a proxy.
    StrayNotFound,
    InvalidRun,
}

const REQUEST_FAULTS: [(u32, RequestFault); 7] = [
    (2, RequestFault::LostRequest),
    (4, RequestFault::LostReply),
    (5, RequestFault::LateRequest),
    (5, RequestFault::RepeatedRequest),
    (2, RequestFault::ServerError),
    (1, RequestFault::StrayNotFound),
    (1, RequestFault::InvalidRun),
];

pub fn send(
    simulation: &mut Simulation,
    server: Server,
    request: HttpRequest,
    sent: SendContext,
    reply_sender: ReplySender,
) {
    simulation.requests_sent += 1;
    let in_flight = InFlightRequest { server, request, sent };
    if simulation.random.chance(simulation.fault_rates.request_faults) {
        let fault = simulation.random.pick_weighted(&REQUEST_FAULTS);
        inject_request_fault(simulation, fault, in_flight, reply_sender);
    } else {
        transmit(simulation, in_flight, Some(reply_sender));
    }
}

fn inject_request_fault(
    simulation: &mut Simulation,
    fault: RequestFault,
    in_flight: InFlightRequest,
    reply_sender: ReplySender,
) {
    let HttpRequest { method, kind, .. } = &in_flight.request;
    if matches!(fault, RequestFault::InvalidRun) && !(method == Method::POST && matches!(kind, Kind::Run(_))) {
        return transmit(simulation, in_flight, Some(reply_sender));
    }
    simulation.coverage.record(format!("{fault:?}"));
    simulation.trace(|| {
        format!("{fault:?}: {method} {kind:?} {} from hub {}", in_flight.request.object_name(), in_flight.sent.hub)
    });
    let error = match fault {
        RequestFault::LostRequest => return time_out(simulation, &in_flight, reply_sender),
        RequestFault::LostReply => {
            time_out(simulation, &in_flight, reply_sender);
            return transmit(simulation, in_flight, None);
        }
        RequestFault::LateRequest => {
            time_out(simulation, &in_flight, reply_sender);
            return delay_request(simulation, in_flight);
        }
        RequestFault::RepeatedRequest => {
            delay_request(simulation, in_flight.clone());
            return transmit(simulation, in_flight, Some(reply_sender));
        }
        RequestFault::ServerError => {
            in_flight.request.failure(simulation.random.pick(&[403, 429, 500, 503]), "Unavailable")
        }
        RequestFault::StrayNotFound => ApiError::from(kube::core::Status::failure("not found", "").with_code(404)),
        RequestFault::InvalidRun => {
            simulation
                .session(Writer::Tekton)
                .create(Kind::Refusal, json!({"metadata": {"name": in_flight.request.object_name()}}));
            in_flight.request.failure(422, "Invalid")
        }
    };
    let delay = simulation.pick_latency();
    schedule_reply(simulation, delay, &in_flight, reply_sender, Err(error));
}

fn transmit(simulation: &mut Simulation, in_flight: InFlightRequest, reply_sender: Option<ReplySender>) {
    let is_slow = simulation.fault_rates.has_slow_workers
        && in_flight.server != Server::Hub
        && in_flight.request.method != Method::GET;
    simulation.coverage.record_if(is_slow, "SlowWorker");
    let delay = if is_slow { simulation.random.millis(1000..=3000) } else { simulation.pick_latency() };
    simulation.schedule(delay, Event::RequestArrives(in_flight, reply_sender));
}

/// Delayed requests arrive together, as when a stuck proxy recovers. That lets a late create and a late start both
/// take effect before the hub can act between them.
fn delay_request(simulation: &mut Simulation, in_flight: InFlightRequest) {
    if simulation.delayed_requests.is_empty() {
        let delay = simulation.random.seconds(1..=40);
        simulation.schedule(delay, Event::DelayedRequestsArrive);
    }
    simulation.delayed_requests.push(in_flight);
}

pub fn serve_delayed_requests(simulation: &mut Simulation) {
    std::mem::take(&mut simulation.delayed_requests)
        .into_iter()
        .for_each(|in_flight| serve_request(simulation, &in_flight, None));
}

pub fn serve_request(simulation: &mut Simulation, in_flight: &InFlightRequest, reply_sender: Option<ReplySender>) {
    if simulation.is_down(in_flight.server) {
        return reply_sender.into_iter().for_each(|reply_sender| time_out(simulation, in_flight, reply_sender));
    }
    let HttpRequest { method, kind, .. } = &in_flight.request;
    let response = match in_flight.server {
        Server::Other => other_servers::serve(simulation, &in_flight.request),
        _ => in_flight.request.serve(&mut simulation.session(Writer::Hub(in_flight.sent.clone()))),
    };
    if let Err(error) = &response {
        simulation.trace(|| format!("  hub {} cannot {method} {kind:?}: {error}", in_flight.sent.hub));
    }
    if let Some(reply_sender) = reply_sender {
        let delay = simulation.pick_latency();
        schedule_reply(simulation, delay, in_flight, reply_sender, response);
    }
}

fn time_out(simulation: &mut Simulation, in_flight: &InFlightRequest, reply_sender: ReplySender) {
    let delay = simulation.random.millis(50..=5000);
    schedule_reply(simulation, delay, in_flight, reply_sender, Err(ApiError::Unanswered("timed out".to_owned())));
}

fn schedule_reply(
    simulation: &mut Simulation,
    delay: SignedDuration,
    in_flight: &InFlightRequest,
    reply_sender: ReplySender,
    response: HttpResponse,
) {
    // A live read of the management cluster only confirms an absence, and its reply never reaches the planner.
    let HttpRequest { method, kind, name, .. } = &in_flight.request;
    let is_a_list = method == Method::GET && name.is_empty();
    let reaches_the_planner =
        matches!(kind, Kind::Run(_)) && !is_a_list || (in_flight.server == Server::Hub && method != Method::GET);
    let reveals = (reaches_the_planner && method != Method::DELETE).then_some(*kind);
    simulation.schedule(delay, Event::ReplyArrives { hub: in_flight.sent.hub, reply_sender, response, reveals });
}
