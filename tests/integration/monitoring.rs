//! The alerts, the dashboard and the health checks, in the programs that will run them.

use std::collections::BTreeSet;
use std::fs::File;

use regex::Regex;
use serde_json::{Value, json};
use yardmaster::sandbox::{Programs, Tool};

use crate::support::bucket::Bucket;
use crate::support::deploy::{documents, path, read};
use crate::support::process::{command, ensure_tool, run};
use crate::support::prometheus::Prometheus;
use crate::support::*;

fn alerts() -> Vec<Value> {
    let file = documents(&read("chart/monitoring/alerts.yaml"));
    items(&file[0]["groups"]).iter().flat_map(|group| items(&group["rules"])).cloned().collect()
}

/// With the variables filled in as Grafana would.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read("chart/monitoring/dashboard.json")).unwrap();
    let panels = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])).map(|target| {
        let query = text(&target["expr"]).replace("$cluster", ".*").replace("$namespace", ".*");
        query.replace("$__rate_interval", "1m").replace("$__range_s", "60").replace("$__range", "1m")
    });
    let variables = items(&dashboard["templating"]["list"]).iter().filter(|variable| variable["type"] == "query");
    let variables = variables.map(|variable| {
        let arguments = text(&variable["query"]).strip_prefix("label_values(").unwrap().trim_end_matches(')');
        let (metric, label) = arguments.split_once(", ").unwrap();
        format!("{metric}{{{label}!=\"\"}}")
    });
    panels.chain(variables).collect()
}

#[tokio::test]
async fn every_alert_passes_its_unit_test_and_has_a_runbook_entry() {
    let promtool = ensure_tool(Tool::PROMTOOL).await;
    run(command(&promtool).args(["check", "rules"]).arg(path("chart/monitoring/alerts.yaml"))).await;
    run(command(&promtool).args(["test", "rules"]).arg(path("alerts-test.yaml"))).await;

    for alert in alerts() {
        assert_contains(&read("alerts-test.yaml"), &format!("- alertname: {}\n", text(&alert["alert"])));
        assert_contains(&read("../docs/monitoring.md"), &format!("### {}\n", text(&alert["alert"])));
    }
}

#[tokio::test]
async fn cutting_a_worker_fires_its_alert_and_no_other() {
    let env = TestEnv::new().await;
    // The usual tokens last an hour, which is an alert of its own.
    for (name, worker) in [("eu", &env.eu), ("us", &env.us)] {
        env.register_worker(name, &worker.relay.kubeconfig(worker.cluster.admin_token())).await;
    }
    let hub = env.start_hub().await;
    hub.wait_for_collector_passes("eu", 1).await;
    let prometheus = Prometheus::scraping(&hub).await;
    let firing = "ALERTS{alertstate=\"firing\"}";
    prometheus.until_series("yardmaster_cluster_up == 1", |count| count == 2).await;

    env.us.relay.cut();

    prometheus.until_series("ALERTS{alertname=\"YardmasterWorkerDown\"}", |count| count > 0).await;
    let alerts = prometheus.until_series(firing, |count| count == 1).await;
    assert_eq!((text(&alerts[0]["alertname"]), text(&alerts[0]["cluster"])), ("YardmasterWorkerDown", "us"));
    env.us.relay.restore();
    prometheus.until_series(firing, |count| count == 0).await;
}

