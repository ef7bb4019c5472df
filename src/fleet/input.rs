//! What the fleet controller is told by watches, connections and its own writes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;

use super::connection_state::ConnectionState;
use super::discovery::SecretSource;
use crate::api::{ReleaseEvent, ReleaseGroup, WorkerCluster};
use crate::runtime::client::ApiError;
use crate::runtime::object::Key;
use crate::runtime::object_watch::Lookup;
use crate::runtime::standby::Seen;
use crate::runtime::watch::Change;

pub enum Input {
    Clusters(Seen<WorkerCluster>),
    /// The labelled Secrets of the hub's namespace.
    Secrets(Seen<Secret>),
    /// A change from a watch of Argo CD's or Cluster API's Secrets.
    Discovered(SecretSource, Result<Seen<Secret>, ApiError>),
    /// Any other Secret that a `WorkerCluster` refers to.
    OtherSecret(Key, Lookup<Arc<Secret>>),
    Releases(Change<ReleaseEvent>),
    Groups(Change<ReleaseGroup>),
    ConnectionState(String, Box<ConnectionState>),
    Written(String, Result<Option<Arc<WorkerCluster>>, ApiError>),
}
