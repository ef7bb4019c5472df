//! One release's story, for `yardmaster audit --release`: who did what to it, and what ran where.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;
use serde_json::Value;

use super::archive::Record;
use super::audit::{AuditEntry, AuditedAction};
use super::created_runs::ArchivedRun;
use crate::api::end_reasons::NOT_NEEDED;
use crate::api::{CreatedRun, Phase, PipelineRunReport, RefSource, ReleaseEvent, RunRecord, Verb, Verification};

/// The fields and their values are the output of `-o json`.
#[derive(Debug, Serialize)]
pub struct Story {
    pub namespace: String,
    pub release: String,
    /// The release's `status.key`.
    pub key: String,
    pub calendar: String,
    pub version: Option<String>,
    pub phase: Phase,
    /// Its creation, its actions, and each GoBack to it or from it. Oldest first.
    pub entries: Vec<AuditEntry>,
    pub attempts: Vec<Attempt>,
    /// The latest round of checks of each stage.
    pub checks: Vec<Verification>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    #[serde(flatten)]
    pub record: RunRecord,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created: Option<CreatedRun>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ref_source: Option<RefSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pipeline_run: Option<Value>,
}

/// Collects the releases that have had one object name, however many copies of each are added.
#[derive(Default)]
pub struct Stories {
    /// By namespace and `status.key`.
    copies: BTreeMap<(String, String), Vec<Arc<ReleaseEvent>>>,
    /// This map and the next are keyed by the run's UID.
    reports: BTreeMap<String, Arc<PipelineRunReport>>,
    runs: BTreeMap<String, ArchivedRun>,
}

impl Stories {
    pub fn add_release(&mut self, release: Arc<ReleaseEvent>) {
        let key = (release.namespace().unwrap_or_default(), release.run_key().to_owned());
        self.copies.entry(key).or_default().push(release);
    }

    pub fn add_report(&mut self, report: Arc<PipelineRunReport>) {
        self.runs.extend(ArchivedRun::from_report(&report).map(|run| (run.uid.clone(), run)));
        if report.created().is_some() {
            self.reports.entry(report.spec.uid.clone()).or_insert(report);
        }
    }

    pub fn add_record(&mut self, record: Record) {
        [record.release].into_iter().chain(record.earlier).for_each(|release| self.add_release(release));
        record.reports.into_iter().for_each(|report| self.add_report(report));
        self.runs.extend(record.runs.into_iter().map(|run| (run.uid.clone(), run)));
    }

    pub fn releases(&self) -> impl Iterator<Item = &Arc<ReleaseEvent>> {
        self.copies.values().flatten()
    }

    /// Oldest first. `entries` may be about any releases.
    pub fn tell(&self, entries: &[AuditEntry]) -> Vec<Story> {
        // The first copy is the hub's, if it has one.
        let mut all = Vec::from_iter(self.copies.values().filter_map(|copies| Some((copies.first()?, copies))));
        all.sort_by_key(|(release, _)| release.created());
        let story = |(position, (release, copies)): (usize, &(&Arc<ReleaseEvent>, &Vec<_>))| {
            let is_namesake = |(other, _): &&(&Arc<ReleaseEvent>, _)| other.namespace() == release.namespace();
            let next = all.iter().skip(position + 1).find(is_namesake).and_then(|(next, _)| next.created());
            self.story(release, copies, entries, next)
        };
        all.iter().enumerate().map(story).collect()
    }

