//! The actions of a person on call.

use serde_json::json;

use crate::support::browser::{Browser, PHONE};
use crate::support::console::{Console, bind_role, user};
use crate::support::node::{Node, SECRET};
use crate::support::versions::*;
use crate::support::*;

/// Olga has every role that someone on call needs, and a phone.
async fn on_call(env: &TestEnv) -> (Console, Browser) {
    for role in ["operate", "release", "approve", "logs"] {
        bind_role(env, &env.namespace, role, &[user("olga")]).await;
    }
    bind_role(env, "", "freeze", &[user("olga")]).await;
    bind_role(env, &env.namespace, "view", &[user("vic")]).await;
    let (console, browser) = tokio::join!(Console::start(env), Browser::start());
    browser.set_width(PHONE).await;
    console.sign_in(&browser, "olga", "").await;
    (console, browser)
}

async fn open_release(env: &TestEnv, console: &Console, browser: &Browser, name: &str) {
    browser.open(&format!("{}/releases/{}/{name}", console.url, env.namespace)).await;
}

async fn act(browser: &Browser, button: &str, expected: &str) {
    browser.click("#buttons a", button).await;
    browser.until_text("#dialog", expected).await;
    browser.assert_fits().await;
    browser.submit("INC-7").await;
    browser.until_text("#answer", "by olga@example.com was applied").await;
}

#[tokio::test]
async fn a_failed_step_is_read_and_its_release_amended_retried_and_skipped() {
    let (env, _hub) = hub_with_calendar(json!({"pipelines": [{"name": "build"}, {"name": "deploy"}]})).await;
    let ((console, browser), node) = tokio::join!(on_call(&env), Node::start(&env));
    create_release(&env, "cart-1", &[("duration_build", FOREVER), ("outcome", "Failed")]).await;
    let run = env.until_running("cart-1", "build").await;
    node.add_task(&run, "push", &[("step-compile", Some(0)), ("step-leak", Some(3))]).await;
    env.eu.finish_run(&run).await;

    browser.click("#yours a", "cart 1").await;
    browser.until_text("#failures", "Step leak of push Exit code 3").await;
    browser.until_text("#failures", SECRET).await;
    browser.assert_fits().await;
    browser.click("#failures a", "Open the whole log").await;
    browser.click("#submit", "Fetch all steps").await;
    browser.until_text("#log", "Step compile of push").await;

    open_release(&env, &console, &browser, "cart-1").await;
    browser.click("#buttons a", "Amend").await;
    browser.fill("param.duration_build", "").await;
    browser.fill("params", "outcome_build=Succeeded").await;
    browser.submit("INC-7").await;
    browser.until_text("#change", "param duration_build- forever").await;
    browser.click("#submit", "Amend").await;
    browser.until_text("#amendments", "param outcome_build+ Succeeded").await;
    act(&browser, "Retry", "run again").await;
    browser.until_text("#status", "stage deploy failed").await;
    act(&browser, "Skip", "Stage deploy counts as done").await;
    browser.until_text("#status", "the release completed").await;

    create_release(&env, "till-1", &[("outcome", "Failed")]).await;
    console.sign_in(&browser, "vic", &format!("releases/{}/till-1", env.namespace)).await;
    browser.until_text("#failures", "the role yardmaster-logs").await;
    let log = console.session_of(&browser).await.get(&format!("releases/{}/cart-1/log?run={run}", env.namespace)).await;
    assert_eq!((log.status, log.body.contains(SECRET)), (403, false));
    node.remove().await;
}

