//! Tables of what the step function decides.

use std::time::Duration;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::objects::Run;
use super::step::{Ending, Scene, Step, TaskFate, step};

/// A labelled run of the Pipeline `release`, which the methods then vary.
struct Given {
    run: DynamicObject,
    pipeline: Option<DynamicObject>,
    task: Option<DynamicObject>,
    elapsed: Option<Duration>,
}

fn object(value: Value) -> DynamicObject {
    serde_json::from_value(value).unwrap()
}

fn annotate(object: &mut DynamicObject, setting: &str, value: &str) {
    object.annotations_mut().insert(format!("sandbox.yardmaster.dev/{setting}"), value.into());
}

fn fresh() -> Given {
    let run = object(json!({
        "metadata": { "name": "run", "namespace": "ci", "labels": { "tekton.dev/pipeline": "release" } },
        "spec": { "pipelineRef": { "name": "release" }, "timeouts": { "pipeline": "1h0m0s" } },
    }));
    let pipeline = object(json!({
        "metadata": { "name": "release" },
        "spec": { "params": [{ "name": "region", "default": "eu" }] },
    }));
    Given { run, pipeline: Some(pipeline), task: None, elapsed: None }
}

/// A run that began a second ago and is scripted to last for `duration`.
fn running(duration: &str) -> Given {
    Given { elapsed: Some(Duration::from_secs(1)), ..fresh() }.reason("Running").set("duration", duration)
}

impl Given {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn spec(self, field: &str, value: Value) -> Self {
        self.with(|given| given.run.data["spec"][field] = value)
    }

    fn wish(self, status: &str) -> Self {
        self.spec("status", status.into())
    }

    fn reason(self, reason: &str) -> Self {
        self.with(|given| given.run.data["status"] = json!({ "conditions": [{ "reason": reason }] }))
    }

    fn set(self, setting: &str, value: &str) -> Self {
        self.with(|given| annotate(&mut given.run, setting, value))
    }

    fn inherit(self, setting: &str, value: &str) -> Self {
        self.with(|given| annotate(given.pipeline.as_mut().unwrap(), setting, value))
    }

    fn step(&self) -> Step {
        step(Scene {
            run: Run(&self.run),
            pipeline: self.pipeline.as_ref(),
            task: self.task.as_ref(),
            elapsed: self.elapsed,
        })
    }

    fn ending(&self) -> Ending {
        match self.step() {
            Step::End(ending) => ending,
            other => panic!("the run goes on: {other:?}"),
        }
    }
}

fn check<const N: usize>(table: [(Given, &str); N]) {
    for (row, (given, expected)) in table.into_iter().enumerate() {
        let found = match given.step() {
            Step::Hold(condition) | Step::Report(condition) => condition.reason.to_owned(),
            Step::End(Ending { condition, task, .. }) => match task {
                TaskFate::Finish(task) => format!("{}, task {}", condition.reason, task.reason),
                TaskFate::Cancel(_) => format!("End {}", condition.reason),
                TaskFate::Straggle => format!("{}, task goes on", condition.reason),
            },
            other => format!("{other:?}"),
        };
        assert_eq!(found, expected, "row {row}");
    }
}

