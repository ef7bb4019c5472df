//! What can be scheduled to happen at a later time.

use super::api_server::history::SendContext;
use super::api_server::objects::Kind;
use super::api_server::rest_api::{HttpRequest, HttpResponse, Server};
use super::clients::ReplySender;
use super::names::Worker;
use super::watch_stream::WatchEvent;

/// A hub is given by its ID, and a run or a task by its worker and its name.
pub enum Event {
    /// The request reaches its server. Without a sender, its reply is lost.
    RequestArrives(InFlightRequest, Option<ReplySender>),
    /// `reveals` is the kind of the object in the reply, if the controller gets to see it.
    ReplyArrives {
        hub: usize,
        reply_sender: ReplySender,
        response: HttpResponse,
        reveals: Option<Kind>,
    },
    DelayedRequestsArrive,
    /// `watch` is the ID of the watch that the event was queued for.
    WatchEventArrives {
        hub: usize,
        kind: Kind,
        watch: usize,
        event: WatchEvent,
    },
    Relist(usize, Kind),
    WatchRecovers(usize, Kind),
    /// Every hub finds out whether the worker is up.
    ProbeWorker(Worker),
    StopHub(usize),
    TektonReconciles(Worker, String),
    TaskFindsANode(Worker, String),
    TaskEnds(Worker, String),
    RunFailsEarly(Worker, String),
    PruneRun(Worker, String),
}

#[derive(Clone)]
pub struct InFlightRequest {
    pub server: Server,
    pub request: HttpRequest,
    pub sent: SendContext,
}
