//! Finds the `ReleaseRevision`s, and their Secrets, that nothing has referred to for the grace period.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::revision_references::RefersToRevisions;
use super::stores::Stores;
use crate::api::{ReleaseRevision, labels};
use crate::runtime::backoff;
use crate::runtime::cache::Delta;
use crate::runtime::object::Key;

/// Revisions are deleted in batches, because each batch lists every release.
const MAX_DELETIONS_PER_GRACE_PERIOD: u32 = 4;

/// A revision, its Secret, or both.
pub struct UnusedRevision {
    pub name: String,
    pub revision: Option<Arc<ReleaseRevision>>,
    pub secret: Option<Arc<Secret>>,
}

/// Reference counts for revisions, according to the caches.
#[derive(Default)]
pub struct RevisionUse {
    grace: Duration,
    /// By revision: how many objects refer to it.
    counts: BTreeMap<String, usize>,
    /// How many objects a later version wrote.
    from_later_version: usize,
    /// The revisions that exist and are unreferenced, each with the end of its grace period.
    expiries: BTreeMap<String, Timestamp>,
    /// The revisions that may have to enter or leave `expiries`.
    changed: BTreeSet<String>,
    next_deletion: Option<Timestamp>,
}

impl RevisionUse {
    pub fn new(grace: Duration) -> Self {
        Self { grace, ..Self::default() }
    }

    /// Updates the counts for a changed object. Returns whether its references changed.
    pub fn count_references<T: RefersToRevisions>(&mut self, delta: &Delta<T>) -> bool {
        let [old, new] = [&delta.old, &delta.new]
            .map(|side| side.as_ref().map_or(Some(BTreeSet::new()), |object| object.referenced_revisions()));
        if old == new {
            return false;
        }
        self.from_later_version =
            (self.from_later_version + usize::from(new.is_none())).saturating_sub(old.is_none().into());
        for name in new.into_iter().flatten() {
            *self.counts.entry(name.clone()).or_default() += 1;
            self.expiries.remove(name);
        }
        for name in old.into_iter().flatten() {
            match self.counts.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    self.counts.remove(name);
                    self.mark_changed(name);
                }
            }
        }
        true
    }

    /// Notes that a revision or a Secret of this name has changed.
    pub fn mark_changed(&mut self, name: &str) {
        self.changed.insert(name.to_owned());
    }

    /// Returns the revisions to delete now, and when to plan again.
    pub fn plan(&mut self, stores: &Stores, now: Timestamp) -> (Vec<UnusedRevision>, Option<Timestamp>) {
        for name in std::mem::take(&mut self.changed) {
            if self.counts.contains_key(&name) || find(stores, &name).is_none() {
                self.expiries.remove(&name);
            } else {
                self.expiries.entry(name).or_insert(backoff::after(now, self.grace));
            }
        }
        let first =
            self.expiries.values().min().filter(|_| self.from_later_version == 0 && stores.is_responsible_for(None));
        match first.map(|first| self.next_deletion.map_or(*first, |next| next.max(*first))) {
            Some(time) if time <= now => {}
            wake_at => return (Vec::new(), wake_at),
        }
        // A revision that survives has a reference that the caches miss, or its deletion failed. Try it again later.
        let (mut due, again) = (Vec::new(), backoff::after(now, self.grace));
        for (name, expiry) in self.expiries.iter_mut().filter(|(_, expiry)| **expiry <= now) {
            *expiry = again;
            due.extend(find(stores, name));
        }
        self.next_deletion = Some(backoff::after(now, self.grace / MAX_DELETIONS_PER_GRACE_PERIOD));
        (due, self.next_deletion)
    }
}

pub fn is_revision_secret(secret: &Secret) -> bool {
    secret.labels().get(labels::REVISION).is_some_and(|value| value == "true")
}

fn find(stores: &Stores, name: &str) -> Option<UnusedRevision> {
    let key = Key::new(&stores.hub_namespace, name);
    let revision = stores.revisions.get(&key).filter(|it| it.metadata.deletion_timestamp.is_none()).cloned();
    let secret =
        stores.secrets.get(&key).filter(|it| is_revision_secret(it) && it.metadata.deletion_timestamp.is_none());
    (revision.is_some() || secret.is_some()).then(|| UnusedRevision {
        name: name.to_owned(),
        revision,
        secret: secret.cloned(),
    })
}
