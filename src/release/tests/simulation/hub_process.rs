//! One hub process: the real controller and the real executor, polled by hand.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api_server::objects::{Kind, Objects};
use super::api_server::rest_api::{HttpRequest, Server};
use super::clients::{ClientRequests, OtherServersClient, ReplySender, in_memory_client};
use super::json::Json;
use super::names::{BUCKET, HUB_NAMESPACE, NAMESPACE, PROVIDER, Worker};
use super::probabilities::FeatureMix;
use super::templates::is_secret;
use super::watch_stream::{WatchEvent, WatchStream};
use crate::fleet::{ClusterChange, ClusterClients, ClusterEvent, Health};
use crate::placement::WebhookClients;
use crate::release::controller::execute::ReleaseExecutor;
use crate::release::controller::input::Input;
use crate::release::controller::job::Job;
use crate::release::controller::state_machine::ReleaseController;
use crate::release::controller::throttle::DEFAULT_LIMIT;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::release::model::watches::Watched;
use crate::runtime::config::Config;
use crate::runtime::controller::{Controller, Executor, inbox};
use crate::runtime::events::Recorder;
use crate::runtime::metrics::Metrics;
use crate::runtime::object::{Key, Object, Version};
use crate::runtime::object_watch::{Lookup, Watcher};
use crate::runtime::watch::Change;
use crate::runtime::watch_health::WatchHealth;

/// Shared by all hubs, since nothing reads the metrics and creating them takes longer than a short history.
static METRICS: LazyLock<Arc<Metrics>> = LazyLock::new(|| Arc::new(Metrics::new().unwrap()));

/// When a job was decided on, and what the hub knew by then.
pub type DecisionContext = (Timestamp, Arc<Objects>);

pub struct HubProcess {
    controller: ReleaseController,
    executor: ReleaseExecutor,
    worker_clients: ClusterClients,
    calendar_namespace: &'static str,
    /// By worker, a token that counts its requests in flight. Each request holds a clone until it is answered.
    in_flight: BTreeMap<Worker, Arc<()>>,
    jobs: Vec<(BoxFuture<'static, Input>, DecisionContext)>,
    /// Where the executor's clients put each request that they send.
    client_requests: ClientRequests,
    /// The requests that the simulator has yet to take.
    requests: Vec<(Server, HttpRequest, ReplySender, DecisionContext)>,
    /// The templates that the controller has asked to watch.
    template_source: Option<TemplateSource>,
    /// The latest resource version that each watch has brought.
    watch_versions: BTreeMap<Kind, usize>,
    /// The simulator's own record of what this process knows, kept apart from the controller's caches.
    pub known: Arc<Objects>,
    /// The names of the objects that this process has asked to create.
    pub requested_creates: BTreeSet<String>,
    pub watches: BTreeMap<Kind, WatchStream>,
    /// The process decides nothing until then, so that inputs pile up as they do in a busy one.
    pub busy_until: Timestamp,
}

impl HubProcess {
    pub fn new(features: &FeatureMix) -> Self {
        let (request_limit, calendar_namespace) =
            (features.request_limit.unwrap_or(DEFAULT_LIMIT), features.calendar_namespace());
        let (client_requests, worker_clients) = (ClientRequests::default(), ClusterClients::default());
        let client = in_memory_client(&client_requests, Server::Hub, Weak::new());
        let restarts = METRICS.hub_watch_restarts.clone();
        let watcher =
            Watcher { client: client.clone(), period: Duration::MAX, restarts, supervisor: Default::default() };
        let (recorder, _) = Recorder::new(client.clone(), Default::default(), Default::default());
        let webhooks = WebhookClients::new(client.clone(), String::new(), METRICS.clone());
        let mut config = Config::default();
        config.workers.max_concurrent_requests = u16::try_from(request_limit).unwrap().try_into().unwrap();
        config.retire_after.0 = features.retire_after.unwrap_or(config.retire_after.0);
        config.metric_providers =
            Deserialize::deserialize(json!({PROVIDER: {"url": "http://metrics.invalid"}})).unwrap();
        let bucket = json!({"metadata": {"name": BUCKET}, "spec": {"provider": {"type": "filesystem", "path": "/"}}});
        let mut controller = ReleaseController::new("simulated".to_owned(), None).with_config(&config);
        let is_watched = |input: &Input| {
            matches!(input, Input::Revisions(_) | Input::RevisionSecrets(_) | Input::DeploymentRecords(_))
        };
        for input in Input::empty_lists().filter(|input| !is_watched(input)).chain([
            Input::ClusterPolicies(Change::Listed(Vec::new(), Version(0))),
            Input::Buckets(Change::Listed(vec![Arc::new(Deserialize::deserialize(bucket).unwrap())], Version(0))),
            Input::Profiles(Change::Listed(Vec::new(), Version(0))),
            Input::Webhooks(Change::Listed(Vec::new(), Version(0))),
        ]) {
            controller.observe(input, Timestamp::MIN);
        }
        Self {
            controller,
            executor: ReleaseExecutor::new(
                client,
                worker_clients.clone(),
                webhooks,
                watcher,
                recorder,
                METRICS.clone(),
                inbox().0,
            )
            .with_other_servers(Arc::new(OtherServersClient(client_requests.clone()))),
            worker_clients,
            calendar_namespace,
            in_flight: BTreeMap::new(),
            jobs: Vec::new(),
            client_requests,
            requests: Vec::new(),
            template_source: None,
            watch_versions: BTreeMap::new(),
            known: Arc::default(),
            requested_creates: BTreeSet::new(),
            watches: BTreeMap::new(),
            busy_until: Timestamp::MIN,
        }
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.controller.next_due().map(|due| due.max(self.busy_until))
    }

