//! `yardmaster release logs`. Start at [`Args::run`].
//!
//! The logs come [`from_worker`] if the user has credentials for the worker, and otherwise [`from_hub`].

mod default_stages;
mod from_hub;
mod from_worker;
mod source;

use std::collections::BTreeSet;
use std::path::PathBuf;

use futures::future::try_join_all;
use kube::ResourceExt;

use self::default_stages::default_stages;
use self::from_hub::HubLogPrinter;
use self::from_worker::WorkerLogPrinter;
use self::source::LogSource;
use super::stage_name::require_stage;
use crate::api::names::{MAX_LABEL, slug};
use crate::api::{ReleaseEvent, ReleaseGroup, RunRecord};
use crate::cli::cluster_access::{ClusterArgs, select_context};
use crate::cli::error::Error;
use crate::cli::flag_values;
use crate::cli::output::escape_controls;
use crate::cli::terminal::print_stderr;
use crate::logs::attempts::AttemptSelector;
use crate::logs::tasks::no_pods_message;
use crate::operations::client::NamespacedClient;
use crate::operations::lookup;
use crate::release::overview::{attempt_title, check_values, why_no_run};

/// Print the logs of a stage's steps.
///
/// The logs come from the worker, if your kubeconfig has a context with the worker's name. Otherwise the hub fetches
/// their last lines as a RunLog, for which you need the role yardmaster-logs.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release logs checkout-hbx6b --stage build --follow")]
pub struct Args {
    /// The release's object name, or what is released (such as checkout) for its newest release
    name: String,
    /// The stage [default: those that failed, or else those that run, or else the last that ran]
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Only the runs on this worker
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The attempt, from 1 [default: the last]
    #[arg(long, value_name = "NUMBER")]
    attempt: Option<i32>,
    /// Print the logs of the stage's rollback instead
    #[arg(long)]
    rollback: bool,
    /// Keep printing until the stage's runs end
    #[arg(short, long)]
    follow: bool,
    /// Only this many of each step's last lines
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// The worker's context [default: the one with the worker's name]
    #[arg(long, value_name = "NAME")]
    worker_context: Option<String>,
    /// The kubeconfig that has the worker's context [default: the hub's]
    #[arg(long, value_name = "FILE")]
    worker_kubeconfig: Option<PathBuf>,
    /// Ask the hub, even if you have a context for the worker
    #[arg(long, conflicts_with_all = ["worker_context", "worker_kubeconfig"])]
    from_hub: bool,
    /// How long to wait for each of the hub's answers
    #[arg(long, default_value = "60s", value_name = "DURATION", value_parser = flag_values::duration)]
    timeout: jiff::SignedDuration,
}

impl Args {
    pub async fn run(&self, cluster_args: &ClusterArgs, hub: &NamespacedClient) -> Result<(), Error> {
        let release = hub.release_or_newest(&self.name).await?;
        if let Some(stage) = &self.stage {
            require_stage(stage, &release, hub.calendar_of(&release).await.as_deref())?;
        }
        self.require_a_stage_with_runs(&release)?;
        // The command works without the group, if that is gone or the user may not read it.
        let group = release.group_name().map_or("", String::as_str);
        let group = lookup::get::<ReleaseGroup>(&hub.client, &hub.namespace, group).await.ok().flatten();
        let records = self.choose_runs(&release, group.as_deref())?;
        let mut sources = Vec::new();
        for record in &records {
            let (prefix, worker_config) =
                (run_prefix(record, &records), self.worker_config(cluster_args, &record.cluster).await?);
            let (follow, tail, timeout) = (self.follow, self.tail, self.timeout.unsigned_abs());
            sources.push(LogSource { hub, release: &release, record, prefix, worker_config, follow, tail, timeout });
        }
        if self.follow {
            return try_join_all(sources.iter().map(print_logs)).await.map(drop);
        }
        for source in &sources {
            print_logs(source).await?;
        }
        Ok(())
    }

