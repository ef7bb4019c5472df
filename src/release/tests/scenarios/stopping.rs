//! Ending a run and all of its tasks, whether or not Tekton cooperates.

use jiff::SignedDuration;
use serde_json::json;

use super::support::hub::TestHub;
use super::support::objects::{at_second, from_json, release};
use crate::api::{Phase, RunPhase, RunRecord};
use crate::fleet::{ClusterChange, ClusterEvent, Denial, Health};
use crate::release::controller::input::Input;
use crate::release::effects::request::Request;
use crate::runtime::client::ApiError;
use crate::runtime::controller::Controller;
use crate::runtime::watch::Change;
use crate::tekton::{ChildRun, StopMode, TasksSummary};

/// The release `a` is running its first stage, which has one retry.
fn hub_with_a_running_release() -> TestHub {
    let mut hub = TestHub::new();
    hub.apply_calendar(json!({"pipelines": [{"name": "build", "pipelineRef": {"name": "build"}, "retries": 1}]}));
    hub.apply_release(release("a", &[], json!([])));
    hub.settle();
    hub.sent_requests.clear();
    hub
}

fn add_an_unfinished_task(hub: &mut TestHub) {
    hub.tasks.unfinished = vec!["deploy".into()];
}

fn sent_cancels(hub: &TestHub) -> Vec<StopMode> {
    hub.sent_requests
        .iter()
        .filter_map(|it| if let Request::Cancel(_, how) = it { Some(how.stop) } else { None })
        .collect()
}

fn describe_wait(hub: &TestHub, release: &str) -> String {
    let waiting = &hub.status(release)["waiting"];
    format!("{}: {}", waiting["reason"].as_str().unwrap_or("none"), waiting["message"].as_str().unwrap_or_default())
}

fn first_record(hub: &TestHub) -> String {
    let record = &hub.status("a")["pipelineRuns"][0];
    ["status", "reason", "message"].map(|field| record[field].as_str().unwrap_or_default()).join(" ")
}

fn records_of_a(hub: &TestHub) -> Vec<RunRecord> {
    hub.release("a").execution().pipeline_runs.clone()
}

fn cancel_by_force(hub: &mut TestHub) {
    hub.submit_action_spec(json!({"release": "a", "action": "Cancel", "force": true, "by": "ann"}));
    hub.settle();
}

fn add_the_next_release(hub: &mut TestHub) {
    let mut next = release("b", &[], json!([]));
    let status = next.status.as_mut().unwrap();
    (status.release_name, status.sequence) = ("service-a".into(), Some(2));
    hub.apply_release(next);
    hub.settle();
}

#[track_caller]
fn assert_starts_with(text: &str, expected: &str) {
    assert!(text.starts_with(expected), "{text}");
}

#[test]
fn a_retry_waits_for_the_failed_runs_tasks_and_one_that_never_ends_needs_attention() {
    let mut hub = hub_with_a_running_release();
    add_an_unfinished_task(&mut hub);
    hub.end_run("a", "eu", RunPhase::Failed);
    assert_starts_with(&describe_wait(&hub, "a"), "StoppingTasks");
    hub.run_for_minutes(1);
    assert_starts_with(&describe_wait(&hub, "a"), "CannotStop");
    assert_eq!(hub.starts, 1);

    hub.tasks = TasksSummary { failure_message: Some("task check: it broke".into()), ..TasksSummary::default() };
    hub.settle();
    assert_eq!((hub.starts, &*first_record(&hub)), (2, "Failed  task check: it broke"));
}

#[test]
fn an_attempt_whose_run_is_first_seen_failed_is_running_while_its_tasks_live_on() {
    let mut hub = TestHub::new();
    hub.apply_calendar(json!({"pipelines": [{"name": "build", "pipelineRef": {"name": "build"}}]}));
    hub.apply_release(release("a", &[], json!([])));
    hub.settle_until(|hub| hub.starts == 1);
    assert_starts_with(&first_record(&hub), "Pending");
    add_an_unfinished_task(&mut hub);
    hub.end_run("a", "eu", RunPhase::Failed);
    assert_starts_with(&describe_wait(&hub, "a"), "StoppingTasks");
    assert_starts_with(&first_record(&hub), "Running");
}

#[test]
fn a_cancel_waits_for_finally_tasks_then_stops_the_run_at_once_and_at_last_ends_it_without_tekton() {
    for (timeout, minutes) in [(None, 10), (Some(SignedDuration::from_mins(20)), 21)] {
        let mut hub = hub_with_a_running_release();
        hub.edit_run("a", "eu", |run| run.finally_timeout = timeout);
        hub.submit_action("a", "Cancel", &[]);
        hub.run_for_minutes(minutes);
        assert_eq!(sent_cancels(&hub), [StopMode::RunFinally]);
        hub.settle();
        assert_eq!(
            (sent_cancels(&hub), hub.phase("a")),
            (vec![StopMode::RunFinally, StopMode::AtOnce], Phase::Running)
        );
        hub.run_for_minutes(1);
        assert_starts_with(&first_record(&hub), "Cancelled Cancelled Tekton did not end the run");
    }
}

