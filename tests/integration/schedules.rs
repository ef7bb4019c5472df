//! A `ReleaseSchedule` creates releases by cron.
//!
//! A test makes a slot due by setting `status.nextScheduleTime` in the past, as downtime leaves it.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};
use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, RelayFault};

use crate::support::*;

fn schedules(env: &TestEnv) -> Objects {
    Objects::yardmaster(env.hub_cluster(), &env.namespace, "ReleaseSchedule")
}

async fn apply_schedule(env: &TestEnv, expression: &str, values: &[(&str, &str)], mut spec: Value) {
    (spec["schedule"], spec["authors"]) = (json!(expression), json!([env.user]));
    spec["eventTemplate"] =
        json!({"metadata": {"labels": {"tier": "night"}}, "spec": {"calendar": "shop", "params": params(values)}});
    schedules(env).apply("nightly", json!({"spec": spec})).await;
}

async fn set_next_schedule_time(env: &TestEnv, expression: &str, slot: &str) {
    let status = json!({"effectiveSchedule": expression, "effectiveTimeZone": "UTC", "nextScheduleTime": slot});
    schedules(env).merge_status("nightly", status).await;
}

/// Waits until the schedule's `lastRelease` is another than `earlier`, and returns it.
async fn until_fired(env: &TestEnv, earlier: &str) -> String {
    let has_fired = |schedule: &Value| {
        schedule["status"]["lastRelease"].as_str().is_some_and(|last| last != earlier)
            && schedule["status"]["creating"] != true
    };
    text(&schedules(env).until("nightly", "has fired", has_fired).await["status"]["lastRelease"]).to_owned()
}

/// Makes the schedule fire for the first day of an earlier month, and returns the release. Fixed months would be out of
/// order at some time of the year.
async fn fire(env: &TestEnv, months_ago: i8, values: &[(&str, &str)], spec: &Value) -> String {
    let month = (Timestamp::now().to_zoned(TimeZone::UTC).date() - months_ago.months()).month();
    let expression = format!("0 0 1 {month} *");
    apply_schedule(env, &expression, values, spec.clone()).await;
    let seen = schedules(env).until("nightly", "is seen", |it| it["status"]["effectiveSchedule"] == expression).await;
    set_next_schedule_time(env, &expression, &format!("2020-{month:02}-01T00:00:00Z")).await;
    until_fired(env, text(&seen["status"]["lastRelease"])).await
}

#[tokio::test]
async fn after_three_hours_down_a_minutely_schedule_fires_once() {
    let env = TestEnv::new().await;
    env.apply_calendar(&["build"]).await;
    apply_schedule(&env, "* * * * *", &[], json!({})).await;
    let minute = Timestamp::from_second(Timestamp::now().as_second() / 60 * 60).unwrap();
    set_next_schedule_time(&env, "* * * * *", &(minute - SignedDuration::from_hours(3)).to_string()).await;

    let hub = env.start_hub().await;

    let release = env.until_phase(&until_fired(&env, "").await, "Completed").await;
    assert_eq!(
        (&release["status"]["releaseName"], &release["metadata"]["labels"]["tier"]),
        (&json!("nightly"), &json!("night"))
    );
    assert_eq!(release["spec"]["requestedBy"], format!("system:serviceaccount:{}:yardmaster", env.hub_namespace));
    assert_eq!(release["spec"]["authors"], json!([env.user]));
    // A further minute may have begun meanwhile, but none from before is made up for.
    let slots: Vec<Timestamp> =
        env.releases.list().await.iter().map(|it| text(&it["spec"]["time"]).parse().unwrap()).collect();
    assert!(slots.iter().all(|slot| *slot >= minute), "{slots:?}");
    let series = format!("schedule_missed_slots{{namespace=\"{}\",schedule=\"nightly\"}}", env.namespace);
    hub.until_metric(&series, |missed| missed >= 180.0).await;
    env.until_event(&env.namespace, "nightly", "Missed").await;
}

#[tokio::test]
async fn a_slot_fires_once_wherever_the_hub_is_killed_and_not_again_once_its_release_is_gone() {
    let env = TestEnv::new().await;
    env.apply_calendar(&["build"]).await;
    let records: fn(&ApiCall) -> bool = |call| call.path.ends_with("/nightly/status") && call.body.contains("creating");
    let creates: fn(&ApiCall) -> bool = |call| call.method == "POST" && call.path.ends_with("/releaseevents");
    let points =
        [(records, RelayFault::PauseReply), (creates, RelayFault::PauseRequest), (creates, RelayFault::PauseReply)];
    let mut last = String::new();
    for (month, (point, fault)) in (1..).zip(points) {
        let (expression, trap) = (format!("0 0 1 {month} *"), env.relay.trap(fault, point));
        apply_schedule(&env, &expression, &[], json!({})).await;
        set_next_schedule_time(&env, &expression, &format!("2020-{month:02}-01T00:00:00Z")).await;
        let first = env.spawn_hub().await;
        with_timeout("the hub gets there", trap.triggered()).await;
        first.kill().await;

        let second = env.spawn_hub().await;
        last = until_fired(&env, &last).await;
        trap.release().await;
        env.until_phase(&last, "Completed").await;
        assert_eq!(env.started_stages(&last), ["build@eu"]);
        second.kill().await;
        env.releases.delete(&last).await;
    }

    env.start_hub().await.wait_for_collector_passes("eu", 2).await;
    assert_eq!(env.releases.list().await, [Value::Null; 0]);
}

#[tokio::test]
async fn replace_cancels_the_earlier_release_and_the_limits_bound_what_stays() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    env.apply_calendar(&["build"]).await;
    let mut spec = json!({"concurrencyPolicy": "Replace", "successfulHistoryLimit": 1});
    let first = fire(&env, 3, &[("duration", FOREVER)], &spec).await;
    env.until_running(&first, "build").await;

    let second = fire(&env, 2, &[], &spec).await;

    let cancelled = env.until_phase(&first, "Cancelled").await;
    assert_eq!(
        cancelled["status"]["actions"][0]["by"],
        format!("system:serviceaccount:{}:yardmaster", env.hub_namespace)
    );
    env.until_finished(&second).await;

    spec["failedHistoryLimit"] = json!(0);
    let third = fire(&env, 1, &[], &spec).await;
    env.until_finished(&third).await;
    env.releases.until(&first, "is deleted", Value::is_null).await;
    env.actions.until_list("have gone with it", <[Value]>::is_empty).await;
}

#[tokio::test]
async fn a_schedule_that_cannot_fire_says_why() {
    let env = TestEnv::new().await;
    let _hub = env.spawn_hub().await;
    let cases = [
        ("0 0 30 2 *", "UTC", "never fires"),
        ("@daily", "Mars/Base", "not a time zone"),
        ("soon", "UTC", "five fields"),
    ];
    for (expression, zone, why) in cases {
        apply_schedule(&env, expression, &[], json!({"timeZone": zone})).await;
        schedules(&env)
            .until("nightly", "is stalled", |it| text(&condition(it, "Stalled")["message"]).contains(why))
            .await;
    }

    apply_schedule(&env, "@yearly-random", &[], json!({"timeZone": "Europe/Berlin"})).await;

    let fixed = schedules(&env).until("nightly", "is ready", |it| condition(it, "Ready")["status"] == "True").await;
    assert!(
        text(&fixed["status"]["effectiveSchedule"]).ends_with(" *") && fixed["status"]["nextScheduleTime"].is_string()
    );
    assert_eq!(condition(&fixed, "Stalled"), &Value::Null);
}
