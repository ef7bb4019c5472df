use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::api::StepLog;
use crate::logs::fill::StepLogs;
use crate::runtime::object::Version;

const RETENTION: i64 = 72 * 3600;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn record(name: &str, status: &str, ended: i64) -> Value {
    json!({
        "pipeline": name, "attempt": 1, "cluster": "eu", "name": name, "uid": name, "status": status,
        "observedTime": at(ended),
    })
}

/// The controller, with the test as its API server and its worker.
struct Hub {
    controller: RunLogController,
    releases: Vec<Arc<ReleaseEvent>>,
    logs: BTreeMap<Key, Value>,
    outcome: Result<(), LogError>,
    /// Each job so far, by its first letter.
    jobs: String,
    second: i64,
    version: u128,
}

impl Hub {
    fn new() -> Self {
        let (controller, releases, logs, jobs) = Default::default();
        let mut hub = Self { controller, releases, logs, outcome: Ok(()), jobs, second: 0, version: 1 };
        hub.restart();
        hub
    }

    fn restart(&mut self) {
        self.controller = RunLogController::new(Duration::from_secs(RETENTION.unsigned_abs()));
        let spec = json!({"secretRef": {"name": "s"}, "namespaces": ["team", "other"]});
        let cluster = self.object(json!({"metadata": {"name": "eu"}, "spec": spec}));
        let (logs, version) =
            (self.logs.values().map(|log| serde_json::from_value(log.clone()).unwrap()), Version(self.version));
        for input in [
            Input::Logs(Change::Listed(logs.collect(), version)),
            Input::Releases(Change::Listed(self.releases.clone(), version)),
            Input::Groups(Change::Listed(Vec::new(), version)),
            Input::Clusters(Change::Listed(vec![cluster], version)),
        ] {
            self.observe(input);
        }
    }

    fn observe(&mut self, input: Input) {
        self.controller.observe(input, at(self.second));
    }

    fn object<T: DeserializeOwned>(&mut self, mut object: Value) -> Arc<T> {
        self.version += 1;
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        serde_json::from_value(object).unwrap()
    }

    fn release(&mut self, namespace: &str, name: &str, records: Value) {
        let metadata = json!({"namespace": namespace, "name": name});
        let release: Arc<_> =
            self.object(json!({"metadata": metadata, "spec": {"calendar": "c"}, "status": {"pipelineRuns": records}}));
        self.releases.push(Arc::clone(&release));
        self.observe(Input::Releases(Change::Applied(release)));
    }

    fn put(&mut self, mut log: Value) -> Arc<RunLogOutline> {
        if log["metadata"]["creationTimestamp"].is_null() {
            log["metadata"]["creationTimestamp"] = json!(at(self.second));
        }
        let outline: Arc<RunLogOutline> = self.object(log.clone());
        log["metadata"] = json!(outline.metadata);
        self.logs.insert(outline.key(), log);
        self.observe(Input::Logs(Change::Applied(outline.clone())));
        outline
    }

    fn request_log(&mut self, namespace: &str, name: &str, spec: Value) {
        self.put(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec}));
    }

    fn status(&self, namespace: &str, name: &str) -> &Value {
        &self.logs[&Key::new(namespace, name)]["status"]
    }

    fn delete(&mut self, key: &Key) {
        let mut log = self.logs.remove(key).unwrap();
        if log["metadata"]["finalizers"].is_array() {
            log["metadata"]["deletionTimestamp"] = json!(at(self.second));
            self.put(log);
        } else {
            self.version += 1;
            self.observe(Input::Logs(Change::Deleted(key.clone(), Version(self.version))));
        }
    }

    fn store(&mut self, key: &Key, status: &RunLogStatus) -> Result<Option<Arc<RunLogOutline>>, ApiError> {
        let mut log = self.logs[key].clone();
        log["status"] = json!(status);
        Ok(Some(self.put(log)))
    }

    /// Runs every job that is due at `second`, and returns their first letters.
    fn run_jobs(&mut self, second: i64) -> String {
        self.second = second;
        while let Some(jobs) = self.controller.decide(at(second)) {
            jobs.into_iter().for_each(|job| self.execute(job));
        }
        std::mem::take(&mut self.jobs)
    }

    fn execute(&mut self, job: Job) {
        self.jobs.extend(format!("{job:?}").chars().next().filter(|_| !matches!(job, Job::ReadRelease(..))));
        let key = job.key();
        let result = match job {
            Job::ReadRelease(..) => return self.observe(Input::ReleaseRead(key, Ok(None))),
            Job::Create(log) => {
                let created = self.put(json!(log));
                return self.observe(Input::Created(key, Ok(created)));
            }
            Job::Store(_, status) => self.store(&key, &status),
            Job::Fill(fill_spec, record) => {
                let steps = vec![StepLog { text: record.name, ..StepLog::default() }];
                let status = fill_spec
                    .status(self.outcome.clone().map(|()| StepLogs { steps, has_more: false }), at(self.second));
                status.map_or(Err(ApiError::ListTooLarge), |status| self.store(&key, &status))
            }
            Job::Delete(_) => {
                self.delete(&key);
                Ok(None)
            }
        };
        self.observe(Input::Done(key, result));
    }

    fn only_log(&self) -> (Key, &Value) {
        assert_eq!(self.logs.len(), 1);
        self.logs.iter().map(|(key, log)| (key.clone(), &log["status"])).next().unwrap()
    }
}

