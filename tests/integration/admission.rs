//! The admission policies: what they let tenants, the hub and restorers write.

use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch};
use serde_json::{Value, json};

use crate::support::deploy::render_chart;
use crate::support::rbac::until_may;
use crate::support::*;

const SEALED_ANNOTATION: &str = "yardmaster.dev/sealed";
const FINALIZERS: [&str; 2] = ["yardmaster.dev/release", "yardmaster.dev/archive"];
const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// A ServiceAccount of the management cluster, which acts in the test's namespace.
struct Caller {
    name: String,
    client: kube::Client,
    namespace: String,
}

impl Caller {
    async fn tenant(env: &TestEnv, account: &str, role: &str) -> Self {
        let (hub, namespace) = (env.hub_cluster(), &env.namespace);
        Objects::new(hub, "v1", namespace, "ServiceAccount").apply(account, json!({})).await;
        let binding = json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": format!("yardmaster-{role}")},
            "subjects": [{"kind": "ServiceAccount", "name": account}],
        });
        Objects::new(hub, RBAC, namespace, "RoleBinding").apply(account, binding).await;
        until_may(hub, &format!("{namespace}:{account}"), namespace, "create releaseactions.yardmaster.dev").await;
        Self::of(env, namespace, account).await
    }

    /// Returns once the admission policy is in force.
    async fn of(env: &TestEnv, namespace: &str, account: &str) -> Self {
        let (hub, releases) = (env.hub_cluster(), &env.releases);
        let probe = async || {
            let name = format!("probe-{}", fastrand::u32(..));
            releases.apply(&name, json!({"spec": {"calendar": "shop"}})).await;
            let edit = releases.try_apply(&name, json!({"spec": {"calendar": "shop", "authors": ["another"]}})).await;
            releases.force_delete(&name).await;
            edit
        };
        until("the policy is in force", probe, Result::is_err).await.unwrap_err();
        let client = client_with_token(hub, &token_for(hub, namespace, account).await).await;
        let name = format!("system:serviceaccount:{namespace}:{account}");
        Self { name, client, namespace: env.namespace.clone() }
    }

    async fn create(&self, kind: &str, object: Value) -> Result<Value, String> {
        Objects::with_client(self.client.clone(), "yardmaster.dev/v1alpha1", &self.namespace, kind)
            .try_create(object)
            .await
    }

    async fn create_release(&self, metadata: Value, mut spec: Value) -> Result<Value, String> {
        spec["calendar"] = json!("shop");
        self.create("ReleaseEvent", json!({"metadata": metadata, "spec": spec})).await
    }

    fn api(&self, kind: &str) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("yardmaster.dev", "v1alpha1", kind));
        Api::namespaced_with(self.client.clone(), &self.namespace, &resource)
    }

    async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<(), String> {
        let patched = self.api(kind).patch(name, &Default::default(), &Patch::Merge(patch)).await;
        patched.map(drop).map_err(|error| error.to_string())
    }

    /// Patches the release `cart`.
    async fn edit(&self, patch: Value) -> Result<(), String> {
        self.patch("ReleaseEvent", "cart", patch).await
    }
}

fn named(name: &str) -> Value {
    json!({"name": name})
}

fn schedule(name: &str, authors: &[&str]) -> Value {
    let spec = json!({"schedule": "@yearly", "authors": authors, "eventTemplate": {"spec": {"calendar": "shop"}}});
    json!({"metadata": named(name), "spec": spec})
}

fn sealing_patch() -> Value {
    json!({"metadata": {"annotations": {SEALED_ANNOTATION: "cart"}, "finalizers": FINALIZERS}})
}

