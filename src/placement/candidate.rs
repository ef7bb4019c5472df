//! What the plugins know of one worker when they place one stage.

use super::resources::ComputeResources;
use super::worker::Worker;

/// A worker, with its state as one stage sees it at one moment.
#[derive(Clone, Debug)]
pub struct Candidate<'a> {
    pub worker: &'a Worker,
    pub is_ready: bool,
    pub is_frozen: bool,
    /// Whether the worker is paused, and that holds this stage back.
    pub is_paused: bool,
    /// The stage was moved off this worker, or the release's annotation keeps it away.
    pub is_evicted: bool,
    /// The worker's unfinished runs, including those that are decided on but not yet created.
    pub load: usize,
    /// The slots that no older release is entitled to. `None` if the worker has no `maxConcurrentRuns`.
    pub free_slots: Option<usize>,
    /// The requests of runs that the worker's reported resources do not include yet.
    pub reserved: ComputeResources,
    /// How many of the stage's runs are already assigned to this worker.
    pub assigned: usize,
}

impl Candidate<'_> {
    pub fn free_resources(&self) -> Option<ComputeResources> {
        self.worker.resources.map(|reported| reported.free.minus(self.reserved))
    }

    /// How many more runs fit in the free resources. `None` if those are unknown, or nothing is requested.
    pub fn runs_that_fit(&self, request: ComputeResources) -> Option<usize> {
        self.free_resources()?.how_many_fit(request)
    }

    /// How many more runs the worker's slots and resources allow now. `None` if neither sets a limit.
    pub fn free_capacity(&self, request: ComputeResources) -> Option<usize> {
        self.free_slots.into_iter().chain(self.runs_that_fit(request)).min()
    }

    /// The percentages of the worker's CPU and memory that would be requested with one more run.
    pub fn allocation(&self, request: ComputeResources) -> Option<[i64; 2]> {
        let (total, free) = (self.worker.resources?.allocatable, self.free_resources()?.minus(request));
        let taken = |total: u64, free: u64| {
            let percent = total.saturating_sub(free).saturating_mul(100).checked_div(total);
            percent.and_then(|percent| percent.try_into().ok()).unwrap_or(100)
        };
        Some([taken(total.cpu, free.cpu), taken(total.memory, free.memory)])
    }
}
