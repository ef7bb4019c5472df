//! Letting go of runs: finalizers that have done their job, and pending runs that will never start.
//!
//! Every rule here rests on a stored fact that cannot be undone, so a stale cache only delays it.

use std::cmp::Ordering;
use std::sync::Arc;

use super::view::View;
use super::writes::Precondition;
use crate::api::{Owner, RunRecord};
use crate::fleet::{Health, RunKey};
use crate::tekton::Run;

#[derive(Debug)]
pub struct Chore {
    pub run: Arc<Run>,
    pub action: Action,
    pub precondition: Option<Precondition>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    RemoveFinalizer {
        position: usize,
    },
    /// Only if the run has not changed since, so that it is still pending.
    Delete,
    /// Its record was closed while its worker was out of reach.
    Cancel,
}

impl Chore {
    /// The others free a slot, or stop a run.
    pub fn may_trail(&self) -> bool {
        self.run.phase.has_ended()
    }
}

pub fn plan(view: &View, key: &RunKey) -> Option<Chore> {
    let run = view.run(key)?;
    let mut action = last_rite(run)?;
    let owner = view.owner_of(run);
    if let Some(owner) = &owner {
        if owner.ledger().is_from_a_later_version() {
            return None;
        }
        let claim = owner.ledger().pipeline_runs.iter().find(|record| record.claimed_uid() == Some(&run.uid));
        if claim.map_or_else(|| could_claim(owner, run), |claim| !claim.status.has_ended()) {
            return None;
        }
        if claim.is_some_and(|claim| claim.was_given_up())
            && !run.phase.has_ended()
            && !run.is_cancelling
            && !run.is_deleting
        {
            action = Action::Cancel;
        }
    }
    let gone = || {
        Precondition::OwnerIsGone(run.stamp.owner_kind, key.run.sibling(&run.stamp.owner), Some(run.stamp.key.clone()))
    };
    (view.worker(&key.cluster) == Some(&Health::Ready)).then(|| Chore {
        run: run.clone(),
        action,
        precondition: (owner.is_none() && !run.stamp.owner.is_empty()).then(gone),
    })
}

/// What is left to do once nobody needs the run. One that has started is never interrupted.
fn last_rite(run: &Run) -> Option<Action> {
    match run.finalizer {
        Some(position) => Some(Action::RemoveFinalizer { position }),
        None => (run.is_held && !run.is_deleting).then_some(Action::Delete),
    }
}

/// Whether the owner may yet claim a run that it has not. A finished owner can be reopened, but only
/// into a new round, whose runs have other names.
fn could_claim(owner: &Owner, run: &Run) -> bool {
    let (ledger, stamp) = (owner.ledger(), &run.stamp);
    let is_the_attempt =
        |record: &RunRecord| !record.shared && record.is_beside(stamp) && record.attempt == stamp.attempt;
    match ledger.round.cmp(&stamp.round) {
        Ordering::Less => true,
        Ordering::Equal => {
            (!owner.phase().is_finished() || ledger.is_busy()) && !ledger.pipeline_runs.iter().any(is_the_attempt)
        }
        Ordering::Greater => false,
    }
}
