//! The planner of a `ReleaseAction`.
//!
//! A release or a group decides each action, and this only writes the [`answer`]. Before that, a [`go_back`] needs a
//! release to be created for it, and an [`unpin`] a write to the `DeploymentRecord`.

mod answer;
mod go_back;
mod unpin;

use std::sync::Arc;

pub use self::answer::status_after_restore;
use crate::api::{ReleaseAction, Verb};
use crate::release::effects::requester::Requester;
use crate::release::model::writes::Write;
use crate::release::store::view::View;

/// The next write for an action that has no status. Its preconditions are added to the requester's effects.
pub fn plan(view: &View, action: &Arc<ReleaseAction>, mut requester: Requester) -> Option<Write> {
    match action.spec.action {
        Verb::GoBack => go_back::plan(view, action, requester),
        Verb::Unpin => unpin::plan(view, action, requester),
        _ => Some(answer::answer(view, action, &mut requester)?.into_write(action, requester.effects)),
    }
}