#[tokio::test]
async fn the_metrics_are_well_formed_and_every_query_names_ones_that_exist() {
    let mut env = TestEnv::new().await;
    env.config["notifications"] = json!({"sinks": {"unused": {"type": "slack", "secretName": "none"}}});
    let hub = env.start_hub().await;
    let prometheus = Prometheus::scraping(&hub).await;
    // Some series appear only once there is something to count.
    env.apply_calendar_with(json!({"pipelines": [{"name": "deploy", "rollback": "undo"}]})).await;
    env.apply_release("checkout", &[("outcome", "Failed")]).await;
    env.apply_release("search", &[("_cluster", "nowhere")]).await;
    Bucket::new(&env).await.register(&env, "Retain").await;
    let ours = |namespace, kind| Objects::yardmaster(env.hub_cluster(), namespace, kind);
    let (backups, schedules) = (ours("", "BackupSchedule"), ours(&env.namespace, "ReleaseSchedule"));
    backups.apply("hub", json!({"spec": {"bucket": "offsite", "backup": {"schedule": "@yearly"}}})).await;
    let template = json!({"spec": {"calendar": "shop"}});
    let spec = json!({"schedule": "@yearly", "startingDeadlineSeconds": 10, "eventTemplate": template});
    schedules.apply("yearly", json!({"spec": spec})).await;
    schedules.until("yearly", "has a slot", |schedule| schedule["status"]["nextScheduleTime"].is_string()).await;
    schedules.merge_status("yearly", json!({"nextScheduleTime": "2020-01-01T00:00:00Z"})).await;
    for alert in ["YardmasterRollbackFailed", "YardmasterReleaseStalled", "YardmasterScheduleMissed"] {
        prometheus.until_series(&format!("ALERTS{{alertname=\"{alert}\"}}"), |count| count == 1).await;
    }

    let (metrics, file) = (hub.metrics().await, env.folder.path().join("metrics"));
    std::fs::write(&file, &metrics).unwrap();
    run(command(ensure_tool(Tool::PROMTOOL).await).args(["check", "metrics"]).stdin(File::open(file).unwrap())).await;

    let names = Regex::new(r"\byardmaster_\w+").unwrap();
    let exposed: BTreeSet<_> = metrics.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    let unknown_in = |query: &str| -> Vec<String> {
        names.find_iter(query).map(|name| name.as_str().to_owned()).filter(|name| !exposed.contains(&**name)).collect()
    };
    let mut unknown: BTreeSet<_> = alerts().iter().flat_map(|alert| unknown_in(text(&alert["expr"]))).collect();
    for query in dashboard_queries() {
        // Data shows that its labels are right too. Only Linux has the process metrics.
        let has_data = unknown_in(&query).is_empty() && (cfg!(target_os = "linux") || !query.contains("process_"));
        prometheus.until_series(&query, |count| count > 0 || !has_data).await;
        unknown.extend(unknown_in(&query));
    }
    assert!(unknown.is_empty(), "the hub has no {unknown:?}");
}

/// What the health check says of an object, given only the globals that Argo CD offers too.
async fn health(object: &Value) -> String {
    fn literal(value: &Value) -> String {
        let table = |entries: Vec<String>| format!("{{{}}}", entries.join(","));
        match value {
            Value::Null => "nil".to_owned(),
            Value::Array(list) => table(list.iter().map(literal).collect()),
            Value::Object(map) => {
                table(map.iter().map(|(key, value)| format!("[{key:?}]={}", literal(value))).collect())
            }
            scalar => scalar.to_string(),
        }
    }
    let script = format!(
        "local globals = {{obj = {}, ipairs = ipairs}}
         local check = assert(loadfile('health.lua', 't', globals))
         if setfenv then setfenv(check, globals) end
         local health = check()
         io.write(health.status, ': ', health.message)",
        literal(object)
    );
    run(command(ensure_tool(Tool::LUA).await).current_dir(path("argocd")).args(["-e", &script])).await
}

#[tokio::test]
async fn argo_cd_sees_the_health_of_a_release_as_it_goes() {
    let env = TestEnv::new().await;
    env.apply_calendar_with(json!({"pipelines": [{"name": "deploy", "approval": "Required"}]})).await;
    env.apply_release("checkout", &[("duration", FOREVER)]).await;
    let is = async |expected: &str, object: Value| assert_contains(&health(&object).await, &format!("{expected}: "));
    is("Progressing", env.releases.get("checkout").await).await;

    let _hub = env.start_hub().await;
    env.until_approval_needed("checkout").await;
    is("Suspended", env.releases.get("checkout").await).await;
    env.approve("checkout").await;
    let run = env.until_running("checkout", "deploy").await;
    is("Progressing", env.releases.get("checkout").await).await;
    env.eu.finish_run(&run).await;
    is("Healthy", env.until_finished("checkout").await).await;
    is("Healthy", env.actions.list().await.remove(0)).await;
    is("Healthy", env.calendars.get("shop").await).await;
    is("Healthy", env.clusters.get("eu").await).await;

    env.releases.apply("search", json!({"spec": {"calendar": "missing"}})).await;
    env.until_waiting("search", "CalendarNotFound").await;
    // A later sync wave may yet bring the calendar.
    is("Progressing", env.releases.get("search").await).await;
    env.us.relay.cut();
    env.until_cluster("us", "Unreachable").await;
    is("Degraded", env.clusters.get("us").await).await;
}

