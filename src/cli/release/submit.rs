//! The flags that all actions have, and printing the hub's answer.

use std::sync::Arc;
use std::time::Duration;

use crate::api::{ActionPhase, ReleaseAction, ReleaseActionSpec, Verb};
use crate::cli::error::{Error, refused};
use crate::cli::flag_values;
use crate::cli::output::{OutputArgs, escape_controls};
use crate::cli::terminal::print;
use crate::operations::client::NamespacedClient;
use crate::operations::submit::{as_a_verb, create_action, wait_for_decision};

#[derive(clap::Args)]
pub struct ActionArgs {
    /// The release
    pub name: String,
    /// Your reason, which is recorded with the action
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// How long to wait for the hub's answer
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = flag_values::duration)]
    timeout: jiff::SignedDuration,
    #[command(flatten)]
    format: OutputArgs,
}

impl ActionArgs {
    pub fn timeout(&self) -> Duration {
        self.timeout.unsigned_abs()
    }

    /// Submits an action that has no flags of its own.
    pub async fn run(&self, hub: &NamespacedClient, verb: Verb) -> Result<(), Error> {
        self.submit(hub, ReleaseActionSpec::on(&*hub.release(&self.name).await?, verb, "")).await
    }

    pub async fn submit(&self, hub: &NamespacedClient, spec: ReleaseActionSpec) -> Result<(), Error> {
        let action = self.decide(hub, spec).await?;
        let message = action.status.as_ref().map_or("", |status| &status.message);
        self.report(&action, &[format!("release {}/{}: {message}", hub.namespace, self.name)])
    }

    /// Creates the action, and returns it once the hub has applied or refused it.
    pub async fn decide(&self, hub: &NamespacedClient, spec: ReleaseActionSpec) -> Result<Arc<ReleaseAction>, Error> {
        let name = create_action(hub, ReleaseActionSpec { reason: self.reason.clone(), ..spec }, &self.name).await?;
        wait_for_decision(hub, &name, self.timeout()).await
    }

    /// Prints `lines` if the action was applied, and fails if it was refused.
    pub fn report(&self, action: &ReleaseAction, lines: &[String]) -> Result<(), Error> {
        let (is_applied, message) =
            action.status.as_ref().map(|it| (it.phase == ActionPhase::Applied, &*it.message)).unwrap_or_default();
        let to_text = |_: &_| lines.iter().filter(|_| is_applied).map(|line| escape_controls(line) + "\n").collect();
        print(&self.format.output.render(action, to_text)?)?;
        let verb = as_a_verb(action.spec.action);
        if is_applied { Ok(()) } else { Err(refused(format!("the hub refuses to {verb} {}: {message}", self.name))) }
    }
}
