//! The metrics of each worker.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Result,
};

use super::buckets::{LAG_BUCKETS, REQUEST_BUCKETS, histogram};
use crate::api::RunPhase;

/// One worker's metrics, with its name as a constant label. They are in no registry, so a request that ends after the
/// worker is removed cannot bring a time series back.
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

impl ClusterMetrics {
    pub(super) fn new(cluster: &str) -> Result<Self> {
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
}

/// Gathers one family of all the workers at a time. All families at once would take as much memory as their connections.
pub(super) fn families(clusters: &[Arc<ClusterMetrics>]) -> impl Iterator<Item = MetricFamily> {
    let collectors: [fn(&ClusterMetrics) -> &dyn Collector; _] = [
        |it| &it.up,
        |it| &it.forbidden_namespaces,
        |it| &it.syncs,
        |it| &it.sync_duration,
        |it| &it.last_sync,
        |it| &it.pipelineruns,
        |it| &it.queued_runs,
        |it| &it.reports,
        |it| &it.report_lag,
        |it| &it.watch_restarts,
        |it| &it.request_duration,
        |it| &it.dispatches,
        |it| &it.refused_cancels,
        |it| &it.credential_expiry,
    ];
    let merge = |mut all: MetricFamily, mut next: MetricFamily| {
        all.mut_metric().append(next.mut_metric());
        all
    };
    let families =
        collectors.into_iter().filter_map(move |of| clusters.iter().flat_map(|it| of(it).collect()).reduce(merge));
    families.filter(|family| !family.get_metric().is_empty())
}