#[tokio::test]
async fn a_new_release_that_names_any_user_must_name_its_creator_unless_it_is_already_sealed() {
    let env = TestEnv::new().await;
    let ann = Caller::tenant(&env, "ann", "release").await;
    let allowed = [
        json!({}),
        json!({"authors": []}),
        json!({"requestedBy": ann.name}),
        json!({"requestedBy": ann.name, "authors": ["bob"]}),
        json!({"authors": ["bob", ann.name]}),
    ];
    for spec in allowed {
        ann.create_release(json!({"generateName": "cart-"}), spec).await.unwrap();
    }

    let marked = |name| json!({"name": name, "annotations": {SEALED_ANNOTATION: "restored"}, "finalizers": FINALIZERS});
    let refused = [
        (named("cart"), json!({"requestedBy": "bob"})),
        (named("cart"), json!({"requestedBy": "bob", "authors": [ann.name]})),
        (named("cart"), json!({"authors": ["bob"]})),
        (json!({"name": "cart", "labels": {"yardmaster.dev/restoring": "x"}}), json!({"requestedBy": "bob"})),
        (marked("a-copy"), json!({"requestedBy": "bob"})),
    ];
    for (metadata, spec) in refused {
        assert_contains(&ann.create_release(metadata, spec).await.unwrap_err(), &format!(" to {}", ann.name));
    }

    let through_the_console =
        ann.create_release(named("cart"), json!({"requestedBy": ann.name, "via": "Console"})).await;
    assert_contains(&through_the_console.unwrap_err(), "only the console sets spec.via");

    ann.create_release(marked("restored"), json!({"requestedBy": "bob"})).await.unwrap();
    let unmark = json!({"metadata": {"annotations": null}});
    assert_contains(&ann.patch("ReleaseEvent", "restored", unmark).await.unwrap_err(), "only the hub and restorers");
}

#[tokio::test]
async fn whoever_edits_what_a_release_runs_with_must_join_its_authors_and_cannot_leave() {
    let env = TestEnv::new().await;
    let (ann, bob) = (Caller::tenant(&env, "ann", "release").await, Caller::tenant(&env, "bob", "release").await);
    ann.create_release(named("cart"), json!({"requestedBy": ann.name, "params": params(&[("version", "1")])}))
        .await
        .unwrap();
    let version = |number| json!({"spec": {"params": params(&[("version", number)])}});

    let edits = [
        version("2"),
        json!({"spec": {"params": null}}),
        json!({"spec": {"params": params(&[("version", "2")]), "authors": ["cy"]}}),
        json!({"spec": {"authors": ["cy"]}}),
        json!({"spec": {"time": "2030-01-01T00:00:00Z"}}),
        json!({"spec": {"runAfter": [{"name": "other", "timeOffset": "1h"}]}}),
        json!({"metadata": {"annotations": {SEALED_ANNOTATION: "cart"}}, "spec": {"params": null}}),
    ];
    for edit in edits {
        assert_contains(&bob.edit(edit).await.unwrap_err(), &format!("add {} to spec.authors", bob.name));
    }
    assert_contains(&bob.edit(json!({"spec": {"requestedBy": bob.name}})).await.unwrap_err(), "cannot change");
    bob.edit(json!({"metadata": {"labels": {"tier": "web"}}, "spec": {"paused": true, "note": "wait"}})).await.unwrap();
    ann.edit(version("2")).await.unwrap();

    bob.edit(json!({"spec": {"params": params(&[("version", "3")]), "authors": [bob.name]}})).await.unwrap();
    assert_contains(&bob.edit(json!({"spec": {"authors": null}})).await.unwrap_err(), "only grows");
}

