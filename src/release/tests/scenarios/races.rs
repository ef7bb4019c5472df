//! States that only a race leads to, each of which the fault simulator can reach.

use std::sync::Arc;

use serde_json::{Value, json};

use super::support::controller::{add_rollback_template, decide_all, synced_controller};
use super::support::objects::{at_second, calendar, from_json, release, run_record};
use crate::api::{ActionPhase, ConcurrentPolicy, Phase, ReleaseAction, ReleaseGroup, RunPolicy};
use crate::release::controller::input::Input;
use crate::release::controller::job::Job;
use crate::release::controller::state_machine::ReleaseController;
use crate::release::effects::request::{Answer, Request};
use crate::release::model::writes::{Precondition, Write};
use crate::release::preview::fake_servers::run_event;
use crate::runtime::controller::Controller;
use crate::runtime::object::{Key, Object, Version};
use crate::runtime::watch::Change;
use crate::tekton::{Run, RunIdentity};

const EPOCH: &str = "1970-01-01T00:00:00Z";

fn group(status: Value) -> Arc<ReleaseGroup> {
    let metadata = json!({"namespace": "team", "name": "g", "uid": "g", "resourceVersion": "2"});
    from_json(
        json!({"metadata": metadata, "spec": {"calendar": "shop", "group": "monday", "number": 1}, "status": status}),
    )
}

fn skip_action(status: Value) -> Arc<ReleaseAction> {
    let metadata = json!({"namespace": "team", "name": "skip", "uid": "skip", "resourceVersion": "2"});
    from_json(json!({"metadata": metadata, "spec": {"release": "a", "action": "Skip", "by": "ann"}, "status": status}))
}

fn record_of_skip() -> Value {
    json!({"name": "skip", "uid": "skip", "action": "Skip", "by": "ann", "time": EPOCH})
}

/// No release is retired, so each read of one that the cache lacks finds nothing.
fn decide_writes(controller: &mut ReleaseController) -> Vec<(Write, Vec<Precondition>)> {
    let mut writes = Vec::new();
    for job in decide_all(controller, 0) {
        match job {
            Job::Write(_, write, preconditions) => writes.push((write, preconditions)),
            Job::Send(key, request @ Request::ReadRelease(_)) => {
                controller.observe(Input::Answered(key, request.id(), Answer::Release(None)), at_second(0));
                writes.extend(decide_writes(controller));
            }
            _ => {}
        }
    }
    writes
}

fn written_action_phase(writes: &[(Write, Vec<Precondition>)]) -> Option<ActionPhase> {
    writes.iter().find_map(|(write, _)| if let Write::Action(_, status) = write { Some(status.phase) } else { None })
}

#[test]
fn a_group_without_members_stays_until_the_actions_that_it_decided_are_answered() {
    let answered = json!({"phase": "Applied", "message": ""});
    for (action, live_reads) in
        [(Some(skip_action(Value::Null)), None), (Some(skip_action(answered)), Some(0)), (None, Some(1))]
    {
        let mut controller = synced_controller(Vec::new());
        let group = group(json!({"key": "g", "actions": [record_of_skip()]}));
        controller.observe(Input::Groups(Change::Applied(group)), at_second(0));
        controller.observe(Input::Actions(Change::Listed(action.into_iter().collect(), Version(2))), at_second(0));

        let writes = decide_writes(&mut controller);
        let deletion = writes.iter().find(|(write, _)| matches!(write, Write::DeleteGroup(_)));
        assert_eq!(deletion.map(|(_, preconditions)| preconditions.len()), live_reads);
        assert_eq!(written_action_phase(&writes), live_reads.is_none().then_some(ActionPhase::Applied));
    }
}

#[test]
fn an_action_on_a_deleted_member_is_refused_only_once_its_group_knows_that_it_is_gone() {
    for (gone, phase) in [(false, None), (true, Some(ActionPhase::Refused))] {
        let mut controller = synced_controller(Vec::new());
        let members = json!([{"name": "service-a", "id": "a", "key": "a", "gone": gone}]);
        controller
            .observe(Input::Groups(Change::Applied(group(json!({"key": "g", "members": members})))), at_second(0));
        controller.observe(Input::Actions(Change::Applied(skip_action(Value::Null))), at_second(0));
        assert_eq!(written_action_phase(&decide_writes(&mut controller)), phase);
    }
}

