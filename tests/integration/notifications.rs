//! Notifying sinks of what happens to releases.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::support::board::Board;
use crate::support::*;

#[derive(Default)]
struct SinkState {
    /// The path, `authorization` header and body of each request.
    posts: Vec<(String, String, Value)>,
    /// The status to answer with. `None` means that the sinks never answer.
    status: Option<StatusCode>,
}

struct Sinks {
    state: Arc<Mutex<SinkState>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Sinks {
    /// Serves the sinks `events`, whose URL is in the config, `chat`, whose URL is in a Secret, and `theirs`, which
    /// only another namespace may use.
    async fn start(env: &mut TestEnv, status: Option<StatusCode>) -> Self {
        let (state, listener) = (
            Arc::new(Mutex::new(SinkState { status, ..SinkState::default() })),
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
        );
        let url = format!("http://{}", listener.local_addr().unwrap());
        let receive =
            async |State(state): State<Arc<Mutex<SinkState>>>, Path(path), headers: HeaderMap, body: String| {
                let token = headers.get("authorization").map_or("", |value| value.to_str().unwrap()).to_owned();
                state.lock().posts.push((path, token, serde_json::from_str(&body).unwrap()));
                let status = state.lock().status;
                if let Some(status) = status { status } else { std::future::pending().await }
            };
        let routes = axum::Router::new().route("/{path}", axum::routing::post(receive)).with_state(state.clone());
        env.secrets
            .apply("chat", json!({"stringData": {"url": format!("{url}/hidden-path\n"), "token": "hidden-token\n"}}))
            .await;
        env.config["notifications"] = json!({"sinks": {
            "events": {"type": "cloudevents", "url": format!("{url}/events")},
            "chat": {"type": "slack", "secretName": "chat", "namespaces": [env.namespace]},
            "theirs": {"type": "slack", "url": format!("{url}/theirs"), "namespaces": ["another"]},
        }});
        Self { state, _server: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())) }
    }

    fn bodies(&self, path: &str) -> Vec<Value> {
        self.state.lock().posts.iter().filter(|post| post.0 == path).map(|post| post.2.clone()).collect()
    }
}

async fn until_all_are_sent(env: &TestEnv) {
    env.releases.until_list("have told all", |all| all.iter().all(|it| it["status"]["notifications"].is_null())).await;
}

#[tokio::test]
async fn each_sink_receives_the_events_that_it_asked_for_in_order() {
    let mut env = TestEnv::new().await;
    let (sinks, _hub) = (Sinks::start(&mut env, Some(StatusCode::ACCEPTED)).await, env.start_hub().await);
    let notify = json!([{"sink": "events"}, {"sink": "chat", "events": ["NeedsApproval"]}]);
    env.apply_calendar_with(
        json!({"pipelines": [{"name": "deploy", "approval": "Required", "rollback": "undo"}], "notify": notify}),
    )
    .await;

    env.apply_release("cart", &[("outcome_deploy", "Failed")]).await;
    let digest = env.until_approval_needed("cart").await;
    env.approve("cart").await;
    env.until_finished("cart").await;
    env.apply_release("search", &[("_cluster", "")]).await;
    env.until_waiting("search", "NoCluster").await;
    env.apply_release("search", &[]).await;
    env.approve("search").await;
    env.until_phase("search", "Completed").await;
    until_all_are_sent(&env).await;

    let events = sinks.bodies("events");
    let of = |release: &str| {
        let own = events.iter().filter(|event| event["subject"] == format!("{}/{release}", env.namespace));
        own.map(|event| text(&event["type"]).trim_start_matches("dev.yardmaster.release.")).collect::<Vec<_>>()
    };
    assert_eq!(
        [of("cart"), of("search")],
        [["needs-approval", "failed", "rolled-back"], ["stalled", "needs-approval", "completed"]]
    );
    assert_eq!((&events[0]["specversion"], &events[0]["data"]["digest"]), (&json!("1.0"), &digest));
    let failure = text(&env.releases.get("cart").await["status"]["pipelineRuns"][0]["message"]).to_owned();
    assert!(!failure.is_empty() && text(&events[1]["data"]["message"]).contains(&failure), "{failure}: {}", events[1]);
    let chat = sinks.bodies("hidden-path");
    assert_eq!(chat.len(), 2);
    assert_contains(text(&chat[0]["text"]), &format!("yardmaster release approve -n {} cart", env.namespace));
    assert!(
        sinks
            .state
            .lock()
            .posts
            .iter()
            .all(|(path, token, _)| (token == "Bearer hidden-token") == (path == "hidden-path"))
    );
}

