//! `yardmaster release`, `halt` and `resume`.

use serde_json::{Value, json};

use crate::support::bucket::Bucket;
use crate::support::cli::{CliOutput, RunningCommand};
use crate::support::*;

const HOSTILE: &str = "\u{1b}]0;title\u{7}\u{1b}[2J\r\u{9b}x";

async fn create_release(env: &TestEnv, arguments: &str) -> String {
    text(&env.cli(&format!("release create {arguments} -o json")).await.assert_exit(0, &[]).json()["metadata"]["name"])
        .to_owned()
}

#[tokio::test]
async fn a_release_is_approved_fails_is_retried_and_is_rolled_back() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    let deploy = json!({"name": "deploy", "approval": "Required", "rollback": "undo", "rollbackPolicy": "None"});
    env.apply_calendar_with(json!({"pipelines": [{"name": "build"}, deploy]})).await;
    env.cli("release list").await.assert_exit(0, &["No releases found"]);
    let name = create_release(
        &env,
        &format!("checkout -p outcome_deploy=Failed -p _cluster_deploy=us -p v={HOSTILE} --note {HOSTILE}")
            .replace(";title", ""),
    )
    .await;
    let release_cli = async |verb: &str| env.cli(&format!("release {verb} {name}")).await;

    release_cli("watch --until build").await.assert_exit(0, &[]);
    let digest = env.until_approval_needed(&name).await;
    env.cli("release list --attention").await.assert_exit(0, &[&format!("{name} shop Approval deploy")]);
    env.cli("-n default release describe checkout")
        .await
        .assert_exit(1, &["no ReleaseEvent checkout in namespace default"]);
    env.cli("release describe checkout").await.assert_exit(0, &[&name]);
    env.cli("release cancel checkout").await.assert_exit(1, &[&format!("did you mean {name}?")]);
    release_cli("describe")
        .await
        .assert_exit(0, &[&format!("Digest: {}", text(&digest)), "Creator: admin", "Revision: revision-"]);
    release_cli("describe").await.assert_exit(
        0,
        &["build eu Completed", "deploy us Waiting Approval", "Next: yardmaster release approve", "\\u{1b}"],
    );
    release_cli("approve")
        .await
        .assert_exit(1, &["Stage: deploy", "On: us", "outcome_deploy Failed release", "pass --yes"]);
    release_cli("approve --digest 00").await.assert_exit(7, &["has changed"]);
    release_cli("retry").await.assert_exit(7, &["the hub refuses to retry"]);
    let mut watch = RunningCommand::start(&mut env.cli_command(&format!("release watch {name}")));
    watch.until_line("needs 1 approval").await;
    release_cli(&format!("approve --digest {} --reason CHG-1", text(&digest)))
        .await
        .assert_exit(0, &["Approve of stage deploy by admin"]);
    watch.until_line("stage deploy failed on us").await;
    assert_eq!(watch.exit_code().await, 3);

    release_cli("retry --stage depoly").await.assert_exit(1, &["did you mean deploy?"]);
    release_cli("retry --cluster us").await.assert_exit(0, &[]);
    release_cli("watch").await.assert_exit(3, &["stage deploy failed"]);
    assert_eq!(release_cli("rollback -o json").await.assert_exit(0, &[]).json()["status"]["phase"], "Applied");
    release_cli("watch").await.assert_exit(3, &["rolled back"]);
    release_cli("describe").await.assert_exit(0, &["deploy #2 us Failed", "deploy rollback us Completed", "CHG-1"]);
    assert_eq!(env.started_stages(&name).len(), 4);
    let listed: Value =
        serde_saphyr::from_str(&env.cli("release list -A -o yaml").await.assert_exit(0, &[]).stdout).unwrap();
    assert_eq!(listed["items"][0]["spec"]["note"], HOSTILE.replace(";title", ""));
}