#[test]
fn only_a_recent_failure_of_a_releases_own_run_gets_a_log() {
    let cases = [
        ("Failed", json!({}), "CF"),
        ("Rollback", json!({}), "CF"),
        ("Failed", json!({"rollbackOf": "deploy"}), "CF"),
        ("Completed", json!({}), ""),
        ("Running", json!({}), ""),
        ("Cancelled", json!({}), ""),
        ("Failed", json!({"shared": true}), ""),
        ("Failed", json!({"uid": null}), ""),
        ("Failed", json!({"observedTime": at(-3600)}), ""),
    ];
    for (status, more, expected) in cases {
        let (mut hub, mut record) = (Hub::new(), record("a", status, 0));
        json_patch::merge(&mut record, &more);
        hub.release("team", "cart", json!([record]));
        assert_eq!(hub.run_jobs(0), expected, "{record}");
    }
}

#[test]
fn a_shared_stage_gets_one_log_which_names_its_group() {
    let mut hub = Hub::new();
    let (spec, status) =
        (json!({"calendar": "c", "group": "g", "number": 1}), json!({"pipelineRuns": [record("a", "Failed", 0)]}));
    let group = hub.object(json!({"metadata": {"namespace": "team", "name": "g"}, "spec": spec, "status": status}));
    hub.observe(Input::Groups(Change::Applied(group)));
    assert_eq!(hub.run_jobs(0), "CF");
    assert_eq!(
        (&hub.logs[&hub.only_log().0]["spec"]["group"], &hub.only_log().1["automatic"]),
        (&json!("g"), &json!(true))
    );
}

#[test]
fn a_log_is_written_once_across_leaders_and_never_again_after_it_expires() {
    let mut hub = Hub::new();
    hub.release("team", "cart", json!([record("a", "Failed", 0)]));
    let created = hub.controller.decide(at(0)).unwrap().remove(0);
    hub.execute(created);
    hub.restart();
    assert_eq!(hub.run_jobs(20), "CF");
    assert_eq!(hub.only_log().1["expires"], json!(at(RETENTION)));
    hub.restart();
    assert_eq!([30, RETENTION - 1, RETENTION].map(|second| hub.run_jobs(second)), ["", "", "D"]);
    hub.restart();
    assert_eq!(
        (hub.run_jobs(RETENTION), hub.controller.next_due(), hub.controller.failures.len()),
        (String::new(), None, 0)
    );
}

#[test]
fn a_log_that_a_person_deletes_stays_deleted() {
    let mut hub = Hub::new();
    hub.release("team", "cart", json!([record("a", "Failed", 0)]));
    hub.run_jobs(0);
    hub.delete(&hub.only_log().0);
    assert_eq!(hub.run_jobs(1), "");
}

#[test]
fn a_users_log_with_the_name_of_an_automatic_log_is_replaced() {
    let name = RunLog::automatic_name(&serde_json::from_value(record("a", "Running", 0)).unwrap());
    for spec in [json!({"release": "cart", "run": "a", "failedOnly": true}), json!({"release": "cart", "run": "b"})] {
        let mut hub = Hub::new();
        hub.release("team", "cart", json!([record("b", "Completed", 0), record("a", "Running", 0)]));
        hub.request_log("team", &name, spec);
        assert_eq!((hub.run_jobs(0), &hub.only_log().1["automatic"]), ("F".to_owned(), &Value::Null));
        hub.release("team", "cart", json!([record("b", "Completed", 0), record("a", "Failed", 9)]));
        assert_eq!(hub.run_jobs(9), "DCF");
        assert_eq!(
            (&hub.only_log().1["automatic"], &hub.only_log().1["steps"][0]["text"]),
            (&json!(true), &json!("a"))
        );
    }
}

