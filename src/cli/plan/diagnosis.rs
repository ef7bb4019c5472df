//! Tracing each broken calendar and stuck release of a forecast to a line in the manifests.

use std::collections::BTreeSet;

use super::documents::Document;
use super::problem::Problem;
use super::scenario::Origins;
use crate::api::{HolidayFile, Reason, ReleaseCalendar, ReleaseEvent, Waiting, labels};
use crate::operations::lookup::likely_meant;
use crate::release::overview::without_amend_advice;
use crate::release::preview::Forecast;
use crate::release::{CalendarRef, calendar_of};
use crate::runtime::conditions::{self, READY};
use crate::runtime::object::{Key, Object};

/// Ends a message about something that may exist in the cluster, but that the preview was not given.
const NOT_GIVEN: &str = ". Is its file among those given?";

/// A pause or a freeze is not a problem. A calendar's problem is reported once, and not again for each release.
pub fn problems(forecast: &Forecast, origins: &Origins) -> Vec<Problem> {
    let (mut problems, mut reported) = (Vec::new(), BTreeSet::new());
    for calendar in forecast.calendars.values() {
        let ready = calendar.status.as_ref().and_then(|status| conditions::find(&status.conditions, READY));
        let Some(ready) = ready.filter(|ready| ready.status == "False") else { continue };
        problems.extend(calendar_problem(origins, calendar, &ready.reason, &ready.message));
        reported.insert(&ready.message);
    }
    for release in forecast.releases.values() {
        problems.extend(refusal_problem(origins, release));
        let mut reported_here = BTreeSet::new();
        for (stage, wait) in release.stage_waits().filter(|(_, wait)| wait.is_stuck()) {
            if !reported.contains(&wait.message) && reported_here.insert(&wait.message) {
                problems.extend(release_problem(forecast, origins, release, stage, wait));
            }
        }
    }
    problems
}

/// A problem at an import or a `goBack` that the hub would not accept.
fn refusal_problem(origins: &Origins, release: &ReleaseEvent) -> Option<Problem> {
    let why = release.status.as_ref()?.refusal.as_ref()?;
    let field = if release.is_imported() { "spec.imported" } else { "spec.goBack" };
    Some(origin(origins, "ReleaseEvent", &release.key())?.problem(field, format!("the hub would refuse it: {why}")))
}

/// `reason` and `message` are those of the calendar's false `Ready` condition.
fn calendar_problem(origins: &Origins, calendar: &ReleaseCalendar, reason: &str, message: &str) -> Option<Problem> {
    let document = origin(origins, "ReleaseCalendar", &calendar.key())?;
    let precise = match reason {
        "TemplateError" => template_problem(origins, calendar, message),
        "HolidaysUnreadable" => holidays_problem(origins, document, calendar, message),
        "InvalidCalendar" if !message.contains("spec.") => {
            let named = message.split("stage ").nth(1).and_then(|rest| rest.split([' ', ':', ',', '\'']).next());
            named.and_then(|stage| stage_path(calendar, stage)).map(|path| document.problem(&path, message))
        }
        _ => None,
    };
    let (field, message) = calendar_field_and_message(reason, message);
    Some(precise.unwrap_or_else(|| document.problem(field, message)))
}

/// A problem at the template, the `when` or the environment that `stage` is stuck on, or else at the release.
fn release_problem(
    forecast: &Forecast,
    origins: &Origins,
    release: &ReleaseEvent,
    stage: &str,
    wait: &Waiting,
) -> Option<Problem> {
    let document = origin(origins, "ReleaseEvent", &release.key())?;
    let spec = if document.text("/kind") == "ReleaseEvent" { "spec" } else { "spec.eventTemplate.spec" };
    let calendar = forecast.calendars.get(&calendar_of(release)).map(|calendar| &**calendar);
    let (field, hint) = release_field_and_hint(wait, calendar.is_some());
    let meant = calendar.is_none().then(|| calendar_suggestion(forecast, release)).flatten();
    let hint = meant.filter(|_| Reason::CalendarNotFound.is(wait)).unwrap_or(hint.to_owned());
    let message = format!("{}{hint}", without_amend_advice(&wait.message));
    let in_calendar = calendar.and_then(|calendar| match wait {
        _ if Reason::TemplateError.is(wait) => template_problem(origins, calendar, &message),
        _ if Reason::ConditionError.is(wait) => {
            let field = format!("{}.when", stage_path(calendar, stage)?);
            Some(origin(origins, "ReleaseCalendar", &calendar.key())?.problem(&field, &message))
        }
        _ if Reason::ClusterNotFound.is(wait) || Reason::PolicyNotFound.is(wait) => {
            let field = environment_field_named_in(&message, calendar, stage)?;
            Some(origin(origins, "ReleaseCalendar", &calendar.key())?.problem(&field, &message))
        }
        _ => None,
    });
    Some(match in_calendar {
        Some(problem) => Problem { message: format!("for release {}: {message}", release.key().name), ..problem },
        None => document.problem(&format!("{spec}{field}"), &message),
    })
}

