//! A PipelineRun, reduced on arrival to a summary of bounded size.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::identity::RunIdentity;
use super::provenance::Provenance;
use super::spec_status::{PENDING, StopMode};
use super::wire::{Condition, KUEUE_QUEUE_LABEL, Metadata, is_failure_to_stop, succeeded_condition};
use crate::api::RefSource;
use crate::api::names::abridge;
use crate::api::{ResultValue, Results, RunPhase, TaskCounts, bounded_names, labels, results_size, results_within};
use crate::runtime::conditions::{MAX_MESSAGE, whole_seconds};
use crate::runtime::object::{Key, Object, Version};

const MAX_REASON: usize = 128;

/// The reason of a run that has timed out.
pub const TIMEOUT_REASON: &str = "PipelineRunTimeout";

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "Wire")]
pub struct Run {
    pub key: Key,
    pub uid: String,
    pub version: Version,
    pub identity: RunIdentity,
    /// `spec.status` is `PipelineRunPending`: nobody has started or cancelled the run since the hub created it.
    pub is_spec_pending: bool,
    pub stop: StopMode,
    /// Tekton reports that it tried to cancel the run or to time it out, and could not.
    pub has_failed_to_stop: bool,
    /// The hub cancelled the run because Tekton did not end it at its timeout.
    pub is_timed_out: bool,
    /// Kueue has added its queue label, and so decides when the run starts and stops.
    pub is_queued_by_kueue: bool,
    /// The run is a task of another run, whose labels and annotations it inherits. Its `identity` has no owner.
    pub is_child: bool,
    /// The timeout in force, counted from the run's start. It is `timeouts.tasks` if that is set and `finally` has not
    /// begun, and otherwise `timeouts.pipeline`.
    pub timeout: Option<SignedDuration>,
    pub finally_timeout: Option<SignedDuration>,
    /// The hub cancelled the run while it was still pending, so it ran nothing.
    pub is_withdrawn: bool,
    /// The run has been deleted, and only finalizers keep it. Tekton no longer updates it.
    pub is_deleting: bool,
    /// Where the hub's finalizer is in `metadata.finalizers`.
    pub finalizer_index: Option<usize>,
    /// A hub has annotated the run to say that it has stored the run's final report.
    pub is_acknowledged: bool,
    pub phase: RunPhase,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub is_message_truncated: bool,
    pub pipeline: Option<String>,
    pub start_time: Option<Time>,
    pub completion_time: Option<Time>,
    pub results: Results,
    /// The names of the results that were too large, or were not a string, an array of strings or a map of strings.
    pub omitted_results: Vec<String>,
    pub tasks: Option<TaskCounts>,
    /// It has the run's JSON only while the run has the hub's finalizer, since a worker may keep ended runs for ever.
    pub provenance: Option<Box<Provenance>>,
}

/// A [`Run`] whose `provenance` has its JSON, with or without the finalizer.
#[derive(Deserialize)]
#[serde(try_from = "Wire")]
pub struct WholeRun(pub Run);

impl Run {
    /// The most bytes of results that the hub keeps for a run, and for a whole release.
    pub const MAX_RESULT_BYTES: usize = 256 * 1024;

    /// Whether the run or one of its tasks may be running, or may still start. The hub keeps its finalizer on a run
    /// that did not succeed until it has seen all of the run's tasks end.
    pub fn may_be_active(&self) -> bool {
        let starts_nothing_more = self.phase.has_ended() || self.is_deleting || self.is_stuck_cancelling();
        let has_no_tasks_left =
            self.phase == RunPhase::Succeeded || self.is_withdrawn || self.is_spec_pending && self.is_deleting;
        !has_no_tasks_left && (self.finalizer_index.is_some() || !starts_nothing_more)
    }

    /// Whether the run is cancelled, but Tekton will never report that it has ended.
    pub fn is_stuck_cancelling(&self) -> bool {
        self.stop == StopMode::AtOnce && self.has_failed_to_stop
    }
}

