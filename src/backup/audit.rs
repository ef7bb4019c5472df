//! The audit log of `yardmaster audit`: who did what, gathered from releases and actions on the hub or in the archive.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::archive::Record;
use crate::api::{ActionPhase, Difference, ReleaseAction, ReleaseEvent, Verb, Via};

/// One release's creation, or one action. The fields and their values are the output of `-o json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct AuditEntry {
    /// When the release was created, or the action decided.
    pub time: Timestamp,
    /// Empty for a release that has no known creator.
    pub by: String,
    /// The service that acted in the name of `by`, if one did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    pub action: AuditedAction,
    pub namespace: String,
    pub release: String,
    pub stage: Option<String>,
    pub clusters: Vec<String>,
    pub outcome: AuditOutcome,
    /// Why the hub refused the action.
    pub refusal: Option<String>,
    /// The person's own words.
    pub reason: Option<String>,
    /// For a creation: the release's `spec.authors`, which may have grown since.
    pub authors: Vec<String>,
    /// For an Amend that was applied.
    pub changes: Vec<Difference>,
    /// For a GoBack, and for an Unpin whose release is on record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
    /// For a GoBack: the old release. `release` is the new one, unless the hub refused the action.
    #[serde(rename = "goesBackTo", skip_serializing_if = "Option::is_none")]
    pub goes_back_to: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
pub enum AuditedAction {
    Create,
    /// The release was created from a backup that had lost its status. Nobody has checked the user names in it.
    Recreate,
    /// The release was created with `spec.imported`.
    Import,
    #[serde(untagged)]
    #[strum(transparent)]
    Action(Verb),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
pub enum AuditOutcome {
    Applied,
    Refused,
    /// The release passed the action on to its group, and the group's decision is not on record.
    PassedOn,
}

/// Collects each creation and each action once, however many copies of it are added.
#[derive(Default)]
pub struct Audit {
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    /// The actions that releases' statuses list.
    from_releases: BTreeMap<EntryKey, AuditEntry>,
    /// The decided `ReleaseAction` objects.
    from_actions: BTreeMap<EntryKey, AuditEntry>,
    /// Each action's index in its release's status.
    positions: BTreeMap<EntryKey, usize>,
    /// Keyed by the release's `status.key`, in place of a UID.
    creations: BTreeMap<EntryKey, AuditEntry>,
    /// For each release that was to go back and was not accepted: the name of its action.
    refused_go_backs: BTreeMap<EntryKey, String>,
    /// The namespace, name and user of each GoBack that was refused.
    refused_go_back_actions: BTreeSet<[String; 3]>,
}

/// Namespace, release, UID, user and action. The UID alone would not do: an action's author can set the annotation that
/// gives its first UID, and so pass it off as a copy of someone else's.
type EntryKey = [String; 5];

impl Audit {
    /// `since` is inclusive, and `until` exclusive.
    pub fn new(since: Option<Timestamp>, until: Option<Timestamp>) -> Self {
        Self { since, until, ..Self::default() }
    }

    pub fn add_record(&mut self, record: &Record) {
        record.earlier.iter().chain([&record.release]).for_each(|release| self.add_release(release));
        record.actions.iter().for_each(|action| self.add_action(action));
    }

    /// Adds the release's creation, and the actions in its status, which stay there even if their objects are deleted.
    pub fn add_release(&mut self, release: &ReleaseEvent) {
        self.add_creation(release);
        for (position, record) in release.execution().actions.iter().enumerate() {
            let amendment = release.amendments().iter().find(|amendment| amendment.action == record.uid);
            let outcome_unless_refused =
                if record.group.is_some() { AuditOutcome::PassedOn } else { AuditOutcome::Applied };
            let go_back = release.spec.go_back.as_ref().filter(|_| matches!(record.action, Verb::GoBack | Verb::Unpin));
            let entry = AuditEntry {
                time: record.time.0,
                by: record.by.clone(),
                via: record.via,
                action: AuditedAction::Action(record.action),
                namespace: release.namespace().unwrap_or_default(),
                release: release.name_any(),
                stage: record.stage.clone(),
                clusters: record.clusters.clone(),
                outcome: if record.refused.is_some() { AuditOutcome::Refused } else { outcome_unless_refused },
                refusal: record.refused.clone(),
                reason: record.reason.clone(),
                authors: Vec::new(),
                changes: amendment.map(|amendment| amendment.changes.clone()).unwrap_or_default(),
                environment: go_back.map(|it| it.environment.clone()),
                goes_back_to: go_back.filter(|_| record.action == Verb::GoBack).map(|it| it.release.clone()),
            };
            self.positions.insert(entry_key(&record.uid, &entry), position);
            self.from_releases.insert(entry_key(&record.uid, &entry), entry);
        }
    }

