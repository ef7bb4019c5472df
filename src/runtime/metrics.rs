//! Every metric that the hub exposes.

mod background;
mod counts;
mod delivery;
mod tunnels;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::Mutex;
use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, Result, TextEncoder,
};

use self::background::BackgroundMetrics;
pub use self::background::set_or_remove;
use self::counts::ReleaseCounts;
use self::delivery::DeliveryMetrics;
use self::tunnels::TunnelMetrics;
use super::object::Key;
use crate::api::RunPhase;

const DECISION_BUCKETS: &[f64] = &[0.0001, 0.001, 0.01, 0.1, 1.0];
const REQUEST_BUCKETS: &[f64] = &[0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];
const LAG_BUCKETS: &[f64] = &[1.0, 2.0, 5.0, 10.0, 30.0, 120.0, 600.0];
const STAGE_BUCKETS: &[f64] = &[10.0, 30.0, 60.0, 180.0, 600.0, 1800.0, 3600.0, 10800.0];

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

/// One worker's metrics. Each is registered on its own, with the worker's name as a constant label, so that a request
/// which ends after the worker is removed cannot bring a time series back.
pub struct ClusterMetrics {
    pub up: IntGauge,
    pub forbidden_namespaces: IntGauge,
    pub syncs: IntCounterVec,
    pub sync_duration: Histogram,
    pub last_sync: Gauge,
    pipelineruns: IntGaugeVec,
    /// The counts by origin, of which `pipelineruns` shows the sums.
    counts: Mutex<BTreeMap<(RunPhase, RunOrigin), i64>>,
    pub queued_runs: IntGauge,
    pub reports: IntCounterVec,
    pub report_lag: Histogram,
    pub watch_restarts: IntCounter,
    pub request_duration: HistogramVec,
    pub dispatches: IntCounterVec,
    pub refused_cancels: IntCounter,
    /// A vector without labels, so that the metric can be absent.
    credential_expiry: GaugeVec,
}

/// Why the hub knows of a run.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub enum RunOrigin {
    Dispatched,
    Collected,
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
        let mut families = self.registry.gather();
        // A standby is connected to the workers, but uses none. Its series would say that they are all down.
        families.retain(|family| self.leader.get() == 1 || !family.name().starts_with("yardmaster_cluster_"));
        TextEncoder::new().encode_to_string(&families)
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
        metrics.collectors().try_for_each(|collector| self.registry.register(collector))?;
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

    pub fn remove_cluster(&self, name: &str) -> Result<()> {
        let Some((_, metrics)) = self.clusters.remove(name) else { return Ok(()) };
        metrics.collectors().try_for_each(|collector| self.registry.unregister(collector))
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

impl ClusterMetrics {
    fn new(cluster: &str) -> Result<Self> {
        let opts = |name: &str, help: &str| {
            Opts::new(name, help).namespace("yardmaster").subsystem("cluster").const_label("cluster", cluster)
        };
        // A counter that appears with its first increment hides that increment from `rate`.
        let counters = |opts, label, values: &[&str]| {
            let counters = IntCounterVec::new(opts, &[label])?;
            values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
            Result::Ok(counters)
        };
        let metrics = Self {
            up: IntGauge::with_opts(opts("up", "1 while the worker is Ready."))?,
            forbidden_namespaces: IntGauge::with_opts(opts(
                "forbidden_namespaces",
                "Those of the worker's spec.namespaces that the hub may not watch.",
            ))?,
            syncs: counters(opts("syncs_total", "Periodic passes."), "result", &["success", "error"])?,
            sync_duration: Histogram::with_opts(histogram(
                opts("sync_duration_seconds", "Periodic passes, with their repairs."),
                REQUEST_BUCKETS,
            ))?,
            last_sync: Gauge::with_opts(opts("last_sync_timestamp_seconds", "When a pass last succeeded."))?,
            pipelineruns: IntGaugeVec::new(
                opts("pipelineruns", "Runs on the worker that this hub dispatched or collects."),
                &["status"],
            )?,
            counts: Mutex::default(),
            queued_runs: IntGauge::with_opts(opts("queued_runs", "Runs that wait for a slot on the worker."))?,
            reports: counters(
                opts("reports_total", "Writes to reports."),
                "operation",
                &["create", "update", "delete"],
            )?,
            report_lag: Histogram::with_opts(histogram(
                opts("report_lag_seconds", "From a run's end, by the worker's clock, to its report."),
                LAG_BUCKETS,
            ))?,
            watch_restarts: IntCounter::with_opts(opts(
                "watch_restarts_total",
                "Watches that broke, expired or went silent.",
            ))?,
            request_duration: HistogramVec::new(
                histogram(opts("request_duration_seconds", "Requests to the worker."), REQUEST_BUCKETS),
                &["verb", "code"],
            )?,
            dispatches: counters(
                opts("dispatches_total", "Runs started, runs refused, and failed tries to create or start one."),
                "result",
                &["success", "refused", "error"],
            )?,
            refused_cancels: IntCounter::with_opts(opts(
                "refused_cancels_total",
                "Cancels that Tekton's webhook refused.",
            ))?,
            credential_expiry: GaugeVec::new(
                opts("credential_expiry_timestamp_seconds", "When the Secret's token or client certificate expires."),
                &[],
            )?,
        };
        metrics.set_run_counts(RunOrigin::Dispatched, |_| 0);
        Ok(metrics)
    }

    pub fn set_run_counts(&self, origin: RunOrigin, count: impl Fn(RunPhase) -> i64) {
        let mut counts = self.counts.lock();
        for phase in RunPhase::OBSERVABLE {
            counts.insert((phase, origin), count(phase));
            let total = counts.iter().filter(|((of, _), _)| *of == phase).map(|(_, count)| count).sum();
            self.pipelineruns.with_label_values(&[phase.to_string()]).set(total);
        }
    }

    pub fn set_credential_expiry(&self, expiry: Option<jiff::Timestamp>) {
        match expiry {
            Some(time) => self.credential_expiry.with_label_values::<&str>(&[]).set(time.as_second() as f64),
            None => self.credential_expiry.reset(),
        }
    }

    fn collectors(&self) -> impl Iterator<Item = Box<dyn Collector>> {
        let collectors: [Box<dyn Collector>; _] = [
            Box::new(self.up.clone()),
            Box::new(self.forbidden_namespaces.clone()),
            Box::new(self.syncs.clone()),
            Box::new(self.sync_duration.clone()),
            Box::new(self.last_sync.clone()),
            Box::new(self.pipelineruns.clone()),
            Box::new(self.queued_runs.clone()),
            Box::new(self.reports.clone()),
            Box::new(self.report_lag.clone()),
            Box::new(self.watch_restarts.clone()),
            Box::new(self.request_duration.clone()),
            Box::new(self.dispatches.clone()),
            Box::new(self.refused_cancels.clone()),
            Box::new(self.credential_expiry.clone()),
        ];
        collectors.into_iter()
    }
}

fn histogram(opts: Opts, buckets: &[f64]) -> HistogramOpts {
    HistogramOpts::from(opts).buckets(buckets.to_vec())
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
        metrics.remove_cluster("removed").unwrap();
        removed.request_duration.with_label_values(&["get", "200"]).observe(1.0);

        let text = metrics.encode().unwrap();
        assert!(text.contains("yardmaster_cluster_up{cluster=\"kept\"} 0"));
        assert!(!text.contains("removed"));
        assert!(metrics.add_cluster("removed").is_ok());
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