impl Object for Run {
    fn key(&self) -> Key {
        self.key.clone()
    }

    fn version(&self) -> Version {
        self.version
    }

    fn estimated_bytes(&self) -> usize {
        let RunIdentity { owner, calendar, release_name, stage, digest, .. } = &self.identity;
        let texts = [&self.key.namespace, &self.key.name, &self.uid, owner, calendar, release_name, stage, digest];
        let texts = texts.into_iter().chain(&self.message).chain(&self.pipeline);
        let provenance = self.provenance.as_deref().map_or(0, Provenance::estimated_bytes);
        size_of::<Self>() + texts.map(String::len).sum::<usize>() + results_size(&self.results) + provenance
    }
}

impl Object for WholeRun {
    fn key(&self) -> Key {
        self.0.key()
    }

    fn version(&self) -> Version {
        self.0.version
    }
}

impl TryFrom<Wire> for Run {
    type Error = serde_json::Error;

    fn try_from(wire: Wire) -> Result<Self, Self::Error> {
        let has_finalizer = wire.metadata.finalizers.iter().any(|finalizer| finalizer == labels::FINALIZER);
        Self::read(wire, has_finalizer)
    }
}

impl TryFrom<Wire> for WholeRun {
    type Error = serde_json::Error;

    fn try_from(wire: Wire) -> Result<Self, Self::Error> {
        Run::read(wire, true).map(Self)
    }
}

impl Run {
    fn read(Wire { metadata, spec, mut status }: Wire, wants_json: bool) -> serde_json::Result<Self> {
        let source = status.provenance.take().and_then(|provenance| provenance.ref_source);
        let source = source.and_then(|source| serde_json::from_str::<RefSource>(source.get()).ok());
        let own_spec = spec.as_deref().filter(|_| metadata.parent_uids().next().is_none());
        let provenance = own_spec.and_then(|spec| Provenance::new(&metadata, spec, source, wants_json)).map(Box::new);
        let spec = spec.map(|spec| serde_json::from_str(spec.get())).transpose()?.unwrap_or_default();
        Ok(Self { provenance, ..Self::summary(metadata, spec, status) })
    }

    fn summary(metadata: Metadata, spec: Spec, status: Status) -> Self {
        let condition = succeeded_condition(&status.conditions);
        let message = condition.and_then(|condition| condition.message.as_deref());
        let (results, omitted_results) = read_results(&status.results);
        let pipeline = spec.pipeline_ref.and_then(|reference| reference.name);
        let (stop, is_child) = (StopMode::from_spec_status(&spec.status), metadata.parent_uids().next().is_some());
        let is_marked = |key| metadata.annotations.get(key) == Some(&metadata.uid);
        let (is_withdrawn, is_timed_out) =
            (stop == StopMode::AtOnce && is_marked(labels::WITHDRAWN), is_marked(labels::TIMED_OUT));
        let (phase, reason) = match phase(&spec.status, condition) {
            RunPhase::Cancelled if is_timed_out => (RunPhase::Failed, Some(TIMEOUT_REASON)),
            phase => (phase, condition.and_then(|condition| condition.reason.as_deref())),
        };
        let identity = match RunIdentity::from_metadata(&metadata.labels, &metadata.annotations) {
            RunIdentity { hub, cluster, .. } if is_child => RunIdentity { hub, cluster, ..RunIdentity::default() },
            identity => identity,
        };
        Self {
            key: Key::new(&metadata.namespace, &metadata.name),
            version: Version::parse(metadata.resource_version.as_deref()),
            identity,
            is_spec_pending: spec.status == PENDING,
            stop,
            has_failed_to_stop: reason.is_some_and(is_failure_to_stop),
            is_timed_out,
            is_queued_by_kueue: metadata.labels.contains_key(KUEUE_QUEUE_LABEL)
                && !metadata.annotations.contains_key(labels::OWN_QUEUE),
            is_child,
            timeout: read_timeout(spec.timeouts.tasks.filter(|_| status.finally_start_time.is_none()))
                .or(read_timeout(spec.timeouts.pipeline)),
            finally_timeout: read_timeout(spec.timeouts.finally),
            is_withdrawn,
            is_deleting: metadata.deletion_timestamp.is_some(),
            finalizer_index: metadata.finalizers.iter().position(|finalizer| finalizer == labels::FINALIZER),
            is_acknowledged: metadata.annotations.contains_key(labels::COLLECTED),
            uid: metadata.uid,
            phase,
            reason: reason.map(|reason| abridge(reason, MAX_REASON)),
            message: message.map(|message| abridge(message, MAX_MESSAGE)),
            is_message_truncated: message.is_some_and(|message| message.len() > MAX_MESSAGE),
            pipeline: pipeline.map(|name| abridge(&name, 253)),
            start_time: read_time(status.start_time),
            completion_time: read_time(status.completion_time),
            results,
            omitted_results,
            tasks: message.and_then(task_counts),
            provenance: None,
        }
    }
}

