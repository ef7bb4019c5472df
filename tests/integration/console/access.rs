//! What people without the right to it can see and do: nothing.

use regex::Regex;
use serde_json::json;

use crate::support::board::{Reply, request};
use crate::support::browser::Browser;
use crate::support::console::{Console, Session, bind_role, user};
use crate::support::versions::*;
use crate::support::*;

/// Only the objects have these words, and the name of the run that the addresses ask for.
const PRIVATE: [&str; 4] = ["cart-3", "secret-freeze", "secret-worker", "secret-stage"];

/// Every route of the console, read from its source, as a method and an address at which there is something to see.
fn all_routes(namespace: &str, run: &str) -> Vec<(&'static str, String)> {
    let source = include_str!("../../../src/ui/routes.rs");
    let table = source.split("fn pages()").nth(1).unwrap().split("\n}\n").next().unwrap();
    let query = format!("name=cart&calendar=shop&namespace={namespace}&environment=production&to=cart-1&run={run}");
    let mut routes = Vec::new();
    for found in Regex::new(r#"\.route\("/([^"]*)", (.*)\)"#).unwrap().captures_iter(table) {
        let path = found[1].replace("{namespace}", namespace).replace("{name}", "cart-2");
        let actions =
            ["approve", "reject", "cancel", "retry", "skip", "rollback", "expedite", "pause", "resume", "amend"];
        let methods = ["GET"].into_iter().chain(found[2].contains("post(").then_some("POST"));
        routes.extend(
            methods.flat_map(|method| actions.map(|it| (method, format!("{}?{query}", path.replace("{action}", it))))),
        );
    }
    routes.dedup();
    assert_eq!(routes.iter().filter(|it| it.0 == "GET").count(), table.matches(".route(").count() + 9, "{routes:?}");
    routes
}

#[tokio::test]
async fn no_route_shows_or_does_anything_without_a_cookie_or_without_the_right() {
    let stages = json!([{"name": "secret-stage", "environment": "production", "rollback": "undo"}]);
    let spec = json!({"environments": [{"name": "production", "cluster": "eu"}], "pipelines": stages});
    let (env, _hub) = hub_with_calendar(spec).await;
    let elsewhere = format!("{}-other", env.namespace);
    Objects::new(env.hub_cluster(), "v1", "", "Namespace").apply(&elsewhere, json!({})).await;
    let theirs = json!({"spec": {"calendar": "none", "releaseName": "their-own"}});
    Objects::yardmaster(env.hub_cluster(), &elsewhere, "ReleaseEvent").apply("theirs", theirs).await;
    for role in ["operate", "release", "approve", "logs"] {
        bind_role(&env, &elsewhere, role, &[user("neighbour")]).await;
    }
    let viewers = bind_role(&env, &env.namespace, "view", &[user("vic")]).await;
    let (console, browser) = tokio::join!(Console::start(&env), Browser::start());
    create_release(&env, "cart-1", &[]).await;
    env.until_phase("cart-1", "Completed").await;
    env.releases.create(release_manifest("cart-2", &env.user, &[], json!({}))).await;
    let run = text(&records(&env.until_phase("cart-2", "Completed").await)[0]["name"]).to_owned();
    env.cli("release rollback cart --to 1 --yes").await.assert_exit(0, &[]);
    create_release(&env, "cart-3", &[]).await;
    env.freezes.apply("sales", json!({"spec": {"reason": "secret-freeze"}})).await;
    env.clusters.apply("secret-worker", json!({"spec": {"secretRef": {"name": "none"}}})).await;
    let routes = all_routes(&env.namespace, &run);
    let stored =
        async || (env.actions.list().await.len(), env.releases.list().await.len(), env.freezes.list().await.len());
    let (before, form) = (stored().await, "reason=because&name=cart&shown=");

    let shows_something = |reply: &Reply| PRIVATE.iter().any(|word| reply.body.replace(&run, "").contains(word));
    let stranger = Session { url: console.url.clone(), cookies: "yardmaster-session-0=forged".to_owned() };
    for (method, path) in &routes {
        let reply = stranger.send(method, path, form).await;
        assert_eq!(reply.status, if *method == "GET" { 303 } else { 401 }, "{method} {path}");
        assert!(!shows_something(&reply), "{method} {path}: {reply:?}");
    }
    for login in ["nobody", "neighbour"] {
        console.sign_in(&browser, login, "").await;
        let session = console.session_of(&browser).await;
        for (method, path) in &routes {
            let reply = session.send(method, path, form).await;
            let is_a_list = ["", "services", "timeline", "fleet"].contains(&path.split('?').next().unwrap());
            assert!(
                if is_a_list { reply.status == 200 } else { [403, 404].contains(&reply.status) },
                "{method} {path}: {reply:?}"
            );
            assert!(!shows_something(&reply), "{method} {path}: {reply:?}");
        }
    }
    browser.until_text(".tiles", "1 Stuck0 Failed0 To approve0 Running0 Waiting0 Finished").await;
    browser.until_text("#yours", "their-own").await;

    // Whoever may only read gets the pages, which shows that the addresses are right, and still does nothing.
    console.sign_in(&browser, "vic", "").await;
    let vic = console.session_of(&browser).await;
    for (method, path) in &routes {
        let page = path.split('?').next().unwrap();
        let is_readable = ["", "services", "timeline", "fleet"].contains(&page)
            || page.ends_with("/history")
            || page.ends_with("/cart-2");
        assert_eq!(vic.send(method, path, form).await.status, if is_readable { 200 } else { 403 }, "{method} {path}");
    }
    assert_eq!(stored().await, before);

    let url = format!("{}/sign-out", console.url);
    for origin in [&[("Origin", "http://127.0.0.1:1")][..], &[]] {
        assert_eq!(request("POST", &url, &[&[("Cookie", &*vic.cookies)], origin].concat(), "").await.status, 403);
    }
    browser.until_text("main", "cart 2").await;
    viewers.delete("view").await;
    browser.until_text("main", "There are no releases yet that you may see").await;
}
