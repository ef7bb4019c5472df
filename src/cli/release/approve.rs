//! `yardmaster release approve`.

use std::io::Write;

use super::difference::comparison_text;
use super::pick_approval::pick_approval;
use super::stage_name::require_stage;
use super::submit::ActionArgs;
use super::summary::summary_text;
use crate::api::{ReleaseActionSpec, Verb};
use crate::cli::error::Error;
use crate::cli::names;
use crate::cli::output::escape_controls;
use crate::cli::terminal::confirm;
use crate::operations::approval::{approval_summary, read_for_approval};
use crate::operations::client::NamespacedClient;
use crate::operations::compare::change_from_deployed;
use crate::operations::observed::ObservedRelease;
use crate::release::versions::release_name;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    action: ActionArgs,
    /// The stage to approve, if the release waits for several approvals
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Approve only if the release still has this digest, from a notification or `describe`. Implies --yes.
    #[arg(long)]
    digest: Option<String>,
}

impl Args {
    pub async fn run(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let observed = read_for_approval(hub, &self.action.name, self.action.timeout()).await?;
        let release = &observed.release;
        if let Some(stage) = &self.stage {
            require_stage(stage, release, observed.calendar.as_deref())?;
        }
        let offer = pick_approval(release, self.stage.as_deref(), self.digest.as_deref())?;
        let summary = approval_summary(hub, &observed, &offer).await?;
        let change = if summary.is_shared { Ok(String::new()) } else { change_text(hub, &observed, offer.stage).await };
        let unknown =
            |error: Error| format!("\n{}\n", escape_controls(&format!("What is deployed now is unknown: {error}")));
        let _ = writeln!(std::io::stderr(), "{}{}", summary_text(summary.details), change.unwrap_or_else(unknown));
        if !self.yes && self.digest.is_none() && !confirm("Approve?", "--yes, or --digest")? {
            return Err("nothing was approved".into());
        }
        self.action
            .submit(
                hub,
                ReleaseActionSpec {
                    digest: Some(offer.digest.to_owned()),
                    ..ReleaseActionSpec::on(release, Verb::Approve, "")
                },
            )
            .await
    }
}

async fn change_text(hub: &NamespacedClient, observed: &ObservedRelease, stage: &str) -> Result<String, Error> {
    let names = names::read_named(&hub.client, &hub.namespace, &release_name(&observed.release)).await?;
    let Some(change) = change_from_deployed(hub, &names, observed, stage).await else { return Ok(String::new()) };
    let titled =
        |(title, comparison): &(String, _)| format!("{}:\n{}", escape_controls(title), comparison_text(comparison));
    Ok(format!("\n{}\n{}", escape_controls(&change.now), String::from_iter(change.comparisons.iter().map(titled))))
}
