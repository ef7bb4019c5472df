//! The console in the chart, and the limits on its account.

use serde_json::{Value, json};

use crate::support::console::{ACCOUNT, ACCOUNT_NAMESPACE, bind_role, chart_values, create_console_account};
use crate::support::deploy::{find, render_chart};
use crate::support::rbac::{may, until_may};
use crate::support::*;

fn values_with(console: Value) -> Value {
    let mut values = chart_values();
    json_patch::merge(&mut values["console"], &console);
    values
}

#[tokio::test]
async fn the_chart_has_a_console_only_with_a_provider_and_the_api_server_takes_its_objects() {
    for (mut values, expected) in [
        (json!({"console": {"enabled": true}}), "needs its address and a provider"),
        (values_with(json!({"config": {"listen": ":1"}})), "is set by the chart"),
        (values_with(json!({"httpRoute": {"enabled": true}})), "needs parentRefs"),
        (
            json!({"console": chart_values()["console"], "admissionPolicy": {"enabled": false}}),
            "needs the admission policies",
        ),
    ] {
        assert_contains(&render_chart(values.take()).await.unwrap_err(), expected);
    }
    let routes =
        json!({"ingress": {"enabled": true}, "httpRoute": {"enabled": true, "parentRefs": [{"name": "edge"}]}});
    let objects = render_chart(values_with(routes)).await.unwrap();
    assert_contains(
        text(&find(&objects, "ConfigMap", "yardmaster-config")["data"]["config.yaml"]),
        "consoleUrl: https://ym.test",
    );
    assert_eq!(find(&objects, "HTTPRoute", ACCOUNT)["spec"]["hostnames"], json!(["ym.test"]));
    let labels = &find(&objects, "Deployment", ACCOUNT)["spec"]["template"]["metadata"]["labels"];
    let selects_it = |service| {
        find(&objects, "Service", service)["spec"]["selector"]
            .as_object()
            .unwrap()
            .iter()
            .all(|(key, value)| labels[key] == *value)
    };
    assert_eq!([ACCOUNT, "yardmaster"].map(selects_it), [true, false]);

    let env = TestEnv::new().await;
    for kind in ["ConfigMap", "Deployment", "PodDisruptionBudget", "Service", "Ingress"] {
        let mut object = find(&objects, kind, ACCOUNT).clone();
        object["metadata"]["namespace"] = json!(env.namespace);
        env.hub_cluster().apply(&object.to_string()).await.unwrap();
    }
}

#[tokio::test]
async fn the_console_alone_writes_in_a_persons_name_and_always_says_so() {
    let env = TestEnv::new().await;
    let hub = env.hub_cluster();
    let client = client_with_token(hub, &create_console_account(&env).await).await;
    let [actions, releases] = ["ReleaseAction", "ReleaseEvent"]
        .map(|kind| Objects::with_client(client.clone(), "yardmaster.dev/v1alpha1", &env.namespace, kind));
    // A merge patch leaves out what is null.
    let object = |patch: Value| {
        let mut object = json!({});
        json_patch::merge(&mut object, &patch);
        object
    };
    let action = |by: &str, via: Option<&str>| {
        object(
            json!({"metadata": {"generateName": "a-"}, "spec": {"release": "cart", "action": "Cancel", "by": by, "via": via}}),
        )
    };
    let release = |by: Option<&str>, via: Option<&str>| {
        object(json!({"metadata": {"name": "cart"}, "spec": {"calendar": "shop", "requestedBy": by, "via": via}}))
    };
    let (console, own) = (Some("Console"), env.user.as_str());

    Objects::new(hub, "v1", &env.namespace, "ServiceAccount").apply("ci", json!({})).await;
    bind_role(&env, &env.namespace, "release", &[json!({"kind": "ServiceAccount", "name": "ci"})]).await;
    until_may(hub, &format!("{}:ci", env.namespace), &env.namespace, "create releaseevents.yardmaster.dev").await;
    let tenant = client_with_token(hub, &token_for(hub, &env.namespace, "ci").await).await;
    let tenants_releases = Objects::with_client(tenant, "yardmaster.dev/v1alpha1", &env.namespace, "ReleaseEvent");

    for (writer, object, expected) in [
        (&tenants_releases, release(None, console), "only the console sets spec.via"),
        (&env.actions, action("ann", console), "nobody else, sets spec.via"),
        (&env.actions, action(own, console), "nobody else, sets spec.via"),
        (&actions, action("ann", None), "sets spec.via"),
        (&actions, action("system:admin", console), "only for people"),
        (&releases, release(Some("ann"), None), "only for people and with spec.via"),
        (&releases, release(None, console), "only for people"),
    ] {
        let refusal =
            until("the policy is in force", async || writer.try_create(object.clone()).await, Result::is_err).await;
        assert_contains(&refusal.unwrap_err(), expected);
    }
    releases.create(release(Some("ann"), console)).await;
    actions.create(action("ann", console)).await;
    releases.merge("cart", json!({"spec": {"paused": true}})).await;
    assert_contains(
        &releases.try_merge("cart", json!({"spec": {"note": "edited"}})).await.unwrap_err(),
        "changes only spec.paused",
    );
    assert_contains(
        &env.releases.try_merge("cart", json!({"spec": {"via": null}})).await.unwrap_err(),
        "via cannot change",
    );
    for what in ["impersonate users", "get secrets", "list secrets", "update releaseevents.yardmaster.dev/status"] {
        assert!(!may(hub, &format!("{ACCOUNT_NAMESPACE}:{ACCOUNT}"), &env.hub_namespace, what).await, "{what}");
    }
}
