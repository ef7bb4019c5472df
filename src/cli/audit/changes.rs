//! What an action changed, in words.

use crate::api::{Difference, Verb};
use crate::backup::audit::{AuditEntry, AuditedAction};

/// Empty for all but an Amend, a GoBack and an Unpin.
pub fn describe(entry: &AuditEntry) -> String {
    match (&entry.environment, &entry.goes_back_to) {
        (Some(environment), Some(old)) => format!("environment {environment}: back to release {old}"),
        (Some(environment), None) if entry.action == AuditedAction::Action(Verb::Unpin) => {
            format!("environment {environment}: unpin")
        }
        _ => Vec::from_iter(entry.changes.iter().map(format_difference)).join("; "),
    }
}

fn format_difference(Difference { field, from, to }: &Difference) -> String {
    let [from, to] = [from, to].map(|side| side.as_ref().map_or("none".to_owned(), |text| format!("\"{text}\"")));
    format!("{field}: {from} -> {to}")
}
