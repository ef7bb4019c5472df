//! Finding the calendar for a new release: one of the namespace's own, or one that another namespace shares.

use std::collections::BTreeSet;
use std::sync::Arc;

use kube::ResourceExt;

use crate::api::names::{MAX_LABEL, is_safe_in_a_path};
use crate::api::{DeploymentRecord, ReleaseCalendar, ReleaseEvent, labels};
use crate::cli::error::Error;
use crate::operations::client::NamespacedClient;
use crate::operations::lookup::{self, likely_meant};
use crate::release::{CalendarRef, calendar_of};
use crate::runtime::client::Selector;
use crate::runtime::object::{Key, Object};

const MAX_OBJECT_NAME: usize = 253;

/// A hint is worth only a few requests.
const MAX_NAMESPACES_SEARCHED: usize = 8;

const HOW_TO_NAME_A_SHARED_ONE: &str = "for one that another namespace shares, pass -c NAMESPACE/NAME";

/// Parses a flag that names a calendar.
pub fn calendar_reference(text: &str) -> Result<String, String> {
    let is_name = |name: &str, max| is_safe_in_a_path(name) && name.len() <= max;
    let is_valid = match text.split_once('/') {
        Some((namespace, name)) => is_name(namespace, MAX_LABEL) && is_name(name, MAX_OBJECT_NAME),
        None => is_name(text, MAX_OBJECT_NAME),
    };
    is_valid.then(|| text.to_owned()).ok_or("write a calendar as NAME or NAMESPACE/NAME".to_owned())
}

/// The calendar for a new release of `release_name`. `reference` is the value of `--calendar`.
pub async fn calendar_for(
    hub: &NamespacedClient,
    release_name: &str,
    reference: Option<&str>,
) -> Result<Arc<ReleaseCalendar>, Error> {
    match reference {
        Some(reference) => named_calendar(hub, reference).await,
        None => default_calendar(hub, release_name).await,
    }
}

/// Fails unless the namespace may use it.
async fn named_calendar(hub: &NamespacedClient, reference: &str) -> Result<Arc<ReleaseCalendar>, Error> {
    let used = CalendarRef::new(&hub.namespace, reference);
    match lookup::try_get::<ReleaseCalendar>(&hub.client, &used.key.namespace, &used.key.name).await {
        Ok(Some(calendar)) if used.may_use(&calendar) => Ok(calendar),
        Ok(Some(_)) => Err(not_shared_message(&used).into()),
        Ok(None) => Err(not_found_message(hub, &used).await.into()),
        Err(error) if error.code() == Some(403) && used.is_in_another_namespace() => {
            Err(forbidden_message(hub, &used).await.into())
        }
        Err(error) => Err(lookup::failed_to(format!("read ReleaseCalendar {reference}"))(error)),
    }
}

/// The namespace's only calendar. If `release_name` has gone through a shared one, the user must choose, since the
/// default would move the name back.
async fn default_calendar(hub: &NamespacedClient, release_name: &str) -> Result<Arc<ReleaseCalendar>, Error> {
    let NamespacedClient { client, namespace, .. } = hub;
    let own = lookup::list::<ReleaseCalendar>(client, namespace, Selector::default()).await?;
    let mut shared = calendars_deployed_through(hub, Some(release_name)).await;
    shared.retain(|calendar| calendar.namespace != *namespace);
    if let ([only], true) = (own.as_slice(), shared.is_empty()) {
        return Ok(only.clone());
    }
    shared.extend(shared_calendars(hub, None).await);
    let all = own.iter().map(|calendar| calendar.key()).chain(shared);
    let names = Vec::from_iter(all.map(|calendar| calendar.reference_from(namespace)));
    Err(match names.is_empty() {
        true => {
            format!("namespace {namespace} has no ReleaseCalendar: apply one, or pass -n; {HOW_TO_NAME_A_SHARED_ONE}")
        }
        false => format!("pass --calendar, with one of {}", names.join(", ")),
    }
    .into())
}

pub fn not_shared_message(CalendarRef { namespace, key }: &CalendarRef) -> String {
    format!(
        "calendar {key} is not shared, so namespace {namespace} cannot use it. Its owner can share it: \
         kubectl -n {} label releasecalendar {} {}=true --overwrite",
        key.namespace,
        key.name,
        labels::SHARED
    )
}

