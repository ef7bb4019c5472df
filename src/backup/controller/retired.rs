//! The next step of a retired release: archive it again, retire its actions, or delete it once it has expired.

use std::sync::Arc;

use super::messages::Operation;
use super::retired_record::{RetiredRelease, archived_annotation};
use super::state::BackupController;
use super::stores::{calendar_of_retired, history_bucket};
use crate::api::{ReleaseAction, ReleaseEvent, Verb};
use crate::retired::Outline;
use crate::runtime::object::{Key, Object};

impl BackupController {
    pub(super) fn plan_retired(&mut self, outline: &Arc<Outline>) -> Option<Operation> {
        let (stores, key, used) = (&self.stores, outline.key(), calendar_of_retired(outline));
        if outline.shared.is_from_a_later_version {
            return None;
        } else if !outline.shared.is_final {
            return stores.is_responsible_for(None).then(|| Operation::RemoveRetiredLabel(outline.clone()));
        }
        let bucket = stores.calendar(&used).and_then(|calendar| history_bucket(calendar));
        let actions = Vec::from_iter(stores.actions_on(&key).filter(|action| !self.is_awaited(action)).cloned());
        let is_unanswered = actions.iter().any(|action| action.status.is_none());
        if !stores.is_responsible_for(bucket) || stores.is_closed_to(bucket, &used.key) || is_unanswered {
            return None;
        }
        let is_expired = self.expired.get(&used).and_then(|expired| expired.get(&key)) == Some(&outline.version());
        let archived =
            bucket.and_then(|name| stores.buckets.get(&Key::cluster_scoped(name))).map(|it| archived_annotation(it));
        let is_archived = bucket.is_none() || archived.is_some() && outline.shared.archived == archived;
        if !is_expired && is_archived && actions.is_empty() {
            return None;
        }
        let revision = |name: &String| stores.revisions.get(&Key::new(&stores.hub_namespace, name)).cloned();
        let revisions = outline.shared.revisions.iter().filter_map(revision).collect();
        let (release, bucket) =
            (RetiredRelease { outline: outline.clone(), actions, revisions, archived }, bucket.cloned());
        let target = bucket.as_ref().and_then(|bucket| self.target(bucket));
        self.take_turn_at(bucket, &key).then_some(match is_expired {
            true => Operation::DeleteRetired(target, release),
            false => Operation::ArchiveRetired(target, release),
        })
    }

    /// Whether the release that a GoBack created may have yet to read that it was refused. If the action were retired,
    /// that release would go on.
    fn is_awaited(&self, action: &ReleaseAction) -> bool {
        let names_it = |release: &Arc<ReleaseEvent>| {
            !release.is_settled() && release.spec.go_back.as_ref().is_some_and(|it| it.action == action.key().name)
        };
        action.spec.action == Verb::GoBack
            && action.status.is_some()
            && self.stores.releases.with_name_prefix(action.key().sibling("")).any(names_it)
    }
}
