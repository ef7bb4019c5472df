//! One hub's watch of one kind, and the events that it carries.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use crate::fleet::Health;
use crate::runtime::watch_health::WatchHealth;

/// The numbers are resource versions. A change without an object is a deletion.
#[derive(Clone)]
pub enum WatchEvent {
    Listed(Vec<Arc<Value>>, usize),
    Changed(String, Option<Arc<Value>>, usize),
    WorkerHealth(Health),
    WorkerRemoved,
    /// The health of a watch on the management cluster.
    WatchHealth(WatchHealth),
}

pub struct WatchStream {
    /// Distinguishes this watch's events from those of an earlier watch of the same kind.
    pub id: usize,
    /// A closed watch misses writes, and only a list makes up for them.
    pub is_open: bool,
    /// No later event arrives before this time.
    pub last_arrival: Timestamp,
}