async fn not_found_message(hub: &NamespacedClient, used: &CalendarRef) -> String {
    let own = lookup::list::<ReleaseCalendar>(&hub.client, &hub.namespace, Selector::default()).await;
    let shared = shared_calendars(hub, Some(&used.key.namespace)).await;
    let known = Vec::from_iter(own.iter().flatten().map(|calendar| calendar.key()).chain(shared));
    let missing = format!("there is no ReleaseCalendar {} in namespace {}", used.key.name, used.key.namespace);
    match likely_meant(&used.key, &known) {
        Some(meant) => format!("{missing}; did you mean {}?", meant.reference_from(&hub.namespace)),
        None if used.is_in_another_namespace() => missing,
        None => {
            let message =
                lookup::not_found_message::<ReleaseCalendar>(&hub.client, &hub.namespace, &used.key.name).await;
            if message == missing { format!("{missing}; {HOW_TO_NAME_A_SHARED_ONE}") } else { message }
        }
    }
}

/// The API server refuses a misspelt namespace in the same words, so this may be a typo too.
async fn forbidden_message(hub: &NamespacedClient, CalendarRef { key, .. }: &CalendarRef) -> String {
    let mut known = shared_calendars(hub, None).await;
    known.retain(|other| other.namespace != key.namespace);
    let hint = likely_meant(key, &Vec::from_iter(known)).map(|meant| format!(" Or did you mean {meant}?"));
    let user = hub.client.user_name().await.unwrap_or("USER".to_owned());
    format!(
        "you may not read calendar {key}, which the command checks the release against. Its owner can allow that: \
         kubectl -n {} create rolebinding {}-reads-calendars --clusterrole yardmaster-shared-calendars --user \
         '{user}'.{}",
        key.namespace,
        hub.namespace,
        hint.unwrap_or_default()
    )
}

/// The calendars that other namespaces share, as far as the user can find out. Few users may list calendars
/// everywhere, so this otherwise looks in `likely_namespace`, and where the namespace's earlier releases point.
async fn shared_calendars(hub: &NamespacedClient, likely_namespace: Option<&String>) -> BTreeSet<Key> {
    let shared_in = async |namespace: &str| {
        let selector = Selector::labels(format!("{}=true", labels::SHARED));
        let found = lookup::list::<ReleaseCalendar>(&hub.client, namespace, selector).await.ok()?;
        Some(BTreeSet::from_iter(found.iter().map(|it| it.key()).filter(|key| key.namespace != hub.namespace)))
    };
    if let Some(all) = shared_in("").await {
        return all;
    }
    let mut in_use = calendars_deployed_through(hub, None).await;
    let first_page =
        hub.client.objects::<ReleaseEvent>(&hub.namespace).pages::<ReleaseEvent>(Selector::default()).next().await;
    in_use.extend(first_page.ok().flatten().iter().flatten().map(calendar_of));
    let namespaces = in_use.iter().map(|key| &key.namespace).chain(likely_namespace);
    let namespaces = BTreeSet::from_iter(namespaces.filter(|name| **name != hub.namespace && is_safe_in_a_path(name)));
    let mut found = BTreeSet::new();
    for namespace in namespaces.into_iter().take(MAX_NAMESPACES_SEARCHED) {
        // A role that names single calendars allows no list.
        let used_there = || in_use.iter().filter(|key| key.namespace == *namespace).cloned().collect();
        found.extend(shared_in(namespace).await.unwrap_or_else(used_there));
    }
    found
}

/// The calendars through which the namespace has deployed `release_name`, or any name. Empty if the user may not know.
pub async fn calendars_deployed_through(hub: &NamespacedClient, release_name: Option<&str>) -> BTreeSet<Key> {
    let records = lookup::list::<DeploymentRecord>(&hub.client, &hub.namespace, Selector::default()).await;
    let of_the_name =
        records.iter().flatten().filter(|it| release_name.is_none_or(|name| it.spec.release_name == name));
    of_the_name.map(|record| Key::resolve(&record.namespace().unwrap_or_default(), &record.spec.calendar)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_calendar_is_a_name_with_at_most_a_namespace_before_it() {
        for valid in ["shop", "platform/golden", "platform/golden.v2"] {
            assert_eq!(calendar_reference(valid).as_deref(), Ok(valid));
        }
        for invalid in ["", "/", "/golden", "platform/", "a/b/c", "../golden", "shop?watch=1", &"a".repeat(254)] {
            assert!(calendar_reference(invalid).is_err(), "{invalid}");
        }
    }
}
