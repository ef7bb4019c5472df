//! Running the hub's planner on a release before it is created, to catch mistakes early.
//!
//! The caller lacks some of what the hub knows: the workers, policies, holidays, results and other releases, and who
//! counts as a person. Each gets the placeholder that is most favourable to the release, so a release that would run is
//! never refused.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::lookup::suggestion;
use super::templates::TemplateTexts;
use crate::api::{
    PipelineRef, PlacementPolicy, Reason, ReleaseCalendar, ReleaseCalendarSpec, ReleaseEvent, RunAfter, RunPolicy,
    Stage, TemplateKind, TemplateRef, Waiting, WorkerCluster, check_against_inputs, check_inputs,
};
use crate::release::overview::{VisibleDefinition, is_shared, next_run_clusters, without_amend_advice};
use crate::release::preview::{self, Scenario};
use crate::runtime::conditions::{self, READY, whole_seconds};

const PLACEHOLDER: &str = "stand-in";

/// Why the release would not run without an edit, if that is certain.
pub fn why_it_cannot_run(
    release: &ReleaseEvent,
    calendar: &ReleaseCalendar,
    templates: Option<&TemplateTexts>,
) -> Option<Waiting> {
    wrong_inputs(release, &calendar.spec).or_else(|| planned_mistake(release, calendar, templates))
}

/// Whether the calendar has an `approvalPolicy`, which a release without an author cannot meet.
pub fn needs_an_author(calendar: &ReleaseCalendarSpec) -> bool {
    calendar.pipelines.iter().any(|stage| stage.approval_policy.is_some())
        || calendar.environments.iter().any(|environment| environment.approval_policy.is_some())
}

/// The planner checks this too, but only once the rest of the calendar is in order.
fn wrong_inputs(release: &ReleaseEvent, calendar: &ReleaseCalendarSpec) -> Option<Waiting> {
    let inputs = calendar.inputs.as_ref().filter(|inputs| check_inputs(inputs, &calendar.params).is_ok())?;
    let message = check_against_inputs(inputs, &release.params()).err()?;
    Some(Waiting { reason: Reason::InvalidParams.to_string(), message, ..Waiting::default() })
}

fn planned_mistake(
    release: &ReleaseEvent,
    calendar: &ReleaseCalendar,
    templates: Option<&TemplateTexts>,
) -> Option<Waiting> {
    let forecast = preview::forecast(&scenario(release, calendar, templates)).ok()?;
    let (planned, status) = (forecast.releases.values().next()?, forecast.calendars.values().next()?.status.as_ref()?);
    // A broken calendar can be fixed without editing the release, so it is no reason to refuse.
    conditions::find(&status.conditions, READY).filter(|ready| ready.status == "True")?;
    let is_certain = |(stage, wait): &(&str, &Waiting)| {
        use Reason::*;
        [InvalidParams, InvalidRunAfter, NoAuthor, TemplateError, ConditionError].iter().any(|reason| reason.is(wait))
            || NoCluster.is(wait) && has_known_params(release, calendar, stage)
    };
    let (_, wait) = planned.stage_waits().find(is_certain)?;
    let hint = misspelt_param_hint(release, &wait.message).filter(|_| Reason::TemplateError.is(wait));
    let message = format!("{}{}", without_amend_advice(&wait.message), hint.unwrap_or_default());
    Some(Waiting { message, ..wait.clone() })
}

/// Whether the caller knows the stage's params. A shared stage gets those of the group's leader. A predecessor can
/// delay the release into another window, which may have other params.
fn has_known_params(release: &ReleaseEvent, calendar: &ReleaseCalendar, stage: &str) -> bool {
    !is_shared(release, VisibleDefinition::of(release, Some(calendar)), stage)
        && (release.spec.run_after.is_empty() || calendar.spec.hours.iter().all(|hours| hours.params.is_empty()))
}

fn mentions_any(text: &str, names: &[&str]) -> bool {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').any(|word| names.contains(&word))
}

/// The stages that need no other. Only these can be rendered, since the others may read results.
fn root_stages(stages: &[Stage]) -> impl Iterator<Item = &Stage> {
    let is_root = |(position, stage): &(usize, &Stage)| stage.needs.as_ref().map_or(*position == 0, Vec::is_empty);
    stages.iter().enumerate().filter(is_root).map(|(_, stage)| stage)
}

