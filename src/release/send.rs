//! The HTTP requests behind each write, request and chore.

use std::sync::Arc;

use futures::future::try_join_all;
use kube::core::PartialObjectMeta;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::cleanup::{Action, Chore};
use super::order::Order;
use super::requests::{Answer, Request, Target};
use super::writes::{Gone, Write, Written};
use crate::api::{OwnerKind, ReleaseAction, ReleaseEvent, ReleaseGroup};
use crate::fleet::{Links, RunKey};
use crate::follower::Followers;
use crate::runtime::client::{ApiError, Client, Collection, Selector};
use crate::runtime::object::Names;
use crate::tekton::{self, Manifest, Run, TaskRun, Tasks, patch};

/// Far more than any Pipeline has. It ends a list that a worker would never end.
const MAX_TASKS: usize = 10_000;

pub async fn write(hub: &Client, write: Write, if_gone: &[Gone]) -> Result<Written, ApiError> {
    try_join_all(if_gone.iter().map(|gone| confirm(hub, gone))).await?;
    match write {
        Write::Release(seen, status) => hub.beside(&*seen).replace_status(&*seen, &status).await.map(Written::Release),
        Write::Group(seen, status) => hub.beside(&*seen).replace_status(&*seen, &status).await.map(Written::Group),
        Write::Calendar(seen, status) => {
            hub.beside(&*seen).replace_status(&*seen, &status).await.map(Written::Calendar)
        }
        Write::Action(seen, status) => hub.beside(&*seen).replace_status(&*seen, &status).await.map(Written::Action),
        Write::CreateGroup(group) => hub.beside(&*group).create(&group).await.map(Written::Group),
        Write::DeleteGroup(seen) => hub.beside(&*seen).delete(&*seen).await.map(|()| Written::Nothing),
    }
}

async fn confirm(hub: &Client, gone: &Gone) -> Result<(), ApiError> {
    let is_the_one = |wanted: &Option<String>, other: &str| wanted.as_ref().is_none_or(|wanted| wanted == other);
    match gone {
        Gone::Owner(OwnerKind::Release, key, wanted) => {
            hub.confirm_gone(key, |release: &ReleaseEvent| is_the_one(wanted, release.run_key())).await
        }
        Gone::Owner(OwnerKind::Group, key, wanted) => {
            hub.confirm_gone(key, |group: &ReleaseGroup| is_the_one(wanted, group.run_key())).await
        }
        Gone::Member { release, run_key, group } => {
            hub.confirm_gone(release, |it: &ReleaseEvent| it.run_key() == run_key && it.group_name() == Some(group))
                .await
        }
        Gone::Action(key, uid) => {
            hub.confirm_gone(key, |action: &ReleaseAction| action.metadata.uid.as_ref() == Some(uid)).await
        }
    }
}

pub async fn request(
    links: &Links,
    renders: &Semaphore,
    followers: Option<&Followers>,
    request: &Request,
) -> Result<Answer, ApiError> {
    let RunKey { cluster, run } = request.id().run;
    let (link, Names { namespace, name }) = (links.get(&cluster)?, &*run);
    let runs = link.client.at(tekton::runs_path(namespace));
    let task_runs = link.client.at(tekton::task_runs_path(namespace));
    let work = async {
        match request {
            Request::Create(order) => match render(order, renders).await {
                Ok(manifest) => create_with(followers, &link.client, &runs, order, manifest).await,
                Err(error) => Ok(Answer::Unrenderable(error)),
            },
            Request::Start(Target { uid, .. }) => runs.json_patch(name, patch::start(uid)).await.map(Answer::Run),
            Request::Withdraw(Target { uid, .. }) => runs.json_patch(name, patch::withdraw(uid)).await.map(Answer::Run),
            Request::Cancel(Target { uid, .. }) => runs.json_patch(name, patch::cancel(uid)).await.map(Answer::Run),
            Request::Restamp(Target { uid, .. }, stamp) => {
                runs.merge_patch(name, patch::restamp(uid, stamp)).await.map(Answer::Run)
            }
            Request::Read(_) => read(&runs, name).await,
            Request::StopTasks(Target { uid, .. }) => {
                let tasks = list_tasks(&task_runs, uid).await?;
                for task in tasks.iter().filter(|task| !task.has_ended()) {
                    task_runs.merge_patch::<PartialObjectMeta>(task.name(), patch::cancel_task_run()).await?;
                }
                Ok(Answer::Tasks(Tasks::of(&tasks)))
            }
            Request::ReadTasks(Target { uid, .. }) => Ok(Answer::Tasks(Tasks::of(&list_tasks(&task_runs, uid).await?))),
        }
    };
    link.while_ready(work).await
}

