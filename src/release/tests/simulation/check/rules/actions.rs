//! Every action is decided exactly once, and its own status says how.

use serde_json::Value;

use super::pins;
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::progress::{self, is_group, own_records};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

/// The records that decide an action. A record that passes the action on to a group does not.
fn decisions<'a>(facts: &'a Facts, uid: &'a str) -> impl Iterator<Item = &'a Value> {
    let records = facts.last_by_uid.values().flat_map(|owner| owner.list("status.actions"));
    records.filter(move |record| record["uid"] == uid && !record.has("group"))
}

/// Whether a release that still exists has applied the action, or passed it on.
fn is_on_record(facts: &Facts, action: &Value) -> bool {
    let mut records = facts.truth.all(Kind::Release).flat_map(|release| release.list("status.actions"));
    records.any(|record| record["uid"] == action.uid() && !record.has("refused"))
}

/// An action's record is true, is added once, and stays. Only the record of a refusal may be dropped, once the
/// action's own status has the answer.
pub fn check_action_records(
    facts: &Facts,
    HubUpdate { old, new, .. }: &HubUpdate,
    coverage: &mut Coverage,
) -> CheckResult {
    let mut added = new.list("status.actions");
    for record in old.list("status.actions") {
        match added.split_first() {
            Some((first, rest)) if first == record => added = rest,
            _ => {
                let is_refused = facts.last_by_uid[record.text("uid")].text("status.phase") == "Refused";
                ensure!(is_refused, "the record of an action was lost or changed");
                coverage.record("refusalDropped");
            }
        }
    }
    for record in added {
        let action = &facts.last_by_uid[record.text("uid")];
        ensure!(
            record["action"] == *action.at("spec.action") && record["by"] == *action.at("spec.by"),
            "a record differs from its action"
        );
        if record.has("refused") || record.has("group") {
            continue;
        }
        // Without a `releaseUID`, an action is for whichever release has the name until the action is answered.
        // The hub creates the release of a GoBack again until then. Only one of those releases runs.
        let is_go_back = record["action"] == "GoBack";
        let is_forgotten =
            |owner: &Value| (is_go_back || !action.has("spec.releaseUID")) && facts.truth.owner(owner.uid()).is_none();
        let records =
            facts.last_by_uid.values().filter(|it| !is_forgotten(it)).flat_map(|it| it.list("status.actions"));
        let effects = records.filter(|it| it["uid"] == action.uid() && !it.has("refused") && !it.has("group")).count();
        ensure!(effects == 1, "{} was applied {effects} times", action.name());
        let was_refused = action.text("status.phase") == "Refused" && is_on_record(facts, action);
        ensure!(
            !was_refused || is_go_back || was_refused_by_a_deleted_release(facts, action),
            "{} was applied after it was refused",
            action.name()
        );
        let is_its_release =
            action.text("spec.release") == new.name() && [new.uid(), ""].contains(&action.text("spec.releaseUID"));
        let is_its_release = if is_go_back { new.text("spec.goBack.action") == action.name() } else { is_its_release };
        ensure!(is_its_release || is_group(new), "{} was applied to another release", action.name());
        check_action_was_allowed(record, action, old, new)?;
    }
    Ok(())
}

/// Without a `releaseUID`, the next release of that object name may decide the action too, while the first answer
/// is on its way.
fn was_refused_by_a_deleted_release(facts: &Facts, action: &Value) -> bool {
    let gone = facts.last_by_uid.values().filter(|owner| facts.truth.owner(owner.uid()).is_none());
    let mut records = gone.flat_map(|owner| owner.list("status.actions"));
    !action.has("spec.releaseUID") && records.any(|record| record["uid"] == action.uid() && record.has("refused"))
}

pub fn check_action_status(
    facts: &Facts,
    HubUpdate { old, new, sent }: &HubUpdate,
    coverage: &mut Coverage,
) -> CheckResult {
    let phase = new.text("status.phase");
    coverage.record(format!("{}:{}", phase.to_lowercase(), new.text("spec.action")));
    ensure!(!old.has("status.phase") || old.text("status.phase") == phase, "an action's answer changed");
    match (new.text("spec.action"), phase) {
        ("Unpin", _) => return pins::check_unpin_status(facts, new),
        // A release that was accepted meanwhile runs nothing.
        ("GoBack", "Refused") => return Ok(()),
        _ => {}
    }
    let took_effect = decisions(facts, new.uid()).find(|record| !record.has("refused"));
    // The record of an action is deleted with its release. The hub can then go only by a group's record, if it
    // knows of one.
    let holds_it = |owner: &Value| took_effect.is_some_and(|record| owner.list("status.actions").contains(record));
    let is_on_record = (is_on_record(facts, new) && took_effect.is_some()) || sent.known.all(Kind::Group).any(holds_it);
    ensure!(phase != "Applied" || took_effect.is_some(), "an action is said to be applied, and was not");
    ensure!(
        phase != "Refused" || !is_on_record || was_refused_by_a_deleted_release(facts, new),
        "an action is said to be refused, and was applied"
    );
    Ok(())
}

fn check_action_was_allowed(record: &Value, action: &Value, old: &Value, new: &Value) -> CheckResult {
    match record.text("action") {
        "Approve" => {
            ensure!(record["digest"] == *action.at("spec.digest"), "an approval was recorded for another digest");
        }
        verb @ ("Retry" | "Skip" | "Rollback") => {
            ensure!(!old.has("status.overtakenBy"), "a {verb} was applied to a release that was overtaken");
            ensure!(verb == "Rollback" || !old.is_deleting(), "a {verb} was applied to a release that was deleted");
            let is_rolling_back = own_records(new)
                .zip(own_records(old))
                .any(|(record, _)| record.has("rollbackOf") && !progress::has_ended(record));
            ensure!(!is_rolling_back, "a {verb} was applied during a rollback");
        }
        _ => {}
    }
    Ok(())
}