    /// The most requests that the process has in flight to any one worker.
    pub fn most_requests_in_flight(&self) -> usize {
        self.in_flight.values().map(|token| Arc::strong_count(token) - 1).max().unwrap_or(0)
    }

    pub fn wants_templates(&self) -> bool {
        self.template_source.is_some()
    }

    pub fn take_requests(&mut self) -> Vec<(Server, HttpRequest, ReplySender, DecisionContext)> {
        std::mem::take(&mut self.requests)
    }

    pub fn decide(&mut self, now: Timestamp) {
        let jobs = self.controller.decide(now).unwrap_or_default();
        self.execute(jobs, now);
        self.poll(now);
    }

    /// Runs the executor's jobs until each waits for a reply.
    pub fn poll(&mut self, now: Timestamp) {
        let mut context = Context::from_waker(Waker::noop());
        let mut next = 0;
        while let Some((job, decision)) = self.jobs.get_mut(next) {
            next += 1;
            let poll = job.poll_unpin(&mut context);
            let requests = std::mem::take(&mut *self.client_requests.lock()).into_iter();
            self.requests.extend(
                requests.map(|(server, request, reply_sender)| (server, request, reply_sender, decision.clone())),
            );
            if let Poll::Ready(input) = poll {
                drop(self.jobs.remove(next - 1));
                self.observe(input, now);
                // The job may have held a permit that an earlier job waits for.
                next = 0;
            }
        }
    }

    /// Records an object that came in a reply, unless the watch of its kind is already past it.
    pub fn record_reply(&mut self, kind: Kind, object: &Arc<Value>) {
        if self.watch_versions.get(&kind).is_none_or(|position| *position < object.version()) {
            self.record_object(kind, object.name(), Some(object.clone()), object.version());
        }
    }