#[tokio::test]
async fn create_is_safe_to_repeat_and_its_exit_code_tells_how_the_release_ended() {
    let env = TestEnv::new().await;
    let hub = env.start_hub().await;
    env.cli("release create cart").await.assert_exit(1, &["has no ReleaseCalendar"]);
    env.apply_calendar_with(
        json!({"pipelines": [{"name": "build"}, {"name": "deploy"}], "concurrentPolicy": "Delete"}),
    )
    .await;
    let mistakes = [
        ("cart -c shpo", 1, "did you mean shop?"),
        ("cart --wait --until biuld", 1, "did you mean build?"),
        ("cart --until build", 2, "--wait"),
        ("cart -p version", 2, "NAME=VALUE"),
        ("cart --id 1 -p version=1.10 --dry-run", 0, "kind: ReleaseEvent"),
    ];
    for (arguments, code, message) in mistakes {
        env.cli(&format!("release create {arguments}")).await.assert_exit(code, &[message]);
    }
    assert_eq!(env.releases.list().await.len(), 0);

    let once = "release create cart --id 1 -p version=1.10 --wait";
    let (first, second) = tokio::join!(env.cli(once), env.cli(once));
    let output = first.assert_exit(0, &["the release completed"]).stdout
        + &second.assert_exit(0, &["the release completed"]).stdout;
    assert!(output.contains("created") && output.contains("exists"), "{output}");
    env.cli("release create cart --id 1 -p version=2").await.assert_exit(1, &["differs in param version"]);
    assert_eq!(env.start_order().len(), 2);
    let failed = env.cli("release create cart --id 2 -p outcome=Failed --wait -o json").await.assert_exit(3, &[]);
    assert_eq!(failed.json()["status"]["phase"], "Failed");

    let slow = "cart --id 3 -p duration_deploy=forever";
    env.cli(&format!("release create {slow} --wait --until build")).await.assert_exit(0, &[]);
    env.cli(&format!("release create {slow} --wait --timeout 1s")).await.assert_exit(6, &["the time ran out"]);
    let (running, queued) = (create_release(&env, slow).await, create_release(&env, "cart --id 4").await);
    env.until_waiting(&queued, "Turn").await;
    let newest = create_release(&env, "cart --id 5 --paused").await;
    env.cli(&format!("release resume {newest}")).await.assert_exit(0, &["resumed"]);
    env.cli("release create cart --id 4 --wait").await.assert_exit(5, &["superseded"]);
    env.cli(&format!("release cancel {running}")).await.assert_exit(0, &[]);
    env.cli(&format!("release create {slow} --wait")).await.assert_exit(4, &["cancelled"]);

    env.until_phase(&newest, "Completed").await;
    hub.kill().await;
    env.cli(&format!("release rollback {newest} --timeout 1s")).await.assert_exit(6, &["once the hub answers"]);
}

#[tokio::test]
async fn an_id_whose_release_has_gone_to_the_archive_does_not_run_again() {
    let env = TestEnv::new().await;
    let (_hub, bucket) = (env.start_hub().await, Bucket::new(&env).await);
    bucket.register(&env, "Retain").await;
    bucket.until_reason("Works").await;
    env.apply_calendar_with(json!({"pipelines": [{"name": "build"}], "history": {"keep": 0, "bucket": "offsite"}}))
        .await;
    for id in [1, 2] {
        env.cli(&format!("release create cart --id {id} --wait")).await.assert_exit(0, &["created"]);
    }
    env.releases.until_list("are pruned", |releases| releases.len() == 1).await;

    env.cli("release create cart --id 1 --wait").await.assert_exit(0, &["exists", "the release completed"]);

    assert_eq!((env.releases.list().await.len(), env.start_order().len()), (1, 2));
}

