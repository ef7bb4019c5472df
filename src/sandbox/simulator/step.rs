//! What Tekton would do next with a run. Nothing here reads a clock or the network.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::api::DynamicObject;

use super::objects::{PIPELINE_LABEL, Run, Wish, was_cancelled};
use super::script::{Outcome, ResultValue, Script};
use super::status::{Condition, tasks_completed};

const CANCELLED: &str = "TaskRun cancelled as the PipelineRun it belongs to has been cancelled.";
const TIMED_OUT: &str = "TaskRun cancelled as the PipelineRun it belongs to has timed out.";

/// Everything that the next step depends on.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub run: Run<'a>,
    pub pipeline: Option<&'a DynamicObject>,
    pub task: Option<&'a DynamicObject>,
    /// How long the run has been going, if it has started.
    pub elapsed: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Nothing, until something changes.
    Rest,
    /// Nothing, until something changes or this long has passed.
    Wait(Duration),
    /// Name the Pipeline in the run's label.
    Label(String),
    /// Report that the run is pending.
    Hold(Condition),
    /// Start the TaskRun and report that the run is running.
    Begin,
    /// Report a new reason for a run that goes on.
    Report(Condition),
    End(Ending),
}

#[derive(Debug, PartialEq)]
pub struct Ending {
    pub condition: Condition,
    pub task: TaskFate,
    pub results: BTreeMap<String, ResultValue>,
}

/// What becomes of the TaskRun, if it is still running when its run ends.
#[derive(Debug, PartialEq)]
pub enum TaskFate {
    Finish(Condition),
    Cancel(&'static str),
    Straggle,
}

pub fn step(scene: Scene) -> Step {
    let run = scene.run;
    if run.is_ignored() {
        return Step::Rest;
    }
    if let Some(label) = run.pipeline_label().filter(|due| !run.has_label(PIPELINE_LABEL, due)) {
        return Step::Label(label.to_owned());
    }
    if run.wish() == Wish::Hold {
        return hold(run);
    }
    match (Script::read(run, scene.pipeline), scene.elapsed) {
        (Err(problem), _) => abort(Condition::failure("PipelineValidationFailed", problem)),
        (Ok(script), None) => begin(scene, &script),
        (Ok(script), Some(elapsed)) => go_on(scene, script, elapsed),
    }
}

fn hold(run: Run) -> Step {
    let pending = Condition::pending(run);
    if run.reason() == Some(pending.reason) { Step::Rest } else { Step::Hold(pending) }
}

fn begin(Scene { run, pipeline, .. }: Scene, script: &Script) -> Step {
    if run.wish() != Wish::Run {
        return cancel(run, script);
    }
    if let (Some(name), None) = (run.pipeline_name(), pipeline) {
        return abort(Condition::no_pipeline(run, name));
    }
    let params = run.params(pipeline).into_iter();
    let missing: Vec<_> = params.filter_map(|(name, value)| value.is_none().then_some(name)).collect();
    if missing.is_empty() { Step::Begin } else { abort(Condition::params_missing(run, &missing)) }
}

fn go_on(Scene { run, task, .. }: Scene, script: Script, elapsed: Duration) -> Step {
    let reason = match run.wish() {
        Wish::Cancel => return cancel(run, &script),
        Wish::CancelGracefully => "CancelledRunningFinally",
        Wish::Stop => "StoppedRunningFinally",
        Wish::Run | Wish::Hold => "Running",
    };
    if run.reason() != Some(reason) {
        return Step::Report(Condition::underway(reason));
    }
    if run.wish() == Wish::CancelGracefully {
        return cancel(run, &script);
    }
    if task.is_some_and(was_cancelled) {
        return abort(Condition::failure("Cancelled", tasks_completed(0, 1)));
    }
    let (length, outcome) = match run.timeout() {
        Some(limit) if limit < script.duration => (limit, Outcome::Timeout),
        _ => (script.duration, script.outcome),
    };
    if elapsed < length {
        return Step::Wait(length - elapsed);
    }
    let (condition, task) = conclude(run, outcome);
    Step::End(Ending { condition, task, results: script.results })
}

fn conclude(run: Run, outcome: Outcome) -> (Condition, TaskFate) {
    let passed = TaskFate::Finish(Condition::success("All Steps have completed executing"));
    match outcome {
        // A stopped run counts as cancelled even when all its tasks passed.
        Outcome::Succeeded if run.wish() == Wish::Stop => (Condition::cancelled(run), passed),
        Outcome::Succeeded => (Condition::success(tasks_completed(0, 0)), passed),
        Outcome::Failed => (
            Condition::failure("Failed", tasks_completed(1, 0)),
            TaskFate::Finish(Condition::failure("StepFailed", r#""step-main" exited with code 1: Error"#)),
        ),
        Outcome::Timeout => (Condition::timed_out(run), TaskFate::Cancel(TIMED_OUT)),
    }
}

fn cancel(run: Run, script: &Script) -> Step {
    let task = if script.straggler { TaskFate::Straggle } else { TaskFate::Cancel(CANCELLED) };
    end_early(Condition::cancelled(run), task)
}

fn abort(condition: Condition) -> Step {
    end_early(condition, TaskFate::Cancel(CANCELLED))
}

fn end_early(condition: Condition, task: TaskFate) -> Step {
    Step::End(Ending { condition, task, results: BTreeMap::new() })
}
