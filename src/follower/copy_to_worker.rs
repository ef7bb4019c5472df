//! Copies a run's followers to its worker, before the run is created.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::DynamicObject;
use kube::core::PartialObjectMeta;
use serde_json::Value;

use super::approved::{ApprovedCopies, use_approved_copies};
use super::copy::{CopyStep, DesiredCopy};
use super::error::{CopyError, MAX_BYTES, MAX_FOLLOWERS, MAX_REFERENCES};
use super::kind::{FollowerKind, Reference};
use super::locations::WorkerNamespace;
use super::manager::FollowerManager;
use super::name_cache::{LabelHint, follower_selector};
use super::references;
use crate::api::{DefinitionName, FollowedDefinition, OwnerKind, labels};
use crate::runtime::client::{ApiError, Client, Collection, Selector, log_failure};
use crate::runtime::events::{EventContent, EventType};
use crate::runtime::object::Key;
use crate::tekton::RunIdentity;

/// A second read is needed only after a conflict with another writer, or when a Secret's type has changed.
const MAX_READS_PER_COPY: usize = 3;

/// What to report in Events once the run exists. Reported sooner, it would be repeated at every try to create the run.
#[derive(Default)]
pub struct CopyReport {
    has_followers: bool,
    /// The worker has objects of these names that are not this hub's copies.
    not_ours: Vec<Reference>,
    /// The hub may not list these objects, so it cannot tell whether they are labelled.
    forbidden: Vec<Reference>,
}

type Originals = BTreeMap<Reference, DynamicObject>;

/// The stored definitions for a run that an approval covers.
#[derive(Clone, Copy)]
pub struct ApprovedDefinitions<'a> {
    pub definitions: &'a [FollowedDefinition],
    /// Set for a rollback, which never waits for an approval. It uses the current text of any other definition.
    pub allows_others: bool,
}

/// Why the run cannot be created yet.
pub enum CopyBlocked {
    /// The message names the cause and the fix.
    Failed(String),
    /// The worker's answer that it lacks the run's namespace.
    NoNamespace(ApiError),
    /// The run uses these followed definitions, and its approval does not cover them.
    Unapproved(Vec<DefinitionName>),
}

impl FollowerManager {
    /// Copies the followers of `manifest`, which is the PipelineRun `run`. Rewrites its references to `approved`
    /// definitions so that they name the copies.
    pub async fn copy_to_worker(
        &self,
        worker: &Client,
        (run, identity): (&Key, &RunIdentity),
        manifest: &mut Value,
        approved: Option<ApprovedDefinitions<'_>>,
    ) -> Result<CopyReport, CopyBlocked> {
        let (location, mut report) = (WorkerNamespace::new(&identity.cluster, &run.namespace), CopyReport::default());
        let blocked = |error: CopyError| match error {
            CopyError::CannotWrite(_, error) if error.missing() == Some("namespaces") => {
                CopyBlocked::NoNamespace(error)
            }
            other => CopyBlocked::Failed(other.explain(&location)),
        };
        let copies =
            use_approved_copies(manifest, &run.namespace, approved.map_or(&[], |approved| approved.definitions));
        let ApprovedCopies { objects: copies, others } = copies.map_err(|_| blocked(CopyError::DamagedApproval))?;
        let hints: Vec<_> = others.iter().map(|reference| self.names.hint(&run.namespace, reference)).collect();
        if copies.is_empty() && !hints.contains(&LabelHint::Possible) {
            let forbidden = others.into_iter().zip(hints).filter(|(_, hint)| *hint == LabelHint::Forbidden);
            return Ok(CopyReport { forbidden: forbidden.map(|(reference, _)| reference).collect(), ..report });
        }
        // Read the originals under the lock, so that an older version never overwrites a newer copy.
        let _lock = self.lock(&location).await;
        let mut originals = self.read_originals(&run.namespace, others, &mut report).await.map_err(blocked)?;
        let unapproved: Vec<_> = originals.keys().filter_map(Reference::definition).collect();
        if approved.is_some_and(|approved| !approved.allows_others) && !unapproved.is_empty() {
            return Err(CopyBlocked::Unapproved(unapproved));
        }
        originals.extend(copies);
        report.has_followers = !originals.is_empty();
        let mut writer = CopyWriter { followers: self, worker, location: &location, recorded_kinds: BTreeSet::new() };
        for (follower, original) in &originals {
            let desired = DesiredCopy { kind: follower.kind, original, run: &run.name, identity };
            if writer.write(follower, &desired).await.map_err(blocked)? == CopyStep::NotOurs {
                report.not_ours.push(follower.clone());
            }
        }
        Ok(report)
    }

    /// Reads every reference from the API server, because the name cache may be a moment behind. The server filters by
    /// the follow label, so it never even sends an unlabelled object.
    async fn read_originals(
        &self,
        namespace: &str,
        mut unread: BTreeSet<Reference>,
        report: &mut CopyReport,
    ) -> Result<Originals, CopyError> {
        let (mut originals, mut read, mut bytes) = (Originals::new(), BTreeSet::new(), 0);
        while let Some(reference) = unread.pop_last() {
            read.insert(reference.clone());
            let (kind, objects) = (reference.kind, self.hub.collection_at(reference.kind.path(namespace)));
            match self.with_hub_permit(namespace, find(&objects, follower_selector().named(&reference.name))).await {
                Ok(None) => {}
                Ok(Some(original)) => {
                    if original.data.get("type").is_some_and(|kind| kind == "kubernetes.io/service-account-token") {
                        return Err(CopyError::ServiceAccountToken(reference));
                    }
                    bytes += serde_json::to_vec(&original).map_or(0, |json| json.len());
                    unread.extend(references::of(&original.data).difference(&read).cloned());
                    originals.insert(reference, original);
                }
                Err(error) => match LabelHint::from_list_error(kind, &error) {
                    LabelHint::Absent => {}
                    LabelHint::Forbidden => report.forbidden.push(reference),
                    LabelHint::Possible => return Err(CopyError::Unreadable(reference, error)),
                },
            }
            if originals.len() > MAX_FOLLOWERS || read.len() + unread.len() > MAX_REFERENCES {
                return Err(CopyError::TooMany);
            } else if bytes > MAX_BYTES {
                return Err(CopyError::TooLarge);
            }
        }
        Ok(originals)
    }

