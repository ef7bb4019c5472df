//! What the hub relies on Tekton for. These tests run on the simulator, or on real clusters: see `docs/reliability.md`.
//!
//! Each template states twice what its run does: in a step for Tekton, and in annotations for the simulator.

use serde_json::{Value, json};

use crate::support::board::Board;
use crate::support::kueue::KueueWebhook;
use crate::support::tekton_workers::{PipelineTask, TektonWorker, pipeline_run};
use crate::support::*;

/// A run of one task, whose step is `script`.
fn one_step_run(script: &str, annotations: &[(&str, &str)]) -> Value {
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
    one_step_run("true", &[])
}

fn endless() -> Value {
    one_step_run("sleep 3000", &[("duration", FOREVER)])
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
    let mut run = one_step_run(&script.join("; "), &[("results", &results.to_string())]);
    run["spec"]["pipelineSpec"]["tasks"][0]["taskSpec"]["results"] = declared.into();
    run["spec"]["pipelineSpec"]["results"] = passed_on.into();
    run
}

/// Starts a hub, with the calendar `shop` and these templates.
async fn hub_with_templates(calendar: Value, templates: &[(&str, Value)]) -> (TestEnv, Hub, [TektonWorker; 2]) {
    start_hub_with_templates(TestEnv::with_tekton_workers().await, calendar, templates).await
}

async fn start_hub_with_templates(
    (env, workers): (TestEnv, [TektonWorker; 2]),
    mut calendar: Value,
    templates: &[(&str, Value)],
) -> (TestEnv, Hub, [TektonWorker; 2]) {
    let data = templates.iter().cloned().map(|(name, mut run)| {
        run["metadata"]["labels"] = json!({"stage": name});
        // Spaces keep JSON's braces from reading as a template's.
        (name, serde_json::to_string_pretty(&run).unwrap())
    });
    env.templates.apply("stages", json!({"data": data.collect::<Value>()})).await;
    calendar["templateRef"] = json!({"name": "stages"});
    env.calendars.apply("shop", json!({"spec": calendar})).await;
    let hub = env.spawn_hub().await;
    for worker in &workers {
        env.until_cluster(&worker.name, "Connected").await;
    }
    (env, hub, workers)
}

/// Each record as `stage@worker status reason`, with the workers as `a` and `b`.
fn outcomes(release: &Value) -> Vec<String> {
    let line = |run: &Value| {
        let [stage, worker, status, reason] = ["pipeline", "cluster", "status", "reason"].map(|key| text(&run[key]));
        format!("{stage}@{} {status} {reason}", worker.split('-').next().unwrap())
    };
    records(release).iter().map(line).collect()
}

async fn clean_up(workers: [TektonWorker; 2]) {
    futures::future::join_all(workers.map(TektonWorker::clean_up)).await;
}