#[test]
fn finally_is_skipped_by_force_and_for_a_run_that_tekton_has_yet_to_take_up() {
    let mut hub = hub_with_a_running_release();
    cancel_by_force(&mut hub);
    assert_eq!(sent_cancels(&hub), [StopMode::AtOnce]);

    let mut hub = hub_with_a_running_release();
    hub.edit_run("a", "eu", |run| run.phase = RunPhase::Pending);
    hub.submit_action("a", "Cancel", &[]);
    hub.settle();
    assert!(matches!(
        &hub.sent_requests[..],
        [Request::Cancel(_, how)] if how.stop == StopMode::AtOnce && how.required_version.is_some()
    ));
}

#[test]
fn force_gives_up_a_task_that_does_not_end_and_the_next_release_goes_on() {
    let mut hub = hub_with_a_running_release();
    add_an_unfinished_task(&mut hub);
    cancel_by_force(&mut hub);
    hub.end_run("a", "eu", RunPhase::Cancelled);
    hub.settle();
    assert_starts_with(&first_record(&hub), "Cancelled LeftRunning");
    add_the_next_release(&mut hub);
    assert_eq!(hub.unfinished_runs(), ["b build eu"]);
}

#[test]
fn a_run_that_was_given_up_out_of_reach_ends_with_its_tasks_before_the_next_starts_there() {
    let mut hub = hub_with_a_running_release();
    hub.set_worker_health("eu", Health::Down(ApiError::Unanswered("timed out".into()).into()));
    cancel_by_force(&mut hub);
    assert_starts_with(&first_record(&hub), "Cancelled Abandoned");

    add_an_unfinished_task(&mut hub);
    hub.set_worker_health("eu", Health::Ready);
    add_the_next_release(&mut hub);
    assert_eq!(sent_cancels(&hub), [StopMode::AtOnce]);
    hub.end_run("a", "eu", RunPhase::Cancelled);
    assert_starts_with(&describe_wait(&hub, "b"), "Turn: PipelineRun");
    hub.run_for_minutes(1);
    assert!(
        describe_wait(&hub, "b").starts_with("CannotStop")
            && describe_wait(&hub, "b").contains("have yet to end: deploy")
    );
    assert_eq!((hub.starts, hub.cleaned_up_runs.len()), (1, 0));

    hub.tasks = TasksSummary::default();
    hub.settle();
    assert_eq!(hub.cleaned_up_runs.len(), 1);
}

#[test]
fn a_run_that_tekton_does_not_time_out_fails_once_its_tasks_have_ended() {
    for is_unendable in [true, false] {
        let mut hub = hub_with_a_running_release();
        add_an_unfinished_task(&mut hub);
        let timeout = Some(SignedDuration::from_mins(1));
        hub.edit_run("a", "eu", |run| (run.has_failed_to_stop, run.timeout) = (is_unendable, timeout));
        hub.run_for_minutes(if is_unendable { 0 } else { 1 });
        assert_eq!(sent_cancels(&hub), []);
        hub.run_for_minutes(12);
        assert_eq!((sent_cancels(&hub), hub.starts), (vec![StopMode::RunFinally, StopMode::AtOnce], 1));

        hub.tasks = TasksSummary::default();
        hub.settle();
        assert_starts_with(&first_record(&hub), "Failed PipelineRunTimeout");
        assert_eq!(hub.starts, 2);
    }
}

#[test]
fn a_run_is_deleted_only_if_the_webhook_lets_neither_it_nor_its_tasks_be_cancelled() {
    for (code, are_tasks_refused, is_deleted) in [(400, true, true), (400, false, false), (500, true, false)] {
        let mut hub = hub_with_a_running_release();
        add_an_unfinished_task(&mut hub);
        (hub.refusal_code, hub.tasks.cancel_error) = (Some(code), are_tasks_refused.then(|| "no".into()));
        hub.submit_action("a", "Cancel", &[]);
        hub.settle();
        assert!(hub.sent_requests.iter().any(|request| matches!(request, Request::StopTasks(..))));
        assert_eq!(hub.sent_requests.iter().any(|request| matches!(request, Request::Delete(_))), is_deleted);

        hub.tasks.unfinished.clear();
        hub.settle();
        match is_deleted {
            true => assert_starts_with(&first_record(&hub), "Cancelled CancelRefused"),
            false => assert_starts_with(&describe_wait(&hub, "a"), "CannotStop: cannot cancel"),
        }
    }
}

