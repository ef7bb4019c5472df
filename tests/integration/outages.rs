//! One worker never slows another, and an unreachable worker fails nothing.

use serde_json::{Value, json};
use yardmaster::sandbox::Relay;

use crate::support::agents::{Route, test_on_each_route};
use crate::support::*;

test_on_each_route!(
    a_worker_that_is_dead_at_start_up_delays_only_its_own_releases,
    a_worker_that_hangs_at_start_up_delays_only_its_own_releases,
    a_worker_that_dies_later_delays_only_its_own_releases,
    a_worker_that_hangs_later_delays_only_its_own_releases,
    an_outcome_is_stored_while_the_next_stages_worker_hangs,
    a_hang_is_noticed_fails_nothing_and_ends_with_the_outcome_delivered,
    a_watch_that_goes_silent_on_an_open_connection_recovers_by_itself,
    a_worker_whose_watches_all_break_is_not_taken_for_healthy,
);

/// An environment in which no request times out before the test gives up. A release that completes therefore did not
/// wait for a worker that hangs, and no test has to measure time to show it.
async fn env_without_deadlines(route: Route) -> TestEnv {
    let mut env = TestEnv::reached_by(route).await;
    env.config["watchPeriod"] = json!("4m");
    env.config["workers"] = json!({"requestTimeout": "4m", "probeInterval": "4m"});
    env.apply_calendar(&["build", "deploy"]).await;
    env
}

/// Sends more releases to `us` than any limit on requests, then one to `eu`.
async fn assert_eu_works_without_us(env: &TestEnv, hub: &Hub) {
    for number in 0..40 {
        env.apply_release(&format!("stuck-{number}"), &[("_cluster", "us")]).await;
    }
    env.apply_release("checkout", &[]).await;
    env.until_phase("checkout", "Completed").await;
    env.reports.until_list("of eu are written", |reports| reports.len() == 2).await;
    hub.until_readyz("ok").await;
    assert!(env.us.runs.list().await.is_empty());
}

async fn assert_isolated_at_start_up(route: Route, fault: fn(&Relay)) -> (TestEnv, Hub) {
    let env = env_without_deadlines(route).await;
    fault(&env.us.relay);
    let hub = env.spawn_hub().await;
    assert_eu_works_without_us(&env, &hub).await;
    env.until_waiting("stuck-39", "ClusterNotReady").await;
    (env, hub)
}

async fn assert_isolated_after_start_up(route: Route, fault: fn(&Relay)) {
    let env = env_without_deadlines(route).await;
    let hub = env.start_hub().await;
    fault(&env.us.relay);
    assert_eu_works_without_us(&env, &hub).await;
}

async fn a_worker_that_is_dead_at_start_up_delays_only_its_own_releases(route: Route) {
    let (env, _hub) = assert_isolated_at_start_up(route, Relay::cut).await;
    env.until_cluster("us", "Unreachable").await;

    env.us.relay.restore();
    let is_completed = |release: &Value| release["status"]["phase"] == "Completed";
    env.releases.until_list("all complete", |releases| releases.iter().all(is_completed)).await;
    assert_eq!(env.us.runs.list().await.len(), 80);
}

async fn a_worker_that_hangs_at_start_up_delays_only_its_own_releases(route: Route) {
    assert_isolated_at_start_up(route, Relay::silence).await;
}

async fn a_worker_that_dies_later_delays_only_its_own_releases(route: Route) {
    assert_isolated_after_start_up(route, Relay::cut).await;
}

async fn a_worker_that_hangs_later_delays_only_its_own_releases(route: Route) {
    assert_isolated_after_start_up(route, Relay::silence).await;
}

async fn an_outcome_is_stored_while_the_next_stages_worker_hangs(route: Route) {
    let env = env_without_deadlines(route).await;
    let _hub = env.start_hub().await;
    env.us.relay.silence();

    env.apply_release("checkout", &[("_cluster_deploy", "us")]).await;

    env.releases
        .until("checkout", "has its first outcome", |release| attempts(release) == ["build@eu Completed"])
        .await;
    env.eu.until_cleaned_up().await;
}

