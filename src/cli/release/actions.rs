//! `yardmaster release cancel`, `reject`, `retry`, `skip`, and `rollback` without `--to`.

use std::io::IsTerminal;

use super::pick_approval::pick_approval;
use super::stage_name::require_stage;
use super::submit::ActionArgs;
use crate::api::{ReleaseActionSpec, ReleaseEvent, Verb};
use crate::cli::error::{Error, refused};
use crate::cli::terminal::{confirm, print_stderr};
use crate::operations::client::NamespacedClient;
use crate::operations::observed::ObservedRelease;
use crate::release::overview::{approval_offers, describe_calendar_change, skippable_stages};

#[derive(clap::Args)]
pub struct CancelArgs {
    #[command(flatten)]
    action: ActionArgs,
    /// Skip the finally tasks, and give up on the run if its worker is unreachable or it does not end within a minute
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub struct StageActionArgs {
    #[command(flatten)]
    pub action: ActionArgs,
    /// Act only if the release is at this stage. A skip needs it if several stages wait or have failed. For a rollback,
    /// roll back only this stage.
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Only the runs on this worker. It may be repeated.
    #[arg(long, value_name = "NAME")]
    cluster: Vec<String>,
}

#[derive(clap::Args)]
#[command(mut_arg("reason", |arg| arg.required(true)))]
pub struct RejectArgs {
    #[command(flatten)]
    action: ActionArgs,
    /// The stage to reject, if the release waits for several approvals
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
}

impl CancelArgs {
    pub async fn run(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let spec = ReleaseActionSpec::on(&*hub.release(&self.action.name).await?, Verb::Cancel, "");
        self.action.submit(hub, ReleaseActionSpec { force: self.force, ..spec }).await
    }
}

impl StageActionArgs {
    pub async fn run(&self, hub: &NamespacedClient, verb: Verb) -> Result<(), Error> {
        let release = hub.release(&self.action.name).await?;
        if let Some(stage) = &self.stage {
            require_stage(stage, &release, hub.calendar_of(&release).await.as_deref())?;
        }
        let stage = match &self.stage {
            None if verb == Verb::Skip => self.stage_to_skip(&release)?,
            named => named.clone(),
        };
        let clusters = self.cluster.clone();
        if verb == Verb::Retry {
            self.warn_of_calendar_changes(hub).await?;
        }
        self.action
            .submit(hub, ReleaseActionSpec { stage, clusters, ..ReleaseActionSpec::on(&release, verb, "") })
            .await
    }

    /// A Skip always names its stage, or one that arrives a moment late would skip the next.
    fn stage_to_skip(&self, release: &ReleaseEvent) -> Result<Option<String>, Error> {
        let stages = skippable_stages(release, &self.cluster);
        if stages.len() > 1 {
            let name = &self.action.name;
            return Err(refused(format!("{name} is at several stages: pass --stage {}", stages.join(" or --stage "))));
        }
        Ok(stages.first().map(|stage| (*stage).to_owned()))
    }

    /// A retry uses the sealed calendar, although the user may have just fixed the calendar for this very retry. On a
    /// terminal this asks whether to go on; in a script it only warns.
    async fn warn_of_calendar_changes(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let name = &self.action.name;
        let observed = ObservedRelease::read_with_latest_calendar(hub, name, self.action.timeout());
        let Some((change, amend)) = observed.await.ok().and_then(|it| describe_calendar_change(&it.release)) else {
            return Ok(());
        };
        print_stderr(&format!(
            "note: {change}{}",
            amend.map(|amend| format!("\nTo use the changed calendar: {amend}")).unwrap_or_default()
        ));
        if std::io::stdin().is_terminal() && !confirm("Retry it as it was sealed?", "")? {
            return Err("nothing was retried".into());
        }
        Ok(())
    }
}

impl RejectArgs {
    pub async fn run(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let release = hub.release(&self.action.name).await?;
        // Name the current stage, or a Reject that arrives a moment late would reject the next approval gate.
        let stage = match &self.stage {
            Some(stage) => {
                require_stage(stage, &release, hub.calendar_of(&release).await.as_deref())?;
                Some(stage.clone())
            }
            None if release.phase().is_finished() => None,
            // The hub says why there is nothing to reject.
            None if approval_offers(&release).is_empty() => release.status.as_ref().and_then(|it| it.stage.clone()),
            None => Some(pick_approval(&release, None, None)?.stage.to_owned()),
        };
        self.action.submit(hub, ReleaseActionSpec { stage, ..ReleaseActionSpec::on(&release, Verb::Reject, "") }).await
    }
}