/// Off the runtime's own threads, if there is one: the fault simulator has none.
async fn render(order: &Arc<Order>, turns: &Semaphore) -> Result<Manifest, String> {
    let _turn = turns.acquire().await;
    let Ok(runtime) = Handle::try_current() else { return order.manifest() };
    let order = order.clone();
    runtime.spawn_blocking(move || order.manifest()).await.map_err(|error| error.to_string())?
}

/// Sends the run's followers ahead of it, unless its policy forbids that.
async fn create_with(
    followers: Option<&Followers>,
    client: &Client,
    runs: &Collection,
    order: &Order,
    manifest: Manifest,
) -> Result<Answer, ApiError> {
    let (run, stamp) = (&order.run.run, &order.stamp);
    let is_off = order.undoes_alone || order.brief().is_some_and(|brief| brief.policy.spec.disable_follower_scheduling);
    let Some(followers) = followers.filter(|_| !is_off) else { return create(client, runs, &run.name, manifest).await };
    let remarks = match followers.supply(client, run, stamp, &manifest.body).await {
        Ok(remarks) => remarks,
        Err(why) => return Ok(Answer::Unaccompanied(why)),
    };
    let answer = create(client, runs, &run.name, manifest).await?;
    if matches!(&answer, Answer::Run(made) if made.stamp.has_same_owner(stamp)) {
        followers.tell(&run.namespace, stamp, remarks).await;
    }
    Ok(answer)
}

async fn create(client: &Client, runs: &Collection, name: &str, manifest: Manifest) -> Result<Answer, ApiError> {
    match client.at(manifest.path).create::<Run>(&manifest.body).await {
        Err(error) if error.is_conflict() => read(runs, name).await,
        other => other.map(Answer::Run),
    }
}

async fn read(runs: &Collection, name: &str) -> Result<Answer, ApiError> {
    Ok(runs.get(name).await?.map_or(Answer::Absent, Answer::Run))
}

async fn list_tasks(task_runs: &Collection, run_uid: &str) -> Result<Vec<TaskRun>, ApiError> {
    let (mut pages, mut tasks) = (task_runs.clone().pages(Selector::labels(TaskRun::selector(run_uid))), Vec::new());
    while let Some(page) = pages.next().await? {
        tasks.extend(page);
        if tasks.len() > MAX_TASKS {
            return Err(ApiError::TooLarge);
        }
    }
    Ok(tasks)
}

pub async fn chore(
    hub: &Client,
    links: &Links,
    cluster: &str,
    Chore { run, action, if_gone }: Chore,
) -> Result<Written, ApiError> {
    if let Some(gone) = &if_gone {
        confirm(hub, gone).await?;
    }
    let link = links.get(cluster)?;
    let runs = link.client.at(tekton::runs_path(&run.key.namespace));
    let work = async {
        let operations = match action {
            Action::Delete => return runs.delete(&*run).await.map(|()| Written::Nothing),
            Action::Cancel => patch::cancel(&run.uid),
            Action::RemoveFinalizer { position } => patch::remove_finalizer(&run.uid, position),
        };
        runs.json_patch(&run.key.name, operations).await.map(|run| Written::Run(cluster.to_owned(), run))
    };
    link.while_ready(work).await
}
