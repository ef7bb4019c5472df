//! The hub's lasting id, which marks its runs so that hubs can share workers.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::json;
use tracing::warn;

use super::backoff;
use super::client::{ApiError, Client};
use super::object::Key;
use super::object_watch::{Lookup, Watcher};
use super::secrets::{NoRandomness, random_bytes};
use crate::api::labels;
use crate::api::names::{hex, is_short_object_name};

pub const CONFIG_MAP: &str = "yardmaster-hub";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read or create ConfigMap {CONFIG_MAP} in the hub's namespace: {0}")]
    Api(#[from] ApiError),
    #[error("ConfigMap {CONFIG_MAP} has no valid `id`: restore it, or delete it to get a new id")]
    Invalid,
    #[error("the restore of snapshot {0} has not finished: if it was cut short, run it again")]
    Restoring(String),
    #[error(transparent)]
    Random(#[from] NoRandomness),
}

/// Reads the id, or makes one if this hub has never run.
pub async fn read_or_create(client: &Client, namespace: &str) -> Result<String, Error> {
    let stored: Arc<ConfigMap> = match client.objects::<ConfigMap>(namespace).get(CONFIG_MAP).await? {
        Some(stored) => stored,
        None => create_config_map(client, namespace, &random_id()?).await?,
    };
    from_config_map(&stored)
}

async fn create_config_map(client: &Client, namespace: &str, id: &str) -> Result<Arc<ConfigMap>, ApiError> {
    let object = json!({"metadata": {"name": CONFIG_MAP}, "data": {"id": id}});
    client.objects::<ConfigMap>(namespace).create(&object).await
}

pub fn from_config_map(stored: &ConfigMap) -> Result<String, Error> {
    if let Some(snapshot) = stored.labels().get(labels::RESTORING) {
        return Err(Error::Restoring(snapshot.clone()));
    }
    let id = stored.data.as_ref().and_then(|data| data.get("id"));
    id.filter(|id| is_short_object_name(id)).cloned().ok_or(Error::Invalid)
}

/// Returns once a restore has begun, or has stored an id other than `id`. Until then it recreates the ConfigMap if that
/// is deleted, since the next hub would make a new id and lose sight of this one's runs and backups.
pub async fn wait_until_replaced(watcher: &Watcher, namespace: &str, id: &str) {
    let (sender, mut lookups) = tokio::sync::mpsc::channel(1);
    let _watch = watcher.watch_one::<ConfigMap, _>(&Key::new(namespace, CONFIG_MAP), sender, |lookup| {
        lookup.map(|it| from_config_map(&it))
    });
    while let Some(lookup) = lookups.recv().await {
        match lookup {
            Lookup::Found(Err(Error::Restoring(_))) => return,
            Lookup::Found(Ok(stored)) if stored != id => return,
            Lookup::Missing => recreate_config_map(&watcher.client, namespace, id).await,
            _ => {}
        }
    }
}

async fn recreate_config_map(client: &Client, namespace: &str, id: &str) {
    warn!(namespace, "ConfigMap {CONFIG_MAP} was deleted; creating it again with this hub's id");
    for failures in 1..=u32::MAX {
        match create_config_map(client, namespace, id).await {
            Err(error) if !error.is_conflict() => warn!(%error, "cannot create ConfigMap {CONFIG_MAP}; trying again"),
            _ => return,
        }
        tokio::time::sleep(backoff::delay(failures, jiff::Timestamp::now())).await;
    }
}

pub fn random_id() -> Result<String, Error> {
    Ok(hex(&random_bytes::<8>()?))
}
