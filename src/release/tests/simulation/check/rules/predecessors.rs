//! A release waits for the predecessors in its `runAfter`.

use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::progress::has_started;
use crate::release::tests::simulation::check::query::run_after::{ancestors, bound_predecessor, is_entry_met};
use crate::release::tests::simulation::check::query::time;
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

pub fn check_predecessors_are_done(start: &Start, coverage: &mut Coverage) -> CheckResult {
    let (release, known) = (start.known_owner, &start.sent.known);
    for entry in release.list("spec.runAfter") {
        ensure!(
            start.sent.at >= time::batch_window_end(start.calendar, release),
            "a stage started in the batch window"
        );
        if start.stage["afterPolicy"] == "Ignore" {
            continue;
        }
        let name = entry.text("name");
        let Some(predecessor) = bound_predecessor(release, entry, known) else {
            let had_completed = release.named("status.runAfter", name).is_some_and(|binding| binding.flag("completed"));
            ensure!(had_completed || entry.flag("optional"), "a stage started without its predecessor {name}");
            coverage.record_if(!had_completed, "start:optional");
            continue;
        };
        coverage.record(if entry.flag("lockstep") { "start:lockstep" } else { "start:runAfter" });
        ensure!(predecessor.text("spec.releaseName") == name, "{name} is bound to a release of another name");
        let is_met = is_entry_met(release, entry, start.stage_name(), known);
        ensure!(is_met, "a stage started before its predecessor {} had got far enough", predecessor.name());
    }
    Ok(())
}

/// The predecessors push `status.time` back until the release starts. After that it never changes.
pub fn check_time_follows_predecessors(HubUpdate { old, new, sent }: &HubUpdate) -> CheckResult {
    let due = new.time("status.time");
    ensure!(!has_started(old) || due == old.time("status.time"), "a release's time moved after it had started");
    let Some(calendar) = sent.known.calendar() else { return Ok(()) };
    // In a cycle of `runAfter`, no times could satisfy every entry.
    let is_in_a_cycle = ancestors(new, &sent.known).iter().any(|ancestor| ancestor.uid() == new.uid());
    if has_started(new) && old.records().is_empty() && !is_in_a_cycle {
        for entry in new.list("spec.runAfter") {
            let theirs =
                bound_predecessor(new, entry, &sent.known).and_then(|predecessor| predecessor.time("status.time"));
            let earliest = theirs.map(|theirs| time::add_offset(calendar, theirs, entry.text("timeOffset")));
            ensure!(due >= earliest, "a release's time is not pushed back by {}", entry["name"]);
        }
    }
    Ok(())
}
