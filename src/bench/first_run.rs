//! How long a new release waits for its first run, after a restart and after a failover.

use std::time::{Duration, Instant};

use super::error::Result;
use super::figures::percentile;
use super::hub::HubProcess;
use super::milestones::{Milestone, Milestones};
use super::setup::Setup;
use super::testbed::Testbed;
use super::workload::YARDMASTER;
use crate::runtime::hub_id::random_id;

/// A standby looks at the Lease twice a second, so single times vary by that much.
const MAX_TRIES: usize = 5;
/// No further try begins after this long.
const TIME_FOR_TRIES: Duration = Duration::from_secs(45);

/// Submits its releases to the calendar in `namespace`.
pub struct FirstRuns<'a> {
    pub setup: &'a Setup,
    pub testbed: &'a Testbed,
    pub milestones: &'a Milestones,
    pub namespace: &'a str,
}

impl FirstRuns<'_> {
    /// The median time from the start of a hub's process. No hub may be running. The last one is left running.
    pub async fn after_a_restart(&self) -> Result<(Duration, HubProcess)> {
        let (mut times, first_try) = (Vec::new(), Instant::now());
        loop {
            let (release, began) = (self.submit().await?, Instant::now());
            let hub = HubProcess::start(self.setup, self.testbed).await?;
            times.push(self.first_run(&hub, &release).await? - began);
            if self.has_tried_enough(&times, first_try) {
                return Ok((percentile(times, 50), hub));
            }
            hub.stop().await?;
        }
    }

    /// The median time from the leader's SIGTERM. The release is submitted once the leader has exited.
    pub async fn after_a_failover(&self, mut leader: HubProcess) -> Result<Duration> {
        let (mut times, first_try) = (Vec::new(), Instant::now());
        while !self.has_tried_enough(&times, first_try) {
            let (standby, began) = (HubProcess::start_standby(self.setup, self.testbed).await?, Instant::now());
            std::mem::replace(&mut leader, standby).stop().await?;
            times.push(self.first_run(&leader, &self.submit().await?).await? - began);
        }
        leader.stop().await.map(|()| percentile(times, 50))
    }

    fn has_tried_enough(&self, times: &[Duration], first_try: Instant) -> bool {
        times.len() >= self.setup.scaled(MAX_TRIES) || !times.is_empty() && first_try.elapsed() > TIME_FOR_TRIES
    }

    async fn submit(&self) -> Result<String> {
        let name = format!("n{}", random_id()?);
        YARDMASTER.submit(&self.testbed.hub, self.namespace, &name).await.map(|()| name)
    }

    /// When the release's first run started. Returns once its last has been cleaned up.
    async fn first_run(&self, hub: &HubProcess, release: &str) -> Result<Instant> {
        let last = format!("{release}-deploy");
        hub.process.while_running(self.milestones.time_of(Milestone::FinalizerRemoved, &last)).await?;
        self.milestones.time_of(Milestone::Started, &format!("{release}-build")).await
    }
}
