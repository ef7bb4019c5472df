//! Every metric that the hub exposes.

mod background;
mod buckets;
mod cluster;
mod counts;
mod delivery;
mod tunnels;

use std::collections::HashMap;
use std::sync::Arc;

use dashmap::DashMap;
use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::{
    Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result, TextEncoder,
};

use self::background::BackgroundMetrics;
pub use self::background::set_or_remove;
use self::buckets::{DECISION_BUCKETS, REQUEST_BUCKETS, STAGE_BUCKETS, histogram};
pub use self::cluster::{ClusterMetrics, RunOrigin};
use self::counts::ReleaseCounts;
use self::delivery::DeliveryMetrics;
use self::tunnels::TunnelMetrics;
use super::object::Key;

pub struct Metrics {
    registry: Registry,
    clusters: DashMap<String, Arc<ClusterMetrics>>,
    reconcile_duration: HistogramVec,
    queue_depth: IntGaugeVec,
    tasks: IntGauge,
    pub leader: IntGauge,
    pub hub_request_duration: HistogramVec,
    pub hub_watch_restarts: IntCounter,
    pub hub_watch_failing: IntGaugeVec,
    pub releases: ReleaseCounts,
    pub releases_waiting: ReleaseCounts,
    pub stage_duration: HistogramVec,
    pub rollbacks: IntCounterVec,
    pub scheduling_attempts: IntCounterVec,
    pub plugin_duration: HistogramVec,
    pub webhook_requests: HistogramVec,
    pub background: BackgroundMetrics,
    pub delivery: DeliveryMetrics,
    pub tunnels: TunnelMetrics,
}

