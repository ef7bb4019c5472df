//! What to add to the hub's counters as releases change.
//!
//! Only what happens while the tracker watches is counted. Whatever a release had done when it was first seen, an
//! earlier process has counted, so a restart or a restore counts nothing twice.

use std::collections::BTreeMap;

use jiff::SignedDuration;

use super::changes::{Change, changes};
use super::outcome::{Outcome, Target, outcomes_of};
use crate::api::ReleaseEvent;

/// How many releases are remembered for each target. A failure that outlasts this many gets no time to restore.
const REMEMBERED: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Increment {
    Change,
    /// With its lead time.
    Deployment(SignedDuration),
    Failure,
    /// With the time to restore.
    Restoration(SignedDuration),
}

#[derive(Default)]
pub struct Tracker {
    /// The latest releases, in order.
    targets: BTreeMap<Target, Vec<Tracked>>,
}

struct Tracked {
    outcome: Outcome,
    /// Which of [`increments`] have been counted.
    counted: [bool; 4],
    /// A deleted release is remembered, since its failure may end later.
    is_deleted: bool,
}

impl Tracker {
    /// Takes one object before and after a change. `None` means that it is not there.
    pub fn observe(&mut self, old: Option<&ReleaseEvent>, new: Option<&ReleaseEvent>) -> Vec<(Target, Increment)> {
        let [before, after] = [old, new].map(|release| release.map(outcomes_of).unwrap_or_default());
        if old.zip(new).is_none_or(|(old, new)| old.metadata.uid != new.metadata.uid) {
            before.iter().for_each(|(target, outcome)| self.mark_deleted(target, outcome));
            after.into_iter().for_each(|(target, outcome)| drop(self.update(&target, outcome)));
            return Vec::new();
        }
        let mut found = Vec::new();
        for (target, outcome) in after.into_iter().filter(|it| !before.contains(it)) {
            // The release may have been forgotten, and what it had done must not count as new.
            if let Some((_, earlier)) = before.iter().find(|(other, _)| *other == target) {
                self.update(&target, earlier.clone());
            }
            found.extend(self.update(&target, outcome).into_iter().map(|increment| (target.clone(), increment)));
        }
        found
    }

    /// Returns what has not been counted before.
    fn update(&mut self, target: &Target, outcome: Outcome) -> Vec<Increment> {
        let all = self.targets.entry(target.clone()).or_default();
        let known = all.extract_if(.., |it| it.outcome.key == outcome.key).next();
        all.push(Tracked { outcome, counted: known.map(|it| it.counted).unwrap_or_default(), is_deleted: false });
        all.sort_by(|one, other| one.outcome.order.cmp(&other.outcome.order));
        all.drain(..all.len().saturating_sub(REMEMBERED));

        let (changes, mut new) = (changes(&Vec::from_iter(all.iter().map(|it| &it.outcome))), Vec::new());
        for (tracked, change) in all.iter_mut().zip(changes) {
            for (is_counted, increment) in tracked.counted.iter_mut().zip(change.map(increments).unwrap_or_default()) {
                new.extend(increment.filter(|_| !*is_counted));
                *is_counted |= increment.is_some();
            }
        }
        new
    }

    fn mark_deleted(&mut self, target: &Target, outcome: &Outcome) {
        let Some(all) = self.targets.get_mut(target) else { return };
        all.iter_mut().filter(|it| it.outcome.key == outcome.key).for_each(|it| it.is_deleted = true);
        if all.iter().all(|it| it.is_deleted) {
            self.targets.remove(target);
        }
    }
}

fn increments(change: Change) -> [Option<Increment>; 4] {
    [
        Some(Increment::Change),
        change.lead_time.map(Increment::Deployment),
        change.has_failed.then_some(Increment::Failure),
        change.time_to_restore.map(Increment::Restoration),
    ]
}
