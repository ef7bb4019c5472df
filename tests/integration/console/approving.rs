//! From a new release to its second approval.

use serde_json::json;

use crate::support::browser::{Browser, DESKTOP, PHONE};
use crate::support::console::{Console, bind_role, user};
use crate::support::versions::*;
use crate::support::*;

#[tokio::test]
async fn two_people_approve_exactly_what_they_saw_and_its_author_cannot() {
    let mut env = TestEnv::new().await;
    bind_role(&env, &env.namespace, "approve", &[json!({"kind": "Group", "name": "approvers"})]).await;
    bind_role(&env, &env.namespace, "release", &[user("carol")]).await;
    let (console, browser) = tokio::join!(Console::start(&env), Browser::start());
    env.config["consoleUrl"] = json!(console.url);
    let production =
        json!({"name": "production", "cluster": "us", "approval": "Required", "approvalPolicy": {"count": 2}});
    let spec = json!({
        "inputs": [
            {"name": "version", "required": true, "pattern": "^[0-9]+$", "description": "The image's tag"},
            {"name": "migrate", "type": "boolean", "default": "false"},
        ],
        "environments": [production],
        "pipelines": [{"name": "build"}, {"name": "deploy", "environment": "production", "rollback": "undo"}],
    });
    apply_versioned_calendar(&env, spec).await;
    let _hub = env.start_hub().await;
    env.cli("release import cart -p version=1").await.assert_exit(0, &[]);

    browser.set_width(DESKTOP).await;
    console.sign_in(&browser, "carol", "").await;
    browser.click("header a", "New release").await;
    browser.click("main a", "shop").await;
    browser.until_text("#dialog", "The image's tag").await;
    for (field, value) in [("name", "cart"), ("param.version", "latest"), ("param.migrate", "true")] {
        browser.fill(field, value).await;
    }
    browser.click("#submit", "Start").await;
    browser.until_text("#failure", "so it was not created").await;
    browser.fill("param.version", "2 ").await;
    browser.click("#submit", "Start").await;
    browser.until_text("#origin", "carol@example.com, through the console").await;
    browser.until_text("#params", "migratetrue").await;
    browser.until_text("#obstacles", "Approve: you are an author of this release").await;
    let path = text(&browser.evaluate("location.pathname.slice(1)").await).to_owned();
    let name = path.rsplit('/').next().unwrap();
    let carol = console.session_of(&browser).await;
    let form = format!("reason=mine&shown={}", carol.get(&format!("{path}/reject")).await.field("shown"));
    let forced = carol.send("POST", &format!("{path}/approve"), &form).await;
    assert_contains(&carol.get(forced.header("location").trim_start_matches('/')).await.body, "was refused");
    env.cli(&format!("release describe {name}")).await.assert_exit(0, &[&format!("Console: {}/{path}", console.url)]);

    browser.set_width(PHONE).await;
    console.sign_in(&browser, "ann", &path).await;
    browser.until_text("#obstacles", "Expedite, Amend, Cancel: you need the role yardmaster-operate").await;
    browser.assert_fits().await;
    browser.click("#buttons a", "Approve").await;
    browser.until_text("#scope", "Forenvironment productionOnusApproved bynobody yet").await;
    browser.until_text("#change", "param version- 1+ 2").await;
    browser.assert_fits().await;
    env.amend(name, &[("version", "3")]).await;
    browser
        .until("[document.getElementById('stale').hidden, document.getElementById('submit').disabled]", "false,true")
        .await;
    browser.until_text("#change", "param version- 1+ 2").await;
    browser.click("#stale a", "Review it again").await;
    browser.until_text("#change", "param version- 1+ 3").await;
    // Without the script, the button would still be there to press.
    let ann = console.session_of(&browser).await;
    let late = ann.send("POST", &format!("{path}/approve"), &form).await;
    assert_eq!((late.status, late.body.contains("so nothing was done")), (409, true), "{late:?}");
    browser.submit("CHG-1").await;
    browser.until_text("#answer", "Approve by ann@example.com was applied").await;
    browser.until_text("#obstacles", "you have approved this already").await;
    browser.open(&format!("{}/", console.url)).await;
    browser.until_text("#others", "cart 3").await;
    assert_eq!(started_versions(&env.us, name), [""; 0]);

    browser.set_width(DESKTOP).await;
    console.sign_in(&browser, "bob", "").await;
    browser.until("document.title", "(1) Home").await;
    browser.click("#yours a", "Review").await;
    browser.until_text("#scope", "Approved byann@example.com").await;
    browser.submit("CHG-1").await;
    browser.until_text("#status", "the release completed").await;
    assert_eq!(started_versions(&env.us, name), ["deploy 3"]);
    let audit = env.cli("audit --from hub -o json").await.assert_exit(0, &[]).stdout;
    assert_eq!(audit.matches(r#""via": "Console""#).count(), 4, "{audit}");
}
