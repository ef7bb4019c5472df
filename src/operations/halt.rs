//! Halting the fleet and ending the halt, by creating and deleting a `ReleaseFreeze`.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::error::{Error, timed_out};
use super::lookup::{self, failed_to};
use crate::api::names::abridge;
use crate::api::{ReleaseFreeze, ReleaseFreezeSpec};
use crate::runtime::client::{Client, Collection, Selector};

pub const FREEZE_NAME: &str = "halt";
const MAX_REASON: usize = 512;

/// A halt polls, because a user who may halt need not have permission to watch.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub const UNACKNOWLEDGED_HALT_NOTE: &str =
    "It takes effect as soon as the hub sees it, and a hub that is starting up reads it before it starts any stage.";

pub struct Halt {
    /// Who halts, if that is known.
    pub by: Option<String>,
    pub reason: Option<String>,
    pub hard: bool,
}

impl Halt {
    /// A second halt never weakens the first.
    pub async fn store(self, client: &Client) -> Result<Arc<ReleaseFreeze>, Error> {
        let earlier = lookup::get::<ReleaseFreeze>(client, "", FREEZE_NAME).await?;
        let by = self.by.map(|user| format!(" by {user}")).unwrap_or_default();
        let reason = match (&self.reason, earlier.as_ref().and_then(|earlier| earlier.spec.reason.as_ref())) {
            (Some(reason), _) => format!("halted{by}: {reason}"),
            (None, Some(reason)) => reason.clone(),
            (None, None) => format!("halted{by}"),
        };
        let manifest = json!({
            "apiVersion": "yardmaster.dev/v1alpha1",
            "kind": "ReleaseFreeze",
            "metadata": {"name": FREEZE_NAME},
            "spec": {
                "reason": abridge(&reason, MAX_REASON),
                "hard": self.hard || earlier.is_some_and(|earlier| earlier.spec.hard),
                "from": null,
                "to": null,
                "namespaceSelector": null,
                "clusterSelector": null,
            },
        });
        let freezes = client.objects::<ReleaseFreeze>("");
        let mut stored = freezes.create::<ReleaseFreeze>(&manifest).await;
        if stored.as_ref().is_err_and(|error| error.is_conflict()) {
            stored = freezes.merge_patch(FREEZE_NAME, manifest).await;
        }
        stored.map_err(failed_to("halt the fleet"))
    }
}

/// Waits until the hub has acknowledged the halt, and then says what is stopped.
pub async fn confirm_halt(client: &Client, stored: &ReleaseFreeze, timeout: SignedDuration) -> Result<String, Error> {
    let (freezes, mut read_error_note) = (client.objects::<ReleaseFreeze>(""), String::new());
    let acknowledged = wait_until_acknowledged(&freezes, stored, &mut read_error_note);
    let Ok(outcome) = tokio::time::timeout(timeout.unsigned_abs(), acknowledged).await else {
        return Err(timed_out(format!(
            "the halt is stored, but no hub has acknowledged it within {timeout:#}{read_error_note}, so stages may still \
             start. {UNACKNOWLEDGED_HALT_NOTE} `yardmaster check` says whether a hub runs and can watch"
        )));
    };
    let exception = if stored.spec.hard { "" } else { ", except in expedited releases" };
    outcome.map(|()| format!("The fleet is halted: no stage starts{exception}. Runs under way finish."))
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

/// Returns sentences that say whether there was a halt, and which other freezes are still active.
pub async fn end_halt(client: &Client) -> Result<Vec<String>, Error> {
    let freezes = lookup::list::<ReleaseFreeze>(client, "", Selector::default()).await?;
    let (halts, others): (Vec<_>, Vec<_>) = freezes.into_iter().partition(|freeze| freeze.name_any() == FREEZE_NAME);
    for halt in &halts {
        client.collection_of(&**halt).delete(&**halt).await.map_err(failed_to("end the halt"))?;
    }
    let outcome = if halts.is_empty() { "The fleet was not halted." } else { "The halt has ended." };
    let active = others.iter().filter(|freeze| freeze.spec.is_active_at(Timestamp::now()));
    let notes = active.map(|freeze| format!("Another freeze is still active: {}", freeze.summary()));
    Ok([outcome.to_owned()].into_iter().chain(notes).collect())
}
