//! One thing runs at a time on a target, even after a run that was given up, or whose release is gone.

use super::pins::are_in_one_place;
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::environments::share_a_target;
use crate::release::tests::simulation::check::query::going_back::goes_back;
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

/// A worker that accepts a start is in reach, so the hub could have stopped its earlier runs first.
pub fn check_no_overlap_on_worker(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let (new, known) = (start.run, &start.sent.known);
    for (_, run) in facts.started.iter().filter(|(worker, _)| *worker == start.worker) {
        let is_its_own = run.hub_metadata("key") == new.hub_metadata("key");
        let has_its_release_name = !new.hub_metadata("release-name").is_empty()
            && run.hub_metadata("release-name") == new.hub_metadata("release-name");
        let is_another_replica = is_its_own
            && run.hub_metadata("stage") == new.hub_metadata("stage")
            && run.hub_metadata("replica") != new.hub_metadata("replica");
        let is_known =
            known.get(Kind::Run(start.worker), run.name()).is_some_and(|known_run| known_run.uid() == run.uid());
        let is_unobserved = facts.abandoned.contains(run.uid()) || known.owner(run.hub_metadata("key")).is_none();
        let is_excused = facts.left_running.contains(run.uid()) || facts.erased.contains(run.uid());
        let is_in_the_way = is_unobserved
            && match is_its_own {
                true => !start.is_parallel_to(run) && (!is_another_replica || start.is_rollback()),
                false if goes_back(start.owner) || goes_back(facts.owner_of(run)) => {
                    has_its_release_name && are_in_one_place(facts, start, run)
                }
                false => has_its_release_name && share_a_target(facts.stage_of(run), (start.stage, start.definition)),
            };
        coverage.record_if(is_in_the_way && facts.abandoned.contains(run.uid()), "start:afterGivenUp");
        let was_protected = !run.list("metadata.finalizers").is_empty();
        let overlaps =
            is_in_the_way && is_known && was_protected && !is_excused && facts.may_be_running(start.worker, run);
        ensure!(!overlaps, "it started while {} went on beside it", run.name());
    }
    Ok(())
}
