//! What the hub relies on Tekton for. These run on the simulator, or on real clusters: see `docs/reliability.md`.
//!
//! So each template says twice what its run does: in a step, and in the simulator's annotations.

use serde_json::{Value, json};

use crate::support::given::GivenWorker;
use crate::support::*;

/// A run of one task, whose step is `script`.
fn run(script: &str, annotations: &[(&str, &str)]) -> Value {
    let annotations = annotations.iter().map(|(key, value)| (format!("sandbox.yardmaster.dev/{key}"), *value));
    let step = json!({"name": "main", "image": "busybox", "command": ["sh", "-c", script]});
    json!({
        "apiVersion": "tekton.dev/v1",
        "kind": "PipelineRun",
        "metadata": {"annotations": annotations.collect::<Value>()},
        "spec": {"pipelineSpec": {"tasks": [{"name": "main", "taskSpec": {"steps": [step]}}]}},
    })
}

fn passing() -> Value {
    run("true", &[])
}

fn endless() -> Value {
    run("sleep 3000", &[("duration", FOREVER)])
}

/// Publishes `results`, which may be of all three types.
fn publishing(results: &Value) -> Value {
    let (mut script, mut declared, mut passed_on) = (Vec::new(), Vec::new(), Vec::new());
    for (name, value) in results.as_object().unwrap() {
        let (kind, written, all) = match value {
            Value::String(text) => ("string", text.clone(), ""),
            Value::Array(_) => ("array", value.to_string(), "[*]"),
            _ => ("object", value.to_string(), "[*]"),
        };
        let keys =
            value.as_object().map(|map| Value::from_iter(map.keys().map(|key| (key, json!({"type": "string"})))));
        script.push(format!("printf %s '{written}' > $(results.{name}.path)"));
        declared.push(json!({"name": name, "type": kind, "properties": keys}));
        passed_on.push(json!({"name": name, "type": kind, "value": format!("$(tasks.main.results.{name}{all})")}));
    }
    let mut run = run(&script.join("; "), &[("results", &results.to_string())]);
    run["spec"]["pipelineSpec"]["tasks"][0]["taskSpec"]["results"] = declared.into();
    run["spec"]["pipelineSpec"]["results"] = passed_on.into();
    run
}

/// Starts a hub, with the calendar `shop` and these templates.
async fn story_with(mut calendar: Value, templates: &[(&str, Value)]) -> (Story, Hub, [GivenWorker; 2]) {
    let (story, workers) = Story::on_given_workers().await;
    let data = templates.iter().cloned().map(|(name, mut run)| {
        run["metadata"]["labels"] = json!({"stage": name});
        // Spaces keep JSON's braces from reading as a template's.
        (name, serde_json::to_string_pretty(&run).unwrap())
    });
    story.templates.apply("stages", json!({"data": data.collect::<Value>()})).await;
    calendar["templateRef"] = json!({"name": "stages"});
    story.calendars.apply("shop", json!({"spec": calendar})).await;
    let hub = story.spawn_hub().await;
    for worker in &workers {
        story.until_cluster(&worker.name, "Connected").await;
    }
    (story, hub, workers)
}

/// Each record as `stage@worker status reason`, with the workers as `a` and `b`.
fn outcomes(release: &Value) -> Vec<String> {
    let line = |run: &Value| {
        let [stage, worker, status, reason] = ["pipeline", "cluster", "status", "reason"].map(|key| text(&run[key]));
        format!("{stage}@{} {status} {reason}", worker.split('-').next().unwrap())
    };
    records(release).iter().map(line).collect()
}

async fn leave(workers: [GivenWorker; 2]) {
    futures::future::join_all(workers.map(GivenWorker::leave)).await;
}

#[tokio::test]
async fn results_of_each_type_reach_the_release_the_report_and_the_next_worker() {
    let results = json!({"image": "app:1", "zones": ["x", "y"], "chart": {"name": "shop"}});
    let mut deploy = passing();
    deploy["spec"]["params"] = params(&[("image", "{{ .image }}"), ("chart", "{{ .chart.name }}")]);
    let calendar = json!({"pipelines": [{"name": "build"}, {"name": "deploy"}]});
    let (story, _hub, [a, b]) = story_with(calendar, &[("build", publishing(&results)), ("deploy", deploy)]).await;

    story.release("cart", &[("_cluster_deploy", &b.name)]).await;

    let release = story.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["build@a Completed Succeeded", "deploy@b Completed Succeeded"]);
    assert_eq!(records(&release)[0]["results"], results);
    assert_eq!(run_params(&b.runs.list().await[0]), json!({"image": "app:1", "chart": "shop"}));
    story.reports.until_list("have the results", |all| all.iter().any(|it| it["status"]["results"] == results)).await;
    assert_eq!(a.until_tasks_have_ended().await, ["build Succeeded"]);
    leave([a, b]).await;
}

#[tokio::test]
async fn a_failed_step_fails_the_release_and_is_rolled_back() {
    let calendar = json!({"pipelines": [{"name": "deploy", "rollback": "undo"}, {"name": "verify"}]});
    let templates = [("deploy", run("exit 1", &[("outcome", "Failed")])), ("undo", passing()), ("verify", passing())];
    let (story, _hub, [a, b]) = story_with(calendar, &templates).await;

    story.release("cart", &[]).await;

    let release = story.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["deploy@a Rollback Failed", "undo@a Completed Succeeded"]);
    assert_eq!(records(&release)[0]["message"], "Tasks Completed: 1 (Failed: 1, Cancelled 0), Skipped: 0");
    assert_eq!(condition(&release, "RolledBack")["status"], "True");
    // Older versions of Tekton do not say that it was a step.
    assert_eq!(a.until_tasks_have_ended().await.join(", ").replace("Step", ""), "deploy Failed, undo Succeeded");
    leave([a, b]).await;
}

