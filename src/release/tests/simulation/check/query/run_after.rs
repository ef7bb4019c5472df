//! A release's predecessors, and how far they have got.

use serde_json::Value;

use super::definitions::{self, definition};
use super::groups;
use super::progress::{self, is_done, is_shared, own_stages};
use crate::release::tests::simulation::api_server::objects::Objects;
use crate::release::tests::simulation::json::Json;

/// The release that a `runAfter` entry is bound to, while it exists.
pub fn bound_predecessor<'a>(release: &Value, entry: &Value, objects: &'a Objects) -> Option<&'a Value> {
    objects.owner(release.named("status.runAfter", entry.text("name"))?.text("key"))
}

/// The release's predecessors, theirs, and so on.
pub fn ancestors<'a>(release: &Value, objects: &'a Objects) -> Vec<&'a Value> {
    let parents = |child: &Value| -> Vec<_> {
        child.list("spec.runAfter").iter().filter_map(|entry| bound_predecessor(child, entry, objects)).collect()
    };
    let (mut found, mut frontier) = (Vec::<&Value>::new(), parents(release));
    while let Some(next) = frontier.pop() {
        if found.iter().all(|known| known.uid() != next.uid()) {
            found.push(next);
            frontier.extend(parents(next));
        }
    }
    found
}

/// Whether the release failed, or cannot go on because a predecessor did.
pub fn has_failed_or_is_blocked_by_failure(release: &Value, objects: &Objects) -> bool {
    ancestors(release, objects).into_iter().chain([release]).any(|suspect| {
        let is_blocked = suspect.text("status.waiting.reason") == "PredecessorFailed";
        is_blocked
            || progress::is_rolled_back(suspect)
            || (suspect.is_finished() && suspect.text("status.phase") != "Completed")
    })
}

/// Whether the release that `entry` is bound to has got far enough for `stage`.
pub fn is_entry_met(release: &Value, entry: &Value, stage: &str, objects: &Objects) -> bool {
    let Some(predecessor) = bound_predecessor(release, entry, objects) else { return false };
    let needed: Vec<_> = if entry.flag("lockstep") {
        vec![stage]
    } else if groups::are_in_one_group(release, predecessor) {
        let block = ordinary_stages_around(release, stage, definition(release, objects));
        block.iter().find(|name| entry["pipeline"] == **name).or(block.last()).into_iter().copied().collect()
    } else if entry.has("pipeline") {
        vec![entry.text("pipeline")]
    } else {
        all_stages_of(predecessor, definition(predecessor, objects))
    };
    // A release that has completed never runs a stage that it does not have, and leaves shared ones to its group.
    let is_excused =
        |stage| predecessor.text("status.phase") == "Completed" && !progress::has_passed(predecessor, stage);
    needed.into_iter().all(|stage| {
        is_done(predecessor, stage) || (is_excused(stage) && !is_owed_by_its_group(predecessor, stage, objects))
    })
}

fn is_owed_by_its_group(release: &Value, stage: &str, objects: &Objects) -> bool {
    let is_pending = |group: &Value| group.text("status.phase") != "Completed" && !is_done(group, stage);
    is_shared(release, definitions::stage(release, stage, objects))
        && groups::group_of(release, objects).is_some_and(is_pending)
}

/// The groups that have yet to run the last shared stages of a release's completed predecessors.
pub fn unfinished_groups_of_predecessors<'a>(
    release: &'a Value,
    objects: &'a Objects,
) -> impl Iterator<Item = &'a Value> {
    let predecessors =
        release.list("spec.runAfter").iter().filter_map(|entry| bound_predecessor(release, entry, objects));
    let completed = predecessors.filter(|predecessor| predecessor.text("status.phase") == "Completed");
    completed
        .filter_map(|predecessor| groups::group_of(predecessor, objects))
        .filter(|group| group.text("status.phase") != "Completed")
}

/// The release's own stages or, if it has none, the shared ones.
fn all_stages_of<'a>(release: &'a Value, definition: &'a Value) -> Vec<&'a str> {
    let own: Vec<_> = own_stages(release, progress::stages(definition)).collect();
    if own.is_empty() { progress::stages(definition).iter().map(|stage| stage.text("name")).collect() } else { own }
}

/// The consecutive ordinary stages around `stage`.
fn ordinary_stages_around<'a>(release: &Value, stage: &str, definition: &'a Value) -> Vec<&'a str> {
    let mut blocks = progress::stages(definition).split(|stage| is_shared(release, stage));
    let block = blocks.find(|block| block.iter().any(|other| other["name"] == stage)).unwrap_or_default();
    block.iter().map(|stage| stage.text("name")).collect()
}
