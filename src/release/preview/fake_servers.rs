//! In-memory stand-ins for the API servers of the management cluster and the workers, for the preview and the scenario
//! tests.
//!
//! They take the controller's jobs directly, with no executor between. They accept every write, and check neither its
//! `resourceVersion` nor its preconditions. The fault simulator tests exactly those, so it has servers of its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Resource, ResourceExt};

use crate::api::names::label_value;
use crate::api::{
    ClusterPlacementPolicy, PlacementPolicy, ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, ReleaseGroup,
    RunPhase, SchedulerWebhook, SchedulingProfile, WorkerCluster,
};
use crate::checks::Reading;
use crate::fleet::{ClusterChange, ClusterEvent, Health, RunKey};
use crate::release::controller::input::Input;
use crate::release::effects::request::{Answer, Request, RunRef};
use crate::release::model::writes::{Write, Written};
use crate::runtime::conditions::whole_seconds;
use crate::runtime::object::{Object, Version};
use crate::runtime::watch::Change;
use crate::tekton::{Run, TasksSummary};

/// What the management cluster has when a controller starts. Every other kind is empty.
#[derive(Default)]
pub struct InitialObjects {
    pub releases: Vec<Arc<ReleaseEvent>>,
    pub calendars: Vec<Arc<ReleaseCalendar>>,
    pub freezes: Vec<Arc<ReleaseFreeze>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub workers: Vec<Arc<WorkerCluster>>,
    pub policies: Vec<Arc<PlacementPolicy>>,
    pub cluster_policies: Vec<Arc<ClusterPlacementPolicy>>,
    pub profiles: Vec<Arc<SchedulingProfile>>,
    pub webhooks: Vec<Arc<SchedulerWebhook>>,
}

impl InitialObjects {
    /// The first list of every watch, at this version. Each worker is ready, and has no runs.
    pub fn into_first_lists(self, version: Version) -> Vec<Input> {
        let worker_names: Vec<_> = self.workers.iter().map(|worker| worker.name_any()).collect();
        let mut inputs = vec![
            Input::Releases(Change::Listed(self.releases, version)),
            Input::Groups(Change::Listed(Vec::new(), version)),
            Input::Actions(Change::Listed(Vec::new(), version)),
            Input::Calendars(Change::Listed(self.calendars, version)),
            Input::Freezes(Change::Listed(self.freezes, version)),
            Input::Namespaces(Change::Listed(self.namespaces, version)),
            Input::Clusters(Change::Listed(self.workers, version)),
            Input::Policies(Change::Listed(self.policies, version)),
            Input::ClusterPolicies(Change::Listed(self.cluster_policies, version)),
            Input::Profiles(Change::Listed(self.profiles, version)),
            Input::Webhooks(Change::Listed(self.webhooks, version)),
        ];
        inputs.extend(Input::empty_lists());
        for cluster in worker_names {
            inputs.push(run_event(&cluster, Change::Listed(Vec::new(), version)));
            inputs.push(Input::Fleet(ClusterEvent { cluster, change: ClusterChange::Health(Health::Ready) }));
        }
        inputs
    }
}

#[derive(Default)]
pub struct FakeServers {
    /// The latest `resourceVersion`. All servers share one counter.
    pub version: u128,
    /// The PipelineRuns on all workers.
    pub runs: BTreeMap<RunKey, Arc<Run>>,
    /// What the controller has yet to observe, oldest first.
    pub inbox: VecDeque<Input>,
}

impl FakeServers {
    /// Gives a new object its metadata. The UID comes from the object's name, so that the name of a run does not depend
    /// on what else is planned.
    pub fn create<K: Resource>(&mut self, mut object: K, now: Timestamp) -> Arc<K> {
        let uid = format!("{}.{}", object.namespace().unwrap_or_default(), object.name_any());
        let metadata = object.meta_mut();
        (metadata.uid, metadata.generation) = (Some(label_value(&uid)), Some(1));
        metadata.creation_timestamp = Some(whole_seconds(now));
        self.update(object)
    }

    /// Gives the object the next `resourceVersion`.
    pub fn update<K: Resource>(&mut self, mut object: K) -> Arc<K> {
        object.meta_mut().resource_version = Some(self.next_version().0.to_string());
        Arc::new(object)
    }

