//! The namespaces that a worker has said it lacks.
//!
//! Only a create finds out when such a namespace exists. One owner keeps trying, and all others wait for its answer, so
//! the worker gets no more requests for a thousand releases than for one.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::key::ReconcileKey;
use crate::follower::WorkerNamespace;
use crate::runtime::backoff;
use crate::runtime::index::Index;

/// Longer than any pause between two tries. An owner that has not tried for this long is waiting for something else.
const MAX_SILENCE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct MissingNamespaces {
    /// The owner that tries, and until when its last answer counts.
    tries: BTreeMap<WorkerNamespace, (ReconcileKey, Timestamp)>,
    by_owner: Index<ReconcileKey, WorkerNamespace>,
}

impl MissingNamespaces {
    pub fn is_tried_by_another(&self, place: &WorkerNamespace, owner: &ReconcileKey) -> bool {
        self.tries.get(place).is_some_and(|(trying, _)| trying != owner)
    }

    pub fn found_missing(&mut self, place: WorkerNamespace, owner: &ReconcileKey, now: Timestamp) {
        if !self.is_tried_by_another(&place, owner) {
            self.by_owner.update(&place, [], [owner.clone()]);
            self.tries.insert(place, (owner.clone(), backoff::after(now, MAX_SILENCE)));
        }
    }

    /// Returns whether the namespace was taken to be missing.
    pub fn forget(&mut self, place: &WorkerNamespace) -> bool {
        self.tries.remove(place).map(|(owner, _)| self.by_owner.update(place, [owner], [])).is_some()
    }

    /// Each place that `owner` tries, with when its last answer stops counting.
    pub fn tried_by(&self, owner: &ReconcileKey) -> Vec<(WorkerNamespace, Timestamp)> {
        self.by_owner.get(owner).filter_map(|place| Some((place.clone(), self.tries.get(place)?.1))).collect()
    }
}
