//! What a plan can ask of a worker, and the answers that it can get.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::api::{BackupBucket, Check, ReleaseEvent, ReleaseRevision};
use crate::api::{DefinitionName, Reason};
use crate::checks::Reading;
use crate::fleet::RunKey;
use crate::release::model::slots::DispatchStep;
use crate::release::run_spec::spec::RunSpec;
use crate::release::run_spec::trial_render::TrialRender;
use crate::runtime::client::ApiError;
use crate::runtime::object::Key;
use crate::tekton::patch::Cancellation;
use crate::tekton::{Run, RunIdentity, TasksSummary};
use crate::template::{Params, Template};

/// Identifies one run by its UID, so that a request never reaches a later run of the same name.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct RunRef {
    pub key: RunKey,
    pub uid: String,
}

impl RunRef {
    pub fn of(run: &Run) -> Self {
        Self { key: RunKey::new(&run.identity.cluster, run.key.clone()), uid: run.uid.clone() }
    }
}

/// One sample of one check.
#[derive(Debug)]
pub struct Query {
    /// The provider stands in the place of a worker, so that it has a limit of its own on requests in flight.
    key: RunKey,
    /// Differs from one sample to the next.
    id: String,
    pub check: Check,
    params: Arc<Params>,
}

impl Query {
    pub fn new(owner: Key, id: String, check: Check, params: Arc<Params>) -> Self {
        Self { key: RunKey::new(&format!("provider/{}", check.provider), owner), id, check, params }
    }

    pub fn namespace(&self) -> &str {
        &self.key.run.namespace
    }

    /// The query in PromQL. Rendering can be slow, so only the executor calls this.
    pub fn text(&self) -> Result<String, String> {
        let template = Template::from_checked_source("query", self.check.query.as_str().into());
        template.render_query(&self.params).map_err(|error| error.to_string())
    }
}

/// Which release to read from the archive.
#[derive(Debug)]
pub struct ArchiveLookup {
    pub bucket: Arc<BackupBucket>,
    pub release: Key,
    /// The release's `status.key`. If it is `None`, the latest release with the object name is meant.
    pub run_key: Option<String>,
}

/// A release as the archive has it.
#[derive(Debug)]
pub struct ArchivedRelease {
    pub release: Arc<ReleaseEvent>,
    pub revisions: Vec<Arc<ReleaseRevision>>,
}

/// What the executor is to do on a worker, or to ask of another server.
#[derive(Clone, Debug)]
pub enum Request {
    /// Render the run and create it as `PipelineRunPending`. If a run of that name exists, read it instead.
    Create(Arc<RunSpec>),
    /// Render templates, and create nothing. This needs no worker.
    TrialRender(Arc<TrialRender>),
    /// Start the run, provided that it is still pending.
    Start(RunRef),
    /// Cancel the run, provided that it is still pending.
    Withdraw(RunRef),
    /// Cancel a run that has started. All kinds of cancellation have one [`RequestId`], and so share their answers.
    Cancel(RunRef, Cancellation),
    /// Delete a run that cannot be cancelled, provided that it has not changed. Tekton then starts no more of its
    /// tasks.
    Delete(Arc<Run>),
    /// Read the run from the worker, bypassing the cache.
    Read(RunRef),
    /// Put back the labels that someone removed. Without them, the watch does not see the run.
    Relabel(RunRef, Box<RunIdentity>),
    /// Cancel the run's unfinished children, and report their state.
    StopTasks(RunRef, TaskSelection),
    /// Report the state of the run's children.
    ReadTasks(RunRef),
    /// Report which params a Pipeline declares. The key names the Pipeline and its worker.
    ReadPipeline(RunKey),
    /// Ask a metric provider.
    Query(Arc<Query>),
    ReadArchive(Arc<ArchiveLookup>),
    /// Read a release that the cache lacks from the management cluster, since it may be retired.
    ReadRelease(Key),
}

/// Which of a run's children are stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TaskSelection {
    /// All but the `finally` tasks. The run is still going, and may start more.
    ExceptFinally,
    /// All of them. The run starts no more, so once none is left, that stays true.
    All,
}

