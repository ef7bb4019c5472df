//! Submitting releases and seeing each through, as people would, whatever the servers are going through.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::core::PartialObjectMeta;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::check::Story;
use super::script::{Entry, Twist};
use crate::api::{Phase, ReleaseAction, ReleaseEvent, Verb};
use crate::bench::Result;
use crate::bench::rig::{Site, TEAM, typed, watch, within};
use crate::runtime::cache::Cache;
use crate::runtime::client::{ApiError, Client, Selector};
use crate::runtime::conditions::whole_seconds;
use crate::runtime::object::Key;

const GLANCE: Duration = Duration::from_millis(100);

/// How long a release is paused, or how far ahead its time is.
const DELAY: SignedDuration = SignedDuration::from_secs(3);

pub struct People {
    hub: Client,
    releases: Arc<Mutex<Cache<ReleaseEvent>>>,
    _watch: AbortOnDropHandle<()>,
}

impl People {
    pub fn new(hub: &Site) -> Result<Self> {
        let releases = Arc::<Mutex<Cache<_>>>::default();
        let (cache, watch) = (releases.clone(), watch(hub.client.objects::<ReleaseEvent>(TEAM), Selector::default())?);
        let watch = watch.follow(move |change| {
            change.into_iter().for_each(|change| drop(cache.lock().apply(change)));
            std::future::ready(())
        });
        Ok(Self { hub: hub.client.clone(), releases, _watch: AbortOnDropHandle::new(tokio::spawn(watch)) })
    }

    pub async fn submit(&self, entry: Entry) -> Result<Story> {
        let time = (entry.twist == Some(Twist::Later)).then(|| whole_seconds(Timestamp::now() + DELAY).0);
        let (releases, release) = (self.hub.objects::<ReleaseEvent>(TEAM), typed::<ReleaseEvent>(entry.manifest(time)));
        insist(async || releases.create::<PartialObjectMeta>(&release).await).await?;
        Ok(Story { entry, not_before: time, actions: Vec::new() })
    }

    /// Returns once nothing more will run for it.
    pub async fn see_through(&self, mut story: Story) -> Result<Story> {
        let (name, releases) = (story.entry.name.clone(), self.hub.objects::<ReleaseEvent>(TEAM));
        let has_begun = |release: &ReleaseEvent| release.phase() != Phase::Pending;
        match story.entry.twist {
            Some(Twist::Pause) => {
                tokio::time::sleep(DELAY.unsigned_abs()).await;
                story.not_before = Some(Timestamp::now());
                let resume = json!({"spec": {"paused": false}});
                insist(async || releases.merge_patch::<ReleaseEvent>(&name, resume.clone()).await).await?;
            }
            Some(Twist::Delete) => {
                self.until(&name, has_begun).await?;
                let delete = async || match releases.get::<ReleaseEvent>(&name).await? {
                    Some(release) => releases.delete(&*release).await.and(Err(ApiError::Unanswered(String::new()))),
                    None => Ok(()),
                };
                while delete().await.is_err() {
                    tokio::time::sleep(GLANCE).await;
                }
                return Ok(story);
            }
            Some(Twist::Act(verb)) => {
                match verb {
                    Verb::Expedite | Verb::Amend | Verb::Reject => {}
                    Verb::Cancel => drop(self.until(&name, has_begun).await?),
                    _ => drop(self.until(&name, ReleaseEvent::is_settled).await?),
                }
                self.act(&mut story, verb, None).await?;
            }
            Some(Twist::Later) | None => {}
        }
        let mut approved = BTreeSet::new();
        loop {
            let digest = |release: &ReleaseEvent| release.waiting()?.digest.clone().filter(|it| !approved.contains(it));
            let release = self.until(&name, |release| release.is_settled() || digest(release).is_some()).await?;
            let Some(digest) = digest(&release) else { return Ok(story) };
            self.act(&mut story, Verb::Approve, Some(&digest)).await?;
            approved.insert(digest);
        }
    }

    /// Returns once the release's status has the action.
    async fn act(&self, story: &mut Story, verb: Verb, digest: Option<&String>) -> Result<()> {
        let (release, actions) = (&story.entry.name, self.hub.objects::<ReleaseAction>(TEAM));
        let name = format!("{release}-{}", story.actions.len());
        let spec = json!({"release": release, "action": verb, "digest": digest, "by": "admin"});
        let action = typed::<ReleaseAction>(json!({"metadata": {"name": name}, "spec": spec}));
        story.actions.push((verb, Timestamp::now()));
        insist(async || actions.create::<PartialObjectMeta>(&action).await).await?;
        self.until(release, |it| it.ledger().actions.iter().any(|action| action.name == name)).await.map(drop)
    }

    async fn until(&self, name: &str, test: impl Fn(&ReleaseEvent) -> bool) -> Result<Arc<ReleaseEvent>> {
        let (what, look) = (format!("release {name}"), || self.releases.lock().get(&Key::new(TEAM, name)).cloned());
        let found = within(&what, async {
            loop {
                match look().filter(|release| test(release)) {
                    Some(release) => return release,
                    None => tokio::time::sleep(GLANCE).await,
                }
            }
        });
        found.await.map_err(|error| format!("{error}: {:?}", look().and_then(|it| it.status.clone())).into())
    }
}

/// Tries until a server takes it. `None` means that an earlier try, whose reply was lost, had made the object.
pub async fn insist<T>(request: impl AsyncFn() -> std::result::Result<T, ApiError>) -> Result<Option<T>> {
    within("an API server", async {
        loop {
            match request().await {
                Ok(reply) => return Ok(Some(reply)),
                Err(error) if error.is_conflict() => return Ok(None),
                Err(error) if matches!(error.code(), Some(400 | 422)) => return Err(error.into()),
                Err(_) => tokio::time::sleep(GLANCE).await,
            }
        }
    })
    .await?
}
