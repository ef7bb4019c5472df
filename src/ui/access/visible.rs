//! The cached objects that one person may see, at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Resource, ResourceExt};

use crate::api::{DeploymentRecord, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, WorkerCluster};
use crate::release::CalendarRef;
use crate::release::overview::DeploymentHistory;
use crate::release::versions::{KnownName, NameHistory, histories, release_name};
use crate::runtime::object::Key;
use crate::ui::board::Board;
use crate::ui::hub_silence::silent_since;
use crate::ui::retired::{OlderReleases, RetiredEntry};

#[derive(Default)]
pub struct Visible {
    pub releases: Vec<Arc<ReleaseEvent>>,
    /// The rest of the releases, by namespace and release name.
    pub older: BTreeMap<Key, Arc<OlderReleases>>,
    pub records: Vec<Arc<DeploymentRecord>>,
    pub calendars: BTreeMap<Key, Arc<ReleaseCalendar>>,
    /// `None` if the person may not list them, or they have not been read.
    pub workers: Option<Vec<Arc<WorkerCluster>>>,
    pub freezes: Vec<Arc<ReleaseFreeze>>,
    /// The namespaces of the releases and calendars above, as far as they can be read. They are never shown.
    pub namespaces: BTreeMap<String, Arc<Namespace>>,
    /// Whether the releases have been listed.
    pub is_loaded: bool,
    /// Why all this may be out of date.
    pub outage: Option<String>,
    pub hub_silent_since: Option<Timestamp>,
}

/// What a person may read, of what the board has.
#[derive(Default)]
pub struct Readable {
    /// For each kind, the namespaces in which they may list it.
    pub releases: BTreeSet<String>,
    pub records: BTreeSet<String>,
    pub calendars: BTreeSet<String>,
    /// The shared calendars that they may get by name.
    pub shared_calendars: BTreeSet<Key>,
    pub workers: bool,
    pub freezes: bool,
}

impl Readable {
    pub fn everything_on(board: &Board) -> Self {
        let calendars = || board.calendars.values().flat_map(|cache| cache.objects());
        let shared = calendars().filter(|it| it.is_shared());
        Self {
            releases: namespaces_of(board.releases.objects().chain(board.retired.recent.values()))
                .into_iter()
                .chain(board.retired.older.keys().map(|name| name.namespace.clone()))
                .collect(),
            records: namespaces_of(board.records.objects()),
            calendars: namespaces_of(calendars()),
            shared_calendars: shared.map(|it| Key::new(namespace_of(it), &it.name_any())).collect(),
            workers: true,
            freezes: true,
        }
    }
}

impl Visible {
    pub(super) fn of(board: &Board, readable: &Readable, now: Timestamp) -> Self {
        let calendars = board.calendars.values().flat_map(|cache| cache.objects());
        let calendars = calendars.map(|it| (Key::new(namespace_of(it), &it.name_any()), it.clone()));
        let may_read =
            |key: &Key| readable.calendars.contains(&key.namespace) || readable.shared_calendars.contains(key);
        let namespace = |name: &String| Some((name.clone(), board.namespaces.get(&Key::cluster_scoped(name))?.clone()));
        let recent = board.retired.recent.iter().filter(|(key, _)| board.releases.get(key).is_none()).map(|it| it.1);
        let older = board.retired.older.iter().filter(|(name, _)| readable.releases.contains(&name.namespace));
        Self {
            releases: those_in(&readable.releases, board.releases.objects().chain(recent)),
            older: older.map(|(name, releases)| (name.clone(), releases.clone())).collect(),
            records: those_in(&readable.records, board.records.objects()),
            calendars: calendars.filter(|(key, _)| may_read(key)).collect(),
            workers: (readable.workers && board.workers.is_synced())
                .then(|| board.workers.objects().cloned().collect()),
            freezes: board.freezes.objects().filter(|_| readable.freezes).cloned().collect(),
            namespaces: readable.releases.union(&readable.calendars).filter_map(namespace).collect(),
            is_loaded: board.releases.is_synced(),
            outage: board.outage().map(ToString::to_string),
            hub_silent_since: silent_since(board.lease, board.expected_heartbeat(), now),
        }
    }

