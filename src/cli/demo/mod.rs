//! `yardmaster demo`. Start at [`Args::run`].

mod fleet;
mod merges;
mod progress;

use std::net::Ipv4Addr;

use futures::future::try_join_all;
use tokio_util::task::AbortOnDropHandle;

use self::fleet::{APPROVERS, DIALS_HOME, DemoFleet};
use self::merges::{CANDIDATE_NAMESPACE, Merges, things_to_try};
use self::progress::run_step;
use super::error::Error;
use super::names;
use super::status::Layout;
use super::terminal::print;
use super::ui::LocalBoard;
use crate::api::Phase;
use crate::hub::Hub;
use crate::runtime::client::Client;
use crate::runtime::metrics::Metrics;
use crate::runtime::shutdown;
use crate::sandbox::{Programs, Sandbox};

/// Take four merges towards production across three workers, on real API servers on this machine.
///
/// The first run installs etcd, kube-apiserver and kubectl into a cache folder. The workers have no nodes: a simulator
/// stands in for Tekton, and no step really runs.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster demo --keep")]
pub struct Args {
    /// Keep the clusters running until Ctrl-C, so that you can open the board and try other commands
    #[arg(long)]
    keep: bool,

    /// Also send a merge to production whose deployment fails, to see it rolled back
    #[arg(long)]
    fail: bool,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let stop = shutdown::on_signal()?;
        let interrupted = || Error::from("interrupted");
        let programs = stop.run_until_cancelled(Programs::ensure()).await.ok_or_else(interrupted)??;
        let sandbox = Sandbox::start(&programs).await?;
        let mut phase = None;
        let result = stop.run_until_cancelled(self.run_in_sandbox(&programs, &sandbox, &mut phase)).await;
        sandbox.stop().await;
        result.transpose()?;
        match phase.ok_or_else(interrupted)? {
            Phase::Completed => Ok(()),
            phase => Err(format!("the release ended as {phase}").into()),
        }
    }

    /// Sets `phase` as soon as the last release to production has ended. With `--keep`, this function goes on until it
    /// is cancelled.
    async fn run_in_sandbox(
        &self,
        programs: &Programs,
        sandbox: &Sandbox,
        phase: &mut Option<Phase>,
    ) -> Result<(), Error> {
        let fleet = run_step("Starting a hub and three workers", DemoFleet::start(programs, sandbox)).await?;
        let hub = Hub::listen(fleet.hub_config()?).await?;
        fleet.agent_address.balancer.forward_to(hub.agents_address().map(|address| address.to_string()));
        let (address, metrics, user) = (hub.address(), hub.metrics(), hub.watcher()?);
        // The hub's shutdown token is never cancelled: its cluster is deleted too, so it has nothing to finish.
        let hub = AbortOnDropHandle::new(tokio::spawn(hub.run(Default::default())));

        let steps = async {
            let _agent = AbortOnDropHandle::new(tokio::spawn(fleet.invite_worker(&user).await?.run()));
            let step = format!("Registering two workers by Secret, and {DIALS_HOME} by an agent that dials home");
            print(&run_step(&step, fleet.register_workers(&user)).await?)?;
            let release = Merges::new(&fleet, &user).run(self.fail).await?;
            print(&format!("{}\n", fleet.kubectl(&["get", "releases", "-A"]).await?))?;
            print(&format!("$ yardmaster status -A\n{}\n", status_table(&user.client).await?))?;
            print(&run_step("Collecting the reports", fleet.reports(&user, &release)).await?)?;
            print(&format!("\nPer-cluster metrics, from http://{address}/metrics\n{}", cluster_metrics(&metrics)?))?;
            *phase = Some(release.phase());
            if self.keep {
                serve_boards(&fleet, &user.client).await?;
            } else {
                print("\nTo approve a candidate yourself, and to see the release board: yardmaster demo --keep\n")?;
            }
            Ok(())
        };
        tokio::select! {
            result = steps => result,
            result = hub => Ok(result??),
        }
    }
}

/// Serves the board as the administrator, who has created the releases, and as each person who may approve them.
async fn serve_boards(fleet: &DemoFleet, administrator: &Client) -> Result<(), Error> {
    let listen = async |client: &Client, namespace: &str| {
        LocalBoard::listen(
            (Ipv4Addr::LOCALHOST, 0).into(),
            client,
            namespace.to_owned(),
            fleet.hub_config()?.namespace.0,
        )
        .await
    };
    let own = listen(administrator, "").await?;
    let (mut text, mut boards) = (format!("\nThe release board is at {}\n", own.url), vec![own]);
    for approver in APPROVERS {
        let board = listen(&fleet.client_of(approver)?, CANDIDATE_NAMESPACE).await?;
        text += &format!("To approve as {approver}: {}\n", board.url);
        boards.push(board);
    }
    print(&(text + &usage_instructions(fleet)))?;
    try_join_all(boards.into_iter().map(LocalBoard::serve)).await.map(drop)
}

async fn status_table(client: &Client) -> Result<String, Error> {
    let rows = Vec::from_iter(names::read_all(client, "").await?.into_iter().map(|known| known.status));
    Ok(Layout { has_namespaces: true, is_wide: false }.text(&rows, jiff::Timestamp::now()))
}

fn usage_instructions(fleet: &DemoFleet) -> String {
    let lines = Vec::from_iter(fleet.shell_setup().into_iter().chain(things_to_try())).join("\n  ");
    format!(
        "\nThe fleet stays up until Ctrl-C. In another terminal:\n\n  {lines}\n\n\
         That kubeconfig has a context for each worker too.\n"
    )
}

/// The per-cluster counters and gauges that are not zero.
fn cluster_metrics(metrics: &Metrics) -> Result<String, Error> {
    let is_shown =
        |line: &&str| line.starts_with("yardmaster_cluster_") && !line.contains("_seconds") && !line.ends_with(" 0");
    Ok(metrics.encode()?.lines().filter(is_shown).flat_map(|line| [line, "\n"]).collect())
}