#[test]
fn an_action_that_was_passed_to_a_group_is_not_decided_by_a_later_group_of_the_same_name() {
    for (group_key, decisions, phase) in [("g", 1, None), ("earlier", 0, Some(ActionPhase::Refused))] {
        let (mut member, mut passed_on) = (release("a", &[], json!([])), record_of_skip());
        (passed_on["group"], passed_on["groupKey"]) = (json!("g"), json!(group_key));
        member.spec.group = Some("monday".into());
        let status = member.status.as_mut().unwrap();
        (status.group, status.execution.actions) =
            (Some(from_json(json!({"name": "g", "number": 1}))), vec![from_json(passed_on)]);
        let mut controller = synced_controller(vec![member]);
        controller.observe(Input::Groups(Change::Applied(group(json!({"key": "g"})))), at_second(0));
        controller.observe(Input::Actions(Change::Applied(skip_action(Value::Null))), at_second(0));

        let writes = decide_writes(&mut controller);
        let decided = writes.iter().find_map(|(write, _)| match write {
            Write::Group(_, status) => Some(status.execution.actions.len()),
            _ => None,
        });
        assert_eq!((decided, written_action_phase(&writes)), (Some(decisions), phase), "{group_key}");
    }
}

#[test]
fn an_action_that_a_group_applied_reads_applied_though_a_recreated_release_refuses_it() {
    let (mut recreated, mut refusal) = (release("a", &[], json!([])), record_of_skip());
    refusal["refused"] = json!("it is held");
    recreated.status.as_mut().unwrap().execution.actions = vec![from_json(refusal)];
    let mut controller = synced_controller(vec![recreated]);
    controller.observe(
        Input::Groups(Change::Applied(group(json!({"key": "g", "actions": [record_of_skip()]})))),
        at_second(0),
    );
    controller.observe(Input::Actions(Change::Applied(skip_action(Value::Null))), at_second(0));
    assert_eq!(written_action_phase(&decide_writes(&mut controller)), Some(ActionPhase::Applied));
}

#[test]
fn a_member_that_a_stale_cache_shows_in_no_group_is_given_up_only_after_a_live_read() {
    let mut controller = synced_controller(vec![release("a", &[], json!([]))]);
    let members = json!([{"name": "service-a", "id": "a", "key": "a"}]);
    let closed =
        group(json!({"key": "g", "members": members, "pipelineRuns": [run_record("open", "Running", json!({}))]}));
    controller.observe(Input::Groups(Change::Applied(closed)), at_second(0));
    let (_, preconditions) =
        decide_writes(&mut controller).into_iter().find(|(write, _)| matches!(write, Write::Group(..))).unwrap();
    assert!(matches!(&preconditions[..], [Precondition::MemberIsGone { release, .. }] if release.name == "a"));
}

#[test]
fn a_member_that_failed_with_a_shared_stage_goes_on_once_other_replicas_have_ended_it() {
    let [failed, mut replica] = ["Failed", "Completed"].map(|status| run_record("build", status, json!({})));
    json_patch::merge(&mut replica, &json!({"replica": 0, "replicas": 1}));
    let mut member = release("a", &[], json!([failed]));
    member.spec.group = Some("monday".into());
    let status = member.status.as_mut().unwrap();
    (status.phase, status.group) = (Phase::Failed, Some(from_json(json!({"name": "g", "number": 1}))));
    status.execution.pipeline_runs[0].shared = true;
    let mut controller = synced_controller(vec![member]);
    let members = json!([{"name": "service-a", "id": "a", "key": "a"}]);
    let group = group(json!({"key": "g", "members": members, "pipelineRuns": [failed, replica]}));
    controller.observe(Input::Groups(Change::Applied(group)), at_second(0));

    let round = decide_writes(&mut controller).into_iter().find_map(|(write, _)| match write {
        Write::Release(_, status) => Some(status.execution.round),
        _ => None,
    });

    assert_eq!(round, Some(1));
}

#[test]
fn a_rollback_waits_while_the_run_of_a_deleted_release_of_its_name_goes_on() {
    for (is_there, reason) in [(false, None), (true, Some("Turn"))] {
        let mut failed = release("a", &[], json!([run_record("build", "Rollback", json!({}))]));
        let status = failed.status.as_mut().unwrap();
        status.phase = Phase::Failed;
        status.execution.rollbacks_owed =
            vec![from_json(json!({"stage": "build", "template": "undo", "cluster": "eu"}))];
        let mut controller = synced_controller(vec![failed]);
        add_rollback_template(&mut controller, "undo", "kind: PipelineRun");
        let (calendar, release_name, cluster) = ("shop".into(), "service-a".into(), "eu".into());
        let identity =
            RunIdentity { calendar, release_name, cluster, owner: "deleted".into(), ..RunIdentity::default() };
        let orphan = Run { key: Key::new("team", "stray"), version: Version(2), identity, ..Run::default() };
        let runs = Change::Listed(is_there.then(|| Arc::new(orphan)).into_iter().collect(), Version(2));
        controller.observe(run_event("eu", runs), at_second(0));

        let jobs: Vec<_> = (0..2).flat_map(|second| decide_all(&mut controller, second)).collect();
        let is_sent = jobs.iter().any(|job| matches!(job, Job::Send(..)));
        let waits = jobs.iter().find_map(|job| match job {
            Job::Write(_, Write::Release(_, status), _) => status.waiting.as_ref().map(|it| it.reason.as_str()),
            _ => None,
        });
        assert_eq!((is_sent, waits), (!is_there, reason));
    }
}