/// Suggests one of the calendars that the release may use, in place of the missing one that it names.
fn calendar_suggestion(forecast: &Forecast, release: &ReleaseEvent) -> Option<String> {
    let CalendarRef { namespace, key } = CalendarRef::of(release);
    let usable = forecast.calendars.iter().filter(|(key, it)| key.namespace == namespace || it.is_shared());
    let meant = likely_meant(&key, &Vec::from_iter(usable.map(|(key, _)| key.clone())))?;
    Some(format!(". Did you mean {}?", meant.reference_from(&namespace)))
}

/// The `cluster` or `placement` of the stage's environment, if `message` quotes its value.
fn environment_field_named_in(message: &str, calendar: &ReleaseCalendar, stage: &str) -> Option<String> {
    let stage = calendar.spec.pipelines.iter().chain(&calendar.spec.finally).find(|it| it.name == stage)?;
    let (index, environment) = calendar.spec.environments.iter().enumerate().find(|(_, it)| stage.is_in(&it.name))?;
    let is_named = |value: &Option<String>| value.as_ref().is_some_and(|name| message.contains(&format!("{name:?}")));
    let fields = [("cluster", &environment.cluster), ("placement", &environment.placement)];
    fields
        .into_iter()
        .find(|(_, value)| is_named(value))
        .map(|(field, _)| format!("spec.environments[{index}].{field}"))
}

fn stage_path(calendar: &ReleaseCalendar, name: &str) -> Option<String> {
    let lists = [("pipelines", &calendar.spec.pipelines), ("finally", &calendar.spec.finally)];
    lists.into_iter().find_map(|(list, stages)| {
        stages.iter().position(|stage| stage.name == name).map(|index| format!("spec.{list}[{index}]"))
    })
}

/// A problem at the holiday file that `message` names or, if the files lack it, where the calendar refers to it.
fn holidays_problem(
    origins: &Origins,
    document: &Document,
    calendar: &ReleaseCalendar,
    message: &str,
) -> Option<Problem> {
    let windows = calendar.spec.environments.iter().enumerate().filter_map(|(index, environment)| {
        Some((format!("spec.environments[{index}].window"), &environment.window.as_ref()?.holidays))
    });
    let mut files =
        std::iter::once(("spec".to_owned(), &calendar.spec.holidays)).chain(windows).flat_map(|(path, files)| {
            files.iter().enumerate().map(move |(index, file)| (format!("{path}.holidays[{index}]"), file))
        });
    let source = |file: &HolidayFile| Key::new(&calendar.key().namespace, &file.config_map);
    let (path, file) = files.find(|(_, it)| message.contains(&format!(" {} in ConfigMap {} ", it.key, source(it))))?;
    let Some(config_map) = origin(origins, "ConfigMap", &source(file)) else {
        return Some(document.problem(&path, format!("{message}{NOT_GIVEN}")));
    };
    let has_file = |map: &&str| config_map.value.get(map).is_some_and(|files| files.get(&file.key).is_some());
    Some(match ["data", "binaryData"].into_iter().find(has_file) {
        Some(map) => config_map.problem(&format!("{map}.{}", file.key), message),
        None => document.problem(&format!("{path}.key"), message),
    })
}

fn origin<'a>(origins: &Origins<'a>, kind: &str, key: &Key) -> Option<&'a Document> {
    origins.get(&(kind.to_owned(), key.clone())).copied()
}

