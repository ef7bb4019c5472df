//! Bringing a run's followers to its worker, before the run is created.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::DynamicObject;
use kube::core::PartialObjectMeta;
use serde_json::Value;

use super::approved::{Copies, use_copies};
use super::catalogue::{Hint, labelled};
use super::copy::{Step, Wanted};
use super::hindrance::Hindrance;
use super::kind::{Kind, Reference};
use super::{Followers, Place, references};
use crate::api::{DefinitionName, FollowedDefinition, OwnerKind, labels};
use crate::runtime::client::{ApiError, Client, Collection, Selector, log_failure};
use crate::runtime::events::{Notice, Severity};
use crate::runtime::object::Key;
use crate::tekton::Stamp;

/// For one run. Each follower costs three requests, and all are in memory at once.
pub const MAX_FOLLOWERS: usize = 100;
pub const MAX_REFERENCES: usize = 500;
pub const MAX_BYTES: usize = 8 << 20;

/// Reads of one copy in one try. Only another writer, or a change of type, calls for a second.
const ROUNDS: usize = 3;

/// What the release should be told once its run exists. Said sooner, it would be said at every try.
#[derive(Default)]
pub struct Remarks {
    has_followers: bool,
    /// The worker has these, and they are not this hub's.
    left: Vec<Reference>,
    /// The hub may not look whether these are labelled.
    forbidden: Vec<Reference>,
}

type Originals = BTreeMap<Reference, DynamicObject>;

/// For a run that an approval covers.
#[derive(Clone, Copy)]
pub struct Approved<'a> {
    pub definitions: &'a [FollowedDefinition],
    /// A rollback is never held up for an approval, and takes any other definition as it is now.
    pub allows_others: bool,
}

pub enum Unsupplied {
    /// What holds the run up, and how to mend that.
    Hindered(String),
    /// The run uses these followed definitions, and its approval does not cover them.
    Unapproved(Vec<DefinitionName>),
}

impl Followers {
    /// `manifest` is the PipelineRun `run`. Its references to `approved` definitions are changed to name their copies.
    pub async fn supply(
        &self,
        worker: &Client,
        (run, stamp): (&Key, &Stamp),
        manifest: &mut Value,
        approved: Option<Approved<'_>>,
    ) -> Result<Remarks, Unsupplied> {
        let (place, mut remarks) = (Place::new(&stamp.cluster, &run.namespace), Remarks::default());
        let hindered = |hindrance: Hindrance| Unsupplied::Hindered(hindrance.explain(&place));
        let copies = use_copies(manifest, &run.namespace, approved.map_or(&[], |approved| approved.definitions));
        let Copies { objects: copies, others } = copies.map_err(|_| hindered(Hindrance::Damaged))?;
        let hints: Vec<_> = others.iter().map(|reference| self.catalogue.hint(&run.namespace, reference)).collect();
        if copies.is_empty() && !hints.contains(&Hint::Possible) {
            let forbidden = others.into_iter().zip(hints).filter(|(_, hint)| *hint == Hint::Forbidden);
            return Ok(Remarks { forbidden: forbidden.map(|(reference, _)| reference).collect(), ..remarks });
        }
        // The originals are read inside, so that an older reading never replaces a newer one.
        let _inside = self.enter(&place).await;
        let mut originals = self.gather(&run.namespace, others, &mut remarks).await.map_err(hindered)?;
        let unapproved: Vec<_> = originals.keys().filter_map(Reference::definition).collect();
        if approved.is_some_and(|approved| !approved.allows_others) && !unapproved.is_empty() {
            return Err(Unsupplied::Unapproved(unapproved));
        }
        originals.extend(copies);
        remarks.has_followers = !originals.is_empty();
        let mut delivery = Delivery { followers: self, worker, place: &place, noted: BTreeSet::new() };
        for (follower, original) in &originals {
            let wanted = Wanted { kind: follower.kind, original, run: &run.name, stamp };
            if delivery.bring(follower, &wanted).await.map_err(hindered)? == Step::Leave {
                remarks.left.push(follower.clone());
            }
        }
        Ok(remarks)
    }

    /// Reads every reference live, since the catalogue may be a moment behind. The server applies
    /// the label, so an object without it is never even sent.
    async fn gather(
        &self,
        namespace: &str,
        mut unread: BTreeSet<Reference>,
        remarks: &mut Remarks,
    ) -> Result<Originals, Hindrance> {
        let (mut originals, mut read, mut bytes) = (Originals::new(), BTreeSet::new(), 0);
        while let Some(reference) = unread.pop_last() {
            read.insert(reference.clone());
            let (kind, objects) = (reference.kind, self.hub.at(reference.kind.path(namespace)));
            match self.for_tenant(namespace, find(&objects, labelled().named(&reference.name))).await {
                Ok(None) => {}
                Ok(Some(original)) => {
                    if original.data.get("type").is_some_and(|kind| kind == "kubernetes.io/service-account-token") {
                        return Err(Hindrance::Token(reference));
                    }
                    bytes += serde_json::to_vec(&original).map_or(0, |json| json.len());
                    unread.extend(references::of(&original.data).difference(&read).cloned());
                    originals.insert(reference, original);
                }
                Err(error) => match Hint::of(kind, &error) {
                    Hint::Absent => {}
                    Hint::Forbidden => remarks.forbidden.push(reference),
                    Hint::Possible => return Err(Hindrance::Unreadable(reference, error)),
                },
            }
            if originals.len() > MAX_FOLLOWERS || read.len() + unread.len() > MAX_REFERENCES {
                return Err(Hindrance::TooMany);
            } else if bytes > MAX_BYTES {
                return Err(Hindrance::TooLarge);
            }
        }
        Ok(originals)
    }

