use std::sync::Arc;

use super::*;
use crate::release::present::versions::NameHistory;
use crate::release::present::versions::examples::{calendar, history, without_releases};

/// What production has, as `worker=version`, with `?` for a worker that is uncertain. A stage other than `deploy` is
/// named.
fn production(history: &NameHistory, calendar: Option<&ReleaseCalendarSpec>) -> String {
    let word = |it: &Deployed| {
        let stage = if it.stage == "deploy" { String::new() } else { format!("{}:", it.stage) };
        format!("{stage}{}={}", it.worker, it.version.as_deref().filter(|_| it.certain).unwrap_or("?"))
    };
    let all = history.deployed(calendar);
    Vec::from_iter(all.iter().filter(|it| it.environment.as_deref() == Some("production")).map(word)).join(" ")
}

#[track_caller]
fn assert_same_from_every_source(history: &NameHistory, text: &str) {
    let (calendar, unrecorded) = (calendar(), NameHistory { record: None, ..history.clone() });
    let expected = history.deployed(Some(&calendar));
    assert_eq!(unrecorded.deployed(Some(&calendar)), expected, "{text}, from the releases");
    assert_eq!(history.deployed(None), expected, "{text}, without the calendar");
    if history.releases.iter().all(|release| release.is_settled()) {
        assert_eq!(without_releases(history).deployed(Some(&calendar)), expected, "{text}, from the record");
    }
}

#[test]
fn each_worker_has_what_last_ran_there_and_the_record_alone_says_the_same() {
    let cases = [
        ("nothing yet", "building", ""),
        ("a skipped region", "eu us; eu us~; eu us~; eu us~", "eu=4 us=1"),
        ("the middle of a wave", "eu us; eu us?", "eu=2 us=1"),
        ("a failed deploy", "eu us; eu us!", "eu=2 us=?"),
        ("a failed deploy that was retried", "eu us; eu us! us", "eu=2 us=2"),
        ("a failed deploy that was undone", "eu us; eu us! -us -eu", "eu=1 us=1"),
        ("a failed deploy that the next release skipped", "eu us; eu us!; eu us~; eu us~", "eu=4 us=?"),
        ("a failed rollback", "eu us; eu us -us -eu!", "eu=? us=1"),
        ("a failed rollback of a failed deploy", "eu; eu! -eu!", "eu=?"),
        ("a rollback after a failed deploy", "eu; eu!; eu -eu", "eu=1"),
        ("a rollback after a failed rollback", "eu; eu -eu!; eu -eu", "eu=2"),
        ("a rollback to a skipped region's version", "eu us; eu us~; eu us -eu -us", "eu=2 us=1"),
        ("many rollbacks", "eu; eu -eu; eu -eu; eu -eu; eu -eu; eu -eu; eu -eu", "eu=1"),
        ("a rollback to nothing", "eu -eu", ""),
        ("a skipped migration", "migrate:eu eu; eu", "eu=2"),
        ("a migration that a rollback left", "eu; migrate:eu eu! -eu", "eu=1"),
        ("a Single policy that moved", "single eu; single us", "us=2"),
        ("a Single policy that failed over", "single eu; single eu! us", "us=2"),
        ("a Single policy that moved and was undone", "single eu; single us -us", "us=1"),
        ("a worker that only a rollback has left", "single eu; single us -us; eu; eu", "eu=4 us=1"),
        ("an import", "import:eu import:us", "eu=1 us=1"),
        ("an import that one worker keeps", "import:eu import:us; eu us~", "eu=2 us=1"),
        ("a rollback to an import", "import:eu; eu! -eu", "eu=1"),
        ("an import on any worker", "import:; single us", "us=2"),
        ("a rollback to an import on any worker", "import:; single us -us", "us=1"),
        ("a go-back", "eu us; eu us~; eu us; back:1 eu us", "eu=1 us=1"),
        ("a go-back that failed", "eu us; eu us; back:1 eu us!", "eu=1 us=?"),
        ("a go-back that was undone", "eu; eu; back:1 eu! -eu", "eu=2"),
        ("a release after a go-back", "eu; eu; back:1 eu; eu", "eu=4"),
    ];
    for (what, text, expected) in cases {
        assert_eq!(production(&history(text), Some(&calendar())), expected, "{what}");
        assert_same_from_every_source(&history(text), what);
    }
}

