//! Which of the actions on a release go into its archive record.

use std::sync::Arc;

use jiff::Timestamp;

use crate::api::{ReleaseAction, ReleaseEvent};

/// Roughly how much of a record may go to actions that the release's status no longer lists. Anyone who may act on a
/// release can add these without limit, and a record too large to read back would fail the bucket for everyone.
const UNLISTED_ACTION_BYTES: usize = 8 << 20;
/// The approximate size of an action, without an Amend's params.
const ACTION_BYTES: usize = 4 << 10;

/// The actions that the release's status lists, and then the oldest of those that it has dropped, as far as they
/// fit.
pub fn actions_to_archive<'a>(
    release: &ReleaseEvent,
    actions: impl Iterator<Item = &'a Arc<ReleaseAction>>,
) -> Vec<Arc<ReleaseAction>> {
    let (listed, mut unlisted): (Vec<_>, Vec<_>) =
        actions.partition(|action| release.execution().action(action.first_uid()).is_some());
    unlisted.retain(|action| was_decided_for(action, release));
    unlisted.sort_by_key(|action| decided_at(action));
    let mut bytes = 0;
    let that_fit = unlisted.into_iter().take_while(|action| {
        let params = action.spec.params.iter().map(|param| param.name.len() + param.value.len());
        bytes += ACTION_BYTES + params.chain(action.spec.unset.iter().map(String::len)).sum::<usize>();
        bytes <= UNLISTED_ACTION_BYTES
    });
    listed.into_iter().chain(that_fit).cloned().collect()
}

/// Whether the action was decided for this release, and not for an earlier one with the same object name. UIDs are not
/// compared after a restore, which changes them.
fn was_decided_for(action: &ReleaseAction, release: &ReleaseEvent) -> bool {
    let is_its_uid =
        |uid: &String| release.metadata.uid.as_ref() == Some(uid) || release.execution().restored.is_some();
    decided_at(action).is_some_and(|time| Some(time) >= release.created())
        && action.spec.release_uid.as_ref().is_none_or(is_its_uid)
}

fn decided_at(action: &ReleaseAction) -> Option<Timestamp> {
    Some(action.status.as_ref()?.conditions.first()?.last_transition_time.0)
}
