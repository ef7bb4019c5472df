//! Which `ReleaseRevision`s, and which of their Secrets, have gone unnamed for the grace period.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::world::World;
use crate::api::{
    DeploymentRecord, ReleaseCalendar, ReleaseCalendarStatus, ReleaseEvent, ReleaseEventStatus, ReleaseGroup,
    ReleaseGroupStatus, ReleaseRevision, labels,
};
use crate::runtime::backoff;
use crate::runtime::cache::Delta;
use crate::runtime::config::GracePeriod;
use crate::runtime::object::Key;

/// The most sweeps in one grace period. Each lists every release.
const SWEEPS: u32 = 4;

/// What may name revisions.
pub trait NamesRevisions {
    /// `None` if a later version wrote it, which may name them in ways that this one cannot see.
    fn named_revisions(&self) -> Option<BTreeSet<&String>>;
}

/// A revision, its Secret, or both.
pub struct Unused {
    pub name: String,
    pub revision: Option<Arc<ReleaseRevision>>,
    pub secret: Option<Arc<Secret>>,
}

/// What the caches say about who names which revision.
#[derive(Default)]
pub struct RevisionUse {
    grace: GracePeriod,
    /// By revision, how many objects name it.
    counts: BTreeMap<String, usize>,
    /// How many objects a later version wrote.
    unreadable: usize,
    /// Those that exist and that nothing names, with the end of their grace.
    expiries: BTreeMap<String, Timestamp>,
    /// Those that may have entered or left `expiries`.
    changed: BTreeSet<String>,
    next_sweep: Option<Timestamp>,
}

impl RevisionUse {
    pub fn new(grace: GracePeriod) -> Self {
        Self { grace, ..Self::default() }
    }

    /// Returns whether to plan again.
    pub fn follow<T: NamesRevisions>(&mut self, delta: &Delta<T>) -> bool {
        let [old, new] = [&delta.old, &delta.new]
            .map(|side| side.as_ref().map_or(Some(BTreeSet::new()), |object| object.named_revisions()));
        if old == new {
            return false;
        }
        self.unreadable = (self.unreadable + usize::from(new.is_none())).saturating_sub(old.is_none().into());
        for name in new.into_iter().flatten() {
            *self.counts.entry(name.clone()).or_default() += 1;
            self.expiries.remove(name);
        }
        for name in old.into_iter().flatten() {
            match self.counts.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    self.counts.remove(name);
                    self.note(name);
                }
            }
        }
        true
    }

    /// A revision or a Secret of this name has come or gone.
    pub fn note(&mut self, name: &str) {
        self.changed.insert(name.to_owned());
    }

    /// Returns also when to look again.
    pub fn plan(&mut self, world: &World, now: Timestamp) -> (Vec<Unused>, Option<Timestamp>) {
        for name in std::mem::take(&mut self.changed) {
            if self.counts.contains_key(&name) || find(world, &name).is_none() {
                self.expiries.remove(&name);
            } else {
                self.expiries.entry(name).or_insert(backoff::after(now, self.grace.0));
            }
        }
        let first = self.expiries.values().min().filter(|_| self.unreadable == 0 && world.serves(None));
        match first.map(|first| self.next_sweep.map_or(*first, |next| next.max(*first))) {
            Some(time) if time <= now => {}
            wake_at => return (Vec::new(), wake_at),
        }
        // One that is still there afterwards has been named out of the caches' sight, or the sweep has failed.
        let (mut due, again) = (Vec::new(), backoff::after(now, self.grace.0));
        for (name, expiry) in self.expiries.iter_mut().filter(|(_, expiry)| **expiry <= now) {
            *expiry = again;
            due.extend(find(world, name));
        }
        self.next_sweep = Some(backoff::after(now, self.grace.0 / SWEEPS));
        (due, self.next_sweep)
    }
}

pub fn is_of_a_revision(secret: &Secret) -> bool {
    secret.labels().get(labels::REVISION).is_some_and(|value| value == "true")
}

fn find(world: &World, name: &str) -> Option<Unused> {
    let key = Key::new(&world.home, name);
    let revision = world.revisions.get(&key).filter(|it| it.metadata.deletion_timestamp.is_none()).cloned();
    let secret = world.secrets.get(&key).filter(|it| is_of_a_revision(it) && it.metadata.deletion_timestamp.is_none());
    (revision.is_some() || secret.is_some()).then(|| Unused {
        name: name.to_owned(),
        revision,
        secret: secret.cloned(),
    })
}

impl NamesRevisions for ReleaseEventStatus {
    fn named_revisions(&self) -> Option<BTreeSet<&String>> {
        let amended_to = self.amendments.iter().filter_map(|amendment| amendment.revision.as_ref());
        (!self.ledger.is_from_a_later_version()).then(|| self.ledger.revisions().chain(amended_to).collect())
    }
}

impl NamesRevisions for ReleaseGroupStatus {
    fn named_revisions(&self) -> Option<BTreeSet<&String>> {
        (!self.ledger.is_from_a_later_version()).then(|| self.ledger.revisions().collect())
    }
}

impl NamesRevisions for ReleaseCalendarStatus {
    fn named_revisions(&self) -> Option<BTreeSet<&String>> {
        Some(self.revision.iter().collect())
    }
}

impl NamesRevisions for DeploymentRecord {
    fn named_revisions(&self) -> Option<BTreeSet<&String>> {
        (!self.is_from_a_later_version()).then(|| self.revisions().collect())
    }
}

impl<T: NamesRevisions> NamesRevisions for Option<T> {
    fn named_revisions(&self) -> Option<BTreeSet<&String>> {
        self.as_ref().map_or(Some(BTreeSet::new()), T::named_revisions)
    }
}

impl NamesRevisions for ReleaseEvent {
    fn named_revisions(&self) -> Option<BTreeSet<&String>> {
        self.status.named_revisions()
    }
}

impl NamesRevisions for ReleaseGroup {
    fn named_revisions(&self) -> Option<BTreeSet<&String>> {
        self.status.named_revisions()
    }
}

impl NamesRevisions for ReleaseCalendar {
    fn named_revisions(&self) -> Option<BTreeSet<&String>> {
        self.status.named_revisions()
    }
}
