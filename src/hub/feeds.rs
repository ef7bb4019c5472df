//! Which watches feed which controllers.

use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use tokio::sync::mpsc::Sender;

use super::context::Context;
use super::error::Error;
use super::first_retirement::UnlabelledReports;
use super::history_size;
use super::watches::{Planned, Watches};
use crate::api::labels;
use crate::fleet::{self, ClusterEvent};
use crate::release::{self, Watched};
use crate::runtime::client::Selector;
use crate::runtime::feed::Feed;
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Watcher;
use crate::runtime::watch::Change;
use crate::{backup, collector, follower, logs, notify, retired, schedule};

/// The sending end of each controller's inbox.
pub struct Senders {
    pub backup: Sender<backup::Input>,
    pub collector: Sender<collector::Input>,
    pub fleet: Sender<fleet::Input>,
    pub follower: Sender<follower::Input>,
    pub logs: Sender<logs::Input>,
    pub notify: Sender<notify::Input>,
    pub release: Sender<release::Input>,
    pub schedule: Sender<schedule::Input>,
}

/// The subscribers to the events of the workers' connections.
pub fn cluster_events(hub: &Context, to: &Senders) -> Feed<ClusterEvent> {
    let feed = Feed::new().to(&to.collector, collector::Input::Fleet);
    if hub.config.shard.is_some() {
        return feed;
    }
    feed.to(&to.release, release::Input::Fleet).to(&to.follower, follower::Input::Fleet)
}

/// Starts the watches on the management cluster.
pub fn start_watches(hub: &Context, to: &Senders, unlabelled: Option<UnlabelledReports>) -> Result<Watches, Error> {
    let (config, own, mut watches) = (&hub.config, &hub.config.namespace.0, Watches::new(hub, &to.release)?);
    let (watcher, for_lists) = (&hub.watcher()?, &hub.client_for_current_lists()?);
    let labelled = |label| without_restoring(Selector::labels(label));
    let (all, current) = (|| without_restoring(Selector::default()), || without_restoring(retired::current()));

    let registering = Planned::<Secret>::new(watcher, own, labelled(labels::CLUSTER), Feed::new());
    watches.add(registering.with_standby_feed(Feed::new().to(&to.fleet, fleet::Input::Secrets)));
    // Readiness does not wait for these watches, so a namespace that cannot be listed harms only its own workers.
    let discovery = fleet::watch_discovered_secrets(config, &hub.watcher()?, &hub.leadership, &to.fleet);
    watches.spawn("discovered secrets", discovery);

    let mut reports = Feed::new().to(&to.collector, collector::Input::Reports).to(&to.backup, backup::Input::Reports);
    let mut clusters = Feed::new().to(&to.collector, collector::Input::Clusters);
    let mut releases = Feed::new().to(&to.backup, backup::Input::Releases);
    let mut outlines = Feed::new().to(&to.backup, backup::Input::Retired);
    let mut groups = Feed::new().to(&to.backup, backup::Input::Groups);
    let mut calendars = Feed::new().to(&to.backup, backup::Input::Calendars);
    let mut actions = Feed::new().to(&to.backup, backup::Input::Actions);
    let mut schedules = Feed::new().to(&to.backup, backup::Input::ReleaseSchedules);
    let mut buckets = Feed::new().to(&to.backup, backup::Input::Buckets);
    let mut revisions = Feed::new().to(&to.backup, backup::Input::Revisions);
    let mut deployments = Feed::new().to(&to.backup, backup::Input::DeploymentRecords);
    // A shard runs no releases.
    if config.shard.is_none() {
        reports = reports.to(&to.release, release::Input::Reports);
        clusters = clusters.to(&to.release, release::Input::Clusters).to(&to.logs, logs::Input::Clusters);
        releases = releases.to(&to.release, release::Input::Releases).to(&to.collector, collector::Input::Releases);
        releases = releases.to(&to.schedule, schedule::Input::Releases).to(&to.fleet, fleet::Input::Releases);
        releases = releases.to(&to.notify, notify::Input::Releases).to(&to.logs, logs::Input::Releases);
        outlines = outlines.to(&to.collector, collector::Input::Retired).to(&to.release, release::Input::Retired);
        groups = groups.to(&to.release, release::Input::Groups).to(&to.collector, collector::Input::Groups);
        groups = groups.to(&to.fleet, fleet::Input::Groups).to(&to.logs, logs::Input::Groups);
        calendars = calendars.to(&to.release, release::Input::Calendars).to(&to.notify, notify::Input::Calendars);
        actions = actions.to(&to.release, release::Input::Actions);
        schedules = schedules.to(&to.schedule, schedule::Input::Schedules);
        buckets = buckets.to(&to.release, release::Input::Buckets);
        revisions = revisions.to(&to.release, release::Input::Revisions);
        deployments = deployments.to(&to.release, release::Input::DeploymentRecords);
        start_watches_for_releases(hub, to, watcher, &mut watches)?;
    }
    watches.add(Planned::new(watcher, "", current(), releases).listing_with(for_lists).for_gates(Watched::Releases));
    watches.add(Planned::new(watcher, "", current(), actions).listing_with(for_lists).for_gates(Watched::Actions));
    watches.add(Planned::new(watcher, "", all(), groups).for_gates(Watched::Groups));
    watches.add(Planned::new(watcher, "", all(), calendars).for_gates(Watched::Calendars));
    watches.add(Planned::new(watcher, own, all(), revisions).for_gates(Watched::Revisions));
    watches.add(Planned::new(watcher, "", all(), deployments).for_gates(Watched::DeploymentRecords));
    let clusters = Planned::new(watcher, "", all(), clusters).for_gates(Watched::Clusters);
    watches.add(clusters.with_standby_feed(Feed::new().to(&to.fleet, fleet::Input::Clusters)));
    watches.add(Planned::new(watcher, "", all(), schedules));
    watches.add(Planned::new(watcher, "", all(), buckets));
    watches.add(Planned::new(watcher, "", all(), Feed::new().to(&to.collector, collector::Input::Sources)));
    watches.add(Planned::new(watcher, "", all(), Feed::new().to(&to.backup, backup::Input::BackupSchedules)));
    // Helm keeps each revision of a chart, whole, in a Secret.
    let secrets = all().and_fields("type!=helm.sh/release.v1");
    watches.add(Planned::new(watcher, own, secrets, Feed::new().to(&to.backup, backup::Input::Secrets)));
    // No stage waits for reports, and their list may take the API server longest.
    let reports = Planned::new(watcher, "", current(), reports).listing_with(for_lists).kept_on_a_standby();
    match unlabelled {
        Some(unlabelled) => watches.add_unawaited(reports.after(unlabelled.label())),
        None => watches.add(reports.after(watches.after_the_others())),
    }
    watches.add_retired(without_restoring(retired::retired()), outlines);
    Ok(watches)
}

