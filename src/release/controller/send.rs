//! The HTTP requests behind each write, request and cleanup.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DynamicObject, ObjectMeta};
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::children;
use crate::api::{DeploymentRecord, Owner, Reason, ReleaseAction, ReleaseEvent, ReleaseRevision, labels};
use crate::fleet::{ClientSet, ClusterClients, RunKey};
use crate::follower::{CopyBlocked, FollowerManager};
use crate::release::effects::request::{Answer, Request, RunRef};
use crate::release::model::writes::{Precondition, Write, Written};
use crate::release::reconcile::cleanup::{Cleanup, CleanupAction};
use crate::release::run_spec::spec::RunSpec;
use crate::release::run_spec::trial_render::TrialRender;
use crate::runtime::client::{ApiError, Client, Collection};
use crate::runtime::live_check;
use crate::runtime::object::{Key, NamespacedName, Object, text_at};
use crate::tekton::{self, Run, RunManifest, patch};

pub async fn write(hub: &Client, write: Write, preconditions: &[Precondition]) -> Result<Written, ApiError> {
    try_join_all(preconditions.iter().map(|precondition| confirm(hub, precondition))).await?;
    match write {
        Write::Release(seen, status) => {
            hub.collection_of(&*seen).replace_status(&*seen, &status).await.map(Written::Release)
        }
        Write::Group(seen, status) => {
            hub.collection_of(&*seen).replace_status(&*seen, &status).await.map(Written::Group)
        }
        Write::Calendar(seen, status) => {
            hub.collection_of(&*seen).replace_status(&*seen, &status).await.map(Written::Calendar)
        }
        Write::Action(seen, status) => {
            hub.collection_of(&*seen).replace_status(&*seen, &status).await.map(Written::Action)
        }
        Write::CreateGroup(group) => hub.collection_of(&*group).create(&group).await.map(Written::Group),
        Write::CreateRelease(release) => hub.collection_of(&*release).create(&release).await.map(Written::Release),
        Write::DeleteGroup(seen) => hub.collection_of(&*seen).delete(&*seen).await.map(|()| Written::Nothing),
        Write::Metadata(seen, metadata_change) => {
            let ObjectMeta { uid, resource_version, labels, annotations, finalizers, .. } =
                metadata_change.applied_to(&seen).metadata;
            // A null removes the key.
            let ours = |all: Option<BTreeMap<String, String>>, keys: &[&'static str]| {
                BTreeMap::from_iter(keys.iter().map(|key| (*key, all.as_ref().and_then(|all| all.get(*key).cloned()))))
            };
            let metadata = json!({
                "uid": uid,
                "resourceVersion": resource_version,
                "labels": ours(labels, &[labels::HELD, labels::RETIRED]),
                "annotations": ours(annotations, &[labels::SEALED, labels::ARCHIVED]),
                "finalizers": finalizers,
            });
            hub.collection_of(&*seen)
                .merge_patch(&seen.key().name, json!({"metadata": metadata}))
                .await
                .map(Written::Release)
        }
        Write::CreateRevision(objects) => create_revision(hub, *objects).await,
        Write::DeploymentRecord(record) => match record.metadata.resource_version {
            Some(_) => hub.collection_of(&*record).replace(&*record).await.map(Written::DeploymentRecord),
            None => hub.collection_of(&*record).create(&record).await.map(Written::DeploymentRecord),
        },
    }
}

/// Creates the Secret first, so that a revision never exists without its templates.
async fn create_revision(
    hub: &Client,
    (revision, secret): (ReleaseRevision, Option<Secret>),
) -> Result<Written, ApiError> {
    let stored = match &secret {
        Some(secret) => match hub.collection_of(secret).create(secret).await {
            Ok(stored) => Some(stored),
            Err(error) if error.is_conflict() => None,
            // An admission policy's answer may quote what it was sent.
            Err(ApiError::Refused { code, missing, .. }) => {
                return Err(ApiError::Refused {
                    code,
                    missing,
                    message: format!("Secret {} is refused", secret.key()),
                });
            }
            Err(error) => return Err(error),
        },
        None => None,
    };
    hub.collection_of(&revision).create(&revision).await.map(|revision| Written::Revision(revision, stored))
}

