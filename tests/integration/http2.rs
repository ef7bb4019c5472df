//! How many connections the hub keeps to a worker.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_worker_has_one_connection_for_its_watch_its_probes_and_its_runs() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    env.apply_calendar(&["build", "deploy"]).await;
    for name in ["cart", "search", "checkout"] {
        env.apply_release(name, &[]).await;
    }
    for name in ["cart", "search", "checkout"] {
        env.until_phase(name, "Completed").await;
    }

    until("one connection is left", async || env.eu.relay.connections(), |count| *count == 1).await;
}

#[tokio::test]
async fn a_worker_behind_a_proxy_without_http2_runs_releases() {
    let env = TestEnv::new().await;
    env.eu.relay.speak_only_http1();
    let _hub = env.start_hub().await;

    env.run_a_release_on("eu").await;

    assert!(env.eu.relay.connections() > 1);
}

#[tokio::test]
async fn more_watches_than_one_connection_has_streams_hold_up_no_run() {
    let env = TestEnv::new().await;
    let others = (0..120).map(|number| format!("{}-{number}", env.namespace));
    let namespaces = Vec::from_iter(others.chain([env.namespace.clone()]));
    env.clusters.apply("eu", json!({"spec": {"secretRef": {"name": "eu"}, "namespaces": namespaces}})).await;
    env.register_worker("eu", &env.eu.relay.kubeconfig(env.eu.cluster.admin_token())).await;
    let _hub = env.start_hub().await;

    env.run_a_release_on("eu").await;

    assert!((2..=4).contains(&env.eu.relay.connections()), "{}", env.eu.relay.connections());
}

#[tokio::test]
async fn a_watch_ends_soon_enough_to_find_a_server_that_hangs_behind_a_proxy_within_20_seconds() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;

    let watches =
        async || Vec::from_iter(env.eu.relay.calls().into_iter().filter(|it| it.is_watch()).map(|it| it.query));
    let queries = until("the watch is renewed", watches, |queries| queries.len() > 1).await;

    assert_contains(&queries[1], "timeoutSeconds=16");
}
