//! Gathering what a step depends on, and carrying the step out.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, Client, Resource, ResourceExt, Result};
use serde_json::{Value, json};

use super::definitions::GROUP;
use super::ledger::Ledger;
use super::objects::{PIPELINE_LABEL, Run, Wish, awaits_cancel, is_finished, is_name, text};
use super::script::Script;
use super::status::{Condition, TASK, with_child, with_results};
use super::step::{Ending, Scene, Step, TaskFate, step};
use crate::sandbox::manifest::FIELD_MANAGER;

/// The timer wheel panics on a wait of years. Waking early costs one read.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub enum Kind {
    Pipeline,
    PipelineRun,
    TaskRun,
}

impl Kind {
    pub fn resource(self) -> ApiResource {
        let kind = match self {
            Self::Pipeline => "Pipeline",
            Self::PipelineRun => "PipelineRun",
            Self::TaskRun => "TaskRun",
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", kind))
    }

    pub fn reference(self, namespace: &str, name: &str) -> ObjectRef<DynamicObject> {
        ObjectRef::new_with(name, self.resource()).within(namespace)
    }
}

pub struct Executor {
    pub client: Client,
    pub tasks: Store<DynamicObject>,
    pub ledger: Arc<Ledger>,
}

impl Executor {
    /// Takes a run one step on. Each write comes back through the watch and prompts the next.
    pub async fn advance_run(&self, run: Run<'_>) -> Result<Action> {
        let origin = self.ledger.origin(run);
        let pipeline = self.pipeline_of(run).await?.or_else(|| origin.clone()?.pipeline);
        let task = self.tasks.get(&Kind::TaskRun.reference(run.namespace(), &run.task_name()));
        let now = Timestamp::now();
        let elapsed = run.start_time().map(|since| match &origin {
            Some(origin) => origin.at.elapsed(),
            None => now.duration_since(since).try_into().unwrap_or_default(),
        });

        match step(Scene { run, pipeline: pipeline.as_deref(), task: task.as_deref(), elapsed }) {
            Step::Rest => {}
            Step::Wait(time) => return Ok(Action::requeue(time.min(LONGEST_WAIT))),
            Step::Label(pipeline) => self.label(run, &pipeline).await?,
            Step::Hold(condition) => self.set_status(Kind::PipelineRun, run.0, condition.unstarted_status(now)).await?,
            Step::Begin => self.begin(run, pipeline).await?,
            Step::Report(condition) => self.report(Kind::PipelineRun, run.0, &condition).await?,
            Step::End(ending) => self.end(run, ending).await?,
        }
        Ok(Action::await_change())
    }

    /// Honours `TaskRunCancelled`, whatever has become of the TaskRun's run.
    pub async fn advance_task(&self, task: &DynamicObject) -> Result<Action> {
        if awaits_cancel(task) {
            let why = text(task, "/spec/statusMessage").unwrap_or_default();
            let message = format!("TaskRun {:?} was cancelled. {why}", task.name_any());
            let cancelled = Condition::failure("TaskRunCancelled", message.trim_end());
            self.report(Kind::TaskRun, task, &cancelled).await?;
        }
        Ok(Action::await_change())
    }

    /// Read afresh, because a cache could miss a Pipeline that was written just before its run.
    async fn pipeline_of(&self, run: Run<'_>) -> Result<Option<Arc<DynamicObject>>> {
        match run.pipeline_name() {
            Some(name) if is_name(name) && !run.is_ignored() && run.wish() != Wish::Hold => {
                Ok(self.api(Kind::Pipeline, run.0).get_opt(name).await?.map(Arc::new))
            }
            _ => Ok(None),
        }
    }

    async fn label(&self, run: Run<'_>, pipeline: &str) -> Result<()> {
        let patch = json!({
            "metadata": { "resourceVersion": run.0.resource_version(), "labels": { PIPELINE_LABEL: pipeline } },
        });
        let api = self.api(Kind::PipelineRun, run.0);
        api.patch(run.name(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    /// The run's status comes last, so that whoever sees it running finds its start and its TaskRun.
    async fn begin(&self, run: Run<'_>, pipeline: Option<Arc<DynamicObject>>) -> Result<()> {
        let lack = Script::read(run, pipeline.as_deref()).ok().and_then(|script| script.unschedulable);
        self.ledger.record(run, pipeline);
        // Applied, not created: that is safe to repeat, and the API server stalls every create
        // for two seconds while a CRD is new.
        let api = self.api(Kind::TaskRun, run.0);
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let task = api.patch(&run.task_name(), &params, &Patch::Apply(task_for(run))).await?;
        if task.data.get("status").is_none() {
            self.report(Kind::TaskRun, &task, &Condition::task_begun(lack)).await?;
        }
        let status = with_child(status_now(run.0, &Condition::underway("Running")), run);
        self.set_status(Kind::PipelineRun, run.0, status).await
    }

    async fn end(&self, run: Run<'_>, ending: Ending) -> Result<()> {
        let task = self.api(Kind::TaskRun, run.0).get_opt(&run.task_name()).await?;
        if let Some(task) = task.filter(|task| !is_finished(task)) {
            match &ending.task {
                TaskFate::Finish(condition) => self.report(Kind::TaskRun, &task, condition).await?,
                TaskFate::Cancel(why) => self.cancel_task(&task, why).await?,
                TaskFate::Straggle => {}
            }
        }
        self.ledger.record_end(run, ending.condition.reason);
        let status = with_results(status_now(run.0, &ending.condition), &ending.results);
        self.set_status(Kind::PipelineRun, run.0, status).await
    }

    async fn cancel_task(&self, task: &DynamicObject, why: &str) -> Result<()> {
        let patch = Patch::Merge(json!({ "spec": { "status": "TaskRunCancelled", "statusMessage": why } }));
        let api = self.api(Kind::TaskRun, task);
        api.patch(&task.name_any(), &PatchParams::default(), &patch).await.map(drop)
    }

    async fn report(&self, kind: Kind, object: &DynamicObject, condition: &Condition) -> Result<()> {
        self.set_status(kind, object, status_now(object, condition)).await
    }

    /// Fails with a conflict if `object` is out of date, so a stale decision is never written.
    async fn set_status(&self, kind: Kind, object: &DynamicObject, status: Value) -> Result<()> {
        let patch = json!({ "metadata": { "resourceVersion": object.resource_version() }, "status": status });
        let api = self.api(kind, object);
        api.patch_status(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    fn api(&self, kind: Kind, beside: &DynamicObject) -> Api<DynamicObject> {
        let namespace = beside.namespace().unwrap_or_default();
        Api::namespaced_with(self.client.clone(), &namespace, &kind.resource())
    }
}

fn status_now(object: &DynamicObject, condition: &Condition) -> Value {
    let now = Timestamp::now();
    let since = text(object, "/status/startTime").and_then(|time| time.parse().ok());
    condition.status(since.unwrap_or(now), now)
}

fn task_for(run: Run) -> DynamicObject {
    let mut task = DynamicObject::new(&run.task_name(), &Kind::TaskRun.resource())
        .data(json!({ "spec": { "taskRef": { "kind": "Task", "name": TASK } } }));
    let own_labels = [
        ("tekton.dev/pipelineRun", run.name()),
        ("tekton.dev/pipelineRunUID", run.uid()),
        ("tekton.dev/pipelineTask", TASK),
    ];
    task.labels_mut().clone_from(run.0.labels());
    task.labels_mut().extend(own_labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
    task.owner_references_mut().extend(run.0.controller_owner_ref(&Kind::PipelineRun.resource()));
    task
}
