use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{History, Increment, Report, Tracker};
use crate::api::{ReleaseEvent, labels};

/// Every time in these tests is a number of hours after the start of the period.
fn hour(hours: i64) -> Timestamp {
    "2027-01-04T00:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_hours(hours)
}

/// A finished release of `cart`, whose calendar has `build`, and then `deploy` and `check` in production. Each word of
/// `story` is `what@hour`: an action, `stage=Status`, or `undo=Status` for the rollback of `deploy`.
fn release(name: &str, created: i64, story: &str) -> Value {
    let (mut records, mut actions) = (Vec::<Value>::new(), Vec::new());
    let environment = |stage| (stage != "build").then_some("production");
    for (what, time) in story.split_whitespace().map(|word| word.split_once('@').unwrap()) {
        let time = hour(time.parse().unwrap());
        let Some((stage, status)) = what.split_once('=') else {
            actions.push(json!({"name": what, "uid": what, "action": what, "by": "ann", "time": time}));
            let moved_past = records.iter_mut().filter(|it| what == "Retry" && it["status"] != "Completed");
            moved_past.for_each(|record| record["resumed"] = json!(true));
            continue;
        };
        let check = (stage == "check").then_some(if status == "Completed" { "Verified" } else { "CheckFailed" });
        records.push(json!({
            "pipeline": stage, "rollbackOf": (stage == "undo").then_some("deploy"), "environment": environment(stage),
            "attempt": 1, "cluster": "eu", "uid": check.is_none().then_some("u"), "reason": check,
            "status": status, "observedTime": time,
        }));
    }
    let stages = ["build", "deploy", "check"]
        .map(|it| json!({"name": it, "state": "NotStarted", "environment": environment(it)}));
    json!({
        "metadata": {"namespace": "team", "name": name, "uid": name, "creationTimestamp": hour(created)},
        "spec": {"calendar": "shop"},
        "status": {
            "phase": "Completed", "releaseName": "cart", "firstSeen": hour(created), "stages": stages,
            "pipelineRuns": records, "actions": actions,
        },
    })
}

/// A release that goes back `to` another, after the one that was created at `after` had entered.
fn going_back(to: &str, after: i64, created: i64, story: &str) -> Value {
    let mut release = release(&format!("back-{created}"), created, story);
    let order = json!({"time": hour(after), "arrival": 0, "goBacks": 1});
    release["spec"]["goBack"] = json!({"action": "a", "release": to, "environment": "production"});
    release["status"]["goBack"] = json!({"release": to, "environment": "production", "order": order});
    release
}

fn with(mut release: Value, edit: impl FnOnce(&mut Value)) -> Value {
    edit(&mut release);
    release
}

fn committed(release: Value, time: &str) -> Value {
    with(release, |it| it["metadata"]["annotations"] = json!({labels::COMMIT_TIME: time}))
}

fn parse(release: &Value) -> ReleaseEvent {
    serde_json::from_value(release.clone()).unwrap()
}

/// Over two weeks.
fn report(releases: &[Value]) -> Report {
    let mut history = History::default();
    releases.iter().for_each(|release| history.add(&parse(release)));
    history.report(hour(0), hour(14 * 24))
}

fn small_history() -> Vec<Value> {
    vec![
        // An import counts for nothing.
        with(release("v0", 0, "deploy=Completed@0 check=Completed@0"), |it| it["spec"]["imported"] = json!({})),
        // Committed at 4 and deployed at 12: a lead time of 8 hours.
        committed(release("v1", 10, "build=Completed@10 deploy=Completed@11 check=Completed@12"), &hour(4).to_string()),
        // Its own retry passes, so it is no failure. Created at 20 and deployed at 23: 3 hours.
        release("v2", 20, "deploy=Failed@21 deploy=Completed@22 check=Completed@23"),
        // It never reaches production.
        release("v3", 30, "build=Failed@31"),
        // A failure, and no deployment. Its check fails at 42, and it is rolled back at 43: 1 hour to restore.
        release("v4", 40, "deploy=Completed@41 check=Failed@42 undo=Completed@43"),
        // Deployed at 52: a lead time of 2 hours. Ann has it rolled back by 56: a failure, with 4 hours to restore.
        release("v5", 50, "deploy=Completed@51 check=Completed@52 Rollback@55 undo=Completed@56"),
        // Deployed at 65: a lead time of 5 hours. Going back ends at 75: a failure, with 10 hours to restore.
        release("v6", 60, "deploy=Completed@61 check=Completed@65"),
        going_back("v2", 60, 74, "deploy=Completed@75 check=Skipped@74"),
        // A failure at 81, without a rollback. The next release is deployed at 96: 15 hours to restore.
        release("v7", 80, "deploy=Failed@81"),
        // A lead time of 6 hours.
        release("v8", 90, "deploy=Completed@91 check=Completed@96"),
        // A failure that has not ended.
        release("v9", 100, "deploy=Rollback@101 undo=Failed@102"),
    ]
}

