//! The histograms' buckets, in seconds.

use prometheus::{HistogramOpts, Opts};

pub const DECISION_BUCKETS: &[f64] = &[0.0001, 0.001, 0.01, 0.1, 1.0];
pub const REQUEST_BUCKETS: &[f64] = &[0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];
pub const LAG_BUCKETS: &[f64] = &[1.0, 2.0, 5.0, 10.0, 30.0, 120.0, 600.0];
pub const STAGE_BUCKETS: &[f64] = &[10.0, 30.0, 60.0, 180.0, 600.0, 1800.0, 3600.0, 10800.0];

pub fn histogram(opts: Opts, buckets: &[f64]) -> HistogramOpts {
    HistogramOpts::from(opts).buckets(buckets.to_vec())
}
