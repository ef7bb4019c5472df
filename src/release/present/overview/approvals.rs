//! The approvals that a release lacks now.

use super::definition::VisibleDefinition;
use crate::api::{
    ApprovalRecord, ApprovalRequirement, Environment, ExecutionStatus, ReleaseCalendar, ReleaseEvent, Waiting,
};
use crate::release::stage::approval::rules::ApproverRules;

/// An approval that can be given now. Stages that lack the same approval show the same digest, and share one offer.
pub struct ApprovalOffer<'a> {
    pub digest: &'a str,
    /// The most pressing of the stages that lack the approval, and its wait.
    pub stage: &'a str,
    pub wait: &'a Waiting,
    pub other_stages: Vec<&'a str>,
}

/// One offer for each digest, the most pressing first.
pub fn approval_offers(release: &ReleaseEvent) -> Vec<ApprovalOffer<'_>> {
    let mut offers = Vec::<ApprovalOffer>::new();
    for (stage, wait) in release.stage_waits() {
        let Some(digest) = wait.digest.as_deref() else { continue };
        match offers.iter_mut().find(|offer| offer.digest == digest) {
            Some(offer) => offer.other_stages.push(stage),
            None => offers.push(ApprovalOffer { digest, stage, wait, other_stages: Vec::new() }),
        }
    }
    offers
}

/// ` --stage <stage>` if `approve` would otherwise have several approvals to choose from, or else nothing.
pub fn approve_stage_flag(release: &ReleaseEvent, stage: &str) -> String {
    if approval_offers(release).len() > 1 { format!(" --stage {stage}") } else { String::new() }
}

impl ApprovalOffer<'_> {
    pub fn is_for(&self, stage: &str) -> bool {
        self.stage == stage || self.other_stages.contains(&stage)
    }
}

/// The gate that `digest` is for, as `status.approvals` names it. The hub asks for the gates that cover a stage one at
/// a time, so that is the one whose approval has begun, or else the first that has none.
pub fn gate_of_digest(
    definition: VisibleDefinition,
    (live, execution): (Option<&ReleaseCalendar>, &ExecutionStatus),
    stage: &str,
    digest: &str,
) -> Option<String> {
    let gates = definition.gates_covering(&definition.graph(), stage, (live, execution));
    let begun = gates.iter().find(|gate| execution.approval(gate).is_some_and(|it| it.digest == digest));
    let unapproved = gates.iter().find(|gate| execution.approval(gate).is_none_or(|it| it.voided.is_some()));
    begun.or(unapproved).or(gates.first()).cloned()
}

/// Why the hub is sure not to count this user's approval, in words for that user. With `None`, the hub may still refuse
/// it for what the release does not show, such as the authors of its group's other members.
pub fn why_may_not_approve(
    release: &ReleaseEvent,
    calendar: Option<&ReleaseCalendar>,
    offer: &ApprovalOffer,
    user: &str,
) -> Option<String> {
    let is_given =
        |it: &ApprovalRecord| it.digest == offer.digest && it.voided.is_none() && it.by.iter().any(|by| by == user);
    if rules_of(release, calendar, offer).iter().any(|rules| rules.bars_as_author(release, user)) {
        Some("you are an author of this release, so someone else must approve it".to_owned())
    } else if release.execution().approvals.iter().any(is_given) {
        Some("you have approved this already, so someone else must approve it too".to_owned())
    } else {
        None
    }
}

/// The policies of the offer's gate, as sealed and as the calendar has them now. An approval must meet both.
fn rules_of(release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>, offer: &ApprovalOffer) -> Vec<ApproverRules> {
    let Some(sealed) = VisibleDefinition::of(release, calendar) else { return Vec::new() };
    let Some(gate) = gate_of_digest(sealed, (calendar, release.execution()), offer.stage, offer.digest) else {
        return Vec::new();
    };
    let rules_in = |definition: VisibleDefinition| {
        let (approval, policy) = match Environment::of_gate(&gate) {
            Some(name) => definition
                .environments
                .iter()
                .find(|it| it.name == name)
                .map(|it| (it.approval, &it.approval_policy))?,
            None => definition.stage(&gate).map(|it| (it.approval, &it.approval_policy))?,
        };
        policy.as_ref().filter(|_| approval == ApprovalRequirement::Required).map(ApproverRules::from)
    };
    let current = calendar.and_then(|calendar| VisibleDefinition::of_revision(None, calendar));
    current.into_iter().chain([sealed]).filter_map(rules_in).collect()
}

#[cfg(test)]
mod tests {
    use super::super::examples::release;
    use super::*;

    #[test]
    fn stages_with_the_same_digest_share_one_offer_whatever_they_wait_for() {
        let release =
            release("a=Running b=Waiting/Approval/1 c=Waiting/WindowClosed/2 d=Waiting/Approval/1 e=Waiting/Frozen");
        let offers = approval_offers(&release);
        let found = Vec::from_iter(offers.iter().map(|it| (it.digest, it.stage, it.other_stages.clone())));
        assert_eq!(found, [("1", "b", vec!["d"]), ("2", "c", vec![])]);
    }

    #[test]
    fn an_author_under_a_policy_and_an_earlier_approver_are_told_why_they_may_not_approve() {
        use serde_json::json;
        let cases = [
            (json!({"count": 2}), "dev", Some("you are an author of this release, so someone else must approve it")),
            (json!({"count": 2}), "ann", Some("you have approved this already, so someone else must approve it too")),
            (json!({"count": 2}), "bo", None),
            (json!({"count": 2, "allowAuthor": true}), "dev", None),
            (json!(null), "dev", None),
        ];
        for (policy, user, expected) in cases {
            for gate in ["a", "environment/prod"] {
                let rules = json!({"approval": "Required", "approvalPolicy": policy});
                let (mut stage, mut environment) =
                    (json!({"name": "a", "environment": "prod"}), json!({"name": "prod"}));
                json_patch::merge(if gate == "a" { &mut stage } else { &mut environment }, &rules);
                let calendar = json!({"metadata": {}, "spec": {"pipelines": [stage], "environments": [environment]}});
                let calendar = serde_json::from_value(calendar).unwrap();

                let mut release = release("a@prod=Waiting/Approval/1");
                release.spec.authors.push("dev".into());
                let given = ApprovalRecord {
                    gate: gate.into(),
                    digest: "1".into(),
                    by: vec!["ann".into()],
                    ..Default::default()
                };
                release.status.as_mut().unwrap().execution.approvals.push(given);
                let found = why_may_not_approve(&release, Some(&calendar), &approval_offers(&release)[0], user);
                assert_eq!(found.as_deref(), expected, "{user} at {gate} under {policy}");
            }
        }
    }
}