#[test]
fn a_small_history_has_the_figures_that_are_worked_out_here() {
    let expected = json!([{
        "namespace": "team", "name": "cart", "calendar": "shop", "environment": "production",
        // v1, v2, v5, v6 and v8, in two weeks.
        "deployments": 5, "deploymentsPerWeek": 2.5,
        // The median of 2, 3, 5, 6 and 8 hours.
        "leadTimeSeconds": 5 * 3600,
        // The five deployments, and v4, v7 and v9. Of those, v4, v5, v6, v7 and v9 failed.
        "changes": 8, "failures": 5, "changeFailureRate": 0.625,
        // The median of 1, 4, 10 and 15 hours. v9 is left.
        "timeToRestoreSeconds": 7 * 3600, "notRestored": 1,
    }]);
    assert_eq!(json!(report(&small_history()).figures), expected);

    // Neither the order matters, nor further copies, nor one that is out of date.
    for seed in 0..20 {
        let outdated = release("v5", 50, "deploy=Completed@51 check=Completed@52");
        let mut copies = [small_history(), small_history(), vec![outdated]].concat();
        fastrand::Rng::with_seed(seed).shuffle(&mut copies);
        assert_eq!(json!(report(&copies).figures), expected, "seed {seed}");
    }
}

/// Deployments, changes, failures, and the hours to restore.
fn counts(releases: &[Value]) -> (usize, usize, usize, Option<i64>) {
    let figures = report(releases).figures.pop();
    let hours = |seconds| seconds / 3600;
    figures
        .map_or((0, 0, 0, None), |it| (it.deployments, it.changes, it.failures, it.time_to_restore_seconds.map(hours)))
}

#[test]
fn a_release_counts_once_however_it_goes() {
    let cases = [
        ("deploy=Completed@1", (0, 0, 0, None)),
        ("deploy=Cancelled@1", (0, 0, 0, None)),
        ("deploy=Skipped@1 check=Completed@2", (0, 0, 0, None)),
        ("deploy=Cancelled@1 Rollback@2 undo=Completed@3", (0, 1, 1, Some(2))),
        ("deploy=Failed@1 deploy=Failed@2", (0, 1, 1, None)),
        ("deploy=Failed@1 Retry@2 deploy=Completed@3 check=Completed@4", (1, 1, 1, Some(3))),
        ("deploy=Rollback@1 undo=Completed@2 Retry@3 deploy=Completed@4 check=Completed@5", (1, 1, 1, Some(1))),
        ("deploy=Rollback@1 undo=Failed@2 Rollback@3 undo=Completed@4", (0, 1, 1, Some(3))),
        // The Retry is for another environment.
        ("deploy=Failed@1 deploy=Completed@2 check=Completed@3 Retry@5", (1, 1, 0, None)),
        // Another environment failed, and took this one with it.
        ("deploy=Completed@1 check=Completed@2 undo=Completed@3", (1, 1, 0, None)),
        ("deploy=Completed@-2 check=Completed@-1 Rollback@3 undo=Completed@4", (0, 0, 0, None)),
    ];
    for (story, expected) in cases {
        assert_eq!(counts(&[release("a", -3, story)]), expected, "{story}");
    }
}

#[test]
fn a_rollout_is_deployed_once_its_last_replica_is() {
    let rollout = |replicas: i32| {
        with(release("a", 0, "deploy=Completed@3 deploy=Completed@1 check=Skipped@1"), |it| {
            for replica in 0..2 {
                let record = &mut it["status"]["pipelineRuns"][replica];
                (record["replica"], record["replicas"]) = (json!(replica), json!(replicas));
            }
        })
    };
    assert_eq!(report(&[rollout(2)]).figures[0].lead_time_seconds, Some(3 * 3600));
    assert_eq!(report(&[rollout(3)]).figures, []);
}

#[test]
fn going_back_marks_only_the_deployment_that_it_replaces() {
    let (a, b) = (
        release("a", 0, "deploy=Completed@1 check=Completed@1"),
        release("b", 2, "deploy=Completed@3 check=Failed@3 undo=Completed@4"),
    );
    let done = "deploy=Completed@6 check=Skipped@5";
    let cases = [
        (vec![a.clone(), going_back("old", 0, 5, "")], (1, 1, 0, None)),
        (vec![a.clone(), going_back("old", 0, 5, "deploy=Failed@6")], (1, 1, 1, None)),
        (vec![a.clone(), going_back("old", 0, 5, done)], (1, 1, 1, Some(5))),
        // The release that it replaces has been deleted.
        (vec![a.clone(), going_back("old", 2, 5, done)], (1, 1, 0, None)),
        // b was rolled back, so the environment had a again.
        (vec![a.clone(), b.clone(), going_back("old", 2, 5, done)], (1, 2, 2, Some(3))),
        (vec![a, b, going_back("a", 2, 5, done)], (1, 2, 1, Some(1))),
    ];
    for (number, (releases, expected)) in cases.into_iter().enumerate() {
        assert_eq!(counts(&releases), expected, "case {number}");
    }
}

