//! What the checker remembers of going back and of imports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use crate::release::tests::simulation::api_server::objects::Objects;

#[derive(Default)]
pub struct GoingBackLog {
    /// By the UID of a release that goes back: the old release, as the hub knew it when it accepted the new one.
    pub origins: BTreeMap<String, Arc<Value>>,
    /// Each environment and release's UID that a DeploymentRecord has had as an entry, in that order.
    pub entries: Vec<(String, String)>,
    /// The UIDs of the Unpins that have removed a pin.
    pub unpins: BTreeSet<String>,
    /// For each stage and worker of an import, a stand-in for the run that would have deployed it.
    pub imported: Vec<Value>,
    /// By a release's UID: what the hub knew when the release last came to owe rollbacks.
    pub known_at_rollback: BTreeMap<String, Arc<Objects>>,
}

impl GoingBackLog {
    /// Whether both releases have entered the environment, and `later` did so later.
    pub fn entered_in_order(&self, environment: &str, earlier: &str, later: &str) -> bool {
        let position = |uid: &str| self.entries.iter().position(|entry| entry.0 == environment && entry.1 == uid);
        position(earlier).is_some() && position(earlier) < position(later)
    }
}
