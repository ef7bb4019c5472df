//! The one task that connects to a worker, probes it and watches its runs.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use jiff::Timestamp;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::{Instant, sleep};

use super::access::Access;
use super::connection_state::ConnectionState;
use super::credentials::{Credentials, ExpiringLogin};
use super::health::{MAX_RUN_BYTES, Outage, OutageReason};
use super::identity::{self, ActiveClaims, IdentityMatch};
use super::namespace_watch::{self, NamespaceEvent, NamespaceWatch};
use super::probe::{self, ProbeResult, probe};
use super::renewable_token::RenewableToken;
use super::run_counts::RunCounts;
use super::survey::{self, SurveyResult};
use super::{ClusterChange, ClusterClients, ClusterEvent, Denial, Health, Input, http_stack};
use crate::api::ClusterIdentity;
use crate::runtime::backoff;
use crate::runtime::client::{ApiError, Client, HttpStack, Limits, Selector};
use crate::runtime::config::Config;
use crate::runtime::feed::{self, Feed};
use crate::runtime::metrics::{ClusterMetrics, Metrics, RunOrigin};
use crate::runtime::object::Version;
use crate::runtime::standby::Leadership;
use crate::runtime::watch::{Change, Watch};
use crate::tekton::{self, Run, RunIdentity};
use crate::tunnel::{TunnelRoute, Tunnels};

/// Runs in one page of a list. A page may take this many times the largest object, 1.5 MiB.
const PAGE_SIZE: u32 = 50;

/// The pause before a worker with too many runs is listed again. Each such list costs all the memory that one may.
const RELIST_PAUSE: Duration = Duration::from_secs(60);

/// Requests under way at once for one worker's `ReportSource`s.
const COLLECTOR_REQUESTS: usize = 4;

/// How far the client's limit exceeds `workers.maxConcurrentRequests`. The release controller bounds its own requests,
/// to that key plus a few urgent ones. None may then wait inside the client, or it could be sent after a stop.
const SPARE_REQUESTS: usize = 20;

/// Makes what lies beneath a client, for each new pool of connections.
type NewStack = Arc<dyn Fn() -> kube::Result<HttpStack> + Send + Sync>;

/// Set once the hub leads, to the identity in the worker's status. Until then the connection only stays open and keeps
/// the worker's runs, and the worker is not ready.
pub type Takeover = Arc<SetOnce<Option<ClusterIdentity>>>;

/// What a connection is made from.
#[derive(Clone, PartialEq)]
pub struct ConnectionSettings {
    /// The way to the worker, or why there is none.
    pub access: Result<Arc<Access>, Outage>,
    /// The namespaces in which to watch this hub's runs. The empty name stands for all.
    pub namespaces: Vec<String>,
}

/// What all connections share.
#[derive(Clone)]
pub struct Connector {
    pub hub_id: String,
    pub hub: Client,
    pub claims: ActiveClaims,
    pub tunnels: Tunnels,
    pub config: Arc<Config>,
    pub clients: ClusterClients,
    pub metrics: Arc<Metrics>,
    pub events: Feed<ClusterEvent>,
    pub inbox: mpsc::Sender<Input>,
}

impl Connector {
    /// Keeps a worker connected with the latest `settings`, until their sender is dropped.
    pub(super) async fn keep_connected(
        self,
        cluster: String,
        takeover: Takeover,
        mut settings: watch::Receiver<ConnectionSettings>,
    ) -> prometheus::Result<()> {
        let metrics = self.metrics.add_cluster(&cluster)?;
        let mut connection = Connection {
            connector: self,
            cluster,
            metrics,
            namespaces: Vec::new(),
            denied: BTreeMap::new(),
            takeover,
            identity: None,
            state: ConnectionState::default(),
            resources_due: Instant::now(),
        };
        connection.publish(ClusterChange::Health(Health::Connecting)).await;
        loop {
            let current = settings.borrow_and_update().clone();
            tokio::select! {
                never = connection.maintain(current) => match never {},
                changed = settings.changed() => if changed.is_err() { break },
            }
        }
        connection.connector.clients.remove(&connection.cluster);
        connection.connector.clients.set_kueue(&connection.cluster, false);
        connection.publish(ClusterChange::Removed).await;
        connection.connector.metrics.remove_cluster(&connection.cluster);
        Ok(())
    }
}

