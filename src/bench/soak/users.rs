//! The soak's users, who submit releases, approve them and intervene as the script says.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::core::PartialObjectMeta;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::editor::CalendarEditor;
use super::observations::{AppliedApproval, SubmittedRelease};
use super::retry::retry_request;
use super::script::{Intervention, ScriptedRelease};
use crate::api::{ActionPhase, Phase, Reason, ReleaseAction, ReleaseActionStatus, ReleaseEvent, Verb};
use crate::bench::error::Result;
use crate::bench::testbed::{NAMESPACE, RelayedCluster, new_watch, with_type_meta};
use crate::bench::wait::{poll_until, with_timeout};
use crate::runtime::cache::Cache;
use crate::runtime::client::{ApiError, Client, Collection, Selector};
use crate::runtime::conditions::whole_seconds;
use crate::runtime::object::Key;
use crate::tekton;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How long a release is paused, how far ahead its time is, and how long a user waits after a refusal.
const DELAY: SignedDuration = SignedDuration::from_secs(3);

/// So many refusals outlast any one fault. If the hub goes on refusing, the soak fails.
const MAX_REFUSED_APPROVALS: u32 = 20;

pub struct Users {
    pub editor: CalendarEditor,
    hub: Client,
    /// The worker on which the calendar `shop` runs its stage `deploy`.
    worker: Client,
    releases: Arc<Mutex<Cache<ReleaseEvent>>>,
    _watch: AbortOnDropHandle<()>,
}

impl Users {
    pub fn new(hub: &RelayedCluster, worker: &RelayedCluster) -> Result<Self> {
        let releases = Arc::<Mutex<Cache<_>>>::default();
        let (cache, watch) =
            (releases.clone(), new_watch(hub.client.objects::<ReleaseEvent>(""), Selector::default())?);
        let watch = watch.run(move |change| {
            change.into_iter().for_each(|change| drop(cache.lock().apply(change)));
            std::future::ready(())
        });
        let (editor, hub) = (CalendarEditor::new(hub.client.clone()), hub.client.clone());
        Ok(Self {
            editor,
            hub,
            worker: worker.client.clone(),
            releases,
            _watch: AbortOnDropHandle::new(tokio::spawn(watch)),
        })
    }

    pub async fn submit(&self, script: ScriptedRelease) -> Result<SubmittedRelease> {
        if script.intervention == Some(Intervention::DeleteTask) {
            let task =
                json!({"apiVersion": "tekton.dev/v1", "kind": "Task", "metadata": {"name": script.name}, "spec": {}});
            retry_request(async || self.tasks().create::<PartialObjectMeta>(&task).await).await?;
        }
        let time =
            (script.intervention == Some(Intervention::FutureTime)).then(|| whole_seconds(Timestamp::now() + DELAY).0);
        let (releases, release) = (
            self.hub.objects::<ReleaseEvent>(script.namespace()),
            with_type_meta::<ReleaseEvent>(script.manifest(time)),
        );
        retry_request(async || releases.create::<PartialObjectMeta>(&release).await).await?;
        Ok(SubmittedRelease { version: script.name.clone(), script, not_before: time, ..SubmittedRelease::default() })
    }

    /// Makes the release's scripted intervention, and approves its gates. Returns once nothing more will run for it.
    pub async fn drive_to_end(&self, mut submitted: SubmittedRelease) -> Result<SubmittedRelease> {
        let script = &submitted.script.clone();
        let (name, releases) = (&script.name, self.hub.objects::<ReleaseEvent>(script.namespace()));
        let has_begun = |release: &ReleaseEvent| release.phase() != Phase::Pending;
        match submitted.script.intervention {
            Some(Intervention::Pause) => {
                tokio::time::sleep(DELAY.unsigned_abs()).await;
                submitted.not_before = Some(Timestamp::now());
                let resume = json!({"spec": {"paused": false}});
                retry_request(async || releases.merge_patch::<ReleaseEvent>(name, resume.clone()).await).await?;
            }
            Some(Intervention::Delete) => {
                self.until_release(script, has_begun).await?;
                return self.delete(script).await.map(|()| submitted);
            }
            Some(Intervention::Recreate) => return self.recreate(submitted).await,
            Some(Intervention::DeleteTask) => self.delete_task(script).await?,
            Some(Intervention::Edit) => {
                self.until_release(script, |release| digest_of(release).is_some()).await?;
                submitted.version = "edited".to_owned();
                self.set_version(&submitted.script, &submitted.version).await?;
                self.approve_all(&mut submitted, |submitted| !submitted.approvals.is_empty()).await?;
                if self.set_version(&submitted.script, "unapproved").await.is_ok() {
                    return Err(format!("the params of release {name} could be edited after its approval").into());
                }
            }
            Some(Intervention::Action(Verb::Amend)) => {
                self.approve_all(&mut submitted, |submitted| !submitted.approvals.is_empty()).await?;
                self.until_release(script, has_begun).await?;
                let change = json!({"params": [{"name": "version", "value": "amended"}], "latestCalendar": true});
                if self.take_action(&mut submitted, Verb::Amend, change).await? {
                    submitted.version = "amended".to_owned();
                }
            }
            Some(Intervention::Action(verb)) => {
                match verb {
                    Verb::Expedite => {}
                    // A newer release may supersede it before it asks for an approval.
                    Verb::Reject => {
                        drop(self.until_release(script, |it| digest_of(it).is_some() || it.is_settled()).await?)
                    }
                    Verb::Cancel => drop(self.until_release(script, has_begun).await?),
                    _ => self.approve_all(&mut submitted, |_| false).await?,
                }
                let sent = Timestamp::now();
                let is_applied = self.take_action(&mut submitted, verb, json!({})).await?;
                if is_applied && matches!(verb, Verb::Retry | Verb::Rollback) {
                    submitted.reopenings.push(sent);
                }
            }
            Some(Intervention::CancelInProduction) => {
                self.approve_all(&mut submitted, |submitted| !submitted.approvals.is_empty()).await?;
                // If its approval becomes void, it would wait for ever to enter.
                let asks_again = |it: &ReleaseEvent| it.waiting().is_some_and(|wait| Reason::Approval.is(wait));
                self.until_release(script, |it| has_entered_production(it) || it.is_settled() || asks_again(it))
                    .await?;
                self.take_action(&mut submitted, Verb::Cancel, json!({})).await?;
            }
            Some(Intervention::FutureTime) | None => {}
        }
        self.approve_all(&mut submitted, |_| false).await.map(|()| submitted)
    }