/// Fails with a conflict unless a live read confirms the `precondition`.
async fn confirm(hub: &Client, precondition: &Precondition) -> Result<(), ApiError> {
    match precondition {
        Precondition::OwnerIsGone(kind, key, run_key) => {
            let is_match = |owner: &Owner| {
                run_key.as_ref().is_none_or(|run_key| run_key == owner.run_key())
                    && !matches!(owner, Owner::Release(release) if release.is_retired())
            };
            live_check::confirm_owner_absent(hub, *kind, key, is_match).await
        }
        Precondition::MemberIsGone { release, run_key, group } => {
            let is_member = |it: Arc<ReleaseEvent>| it.run_key() == run_key && it.group_name() == Some(group);
            live_check::confirm_absent(hub, release, is_member).await
        }
        Precondition::ActionIsGone(key, uid) => {
            let is_match = |it: Arc<ReleaseAction>| it.metadata.uid.as_ref() == Some(uid) && !it.is_retired();
            live_check::confirm_absent(hub, key, is_match).await
        }
        Precondition::NoActionCalled(key) => {
            live_check::confirm_absent(hub, key, |it: Arc<ReleaseAction>| !it.is_retired()).await
        }
        Precondition::ActionIsUnanswered(key, uid) => {
            let is_unanswered = |it: Arc<ReleaseAction>| it.metadata.uid.as_ref() == Some(uid) && it.status.is_none();
            live_check::confirm_unchanged(hub, key, |action| action.is_some_and(is_unanswered)).await
        }
        Precondition::ReleaseVersion(key, version) => {
            let has_version = |release: Option<Arc<ReleaseEvent>>| release.is_some_and(|it| it.version() == *version);
            live_check::confirm_unchanged(hub, key, has_version).await
        }
        Precondition::DeploymentRecordVersion(key, version) => {
            let has_version = |record: Option<Arc<DeploymentRecord>>| record.map(|it| it.version()) == *version;
            live_check::confirm_unchanged(hub, key, has_version).await
        }
    }
}

pub async fn request(
    hub: &Client,
    clients: &ClusterClients,
    renders: &Semaphore,
    followers: Option<&FollowerManager>,
    request: &Request,
) -> Result<Answer, ApiError> {
    let RunKey { cluster, run } = request.id().run;
    let NamespacedName { namespace, name } = &*run;
    let worker = match request {
        Request::TrialRender(trial) => return Ok(trial_render(trial.clone(), renders).await),
        Request::ReadRelease(_) => return hub.objects::<ReleaseEvent>(namespace).get(name).await.map(Answer::Release),
        _ => clients.get(&cluster)?,
    };
    let runs = worker.client.collection_at(tekton::runs_path(namespace));
    let work = async {
        match request {
            // No worker answers these.
            Request::TrialRender(_) | Request::ReadRelease(_) | Request::Query(_) | Request::ReadArchive(_) => {
                Ok(Answer::Absent)
            }
            Request::Create(spec) => match render(spec.clone(), RunSpec::manifest, renders).await {
                Ok(manifest) => create_with_followers(followers, &worker, &runs, spec, manifest).await,
                Err(error) => Ok(Answer::Unrenderable(error)),
            },
            Request::Start(RunRef { uid, .. }) => runs.json_patch(name, patch::start(uid)).await.map(Answer::Run),
            Request::Withdraw(RunRef { uid, .. }) => runs.json_patch(name, patch::withdraw(uid)).await.map(Answer::Run),
            Request::Cancel(RunRef { uid, .. }, how) => {
                runs.json_patch(name, patch::cancel(uid, *how)).await.map(Answer::Run)
            }
            Request::Delete(run) => {
                runs.delete(&**run).await?;
                read_run(&runs, name).await
            }
            Request::Relabel(RunRef { uid, .. }, identity) => {
                runs.merge_patch(name, patch::restore_identity(uid, identity)).await.map(Answer::Run)
            }
            Request::Read(_) => read_run(&runs, name).await,
            Request::StopTasks(run, selection) => {
                children::stop(&worker.client, run, *selection).await.map(Answer::Tasks)
            }
            Request::ReadTasks(run) => children::read(&worker.client, run).await.map(Answer::Tasks),
            Request::ReadPipeline(_) => read_declared_params(&worker.client, &run).await.map(Answer::DeclaredParams),
        }
    };
    worker.while_ready(work).await
}

async fn trial_render(trial: Arc<TrialRender>, permits: &Semaphore) -> Answer {
    render(trial, TrialRender::definitions, permits).await.map_or_else(Answer::Unrenderable, Answer::UsedDefinitions)
}

/// Runs `work` on a blocking thread once it has a permit. Without a tokio runtime, as in the fault simulator, it runs
/// inline.
pub(super) async fn render<I: Send + Sync + 'static, T: Send + 'static>(
    input: Arc<I>,
    work: fn(&I) -> Result<T, String>,
    permits: &Semaphore,
) -> Result<T, String> {
    let _permit = permits.acquire().await;
    let Ok(runtime) = Handle::try_current() else { return work(&input) };
    runtime.spawn_blocking(move || work(&input)).await.map_err(|error| error.to_string())?
}

