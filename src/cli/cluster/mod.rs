//! `yardmaster cluster`. Start at [`Args::run`]. Registering a worker is in [`add`] and [`invite`].

mod account;
mod add;
mod agent_manifests;
mod invite;
mod registration;
mod remove;
mod tables;

use kube::ResourceExt;
use serde_json::Value;

use super::cluster_access::ClusterArgs;
use super::error::Error;
use super::output::{self, Format, OutputArgs};
use super::terminal::{print, print_stderr};
use crate::api::WorkerCluster;
use crate::operations::lookup::{self, failed_to};
use crate::runtime::client::{Client, Selector};

/// Register, inspect, pause and remove workers.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster cluster list")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    hub: ClusterArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    Add(add::Args),
    Invite(invite::Args),
    /// List the workers, and their health.
    #[command(aliases = ["ls", "get"], after_help = "Example:\n  yardmaster cluster list -l tier=prod")]
    List {
        /// Only workers that match this label selector, as in kubectl
        #[arg(short = 'l', long, value_name = "SELECTOR")]
        selector: Option<String>,
        #[command(flatten)]
        format: OutputArgs,
    },
    /// Show a worker's health, limits and runs under way.
    #[command(after_help = "Example:\n  yardmaster cluster describe prod-eu")]
    Describe {
        /// The worker
        name: String,
        #[command(flatten)]
        format: OutputArgs,
    },
    /// Start no more stages on a worker. Runs under way finish, and rollbacks still start.
    #[command(after_help = "Example:\n  yardmaster cluster pause prod-eu --reason \"node upgrade\"")]
    Pause {
        /// The worker
        name: String,
        /// Why, for whoever finds the worker paused
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Let stages start on a worker again.
    #[command(after_help = "Example:\n  yardmaster cluster resume prod-eu")]
    Resume {
        /// The worker
        name: String,
    },
    /// Delete a worker's registration and its Secret. Nothing on the worker is changed.
    #[command(aliases = ["rm", "delete"], after_help = "Example:\n  yardmaster cluster remove prod-eu")]
    Remove {
        /// The worker
        name: String,
        /// Remove it even if it has runs under way. Their releases then wait until it is registered again, or until a
        /// person acts.
        #[arg(long)]
        force: bool,
    },
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let client = self.hub.client();
        match &self.command {
            Command::Add(add) => add.run(&self.hub).await,
            Command::Invite(invite) => invite.run(&self.hub).await,
            Command::List { selector, format } => list(&client.await?, selector.clone(), format.output).await,
            Command::Describe { name, format } => describe(&client.await?, name, format.output).await,
            Command::Pause { name, reason } => pause(&client.await?, name, reason.as_deref()).await,
            Command::Resume { name } => resume(&client.await?, name).await,
            Command::Remove { name, force } => {
                remove::run(&client.await?, name, *force, &self.hub.hub_namespace.0).await
            }
        }
    }
}

async fn list(client: &Client, selector: Option<String>, format: Format) -> Result<(), Error> {
    let workers = lookup::list::<WorkerCluster>(client, "", selector.map(Selector::labels).unwrap_or_default()).await?;
    if workers.is_empty() && format == Format::Table {
        print_stderr("No workers found. Register one with `yardmaster cluster add CONTEXT`.");
        return Ok(());
    }
    Ok(print(&format.render(&output::kubernetes_list(&workers), |_| tables::list(&workers))?)?)
}

async fn describe(client: &Client, name: &str, format: Format) -> Result<(), Error> {
    let worker = lookup::require::<WorkerCluster>(client, "", name).await?;
    let releases = lookup::current_releases_if_permitted(client, "").await?.unwrap_or_default();
    Ok(print(&format.render(&worker, |worker| tables::describe(worker, &releases))?)?)
}

async fn pause(client: &Client, name: &str, reason: Option<&str>) -> Result<(), Error> {
    let worker = lookup::require::<WorkerCluster>(client, "", name).await?;
    // Pausing again with nothing to say keeps what is on record.
    if !worker.spec.paused || reason.is_some() {
        // A pause may be urgent, so it does not fail for want of a name.
        let by = client.user_name().await.ok();
        change(client, &worker, worker.pause_patch(by.as_deref(), reason)).await?;
    }
    Ok(print(&format!("worker {name} paused\n"))?)
}

async fn resume(client: &Client, name: &str) -> Result<(), Error> {
    let worker = lookup::require::<WorkerCluster>(client, "", name).await?;
    change(client, &worker, WorkerCluster::resume_patch()).await?;
    Ok(print(&format!("worker {name} resumed\n"))?)
}

async fn change(client: &Client, worker: &WorkerCluster, patch: Value) -> Result<(), Error> {
    let name = worker.name_any();
    let changed = client.collection_of(worker).merge_patch::<WorkerCluster>(&name, patch).await;
    changed.map(drop).map_err(failed_to(format!("change worker {name}")))
}
