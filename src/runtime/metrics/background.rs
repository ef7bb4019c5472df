//! The metrics of schedules, buckets, history, backups, notifications and logs. The gauges repeat statuses, so
//! they survive a restart.

use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, Result};

pub struct BackgroundMetrics {
    pub schedule_next: IntGaugeVec,
    pub schedule_missed: IntGaugeVec,
    pub schedule_last_missed: IntGaugeVec,
    pub bucket_ready: IntGaugeVec,
    pub backup_next: IntGaugeVec,
    pub backup_last_success: IntGaugeVec,
    pub backup_failed: IntGaugeVec,
    pub history: IntCounterVec,
    /// A vector without labels, so that the metric is absent until it is known.
    pub history_bytes: IntGaugeVec,
    pub notifications: IntCounterVec,
    pub notifications_lost: IntCounterVec,
    pub run_logs: IntCounterVec,
}

impl BackgroundMetrics {
    pub(super) fn new(registry: &Registry) -> Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("yardmaster");
        let gauge = |name, help, labels: &[&str]| {
            let gauge = IntGaugeVec::new(opts(name, help), labels)?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        // Prometheus keeps the label `job` for itself.
        let (schedule, task) = (&["namespace", "schedule"], &["schedule", "task"]);
        let counter = |name, help, labels: &[&str]| {
            let counter = IntCounterVec::new(opts(name, help), labels)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let help = "Releases written to the archive, and deleted from the hub.";
        let history = counter("history_operations_total", help, &["operation"])?;
        ["archive", "delete"].iter().for_each(|operation| history.with_label_values(&[operation]).reset());
        Ok(Self {
            schedule_next: gauge("schedule_next_timestamp_seconds", "The first slot that has yet to fire.", schedule)?,
            schedule_missed: gauge("schedule_missed_slots", "Slots that never fired.", schedule)?,
            schedule_last_missed: gauge(
                "schedule_last_missed_timestamp_seconds",
                "When one was last counted.",
                schedule,
            )?,
            bucket_ready: gauge("bucket_ready", "1 while the bucket is Ready.", &["bucket"])?,
            backup_next: gauge("backup_next_timestamp_seconds", "The first slot that a job has yet to do.", task)?,
            backup_last_success: gauge("backup_last_success_timestamp_seconds", "When a job last succeeded.", task)?,
            backup_failed: gauge("backup_failed", "1 if a job's last result is a failure.", task)?,
            history,
            history_bytes: gauge("history_bytes", "About how much of etcd releases, reports and actions take.", &[])?,
            notifications: counter("notifications_total", "Tries to deliver a notification.", &["sink", "result"])?,
            notifications_lost: counter("notifications_lost_total", "Notifications that were given up.", &["sink"])?,
            run_logs: counter("run_logs_total", "RunLogs that were written or have failed.", &["result"])?,
        })
    }
}

pub fn set_or_remove(gauge: &IntGaugeVec, labels: &[&str], value: Option<i64>) {
    match value {
        Some(value) => gauge.with_label_values(labels).set(value),
        // It fails only if there is no such series.
        None => _ = gauge.remove_label_values(labels),
    }
}
