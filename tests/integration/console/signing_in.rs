//! Signing in, and what happens when that ends or fails.

use serde_json::json;

use crate::support::board::request;
use crate::support::browser::Browser;
use crate::support::cli::CliOutput;
use crate::support::console::{Console, bind_role, user};
use crate::support::*;

#[tokio::test]
async fn a_session_outlasts_its_provider_and_a_new_one_uses_the_providers_new_key() {
    CliOutput::of(yardmaster().arg("console")).await.assert_exit(1, &["needs a provider", "oidc.issuerUrl"]);
    let env = TestEnv::new().await;
    bind_role(&env, &env.namespace, "view", &[user("vic")]).await;
    env.apply_release("cart", &[]).await;
    let (mut console, browser) = tokio::join!(Console::start(&env), Browser::start());
    for (login, why) in
        [("unverified", "has not verified"), ("nameless", "no claim email"), ("root", "Kubernetes reserves")]
    {
        console.sign_in(&browser, login, "").await;
        browser.until_text("#problem", why).await;
        assert_eq!(console.session_of(&browser).await.get("").await.status, 303);
    }

    console.sign_in(&browser, "vic", "sign-in?return=//127.0.0.1:1/").await;
    browser.until_text("#user", "vic@example.com").await;
    assert_eq!(
        browser.evaluate("[location.href, document.cookie.includes('session')]").await,
        json!([format!("{}/", console.url), false])
    );
    let replayed = console.session_of(&browser).await.get("callback?code=old&state=old").await;
    assert_eq!((replayed.status, replayed.body.contains("used up")), (403, true), "{replayed:?}");

    console.stop_provider();
    let begin = async || request("GET", &format!("{}/sign-in", console.url), &[], "").await;
    let refusal = until("the console notices", begin, |reply| reply.status == 503).await;
    assert_contains(&refusal.body, "cannot reach the provider");
    browser.click("main a", "cart").await;
    browser.until_text("#status", "the hub has yet to see it").await;
    browser.click("footer button", "Sign out").await;
    browser.until_text("#problem", "You have signed out").await;
    // Another tab is not sent to the provider, which would sign the person in again.
    let other_tab = console.session_of(&browser).await.get("").await;
    assert_eq!((other_tab.status, other_tab.body.contains("You have signed out")), (403, true), "{other_tab:?}");

    console.start_provider_with_a_new_key("ES256").await;
    // Each replica remembers for a moment that the provider was down.
    let begin = async || request("GET", &format!("{}/sign-in", console.url), &[], "").await.status;
    until("both replicas notice", async || [begin().await, begin().await], |it| *it == [303; 2]).await;
    console.sign_in(&browser, "vic", "sign-in").await;
    browser.until_text("main", "cart").await;

    // Tabs that begin at the same moment do not overwrite each other's attempt.
    let begin_twice = "Promise.all([1, 2].map(() => fetch('/sign-in', {redirect: 'manual'}))).then(() => true)";
    browser.evaluate(begin_twice).await;
    assert_eq!(console.session_of(&browser).await.cookies.matches("yardmaster-attempt-").count(), 2);
}

#[tokio::test]
async fn an_expired_cookie_does_nothing_and_an_open_page_goes_back_to_the_provider() {
    let env = TestEnv::new().await;
    bind_role(&env, &env.namespace, "operate", &[user("olga")]).await;
    env.apply_release("cart", &[]).await;
    let (console, browser) =
        tokio::join!(Console::start_with(&env, json!({"sessionLifetime": "15s"})), Browser::start());
    let path = format!("releases/{}/cart/cancel", env.namespace);
    console.sign_in(&browser, "olga", &path).await;
    let (olga, shown) =
        (console.session_of(&browser).await, browser.evaluate("document.forms.dialog.shown.value").await);

    browser.until_text("#problem", "Your session has ended").await;
    let late = olga.send("POST", &path, &format!("reason=late&shown={}", text(&shown))).await;
    assert_eq!((late.status, late.body.contains("so nothing was done")), (401, true), "{late:?}");
    assert!(env.actions.list().await.is_empty());

    // The provider still knows her, so she is back in the dialog without a word.
    browser.click("#problem a", "Sign in").await;
    browser.submit("now").await;
    browser.until_text("#answer", "is stored. The hub has yet to answer").await;
    browser.evaluate("window.isTheFirstLoad = true").await;
    browser.until("!window.isTheFirstLoad && document.getElementById('user')?.textContent", "olga").await;
}