/// A root stage's template and its key, if the template reads only values that the caller knows. An unknown value
/// could decide which params it needs.
fn known_template(
    release: &ReleaseEvent,
    calendar: &ReleaseCalendar,
    stage: &Stage,
    templates: &TemplateTexts,
) -> Option<(String, String)> {
    let (key, text) = templates.of_stage(&stage.name).filter(|_| stage.template_name().is_some())?;
    let reads = |names: &[&str]| mentions_any(text, names);
    let workers =
        next_run_clusters(release, VisibleDefinition::of(release, Some(calendar)), &stage.name, release.execution());
    let environment = stage.environment.as_ref().and_then(|name| calendar.spec.environment(name));
    let knows_the_worker = workers.first().is_some_and(|worker| !worker.starts_with("policy "))
        && environment.is_none_or(|environment| environment.placement.is_none());
    let knows_the_time = release.spec.run_after.is_empty();
    let is_known = has_known_params(release, calendar, &stage.name)
        && !reads(&["_previous"])
        && (knows_the_worker || !reads(&["tekton_id", "_tekton_id", "_replica", "_replicas"]))
        && (knows_the_time || !reads(&["time", "_time"]) && stage.run_policy == RunPolicy::Always);
    is_known.then(|| (key.clone(), text.clone()))
}

/// The name and value of each param that a stage could get, from any source.
fn possible_params<'a>(release: &'a ReleaseEvent, calendar: &'a ReleaseCalendarSpec) -> Vec<(&'a str, &'a str)> {
    let of_windows = calendar.hours.iter().flat_map(|hours| &hours.params);
    let params = release.spec.params.iter().chain(calendar.params.iter().map(|it| &it.param)).chain(of_windows);
    let inputs = calendar.inputs.iter().flatten().map(|it| (&*it.name, it.default.as_deref().unwrap_or_default()));
    let of_environments = calendar.environments.iter().flat_map(|environment| {
        let choices = [("_cluster", &environment.cluster), ("_placement", &environment.placement)];
        choices.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?)))
    });
    params.map(|param| (&*param.name, &*param.value)).chain(inputs).chain(of_environments).collect()
}

fn scenario(release: &ReleaseEvent, calendar: &ReleaseCalendar, templates: Option<&TemplateTexts>) -> Scenario {
    let params = possible_params(release, &calendar.spec);
    let values = |prefix: &str| {
        let values = params.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, value)| *value);
        values.chain([PLACEHOLDER]).filter(|value| !value.is_empty()).collect::<BTreeSet<_>>()
    };
    let beside_the_calendar = |name: &str| ObjectMeta { namespace: calendar.namespace(), ..metadata_named(name) };
    let policy = |name| PlacementPolicy { metadata: beside_the_calendar(name), spec: Default::default() };
    let namespace = |name: String| Namespace { metadata: metadata_named(&name), ..Default::default() };

    // The hub treats a name such as `_clusters` as a typo, unless a template mentions it. So the placeholder template
    // mentions each name that a real one may.
    let has_templates = calendar.spec.template_ref.is_some();
    let may_be_read =
        |name: &&str| templates.map_or(has_templates, |it| it.by_key.values().any(|text| text.contains(name)));
    let mentions: Vec<_> = params.iter().map(|(name, _)| *name).filter(may_be_read).collect();
    let (rendered, known): (Vec<_>, Vec<_>) = root_stages(&calendar.spec.pipelines)
        .filter_map(|stage| Some((&stage.name, known_template(release, calendar, stage, templates?)?)))
        .unzip();
    let data = [(PLACEHOLDER.to_owned(), mentions.join(" "))].into_iter().chain(known).collect();
    let metadata = ObjectMeta { labels: calendar.metadata.labels.clone(), ..beside_the_calendar(&calendar.name_any()) };
    let namespaces = BTreeSet::from_iter(calendar.namespace().into_iter().chain(release.namespace()));
    Scenario {
        start: whole_seconds(Timestamp::now()).0,
        default_cluster: Some(PLACEHOLDER.to_owned()),
        releases: vec![unblocked_release(release)],
        calendars: vec![ReleaseCalendar { metadata, spec: unblocked_spec(release, calendar, &rendered), status: None }],
        config_maps: vec![ConfigMap {
            metadata: beside_the_calendar(PLACEHOLDER),
            data: Some(data),
            ..ConfigMap::default()
        }],
        workers: values("_cluster").into_iter().map(|name| WorkerCluster::new(name, Default::default())).collect(),
        policies: values("_placement").into_iter().map(policy).collect(),
        namespaces: namespaces.into_iter().map(namespace).collect(),
        ..Scenario::default()
    }
}