#[test]
fn a_calendar_without_environments_counts_as_one_also_in_format_1() {
    let plain = |name, created, story, phase| {
        with(release(name, created, story), |it| {
            let records = it["status"]["pipelineRuns"].as_array_mut().unwrap();
            records.iter_mut().for_each(|record| record["environment"] = Value::Null);
            (it["status"]["stages"], it["status"]["phase"]) = (json!([]), json!(phase));
        })
    };
    let failed = plain("a", 0, "build=Completed@1 deploy=Failed@2", "Failed");
    let releases = [failed, plain("b", 3, "build=Completed@4 deploy=Completed@5", "Completed")];
    assert_eq!((counts(&releases), &report(&releases).figures[0].target.environment), ((1, 2, 1, Some(3)), &None));
}

#[test]
fn a_commit_time_that_makes_no_sense_is_ignored_with_a_note() {
    let cases = [
        ("2027-01-04T01:00:00+02:00\n", 3, ""),
        ("yesterday", 2, "is not a time"),
        ("2027-01-03T00:00:00", 2, "is not a time"),
        ("1970-01-01T00:00:00Z", 2, "is before the year 2000"),
        ("2027-01-04T01:00:00Z", 2, "is after the release was created"),
    ];
    for (time, hours, note) in cases {
        let report = report(&[committed(release("a", 0, "deploy=Completed@1 check=Completed@2"), time)]);
        assert_eq!(report.figures[0].lead_time_seconds, Some(hours * 3600), "{time}");
        assert!(report.notes.concat().contains(note) && report.notes.is_empty() == note.is_empty(), "{report:?}");
    }
}

/// The release before its first record, after each further one, and as it finished.
fn states(release: &Value) -> Vec<ReleaseEvent> {
    let records = release["status"]["pipelineRuns"].as_array().unwrap();
    let after = |count| {
        with(release.clone(), |it| {
            (it["status"]["phase"], it["status"]["pipelineRuns"]) = (json!("Running"), json!(records[..count]));
        })
    };
    (0..=records.len()).map(after).chain([release.clone()]).map(|state| parse(&state)).collect()
}

#[test]
fn the_counters_agree_with_the_report_wherever_the_hub_restarts() {
    let steps = Vec::from_iter(small_history().iter().flat_map(states));
    for restart in 0..steps.len() {
        let (mut tracker, mut stored, mut counted) = (Tracker::default(), Vec::<&ReleaseEvent>::new(), Vec::new());
        for (step, new) in steps.iter().enumerate() {
            if step == restart {
                tracker = Tracker::default();
                stored.iter().rev().for_each(|listed| counted.extend(tracker.observe(None, Some(listed))));
            }
            let old = stored.pop_if(|last| last.metadata.uid == new.metadata.uid);
            counted.extend(tracker.observe(old, Some(new)));
            stored.push(new);
        }
        let word = |(_, increment): &(_, Increment)| match increment {
            Increment::Change => "change".to_owned(),
            Increment::Deployment(time) => format!("lead{}", time.as_hours()),
            Increment::Failure => "failure".to_owned(),
            Increment::Restoration(time) => format!("restore{}", time.as_hours()),
        };
        let expected = "change lead8 change lead3 change failure restore1 change lead2 failure restore4 change lead5 \
                        failure restore10 change failure restore15 change lead6 change failure";
        assert_eq!(Vec::from_iter(counted.iter().map(word)).join(" "), expected, "a restart before step {restart}");
    }
}

#[test]
fn a_failure_is_seen_to_end_after_its_release_is_deleted() {
    let (failed, next) =
        (parse(&release("a", 0, "deploy=Failed@1")), states(&release("b", 2, "deploy=Completed@3 check=Completed@4")));
    let mut tracker = Tracker::default();
    for (old, new) in [(None, Some(&failed)), (None, Some(&next[1])), (Some(&failed), None)] {
        assert_eq!(tracker.observe(old, new), []);
    }
    let counted = tracker.observe(Some(&next[1]), Some(&next[2]));
    assert_eq!(counted[0].1, Increment::Restoration(SignedDuration::from_hours(3)));
}

#[test]
fn a_trend_has_the_figures_of_each_week_and_of_all_of_them_together() {
    let mut history = History::default();
    let stories = [
        (0, "deploy=Completed@1 check=Completed@2"),
        (400, "deploy=Failed@401"),
        (410, "deploy=Completed@411 check=Completed@414"),
    ];
    for (created, story) in stories {
        history.add(&parse(&release(
            &format!("cart-{created}"),
            created,
            &format!("build=Completed@{created} {story}"),
        )));
    }
    let trend = history.trend(|_| true, hour(3 * 168), 3);
    let weeks = Vec::from_iter(trend.weeks.iter().map(|it| it.as_ref().map(|it| (it.deployments, it.failures))));
    assert_eq!(weeks, [Some((1, 0)), None, Some((1, 1))]);
    let whole = trend.whole.unwrap();
    assert_eq!((whole.deployments, whole.changes, whole.lead_time_seconds), (2, 3, Some(3 * 3600)));
    assert_eq!(history.trend(|_| true, hour(3 * 168), 2).whole.unwrap().deployments, 1);
    assert!(history.trend(|_| false, hour(3 * 168), 3).whole.is_none());
}