    /// A release that goes back has its GoBack in place of a creation.
    fn add_creation(&mut self, release: &ReleaseEvent) {
        let refusal = release.status.as_ref().and_then(|status| status.refusal.clone());
        let Some(time) = release.created().filter(|_| !release.goes_back() || refusal.is_some()) else { return };
        let action = match () {
            () if release.is_recreated() => AuditedAction::Recreate,
            () if release.is_imported() => AuditedAction::Import,
            () => AuditedAction::Create,
        };
        let entry = AuditEntry {
            time,
            by: release.spec.requested_by.clone().filter(|_| !release.is_recreated()).unwrap_or_default(),
            via: release.created_via(),
            action,
            namespace: release.namespace().unwrap_or_default(),
            release: release.name_any(),
            stage: None,
            clusters: Vec::new(),
            outcome: if refusal.is_some() { AuditOutcome::Refused } else { AuditOutcome::Applied },
            refusal,
            reason: None,
            authors: Vec::new(),
            changes: Vec::new(),
            environment: None,
            goes_back_to: None,
        };
        if let Some(go_back) = &release.spec.go_back {
            self.refused_go_backs.insert(entry_key(release.run_key(), &entry), go_back.action.clone());
        }
        let known = self.creations.entry(entry_key(release.run_key(), &entry)).or_insert(entry);
        known.time = known.time.min(time);
        for author in &release.spec.authors {
            if !known.authors.contains(author) {
                known.authors.push(author.clone());
            }
        }
    }

    /// Adds a decided action. Only the object records an old refusal that the release's status has dropped.
    pub fn add_action(&mut self, action: &ReleaseAction) {
        let (spec, Some(status)) = (&action.spec, &action.status) else { return };
        let is_refused = status.phase == ActionPhase::Refused;
        let entry = AuditEntry {
            time: status.conditions.first().map(|decided| decided.last_transition_time.0).unwrap_or_default(),
            by: spec.by.clone(),
            via: spec.via,
            action: AuditedAction::Action(spec.action),
            namespace: action.namespace().unwrap_or_default(),
            release: release_of(action).to_owned(),
            stage: spec.stage.clone(),
            clusters: spec.clusters.clone(),
            outcome: if is_refused { AuditOutcome::Refused } else { AuditOutcome::Applied },
            refusal: is_refused.then(|| status.message.clone()),
            reason: spec.reason.clone(),
            authors: Vec::new(),
            changes: Vec::new(),
            environment: spec.environment.clone(),
            goes_back_to: (spec.action == Verb::GoBack).then(|| spec.release.clone()),
        };
        if is_refused && spec.action == Verb::GoBack {
            self.refused_go_back_actions.insert([entry.namespace.clone(), action.name_any(), spec.by.clone()]);
        }
        self.from_actions.entry(entry_key(action.first_uid(), &entry)).or_insert(entry);
    }