#[tokio::test]
async fn a_halt_stops_all_but_a_hotfix_and_pauses_last_until_they_are_resumed() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    env.apply_calendar(&["build", "deploy"]).await;
    env.apply_release_with("cart", &[], json!({"paused": true})).await;
    env.cli("halt --reason INC-7").await.assert_exit(0, &["except in expedited releases"]);
    // The hotfix is due late enough for the hub to have seen the halt.
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(2);
    env.apply_release_with("hotfix", &[], json!({"time": soon})).await;
    assert_contains(&env.until_waiting("hotfix", "Frozen").await, "halted by admin: INC-7");
    env.cli("release resume cart").await.assert_exit(0, &[]);
    env.until_waiting("cart", "Frozen").await;
    env.cli("release expedite hotfix").await.assert_exit(0, &[]);
    env.cli("release watch hotfix").await.assert_exit(0, &[]);
    for again in ["halt --hard", "halt"] {
        env.cli(again).await.assert_exit(0, &["no stage starts."]);
    }
    env.cli("check").await.assert_exit(0, &["stops all releases, even expedited ones: halted by admin: INC-7"]);

    env.cli("release pause cart").await.assert_exit(0, &["paused"]);
    env.until_waiting("cart", "Paused").await;
    env.cli("cluster pause eu --reason upgrade").await.assert_exit(0, &["worker eu paused"]);
    env.cli("cluster list").await.assert_exit(0, &["paused by admin: upgrade;"]);
    env.cli("resume").await.assert_exit(0, &["The halt has ended"]);
    env.cli("resume").await.assert_exit(0, &["was not halted"]);
    env.clusters
        .until("eu", "has been seen", |it| it["status"]["observedGeneration"] == it["metadata"]["generation"])
        .await;
    env.cli("release resume cart").await.assert_exit(0, &[]);
    env.until_waiting("cart", "ClusterPaused").await;
    env.cli("release skip cart").await.assert_exit(0, &["Skip of stage build"]);
    env.cli("cluster resume eu").await.assert_exit(0, &[]);
    env.cli("release watch cart").await.assert_exit(0, &[]);
    assert_eq!(env.started_stages("cart"), ["deploy@eu"]);
}

#[tokio::test]
async fn commands_have_only_their_callers_rights_and_colour_only_if_it_is_wanted() {
    let env = TestEnv::new().await;
    env.apply_release("cart", &[]).await;
    let (token, file) =
        (token_for(env.hub_cluster(), &env.hub_namespace, "yardmaster").await, env.folder.path().join("lesser"));
    std::fs::write(&file, env.relay.kubeconfig(&token)).unwrap();
    let as_hub_account =
        async |arguments: &str| CliOutput::of(env.cli_command(arguments).arg("--kubeconfig").arg(&file)).await;
    as_hub_account(&format!("release skip cart -n {}", env.namespace)).await.assert_exit(1, &["cannot skip cart"]);
    as_hub_account("halt").await.assert_exit(1, &["forbidden"]);
    as_hub_account("check").await.assert_exit(1, &["CRDs Skipped"]);
    env.cli("--context hbu cluster list").await.assert_exit(1, &["did you mean hub?"]);
    env.cli("release list --context eu").await.assert_exit(1, &["Is Yardmaster installed there?"]);
    env.cli("relaese list").await.assert_exit(2, &["similar", "release"]);
    env.cli("completion bash").await.assert_exit(0, &["--all-contexts"]);

    for (no_colour, is_coloured) in [("", true), ("1", false)] {
        let output =
            CliOutput::of(env.cli_command("check").env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_colour)).await;
        assert_eq!(output.stdout.contains("\u{1b}[32mPassed"), is_coloured, "{output:?}");
    }
}

#[tokio::test]
async fn approve_shows_where_the_next_run_goes_and_whose_params_it_gets() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    let stages = json!([{"name": "ticket", "runPolicy": "LeaderOnly", "approval": "Required"}]);
    env.apply_calendar_with(json!({"pipelines": stages, "batchWindow": "0s"})).await;
    env.apply_release_with("first", &[("_cluster", "us"), ("version", "1")], json!({"group": "monday"})).await;
    env.until_approval_needed("first").await;
    env.apply_release_with("second", &[("version", "2")], json!({"group": "monday"})).await;
    env.until_approval_needed("second").await;
    let shown = ["For all of: first, second", "On: us", "version 1 release", "version 2 member second"];
    env.cli("release approve second").await.assert_exit(1, &shown);

    env.apply_release("alone", &[("outcome", "Failed")]).await;
    env.approve("alone").await;
    env.until_finished("alone").await;
    env.cli("release amend alone -p outcome=Succeeded --yes")
        .await
        .assert_exit(0, &["voids its approvals", "until you retry"]);
    env.apply_calendar_with(json!({"pipelines": stages, "params": params(&[("_cluster", "us")])})).await;
    env.releases.until("alone", "knows of it", |it| it["status"]["calendarChanged"].is_object()).await;
    env.cli("release retry alone")
        .await
        .assert_exit(0, &["calendar shop has changed since", "alone --latest-calendar"]);
    env.until_approval_needed("alone").await;
    env.cli("release approve alone").await.assert_exit(1, &["On: the hub's default worker"]);
    env.cli("release amend alone --latest-calendar --yes").await.assert_exit(0, &[]);
    env.cli("release approve alone").await.assert_exit(1, &["On: us"]);
}