/// The calendar without its pause, freezes, holidays and windows. Only the `rendered` stages keep their templates.
fn unblocked_spec(release: &ReleaseEvent, calendar: &ReleaseCalendar, rendered: &[&String]) -> ReleaseCalendarSpec {
    let mut spec = calendar.spec.clone();
    (spec.paused, spec.history, spec.notify, spec.freezes, spec.holidays) = Default::default();
    spec.environments.iter_mut().for_each(|environment| environment.window = None);
    spec.template_ref =
        Some(TemplateRef { kind: TemplateKind::ConfigMap, name: PLACEHOLDER.to_owned(), namespace: None });
    // No rollback runs in a preview, so these only make the calendar use the placeholder template.
    let has_environments = !spec.environments.is_empty();
    let can_be_undone =
        |stage: &&mut Stage| stage.verify.is_none() && (!has_environments || stage.environment.is_some());
    for stage in spec.pipelines.iter_mut().filter(can_be_undone) {
        (stage.rollback, stage.rollback_ref) = (Some(PLACEHOLDER.to_owned()), None);
    }
    for stage in spec.pipelines.iter_mut().chain(&mut spec.finally) {
        if let Some(verify) = &mut stage.verify {
            // A preview takes every sample, and one says as much as many.
            (verify.duration, verify.interval) = ("1s".to_owned(), None);
        } else if !rendered.contains(&&stage.name) {
            stage.pipeline_ref = Some(PipelineRef::named(PLACEHOLDER));
        }
        // A stage that is skipped can have no mistake. `id` is the object's name, which may be generated.
        let knows_the_params = has_known_params(release, calendar, &stage.name);
        if stage.when.as_ref().is_some_and(|when| !knows_the_params || mentions_any(when, &["results", "id"])) {
            stage.when = Some("false".to_owned());
        }
    }
    spec
}

fn unblocked_release(release: &ReleaseEvent) -> ReleaseEvent {
    let mut release = release.clone();
    let generated = release.metadata.generate_name.as_ref().map(|prefix| format!("{prefix}xxxxx"));
    release.metadata.name = release.metadata.name.take().or(generated);
    let spec = &mut release.spec;
    spec.paused = false;
    // Predecessors elsewhere have their own stages, which this calendar says nothing about.
    spec.run_after.retain(RunAfter::is_in_own_calendar);
    spec.run_after.iter_mut().for_each(|entry| entry.optional = true);
    // The hub's config says who is a person. Only a ServiceAccount is sure not to be one.
    let names = spec.requested_by.iter_mut().chain(&mut spec.authors);
    names.filter(|name| !name.starts_with("system:serviceaccount:")).for_each(|name| *name = PLACEHOLDER.to_owned());
    release
}

/// The end of a message about a missing param, if the release has one of nearly that name.
fn misspelt_param_hint(release: &ReleaseEvent, message: &str) -> Option<String> {
    let (missing, _) = message.split_once("param `")?.1.split_once("` is missing")?;
    let given = release.spec.params.iter().find(|param| !suggestion(&param.name, [missing]).is_empty())?;
    Some(format!("; did you mean {missing} for {}?", given.name))
}

