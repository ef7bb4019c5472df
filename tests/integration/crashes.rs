//! A stage attempt runs once, whatever happens to the hub or its requests.

use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, RelayFault, Trap};

use crate::support::agents::{Route, test_on_each_route};
use crate::support::*;

test_on_each_route!(the_reply_to_any_write_may_be_lost, two_hubs_that_both_believe_they_lead_repeat_no_run,);

/// Each kind of write that a release needs. Those about a run are for the second stage, whose claim also carries the
/// first stage's outcome.
#[derive(Clone, Copy, Debug)]
enum Write {
    FirstStatus,
    Create,
    Claim,
    Start,
    Outcome,
    RemoveFinalizer,
    Report,
}

const WRITES: [Write; 7] = [
    Write::FirstStatus,
    Write::Create,
    Write::Claim,
    Write::Start,
    Write::Outcome,
    Write::RemoveFinalizer,
    Write::Report,
];

impl Write {
    fn trap(self, env: &TestEnv, release: &str, fault: RelayFault) -> Trap {
        let (hub, worker, release) = (&env.relay, &env.us.relay, release.to_owned());
        let (relay, method, path, body) = match self {
            Self::FirstStatus => (hub, "PUT", "/releaseevents/", "\"key\""),
            Self::Create => (worker, "POST", "/pipelineruns", "PipelineRunPending"),
            Self::Claim => (hub, "PUT", "/releaseevents/", "\"cluster\":\"us\""),
            Self::Start => (worker, "PATCH", "/pipelineruns/", "/spec/status"),
            Self::Outcome => (hub, "PUT", "/releaseevents/", "\"phase\":\"Completed\""),
            Self::RemoveFinalizer => (worker, "PATCH", "/pipelineruns/", "/metadata/finalizers"),
            Self::Report => (hub, "POST", "/pipelinerunreports", "\"cluster\":\"us\""),
        };
        relay.trap(fault, move |call: &ApiCall| {
            let is_about_release = call.path.contains(&release) || call.body.contains(&release);
            call.method == method && call.path.contains(path) && call.body.contains(body) && is_about_release
        })
    }

    /// Starts a release of two stages, and waits until `fault` has hit this write. Returns the release's name.
    async fn release_with_fault(self, env: &TestEnv, fault: RelayFault) -> (String, Trap) {
        let name = format!("at-{self:?}").to_lowercase();
        let trap = self.trap(env, &name, fault);
        env.apply_release(&name, &[("_cluster_deploy", "us"), ("results", r#"{"proof": "kept"}"#)]).await;
        with_timeout(&format!("the hub makes the write {self:?}"), trap.triggered()).await;
        (name, trap)
    }
}

async fn assert_ran_once_and_lost_nothing(env: &TestEnv, name: &str) {
    let release = env.until_phase(name, "Completed").await;
    assert_eq!(attempts(&release), ["build@eu Completed", "deploy@us Completed"], "{name}");
    assert!(records(&release).iter().all(|record| record["results"] == json!({"proof": "kept"})), "{name}");
    let is_final =
        |report: &&Value| report["spec"]["release"] == name && report["status"]["results"]["proof"] == "kept";
    env.reports.until_list("are complete", |reports| reports.iter().filter(is_final).count() == 2).await;
    env.eu.until_cleaned_up().await;
    env.us.until_cleaned_up().await;
    assert_eq!(env.started_stages(name), ["build@eu", "deploy@us"], "{name}");
}

async fn env_with_two_stages(route: Route) -> TestEnv {
    let env = TestEnv::reached_by(route).await;
    env.apply_calendar(&["build", "deploy"]).await;
    env
}

async fn the_reply_to_any_write_may_be_lost(route: Route) {
    let env = env_with_two_stages(route).await;
    let _hub = env.start_hub().await;
    for write in WRITES {
        let (release, _trap) = write.release_with_fault(&env, RelayFault::DropReply).await;
        assert_ran_once_and_lost_nothing(&env, &release).await;
    }
}

#[tokio::test]
async fn a_tunnel_may_break_while_a_write_or_its_reply_is_on_the_way() {
    let env = env_with_two_stages(Route::Tunnel).await;
    let _hub = env.start_hub().await;
    for (write, fault) in [
        (Write::Create, RelayFault::PauseRequest),
        (Write::Start, RelayFault::PauseReply),
        (Write::RemoveFinalizer, RelayFault::PauseReply),
    ] {
        let (release, trap) = write.release_with_fault(&env, fault).await;
        env.agent_service().close_connections();
        assert_ran_once_and_lost_nothing(&env, &release).await;
        trap.release().await;
        assert_ran_once_and_lost_nothing(&env, &release).await;
    }
}

#[tokio::test]
async fn the_hub_may_be_killed_just_after_any_write() {
    let env = env_with_two_stages(Route::Direct).await;
    let mut hub = env.start_hub().await;
    for write in WRITES {
        let (release, _trap) = write.release_with_fault(&env, RelayFault::PauseReply).await;
        hub.kill().await;
        hub = env.start_hub().await;
        assert_ran_once_and_lost_nothing(&env, &release).await;
    }
}

#[tokio::test]
async fn the_hub_may_be_killed_just_before_any_write_which_then_lands_long_after() {
    let env = env_with_two_stages(Route::Direct).await;
    let mut hub = env.start_hub().await;
    for write in WRITES {
        let (release, late_write) = write.release_with_fault(&env, RelayFault::PauseRequest).await;
        hub.kill().await;
        hub = env.start_hub().await;
        assert_ran_once_and_lost_nothing(&env, &release).await;

        // Once the run is pruned, its name no longer prevents a second run.
        let finished = env.releases.get(&release).await;
        env.us.runs.delete(text(&records(&finished)[1]["name"])).await;
        late_write.release().await;

        assert_eq!(env.us.runs.until_list("are gone", <[_]>::is_empty).await.len(), 0);
        assert_ran_once_and_lost_nothing(&env, &release).await;
        assert_eq!(env.releases.get(&release).await, finished);
    }
}

#[tokio::test]
async fn a_run_that_ends_and_is_pruned_while_the_hub_is_down_keeps_its_outcome() {
    let env = env_with_two_stages(Route::Direct).await;
    let hub = env.start_hub().await;
    env.apply_release(
        "checkout",
        &[("_cluster_deploy", "us"), ("duration_build", FOREVER), ("results", r#"{"proof": "kept"}"#)],
    )
    .await;
    let build = env.until_running("checkout", "build").await;

    hub.kill().await;
    env.eu.finish_run(&build).await;
    env.eu.runs.delete(&build).await;
    let _hub = env.start_hub().await;

    assert_ran_once_and_lost_nothing(&env, "checkout").await;
    assert!(env.eu.runs.get(&build).await.is_null());
}

async fn two_hubs_that_both_believe_they_lead_repeat_no_run(route: Route) {
    let env = env_with_two_stages(route).await;
    let _hubs = (env.start_hub().await, env.start_hub().await);
    let names: Vec<_> = (0..12).map(|number| format!("service-{number}")).collect();
    for name in &names {
        env.apply_release(name, &[("_cluster_deploy", "us"), ("results", r#"{"proof": "kept"}"#)]).await;
    }
    for name in &names {
        assert_ran_once_and_lost_nothing(&env, name).await;
    }
}
