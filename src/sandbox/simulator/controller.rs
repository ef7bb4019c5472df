//! The simulator's loop: it watches Tekton's kinds, and queues each run or TaskRun that an event concerns.

use std::sync::Arc;
use std::time::Duration;

use backon::ExponentialBuilder;
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, Stream, StreamExt, stream};
use kube::api::DynamicObject;
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{self, Event, ExponentialBackoff};
use kube::runtime::{WatchStreamExt, applier};
use kube::{Api, Client, ResourceExt};

use super::execute::{RETRY_FAILURE, SimulatorExecutor};
use super::history::SimulatorHistory;
use super::objects::{RunView, TektonKind, awaits_cancel, is_finished, was_cancelled};
use super::resolver::resolves_to;

/// The most objects that are reconciled at once. Each takes a connection, and macOS allows a process only 256 files.
const CONCURRENCY: u16 = 16;

/// A conflict means that a newer version of the object is about to arrive through the watch.
const RETRY_CONFLICT: Duration = Duration::from_millis(50);

/// An object is not reconciled again while a request for it is unanswered, and kube's client has no deadline.
const RECONCILE_DEADLINE: Duration = Duration::from_secs(30);

type ObjectKey = ObjectRef<DynamicObject>;
type Advance = fn(Arc<DynamicObject>, Arc<SimulatorExecutor>) -> BoxFuture<'static, kube::Result<Action>>;

/// Runs the simulator until the future is dropped.
pub async fn run(client: Client, history: Arc<SimulatorHistory>) {
    let (runs, run_changes) = watch(&client, TektonKind::PipelineRun);
    let (tasks, task_changes) = watch(&client, TektonKind::TaskRun);
    let (custom_runs, custom_changes) = watch(&client, TektonKind::CustomRun);
    let (_, pipeline_changes) = watch(&client, TektonKind::Pipeline);

    // One watch of TaskRuns feeds both queues, so that both agree with the one cache.
    let (cancelled_tasks, task_queue) = futures::channel::mpsc::unbounded();
    let known_tasks = tasks.clone();
    let task_owners = task_changes.flat_map(move |task| {
        if awaits_cancel(&task) {
            let _ = cancelled_tasks.unbounded_send(key(TektonKind::TaskRun, &task));
        }
        // Every other change to a TaskRun is made while its run is reconciled, so it need not queue the run.
        let is_deleted = known_tasks.get(&key(TektonKind::TaskRun, &task)).is_none();
        stream::iter(owner_of(&task).filter(|_| is_deleted || was_cancelled(&task)))
    });
    let known_runs = runs.clone();
    let pipeline_users = pipeline_changes.flat_map(move |pipeline| stream::iter(runs_using(&pipeline, &known_runs)));
    let changed_runs = run_changes.flat_map(|run| {
        let parent = owner_of(&run).filter(|_| is_finished(&run));
        stream::iter([key(TektonKind::PipelineRun, &run)].into_iter().chain(parent))
    });
    let custom_owners = custom_changes.flat_map(|custom_run| stream::iter(owner_of(&custom_run)));
    let run_queue =
        stream::select(stream::select(changed_runs, custom_owners), stream::select(task_owners, pipeline_users));

    let executor =
        Arc::new(SimulatorExecutor { client, runs: runs.clone(), tasks: tasks.clone(), custom_runs, history });
    let advance_run: Advance = |run, executor| async move { executor.advance_run(RunView(&run)).await }.boxed();
    let advance_task: Advance = |task, executor| async move { executor.advance_task(&task).await }.boxed();
    tokio::join!(
        reconcile_queue(run_queue, runs, Arc::clone(&executor), advance_run),
        reconcile_queue(task_queue, tasks, executor, advance_task),
    );
}

/// A cache of one kind, and a stream of the objects that change or are deleted. The cache is updated first.
fn watch(client: &Client, kind: TektonKind) -> (Store<DynamicObject>, impl Stream<Item = Arc<DynamicObject>> + use<>) {
    let writer = Writer::new(kind.resource());
    let (cache, relisted) = (writer.as_reader(), writer.as_reader());
    let api = Api::all_with(client.clone(), &kind.resource());
    // With kube's default, a cache could stay behind for minutes after its API server has restarted.
    let pauses = ExponentialBuilder::new().with_min_delay(RETRY_FAILURE).with_max_delay(RETRY_FAILURE);
    let pauses = ExponentialBackoff::from(pauses.without_max_times());
    let events = watcher::watcher(api, watcher::Config::default()).backoff(pauses).reflect(writer);
    let changes = events.flat_map(move |event| {
        stream::iter(match event {
            Ok(Event::Apply(object) | Event::Delete(object)) => vec![Arc::new(object)],
            Ok(Event::InitDone) => relisted.state(),
            // The watcher retries after its own errors.
            Ok(Event::Init | Event::InitApply(_)) | Err(_) => Vec::new(),
        })
    });
    (cache, changes)
}

async fn reconcile_queue(
    queue: impl Stream<Item = ObjectKey>,
    cache: Store<DynamicObject>,
    executor: Arc<SimulatorExecutor>,
    advance: Advance,
) {
    let queue = queue.map(Ok::<_, watcher::Error>);
    let config = controller::Config::default().concurrency(CONCURRENCY);
    let advance = |object, executor| {
        let in_time = tokio::time::timeout(RECONCILE_DEADLINE, advance(object, executor));
        in_time.map(|result| result.map_err(|late| kube::Error::Service(late.into()))?).boxed()
    };
    applier(advance, retry, executor, cache, queue, config).for_each(|_| ready(())).await;
}

fn retry(object: Arc<DynamicObject>, error: &kube::Error, _: Arc<SimulatorExecutor>) -> Action {
    match error {
        kube::Error::Api(status) if status.is_conflict() || status.is_not_found() => Action::requeue(RETRY_CONFLICT),
        _ => {
            tracing::warn!(name = object.name_any(), %error, "the Tekton simulator will try again");
            Action::requeue(RETRY_FAILURE)
        }
    }
}

fn key(kind: TektonKind, object: &DynamicObject) -> ObjectKey {
    ObjectRef::from_obj_with(object, kind.resource())
}

fn owner_of(child: &DynamicObject) -> Option<ObjectKey> {
    let owner = child.owner_references().first()?;
    Some(TektonKind::PipelineRun.reference(&child.namespace()?, &owner.name))
}

fn runs_using(pipeline: &DynamicObject, runs: &Store<DynamicObject>) -> Vec<ObjectKey> {
    let uses = |run: RunView| {
        !run.is_ignored()
            && !is_finished(run.0)
            && run.0.metadata.namespace == pipeline.metadata.namespace
            && (run.pipeline_name() == pipeline.metadata.name.as_deref() || resolves_to(run, pipeline))
    };
    runs.state().iter().filter(|run| uses(RunView(run))).map(|run| key(TektonKind::PipelineRun, run)).collect()
}
