//! The cached objects that the pages are rendered from, and the watches that keep them current.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Namespace;
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::hub_silence::Sign;
use super::retired::RetiredReleases;
use crate::api::names::is_safe_in_a_path;
use crate::api::{DeploymentRecord, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, WorkerCluster};
use crate::operations::lookup::StaticKind;
use crate::release::calendar_of;
use crate::retired;
use crate::runtime::cache::Cache;
use crate::runtime::client::{ApiError, Selector};
use crate::runtime::lease;
use crate::runtime::object::Object;
use crate::runtime::object_watch::Watcher;
use crate::runtime::watch::Change;

const RETRY_DELAY: Duration = Duration::from_secs(2);
/// Longer, since permissions are seldom granted while a page is open.
const FORBIDDEN_RETRY_DELAY: Duration = Duration::from_secs(30);

/// How often the board decides anew how much to keep of each retired release.
const RETIRED_LIST_INTERVAL: Duration = Duration::from_hours(24);

/// How often a board of one namespace looks which other namespaces its releases have their calendars in.
const SHARED_CALENDARS_INTERVAL: Duration = Duration::from_secs(1);
/// Each takes a watch, and a release can name any. Beyond this many, releases are drawn from their status alone.
const MAX_OTHER_NAMESPACES: usize = 16;

#[derive(Default)]
pub struct SharedBoard {
    pub board: RwLock<Board>,
    /// Marked after each change to `board`.
    pub changes: watch::Sender<()>,
}

#[derive(Default)]
pub struct Board {
    /// Those that are not retired.
    pub releases: Cache<ReleaseEvent>,
    pub retired: RetiredReleases,
    pub records: Cache<DeploymentRecord>,
    /// By the namespace that each watch is for. A board of one namespace has one for each that its releases name.
    pub calendars: BTreeMap<String, Cache<ReleaseCalendar>>,
    pub workers: Cache<WorkerCluster>,
    pub freezes: Cache<ReleaseFreeze>,
    /// For freezes that have a `namespaceSelector`.
    pub namespaces: Cache<Namespace>,
    pub lease: Sign,
    pub heartbeat: Sign,
    /// Why a watch is failing, by the plural name of its resource and by its namespace.
    watch_errors: BTreeMap<(String, String), ApiError>,
}

impl Board {
    /// Why the caches may be out of date. The pages do without any kind but releases that may not be read.
    pub fn outage(&self) -> Option<&ApiError> {
        let mut errors = self.watch_errors.iter();
        errors.find(|((resource, _), error)| error.code() != Some(403) || resource == "releaseevents").map(|it| it.1)
    }

    fn apply_to_workers(&mut self, change: Change<WorkerCluster>) {
        let deltas = self.workers.apply(change);
        let contacts = deltas.iter().filter_map(|it| it.new.as_ref()?.status.as_ref()?.last_contact.as_ref());
        self.heartbeat.observe(contacts.map(|time| time.0).max(), Timestamp::now());
    }

    /// The hub writes no heartbeat for a worker that is down.
    pub fn expected_heartbeat(&self) -> Sign {
        if self.workers.objects().any(|worker| worker.is_ready()) { self.heartbeat } else { Sign::default() }
    }

    fn apply_to_lease(&mut self, change: Change<Lease>) {
        let lease = match change {
            Change::Listed(mut leases, _) => leases.pop(),
            Change::Applied(lease) => Some(lease),
            Change::Deleted(..) => None,
        };
        self.lease.observe(lease.and_then(|it| Some(it.spec.as_ref()?.renew_time.as_ref()?.0)), Timestamp::now());
    }
}

