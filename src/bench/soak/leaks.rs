//! Checking that the leader has freed its tasks, sockets and memory once the releases have ended.

use rustix::process::Signal;

use super::replicas::{Replica, check_for_panic, until_leader};
use super::retry::poll_until_settled;
use crate::bench::error::Result;
use crate::bench::figures::{AtMost, Table};
use crate::bench::hub::HubProcess;
use crate::bench::setup::Setup;

/// The resources that a hub could leak.
#[derive(Clone, Copy)]
pub struct ResourceUsage {
    tasks: f64,
    sockets: f64,
    memory_mib: f64,
}

impl ResourceUsage {
    pub async fn of(hub: &HubProcess) -> Result<Self> {
        let (sockets, memory_mib) = (hub.process.sockets()? as f64, hub.process.resident_mib()?);
        Ok(Self { tasks: hub.metric("tasks").await?, sockets, memory_mib })
    }
}

/// Compares the leader's tasks and sockets with `baseline`. Its memory depends on the objects that it caches, so
/// that is compared with a new leader's.
pub async fn check_for_leaks(
    setup: &Setup,
    replicas: &[Replica],
    baseline: ResourceUsage,
    table: &mut Table,
) -> Result<Option<String>> {
    let is_at_baseline = |usage: &ResourceUsage| usage.tasks <= baseline.tasks && usage.sockets <= baseline.sockets;
    let usage =
        poll_until_settled(async || ResourceUsage::of(&until_leader(replicas).await?.hub).await, is_at_baseline)
            .await?;
    let last = until_leader(replicas).await?;
    check_for_panic(&last.hub)?;
    let age = last.started.elapsed();
    last.hub.process.signal(Signal::TERM)?;
    poll_until_settled(async || Ok(last.hub.process.check_running().is_err()), |has_ended| *has_ended).await?;
    let successor = until_leader(replicas).await?.hub;
    successor.until_quiet(setup).await?;
    let fresh = ResourceUsage::of(&successor).await?;

    table.add("Tasks at rest", [Some(usage.tasks)], Some(AtMost(baseline.tasks)));
    table.add("Sockets at rest", [Some(usage.sockets)], Some(AtMost(baseline.sockets)));
    table.add("Memory at rest (MiB)", [Some(usage.memory_mib)], Some(AtMost(1.25 * fresh.memory_mib)));
    table.add("  of a new leader", [Some(fresh.memory_mib)], None);
    table.add("Age of the last leader (s)", [Some(age.as_secs() as f64)], None);
    Ok((!is_at_baseline(&usage)).then(|| "the hub keeps more tasks or sockets than it began with".to_owned()))
}