    /// Entries name a release only by its object name, so those from `until` on are about the next of that name.
    fn story(
        &self,
        release: &ReleaseEvent,
        copies: &[Arc<ReleaseEvent>],
        entries: &[AuditEntry],
        until: Option<Timestamp>,
    ) -> Story {
        let is_in_its_time = |entry: &&AuditEntry| {
            release.created().is_none_or(|created| created <= entry.time)
                && until.is_none_or(|until| entry.time < until)
        };
        // A copy from before a restore may have runs that the release has lost.
        let mut seen = BTreeSet::from_iter(release.execution().pipeline_runs.iter().filter_map(|it| it.uid.as_ref()));
        let of_copies = copies.iter().flat_map(|copy| &copy.execution().pipeline_runs);
        let lost = of_copies.filter(|record| record.uid.as_ref().is_some_and(|uid| seen.insert(uid)));
        let records = release.execution().pipeline_runs.iter().chain(lost);
        let records = records.filter(|record| !(record.is_made_up_front() && record.has_reason(NOT_NEEDED)));
        Story {
            namespace: release.namespace().unwrap_or_default(),
            release: release.name_any(),
            key: release.run_key().to_owned(),
            calendar: release.spec.calendar.clone(),
            version: release.version_for(None, "version"),
            phase: release.phase(),
            entries: entries.iter().filter(|it| is_about(it, release)).filter(is_in_its_time).cloned().collect(),
            attempts: records.map(|record| self.attempt(record)).collect(),
            checks: release.execution().verifications.clone(),
        }
    }

    fn attempt(&self, record: &RunRecord) -> Attempt {
        let status = record.uid.as_ref().and_then(|uid| self.reports.get(uid)?.status.as_ref());
        let run = record.uid.as_ref().and_then(|uid| self.runs.get(uid));
        Attempt {
            record: record.clone(),
            created: status.and_then(|status| status.created.as_deref().cloned()),
            ref_source: status.and_then(|status| status.ref_source.as_deref().cloned()),
            pipeline_run: run.and_then(|run| serde_json::from_str(run.pipeline_run.get()).ok()),
        }
    }
}

fn is_about(entry: &AuditEntry, release: &ReleaseEvent) -> bool {
    let is_its_name = |name: &String| release.metadata.name.as_ref() == Some(name);
    let mut environments = release.execution().environments.iter();
    let replaces_it = entry.action == AuditedAction::Action(Verb::GoBack)
        && environments.any(|it| it.entered.is_some() && it.overtaken_by.as_ref() == Some(&entry.release));
    release.metadata.namespace.as_ref() == Some(&entry.namespace)
        && (is_its_name(&entry.release) || entry.goes_back_to.as_ref().is_some_and(is_its_name) || replaces_it)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::backup::audit::Audit;

    fn time(day: u8) -> String {
        format!("2027-01-0{day}T00:00:00Z")
    }

    fn release(name: &str, day: u8, go_back: Option<&str>, status: Value) -> Arc<ReleaseEvent> {
        let metadata = json!({"namespace": "team", "name": name, "uid": time(day), "creationTimestamp": time(day)});
        let go_back = go_back.map(|old| json!({"action": "a", "release": old, "environment": "production"}));
        let spec = json!({"calendar": "shop", "goBack": go_back});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
    }

    #[test]
    fn a_story_has_each_go_back_to_it_or_from_it_and_nothing_of_a_namesake() {
        let did = |verb, day| json!({"actions": [{"uid": time(day), "name": "a", "action": verb, "by": "ann", "time": time(day)}]});
        let replaced = json!({"environments": [{"name": "production", "entered": time(1), "overtakenBy": "back-1"}]});
        let all = [
            release("cart", 1, None, replaced),
            release("back-1", 2, Some("older"), did("GoBack", 2)),
            release("back-2", 3, Some("cart"), did("GoBack", 3)),
            release("back-3", 4, Some("older"), did("GoBack", 4)),
            release("cart", 5, None, did("Approve", 6)),
        ];
        let (mut audit, mut stories) = (Audit::default(), Stories::default());
        all.iter().for_each(|release| audit.add_release(release));
        [&all[4], &all[0], &all[0]].into_iter().for_each(|release| stories.add_release(release.clone()));

        let lines =
            |story: &Story| Value::from_iter(story.entries.iter().map(|it| format!("{} {}", it.action, it.release)));
        let expected = json!([["Create cart", "GoBack back-1", "GoBack back-2"], ["Create cart", "Approve cart"]]);
        assert_eq!(Value::from_iter(stories.tell(&audit.entries()).iter().map(lines)), expected);
    }
}