    /// Oldest first.
    pub fn entries(mut self) -> Vec<AuditEntry> {
        for (key, decision) in self.from_actions {
            let merged = match self.from_releases.remove(&key) {
                Some(record) if record.outcome == AuditOutcome::PassedOn => {
                    AuditEntry { stage: record.stage, ..decision }
                }
                Some(record) => AuditEntry { clusters: decision.clusters, reason: decision.reason, ..record },
                None => decision,
            };
            self.from_releases.insert(key, merged);
        }
        for (key, action) in self.refused_go_backs {
            let [namespace, _, _, by, _] = key.clone();
            if self.refused_go_back_actions.contains(&[namespace, action, by]) {
                self.creations.remove(&key);
            }
        }
        let is_in_range = |entry: &AuditEntry| {
            self.since.is_none_or(|since| since <= entry.time) && self.until.is_none_or(|until| entry.time < until)
        };
        // Within one second, creations come first, and then the actions in the order in which they were decided.
        let mut actions: Vec<_> = self.from_releases.into_iter().collect();
        actions.sort_by_key(|(key, _)| self.positions.get(key));
        let actions = actions.into_iter().map(|(_, entry)| entry);
        let mut entries: Vec<_> = self.creations.into_values().chain(actions).filter(is_in_range).collect();
        entries.sort_by_key(|entry| entry.time);
        entries
    }
}

/// The object name of the release whose status records the action. For a GoBack, that is the release that it created.
pub fn release_of(action: &ReleaseAction) -> &str {
    action.status.as_ref().and_then(|status| status.release.as_ref()).unwrap_or(&action.spec.release)
}

fn entry_key(uid: &str, entry: &AuditEntry) -> EntryKey {
    [&entry.namespace, &entry.release, uid, &entry.by, &entry.action.to_string()].map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const TIME: &str = "2027-01-01T00:00:00Z";

    fn release(authors: &[&str], status: &Value) -> ReleaseEvent {
        let metadata = json!({"name": "a", "uid": "z", "creationTimestamp": TIME});
        let spec = json!({"calendar": "shop", "requestedBy": "ann", "authors": authors});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
    }

    #[test]
    fn a_creation_is_listed_once_and_first_and_an_amend_lists_its_changes() {
        let action = |verb| json!({"uid": verb, "name": verb, "action": verb, "by": "bob", "time": TIME});
        let changes = json!([{"field": "param version", "from": "1", "to": "2"}]);
        let amendment = json!({"action": "Amend", "by": "bob", "time": TIME, "changes": changes});
        let status = json!({"actions": [action("Reject"), action("Amend")], "amendments": [amendment]});
        let mut audit = Audit::default();
        audit.add_release(&release(&["cy", "di"], &status));
        audit.add_release(&release(&["cy"], &status));

        let facts = |entry: &AuditEntry| json!([entry.action, entry.by, entry.authors, entry.changes]);
        let expected =
            json!([["Create", "ann", ["cy", "di"], []], ["Reject", "bob", [], []], ["Amend", "bob", [], changes]]);
        assert_eq!(audit.entries().iter().map(facts).collect::<Value>(), expected);
    }

    fn action(verb: &str, release: &str, mut status: Value) -> ReleaseAction {
        status["message"] = json!("why");
        let environment = (verb == "GoBack").then_some("production");
        let spec = json!({"action": verb, "release": release, "environment": environment, "by": "ann"});
        serde_json::from_value(json!({"metadata": {"name": verb, "uid": verb}, "spec": spec, "status": status}))
            .unwrap()
    }

    fn listed(releases: &[&ReleaseEvent], actions: &[&ReleaseAction]) -> Value {
        let mut audit = Audit::default();
        releases.iter().for_each(|release| audit.add_release(release));
        actions.iter().for_each(|action| audit.add_action(action));
        audit.entries().iter().map(|it| json!([it.action, it.release, it.outcome, it.goes_back_to])).collect()
    }

    fn going_back(status: &Value) -> ReleaseEvent {
        let mut release = release(&[], status);
        let go_back = json!({"action": "GoBack", "release": "old", "environment": "production"});
        release.spec.go_back = serde_json::from_value(go_back).unwrap();
        release
    }

    #[test]
    fn a_go_back_and_an_unpin_are_each_listed_once_whichever_records_of_them_are_left() {
        let record = |verb| json!({"uid": verb, "name": verb, "action": verb, "by": "ann", "time": TIME});
        let new = going_back(&json!({"actions": [record("GoBack"), record("Unpin")]}));
        let go_back = action("GoBack", "old", json!({"phase": "Applied", "release": "a"}));
        let unpin = action("Unpin", "a", json!({"phase": "Applied"}));
        let expected = json!([["GoBack", "a", "Applied", "old"], ["Unpin", "a", "Applied", null]]);
        assert_eq!(listed(&[&new], &[&go_back, &unpin]), expected);
        assert_eq!(listed(&[&new], &[]), expected);
        assert_eq!(listed(&[], &[&go_back, &unpin]), expected);
    }

    #[test]
    fn what_the_hub_did_not_accept_is_listed_once_as_refused() {
        let (new, go_back) =
            (going_back(&json!({"refusal": "why"})), action("GoBack", "old", json!({"phase": "Refused"})));
        assert_eq!(listed(&[&new], &[&go_back]), json!([["GoBack", "old", "Refused", "old"]]));
        assert_eq!(listed(&[&new], &[]), json!([["Create", "a", "Refused", null]]));
        for (status, outcome) in [(json!({}), "Applied"), (json!({"refusal": "why"}), "Refused")] {
            let mut import = release(&[], &status);
            import.spec.imported = Some(Default::default());
            assert_eq!(listed(&[&import, &import], &[]), json!([["Import", "a", outcome, null]]));
        }
    }

    #[test]
    fn a_recreated_release_has_no_creator() {
        let mut audit = Audit::default();
        audit.add_release(&release(&[], &json!({"recreated": true})));
        let entry = audit.entries().remove(0);
        assert_eq!((entry.action, &*entry.by), (AuditedAction::Recreate, ""));
    }

    #[test]
    fn what_came_through_the_console_says_so_in_every_record_of_it() {
        let record =
            json!({"uid": "Skip", "name": "Skip", "action": "Skip", "by": "ann", "via": "Console", "time": TIME});
        let mut created = release(&[], &json!({"actions": [record]}));
        let mut dropped = action("Retry", "a", json!({"phase": "Refused"}));
        (created.spec.via, dropped.spec.via) = (Some(Via::Console), Some(Via::Console));
        let mut audit = Audit::default();
        audit.add_release(&created);
        audit.add_action(&dropped);
        audit.add_action(&action("Cancel", "a", json!({"phase": "Applied"})));
        let found =
            BTreeMap::from_iter(audit.entries().iter().map(|it| (it.action.to_string(), json!(it)["via"].take())));
        assert_eq!(json!(found), json!({"Create": "Console", "Skip": "Console", "Retry": "Console", "Cancel": null}));
    }
}
