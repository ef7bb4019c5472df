//! The Secret that tells `cluster invite` where agents dial, and gives all replicas one key for their relays.

use std::convert::Infallible;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use tower::BoxError;
use tracing::warn;

use super::relay_key::RelayKey;
use super::tunnels::Tunnels;
use crate::runtime::backoff;
use crate::runtime::client::Collection;
use crate::runtime::object::Key;
use crate::runtime::object_watch::{Lookup, Watcher};
use crate::tunnel::invitation::{HubAddress, IMAGE_KEY, SETTINGS_SECRET, text_of, with_entries};

const CERTIFICATE_KEY: &str = "relay.crt";
const PRIVATE_KEY: &str = "relay.key";

/// Writes the Secret at start-up, and again only if it loses its key. So replicas whose configs differ during a
/// roll-out do not overwrite each other, and deleting the Secret is the way to change the key.
pub async fn keep_published(
    watcher: &Watcher,
    namespace: &str,
    address: &HubAddress,
    image: &str,
    tunnels: &Tunnels,
) -> Infallible {
    let (sender, mut lookups) = tokio::sync::mpsc::channel(1);
    let _watch = watcher.watch_one::<Secret, _>(&Key::new(namespace, SETTINGS_SECRET), sender, |lookup| lookup);
    let (secrets, mut is_published) = (watcher.client.objects::<Secret>(namespace), false);
    while let Some(lookup) = lookups.recv().await {
        let key = if let Lookup::Found(secret) = &lookup { relay_key(secret) } else { None };
        let is_due = !std::mem::replace(&mut is_published, true) || key.is_none();
        key.into_iter().for_each(|key| tunnels.set_relay_key(key));
        for failures in (1..=u32::MAX).take_while(|_| is_due) {
            let Err(error) = publish(&secrets, address, image).await else { break };
            warn!(%error, "cannot write Secret {SETTINGS_SECRET}; trying again");
            tokio::time::sleep(backoff::delay(failures, Timestamp::now())).await;
        }
    }
    std::future::pending().await
}

fn relay_key(secret: &Secret) -> Option<RelayKey> {
    RelayKey::from_pem(&text_of(secret, CERTIFICATE_KEY)?, &text_of(secret, PRIVATE_KEY)?).ok()
}

async fn publish(secrets: &Collection, address: &HubAddress, image: &str) -> Result<(), BoxError> {
    let stored: Option<Arc<Secret>> = secrets.get(SETTINGS_SECRET).await?;
    let entries = address.entries().into_iter().chain([(IMAGE_KEY, image)]);
    let mut wanted = with_entries(stored.as_deref().cloned().unwrap_or_default(), entries);
    wanted.metadata.name = Some(SETTINGS_SECRET.to_owned());
    if relay_key(&wanted).is_none() {
        let [certificate, key] = RelayKey::generate()?;
        wanted = with_entries(wanted, [(CERTIFICATE_KEY, &*certificate), (PRIVATE_KEY, &*key)]);
    }
    match stored {
        None => drop(secrets.create::<Secret>(&wanted).await?),
        Some(stored) if *stored != wanted => drop(secrets.replace(&wanted).await?),
        Some(_) => {}
    }
    Ok(())
}