struct Connection {
    connector: Connector,
    cluster: String,
    metrics: Arc<ClusterMetrics>,
    namespaces: Vec<String>,
    /// Those of `namespaces` that the hub may not watch.
    denied: BTreeMap<String, Denial>,
    takeover: Takeover,
    /// The identity of the cluster that was last used under this name, with any credentials.
    identity: Option<ClusterIdentity>,
    state: ConnectionState,
    /// When to count nodes and pods next. It is kept across sessions, so that reconnecting causes no extra counts.
    resources_due: Instant,
}

impl Connection {
    async fn maintain(&mut self, settings: ConnectionSettings) -> Infallible {
        if settings.namespaces != self.namespaces {
            // Until the new watches have listed, the lack of a run would mean nothing.
            self.set_health(Health::Connecting).await;
            self.publish(ClusterChange::WatchedNamespaces(settings.namespaces.clone())).await;
            self.denied.retain(|namespace, _| settings.namespaces.contains(namespace));
            self.namespaces = settings.namespaces;
            self.record_denials();
        }
        self.metrics.set_credential_expiry(settings.access.as_ref().ok().and_then(|access| access.expiry()));
        let access = match settings.access {
            Ok(access) => access,
            Err(outage) => {
                self.set_health(Health::Down(outage)).await;
                return std::future::pending().await;
            }
        };
        // Other credentials may lead to another cluster. An agent that has only dialled again does not.
        let former_address = self.state.address.replace(access.address());
        if matches!(*access, Access::Direct(_)) || former_address != self.state.address {
            (self.state.identity, self.state.resources, self.resources_due) =
                (None, SurveyResult::Unknown, Instant::now());
        }
        let (mut failures, mut login) = (0_u32, None);
        loop {
            let began = Instant::now();
            let Err(mut outage) = match &*access {
                Access::Direct(credentials) => self.run_sessions(&access, credentials, &mut login).await,
                Access::Tunnel { address, .. } => {
                    let route = Arc::new(TunnelRoute::new(self.connector.tunnels.clone(), address.clone()));
                    self.run_session(&access, Arc::new(move || Ok(route.clone().stack()))).await
                }
            };
            if outage.reason == OutageReason::Unauthorized {
                access.advice_if_rejected().clone_into(&mut outage.message);
            }
            // Keep the login unless it was at fault, so that an unreachable worker does not run its plugin at each try.
            login.take_if(|_| matches!(outage.reason, OutageReason::Unauthorized | OutageReason::BadCredentials));
            // A worker that fails right after each connect must not be tried at full speed.
            let had_settled =
                !matches!(self.state.health, Health::Down(_)) && began.elapsed() > self.config().watch_period.0;
            failures = if had_settled { 1 } else { failures.saturating_add(1) };
            let pause = if outage.reason == OutageReason::TooManyRuns {
                RELIST_PAUSE
            } else {
                backoff::delay(failures, Timestamp::now())
            };
            self.set_health(Health::Down(outage)).await;
            sleep(pause).await;
        }
    }

    /// Runs sessions until one fails. A renewed token goes into the session under way, and only a renewed certificate
    /// needs another. The worker stays ready meanwhile, and the earlier clients serve until the new ones are ready.
    async fn run_sessions(
        &mut self,
        access: &Access,
        credentials: &Credentials,
        kept_login: &mut Option<ExpiringLogin>,
    ) -> Result<Infallible, Outage> {
        let reason = if credentials.uses_cloud_identity() {
            OutageReason::CloudIdentityFailed
        } else {
            OutageReason::ExecFailed
        };
        let (cluster, no_login) = (self.cluster.clone(), |message| Outage::new(reason, message));
        let mut login = match kept_login.take().filter(|login| !login.has_expired(Timestamp::now())) {
            Some(login) => login,
            None => credentials.obtain_login().await.map_err(no_login)?,
        };
        loop {
            let (mut without_token, token) = (kept_login.insert(login.clone()).clone(), RenewableToken::default());
            token.set(without_token.login.take_token());
            let (config, in_use) = (credentials.to_config(&without_token), token.clone());
            let pings = http_stack::ping_interval(self.config().workers.probe_interval.0);
            let new_stack = Arc::new(move || Ok(in_use.add_to(http_stack::new(&config, pings)?)));
            let until_another_certificate = async {
                loop {
                    login = credentials.renew_login(&login, &cluster).await?;
                    let mut renewed = kept_login.insert(login.clone()).login.clone();
                    token.set(renewed.take_token());
                    if renewed != without_token.login {
                        return Ok(());
                    }
                }
            };
            tokio::select! {
                Err(outage) = self.run_session(access, new_stack) => return Err(outage),
                renewal = until_another_certificate => renewal.map_err(no_login)?,
            }
        }
    }

