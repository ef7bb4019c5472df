//! `yardmaster release pause` and `resume`.

use std::time::Duration;

use crate::api::Verb;
use crate::cli::error::Error;
use crate::cli::flag_values;
use crate::cli::terminal::{print, print_stderr};
use crate::operations::client::NamespacedClient;
use crate::operations::pause::{PauseChange, pause_or_resume};

/// A resume is done once it is stored, so it waits for the hub only as long as a healthy one needs.
const MAX_WAIT_TO_RESUME: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The release
    name: String,
    /// Your reason, which is recorded with the release
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// How long to wait for the hub to acknowledge it
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = flag_values::duration)]
    timeout: jiff::SignedDuration,
}

impl Args {
    pub async fn pause(&self, hub: &NamespacedClient) -> Result<(), Error> {
        self.change(hub, Verb::Pause, self.timeout.unsigned_abs()).await?.acknowledgement?;
        Ok(print(&format!("release {}/{} paused\n", hub.namespace, self.name))?)
    }

    pub async fn resume(&self, hub: &NamespacedClient) -> Result<(), Error> {
        self.change(hub, Verb::Resume, self.timeout.unsigned_abs().min(MAX_WAIT_TO_RESUME)).await?;
        Ok(print(&format!("release {}/{} resumed\n", hub.namespace, self.name))?)
    }

    async fn change(&self, hub: &NamespacedClient, verb: Verb, timeout: Duration) -> Result<PauseChange, Error> {
        let change =
            pause_or_resume(hub, &*hub.release(&self.name).await?, (verb, self.reason.clone()), timeout).await?;
        if let Err(error) = &change.record {
            print_stderr(&format!("warning: the release is changed, but your name is not on record: {error}"));
        }
        Ok(change)
    }
}
