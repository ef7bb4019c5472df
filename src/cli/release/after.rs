//! `release create --after`: parsing the flag, and refusing a predecessor that the hub would never find.
//!
//! What the user may not read is taken to be in order. The hub checks it again, and says why the release waits.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;

use super::calendar_choice::{calendar_reference, calendars_deployed_through, not_shared_message};
use crate::api::names::{is_short_object_name, suggestion};
use crate::api::{ReleaseCalendar, ReleaseEvent, RunAfter, labels};
use crate::cli::terminal::print_stderr;
use crate::operations::client::NamespacedClient;
use crate::operations::lookup;
use crate::release::CalendarRef;
use crate::release::versions::release_name;

pub const SYNTAX: &str = "[NAMESPACE/]NAME[:STAGE][@CALENDAR]";

/// Parses [`SYNTAX`]. An `@` at the start of the name belongs to it, as in `@shop/cart`.
pub fn parse(text: &str) -> Result<RunAfter, String> {
    let (namespace, rest) = match text.split_once('/') {
        Some((namespace, rest)) if !namespace.contains(['@', ':']) => (Some(namespace), rest),
        _ => (None, text),
    };
    let (rest, calendar) = match rest.rsplit_once('@') {
        Some((rest, calendar)) if !rest.is_empty() => (rest, Some(calendar_reference(calendar)?)),
        _ => (rest, None),
    };
    let (name, stage) = rest.split_once(':').map_or((rest, None), |(name, stage)| (name, Some(stage)));
    let is_stage = |it: &str| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if let Some(namespace) = namespace.filter(|it| !is_short_object_name(it) || it.contains('.')) {
        return Err(format!("{namespace:?} cannot be the name of a namespace: write {SYNTAX}"));
    }
    if name.is_empty() || name.contains('/') && !name.starts_with('@') || stage.is_some_and(|stage| !is_stage(stage)) {
        return Err(format!("write {SYNTAX}, such as payments/payments:deploy"));
    }
    Ok(RunAfter {
        name: name.to_owned(),
        namespace: namespace.map(str::to_owned),
        calendar,
        pipeline: stage.map(str::to_owned),
        time_offset: None,
        optional: false,
        lockstep: false,
    })
}

/// Fails if the hub would never find what `entry` names. `own` is the new release's calendar.
pub async fn check(hub: &NamespacedClient, own: &CalendarRef, entry: &RunAfter) -> Result<(), String> {
    let namespace = entry.namespace.as_ref().unwrap_or(&hub.namespace);
    if *namespace != hub.namespace {
        check_namespace(hub, namespace).await?;
    }
    check_is_no_object_name(hub, namespace, &entry.name).await?;
    if entry.is_in_own_calendar() {
        warn_if_deployed_elsewhere(hub, own, &entry.name).await;
        return Ok(());
    }
    let named = entry.calendar.as_ref().map(|calendar| CalendarRef::new(namespace, calendar));
    let mut candidates = releases_named(hub, namespace, &entry.name).await;
    candidates.retain(|release| named.as_ref().is_none_or(|named| *named == CalendarRef::of(release)));
    let calendars = candidates.iter().map(|release| CalendarRef::of(release)).chain(named);

    let mut stages = BTreeSet::from_iter(candidates.iter().flat_map(|release| recorded_stages(release)));
    for used in BTreeSet::from_iter(calendars) {
        match lookup::try_get::<ReleaseCalendar>(&hub.client, &used.key.namespace, &used.key.name).await {
            Ok(Some(calendar)) if used.may_use(&calendar) => {
                stages.extend(calendar.spec.pipelines.iter().map(|stage| stage.name.clone()));
            }
            Ok(Some(_)) if candidates.is_empty() => return Err(not_shared_message(&used)),
            Ok(None) if candidates.is_empty() => {
                let message =
                    lookup::not_found_message::<ReleaseCalendar>(&hub.client, &used.key.namespace, &used.key.name);
                return Err(message.await);
            }
            Ok(_) => {}
            Err(_) => return Ok(()),
        }
    }
    match entry.pipeline.as_ref().filter(|stage| !stages.is_empty() && !stages.contains(*stage)) {
        Some(stage) => Err(format!("{} has no stage {stage} to wait for{}", entry.name, suggestion(stage, &stages))),
        None => Ok(()),
    }
}