    /// Approves each digest that the release waits with, until nothing more will run for it or `is_enough` is true.
    /// The hub refuses an Approve while a fault keeps it from checking the digest, so the user tries again.
    async fn approve_all(
        &self,
        submitted: &mut SubmittedRelease,
        is_enough: fn(&SubmittedRelease) -> bool,
    ) -> Result<()> {
        let (mut tried, mut refusals) = (BTreeSet::new(), 0);
        while !is_enough(submitted) {
            let digest = |release: &ReleaseEvent| digest_of(release).filter(|it| !tried.contains(it));
            let release = self.until_release(&submitted.script, |it| it.is_settled() || digest(it).is_some()).await?;
            let Some(digest) = digest(&release) else { break };
            let sent = Timestamp::now();
            if self.take_action(submitted, Verb::Approve, json!({"digest": digest})).await? {
                let (version, last_edition) = (submitted.version.clone(), self.editor.edition.get());
                submitted.approvals.push(AppliedApproval { sent, version, last_edition });
            } else if refusals < MAX_REFUSED_APPROVALS {
                refusals += 1;
                tokio::time::sleep(DELAY.unsigned_abs()).await;
                continue;
            }
            tried.insert(digest);
        }
        Ok(())
    }

    /// Goes back to the release in production. Returns the name of the release that did so, or the hub's refusal.
    pub async fn go_back_to(&self, old: &ScriptedRelease) -> Result<std::result::Result<String, String>> {
        let spec = json!({"environment": "production", "reason": "the soak"});
        let answer = self.answer_to(old, &format!("{}-back", old.name), Verb::GoBack, spec).await?;
        let Some(name) = answer.release.filter(|_| answer.phase == ActionPhase::Applied) else {
            return Ok(Err(answer.message));
        };
        let mut new =
            SubmittedRelease { script: ScriptedRelease { name, ..old.clone() }, ..SubmittedRelease::default() };
        self.approve_all(&mut new, |_| false).await.map(|()| Ok(new.script.name))
    }

    /// Returns whether the action was applied, once the release's status records it. A retired release records none.
    async fn take_action(&self, submitted: &mut SubmittedRelease, verb: Verb, spec: Value) -> Result<bool> {
        let name = format!("{}-{}", submitted.script.name, submitted.actions.len());
        submitted.actions.push((verb, Timestamp::now()));
        self.create_action(&submitted.script, &name, verb, spec).await?;
        let is_applied = |it: &ReleaseEvent| {
            it.execution().actions.iter().find(|action| action.name == name).map(|action| action.refused.is_none())
        };
        let release = self.until_release(&submitted.script, |it| is_applied(it).is_some() || it.is_retired()).await?;
        Ok(is_applied(&release) == Some(true))
    }

    async fn answer_to(
        &self,
        script: &ScriptedRelease,
        name: &str,
        verb: Verb,
        spec: Value,
    ) -> Result<ReleaseActionStatus> {
        self.create_action(script, name, verb, spec).await?;
        let actions = self.hub.objects::<ReleaseAction>(script.namespace());
        let answer = async || Ok(actions.get::<ReleaseAction>(name).await?.and_then(|action| action.status.clone()));
        poll_until(&format!("the answer to {name}"), POLL_INTERVAL, answer).await
    }

