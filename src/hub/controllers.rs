//! Starting each controller with its executor.

use std::sync::Arc;

use futures::FutureExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::context::Context;
use super::error::Error;
use super::feeds::{self, Senders};
use super::first_retirement;
use super::other_servers::RealServers;
use crate::backup::{BackupController, BackupExecutor};
use crate::collector::{CollectorController, CollectorExecutor};
use crate::fleet::{ClusterClients, Connector, FleetController, FleetExecutor};
use crate::follower::{FollowerController, FollowerExecutor, FollowerManager};
use crate::logs::{RunLogController, RunLogExecutor};
use crate::notify::{NotifyController, NotifyExecutor};
use crate::placement::WebhookClients;
use crate::release::{ReleaseController, ReleaseExecutor};
use crate::runtime::burst::BurstSignal;
use crate::runtime::controller::{inbox, run_controller};
use crate::runtime::events::Recorder;
use crate::runtime::http::Readiness;
use crate::schedule::{ScheduleController, ScheduleExecutor};

/// Runs the controllers until `stop`, and then until their writes have ended.
pub async fn run(hub: &Context, hub_id: String, stop: &CancellationToken) -> Result<(), Error> {
    let (config, metrics) = (&hub.config, &hub.metrics);
    let mut unlabelled_reports = None;
    if config.shard.is_none() {
        let labelling = first_retirement::label_releases(hub.client()?, config, &hub.leadership);
        let Some(reports) = stop.run_until_cancelled(labelling).await else { return Ok(()) };
        unlabelled_reports = reports;
    }
    let (to_backup, backup_inbox) = inbox();
    let (to_collector, collector_inbox) = inbox();
    let (to_fleet, fleet_inbox) = inbox();
    let (to_follower, follower_inbox) = inbox();
    let (to_logs, logs_inbox) = inbox();
    let (to_notify, notify_inbox) = inbox();
    let (to_release, release_inbox) = inbox();
    let (to_schedule, schedule_inbox) = inbox();
    let to = Senders {
        backup: to_backup,
        collector: to_collector,
        fleet: to_fleet,
        follower: to_follower,
        logs: to_logs,
        notify: to_notify,
        release: to_release,
        schedule: to_schedule,
    };
    let watches = feeds::start_watches(hub, &to, unlabelled_reports)?;

    let (clients, burst) = (ClusterClients::default(), BurstSignal::default());
    let (recorder, event_writer) = Recorder::new(hub.client()?, config.events, burst.clone());
    let connector = Connector {
        hub_id: hub_id.clone(),
        hub: hub.client()?,
        claims: Default::default(),
        tunnels: hub.tunnels.clone(),
        config: config.clone(),
        clients: clients.clone(),
        metrics: metrics.clone(),
        events: feeds::cluster_events(hub, &to),
        inbox: to.fleet,
    };

    let mut tasks = JoinSet::new();
    let executor = FleetExecutor::new(&hub.client()?, hub.watcher()?, recorder.clone(), connector);
    let controller = FleetController::new(config);
    tasks.spawn(run_controller(controller, executor, fleet_inbox, metrics.controller("fleet"), stop.clone()));

    let executor = CollectorExecutor::new(
        hub.client()?,
        clients.clone(),
        metrics.clone(),
        config.watch_period.0,
        burst.clone(),
        to.collector,
    )
    .supervised_by(hub.supervisor.clone());
    let controller = CollectorController::new(config, hub_id.clone());
    tasks.spawn(run_controller(controller, executor, collector_inbox, metrics.controller("collector"), stop.clone()));

    let hub_namespace = &config.namespace.0;
    let executor = BackupExecutor::new(hub.client()?, metrics.clone(), hub_id.clone(), hub_namespace.clone());
    let controller = BackupController::new(config);
    tasks.spawn(run_controller(controller, executor, backup_inbox, metrics.controller("backup"), stop.clone()));

    if config.shard.is_none() {
        let followers = FollowerManager::new(
            hub_id.clone(),
            hub_namespace,
            hub.client()?,
            hub.unmeasured_watcher()?,
            recorder.clone(),
        );
        let controller = FollowerController::new(config.watch_period.0);
        let executor = FollowerExecutor::new(followers.clone(), clients.clone());
        tasks.spawn(run_controller(controller, executor, follower_inbox, metrics.controller("follower"), stop.clone()));

        let executor = ScheduleExecutor { client: hub.client()?, recorder: recorder.clone(), metrics: metrics.clone() };
        let controller = ScheduleController::default();
        tasks.spawn(run_controller(controller, executor, schedule_inbox, metrics.controller("schedule"), stop.clone()));

        let controller = NotifyController::new(config.notifications.clone(), hub_id.clone());
        let controller = controller.linking_to(config.console_url.clone());
        let executor = NotifyExecutor::new(hub.client()?, config, metrics.clone());
        tasks.spawn(run_controller(controller, executor, notify_inbox, metrics.controller("notify"), stop.clone()));

        let executor = RunLogExecutor::new(hub.client()?, clients.clone(), config, metrics.clone(), stop.clone());
        let controller = RunLogController::new(config.run_logs.retention.0);
        tasks.spawn(run_controller(controller, executor, logs_inbox, metrics.controller("logs"), stop.clone()));

        let other_servers = RealServers::new(hub.client()?, hub_id.clone(), config);
        let controller = ReleaseController::new(hub_id, config.default_cluster.clone().map(|name| name.0));
        let controller = controller.with_config(config).waiting_for_logs().waiting_for_reports();
        let webhooks = WebhookClients::new(hub.client()?, config.namespace.0.clone(), metrics.clone());
        let executor = ReleaseExecutor::new(
            hub.client()?,
            clients,
            webhooks,
            hub.watcher()?,
            recorder,
            metrics.clone(),
            to.release,
        )
        .with_followers(followers)
        .with_other_servers(Arc::new(other_servers))
        .with_burst_signal(burst);
        tasks.spawn(run_controller(controller, executor, release_inbox, metrics.controller("release"), stop.clone()));
    } else {
        // The Event writer ends only once every recorder is dropped.
        drop(recorder);
    }
    tasks.spawn(event_writer.map(Ok));

    if stop.run_until_cancelled(watches.until_listed()).await.is_some() {
        hub.readiness.send_replace(Readiness::Leading);
        info!("ready");
    }
    while let Some(result) = tasks.join_next().await {
        result??;
    }
    Ok(())
}
