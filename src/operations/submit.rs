//! Creating a `ReleaseAction`, and waiting for the hub to apply or refuse it.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use kube::ResourceExt;

use super::client::NamespacedClient;
use super::error::{Error, timed_out};
use super::lookup;
use crate::api::{ReleaseAction, ReleaseActionSpec, Verb};

/// Creates the action in the person's name, and returns its object name. An error calls what it is for `subject`.
pub async fn create_action(hub: &NamespacedClient, spec: ReleaseActionSpec, subject: &str) -> Result<String, Error> {
    let (prefix, verb) = (format!("{}-", spec.action).to_lowercase(), as_a_verb(spec.action));
    let mut action = ReleaseAction::new("", ReleaseActionSpec { by: hub.user_name().await?, via: hub.via(), ..spec });
    (action.metadata.name, action.metadata.generate_name) = (None, Some(prefix));
    let created = hub.client.objects::<ReleaseAction>(&hub.namespace).create::<ReleaseAction>(&action).await;
    Ok(created.map_err(lookup::failed_to(format!("{verb} {subject}")))?.name_any())
}

pub fn as_a_verb(action: Verb) -> String {
    match action {
        Verb::Rollback | Verb::GoBack => "roll back".to_owned(),
        other => other.to_string().to_lowercase(),
    }
}

pub async fn wait_for_decision(
    hub: &NamespacedClient,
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
        Err(timed_out(format!(
            "ReleaseAction {name} is stored, and takes effect once the hub answers: see `yardmaster check`"
        )))
    })
}
