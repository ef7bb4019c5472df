use serde_json::{Value, json};

use super::*;
use crate::api::ReleaseGroup;
use crate::api::StageGraph;
use crate::release::model::completed_runs::CompletedRuns;

/// `runs` is a list of words: `eu` for a run that completed on that worker, `eu!` for one that failed, and `-eu` for a
/// rollback.
fn release(version: i64, runs: &str) -> ReleaseEvent {
    let record = |run: &str| {
        let (cluster, status) = (run.trim_matches(['-', '!']), if run.ends_with('!') { "Failed" } else { "Completed" });
        let (pipeline, undone) = if run.starts_with('-') { ("undo", Some("deploy")) } else { ("deploy", None) };
        let results = json!({"from": cluster});
        json!({
            "pipeline": pipeline, "rollbackOf": undone, "attempt": 1, "cluster": cluster, "status": status,
            "results": results,
        })
    };
    let (name, records): (_, Value) = (format!("v{version}"), runs.split_whitespace().map(record).collect());
    serde_json::from_value(json!({
        "metadata": {"namespace": "team", "name": name},
        "spec": {
            "calendar": "shop", "releaseName": "cart",
            "params": [{"name": "version", "value": version.to_string()}],
        },
        "status": {"key": name, "firstSeen": "2027-01-01T00:00:00Z", "arrival": version, "pipelineRuns": records},
    }))
    .unwrap()
}

fn record_of<'a>(releases: impl IntoIterator<Item = &'a ReleaseEvent>) -> Option<DeploymentRecord> {
    releases.into_iter().fold(None, |stored, release| {
        updated_record(stored.as_ref(), &CompletedRuns::own(release), |_| false).or(stored)
    })
}

/// The release that a rollback of `v9` returns to on `eu`, on `us`, and on any worker.
fn before_v9(stored: Option<&DeploymentRecord>, live: &[ReleaseEvent]) -> [Option<String>; 3] {
    let all_runs: Vec<_> = live.iter().rev().map(CompletedRuns::own).collect();
    [Some("eu"), Some("us"), None].map(|cluster| {
        Some(previous_deployment(stored, &all_runs, &["v9"].into(), StageTarget { stage: "deploy", cluster })?.release)
    })
}

#[test]
fn a_worker_returns_to_the_last_run_that_completed_there_and_was_not_undone() {
    let cases: [(&[&str], _); _] = [
        (&[], [None, None, None]),
        (&["eu us", "eu"], [Some("v2"), Some("v1"), Some("v2")]),
        (&["eu us", "eu us!"], [Some("v2"), Some("v1"), Some("v2")]),
        (&["eu us", "eu us -eu"], [Some("v1"), Some("v2"), Some("v2")]),
        (&["eu us", "eu us -eu! -us"], [Some("v2"), Some("v1"), Some("v2")]),
        (&["eu", "eu -eu eu"], [Some("v2"), None, Some("v2")]),
        (&["eu", "eu -eu", "eu -eu", "eu -eu", "eu -eu", "eu -eu", "eu -eu"], [Some("v1"), None, Some("v1")]),
        (&["us", "eu", "eu", "eu"], [Some("v4"), Some("v1"), Some("v4")]),
    ];
    for (runs, expected) in cases {
        let mut releases: Vec<_> = (1..).zip(runs).map(|(version, runs)| release(version, runs)).collect();
        releases.push(release(9, "eu us"));
        let expected = expected.map(|name| name.map(String::from));
        assert_eq!(before_v9(None, &releases), expected, "{runs:?}, from the releases");
        assert_eq!(before_v9(record_of(&releases).as_ref(), &[]), expected, "{runs:?}, from the record");
        assert_eq!(record_of(releases.iter().rev()), record_of(&releases), "{runs:?}, in any order");
    }
}

#[test]
fn adding_the_same_releases_again_and_again_comes_to_rest() {
    // The second is no longer needed, and the first is the last undone one that has room.
    let runs = ["us -us", "eu", "eu", "eu", "us"];
    let releases = Vec::from_iter((1..).zip(runs).map(|(version, runs)| release(version, runs)));
    let stored = record_of(&releases);
    for release in &releases {
        assert_eq!(updated_record(stored.as_ref(), &CompletedRuns::own(release), |_| false), None);
    }
}

