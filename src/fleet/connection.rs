//! The one task that connects to a worker, probes it and watches its runs.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use k8s_openapi::apimachinery::pkg::version::Info;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use super::census::{self, Census};
use super::credentials::{Credentials, Grant};
use super::health::{Cause, Contact, Outage, Vitals};
use super::survey::{self, Finding};
use super::{Health, Input, Links, News, Update, socks};
use crate::api::names::abridge;
use crate::runtime::backoff;
use crate::runtime::client::{ApiError, Client, Limits, Selector};
use crate::runtime::config::Config;
use crate::runtime::feed::{self, Feed};
use crate::runtime::metrics::{ClusterMetrics, Metrics, Origin};
use crate::runtime::watch::{Change, Watch};
use crate::tekton::{self, Run, Stamp};

/// Runs in one page of a list. A page may take this many times the largest object, 1.5 MiB.
const PAGE: u32 = 50;

/// Between lists of a worker that has too many runs, each of which costs the most that one may.
const RELIST_PAUSE: Duration = Duration::from_secs(60);

/// Requests under way at once for one worker's `ReportSource`s.
const COLLECTOR_REQUESTS: usize = 4;

/// What a connection is made from.
#[derive(Clone, PartialEq)]
pub struct Access {
    /// Vetted, or why there are none.
    pub credentials: Result<Arc<Credentials>, Outage>,
    /// The namespaces in which to watch this hub's runs. The empty name stands for all.
    pub scopes: Vec<String>,
}

/// What all connections share.
#[derive(Clone)]
pub struct Connector {
    pub hub_id: String,
    pub config: Arc<Config>,
    pub links: Links,
    pub metrics: Arc<Metrics>,
    pub news: Feed<News>,
    pub fleet: mpsc::Sender<Input>,
}

impl Connector {
    /// Keeps a worker connected with the latest `access`, until its sender is dropped.
    pub(super) async fn supervise(
        self,
        cluster: String,
        mut access: watch::Receiver<Access>,
    ) -> prometheus::Result<()> {
        let metrics = self.metrics.add_cluster(&cluster)?;
        let mut connection = Connection {
            connector: self,
            cluster,
            metrics,
            scopes: Vec::new(),
            vitals: Vitals::default(),
            count_due: Instant::now(),
        };
        connection.publish(Update::Health(Health::Connecting)).await;
        loop {
            let current = access.borrow_and_update().clone();
            tokio::select! {
                never = connection.maintain(current) => match never {},
                changed = access.changed() => if changed.is_err() { break },
            }
        }
        connection.connector.links.close(&connection.cluster);
        connection.publish(Update::Removed).await;
        connection.connector.metrics.remove_cluster(&connection.cluster)
    }
}

struct Connection {
    connector: Connector,
    cluster: String,
    metrics: Arc<ClusterMetrics>,
    scopes: Vec<String>,
    vitals: Vitals,
    /// When to count nodes and pods next. It outlasts sessions, so that short ones cost no more counts.
    count_due: Instant,
}

