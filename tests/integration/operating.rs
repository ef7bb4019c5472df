//! Running releases from a terminal.

use serde_json::{Value, json};

use crate::support::storage::Bucket;
use crate::support::terminal::{Running, Said};
use crate::support::*;

const HOSTILE: &str = "\u{1b}]0;title\u{7}\u{1b}[2J\r\u{9b}x";

async fn create(story: &Story, arguments: &str) -> String {
    text(&story.say(&format!("release create {arguments} -o json")).await.is(0, &[]).json()["metadata"]["name"])
        .to_owned()
}

#[tokio::test]
async fn a_release_is_approved_fails_is_retried_and_is_rolled_back() {
    let story = Story::begin().await;
    let _hub = story.start_hub().await;
    let deploy = json!({"name": "deploy", "approval": "Required", "rollback": "undo", "rollbackPolicy": "None"});
    story.calendar_with(json!({"pipelines": [{"name": "build"}, deploy]})).await;
    story.say("release list").await.is(0, &["No releases found"]);
    let name = create(
        &story,
        &format!("checkout -p outcome_deploy=Failed -p _cluster_deploy=us -p v={HOSTILE} --note {HOSTILE}")
            .replace(";title", ""),
    )
    .await;
    let say = async |verb: &str| story.say(&format!("release {verb} {name}")).await;

    say("watch --until build").await.is(0, &[]);
    let digest = story.until_gated(&name).await;
    story.say("release list --attention").await.is(0, &[&format!("{name} shop Approval deploy")]);
    story.say("-n default release describe checkout").await.is(1, &["no ReleaseEvent checkout in namespace default"]);
    story.say("release describe checkout").await.is(0, &[&name]);
    story.say("release cancel checkout").await.is(1, &[&format!("did you mean {name}?")]);
    say("describe").await.is(0, &[&format!("Digest: {}", text(&digest)), "Creator: admin", "Revision: revision-"]);
    say("describe")
        .await
        .is(0, &["build eu Completed", "deploy us Waiting Approval", "Next: yardmaster release approve", "\\u{1b}"]);
    say("approve").await.is(1, &["Stage: deploy", "On: us", "outcome_deploy Failed release", "pass --yes"]);
    say("approve --digest 00").await.is(7, &["has changed"]);
    say("retry").await.is(7, &["the hub refuses to retry"]);
    let mut watch = Running::start(&mut story.command(&format!("release watch {name}")));
    watch.until_line("needs 1 approval").await;
    say(&format!("approve --digest {} --reason CHG-1", text(&digest)))
        .await
        .is(0, &["Approve of stage deploy by admin"]);
    watch.until_line("stage deploy failed on us").await;
    assert_eq!(watch.code().await, 3);

    say("retry --stage depoly").await.is(1, &["did you mean deploy?"]);
    say("retry --cluster us").await.is(0, &[]);
    say("watch").await.is(3, &["stage deploy failed"]);
    assert_eq!(say("rollback -o json").await.is(0, &[]).json()["status"]["phase"], "Applied");
    say("watch").await.is(3, &["rolled back"]);
    say("describe").await.is(0, &["deploy #2 us Failed", "deploy rollback us Completed", "CHG-1"]);
    assert_eq!(story.starts(&name).len(), 4);
    let listed: Value = serde_saphyr::from_str(&story.say("release list -A -o yaml").await.is(0, &[]).out).unwrap();
    assert_eq!(listed["items"][0]["spec"]["note"], HOSTILE.replace(";title", ""));
}