/// Identifies a request across plans. Requests with the same id have the same effect.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct RequestId {
    verb: &'static str,
    pub run: RunKey,
    /// The run's UID, or the digest of what is rendered.
    detail: String,
    /// Set if the request takes a slot on the worker.
    pub step: Option<DispatchStep>,
}

impl Request {
    pub fn id(&self) -> RequestId {
        let (verb, run, detail) = match self {
            Self::Create(spec) => ("create PipelineRun", &spec.key, &*spec.identity.digest),
            Self::TrialRender(trial) => ("render PipelineRun", &trial.key, &*trial.digest),
            Self::Start(RunRef { key, uid }) => ("start PipelineRun", key, &**uid),
            Self::Withdraw(RunRef { key, uid }) => ("withdraw PipelineRun", key, &**uid),
            Self::Cancel(RunRef { key, uid }, _) => ("cancel PipelineRun", key, &**uid),
            Self::Delete(run) => ("delete PipelineRun", &RunRef::of(run).key, &*run.uid),
            Self::Read(RunRef { key, uid }) => ("read PipelineRun", key, &**uid),
            Self::Relabel(RunRef { key, uid }, _) => ("label PipelineRun", key, &**uid),
            Self::StopTasks(RunRef { key, uid }, TaskSelection::ExceptFinally) => {
                ("cancel the tasks of PipelineRun", key, &**uid)
            }
            Self::StopTasks(RunRef { key, uid }, TaskSelection::All) => ("stop the tasks of PipelineRun", key, &**uid),
            Self::ReadTasks(RunRef { key, uid }) => ("read the tasks of PipelineRun", key, &**uid),
            Self::ReadPipeline(key) => ("read Pipeline", key, ""),
            Self::Query(query) => ("check", &query.key, &*query.id),
            Self::ReadArchive(lookup) => {
                let bucket = format!("bucket/{}", lookup.bucket.metadata.name.as_deref().unwrap_or_default());
                ("read release", &RunKey::new(&bucket, lookup.release.clone()), "")
            }
            Self::ReadRelease(key) => ("read release", &RunKey::new("the management cluster", key.clone()), ""),
        };
        let step = match self {
            Self::Create(_) => Some(DispatchStep::Create),
            Self::Start(_) => Some(DispatchStep::Start),
            _ => None,
        };
        RequestId { verb, run: run.clone(), detail: detail.to_owned(), step }
    }
}

impl std::fmt::Display for RequestId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} on {}", self.verb, self.run.run.name, self.run.cluster)
    }
}

/// The result of a [`Request`].
#[derive(Clone, Debug)]
pub enum Answer {
    /// The run of that name, as the worker has it now.
    Run(Arc<Run>),
    /// The worker says that it has no run of that name.
    Absent,
    Tasks(TasksSummary),
    /// Why the template does not render, or gives a run that is too large.
    Unrenderable(String),
    /// Why the run was not created. The cause may go away, so the request is repeated.
    Postponed(Reason, String),
    /// The params that a Pipeline declares. Empty if the Pipeline does not exist.
    DeclaredParams(BTreeSet<String>),
    /// The run was not created, since it uses these followed definitions, which its approval does not cover.
    Unapproved(Vec<DefinitionName>),
    /// The definitions that the templates of a trial render name.
    UsedDefinitions(BTreeSet<DefinitionName>),
    /// The answer to a query, or why it has no usable one.
    Sample(Result<Reading, String>),
    /// The release, if the archive has it, or why the archive cannot be read.
    Archived(Result<Option<Arc<ArchivedRelease>>, String>),
    /// The release of that name, if the management cluster has one.
    Release(Option<Arc<ReleaseEvent>>),
    Failed(ApiError),
}

impl Answer {
    pub fn failure(&self) -> Option<&ApiError> {
        if let Self::Failed(error) = self { Some(error) } else { None }
    }

    /// Whether the request may have taken effect although it failed, as after a timeout or a lost connection.
    pub fn is_in_doubt(&self) -> bool {
        matches!(self, Self::Failed(error) if matches!(error.code(), None | Some(504)))
    }
}

/// Whether the worker rejected the run itself as invalid, so that sending it again cannot help.
pub fn is_refusal(error: &ApiError) -> bool {
    matches!(error.code(), Some(400 | 422))
}
