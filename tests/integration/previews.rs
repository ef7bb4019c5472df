//! `yardmaster plan`.

use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::cli::CliOutput;
use crate::support::deploy::documents;
use crate::support::*;

const SHOP: &str = r#"apiVersion: yardmaster.dev/v1alpha1
kind: ReleaseCalendar
metadata: {name: shop}
spec:
  templateRef: {name: stages}
  timeZone: Europe/Berlin
  weekdays: [{from: 1, to: 4}]
  hours: [{from: 9, to: 17}]
  skipDays: ["2027-05-10"]
  params: [{name: _cluster, value: eu}]
  pipelines:
    - {name: build, pipelineRef: {name: build}}
    - {name: deploy, soakBefore: 2h, approval: Required}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: stages}
data:
  deploy: |
    apiVersion: tekton.dev/v1
    kind: PipelineRun
    spec: {params: [{name: image, value: "{{ .image }}"}, {name: version, value: {{ .version }}}]}
---
apiVersion: yardmaster.dev/v1alpha1
kind: ReleaseEvent
metadata: {generateName: cart-}
spec:
  calendar: shop
  time: "2027-05-06T13:30:00Z"
  params:
    - {name: version, value: "1.10"}
"#;

const USUAL_ARGUMENTS: &str = "--at 2027-05-06T12:00:00Z --duration 10m --result build.image=v1";

async fn plan(contents: impl AsRef<[u8]>, arguments: &str) -> CliOutput {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("shop.yaml"), contents).unwrap();
    let mut command = yardmaster();
    command.current_dir(folder.path()).env("KUBECONFIG", "/nonexistent");
    CliOutput::of(command.args(["plan", "-f", "shop.yaml"]).args(arguments.split_whitespace())).await
}

