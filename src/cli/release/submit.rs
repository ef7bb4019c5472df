//! Creating a `ReleaseAction`, and waiting for the hub to apply or refuse it.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use kube::ResourceExt;

use super::client::NamespacedClient;
use crate::api::{ActionPhase, ReleaseAction, ReleaseActionSpec, Verb};
use crate::cli::console::print;
use crate::cli::error::{Error, ExitError, ExitStatus, refused};
use crate::cli::output::{OutputArgs, escape_controls};
use crate::cli::{flag_values, lookup};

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
    pub async fn run(&self, hub: &NamespacedClient<'_>, verb: Verb) -> Result<(), Error> {
        self.submit(hub, ReleaseActionSpec::on(&*hub.release(&self.name).await?, verb, "")).await
    }

    pub async fn submit(&self, hub: &NamespacedClient<'_>, spec: ReleaseActionSpec) -> Result<(), Error> {
        let action = self.decide(hub, spec).await?;
        let message = action.status.as_ref().map_or("", |status| &status.message);
        self.report(&action, &[format!("release {}/{}: {message}", hub.namespace, self.name)])
    }

    /// Creates the action, and returns it once the hub has applied or refused it.
    pub async fn decide(
        &self,
        hub: &NamespacedClient<'_>,
        spec: ReleaseActionSpec,
    ) -> Result<Arc<ReleaseAction>, Error> {
        let by = hub.client.user_name().await.map_err(lookup::failed_to("find out your user name"))?;
        let (prefix, verb) = (format!("{}-", spec.action).to_lowercase(), as_a_verb(spec.action));
        let mut action = ReleaseAction::new("", ReleaseActionSpec { by, reason: self.reason.clone(), ..spec });
        (action.metadata.name, action.metadata.generate_name) = (None, Some(prefix));
        let created = hub.client.objects::<ReleaseAction>(&hub.namespace).create::<ReleaseAction>(&action).await;
        let name = created.map_err(lookup::failed_to(format!("{verb} {}", self.name)))?.name_any();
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

fn as_a_verb(action: Verb) -> String {
    match action {
        Verb::Rollback | Verb::GoBack => "roll back".to_owned(),
        other => other.to_string().to_lowercase(),
    }
}

async fn wait_for_decision(
    hub: &NamespacedClient<'_>,
    name: &str,
    timeout: Duration,
) -> Result<Arc<ReleaseAction>, Error> {
    let mut states = lookup::watch_object::<ReleaseAction>(&hub.client, &hub.namespace, name)?;
    let decided = async {
        loop {
            let action = states.try_next().await?.flatten().ok_or(format!("ReleaseAction {name} was deleted"))?;
            if action.status.is_some() {
                return Ok(action);
            }
        }
    };
    tokio::time::timeout(timeout, decided).await.unwrap_or_else(|_| {
        let message =
            format!("ReleaseAction {name} is stored, and takes effect once the hub answers: see `yardmaster check`");
        Err(ExitError(ExitStatus::TimedOut, message).into())
    })
}