#[tokio::test]
async fn create_is_safe_to_repeat_and_its_exit_code_tells_how_the_release_ended() {
    let story = Story::begin().await;
    let hub = story.start_hub().await;
    story.say("release create cart").await.is(1, &["has no ReleaseCalendar"]);
    story
        .calendar_with(json!({"pipelines": [{"name": "build"}, {"name": "deploy"}], "concurrentPolicy": "Delete"}))
        .await;
    let mistakes = [
        ("cart -c shpo", 1, "did you mean shop?"),
        ("cart --wait --until biuld", 1, "did you mean build?"),
        ("cart --until build", 2, "--wait"),
        ("cart -p version", 2, "NAME=VALUE"),
        ("cart --id 1 -p version=1.10 --dry-run", 0, "kind: ReleaseEvent"),
    ];
    for (arguments, code, message) in mistakes {
        story.say(&format!("release create {arguments}")).await.is(code, &[message]);
    }
    assert_eq!(story.releases.list().await.len(), 0);

    let once = "release create cart --id 1 -p version=1.10 --wait";
    let (first, second) = tokio::join!(story.say(once), story.say(once));
    let said = first.is(0, &["the release completed"]).out + &second.is(0, &["the release completed"]).out;
    assert!(said.contains("created") && said.contains("exists"), "{said}");
    story.say("release create cart --id 1 -p version=2").await.is(1, &["differs in param version"]);
    assert_eq!(story.timeline().len(), 2);
    let failed = story.say("release create cart --id 2 -p outcome=Failed --wait -o json").await.is(3, &[]);
    assert_eq!(failed.json()["status"]["phase"], "Failed");

    let slow = "cart --id 3 -p duration_deploy=forever";
    story.say(&format!("release create {slow} --wait --until build")).await.is(0, &[]);
    story.say(&format!("release create {slow} --wait --timeout 1s")).await.is(6, &["the time ran out"]);
    let (running, queued) = (create(&story, slow).await, create(&story, "cart --id 4").await);
    story.until_waiting(&queued, "Turn").await;
    let newest = create(&story, "cart --id 5 --paused").await;
    story.say(&format!("release resume {newest}")).await.is(0, &["resumed"]);
    story.say("release create cart --id 4 --wait").await.is(5, &["superseded"]);
    story.say(&format!("release cancel {running}")).await.is(0, &[]);
    story.say(&format!("release create {slow} --wait")).await.is(4, &["cancelled"]);

    story.until_phase(&newest, "Completed").await;
    hub.kill().await;
    story.say(&format!("release rollback {newest} --timeout 1s")).await.is(6, &["once the hub answers"]);
}

#[tokio::test]
async fn an_id_whose_release_has_gone_to_the_archive_does_not_run_again() {
    let story = Story::begin().await;
    let (_hub, bucket) = (story.start_hub().await, Bucket::new(&story).await);
    bucket.register(&story, "Retain").await;
    bucket.until("Works").await;
    story.calendar_with(json!({"pipelines": [{"name": "build"}], "history": {"keep": 0, "bucket": "offsite"}})).await;
    for id in [1, 2] {
        story.say(&format!("release create cart --id {id} --wait")).await.is(0, &["created"]);
    }
    story.releases.until_list("are pruned", |releases| releases.len() == 1).await;

    story.say("release create cart --id 1 --wait").await.is(0, &["exists", "the release completed"]);

    assert_eq!((story.releases.list().await.len(), story.timeline().len()), (1, 2));
}

#[tokio::test]
async fn a_halt_stops_all_but_a_hotfix_and_pauses_hold_until_they_are_resumed() {
    let story = Story::begin().await;
    let _hub = story.start_hub().await;
    story.calendar(&["build", "deploy"]).await;
    story.release_with("cart", &[], json!({"paused": true})).await;
    story.say("halt --reason INC-7").await.is(0, &["except in expedited releases"]);
    // It is due late enough for the hub to have heard of the halt.
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(2);
    story.release_with("hotfix", &[], json!({"time": soon})).await;
    assert_contains(&story.until_waiting("hotfix", "Frozen").await, "halted by admin: INC-7");
    story.say("release resume cart").await.is(0, &[]);
    story.until_waiting("cart", "Frozen").await;
    story.say("release expedite hotfix").await.is(0, &[]);
    story.say("release watch hotfix").await.is(0, &[]);
    for again in ["halt --hard", "halt"] {
        story.say(again).await.is(0, &["no stage starts."]);
    }
    story.say("check").await.is(0, &["stops all releases, even expedited ones: halted by admin: INC-7"]);

    story.say("release pause cart").await.is(0, &["paused"]);
    story.until_waiting("cart", "Paused").await;
    story.say("cluster pause eu").await.is(0, &["worker eu paused"]);
    story.say("resume").await.is(0, &["The halt has ended"]);
    story.say("resume").await.is(0, &["was not halted"]);
    story
        .clusters
        .until("eu", "has been seen", |it| it["status"]["observedGeneration"] == it["metadata"]["generation"])
        .await;
    story.say("release resume cart").await.is(0, &[]);
    story.until_waiting("cart", "ClusterPaused").await;
    story.say("release skip cart").await.is(0, &["Skip of stage build"]);
    story.say("cluster resume eu").await.is(0, &[]);
    story.say("release watch cart").await.is(0, &[]);
    assert_eq!(story.starts("cart"), ["deploy@eu"]);
}

