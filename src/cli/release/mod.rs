//! `yardmaster release`. Start at [`Args::run`].
//!
//! Most subcommands have a file of their name. Cancel, reject, retry and skip are in [`actions`], and every
//! action reaches the hub through [`submit`].

mod actions;
mod after;
mod amend;
mod approve;
mod calendar_choice;
mod create;
mod describe;
mod diff;
mod difference;
mod import;
mod list;
mod logs;
mod named_environment;
mod pause;
mod pick_approval;
mod read_args;
mod rollback;
mod stage_name;
mod stage_tables;
mod submit;
mod summary;
mod unpin;
mod until;
mod watch;

use self::actions::{CancelArgs, RejectArgs, StageActionArgs};
use self::submit::ActionArgs;
use super::cluster_access::{ClusterArgs, ScopeArgs};
use super::error::Error;
use crate::api::Verb;
use crate::runtime::config::Name;

/// Create releases, watch them, and act on them.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release list -A")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_name = "NAME")]
    namespace: Option<Name>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    Create(create::Args),
    #[command(aliases = ["ls", "get"])]
    List(list::Args),
    Describe(describe::Args),
    Diff(diff::Args),
    Watch(watch::Args),
    Logs(logs::Args),
    /// Start no more of a release's stages. A run under way finishes.
    #[command(after_help = "Example:\n  yardmaster release pause checkout-hbx6b --reason INC-77")]
    Pause(pause::Args),
    /// Resume a release that is paused, or held after a restore.
    #[command(after_help = "Example:\n  yardmaster release resume checkout-hbx6b")]
    Resume(pause::Args),
    /// Approve the stage that waits for approval, after showing what it would run.
    #[command(after_help = "Example:\n  yardmaster release approve checkout-hbx6b --reason CHG-1042")]
    Approve(approve::Args),
    /// Reject the stage that waits for approval, which cancels the release.
    #[command(after_help = "Example:\n  yardmaster release reject checkout-hbx6b --reason CHG-1042-denied")]
    Reject(RejectArgs),
    Amend(amend::Args),
    /// Cancel a release and its run under way. The run's finally tasks still run, and nothing is rolled back.
    #[command(after_help = "Example:\n  yardmaster release cancel checkout-hbx6b")]
    Cancel(CancelArgs),
    /// Run the failed or cancelled stages again.
    #[command(after_help = "Example:\n  yardmaster release retry checkout-hbx6b --cluster prod-eu")]
    Retry(StageActionArgs),
    /// Skip a release's current stage, and go on with the next.
    #[command(after_help = "Example:\n  yardmaster release skip checkout-hbx6b --stage test")]
    Skip(StageActionArgs),
    Rollback(rollback::Args),
    Unpin(unpin::Args),
    Import(import::Args),
    /// Make a release a hotfix: it ignores closed calendars and all but hard freezes, and goes ahead of older releases.
    #[command(after_help = "Example:\n  yardmaster release expedite checkout-hbx6b --reason INC-77")]
    Expedite(ActionArgs),
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let hub = async || self.cluster.client_in(&self.namespace().await?).await;
        match &self.command {
            Command::List(args) if args.all_namespaces => args.run(&self.cluster, "").await,
            Command::List(args) => args.run(&self.cluster, &self.namespace().await?).await,
            Command::Describe(args) => args.run(&self.cluster, &self.namespace().await?).await,
            Command::Diff(args) => args.run(&self.cluster, &self.namespace().await?).await,
            Command::Create(args) => args.run(&self.cluster, &hub().await?).await,
            Command::Watch(args) => args.run(&hub().await?).await,
            Command::Logs(args) => args.run(&self.cluster, &hub().await?).await,
            Command::Pause(args) => args.pause(&hub().await?).await,
            Command::Resume(args) => args.resume(&hub().await?).await,
            Command::Approve(args) => args.run(&hub().await?).await,
            Command::Reject(args) => args.run(&hub().await?).await,
            Command::Amend(args) => args.run(&hub().await?).await,
            Command::Cancel(args) => args.run(&hub().await?).await,
            Command::Expedite(args) => args.run(&hub().await?, Verb::Expedite).await,
            Command::Retry(args) => args.run(&hub().await?, Verb::Retry).await,
            Command::Skip(args) => args.run(&hub().await?, Verb::Skip).await,
            Command::Rollback(args) => args.run(&self.cluster, &hub().await?).await,
            Command::Unpin(args) => args.run(&hub().await?).await,
            Command::Import(args) => args.run(&hub().await?).await,
        }
    }

    async fn namespace(&self) -> Result<String, Error> {
        self.cluster.namespace(&ScopeArgs { namespace: self.namespace.clone(), all_namespaces: false }).await
    }
}
