//! `yardmaster ui`, in a browser.

use serde_json::json;

use crate::support::board::{ask_board, serve_board};
use crate::support::browser::Browser;
use crate::support::*;

const MARKUP: &str = r#"</p><img src=x onerror="document.title='run'"><script>document.title='run'</script>"#;

#[tokio::test]
async fn the_board_stays_current_works_by_keyboard_and_shows_markup_as_text() {
    let env = TestEnv::new().await;
    let (_hub, (board, address), browser) = (env.start_hub().await, serve_board(&env).await, Browser::start().await);
    let stages = json!([{"name": "build"}, {"name": "deploy", "approval": "Required"}]);
    let hours = json!([{"from": 0, "to": 24}]);
    env.apply_calendar_with(json!({"pipelines": stages, "hours": hours})).await;
    browser.open(&format!("http://{address}/")).await;
    browser.until_text("main", "There are no releases yet").await;
    browser.evaluate("window.isTheSamePage = true").await;

    let values = [("version", MARKUP), ("results_build", r#"{"image": "v1"}"#), ("_cluster_deploy", "us")];
    env.apply_release_with("checkout", &values, json!({"note": MARKUP})).await;
    env.apply_release("search", &[("_cluster", "nowhere")]).await;

    browser.until_text("tbody tr:nth-child(1)", "no worker is called").await;
    browser.until_text("tbody tr:nth-child(2)", "Approval").await;
    browser.until("[document.title, window.isTheSamePage]", "(2) Releases · Yardmaster,true").await;
    for key in ["/", "c", "h", "e", "c", "k"] {
        browser.press(key).await;
    }
    browser.until("[document.querySelectorAll('tbody tr').length, document.activeElement.value]", "1,check").await;
    browser.until("location.search", "q=check").await;
    browser.press("ArrowDown").await;
    browser.press("Enter").await;
    browser.until_text("#status", "yardmaster release approve").await;
    for selector in ["#note", "#params"] {
        browser.until_text(selector, MARKUP).await;
    }
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script').length").await, 0);
    browser.until_text(".stage:nth-child(1)", "imagev1").await;
    browser.until_text(".stage:nth-child(2) h4", "us").await;
    env.apply_calendar_with(json!({"pipelines": [stages[0], stages[1], {"name": "added"}], "hours": hours})).await;
    browser.until_text("#changed", "checkout --latest-calendar").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('.stage').length").await, 2);
    env.take_action("Amend", "checkout", json!({"params": params(&[("ticket", MARKUP)])})).await.unwrap();
    browser.until_text("#amendments", &format!("param ticket+ {MARKUP}")).await;
    browser.until_text("#params", "ticket").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script').length").await, 0);
    env.approve("checkout").await;
    browser.until_text("#status", "the release completed").await;
    browser.until_text("#approvals", "deploy by admin").await;

    env.freezes.apply("sales", json!({"spec": {"reason": MARKUP}})).await;
    browser.open(&format!("http://{address}/timeline")).await;
    browser.until_text(".banner.frozen", MARKUP).await;
    browser
        .until(
            "['.open', '.frozen', '.good'].map(kind => document.querySelectorAll('.lanes rect' + kind).length)",
            "1,1,2",
        )
        .await;
    env.us.relay.cut();
    browser.open(&format!("http://{address}/fleet")).await;
    browser.until_text("tbody tr:nth-child(1)", "Unreachable").await;

    for (scheme, colour) in [("light", "rgb(244, 246, 249)"), ("dark", "rgb(14, 18, 24)")] {
        browser
            .call(
                "Emulation.setEmulatedMedia",
                json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
            )
            .await;
        browser.until("getComputedStyle(document.body).backgroundColor", colour).await;
    }
    let origins = "[...new Set(performance.getEntriesByType('resource').map(it => new URL(it.name).host))]";
    assert_eq!(browser.evaluate(origins).await, json!([address]));
    drop(board);
    browser.until("document.getElementById('offline').hidden", "false").await;
}

#[tokio::test]
async fn the_board_is_for_loopback_and_for_reading_and_its_pages_stay_small() {
    let env = TestEnv::new().await;
    env.cli("ui --listen 0.0.0.0:0").await.assert_exit(1, &["loopback only"]);
    for number in 0..60 {
        env.apply_release(&format!("release-{number}"), &[]).await;
    }
    let (_board, address) = serve_board(&env).await;
    let ask = async |request: &str, host: &str| ask_board(&address, request, host).await;

    let page = until("it has read them", async || ask("GET /", "localhost").await, |page| page.contains("of 60")).await;
    assert_eq!(page.matches("<tr id").count(), 50);
    assert_contains(&page, "default-src 'none'");
    assert_eq!(ask("GET /?page=18446744073709551615", &address).await.matches("<tr id").count(), 10);
    let cases = [
        ("GET /", "rebound.test", "403"),
        ("GET /version", "localhost.rebound.test", "403"),
        ("POST /", "localhost", "405"),
        ("GET /timeline?hours=672&shift=-128", "localhost", "200"),
        ("GET /timeline?hours=x", "localhost", "400"),
    ];
    for (request, host, status) in cases {
        assert_eq!(ask(request, host).await.split(' ').nth(1), Some(status), "{request} to {host}");
    }
}
