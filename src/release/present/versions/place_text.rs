//! What a place has and what is on its way there, in words.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::places::{Incoming, Place, PlaceState, Step, WorkerStatus};
use crate::api::EntryOrder;
use crate::api::names::abridge;
use crate::release::model::wait::name_list;
use crate::release::present::deployed::Deployed;
use crate::release::present::overview::format_elapsed;
use crate::release::present::tone::Tone;

/// A cell has room for a commit's hash.
const MAX_VERSION_BYTES: usize = 40;

/// A cell counts the workers if there are more than this.
const MAX_NAMED_WORKERS: usize = 3;

/// The version or, for a release that has none, its object name.
pub fn version_label<'a>(version: &'a Option<String>, release: &'a str) -> &'a str {
    version.as_deref().unwrap_or(release)
}

impl Place {
    /// The whole cell, such as `1.4.1 (3d); pinned; 1.4.2 waits (Pinned)`.
    pub fn cell_text(&self, now: Timestamp) -> String {
        let is_gone = self.state != PlaceState::Empty && self.has_no_registered_worker();
        let more = Some(self.incoming.len().saturating_sub(1)).filter(|count| *count > 0);
        let more = more.map(|count| format!(", +{count} more")).unwrap_or_default();
        let parts = [
            Some(self.versions_text(now)),
            is_gone.then(|| "no longer registered".to_owned()),
            self.pin.as_ref().map(|_| "pinned".to_owned()),
            self.incoming.first().map(|first| format!("{}{more}", first.text())),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join("; ")
    }

    /// Such as `1.4.1 (3d)`, or `mixed: 1.4.2 (5m) on eu; 1.4.1 (3d) on us`.
    pub fn versions_text(&self, now: Timestamp) -> String {
        let age = |workers: &[&Deployed]| {
            let since = workers.iter().filter_map(|it| it.since).max();
            since.map(|time| format!(" ({})", format_elapsed(time, now))).unwrap_or_default()
        };
        let describe = |workers: &[&Deployed]| {
            let label = |it: &&Deployed| abridge(version_label(&it.version, &it.release), MAX_VERSION_BYTES);
            let what = workers.first().filter(|it| it.certain).map_or("uncertain".to_owned(), label);
            let on = (self.state != PlaceState::Deployed).then(|| format!(" on {}", self.worker_list(workers)));
            format!("{what}{}{}", age(workers), on.unwrap_or_default())
        };
        let groups = std::iter::once(self.uncertain()).chain(self.by_version()).filter(|it| !it.is_empty());
        let text = Vec::from_iter(groups.map(|workers| describe(&workers))).join("; ");
        match self.state {
            PlaceState::Empty => "-".to_owned(),
            PlaceState::Mixed => format!("mixed: {text}"),
            PlaceState::Deployed | PlaceState::Uncertain => text,
        }
    }

    /// What the cell has no room for: who pinned the place and why, and which release left it uncertain.
    pub fn notes(&self, now: Timestamp) -> Vec<String> {
        let pin = self.pin.iter().map(|pin| format!("{}, {} ago", pin.summary(), format_elapsed(pin.time.0, now)));
        let uncertain = self.uncertain();
        let failure = |release: &String| {
            let workers = name_list(uncertain.iter().filter(|it| it.release == *release).map(|it| &*it.worker));
            let Self { kind, name, .. } = self;
            format!(
                "{kind} {name} is uncertain on {workers}: release {release} did not succeed there, and was not undone"
            )
        };
        pin.chain(BTreeSet::from_iter(uncertain.iter().map(|it| &it.release)).into_iter().map(failure)).collect()
    }

    pub fn tone(&self) -> Tone {
        match self.state {
            PlaceState::Uncertain => Tone::Bad,
            _ if self.incoming.iter().any(|it| it.step < Step::Waiting) => Tone::Busy,
            PlaceState::Mixed => Tone::Attention,
            _ if self.pin.is_some() => Tone::Attention,
            PlaceState::Empty | PlaceState::Deployed => Tone::Plain,
        }
    }

    fn uncertain(&self) -> Vec<&Deployed> {
        self.counted().filter(|it| !it.certain).collect()
    }

    /// A worker whose stages differ is named with the stage.
    fn worker_list(&self, group: &[&Deployed]) -> String {
        let workers = BTreeSet::from_iter(group.iter().map(|it| &it.worker));
        if workers.len() > MAX_NAMED_WORKERS {
            return format!("{} workers", workers.len());
        }
        let name = |one: &&Deployed| {
            let worker = if one.worker.is_empty() { "any worker" } else { &one.worker };
            let is_whole = self.counted().filter(|it| it.worker == one.worker).all(|it| group.contains(&it));
            if is_whole { worker.to_owned() } else { format!("{worker}/{}", one.stage) }
        };
        Vec::from_iter(BTreeSet::from_iter(group.iter().map(name))).join(", ")
    }
}

impl WorkerStatus {
    pub fn title(&self) -> String {
        match (self.deployed.worker.as_str(), self.registered) {
            ("", _) => "(any)".to_owned(),
            (worker, Some(false)) => format!("{worker} (not registered)"),
            (worker, _) => worker.to_owned(),
        }
    }
}

impl Incoming {
    /// Such as `1.4.2 waits (Approval)`.
    pub fn text(&self) -> String {
        let what = match (self.step, &self.reason) {
            (Step::RollingBack, _) => "is being rolled back".to_owned(),
            (Step::Running, _) => "is running".to_owned(),
            (Step::Verifying, _) => "is being checked".to_owned(),
            (Step::Waiting, Some(reason)) => format!("waits ({reason})"),
            (Step::Waiting, None) => "is starting".to_owned(),
            (Step::Approaching, _) => "is on its way".to_owned(),
        };
        format!("{} {what}", abridge(version_label(&self.version, &self.release), MAX_VERSION_BYTES))
    }