    /// Each session has new clients: after an outage, pooled connections are as dead as the one
    /// that failed, and finding that out would cost a deadline each.
    async fn run_session(&mut self, access: &Access, new_stack: NewStack) -> Result<Infallible, Outage> {
        // The clients share their connections, but each has its own limit, so that none waits for another.
        let observer = self.client(new_stack, 2)?;
        let requests = usize::from(self.config().workers.max_concurrent_requests.get());
        let dispatcher = observer.with_own_limit(requests + SPARE_REQUESTS);
        let collector = observer.with_own_limit(COLLECTOR_REQUESTS);
        let surveyor = observer.with_own_limit(2);
        // While the loop below awaits this client, the watches and surveys are not polled, and release no permit.
        let identifier = observer.with_own_limit(1);
        let (first_probe, takeover, leadership) =
            (probe(&observer).await?, self.takeover.clone(), Leadership::default());
        if takeover.initialized() {
            self.identify(access, &identifier).await?;
            leadership.begin();
        } else {
            self.set_health(Health::Connecting).await;
        }
        let (interval, pause) = (self.config().workers.probe_interval.0, self.config().workers.survey_interval.0);
        // A ping that fails breaks the watches, so it takes one to notice. A tunnel's pings reach only the agent.
        let is_pinged = matches!(access, Access::Direct(_))
            && !self.namespaces.is_empty()
            && http_stack::ping_interval(interval).is_some();
        let mut probes = std::pin::pin!(probe::repeat(observer.clone(), &first_probe, interval, is_pinged));
        self.record_probe(first_probe);
        // A proxy may answer pings for a server that hangs. A watch must then go silent as soon as a probe would fail.
        let within =
            is_pinged.then(|| interval + self.config().workers.request_timeout.0).filter(|_| observer.speaks_http2());
        let watch_period =
            self.config().watch_period.0.min(within.map_or(Duration::MAX, Watch::period_for_silence_after));
        let mut changes = futures::stream::select_all(
            self.namespaces.iter().map(|namespace| self.watch(&observer, namespace, watch_period, &leadership).boxed()),
        );

        let uid_due = Instant::now() + backoff::staggered(pause, Timestamp::now());
        let uid_surveys = survey::repeat(self.cluster.clone(), uid_due, pause, || survey::read_uid(surveyor.clone()));
        let resource_surveys = survey::repeat(self.cluster.clone(), self.resources_due, pause, || {
            survey::read_resources(surveyor.clone())
        });
        let (mut uid_surveys, mut resource_surveys) = (std::pin::pin!(uid_surveys), std::pin::pin!(resource_surveys));

        let (mut run_counts, mut clients) = (RunCounts::default(), Some((dispatcher, collector)));
        let mut unlisted: BTreeSet<_> = self.namespaces.iter().cloned().collect();
        loop {
            // A shard writes no status, so it has no use for a survey.
            let surveys = leadership.has_begun() && self.config().shard.is_none();
            if let Some((dispatcher, collector)) = clients.take_if(|_| leadership.has_begun() && unlisted.is_empty()) {
                self.connector.clients.open(&self.cluster, dispatcher, collector);
                self.set_health(Health::Ready).await;
            }
            tokio::select! {
                _ = takeover.wait(), if !leadership.has_begun() => {
                    self.identify(access, &identifier).await?;
                    leadership.begin();
                }
                Some((namespace, event)) = changes.next() => {
                    // A watch's first change is its list, and it comes with the watch open.
                    let is_first = unlisted.remove(&namespace);
                    match event.map_err(Outage::from_tekton)? {
                        NamespaceEvent::Changed(change) => {
                            // A later list may mean that another cluster has taken over the address.
                            if !is_first && matches!(change, Change::Listed(..)) && self.has_known_uid() {
                                self.record_uid(survey::read_uid(identifier.clone()).await?)?;
                            }
                            self.record_change(namespace.clone(), change, &mut run_counts).await?;
                            self.set_denial(namespace, None, &mut run_counts).await?;
                        }
                        NamespaceEvent::Denied(denial, error) => {
                            self.set_denial(namespace, Some(denial), &mut run_counts).await?;
                            if unlisted.is_empty() && self.is_denied_everywhere() {
                                return Err(error.into());
                            }
                        }
                    }
                }
                Some(probe_result) = probes.next() => {
                    self.record_probe(probe_result?);
                    self.report_state().await;
                }
                Some(uid) = uid_surveys.next(), if surveys => {
                    self.record_uid(if let SurveyResult::Known(uid) = uid { uid } else { None })?;
                    self.report_state().await;
                }
                Some(resources) = resource_surveys.next(), if surveys && clients.is_none() => {
                    (self.state.resources, self.resources_due) = (resources, Instant::now() + pause);
                    self.report_state().await;
                }
            }
        }
    }

