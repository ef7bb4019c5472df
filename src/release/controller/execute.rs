//! Carrying out the release controller's jobs. Nothing here makes a choice.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Resource;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, warn};

use super::acknowledge::Acknowledgements;
use super::input::Input;
use super::job::Job;
use super::other_servers::{self, OtherServers};
use super::send;
use super::state_machine::ReleaseController;
use crate::api::{DefinitionKind, Owner, Reason, TemplateKind};
use crate::delivery::Tracker;
use crate::fleet::{ClusterClients, RunKey};
use crate::follower::FollowerManager;
use crate::placement::WebhookClients;
use crate::release::effects::request::{Answer, Request, is_refusal};
use crate::release::model::admission_policies::{AdmissionPolicies, PolicyObjectKind, denies};
use crate::release::model::key::ReconcileKey;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::release::model::watches::Watched;
use crate::release::model::writes::{Precondition, Write};
use crate::release::present::status_change;
use crate::release::reconcile::cleanup::Cleanup;
use crate::runtime::burst::BurstSignal;
use crate::runtime::client::{Client, log_failure};
use crate::runtime::controller::Executor;
use crate::runtime::events::Recorder;
use crate::runtime::feed;
use crate::runtime::keyed_semaphore::KeyedSemaphore;
use crate::runtime::metrics::Metrics;
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::{Lookup, Watcher};
use crate::tekton::is_immutable_spec_error;

/// How many templates are rendered at once for one namespace, so that a tenant's slow templates delay only that tenant.
const RENDERS_PER_NAMESPACE: usize = 1;

/// How many cleanups are in flight to one worker, so that a backlog of them leaves room for dispatch. Those that may be
/// delayed and those that a release waits for each have this many.
pub const CLEANUPS_PER_WORKER: usize = 2;

/// Does the I/O for the [`ReleaseController`], and returns each result to it as an [`Input`].
pub struct ReleaseExecutor {
    hub: Client,
    clients: ClusterClients,
    webhooks: WebhookClients,
    watcher: Watcher,
    recorder: Recorder,
    metrics: Arc<Metrics>,
    deliveries: Tracker,
    inbox: mpsc::Sender<Input>,
    template_watches: BTreeMap<TemplateSource, AbortOnDropHandle<()>>,
    /// The watches that last as long as the executor.
    other_watches: Vec<AbortOnDropHandle<()>>,
    acknowledgements: Acknowledgements,
    renders: KeyedSemaphore,
    delayed_cleanups: KeyedSemaphore,
    awaited_cleanups: KeyedSemaphore,
    burst_signal: BurstSignal,
    /// `None` only in the fault simulator, which has no async runtime for the followers' watches.
    followers: Option<Arc<FollowerManager>>,
    other_servers: Option<Arc<dyn OtherServers>>,
}

impl Executor<ReleaseController> for ReleaseExecutor {
    fn execute(&mut self, job: Job) -> Option<BoxFuture<'static, Input>> {
        match job {
            Job::Write(reconcile_key, write, preconditions) => {
                return Some(self.write(reconcile_key, write, preconditions));
            }
            Job::Send(reconcile_key, request) => return Some(self.send(reconcile_key, request)),
            Job::CallWebhook(reconcile_key, webhook_request) => {
                let id = webhook_request.id;
                return Some(
                    self.webhooks
                        .send(webhook_request)
                        .map(move |reply| Input::WebhookReplied(reconcile_key, id, reply))
                        .boxed(),
                );
            }
            Job::CountSchedulingAttempt(result) => {
                self.metrics.scheduling_attempts.with_label_values(&[<&str>::from(result)]).inc();
            }
            Job::CleanUp(key, cleanup) => return Some(self.clean_up(key, cleanup)),
            Job::WatchTemplates(source) => self.watch_templates(source),
            Job::UnwatchTemplates(source) => drop(self.template_watches.remove(&source)),
            // This uses the watcher's client, so that a halt does not wait behind a backlog of status writes.
            Job::Acknowledge(key, freeze) => self.acknowledgements.set(&self.watcher.client, key, freeze),
            Job::WatchFollowed => self.watch_followed(),
            Job::WatchAdmissionPolicies => self.watch_admission_policies(),
            Job::RecordEvent(owner, event) => self.recorder.record(owner.object_ref(), event),
            Job::SetQueuedRunsMetric(cluster, length) => {
                self.metrics.cluster(&cluster)?.queued_runs.set(length.try_into().unwrap_or(i64::MAX));
            }
            Job::SignalBurst(time) => self.burst_signal.set_remaining(time),
            Job::ForgetCalendar(key) => self.metrics.remove_calendar(&key.namespace, &key.name),
            Job::ForgetCalendarUsers(key) => self.metrics.unshare_calendar(&key),
            Job::PublishChange(old, new) => self.publish_change(old, new),
        }
        None
    }
}

