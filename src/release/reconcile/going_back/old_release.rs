//! Finding the release that a GoBack names, on the hub or in the archive, with its revisions.

use std::sync::Arc;

use kube::ResourceExt;

use crate::api::{BackupBucket, InArchive, ReleaseAction, ReleaseEvent, ReleaseRevision};
use crate::release::actions::refusal::Refusal;
use crate::release::effects::request::{Answer, ArchiveLookup, Request};
use crate::release::effects::requester::Requester;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::definition::revision_from_archive;
use crate::release::model::series::SeriesKey;
use crate::release::store::view::View;
use crate::runtime::object::{Key, Object};

pub struct OldRelease {
    pub release: Arc<ReleaseEvent>,
    /// The revisions in its archive record. `None` if the release is on the hub.
    pub archived: Option<Vec<Arc<ReleaseRevision>>>,
}

impl OldRelease {
    pub fn find(view: &View, action: &ReleaseAction, requester: &mut Requester) -> Result<Self, Refusal> {
        let (key, archived) = (action.key().sibling(&action.spec.release), action.spec.archived.as_ref());
        let is_meant = |release: &&Arc<ReleaseEvent>| {
            action.spec.release_uid.as_ref().is_none_or(|uid| release.metadata.uid.as_ref() == Some(uid))
                && archived.and_then(|it| it.key.as_ref()).is_none_or(|key| release.run_key() == key)
        };
        let on_the_hub = match view.release(&key) {
            None => requester.retired_release(&key).map_err(|_| Refusal::NotYet)?,
            cached => cached,
        };
        let old = match (on_the_hub.filter(is_meant), archived) {
            (Some(release), _) => Self { release: release.clone(), archived: None },
            (None, Some(archived)) => Self::from_archive(view, key, archived, requester)?,
            (None, None) => {
                return Err(Refusal::Because(format!(
                    "there is no release {key} on the hub, or it is not the one meant"
                )));
            }
        };
        let record_uid = || view.deployment_record(&SeriesKey::of(&old.release)).and_then(|record| record.uid());
        Refusal::unless(
            archived.and_then(|it| it.record_uid.clone()).is_none_or(|uid| Some(uid) == record_uid()),
            "the DeploymentRecord has been replaced since the action was made: if it is still wanted, make it again",
        )?;
        Refusal::unless(
            !old.release.execution().is_from_a_later_version(),
            "a later version wrote that release: upgrade the hub",
        )?;
        Ok(old)
    }

    fn from_archive(view: &View, key: Key, archived: &InArchive, requester: &mut Requester) -> Result<Self, Refusal> {
        let calendar = CalendarRef::new(&key.namespace, &archived.calendar);
        let bucket = view.calendar(&calendar)?.live()?.history.as_ref().and_then(|history| history.bucket.as_ref());
        let name = bucket.ok_or_else(|| {
            Refusal::Because(format!(
                "there is no release {key} on the hub, and calendar {} has no history.bucket",
                calendar.name()
            ))
        })?;
        let namespace = &calendar.key.namespace;
        let bucket = view.buckets().get(&Key::cluster_scoped(name)).filter(|it| it.is_open_to(namespace)).cloned();
        let bucket = bucket.ok_or_else(|| Refusal::Because(BackupBucket::not_open_message(name, namespace)))?;
        let lookup = ArchiveLookup { bucket, release: key.clone(), run_key: archived.key.clone() };
        let request = Request::ReadArchive(Arc::new(lookup));
        match requester.answer(&request) {
            Some(Answer::Archived(Ok(Some(found)))) if CalendarRef::of(&found.release) == calendar => {
                Ok(Self { release: found.release.clone(), archived: Some(found.revisions.clone()) })
            }
            Some(Answer::Archived(Err(why))) => {
                Err(Refusal::Because(format!("release {key} is not on the hub, and {why}")))
            }
            Some(_) => Err(Refusal::Because(format!(
                "neither the hub nor the archive of calendar {} has a release {key}",
                calendar.name()
            ))),
            None => requester.send(request).map_err(Refusal::from).and(Err(Refusal::NotYet)),
        }
    }

    /// One of the release's revisions. One that only the archive has may get another name, and has yet to be stored.
    pub fn revision(&self, view: &View, name: &str) -> Result<Arc<ReleaseRevision>, Refusal> {
        let revisions = view.revisions(name);
        if let Some(stored) = revisions.get(name).filter(|_| revisions.has(name)) {
            return Ok(stored.clone());
        }
        let archived = self.archived.iter().flatten().find(|revision| revision.name_any() == name);
        let problem = match archived.map(|revision| &revision.spec) {
            None => format!("its ReleaseRevision {name} is lost"),
            Some(spec) if spec.calendar.as_ref().is_some_and(|it| !it.secret_templates.is_empty()) => {
                "its templates came from a Secret, and the archive has only their digests".to_owned()
            }
            Some(spec) => return Ok(Arc::new(revision_from_archive(view.hub_namespace(), spec.clone()))),
        };
        Err(Refusal::Because(format!("{problem}: create a new release of that version")))
    }
}
