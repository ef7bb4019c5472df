//! The collector's decisions about sources, with the test playing the API servers.

use std::sync::Arc;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{CollectedRun, WatchKey};
use crate::api::PipelineRunReport;
use crate::collector::controller::Job;
use crate::collector::write::Write;
use crate::collector::{CollectorController, Input};
use crate::fleet::{ClusterChange, ClusterEvent, Health};
use crate::runtime::client::ApiError;
use crate::runtime::config::{Config, Name};
use crate::runtime::controller::Controller;
use crate::runtime::object::{Key, Object, Version};
use crate::runtime::watch::Change;

fn from<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_str(&json.to_string()).unwrap()
}

fn run(name: &str, succeeded: &str, labels: Value) -> Arc<CollectedRun> {
    let metadata = json!({"namespace": "team", "name": name, "uid": name, "resourceVersion": "5", "labels": labels});
    from(json!({"metadata": metadata, "status": {"conditions": [{"type": "Succeeded", "status": succeeded}]}}))
}

/// A collector with one source and the ready worker `eu`.
struct Harness {
    collector: CollectorController,
    watch: Option<(WatchKey, u64)>,
    last_error: Option<String>,
    second: i64,
    version: u32,
}

impl Harness {
    fn new(shard: Option<&str>, spec: Value, reports: Vec<Arc<PipelineRunReport>>) -> Self {
        let config = Config { shard: shard.map(|key| Name(key.into())), ..Config::default() };
        let mut harness = Self {
            collector: CollectorController::new(&config, "hub".into()),
            watch: None,
            last_error: None,
            second: 0,
            version: 1,
        };
        let metadata = json!({"namespace": "team", "name": "ci", "uid": "ci", "resourceVersion": "1"});
        let cluster = json!({"metadata": {"name": "eu", "resourceVersion": "1"}, "spec": {"secretRef": {"name": "s"}}});
        harness.observe(Input::Releases(Change::Listed(Vec::new(), Version(1))));
        harness.observe(Input::Groups(Change::Listed(Vec::new(), Version(1))));
        harness.observe(Input::Reports(Change::Listed(reports, Version(1))));
        harness.observe(Input::Sources(Change::Listed(
            vec![from(json!({"metadata": metadata, "spec": spec}))],
            Version(1),
        )));
        harness.observe(Input::Clusters(Change::Listed(vec![from(cluster)], Version(1))));
        harness
            .observe(Input::Fleet(ClusterEvent { cluster: "eu".into(), change: ClusterChange::Health(Health::Ready) }));
        harness
    }

    fn observe(&mut self, input: Input) {
        for job in self.collector.observe(input, Timestamp::from_second(self.second).unwrap()) {
            if let Job::StartWatch(key, spec) = job {
                self.watch = Some((key, spec.id));
            }
        }
    }

    fn watch(&mut self, result: Result<Change<CollectedRun>, ApiError>) {
        let (key, id) = self.watch.clone().unwrap();
        self.observe(Input::SourceRuns(key, id, result));
    }

    fn writes_after(&mut self, seconds: i64) -> Vec<Write> {
        self.second += seconds;
        let jobs = std::iter::from_fn(|| self.collector.decide(Timestamp::from_second(self.second).unwrap()));
        let mut writes = Vec::new();
        for job in jobs.flatten().collect::<Vec<_>>() {
            match job {
                Job::Write(_, write) => writes.push(write),
                Job::WriteStatus(source, status) => {
                    self.last_error = status.workers.first().and_then(|entry| entry.last_error.clone());
                    self.observe(Input::StatusWritten(source.key(), Ok(source)));
                }
                _ => {}
            }
        }
        writes
    }

