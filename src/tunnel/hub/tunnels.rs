//! The tunnels that this replica has.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::{Request, Response};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::relay_key::RelayKey;
use crate::tunnel::multiplex::{Body, Sender};

pub const NOT_CONNECTED: &str = "its agent is not connected: see the agent's log, in the namespace yardmaster-worker";

#[derive(Clone, Default)]
pub struct Tunnels {
    by_id: Arc<Mutex<BTreeMap<String, watch::Receiver<Option<Sender>>>>>,
    relay_key: watch::Sender<Option<RelayKey>>,
}

/// A tunnel's place in [`Tunnels`], until it is dropped.
pub struct Slot {
    pub id: String,
    sender: watch::Sender<Option<Sender>>,
    tunnels: Tunnels,
}

impl Tunnels {
    /// A tunnel is recorded just before it opens. Requests that come in between wait for [`Slot::fill`].
    pub(super) fn reserve(&self, id: &str) -> Slot {
        let (sender, receiver) = watch::channel(None);
        self.by_id.lock().insert(id.to_owned(), receiver);
        Slot { id: id.to_owned(), sender, tunnels: self.clone() }
    }

    pub(super) fn has(&self, id: &str) -> bool {
        self.by_id.lock().contains_key(id)
    }

    /// The request's host is the id of its tunnel.
    pub(super) async fn send(self, request: Request<Body>) -> Result<Response<Body>, String> {
        let slot = self.by_id.lock().get(request.uri().host().unwrap_or_default()).cloned();
        let sender = until_filled(slot.ok_or(NOT_CONNECTED)?).await;
        sender.ok_or(NOT_CONNECTED)?.send(request).await
    }

    pub(super) fn set_relay_key(&self, key: RelayKey) {
        self.relay_key.send_replace(Some(key));
    }

    pub(super) async fn relay_key(&self) -> Option<RelayKey> {
        until_filled(self.relay_key.subscribe()).await
    }
}

impl Slot {
    pub fn fill(&self, sender: Sender) {
        self.sender.send_replace(Some(sender));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.tunnels.by_id.lock().remove(&self.id);
    }
}

async fn until_filled<T: Clone>(mut place: watch::Receiver<Option<T>>) -> Option<T> {
    place.wait_for(Option::is_some).await.ok()?.clone()
}
