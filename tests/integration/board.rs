//! `yardmaster ui`, in a browser.

use serde_json::json;

use crate::support::board::{Board, request};
use crate::support::browser::{Browser, PHONE};
use crate::support::*;

const MARKUP: &str = r#"</p><img src=x onerror="document.title='run'"><script>document.title='run'</script>"#;

#[tokio::test]
async fn the_board_stays_current_works_by_keyboard_and_shows_markup_as_text() {
    let env = TestEnv::new().await;
    let (_hub, board, browser) = (env.start_hub().await, Board::serve(&env).await, Browser::start().await);
    let stages = json!([{"name": "build"}, {"name": "deploy", "approval": "Required"}]);
    let hours = json!([{"from": 0, "to": 24}]);
    env.apply_calendar_with(json!({"pipelines": stages, "hours": hours})).await;
    browser.open(&board.url).await;
    browser.until_text("main", "There are no releases yet").await;
    browser.evaluate("window.isTheSamePage = true").await;

    let values = [("version", MARKUP), ("results_build", r#"{"image": "v1"}"#), ("_cluster_deploy", "us")];
    env.apply_release_with("checkout", &values, json!({"note": MARKUP})).await;
    env.apply_release("search", &[("_cluster", "nowhere")]).await;

    browser.until_text(".release:nth-child(1)", "no worker is called").await;
    browser.until_text(".release:nth-child(2)", "Approval").await;
    browser.until("[document.title, window.isTheSamePage]", "(2) Home · Yardmaster,true").await;
    for key in ["/", "c", "h", "e", "c", "k"] {
        browser.press(key).await;
    }
    browser.until("[document.querySelectorAll('.release').length, document.activeElement.value]", "1,check").await;
    browser.until("location.search", "q=check").await;
    browser.press("ArrowDown").await;
    browser.press("Enter").await;
    browser.until_text("#commands", "yardmaster release approve").await;
    for selector in ["#note", "#params"] {
        browser.until_text(selector, MARKUP).await;
    }
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script').length").await, 0);
    browser.until_text(".stage:nth-child(1)", "imagev1").await;
    browser.until_text(".stage:nth-child(2) h4", "us").await;
    env.apply_calendar_with(json!({"pipelines": [stages[0], stages[1], {"name": "added"}], "hours": hours})).await;
    browser.until_text("#changed", "Amend it to use the calendar as it is now").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('.stage').length").await, 2);
    env.take_action("Amend", "checkout", json!({"params": params(&[("ticket", MARKUP)])})).await.unwrap();
    browser.until_text("#amendments", &format!("param ticket+ {MARKUP}")).await;
    browser.until_text("#params", "ticket").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script').length").await, 0);
    browser.click("#buttons a", "Approve").await;
    browser.until_text("#details", MARKUP).await;
    browser.submit(MARKUP).await;
    browser.until_text("#actions", MARKUP).await;
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script').length").await, 0);
    browser.until_text("#status", "the release completed").await;
    browser.until_text("#approvals", "deploy by admin").await;

    env.freezes.apply("sales", json!({"spec": {"reason": MARKUP}})).await;
    browser.open(&format!("{}timeline", board.url)).await;
    browser.until_text(".banner.frozen", MARKUP).await;
    browser
        .until(
            "['.open', '.frozen', '.good'].map(kind => document.querySelectorAll('.lanes rect' + kind).length)",
            "1,1,2",
        )
        .await;
    env.us.relay.cut();
    browser.open(&format!("{}fleet", board.url)).await;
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
    assert_eq!(browser.evaluate(origins).await, json!([board.url.split('/').nth(2)]));
    drop(board);
    browser.until("document.getElementById('offline').hidden", "false").await;
}

#[tokio::test]
async fn the_board_is_for_loopback_and_for_whoever_has_its_token_and_its_pages_stay_small() {
    let env = TestEnv::new().await;
    env.cli("ui --listen 0.0.0.0:0").await.assert_exit(1, &["loopback only"]);
    for number in 0..60 {
        env.apply_release(&format!("release-{number}"), &[]).await;
    }
    let board = Board::serve(&env).await;

    let page = until("it has read them", async || board.get("").await, |page| page.body.contains("of 60")).await;
    assert_eq!(page.body.matches("<li class=\"release\"").count(), 50);
    assert_contains(&page.head, "default-src 'none'");
    assert_contains(&board.get("?page=18446744073709551615").await.body, "51–60 of 60");
    let (url, (origin, token)) = (&board.url, board.url.trim_end_matches('/').rsplit_once('/').unwrap());
    let cancel = format!("{url}releases/{}/release-1/cancel", env.namespace);
    let cases: [(_, _, &[_], _); _] = [
        ("GET", url.clone(), &[("Host", "localhost.rebound.test")], 403),
        ("GET", format!("{origin}/"), &[], 403),
        ("GET", format!("{origin}/{}/", "0".repeat(token.len())), &[], 403),
        ("GET", format!("{origin}/{token}"), &[], 200),
        ("POST", cancel.clone(), &[("Origin", "http://127.0.0.1:1")], 403),
        ("POST", cancel, &[("Origin", origin)], 422),
        ("POST", url.clone(), &[("Origin", origin)], 405),
        ("GET", format!("{url}?page=x"), &[], 200),
        ("GET", format!("{url}timeline?hours=672&shift=-128"), &[], 200),
        ("GET", format!("{url}timeline?hours=x"), &[], 200),
        ("GET", format!("{url}nothing"), &[], 404),
        ("GET", format!("{url}releases/%ff/%2e%2e"), &[], 400),
    ];
    for (method, url, headers, status) in cases {
        let reply = request(method, &url, headers, "").await;
        assert_eq!(
            (reply.status, reply.body.starts_with("<!DOCTYPE html>")),
            (status, true),
            "{method} {url}: {reply:?}"
        );
        assert!(status != 403 || !reply.body.contains(token), "{method} {url}");
    }
}

#[tokio::test]
async fn on_a_phone_the_board_fits_uses_its_zone_keeps_its_focus_and_warns_of_a_hub_that_has_stopped() {
    let mut env = TestEnv::new().await;
    env.config["leaderElect"] = json!(true);
    env.apply_calendar(&["build", "deploy"]).await;
    let (hub, board, browser) = (env.start_hub().await, Board::serve(&env).await, Browser::start().await);
    browser.set_width(PHONE).await;
    browser.call("Emulation.setTimezoneOverride", json!({"timezoneId": "Asia/Tokyo"})).await;
    env.freezes.apply("sales", json!({"spec": {"to": "2099-01-01T00:00:00Z"}})).await;
    env.apply_release_with("rel-1", &[("_cluster_deploy", "us")], json!({"releaseName": "checkout".repeat(12)})).await;
    env.apply_release("other", &[]).await;
    env.cli("cluster pause us --reason upgrade").await.assert_exit(0, &[]);

    browser.open(&board.url).await;
    browser.until_text("#banners", "until Thu 1 Jan 2099 09:00 JST").await;
    browser.until_text("footer", "Times are in Asia/Tokyo").await;
    browser.until_text(".goes-on", "Goes on Thu 1 Jan 2099 09:00 JST").await;
    browser.assert_fits().await;
    browser.evaluate("document.getElementById('chip-us').focus()").await;
    env.eu.relay.cut();
    browser.until_text(".strip a", "eu: Unreachable").await;
    assert_eq!(browser.evaluate("document.activeElement.id").await, "chip-us");
    env.eu.relay.restore();

    // Back restores a field's text by itself, whatever the address says.
    browser.evaluate("document.getElementById('search').value = 'left over'").await;
    browser.click("header a", "Timeline").await;
    browser.until_text(".chart .state", "frozen").await;
    browser.assert_fits().await;
    let dates =
        "[...document.querySelectorAll('.axis text')].map(it => it.getBoundingClientRect()).filter(it => it.width)";
    browser
        .until(
            &format!("{dates}.length > 1 && {dates}.every((it, at, all) => !at || all[at - 1].right < it.left)"),
            "true",
        )
        .await;
    browser.evaluate("history.back()").await;
    browser.until("`<${document.getElementById('search').value}>`", "<>").await;

    browser.click("header a", "Fleet").await;
    browser.until_text("#worker-us", "Paused by admin: upgrade").await;
    browser.until_text("#worker-eu", "Ready").await;
    browser.assert_fits().await;
    hub.kill().await;
    browser.until_text("#silence", "The hub has been silent since").await;
    browser.until_text("#worker-eu .pill", "Unknown").await;
    browser.click("#worker-us a", "us").await;
    browser
        .until(
            "[...document.querySelectorAll('.release .row-link')].map(it => it.pathname.split('/').pop()) + '.'",
            "rel-1.",
        )
        .await;
    assert_eq!(browser.evaluate("document.querySelectorAll('.release').length").await, 1);
}
