//! Selecting among a release's recorded attempts, by the flags of `yardmaster release logs` or a `RunLog`'s spec.

use std::collections::BTreeSet;

use crate::api::{ReleaseEvent, ReleaseGroup, RunRecord};

/// Which attempts a user asks for. Without a stage, that is the most relevant one, and without an attempt, the latest.
#[derive(Clone, Copy, Default)]
pub struct AttemptSelector<'a> {
    pub stage: Option<&'a str>,
    pub attempt: Option<i32>,
    pub cluster: Option<&'a str>,
    pub rollback: bool,
}

impl AttemptSelector<'_> {
    /// The records to select from, oldest first. For a shared stage, a release has only a copy of the last outcome, so
    /// that stage's attempts and rollbacks come from the `group`.
    pub fn candidates<'r>(&self, release: &'r ReleaseEvent, group: Option<&'r ReleaseGroup>) -> Vec<&'r RunRecord> {
        let stage = self.stage.or_else(|| release.status.as_ref()?.stage.as_deref());
        let group = group.filter(|group| group.has_member(release.run_key()));
        let of_the_group = group.into_iter().flat_map(|group| &group.execution().pipeline_runs);
        let shared: Vec<_> = of_the_group.filter(|record| Some(record.stage()) == stage).collect();
        let is_a_copy = |record: &RunRecord| record.shared && shared.iter().any(|it| it.stage() == record.stage());
        let own: Vec<_> = release.execution().pipeline_runs.iter().filter(|record| !is_a_copy(record)).collect();
        if self.rollback && self.stage.is_none() && own.iter().any(|record| record.is_rollback()) {
            return own;
        }
        [own, shared].concat()
    }

    /// The latest eligible attempt that matches, for each of the stage's replicas, or for each worker's rollback.
    pub fn select<'r>(
        &self,
        records: &[&'r RunRecord],
        is_eligible: impl Fn(&RunRecord) -> bool,
    ) -> Vec<&'r RunRecord> {
        let fits = |record: &&RunRecord| {
            is_eligible(record)
                && record.is_rollback() == self.rollback
                && self.cluster.is_none_or(|cluster| cluster == record.cluster)
                && self.attempt.is_none_or(|attempt| attempt == record.attempt)
        };
        let newest_first = || records.iter().copied().rev().filter(fits);
        // A group's shared stage comes after all of its member's own, so if it is the latest, it is the one.
        let shared = || newest_first().next().filter(|record| record.leader.is_some() && !record.shared);
        let most_relevant = || shared().or_else(|| newest_first().min_by_key(|record| Relevance::of(record, records)));
        let (stage, mut seen) = (self.stage.or_else(|| most_relevant().map(RunRecord::stage)), BTreeSet::new());
        let is_the_last =
            |record: &&'r RunRecord| seen.insert((record.replica, record.is_rollback().then_some(&record.cluster)));
        let mut chosen: Vec<_> =
            newest_first().filter(|record| Some(record.stage()) == stage).filter(is_the_last).collect();
        chosen.reverse();
        chosen
    }
}

/// How likely an attempt is the one that a user means, most likely first. The latest attempt need not be: it may be a
/// `finally` stage, or have run beside the stage that failed.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Relevance {
    FailedStage,
    UnderWay,
    FailedFinally,
    Ended,
    EndedFinally,
}

