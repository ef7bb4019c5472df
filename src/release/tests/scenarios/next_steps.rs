//! What the commands and the pages tell a person about a release, compared with what the hub then does.

use std::sync::Arc;

use serde_json::{Value, json};

use super::support::controller::synced_controller;
use super::support::hub::TestHub;
use super::support::objects::{from_json, release, run_record, sealed};
use crate::api::StageState;
use crate::release::controller::input::Input;
use crate::release::overview;
use crate::runtime::config::Config;
use crate::runtime::watch::Change;

/// `v0` has completed, and `v1` has failed at `deploy`, whose other fields are given.
fn hub_with_a_failure(mut deploy: Value) -> TestHub {
    deploy["name"] = json!("deploy");
    let mut hub = TestHub::with_calendar(json!({"pipelines": [deploy]}));
    hub.merge("v0", &[]);
    hub.complete("v0", "deploy");
    hub.merge("v1", &[]);
    hub.fail("v1", "deploy");
    hub
}

#[test]
fn a_retry_or_a_rollback_is_suggested_exactly_where_the_hub_takes_it() {
    let undo = |policy| json!({"rollbackRef": {"name": "undo"}, "rollbackPolicy": policy});
    type Step = fn(&mut TestHub);
    let cases: [(Value, Step, &str); _] = [
        (json!({}), |_| {}, "logs retry"),
        (undo("None"), |_| {}, "logs retry rollback"),
        (undo("Auto"), |_| {}, "logs"),
        (undo("Auto"), |hub| hub.complete("v1", "deploy-rollback"), "logs retry"),
        (undo("Auto"), |hub| hub.fail("v1", "deploy-rollback"), "logs retry rollback"),
        (undo("None"), |hub| hub.merge("v2", &[]), ""),
    ];
    for (deploy, then, expected) in cases {
        for verb in ["Retry", "Rollback"] {
            let mut hub = hub_with_a_failure(deploy.clone());
            then(&mut hub);
            let commands = overview::next_commands(&hub.release("v1"));
            let verbs = Vec::from_iter(commands.iter().map(|command| command.split(' ').nth(2).unwrap()));
            assert_eq!(verbs.join(" "), expected, "{deploy}");
            let answer = hub.act("v1", verb, json!({}));
            assert_eq!(answer.is_ok(), expected.contains(&verb.to_lowercase()), "{verb} {deploy}: {answer:?}");
        }
    }
}

#[test]
fn a_shared_stage_that_ran_after_its_member_failed_shows_as_it_ended() {
    let mut failed = sealed(release("a", &[], json!([run_record("build", "Failed", json!({}))])));
    let status = failed.status.as_mut().unwrap();
    (status.phase, status.group) = (from_json(json!("Failed")), from_json(json!({"name": "g", "number": 1})));
    status.stages = from_json(json!([{"name": "build", "state": "Failed"}, {"name": "deploy", "state": "NotStarted"}]));
    let group = json!({
        "metadata": {"namespace": "team", "name": "g", "resourceVersion": "2"},
        "spec": {"calendar": "shop", "group": "g", "number": 1},
        "status": {
            "phase": "Completed", "key": "g", "members": [{"name": "service-a", "id": "a", "key": "a"}],
            "pipelineRuns": [run_record("deploy", "Completed", json!({}))],
        },
    });
    let mut hub = TestHub::new();
    hub.observe(Input::Groups(Change::Applied(Arc::new(from_json(group)))));
    hub.apply_release(failed);
    hub.settle();
    let failed = hub.release("a");

    let stages = overview::stages(&failed, None);
    let found = Vec::from_iter(stages.iter().map(|it| (it.state, it.ran_without_it, it.is_done())));
    assert_eq!(found, [(StageState::Failed, false, false), (StageState::Completed, true, false)]);
}

#[test]
fn a_calendars_status_has_the_consoles_address_while_the_config_has_one() {
    let mut hub = TestHub::new();
    for url in [Some("https://console.test"), None] {
        let config: Config = from_json(json!({"consoleUrl": url}));
        hub.controller = synced_controller(Vec::new()).with_config(&config);
        hub.settle();
        assert_eq!(hub.calendar_status.console_url.as_deref(), url);
    }
}
