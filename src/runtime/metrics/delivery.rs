//! The metrics of deployment frequency, lead time, change failure rate and time to restore.

use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, Result};

/// No label has a release name, since tenants choose those without limit.
const LABELS: &[&str] = &["namespace", "calendar", "environment"];

/// From a minute to 30 days.
const BUCKETS: &[f64] =
    &[60.0, 300.0, 900.0, 1800.0, 3600.0, 10_800.0, 28_800.0, 86_400.0, 259_200.0, 604_800.0, 2_592_000.0];

pub struct DeliveryMetrics {
    pub deployments: IntCounterVec,
    pub changes: IntCounterVec,
    pub failures: IntCounterVec,
    pub lead_time: HistogramVec,
    pub time_to_restore: HistogramVec,
}

impl DeliveryMetrics {
    pub(super) fn new(registry: &Registry) -> Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("yardmaster");
        let counter = |name, help| {
            let counter = IntCounterVec::new(opts(name, help), LABELS)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let histogram = |name, help| {
            let histogram = HistogramVec::new(HistogramOpts::from(opts(name, help)).buckets(BUCKETS.to_vec()), LABELS)?;
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        Ok(Self {
            deployments: counter("deployments_total", "Releases that completed an environment's stages.")?,
            changes: counter("changes_total", "Releases that were deployed in an environment, or failed there.")?,
            failures: counter("change_failures_total", "Changes that failed, or that a person undid.")?,
            lead_time: histogram("lead_time_seconds", "From a commit, or a release's creation, to its deployment.")?,
            time_to_restore: histogram(
                "time_to_restore_seconds",
                "From a change's failure until service is restored.",
            )?,
        })
    }

    /// Makes the series appear. One that appears with its first increment hides that increment from `increase`.
    pub fn add_series(&self, labels: &[&str; 3]) {
        for counter in [&self.deployments, &self.changes, &self.failures] {
            counter.with_label_values(labels);
        }
        for histogram in [&self.lead_time, &self.time_to_restore] {
            histogram.with_label_values(labels);
        }
    }
}
