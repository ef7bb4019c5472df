//! Which releases of a history from before retirement can be retired at once, without holding that history in memory.
//!
//! This picks fewer than the planner would. The planner retires the rest, once the hub has listed them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use super::retirement::{Standing, bound_predecessors, may_be_retired};
use super::series::{Rank, SeriesKey};
use super::writes::is_sealed;
use crate::api::{DeploymentRecord, ReleaseAction, ReleaseEvent, labels};
use crate::runtime::backoff;
use crate::runtime::object::{Key, Object, Version};

/// Add every release, record and action, in any order, and then [`Self::choose`].
#[derive(Default)]
pub struct FirstRetirement {
    series: BTreeMap<SeriesKey, Vec<Candidate>>,
    needed: BTreeSet<Key>,
    /// By an earlier try that was cut short.
    already_retired: Vec<Key>,
    last_finish: Timestamp,
}

struct Candidate {
    rank: Rank,
    version: Version,
    standing: Standing,
    /// `None` if the release's own state keeps it.
    finished: Option<Timestamp>,
    is_sealed: bool,
}

/// A release to label.
#[derive(Debug, PartialEq)]
pub struct Chosen<'a> {
    pub key: &'a Key,
    pub version: Version,
    pub release_name: &'a str,
    /// If so, it needs the sealed annotation, which it may still lack.
    pub is_sealed: bool,
}

impl FirstRetirement {
    pub fn add_release(&mut self, release: &ReleaseEvent) {
        if release.is_retired() {
            return self.already_retired.push(release.key());
        }
        self.needed.extend(bound_predecessors(release).into_iter().filter(|_| !release.is_final()));
        self.last_finish = self.last_finish.max(release.finished_at().unwrap_or_default());
        let is_restoring = release.labels().contains_key(labels::RESTORING);
        self.series.entry(SeriesKey::of(release)).or_default().push(Candidate {
            rank: Rank::of(release),
            version: release.version(),
            standing: Standing::of(release),
            finished: release.finished_at().filter(|_| may_be_retired(release) && !is_restoring),
            is_sealed: is_sealed(release),
        });
    }

    pub fn add_record(&mut self, record: &DeploymentRecord) {
        self.needed.extend(record.releases_in_place().map(|name| record.key().sibling(name)));
    }

    pub fn add_action(&mut self, action: &ReleaseAction) {
        self.needed.extend(action.status.is_none().then(|| action.key().sibling(&action.spec.release)));
    }

    pub fn already_retired(&self) -> &[Key] {
        &self.already_retired
    }

    /// No report is read. So this takes only the releases that finished `retire_after` before the last one did: a hub was
    /// at work that much later, and had time to write their reports.
    pub fn choose(&mut self, retire_after: Duration) -> impl Iterator<Item = Chosen<'_>> {
        self.series.values_mut().for_each(|series| series.sort_by(|one, other| one.rank.cmp(&other.rank)));
        let Self { series, needed, last_finish, .. } = &*self;
        series.iter().flat_map(move |(key, series)| {
            let is_chosen = move |(position, it): &(usize, &Candidate)| {
                it.finished.is_some_and(|time| backoff::after(time, retire_after) <= *last_finish)
                    && !needed.contains(&it.rank.key)
                    && it.standing.is_replaced_by(series.iter().skip(position + 1).map(|newer| &newer.standing))
            };
            series.iter().enumerate().filter(is_chosen).map(|(_, it)| Chosen {
                key: &it.rank.key,
                version: it.version,
                release_name: &key.name,
                is_sealed: it.is_sealed,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The release `a<number>` finished in that hour, with its one stage on `cluster`. Only the sixth is not overtaken.
    fn release(number: i64, (phase, cluster): (&str, &str), edit: &Value) -> ReleaseEvent {
        let time = Timestamp::from_second(number * 3600).unwrap();
        let finished =
            json!({"type": "Finished", "status": "True", "reason": "", "message": "", "lastTransitionTime": time});
        let run = json!({"pipeline": "s", "attempt": 1, "cluster": cluster, "uid": "u", "status": phase});
        let status = json!({
            "phase": phase, "sequence": number, "time": time, "firstSeen": time, "conditions": [finished],
            "pipelineRuns": [run], "overtakenBy": (number < 6).then_some("newer"),
        });
        let metadata = json!({"namespace": "team", "name": format!("a{number}")});
        let mut release =
            json!({"metadata": metadata, "spec": {"calendar": "c", "releaseName": "a"}, "status": status});
        json_patch::merge(&mut release, edit.get(number.to_string()).unwrap_or(&json!({})));
        serde_json::from_value(release).unwrap()
    }

    #[test]
    fn a_release_stays_until_final_ones_serve_each_of_its_purposes() {
        let (ok, failed, elsewhere) = (("Completed", "eu"), ("Failed", "eu"), ("Completed", "us"));
        let binding = json!({"name": "a", "release": "a2", "key": "", "sequence": 2});
        let cases = [
            ([ok; 6], json!({}), "a1 a2 a3 a4"),
            ([ok, ok, failed, failed, failed, ok], json!({}), "a1"),
            ([ok, failed, ok, failed, ok, failed], json!({}), "a1 a2 a3 a4"),
            ([elsewhere, ok, ok, ok, ok, ok], json!({}), "a2 a3 a4"),
            (
                [elsewhere, ok, ok, ok, ok, ok],
                json!({"1": {"metadata": {"annotations": {labels::SEALED: "a1"}}}}),
                "a1 a2 a3 a4",
            ),
            ([ok; 6], json!({"3": {"status": {"overtakenBy": null}}}), "a1 a4"),
            ([ok; 6], json!({"2": {"status": {"time": "2030-01-01T00:00:00Z"}}}), "a1 a3 a4"),
            ([ok; 6], json!({"2": {"spec": {"group": "train"}}}), "a1 a3 a4"),
            ([ok; 6], json!({"2": {"metadata": {"finalizers": [labels::ARCHIVE_FINALIZER]}}}), "a1 a3 a4"),
            ([ok; 6], json!({"6": {"status": {"runAfter": [binding]}}}), "a1 a3 a4"),
            ([ok; 6], json!({"5": {"status": {"format": 1000}}}), "a1 a2 a3"),
        ];
        for (outcomes, edit, expected) in cases {
            let mut first = FirstRetirement::default();
            let releases = Vec::from_iter((1..).zip(outcomes).map(|(number, it)| release(number, it, &edit)));
            releases.iter().rev().for_each(|release| first.add_release(release));
            let chosen = Vec::from_iter(first.choose(Duration::from_secs(3600)).map(|it| it.key.name.clone()));
            assert_eq!(chosen.join(" "), expected, "{outcomes:?} {edit}");
            assert_eq!(first.choose(Duration::from_secs(6 * 3600)).count(), 0);
        }
    }
}