    async fn create_action(&self, script: &ScriptedRelease, name: &str, verb: Verb, mut spec: Value) -> Result<()> {
        json_patch::merge(&mut spec, &json!({"release": script.name, "action": verb, "by": "admin"}));
        let action = with_type_meta::<ReleaseAction>(json!({"metadata": {"name": name}, "spec": spec}));
        let actions = self.hub.objects::<ReleaseAction>(script.namespace());
        retry_request(async || actions.create::<PartialObjectMeta>(&action).await).await.map(drop)
    }

    async fn set_version(&self, script: &ScriptedRelease, version: &str) -> Result<()> {
        let (releases, patch) =
            (self.hub.objects::<ReleaseEvent>(script.namespace()), json!({"spec": {"params": script.params(version)}}));
        retry_request(async || releases.merge_patch::<ReleaseEvent>(&script.name, patch.clone()).await).await.map(drop)
    }

    fn tasks(&self) -> Collection {
        self.worker.collection_at(format!("/apis/tekton.dev/v1/namespaces/{NAMESPACE}/tasks"))
    }

    /// Deletes the Task once `deploy` runs. Then edits the run, so that Tekton reconciles it and finds the Task
    /// missing.
    async fn delete_task(&self, script: &ScriptedRelease) -> Result<()> {
        let deploy = |it: &ReleaseEvent| {
            let mut started = it.execution().pipeline_runs.iter().filter(|record| record.start_time.is_some());
            started.find(|record| record.pipeline == "deploy").map(|record| record.name.clone())
        };
        let run = deploy(&*self.until_release(script, |it| deploy(it).is_some()).await?).unwrap_or_default();
        let (runs, touch) = (
            self.worker.collection_at(tekton::runs_path(NAMESPACE)),
            json!({"metadata": {"labels": {"touched": "yes"}}}),
        );
        let or_gone = |error: ApiError| if error.missing().is_some() { Ok(()) } else { Err(error) };
        retry_request(async || self.tasks().delete_by_name(&script.name).await.or_else(or_gone)).await?;
        retry_request(async || {
            runs.merge_patch::<PartialObjectMeta>(&run, touch.clone()).await.map(drop).or_else(or_gone)
        })
        .await
        .map(drop)
    }

    /// Replaces the finished release by a copy without a status. Deletes that too, once the hub has had time to run it
    /// by mistake.
    async fn recreate(&self, mut submitted: SubmittedRelease) -> Result<SubmittedRelease> {
        let script = &submitted.script.clone();
        let release =
            self.until_release(script, |release| release.is_settled() && release.has_sealed_annotation()).await?;
        let metadata = json!({"name": script.name, "annotations": release.metadata.annotations});
        let copy = with_type_meta::<ReleaseEvent>(json!({"metadata": metadata, "spec": release.spec}));
        self.delete(script).await?;
        submitted.recreated = Some(Timestamp::now());
        retry_request(async || {
            self.hub.objects::<ReleaseEvent>(script.namespace()).create::<PartialObjectMeta>(&copy).await
        })
        .await?;
        self.until_release(script, |it| it.metadata.uid != release.metadata.uid && it.status.is_some()).await?;
        tokio::time::sleep(DELAY.unsigned_abs()).await;
        self.delete(script).await.map(|()| submitted)
    }

    /// Deletes the release, and waits until it is gone.
    async fn delete(&self, script: &ScriptedRelease) -> Result<()> {
        let (name, releases) = (&script.name, self.hub.objects::<ReleaseEvent>(script.namespace()));
        let is_gone = async || match releases.get::<ReleaseEvent>(name).await? {
            Some(release) if release.metadata.deletion_timestamp.is_some() => Ok(false),
            Some(release) => releases.delete(&*release).await.map(|()| false),
            None => Ok::<_, ApiError>(true),
        };
        let poll = async || Ok(matches!(is_gone().await, Ok(true)).then_some(()));
        poll_until(&format!("release {name} to go"), POLL_INTERVAL * 3, poll).await
    }

    async fn until_release(
        &self,
        script: &ScriptedRelease,
        predicate: impl Fn(&ReleaseEvent) -> bool,
    ) -> Result<Arc<ReleaseEvent>> {
        let key = Key::new(script.namespace(), &script.name);
        let (what, poll) = (format!("release {key}"), || self.releases.lock().get(&key).cloned());
        let found = with_timeout(&what, async {
            loop {
                match poll().filter(|release| predicate(release)) {
                    Some(release) => return release,
                    None => tokio::time::sleep(POLL_INTERVAL).await,
                }
            }
        });
        found.await.map_err(|error| format!("{error}: {:?}", poll().and_then(|it| it.status.clone())).into())
    }
}

fn digest_of(release: &ReleaseEvent) -> Option<String> {
    release.waiting()?.digest.clone()
}

fn has_entered_production(release: &ReleaseEvent) -> bool {
    release.execution().pipeline_runs.iter().any(|record| record.is_in("production") && record.uid.is_some())
}
