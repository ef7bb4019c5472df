//! Starting the watches on the management cluster, and reporting their health.

use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, join_all};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Resource;
use prometheus::IntGaugeVec;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::context::Context;
use super::error::Error;
use crate::api::ReleaseEvent;
use crate::release::{self, Watched};
use crate::retired::Outline;
use crate::runtime::client::{Client, Selector};
use crate::runtime::failing_watches::FailingWatches;
use crate::runtime::feed::Feed;
use crate::runtime::lease;
use crate::runtime::object::Object;
use crate::runtime::object_watch::Watcher;
use crate::runtime::standby::{Leadership, Seen, StandbyWatch};
use crate::runtime::watch::{Change, Watch};
use crate::runtime::watch_health::WatchHealth;

/// How long after the other watches the one of retired releases starts. Its list is long, and would slow the first stages.
const RETIRED_DELAY: Duration = Duration::from_millis(500);

/// Dropping this ends the watches.
pub struct Watches {
    watcher: Watcher,
    leadership: Leadership,
    tasks: Vec<AbortOnDropHandle<()>>,
    /// For each watch that readiness waits for, a token that is cancelled when its first current list arrives.
    listed: Vec<CancellationToken>,
    failing: FailingWatches,
    gauge: IntGaugeVec,
    /// The release controller's inbox. `None` in a shard, which runs no releases.
    releases: Option<mpsc::Sender<release::Input>>,
}

/// A watch that has yet to start, whose objects are decoded as `T`.
pub struct Planned<T> {
    watch: Watch,
    resource: String,
    feed: Feed<Change<T>>,
    standby_feed: Feed<Seen<T>>,
    watched: Option<Watched>,
    is_kept_on_a_standby: bool,
    after: BoxFuture<'static, ()>,
}

impl<K: Object + Resource<DynamicType = ()>> Planned<K> {
    /// `feed` gets nothing until the replica leads.
    pub fn new(watcher: &Watcher, namespace: &str, selector: Selector, feed: Feed<Change<K>>) -> Self {
        Self::of::<K>(watcher, namespace, selector, feed)
    }
}

impl<T: Object> Planned<T> {
    fn of<K: Resource<DynamicType = ()>>(
        watcher: &Watcher,
        namespace: &str,
        selector: Selector,
        feed: Feed<Change<T>>,
    ) -> Self {
        let (watch, resource) = (watcher.watch::<K>(namespace, selector), K::plural(&()).into_owned());
        Self {
            watch,
            resource,
            feed,
            standby_feed: Feed::new(),
            watched: None,
            is_kept_on_a_standby: false,
            after: async {}.boxed(),
        }
    }

    /// Gates depend on this watch: no stage starts while it is not working.
    pub fn for_gates(self, watched: Watched) -> Self {
        Self { watched: Some(watched), ..self }
    }

    pub fn listing_with(self, client: &Client) -> Self {
        Self { watch: self.watch.listing_with(client), ..self }
    }

    /// See [`StandbyWatch::keeping_its_objects`].
    pub fn kept_on_a_standby(self) -> Self {
        Self { is_kept_on_a_standby: true, ..self }
    }

    /// `standby_feed` gets every change, even on a standby.
    pub fn with_standby_feed(self, standby_feed: Feed<Seen<T>>) -> Self {
        Self { standby_feed, ..self }
    }

    pub fn after(self, work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { after: work.boxed(), ..self }
    }
}

impl Watches {
    pub fn new(hub: &Context, releases: &mpsc::Sender<release::Input>) -> Result<Self, Error> {
        let shard = hub.config.shard.as_ref().map(|key| key.0.as_str());
        let mut watches = Self {
            watcher: hub.watcher()?,
            leadership: hub.leadership.clone(),
            tasks: Vec::new(),
            listed: Vec::new(),
            failing: hub.failing_watches.clone(),
            gauge: hub.metrics.hub_watch_failing.clone(),
            releases: shard.is_none().then(|| releases.clone()),
        };
        let leases = hub.client()?.objects::<Lease>(&hub.config.namespace.0);
        watches
            .spawn_once_leading("the other watches", hub.failing_watches.clone().publish(leases, lease::name(shard)));
        Ok(watches)
    }

    /// `task` must never end.
    pub fn spawn<T>(&mut self, name: &str, task: impl Future<Output = T> + Send + 'static) {
        self.tasks.push(self.watcher.supervisor.spawn(name.to_owned(), task));
    }

    pub fn spawn_once_leading<T>(&mut self, name: &str, task: impl Future<Output = T> + Send + 'static) {
        let leadership = self.leadership.clone();
        self.spawn(name, async move {
            leadership.until_begun().await;
            task.await
        });
    }

    pub fn add<T: Object>(&mut self, planned: Planned<T>) {
        let listed = self.start(planned);
        self.listed.push(listed);
    }

    /// Readiness does not wait for this watch.
    pub fn add_unawaited<T: Object>(&mut self, planned: Planned<T>) {
        self.start(planned);
    }

    /// Waits until the watches that were added so far have listed. It does not wait on a standby, where their lists come
    /// only once it leads.
    pub fn after_the_others(&self) -> impl Future<Output = ()> + use<> {
        OptionFuture::from(self.leadership.has_begun().then(|| self.until_listed())).map(drop)
    }

    /// Readiness does not wait for this watch. Call this last.
    pub fn add_retired(&mut self, selector: Selector, feed: Feed<Change<Outline>>) {
        let delay = self.after_the_others().then(|()| tokio::time::sleep(RETIRED_DELAY));
        self.add_unawaited(
            Planned::of::<ReleaseEvent>(&self.watcher, "", selector, feed).kept_on_a_standby().after(delay),
        );
    }

    /// Returns a token that is cancelled when the watch's first current list arrives.
    fn start<T: Object>(&mut self, planned: Planned<T>) -> CancellationToken {
        let Planned { watch, resource, feed, standby_feed, watched, is_kept_on_a_standby, after } = planned;
        let (name, failing, gauge) = ((resource.clone(), self.tasks.len()), self.failing.clone(), self.gauge.clone());
        let listeners: Feed<WatchHealth> =
            watched.zip(self.releases.as_ref()).map_or_else(Feed::new, |(watched, inbox)| watched.health_feed(inbox));
        let watch =
            watch.reporting_health_to(listeners.with_callback(move |it| failing.record_health(&name, it, &gauge)));
        let (watch, listed) = (StandbyWatch::new(watch, &self.leadership), CancellationToken::new());
        let watch = if is_kept_on_a_standby { watch.keeping_its_objects() } else { watch };
        let has_listed = listed.clone();
        let deliver = move |result: Result<Seen<T>, _>| {
            let to_standby = result.clone().ok().map(|seen| standby_feed.publish(seen));
            let to_leader = result.ok().and_then(Seen::current).map(|change| feed.publish(change));
            to_leader.iter().for_each(|_| has_listed.cancel());
            futures::future::join(OptionFuture::from(to_standby), OptionFuture::from(to_leader)).map(drop)
        };
        self.spawn(&resource, after.then(|()| watch.run(deliver)));
        listed
    }

    pub fn until_listed(&self) -> impl Future<Output = ()> + use<> {
        join_all(self.listed.clone().into_iter().map(CancellationToken::cancelled_owned)).map(drop)
    }
}