impl ReleaseExecutor {
    pub fn new(
        hub: Client,
        clients: ClusterClients,
        webhooks: WebhookClients,
        watcher: Watcher,
        recorder: Recorder,
        metrics: Arc<Metrics>,
        inbox: mpsc::Sender<Input>,
    ) -> Self {
        Self {
            hub,
            clients,
            webhooks,
            watcher,
            recorder,
            metrics,
            deliveries: Tracker::default(),
            inbox,
            template_watches: BTreeMap::new(),
            other_watches: Vec::new(),
            acknowledgements: Acknowledgements::default(),
            renders: KeyedSemaphore::new(RENDERS_PER_NAMESPACE),
            delayed_cleanups: KeyedSemaphore::new(CLEANUPS_PER_WORKER),
            awaited_cleanups: KeyedSemaphore::new(CLEANUPS_PER_WORKER),
            burst_signal: BurstSignal::default(),
            followers: None,
            other_servers: None,
        }
    }

    /// Has the executor copy each run's followers to its worker.
    pub fn with_followers(self, followers: Arc<FollowerManager>) -> Self {
        Self { followers: Some(followers), ..self }
    }

    /// Has the executor answer queries, and read the archive.
    pub fn with_other_servers(self, other_servers: Arc<dyn OtherServers>) -> Self {
        Self { other_servers: Some(other_servers), ..self }
    }

    /// Has the executor tell the writers of reports and Events when a burst is on.
    pub fn with_burst_signal(self, burst_signal: BurstSignal) -> Self {
        Self { burst_signal, ..self }
    }