#[tokio::test]
async fn commands_have_only_their_callers_rights_and_colour_only_if_it_is_wanted() {
    let story = Story::begin().await;
    story.release("cart", &[]).await;
    let (token, file) =
        (token_for(story.hub_cluster(), &story.system, "yardmaster").await, story.folder.path().join("lesser"));
    std::fs::write(&file, story.relay.kubeconfig(&token)).unwrap();
    let lesser = async |arguments: &str| Said::by(story.command(arguments).arg("--kubeconfig").arg(&file)).await;
    lesser(&format!("release skip cart -n {}", story.team)).await.is(1, &["cannot skip cart"]);
    lesser("halt").await.is(1, &["forbidden"]);
    lesser("check").await.is(1, &["CRDs Skipped"]);
    story.say("--context hbu cluster list").await.is(1, &["did you mean hub?"]);
    story.say("release list --context eu").await.is(1, &["Is Yardmaster installed there?"]);
    story.say("relaese list").await.is(2, &["similar", "release"]);
    story.say("completion bash").await.is(0, &["--all-contexts"]);

    for (no_colour, is_coloured) in [("", true), ("1", false)] {
        let said = Said::by(story.command("check").env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_colour)).await;
        assert_eq!(said.out.contains("\u{1b}[32mPassed"), is_coloured, "{said:?}");
    }
}

#[tokio::test]
async fn approve_shows_where_the_next_run_goes_and_whose_params_it_gets() {
    let story = Story::begin().await;
    let _hub = story.start_hub().await;
    let stages = json!([{"name": "ticket", "runPolicy": "LeaderOnly", "approval": "Required"}]);
    story.calendar_with(json!({"pipelines": stages, "batchWindow": "0s"})).await;
    story.release_with("first", &[("_cluster", "us"), ("version", "1")], json!({"group": "monday"})).await;
    story.until_gated("first").await;
    story.release_with("second", &[("version", "2")], json!({"group": "monday"})).await;
    story.until_gated("second").await;
    let shown = ["For all of: first, second", "On: us", "version 1 release", "version 2 follower second"];
    story.say("release approve second").await.is(1, &shown);

    story.release("alone", &[("outcome", "Failed")]).await;
    story.approve("alone").await;
    story.until_finished("alone").await;
    story
        .say("release amend alone -p outcome=Succeeded --yes")
        .await
        .is(0, &["voids its approvals", "until you retry"]);
    story.calendar_with(json!({"pipelines": stages, "params": params(&[("_cluster", "us")])})).await;
    story.releases.until("alone", "knows of it", |it| it["status"]["calendarChanged"].is_object()).await;
    story.say("release retry alone").await.is(0, &["calendar shop has changed since", "alone --latest-calendar"]);
    story.until_gated("alone").await;
    story.say("release approve alone").await.is(1, &["On: the hub's default worker"]);
    story.say("release amend alone --latest-calendar --yes").await.is(0, &[]);
    story.say("release approve alone").await.is(1, &["On: us"]);
}

