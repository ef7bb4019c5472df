//! Seeing what is deployed, going back to an earlier version, and importing one, through the command line.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::cli::CliOutput;
use crate::support::versions::*;
use crate::support::*;

/// A ServiceAccount with one of the tenant roles in the test's namespace, and no other.
struct Tenant<'a> {
    env: &'a TestEnv,
    name: String,
    kubeconfig: PathBuf,
}

impl<'a> Tenant<'a> {
    async fn with_role(env: &'a TestEnv, role: &str) -> Self {
        let (hub, namespace) = (env.hub_cluster(), &env.namespace);
        Objects::new(hub, "v1", namespace, "ServiceAccount").apply(role, json!({})).await;
        let cluster_role = format!("yardmaster-{role}");
        let binding = json!({
            "subjects": [{"kind": "ServiceAccount", "name": role, "namespace": namespace}],
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": cluster_role},
        });
        Objects::new(hub, "rbac.authorization.k8s.io/v1", namespace, "RoleBinding").apply(role, binding).await;
        rbac::until_may(hub, &format!("{namespace}:{role}"), namespace, "list releaseevents.yardmaster.dev").await;
        let kubeconfig = env.folder.path().join(role);
        std::fs::write(&kubeconfig, env.relay.kubeconfig(&token_for(hub, namespace, role).await)).unwrap();
        Self { env, name: format!("system:serviceaccount:{namespace}:{role}"), kubeconfig }
    }

    async fn cli(&self, arguments: &str) -> CliOutput {
        let mut command = self.env.cli_command(&format!("{arguments} -n {}", self.env.namespace));
        CliOutput::of(command.env("KUBECONFIG", &self.kubeconfig).env("TZ", "Asia/Tokyo")).await
    }

    /// What each worker in production has, as `worker=version`.
    async fn production(&self) -> String {
        let status = self.cli("status cart -o json").await.assert_exit(0, &[]).json();
        let place = items(&status[0]["places"]).iter().find(|place| place["name"] == "production").unwrap();
        let word = |it: &Value| format!("{}={}", text(&it["worker"]), text(&it["version"]));
        Vec::from_iter(items(&place["workers"]).iter().map(word)).join(" ")
    }

    /// Goes back, and returns the new release's name.
    async fn go_back(&self, arguments: &str, expected: &[&str]) -> String {
        let output = self.cli(&format!("release rollback cart --yes {arguments}")).await.assert_exit(0, expected);
        let watch = output.stdout.lines().find(|line| line.contains("release watch")).unwrap();
        watch.rsplit(' ').next().unwrap().to_owned()
    }
}

/// `build` and staging run on `eu`. Production needs approval, and has every worker.
async fn apply_calendar(env: &TestEnv, more: Value) {
    env.policies().apply("all", json!({"spec": {"schedulingMode": "Duplicate"}})).await;
    let mut spec = json!({
        "environments": [
            {"name": "staging", "cluster": "eu"},
            {"name": "production", "placement": "all", "approval": "Required"},
        ],
        "pipelines": [
            {"name": "build"},
            {"name": "preview", "environment": "staging"},
            {"name": "migrate", "environment": "production", "goBackPolicy": "Skip", "when": "has(params.migrate)"},
            {"name": "deploy", "environment": "production", "rollback": "undo"},
        ],
    });
    json_patch::merge(&mut spec, &more);
    apply_versioned_calendar(env, spec).await;
}

async fn ship(env: &TestEnv, id: &str, values: &[(&str, &str)]) -> Value {
    create_release(env, id, values).await;
    env.approve(id).await;
    env.until_finished(id).await
}