#[test]
fn a_stale_copy_of_a_release_changes_nothing() {
    let (before, after) = ([release(1, "eu"), release(2, "eu")], [release(1, "eu"), release(2, "eu -eu")]);
    let stored = record_of(&after);
    assert_eq!(updated_record(stored.as_ref(), &CompletedRuns::own(&before[1]), |_| false), None);
    assert_eq!(before_v9(stored.as_ref(), &before)[0].as_deref(), Some("v1"));
    assert_eq!(before_v9(record_of(&before).as_ref(), &after)[0].as_deref(), Some("v1"));
}

#[test]
fn each_worker_keeps_its_own_results_and_the_params_that_it_ran_with() {
    let mut amended = release(1, "eu us");
    let status = amended.status.as_mut().unwrap();
    let amendment = json!({
        "action": "a", "by": "ann", "time": "2027-01-01T00:00:00Z", "params": [{"name": "version", "value": "2"}],
    });
    status.amendments.push(serde_json::from_value(amendment).unwrap());
    status.execution.pipeline_runs[1].amendment = 1;

    let seen = |it: Deployment| json!([it.targets, it.params[0].value, it.results]);
    let expected = [
        json!([[{"stage": "deploy", "cluster": "us", "results": {"from": "us"}}], "2", {"from": "eu"}]),
        json!([[{"stage": "deploy", "cluster": "eu"}], "1", {"from": "eu"}]),
    ];
    assert_eq!(Vec::from_iter(CompletedRuns::own(&amended).deployments().into_iter().map(seen)), expected);
}

#[test]
fn a_stage_keeps_the_results_that_it_got_from_a_shared_stage() {
    let mut member = release(1, "eu");
    let shared = json!({
        "pipeline": "open", "attempt": 1, "cluster": "eu", "status": "Completed", "shared": true,
        "results": {"ticket": "T-1"}, "omittedResults": ["report"],
    });
    member.status.as_mut().unwrap().execution.pipeline_runs.insert(0, serde_json::from_value(shared).unwrap());
    let stages: Vec<_> = serde_json::from_value(json!([{"name": "open"}, {"name": "deploy"}])).unwrap();
    let graph = StageGraph::new(&stages).unwrap();

    let deployment = CompletedRuns::own(&member).in_graph(Some(&graph)).deployments().remove(0);
    assert_eq!(json!(deployment.targets), json!([{"stage": "deploy", "cluster": "eu", "results": {"ticket": "T-1"}}]));
    assert_eq!(deployment.omitted, ["report"]);
}

#[test]
fn a_record_stays_within_its_size_limit_and_names_what_it_omits() {
    let large = |version: i64| {
        let mut release = release(version, &format!("worker{version}"));
        release.spec.params[0].value = "x".repeat(250_000);
        release
    };
    let stored = record_of(&Vec::from_iter((1..=8).map(large))).unwrap();
    assert!(json!(stored).to_string().len() <= MAX_BYTES);
    let omitted: Vec<_> = stored.spec.deployments.iter().map(|it| it.omitted.join("")).collect();
    assert_eq!(omitted, ["", "", "", "", "version", "version", "version", "version"]);
}

