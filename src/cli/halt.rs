//! `yardmaster halt` and `yardmaster resume`.

use jiff::SignedDuration;

use super::cluster_access::ClusterArgs;
use super::error::Error;
use super::flag_values;
use super::output::escape_controls;
use super::terminal::print;
use crate::operations::halt::{Halt, UNACKNOWLEDGED_HALT_NOTE, confirm_halt, end_halt};

/// Start no more stages anywhere, until `yardmaster resume`.
///
/// Runs under way finish. Rollbacks and cancels still work, and so do expedited releases, unless you pass --hard. The
/// command succeeds once the hub has acknowledged the halt.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster halt --reason INC-77")]
pub struct HaltArgs {
    /// The reason for the halt, which every waiting release shows
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Stop expedited releases too
    #[arg(long)]
    hard: bool,
    /// How long to wait for the hub to acknowledge the halt; 0s skips the wait
    #[arg(long, default_value = "45s", value_name = "DURATION", value_parser = flag_values::duration)]
    timeout: SignedDuration,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// End a `yardmaster halt`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster resume")]
pub struct ResumeArgs {
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl HaltArgs {
    /// Nothing optional, such as looking up the user's name, can make a halt fail.
    pub async fn run(self) -> Result<(), Error> {
        let client = self.cluster.client().await?;
        let halt = Halt { by: client.user_name().await.ok(), reason: self.reason, hard: self.hard };
        let stored = halt.store(&client).await?;
        let outcome = match self.timeout.is_zero() {
            true => format!("The halt is stored, but stages may still start. {UNACKNOWLEDGED_HALT_NOTE}\n"),
            false => confirm_halt(&client, &stored, self.timeout).await? + "\nTo go on: yardmaster resume\n",
        };
        Ok(print(&outcome)?)
    }
}

impl ResumeArgs {
    pub async fn run(self) -> Result<(), Error> {
        let sentences = end_halt(&self.cluster.client().await?).await?;
        Ok(print(&String::from_iter(sentences.iter().map(|it| escape_controls(it) + "\n")))?)
    }
}