#[tokio::test]
async fn the_hub_seals_a_release_and_cannot_change_its_spec_and_no_tenant_can_unseal_it() {
    let env = TestEnv::new().await;
    let ann = Caller::tenant(&env, "ann", "release").await;
    let hub = Caller::of(&env, &env.hub_namespace, "yardmaster").await;
    // The hub creates the release, as it does for a schedule. That gives it no right to edit the spec.
    let spec = json!({"requestedBy": hub.name, "authors": [ann.name], "params": params(&[("version", "1")])});
    let created = hub.create_release(named("cart"), spec).await.unwrap();
    assert_contains(&ann.edit(sealing_patch()).await.unwrap_err(), "only the hub and restorers");

    hub.edit(sealing_patch()).await.unwrap();

    for spec in [json!({"params": null}), json!({"paused": true}), json!({"note": "x"})] {
        assert_contains(&hub.edit(json!({"spec": spec})).await.unwrap_err(), "may not change a release's spec");
    }
    let mut whole = env.releases.get("cart").await;
    (whole["spec"]["params"], whole["status"]) = (json!([]), json!({"phase": "Pending"}));
    let whole = serde_json::from_value(whole).unwrap();
    hub.api("ReleaseEvent").replace_status("cart", &Default::default(), &whole).await.unwrap();
    assert_eq!(env.releases.get("cart").await["spec"], created["spec"]);

    env.releases.delete("cart").await;
    let refused = [
        (json!({"annotations": {SEALED_ANNOTATION: null}}), SEALED_ANNOTATION),
        (json!({"annotations": {SEALED_ANNOTATION: "another"}}), SEALED_ANNOTATION),
        (json!({"finalizers": null}), "finalizers"),
        (json!({"finalizers": [FINALIZERS[0]]}), "finalizers"),
        (json!({"finalizers": [FINALIZERS[1]]}), "finalizers"),
        (json!({"labels": {"yardmaster.dev/restoring": ""}}), "would hide"),
    ];
    for (metadata, why) in refused {
        assert_contains(&ann.edit(json!({"metadata": metadata})).await.unwrap_err(), why);
    }
    ann.edit(json!({"metadata": {"annotations": {"ticket": "7"}}, "spec": {"paused": true}})).await.unwrap();
    hub.edit(json!({"metadata": {"finalizers": null}})).await.unwrap();
    assert_eq!(env.releases.get("cart").await, Value::Null);
}

#[tokio::test]
async fn whoever_writes_a_schedule_is_its_author_unless_they_only_suspend_it() {
    let env = TestEnv::new().await;
    let (ann, bob) = (Caller::tenant(&env, "ann", "release").await, Caller::tenant(&env, "bob", "release").await);
    for authors in [&[][..], &[&*bob.name]] {
        let refusal = ann.create("ReleaseSchedule", schedule("nightly", authors)).await.unwrap_err();
        assert_contains(&refusal, &format!("add {} to spec.authors", ann.name));
    }
    let mut nightly = schedule("nightly", &[&ann.name]);
    nightly["spec"]["timeZone"] = json!("Europe/Berlin");
    ann.create("ReleaseSchedule", nightly).await.unwrap();
    let edit = async |spec: Value| bob.patch("ReleaseSchedule", "nightly", json!({"spec": spec})).await;

    let edits = [
        json!({"schedule": "@daily", "suspend": true}),
        json!({"timeZone": null}),
        json!({"startingDeadlineSeconds": 5}),
        json!({"eventTemplate": {"spec": {"params": params(&[("version", "2")])}}}),
        json!({"authors": [ann.name, "cy"]}),
    ];
    for spec in edits {
        assert_contains(&edit(spec).await.unwrap_err(), &format!("add {} to spec.authors", bob.name));
    }
    for suspend in [true, false] {
        edit(json!({"suspend": suspend})).await.unwrap();
    }
    edit(json!({"schedule": "@daily", "authors": [ann.name, bob.name]})).await.unwrap();
}

#[tokio::test]
async fn a_restorer_of_the_chart_puts_back_what_others_wrote_but_takes_no_action_in_their_names() {
    let env = TestEnv::new().await;
    let (cluster, namespace) = (env.hub_cluster(), &env.namespace);
    let velero = Caller::tenant(&env, "velero", "release").await;
    let restore =
        async || velero.create_release(named("cart"), json!({"requestedBy": "ann", "authors": ["bob"]})).await;
    let chart =
        render_chart(json!({"restorers": [{"kind": "ServiceAccount", "namespace": namespace, "name": "velero"}]}))
            .await;
    let binding = deploy::find(&chart.unwrap(), "ClusterRoleBinding", "yardmaster-restore").clone();

    // The verb `restore` counts only cluster-wide, since any namespace's administrator could be given it in that
    // namespace.
    Objects::new(cluster, RBAC, namespace, "RoleBinding").apply("restore", binding.clone()).await;
    until_may(cluster, &format!("{namespace}:velero"), namespace, "restore releaseevents.yardmaster.dev").await;
    assert_contains(&restore().await.unwrap_err(), "your own user name");
    Objects::new(cluster, RBAC, "", "ClusterRoleBinding").apply("yardmaster-restore", binding).await;
    until_may(cluster, &format!("{namespace}:velero"), "", "restore releaseevents.yardmaster.dev").await;

    restore().await.unwrap();
    velero.create("ReleaseSchedule", schedule("nightly", &["ann"])).await.unwrap();
    velero.edit(sealing_patch()).await.unwrap();
    velero.edit(json!({"metadata": {"annotations": null, "finalizers": null}})).await.unwrap();
    let edit = velero.edit(json!({"spec": {"params": params(&[("version", "2")])}})).await;
    assert_contains(&edit.unwrap_err(), "to spec.authors");
    let metadata = json!({"name": "forged", "labels": {"yardmaster.dev/restoring": "x"}});
    let forged = json!({"metadata": metadata, "spec": {"release": "cart", "action": "Cancel", "by": "ann"}});
    assert_contains(&velero.create("ReleaseAction", forged).await.unwrap_err(), "your own user name");
}