#[tokio::test]
async fn an_operator_goes_back_three_versions_and_the_next_merge_waits_until_the_unpin() {
    let env = TestEnv::new().await;
    apply_calendar(&env, json!({})).await;
    let _hub = env.start_hub().await;
    let za = env.add_third_worker().await;
    let (operator, viewer) = tokio::join!(Tenant::with_role(&env, "operate"), Tenant::with_role(&env, "view"));
    ship(&env, "cart-1", &[("migrate", "yes"), ("results_build", r#"{"image": "one"}"#)]).await;
    let after_the_first = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(1);
    until("a second has passed", async || jiff::Timestamp::now(), |now| *now > after_the_first).await;
    ship(&env, "cart-2", &[]).await;

    // Version 3 skips `us`.
    env.edit_worker("us", json!({"paused": true})).await;
    create_release(&env, "cart-3", &[]).await;
    env.approve("cart-3").await;
    let has_left_only_us =
        |it: &Value| ["eu", "za"].iter().all(|worker| attempts(it).contains(&format!("deploy@{worker} Completed")));
    env.releases.until("cart-3", "has reached two workers", has_left_only_us).await;
    env.take_action("Skip", "cart-3", json!({"clusters": ["us"]})).await.unwrap();
    env.until_finished("cart-3").await;
    env.edit_worker("us", json!({"paused": false})).await;
    viewer.cli("status").await.assert_exit(0, &["STAGING PRODUCTION", "mixed: 3 (", "on eu, za; 2 (", "on us"]);
    assert_eq!(viewer.production().await, "eu=3 us=2 za=3");

    // The approver of version 4 sees how it differs from both.
    create_release(&env, "cart-4", &[]).await;
    env.until_approval_needed("cart-4").await;
    let differences = ["From cart-3 (3) to 4:\n param version\n - 3\n + 4", "From cart-2 (2) to 4:"];
    env.cli("release approve cart-4 --yes").await.assert_exit(0, &differences);
    env.until_finished("cart-4").await;
    viewer.cli("release list cart").await.assert_exit(0, &["cart-4 4 shop Completed"]);
    viewer
        .cli("release diff cart-1 cart")
        .await
        .assert_exit(0, &["param migrate\n - yes", "result build.image\n - one"]);

    // None of these slips changes anything.
    let first_day = format!("cart -e production --to {after_the_first:.0}");
    let slips: [(&str, &[&str]); _] = [
        ("cart", &["pass --to VERSION"]),
        ("crat --to 1", &["did you mean cart?"]),
        ("cart --to 1", &["--environment staging, now 4", "--environment production, now 4"]),
        ("cart --to 1 -e prod", &["did you mean production?"]),
        ("cart --to 9 -e production", &["no version or release 9 (production has had 4, 3, 2, 1)"]),
        ("cart-4 --to 4 -e production", &["production has 4 already"]),
        ("cart --to 2020-01-01 -e production", &["2020-01-01 23:59:59 JST (Asia/Tokyo)", "had nothing on record"]),
        (&first_day, &["To: 1 (release cart-1)", "JST (Asia/Tokyo)", "without a terminal: pass --yes"]),
    ];
    for (arguments, expected) in slips {
        operator.cli(&format!("release rollback {arguments}")).await.assert_exit(1, expected);
    }
    let elsewhere = format!("did you mean -n {}?", env.namespace);
    env.cli("release rollback cart --to 1 -n default").await.assert_exit(1, &[&elsewhere]);
    viewer.cli("release rollback cart --to 1 -e production --yes").await.assert_exit(1, &["cannot roll back cart"]);
    assert_eq!(env.releases.list().await.len(), 4);

    // Going back needs no approval, passes a halt, and leaves the migration out.
    env.cli("halt --reason incident").await.assert_exit(0, &[]);
    let shown = ["From: 4 (", "To: 1 (", "Leaves out: migrate (goBackPolicy: Skip)", "Gates: none", "us deploy 4 1"];
    let back = operator.go_back("--to v1 --environment production --reason errors", &shown).await;
    operator.cli(&format!("release watch {back}")).await.assert_exit(0, &[]);
    assert_eq!([&env.eu, &env.us, &za].map(|worker| started_versions(worker, &back)), [["deploy 1"]; 3]);
    env.cli("resume").await.assert_exit(0, &[]);
    let described = ["Version: 1", "Goes back: to release cart-1, in environment production", "it ran before"];
    operator.cli(&format!("release describe {back}")).await.assert_exit(0, &described);
    operator.cli("release rollback cart --to 1 -e production").await.assert_exit(0, &["There is nothing to do"]);

    // Deleting every release changes nothing in the status.
    let pin = format!("{} pinned environment production to 1 (errors)", operator.name);
    let before = viewer.cli("status -o json").await.json();
    for name in ["cart-1", "cart-2", "cart-3", "cart-4", &back] {
        env.releases.delete(name).await;
        env.releases.until_gone(name).await;
    }
    assert_eq!(viewer.cli("status -o json").await.json(), before);
    assert_eq!(viewer.production().await, "eu=1 us=1 za=1");
    operator.cli("release rollback cart --to 4 -e production").await.assert_exit(1, &["cart-4 is deleted"]);

    // The next merge is staged and approved, and waits.
    create_release(&env, "cart-5", &[]).await;
    let has_a_digest = |it: &Value| it["status"]["waiting"]["digest"].is_string();
    env.releases.until("cart-5", "can be approved", has_a_digest).await;
    env.cli("release approve cart-5 --yes").await.assert_exit(0, &[&format!("From {back} (1) to 5:")]);
    assert_contains(&env.until_waiting("cart-5", "Pinned").await, &pin);
    viewer.cli("status cart").await.assert_exit(0, &["cart shop 5 (", "; pinned; 5 waits (Pinned)", &pin]);
    env.cli("release create cart -p version=6 --dry-run").await.assert_exit(0, &[&format!("note: {pin}")]);

    operator
        .cli("release unpin cart")
        .await
        .assert_exit(0, &["release cart-5 (5) enters production", "no longer pinned"]);
    env.until_phase("cart-5", "Completed").await;
    viewer.cli("status -o wide").await.assert_exit(0, &["production deploy za 5 cart-5"]);
    operator.cli("release unpin cart").await.assert_exit(0, &["is not pinned"]);
}

#[tokio::test]
async fn an_import_is_guarded_and_a_release_that_only_the_archive_has_goes_through_the_gate() {
    let env = TestEnv::new().await;
    let bucket = json!({"spec": {"provider": {"type": "filesystem", "path": env.folder.path().join("archive")}}});
    Objects::yardmaster(env.hub_cluster(), "", "BackupBucket").apply("disk", bucket).await;
    apply_calendar(&env, json!({"history": {"bucket": "disk"}})).await;
    let _hub = env.start_hub().await;
    let (operator, releaser) = tokio::join!(Tenant::with_role(&env, "operate"), Tenant::with_role(&env, "release"));

    // Whoever may create releases can forge no way back.
    let go_back = json!({"goBack": {"action": "none", "release": "cart-1", "environment": "production"}});
    let config = kube::config::Kubeconfig::read_from(&releaser.kubeconfig).unwrap();
    let mut config = kube::Config::from_custom_kubeconfig(config, &Default::default()).await.unwrap();
    config.proxy_url = None;
    let theirs =
        Objects::with_client(config.try_into().unwrap(), "yardmaster.dev/v1alpha1", &env.namespace, "ReleaseEvent");
    let forge = async || {
        let id = format!("forged-{}", fastrand::u32(..));
        theirs.try_create(release_manifest(&id, &releaser.name, &[], go_back.clone())).await
    };
    assert_contains(&until("the policy is in force", forge, Result::is_err).await.unwrap_err(), "only the hub may set");
    create_release_with(&env, "forged-0", &[], go_back.clone()).await;
    env.until_finished("forged-0").await;
    env.cli("release describe forged-0").await.assert_exit(0, &["State: Refused", "the hub did not create it"]);

    // No tenant may import.
    let import = "release import cart -c shop -p version=0 --result image=zero --environment production";
    releaser.cli(import).await.assert_exit(1, &["you may not import a release"]);
    operator.cli(import).await.assert_exit(1, &["cannot import cart", "forbidden"]);
    for role in ["view", "approve", "configure", "logs"] {
        Tenant::with_role(&env, role).await.cli(import).await.assert_exit(1, &["cannot import cart", "forbidden"]);
    }
    env.cli("release import cart -p verison=0").await.assert_exit(1, &["did you mean that for verison?"]);
    env.cli(import).await.assert_exit(0, &["imported", "production has 0 on eu, us"]);
    env.cli("release describe cart").await.assert_exit(0, &["Version: 0", "State: Imported", "production Imported"]);
    env.cli("release logs cart").await.assert_exit(1, &["is an import"]);
    env.cli(import).await.assert_exit(7, &["on record already"]);
    assert_eq!((env.start_order().len(), &*operator.production().await), (0, "eu=0 us=0"));

    // The first release's rollback goes to the import.
    ship(&env, "cart-1", &[]).await;
    operator.cli("release rollback cart-1").await.assert_exit(0, &[]);
    operator.cli("release watch cart-1").await.assert_exit(3, &["rolled back"]);
    assert_eq!(started_versions(&env.us, "cart-1"), ["deploy 1", "undo 0"]);
    assert_eq!(operator.production().await, "eu=0 us=0");

    // Version 2 ends up only in the archive, and the calendar changes.
    for id in ["cart-2", "cart-3", "cart-4"] {
        ship(&env, id, &[]).await;
    }
    env.releases.delete("cart-2").await;
    env.releases.until_gone("cart-2").await;
    edit_calendar(&env, json!({"params": params(&[("colour", "blue")])})).await;
    env.cli("release diff cart-2 cart-4").await.assert_exit(0, &["From cart-2 (2) to cart-4 (4)"]);
    let seen = ["To: 2 (release cart-2, from the archive)", "Gates: expected"];
    env.cli("release rollback cart --to 2 -e production").await.assert_exit(1, &seen);
    let unread = ["you cannot read its bucket", "--to RELEASE works"];
    operator.cli("release rollback cart --to 2 -e production").await.assert_exit(1, &unread);
    operator.cli("release rollback cart --to cart-9 -e production -y").await.assert_exit(7, &["neither the hub nor"]);

    let why = "release cart-2 is known only from the archive";
    let back = operator.go_back("--to cart-2 -e production", &["goes back to 2 in production", why]).await;
    env.until_approval_needed(&back).await;
    assert_eq!(operator.production().await, "eu=4 us=4");
    env.cli(&format!("release approve {back} --yes")).await.assert_exit(0, &[why, "From cart-4 (4) to 2:"]);
    env.until_phase(&back, "Completed").await;
    assert_eq!([&env.eu, &env.us].map(|worker| started_versions(worker, &back)), [["deploy 2"]; 2]);
    assert_eq!(operator.production().await, "eu=2 us=2");
}