#[tokio::test]
async fn manifests_give_the_same_plan_however_they_are_saved() {
    let lines =
        ["build Thu 2027-05-06 15:30:00 CEST eu", "deploy Tue 2027-05-11 09:00:00 CEST eu", "it needs approval"];
    let expected = plan(SHOP, USUAL_ARGUMENTS).await.assert_exit(0, &lines).stdout;
    let list = json!({"apiVersion": "v1", "kind": "List", "items": documents(SHOP)});
    let utf16 = format!("\u{feff}{SHOP}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants: [Vec<u8>; _] = [
        format!("\u{feff}{SHOP}").into(),
        SHOP.replace('\n', "\r\n").into(),
        utf16,
        format!("# The shop.\n---\n{}---\n# The end.\n", SHOP.replace("\nspec:", " # a remark\nspec:")).into(),
        SHOP.replace("\"2027-05-10\"", "2027-05-10").replace("\"2027-05-06T13:30:00Z\"", "2027-05-06T13:30:00Z").into(),
        format!("{SHOP}---\napiVersion: apps/v1\nkind: Deployment\n").into(),
        serde_saphyr::to_string(&list).unwrap().into(),
        list.to_string().into(),
        serde_json::to_string_pretty(&list).unwrap().replace("\n  ", "\n\t").into(),
    ];
    for variant in variants {
        assert_eq!(
            plan(&variant, USUAL_ARGUMENTS).await.assert_exit(0, &[]).stdout,
            expected,
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
    let runs = documents(&plan(SHOP, &format!("{USUAL_ARGUMENTS} --render")).await.assert_exit(0, &[]).stdout);
    assert_eq!((runs.len(), run_params(&runs[1])), (2, json!({"image": "v1", "version": "1.10"})));
}

#[tokio::test]
async fn a_mistake_is_named_with_its_file_line_and_field() {
    let cases = [
        ("\"1.10\"", "1.10", "shop.yaml:31: ReleaseEvent cart-: spec.params[0].value: YAML reads this as a number"),
        ("\"1.10\"", "no", "as true or false"),
        (
            "timeZone",
            "timezone",
            "shop.yaml:6: ReleaseCalendar shop: spec.timezone: there is no such field; did you mean timeZone?",
        ),
        ("Europe/Berlin", "Europe/Bonn", "shop.yaml:6: ReleaseCalendar shop: spec.timeZone:"),
        ("to: 4", "to: 7", "shop.yaml:7: ReleaseCalendar shop: spec.weekdays[0]: weekdays go from 0"),
        (
            "2027-05-10",
            "10.5.2027",
            r#"shop.yaml:9: ReleaseCalendar shop: spec.skipDays[0]: "10.5.2027" is not a date"#,
        ),
        (
            "Required",
            "required",
            "shop.yaml:13: ReleaseCalendar shop: spec.pipelines[1].approval: \"required\" is not one of",
        ),
        ("2h", "2 hours", "shop.yaml:13: ReleaseCalendar shop: spec.pipelines[1].soakBefore:"),
        ("  calendar: shop\n", "", "shop.yaml:27: ReleaseEvent cart-: spec.calendar: it is required"),
        ("calendar: shop", "calendar: shpo", "shop.yaml:28: ReleaseEvent cart-: spec.calendar:"),
        ("{{ .image }}", "{{ .image", "shop.yaml:19: ConfigMap stages: data.deploy:"),
        ("{{ .image }}", "{{ .imgae }}", "shop.yaml:19: ConfigMap stages: data.deploy: for release cart-1:"),
        ("kind: ReleaseEvent", "kind: ReleaseEvnet", "did you mean ReleaseEvent?"),
        (
            "kind: ConfigMap",
            "kind: Configmap",
            "shop.yaml:16: Configmap stages: kind: there is no such kind; did you mean",
        ),
        ("kind: ReleaseEvent", "kind: Release", "did you mean ReleaseEvent?"),
        ("kind: ReleaseCalendar", "kind: Calendar", "did you mean ReleaseCalendar?"),
        (
            "pipelines:",
            "stages:",
            "shop.yaml:11: ReleaseCalendar shop: spec.stages: there is no such field; did you mean pipelines?",
        ),
        (
            "to: 17",
            "to: '17:60'",
            "shop.yaml:8: ReleaseCalendar shop: spec.hours[0].to: \"17:60\" is not a time of day",
        ),
        ("from: 9", "from: 24", "shop.yaml:8: ReleaseCalendar shop: spec.hours[0].from: 24 is not a time of day"),
        ("{name: version, value: \"", "{name: _cluster_depoly, value: \"", "did you mean _cluster_deploy?"),
        (
            "value: eu}",
            "value: eu}, {name: _cluster_biuld, value: us}",
            "shop.yaml:10: ReleaseCalendar shop: spec.params",
        ),
        ("value: eu}", "value: eu}, {name: _placement_biuld, value: us}", "did you mean _placement_build?"),
        ("approval: Required", "approvalPolicy: {count: 2}", "approvalPolicy is for gated stages"),
        ("Required", "Required, approvalPolicy: {count: 0}", "approvalPolicy.count: it must be from 1 to 16, not 0"),
        ("hours: [{", "hours: {[", "shop.yaml:8:"),
        ("\"1.10\"", "123e456", "put it in quotes"),
        ("yardmaster.dev", "yardmaster.io", "shop.yaml:1: ReleaseCalendar shop: apiVersion: it must be"),
        ("{name: shop}", "{name: shop, namespce: a}", "metadata.namespce: there is no such field; did you mean"),
        ("{name: shop}", "{name: shop, namespace: Shop_X}", "metadata.namespace: use up to"),
        ("{name: shop}", "{name: shop, labels: {a: x y}}", "metadata.labels.a: a label's value may have"),
        ("  deploy: |", "  de ploy: |", "data.de ploy: this cannot be a key"),
        ("name: shop}", "name: \"\\e[2J\"}", "metadata.name: give it a name"),
    ];
    for (right, wrong, message) in cases {
        let output = plan(SHOP.replace(right, wrong), USUAL_ARGUMENTS).await;
        // The release exists only in the file.
        assert!(!output.assert_exit(1, &[message]).stderr.contains("release amend"), "{wrong}");
    }
    plan(SHOP, "").await.assert_exit(1, &["pass --result"]);
    plan("BEGIN:VCALENDAR\nEND:VCALENDAR\n", "").await.assert_exit(1, &["give it in a ConfigMap"]);
    plan("", "").await.assert_exit(1, &["none of Yardmaster's objects"]);
    plan(SHOP, "--duration biuld=1m").await.assert_exit(1, &["did you mean build?"]);
    let problem =
        plan(SHOP.replace("to: 4", "to: 7"), "-o json").await.assert_exit(1, &[]).json()["problems"][0].take();
    assert_eq!((&problem["line"], &problem["field"]), (&json!(7), &json!("spec.weekdays[0]")));
    let freeze = "---\napiVersion: yardmaster.dev/v1alpha1\nkind: ReleaseFreeze\nmetadata: {name: stop}\nspec: {}\n";
    plan(format!("{SHOP}{freeze}"), USUAL_ARGUMENTS).await.assert_exit(0, &["It goes no further"]);
}

#[tokio::test]
async fn a_gate_with_a_policy_is_passed_unless_the_release_names_no_person() {
    let shop = SHOP.replace("Required", "Required, approvalPolicy: {count: 3, timeout: 1h}");
    let with = |fields: &str| shop.replace("  calendar: shop\n", &format!("  calendar: shop\n  {fields}\n"));
    let passed = ["deploy Tue 2027-05-11 09:00:00 CEST eu", "it needs 3 approvals"];
    plan(&shop, USUAL_ARGUMENTS).await.assert_exit(0, &passed).assert_exit(0, &["one is assumed for: cart-1"]);
    let robot = "requestedBy: system:serviceaccount:default:ci";
    let output = plan(with(&format!("{robot}\n  authors: [ann]")), USUAL_ARGUMENTS).await.assert_exit(0, &passed);
    assert!(!output.stderr.contains("approvalPolicy"), "{output:?}");
    plan(with(robot), USUAL_ARGUMENTS).await.assert_exit(1, &["ReleaseEvent cart-: spec.authors:"]);
}

#[tokio::test]
async fn the_samples_and_a_schedule_are_planned() {
    let workers = ["build-eu", "staging-eu", "prod-eu"].map(|name| {
        let metadata =
            json!({"name": name, "labels": {"yardmaster.dev/cluster": name, "tier": name.split('-').next()}});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
    });
    let template = json!({"spec": {"calendar": "shop", "params": params(&[("version", "1")])}});
    let spec = json!({"schedule": "0 3 * * *", "eventTemplate": template});
    let nightly = json!({"apiVersion": "yardmaster.dev/v1alpha1", "kind": "ReleaseSchedule", "metadata": {"name": "nightly"}, "spec": spec});
    let arguments = format!("-f {}/config/samples --at 2027-05-06T12:00:00Z", env!("CARGO_MANIFEST_DIR"));
    let lines = [
        "build Thu 2027-05-06 12:00:00 UTC build-eu",
        "outside-production chose build-eu",
        "deploy Fri 2027-05-07 03:00:00 UTC prod-eu",
    ];
    plan(json!([workers, nightly]).to_string(), &arguments).await.assert_exit(0, &lines);
    let first = format!("-f {0}/config/first {0}/config/samples/pipeline.yaml --render", env!("CARGO_MANIFEST_DIR"));
    plan("", &first).await.assert_exit(0, &["<build.image>"]);
}

/// All of the sample `merge-to-production` that a preview needs, as one file.
fn golden() -> String {
    let read = |name| {
        std::fs::read_to_string(format!("{}/config/merge-to-production/{name}.yaml", env!("CARGO_MANIFEST_DIR")))
    };
    ["calendar", "holidays", "teams", "workers", "releases", "pipelines"].map(|name| read(name).unwrap()).join("---\n")
}

/// The afternoon before Ascension Day, which is a Thursday.
const BEFORE_A_HOLIDAY: &str = "--at 2027-05-05T14:00:00Z --duration 5m --duration scan=12m";

#[tokio::test]
async fn a_graph_shows_parallel_skipped_and_finally_stages_and_superseded_candidates() {
    let lines = [
        "production migrate,deploy 2 Newest Mon to Thu, 09:30 to 16:00 (6 h 30 min), Europe/Berlin, except for holidays",
        "unit build Wed 2027-05-05 16:05:00 CEST 16:10:00 build-eu",
        "scan build Wed 2027-05-05 16:05:00 CEST 16:17:00 build-eu",
        "preview staging unit,scan Wed 2027-05-05 16:17:00 CEST 16:22:00 staging-eu",
        "migrate production preview skipped its `when` is false: params.migrate",
        "migrate production preview Mon 2027-05-10 09:30:00 CEST",
        "production needs 2 approvals",
        "teardown (finally) Mon 2027-05-10 09:40:00 CEST",
    ];
    plan(golden(), BEFORE_A_HOLIDAY).await.assert_exit(0, &lines);

    let json = plan(golden(), &format!("{BEFORE_A_HOLIDAY} -o json")).await.assert_exit(0, &[]).json();
    let outcome = |release: &Value| json!([release["name"], release["phase"], release["supersededBy"]]);
    assert_eq!(
        Value::from_iter(items(&json["releases"]).iter().map(outcome)),
        json!([
            ["payments-2.0.0", "Completed", null],
            ["checkout-1.4.0", "Superseded", "checkout-1.4.1"],
            ["checkout-1.4.1", "Completed", null],
        ])
    );
    let preview = &json["releases"][0]["stages"][3];
    assert_eq!((&preview["environment"], &preview["needs"]), (&json!("staging"), &json!(["unit", "scan"])));
    assert_eq!(json["calendars"][0]["environments"][1]["approvals"], 2);
}

#[tokio::test]
async fn a_mistake_in_a_shared_calendar_or_beside_it_is_named_with_its_line() {
    let cases = [
        (
            "timeouts:",
            "timeuots:",
            "shop.yaml:20: ReleaseCalendar golden: spec.runDefaults.timeuots: it is not a field",
        ),
        (
            "{name: teardown, ",
            "{name: teardown, run: {workspace: []}, ",
            "shop.yaml:45: ReleaseCalendar golden: spec.finally[0].run.workspace:",
        ),
        ("needs: [unit, scan]", "needs: [unit, scna]", "did you mean scan?"),
        ("needs: [unit, scan]", "dependsOn: [unit, scan]", "did you mean needs?"),
        ("configMap: company", "configMap: firm", "Is its file among those given?"),
        (
            "configMap: company",
            "configMap: firm",
            "shop.yaml:30: ReleaseCalendar golden: spec.environments[1].window.holidays[0]",
        ),
        ("VALUE=DATE:20270506", "VALUE=DATE:soon", "ConfigMap company: data.holidays.ics:"),
        ("yardmaster.dev/shared", "shared", "yardmaster.dev/shared"),
        ("value: 2.0.0", "value: v2", "ReleaseEvent payments-2.0.0: spec.params:"),
    ];
    for (right, wrong, message) in cases {
        plan(golden().replace(right, wrong), BEFORE_A_HOLIDAY).await.assert_exit(1, &[message]);
    }
}

#[tokio::test]
async fn a_release_waits_for_one_in_another_namespace_only_if_that_namespace_allows_it() {
    let after = "releaseName: checkout\n  runAfter: [{name: payments, namespace: payments}]";
    let dependent = golden().replace("releaseName: checkout", after);
    plan(&dependent, BEFORE_A_HOLIDAY).await.assert_exit(0, &["payments/payments-2.0.0"]);
    let refused = dependent.replace("allow-run-after: shop", "allow-run-after: search");
    plan(refused, BEFORE_A_HOLIDAY).await.assert_exit(1, &["spec.runAfter:", "yardmaster.dev/allow-run-after"]);
}

#[tokio::test]
async fn hours_are_spelled_out_even_without_a_release() {
    let calendar = SHOP.rsplit_once("---").unwrap().0;
    let lines = ["Calendar default/shop is open Mon to Thu, 09:00 to 04:00 the next day (19 hours)", "are valid"];
    for hours in ["from: 9, to: 4", "from: 09, to: 04", "from: 09:00, to: 4:00", "from: '9', to: 4.0"] {
        plan(calendar.replace("from: 9, to: 17", hours), "").await.assert_exit(0, &lines);
    }
}

#[tokio::test]
async fn a_condition_on_a_result_that_was_not_given_is_pointed_out() {
    let with = |when: &str| golden().replace("when: params.migrate", &format!("when: {when:?}"));
    let (compares, note) = (with("results.build.image == 'a'"), "pass --result build.image=VALUE");
    plan(with("has(results.build.image)"), "").await.assert_exit(0, &["the `when` of stage migrate", note]);
    plan(&compares, "").await.assert_exit(1, &["spec.pipelines[4].when:", "pass --result"]);
    for (value, state) in [("a", "Completed"), ("b", "Skipped")] {
        let json = plan(&compares, &format!("--result build.image={value} -o json")).await.assert_exit(0, &[]).json();
        assert_eq!((&json["releases"][0]["stages"][4]["state"], &json["notes"]), (&json!(state), &json!([])));
    }
    let by_name =
        compares.replace("resolver: git", "name: build").replace("        params:\n          - {name: url", "#");
    let by_name = by_name.replace("- {name: revision", "#").replace("- {name: pathInRepo", "#");
    plan(by_name, "").await.assert_exit(0, &["skipped", note]);
}

#[tokio::test]
async fn a_mistyped_worker_or_policy_is_pointed_out_at_its_environment() {
    let mistakes = [
        ("cluster: staging-eu", "cluster: stagign-eu", "spec.environments[0].cluster:"),
        ("placement: regions", "placement: region", "spec.environments[1].placement:"),
    ];
    for (right, wrong, field) in mistakes {
        let files = golden().replace(right, wrong);
        plan(files, "").await.assert_exit(1, &[field]);
    }
}

#[tokio::test]
async fn stages_side_by_side_each_get_their_own_approvals_and_wake_up_times() {
    let stages = "    - {name: slow, needs: [build], soakBefore: 50m, pipelineRef: {name: a}}
    - {name: quick, needs: [build], soakBefore: 20m, pipelineRef: {name: a}}
    - {name: two, needs: [build], approval: Required, approvalPolicy: {count: 2}, pipelineRef: {name: a}}
    - {name: three, needs: [build], approval: Required, approvalPolicy: {count: 3}, pipelineRef: {name: a}}
    - {name: deploy, needs: [slow, quick, two, three]}";
    let lines = [
        "slow build Thu 2027-05-06 16:30:00",
        "quick build Thu 2027-05-06 16:00:00",
        "two build Thu 2027-05-06 15:40:00 CEST 15:50:00 eu it needs 2 approvals",
        "three build Thu 2027-05-06 15:40:00 CEST 15:50:00 eu it needs 3 approvals",
        "deploy slow,quick,two,three Thu 2027-05-06 16:40:00",
    ];
    let shop = SHOP.replace("    - {name: deploy, soakBefore: 2h, approval: Required}", stages);
    plan(shop, USUAL_ARGUMENTS).await.assert_exit(0, &lines);
}

#[tokio::test]
async fn the_hub_starts_each_stage_when_and_where_the_plan_said() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    let stages = json!([
        {"name": "ticket", "runPolicy": "LeaderOnly"},
        {"name": "build", "timeOffset": "3s"},
        {"name": "deploy", "soakBefore": "4s"},
    ]);
    let calendar = json!({"pipelines": stages, "batchWindow": "2s", "params": params(&[("_cluster_deploy", "us")])});
    env.apply_calendar_with(calendar).await;
    let now = Timestamp::now().as_second();
    let due = |seconds| Timestamp::from_second(now + seconds).unwrap();
    env.apply_release_with("cart", &[], json!({"time": due(6), "group": "monday"})).await;
    env.apply_release_with("search", &[], json!({"time": due(6), "group": "monday", "runAfter": [{"name": "cart"}]}))
        .await;
    let mut objects = Vec::new();
    objects.push(env.templates.get("stages").await);
    for kind in [&env.calendars, &env.releases, &env.clusters] {
        objects.extend(kind.list().await);
    }
    let planned = plan(json!(objects).to_string(), &format!("--default-cluster eu --at {} -o json", due(0)))
        .await
        .assert_exit(0, &[])
        .json();

    assert_eq!(items(&planned["releases"]).len(), 2);
    for planned in items(&planned["releases"]) {
        let release = env.until_phase(text(&planned["name"]), "Completed").await;
        assert_eq!((items(&planned["runs"]).len(), records(&release).len()), (3, 3));
        let time = |value: &Value| text(value).parse::<Timestamp>().unwrap();
        // Real runs and requests take time, so a real stage may be late, but never early.
        for (planned, record) in items(&planned["runs"]).iter().zip(records(&release)) {
            assert_eq!((&planned["stage"], &planned["cluster"]), (&record["pipeline"], &record["cluster"]));
            assert!(time(&planned["start"]) <= time(&record["startTime"]), "{planned} is later than {record}");
        }
    }
    let starts = |release: usize| {
        Value::from_iter(items(&planned["releases"][release]["runs"]).iter().map(|run| run["start"].clone()))
    };
    assert_eq!((starts(0), starts(1)), (json!([due(6), due(9), due(13)]), json!([due(6), due(13), due(17)])));
}

const CHECKED: &str = r#"apiVersion: yardmaster.dev/v1alpha1
kind: ReleaseCalendar
metadata: {name: shop}
spec:
  params: [{name: _placement, value: all}]
  pipelines:
    - {name: deploy, pipelineRef: {name: deploy}}
    - name: check
      verify:
        duration: 30m
        interval: 10m
        checks:
          - {name: errors, provider: prod, max: 0.01, query: 'errors{version="{{ .version }}"}'}
    - {name: announce, pipelineRef: {name: announce}}
---
apiVersion: yardmaster.dev/v1alpha1
kind: PlacementPolicy
metadata: {name: all}
spec:
  schedulingMode: Duplicate
  rollout:
    verify:
      duration: 5m
      checks:
        - {name: up, provider: prod, min: 1, query: 'up{cluster=~"{{ ._clusters }}"}'}
---
apiVersion: yardmaster.dev/v1alpha1
kind: ReleaseEvent
metadata: {name: cart}
spec:
  calendar: shop
  params: [{name: version, value: "1"}]
"#;

#[tokio::test]
async fn checks_take_their_time_and_a_query_that_does_not_render_is_a_problem_at_its_line() {
    let arguments = "--at 2027-05-06T12:00:00Z --default-cluster eu";
    let lines = [
        "after each wave, the hub checks up (min 1)",
        "check Thu 2027-05-06 12:05:01 UTC the hub checks errors (max 0.01), which is taken to pass",
        "announce Thu 2027-05-06 12:35:01 UTC eu",
    ];
    plan(CHECKED, arguments).await.assert_exit(0, &lines);

    let in_the_policy = "shop.yaml:25: PlacementPolicy all: spec.rollout.verify.checks[0].query";
    let mistakes = [
        (".version }}", ".verison }}", "shop.yaml:13: ReleaseCalendar shop: spec.pipelines[1].verify.checks[0].query"),
        ("._clusters }}", ".region }}", in_the_policy),
        ("._clusters }}", "._clusters }", in_the_policy),
        (
            "  calendar: shop",
            "  calendar: shop\n  imported: {environments: [prod]}",
            "spec.imported: the hub would refuse",
        ),
    ];
    for (right, wrong, expected) in mistakes {
        plan(CHECKED.replace(right, wrong), arguments).await.assert_exit(1, &[expected, "1 problem"]);
    }
}