/// Only the condition's status says whether a run has ended; its reason may be anything.
fn phase(spec_status: &str, condition: Option<&Condition>) -> RunPhase {
    let Some(condition) = condition else { return RunPhase::Pending };
    let reason = condition.reason.as_deref().unwrap_or_default();
    match condition.status.as_str() {
        "True" => RunPhase::Succeeded,
        "False" if was_asked_to_stop(spec_status, reason) => RunPhase::Cancelled,
        "False" => RunPhase::Failed,
        _ if reason == PENDING => RunPhase::Pending,
        _ => RunPhase::Running,
    }
}

/// A run that someone stopped counts as cancelled, even if its `finally` then fails or it times out while stopping. In
/// those cases Tekton's reason does not mention the cancel.
fn was_asked_to_stop(spec_status: &str, reason: &str) -> bool {
    StopMode::from_spec_status(spec_status) != StopMode::None
        || spec_status == "PipelineRunCancelled"
        || matches!(reason, "Cancelled" | "PipelineRunCancelled")
}

/// To Tekton, zero means no timeout.
fn read_timeout(text: Option<String>) -> Option<SignedDuration> {
    text?.parse::<SignedDuration>().ok().filter(|timeout| timeout.is_positive())
}

fn read_results(wire: &[WireResult]) -> (Results, Vec<String>) {
    let (mut results, mut omitted) = (Results::new(), Vec::new());
    for WireResult { name, value } in wire {
        match value.as_ref().and_then(|value| serde_json::from_str::<ResultValue>(value.get()).ok()) {
            Some(value) => drop(results.insert(name.clone(), value)),
            None => omitted.push(name.clone()),
        }
    }
    let (kept, too_large) = results_within(&results, Run::MAX_RESULT_BYTES);
    omitted.extend(too_large);
    (kept, bounded_names(omitted))
}

/// Drops a time that the management cluster would refuse, which would keep the run's outcome from being stored.
fn read_time(text: Option<String>) -> Option<Time> {
    text?.parse::<Timestamp>().ok().filter(|time| *time >= Timestamp::UNIX_EPOCH).map(whole_seconds)
}

/// Tekton gives the counts only in the condition's message, as in
/// `Tasks Completed: 2 (Failed: 1, Cancelled 0), Incomplete: 1, Skipped: 0`.
fn task_counts(message: &str) -> Option<TaskCounts> {
    let count = |label: &str| {
        let (_, rest) = message.split_once(label)?;
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u16>().ok().map(i32::from)
    };
    let (completed, failed, cancelled) = (count("Tasks Completed: ")?, count("Failed: ")?, count("Cancelled ")?);
    Some(TaskCounts {
        succeeded: (completed - failed - cancelled).max(0),
        failed,
        cancelled,
        skipped: count("Skipped: ").unwrap_or(0),
        incomplete: count("Incomplete: ").unwrap_or(0),
    })
}

