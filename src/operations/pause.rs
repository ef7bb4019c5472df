//! Pausing and resuming a release. That is an edit of its spec, and an action then puts on record who made it, and why.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use kube::ResourceExt;
use serde_json::json;

use super::client::NamespacedClient;
use super::error::{Error, refused, timed_out};
use super::lookup;
use super::submit::create_action;
use crate::api::{ReleaseActionSpec, ReleaseEvent, Verb, labels};
use crate::release::overview::status_is_current;

/// An edit that is stored.
pub struct PauseChange {
    /// Whether the hub has seen it. Until it has seen a pause, it may start another stage.
    pub acknowledgement: Result<(), Error>,
    /// The object name of the action that records it.
    pub record: Result<String, Error>,
}

/// `verb` is `Pause` or `Resume`. Resuming also frees a release that is held after a restore.
pub async fn pause_or_resume(
    hub: &NamespacedClient,
    release: &ReleaseEvent,
    (verb, reason): (Verb, Option<String>),
    timeout: Duration,
) -> Result<PauseChange, Error> {
    let (name, uid) = (release.name_any(), release.uid());
    // Even a finished member holds up its group while it is held or paused.
    let frees_it = verb == Verb::Resume && (release.is_held() || release.spec.paused);
    if let Some(newer) = release.overtaken_by().filter(|_| release.is_final() && !frees_it) {
        return Err(refused(format!("release {name} has finished for good, since {newer} has taken its turn")));
    }
    let patch = match verb {
        Verb::Pause => json!({"metadata": {"uid": uid}, "spec": {"paused": true}}),
        _ => json!({"metadata": {"uid": uid, "labels": {labels::HELD: null}}, "spec": {"paused": null}}),
    };
    let patched = hub.client.collection_of(release).merge_patch::<ReleaseEvent>(&name, patch).await;
    let patched = patched.map_err(lookup::failed_to(format!("change release {name}")))?;
    // The hub checks the record against the spec, and so must have seen the edit first.
    let acknowledgement = tokio::time::timeout(timeout, until_seen(hub, patched)).await.unwrap_or_else(|_| {
        let what = verb.to_string().to_lowercase();
        Err(timed_out(format!("the {what} of {name} is stored, but the hub has yet to see it: see `yardmaster check`")))
    });
    let record =
        create_action(hub, ReleaseActionSpec { reason, ..ReleaseActionSpec::on(release, verb, "") }, &name).await;
    Ok(PauseChange { acknowledgement, record })
}

async fn until_seen(hub: &NamespacedClient, edited: Arc<ReleaseEvent>) -> Result<(), Error> {
    let mut states = lookup::watch_object::<ReleaseEvent>(&hub.client, &hub.namespace, &edited.name_any())?;
    let is_behind = |it: &ReleaseEvent| it.metadata.generation < edited.metadata.generation || !status_is_current(it);
    while states.try_next().await?.flatten().is_some_and(|release| is_behind(&release)) {}
    Ok(())
}