/// Copies the run's followers to the worker, unless its policy forbids that, and then creates the run.
async fn create_with_followers(
    followers: Option<&FollowerManager>,
    worker: &ClientSet,
    runs: &Collection,
    spec: &RunSpec,
    mut manifest: RunManifest,
) -> Result<Answer, ApiError> {
    let (run, identity) = (&spec.key.run, &spec.identity);
    let Some(followers) = followers.filter(|_| spec.needs_followers_copied()) else {
        return create_run(worker, runs, spec, manifest).await;
    };
    let events = match followers
        .copy_to_worker(&worker.client, (run, identity), &mut manifest.body, spec.approved_definitions())
        .await
    {
        Ok(events) => events,
        Err(CopyBlocked::Failed(why)) => return Ok(Answer::Postponed(Reason::Followers, why)),
        Err(CopyBlocked::NoNamespace(error)) => return Err(error),
        Err(CopyBlocked::Unapproved(definitions)) => return Ok(Answer::Unapproved(definitions)),
    };
    let answer = create_run(worker, runs, spec, manifest).await?;
    if matches!(&answer, Answer::Run(created) if created.identity.has_same_owner(identity)) {
        followers.record_events(&run.namespace, identity, events).await;
    }
    Ok(answer)
}

async fn create_run(
    worker: &ClientSet,
    runs: &Collection,
    spec: &RunSpec,
    manifest: RunManifest,
) -> Result<Answer, ApiError> {
    if let Some(pipeline) = spec.pipeline_with_omitted_params() {
        // A follower's copy has a name of its own.
        let pipeline_on_worker = spec.key.run.sibling(text_at(&manifest.body, "/spec/pipelineRef/name"));
        let declared = read_declared_params(&worker.client, &pipeline_on_worker).await?;
        if let Err(why) = spec.expandable.check_not_declared(pipeline, &declared) {
            return Ok(Answer::Postponed(Reason::InvalidParams, why));
        }
    }
    let collection = worker.client.collection_at(manifest.path.clone());
    let tried = async {
        if (worker.has_kueue() || spec.expects_kueue)
            && collection.create_dry_run::<Run>(&manifest.body_without_kueue_queue()).await?.is_queued_by_kueue
        {
            return Ok(Answer::Postponed(Reason::ManagedByKueue, managed_by_kueue_message(&spec.key)));
        }
        collection.create::<Run>(&manifest.body).await.map(Answer::Run)
    };
    match tried.await {
        Err(error) if error.is_conflict() => read_run(runs, &spec.key.run.name).await,
        Err(error) if error.is_object_too_large() => {
            let why = tekton::too_large_message(&format!("{} refuses it", spec.key.cluster));
            Ok(Answer::Unrenderable(format!("template {}: {why}", spec.identity.pipeline())))
        }
        // Validation and admission webhooks quote what they were sent.
        Err(ApiError::Refused { code, missing: None, .. }) if spec.is_secret && !matches!(code, 429 | 502..=504) => {
            let message = "the worker refuses the run, in words that may quote the Secret with its template: to read \
                           them, create the run there with `kubectl create --dry-run=server`";
            Err(ApiError::Refused { code, message: message.to_owned(), missing: None })
        }
        other => other,
    }
}

fn managed_by_kueue_message(RunKey { cluster, run }: &RunKey) -> String {
    format!(
        "tekton-kueue on {cluster} takes charge of new runs in {}, and would start and stop them behind the hub's \
         back: give its MutatingWebhookConfiguration an objectSelector that leaves out runs with the label {}",
        run.namespace,
        labels::HUB
    )
}

async fn read_declared_params(client: &Client, pipeline: &Key) -> Result<BTreeSet<String>, ApiError> {
    let pipeline =
        client.collection_at(tekton::pipelines_path(&pipeline.namespace)).get::<DynamicObject>(&pipeline.name).await?;
    Ok(tekton::declared_params(pipeline.as_ref().and_then(|pipeline| pipeline.data.get("spec"))))
}

async fn read_run(runs: &Collection, name: &str) -> Result<Answer, ApiError> {
    Ok(runs.get(name).await?.map_or(Answer::Absent, Answer::Run))
}

pub async fn cleanup(
    hub: &Client,
    clients: &ClusterClients,
    cluster: &str,
    Cleanup { run, action, precondition, .. }: Cleanup,
) -> Result<Written, ApiError> {
    if let Some(precondition) = &precondition {
        confirm(hub, precondition).await?;
    }
    let worker = clients.get(cluster)?;
    let runs = worker.client.collection_at(tekton::runs_path(&run.key.namespace));
    let work = async {
        match action {
            CleanupAction::Delete => runs.delete(&*run).await.map(|()| Written::Nothing),
            CleanupAction::RemoveFinalizer { position } => {
                let patched = runs.json_patch(&run.key.name, patch::remove_finalizer(&run.uid, position)).await?;
                Ok(Written::Run(cluster.to_owned(), patched))
            }
        }
    };
    worker.while_ready(work).await
}