#[tokio::test]
async fn a_sealed_release_is_shown_as_it_will_run_and_changes_only_as_amend_has_shown() {
    let env = TestEnv::new().await;
    let hub = env.start_hub().await;
    let calendar = |last: &str, worker| {
        let gate = |name| json!({"name": name, "approval": "Required"});
        let stages = json!([{"name": "build"}, gate("deploy"), {"name": last}, gate("announce")]);
        json!({"pipelines": stages, "params": params(&[("_cluster_deploy", worker)])})
    };
    env.apply_calendar_with(calendar("verify", "eu")).await;
    let first = "cart --id 1 -p version=1 -p debug=yes --author ann";
    let name = create_release(&env, first).await;
    let release_cli = async |verb: &str| env.cli(&format!("release {verb} {name}")).await;
    env.until_approval_needed(&name).await;
    release_cli("amend --latest-calendar -p version=1").await.assert_exit(0, &["Nothing would change"]);

    env.apply_calendar_with(calendar("smoke", "us")).await;
    let shown = release_cli("approve")
        .await
        .assert_exit(1, &["On: eu", "ALSO COVERS ON RUNS\nverify", "_cluster_deploy eu calendar"]);
    assert!(!shown.stderr.contains("announce"), "{shown:?}");
    release_cli("amend --latest-calendar").await.assert_exit(1, &["_cluster_deploy\n - eu\n + us", "pass --yes"]);
    release_cli("describe")
        .await
        .assert_exit(0, &["deploy eu Waiting", "verify Not started", "Authors: ann", "--latest-calendar"]);
    release_cli("watch --until smoke").await.assert_exit(1, &["no stage is called smoke"]);
    let mistakes = [
        ("", 2, "--latest-calendar"),
        (" --unset debgu", 1, "did you mean debug?"),
        (" --unset debug -p debug=no", 1, "both set and unset"),
        (" -p verison=2", 1, "param verison is new; did you mean version?"),
    ];
    for (arguments, code, message) in mistakes {
        release_cli(&format!("amend{arguments}")).await.assert_exit(code, &[message]);
    }
    assert_eq!(env.actions.list().await.len(), 0);

    release_cli("approve --yes").await.assert_exit(0, &[]);
    release_cli("watch --until verify").await.assert_exit(0, &[]);
    env.apply_calendar_with(calendar("verify", "us")).await;
    let amend = "amend -p version=2 --unset debug --latest-calendar --yes --reason CHG-2";
    release_cli(amend)
        .await
        .assert_exit(0, &["param version\n - 1\n + 2", "This voids its approvals: of stage deploy by admin"]);
    release_cli(amend).await.assert_exit(0, &["Nothing would change"]);
    let described = release_cli("describe")
        .await
        .assert_exit(0, &["version 2 release", "Amended by admin", "deploy admin void:", "CHG-2"]);
    assert!(!described.stdout.contains("Changed:") && !described.stdout.contains("yes release"), "{described:?}");
    for again in [first, "cart --id 1 -p version=2"] {
        assert_eq!(create_release(&env, again).await, name);
    }

    hub.kill().await;
    env.calendars.merge("shop", json!({"spec": {"params": params(&[("_cluster_announce", "us")])}})).await;
    for verb in ["approve --yes", "amend --latest-calendar --yes"] {
        release_cli(&format!("{verb} --timeout 1s"))
            .await
            .assert_exit(7, &["yet to see the last edit of calendar shop"]);
    }
    assert!(!release_cli("describe").await.assert_exit(0, &[]).stdout.contains("_cluster_announce"));
}

