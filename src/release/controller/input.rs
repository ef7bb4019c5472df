//! Everything that the release controller is told: the changes that watches see, and the results of its jobs.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use tokio::sync::mpsc;

use crate::api::{
    BackupBucket, ClusterPlacementPolicy, DefinitionKind, DeploymentRecord, PipelineRunReport, PlacementPolicy,
    ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, ReleaseGroup, ReleaseRevision, RunLogOutline,
    SchedulerWebhook, SchedulingProfile, WorkerCluster,
};
use crate::fleet::ClusterEvent;
use crate::follower::WatchedDefinition;
use crate::placement::{WebhookReply, WebhookRequestId};
use crate::release::effects::request::{Answer, RequestId};
use crate::release::model::admission_policies::{AdmissionPolicies, PolicyObjectKind};
use crate::release::model::key::ReconcileKey;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::release::model::watches::Watched;
use crate::release::model::writes::Written;
use crate::retired::Outline;
use crate::runtime::client::ApiError;
use crate::runtime::feed::Feed;
use crate::runtime::object::Version;
use crate::runtime::object_watch::Lookup;
use crate::runtime::watch::Change;
use crate::runtime::watch_health::WatchHealth;

/// A change that a watch has seen, or the result of a job.
pub enum Input {
    Releases(Change<ReleaseEvent>),
    Groups(Change<ReleaseGroup>),
    Actions(Change<ReleaseAction>),
    Calendars(Change<ReleaseCalendar>),
    Freezes(Change<ReleaseFreeze>),
    Namespaces(Change<Namespace>),
    Clusters(Change<WorkerCluster>),
    Policies(Change<PlacementPolicy>),
    ClusterPolicies(Change<ClusterPlacementPolicy>),
    Profiles(Change<SchedulingProfile>),
    Webhooks(Change<SchedulerWebhook>),
    Buckets(Change<BackupBucket>),
    Revisions(Change<ReleaseRevision>),
    RevisionSecrets(Change<Secret>),
    DeploymentRecords(Change<DeploymentRecord>),
    Reports(Change<PipelineRunReport>),
    Retired(Change<Outline>),
    RunLogs(Change<RunLogOutline>),
    Templates(TemplateSource, Lookup<Arc<Templates>>),
    Followed(DefinitionKind, Result<Change<WatchedDefinition>, ApiError>),
    /// A policy or its binding. The value is false for a binding that denies nothing.
    AdmissionPolicy(&'static str, PolicyObjectKind, Lookup<bool>),
    /// The health of a watch. Each counts as working until this says otherwise.
    Watch(Watched, WatchHealth),
    Fleet(ClusterEvent),
    /// The result of a write or a cleanup.
    Done(ReconcileKey, Result<Written, ApiError>),
    /// A worker's answer to a request.
    Answered(ReconcileKey, RequestId, Answer),
    /// A scheduler webhook's reply.
    WebhookReplied(ReconcileKey, WebhookRequestId, Result<WebhookReply, String>),
}

impl Input {
    /// The first inputs for a controller that has no API server. They say that there are no revisions, deployment
    /// records or followed definitions, and that the admission policies are installed.
    pub fn empty_lists() -> impl Iterator<Item = Self> {
        fn none<T>() -> Change<T> {
            Change::Listed(Vec::new(), Version(0))
        }
        let lists = [Self::Revisions(none()), Self::RevisionSecrets(none()), Self::DeploymentRecords(none())];
        let policies =
            AdmissionPolicies::objects().map(|(name, kind)| Self::AdmissionPolicy(name, kind, Lookup::Found(true)));
        lists.into_iter().chain(DefinitionKind::ALL.map(|kind| Self::Followed(kind, Ok(none())))).chain(policies)
    }
}

impl Watched {
    /// A feed that sends this watch's health to the controller's `inbox`.
    pub fn health_feed(self, inbox: &mpsc::Sender<Input>) -> Feed<WatchHealth> {
        Feed::new().to(inbox, move |health| Input::Watch(self.clone(), health))
    }
}