    /// Such as `release checkout-x7k2p (1.4.2)`.
    pub fn title(&self) -> String {
        let version = self.version.as_ref().map(|version| format!(" ({version})")).unwrap_or_default();
        format!("release {}{version}", self.release)
    }
}

/// Which of the waiting releases enters the environment once its pin is gone. `None` if none waits.
pub fn describe_next_entry(place: &Place, order: EntryOrder) -> Option<String> {
    let mut waiting = Vec::from_iter(place.incoming.iter().filter(|it| it.step == Step::Waiting && !it.goes_back));
    if order == EntryOrder::Sequential {
        waiting.reverse();
    }
    // In a sequential environment, the oldest keeps its place while it lacks an approval.
    let is_ready = |it: &Incoming| !it.needs_approval || order == EntryOrder::Sequential && !it.expedited;
    let next = waiting.iter().min_by_key(|it| (!is_ready(it), !it.expedited))?;
    let when = if next.needs_approval {
        "once it is approved and its other gates are open"
    } else {
        "as soon as its other gates are open"
    };
    let others = name_list(waiting.iter().map(|it| &*it.release).filter(|name| *name != next.release));
    let others = if others.is_empty() { others } else { format!(" Also waiting: {others}.") };
    Some(format!("Next, {} enters {} {when}.{others}", next.title(), place.name))
}

#[cfg(test)]
mod tests {
    use super::super::examples::{calendar, day, history, without_releases};
    use super::super::history::NameHistory;
    use super::super::places::NameStatus;
    use super::*;

    fn production(history: &NameHistory, registered: Option<&str>) -> Place {
        let registered = registered.map(|names| names.split(' ').map(str::to_owned).collect());
        NameStatus::of(history, Some(&calendar()), registered.as_ref()).places.pop().unwrap()
    }