    /// Fails if `worker` is not the cluster that has this worker's runs under way. Nothing that the worker says is
    /// published until this passes.
    async fn identify(&mut self, access: &Access, worker: &Client) -> Result<(), Outage> {
        // A shard has no runs.
        if self.config().shard.is_some() {
            return Ok(());
        }
        self.identity = self.identity.take().or_else(|| self.takeover.get()?.clone());
        let uid = match survey::read_uid(worker.clone()).await {
            Ok(uid) => uid,
            Err(error) if self.has_known_uid() && !self.connector.claims.sample(&self.cluster).is_empty() => {
                return Err(error.into());
            }
            // The UID is optional, and the next survey asks again.
            Err(_) => None,
        };
        let found = access.identity(uid);
        let identity_match = IdentityMatch::of(self.identity.as_ref(), &found);
        if identity_match != IdentityMatch::Same {
            // No further run may go to the former cluster while the claims are counted.
            if self.state.health == Health::Ready {
                self.set_health(Health::Connecting).await;
            }
            let mut claims = self.connector.claims.sample(&self.cluster);
            // The former cluster had unfinished runs, so a cache that shows no claim may only be behind.
            if claims.is_empty() && self.state.active_runs > Some(0) {
                claims = identity::read_claims(&self.connector.hub, &self.cluster).await.map_err(|error| {
                    Outage::new(
                        OutageReason::Unreachable,
                        format!("cannot tell which runs the worker must have: {error}"),
                    )
                })?;
            }
            identity_match.confirm(worker, &claims).await?;
        }
        (self.identity, self.state.identity) = (Some(found.clone()), Some(found));
        Ok(())
    }

    fn is_denied_everywhere(&self) -> bool {
        self.namespaces.iter().all(|namespace| self.denied.contains_key(namespace))
    }

    fn has_known_uid(&self) -> bool {
        self.identity.as_ref().is_some_and(|identity| identity.uid.is_some())
    }

    /// Another UID ends the session, so that the next one decides whether that cluster may be used.
    fn record_uid(&mut self, uid: Option<String>) -> Result<(), Outage> {
        let Some((identity, uid)) = self.identity.as_mut().zip(uid) else { return Ok(()) };
        if *identity.uid.get_or_insert_with(|| uid.clone()) != uid {
            return Err(Outage::new(
                OutageReason::Unreachable,
                "another cluster has begun to answer at the worker's address",
            ));
        }
        self.state.identity = Some(identity.clone());
        Ok(())
    }

