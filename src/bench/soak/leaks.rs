//! Checking that the leader has freed its tasks, sockets and memory once the releases have ended.

use rustix::process::Signal;

use super::replicas::{Replica, check_for_panic, until_leader, until_leader_other_than};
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
    anonymous_mib: f64,
}

impl ResourceUsage {
    pub async fn of(hub: &HubProcess) -> Result<Self> {
        let (sockets, memory_mib) = (hub.process.sockets()? as f64, hub.process.resident_mib()?);
        let anonymous_mib = hub.process.anonymous_mib()?;
        Ok(Self { tasks: hub.metric("tasks").await?, sockets, memory_mib, anonymous_mib })
    }
}

/// Compares the leader's tasks and sockets with `baseline`. Its memory depends on the objects that it caches, so
/// that is compared with the smaller of the next two leaders'.
///
/// The first of those is normally the standby, which has had the same watches and would share a leak in them. The
/// second is a new process.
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
    let age = until_leader(replicas).await?.started.elapsed();
    let next = replace_leader(setup, replicas).await?;
    let after_next = replace_leader(setup, replicas).await?;
    let memory_limit = AtMost(1.25 * next.memory_mib.min(after_next.memory_mib));

    table.add("Tasks at rest", [Some(usage.tasks)], Some(AtMost(baseline.tasks)));
    table.add("Sockets at rest", [Some(usage.sockets)], Some(AtMost(baseline.sockets)));
    for (name, of, target) in [
        ("Memory at rest (MiB)", usage, Some(memory_limit)),
        ("Memory of the next leader", next, None),
        ("Memory of the leader after that", after_next, None),
    ] {
        table.add(name, [Some(of.memory_mib)], target);
        table.add("  without the program's pages", [Some(of.anonymous_mib)], None);
    }
    table.add("Age of the last leader's process (s)", [Some(age.as_secs() as f64)], None);
    Ok((!is_at_baseline(&usage)).then(|| "the hub keeps more tasks or sockets than it began with".to_owned()))
}

/// Stops the leader, and returns what its successor uses once that is at rest.
async fn replace_leader(setup: &Setup, replicas: &[Replica]) -> Result<ResourceUsage> {
    let last = until_leader(replicas).await?.hub;
    check_for_panic(&last)?;
    last.process.signal(Signal::TERM)?;
    let successor = until_leader_other_than(replicas, Some(&last)).await?.hub;
    successor.until_quiet(setup).await?;
    ResourceUsage::of(&successor).await
}