impl Connection {
    async fn maintain(&mut self, access: Access) -> Infallible {
        if access.scopes != self.scopes {
            // Until the new watches have listed, the lack of a run would mean nothing.
            self.set_health(Health::Connecting).await;
            self.publish(Update::Watching(access.scopes.clone())).await;
            self.scopes = access.scopes;
        }
        self.metrics
            .set_credential_expiry(access.credentials.as_ref().ok().and_then(|credentials| credentials.expiry()));
        let credentials = match access.credentials {
            Ok(credentials) => credentials,
            Err(outage) => {
                self.set_health(Health::Down(outage)).await;
                return std::future::pending().await;
            }
        };
        // Other credentials may lead to another cluster.
        (self.vitals.address, self.vitals.uid) = (Some(credentials.address()), Finding::Unknown);
        (self.vitals.resources, self.count_due) = (Finding::Unknown, Instant::now());
        let (mut failures, mut grant) = (0_u32, None);
        loop {
            let began = Instant::now();
            let Err(outage) = self.sessions(&credentials, &mut grant).await;
            // A plugin is not run again for each try at a worker that is merely away.
            grant.take_if(|_| matches!(outage.cause, Cause::Unauthorized | Cause::BadCredentials));
            // A worker that fails right after each connect must not be tried at full speed.
            let had_settled = self.vitals.health == Health::Ready && began.elapsed() > self.config().watch_period.0;
            failures = if had_settled { 1 } else { failures.saturating_add(1) };
            let pause = if outage.cause == Cause::TooManyRuns {
                RELIST_PAUSE
            } else {
                backoff::delay(failures, Timestamp::now())
            };
            self.set_health(Health::Down(outage)).await;
            sleep(pause).await;
        }
    }

    /// One session for each grant. The worker stays ready from one to the next, and the last one's
    /// link serves until the next is open.
    async fn sessions(&mut self, credentials: &Credentials, held: &mut Option<Grant>) -> Result<Infallible, Outage> {
        let (cluster, exec_failed) = (self.cluster.clone(), |message| Outage::new(Cause::ExecFailed, message));
        let mut grant = match held.take().filter(|grant| !grant.has_expired(Timestamp::now())) {
            Some(grant) => grant,
            None => credentials.grant().await.map_err(exec_failed)?,
        };
        loop {
            let config = credentials.to_config(held.insert(grant.clone()));
            let renewed = tokio::select! {
                Err(outage) = self.session(&config) => return Err(outage),
                renewed = credentials.renew(&grant, &cluster) => renewed,
            };
            grant = renewed.map_err(exec_failed)?;
        }
    }

    /// Each session has new clients: after an outage, pooled connections are as dead as the one
    /// that failed, and finding that out would cost a deadline each.
    async fn session(&mut self, config: &kube::Config) -> Result<Infallible, Outage> {
        // Watching and probing have a client of their own, so that they never queue behind dispatch.
        let observer = self.client(config, 2)?;
        let dispatcher = self.client(config, self.config().workers.max_concurrent_requests.get().into())?;
        let collector = self.client(config, COLLECTOR_REQUESTS)?;
        let surveyor = self.client(config, 2)?;
        self.vitals.contact = Some(probe(&observer).await?);

        let mut changes =
            futures::stream::select_all(self.scopes.iter().map(|scope| self.watch(&observer, scope).boxed()));
        let interval = self.config().workers.probe_interval.0;
        let first = backoff::staggered(interval, Timestamp::now());
        let mut probes = std::pin::pin!(futures::stream::unfold((observer, first), async |(observer, pause)| {
            sleep(pause).await;
            Some((probe(&observer).await, (observer, interval)))
        }));

        // A shard writes no status, so it has no use for a survey.
        let (surveys, pause) = (self.config().shard.is_none(), self.config().workers.survey_interval.0);
        let uids = survey::repeat(self.cluster.clone(), Instant::now(), pause, || survey::uid(surveyor.clone()));
        let counts =
            survey::repeat(self.cluster.clone(), self.count_due, pause, || survey::resources(surveyor.clone()));
        let (mut uids, mut counts) = (std::pin::pin!(uids), std::pin::pin!(counts));

        let (mut census, mut clients) = (Census::default(), Some((dispatcher, collector)));
        let mut unlisted: BTreeSet<_> = self.scopes.iter().cloned().collect();
        loop {
            if let Some((dispatcher, collector)) = clients.take_if(|_| unlisted.is_empty()) {
                self.connector.links.open(&self.cluster, dispatcher, collector);
                self.set_health(Health::Ready).await;
            }
            tokio::select! {
                Some((scope, change)) = changes.next() => {
                    // A watch's first change is its list, and it comes with the watch open.
                    unlisted.remove(&scope);
                    self.take_change(scope, change.map_err(Outage::from_tekton)?, &mut census).await?;
                }
                Some(contact) = probes.next() => {
                    self.vitals.contact = Some(contact?);
                    self.report_vitals().await;
                }
                Some(uid) = uids.next(), if surveys => {
                    self.vitals.uid = uid;
                    self.report_vitals().await;
                }
                Some(resources) = counts.next(), if surveys && clients.is_none() => {
                    (self.vitals.resources, self.count_due) = (resources, Instant::now() + pause);
                    self.report_vitals().await;
                }
            }
        }
    }