/// A problem at the template that `message` names, if the files have its ConfigMap or Secret.
fn template_problem(origins: &Origins, calendar: &ReleaseCalendar, message: &str) -> Option<Problem> {
    let reference = calendar.spec.template_ref.as_ref()?;
    let key = Key::new(reference.namespace.as_ref().or(calendar.metadata.namespace.as_ref())?, &reference.name);
    let document = origin(origins, &reference.kind.to_string(), &key)?;
    let name = message.split("template ").nth(1)?.split([' ', ':', ',']).next()?.trim_matches('"');
    let mut candidates =
        ["data", "stringData"].into_iter().flat_map(|map| [(map, name.to_owned()), (map, format!("{name}.yaml"))]);
    let (map, key) = candidates.find(|(map, key)| document.value.get(map).is_some_and(|it| it.get(key).is_some()))?;
    Some(document.problem(&format!("{map}.{key}"), message))
}

/// The field that a calendar's false `Ready` condition is about, and what is wrong with it.
fn calendar_field_and_message<'a>(reason: &str, message: &'a str) -> (&'a str, &'a str) {
    match message.find("spec.").and_then(|start| message.get(start..)?.split_once(": ")) {
        Some(parts) if reason == "InvalidCalendar" => parts,
        _ if reason.starts_with("Template") => ("spec.templateRef", message),
        _ => ("spec", message),
    }
}

/// The field under a release's `spec` that a wait is about, and a hint for when only the preview lacks something.
fn release_field_and_hint(wait: &Waiting, has_calendar: bool) -> (&'static str, &'static str) {
    let is_among = |reasons: &[Reason]| reasons.iter().any(|reason| reason.is(wait));
    if Reason::CalendarNotFound.is(wait) {
        (".calendar", if has_calendar { "" } else { NOT_GIVEN })
    } else if Reason::PredecessorNotFound.is(wait) && wait.message.contains(labels::ALLOW_RUN_AFTER) {
        (".runAfter", ". If it has that, give the Namespace's file too")
    } else if Reason::ConditionError.is(wait) && wait.message.contains("result") {
        (".params", ". To give it a result, pass --result STAGE.NAME=VALUE")
    } else if is_among(&[Reason::Cycle, Reason::InvalidRunAfter, Reason::PredecessorNotFound]) {
        (".runAfter", "")
    } else if Reason::TemplateError.is(wait) && wait.message.contains("is missing") {
        (".params", ". If it is an earlier stage's result, pass --result STAGE.NAME=VALUE")
    } else if Reason::NoCluster.is(wait) {
        (".params", ". If the hub has a default worker, pass --default-cluster")
    } else if Reason::NoAuthor.is(wait) {
        (".authors", "")
    } else if Reason::Unschedulable.is(wait) {
        (".params", ". To add the real fleet: kubectl get workers -o yaml | yardmaster plan -f - …")
    } else if is_among(&[Reason::InvalidParams, Reason::ClusterNotFound, Reason::PolicyNotFound]) {
        (".params", "")
    } else {
        ("", "")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::documents::parse;
    use super::super::scenario::Loader;
    use super::*;
    use crate::release::preview::{self, Scenario};

    #[test]
    fn a_missing_calendar_gets_a_suggestion_only_of_one_that_the_release_may_use() {
        let cases = [
            ("golden", "platform", true, ". Did you mean platform/golden?"),
            ("platfrom/goldn", "platform", true, ". Did you mean platform/golden?"),
            ("goldn", "team", false, ". Did you mean golden?"),
            ("golden", "platform", false, NOT_GIVEN),
            ("nightly", "platform", true, NOT_GIVEN),
        ];
        for (named, namespace, is_shared, expected) in cases {
            let labels = json!({labels::SHARED: is_shared.to_string()});
            let calendar = json!({
                "apiVersion": "yardmaster.dev/v1alpha1", "kind": "ReleaseCalendar",
                "metadata": {"namespace": namespace, "name": "golden", "labels": labels},
                "spec": {"pipelines": [{"name": "deploy", "pipelineRef": {"name": "deploy"}}]},
            });
            let release = json!({
                "apiVersion": "yardmaster.dev/v1alpha1", "kind": "ReleaseEvent",
                "metadata": {"name": "v1"}, "spec": {"calendar": named},
            });
            let documents = parse("all.json", &json!([calendar, release]).to_string()).unwrap();
            let mut loader = Loader::new(Scenario::default(), "team".to_owned());
            documents.iter().for_each(|document| loader.add(document));
            let found = problems(&preview::forecast(&loader.scenario).unwrap(), &loader.origins);
            assert_eq!(Vec::from_iter(found.iter().map(|it| &*it.field)), ["spec.calendar"], "{named}");
            assert!(found[0].message.ends_with(expected), "{named}: {}", found[0].message);
        }
    }
}