pub struct ControllerMetrics {
    pub reconcile_duration: Histogram,
    pub queue_depth: IntGauge,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("yardmaster");
        let registry = Registry::new();
        let metrics = Self {
            background: BackgroundMetrics::new(&registry)?,
            delivery: DeliveryMetrics::new(&registry)?,
            tunnels: TunnelMetrics::new(&registry)?,
            releases: ReleaseCounts::new(&registry, opts("releases", "Releases by phase."), "phase")?,
            releases_waiting: ReleaseCounts::new(
                &registry,
                opts("releases_waiting", "Releases by what they wait for."),
                "reason",
            )?,
            registry,
            clusters: DashMap::new(),
            reconcile_duration: HistogramVec::new(
                histogram(opts("reconcile_duration_seconds", "Time to decide about one object."), DECISION_BUCKETS),
                &["controller"],
            )?,
            queue_depth: IntGaugeVec::new(opts("queue_depth", "Objects that wait for a decision."), &["controller"])?,
            tasks: IntGauge::with_opts(opts("tasks", "Watches, connections and jobs that this process has going."))?,
            leader: IntGauge::with_opts(opts("leader", "1 while this replica leads."))?,
            hub_request_duration: HistogramVec::new(
                histogram(opts("hub_request_duration_seconds", "Requests to the management cluster."), REQUEST_BUCKETS),
                &["verb", "code"],
            )?,
            hub_watch_restarts: IntCounter::with_opts(opts(
                "hub_watch_restarts_total",
                "Watches on the management cluster that broke, expired or went silent.",
            ))?,
            hub_watch_failing: IntGaugeVec::new(
                opts("hub_watch_failing", "1 while a watch on the management cluster keeps failing or going silent."),
                &["resource"],
            )?,
            scheduling_attempts: IntCounterVec::new(
                opts("scheduling_attempts_total", "Times that a policy was asked to place a stage."),
                &["result"],
            )?,
            plugin_duration: HistogramVec::new(
                histogram(opts("scheduling_plugin_duration_seconds", "Calls to scheduler webhooks."), REQUEST_BUCKETS),
                &["plugin", "point", "result"],
            )?,
            webhook_requests: HistogramVec::new(
                histogram(opts("scheduling_request_duration_seconds", "Their HTTP requests."), REQUEST_BUCKETS),
                &["verb", "code"],
            )?,
            rollbacks: IntCounterVec::new(
                opts("rollbacks_total", "Rollback runs that ended."),
                &["namespace", "calendar", "stage", "outcome"],
            )?,
            stage_duration: HistogramVec::new(
                histogram(opts("stage_duration_seconds", "Attempts at a stage, from start to end."), STAGE_BUCKETS),
                &["namespace", "calendar", "stage", "outcome"],
            )?,
        };
        ["placed", "unschedulable", "error"]
            .iter()
            .for_each(|result| metrics.scheduling_attempts.with_label_values(&[result]).reset());
        let build = opts("build_info", "Always 1.").const_label("version", env!("CARGO_PKG_VERSION"));
        let build = IntGauge::with_opts(build)?;
        build.set(1);
        let collectors: [Box<dyn Collector>; _] = [
            Box::new(build),
            Box::new(metrics.reconcile_duration.clone()),
            Box::new(metrics.queue_depth.clone()),
            Box::new(metrics.tasks.clone()),
            Box::new(metrics.leader.clone()),
            Box::new(metrics.hub_request_duration.clone()),
            Box::new(metrics.hub_watch_restarts.clone()),
            Box::new(metrics.hub_watch_failing.clone()),
            Box::new(metrics.stage_duration.clone()),
            Box::new(metrics.rollbacks.clone()),
            Box::new(metrics.scheduling_attempts.clone()),
            Box::new(metrics.plugin_duration.clone()),
            Box::new(metrics.webhook_requests.clone()),
            #[cfg(target_os = "linux")]
            Box::new(prometheus::process_collector::ProcessCollector::for_self()),
        ];
        collectors.into_iter().try_for_each(|collector| metrics.registry.register(collector))?;
        Ok(metrics)
    }

    pub fn encode(&self) -> Result<String> {
        let tasks = tokio::runtime::Handle::try_current().map_or(0, |runtime| runtime.metrics().num_alive_tasks());
        self.tasks.set(tasks.try_into().unwrap_or(i64::MAX));
        let mut text = TextEncoder.encode_to_string(&self.registry.gather())?;
        // A standby is connected to the workers, but uses none. Its series would say that they are all down.
        if self.leader.get() == 1 {
            let mut by_name = Vec::from_iter(self.clusters.iter().map(|it| (it.key().clone(), it.value().clone())));
            by_name.sort_by(|(first, _), (second, _)| first.cmp(second));
            let clusters = Vec::from_iter(by_name.into_iter().map(|(_, metrics)| metrics));
            cluster::families(&clusters).try_for_each(|family| TextEncoder.encode_utf8(&[family], &mut text))?;
        }
        Ok(text)
    }

    pub fn controller(&self, name: &str) -> ControllerMetrics {
        ControllerMetrics {
            reconcile_duration: self.reconcile_duration.with_label_values(&[name]),
            queue_depth: self.queue_depth.with_label_values(&[name]),
        }
    }

    pub fn cluster(&self, name: &str) -> Option<Arc<ClusterMetrics>> {
        self.clusters.get(name).map(|metrics| metrics.clone())
    }

    pub fn add_cluster(&self, name: &str) -> Result<Arc<ClusterMetrics>> {
        let metrics = Arc::new(ClusterMetrics::new(name)?);
        self.clusters.insert(name.to_owned(), metrics.clone());
        Ok(metrics)
    }

    /// Removes the calendar's histograms and counters, in every namespace that used it. Its gauges stay for as long as
    /// it has releases.
    pub fn remove_calendar(&self, namespace: &str, calendar: &str) {
        self.remove_calendar_in(&Key::new(namespace, calendar), |_| true);
    }

    /// Like [`Self::remove_calendar`], but keeps the series of the calendar's own namespace.
    pub fn unshare_calendar(&self, calendar: &Key) {
        self.remove_calendar_in(calendar, |namespace| namespace != calendar.namespace);
    }

    fn remove_calendar_in(&self, calendar: &Key, is_chosen: impl Fn(&str) -> bool) {
        let is_removed =
            |namespace: &str, name: &str| is_chosen(namespace) && Key::resolve(namespace, name) == *calendar;
        let DeliveryMetrics { deployments, changes, failures, lead_time, time_to_restore } = &self.delivery;
        for histogram in [&self.stage_duration, lead_time, time_to_restore] {
            remove_series(histogram, is_removed);
        }
        for counter in [&self.rollbacks, deployments, changes, failures] {
            remove_series(counter, is_removed);
        }
    }

    pub fn remove_cluster(&self, name: &str) {
        self.clusters.remove(name);
    }
}