#[test]
fn a_request_reads_only_runs_of_its_own_namespace_on_workers_that_allow_that_namespace() {
    let mut hub = Hub::new();
    let on = |name, cluster, replica: Option<u8>| {
        let mut record = record(name, "Running", 0);
        json_patch::merge(&mut record, &json!({"cluster": cluster, "replica": replica, "pipeline": "deploy"}));
        record
    };
    hub.release("team", "cart", json!([on("a", "eu", Some(0)), on("b", "us", Some(1))]));
    hub.release("other", "search", json!([on("c", "eu", None)]));
    hub.release("barred", "cart", json!([on("d", "eu", None)]));
    let cases = [
        ("team", json!({"release": "cart", "cluster": "eu"}), "Collected"),
        ("team", json!({"release": "cart", "run": "a"}), "Collected"),
        ("team", json!({"release": "cart"}), "SeveralAttempts"),
        ("team", json!({"release": "cart", "cluster": "us"}), "ClusterNotFound"),
        ("team", json!({"release": "cart", "run": "c"}), "AttemptNotFound"),
        ("team", json!({"release": "search"}), "AttemptNotFound"),
        ("team", json!({"group": "cart"}), "AttemptNotFound"),
        ("barred", json!({"release": "cart"}), "NamespaceNotAllowed"),
    ];
    for (number, (namespace, spec, reason)) in (0..).zip(cases) {
        hub.request_log(namespace, &format!("ask-{number}"), spec.clone());
        hub.run_jobs(number * 10 + 9);
        assert_eq!(hub.status(namespace, &format!("ask-{number}"))["reason"], reason, "{spec}");
    }
}

#[test]
fn a_worker_that_is_down_is_reported_once_and_retried_for_ten_minutes() {
    let mut hub = Hub::new();
    hub.outcome = Err(LogError(LogErrorReason::Unreachable, "down".into()));
    hub.release("team", "cart", json!([record("a", "Failed", 0)]));
    hub.run_jobs(0);
    let version = hub.version;
    assert_eq!((hub.run_jobs(599), hub.version), ("F".to_owned(), version));
    assert_eq!(hub.only_log().1["message"], "down; trying again");
    hub.run_jobs(610);
    assert_eq!((hub.run_jobs(700), &hub.only_log().1["phase"]), (String::new(), &json!("Failed")));
}

#[test]
fn a_namespace_keeps_its_newest_logs_and_requests_evict_neither_automatic_logs_nor_another_namespaces() {
    let mut hub = Hub::new();
    hub.release("other", "cart", json!([record("a", "Failed", 0)]));
    for second in 0..105 {
        hub.release("team", &format!("r{second}"), json!([record(&format!("run-{second}"), "Failed", second)]));
        hub.run_jobs(second);
        hub.request_log("team", &format!("ask-{second}"), json!({"release": "r0"}));
        hub.run_jobs(second);
    }
    let count = |prefix: &str| hub.logs.keys().filter(|key| key.to_string().starts_with(prefix)).count();
    assert_eq!(["team/run-", "team/run-4-", "team/run-5-", "team/ask-", "other/"].map(count), [100, 0, 1, 20, 1]);
    hub.restart();
    assert_eq!(hub.run_jobs(105), "");
}

#[test]
fn too_many_requests_are_refused_and_delay_no_other_namespace() {
    let mut hub = Hub::new();
    for (namespace, count) in [("team", 25), ("other", 1)] {
        hub.release(namespace, "cart", json!([record("a", "Running", 0)]));
        (0..count).for_each(|number| hub.request_log(namespace, &format!("ask-{number}"), json!({"release": "cart"})));
    }
    let jobs = Vec::from_iter(std::iter::from_fn(|| hub.controller.decide(at(0))).flatten());
    let read =
        |namespace| jobs.iter().filter(|job| matches!(job, Job::Fill(..)) && job.key().namespace == namespace).count();
    let refused = jobs.iter().filter(|job| matches!(job, Job::Store(_, status) if status.state.reason == "TooMany"));
    assert_eq!((read("team"), read("other"), refused.count()), (20, 1, 5));
}

#[test]
fn a_request_expires_after_an_hour_even_if_a_finalizer_keeps_it() {
    let mut hub = Hub::new();
    hub.release("team", "cart", json!([record("a", "Running", 0)]));
    hub.put(
        json!({"metadata": {"namespace": "team", "name": "a", "finalizers": ["a/b"]}, "spec": {"release": "cart"}}),
    );
    assert_eq!([0, 3599, 3600, 3601].map(|second| hub.run_jobs(second)), ["F", "", "DS", ""]);
    assert_eq!((&hub.only_log().1["phase"], &hub.only_log().1["steps"]), (&json!("Expired"), &Value::Null));
}
