//! Which revision of its calendar a group runs, and so which releases can join it.

use crate::api::{ReleaseEvent, ReleaseGroup};
use crate::release::model::definition::Definition;
use crate::release::model::series::GroupKey;
use crate::release::store::view::View;
use crate::runtime::object::Object;

/// Until a group is sealed, it uses its leader's revision or, if the leader is not sealed, that of any member that is.
pub(super) fn inherited_revision<'a>(view: &View<'a>, group: &ReleaseGroup) -> Option<&'a String> {
    let leader = group.status.as_ref().and_then(|status| status.leader.as_ref());
    let members = group.members().iter().filter_map(|member| {
        let release =
            view.release(&group.key().sibling(&member.id)).filter(|release| release.run_key() == member.key)?;
        Some((Some(&member.id) != leader, release.execution().revision.as_ref()?))
    });
    members.min_by_key(|(is_not_the_leader, _)| *is_not_the_leader).map(|(_, revision)| revision)
}

/// The calendar definition that the group uses. `None` if the group has no members yet, or the definition is missing.
pub fn definition_of<'a>(view: &View<'a>, group: &ReleaseGroup) -> Option<&'a Definition> {
    group.members().first()?;
    let revision = group.execution().revision.as_ref().or_else(|| inherited_revision(view, group));
    Some(view.calendar_at(&GroupKey::of_group(group).calendar, revision).ok()?.definition)
}

/// Whether a group that uses `group_definition` can run the shared stages of `release`.
pub fn can_share(view: &View, group: &ReleaseGroup, group_definition: &Definition, release: &ReleaseEvent) -> bool {
    let Ok(own) = view.calendar_of(release) else { return true };
    match (&group.execution().revision, &release.execution().revision) {
        // The release would be sealed with the group's revision. So unless it is a member already, that revision must
        // be its current calendar, and not an older one.
        (Some(revision), None) => own.definition.name == *revision || group.has_member(release.run_key()),
        _ => own.definition.has_same_shared_stages(group_definition),
    }
}
