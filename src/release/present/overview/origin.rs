//! What sets apart a release that goes back or is imported, in words.

use crate::api::ReleaseEvent;

/// Labels and their values. Empty for an ordinary release.
pub fn origin_facts(release: &ReleaseEvent) -> Vec<(&'static str, String)> {
    let imported = release.spec.imported.iter().map(|import| {
        let there = Some(import.environments.join(", ")).filter(|names| !names.is_empty());
        (
            "Imported",
            format!("it runs nothing, and records what {} had before", there.as_deref().unwrap_or("the workers")),
        )
    });
    let goes_back = release.spec.go_back.iter().map(|go_back| {
        let is_unpinned = release.execution().go_back.as_ref().is_some_and(|status| status.unpinned);
        let remark = if is_unpinned { ", which has been unpinned since" } else { "" };
        ("Goes back", format!("to release {}, in environment {}{remark}", go_back.release, go_back.environment))
    });
    let gates = release.execution().go_back.iter().map(|status| match &status.gated_because {
        Some(why) => ("Gates", format!("it must pass them all, since {why}")),
        None => ("Gates", "none, since that release completed there with every approval that it needed".to_owned()),
    });
    imported.chain(goes_back).chain(gates).collect()
}
