//! The state of one history, which the other parts of the simulator read and change.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::api_server::history::Writer;
use super::api_server::objects::Kind;
use super::api_server::rest_api::Server;
use super::api_server::store::{Store, StoreSession};
use super::check::facts::Facts;
use super::coverage::Coverage;
use super::event::{Event, InFlightRequest};
use super::generate;
use super::generate_graphs::GraphGenerator;
use super::hub_process::HubProcess;
use super::names::{CALENDAR, NAMESPACE, Worker};
use super::probabilities::{FaultRates, FeatureMix};
use super::random::Random;

/// One thing that a user does.
pub type UserStep = fn(&mut Simulation);

pub struct Simulation {
    pub random: Random,
    pub now: Timestamp,
    pub features: FeatureMix,
    pub fault_rates: FaultRates,
    pub store: Store,
    /// The running hub processes by their IDs. There are several while leaders overlap.
    pub hubs: BTreeMap<usize, HubProcess>,
    /// Which server is cut off, and until when.
    pub outages: Vec<(Server, Timestamp)>,
    pub delayed_requests: Vec<InFlightRequest>,
    /// Releases that were exported and deleted, and are to be created again.
    pub exports: Vec<Value>,
    pub requests_sent: i64,
    pub coverage: Coverage,
    /// The trace. It is kept only if this is set.
    pub trace_lines: Option<Vec<String>>,
    /// By their times, and then in the order in which they were scheduled.
    pub events: BTreeMap<(Timestamp, usize), Event>,
    /// The checker's state.
    pub facts: Facts,
    /// How much of the history has been checked and sent to its watchers.
    pub published: usize,
    last_id: usize,
    pub hubs_started: usize,
    /// How many steps the engine has taken while there was only one hub.
    pub steps: usize,
}

impl Simulation {
    /// An even seed gives a plain chain of stages. An odd one gives graphs, conditions, environments and `finally`.
    /// Every other odd one adds checks by metrics, going back and imports.
    pub fn new(seed: u64) -> Self {
        let mut random = Random::new(seed);
        let (now, mut features) = (generate::start_time(&mut random), FeatureMix::new(&mut random));
        if !seed.is_multiple_of(2) {
            features.add_graphs(&mut random);
        }
        if seed % 4 == 3 {
            features.add_recovery(&mut random);
        }
        Self {
            now,
            features,
            fault_rates: FaultRates::new(&mut random),
            random,
            store: Store::default(),
            hubs: BTreeMap::new(),
            outages: Vec::new(),
            delayed_requests: Vec::new(),
            exports: Vec::new(),
            requests_sent: 0,
            coverage: Coverage::default(),
            trace_lines: None,
            events: BTreeMap::new(),
            facts: Facts::default(),
            published: 0,
            last_id: 0,
            hubs_started: 0,
            steps: 0,
        }
    }

    /// `None` in a history whose calendar is a plain chain of stages.
    pub fn graph_generator(&mut self) -> Option<GraphGenerator<'_>> {
        let mix = self.features.graph?;
        Some(GraphGenerator { random: &mut self.random, features: &self.features, mix, now: self.now })
    }

    pub fn hub_ids(&self) -> Vec<usize> {
        self.hubs.keys().copied().collect()
    }

    pub fn next_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    pub fn schedule(&mut self, delay: SignedDuration, event: Event) {
        let id = self.next_id();
        self.events.insert((self.now + delay, id), event);
    }

    pub fn session(&mut self, writer: Writer) -> StoreSession<'_> {
        StoreSession { store: &mut self.store, writer, now: self.now }
    }

    pub fn trace(&mut self, line: impl FnOnce() -> String) {
        if let Some(lines) = &mut self.trace_lines {
            lines.push(format!("{} {}", self.now.strftime("%a %m-%d %T%.3f"), line()));
        }
    }

    pub fn pick_latency(&mut self) -> SignedDuration {
        if self.random.chance(self.fault_rates.slow_messages) {
            self.random.millis(100..=3000)
        } else {
            self.random.millis(1..=20)
        }
    }

    pub fn is_down(&self, server: Server) -> bool {
        self.outages.iter().any(|(down, until)| *down == server && self.now < *until)
    }

    pub fn is_registered(&self, worker: Worker) -> bool {
        self.store.objects.get(Kind::Cluster, worker).is_some()
    }

    /// Creates the object as a user, unless its name is taken.
    pub fn create(&mut self, kind: Kind, mut object: Value) {
        let namespace = self.features.calendar_namespace();
        if namespace != NAMESPACE && matches!(kind, Kind::Calendar | Kind::Templates | Kind::Policy) {
            object["metadata"]["namespace"] = json!(namespace);
            object["metadata"]["labels"] = json!({"yardmaster.dev/shared": (kind == Kind::Calendar).to_string()});
        }
        self.session(Writer::User).create(kind, object);
    }

    /// Edits the object as a user, if it exists.
    pub fn edit(&mut self, kind: Kind, name: &str, change: impl FnOnce(&mut Value)) {
        self.session(Writer::User).edit(kind, name, change);
    }

    /// Deletes the object as a user, if it exists.
    pub fn delete(&mut self, kind: Kind, name: &str) {
        self.session(Writer::User).delete(kind, name);
    }

    pub fn all(&self, kind: Kind) -> Vec<Value> {
        self.store.objects.all(kind).cloned().collect()
    }

    /// The calendar as it is or, if it is deleted, as it last was.
    pub fn last_calendar(&self) -> Value {
        let mut writes = self.store.history.iter().rev().filter(|write| write.kind == Kind::Calendar);
        let spec = &writes.find_map(|write| write.new.as_ref()).unwrap()["spec"];
        json!({"metadata": {"name": CALENDAR}, "spec": spec})
    }
}