    /// Lets the one write that is due succeed, and returns its kind and the report.
    fn write_after(&mut self, seconds: i64) -> (&'static str, Arc<PipelineRunReport>) {
        let [write] = self.writes_after(seconds).try_into().unwrap();
        let mut report = write.report().clone();
        self.version += 1;
        report.metadata.resource_version = Some(self.version.to_string());
        let report = Arc::new(report);
        self.observe(Input::Written(report.key(), Ok(Some(report.clone()))));
        let kind = match write {
            Write::Create(_) => "create",
            Write::Replace { .. } => "replace",
            Write::Retain { .. } => "retain",
            Write::Delete { .. } => "delete",
            Write::Acknowledge(_) => "acknowledge",
            Write::Retire(..) => "retire",
        };
        (kind, report)
    }
}

fn listed(runs: &[Arc<CollectedRun>]) -> Result<Change<CollectedRun>, ApiError> {
    Ok(Change::Listed(runs.to_vec(), Version(5)))
}

fn stored_report() -> Arc<PipelineRunReport> {
    let mut harness = Harness::new(None, json!({}), Vec::new());
    harness.watch(listed(&[run("a", "True", json!({}))]));
    harness.write_after(1).1
}

#[test]
fn a_report_is_pruned_only_after_a_complete_list() {
    let mut harness = Harness::new(None, json!({}), vec![stored_report()]);
    assert!(harness.writes_after(60).is_empty());
    harness.watch(Err(ApiError::Unanswered("the second page timed out".into())));
    assert!(harness.writes_after(60).is_empty());
    harness.watch(listed(&[]));
    assert_eq!(harness.write_after(1).0, "delete");
}

#[test]
fn a_change_from_a_watch_that_was_replaced_is_ignored() {
    let mut harness = Harness::new(None, json!({}), vec![stored_report()]);
    let (key, old_id) = harness.watch.clone().unwrap();
    harness.observe(Input::Fleet(ClusterEvent { cluster: "eu".into(), change: ClusterChange::Health(Health::Ready) }));
    harness.observe(Input::SourceRuns(key, old_id, listed(&[])));
    assert!(harness.writes_after(60).is_empty());
}

#[test]
fn another_shard_neither_watches_nor_prunes() {
    let mut harness = Harness::new(Some("other"), json!({}), vec![stored_report()]);
    harness.observe(Input::Sources(Change::Deleted(Key::new("team", "ci"), Version(2))));
    assert!(harness.watch.is_none() && harness.writes_after(60).is_empty());
}

#[test]
fn a_run_that_is_pruned_before_its_report_is_written_is_retained_all_the_same() {
    let mut harness = Harness::new(None, json!({"retainFor": "1h"}), Vec::new());
    harness.watch(listed(&[run("a", "True", json!({}))]));
    harness.watch(Ok(Change::Deleted(Key::new("team", "a"), Version(6))));
    harness.observe(Input::Fleet(ClusterEvent { cluster: "eu".into(), change: ClusterChange::Health(Health::Ready) }));
    harness.watch(listed(&[]));
    assert_eq!([harness.write_after(1).0, harness.write_after(1).0], ["create", "retain"]);
    assert!(harness.writes_after(3599).is_empty());
    assert_eq!(harness.write_after(1).0, "delete");
}

#[test]
fn only_a_finished_run_of_no_other_hub_is_acknowledged_and_only_once_its_report_is_stored() {
    let of_another_hub = json!({"yardmaster.dev/hub": "other"});
    for (succeeded, labels, expected) in
        [("False", json!({}), 1), ("Unknown", json!({}), 0), ("True", of_another_hub, 0)]
    {
        let mut harness = Harness::new(None, json!({"acknowledge": true}), Vec::new());
        harness.watch(listed(&[run("a", succeeded, labels)]));
        let [Write::Create(refused)] = &harness.writes_after(1)[..] else { panic!("expected a create") };
        harness.observe(Input::Written(refused.key(), Err(ApiError::Unanswered("timed out".into()))));
        assert_eq!(harness.write_after(1).0, "create");
        let writes = harness.writes_after(1);
        assert_eq!(writes.iter().filter(|write| matches!(write, Write::Acknowledge(_))).count(), expected);
    }
}

fn heavy_run(number: usize, bytes: usize) -> Result<Change<CollectedRun>, ApiError> {
    let mut run = Arc::into_inner(run(&number.to_string(), "True", json!({}))).unwrap();
    run.status.message = Some(" ".repeat(bytes));
    Ok(Change::Applied(Arc::new(run)))
}