#[test]
fn a_release_that_is_being_deleted_starts_no_stage() {
    let mut release = release("a", &[], json!([]));
    release.metadata.deletion_timestamp = from_json(json!(EPOCH));
    let mut controller = synced_controller(vec![release]);
    let jobs = decide_all(&mut controller, 0);
    assert!(!jobs.iter().any(|job| matches!(job, Job::Send(..))));
    let is_the_end = |job: &Job| matches!(job, Job::Write(_, Write::Release(_, it), _) if it.phase.is_finished());
    assert!(jobs.iter().any(is_the_end), "{jobs:?}");
}

#[test]
fn a_release_joins_the_next_group_if_the_open_one_keeps_a_release_of_its_name() {
    let finished = (1, Phase::Cancelled, json!([run_record("build", "Skipped", json!({}))]));
    let (older, newer) = ((1, Phase::Pending, json!([])), (3, Phase::Pending, json!([])));
    for ((sequence, phase, records), number) in [(finished, 2), (older, 1), (newer, 2)] {
        let mut calendar = calendar(&[]);
        calendar.metadata.resource_version = Some("2".into());
        calendar.spec.pipelines[1].run_policy = RunPolicy::LeaderOnly;
        calendar.spec.concurrent_policy = ConcurrentPolicy::Delete;
        let (mut member, mut joining) =
            (release("member", &[], records), release("a", &[], json!([run_record("build", "Skipped", json!({}))])));
        for (sequence, release) in [(sequence, &mut member), (2, &mut joining)] {
            release.spec.group = Some("monday".into());
            let status = release.status.as_mut().unwrap();
            (status.release_name, status.sequence) = ("service".into(), Some(sequence));
        }
        let status = member.status.as_mut().unwrap();
        (status.phase, status.group) = (phase, from_json(json!({"name": "g", "number": 1})));
        let mut controller = synced_controller(vec![member, joining]);
        controller.observe(Input::Calendars(Change::Applied(Arc::new(calendar))), at_second(0));
        let members = json!([{"name": "service", "id": "member", "key": "member"}]);
        controller
            .observe(Input::Groups(Change::Applied(group(json!({"key": "g", "members": members})))), at_second(0));

        let joined = decide_writes(&mut controller).into_iter().find_map(|(write, _)| match write {
            Write::Release(seen, status) if seen.key().name == "a" => status.group,
            _ => None,
        });
        assert_eq!(joined.map(|group| group.number), Some(number), "beside a {phase:?} release {sequence}");
    }
}

#[test]
fn a_cancelled_group_resumes_for_a_retry_and_not_for_a_stale_view_of_a_member() {
    for (round, is_resumed) in [(0, false), (1, true)] {
        let mut member = release("a", &[], json!([]));
        member.spec.group = Some("monday".into());
        let status = member.status.as_mut().unwrap();
        (status.group, status.execution.round) = (Some(from_json(json!({"name": "g", "number": 1}))), round);
        let group = from_json(json!({
            "metadata": {"namespace": "team", "name": "g", "uid": "g", "resourceVersion": "2"},
            "spec": {"calendar": "shop", "group": "monday", "number": 1},
            "status": {
                "phase": "Cancelled", "key": "g", "calledOff": true, "memberRounds": {"a": 1},
                "members": [{"name": "service-a", "id": "a", "key": "a"}],
                "pipelineRuns": [run_record("open", "Cancelled", json!({}))],
            },
        }));
        let mut controller = synced_controller(vec![member]);
        controller.observe(Input::Groups(Change::Applied(group)), at_second(0));

        let resumed = decide_all(&mut controller, 0).into_iter().find_map(|job| match job {
            Job::Write(_, Write::Group(_, status), _) => Some(!status.called_off),
            _ => None,
        });
        assert_eq!(resumed, Some(is_resumed), "round {round}");
    }
}