#[derive(Deserialize)]
struct Wire {
    metadata: Metadata,
    spec: Option<Box<RawValue>>,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    status: String,
    pipeline_ref: Option<Reference>,
    timeouts: Timeouts,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Timeouts {
    pipeline: Option<String>,
    tasks: Option<String>,
    finally: Option<String>,
}

#[derive(Deserialize)]
struct Reference {
    name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    start_time: Option<String>,
    completion_time: Option<String>,
    finally_start_time: Option<IgnoredAny>,
    #[serde(alias = "pipelineResults")]
    results: Vec<WireResult>,
    provenance: Option<WireProvenance>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireProvenance {
    /// Read apart, so that a shape which the hub does not know cannot hide the run's outcome.
    ref_source: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireResult {
    name: String,
    value: Option<Box<RawValue>>,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(spec: Value, status: Value) -> Run {
        let run = json!({"metadata": {"name": "a", "namespace": "team"}, "spec": spec, "status": status});
        serde_json::from_str(&run.to_string()).unwrap()
    }

    #[test]
    fn the_phase_follows_the_condition_and_any_request_to_stop() {
        use RunPhase::*;
        let cases = [
            ("PipelineRunPending", "Unknown", "PipelineRunPending", Pending),
            ("", "Unknown", "PipelineRunPending", Pending),
            ("", "Unknown", "ResolvingTaskRef", Running),
            ("", "Unknown", "PipelineRunStopping", Running),
            ("Cancelled", "Unknown", "Running", Running),
            ("CancelledRunFinally", "Unknown", "CancelledRunningFinally", Running),
            ("", "True", "Succeeded", Succeeded),
            ("", "True", "Completed", Succeeded),
            ("Cancelled", "True", "Succeeded", Succeeded),
            ("", "False", "Failed", Failed),
            ("", "False", "PipelineRunTimeout", Failed),
            ("", "False", "AReasonOfTomorrow", Failed),
            ("Cancelled", "False", "Cancelled", Cancelled),
            ("", "False", "Cancelled", Cancelled),
            ("CancelledRunFinally", "False", "Failed", Cancelled),
            ("StoppedRunFinally", "False", "PipelineRunTimeout", Cancelled),
        ];
        for (asked, status, reason, expected) in cases {
            let conditions =
                json!([{"type": "Other", "status": "True"}, {"type": "Succeeded", "status": status, "reason": reason}]);
            let run = read(json!({"status": asked}), json!({"conditions": conditions}));
            assert_eq!(run.phase, expected, "{asked} {status} {reason}");
        }
        assert_eq!(read(json!({"status": "Cancelled"}), json!({})).phase, Pending);
    }

    #[test]
    fn a_run_that_the_hub_cancelled_for_its_timeout_has_failed() {
        let conditions = json!([{"type": "Succeeded", "status": "False", "reason": "Cancelled"}]);
        let run = json!({
            "metadata": {"uid": "u", "annotations": {labels::TIMED_OUT: "u"}},
            "spec": {"status": "Cancelled", "timeouts": {"pipeline": "1h30m0s", "finally": "0s"}},
            "status": {"conditions": conditions},
        });
        let run: Run = serde_json::from_str(&run.to_string()).unwrap();
        assert_eq!((run.phase, run.reason.as_deref()), (RunPhase::Failed, Some(TIMEOUT_REASON)));
        assert_eq!((run.timeout, run.finally_timeout), (Some(SignedDuration::from_mins(90)), None));
    }

    #[test]
    fn the_tasks_timeout_counts_until_finally_has_begun() {
        let spec = json!({"timeouts": {"pipeline": "1h", "tasks": "8m"}});
        let minutes = |status| read(spec.clone(), status).timeout.map(|timeout| timeout.as_mins());
        assert_eq!([json!({}), json!({"finallyStartTime": "2027-01-01T00:00:00Z"})].map(minutes), [Some(8), Some(60)]);
    }

    #[test]
    fn a_child_run_is_not_mistaken_for_the_parent_whose_labels_it_inherits() {
        let (labels, owners) =
            (json!({labels::HUB: "h", labels::KEY: "k"}), json!([{"kind": "PipelineRun", "uid": "u"}]));
        let run = json!({"metadata": {"labels": labels, "ownerReferences": owners}});
        let run: Run = serde_json::from_str(&run.to_string()).unwrap();
        assert_eq!((run.is_child, run.identity), (true, RunIdentity { hub: "h".into(), ..RunIdentity::default() }));
    }

    #[test]
    fn results_keep_their_shape_in_both_versions() {
        for field in ["results", "pipelineResults"] {
            let results = json!([
                {"name": "line", "value": "7\n"},
                {"name": "looks-like-json", "value": "[\"x\"]"},
                {"name": "zones", "value": ["a", "b"]},
                {"name": "chart", "value": {"name": "shop"}},
            ]);
            let run = read(json!({}), json!({field: results}));
            let expected =
                json!({"line": "7\n", "looks-like-json": "[\"x\"]", "zones": ["a", "b"], "chart": {"name": "shop"}});
            assert_eq!(json!(run.results), expected);
        }
    }

    #[test]
    fn a_huge_or_malformed_status_gives_a_small_summary_that_says_what_it_lacks() {
        let results = json!([
            {"name": "huge", "value": "<".repeat(50_000)},
            {"name": "nested", "value": [[1]]},
            {"name": "small", "value": "ok"},
        ]);
        let conditions = json!([{"type": "Succeeded", "status": "False", "message": "é".repeat(500_000)}]);
        let run = read(json!({}), json!({"conditions": conditions, "results": results, "startTime": "soon"}));
        assert_eq!((run.phase, run.is_message_truncated, &run.start_time), (RunPhase::Failed, true, &None));
        assert_eq!(run.omitted_results, ["nested", "huge"]);
        assert_eq!(json!(run.results), json!({"small": "ok"}));
        assert!(run.estimated_bytes() < 4096);
    }

    #[test]
    fn a_runs_json_is_held_only_while_it_has_the_finalizer() {
        let text = |finalizers: &[&str]| {
            let metadata = json!({"annotations": {labels::RECORD: "run"}, "finalizers": finalizers});
            json!({"metadata": metadata, "spec": {}, "status": {"provenance": {"refSource": 7}}}).to_string()
        };
        let has_json = |run: Run| run.provenance.unwrap().json.is_some();
        assert!(has_json(serde_json::from_str(&text(&[labels::FINALIZER])).unwrap()));
        assert!(!has_json(serde_json::from_str(&text(&[])).unwrap()));
        assert!(has_json(serde_json::from_str::<WholeRun>(&text(&[])).unwrap().0));
    }

    #[test]
    fn task_counts_come_from_the_message() {
        let counts = |succeeded, failed, cancelled, skipped, incomplete| {
            Some(TaskCounts { succeeded, failed, cancelled, skipped, incomplete })
        };
        let cases = [
            ("Tasks Completed: 7 (Failed: 2, Cancelled 1), Incomplete: 3, Skipped: 5", counts(4, 2, 1, 5, 3)),
            ("Tasks Completed: 3 (Failed: 1 (Ignored: 1), Cancelled 0), Skipped: 0", counts(2, 1, 0, 0, 0)),
            ("Tasks Completed: 99999999999 (Failed: 0, Cancelled 0), Skipped: 0", None),
            ("the run is pending", None),
        ];
        for (message, expected) in cases {
            assert_eq!(task_counts(message), expected, "{message}");
        }
    }
}