async fn check_namespace(hub: &NamespacedClient, name: &str) -> Result<(), String> {
    let namespace = match lookup::try_get::<Namespace>(&hub.client, "", name).await {
        Ok(Some(namespace)) => namespace,
        Ok(None) => return Err(lookup::not_found_message::<Namespace>(&hub.client, "", name).await),
        Err(_) => return Ok(()),
    };
    let (key, own) = (labels::ALLOW_RUN_AFTER, hub.namespace.as_str());
    if labels::allows_run_after(&namespace.metadata, own) {
        return Ok(());
    }
    Err(format!(
        "namespace {name} does not let {own} wait for its releases. Its owner can add {own} to the Namespace's \
         annotation {key}"
    ))
}

/// Other commands take a release's object name, so it is an easy mistake to pass one here.
async fn check_is_no_object_name(hub: &NamespacedClient, namespace: &str, name: &str) -> Result<(), String> {
    let object = lookup::try_get::<ReleaseEvent>(&hub.client, namespace, name).await.ok().flatten();
    match object.as_deref().map(release_name).filter(|actual| actual != name) {
        Some(actual) if releases_named(hub, namespace, name).await.is_empty() => {
            Err(format!("{name} is an object's name, and --after takes a release name; did you mean {actual}?"))
        }
        _ => Ok(()),
    }
}

async fn warn_if_deployed_elsewhere(hub: &NamespacedClient, own: &CalendarRef, name: &str) {
    let calendars = calendars_deployed_through(hub, Some(name)).await;
    if let Some(other) = calendars.first().filter(|_| !calendars.contains(&own.key)) {
        let (own, other) = (own.name(), other.reference_from(&hub.namespace));
        print_stderr(&format!(
            "warning: this waits for a release {name} of calendar {own}, but {name} has been released through {other}: \
             to wait for that, pass --after {name}@{other}"
        ));
    }
}

async fn releases_named(hub: &NamespacedClient, namespace: &str, name: &str) -> Vec<Arc<ReleaseEvent>> {
    let mut all = lookup::current_releases(&hub.client, namespace).await.unwrap_or_default();
    all.retain(|release| release_name(release) == name);
    all
}

/// A sealed release may have stages that its calendar has lost since.
fn recorded_stages(release: &ReleaseEvent) -> impl Iterator<Item = String> {
    let listed = release.stages().iter().filter(|stage| !stage.finally).map(|stage| &stage.name);
    listed.chain(release.execution().done_records().map(|record| &record.pipeline)).cloned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_flag_takes_a_namespace_a_stage_and_a_calendar() {
        let cases = [
            ("cart", json!({"name": "cart"})),
            ("cart:deploy", json!({"name": "cart", "pipeline": "deploy"})),
            ("pay/api", json!({"name": "api", "namespace": "pay"})),
            ("cart@shop", json!({"name": "cart", "calendar": "shop"})),
            ("cart@platform/golden", json!({"name": "cart", "calendar": "platform/golden"})),
            (
                "pay/api:deploy@platform/golden",
                json!({"name": "api", "namespace": "pay", "pipeline": "deploy", "calendar": "platform/golden"}),
            ),
            ("@shop/cart", json!({"name": "@shop/cart"})),
            ("pay/@shop/cart@shop", json!({"name": "@shop/cart", "namespace": "pay", "calendar": "shop"})),
        ];
        for (text, expected) in cases {
            assert_eq!(json!(parse(text).unwrap()), expected, "{text}");
        }
    }

    #[test]
    fn a_flag_that_could_name_no_release_is_refused() {
        let cases =
            "|/|pay/|/api|Pay/api|a.b/api|pay/shop/api|:deploy|cart:|cart:a:b|cart@|cart@a/b/c|cart@shop:deploy";
        for text in cases.split('|') {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