#[tokio::test]
async fn a_sealed_release_is_shown_as_it_will_run_and_changes_only_as_amend_has_shown() {
    let story = Story::begin().await;
    let hub = story.start_hub().await;
    let calendar = |last: &str, worker| {
        let gate = |name| json!({"name": name, "approval": "Required"});
        let stages = json!([{"name": "build"}, gate("deploy"), {"name": last}, gate("announce")]);
        json!({"pipelines": stages, "params": params(&[("_cluster_deploy", worker)])})
    };
    story.calendar_with(calendar("verify", "eu")).await;
    let first = "cart --id 1 -p version=1 -p debug=yes --author ann";
    let name = create(&story, first).await;
    let say = async |verb: &str| story.say(&format!("release {verb} {name}")).await;
    story.until_gated(&name).await;
    say("amend --latest-calendar -p version=1").await.is(0, &["Nothing would change"]);

    story.calendar_with(calendar("smoke", "us")).await;
    let shown = say("approve").await.is(1, &["On: eu", "ALSO COVERS ON RUNS\nverify", "_cluster_deploy eu calendar"]);
    assert!(!shown.errors.contains("announce"), "{shown:?}");
    say("amend --latest-calendar").await.is(1, &["_cluster_deploy\n - eu\n + us", "pass --yes"]);
    say("describe").await.is(0, &["deploy eu Waiting", "verify Not started", "Authors: ann", "--latest-calendar"]);
    say("watch --until smoke").await.is(1, &["no stage is called smoke"]);
    let mistakes = [
        ("", 2, "--latest-calendar"),
        (" --unset debgu", 1, "did you mean debug?"),
        (" --unset debug -p debug=no", 1, "both set and unset"),
        (" -p verison=2", 1, "param verison is new; did you mean version?"),
    ];
    for (arguments, code, message) in mistakes {
        say(&format!("amend{arguments}")).await.is(code, &[message]);
    }
    assert_eq!(story.actions.list().await.len(), 0);

    say("approve --yes").await.is(0, &[]);
    say("watch --until verify").await.is(0, &[]);
    story.calendar_with(calendar("verify", "us")).await;
    let amend = "amend -p version=2 --unset debug --latest-calendar --yes --reason CHG-2";
    say(amend).await.is(0, &["param version\n - 1\n + 2", "This voids its approvals: of stage deploy by admin"]);
    say(amend).await.is(0, &["Nothing would change"]);
    let described =
        say("describe").await.is(0, &["version 2 release", "Amended by admin", "deploy admin void:", "CHG-2"]);
    assert!(!described.out.contains("Changed:") && !described.out.contains("yes release"), "{described:?}");
    for again in [first, "cart --id 1 -p version=2"] {
        assert_eq!(create(&story, again).await, name);
    }

    hub.kill().await;
    story.calendars.merge("shop", json!({"spec": {"params": params(&[("_cluster_announce", "us")])}})).await;
    for verb in ["approve --yes", "amend --latest-calendar --yes"] {
        say(&format!("{verb} --timeout 1s")).await.is(7, &["yet to see the last edit of calendar shop"]);
    }
    assert!(!say("describe").await.is(0, &[]).out.contains("_cluster_announce"));
}

