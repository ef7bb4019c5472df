//! Halting the fleet and ending the halt, by creating and deleting a `ReleaseFreeze`.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::error::{Error, timed_out};
use super::lookup::{self, failed_to};
use crate::api::names::abridge;
use crate::api::{ReleaseFreeze, ReleaseFreezeSpec};
use crate::runtime::client::{Client, Collection, Selector};

pub const FREEZE_NAME: &str = "halt";

/// The limit of a freeze's `spec.reason`.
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
    pub async fn store(self, client: &Client) -> Result<Arc<ReleaseFreeze>, Error> {
        let spec = ReleaseFreezeSpec { reason: Some(self.full_reason()), hard: self.hard, ..Default::default() };
        let freezes = client.objects::<ReleaseFreeze>("");
        let mut stored = freezes.create::<ReleaseFreeze>(&ReleaseFreeze::new(FREEZE_NAME, spec)).await;
        if stored.as_ref().is_err_and(|error| error.is_conflict()) {
            stored = freezes.merge_patch(FREEZE_NAME, self.patch_for_an_earlier_halt()).await;
        }
        stored.map_err(failed_to("halt the fleet"))
    }

    fn full_reason(&self) -> String {
        let by = self.by.as_ref().map(|user| format!(" by {user}")).unwrap_or_default();
        let why = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        abridge(&format!("halted{by}{why}"), MAX_REASON)
    }

    /// A second halt never weakens the first, even if both are made at the same moment. So this never sets `hard` to
    /// false, and keeps the earlier reason unless it has one of its own.
    fn patch_for_an_earlier_halt(&self) -> Value {
        let no_limits = ["from", "to", "namespaceSelector", "clusterSelector"].map(|field| (field, Value::Null));
        let hard = self.hard.then_some(("hard", Value::Bool(true)));
        let reason = self.reason.is_some().then(|| ("reason", Value::from(self.full_reason())));
        json!({"spec": Value::from_iter(no_limits.into_iter().chain(hard).chain(reason))})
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_halt_can_only_widen_the_first() {
        let limited = json!({"hard": true, "reason": "first", "to": "2027-01-01T00:00:00Z", "clusterSelector": {}});
        let cases = [
            (limited, None, false, json!({"hard": true, "reason": "first"})),
            (json!({"hard": true}), Some("INC-7"), false, json!({"hard": true, "reason": "halted by ann: INC-7"})),
            (json!({"hard": false, "reason": "first"}), None, true, json!({"hard": true, "reason": "first"})),
        ];
        for (earlier, reason, hard, expected) in cases {
            let halt = Halt { by: Some("ann".into()), reason: reason.map(str::to_owned), hard };
            let mut freeze = json!({"spec": earlier});
            json_patch::merge(&mut freeze, &halt.patch_for_an_earlier_halt());
            assert_eq!(freeze["spec"], expected);
        }
    }
}
