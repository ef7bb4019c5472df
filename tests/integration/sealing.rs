//! Sealing: what a release keeps once it is approved or has started, and what still follows edits.

use serde_json::{Value, json};

use crate::support::versions::*;
use crate::support::*;

#[tokio::test]
async fn params_can_be_edited_until_the_first_approval_and_not_after() {
    let stages = json!([{"name": "migrate", "approval": "Required"}, {"name": "prod"}]);
    let (env, _hub) = hub_with_calendar(json!({"pipelines": stages})).await;
    let edit = async |version| {
        env.releases.try_apply("cart-0", json!({"spec": {"params": params(&[("version", version)])}})).await
    };
    create_release(&env, "cart-0", &[("duration_migrate", FOREVER)]).await;
    let first = env.until_approval_needed("cart-0").await;
    edit("1").await.unwrap();
    env.releases.until("cart-0", "shows another digest", |it| it["status"]["waiting"]["digest"] != first).await;
    env.approve("cart-0").await;
    let run = env.until_running("cart-0", "migrate").await;

    let answer = edit("2").await;
    env.eu.finish_run(&run).await;

    env.until_phase("cart-0", "Completed").await;
    assert_eq!(started_versions(&env.eu, "cart-0"), ["migrate 1", "prod 1"]);
    assert_contains(&answer.unwrap_err(), "amend");
}

#[tokio::test]
async fn a_release_keeps_the_stages_params_and_templates_that_it_began_with() {
    let stages = |first| json!([{"name": first}, {"name": "verify", "approval": "Required"}]);
    let env = TestEnv::new().await;
    apply_versioned_calendar(&env, json!({"pipelines": stages("deploy"), "params": params(&[("flavour", "old")])}))
        .await;
    env.set_template("verify", &versioned_template("verify", "{{ .version }} {{ .flavour }}")).await;
    let hub = env.start_hub().await;
    create_release(&env, "cart-1", &[]).await;
    let digest = env.until_approval_needed("cart-1").await;

    env.set_template("ship", &versioned_template("ship", VERSION)).await;
    env.set_template("verify", &versioned_template("verify", "{{ .version }} {{ .flavour }} edited")).await;
    let edit = json!({"pipelines": stages("ship"), "params": params(&[("flavour", "new")])});
    let edited = edit_calendar(&env, edit).await;
    hub.wait_for_collector_passes("eu", 2).await;

    assert_eq!(started_versions(&env.eu, "cart-1"), ["deploy 1"]);
    let says_so = |it: &Value| it["status"]["calendarChanged"]["revision"] == edited["status"]["revision"];
    let waiting = env.releases.until("cart-1", "says that its calendar has changed", says_so).await;
    assert_eq!(waiting["status"]["calendarChanged"]["pipelines"][0]["name"], "deploy");
    env.take_action("Approve", "cart-1", json!({"digest": digest})).await.unwrap();
    create_release(&env, "cart-2", &[]).await;
    env.approve("cart-2").await;
    env.until_phase("cart-2", "Completed").await;
    assert_eq!(started_versions(&env.eu, "cart-1"), ["deploy 1", "verify 1 old"]);
    assert_eq!(started_versions(&env.eu, "cart-2"), ["ship 2", "verify 2 new edited"]);
}

#[tokio::test]
async fn a_gate_is_the_stricter_of_the_sealed_and_the_live_one() {
    let stages = |deploy, verify| json!([{"name": "build"}, {"name": "deploy", "approval": deploy}, {"name": "verify", "approval": verify}]);
    let (env, _hub) = hub_with_calendar(json!({"pipelines": stages("None", "Required")})).await;
    create_release(&env, "cart-1", &[("duration_build", FOREVER)]).await;
    let run = env.until_running("cart-1", "build").await;

    edit_calendar(&env, json!({"pipelines": stages("Required", "None")})).await;
    env.eu.finish_run(&run).await;

    for stage in ["deploy", "verify"] {
        assert_eq!(until_blocked_by(&env, "cart-1", "Approval").await["status"]["stage"], stage);
        env.approve("cart-1").await;
    }
    env.until_phase("cart-1", "Completed").await;
}