    /// Returns the reply to a write. Only a deletion also causes a watch event, since its reply has no object.
    pub fn apply_write(&mut self, write: Write, now: Timestamp) -> Written {
        match write {
            Write::Release(seen, status) => {
                Written::Release(self.update(ReleaseEvent { status: Some(*status), ..Arc::unwrap_or_clone(seen) }))
            }
            Write::Group(seen, status) => {
                Written::Group(self.update(ReleaseGroup { status: Some(*status), ..Arc::unwrap_or_clone(seen) }))
            }
            Write::Calendar(seen, status) => {
                Written::Calendar(self.update(ReleaseCalendar { status: Some(status), ..Arc::unwrap_or_clone(seen) }))
            }
            Write::Action(seen, status) => {
                Written::Action(self.update(ReleaseAction { status: Some(status), ..Arc::unwrap_or_clone(seen) }))
            }
            Write::Metadata(seen, metadata) => Written::Release(self.update(metadata.applied_to(&seen))),
            Write::CreateRevision(objects) => {
                let (revision, secret) = *objects;
                Written::Revision(self.create(revision, now), secret.map(|secret| self.create(secret, now)))
            }
            Write::DeploymentRecord(record) => Written::DeploymentRecord(self.update(*record)),
            Write::CreateRelease(release) => Written::Release(self.create(*release, now)),
            Write::CreateGroup(group) => Written::Group(self.create(*group, now)),
            Write::DeleteGroup(group) => {
                let version = self.next_version();
                self.inbox.push_back(Input::Groups(Change::Deleted(group.key(), version)));
                Written::Nothing
            }
        }
    }

    /// A copy of the run, to change and to store again.
    pub fn run(&self, key: &RunKey) -> Option<Run> {
        self.runs.get(key).map(|run| Run::clone(run))
    }

    /// Stores the run on its worker, and queues the watch event.
    pub fn store_run(&mut self, run: Run) -> Arc<Run> {
        let run = Arc::new(Run { version: self.next_version(), ..run });
        self.runs.insert(RunRef::of(&run).key, run.clone());
        self.inbox.push_back(run_event(&run.identity.cluster, Change::Applied(run.clone())));
        run
    }

    /// Removes the run from its worker, and queues the watch event.
    pub fn delete_run(&mut self, key: &RunKey) {
        self.runs.remove(key);
        let version = self.next_version();
        self.inbox.push_back(run_event(&key.cluster, Change::Deleted(key.run.clone(), version)));
    }

    fn next_version(&mut self) -> Version {
        self.version += 1;
        Version(self.version)
    }
}

/// An event of a worker's watch of the PipelineRuns in all namespaces.
pub fn run_event(cluster: &str, change: Change<Run>) -> Input {
    Input::Fleet(ClusterEvent { cluster: cluster.to_owned(), change: ClusterChange::Runs(String::new(), change) })
}

/// Answers a request that neither reads nor changes a PipelineRun, and returns `None` for any other.
///
/// `tasks` stands for the tasks of every run. `params_of` gives the params that a Pipeline declares, by its name.
pub fn answer_without_run(
    request: &Request,
    tasks: &TasksSummary,
    params_of: impl FnOnce(&str) -> BTreeSet<String>,
) -> Option<Answer> {
    match request {
        Request::StopTasks(..) | Request::ReadTasks(_) => Some(Answer::Tasks(tasks.clone())),
        Request::TrialRender(trial) => {
            Some(trial.definitions().map_or_else(Answer::Unrenderable, Answer::UsedDefinitions))
        }
        // Every check that renders is taken to pass.
        Request::Query(query) => {
            let good = query.check.min.or(query.check.max).unwrap_or_default();
            Some(Answer::Sample(query.text().map(|_| Reading::of(good))))
        }
        Request::ReadArchive(_) => Some(Answer::Archived(Ok(None))),
        Request::ReadRelease(_) => Some(Answer::Release(None)),
        Request::ReadPipeline(key) => Some(Answer::DeclaredParams(params_of(&key.run.name))),
        _ => None,
    }
}

/// The run as a request leaves it. For a create, `run` is the default.
///
/// A start and a withdrawal take effect at once. A run that is cancelled or deleted goes on until the caller ends it.
pub fn run_after_request(request: &Request, run: Run) -> Run {
    match request {
        Request::Create(spec) => {
            Run { key: request.id().run.run, identity: spec.identity.clone(), is_spec_pending: true, ..run }
        }
        Request::Start(_) => Run { is_spec_pending: false, phase: RunPhase::Running, ..run },
        Request::Withdraw(_) => Run { is_spec_pending: false, is_withdrawn: true, phase: RunPhase::Cancelled, ..run },
        Request::Cancel(_, how) => Run { stop: how.stop, is_timed_out: how.is_timeout, ..run },
        Request::Delete(_) => Run { is_deleting: true, ..run },
        _ => run,
    }
}