    pub fn release(&self, key: &Key) -> Option<&Arc<ReleaseEvent>> {
        self.releases
            .iter()
            .find(|it| namespace_of(it) == key.namespace && it.metadata.name.as_ref() == Some(&key.name))
    }

    /// The releases of this name and calendar that the board does not keep whole.
    pub fn older_releases_of<'a>(&'a self, history: &'a NameHistory) -> impl Iterator<Item = &'a Arc<RetiredEntry>> {
        let of_name = self.older.get(&Key::new(&history.calendar.namespace, &history.name));
        of_name.into_iter().flat_map(|all| all.values()).filter(|it| it.calendar == history.calendar.key)
    }

    pub fn calendar_of(&self, release: &ReleaseEvent) -> Option<&ReleaseCalendar> {
        let used = CalendarRef::of(release);
        self.calendars.get(&used.key).map(|calendar| &**calendar).filter(|calendar| used.may_use(calendar))
    }

    /// What a rollback of the release could go back to.
    pub fn deployment_history(&self, release: &ReleaseEvent) -> DeploymentHistory {
        let (mut history, key) = (DeploymentHistory::default(), DeploymentHistory::record_key(release));
        history.record =
            self.records.iter().find(|it| namespace_of(it) == key.namespace && it.name_any() == key.name).cloned();
        history.is_complete = history.record.is_some();
        history.with_releases(release, self.releases.iter())
    }

    pub fn histories(&self) -> Vec<NameHistory> {
        histories(self.records.clone(), self.releases.clone()).into_iter().filter(|it| !it.is_empty()).collect()
    }

    pub fn with_statuses(&self, histories: impl IntoIterator<Item = NameHistory>) -> Vec<KnownName> {
        let registered = self.workers.as_ref().map(|all| Arc::new(all.iter().map(|it| it.name_any()).collect()));
        let complete = |history: NameHistory| {
            let calendar = self.calendars.get(&history.calendar.key);
            KnownName::new(history, calendar, registered.clone())
        };
        histories.into_iter().map(complete).collect()
    }

    /// Drops the releases and records of all other names, so that a change to those does not refresh the page.
    pub fn keep_name(&mut self, namespace: &str, name: &str) {
        self.releases.retain(|it| namespace_of(it) == namespace && release_name(it) == name);
        self.older.retain(|key, _| key.namespace == namespace && key.name == name);
        self.records.retain(|it| namespace_of(it) == namespace && it.spec.release_name == name);
    }

    pub fn drop_releases(&mut self) {
        (self.releases, self.older, self.records) = Default::default();
    }

    pub fn keep_name_of(&mut self, release: &Key) {
        match self.release(release).map(|it| release_name(it)) {
            Some(name) => self.keep_name(&release.namespace, &name),
            None => self.drop_releases(),
        }
    }

    /// Every replica hashes the same, and nothing that the person may not see changes the hash.
    pub fn hash_versions(&self, hasher: &mut impl Hasher) {
        let releases = self.releases.iter().map(|it| it.meta()).chain(self.records.iter().map(|it| it.meta()));
        let fleet = self.workers.iter().flatten().map(|it| it.meta()).chain(self.freezes.iter().map(|it| it.meta()));
        for metadata in releases.chain(self.calendars.values().map(|it| it.meta())).chain(fleet) {
            metadata.resource_version.hash(hasher);
        }
        self.older.values().for_each(|releases| releases.len().hash(hasher));
        (self.is_loaded, self.outage.is_some(), self.hub_silent_since.is_some()).hash(hasher);
    }
}

fn namespace_of<K: Resource>(object: &Arc<K>) -> &str {
    object.meta().namespace.as_deref().unwrap_or_default()
}

/// A cache gives its objects by namespace, so repeats are next to each other.
fn namespaces_of<'a, K: Resource + 'a>(objects: impl Iterator<Item = &'a Arc<K>>) -> BTreeSet<String> {
    let mut names = Vec::from_iter(objects.map(namespace_of));
    names.dedup();
    names.into_iter().map(str::to_owned).collect()
}

fn those_in<'a, K: Resource + 'a>(
    namespaces: &BTreeSet<String>,
    objects: impl Iterator<Item = &'a Arc<K>>,
) -> Vec<Arc<K>> {
    objects.filter(|object| namespaces.contains(namespace_of(object))).cloned().collect()
}