    /// Gives a watch event to the controller, and runs the jobs that follow from it.
    pub fn receive(&mut self, kind: Kind, event: &WatchEvent, now: Timestamp) {
        self.record_event(kind, event);
        let input = match kind {
            _ if let WatchEvent::WatchHealth(health) = event => Some(Input::Watch(to_watched(kind), health.clone())),
            Kind::Namespace => Some(Input::Namespaces(to_change(event, ""))),
            Kind::Cluster => Some(Input::Clusters(to_change(event, ""))),
            Kind::Freeze => Some(Input::Freezes(to_change(event, ""))),
            Kind::Policy => Some(Input::Policies(to_change(event, self.calendar_namespace))),
            Kind::Calendar => Some(Input::Calendars(to_change(event, self.calendar_namespace))),
            Kind::Release => Some(Input::Releases(to_change(&without_retired(event), NAMESPACE))),
            Kind::Group => Some(Input::Groups(to_change(event, NAMESPACE))),
            Kind::Action => Some(Input::Actions(to_change(event, NAMESPACE))),
            Kind::Revision => Some(Input::Revisions(to_change(event, HUB_NAMESPACE))),
            Kind::RevisionSecret => Some(Input::RevisionSecrets(to_change(event, HUB_NAMESPACE))),
            Kind::Deployments => Some(Input::DeploymentRecords(to_change(event, NAMESPACE))),
            Kind::Templates => self.template_source.clone().map(|source| Input::Templates(source, to_templates(event))),
            Kind::Run(worker) => Some(self.worker_input(worker, event)),
            Kind::Task(_) | Kind::CustomRun | Kind::Refusal | Kind::Sample | Kind::Connection | Kind::FailingWatch => {
                None
            }
        };
        input.into_iter().for_each(|input| self.observe(input, now));
        self.poll(now);
    }

    /// Stands in for the hub's connection to a worker: opens or closes its client, and reports the event.
    fn worker_input(&mut self, worker: Worker, event: &WatchEvent) -> Input {
        let change = match event {
            WatchEvent::WorkerHealth(health) => ClusterChange::Health(health.clone()),
            WatchEvent::WorkerRemoved => ClusterChange::Removed,
            _ => ClusterChange::Runs(String::new(), to_change(event, NAMESPACE)),
        };
        if !matches!(change, ClusterChange::Runs(..)) {
            let is_ready = matches!(change, ClusterChange::Health(Health::Ready));
            Arc::make_mut(&mut self.known).put(Kind::Connection, worker, is_ready.then(Arc::default));
            if is_ready {
                let token = Arc::downgrade(self.in_flight.entry(worker).or_default());
                let client = in_memory_client(&self.client_requests, Server::Worker(worker), token);
                self.worker_clients.open(worker, client.clone(), client);
            } else {
                self.worker_clients.remove(worker);
            }
        }
        Input::Fleet(ClusterEvent { cluster: worker.to_owned(), change })
    }

    fn record_event(&mut self, kind: Kind, event: &WatchEvent) {
        match event {
            WatchEvent::Listed(objects, version) => {
                Arc::make_mut(&mut self.known).retain(kind, |known| known.version() > *version);
                objects
                    .iter()
                    .for_each(|object| self.record_object(kind, object.name(), Some(object.clone()), *version));
                self.watch_versions.insert(kind, *version);
            }
            WatchEvent::Changed(name, object, version) => {
                self.record_object(kind, name, object.clone(), *version);
                self.watch_versions.insert(kind, *version);
            }
            WatchEvent::WorkerRemoved => Arc::make_mut(&mut self.known).retain(kind, |_| false),
            WatchEvent::WatchHealth(health) => {
                let entry = (*health != WatchHealth::Working).then(Arc::default);
                Arc::make_mut(&mut self.known).put(Kind::FailingWatch, &format!("{kind:?}"), entry);
            }
            WatchEvent::WorkerHealth(_) => {}
        }
    }

    fn record_object(&mut self, kind: Kind, name: &str, object: Option<Arc<Value>>, version: usize) {
        if self.known.get(kind, name).is_none_or(|known| known.version() < version) {
            Arc::make_mut(&mut self.known).put(kind, name, object);
        }
    }

