//! Carrying out the fleet controller's jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, info};

use super::connection::{ConnectionSettings, Takeover};
use super::controller::Job;
use super::registration::Write;
use super::{Connector, FleetController, Input};
use crate::api::WorkerCluster;
use crate::runtime::client::{ApiError, Client, Collection, log_failure};
use crate::runtime::controller::Executor;
use crate::runtime::events::Recorder;
use crate::runtime::object::Key;
use crate::runtime::object_watch::Watcher;

pub struct FleetExecutor {
    clusters: Collection,
    watcher: Watcher,
    recorder: Recorder,
    connector: Connector,
    connections: BTreeMap<String, watch::Sender<ConnectionSettings>>,
    takeovers: BTreeMap<String, Takeover>,
    /// Each worker's task. It outlives its entry in `connections` until it has published the worker's removal.
    tasks: BTreeMap<String, AbortOnDropHandle<()>>,
    secret_watches: BTreeMap<Key, AbortOnDropHandle<()>>,
}

impl Executor<FleetController> for FleetExecutor {
    fn execute(&mut self, job: Job) -> Option<BoxFuture<'static, Input>> {
        let clusters = self.clusters.clone();
        match job {
            Job::Register(name, write) => return Some(report_write(name, register(clusters, *write))),
            Job::WriteStatus(cluster, status) => {
                let name = cluster.name_any();
                return Some(report_write(
                    name,
                    async move { clusters.replace_status(&*cluster, &status).await.map(Some) },
                ));
            }
            Job::Connect(name, settings) => self.connect(name, settings),
            Job::TakeOver(name, identity) => drop(self.takeovers.entry(name).or_default().set(identity)),
            Job::ReplaceClaims { before, after } => self.connector.claims.replace(&before, &after),
            Job::Disconnect(name) => {
                info!(cluster = name, "disconnecting");
                self.connections.remove(&name);
                self.takeovers.remove(&name);
            }
            Job::WatchSecret(key) => {
                let (inbox, secret) = (self.connector.inbox.clone(), key.clone());
                let task =
                    self.watcher.watch_one(&key, inbox, move |lookup| Input::OtherSecret(secret.clone(), lookup));
                self.secret_watches.insert(key, task);
            }
            Job::UnwatchSecret(key) => drop(self.secret_watches.remove(&key)),
            Job::Record(object, event) => self.recorder.record(object, event),
        }
        None
    }
}

impl FleetExecutor {
    pub fn new(hub: &Client, watcher: Watcher, recorder: Recorder, connector: Connector) -> Self {
        Self {
            clusters: hub.objects::<WorkerCluster>(""),
            watcher,
            recorder,
            connector,
            connections: BTreeMap::new(),
            takeovers: BTreeMap::new(),
            tasks: BTreeMap::new(),
            secret_watches: BTreeMap::new(),
        }
    }

    fn connect(&mut self, name: String, settings: ConnectionSettings) {
        if let Some(connection) = self.connections.get(&name) {
            info!(cluster = name, "the credentials changed; connecting again");
            connection.send_modify(|current| *current = settings);
            return;
        }
        self.tasks.retain(|_, task| !task.is_finished());
        let ((sender, receiver), takeover) =
            (watch::channel(settings), self.takeovers.entry(name.clone()).or_default().clone());
        let (predecessor, connector, cluster) = (self.tasks.remove(&name), self.connector.clone(), name.clone());
        let task = self.watcher.supervisor.spawn_finite(format!("worker {name}"), async move {
            // If a worker is removed and added again, the old task's last events must come before the new task's first.
            if let Some(predecessor) = predecessor {
                let _ = predecessor.await;
            }
            if let Err(error) = connector.keep_connected(cluster.clone(), takeover, receiver).await {
                error!(cluster, %error, "cannot keep the worker's metrics");
            }
        });
        self.connections.insert(name.clone(), sender);
        self.tasks.insert(name, task);
    }
}

type Written = Result<Option<Arc<WorkerCluster>>, ApiError>;

async fn register(clusters: Collection, write: Write) -> Written {
    match write {
        Write::Create(cluster) => clusters.create(&cluster).await.map(Some),
        Write::Replace(cluster) => clusters.replace(&cluster).await.map(Some),
        Write::Delete(cluster) => clusters.delete(&cluster).await.map(|()| None),
    }
}

fn report_write(name: String, write: impl Future<Output = Written> + Send + 'static) -> BoxFuture<'static, Input> {
    let report = |result: Written| {
        log_failure(&result, "write WorkerCluster", &name);
        Input::Written(name, result)
    };
    write.map(report).boxed()
}
