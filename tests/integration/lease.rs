//! How a leader keeps its Lease on a bad network, and when it gives the Lease up.

use std::time::Duration;

use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, RelayFault};

use crate::support::*;

const LEASE: &str = "yardmaster";

/// A leader that had no answer to this many renewals would have stepped down.
const RENEWALS_TO_OUTLAST: usize = 6;

async fn leader_and_leases(env: &mut TestEnv) -> (Hub, Objects) {
    env.config["leaderElect"] = json!(true);
    (env.start_hub().await, Objects::new(env.hub_cluster(), "coordination.k8s.io/v1", &env.hub_namespace, "Lease"))
}

fn writes_the_lease(call: &ApiCall) -> bool {
    call.is_write() && call.path.ends_with(&format!("/leases/{LEASE}"))
}

fn holder(lease: &Value) -> &Value {
    &lease["spec"]["holderIdentity"]
}

async fn assert_goes_on_leading(env: &TestEnv, hub: &Hub) {
    env.relay.take_calls();
    let renewals = async || {
        assert!(!hub.log().contains("stopping"), "the hub has stepped down");
        env.relay.calls().into_iter().filter(writes_the_lease).count()
    };
    until("the hub has gone on renewing", renewals, |count| *count >= RENEWALS_TO_OUTLAST).await;
    assert_eq!(hub.metric("leader").await, Some(1.0));
}

#[tokio::test]
async fn a_leader_keeps_its_lease_although_each_answer_comes_after_the_next_renewal_is_due() {
    let mut env = TestEnv::new().await;
    let (hub, _) = leader_and_leases(&mut env).await;

    env.relay.delay(Duration::from_millis(3100));

    assert_goes_on_leading(&env, &hub).await;
}

#[tokio::test]
async fn one_renewal_that_hangs_does_not_cost_the_lease() {
    let mut env = TestEnv::new().await;
    let (hub, _) = leader_and_leases(&mut env).await;

    let renewal = env.relay.trap(RelayFault::PauseRequest, writes_the_lease);
    with_timeout("the hub renews its Lease", renewal.triggered()).await;

    assert_goes_on_leading(&env, &hub).await;
}

/// No watch is due to end during the test, so only a renewal or a request that times out can find the silence.
#[tokio::test]
async fn a_renewal_on_a_silent_connection_makes_the_hub_replace_all_its_connections_before_a_request_times_out() {
    let mut env = TestEnv::new().await;
    env.config["watchPeriod"] = json!("4m");
    let (hub, _) = leader_and_leases(&mut env).await;
    hub.until_readyz("ok").await;

    env.relay.silence_connections();
    env.relay.take_calls();

    let watches_releases = |call: &ApiCall| call.is_watch() && call.path.ends_with("/releaseevents");
    until("the watch is reopened", async || env.relay.calls(), |calls| calls.iter().any(watches_releases)).await;
    assert!(!hub.log().contains("cannot renew the Lease"));
    env.run_a_release_on("eu").await;
    assert_eq!(hub.metric("leader").await, Some(1.0));
}

#[tokio::test]
async fn a_leader_takes_its_lease_again_if_that_is_deleted_or_freed() {
    let mut env = TestEnv::new().await;
    let (_hub, leases) = leader_and_leases(&mut env).await;
    let before = leases.get(LEASE).await;

    leases.delete(LEASE).await;
    leases.until(LEASE, "is back", |lease| holder(lease) == holder(&before)).await;

    leases.merge(LEASE, json!({"spec": {"holderIdentity": null}})).await;
    leases.until(LEASE, "is held again", |lease| holder(lease) == holder(&before)).await;
}

#[tokio::test]
async fn a_leader_whose_lease_another_replica_holds_leaves_it_alone_and_exits() {
    let mut env = TestEnv::new().await;
    let (mut hub, leases) = leader_and_leases(&mut env).await;

    leases.merge(LEASE, json!({"spec": {"holderIdentity": "other"}})).await;
    let taken = leases.get(LEASE).await;

    assert!(!hub.until_exit().await.success());
    until("the log says why", async || hub.log(), |log| log.contains("another replica holds the Lease")).await;
    assert_eq!(leases.get(LEASE).await, taken);
}

#[tokio::test]
async fn a_renewal_that_lands_after_the_lease_was_freed_does_not_take_it_back() {
    let mut env = TestEnv::new().await;
    let (hub, leases) = leader_and_leases(&mut env).await;
    let renewal = env.relay.trap(RelayFault::PauseRequest, writes_the_lease);
    with_timeout("the hub renews its Lease", renewal.triggered()).await;
    hub.kill().await;
    leases.merge(LEASE, json!({"spec": {"holderIdentity": null}})).await;
    let freed = leases.get(LEASE).await;

    with_timeout("the late renewal lands", renewal.release()).await;

    assert_eq!(leases.get(LEASE).await, freed);
}