/// `is_removed` gets the labels `namespace` and `calendar`.
fn remove_series<T: MetricVecBuilder>(vector: &MetricVec<T>, is_removed: impl Fn(&str, &str) -> bool) {
    for series in vector.collect().iter().flat_map(|family| family.get_metric()) {
        let labels: HashMap<_, _> = series.get_label().iter().map(|label| (label.name(), label.value())).collect();
        let reference = labels.get("namespace").zip(labels.get("calendar"));
        if reference.is_some_and(|(namespace, name)| is_removed(namespace, name)) {
            let _ = vector.remove(&labels);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_calendar_takes_its_own_series_and_no_others() {
        let metrics = Metrics::new().unwrap();
        for (namespace, calendar) in [("kept", "shop"), ("removed", "shop"), ("tenant", "removed/shop")] {
            metrics.stage_duration.with_label_values(&[namespace, calendar, "deploy", "Completed"]).observe(1.0);
            metrics.delivery.add_series(&[namespace, calendar, "production"]);
        }
        metrics.remove_calendar("removed", "shop");
        let text = metrics.encode().unwrap();
        assert!(text.contains("kept") && !text.contains("removed"));
    }

    #[test]
    fn a_removed_cluster_stays_gone_even_if_its_metrics_are_still_written() {
        let metrics = Metrics::new().unwrap();
        metrics.add_cluster("kept").unwrap();
        assert!(!metrics.encode().unwrap().contains("kept"));
        metrics.leader.set(1);
        let removed = metrics.add_cluster("removed").unwrap();
        metrics.remove_cluster("removed");
        removed.request_duration.with_label_values(&["get", "200"]).observe(1.0);

        let text = metrics.encode().unwrap();
        assert!(text.contains("yardmaster_cluster_up{cluster=\"kept\"} 0"));
        assert!(!text.contains("removed"));
        assert!(metrics.add_cluster("removed").is_ok());
    }

    #[test]
    fn the_workers_share_one_family_for_each_metric_that_any_of_them_has() {
        let metrics = Metrics::new().unwrap();
        metrics.leader.set(1);
        let [us, _] = ["us", "eu"].map(|name| metrics.add_cluster(name).unwrap());
        assert!(!metrics.encode().unwrap().contains("credential_expiry"));
        us.set_credential_expiry(Some(jiff::Timestamp::UNIX_EPOCH));

        let text = metrics.encode().unwrap();
        let lines_of = |name| Vec::from_iter(text.lines().filter(|line| line.contains(name)).skip(2));
        assert_eq!(
            lines_of("yardmaster_cluster_up"),
            [r#"yardmaster_cluster_up{cluster="eu"} 0"#, r#"yardmaster_cluster_up{cluster="us"} 0"#]
        );
        assert_eq!(
            lines_of("credential_expiry"),
            [r#"yardmaster_cluster_credential_expiry_timestamp_seconds{cluster="us"} 0"#]
        );
    }

    #[test]
    fn an_unshared_calendar_keeps_only_the_series_of_its_own_namespace() {
        let metrics = Metrics::new().unwrap();
        let users =
            [("platform", "golden"), ("platform", "platform/golden"), ("team", "golden"), ("web", "platform/golden")];
        for (namespace, calendar) in users {
            let labels = [namespace, calendar, "deploy", "Completed"];
            metrics.stage_duration.with_label_values(&labels).observe(1.0);
            metrics.rollbacks.with_label_values(&labels).inc();
        }
        metrics.unshare_calendar(&Key::new("platform", "golden"));
        let text = metrics.encode().unwrap();
        assert!(!text.contains(r#"namespace="web""#));
        assert_eq!(
            ["rollbacks_total{", "stage_duration_seconds_count{"].map(|name| text.matches(name).count()),
            [3, 3]
        );
    }
}