    fn record_probe(&mut self, probe_result: ProbeResult) {
        self.connector.clients.set_kueue(&self.cluster, probe_result.has_kueue);
        self.state.last_probe = Some(probe_result);
    }

    /// A denied namespace's runs are forgotten, so that they do not take slots from other namespaces.
    async fn set_denial(
        &mut self,
        namespace: String,
        denial: Option<Denial>,
        run_counts: &mut RunCounts,
    ) -> Result<(), Outage> {
        if self.denied.get(&namespace).copied() == denial {
            return Ok(());
        }
        match denial {
            Some(denial) => {
                self.denied.insert(namespace.clone(), denial);
                run_counts.apply(&namespace, &Change::Listed(Vec::new(), Version::default()))?;
            }
            None => _ = self.denied.remove(&namespace),
        }
        self.publish(ClusterChange::Denial(namespace, denial)).await;
        self.record_denials();
        self.metrics.set_run_counts(RunOrigin::Dispatched, |phase| run_counts.count(phase));
        self.state.active_runs = Some(run_counts.active());
        self.report_state().await;
        Ok(())
    }

    fn record_denials(&mut self) {
        self.metrics.forbidden_namespaces.set(self.denied.len().try_into().unwrap_or(i64::MAX));
        self.state.denied_namespaces = namespace_watch::describe_denials(&self.connector.hub_id, &self.denied);
    }

    fn watch(
        &self,
        client: &Client,
        namespace: &str,
        period: Duration,
        leadership: &Leadership,
    ) -> impl Stream<Item = (String, Result<NamespaceEvent, ApiError>)> + use<> {
        let selector = Selector::labels(RunIdentity::selector(&self.connector.hub_id, &self.cluster));
        let (runs, restarts) =
            (client.collection_at(tekton::runs_path(namespace)), self.metrics.watch_restarts.clone());
        let max_list_bytes = MAX_RUN_BYTES / self.namespaces.len().clamp(1, 16);
        let new_watch = move || {
            Watch::new(runs.clone(), selector.clone(), period, restarts.clone()).with_max_list_bytes(max_list_bytes)
        };
        let (pause, leadership) = (self.config().workers.probe_interval.0, leadership.clone());
        NamespaceWatch { client: client.clone(), namespace: namespace.to_owned(), new_watch, pause, leadership }
            .into_stream()
    }

    fn client(&self, new_stack: NewStack, concurrency: usize) -> Result<Client, Outage> {
        let limits = Limits { deadline: self.config().workers.request_timeout.0, concurrency, page_size: PAGE_SIZE };
        let client = Client::with_stack(move || new_stack(), limits, self.metrics.request_duration.clone());
        // The library's own message may quote a line of the key.
        let message = "the certificates or key cannot be used: give whole PEM, an unencrypted key, and the server's \
                       CA if the hub's image has no root certificates";
        client.map_err(|_| Outage::new(OutageReason::BadCredentials, message))
    }

    async fn record_change(
        &mut self,
        namespace: String,
        change: Change<Run>,
        run_counts: &mut RunCounts,
    ) -> Result<(), Outage> {
        run_counts.apply(&namespace, &change)?;
        self.publish(ClusterChange::Runs(namespace, change)).await;
        self.metrics.set_run_counts(RunOrigin::Dispatched, |phase| run_counts.count(phase));
        if self.state.active_runs.replace(run_counts.active()) != Some(run_counts.active()) {
            self.report_state().await;
        }
        Ok(())
    }

    async fn set_health(&mut self, health: Health) {
        if health != Health::Ready {
            self.connector.clients.remove(&self.cluster);
        }
        self.metrics.up.set((health == Health::Ready).into());
        self.state.health = health.clone();
        self.publish(ClusterChange::Health(health)).await;
        self.report_state().await;
    }

    async fn publish(&self, change: ClusterChange) {
        self.connector.events.publish(ClusterEvent { cluster: self.cluster.clone(), change }).await;
    }

    async fn report_state(&self) {
        feed::deliver(
            &self.connector.inbox,
            Input::ConnectionState(self.cluster.clone(), Box::new(self.state.clone())),
        )
        .await;
    }

    fn config(&self) -> &Config {
        &self.connector.config
    }
}