#[tokio::test]
async fn equal_contents_share_one_revision_which_nobody_can_change() {
    let (env, _hub) = hub_with_calendar(json!({"pipelines": [{"name": "deploy"}]})).await;
    let revision_of = async |id: &str| {
        create_release(&env, id, &[]).await;
        let status = env.until_phase(id, "Completed").await["status"].take();
        let calendar = env.calendars.get("shop").await;
        assert_eq!([&status["pipelineRuns"][0]["revision"], &calendar["status"]["revision"]], [&status["revision"]; 2]);
        status["revision"].as_str().expect("it names no revision").to_owned()
    };

    let first = revision_of("cart-1").await;
    edit_calendar(&env, json!({"skipDays": ["2020-01-01"], "history": {"keep": 10}})).await;
    assert_eq!(revision_of("search-1").await, first);
    env.set_template("deploy", &versioned_template("deploy", "never used")).await;
    env.set_template("deploy", &versioned_template("deploy", "edited")).await;
    assert_ne!(revision_of("cart-2").await, first);
    env.set_template("deploy", &versioned_template("deploy", VERSION)).await;
    assert_eq!(revision_of("cart-3").await, first);

    assert_eq!(env.revisions().list().await.len(), 2);
    let mut spec = env.revisions().get(&first).await["spec"].take();
    assert_eq!(spec["calendar"]["templates"]["deploy"], versioned_template("deploy", VERSION));
    spec["calendar"]["templates"]["deploy"] = json!(versioned_template("deploy", "edited"));
    assert_contains(&env.revisions().try_apply(&first, json!({"spec": spec})).await.unwrap_err(), "cannot change");
}

#[tokio::test]
async fn a_template_from_a_secret_is_sealed_in_a_secret_and_shown_nowhere_else() {
    let env = TestEnv::new().await;
    let secrets = Objects::new(env.hub_cluster(), "v1", &env.namespace, "Secret");
    let set_password = async |password| {
        let templates =
            json!({"build": versioned_template("build", VERSION), "deploy": versioned_template("deploy", password)});
        secrets.apply("stages", json!({"stringData": templates})).await;
    };
    set_password("swordfish").await;
    let stages = json!([{"name": "build"}, {"name": "deploy", "approval": "Required"}]);
    let spec = json!({"templateRef": {"kind": "Secret", "name": "stages"}, "pipelines": stages});
    env.calendars.apply("shop", json!({"spec": spec})).await;
    let hub = env.start_hub().await;
    for id in ["kept-1", "amended-1"] {
        create_release(&env, id, &[]).await;
        env.until_approval_needed(id).await;
    }

    set_password("marlin").await;
    let says_so = |release: &Value| release["status"]["calendarChanged"]["revision"].is_string();
    let releases = env.releases.until_list("say that it has changed", |all| all.iter().all(says_so)).await;
    env.take_action("Amend", "amended-1", json!({"latestCalendar": true})).await.unwrap();

    let events = Objects::new(env.hub_cluster(), "v1", &env.namespace, "Event");
    let mut shown = json!(releases).to_string();
    for objects in [&env.releases, &env.calendars, &env.actions, &events, &env.revisions()] {
        shown += &json!(objects.list().await).to_string();
    }
    assert!(!shown.contains("swordfish") && !shown.contains("marlin"), "{shown}");
    let copy = env.secrets.get(text(&releases[0]["status"]["revision"])).await;
    assert_eq!(copy["metadata"]["labels"]["yardmaster.dev/revision"], "true");

    // The next hub has never seen the first text, except in that copy.
    hub.kill().await;
    let _hub = env.start_hub().await;
    for (id, expected) in [("kept-1", "deploy swordfish"), ("amended-1", "deploy marlin")] {
        env.approve(id).await;
        env.until_phase(id, "Completed").await;
        assert_eq!(started_versions(&env.eu, id), ["build 1", expected]);
    }

    let invalid = versioned_template("build", VERSION).replace("metadata:", "metadata:\n  labels: {token: tuna/==}");
    secrets.merge("stages", json!({"stringData": {"build": invalid}})).await;
    let version = secrets.get("stages").await["metadata"]["resourceVersion"].take();
    env.calendars.until("shop", "has seen it", |it| it["status"]["templateVersion"] == version).await;
    create_release(&env, "refused-1", &[]).await;
    let refused = env.until_phase("refused-1", "Failed").await.to_string();
    assert!(refused.contains("RunRefused") && !refused.contains("tuna"), "{refused}");
}