fn metadata_named(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NEEDS_VERSION: &str = "{{ .version }}";

    /// The reason for refusing the release, or an empty string. `value` is what the first stage's template prints, if
    /// the user may read it.
    fn refusal_reason(value: Option<&str>, calendar: Value, release: Value) -> String {
        let merged = |mut spec: Value, more: Value| {
            json_patch::merge(&mut spec, &more);
            json!({"metadata": {"name": "shop", "namespace": "team"}, "spec": spec})
        };
        let stages = json!([{"name": "build"}, {"name": "deploy", "rollback": "undo"}]);
        let calendar = merged(json!({"templateRef": {"name": "shop"}, "pipelines": stages}), calendar);
        let release = merged(json!({"calendar": "shop", "requestedBy": "ann"}), release);
        let templates = value.map(|value| {
            let head = "apiVersion: tekton.dev/v1\nkind: PipelineRun";
            let data = json!({"build": format!("{head}\nspec:\n  x: \"{value}\"\n"), "deploy": "{{ ._clusters }}"});
            TemplateTexts { version: None, by_key: serde_json::from_value(data).unwrap() }
        });
        let (release, calendar) = (serde_json::from_value(release).unwrap(), serde_json::from_value(calendar).unwrap());
        let wait = why_it_cannot_run(&release, &calendar, templates.as_ref()).unwrap_or_default();
        assert!(!wait.message.contains("release amend"), "{wait:?}");
        wait.reason
    }

    fn month_of_checks() -> Value {
        let check = json!({"name": "errors", "provider": "prod", "max": 1, "query": "errors{image={{ .image }}}"});
        json!({"name": "check", "verify": {"duration": "720h", "interval": "1s", "checks": [check]}})
    }

    #[test]
    fn a_check_needs_no_template_and_hides_no_mistake_after_it() {
        let calendar = json!({"pipelines": [{"name": "build"}, month_of_checks(), {"name": "deploy"}]});
        assert_eq!(refusal_reason(Some("1"), calendar.clone(), json!({})), "");
        assert_eq!(refusal_reason(Some("1"), calendar, param("_cluster_deploy", "")), "NoCluster");
    }

    fn param(name: &str, value: &str) -> Value {
        json!({"params": [{"name": name, "value": value}]})
    }

    #[test]
    fn a_missing_param_is_found_whatever_else_would_block_the_release() {
        let cases = [
            (json!({}), json!({})),
            (json!({"paused": true, "weekdays": [{"from": 1, "to": 1}], "hours": [{"from": 3, "to": 4}]}), json!({})),
            (json!({}), json!({"paused": true, "time": "2099-01-01T00:00:00Z"})),
            (json!({}), json!({"runAfter": [{"name": "cart"}], "group": "monday"})),
            (param("_placement", "nearest"), json!({})),
            (json!({}), param("_cluster", "eu")),
            (json!({"pipelines": [{"name": "build", "approval": "Required"}]}), json!({})),
            (json!({"pipelines": [{"name": "build"}, month_of_checks()]}), json!({})),
            (json!({"pipelines": [{"name": "deploy"}, {"name": "build", "needs": []}]}), param("_clusters", "eu")),
        ];
        for (calendar, release) in cases {
            let found = refusal_reason(Some(NEEDS_VERSION), calendar.clone(), release.clone());
            assert_eq!(found, "TemplateError", "{calendar} {release}");
        }
    }

    #[test]
    fn a_release_is_not_refused_for_what_only_the_hub_can_know() {
        let window =
            json!({"hours": [{"from": 0, "to": 12}, {"from": 12, "to": 24, "params": param("a", "1")["params"]}]});
        let (shared, after) =
            (json!([{"name": "build", "runPolicy": "LeaderOnly"}]), json!({"runAfter": [{"name": "a"}]}));
        let cases = [
            (Some(NEEDS_VERSION), json!({}), param("version", "1")),
            (None, json!({}), json!({})),
            (None, json!({}), param("_clustr", "eu")),
            (Some("1"), json!({}), param("_clusters", "eu")),
            (Some("{{ ._previous.version }}"), json!({}), json!({})),
            (Some("{{ if ne .tekton_id `eu` }}{{ .version }}{{ end }}"), json!({}), json!({})),
            (Some("{{ if eq ._replicas `1` }}{{ .version }}{{ end }}"), param("_placement", "all"), json!({})),
            (Some(NEEDS_VERSION), json!({"pipelines": shared}), json!({"group": "monday"})),
            (Some(NEEDS_VERSION), window, after.clone()),
            (Some("{{ if .time }}{{ .version }}{{ end }}"), json!({}), after),
            (Some("{{ .version"), json!({}), json!({})),
            (None, json!({"timeZone": "Europe/Bonn"}), json!({})),
        ];
        for (value, calendar, release) in cases {
            assert_eq!(refusal_reason(value, calendar.clone(), release.clone()), "", "{value:?} {calendar} {release}");
        }
    }

    /// The reason for refusing a release of a shared calendar that has a graph, conditions and environments.
    fn refusal_by_golden(edit: Value, params: &[(&str, &str)], run_after: Value) -> String {
        let holidays = json!([{"configMap": "company", "key": "holidays.ics"}]);
        let window = json!({"weekdays": [{"from": "mon", "to": "thu"}], "holidays": holidays});
        let deploy = json!({"name": "deploy"});
        let mut spec = json!({
            "templateRef": {"name": "golden"},
            "holidays": holidays,
            "inputs": [
                {"name": "version", "required": true, "pattern": "^[0-9.]+$"},
                {"name": "migrate", "type": "boolean", "default": "false"},
                {"name": "replicas", "type": "integer"},
                {"name": "_cluster_check"},
            ],
            "environments": [
                {"name": "staging", "cluster": "staging-eu"},
                {"name": "production", "placement": "regions", "approval": "Required", "window": window},
            ],
            "pipelines": [
                {"name": "unit", "needs": ["build"]},
                {"name": "build", "needs": [], "pipelineRef": {"resolver": "git"}},
                {"name": "scan", "needs": ["build"], "when": "results.build.changed == 'true'"},
                {"name": "preview", "needs": ["unit", "scan"], "environment": "staging"},
                {"name": "migrate", "environment": "production", "when": "params.migrate && params.replicas > 1"},
                {"name": "deploy", "environment": "production", "pipelineRef": deploy, "rollbackRef": deploy},
                {"name": "check", "environment": "production"},
            ],
            "finally": [{"name": "teardown"}],
        });
        json_patch::merge(&mut spec, &edit);
        let metadata = json!({"name": "golden", "namespace": "platform", "labels": {"yardmaster.dev/shared": "true"}});
        let calendar = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let params = Value::from_iter(params.iter().map(|(name, value)| json!({"name": name, "value": value})));
        let spec =
            json!({"calendar": "platform/golden", "requestedBy": "ann", "params": params, "runAfter": run_after});
        let release = json!({"metadata": {"name": "cart", "namespace": "team"}, "spec": spec});
        let unit = "apiVersion: tekton.dev/v1\nkind: PipelineRun\nspec: {x: {{ .image }}}";
        let templates = TemplateTexts { version: None, by_key: [("unit".to_owned(), unit.to_owned())].into() };
        let wait = why_it_cannot_run(&serde_json::from_value(release).unwrap(), &calendar, Some(&templates));
        assert!(wait.as_ref().is_none_or(|wait| !wait.message.contains("amend")), "{wait:?}");
        wait.unwrap_or_default().reason
    }

    #[test]
    fn the_check_reaches_the_last_stage_of_a_shared_calendar_with_a_graph_and_environments() {
        let (version, elsewhere) = (("version", "1.2"), json!([{"name": "a", "namespace": "pay", "pipeline": "x"}]));
        let cases: [(_, &[_], _, _); _] = [
            (json!({}), &[version], json!([]), ""),
            (json!({}), &[version, ("migrate", "true"), ("replicas", "2")], elsewhere.clone(), ""),
            (json!({}), &[version, ("_cluster_check", "")], elsewhere, "NoCluster"),
            (json!({}), &[version, ("migrate", "true")], json!([]), "ConditionError"),
            (json!({}), &[], json!([]), "InvalidParams"),
            (json!({}), &[("version", "latest")], json!([]), "InvalidParams"),
            (json!({}), &[version, ("image", "mine")], json!([]), "InvalidParams"),
            (json!({"timeZone": "Europe/Bonn"}), &[], json!([]), "InvalidParams"),
            (json!({"inputs": [{"name": "a", "required": true, "pattern": "("}]}), &[], json!([]), ""),
        ];
        for (edit, params, run_after, expected) in cases {
            assert_eq!(refusal_by_golden(edit.clone(), params, run_after), expected, "{edit} {params:?}");
        }
    }

    #[test]
    fn with_environments_a_release_may_not_choose_its_worker() {
        let stages = json!([{"name": "a", "environment": "staging"}, {"name": "b", "environment": "production"}]);
        let without_inputs = json!({"inputs": null, "pipelines": stages});
        assert_eq!(refusal_by_golden(without_inputs.clone(), &[("any", "1")], json!([])), "");
        assert_eq!(refusal_by_golden(without_inputs, &[("_cluster_a", "mine")], json!([])), "InvalidParams");
    }

    #[test]
    fn the_other_mistakes_are_found_without_the_templates() {
        let locked = json!({"params": [{"name": "region", "value": "eu", "locked": true}]});
        let policy =
            json!({"pipelines": [{"name": "build"}, {"name": "b", "approval": "Required", "approvalPolicy": {}}]});
        let robot = "system:serviceaccount:team:ci";
        let cases = [
            (locked, param("region", "us"), "InvalidParams"),
            (json!({}), param("_cluster_deploy", ""), "NoCluster"),
            (json!({}), json!({"runAfter": [{"name": "cart", "pipeline": "biuld"}]}), "InvalidRunAfter"),
            (policy.clone(), json!({"requestedBy": robot, "authors": ["ann"]}), ""),
            (policy.clone(), json!({"requestedBy": "system:admin"}), ""),
            (policy, json!({"requestedBy": robot}), "NoAuthor"),
            (json!({}), param("_placement_depoly", "all"), "InvalidParams"),
        ];
        for (calendar, release, expected) in cases {
            assert_eq!(refusal_reason(None, calendar.clone(), release.clone()), expected, "{calendar} {release}");
        }
    }
}
