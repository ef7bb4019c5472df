//! The steps' output, straight from the worker, with the caller's own credentials for it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use futures::{AsyncBufReadExt, AsyncReadExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, LogParams};
use regex::Regex;

use super::{Place, check_stage};
use crate::api::names::slug;
use crate::api::{ReleaseEvent, RunRecord};
use crate::cli::cluster_access::{connect, select};
use crate::cli::output::inert;
use crate::cli::style::Tone;
use crate::cli::{Error, note, print};
use crate::release::overview::{title, why_no_run};
use crate::runtime::client::{ApiError, Client, Selector};
use crate::tekton::{self, Run};

/// A longer line is printed in pieces.
const MAX_LINE: u64 = 1 << 16;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(30);

/// Print the logs of a stage's steps.
///
/// They come from the worker, through your kubeconfig's context of the worker's name.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release logs checkout-hbx6b --stage build --follow")]
pub struct Args {
    /// The release, or what it releases for the newest of those
    name: String,
    /// The stage [default: the last that ran]
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Only the runs on this worker
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The attempt, from 1 [default: the last]
    #[arg(long, value_name = "NUMBER")]
    attempt: Option<i32>,
    /// The stage's rollback instead
    #[arg(long)]
    rollback: bool,
    /// Go on until the stage's runs end
    #[arg(short, long)]
    follow: bool,
    /// Only this many of each step's last lines
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// The worker's context [default: the one of its name]
    #[arg(long, value_name = "NAME")]
    worker_context: Option<String>,
    /// The kubeconfig that has it [default: the hub's]
    #[arg(long, value_name = "FILE")]
    worker_kubeconfig: Option<PathBuf>,
}

/// One run, and the way to it.
struct Source<'a> {
    record: &'a RunRecord,
    namespace: &'a str,
    client: Client,
    pods: Api<Pod>,
    /// What tells its lines from those of the stage's other runs.
    prefix: String,
}

impl Args {
    pub async fn run(&self, place: &Place<'_>) -> Result<(), Error> {
        let release = place.release_to_look_at(&self.name).await?;
        if let Some(stage) = &self.stage {
            check_stage(stage, &release, place.calendar_of(&release).await.as_deref())?;
        }
        let records = self.choose(&release, |record| record.uid.is_some());
        let last = self.choose(&release, |record| record.uid.is_some() || why_no_run(record).is_some());
        let without_a_run: Vec<_> = last.into_iter().filter_map(has_no_run).collect();
        if records.is_empty() && !without_a_run.is_empty() {
            return Err(without_a_run.join("\n").into());
        } else if records.is_empty() {
            return Err(
                format!("no such run has started: see `yardmaster release describe {}`", inert(&self.name)).into()
            );
        } else if self.worker_context.is_some()
            && records.iter().map(|it| &it.cluster).collect::<BTreeSet<_>>().len() > 1
        {
            return Err("the stage ran on several workers: pass --cluster with --worker-context".into());
        }
        without_a_run.iter().for_each(|line| note(&format!("note: {line}")));
        let mut sources = Vec::new();
        for record in &records {
            let config = self.reach(place, &record.cluster).await?;
            let replica = record.replica.map(|replica| format!(" {}", replica.saturating_add(1))).unwrap_or_default();
            sources.push(Source {
                record,
                namespace: &place.namespace,
                client: connect(config.clone())?,
                pods: Api::namespaced(config.try_into()?, &place.namespace),
                prefix: if records.len() > 1 { format!("{}{replica} : ", record.cluster) } else { String::new() },
            });
        }
        if self.follow {
            return try_join_all(sources.iter().map(|source| self.follow_run(source))).await.map(drop);
        }
        for source in &sources {
            let pods = source.pods().await?;
            if pods.is_empty() {
                return Err(source.has_no_pods());
            }
            for (pod, container) in pods.iter().flat_map(|pod| started(pod).into_iter().map(move |it| (pod, it))) {
                self.copy(source, pod, container).await?;
            }
        }
        Ok(())
    }