#[test]
fn a_shared_stage_returns_to_the_group_that_last_completed_it_whichever_ended_last() {
    let group = |leader: &str, [deploy, close]: [u32; 2]| {
        let record = |(stage, second)| {
            let end = format!("2027-01-01T00:00:0{second}Z");
            json!({
                "pipeline": stage, "attempt": 1, "cluster": "eu", "status": "Completed", "leader": leader,
                "observedTime": end,
            })
        };
        let (spec, records) = (
            json!({"calendar": "shop", "group": "g", "number": 1}),
            [("deploy", deploy), ("close", close)].map(record),
        );
        serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": {"pipelineRuns": records}})).unwrap()
    };
    let leaders = [1, 2, 3].map(|version| release(version, ""));
    let groups: [ReleaseGroup; 3] = [group("v1", [1, 9]), group("v2", [2, 8]), group("v3", [3, 7])];
    let all_runs: Vec<_> =
        leaders.iter().zip(&groups).map(|(leader, group)| CompletedRuns::shared(leader, group)).collect();
    let stored = all_runs.iter().fold(None, |stored, runs| updated_record(stored.as_ref(), runs, |_| false).or(stored));

    for (stored, all_runs) in [(None, &all_runs[..]), (stored.as_ref(), &[])] {
        let last = |stage| {
            previous_deployment(stored, all_runs, &BTreeSet::new(), StageTarget { stage, cluster: Some("eu") })
                .unwrap()
                .release
        };
        assert_eq!([last("deploy"), last("close")], ["v3", "v1"]);
    }
}

#[test]
fn the_last_run_to_end_counts_when_a_group_has_several_on_one_worker() {
    let record = |second: u32| {
        let end = format!("2027-01-01T00:00:0{second}Z");
        json!({
            "pipeline": "deploy", "attempt": 1, "cluster": "eu", "status": "Completed", "leader": "v1",
            "observedTime": end,
        })
    };
    let spec = json!({"calendar": "shop", "group": "g", "number": 1});
    let group = json!({"metadata": {}, "spec": spec, "status": {"pipelineRuns": ([1, 9, 2].map(record))}});
    let (leader, group) = (release(1, ""), serde_json::from_value(group).unwrap());
    let deployments = CompletedRuns::shared(&leader, &group).deployments();
    assert_eq!(json!(deployments[0].targets[0].time), "2027-01-01T00:00:09Z");
}

#[test]
fn what_a_deleted_leader_deployed_no_longer_counts_once_its_group_has_undone_it() {
    let run = json!({"pipeline": "deploy", "attempt": 1, "cluster": "eu", "status": "Completed", "leader": "v1"});
    let undo = json!({
        "pipeline": "undo", "rollbackOf": "deploy", "attempt": 1, "cluster": "eu", "status": "Completed", "leader": "v2",
    });
    let group = |records: Value| -> ReleaseGroup {
        let spec = json!({"calendar": "shop", "group": "g", "number": 1});
        let members = ["v1", "v2"].map(|name| json!({"name": name, "id": name, "key": name}));
        let status = json!({"members": members, "pipelineRuns": records});
        serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap()
    };
    let (before, after) = (group(json!([run])), group(json!([run, undo])));
    let [first, second] = [1, 2].map(|version| release(version, ""));
    let last = |stored: &Option<DeploymentRecord>, cached: &[CompletedRuns]| {
        let on_eu = StageTarget { stage: "deploy", cluster: Some("eu") };
        previous_deployment(stored.as_ref(), cached, &BTreeSet::new(), on_eu).map(|it| it.release)
    };
    let stored = updated_record(None, &CompletedRuns::shared(&first, &before), |_| false);
    assert_eq!(last(&stored, &[]).as_deref(), Some("v1"));

    assert_eq!(last(&stored, &[CompletedRuns::shared(&second, &after)]), None);
    assert_eq!(last(&updated_record(stored.as_ref(), &CompletedRuns::shared(&second, &after), |_| false), &[]), None);

    let mut led_by_another = run.clone();
    led_by_another["leader"] = json!("v2");
    let left = group(json!([led_by_another, undo]));
    assert_eq!(last(&stored, &[CompletedRuns::shared(&second, &left)]).as_deref(), Some("v1"), "a group that v1 left");

    let ran_again = updated_record(None, &CompletedRuns::shared(&first, &group(json!([run, undo, run]))), |_| false);
    assert_eq!(last(&ran_again, &[CompletedRuns::shared(&second, &after)]).as_deref(), Some("v1"), "one run behind");

    let mut after_a_retry = stored;
    after_a_retry.as_mut().unwrap().spec.deployments[0].round = 1;
    assert_eq!(last(&after_a_retry, &[CompletedRuns::shared(&second, &after)]).as_deref(), Some("v1"), "a stale group");
}