    fn write(
        &self,
        reconcile_key: ReconcileKey,
        write: Write,
        preconditions: Vec<Precondition>,
    ) -> BoxFuture<'static, Input> {
        let hub = self.hub.clone();
        async move {
            let result = send::write(&hub, write, &preconditions).await;
            log_failure(&result, "store a decision", &reconcile_key);
            Input::Done(reconcile_key, result)
        }
        .boxed()
    }

    fn send(&mut self, reconcile_key: ReconcileKey, request: Request) -> BoxFuture<'static, Input> {
        let id = request.id();
        let (clients, renders) = (self.clients.clone(), self.renders.for_key(&id.run.run.namespace));
        let (metrics, followers) = (self.metrics.cluster(&id.run.cluster), self.followers.clone());
        let (hub, others) = (self.hub.clone(), self.other_servers.clone());
        async move {
            if let Some(others) = others
                && let Some(answer) = other_servers::answer(&*others, &renders, &request).await
            {
                return Input::Answered(reconcile_key, id, answer);
            }
            let answer = send::request(&hub, &clients, &renders, followers.as_deref(), &request)
                .await
                .unwrap_or_else(Answer::Failed);
            let error = if let Answer::Failed(error) = &answer { Some(error.to_string()) } else { None };
            debug!(object = %reconcile_key, error, "asked to {id}");
            let is_a_refused_cancel =
                matches!(request, Request::Cancel(..)) && answer.failure().is_some_and(is_immutable_spec_error);
            metrics.iter().filter(|_| is_a_refused_cancel).for_each(|metrics| metrics.refused_cancels.inc());
            if let Some((metrics, result)) = metrics.zip(dispatch_result(&request, &answer)) {
                metrics.dispatches.with_label_values(&[result]).inc();
            }
            Input::Answered(reconcile_key, id, answer)
        }
        .boxed()
    }

    fn clean_up(&mut self, key: RunKey, cleanup: Cleanup) -> BoxFuture<'static, Input> {
        let cleanups = if cleanup.may_be_delayed { &mut self.delayed_cleanups } else { &mut self.awaited_cleanups };
        let (hub, clients, semaphore) = (self.hub.clone(), self.clients.clone(), cleanups.for_key(&key.cluster));
        async move {
            let _permit = semaphore.acquire().await;
            let result = send::cleanup(&hub, &clients, &key.cluster, cleanup).await;
            let reconcile_key = ReconcileKey::Run(key);
            log_failure(&result, "let go of a run", &reconcile_key);
            Input::Done(reconcile_key, result)
        }
        .boxed()
    }

    fn watch_templates(&mut self, source: TemplateSource) {
        let task = match source.kind {
            TemplateKind::ConfigMap => self.watch_source::<ConfigMap>(source.clone(), Templates::from_config_map),
            TemplateKind::Secret => self.watch_source::<Secret>(source.clone(), Templates::from_secret),
        };
        self.template_watches.insert(source, task);
    }

    fn watch_source<K: Object + Resource<DynamicType = ()>>(
        &self,
        source: TemplateSource,
        read: fn(&K) -> Templates,
    ) -> AbortOnDropHandle<()> {
        let health_feed = Watched::Templates(source.clone()).health_feed(&self.inbox);
        self.watcher.watch_one_with_health(
            health_feed,
            &source.key.clone(),
            self.inbox.clone(),
            move |lookup: Lookup<Arc<K>>| {
                let templates = lookup.map(|object| tokio::task::block_in_place(|| Arc::new(read(&object))));
                Input::Templates(source.clone(), templates)
            },
        )
    }

    fn watch_followed(&mut self) {
        let Some(followers) = &self.followers else { return };
        for kind in DefinitionKind::ALL {
            let inbox = self.inbox.clone();
            let deliver = move |change| {
                let inbox = inbox.clone();
                async move { feed::deliver(&inbox, Input::Followed(kind, change)).await }
            };
            let watch =
                followers.clone().watch_definitions(kind, Watched::Followed(kind).health_feed(&self.inbox), deliver);
            self.other_watches.push(self.watcher.supervisor.spawn(Watched::Followed(kind).to_string(), watch));
        }
    }

    fn watch_admission_policies(&mut self) {
        for (name, object_kind) in AdmissionPolicies::objects() {
            let (key, inbox, input) = (Key::cluster_scoped(name), self.inbox.clone(), Input::AdmissionPolicy);
            let health_feed = Watched::AdmissionPolicy(name, object_kind).health_feed(&inbox);
            self.other_watches.push(match object_kind {
                PolicyObjectKind::ValidatingAdmissionPolicy => self
                    .watcher
                    .watch_one_with_health::<ValidatingAdmissionPolicy, _>(health_feed, &key, inbox, move |it| {
                        input(name, object_kind, it.map(|_| true))
                    }),
                PolicyObjectKind::ValidatingAdmissionPolicyBinding => {
                    self.watcher.watch_one_with_health(health_feed, &key, inbox, move |it| {
                        input(name, object_kind, it.map(|it: Arc<_>| denies(&it)))
                    })
                }
            });
        }
    }

    /// Updates the metrics, and records the Events, for a change to a release or a group.
    fn publish_change(&mut self, old: Option<Owner>, new: Option<Owner>) {
        if let Some((new, event)) =
            new.as_ref().and_then(|new| Some((new, status_change::later_version_event(old.as_ref(), new)?)))
        {
            warn!(namespace = new.meta().namespace, name = new.meta().name, "{}", event.message);
            self.recorder.record(new.object_ref(), event);
        }
        status_change::update_release_gauges(&self.metrics, old.as_ref(), new.as_ref());
        status_change::count_deliveries(&self.metrics, &mut self.deliveries, old.as_ref(), new.as_ref());
        if let Some((old, new)) = old.zip(new).filter(|(old, new)| old.meta().uid == new.meta().uid) {
            status_change::count_ended_attempts(&self.metrics, &old, &new);
            for event in status_change::events_between(&old, &new) {
                self.recorder.record(new.object_ref(), event);
            }
        }
    }
}

/// The `result` label of `yardmaster_cluster_dispatches_total`, for the answers that it counts.
fn dispatch_result(request: &Request, answer: &Answer) -> Option<&'static str> {
    match (request, answer) {
        (Request::Start(_), Answer::Run(_)) => Some("success"),
        (Request::Create(_), Answer::Failed(error)) if is_refusal(error) => Some("refused"),
        (Request::Create(_) | Request::Start(_), Answer::Failed(_)) => Some("error"),
        // Invalid params are the release's mistake, and say nothing about the worker.
        (_, Answer::Postponed(Reason::InvalidParams, _)) => None,
        (_, Answer::Postponed(..)) => Some("error"),
        _ => None,
    }
}