    /// Records the report as Events on the run's owner and, if that is a group, on its leader too.
    pub async fn record_events(&self, namespace: &str, identity: &RunIdentity, report: CopyReport) {
        let events = self.events_for(&WorkerNamespace::new(&identity.cluster, namespace), report);
        let mut next = (!events.is_empty()).then(|| (identity.owner_kind, Key::new(namespace, &identity.owner)));
        while let Some((kind, key)) = next.take() {
            let owner = self.read_owner(kind, &key).await;
            log_failure(&owner, "find whom to tell of followers", &key);
            let Ok(Some(owner)) = owner else { return };
            events.iter().for_each(|event| self.recorder.record(owner.object_ref(), event.clone()));
            let leader = owner.release().filter(|_| kind == OwnerKind::Group);
            next = leader.map(|leader| (OwnerKind::Release, key.sibling(leader)));
        }
    }

    fn events_for(
        &self,
        location: &WorkerNamespace,
        CopyReport { has_followers, not_ours, mut forbidden }: CopyReport,
    ) -> Vec<EventContent> {
        // Most teams that keep their Secrets on the workers mean to, and an Event for each run would be noise.
        forbidden.retain(|reference| {
            has_followers || self.names.should_report_forbidden(&location.namespace, reference.kind)
        });
        let list = |references: &[Reference]| references.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let exists_message = format!(
            "{location} has objects that this hub did not create, and the run uses them as they are; delete them \
             there to get copies: {}",
            list(&not_ours)
        );
        let unreadable_message = format!(
            "the hub may not look for the label {} here, so these must be on the worker already; to have them \
             copied, let it list and watch them (for Secrets, add {} to the chart's secretNamespaces): {}",
            labels::FOLLOW,
            location.namespace,
            list(&forbidden)
        );
        let events = [
            (!not_ours.is_empty()).then(|| EventContent::new(EventType::Warning, "FollowerExists", &exists_message)),
            (!forbidden.is_empty())
                .then(|| EventContent::new(EventType::Normal, "FollowerUnreadable", &unreadable_message)),
        ];
        events.into_iter().flatten().collect()
    }
}

/// Writes one run's copies to one location.
struct CopyWriter<'a> {
    followers: &'a FollowerManager,
    worker: &'a Client,
    location: &'a WorkerNamespace,
    /// The kinds that this writer has recorded in the locations ConfigMap.
    recorded_kinds: BTreeSet<FollowerKind>,
}

impl CopyWriter<'_> {
    /// Returns [`CopyStep::Done`] or [`CopyStep::NotOurs`].
    async fn write(&mut self, follower: &Reference, desired: &DesiredCopy<'_>) -> Result<CopyStep, CopyError> {
        let objects = self.worker.collection_at(follower.kind.path(&self.location.namespace));
        for _ in 0..MAX_READS_PER_COPY {
            // Read with a list, so that nothing is copied to where a sweep would not be allowed to list it.
            let existing = find(&objects, Selector::name(&follower.name)).await;
            let existing = existing.map_err(|error| CopyError::CannotList(follower.clone(), error))?;
            let written = match (desired.next_step(existing.as_ref()), existing) {
                (step @ (CopyStep::Done | CopyStep::NotOurs), _) => return Ok(step),
                (CopyStep::Wait(cause), _) => return Err(CopyError::MustWait(follower.clone(), cause)),
                (CopyStep::Create(copy), _) => {
                    self.record_location(follower.kind).await?;
                    objects.create::<PartialObjectMeta>(&copy).await.map(|_| true)
                }
                (CopyStep::Replace(copy), _) => {
                    self.record_location(follower.kind).await?;
                    objects.replace(&copy).await.map(|_| true)
                }
                (CopyStep::Delete, Some(existing)) => objects.delete(&existing).await.map(|()| false),
                (CopyStep::Delete, None) => Ok(false),
            };
            match written {
                Ok(true) => return Ok(CopyStep::Done),
                Err(error) if !error.is_conflict() => return Err(CopyError::CannotWrite(follower.clone(), error)),
                _ => {}
            }
        }
        let contested = ApiError::Unanswered("something else keeps changing it there".to_owned());
        Err(CopyError::CannotWrite(follower.clone(), contested))
    }

    async fn record_location(&mut self, kind: FollowerKind) -> Result<(), CopyError> {
        if self.recorded_kinds.insert(kind) {
            let request = self.followers.locations.record(self.location, kind);
            self.followers
                .with_hub_permit(&self.location.namespace, request)
                .await
                .map_err(CopyError::CannotRecordLocation)?;
        }
        Ok(())
    }
}

/// The one object that `selector` names.
async fn find(objects: &Collection, selector: Selector) -> Result<Option<DynamicObject>, ApiError> {
    let page = objects.page(&selector, None).await?;
    // The parser's own message may quote the text.
    let unreadable = |_| ApiError::Unanswered("the reply is no Kubernetes object".to_owned());
    page.items.first().map(|item| serde_json::from_str(item.get()).map_err(unreadable)).transpose()
}
