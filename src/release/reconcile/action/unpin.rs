//! Removing the pin for an Unpin, once its release has applied it or is gone.

use std::sync::Arc;

use kube::ResourceExt;

use super::answer::{answer, status};
use crate::api::{ActionPhase, DeploymentRecord, OwnerKind, ReleaseAction, Via};
use crate::release::effects::requester::Requester;
use crate::release::model::series::SeriesKey;
use crate::release::model::writes::{Precondition, Write};
use crate::release::store::view::View;
use crate::runtime::object::Object;

/// How many UIDs `unpins` and `refusedUnpins` keep. Each is needed only until its action has a status.
const KEPT_UNPINS: usize = 16;

pub fn plan(view: &View, action: &Arc<ReleaseAction>, mut requester: Requester) -> Option<Write> {
    let (key, uid) = (action.key().sibling(&action.spec.release), action.uid()?);
    if view.find_deployment_record(&key.namespace, |record| record.spec.unpins.contains(&uid)).is_some() {
        let by = Via::after_user(action.spec.via, &action.spec.by);
        let applied = status(ActionPhase::Applied, format!("Unpin by {by}"), requester.now);
        return Some(Write::Action(action.clone(), applied));
    }
    let (answer, release, effects) = (answer(view, action, &mut requester)?, view.release(&key), requester.effects);
    let is_its_pin = |record: &DeploymentRecord| record.spec.pins.iter().any(|pin| pin.release == key.name);
    let pinned = view.find_deployment_record(&key.namespace, |it| is_its_pin(it) && !it.is_from_a_later_version());
    let is_applied = answer.status.phase == ActionPhase::Applied;
    // A release that goes back may have yet to write its pin.
    let to_be_pinned = release.filter(|it| it.goes_back() && !is_applied).map(|it| SeriesKey::of(it));
    let record = pinned.or_else(|| view.deployment_record(&to_be_pinned?).filter(|it| !it.is_from_a_later_version()));
    match record {
        Some(stored) if !is_applied && stored.spec.refused_unpins.contains(&uid) => {
            Some(answer.into_write(action, effects))
        }
        Some(stored) => {
            let mut record = DeploymentRecord::clone(stored);
            // A refusal goes on record before the action gets it. If the release were deleted while that write was on
            // its way, the next leader would otherwise remove the pin.
            let decided = if is_applied || release.is_none() {
                record.spec.pins.retain(|pin| pin.release != key.name);
                &mut record.spec.unpins
            } else {
                &mut record.spec.refused_unpins
            };
            decided.insert(0, uid.clone());
            decided.truncate(KEPT_UNPINS);
            effects.preconditions.push(Precondition::ActionIsUnanswered(action.key(), uid));
            effects.preconditions.extend(release.is_none().then_some(Precondition::OwnerIsGone(
                OwnerKind::Release,
                key,
                None,
            )));
            Some(Write::DeploymentRecord(Box::new(record)))
        }
        None => {
            // The cache may not show the pin yet.
            effects.preconditions.extend(release.map(|release| SeriesKey::of(release)).map(|series| {
                let version = view.deployment_record(&series).map(|record| record.version());
                Precondition::DeploymentRecordVersion(series.deployment_record_key(), version)
            }));
            Some(answer.into_write(action, effects))
        }
    }
}