    /// Records the remarks on the run's owner and, for a group, on its leader too.
    pub async fn tell(&self, namespace: &str, stamp: &Stamp, remarks: Remarks) {
        let notices = self.notices(&Place::new(&stamp.cluster, namespace), remarks);
        let mut next = (!notices.is_empty()).then(|| (stamp.owner_kind, Key::new(namespace, &stamp.owner)));
        while let Some((kind, key)) = next.take() {
            let owner = self.owner(kind, &key).await;
            log_failure(&owner, "find whom to tell of followers", &key);
            let Ok(Some(owner)) = owner else { return };
            notices.iter().for_each(|notice| self.recorder.record(owner.object_ref(), notice.clone()));
            let leader = owner.release().filter(|_| kind == OwnerKind::Group);
            next = leader.map(|leader| (OwnerKind::Release, key.sibling(leader)));
        }
    }

    fn notices(&self, place: &Place, Remarks { has_followers, left, mut forbidden }: Remarks) -> Vec<Notice> {
        // Most who keep their Secrets on the workers want it so, and an Event for each run would nag.
        forbidden.retain(|reference| has_followers || self.catalogue.mention(&place.namespace, reference.kind));
        let list = |references: &[Reference]| references.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let in_the_way = format!(
            "{place} has objects that this hub did not create, and the run uses them as they are; delete them \
             there to get copies: {}",
            list(&left)
        );
        let unseen = format!(
            "the hub may not look for the label {} here, so these must be on the worker already; to have them \
             copied, let it list and watch them (for Secrets, add {} to the chart's secretNamespaces): {}",
            labels::FOLLOW,
            place.namespace,
            list(&forbidden)
        );
        let notices = [
            (!left.is_empty()).then(|| Notice::new(Severity::Warning, "FollowerExists", &in_the_way)),
            (!forbidden.is_empty()).then(|| Notice::new(Severity::Normal, "FollowerUnreadable", &unseen)),
        ];
        notices.into_iter().flatten().collect()
    }
}

/// One run's writes to one place.
struct Delivery<'a> {
    followers: &'a Followers,
    worker: &'a Client,
    place: &'a Place,
    /// The kinds that this try has noted in the register.
    noted: BTreeSet<Kind>,
}

impl Delivery<'_> {
    /// Returns [`Step::Done`] or [`Step::Leave`].
    async fn bring(&mut self, follower: &Reference, wanted: &Wanted<'_>) -> Result<Step, Hindrance> {
        let objects = self.worker.at(follower.kind.path(&self.place.namespace));
        for _ in 0..ROUNDS {
            // A list, so that nothing is copied to where a sweep would not be allowed to look.
            let there = find(&objects, Selector::name(&follower.name)).await;
            let there = there.map_err(|error| Hindrance::CannotLook(follower.clone(), error))?;
            let written = match (wanted.step(there.as_ref()), there) {
                (step @ (Step::Done | Step::Leave), _) => return Ok(step),
                (Step::Wait(obstacle), _) => return Err(Hindrance::Obstructed(follower.clone(), obstacle)),
                (Step::Create(copy), _) => {
                    self.note(follower.kind).await?;
                    objects.create::<PartialObjectMeta>(&copy).await.map(|_| true)
                }
                (Step::Replace(copy), _) => {
                    self.note(follower.kind).await?;
                    objects.replace(&copy).await.map(|_| true)
                }
                (Step::Delete, Some(there)) => objects.delete(&there).await.map(|()| false),
                (Step::Delete, None) => Ok(false),
            };
            match written {
                Ok(true) => return Ok(Step::Done),
                Err(error) if !error.is_conflict() => return Err(Hindrance::CannotWrite(follower.clone(), error)),
                _ => {}
            }
        }
        let contested = ApiError::Unanswered("something else keeps changing it there".to_owned());
        Err(Hindrance::CannotWrite(follower.clone(), contested))
    }

    async fn note(&mut self, kind: Kind) -> Result<(), Hindrance> {
        if self.noted.insert(kind) {
            let noting = self.followers.register.note(self.place, kind);
            self.followers.for_tenant(&self.place.namespace, noting).await.map_err(Hindrance::Unregistered)?;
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