/// The watches that a shard has no use for.
fn start_watches_for_releases(
    hub: &Context,
    to: &Senders,
    watcher: &Watcher,
    watches: &mut Watches,
) -> Result<(), Error> {
    fn of_all<K: Object + Resource<DynamicType = ()>>(
        watcher: &Watcher,
        to: &Senders,
        input: fn(Change<K>) -> release::Input,
    ) -> Planned<K> {
        Planned::new(watcher, "", without_restoring(Selector::default()), Feed::new().to(&to.release, input))
    }
    watches.add(of_all(watcher, to, release::Input::Freezes).for_gates(Watched::Freezes));
    watches.add(of_all(watcher, to, release::Input::Namespaces).for_gates(Watched::Namespaces));
    watches.add(of_all(watcher, to, release::Input::Policies).for_gates(Watched::Policies));
    watches.add(of_all(watcher, to, release::Input::ClusterPolicies).for_gates(Watched::ClusterPolicies));
    watches.add(of_all(watcher, to, release::Input::Profiles).for_gates(Watched::Profiles));
    watches.add(of_all(watcher, to, release::Input::Webhooks).for_gates(Watched::Webhooks));

    let (own, of_revisions) = (&hub.config.namespace.0, without_restoring(Selector::labels(labels::REVISION)));
    let secrets = Feed::new().to(&to.release, release::Input::RevisionSecrets);
    watches.add(Planned::new(watcher, own, of_revisions, secrets).for_gates(Watched::RevisionSecrets));
    // This watch includes RunLogs with the restoring label, which would otherwise never expire.
    let run_logs = Feed::new().to(&to.logs, logs::Input::Logs).to(&to.release, release::Input::RunLogs);
    watches.add(Planned::new(watcher, "", Selector::default(), run_logs));

    let (watcher, inbox, locations) =
        (watcher.clone(), to.follower.clone(), Key::new(own, follower::LOCATIONS_CONFIG_MAP));
    watches.spawn_once_leading("the followers' locations", async move {
        watcher.watch_one(&locations, inbox, follower::Input::Locations).await
    });
    let gauge = hub.metrics.background.history_bytes.clone();
    watches.spawn_once_leading("the history's size", history_size::measure(hub.client()?, gauge));
    Ok(())
}

/// An object is invisible to the controllers while a restore is still writing it.
fn without_restoring(selector: Selector) -> Selector {
    selector.and_labels(&format!("!{}", labels::RESTORING))
}