impl Relevance {
    fn of(record: &RunRecord, all: &[&RunRecord]) -> Self {
        let is_repeated = || {
            let of_the_stage = all.iter().filter(|other| other.is_attempt_at(&record.pipeline));
            of_the_stage.rev().find(|other| other.replica == record.replica || other.replicas != record.replicas)
                != Some(&record)
        };
        let has_failed = record.is_unresolved() && !record.was_cancelled() && !is_repeated();
        match record.finally {
            _ if record.is_rollback() => Self::Ended,
            _ if !record.status.has_ended() => Self::UnderWay,
            false if has_failed => Self::FailedStage,
            true if has_failed => Self::FailedFinally,
            false => Self::Ended,
            true => Self::EndedFinally,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn record(name: &str, stage: &str, more: Value) -> Value {
        let mut record = json!({"pipeline": stage, "name": name, "attempt": 1, "cluster": "eu", "status": "Failed"});
        json_patch::merge(&mut record, &more);
        record
    }

    #[test]
    fn without_a_stage_a_failure_goes_before_a_run_under_way_and_before_a_finally_stage() {
        let cases = [
            ("unit:Failed scan:Completed teardown:Completed", "unit"),
            ("unit:Failed scan:Running", "unit"),
            ("unit:Failed scan:Cancelled teardown:Failed", "unit"),
            ("unit:Running scan:Completed", "unit"),
            ("unit:Failed unit:Completed scan:Completed", "scan"),
            ("unit:Completed teardown:Completed", "unit"),
            ("unit:Completed teardown:Running", "teardown"),
            ("unit:Completed teardown:Failed", "teardown"),
        ];
        for (attempts, expected) in cases {
            let parse = |attempt: &str| {
                let (stage, status) = attempt.split_once(':').unwrap();
                let more = json!({"status": status, "finally": stage == "teardown"});
                serde_json::from_value(record(stage, stage, more)).unwrap()
            };
            let records: Vec<RunRecord> = attempts.split(' ').map(parse).collect();
            let chosen = AttemptSelector::default().select(&Vec::from_iter(&records), |_| true);
            assert_eq!(Vec::from_iter(chosen.iter().map(|record| record.stage())), [expected], "{attempts}");
        }
    }

    #[test]
    fn a_selector_finds_retries_rollbacks_each_workers_run_and_a_groups_stages() {
        let own = [
            record("build-2", "build", json!({"attempt": 2, "shared": true})),
            record("eu-1", "deploy", json!({"replica": 0})),
            record("us-1", "deploy", json!({"replica": 1, "cluster": "us"})),
            record("eu-2", "deploy", json!({"replica": 0, "attempt": 2})),
            record("undo", "undo", json!({"rollbackOf": "deploy"})),
        ];
        let shared = [
            record("build-1", "build", json!({})),
            record("build-2", "build", json!({"attempt": 2})),
            record("announce", "announce", json!({"status": "Running", "leader": "a"})),
        ];
        let (all, build) =
            (AttemptSelector::default(), AttemptSelector { stage: Some("build"), ..AttemptSelector::default() });
        let cases: [(_, _, _, &[&str]); _] = [
            ("deploy", "a", all, &["us-1", "eu-2"]),
            ("deploy", "a", AttemptSelector { cluster: Some("eu"), attempt: Some(1), ..all }, &["eu-1"]),
            ("deploy", "a", AttemptSelector { rollback: true, ..all }, &["undo"]),
            ("deploy", "a", build, &["build-2"]),
            ("deploy", "a", AttemptSelector { attempt: Some(1), ..build }, &["build-1"]),
            ("announce", "a", all, &["announce"]),
            ("deploy", "another", AttemptSelector { attempt: Some(1), ..build }, &[]),
        ];
        for (stage, member, selector, expected) in cases {
            let status = json!({"key": "a", "stage": stage, "pipelineRuns": own});
            let release = serde_json::from_value(json!({"metadata": {}, "spec": {"calendar": "c"}, "status": status}));
            let status = json!({"members": [{"name": "", "id": "", "key": member}], "pipelineRuns": shared});
            let group = json!({"metadata": {}, "spec": {"calendar": "c", "group": "g", "number": 1}, "status": status});
            let (release, group) = (release.unwrap(), serde_json::from_value(group).unwrap());
            let chosen = selector.select(&selector.candidates(&release, Some(&group)), |_| true);
            assert_eq!(Vec::from_iter(chosen.iter().map(|record| &*record.name)), expected);
        }
    }
}