    /// Of the attempts that `count`, the last at each of the stage's runs.
    fn choose<'a>(&self, release: &'a ReleaseEvent, count: fn(&RunRecord) -> bool) -> Vec<&'a RunRecord> {
        let fits = |record: &&RunRecord| {
            count(record)
                && record.is_rollback() == self.rollback
                && self.cluster.as_ref().is_none_or(|cluster| *cluster == record.cluster)
                && self.attempt.is_none_or(|attempt| attempt == record.attempt)
        };
        let newest_first = || release.ledger().pipeline_runs.iter().rev().filter(fits);
        let (stage, mut seen) =
            (self.stage.as_deref().or(newest_first().next().map(RunRecord::stage)), BTreeSet::new());
        let is_the_last =
            |record: &&'a RunRecord| seen.insert((record.replica, record.is_rollback().then_some(&record.cluster)));
        let mut records: Vec<_> =
            newest_first().filter(|record| Some(record.stage()) == stage).filter(is_the_last).collect();
        records.reverse();
        records
    }

    async fn reach(&self, place: &Place<'_>, worker: &str) -> Result<kube::Config, Error> {
        let kubeconfig = place.cluster.contexts(self.worker_kubeconfig.as_deref())?;
        let names = || kubeconfig.contexts.iter().map(|context| &context.name);
        let own = names().find(|name| *name == worker).or_else(|| names().find(|name| slug(name, 63) == worker));
        let context = self.worker_context.as_ref().or(own).cloned();
        if context.is_none() && self.worker_kubeconfig.is_none() {
            return Err(format!(
                "your kubeconfig has no context {worker}: pass --worker-context or --worker-kubeconfig"
            )
            .into());
        }
        select(kubeconfig, context.as_deref()).await
    }

    /// Tasks run side by side, and so do their logs. A task's steps come one after another.
    async fn follow_run(&self, source: &Source<'_>) -> Result<(), Error> {
        let (mut seen, mut copies) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            let runs = source.client.at(tekton::runs_path(source.namespace));
            let run = runs.get::<Run>(&source.record.name).await.map_err(source.failing("read the run"))?;
            for pod in source.pods().await? {
                if !started(&pod).is_empty() && seen.insert(pod.uid()) {
                    copies.push(async move {
                        for container in
                            pod.spec.iter().flat_map(|spec| &spec.containers).filter(|it| is_a_step(&it.name))
                        {
                            self.copy(source, &pod, &container.name).await?;
                        }
                        Ok::<_, Error>(())
                    });
                }
            }
            let drain = async {
                while copies.try_next().await?.is_some() {}
                Ok::<_, Error>(())
            };
            if run.is_none_or(|run| run.phase.has_ended()) {
                return drain.await.and_then(|()| if seen.is_empty() { Err(source.has_no_pods()) } else { Ok(()) });
            }
            let (copied, ()) =
                tokio::join!(tokio::time::timeout(POLL_INTERVAL, drain), tokio::time::sleep(POLL_INTERVAL));
            copied.unwrap_or(Ok(()))?;
        }
    }

    async fn copy(&self, source: &Source<'_>, pod: &Pod, container: &str) -> Result<(), Error> {
        let (name, step) = (pod.name_any(), container.strip_prefix("step-").unwrap_or(container));
        let task = pod.labels().get("tekton.dev/pipelineTask").unwrap_or(&name);
        let prefix = Tone::Busy.paint(&inert(&format!("[{}{task} : {step}]", source.prefix)));
        let (container, tail_lines) = (Some(container.to_owned()), self.tail.map(i64::from));
        let params = LogParams { container, follow: self.follow, tail_lines, ..LogParams::default() };
        let stream = loop {
            let opened = tokio::time::timeout(DEADLINE, source.pods.log_stream(&name, &params)).await;
            match opened
                .map_err(|_| format!("{} does not answer with the log", source.record.cluster))?
                .map_err(ApiError::from)
            {
                // Its image is still being pulled.
                Err(error) if error.code() == Some(400) && self.follow => {
                    if !source.pods().await?.iter().any(|it| it.uid() == pod.uid() && !has_ended(it)) {
                        note(&format!("warning: step {step} of {task} has no log: {error}"));
                        return Ok(());
                    }
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
                opened => break opened.map_err(source.failing("read a log"))?,
            }
        };
        let (mut stream, mut line) = (std::pin::pin!(stream), Vec::new());
        while (&mut stream).take(MAX_LINE).read_until(b'\n', &mut line).await? > 0 {
            print(&format!("{prefix} {}\n", readable(&std::mem::take(&mut line))))?;
        }
        Ok(())
    }
}

impl Source<'_> {
    async fn pods(&self) -> Result<Vec<Pod>, Error> {
        let selector = Selector::labels(format!("tekton.dev/pipelineRun={}", self.record.name));
        let listed = self.client.objects::<Pod>(self.namespace).pages::<Pod>(selector).all().await;
        let mut pods = listed.map_err(self.failing("list pods"))?;
        pods.sort_by_key(|pod| (pod.creation_timestamp(), pod.name_any()));
        Ok(pods)
    }

    fn failing(&self, step: &str) -> impl FnOnce(ApiError) -> Error {
        move |error| format!("cannot {step} on {}: {error}", self.record.cluster).into()
    }

    fn has_no_pods(&self) -> Error {
        let RunRecord { name, cluster, .. } = self.record;
        format!("PipelineRun {name} has no pods on {cluster}: none has been created, or they were pruned").into()
    }
}

fn has_no_run(record: &RunRecord) -> Option<String> {
    let place = if record.cluster.is_empty() { String::new() } else { format!(" on {}", record.cluster) };
    Some(format!("{}{place} had no run, and so has no logs: {}", title(record), why_no_run(record)?))
}

/// A sidecar's log never ends.
fn is_a_step(container: &str) -> bool {
    !container.starts_with("sidecar-")
}

/// In the order of the steps, which is not that of their statuses.
fn started(pod: &Pod) -> Vec<&str> {
    let statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let begun = statuses
        .filter(|it| it.state.as_ref().is_some_and(|state| state.running.is_some() || state.terminated.is_some()));
    let names = pod.spec.iter().flat_map(|spec| &spec.containers).map(|container| container.name.as_str());
    names.filter(|name| is_a_step(name) && begun.clone().any(|status| status.name == *name)).collect()
}

fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// Without its colours, which written out would bury the text.
fn readable(line: &[u8]) -> String {
    static COLOURS: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new("\x1b\\[[0-9;]*m").ok());
    let line = String::from_utf8_lossy(line);
    let line = line.trim_end_matches(['\r', '\n']);
    let plain = COLOURS.as_ref().map_or(line.into(), |colours| colours.replace_all(line, ""));
    plain.split('\t').map(inert).collect::<Vec<_>>().join("\t")
}
