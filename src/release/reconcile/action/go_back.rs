//! Creating the release for a GoBack, and repeating its decision.

use std::sync::Arc;

use kube::ResourceExt;

use super::answer::{decided, status};
use crate::api::{ActionPhase, OwnerKind, ReleaseAction, ReleaseEvent};
use crate::release::actions::refusal::Refusal;
use crate::release::effects::requester::Requester;
use crate::release::model::writes::{Precondition, Write};
use crate::release::reconcile::going_back::{Origin, release_key_for};
use crate::release::store::view::View;
use crate::runtime::object::Object;

/// The release's name follows from the action's UID, so there is one at a time. It starts nothing until the action has
/// its status, so none is created again after it has run.
pub fn plan(view: &View, action: &Arc<ReleaseAction>, mut requester: Requester) -> Option<Write> {
    let (key, uid, now) = (release_key_for(action), action.uid()?, requester.now);
    let refuse = |why: &str| Write::Action(action.clone(), status(ActionPhase::Refused, why.to_owned(), now));
    if let Some(release) = view.release(&key) {
        return match (release.execution().action(&uid), &release.status.as_ref()?.refusal) {
            (_, Some(why)) => Some(refuse(why)),
            (Some(record), None) if release.goes_back() => {
                let mut status = decided(record, now);
                (status.message, status.release) =
                    (format!("{}, as release {}", status.message, key.name), Some(key.name.clone()));
                Some(Write::Action(action.clone(), status))
            }
            _ => (!release.goes_back()).then(|| refuse(&format!("release {key} is in the way: try again"))),
        };
    }
    let why = match Origin::load(view, action, &mut requester) {
        Err(Refusal::NotYet) => return None,
        Err(Refusal::Because(why)) => why,
        Ok(_) if requester.state.is_unwritable => {
            "the hub cannot create a release for it: check the namespace's ResourceQuota and admission policies"
                .to_owned()
        }
        Ok(origin) => {
            let mut release = ReleaseEvent::new(&key.name, origin.spec_for(action));
            release.metadata.namespace = Some(key.namespace.clone());
            requester.effects.preconditions.push(Precondition::ActionIsUnanswered(action.key(), uid));
            return Some(Write::CreateRelease(Box::new(release)));
        }
    };
    requester.effects.preconditions.push(Precondition::OwnerIsGone(OwnerKind::Release, key, None));
    Some(refuse(&why))
}
