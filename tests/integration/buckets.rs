//! A `BackupBucket`, from its creation to its deletion.

use base64::Engine;
use md5::{Digest, Md5};
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{HttpConnector, ReqwestConnector};
use serde_json::{Value, json};
use yardmaster::sandbox::S3Server;

use crate::support::backup_jobs::{make_job_due, until_job_done};
use crate::support::bucket::{Bucket, ProxyMode, set_keys};
use crate::support::process::run;
use crate::support::*;

#[tokio::test]
async fn the_hub_creates_a_bucket_and_tells_its_faults_apart() {
    let env = TestEnv::new().await;
    let (hub, bucket) = (env.spawn_hub().await, Bucket::new(&env).await);
    bucket.register(&env, "Retain").await;
    let status = bucket.until_reason("Works").await["status"].take();
    assert_eq!(
        (&status["lastOperation"]["type"], &status["lastOperation"]["state"]),
        (&json!("Create"), &json!("Succeeded"))
    );
    assert_eq!(bucket.paths().await, Some(Vec::new()));

    let (id, secret) = S3Server::ADMIN;
    let cases = [
        ((id, "mistyped-secret"), ProxyMode::Open, "WrongCredentials"),
        (S3Server::READER, ProxyMode::Open, "Forbidden"),
        (("unknown-id", secret), ProxyMode::Open, "WrongCredentials"),
        (("", secret), ProxyMode::Open, "InvalidConfiguration"),
        ((id, secret), ProxyMode::Cut, "Unreachable"),
    ];
    for (keys, proxy_mode, code) in cases {
        bucket.set_proxy_mode(proxy_mode);
        set_keys(&env, keys).await;
        let status = bucket.until_reason(code).await["status"].take();
        assert_eq!((&status["lastError"]["code"], &status["lastOperation"]["state"]), (&json!(code), &json!("Error")));
    }
    hub.until_metric("bucket_ready{bucket=\"offsite\"}", |ready| ready == 0.0).await;

    bucket.set_proxy_mode(ProxyMode::Open);
    assert_eq!(bucket.until_reason("Works").await["status"]["lastError"], Value::Null);
    for credential in [id, secret, "mistyped-secret", "unknown-id"] {
        assert!(!hub.log().contains(credential), "{credential}");
    }
}

#[tokio::test]
async fn a_bucket_in_use_stays_and_delete_removes_only_what_the_hub_wrote() {
    let env = TestEnv::new().await;
    let (_hub, bucket) = (env.start_hub().await, Bucket::new(&env).await);
    bucket.register(&env, "Delete").await;
    env.apply_calendar_with(json!({"pipelines": [{"name": "build"}], "history": {"bucket": "offsite"}})).await;
    env.apply_release("checkout", &[]).await;
    let record = until("it is archived", async || bucket.paths_with("/archive/").await, |paths| !paths.is_empty())
        .await
        .remove(0);
    run(&mut env.cli_command("backup create")).await;
    let snapshot = bucket.paths_with("manifest.json").await.remove(0).replace("manifest.json", "");
    let id = env.hub_id().await;
    let mut foreign = [
        "beside.txt".to_owned(),
        format!("hub/{id}/notes.txt"),
        format!("{record}.bak"),
        record.replace(&id, "another-hub"),
        format!("{snapshot}README"),
    ];
    for path in &foreign {
        bucket.put(path, b"not the hub's").await;
    }
    env.secrets.until("keys", "has a finalizer", |secret| secret["metadata"]["finalizers"].is_array()).await;

    bucket.buckets.delete("offsite").await;
    env.secrets.delete("keys").await;

    let names_its_user = |bucket: &Value| {
        text(&bucket["status"]["lastOperation"]["description"])
            .ends_with(&format!("ReleaseCalendar {}/shop", env.namespace))
    };
    bucket.buckets.until("offsite", "says why it stays", names_its_user).await;
    env.apply_release("cart", &[]).await;
    until("it goes on working", async || bucket.paths_with("/cart.").await, |paths| !paths.is_empty()).await;

    env.apply_calendar(&["build"]).await;
    bucket.buckets.until_gone("offsite").await;
    env.secrets.until_gone("keys").await;
    let mut left = bucket.paths().await.unwrap();
    left.sort();
    foreign.sort();
    assert_eq!(left, foreign);
}

#[tokio::test]
async fn a_bucket_is_removed_only_under_the_policy_delete_and_only_if_the_hub_created_it() {
    let env = TestEnv::new().await;
    let _hub = env.spawn_hub().await;
    let (kept, removed) = (Bucket::new(&env).await, Bucket::new(&env).await);
    // The second time, the bucket is there already.
    for (bucket, policy, left) in
        [(&kept, "Retain", Some(true)), (&kept, "Delete", Some(false)), (&removed, "Delete", None)]
    {
        bucket.register(&env, policy).await;
        bucket.until_reason("Works").await;
        run(&mut env.cli_command("backup create")).await;

        bucket.buckets.delete("offsite").await;

        bucket.buckets.until_gone("offsite").await;
        assert_eq!(bucket.paths().await.map(|paths| !paths.is_empty()), left, "{policy}");
    }
}