#[test]
fn a_task_that_cannot_start_is_named_after_a_minute_and_until_it_does() {
    let mut hub = hub_with_a_running_release();
    let conditions = json!([{"type": "Succeeded", "status": "Unknown", "reason": "ExceededResourceQuota"}]);
    let task: ChildRun = from_json(json!({
        "metadata": {"name": "deploy", "creationTimestamp": at_second(30)},
        "status": {"conditions": conditions},
    }));
    hub.tasks = TasksSummary::of([&task].into_iter());
    hub.edit_run("a", "eu", |run| run.start_time = Some(from_json(json!(at_second(30)))));
    hub.settle();
    assert_eq!((hub.sent_requests.len(), &*describe_wait(&hub, "a")), (0, "none: "));
    hub.run_for_minutes(1);
    assert_starts_with(&describe_wait(&hub, "a"), "TaskStuck: task deploy cannot start: a quota");
    assert_eq!(hub.sent_requests.len(), 2);

    hub.tasks = TasksSummary::default();
    hub.run_for_minutes(1);
    assert_eq!((&*describe_wait(&hub, "a"), &*first_record(&hub)), ("none: ", "Running  "));
}

#[test]
fn a_run_that_kueue_has_queued_is_withdrawn_and_the_next_gets_a_dry_run() {
    let mut hub = TestHub::new();
    hub.apply_release(release("a", &[], json!([])));
    hub.settle_until(|hub| !hub.unfinished_runs().is_empty());
    hub.edit_run("a", "eu", |run| run.is_queued_by_kueue = true);
    hub.settle_until(|hub| hub.unfinished_runs().is_empty());
    hub.delayed_requests = Some(Vec::new());
    hub.settle();
    let requests = hub.delayed_requests.take().unwrap();
    assert!(matches!(&requests[..], [(_, Request::Create(spec))] if spec.expects_kueue), "{requests:?}");
    assert_eq!(hub.starts, 0);
}

#[test]
fn a_run_in_a_namespace_that_its_worker_has_lost_ends_without_force_only_if_nothing_else_could_end_it() {
    let cases = [
        (Denial::Forbidden, false, "Running"),
        (Denial::Gone, false, "Cancelled RunDeleted"),
        (Denial::Forbidden, true, "Cancelled Orphaned"),
    ];
    for (denial, is_terminating, expected) in cases {
        let mut hub = hub_with_a_running_release();
        let change = ClusterChange::Denial("team".into(), Some(denial));
        hub.controller.observe(Input::Fleet(ClusterEvent { cluster: "eu".into(), change }), at_second(0));
        let deleted = is_terminating.then_some(at_second(0));
        let namespace =
            from_json(json!({"metadata": {"name": "team", "resourceVersion": "2", "deletionTimestamp": deleted}}));
        hub.controller.observe(Input::Namespaces(Change::Applied(namespace)), at_second(0));
        if !is_terminating {
            hub.submit_action("a", "Cancel", &[]);
        }
        hub.settle();
        assert_starts_with(&first_record(&hub), expected);
    }
}

#[test]
fn a_run_that_tekton_has_yet_to_take_up_is_never_overdue() {
    let mut hub = hub_with_a_running_release();
    hub.edit_run("a", "eu", |run| (run.phase, run.timeout) = (RunPhase::Pending, Some(SignedDuration::from_mins(1))));
    hub.run_for_minutes(7);
    assert_eq!(sent_cancels(&hub), []);
}

#[test]
fn a_failure_is_reported_while_its_tasks_are_stopped_and_is_kept_when_they_are_given_up() {
    let mut hub = hub_with_a_running_release();
    add_an_unfinished_task(&mut hub);
    hub.tasks.failure_message = Some("task check: it broke".into());
    hub.end_run("a", "eu", RunPhase::Failed);
    assert!(describe_wait(&hub, "a").ends_with("It failed: task check: it broke"));
    cancel_by_force(&mut hub);
    hub.run_for_minutes(1);
    assert_starts_with(&first_record(&hub), "Failed LeftRunning task check: it broke; it was given up");
    assert_eq!((hub.phase("a"), hub.cleaned_up_runs.len()), (Phase::Cancelled, 1));
}

#[test]
fn a_run_that_was_left_running_is_cancelled_once_the_worker_lets_it_be() {
    let mut hub = hub_with_a_running_release();
    hub.refusal_code = Some(500);
    cancel_by_force(&mut hub);
    hub.run_for_minutes(1);
    assert_starts_with(&first_record(&hub), "Cancelled LeftRunning");
    assert_eq!(hub.cleaned_up_runs, []);

    (hub.refusal_code, hub.sent_requests) = (None, Vec::new());
    hub.run_for_minutes(2);
    assert_eq!((sent_cancels(&hub), hub.cleaned_up_runs.len()), (vec![StopMode::AtOnce], 1));
}

#[test]
fn a_pending_run_that_the_webhook_will_never_start_is_replaced() {
    let mut hub = TestHub::new();
    hub.refusal_code = Some(400);
    hub.apply_release(release("a", &[], json!([])));
    hub.settle_until(|hub| !records_of_a(hub).is_empty() && records_of_a(hub)[0].status.has_ended());
    hub.refusal_code = None;
    hub.settle();
    assert_starts_with(&first_record(&hub), "Cancelled Replaced");
    assert_eq!(hub.starts, 1);
}