async fn a_hang_is_noticed_fails_nothing_and_ends_with_the_outcome_delivered(route: Route) {
    let mut env = TestEnv::reached_by(route).await;
    env.config["workers"] = json!({"requestTimeout": "3s", "probeInterval": "1s"});
    let hub = env.start_hub().await;
    env.apply_calendar(&["deploy"]).await;
    env.apply_release("checkout", &[("duration", FOREVER)]).await;
    let run = env.until_running("checkout", "deploy").await;
    env.reports
        .until_list("say Running", |reports| reports.iter().any(|report| report["status"]["phase"] == "Running"))
        .await;

    env.eu.relay.silence();
    env.eu.finish_run(&run).await;
    env.until_cluster("eu", "Unreachable").await;
    assert_contains(&env.until_waiting("checkout", "ClusterNotReady").await, "Unreachable");
    hub.until_metric(r#"cluster_syncs_total{cluster="eu",result="error"}"#, |passes| passes >= 2.0).await;
    assert_eq!(hub.metric(r#"cluster_up{cluster="eu"}"#).await, Some(0.0));
    assert_eq!(attempts(&env.releases.get("checkout").await), ["deploy@eu Running"]);
    assert_eq!(env.reports.list().await[0]["status"]["phase"], "Running");

    env.eu.relay.restore();
    env.until_phase("checkout", "Completed").await;
    assert_eq!(env.started_stages("checkout"), ["deploy@eu"]);
}

async fn a_watch_that_goes_silent_on_an_open_connection_recovers_by_itself(route: Route) {
    let mut env = TestEnv::reached_by(route).await;
    env.config["watchPeriod"] = json!("6s");
    let hub = env.start_hub().await;
    env.apply_calendar(&["deploy"]).await;
    env.apply_release("checkout", &[("duration", FOREVER)]).await;
    let run = env.until_running("checkout", "deploy").await;

    // A watch that is being renewed at this very moment would escape a single call.
    for (relay, restarts) in
        [(&env.eu.relay, r#"cluster_watch_restarts_total{cluster="eu"}"#), (&env.relay, "hub_watch_restarts_total")]
    {
        let silence_and_poll = async || {
            relay.silence_watches();
            hub.metric(restarts).await
        };
        until("the silence is noticed", silence_and_poll, |restarts| *restarts >= Some(1.0)).await;
    }
    env.eu.relay.silence_watches();
    env.relay.silence_watches();
    env.eu.finish_run(&run).await;
    env.apply_release("payments", &[]).await;

    env.until_phase("checkout", "Completed").await;
    env.until_phase("payments", "Completed").await;
    assert_eq!((env.started_stages("checkout").len(), env.started_stages("payments").len()), (1, 1));
}

#[tokio::test]
async fn the_hub_waits_for_its_own_cluster_and_says_that_it_is_not_ready() {
    let env = TestEnv::new().await;
    env.relay.cut();
    let hub = env.spawn_hub().await;
    until("it has tried", async || hub.log(), |log| log.contains("cannot reach the management cluster")).await;
    assert_eq!((hub.get("/healthz").await.0, hub.get("/readyz").await.0), (200, 503));

    env.relay.restore();
    hub.until_readyz("ok").await;
}

async fn a_worker_whose_watches_all_break_is_not_taken_for_healthy(route: Route) {
    let env = TestEnv::reached_by(route).await;
    env.eu.relay.break_watches();
    let _hub = env.spawn_hub().await;

    let events = Objects::new(env.hub_cluster(), "v1", "default", "Event");
    let uid = env.clusters.until("eu", "exists", Value::is_object).await["metadata"]["uid"].clone();
    let says_so = |event: &Value| {
        event["involvedObject"]["uid"] == uid && text(&event["message"]).contains("each watch ends as soon as")
    };
    events.until_list("say why", |events| events.iter().any(says_so)).await;
}
