//! Where a stage's params come from, and which are refused.

use std::sync::Arc;

use serde_json::json;

use super::support::hub::TestHub;
use super::support::objects::{at_second, calendar, params, release, run_record};
use crate::api::{Reason, ReleaseCalendar, ReleaseEvent};
use crate::fleet::Health;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::run_spec::params::{ParamScope, WorkerChoice};
use crate::release::store::stores::Stores;
use crate::release::store::view::View;
use crate::runtime::client::ApiError;
use crate::runtime::object::Object;
use crate::runtime::watch::Change;
use crate::template::Param;

fn with_param_scope<T>(calendar: &ReleaseCalendar, release: &ReleaseEvent, inspect: impl FnOnce(ParamScope) -> T) -> T {
    let mut stores = Stores::default();
    for delta in stores.calendars.apply(Change::Applied(Arc::new(calendar.clone()))) {
        stores.calendar_changed(&delta);
    }
    let calendar = View::new(&stores).calendar(&CalendarRef::local(&calendar.key())).unwrap();
    inspect(ParamScope::new(calendar, release, at_second(0), release.execution().done_records().collect()))
}

#[test]
fn the_first_key_that_is_set_chooses_the_cluster_and_the_release_wins_ties() {
    type Values = &'static [(&'static str, &'static str)];
    let cases: [(Values, Values, Option<&str>); _] = [
        (&[], &[], Some("default")),
        (&[("_cluster", "a")], &[], Some("a")),
        (&[("_cluster", "a")], &[("_cluster", "b")], Some("b")),
        (&[("_cluster_deploy", "a")], &[("_cluster", "b")], Some("a")),
        (&[("_cluster_deploy", "a")], &[("_cluster_deploy", "b")], Some("b")),
        (&[("_cluster_build", "a")], &[], Some("default")),
        (&[("_cluster", "a")], &[("_cluster", "")], None),
        (&[("_cluster", "a")], &[("_placement_deploy", "policy")], Some("policy")),
    ];
    let from_a_result = json!([run_record("build", "Completed", json!({"_cluster": "evil"}))]);
    for (of_calendar, of_release, expected) in cases {
        with_param_scope(&calendar(of_calendar), &release("a", of_release, from_a_result.clone()), |scope| {
            let chosen =
                scope.choose_worker(scope.calendar.spec.stage("deploy").unwrap(), Some("default")).ok().map(|choice| {
                    match choice {
                        WorkerChoice::Cluster { name, .. } | WorkerChoice::Policy(name) => name,
                    }
                });
            assert_eq!(chosen.as_deref(), expected, "{of_calendar:?} {of_release:?}");
        });
    }
}

#[test]
fn each_param_comes_from_the_source_with_the_highest_precedence() {
    let calendar = calendar(&[("both", "calendar"), ("namespace", "calendar"), ("shadowed", "calendar")]);
    let records = json!([
        run_record(
            "build",
            "Completed",
            json!({"twice": "build", "shadowed": "result", "id": "result", "_hidden": "x"})
        ),
        run_record("scan", "Cancelled", json!({"unfinished": "x"})),
        run_record("test", "Completed", json!({"twice": "test"})),
    ]);
    let release = release("a", &[("both", "release"), ("tekton_id", "x"), ("time", "x"), ("_id", "x")], records);
    let params = with_param_scope(&calendar, &release, |scope| scope.params("eu").unwrap());

    let expected = [
        ("both", "release"),
        ("namespace", "calendar"),
        ("_namespace", "team"),
        ("shadowed", "calendar"),
        ("id", "a"),
        ("_id", "a"),
        ("name", "service-a"),
        ("twice", "build"),
        ("tekton_id", "eu"),
        ("_tekton_id", "eu"),
    ];
    for (name, value) in expected {
        assert_eq!(params[name], Param::Text(value.into()), "{name}");
    }
    assert!(matches!(params["time"], Param::Time(_)));
    assert!(!params.contains_key("_hidden") && !params.contains_key("unfinished"));
    let Param::Map(by_stage) = &params["_results"] else { panic!("_results is no map") };
    assert_eq!(by_stage["test"], Param::Map([("twice".into(), Param::Text("test".into()))].into()));
}

#[test]
fn params_past_their_limit_are_refused() {
    let release = release("a", &[("a", &"x".repeat(200_000)), ("b", &"<".repeat(12_000))], json!([]));
    let refusal = with_param_scope(&calendar(&[]), &release, |scope| scope.params("eu").unwrap_err());
    assert!(Reason::InvalidParams.is(refusal.waiting().unwrap()), "{refusal:?}");
}

#[test]
fn a_param_that_tekton_would_expand_blocks_a_release_until_its_pipeline_is_seen_not_to_declare_it() {
    let mut hub = TestHub::new();
    hub.declared_params.insert("note".into());
    hub.set_worker_health("us", Health::Down(ApiError::Unanswered("timed out".into()).into()));
    hub.apply_calendar(json!({
        "pipelines": [{"name": "deploy", "pipelineRef": {"name": "deploy"}}],
        "params": params(&[("_cluster", "us")]),
    }));
    hub.apply_release(release("a", &[("note", "at $(date)")], json!([])));
    hub.settle();
    assert_eq!(hub.status("a")["waiting"]["reason"], "ClusterNotReady");

    hub.set_worker_health("us", Health::Ready);
    hub.settle();
    assert_eq!(hub.status("a")["waiting"]["reason"], "InvalidParams");

    hub.declared_params.clear();
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["a deploy us"]);
}
