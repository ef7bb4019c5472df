//! Losing the management cluster, and restoring it from a bucket.

use std::path::{Path, PathBuf};

use age::secrecy::ExposeSecret;
use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, Programs, RelayFault, S3Server};

use crate::support::bucket::Bucket;
use crate::support::process::{command, run, try_run};
use crate::support::*;

const RUNBOOK: &str = include_str!("../../docs/disaster-recovery.md");

/// The shell blocks of the runbook, in order.
struct Runbook {
    blocks: std::vec::IntoIter<&'static str>,
    variables: Vec<(&'static str, String)>,
}

impl Runbook {
    async fn open(env: &TestEnv, bucket: &Bucket) -> Self {
        let (key, key_file) = (age::pq::Identity::generate(), env.folder.path().join("key.txt"));
        std::fs::write(&key_file, format!("# a comment\r\n{}\r\n", key.to_string().expose_secret())).unwrap();
        let programs = [PathBuf::from(env!("CARGO_BIN_EXE_yardmaster")), Programs::ensure().await.unwrap().kubectl()];
        let folders = programs.iter().map(|program| format!("{}:", program.parent().unwrap().display()));
        let variables = vec![
            ("PATH", folders.chain(std::env::var("PATH")).collect()),
            ("HOME", env.folder.path().display().to_string()),
            ("YARDMASTER_NAMESPACE", env.hub_namespace.clone()),
            ("RECIPIENT", key.to_public().to_string()),
            ("KEY_FILE", key_file.display().to_string()),
            ("BUCKET", text(&bucket.until_reason("Works").await["status"]["location"]).to_owned()),
            ("AWS_ENDPOINT_URL", bucket.endpoint.clone()),
            ("AWS_ACCESS_KEY_ID", S3Server::ADMIN.0.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", S3Server::ADMIN.1.to_owned()),
        ];
        let blocks = RUNBOOK.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        Self { blocks: blocks.collect::<Vec<_>>().into_iter(), variables }
    }

    async fn run_next_block(&mut self, env: &TestEnv) -> String {
        let (kubeconfig, mut bash) = (env.folder.path().join("runbook"), command("bash"));
        std::fs::write(&kubeconfig, env.hub_cluster().kubeconfig()).unwrap();
        bash.env_clear().envs(self.variables.clone()).env("KUBECONFIG", kubeconfig);
        run(bash.args(["-euc", self.blocks.next().unwrap()])).await
    }
}

#[tokio::test]
async fn the_runbook_brings_a_hub_back_in_the_middle_of_its_releases() {
    let mut env = TestEnv::new().await;
    let (hub, bucket) = (env.start_hub().await, Bucket::new(&env).await);
    bucket.register(&env, "Retain").await;
    let mut runbook = Runbook::open(&env, &bucket).await;
    env.apply_calendar_with(json!({"pipelines": [{"name": "build"}, {"name": "deploy", "approval": "Required"}]}))
        .await;
    let nightly = json!({"spec": {"schedule": "@yearly", "eventTemplate": {"spec": {"calendar": "shop"}}}});
    Objects::yardmaster(env.hub_cluster(), &env.namespace, "ReleaseSchedule").apply("nightly", nightly).await;

    env.apply_release("done", &[]).await;
    env.approve("done").await;
    env.until_finished("done").await;
    // The older release has the later name, so that restoring in the order of names would fail the test.
    env.apply_release_with("cart-b", &[("duration_build", FOREVER)], json!({"releaseName": "cart"})).await;
    let building = env.until_running("cart-b", "build").await;
    env.apply_release_with("cart-a", &[], json!({"releaseName": "cart"})).await;
    env.until_waiting("cart-a", "Turn").await;
    env.apply_release("approved", &[]).await;
    let digest = env.until_approval_needed("approved").await;
    env.releases.merge("approved", json!({"spec": {"paused": true}})).await;
    env.until_waiting("approved", "Paused").await;
    env.take_action("Approve", "approved", json!({"digest": digest})).await.unwrap();
    env.apply_release("later", &[("duration_deploy", FOREVER)]).await;
    env.until_approval_needed("later").await;

    let owner = json!({"apiVersion": "yardmaster.dev/v1alpha1", "kind": "ReleaseEvent", "name": "gone", "uid": "gone"});
    let metadata =
        json!({"name": "without-owner", "ownerReferences": [owner], "labels": {"yardmaster.dev/retired": "gone"}});
    let report = &env.reports.until_list("are written", |reports| !reports.is_empty()).await[0];
    env.reports.create(json!({"metadata": metadata, "spec": report["spec"]})).await;

    assert_contains(&runbook.run_next_block(&env).await, "snapshot ");
    env.approve("later").await;
    let deploying = env.until_running("later", "deploy").await;
    hub.kill().await;
    env.switch_hub_cluster(&shared_clusters().await.bare_cluster("successor").await);
    env.eu.finish_run(&building).await;
    let before = env.start_order();

    assert_contains(&runbook.run_next_block(&env).await, "matches its checksums");
    let restored = runbook.run_next_block(&env).await;
    assert!(restored.contains("TO RESTORE") && restored.contains("RESTORED"), "{restored}");
    let rows = restored.lines().filter(|line| line.starts_with("PipelineRunReport "));
    let counts = Vec::from_iter(rows.filter_map(|row| row.split_whitespace().nth(1)));
    assert!(counts.len() == 2 && counts[0] == counts[1], "{restored}");
    env.install_manifest().await;
    let hub = env.start_hub().await;

    assert_eq!(env.until_running("later", "deploy").await, deploying);
    for release in ["cart-a", "cart-b", "approved"] {
        env.until_waiting(release, "Held").await;
    }
    assert_eq!(attempts(&env.releases.get("cart-b").await), ["build@eu Completed"]);
    env.releases.merge("approved", json!({"spec": {"paused": false}})).await;
    let held = runbook.run_next_block(&env).await;
    assert!(held.contains("nightly") && held.contains("cart-a") && !held.contains("done"), "{held}");
    hub.wait_for_collector_passes("eu", 2).await;
    assert_eq!(env.start_order(), before);

    runbook.run_next_block(&env).await;
    assert_eq!(runbook.blocks.len(), 0);
    env.until_phase("approved", "Completed").await;
    env.until_waiting("cart-a", "Turn").await;
    for release in ["cart-b", "cart-a"] {
        env.approve(release).await;
        env.until_phase(release, "Completed").await;
    }
    env.eu.finish_run(&deploying).await;
    env.until_phase("later", "Completed").await;
    assert_eq!(
        env.start_order()[before.len()..],
        ["approved deploy", "cart-b deploy", "cart-a build", "cart-a deploy"]
    );
    let (done, reports) = (env.releases.get("done").await, env.reports.list().await);
    assert_ne!(done["metadata"]["uid"], done["status"]["key"]);
    let is_its_own = |report: &&Value| report["metadata"]["ownerReferences"][0]["uid"] == done["metadata"]["uid"];
    assert_eq!((reports.iter().filter(is_its_own).count(), items(&done["status"]["actions"]).len()), (2, 1));
    env.eu.until_cleaned_up().await;
}

#[tokio::test]
async fn a_hub_stops_when_a_restore_begins_and_starts_only_once_it_has_ended() {
    let env = TestEnv::new().await;
    let (mut hub, config_maps) =
        (env.start_hub().await, Objects::new(env.hub_cluster(), "v1", &env.hub_namespace, "ConfigMap"));
    let mark = |mark: Value| json!({"metadata": {"labels": {"yardmaster.dev/restoring": mark}}});

    config_maps.merge("yardmaster-hub", mark(json!("snapshot"))).await;

    assert!(!hub.until_exit().await.success());
    let next = env.spawn_hub().await;
    until("it says why it waits", async || next.log(), |log| log.contains("has not finished")).await;
    config_maps.merge("yardmaster-hub", mark(Value::Null)).await;
    next.until_readyz("ok").await;
}

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1")
}

#[tokio::test]
async fn a_snapshot_of_format_1_is_refused_whole_if_damaged_and_else_restored_even_if_that_is_cut_short() {
    let env = TestEnv::new().await;
    let (copy, kubeconfig) = (env.folder.path().join("copy"), env.folder.path().join("through-relay"));
    let (relay, cluster) = (env.hub_cluster().relay().await.unwrap(), env.hub_cluster());
    std::fs::write(&kubeconfig, relay.kubeconfig(cluster.admin_token())).unwrap();
    let restore = |bucket: &Path| {
        let mut restore = yardmaster();
        restore.args(["backup", "restore", "--kubeconfig"]).arg(&kubeconfig).arg("--bucket").arg(bucket);
        restore.arg("--age-identity").arg(fixture().join("test-key.txt"));
        restore
    };
    let damages = [
        ("truncate -s -1 000003.jsonl.gz", "bytes, and should have"),
        ("printf x | dd of=000003.jsonl.gz bs=1 seek=20 conv=notrunc", "does not match its checksum"),
        ("rm 000002.jsonl.gz", "is missing"),
        ("truncate -s 300 manifest.json", "is damaged"),
        ("sed -i.old s/yardmaster-system/elsewhere/ manifest.json", "does not match its checksum"),
        (r#"sed -i.old 's/"format":1/"format":99/' manifest.json"#, "use a newer yardmaster"),
    ];
    for (damage, message) in damages {
        let script = format!(r#"rm -rf "$2"; cp -R "$1" "$2"; cd "$2"/*/snapshots/*; {damage}"#);
        run(command("bash").args(["-euc", &script, "damage"]).args([&fixture(), &copy])).await;
        assert_contains(&try_run(&mut restore(&copy)).await.unwrap_err(), message);
    }
    run(restore(&fixture()).arg("--dry-run")).await;
    assert!(!relay.calls().iter().any(ApiCall::is_write));

    let trap =
        relay.trap(RelayFault::PauseReply, |call| call.method == "POST" && call.path.ends_with("/releaseactions"));
    let mut first = restore(&fixture()).spawn().unwrap();
    with_timeout("it gets to the actions", trap.triggered()).await;
    first.kill().await.unwrap();
    run(&mut restore(&fixture())).await;

    let all = async |kind| Objects::yardmaster(cluster, "", kind).list().await;
    let facts = |object: &Value, fact: &str| {
        assert_eq!(object["metadata"]["labels"]["yardmaster.dev/restoring"], Value::Null);
        let is_held = object["metadata"]["labels"]["yardmaster.dev/held"].is_string();
        format!(
            "{} {}{}",
            text(object.pointer(fact).unwrap()),
            text(&object["status"]["phase"]),
            if is_held { " held" } else { "" }
        )
    };
    let releases: Vec<_> = all("ReleaseEvent").await.iter().map(|release| facts(release, "/metadata/name")).collect();
    assert_eq!(releases, ["cart-2 Completed", "cart-3 Running held", "unseen Pending held"]);
    let actions: Vec<_> = all("ReleaseAction").await.iter().map(|action| facts(action, "/spec/by")).collect();
    assert_eq!(actions, ["ann Applied", "ann Refused"]);
    let secret = Objects::new(cluster, "v1", "yardmaster-system", "Secret").get("fixture").await;
    assert_eq!(secret["data"]["note"], "bm90IGEgc2VjcmV0");

    // The label alone lets nobody act in another's name.
    let account = token_for(cluster, &env.hub_namespace, "yardmaster").await;
    let config = kube::Config::from_custom_kubeconfig(
        serde_saphyr::from_str(&relay.kubeconfig(&account)).unwrap(),
        &Default::default(),
    )
    .await;
    let forger = Objects::with_client(
        config.unwrap().try_into().unwrap(),
        "yardmaster.dev/v1alpha1",
        &env.namespace,
        "ReleaseAction",
    );
    let metadata = json!({"name": "forged", "labels": {"yardmaster.dev/restoring": "x"}});
    let forged = json!({"metadata": metadata, "spec": {"release": "a", "action": "Cancel", "by": "ann"}});
    assert_contains(&forger.try_create(forged).await.unwrap_err(), "your own user name");
}

#[tokio::test]
async fn a_restore_goes_on_past_a_refused_object_and_once_whole_brings_back_only_secrets() {
    let env = TestEnv::new().await;
    let cluster = env.hub_cluster();
    let admission = |kind| Objects::new(cluster, "admissionregistration.k8s.io/v1", "", kind);
    let rule =
        json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["placementpolicies"]});
    let validations = json!([{"expression": "false", "message": "not here"}]);
    let policy = json!({"spec": {"matchConstraints": {"resourceRules": [rule]}, "validations": validations}});
    admission("ValidatingAdmissionPolicy").apply("house-rule", policy).await;
    let binding = json!({"spec": {"policyName": "house-rule", "validationActions": ["Deny"]}});
    admission("ValidatingAdmissionPolicyBinding").apply("house-rule", binding).await;
    let probes = Objects::yardmaster(cluster, &env.namespace, "PlacementPolicy");
    let probe = async || probes.try_create(json!({"metadata": {"generateName": "probe-"}, "spec": {}})).await;
    let restore = || {
        let mut restore = env.cli_command("backup restore --bucket");
        restore.arg(fixture());
        restore
    };
    let releases = Objects::yardmaster(cluster, "shop", "ReleaseEvent");

    until("the rule is in force", probe, Result::is_err).await.unwrap_err();
    assert_contains(&try_run(&mut restore()).await.unwrap_err(), "refused 1 of the objects");
    assert_eq!(releases.get("cart-2").await["metadata"]["labels"]["yardmaster.dev/restoring"], Value::Null);
    admission("ValidatingAdmissionPolicyBinding").delete("house-rule").await;
    until("the rule is lifted", probe, Result::is_ok).await.unwrap();
    run(&mut restore()).await;
    assert_eq!(Objects::yardmaster(cluster, "shop", "PlacementPolicy").list().await.len(), 1);

    let home = |kind| Objects::new(cluster, "v1", "yardmaster-system", kind);
    let id = home("ConfigMap").get("yardmaster-hub").await;
    releases.force_delete("cart-3").await;
    // Another test may have left this Secret in the cluster.
    home("Secret").apply("fixture", json!({})).await;
    home("Secret").force_delete("fixture").await;
    assert_contains(&run(restore().arg("--age-identity").arg(fixture().join("test-key.txt"))).await, "before");
    assert_eq!((releases.list().await.len(), home("Secret").list().await.len()), (2, 1));
    assert_eq!(home("ConfigMap").get("yardmaster-hub").await, id);
}

#[tokio::test]
async fn an_archive_record_of_format_1_opens_with_no_cluster() {
    let read = async |arguments: &str| {
        let mut command = yardmaster();
        run(command.env("KUBECONFIG", "/nonexistent").args(arguments.split(' ')).arg("--bucket").arg(fixture())).await
    };
    let release: Value =
        serde_json::from_str(&read("release describe cart-1 --archived -n shop -o json").await).unwrap();
    assert_eq!(attempts(&release), ["build@build-eu Completed", "deploy@build-eu Completed"]);
    assert_contains(&read("audit -A --from archive").await, "ann   Approve   shop        cart-1");
}