#[tokio::test]
async fn create_refuses_what_will_not_run_and_waiting_ends_when_an_edit_is_needed() {
    let story = Story::begin().await;
    let _hub = story.start_hub().await;
    let locked = json!([{"name": "region", "value": "eu", "locked": true}]);
    story.calendar_with(json!({"pipelines": [{"name": "build"}, {"name": "deploy"}], "params": locked})).await;
    for (name, param) in [("build", "version"), ("deploy", "ticket")] {
        story.set_template(name, &stage(name, &format!("params: [{{name: it, value: {{{{ .{param} }}}}}}]"))).await;
    }
    let mistakes = [
        ("-p verison=1", "did you mean version for verison?"),
        ("-p version=1 -p _cluster_depoly=us", "did you mean _cluster_deploy?"),
        ("-p version=1 --after search:biuld", "did you mean build?"),
        ("-p version=1 -p region=us", "locks param region"),
        ("--dry-run", "param `version` is missing"),
    ];
    for (arguments, message) in mistakes {
        story.say(&format!("release create cart {arguments}")).await.is(1, &["not created", message]);
    }
    assert_eq!(story.releases.list().await.len(), 0);

    let once = "release create cart --id 1 -p version=1 --wait";
    let stalled = story.say(&format!("{once} -o json")).await.is(8, &["`ticket` is missing", "release amend"]).json();
    let name = text(&stalled["metadata"]["name"]);
    story.say("release watch cart").await.is(8, &[]);
    story.say("release watch cart --until build").await.is(0, &[]);
    story.say(&format!("release amend {name} -p ticket=7 --yes")).await.is(0, &[]);
    story.say(once).await.is(0, &["exists", "the release completed"]);
    story.say(&format!("release amend {name} --latest-calendar")).await.is(7, &["can no longer be amended"]);
}

#[tokio::test]
async fn a_release_names_its_creator_and_authors_and_others_approve_or_reject_it() {
    let story = Story::begin().await;
    let _hub = story.start_hub().await;
    let policy = json!({"count": 2, "allowAuthor": true});
    story
        .calendar_with(json!({"pipelines": [{"name": "deploy", "approval": "Required", "approvalPolicy": policy}]}))
        .await;
    let robot = robot(&story).await;
    let by_robot = async |arguments: &str| {
        let mut command = story.command(&format!("release create cart -n {} {arguments}", story.team));
        Said::by(command.arg("--kubeconfig").arg(&robot)).await
    };
    by_robot("--id 1").await.is(1, &["not created", "--author"]);
    let manifest = by_robot("--author ann --dry-run -o json").await.is(0, &["only its authors"]).json();
    let (account, spec) = (format!("system:serviceaccount:{}:ci", story.team), &manifest["items"][0]["spec"]);
    assert_eq!((&spec["requestedBy"], &spec["authors"]), (&Value::Null, &json!(["ann", account])));
    let created = by_robot("--id 1 --author ann --author ann -o json").await.is(0, &[]).json();
    assert_eq!((&created["spec"]["requestedBy"], &created["spec"]["authors"]), (&json!(account), &json!(["ann"])));
    let name = create(&story, "cart --id 1").await;
    assert_eq!(name, created["metadata"]["name"]);
    let say = async |verb: &str| story.say(&format!("release {verb} {name}")).await;

    story.until_gated(&name).await;
    say("approve --yes").await.is(0, &["Authors: ann", "needs 2 approvals, has 0"]);
    say("approve --yes").await.is(7, &["Approved by: admin"]);
    say("reject").await.is(2, &["--reason"]);
    say("reject --reason too-risky").await.is(0, &["Reject of stage deploy by admin"]);
    say("watch").await.is(4, &["too-risky"]);
    say("describe").await.is(0, &["Cancelled Rejected:", &format!("Creator: {account}")]);
    say("logs").await.is(1, &["had no run", "Rejected"]);
    assert_eq!(story.timeline().len(), 0);
}

/// The kubeconfig of a ServiceAccount that has the role `release`, and so may read no templates.
async fn robot(story: &Story) -> std::path::PathBuf {
    let (hub, team) = (story.hub_cluster(), &story.team);
    Objects::new(hub, "v1", team, "ServiceAccount").apply("ci", json!({})).await;
    let binding = json!({
        "subjects": [{"kind": "ServiceAccount", "name": "ci", "namespace": team}],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "yardmaster-release"},
    });
    Objects::new(hub, "rbac.authorization.k8s.io/v1", team, "RoleBinding").apply("ci", binding).await;
    deploy::until_may(hub, &format!("{team}:ci"), team, "create releaseevents.yardmaster.dev").await;
    let file = story.folder.path().join("robot");
    std::fs::write(&file, story.relay.kubeconfig(&token_for(hub, team, "ci").await)).unwrap();
    file
}