#[test]
fn a_run_begins_only_when_it_is_wanted_and_complete() {
    let required =
        |given: &mut Given| given.pipeline.as_mut().unwrap().data["spec"]["params"] = json!([{ "name": "tag" }]);
    let inline = |given: &mut Given| {
        given.pipeline = None;
        given.run.metadata.name = Some("release".into());
        given.run.data["spec"] = json!({ "pipelineSpec": { "params": [{ "name": "tag" }] } });
    };
    let tag = || json!([{ "name": "tag", "value": "1" }]);
    check([
        (fresh(), "Begin"),
        (fresh().with(|given| given.run.labels_mut().clear()), r#"Label("release")"#),
        (fresh().wish("PipelineRunPending"), "PipelineRunPending"),
        (fresh().wish("PipelineRunPending").reason("PipelineRunPending"), "Rest"),
        (fresh().reason("PipelineRunPending"), "Begin"),
        (fresh().wish("Cancelled"), "End Cancelled"),
        (fresh().wish("StoppedRunFinally"), "End Cancelled"),
        (fresh().with(|given| given.pipeline = None), "End CouldntGetPipeline"),
        (fresh().with(required), "End ParameterMissing"),
        (fresh().with(required).spec("params", tag()), "Begin"),
        (fresh().with(inline), "End ParameterMissing"),
        (fresh().with(inline).spec("params", tag()), "Begin"),
    ]);
}

#[test]
fn a_run_ends_when_and_how_its_annotations_say() {
    let limit = |limit| json!({ "pipeline": limit });
    check([
        (running("1s"), "Succeeded, task Succeeded"),
        (running("1300ms"), "Wait(300ms)"),
        (running("forever"), "Wait(3599s)"),
        (running("0s").set("outcome", "Failed"), "Failed, task StepFailed"),
        (running("0s").set("outcome", "Timeout"), "End PipelineRunTimeout"),
        (running("0s").inherit("outcome", "Failed"), "Failed, task StepFailed"),
        (running("0s").inherit("duration", "forever"), "Succeeded, task Succeeded"),
        (running("forever").spec("timeouts", limit("1s")), "End PipelineRunTimeout"),
        (running("2s").spec("timeouts", limit("0s")), "Wait(1s)"),
    ]);
}

#[test]
fn each_way_of_cancelling_takes_the_path_that_tekton_takes() {
    let cancelled_task =
        object(json!({ "metadata": {}, "status": { "conditions": [{ "reason": "TaskRunCancelled" }] } }));
    let stopping = |duration| running(duration).wish("StoppedRunFinally").reason("StoppedRunningFinally");
    let graceful = || running("forever").wish("CancelledRunFinally");
    check([
        (running("forever").wish("Cancelled"), "End Cancelled"),
        (running("forever").wish("Cancelled").set("straggler", "true"), "Cancelled, task goes on"),
        (graceful(), "CancelledRunningFinally"),
        (graceful().reason("CancelledRunningFinally"), "End Cancelled"),
        (running("2s").wish("StoppedRunFinally"), "StoppedRunningFinally"),
        (stopping("2s"), "Wait(1s)"),
        (stopping("1s"), "Cancelled, task Succeeded"),
        (stopping("2s").wish(""), "Running"),
        (running("forever").with(|given| given.task = Some(cancelled_task)), "End Cancelled"),
    ]);
}

#[test]
fn finished_deleted_and_foreign_runs_are_left_alone() {
    let finished = json!({ "conditions": [{ "status": "True" }] });
    let deleted = serde_json::from_value(json!("2026-01-01T00:00:00Z")).unwrap();
    check([
        (running("0s").with(|given| given.run.data["status"] = finished), "Rest"),
        (running("0s").wish("Cancelled").with(|given| given.run.metadata.deletion_timestamp = deleted), "Rest"),
        (fresh().spec("managedBy", "example.com/other".into()), "Rest"),
    ]);
}

#[test]
fn a_bad_annotation_fails_the_run_and_is_named() {
    for (setting, value) in [
        ("duration", "soon"),
        ("duration", "-1s"),
        ("outcome", "Passed"),
        ("results", r#"{"count": 1}"#),
        ("straggler", "yes"),
        ("duratoin", "1s"),
    ] {
        let condition = fresh().set(setting, value).ending().condition;
        assert_eq!(condition.succeeded, Some(false));
        assert!(condition.message.contains(&format!("sandbox.yardmaster.dev/{setting} ")));
    }
}

#[test]
fn results_take_params_and_defaults_as_plain_text() {
    let results = json!({
        "text": "$(params.tag)@$(params.region) $(params.other)",
        "list": ["$(params.region)"],
        "map": { "region": "$(params.region)" },
    });
    let params = json!([{ "name": "tag", "value": "\"$(params.region)" }]);
    let given = running("0s").set("results", &results.to_string()).spec("params", params);
    assert_eq!(
        json!(given.ending().results),
        json!({ "text": "\"$(params.region)@eu $(params.other)", "list": ["eu"], "map": { "region": "eu" } })
    );
}