/// An empty `namespace` stands for all. The watches end when the set is dropped.
pub fn spawn_watches(
    shared: &Arc<SharedBoard>,
    watcher: &Watcher,
    namespace: &str,
    hub_namespace: &str,
) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    let of = |namespace: &str| BoardWatch {
        shared: shared.clone(),
        watcher: watcher.clone(),
        namespace: namespace.to_owned(),
        selector: Selector::default(),
    };
    let current = BoardWatch { selector: retired::current(), ..of(namespace) };
    tasks.spawn(current.run(|board, change| drop(board.releases.apply(change))));
    tasks.spawn(BoardWatch { selector: retired::retired(), ..of(namespace) }.run_for_retired_releases());
    tasks.spawn(of(namespace).run(|board, change| drop(board.records.apply(change))));
    tasks.spawn(of(namespace).run_for_calendars());
    tasks.spawn(of("").run(Board::apply_to_workers));
    tasks.spawn(of("").run(|board, change| drop(board.freezes.apply(change))));
    tasks.spawn(of("").run(|board, change| drop(board.namespaces.apply(change))));
    tasks.spawn(
        BoardWatch { selector: Selector::name(&lease::name(None)), ..of(hub_namespace) }.run(Board::apply_to_lease),
    );
    if !namespace.is_empty() {
        tasks.spawn(of(namespace).run_for_other_calendars());
    }
    tasks
}

#[derive(Clone)]
struct BoardWatch {
    shared: Arc<SharedBoard>,
    watcher: Watcher,
    namespace: String,
    selector: Selector,
}

impl BoardWatch {
    async fn run<K: StaticKind>(self, apply: impl Fn(&mut Board, Change<K>)) {
        self.run_as::<K, K>(K::plural(&()).into_owned(), apply).await;
    }

    async fn run_for_retired_releases(self) {
        let run = || self.run_as::<ReleaseEvent, _>("retired".to_owned(), |board, change| board.retired.apply(change));
        while tokio::time::timeout(RETIRED_LIST_INTERVAL, run()).await.is_err() {}
    }

    /// After an error this lists again. A watch that only resumed would send nothing to show that it had recovered, so
    /// the error would stay on the page.
    async fn run_as<K: StaticKind, T: Object>(&self, resource: String, apply: impl Fn(&mut Board, Change<T>)) {
        let key = (resource, self.namespace.clone());
        loop {
            let mut changes = Box::pin(self.watcher.watch::<K>(&self.namespace, self.selector.clone()).into_stream());
            let error = loop {
                match changes.next().await {
                    Some(Ok(change)) => self.edit(|board| {
                        apply(board, change);
                        board.watch_errors.remove(&key);
                    }),
                    Some(Err(error)) => break error,
                    None => return,
                }
            };
            tracing::warn!(resource = key.0, %error, "cannot watch; trying again");
            let delay = if error.code() == Some(403) { FORBIDDEN_RETRY_DELAY } else { RETRY_DELAY };
            self.edit(|board| drop(board.watch_errors.insert(key.clone(), error)));
            tokio::time::sleep(delay).await;
        }
    }

    fn edit(&self, edit: impl FnOnce(&mut Board)) {
        edit(&mut self.shared.board.write());
        self.shared.changes.send_replace(());
    }

    async fn run_for_calendars(self) {
        let namespace = self.namespace.clone();
        self.run(|board, change| drop(board.calendars.entry(namespace.clone()).or_default().apply(change))).await;
    }

    /// Watches the calendars of each other namespace that this one's releases name. The role for shared calendars is
    /// granted one namespace at a time, so one watch of all would be refused.
    async fn run_for_other_calendars(self) {
        let mut watches = BTreeMap::new();
        loop {
            let named: BTreeSet<_> =
                self.shared.board.read().releases.objects().map(|it| calendar_of(it).namespace.clone()).collect();
            for namespace in named.into_iter().filter(|it| *it != self.namespace && is_safe_in_a_path(it)) {
                if watches.len() < MAX_OTHER_NAMESPACES && !watches.contains_key(&namespace) {
                    let watch = Self { namespace: namespace.clone(), ..self.clone() }.run_for_calendars();
                    watches.insert(namespace, AbortOnDropHandle::new(tokio::spawn(watch)));
                }
            }
            tokio::time::sleep(SHARED_CALENDARS_INTERVAL).await;
        }
    }
}
