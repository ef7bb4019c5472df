//! Gauges that count releases.

use parking_lot::Mutex;
use prometheus::{IntGaugeVec, Opts, Registry, Result};

/// A release may name any calendar, so a time series is removed with its last release. Otherwise they could grow without
/// bound. The lock keeps one controller from removing a series that another is adding to.
pub struct ReleaseCounts(Mutex<IntGaugeVec>);

impl ReleaseCounts {
    pub(super) fn new(registry: &Registry, opts: Opts, state: &str) -> Result<Self> {
        let gauges = IntGaugeVec::new(opts, &["namespace", "calendar", state])?;
        registry.register(Box::new(gauges.clone()))?;
        Ok(Self(Mutex::new(gauges)))
    }

    pub fn add(&self, labels: [&str; 3], step: i64) {
        let gauges = self.0.lock();
        let gauge = gauges.with_label_values(&labels);
        gauge.add(step);
        if gauge.get() == 0 {
            let _ = gauges.remove_label_values(&labels);
        }
    }
}
