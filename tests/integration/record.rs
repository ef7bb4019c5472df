//! What is on record of a release once its runs and the release itself are gone.

use serde_json::{Value, json};

use crate::support::*;

const HIDDEN: &str = "hidden-value";

/// Gives the run a source, as Tekton's resolver would, and then ends it.
async fn resolve_and_finish(env: &TestEnv, release: &str, uri: &str) -> String {
    let run = env.until_running(release, "deploy").await;
    let is_reported =
        |all: &[Value]| all.iter().any(|it| it["spec"]["name"] == run && it["status"]["phase"] == "Running");
    env.reports.until_list("have the run", is_reported).await;
    let source = json!({"uri": uri, "digest": {"sha1": "f99d13e5"}, "entryPoint": "deploy.yaml"});
    env.eu.runs.merge_status(&run, json!({"provenance": {"refSource": source}})).await;
    let has_source =
        |all: &[Value]| all.iter().any(|it| it["spec"]["name"] == run && it["status"]["refSource"].is_object());
    env.reports.until_list("have the source", has_source).await;
    env.eu.finish_run(&run).await;
    env.until_finished(release).await;
    run
}

#[tokio::test]
async fn the_archive_says_what_ran_after_the_runs_are_pruned_and_keeps_only_digests_of_a_secret() {
    let env = TestEnv::new().await;
    env.share_secrets(&env.namespace).await;
    let hub = env.start_hub().await;
    let template = |value| stage_template("deploy", &format!("params: [{{name: token, value: {value}}}]"));
    let secrets = Objects::new(env.hub_cluster(), "v1", &env.namespace, "Secret");
    secrets.apply("stages", json!({"stringData": {"deploy": template(HIDDEN)}})).await;
    env.templates.apply("stages", json!({"data": {"deploy": template("plain-value")}})).await;
    for (calendar, kind) in [("shop", "ConfigMap"), ("vault", "Secret")] {
        let spec = json!({
            "templateRef": {"kind": kind, "name": "stages"},
            "environments": [{"name": "production", "approval": "Required"}],
            "pipelines": [{"name": "deploy", "environment": "production"}],
        });
        env.calendars.apply(calendar, json!({"spec": spec})).await;
        env.calendars.until(calendar, "is ready", |it| condition(it, "Ready")["status"] == "True").await;
    }

    let committed = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(3);
    let create =
        format!("release create cart -c shop -p version=1.10 -p duration={FOREVER} --commit-time {committed} -o json");
    let cart = text(&env.cli(&create).await.assert_exit(0, &[]).json()["metadata"]["name"]).to_owned();
    let spec = json!({"calendar": "vault", "params": params(&[("duration", FOREVER)])});
    let metadata = json!({"annotations": {"yardmaster.dev/commit-time": "yesterday"}});
    env.releases.apply("keys", json!({"metadata": metadata, "spec": spec})).await;
    env.approve(&cart).await;
    env.approve("keys").await;
    let cart_run = resolve_and_finish(&env, &cart, "git+https://git.example.test/pipelines").await;
    let keys_run = resolve_and_finish(&env, "keys", &format!("git+https://{HIDDEN}.example.test")).await;
    let labels = format!(r#"{{calendar="shop",environment="production",namespace="{}"}}"#, env.namespace);
    hub.until_metric(&format!("deployments_total{labels}"), |count| count == 1.0).await;

    // A report that is written again gets its run from the worker.
    env.eu.until_cleaned_up().await;
    let have_ended = |all: &[Value]| all.len() == 2 && all.iter().all(|it| it["status"]["phase"] == "Succeeded");
    let has_one_run = |all: &[Value]| json!(all).to_string().matches("plain-value").count() == 1;
    let reports = env.reports.until_list("have ended", have_ended).await;
    assert!(has_one_run(&reports), "{reports:?}");
    for report in reports {
        env.reports.delete(text(&report["metadata"]["name"])).await;
    }
    let reports = env.reports.until_list("are back", have_ended).await;
    assert!(has_one_run(&reports) && !json!([reports, env.releases.list().await]).to_string().contains(HIDDEN));

    // The runs are pruned, and only the next hub archives the releases.
    hub.kill().await;
    env.eu.runs.delete(&cart_run).await;
    env.eu.runs.delete(&keys_run).await;
    let story = async |name: &str, flags: &str| env.cli(&format!("audit --release {name} {flags}")).await;
    let from_the_hub = story(&cart, "--from hub -o json").await.assert_exit(0, &[]).json();
    let folder = env.folder.path().join("bucket");
    let buckets = Objects::yardmaster(env.hub_cluster(), "", "BackupBucket");
    buckets.apply("disk", json!({"spec": {"provider": {"type": "filesystem", "path": folder}}})).await;
    for calendar in ["shop", "vault"] {
        env.calendars.merge(calendar, json!({"spec": {"history": {"bucket": "disk"}}})).await;
    }
    let hub = env.start_hub().await;
    hub.until_metric(r#"history_operations_total{operation="archive"}"#, |count| count >= 2.0).await;
    assert_eq!(hub.metric(&format!("deployments_total{labels}")).await.unwrap_or(0.0), 0.0);
    let records = folder.join(env.hub_id().await).join("archive").join(&env.namespace);
    let files = Vec::from_iter(std::fs::read_dir(records).unwrap().map(|file| file.unwrap().path()));
    let stored = String::from_iter(files.iter().map(|file| std::fs::read_to_string(file).unwrap()));
    assert!(stored.contains("plain-value") && !stored.contains(HIDDEN), "{stored}");

    // One release is now on the hub and in the archive, and the other only in the archive.
    env.releases.delete(&cart).await;
    env.releases.until_gone(&cart).await;
    let archived = story(&cart, "-o json").await.assert_exit(0, &[]).json();
    assert_eq!(archived, from_the_hub);
    let run = &archived[0]["attempts"][0]["pipelineRun"];
    assert_eq!((text(&run["metadata"]["name"]), text(&run["spec"]["params"][0]["value"])), (&*cart_run, "plain-value"));
    let (created, approved) = (format!("{} Create", env.user), format!("{} Approve", env.user));
    let ran = format!("Run deploy production eu Completed {cart_run} sha256:");
    let source = "git+https://git.example.test/pipelines deploy.yaml sha1:f99d13e5";
    story(&cart, "-o table").await.assert_exit(0, &["Version: 1.10", &created, &approved, &ran, source]);
    story("keys", "-o csv").await.assert_exit(0, &[&keys_run, "\"sha1:f99d13e5\"", "its template is from a Secret"]);
    story("absent", "-o table").await.assert_exit(1, &["there is no release absent"]);

    let expected =
        ["cart shop production 1 1.00 3h 0% (0 of 1) -", "keys vault production 1 1.00", "\"yesterday\" is not a time"];
    env.cli("report --since 7d").await.assert_exit(0, &expected);
    let cart_record = files.iter().find(|file| file.to_string_lossy().contains(&cart)).unwrap();
    std::fs::write(cart_record, "{").unwrap();
    let partial = env.cli("report -o json").await.assert_exit(1, &["these figures are incomplete"]).json();
    assert_eq!((&partial["complete"], items(&partial["figures"]).len()), (&json!(false), 1));
    let unreadable =
        env.cli("report --bucket ./absent").await.assert_exit(1, &["cannot read the archive", "--from hub"]);
    assert_eq!(unreadable.stdout, "");
}