#[tokio::test]
async fn a_group_keeps_the_shared_stages_that_it_began_with() {
    let stages = |first| {
        let shared = |name| json!({"name": name, "runPolicy": "LeaderOnly"});
        json!([shared(first), {"name": "deploy"}, shared("close")])
    };
    let env = TestEnv::new().await;
    apply_versioned_calendar(&env, json!({"batchWindow": "1s", "pipelines": stages("open")})).await;
    create_release_with(&env, "cart-1", &[("duration_deploy", FOREVER)], json!({"group": "monday"})).await;
    create_release_with(&env, "search-1", &[], json!({"group": "monday"})).await;
    let _hub = env.start_hub().await;
    let run = env.until_running("cart-1", "deploy").await;

    env.set_template("begin", &versioned_template("begin", VERSION)).await;
    env.set_template("close", &versioned_template("close", "edited")).await;
    edit_calendar(&env, json!({"pipelines": stages("begin")})).await;
    env.eu.finish_run(&run).await;

    let has_completed = |groups: &[Value]| groups[0]["status"]["phase"] == "Completed";
    let group = env.groups.until_list("have completed", has_completed).await.remove(0);
    let runs: Vec<_> = env.eu.started_runs().iter().map(stage_and_version).collect();
    assert_eq!(runs, ["open 1", "deploy 1", "deploy 1", "close 1"]);
    let revision = env.until_phase("cart-1", "Completed").await["status"]["revision"].take();
    assert!(revision.is_string());
    assert_eq!([&group["status"]["revision"], &records(&group)[1]["revision"]], [&revision; 2]);
    assert_eq!(records(&group)[1]["leader"], group["status"]["leader"]);
}

#[tokio::test]
async fn a_release_that_is_restored_without_its_status_is_held_but_a_copy_under_another_name_is_new() {
    let (env, hub) = hub_with_calendar(json!({"pipelines": [{"name": "deploy"}]})).await;
    create_release(&env, "cart-1", &[]).await;
    let mut backup = exported(&env.until_finished("cart-1").await);
    env.releases.delete("cart-1").await;
    env.releases.until_gone("cart-1").await;

    env.releases.create(backup.clone()).await;

    let held = until_blocked_by(&env, "cart-1", "Held").await;
    assert_contains(waiting_message(&held), "status");
    assert_eq!(held["status"]["recreated"], true);
    assert!(held["metadata"]["labels"]["yardmaster.dev/held"].is_string());

    (backup["metadata"]["name"], backup["spec"]["releaseName"]) = (json!("copy-1"), json!("copy"));
    env.releases.create(backup).await;
    let copy = env.until_phase("copy-1", "Completed").await;
    assert_eq!(copy["metadata"]["annotations"][SEALED_ANNOTATION], "copy-1");
    hub.wait_for_collector_passes("eu", 1).await;
    assert_eq!(env.start_order(), ["cart-1 deploy", "copy-1 deploy"]);
}

#[tokio::test]
async fn a_hub_leaves_alone_a_release_whose_status_a_later_version_wrote() {
    let env = TestEnv::new().await;
    apply_versioned_calendar(&env, json!({"pipelines": [{"name": "deploy"}]})).await;
    create_release(&env, "cart-1", &[]).await;
    env.releases.merge_status("cart-1", json!({"format": 3, "phase": "Pending"})).await;
    let before = env.releases.get("cart-1").await;

    let hub = env.start_hub().await;
    create_release(&env, "search-1", &[]).await;

    let other = env.until_phase("search-1", "Completed").await;
    hub.wait_for_collector_passes("eu", 1).await;
    assert_eq!(env.start_order(), ["search-1 deploy"]);
    assert_eq!(env.releases.get("cart-1").await, before);
    assert_eq!(other["status"]["format"], 2);
}
