//! The commands, the board and notifications, for a calendar with parallel stages, environments and a `finally` stage.

use serde_json::json;

use crate::support::board::Board;
use crate::support::browser::Browser;
use crate::support::cli::RunningCommand;
use crate::support::sink::Sink;
use crate::support::*;

async fn apply_graph(env: &TestEnv) {
    env.apply_calendar_with(json!({
        "notify": [{"sink": "events"}],
        "environments": [
            {"name": "staging", "cluster": "eu"},
            {"name": "production", "cluster": "us", "approval": "Required", "window": {"hours": [{"from": 0, "to": 24}]}},
        ],
        "pipelines": [
            {"name": "build"},
            {"name": "unit", "needs": ["build"]},
            {"name": "scan", "needs": ["build"]},
            {"name": "preview", "needs": ["unit", "scan"], "environment": "staging"},
            {"name": "migrate", "environment": "production", "when": "has(params.migrate)"},
            {"name": "deploy", "environment": "production", "rollback": "undo"},
            {"name": "check", "environment": "production", "when": "!has(params.quick)"},
            {"name": "docs", "needs": ["build"], "approval": "Required", "when": "has(params.docs)"},
        ],
        "finally": [{"name": "teardown"}],
    }))
    .await;
    env.set_template("teardown", &stage_template("teardown", "")).await;
    env.calendars.until("shop", "is ready", |calendar| condition(calendar, "Ready")["status"] == "True").await;
}

#[tokio::test]
async fn the_commands_and_the_board_follow_releases_through_a_graph_with_environments() {
    let mut env = TestEnv::new().await;
    let (sink, _hub) = (Sink::start(&mut env).await, env.start_hub().await);
    apply_graph(&env).await;
    let cli = async |arguments: &str| env.cli(&format!("release {arguments}")).await;
    let create = async |name: &str, values| env.apply_release_with(name, values, json!({"releaseName": "cart"})).await;

    // Two gates are open at once.
    cli("create cart --wait --until prodution").await.assert_exit(1, &["did you mean production?"]);
    create("v1", &[("docs", "yes"), ("outcome_teardown", "Failed")]).await;
    cli("watch v1 --until staging").await.assert_exit(0, &[]);
    sink.until_message("v1", "needs-approval", "stage deploy in environment production needs approval").await;
    sink.until_message("v1", "needs-approval", "stage docs needs approval").await;
    let described = [
        "scan build eu Completed",
        "preview staging unit, scan eu Completed",
        "migrate production Skipped ConditionFalse",
        "deploy production us Waiting Approval",
        "FINALLY CLUSTER STATUS",
        "staging Newest",
        "production Waiting Approval",
        "v1 --stage d",
    ];
    cli("describe v1").await.assert_exit(0, &described);
    cli(&format!("list -c {}/shop", env.namespace)).await.assert_exit(0, &["v1 shop Approval deploy,docs"]);
    cli("list -c other/shop").await.assert_exit(0, &["No releases found"]);
    for verb in ["approve v1 --yes", "reject v1 --reason no", "skip v1"] {
        cli(verb).await.assert_exit(7, &["--stage deploy", "--stage docs"]);
    }
    let summary =
        ["Gate: environment production", "On: us", "check production us template check", "!has(params.quick)"];
    cli("approve v1 --stage deploy").await.assert_exit(1, &summary);

    let (board, browser) = (Board::serve(&env).await, Browser::start().await);
    browser.open(&board.url).await;
    browser.until_text(".release .environment", "staging").await;
    browser.open(&format!("{}timeline", board.url)).await;
    browser.until_text(".lanes", "production window").await;
    browser.open(&format!("{}releases/{}/v1", board.url, env.namespace)).await;
    browser.until_text("#finally", "teardown").await;
    let steps = "[...document.querySelectorAll('#graph > ol > li > ul')]\
                 .map(step => [...step.children].map(it => it.querySelector('h3').textContent).join('|')).join(' ')";
    browser.until(steps, "✓buildCompleted ✓unitCompleted|✓scanCompleted|…docsWaiting staging production").await;
    browser.set_width(375).await;
    let fits =
        "[document.documentElement, document.getElementById('graph')].every(it => it.scrollWidth <= it.clientWidth)";
    browser.until(fits, "true").await;

    // A failed `finally` stage is reported, and leaves the exit code alone.
    cli("approve v1 --stage docs --yes").await.assert_exit(0, &["Stage: docs"]);
    let mut watch = RunningCommand::start(&mut env.cli_command("release watch v1"));
    watch.until_line("approval").await;
    cli("approve v1 --yes").await.assert_exit(0, &["Stage: deploy"]);
    watch.until_line("entered environment production").await;
    watch.until_line("finally stage teardown ended").await;
    assert_eq!(watch.exit_code().await, 0);
    cli("watch v1").await.assert_exit(0, &["warning: finally stage teardown failed"]);
    cli("list --attention").await.assert_exit(0, &["v1 shop FinallyFailed"]);
    sink.until_message("v1", "failed", "finally stage teardown failed").await;

    // One stage fails while another runs.
    create("v2", &[("outcome_unit", "Failed"), ("duration_unit", "1s"), ("duration_scan", "forever")]).await;
    sink.until_message("v2", "failed", "stage unit failed on eu").await;
    cli("describe v2").await.assert_exit(0, &["State: Failing", "Next: yardmaster release logs"]);
    env.eu.finish_run(&env.until_running("v2", "scan").await).await;
    cli("watch v2 --until staging").await.assert_exit(3, &["stage unit failed"]);

    // A candidate is superseded after it has passed staging.
    create("v3", &[]).await;
    env.until_approval_needed("v3").await;
    create("v4", &[]).await;
    env.until_approval_needed("v4").await;
    cli("describe v1").await.assert_exit(0, &["staging Overtaken", "production Newest", "possible for deploy"]);
    cli("approve v4 --yes").await.assert_exit(0, &[]);
    cli("watch v3 --until environment/production").await.assert_exit(5, &["superseded by v4"]);
    cli("watch v3 --until staging").await.assert_exit(0, &[]);
    cli("describe v3").await.assert_exit(0, &["production Overtaken v4 entered first"]);
    sink.until_message("v4", "completed", "completed").await;
    assert_eq!(
        [("v1", "needs-approval"), ("v2", "failed")].map(|(it, kind)| sink.messages(it, kind).lines().count()),
        [2, 1]
    );
}