    fn watch(
        &self,
        client: &Client,
        scope: &str,
    ) -> impl Stream<Item = (String, Result<Change<Run>, ApiError>)> + use<> {
        let selector = Selector::labels(Stamp::selector(&self.connector.hub_id, &self.cluster));
        let (runs, scope) = (client.at(tekton::runs_path(scope)), scope.to_owned());
        let watch = Watch::new(runs, selector, self.config().watch_period.0, self.metrics.watch_restarts.clone());
        watch
            .with_max_weight(census::MAX_WEIGHT / self.scopes.len().clamp(1, 16))
            .into_stream()
            .map(move |change| (scope.clone(), change))
    }

    fn client(&self, config: &kube::Config, concurrency: usize) -> Result<Client, Outage> {
        let limits = Limits { deadline: self.config().workers.request_timeout.0, concurrency, page: PAGE };
        let durations = self.metrics.request_duration.clone();
        let client = socks::stack(config).map_err(ApiError::from).and_then(|stack| match stack {
            Some(stack) => Ok(Client::over(stack, limits, durations)),
            None => Client::new(config.clone(), limits, durations),
        });
        // The library's own message may quote a line of the key.
        let message = "the certificates or key cannot be used: give whole PEM, an unencrypted key that matches its \
                       certificate, and the server's CA if the hub's image has no root certificates";
        client.map_err(|_| Outage::new(Cause::BadCredentials, message))
    }

    async fn take_change(&mut self, scope: String, change: Change<Run>, census: &mut Census) -> Result<(), Outage> {
        census.admit(&scope, &change)?;
        self.publish(Update::Runs(scope, change)).await;
        self.metrics.count_runs(Origin::Dispatched, |phase| census.count(phase));
        if self.vitals.active_runs.replace(census.active()) != Some(census.active()) {
            self.report_vitals().await;
        }
        Ok(())
    }

    async fn set_health(&mut self, health: Health) {
        if health != Health::Ready {
            self.connector.links.close(&self.cluster);
        }
        self.metrics.up.set((health == Health::Ready).into());
        self.vitals.health = health.clone();
        self.publish(Update::Health(health)).await;
        self.report_vitals().await;
    }

    async fn publish(&self, update: Update) {
        self.connector.news.publish(News { cluster: self.cluster.clone(), update }).await;
    }

    async fn report_vitals(&self) {
        feed::deliver(&self.connector.fleet, Input::Vitals(self.cluster.clone(), self.vitals.clone())).await;
    }

    fn config(&self) -> &Config {
        &self.connector.config
    }
}

/// Reading Tekton's group needs valid credentials, so this also notices a token that has expired
/// under an open watch.
async fn probe(client: &Client) -> Result<Contact, Outage> {
    let server: Info = client.read("/version").await?;
    let group: APIGroup = client.read(&format!("/apis/{}", tekton::GROUP)).await.map_err(Outage::from_tekton)?;
    let tekton_versions: Vec<_> = group.versions.iter().take(8).map(|served| abridge(&served.version, 32)).collect();
    if !tekton_versions.iter().any(|version| version == tekton::VERSION) {
        return Err(Outage::no_tekton());
    }
    Ok(Contact { time: Timestamp::now(), server_version: abridge(&server.git_version, 64), tekton_versions })
}