    #[test]
    fn a_cell_says_what_the_workers_have_and_what_is_on_its_way() {
        let cases = [
            ("wait:Approval", "-; 1 waits (Approval)"),
            ("eu us", "1 (8d)"),
            ("eu us; eu us~", "mixed: 2 (7d) on eu; 1 (8d) on us"),
            ("eu us; eu us?", "mixed: 2 (7d) on eu; 1 (8d) on us; 2 is running"),
            ("eu us; eu us!", "uncertain (7d) on us; 2 (7d) on eu"),
            ("eu us; eu us! -eu -us", "1 (7d)"),
            ("a b c d e; a b c d e~", "mixed: 2 (7d) on 4 workers; 1 (8d) on e"),
            ("eu; wait:Frozen; wait:Approval; building", "1 (8d); 3 waits (Approval), +2 more"),
            ("eu; building", "1 (8d); 2 is on its way"),
            ("eu us; eu us~; back:1 eu us; wait:Pinned", "1 (6d); pinned; 4 waits (Pinned)"),
            ("eu us; eu us; back:1 eu us~", "mixed: 1 (6d) on eu; 2 (7d) on us; pinned"),
            ("eu us; eu us~; back:1 eu us~", "1 (6d); pinned"),
        ];
        for (text, expected) in cases {
            assert_eq!(production(&history(text), None).cell_text(day(10)), expected, "{text}");
        }
    }

    #[test]
    fn a_worker_that_is_no_longer_registered_counts_only_if_there_is_no_other() {
        let cases = [
            ("eu us; eu", "eu us", "mixed: 2 (7d) on eu; 1 (8d) on us"),
            ("eu us; eu", "eu", "2 (7d)"),
            ("eu us!; eu", "eu", "2 (7d)"),
            ("us", "eu", "1 (8d); no longer registered"),
            ("single import:", "eu", "1 (8d)"),
        ];
        for (text, registered, expected) in cases {
            assert_eq!(production(&history(text), Some(registered)).cell_text(day(10)), expected, "{text}");
        }
    }

    #[test]
    fn an_uncertain_worker_has_no_version_and_a_note_names_the_release() {
        let place = production(&history("eu; eu!"), None);
        let json = serde_json::json!(place);
        assert_eq!([&json["version"], &json["workers"][0]["version"]], [&serde_json::Value::Null; 2]);
        let note =
            "environment production is uncertain on eu: release cart-2 did not succeed there, and was not undone";
        assert_eq!(place.notes(day(10)), [note]);
    }

    #[test]
    fn the_row_is_the_same_without_the_calendar_and_without_any_release() {
        let whole = history("eu us; eu us~; eu! us~; back:1 eu us~");
        let row = |history: &NameHistory, calendar| serde_json::json!(NameStatus::of(history, calendar, None));
        let (calendar, deleted) = (calendar(), without_releases(&whole));
        let expected = row(&whole, Some(&calendar));
        assert_eq!(expected["places"][1]["pin"]["by"], "ann");
        assert_eq!(
            [row(&whole, None), row(&deleted, Some(&calendar)), row(&deleted, None)],
            [0; 3].map(|_| expected.clone())
        );
    }

    #[test]
    fn a_calendar_without_environments_shows_its_stages() {
        let mut calendar = calendar();
        calendar.environments.clear();
        calendar.pipelines.iter_mut().for_each(|stage| stage.environment = None);
        let status = NameStatus::of(&history("migrate:eu eu; eu?"), Some(&calendar), None);
        let cells = Vec::from_iter(status.places.iter().map(|it| format!("{} {}", it.name, it.cell_text(day(10)))));
        assert_eq!(cells, ["build 2 (7d)", "preview -", "migrate 1 (8d)", "deploy 1 (8d); 2 is running"]);
    }

    #[test]
    fn after_an_unpin_the_newest_approved_release_enters_unless_the_order_is_sequential() {
        let cases = [
            ("eu", EntryOrder::Newest, ""),
            ("wait:Pinned; wait:Pinned", EntryOrder::Newest, "cart-2 (2) enters production as soon as"),
            ("wait:Pinned; wait:Pinned/digest", EntryOrder::Newest, "cart-1 (1) enters production as soon as"),
            ("wait:Pinned/digest; building", EntryOrder::Newest, "cart-1 (1) enters production once it is approved"),
            ("wait:Pinned/digest; wait:Pinned", EntryOrder::Sequential, "cart-1 (1) enters production once it is"),
        ];
        for (text, order, expected) in cases {
            let found = describe_next_entry(&production(&history(text), None), order).unwrap_or_default();
            assert!(found.contains(expected) && found.is_empty() == expected.is_empty(), "{text}: {found}");
        }
    }
}