#[test]
fn after_any_history_each_worker_has_what_its_runs_and_rollbacks_left() {
    let mut random = fastrand::Rng::with_seed(16);
    for _ in 0..200 {
        // For each worker: what it has, and what a rollback would return to.
        let (mut releases, mut workers) = (Vec::new(), BTreeMap::<&str, (Option<String>, Option<String>)>::new());
        for version in (1..=random.u8(1..9)).map(|number| number.to_string()) {
            let mut words = Vec::new();
            for worker in ["eu", "us"] {
                let ((has, restorable), unknown) = (workers.entry(worker).or_default(), Some("?".to_owned()));
                let runs;
                (runs, *has, *restorable) = match random.u8(..6) {
                    0 => ("w~", has.clone(), restorable.clone()),
                    1 => ("w!", unknown, restorable.clone()),
                    2 => ("w! -w", restorable.clone(), restorable.clone()),
                    3 => ("w -w", restorable.clone(), restorable.clone()),
                    4 => ("w -w!", unknown, Some(version.clone())),
                    _ => ("w", Some(version.clone()), Some(version.clone())),
                };
                words.push(runs.replace('w', worker));
            }
            releases.push(words.join(" "));
        }
        let expected = workers.iter().filter_map(|(worker, (has, _))| Some(format!("{worker}={}", has.as_ref()?)));
        let text = releases.join("; ");
        assert_eq!(production(&history(&text), None), Vec::from_iter(expected).join(" "), "{text}");
        assert_same_from_every_source(&history(&text), &text);
    }
}

#[test]
fn where_no_stage_has_a_rollback_a_skipped_migration_says_nothing_of_the_version() {
    let cases = [
        ("migrate:eu eu", "eu=1 migrate:eu=1"),
        ("migrate:eu eu; eu; eu; eu", "eu=4"),
        ("migrate:eu eu; migrate:eu eu?", "eu=1 migrate:eu=2"),
        ("migrate:eu eu; migrate:eu eu; back:1 eu", "eu=1"),
    ];
    for (text, expected) in cases {
        let mut history = NameHistory { record: None, ..history(text) };
        let statuses = history.releases.iter_mut().filter_map(|release| Arc::make_mut(release).status.as_mut());
        statuses.flat_map(|status| &mut status.stages).for_each(|stage| stage.has_rollback = false);
        assert_eq!(production(&history, None), expected, "{text}");
    }
}

#[test]
fn a_record_that_lists_neither_stages_nor_versions_still_says_what_is_where() {
    let mut history = without_releases(&history("eu us; eu us~"));
    for deployment in &mut Arc::make_mut(history.record.as_mut().unwrap()).spec.deployments {
        (deployment.stages, deployment.version) = Default::default();
    }
    assert_eq!(production(&history, Some(&calendar())), "eu=2 us=1");
    let versions = Vec::from_iter(history.deployed(None).into_iter().filter_map(|it| it.version));
    assert_eq!(versions, ["2", "2", "1"]);
}

#[test]
fn after_going_back_a_stage_that_was_added_since_keeps_its_version() {
    let mut history = NameHistory { record: None, ..history("eu; migrate:eu eu; back:1 eu") };
    for release in &mut history.releases {
        let (goes_back, status) = (release.goes_back(), Arc::make_mut(release).status.as_mut().unwrap());
        status.stages.iter_mut().for_each(|stage| stage.has_rollback = true);
        status.stages.retain(|stage| !goes_back || stage.name != "migrate");
    }
    assert_eq!(production(&history, None), "eu=1 migrate:eu=2");
}

#[test]
fn going_back_shows_even_if_only_a_stage_that_it_leaves_out_has_a_rollback() {
    let mut history = NameHistory { record: None, ..history("migrate:eu eu; migrate:eu eu; back:1 eu") };
    let statuses = history.releases.iter_mut().filter_map(|release| Arc::make_mut(release).status.as_mut());
    statuses.flat_map(|status| &mut status.stages).for_each(|stage| stage.has_rollback = stage.name == "migrate");
    assert_eq!(production(&history, None), "eu=1");
}