#[tokio::test]
async fn create_refuses_what_will_not_run_and_waiting_ends_when_an_edit_is_needed() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    let locked = json!([{"name": "region", "value": "eu", "locked": true}]);
    env.apply_calendar_with(json!({"pipelines": [{"name": "build"}, {"name": "deploy"}], "params": locked})).await;
    for (name, param) in [("build", "version"), ("deploy", "ticket")] {
        env.set_template(name, &stage_template(name, &format!("params: [{{name: it, value: {{{{ .{param} }}}}}}]")))
            .await;
    }
    let mistakes = [
        ("-p verison=1", "did you mean version for verison?"),
        ("-p version=1 -p _cluster_depoly=us", "did you mean _cluster_deploy?"),
        ("-p version=1 --after search:biuld", "did you mean build?"),
        ("-p version=1 -p region=us", "locks param region"),
        ("--dry-run", "param `version` is missing"),
    ];
    for (arguments, message) in mistakes {
        env.cli(&format!("release create cart {arguments}")).await.assert_exit(1, &["not created", message]);
    }
    assert_eq!(env.releases.list().await.len(), 0);

    let once = "release create cart --id 1 -p version=1 --wait";
    let stalled =
        env.cli(&format!("{once} -o json")).await.assert_exit(8, &["`ticket` is missing", "release amend"]).json();
    let name = text(&stalled["metadata"]["name"]);
    env.cli("release watch cart").await.assert_exit(8, &[]);
    env.cli("release watch cart --until build").await.assert_exit(0, &[]);
    env.cli(&format!("release amend {name} -p ticket=7 --yes")).await.assert_exit(0, &[]);
    env.cli(once).await.assert_exit(0, &["exists", "the release completed"]);
    env.cli(&format!("release amend {name} --latest-calendar")).await.assert_exit(7, &["can no longer be amended"]);
}

#[tokio::test]
async fn a_release_names_its_creator_and_authors_and_others_approve_or_reject_it() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    let policy = json!({"count": 2, "allowAuthor": true});
    env.apply_calendar_with(
        json!({"pipelines": [{"name": "deploy", "approval": "Required", "approvalPolicy": policy}]}),
    )
    .await;
    let robot = robot_kubeconfig(&env).await;
    let by_robot = async |arguments: &str| {
        let mut command = env.cli_command(&format!("release create cart -n {} {arguments}", env.namespace));
        CliOutput::of(command.arg("--kubeconfig").arg(&robot)).await
    };
    by_robot("--id 1").await.assert_exit(1, &["not created", "--author"]);
    let manifest = by_robot("--author ann --dry-run -o json").await.assert_exit(0, &["only its authors"]).json();
    let (account, spec) = (format!("system:serviceaccount:{}:ci", env.namespace), &manifest["items"][0]["spec"]);
    assert_eq!((&spec["requestedBy"], &spec["authors"]), (&Value::Null, &json!(["ann", account])));
    let created = by_robot("--id 1 --author ann --author ann -o json").await.assert_exit(0, &[]).json();
    assert_eq!((&created["spec"]["requestedBy"], &created["spec"]["authors"]), (&json!(account), &json!(["ann"])));
    let name = create_release(&env, "cart --id 1").await;
    assert_eq!(name, created["metadata"]["name"]);
    let release_cli = async |verb: &str| env.cli(&format!("release {verb} {name}")).await;

    env.until_approval_needed(&name).await;
    release_cli("approve --yes").await.assert_exit(0, &["Authors: ann", "needs 2 approvals, has 0"]);
    release_cli("approve --yes").await.assert_exit(7, &["Approved by: admin"]);
    release_cli("reject").await.assert_exit(2, &["--reason"]);
    release_cli("reject --reason too-risky").await.assert_exit(0, &["Reject of stage deploy by admin"]);
    release_cli("watch").await.assert_exit(4, &["too-risky"]);
    release_cli("describe").await.assert_exit(0, &["Cancelled Rejected:", &format!("Creator: {account}")]);
    release_cli("logs").await.assert_exit(1, &["had no run", "Rejected"]);
    assert_eq!(env.start_order().len(), 0);
}

/// The kubeconfig of a ServiceAccount that has the role `release`, and so may read no templates.
async fn robot_kubeconfig(env: &TestEnv) -> std::path::PathBuf {
    let (hub, namespace) = (env.hub_cluster(), &env.namespace);
    Objects::new(hub, "v1", namespace, "ServiceAccount").apply("ci", json!({})).await;
    let binding = json!({
        "subjects": [{"kind": "ServiceAccount", "name": "ci", "namespace": namespace}],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "yardmaster-release"},
    });
    Objects::new(hub, "rbac.authorization.k8s.io/v1", namespace, "RoleBinding").apply("ci", binding).await;
    rbac::until_may(hub, &format!("{namespace}:ci"), namespace, "create releaseevents.yardmaster.dev").await;
    let file = env.folder.path().join("robot");
    std::fs::write(&file, env.relay.kubeconfig(&token_for(hub, namespace, "ci").await)).unwrap();
    file
}