    /// The runs that the flags select. Of an attempt that had no run, the user is told why.
    fn choose_runs<'a>(
        &'a self,
        release: &'a ReleaseEvent,
        group: Option<&'a ReleaseGroup>,
    ) -> Result<Vec<&'a RunRecord>, Error> {
        let (stage, cluster) = (self.stage.as_deref(), self.cluster.as_deref());
        let selector = AttemptSelector { stage, cluster, attempt: self.attempt, rollback: self.rollback };
        let recorded = selector.candidates(release, group);
        let selectors = for_each_stage(selector, release, &recorded);
        let select = |is_eligible: fn(&RunRecord) -> bool| {
            Vec::from_iter(selectors.iter().flat_map(|selector| selector.select(&recorded, is_eligible)))
        };
        let records = select(|record| record.uid.is_some());
        let last = select(|record| record.uid.is_some() || why_no_run(record).is_some());
        let is_of_interest = |record: &&RunRecord| self.stage.is_some() || !record.is_made_up_front();
        let without_a_run: Vec<_> = last.into_iter().filter(is_of_interest).filter_map(no_run_message).collect();
        let workers = BTreeSet::from_iter(records.iter().map(|record| &record.cluster));
        if records.is_empty() && !without_a_run.is_empty() {
            return Err(without_a_run.join("\n").into());
        } else if records.is_empty() {
            let name = escape_controls(&self.name);
            return Err(format!("no such run has started: see `yardmaster release describe {name}`").into());
        } else if self.worker_context.is_some() && workers.len() > 1 {
            return Err("the stage ran on several workers: pass --cluster with --worker-context".into());
        }
        without_a_run.iter().for_each(|line| print_stderr(&format!("note: {line}")));
        Ok(records)
    }

    fn require_a_stage_with_runs(&self, release: &ReleaseEvent) -> Result<(), Error> {
        if release.is_imported() {
            return Err(
                format!("release {} is an import, which runs nothing and so has no logs", release.name_any()).into()
            );
        }
        let Some(stage) = release.stages().iter().find(|it| it.verify && Some(&it.name) == self.stage.as_ref()) else {
            return Ok(());
        };
        let checks = release.execution().verification(&stage.name).into_iter().flat_map(|round| &round.checks);
        let values = String::from_iter(checks.map(|check| format!("\n  {}: {}", check.name, check_values(check))));
        Err(format!("stage {} checks metrics in the hub, and so has no logs{values}", stage.name).into())
    }

    /// The user's own credentials for `worker`, or `None` if the logs are to come from the hub.
    async fn worker_config(&self, cluster: &ClusterArgs, worker: &str) -> Result<Option<kube::Config>, Error> {
        let is_chosen = self.worker_context.is_some() || self.worker_kubeconfig.is_some();
        let kubeconfig = match cluster.read_kubeconfig(self.worker_kubeconfig.as_deref()) {
            Err(error) if is_chosen => return Err(error),
            Ok(kubeconfig) if !self.from_hub => kubeconfig,
            // A pod has no kubeconfig.
            _ => return Ok(None),
        };
        let names = || kubeconfig.contexts.iter().map(|context| &context.name);
        let own = names().find(|name| *name == worker).or_else(|| names().find(|name| slug(name, MAX_LABEL) == worker));
        let context = self.worker_context.as_ref().or(own).cloned();
        if context.is_none() && !is_chosen {
            return Ok(None);
        }
        select_context(kubeconfig, context.as_deref()).await.map(Some)
    }
}

/// One selector for each stage whose logs are wanted.
fn for_each_stage<'a>(
    selector: AttemptSelector<'a>,
    release: &ReleaseEvent,
    recorded: &[&'a RunRecord],
) -> Vec<AttemptSelector<'a>> {
    let fits = |record: &&RunRecord| record.uid.is_some() && !selector.select(&[record], |_| true).is_empty();
    let stages = default_stages(release.execution(), &Vec::from_iter(recorded.iter().copied().filter(fits)));
    // Without a stage, the selector takes the last that ran, and also tells of a later attempt that had no run.
    let last = selector.select(recorded, |record| record.uid.is_some()).first().map(|record| record.stage());
    if selector.stage.is_some() || selector.rollback || stages.iter().all(|stage| Some(*stage) == last) {
        return vec![selector];
    }
    stages.into_iter().map(|stage| AttemptSelector { stage: Some(stage), ..selector }).collect()
}

/// What tells the lines of one run from those of the others in `all`, such as `deploy on eu 1 : `.
fn run_prefix(record: &RunRecord, all: &[&RunRecord]) -> String {
    let has_other_stages = all.iter().any(|other| other.stage() != record.stage());
    let stage = if has_other_stages { format!("{} on ", record.stage()) } else { String::new() };
    let replica = record.replica.map(|replica| format!(" {replica}")).unwrap_or_default();
    if all.len() > 1 { format!("{stage}{}{replica} : ", record.cluster) } else { String::new() }
}

/// If the run's pods are gone, prints the log that the hub saved when the attempt failed.
async fn print_logs(source: &LogSource<'_>) -> Result<(), Error> {
    let Some(config) = source.worker_config.clone() else { return HubLogPrinter::new(source).print().await };
    if WorkerLogPrinter::new(source, config)?.print().await? {
        return Ok(());
    }
    HubLogPrinter::new(source).print_failure_log(no_pods_message(source.record).into()).await
}

fn no_run_message(record: &RunRecord) -> Option<String> {
    if record.is_check() {
        return record.is_failed_or_cancelled().then(|| format!("{}; a check has no logs", record.describe_failure()));
    }
    let location = if record.cluster.is_empty() { String::new() } else { format!(" on {}", record.cluster) };
    Some(format!("{}{location} had no run, and so has no logs: {}", attempt_title(record), why_no_run(record)?))
}