    fn observe(&mut self, input: Input, now: Timestamp) {
        let jobs = self.controller.observe(input, now);
        self.execute(jobs, now);
    }

    /// Watches and announcements need a runtime and the wall clock, so the simulator plays the former and drops the
    /// latter. The real executor gets every other job.
    fn execute(&mut self, jobs: Vec<Job>, now: Timestamp) {
        for job in jobs {
            match job {
                Job::WatchTemplates(source) => self.set_template_source(Some(source)),
                Job::UnwatchTemplates(_) => self.set_template_source(None),
                Job::Acknowledge(..) => {}
                Job::PublishChange(..) | Job::RecordEvent(..) | Job::WatchFollowed | Job::WatchAdmissionPolicies => {}
                job => self.jobs.extend(self.executor.execute(job).map(|job| (job, (now, self.known.clone())))),
            }
        }
    }

    fn set_template_source(&mut self, source: Option<TemplateSource>) {
        self.template_source = source;
        self.watches.remove(&Kind::Templates);
    }
}

fn to_watched(kind: Kind) -> Watched {
    match kind {
        Kind::Namespace => Watched::Namespaces,
        Kind::Cluster => Watched::Clusters,
        Kind::Freeze => Watched::Freezes,
        Kind::Policy => Watched::Policies,
        Kind::Calendar => Watched::Calendars,
        Kind::Release => Watched::Releases,
        Kind::Group => Watched::Groups,
        Kind::Action => Watched::Actions,
        Kind::Revision => Watched::Revisions,
        Kind::RevisionSecret => Watched::RevisionSecrets,
        Kind::Deployments => Watched::DeploymentRecords,
        other => unreachable!("no watch of {other:?} fails"),
    }
}

/// The event as a watch with a label selector has it. The checker's record keeps the retired releases, so the hub is
/// held to every rule as if it still knew them.
fn without_retired(event: &WatchEvent) -> WatchEvent {
    let is_current = |release: &Arc<Value>| release.hub_metadata("retired").is_empty();
    let mut event = event.clone();
    match &mut event {
        WatchEvent::Listed(releases, _) => releases.retain(is_current),
        WatchEvent::Changed(_, release, _) => *release = release.take().filter(is_current),
        _ => {}
    }
    event
}

fn to_change<T: Object>(event: &WatchEvent, namespace: &str) -> Change<T> {
    let decode = |object: &Arc<Value>| Arc::new(T::deserialize(object.as_ref()).unwrap());
    match event {
        WatchEvent::Listed(objects, version) => {
            Change::Listed(objects.iter().map(decode).collect(), Version(*version as u128))
        }
        WatchEvent::Changed(_, Some(object), _) => Change::Applied(decode(object)),
        WatchEvent::Changed(name, None, version) => {
            Change::Deleted(Key::new(namespace, name), Version(*version as u128))
        }
        WatchEvent::WorkerHealth(_) | WatchEvent::WatchHealth(_) | WatchEvent::WorkerRemoved => {
            unreachable!("these bring no object")
        }
    }
}

fn to_templates(event: &WatchEvent) -> Lookup<Arc<Templates>> {
    let found = match event {
        WatchEvent::Listed(objects, _) => objects.last(),
        WatchEvent::Changed(_, object, _) => object.as_ref(),
        WatchEvent::WorkerHealth(_) | WatchEvent::WatchHealth(_) | WatchEvent::WorkerRemoved => {
            unreachable!("these bring no object")
        }
    };
    let parse = |object: &Value| match is_secret(object) {
        true => Templates::from_secret(&Secret::deserialize(object).unwrap()),
        false => Templates::from_config_map(&ConfigMap::deserialize(object).unwrap()),
    };
    found.map_or(Lookup::Missing, |object| Lookup::Found(Arc::new(parse(object))))
}
