//! The status of a `ReleaseAction`, which tells its author whether it was applied.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::{
    ActionPhase, ActionRecord, ExecutionStatus, OwnerKind, ReleaseAction, ReleaseActionStatus, ReleaseGroup,
};
use crate::release::effects::output::Effects;
use crate::release::effects::requester::Requester;
use crate::release::model::writes::{Precondition, Write};
use crate::release::store::view::View;
use crate::runtime::conditions::{ConditionStatus, Conditions};
use crate::runtime::object::{Key, Object};

/// The status to write to an action.
pub struct Answer {
    pub status: ReleaseActionStatus,
    /// What a live read must confirm before the write.
    pub precondition: Option<Precondition>,
}

impl Answer {
    pub fn into_write(self, action: &Arc<ReleaseAction>, effects: &mut Effects) -> Write {
        effects.preconditions.extend(self.precondition);
        Write::Action(action.clone(), self.status)
    }
}

/// The action's status, or `None` while its release or group has yet to decide it. The status only repeats their
/// `status.actions`, or states a fact that cannot change, so every hub replica writes the same one.
pub fn answer(view: &View, action: &ReleaseAction, requester: &mut Requester) -> Option<Answer> {
    let now = requester.now;
    let refuse = |message: String, precondition| {
        Some(Answer { status: status(ActionPhase::Refused, message, now), precondition })
    };
    let owner_is_gone = |kind, key: &Key, run_key: Option<&str>| {
        Some(Precondition::OwnerIsGone(kind, key.clone(), run_key.map(str::to_owned)))
    };
    let from_execution = |execution: &ExecutionStatus| {
        Some(Answer { status: decided(execution.action(&action.uid()?)?, now), precondition: None })
    };

    let (key, wanted_uid) = (action.key().sibling(&action.spec.release), action.spec.release_uid.as_deref());
    let release = match view.release(&key) {
        None => requester.retired_release(&key).ok()?,
        cached => cached,
    };
    let release = release.filter(|release| wanted_uid.is_none_or(|uid| release.metadata.uid.as_deref() == Some(uid)));
    let Some(release) = release else {
        let uid = action.uid()?;
        if let Some(group) = view.find_group(&key.namespace, |group| group.execution().action(&uid).is_some()) {
            return from_execution(group.execution());
        }
        if view.find_group(&key.namespace, |group| still_lists_deleted_member(view, group, &key)).is_some() {
            return None;
        }
        let which = wanted_uid.map(|uid| format!(" with UID {uid}")).unwrap_or_default();
        return refuse(
            format!("there is no release {key}{which}; if it was deleted just now, it may have acted on this first"),
            owner_is_gone(OwnerKind::Release, &key, wanted_uid),
        );
    };
    let own_record = release.execution().action(&action.uid()?);
    if let Some(newer) = release.overtaken_by().filter(|_| own_record.is_none() && view.release(&key).is_none()) {
        return refuse(
            format!("it has finished, and release {newer} has taken the turn: create a new release instead"),
            None,
        );
    }
    let Some((group, group_key)) = own_record.and_then(|record| record.group.as_ref().zip(record.group_key.as_deref()))
    else {
        // A deleted release of the same object name may have forwarded it to a group, whose decision then counts.
        let is_refused = own_record.is_some_and(|record| record.refused.is_some()) && wanted_uid.is_none();
        let has_decided_it =
            |group: &ReleaseGroup| action.metadata.uid.iter().any(|uid| group.execution().action(uid).is_some());
        let group = is_refused.then(|| view.find_group(&key.namespace, has_decided_it)).flatten();
        return from_execution(group.map_or(release.execution(), |group| group.execution()));
    };
    let key = key.sibling(group);
    match view.group(&key).filter(|group| group.run_key() == group_key) {
        Some(group) => from_execution(group.execution()),
        None => refuse(
            format!("it concerns a shared stage, and group {key} is gone"),
            owner_is_gone(OwnerKind::Group, &key, Some(group_key)),
        ),
    }
}

/// Until a group's status says that a member is gone, a write that applies the member's action may be in flight.
fn still_lists_deleted_member(view: &View, group: &ReleaseGroup, release: &Key) -> bool {
    let mut listed = group.members().iter().filter(|member| member.id == release.name && !member.gone);
    listed.any(|member| view.release(release).is_none_or(|release| release.run_key() != member.key))
}

/// The status for an action that has none in a snapshot. `record` is its entry in a `status.actions` of that snapshot.
pub fn status_after_restore(record: Option<&ActionRecord>, now: Timestamp) -> ReleaseActionStatus {
    let why = "the hub was restored from a snapshot that has it undecided: if it is still wanted, make it again";
    record.map_or_else(|| status(ActionPhase::Refused, why.to_owned(), now), |record| decided(record, record.time.0))
}

pub fn decided(record: &ActionRecord, now: Timestamp) -> ReleaseActionStatus {
    match &record.refused {
        Some(why) => status(ActionPhase::Refused, why.clone(), now),
        None => status(ActionPhase::Applied, record.summary(), now),
    }
}

pub fn status(phase: ActionPhase, message: String, now: Timestamp) -> ReleaseActionStatus {
    let (mut list, reason) = (Vec::new(), phase.to_string());
    let mut conditions = Conditions { list: &mut list, generation: None, now };
    conditions.set("Decided", ConditionStatus::True, &reason, &message);
    conditions.set(
        "Applied",
        if phase == ActionPhase::Applied { ConditionStatus::True } else { ConditionStatus::False },
        &reason,
        &message,
    );
    ReleaseActionStatus { phase, message, release: None, conditions: list }
}