#[tokio::test]
async fn a_cancel_stops_the_run_and_its_task() {
    let calendar = json!({"pipelines": [{"name": "deploy"}]});
    let (story, _hub, [a, b]) = story_with(calendar, &[("deploy", endless())]).await;
    story.release("cart", &[]).await;
    story.until_running("cart", "deploy").await;

    story.act("Cancel", "cart", json!({})).await.unwrap();

    assert_eq!(outcomes(&story.until_finished("cart").await), ["deploy@a Cancelled Cancelled"]);
    assert_eq!(a.until_tasks_have_ended().await, ["deploy TaskRunCancelled"]);
    leave([a, b]).await;
}

#[tokio::test]
async fn a_refused_run_fails_with_the_workers_words_and_rolls_nothing_back() {
    let mut ambiguous = passing();
    ambiguous["spec"]["pipelineRef"] = json!({"name": "other"});
    let calendar = json!({"pipelines": [{"name": "deploy", "rollback": "undo"}]});
    let (story, _hub, [a, b]) = story_with(calendar, &[("deploy", ambiguous), ("undo", passing())]).await;

    story.release("cart", &[]).await;

    let release = story.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["deploy@a Failed RunRefused"]);
    assert_contains(text(&records(&release)[0]["message"]), "expected exactly one, got both");
    assert!(a.runs.list().await.is_empty());
    leave([a, b]).await;
}

#[tokio::test]
async fn a_webhook_outage_delays_a_start_and_a_cancel_and_fails_neither() {
    let calendar = json!({"pipelines": [{"name": "deploy"}]});
    let (story, _hub, [a, b]) = story_with(calendar, &[("deploy", endless())]).await;
    story.release("early", &[]).await;
    story.until_running("early", "deploy").await;

    a.break_admission().await;
    story.act("Cancel", "early", json!({})).await.unwrap();
    story.release("late", &[]).await;
    let says_why = |it: &Value| text(&it["status"]["waiting"]["message"]).contains("failed calling webhook");
    for name in ["early", "late"] {
        story.releases.until(name, "names the webhook", says_why).await;
    }
    a.mend_admission().await;

    assert_eq!(outcomes(&story.until_finished("early").await), ["deploy@a Cancelled Cancelled"]);
    story.until_running("late", "deploy").await;
    story.act("Cancel", "late", json!({})).await.unwrap();
    assert_eq!(a.until_tasks_have_ended().await, ["deploy TaskRunCancelled"; 2]);
    leave([a, b]).await;
}

#[tokio::test]
async fn a_run_whose_pod_finds_no_node_moves_to_another_worker() {
    // Tekton words the two causes differently. Only the first worker is asked for the impossible.
    let on_a =
        |yes: &str, no: &str| format!("{{{{ if hasPrefix `a-` .tekton_id }}}}{yes}{{{{ else }}}}{no}{{{{ end }}}}");
    let (duration, cpus, system) = (on_a(FOREVER, "0s"), on_a("100000", "0"), on_a("none", "linux"));
    let mut large = run("true", &[("duration", &duration), ("unschedulable", &on_a("true", "false"))]);
    large["spec"]["taskRunSpecs"] =
        json!([{"pipelineTaskName": "main", "computeResources": {"requests": {"cpu": cpus}}}]);
    let mut choosy = run("true", &[("duration", &duration), ("unschedulable", &on_a("selector", "false"))]);
    choosy["spec"]["taskRunTemplate"] = json!({"podTemplate": {"nodeSelector": {"kubernetes.io/os": system}}});
    let calendar = json!({"pipelines": [{"name": "large"}, {"name": "choosy"}]});
    let (story, _hub, [a, b]) = story_with(calendar, &[("large", large), ("choosy", choosy)]).await;
    let placement = json!([{"cluster": a.name, "preferences": {"priority": 1}}, {"cluster": b.name}]);
    let policy = json!({"placement": placement, "autoMigration": {"when": {"podUnschedulableFor": "1s"}}});
    story.policies().apply("pool", json!({"spec": policy})).await;

    story.release("cart", &[("_placement", "pool")]).await;

    let expected = ["large", "choosy"]
        .map(|stage| [format!("{stage}@a Cancelled Unschedulable"), format!("{stage}@b Completed Succeeded")]);
    assert_eq!(outcomes(&story.until_finished("cart").await), expected.concat());
    assert_eq!(a.until_tasks_have_ended().await, ["choosy TaskRunCancelled", "large TaskRunCancelled"]);
    leave([a, b]).await;
}

#[tokio::test]
async fn a_v1beta1_template_keeps_its_own_fields_and_gives_its_results() {
    let results = json!({"image": "app:1"});
    let mut old = publishing(&results);
    (old["apiVersion"], old["spec"]["timeout"]) = (json!("tekton.dev/v1beta1"), json!("7m"));
    let (story, _hub, [a, b]) = story_with(json!({"pipelines": [{"name": "build"}]}), &[("build", old)]).await;

    story.release("cart", &[]).await;

    let release = story.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["build@a Completed Succeeded"]);
    assert_eq!(records(&release)[0]["results"], results);
    // The simulator has no conversion webhook, so it accepts the field and drops it.
    let limit = if a.is_real { "7m0s" } else { "1h0m0s" };
    assert_eq!(a.runs.list().await[0]["spec"]["timeouts"]["pipeline"], limit);
    leave([a, b]).await;
}