#[tokio::test]
async fn a_release_is_stopped_in_each_way_and_the_fleet_is_halted_from_any_page() {
    let stages = json!([{"name": "build"}, {"name": "deploy", "approval": "Required"}]);
    let (env, _hub) = hub_with_calendar(json!({"pipelines": stages})).await;
    let (console, browser) = on_call(&env).await;
    create_release(&env, "cart-1", &[]).await;
    create_release(&env, "till-1", &[("duration", FOREVER)]).await;
    create_release(&env, "lost-1", &[("_cluster", "nowhere")]).await;
    env.until_approval_needed("cart-1").await;

    browser.click("#halt", "Halt").await;
    browser.submit("INC-7").await;
    browser.until_text("#outcome", "The fleet is halted").await;
    browser.click("main a", "Go on").await;
    browser.until_text("#banners", "halted by olga@example.com, through the console: INC-7").await;
    env.until_waiting("cart-1", "Frozen").await;
    env.until_waiting("lost-1", "Frozen").await;
    browser.until_text("#yours", "ReleaseFreeze halt applies").await;
    browser.until_text(".tiles", "1 Stuck0 Failed1 To approve").await;
    browser.click("#halt", "Halted").await;
    browser.click("#end", "end the halt").await;
    browser.click("#submit", "End the halt").await;
    browser.until_text("#outcome", "The halt has ended").await;

    open_release(&env, &console, &browser, "till-1").await;
    act(&browser, "Pause", "A run under way finishes").await;
    browser.until_text("#actions", "Pause by olga@example.com, through the console").await;
    assert_eq!(env.releases.get("till-1").await["spec"]["paused"], true);
    act(&browser, "Resume", "It goes on").await;
    act(&browser, "Expedite", "hotfix").await;
    act(&browser, "Cancel", "Nothing is rolled back").await;
    env.until_phase("till-1", "Cancelled").await;

    let (olga, reject) = (console.session_of(&browser).await, format!("releases/{}/cart-1/reject", env.namespace));
    let no_reason =
        olga.send("POST", &reject, &format!("reason=+&shown={}", olga.get(&reject).await.field("shown"))).await;
    assert_eq!((no_reason.status, no_reason.body.contains("Give a reason")), (422, true), "{no_reason:?}");
    open_release(&env, &console, &browser, "cart-1").await;
    act(&browser, "Reject", "Stage deploy does not run").await;
    env.until_phase("cart-1", "Cancelled").await;
}

#[tokio::test]
async fn production_is_rolled_back_taken_back_to_an_earlier_version_and_unpinned() {
    let stages = json!([{"name": "deploy", "environment": "production", "rollback": "undo"}]);
    let spec = json!({"environments": [{"name": "production", "cluster": "eu"}], "pipelines": stages});
    let (env, _hub) = hub_with_calendar(spec).await;
    let (console, browser) = on_call(&env).await;
    for id in ["cart-1", "cart-2", "cart-3"] {
        create_release(&env, id, &[]).await;
        env.until_phase(id, "Completed").await;
    }

    open_release(&env, &console, &browser, "cart-3").await;
    act(&browser, "Roll back", "deploy on eu").await;
    browser.click("header a", "Services").await;
    browser.until_text(".services .version", "2 (").await;
    browser.until_text(".figures", "Change failure rate33%").await;
    browser.assert_fits().await;
    browser.click(".services a", "cart").await;
    browser.assert_fits().await;
    browser.click("#history a", "cart 1").await;
    act(&browser, "Go back to this version in production", "To1 (release cart-1)").await;
    browser.until_text("#status", "completed").await;
    let shipped = Vec::from_iter(env.eu.started_runs().iter().map(stage_and_version));
    assert_eq!(shipped, ["deploy 1", "deploy 2", "deploy 3", "undo 2", "deploy 1"]);

    create_release(&env, "cart-4", &[]).await;
    env.until_waiting("cart-4", "Pinned").await;
    browser.click("header a", "Services").await;
    browser.until_text(".services", "4 waits (Pinned)").await;
    browser.click(".services a.pill", "Pinned").await;
    browser.until_text("#dialog", "Next, release cart-4 (4) enters production").await;
    browser.submit("fixed").await;
    browser.until_text("#outcome", "no longer pinned").await;
    env.until_phase("cart-4", "Completed").await;
}