#[tokio::test]
async fn reject_needs_the_verb_approve_and_amend_needs_the_verb_amend() {
    let env = TestEnv::new().await;
    let roles =
        [("release", false, false), ("approve", true, false), ("operate", false, true), ("configure", false, true)];
    for (role, may_reject, may_amend) in roles {
        let caller = Caller::tenant(&env, role, role).await;
        let actions = [
            (
                json!({"action": "Reject"}),
                may_reject,
                "may not reject release cart: ask for a role with the verb approve",
            ),
            (json!({"action": "Amend", "latestCalendar": true}), may_amend, "the verb amend"),
        ];
        for (mut spec, is_allowed, why) in actions {
            (spec["release"], spec["by"]) = (json!("cart"), json!(caller.name));
            match caller.create("ReleaseAction", json!({"metadata": {"generateName": "a-"}, "spec": spec})).await {
                Ok(action) => assert!(is_allowed, "{action}"),
                Err(refusal) => assert!(!is_allowed && refusal.contains(why), "{role}: {refusal}"),
            }
        }
    }
}

#[tokio::test]
async fn check_names_a_policy_that_is_missing_or_denies_nothing() {
    let env = TestEnv::new().await;
    let cluster = shared_clusters().await.bare_cluster("admission").await;
    cluster.apply(&env.cli("crds").await.stdout).await.unwrap();
    cluster.apply(deploy::MANIFEST).await.unwrap();
    let file = env.folder.path().join("other");
    std::fs::write(&file, cluster.kubeconfig()).unwrap();
    let check = async || cli::CliOutput::of(env.cli_command("check --kubeconfig").arg(&file)).await;
    let admission = |kind| Objects::new(&cluster, "admissionregistration.k8s.io/v1", "", kind);
    check().await.assert_exit(1, &["admission Passed"]);

    admission("ValidatingAdmissionPolicy").delete("yardmaster-releases").await;
    let only_warns = json!({"spec": {"validationActions": ["Warn"]}});
    admission("ValidatingAdmissionPolicyBinding").merge("yardmaster-release-actions", only_warns).await;

    check()
        .await
        .assert_exit(1, &["install the policy yardmaster-releases ", "of the binding yardmaster-release-actions"]);
}

#[tokio::test]
async fn a_tenant_cannot_retire_a_release_or_bring_one_back() {
    let env = TestEnv::new().await;
    let ann = Caller::tenant(&env, "ann", "release").await;
    let labelled = |value: Value| json!({"metadata": {"labels": {"yardmaster.dev/retired": value}}});
    ann.create_release(named("cart"), json!({})).await.unwrap();
    let copy = json!({"name": "copy", "labels": {"yardmaster.dev/retired": "cart"}});
    let mut refusals =
        vec![ann.edit(labelled(json!("cart"))).await, ann.create_release(copy, json!({})).await.map(drop)];

    env.releases.merge("cart", labelled(json!("cart"))).await;
    ann.edit(json!({"metadata": {"labels": {"team": "shop"}}})).await.unwrap();
    refusals.push(ann.edit(labelled(Value::Null)).await);
    refusals.push(ann.edit(json!({"metadata": {"annotations": {"yardmaster.dev/archived": "offsite"}}})).await);

    refusals
        .into_iter()
        .for_each(|it| assert_contains(&it.unwrap_err(), "only the hub and restorers may set the label"));
}