#[tokio::test]
async fn results_of_each_type_reach_the_release_the_report_and_the_next_worker() {
    let results = json!({"image": "app:1", "zones": ["x", "y"], "chart": {"name": "shop"}});
    let mut deploy = passing();
    deploy["spec"]["params"] = params(&[("image", "{{ .image }}"), ("chart", "{{ .chart.name }}")]);
    let calendar = json!({"pipelines": [{"name": "build"}, {"name": "deploy"}]});
    let (env, _hub, [a, b]) =
        hub_with_templates(calendar, &[("build", publishing(&results)), ("deploy", deploy)]).await;

    env.apply_release("cart", &[("_cluster_deploy", &b.name)]).await;

    let release = env.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["build@a Completed Succeeded", "deploy@b Completed Succeeded"]);
    assert_eq!(records(&release)[0]["results"], results);
    assert_eq!(run_params(&b.runs.list().await[0]), json!({"image": "app:1", "chart": "shop"}));
    env.reports.until_list("have the results", |all| all.iter().any(|it| it["status"]["results"] == results)).await;
    assert_eq!(a.until_tasks_have_ended().await, ["build Succeeded"]);
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_failed_step_fails_the_release_and_is_rolled_back() {
    let calendar = json!({"pipelines": [{"name": "deploy", "rollback": "undo"}, {"name": "verify"}]});
    let templates =
        [("deploy", one_step_run("exit 1", &[("outcome", "Failed")])), ("undo", passing()), ("verify", passing())];
    let (env, _hub, [a, b]) = hub_with_templates(calendar, &templates).await;

    env.apply_release("cart", &[]).await;

    let release = env.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["deploy@a Rollback Failed", "undo@a Completed Succeeded"]);
    assert_eq!(records(&release)[0]["message"], "task main: step main exited with code 1 (Error)");
    assert_eq!(condition(&release, "RolledBack")["status"], "True");
    // Older versions of Tekton do not say that it was a step.
    assert_eq!(a.until_tasks_have_ended().await.join(", ").replace("Step", ""), "deploy Failed, undo Succeeded");
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_cancel_stops_the_run_and_its_task() {
    let calendar = json!({"pipelines": [{"name": "deploy"}]});
    let (env, _hub, [a, b]) = hub_with_templates(calendar, &[("deploy", endless())]).await;
    env.apply_release("cart", &[]).await;
    env.until_running("cart", "deploy").await;

    env.take_action("Cancel", "cart", json!({})).await.unwrap();

    assert_eq!(outcomes(&env.until_finished("cart").await), ["deploy@a Cancelled Cancelled"]);
    assert_eq!(a.until_tasks_have_ended().await, ["deploy TaskRunCancelled"]);
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_refused_run_fails_with_the_workers_words_and_rolls_nothing_back() {
    let mut ambiguous = passing();
    ambiguous["spec"]["pipelineRef"] = json!({"name": "other"});
    let calendar = json!({"pipelines": [{"name": "deploy", "rollback": "undo"}]});
    let (env, _hub, [a, b]) = hub_with_templates(calendar, &[("deploy", ambiguous), ("undo", passing())]).await;

    env.apply_release("cart", &[]).await;

    let release = env.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["deploy@a Failed RunRefused"]);
    assert_contains(text(&records(&release)[0]["message"]), "expected exactly one, got both");
    assert!(a.runs.list().await.is_empty());
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_webhook_outage_delays_a_start_and_a_cancel_and_fails_neither() {
    let calendar = json!({"pipelines": [{"name": "deploy"}]});
    let (env, _hub, [a, b]) = hub_with_templates(calendar, &[("deploy", endless())]).await;
    env.apply_release("early", &[]).await;
    env.until_running("early", "deploy").await;

    a.break_admission().await;
    env.take_action("Cancel", "early", json!({})).await.unwrap();
    env.apply_release("late", &[]).await;
    let says_why = |it: &Value| text(&it["status"]["waiting"]["message"]).contains("failed calling webhook");
    for name in ["early", "late"] {
        env.releases.until(name, "names the webhook", says_why).await;
    }
    a.restore_admission().await;

    assert_eq!(outcomes(&env.until_finished("early").await), ["deploy@a Cancelled Cancelled"]);
    env.until_running("late", "deploy").await;
    env.take_action("Cancel", "late", json!({})).await.unwrap();
    assert_eq!(a.until_tasks_have_ended().await, ["deploy TaskRunCancelled"; 2]);
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_run_whose_pod_finds_no_node_moves_to_another_worker() {
    // Tekton words the two causes differently. Only the first worker is asked for the impossible.
    let on_a =
        |yes: &str, no: &str| format!("{{{{ if hasPrefix `a-` .tekton_id }}}}{yes}{{{{ else }}}}{no}{{{{ end }}}}");
    let (duration, cpus, system) = (on_a(FOREVER, "0s"), on_a("100000", "0"), on_a("none", "linux"));
    let mut large = one_step_run("true", &[("duration", &duration), ("unschedulable", &on_a("true", "false"))]);
    large["spec"]["taskRunSpecs"] =
        json!([{"pipelineTaskName": "main", "computeResources": {"requests": {"cpu": cpus}}}]);
    let mut choosy = one_step_run("true", &[("duration", &duration), ("unschedulable", &on_a("selector", "false"))]);
    choosy["spec"]["taskRunTemplate"] = json!({"podTemplate": {"nodeSelector": {"kubernetes.io/os": system}}});
    let calendar = json!({"pipelines": [{"name": "large"}, {"name": "choosy"}]});
    let (env, _hub, [a, b]) = hub_with_templates(calendar, &[("large", large), ("choosy", choosy)]).await;
    let placement = json!([{"cluster": a.name, "preferences": {"priority": 1}}, {"cluster": b.name}]);
    let policy = json!({"placement": placement, "autoMigration": {"when": {"podUnschedulableFor": "1s"}}});
    env.policies().apply("pool", json!({"spec": policy})).await;

    env.apply_release("cart", &[("_placement", "pool")]).await;

    let expected = ["large", "choosy"]
        .map(|stage| [format!("{stage}@a Cancelled Unschedulable"), format!("{stage}@b Completed Succeeded")]);
    assert_eq!(outcomes(&env.until_finished("cart").await), expected.concat());
    assert_eq!(a.until_tasks_have_ended().await, ["choosy TaskRunCancelled", "large TaskRunCancelled"]);
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_v1beta1_template_keeps_its_own_fields_and_gives_its_results() {
    let results = json!({"image": "app:1"});
    let mut old = publishing(&results);
    (old["apiVersion"], old["spec"]["timeout"]) = (json!("tekton.dev/v1beta1"), json!("7m"));
    let (env, _hub, [a, b]) = hub_with_templates(json!({"pipelines": [{"name": "build"}]}), &[("build", old)]).await;

    env.apply_release("cart", &[]).await;

    let release = env.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["build@a Completed Succeeded"]);
    assert_eq!(records(&release)[0]["results"], results);
    // The simulator has no conversion webhook, so it accepts the field and drops it.
    let limit = if a.is_real { "7m0s" } else { "1h0m0s" };
    assert_eq!(a.runs.list().await[0]["spec"]["timeouts"]["pipeline"], limit);
    clean_up([a, b]).await;
}

fn deploy_with_a_rollback() -> Value {
    json!({"pipelines": [{"name": "deploy", "rollback": "undo"}]})
}

fn message(release: &Value) -> &str {
    text(&records(release)[0]["message"])
}

#[tokio::test]
async fn a_rollback_waits_for_all_that_a_failed_run_left_going() {
    let child = PipelineTask::child_run("child", &[PipelineTask::endless("inner")]);
    let notify = PipelineTask::by_reference("notify").after("deploy");
    let deploy = pipeline_run(&[PipelineTask::endless("deploy"), PipelineTask::custom("gate"), child, notify], &[]);
    let (env, _hub, [a, b]) =
        hub_with_templates(deploy_with_a_rollback(), &[("deploy", deploy), ("undo", passing())]).await;
    a.define_task("notify").await;
    env.apply_release("cart", &[]).await;
    a.until_tasks(&["deploy Running", "inner Running"]).await;

    a.delete_task("notify").await;

    let only_the_gate = |it: &Value| text(&it["status"]["waiting"]["message"]).contains("have yet to end: gate.");
    let release = env.releases.until("cart", "waits for the custom task", only_the_gate).await;
    a.until_tasks(&["deploy TaskRunCancelled", "inner TaskRunCancelled"]).await;
    assert_eq!(outcomes(&release), ["deploy@a Running "]);
    assert_eq!(a.custom_runs.list().await[0]["spec"]["status"], "RunCancelled");
    a.end_custom_runs().await;
    let release = env.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["deploy@a Rollback CouldntGetTask", "undo@a Completed Succeeded"]);
    clean_up([a, b]).await;
}

#[tokio::test]
async fn tasks_are_found_without_the_label_of_their_runs_uid_or_even_of_its_name() {
    let disguised = PipelineTask::endless("disguised").labelled(json!({"tekton.dev/pipelineRun": "other"}));
    let deploy = pipeline_run(
        &[PipelineTask::endless("old"), disguised, PipelineTask::by_reference("notify").after("old")],
        &[],
    );
    let (env, _hub, [a, b]) =
        hub_with_templates(json!({"pipelines": [{"name": "deploy"}]}), &[("deploy", deploy)]).await;
    a.define_task("notify").await;
    env.apply_release("cart", &[]).await;
    a.until_tasks(&["disguised Running", "old Running"]).await;
    a.remove_uid_labels().await;

    a.delete_task("notify").await;

    assert_eq!(outcomes(&env.until_finished("cart").await), ["deploy@a Failed CouldntGetTask"]);
    assert!(a.tasks.list().await.iter().all(|task| condition(task, "Succeeded")["reason"] == "TaskRunCancelled"));
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_cancel_runs_finally_unless_it_is_forced_or_the_run_never_started() {
    let template = pipeline_run(&[PipelineTask::endless("{{ .id }}")], &[PipelineTask::passing("{{ .id }}-unlock")]);
    let (env, _hub, [a, b]) =
        hub_with_templates(json!({"pipelines": [{"name": "deploy"}]}), &[("deploy", template)]).await;
    for name in ["gentle", "forced"] {
        env.apply_release(name, &[]).await;
    }
    a.until_tasks(&["forced Running", "gentle Running"]).await;
    a.refuse_starts().await;
    env.apply_release("unstarted", &[]).await;
    env.until_waiting("unstarted", "WorkerError").await;

    for command in ["gentle", "forced --force", "unstarted"] {
        env.cli(&format!("release cancel {command}")).await.assert_exit(0, &[]);
    }

    for (name, reason) in [("gentle", "Cancelled"), ("forced", "Cancelled"), ("unstarted", "Withdrawn")] {
        assert_eq!(outcomes(&env.until_finished(name).await), [format!("deploy@a Cancelled {reason}")]);
    }
    a.until_tasks(&["forced TaskRunCancelled", "gentle TaskRunCancelled", "gentle-unlock Succeeded"]).await;
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_cancel_runs_finally_even_where_tekton_cannot_cancel_a_child_run() {
    let child = PipelineTask::child_run("child", &[PipelineTask::endless("inner")]);
    let deploy = pipeline_run(&[child], &[PipelineTask::passing("unlock")]);
    let (env, _hub, [a, b]) =
        hub_with_templates(deploy_with_a_rollback(), &[("deploy", deploy), ("undo", passing())]).await;
    env.apply_release("cart", &[]).await;
    a.until_tasks(&["inner Running"]).await;

    env.take_action("Cancel", "cart", json!({})).await.unwrap();

    assert_eq!(outcomes(&env.until_finished("cart").await), ["deploy@a Cancelled Cancelled"]);
    a.until_tasks(&["inner TaskRunCancelled", "unlock Succeeded"]).await;
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_failure_names_its_task_step_exit_code_and_reason_everywhere() {
    let deploy = pipeline_run(&[PipelineTask::failing("deploy", "push", 3), PipelineTask::out_of_memory("scan")], &[]);
    // The hub has no such sink, so the notification stays in the status.
    let calendar = json!({"pipelines": [{"name": "deploy"}], "notify": [{"sink": "chat"}]});
    let (env, _hub, [a, b]) = hub_with_templates(calendar, &[("deploy", deploy)]).await;

    env.apply_release("cart", &[]).await;

    let release = env.until_finished("cart").await;
    let causes = [
        "task deploy: step push exited with code 3 (Error)",
        "task scan: step main exited with code 137 (OOMKilled: out of memory)",
    ];
    let board = Board::serve(&env).await;
    let page = async || board.get(&format!("releases/{}/cart", env.namespace)).await.body;
    for cause in causes {
        assert_contains(message(&release), cause);
        assert_contains(text(&release["status"]["notifications"][0]["message"]), cause);
        env.reports
            .until_list("name it", |all| all.iter().any(|it| text(&it["status"]["message"]).contains(cause)))
            .await;
        until("the board names it", page, |page| page.contains(cause)).await;
    }
    env.cli("release describe cart").await.assert_exit(0, &causes);
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_task_that_cannot_start_needs_attention_after_a_minute_with_its_cause() {
    let cases = [
        ("node", PipelineTask::without_node("big"), "task big cannot start: its pod finds no node"),
        ("image", PipelineTask::without_image("odd"), "task odd cannot start: its image cannot be pulled"),
        ("quota", PipelineTask::over_quota("late"), "task late cannot start: a quota has no room"),
    ];
    let templates: Vec<_> =
        cases.iter().map(|(name, task, _)| (*name, pipeline_run(std::slice::from_ref(task), &[]))).collect();
    let calendar = |stage: &str| json!({"pipelines": [{"name": stage}], "templateRef": {"name": "stages"}});
    let (env, _hub, [a, b]) =
        start_hub_with_templates(TestEnv::with_exclusive_tekton_workers().await, calendar("node"), &templates).await;
    a.keep_pulling_images().await;
    b.forbid_pods().await;

    for (name, ..) in &cases {
        env.calendars.apply(name, json!({"spec": calendar(name)})).await;
        let worker = if *name == "quota" { &b.name } else { &a.name };
        env.releases.apply(name, json!({"spec": {"calendar": name, "params": params(&[("_cluster", worker)])}})).await;
    }

    for (name, _, cause) in cases {
        assert_contains(&env.until_waiting(name, "TaskStuck").await, cause);
        env.cli(&format!("release describe {name}")).await.assert_exit(0, &["Stuck", cause]);
        env.take_action("Cancel", name, json!({})).await.unwrap();
    }
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_run_that_tekton_cannot_time_out_is_stopped_failed_and_rolled_back() {
    let mut deploy = endless();
    deploy["spec"]["timeouts"] = json!({"pipeline": "3s"});
    let (env, _hub, [a, b]) =
        hub_with_templates(deploy_with_a_rollback(), &[("deploy", deploy), ("undo", passing())]).await;
    a.refuse_tektons_cancels().await;

    env.apply_release("cart", &[]).await;

    let release = env.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["deploy@a Rollback PipelineRunTimeout", "undo@a Completed Succeeded"]);
    assert_eq!(a.until_tasks_have_ended().await, ["deploy TaskRunCancelled", "undo Succeeded"]);
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_value_that_tekton_would_expand_blocks_only_a_stage_that_uses_it() {
    const NOTE: &str = "use $(tasks.build.results.digest)";
    // Neither Tekton nor the simulator may see the text before it is a result.
    let mut build = publishing(&json!({"note": "use @(tasks.build.results.digest)"}));
    let script = &mut build["spec"]["pipelineSpec"]["tasks"][0]["taskSpec"]["steps"][0]["command"][2];
    *script = json!(text(script).replace("' > ", "' | tr @ '$' > "));
    build["metadata"]["annotations"]["sandbox.yardmaster.dev/results"] = json!(json!({"note": NOTE}).to_string());
    let stage = |name| json!({"name": name, "pipelineRef": {"name": name}});
    let calendar = json!({"pipelines": [{"name": "build"}, stage("ignores"), stage("uses")]});
    let (env, _hub, [a, b]) = hub_with_templates(calendar, &[("build", build)]).await;
    for (name, declared) in [("ignores", json!([])), ("uses", json!([{"name": "note", "default": "none"}]))] {
        let spec = json!({"params": declared, "tasks": passing()["spec"]["pipelineSpec"]["tasks"]});
        a.objects("tekton.dev/v1", &env.namespace, "Pipeline").apply(name, json!({"spec": spec})).await;
    }

    env.apply_release("result", &[("unused", "$(params.token)")]).await;
    env.apply_release("param", &[("note", "at $(date)")]).await;

    let wait = env.until_waiting("result", "InvalidParams").await;
    assert_contains(&wait, "result note of stage build holds $(tasks.build.results.digest)");
    assert_contains(&wait, "release amend result");
    assert_eq!(records(&env.releases.get("result").await).len(), 2);
    assert_contains(&env.until_waiting("param", "InvalidParams").await, "param note holds $(date)");
    assert_eq!(records(&env.releases.get("param").await).len(), 0);
    env.amend("result", &[("note", "plain")]).await;
    env.until_phase("result", "Completed").await;
    clean_up([a, b]).await;
}

#[tokio::test]
async fn a_param_that_a_later_template_would_hand_to_tekton_is_caught_before_the_first_stage() {
    let printing = |value| {
        let mut run = passing();
        run["spec"]["params"] = params(&[("note", value)]);
        run
    };
    let calendar = json!({"pipelines": [{"name": "build"}, {"name": "deploy"}]});
    let templates = [("build", printing("{{ b64enc .safe }}")), ("deploy", printing("{{ .note }}"))];
    let (env, _hub, [a, b]) = hub_with_templates(calendar, &templates).await;

    env.apply_release("bad", &[("safe", "x"), ("note", "$(context.pipelineRun.name)")]).await;
    env.apply_release("good", &[("safe", "$(context.pipelineRun.name)"), ("note", "x")]).await;

    assert_contains(&env.until_waiting("bad", "TemplateError").await, "template deploy: param note holds $(context.");
    env.until_phase("good", "Completed").await;
    assert_eq!(a.runs.list().await.len(), 2);
    clean_up([a, b]).await;
}

#[tokio::test]
async fn no_run_starts_that_kueue_would_take_charge_of() {
    let (env, _hub, [a, b]) =
        hub_with_templates(json!({"pipelines": [{"name": "deploy"}]}), &[("deploy", passing())]).await;
    let webhooks = a.objects("admissionregistration.k8s.io/v1", "", "MutatingWebhookConfiguration");
    let kueue = KueueWebhook::install(webhooks, &a.runs, &env.namespace).await;

    env.apply_release("cart", &[]).await;

    assert_contains(&env.until_waiting("cart", "ManagedByKueue").await, "objectSelector");
    assert!(a.tasks.list().await.is_empty());
    kueue.exclude_the_hubs_runs().await;
    let release = env.until_finished("cart").await;
    assert_eq!(outcomes(&release), ["deploy@a Cancelled Replaced", "deploy@a Completed Succeeded"]);
    kueue.remove().await;
    clean_up([a, b]).await;
}

/// Kueue's API is seen by every hub, so this has a cluster of its own.
#[tokio::test]
async fn on_a_worker_that_serves_kueues_api_such_a_run_is_not_even_created() {
    let (env, worker) = (TestEnv::new().await, shared_clusters().await.dedicated_worker("kueue").await);
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let names = json!({"kind": "Workload", "plural": "workloads"});
    let definition = json!({
        "metadata": {"annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}},
        "spec": {"group": "kueue.x-k8s.io", "scope": "Namespaced", "names": names, "versions": [version]},
    });
    let cluster_scoped = |version, kind| Objects::new(&worker, version, "", kind);
    cluster_scoped("apiextensions.k8s.io/v1", "CustomResourceDefinition")
        .apply("workloads.kueue.x-k8s.io", definition)
        .await;
    cluster_scoped("v1", "Namespace").apply(&env.namespace, json!({})).await;
    let runs = Objects::new(&worker, "tekton.dev/v1", &env.namespace, "PipelineRun");
    let webhooks = cluster_scoped("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
    let _kueue = KueueWebhook::install(webhooks, &runs, &env.namespace).await;
    env.register_worker("queued", &worker.kubeconfig()).await;
    env.apply_calendar(&["deploy"]).await;
    let _hub = env.start_hub().await;

    env.apply_release("cart", &[("_cluster", "queued")]).await;

    env.until_waiting("cart", "ManagedByKueue").await;
    assert!(runs.list().await.is_empty());
}

#[tokio::test]
async fn a_cancel_that_is_refused_after_an_edit_of_tektons_defaults_still_stops_the_tasks_and_is_counted() {
    let (calendar, alone) =
        (json!({"pipelines": [{"name": "deploy"}]}), TestEnv::with_exclusive_tekton_workers().await);
    let (env, hub, [a, b]) = start_hub_with_templates(alone, calendar, &[("deploy", endless())]).await;
    env.apply_release_with("first", &[], json!({"releaseName": "cart"})).await;
    a.until_tasks(&["main Running"]).await;
    a.edit_default_pod_template().await;

    env.take_action("Cancel", "first", json!({})).await.unwrap();

    let release = env.until_finished("first").await;
    assert_eq!(outcomes(&release), ["deploy@a Cancelled CancelRefused"]);
    assert_contains(message(&release), "default-pod-template");
    assert!(a.tasks.list().await.is_empty());
    let refusals = format!(r#"cluster_refused_cancels_total{{cluster="{}"}}"#, a.name);
    hub.until_metric(&refusals, |count| count > 0.0).await;

    // Tekton's webhook keeps the deleted run from going away, but that must not block the next release.
    env.releases.delete("first").await;
    env.releases.until_gone("first").await;
    env.apply_release_with("second", &[], json!({"releaseName": "cart"})).await;
    a.until_tasks(&["main Running"]).await;
    env.take_action("Cancel", "second", json!({})).await.unwrap();
    env.until_finished("second").await;
    // By itself, the hub tries again only after ten minutes.
    a.undo_faults().await;
    let touch = json!({"metadata": {"annotations": {"touched": "yes"}}});
    let name = text(&records(&release)[0]["name"]);
    until("the default is back", async || a.runs.try_merge(name, touch.clone()).await, Result::is_ok).await.unwrap();
    clean_up([a, b]).await;
}
