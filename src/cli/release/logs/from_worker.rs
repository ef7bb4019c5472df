//! Printing whole logs straight from the worker, with the user's own credentials.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{AsyncBufReadExt, AsyncReadExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, LogParams};

use super::source::LogSource;
use crate::cli::cluster_access::connect;
use crate::cli::error::Error;
use crate::cli::terminal::{print, print_stderr};
use crate::logs::tasks::{self, TaskTry};
use crate::logs::text::sanitize_line;
use crate::runtime::client::{ApiError, Client};
use crate::tekton::{self, Run};

/// A longer line is printed in pieces.
const MAX_LINE_BYTES: u64 = 1 << 16;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct WorkerLogPrinter<'a> {
    source: &'a LogSource<'a>,
    namespace: &'a str,
    client: Client,
    /// For log streams, which `client`'s deadline would cut off.
    pods: Api<Pod>,
}

impl<'a> WorkerLogPrinter<'a> {
    pub fn new(source: &'a LogSource<'a>, config: kube::Config) -> Result<Self, Error> {
        let (namespace, client) = (&source.hub.namespace, connect(config.clone())?);
        Ok(Self { source, namespace, client, pods: Api::namespaced(config.try_into()?, namespace) })
    }

    /// Returns whether the run has any pods.
    pub async fn print(&self) -> Result<bool, Error> {
        if self.source.follow {
            return self.follow().await;
        }
        let mut has_pods = false;
        for task in self.tasks().await? {
            let Some(pod) = self.pod(&task).await? else { continue };
            has_pods = true;
            for container in tasks::started_steps(&pod) {
                self.print_step(&task, container).await?;
            }
        }
        Ok(has_pods)
    }

    /// Prints the logs of all tasks concurrently, and each task's steps in order.
    async fn follow(&self) -> Result<bool, Error> {
        let (mut seen, mut printers) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            let runs = self.client.collection_at(tekton::runs_path(self.namespace));
            let run = runs.get::<Run>(&self.source.record.name).await.map_err(self.failed_to("read the run"))?;
            for task in self.tasks().await? {
                if seen.contains(&task.pod) {
                    continue;
                }
                let Some(pod) = self.pod(&task).await?.filter(|pod| tasks::started_steps(pod).next().is_some()) else {
                    continue;
                };
                seen.insert(task.pod.clone());
                printers.push(async move {
                    for container in tasks::steps(&pod) {
                        self.print_step(&task, container).await?;
                    }
                    Ok::<_, Error>(())
                });
            }
            let drain = async {
                while printers.try_next().await?.is_some() {}
                Ok::<_, Error>(())
            };
            if run.is_none_or(|run| run.phase.has_ended() || Some(&run.uid) != self.source.record.uid.as_ref()) {
                return drain.await.map(|()| !seen.is_empty());
            }
            let (printed, ()) =
                tokio::join!(tokio::time::timeout(POLL_INTERVAL, drain), tokio::time::sleep(POLL_INTERVAL));
            printed.unwrap_or(Ok(()))?;
        }
    }

    async fn print_step(&self, task: &TaskTry, container: &str) -> Result<(), Error> {
        let (follow, step) = (self.source.follow, tasks::step_name(container));
        let prefix = self.source.line_prefix(&task.name, step);
        let (container, tail_lines) = (Some(container.to_owned()), self.source.tail.map(i64::from));
        let params = LogParams { container, follow, tail_lines, ..LogParams::default() };
        let stream = loop {
            let opened = tokio::time::timeout(OPEN_TIMEOUT, self.pods.log_stream(&task.pod, &params)).await;
            let opened =
                opened.map_err(|_| format!("worker {} did not send the log in time", self.source.record.cluster))?;
            match opened.map_err(ApiError::from) {
                // The step's image is still being pulled.
                Err(error) if error.code() == Some(400) && follow => {
                    if self.pod(task).await?.is_none_or(|pod| has_ended(&pod)) {
                        print_stderr(&format!("warning: step {step} of {} has no log: {error}", task.name));
                        return Ok(());
                    }
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
                opened => break opened.map_err(self.failed_to("read a log"))?,
            }
        };
        let (mut stream, mut line) = (std::pin::pin!(stream), Vec::new());
        while (&mut stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
            print(&format!("{prefix} {}\n", sanitize_line(&std::mem::take(&mut line))))?;
        }
        Ok(())
    }

    async fn tasks(&self) -> Result<Vec<TaskTry>, Error> {
        tasks::list(&self.client, self.namespace, self.source.record).await.map_err(self.failed_to("list TaskRuns"))
    }

    async fn pod(&self, task: &TaskTry) -> Result<Option<std::sync::Arc<Pod>>, Error> {
        task.read_pod(&self.client, self.namespace).await.map_err(self.failed_to("read a pod"))
    }

    fn failed_to(&self, step: &str) -> impl FnOnce(ApiError) -> Error {
        move |error| {
            format!("cannot {step} on {}: {error}. With --from-hub, the hub reads the logs", self.source.record.cluster)
                .into()
        }
    }
}

fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}