#[test]
fn a_flood_of_runs_is_dropped_and_reported() {
    let mut harness = Harness::new(None, json!({}), Vec::new());
    harness.watch(listed(&[]));
    let first = harness.watch.clone();
    let dropped_at = (1..100).find(|number| {
        harness.watch(heavy_run(*number, 1 << 20));
        harness.watch != first
    });
    assert_eq!(dropped_at, Some(8));
    assert!(harness.writes_after(5).is_empty());
    assert!(harness.last_error.unwrap().contains("over 8 MiB"));
}

#[test]
fn retained_reports_stop_at_the_namespaces_budget() {
    let mut harness = Harness::new(None, json!({"retainFor": "30d"}), Vec::new());
    harness.watch(listed(&[]));
    for number in 0..8 {
        harness.watch(heavy_run(number, 4 << 20));
        harness.write_after(1);
        harness.watch(Ok(Change::Deleted(Key::new("team", &number.to_string()), Version(5))));
        assert_eq!(harness.write_after(1).0, "retain");
    }
    harness.watch(heavy_run(8, 0));
    assert!(harness.writes_after(5).is_empty());
    assert!(harness.last_error.unwrap().contains("take 32 MiB"));
}

#[test]
fn a_backlog_is_not_carried_out_once_its_source_is_gone() {
    let mut harness = Harness::new(None, json!({}), Vec::new());
    harness.watch(listed(&(0..10).map(|number| run(&number.to_string(), "True", json!({}))).collect::<Vec<_>>()));
    let under_way = harness.writes_after(1);
    assert_eq!(under_way.len(), 2);
    harness.observe(Input::Sources(Change::Deleted(Key::new("team", "ci"), Version(2))));
    under_way.iter().for_each(|write| harness.observe(Input::Written(write.report().key(), Ok(None))));
    assert!(harness.writes_after(60).is_empty());
}

#[test]
fn a_refused_write_shows_in_the_status_until_it_succeeds() {
    let mut harness = Harness::new(None, json!({}), Vec::new());
    harness.watch(listed(&[run("a", "True", json!({}))]));
    let refusal = ApiError::Refused { code: 403, message: "exceeded quota".into(), missing: None };
    let report = harness.writes_after(1)[0].report().key();
    harness.observe(Input::Written(report, Err(refusal)));
    harness.write_after(5);
    assert_eq!(harness.last_error.as_deref(), Some("cannot write a report: exceeded quota (HTTP 403)"));
    assert!(harness.writes_after(1).is_empty() && harness.writes_after(5).is_empty());
    assert_eq!(harness.last_error, None);
}

#[test]
fn a_source_that_is_created_again_does_not_inherit_the_failures_of_the_deleted_one() {
    let (mut harness, key) = (Harness::new(None, json!({}), Vec::new()), Key::new("team", "ci"));
    let fail_status_write_after = |harness: &mut Harness, seconds| {
        harness.second += seconds;
        let jobs = std::iter::from_fn(|| harness.collector.decide(Timestamp::from_second(harness.second).unwrap()));
        assert_eq!(jobs.flatten().filter(|job| matches!(job, Job::WriteStatus(..))).count(), 1);
        let refusal = ApiError::Refused { code: 500, message: "etcd is full".into(), missing: None };
        harness.observe(Input::StatusWritten(key.clone(), Err(refusal)));
    };
    (0..8).for_each(|_| fail_status_write_after(&mut harness, 60));
    harness.observe(Input::Sources(Change::Deleted(key.clone(), Version(2))));
    harness.writes_after(60);

    let metadata = json!({"namespace": "team", "name": "ci", "uid": "second", "resourceVersion": "3"});
    harness.observe(Input::Sources(Change::Applied(from(json!({"metadata": metadata, "spec": {}})))));
    fail_status_write_after(&mut harness, 60);
    fail_status_write_after(&mut harness, 1);
}
