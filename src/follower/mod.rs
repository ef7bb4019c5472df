//! Followers: the objects that a run needs, copied to its worker for as long as it needs them.
//!
//! Start at [`supply`], which runs before each create. It finds the run's [`references`], asks the
//! [`catalogue`] whether any may be labelled, notes the place in the [`register`], and writes each
//! [`copy`]. The [`Sweeper`] decides when a registered place gets a [`sweep`].
//!
//! An approval stores the [`definitions`] that it covers, and its runs use [`approved`] copies of them.
//!
//! A copy names the attempts that hold it, and every write to it is a compare-and-swap. An attempt
//! is let go only on a fact that cannot be undone. So not even two leaders at once remove a copy
//! from under a run, and no clock is involved.

mod approved;
mod catalogue;
mod copy;
mod definitions;
mod hindrance;
mod kind;
mod references;
mod register;
mod supply;
mod sweep;
mod sweeper;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::catalogue::Catalogue;
pub use self::definitions::{Definitions, Original, Unknown, definitions_in};
pub use self::register::NAME as REGISTER;
use self::register::Register;
pub use self::supply::{Approved, Unsupplied};
pub use self::sweep::SweepExecutor;
pub use self::sweeper::{Input, Sweeper};
use crate::api::{Owner, OwnerKind, ReleaseEvent, ReleaseGroup};
use crate::runtime::client::{ApiError, Client};
use crate::runtime::events::Recorder;
use crate::runtime::object::Names;
use crate::runtime::object_watch::Watcher;
use crate::runtime::turns::Turns;

/// Requests to the hub cluster under way for one namespace, so that a tenant's many followers leave
/// room for the others'.
const HUB_REQUESTS_PER_NAMESPACE: usize = 2;

/// One namespace of one worker.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Place {
    cluster: String,
    namespace: String,
}

impl Place {
    fn new(cluster: &str, namespace: &str) -> Self {
        Self { cluster: cluster.to_owned(), namespace: namespace.to_owned() }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "namespace {} on {}", self.namespace, self.cluster)
    }
}

/// What copying and removing share.
pub struct Followers {
    hub_id: String,
    hub: Client,
    catalogue: Catalogue,
    register: Register,
    recorder: Recorder,
    places: Mutex<Turns>,
    tenants: Mutex<Turns>,
}

impl Followers {
    /// `home` is the hub's namespace. `watcher` must have another client than `hub`, so that its
    /// lists hold up no copy.
    pub fn new(hub_id: String, home: &str, hub: Client, watcher: Watcher, recorder: Recorder) -> Arc<Self> {
        Arc::new(Self {
            hub_id,
            catalogue: Catalogue::new(watcher),
            register: Register::new(&hub, home),
            hub,
            recorder,
            places: Mutex::new(Turns::new(1)),
            tenants: Mutex::new(Turns::new(HUB_REQUESTS_PER_NAMESPACE)),
        })
    }

    /// Until this is dropped, nothing else in this process copies to the place or removes from it.
    async fn enter(&self, place: &Place) -> Option<OwnedSemaphorePermit> {
        let queue = self.places.lock().of(&place.to_string());
        queue.acquire_owned().await.ok()
    }

    /// Makes a request to the hub cluster, in the namespace's turn.
    async fn for_tenant<T>(&self, namespace: &str, request: impl Future<Output = T>) -> T {
        let queue: Arc<Semaphore> = self.tenants.lock().of(namespace);
        let _turn = queue.acquire().await;
        request.await
    }

    /// A live read.
    async fn owner(&self, kind: OwnerKind, Names { namespace, name }: &Names) -> Result<Option<Owner>, ApiError> {
        let read = async {
            Ok(match kind {
                OwnerKind::Release => self.hub.objects::<ReleaseEvent>(namespace).get(name).await?.map(Owner::Release),
                OwnerKind::Group => self.hub.objects::<ReleaseGroup>(namespace).get(name).await?.map(Owner::Group),
            })
        };
        self.for_tenant(namespace, read).await
    }
}