#[tokio::test]
async fn a_bucket_that_cannot_work_is_refused_at_apply() {
    let env = TestEnv::new().await;
    let ours = |kind| Objects::yardmaster(env.hub_cluster(), "", kind);
    let cases = [
        (
            "BackupBucket",
            json!({"provider": {"type": "filesystem", "path": "/"}, "secretRef": {"name": "s"}}),
            "only type s3",
        ),
        ("BackupBucket", json!({"provider": {"type": "s3"}, "secretRef": {"name": "s"}}), "needs a bucket"),
        ("BackupBucket", json!({"provider": {"type": "filesystem", "path": "here"}}), "absolute path"),
        ("BackupSchedule", json!({"bucket": "b"}), "nothing to do"),
        ("BackupSchedule", json!({"prune": {"schedule": "@daily", "retention": {}}}), "set keepLast to 1"),
    ];
    for (kind, spec, fix) in cases {
        assert_contains(&ours(kind).try_apply("bad", json!({"spec": spec})).await.unwrap_err(), fix);
    }
}

#[tokio::test]
async fn a_labelled_bucket_is_served_by_its_shard_alone() {
    let mut env = TestEnv::new().await;
    let (main, bucket) = (env.start_hub().await, Bucket::new(&env).await);
    let label = |shard: Value| json!({"metadata": {"labels": {"yardmaster.dev/shard": shard}}});
    bucket.register(&env, "Retain").await;
    bucket.buckets.merge("offsite", label(json!("store"))).await;
    assert_contains(text(&condition(&bucket.until_reason("NoInstance").await, "Ready")["message"]), "--shard store");
    env.apply_calendar_with(json!({"pipelines": [{"name": "build"}], "history": {"bucket": "offsite"}})).await;
    let until_archived = async |count| {
        until("it is archived", async || bucket.paths_with("/archive/").await, |paths| paths.len() == count).await;
    };
    env.apply_release("checkout", &[]).await;
    env.until_finished("checkout").await;
    main.wait_for_collector_passes("eu", 2).await;
    assert_eq!(bucket.paths_with("/archive/").await, [""; 0]);

    env.config["shard"] = json!("store");
    let shard = env.spawn_hub().await;
    until_archived(1).await;
    assert_eq!(bucket.until_reason("Works").await["status"]["shard"], "store");
    main.until_metric("bucket_ready{bucket=\"offsite\"}", |ready| ready == 1.0).await;

    shard.kill().await;
    env.apply_release("search", &[]).await;
    bucket.buckets.merge("offsite", label(Value::Null)).await;
    until_archived(2).await;
}

/// Sends a request about the bucket itself as its administrator, and returns the reply.
async fn administer(bucket: &Bucket, method: &str, query: &str, body: &'static str) -> String {
    let (key_id, secret_key) = (S3Server::ADMIN.0.to_owned(), S3Server::ADMIN.1.to_owned());
    let request = http::Request::builder().method(method).uri(format!("{}/{}{query}", bucket.endpoint, bucket.name));
    let request = request.header("content-md5", base64::engine::general_purpose::STANDARD.encode(Md5::digest(body)));
    let request = request.header("x-amz-bucket-object-lock-enabled", "true").header("content-length", body.len());
    let mut request = request.body(body.to_owned().into()).unwrap();
    let credential = AwsCredential { key_id, secret_key, token: None };
    AwsAuthorizer::new(&credential, "s3", "us-east-1").try_authorize(&mut request, None).unwrap();
    let http = ReqwestConnector::default().connect(&object_store::ClientOptions::new().with_allow_http(true)).unwrap();
    let reply = http.execute(request).await.unwrap();
    let (status, body) = (reply.status(), String::from_utf8(reply.into_body().bytes().await.unwrap().into()).unwrap());
    assert!(status.is_success(), "{status}: {body}");
    body
}

#[tokio::test]
async fn a_bucket_with_object_lock_passes_its_test_and_is_archived_to_and_pruned() {
    let env = TestEnv::new().await;
    let (hub, bucket) = (env.start_hub().await, Bucket::new(&env).await);
    let lock = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
                <Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>";
    administer(&bucket, "PUT", "", "").await;
    administer(&bucket, "PUT", "?object-lock=", lock).await;
    bucket.set_proxy_mode(ProxyMode::RequireMd5);

    bucket.register(&env, "Delete").await;
    bucket.until_reason("Works").await;
    env.apply_calendar_with(json!({"pipelines": [{"name": "build"}], "history": {"bucket": "offsite"}})).await;
    env.apply_release("checkout", &[]).await;
    until("it is archived", async || bucket.paths_with("/archive/").await, |paths| paths.len() == 1).await;

    let (schedules, yearly) = (Objects::yardmaster(env.hub_cluster(), "", "BackupSchedule"), "@yearly");
    let prune = json!({"schedule": yearly, "retention": {"keepLast": 1}});
    schedules
        .apply("hub", json!({"spec": {"bucket": "offsite", "backup": {"schedule": yearly}, "prune": prune}}))
        .await;
    schedules.until("hub", "has its slots", |it| it["status"]["prune"]["nextScheduleTime"].is_string()).await;
    for job in ["backup", "backup", "prune"] {
        // Snapshots are named by the second, so let one pass.
        hub.wait_for_collector_passes("eu", 2).await;
        make_job_due(&schedules, job).await;
        assert_eq!(until_job_done(&schedules, job).await["succeeded"], true);
    }

    assert_eq!(bucket.paths_with("manifest.json").await.len(), 1);
    run(&mut env.cli_command("backup verify")).await;
    let versions = administer(&bucket, "GET", "?versions=", "").await;
    let is_a_manifest = |version: &&str| version.split("</Version>").next().unwrap().contains("manifest.json");
    assert_eq!(versions.split("<Version>").skip(1).filter(is_a_manifest).count(), 2, "the lock keeps both: {versions}");
}
