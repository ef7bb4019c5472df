//! The metrics about agents. Each replica counts those that dial it.

use prometheus::{IntCounterVec, IntGauge, Opts, Registry, Result};

pub struct TunnelMetrics {
    pub open: IntGauge,
    pub refusals: IntCounterVec,
}

impl TunnelMetrics {
    pub fn new(registry: &Registry) -> Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("yardmaster");
        let open = IntGauge::with_opts(opts("tunnels", "Agents that are connected to this replica."))?;
        let refusals = IntCounterVec::new(opts("tunnel_refusals_total", "Agents that were refused."), &["reason"])?;
        registry.register(Box::new(open.clone()))?;
        registry.register(Box::new(refusals.clone()))?;
        Ok(Self { open, refusals })
    }
}