#[tokio::test]
async fn argo_cd_sees_the_health_of_the_rarer_statuses() {
    let ready = |status, reason| json!({"type": "Ready", "status": status, "reason": reason, "message": "why"});
    let with = |conditions: &[Value]| json!({"observedGeneration": 2, "conditions": conditions});
    let (good, duplicate) = (ready("True", "Fine"), json!({"type": "Duplicate", "status": "True", "message": "twin"}));
    let waiting = |reason| json!({"waiting": {"reason": reason}, "conditions": [ready("Unknown", reason)]});
    let finally = |status| {
        with(&[
            ready("True", "Completed"),
            json!({"type": "FinallySucceeded", "status": status, "message": "teardown"}),
        ])
    };
    let cases = [
        ("ReleaseEvent", false, finally("Unknown"), "Progressing: teardown"),
        ("ReleaseEvent", false, finally("False"), "Healthy: teardown"),
        ("ReleaseEvent", false, finally("True"), "Healthy: why"),
        ("ReleaseEvent", false, waiting("WindowClosed"), "Progressing: why"),
        ("ReleaseEvent", false, waiting("HolidaysUnreadable"), "Degraded: why"),
        ("ReleaseEvent", false, waiting("Sealing"), "Progressing: why"),
        ("ReleaseEvent", false, waiting("Deleting"), "Progressing: why"),
        ("ReleaseEvent", false, waiting("RevisionNotFound"), "Degraded: why"),
        ("ReleaseEvent", false, waiting("AdmissionPolicyMissing"), "Degraded: why"),
        ("ReleaseGroup", false, waiting("NoAuthor"), "Degraded: "),
        ("ReleaseEvent", false, json!({"observedGeneration": 1, "conditions": [good]}), "Progressing: waiting for"),
        ("ReleaseEvent", true, with(&[ready("True", "Completed")]), "Healthy: why"),
        ("ReleaseCalendar", true, with(&[ready("True", "Valid")]), "Suspended: spec.paused"),
        ("WorkerCluster", false, with(&[ready("False", "Connecting")]), "Progressing: why"),
        ("WorkerCluster", true, with(&[ready("False", "Unreachable")]), "Degraded: why"),
        ("WorkerCluster", false, with(&[duplicate, good.clone()]), "Healthy: twin"),
        ("ReportSource", false, json!({"conditions": [good]}), "Healthy: why"),
        ("ReportSource", false, with(&[ready("False", "Forbidden")]), "Degraded: why"),
        ("ReleaseAction", false, Value::Null, "Progressing: "),
        ("ReleaseAction", false, json!({"phase": "Refused", "message": "why"}), "Degraded: why"),
        ("ReleaseGroup", false, json!({"phase": "Running", "waiting": {"reason": "Approval"}}), "Suspended: Running"),
        ("PipelineRunReport", false, json!({"phase": "Succeeded"}), "Healthy: Succeeded"),
        ("RunLog", false, json!({"phase": "Collected", "message": "why"}), "Healthy: why"),
        ("RunLog", false, json!({"phase": "Failed", "message": "why"}), "Degraded: why"),
    ];

    // Every kind must also reach argocd-cm.
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(path("argocd"), folder.path().join("checks")).unwrap();
    let base = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}});
    std::fs::write(folder.path().join("base.yaml"), base.to_string()).unwrap();
    std::fs::write(folder.path().join("kustomization.yaml"), "resources: [base.yaml]\ncomponents: [checks]").unwrap();
    let kubectl = Programs::ensure().await.unwrap().kubectl();
    let built = documents(&run(command(kubectl).arg("kustomize").arg(folder.path())).await);
    let settings = &deploy::find(&built, "ConfigMap", "argocd-cm")["data"];

    for (kind, paused, status, expected) in cases {
        let object = json!({"kind": kind, "metadata": {"generation": 2}, "spec": {"paused": paused}, "status": status});
        assert_contains(&health(&object).await, expected);
        assert_eq!(
            settings[format!("resource.customizations.health.yardmaster.dev_{kind}")],
            read("argocd/health.lua")
        );
    }
}
