//! `yardmaster halt` and `yardmaster resume`, which create and delete a fleet-wide `ReleaseFreeze`.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::cluster_access::ClusterArgs;
use super::console::print;
use super::error::{Error, ExitError, ExitStatus};
use super::flag_values;
use super::lookup::{self, failed_to};
use super::output::escape_controls;
use crate::api::names::abridge;
use crate::api::{ReleaseFreeze, ReleaseFreezeSpec};
use crate::runtime::client::{Collection, Selector};

const FREEZE_NAME: &str = "halt";
const MAX_REASON: usize = 512;

/// The command polls, because a user who may halt need not have permission to watch.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

const UNACKNOWLEDGED_HALT_NOTE: &str =
    "It takes effect as soon as the hub sees it, and a hub that is starting up reads it before it starts any stage.";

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
    /// A second halt never weakens the first. Nothing optional, such as looking up the user's name, can make it fail.
    pub async fn run(self) -> Result<(), Error> {
        let client = self.cluster.client().await?;
        let earlier = lookup::get::<ReleaseFreeze>(&client, "", FREEZE_NAME).await?;
        let by = client.user_name().await.map(|user| format!(" by {user}")).unwrap_or_default();
        let reason = match (&self.reason, earlier.as_ref().and_then(|earlier| earlier.spec.reason.as_ref())) {
            (Some(reason), _) => format!("halted{by}: {reason}"),
            (None, Some(reason)) => reason.clone(),
            (None, None) => format!("halted{by}"),
        };
        let is_hard = self.hard || earlier.as_ref().is_some_and(|earlier| earlier.spec.hard);
        let (freezes, reason) = (client.objects::<ReleaseFreeze>(""), abridge(&reason, MAX_REASON));
        let manifest = json!({
            "apiVersion": "yardmaster.dev/v1alpha1",
            "kind": "ReleaseFreeze",
            "metadata": {"name": FREEZE_NAME},
            "spec": {
                "reason": reason,
                "hard": is_hard,
                "from": null,
                "to": null,
                "namespaceSelector": null,
                "clusterSelector": null,
            },
        });
        let mut stored = freezes.create::<ReleaseFreeze>(&manifest).await;
        if stored.as_ref().is_err_and(|error| error.is_conflict()) {
            stored = freezes.merge_patch(FREEZE_NAME, manifest).await;
        }
        let stored = stored.map_err(failed_to("halt the fleet"))?;
        if self.timeout.is_zero() {
            return Ok(print(&format!(
                "The halt is stored, but stages may still start. {UNACKNOWLEDGED_HALT_NOTE}\n"
            ))?);
        }
        let mut read_error_note = String::new();
        let acknowledged = wait_until_acknowledged(&freezes, &stored, &mut read_error_note);
        let Ok(outcome) = tokio::time::timeout(self.timeout.unsigned_abs(), acknowledged).await else {
            let why = format!(
                "the halt is stored, but no hub has acknowledged it within {:#}{read_error_note}, so stages may still \
                 start. {UNACKNOWLEDGED_HALT_NOTE} `yardmaster check` says whether a hub runs and can watch",
                self.timeout
            );
            return Err(ExitError(ExitStatus::TimedOut, why).into());
        };
        outcome?;
        let exception = if is_hard { "" } else { ", except in expedited releases" };
        Ok(print(&format!(
            "The fleet is halted: no stage starts{exception}. Runs under way finish.\nTo go on: yardmaster resume\n"
        ))?)
    }
}

/// Only the leader without a shard key starts stages, so its acknowledgement is enough. While reads fail,
/// `read_error_note` says why.
async fn wait_until_acknowledged(
    freezes: &Collection,
    stored: &ReleaseFreeze,
    read_error_note: &mut String,
) -> Result<(), Error> {
    // Someone else's halt may have replaced ours. That is fine if it stops at least as much.
    let stops_as_much = |latest: &ReleaseFreeze| {
        let spec =
            ReleaseFreezeSpec { reason: stored.spec.reason.clone(), hard: stored.spec.hard, ..latest.spec.clone() };
        spec == stored.spec && latest.spec.hard >= stored.spec.hard
    };
    loop {
        match freezes
            .get::<ReleaseFreeze>(FREEZE_NAME)
            .await
            .map(|latest| latest.filter(|latest| stops_as_much(latest)))
        {
            Ok(Some(latest)) if latest.is_acknowledged() => return Ok(()),
            Ok(Some(_)) => read_error_note.clear(),
            Ok(None) => return Err("the fleet is not halted: someone has just ended or edited the halt".into()),
            Err(error) => *read_error_note = format!(", as far as can be told ({error})"),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

impl ResumeArgs {
    pub async fn run(self) -> Result<(), Error> {
        let client = self.cluster.client().await?;
        let freezes = lookup::list::<ReleaseFreeze>(&client, "", Selector::default()).await?;
        let (halts, others): (Vec<_>, Vec<_>) = freezes.iter().partition(|freeze| freeze.name_any() == FREEZE_NAME);
        for halt in &halts {
            client.collection_of(&***halt).delete(&***halt).await.map_err(failed_to("end the halt"))?;
        }
        print(if halts.is_empty() { "The fleet was not halted.\n" } else { "The halt has ended.\n" })?;
        for freeze in others.iter().filter(|freeze| freeze.spec.is_active_at(Timestamp::now())) {
            print(&format!("Another freeze is still active: {}\n", escape_controls(&freeze.summary())))?;
        }
        Ok(())
    }
}
