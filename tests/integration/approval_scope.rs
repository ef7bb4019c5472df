//! No stage behind a gate runs on less than the gate asks, whatever happens in between.

use serde_json::{Value, json};

use crate::shipping::*;
use crate::support::*;

fn needs_two(name: &str) -> Value {
    json!({"name": name, "approval": "Required", "approvalPolicy": {"count": 2}})
}

fn shared(name: &str) -> Value {
    json!({"name": name, "runPolicy": "LeaderOnly"})
}

async fn approve_as(story: &Story, names: &[&str]) {
    for name in names {
        User::called(story, name).await.approve(story, "cart-1").await.unwrap();
    }
}

async fn until_asking_at(story: &Story, release: &str, part: &str) {
    let asks = |it: &Value| it["status"]["waiting"]["message"].as_str().is_some_and(|message| message.contains(part));
    let asked = story.releases.until(release, &format!("says {part:?}"), asks).await;
    assert_eq!(asked["status"]["waiting"]["reason"], "Approval");
}

#[tokio::test]
async fn a_shared_stage_behind_a_gate_that_no_member_passed_asks_through_the_leader() {
    let stages = json!([shared("open"), {"name": "migrate", "approval": "Required"}, shared("prod")]);
    let (story, _hub) = story_with(json!({"pipelines": stages, "batchWindow": "0s"})).await;
    release_with(&story, "cart-1", &[], json!({"group": "monday"})).await;
    story.until_gated("cart-1").await;

    story.act("Reject", "cart-1", json!({})).await.unwrap();

    until_asking_at(&story, "cart-1", "shared stage prod").await;
    assert_eq!(story.timeline(), ["group open"]);
    story.say("release approve cart-1 --yes").await.is(0, &["prod"]);
    story.groups.until_list("have completed", |groups| groups[0]["status"]["phase"] == "Completed").await;
    assert_eq!(story.timeline(), ["group open", "group prod"]);
    story.releases.until("cart-1", "waits for nothing", |it| it["status"]["waiting"].is_null()).await;
}

#[tokio::test]
async fn an_amend_that_moves_the_gate_to_a_stage_that_has_run_still_needs_an_approval() {
    let (story, _hub) = story_with(json!({"pipelines": [{"name": "build"}, needs_two("prod")]})).await;
    release(&story, "cart-1", &[]).await;
    story.until_gated("cart-1").await;
    edit_calendar(&story, json!({"pipelines": [needs_two("build"), {"name": "prod"}]})).await;

    story.amend("cart-1", &[("version", "2")]).await;

    assert_contains(waiting_message(&until_stopped_by(&story, "cart-1", "Approval").await), "needs 2 approvals");
}

#[tokio::test]
async fn skipping_a_stage_does_not_complete_its_approval() {
    let mut migrate = needs_two("migrate");
    migrate["retries"] = json!(1);
    let (story, _hub) = story_with(json!({"pipelines": [migrate, {"name": "prod"}]})).await;
    release(&story, "cart-1", &[("outcome_migrate", "Failed"), ("duration_migrate", FOREVER)]).await;
    approve_as(&story, &["ann", "bob"]).await;
    let run = story.until_running("cart-1", "migrate").await;
    story.amend("cart-1", &[("version", "2")]).await;
    story.eu.finish(&run).await;
    approve_as(&story, &["ann"]).await;

    story.act("Skip", "cart-1", json!({})).await.unwrap();

    assert_contains(waiting_message(&until_stopped_by(&story, "cart-1", "Approval").await), "prod on eu needs 2");
}

#[tokio::test]
async fn a_gate_that_is_added_asks_no_less_than_the_one_that_covered_its_stage() {
    let (story, _hub) = story_with(json!({"pipelines": [needs_two("migrate"), {"name": "prod"}]})).await;
    release(&story, "cart-1", &[("duration_migrate", FOREVER)]).await;
    approve_as(&story, &["ann", "bob"]).await;
    let run = story.until_running("cart-1", "migrate").await;

    edit_calendar(&story, json!({"pipelines": [needs_two("migrate"), {"name": "prod", "approval": "Required"}]})).await;
    story.eu.finish(&run).await;

    assert_contains(waiting_message(&until_stopped_by(&story, "cart-1", "Approval").await), "prod on eu needs 2");
}

#[tokio::test]
async fn a_group_asks_again_before_it_runs_with_another_leaders_params() {
    let mut migrate = shared("migrate");
    migrate["approval"] = json!("Required");
    let story = Story::begin().await;
    calendar(&story, json!({"pipelines": [migrate, shared("prod")], "batchWindow": "0s"})).await;
    for (id, time) in [("cart-1", "2020-01-01T00:00:00Z"), ("search-666", "2020-01-02T00:00:00Z")] {
        release_with(&story, id, &[("duration_migrate", FOREVER)], json!({"group": "monday", "time": time})).await;
    }
    let _hub = story.start_hub().await;
    story.until_gated("search-666").await;
    story.approve("cart-1").await;
    let started = until("it has started", async || story.eu.all_started(), |runs| runs.len() == 1).await;

    story.releases.delete("cart-1").await;
    story.eu.finish(text(&started[0]["metadata"]["name"])).await;

    until_asking_at(&story, "search-666", "another leader").await;
    assert_eq!(story.timeline(), ["group migrate"]);
}

#[tokio::test]
async fn an_amend_does_not_say_who_created_a_release() {
    let (story, _hub) = story_with(json!({"pipelines": [needs_two("prod")]})).await;
    story.release("cart-1", &[("version", "1")]).await;
    story.until_waiting("cart-1", "NoAuthor").await;

    story.amend("cart-1", &[("version", "2")]).await;

    story.until_waiting("cart-1", "NoAuthor").await;
}