#[tokio::test]
async fn a_sink_that_hangs_delays_no_release_and_receives_everything_later_even_from_another_hub() {
    let mut env = TestEnv::new().await;
    let (sinks, hub) = (Sinks::start(&mut env, None).await, env.start_hub().await);
    let mut calendar = json!({"pipelines": [{"name": "deploy", "approval": "Required"}], "history": {"keep": 0}});
    calendar["notify"] = json!([{"sink": "events"}, {"sink": "chat"}, {"sink": "theirs"}]);
    env.apply_calendar_with(calendar.clone()).await;
    assert_eq!(condition(&env.calendars.get("shop").await, "Notifying")["reason"], "SinkNotFound");

    for name in ["cart-1", "cart-2"] {
        env.apply_release_with(name, &[], json!({"releaseName": "cart"})).await;
        env.until_approval_needed(name).await;
        let has_arrived = |all: &Vec<Value>| all.iter().any(|event| event["data"]["release"] == name);
        until("the sink holds it", async || sinks.bodies("events"), has_arrived).await;
        env.approve(name).await;
        env.until_phase(name, "Completed").await;
    }
    hub.kill().await;
    sinks.state.lock().status = Some(StatusCode::BAD_GATEWAY);
    let hub = env.start_hub().await;
    let says_why =
        |release: &Value| release["status"]["notifications"].to_string().matches("502 Bad Gateway").count() == 2;
    let release = env.releases.until("cart-1", "says why", says_why).await;
    assert!(!format!("{release}{}{}", hub.log(), hub.metrics().await).contains("hidden"));

    sinks.state.lock().status = Some(StatusCode::OK);
    calendar["notify"].as_array_mut().unwrap().pop();
    env.apply_calendar_with(calendar).await;
    until_all_are_sent(&env).await;
    let ids: std::collections::BTreeSet<_> =
        sinks.bodies("events").iter().map(|event| event["id"].to_string()).collect();
    assert_eq!((ids.len(), sinks.bodies("theirs").len()), (4, 0));
    env.releases.until_list("are pruned at last", |releases| releases.len() == 1).await;
}

#[tokio::test]
async fn a_rejection_an_approval_that_times_out_and_a_long_wait_are_each_notified_once() {
    let mut env = TestEnv::new().await;
    let sinks = Sinks::start(&mut env, Some(StatusCode::OK)).await;
    let hub = env.start_hub().await;
    let notify = json!([{"sink": "events", "events": ["Stalled", "Rejected"]}]);
    env.apply_calendar_with(json!({"pipelines": [{"name": "deploy"}], "notify": notify})).await;
    env.apply_release("stuck", &[("_cluster", "nowhere")]).await;
    env.until_waiting("stuck", "ClusterNotFound").await;
    let since = env.releases.get("stuck").await["status"]["unplannedWait"]["since"].take();
    hub.kill().await;
    assert_eq!((since.is_string(), sinks.bodies("events").len()), (true, 0));

    env.config["notifications"]["stuckAfter"] = json!("3s");
    let hub = env.start_hub().await;
    let of = |name: &str| Vec::from_iter(sinks.bodies("events").into_iter().filter(|it| it["data"]["release"] == name));
    let stalled = until("the sink hears of it", async || of("stuck"), |events| !events.is_empty()).await.remove(0);
    assert_eq!(stalled["type"], "dev.yardmaster.release.stalled");
    assert_contains(text(&stalled["data"]["message"]), "as ClusterNotFound: ");
    until_all_are_sent(&env).await;
    hub.kill().await;
    let hub = env.start_hub().await;
    hub.wait_for_collector_passes("eu", 2).await;
    let wait = env.releases.get("stuck").await["status"]["unplannedWait"].take();
    assert_eq!((of("stuck").len(), wait), (1, json!({"since": since, "notified": ["ClusterNotFound"]})));

    let gate = json!({"name": "deploy", "approval": "Required"});
    env.apply_calendar_with(json!({"pipelines": [gate], "notify": notify})).await;
    env.apply_release("rejected", &[]).await;
    env.until_approval_needed("rejected").await;
    env.take_action("Reject", "rejected", json!({"reason": "not today"})).await.unwrap();
    let gate = json!({"name": "deploy", "approval": "Required", "approvalPolicy": {"timeout": "1s"}});
    env.apply_calendar_with(json!({"pipelines": [gate], "notify": notify})).await;
    env.apply_release_with("late", &[], json!({"requestedBy": env.user})).await;
    for (name, why) in [("rejected", "rejected it: not today"), ("late", "not approved within 1s")] {
        let rejections = || Vec::from_iter(of(name).into_iter().filter(|it| text(&it["type"]).ends_with(".rejected")));
        let received = until("the sink hears of it", async || rejections(), |events| events.len() == 1).await;
        assert_contains(text(&received[0]["data"]["message"]), why);
    }
}

#[tokio::test]
async fn an_expired_notification_is_counted_and_shown_and_does_not_block_pruning() {
    let mut env = TestEnv::new().await;
    let _sinks = Sinks::start(&mut env, Some(StatusCode::GONE)).await;
    env.config["notifications"]["expiry"] = json!("1s");
    let hub = env.start_hub().await;
    let notify = json!([{"sink": "events", "events": ["Completed"]}]);
    env.apply_calendar_with(json!({"pipelines": [{"name": "deploy"}], "history": {"keep": 0}, "notify": notify})).await;

    for name in ["cart-1", "cart-2"] {
        env.apply_release_with(name, &[], json!({"releaseName": "cart"})).await;
        env.until_event(&env.namespace, name, "NotificationLost").await;
    }

    env.releases.until_list("are pruned", |releases| releases.len() == 1).await;
    hub.until_metric("notifications_lost_total{sink=\"events\"}", |lost| lost == 2.0).await;
    let lost = "sink events never got the notification Completed: it expired after 1s: the sink answered 410 Gone";
    env.cli("release describe cart-2").await.assert_exit(0, &[lost]);
    let board = Board::serve(&env).await;
    let page = async || board.get(&format!("releases/{}/cart-2", env.namespace)).await.body;
    until("the board shows it", page, |page| page.contains(lost)).await;
    assert_contains(&env.cli("check").await.stdout, "notifications that sink events never got: 1");
}
