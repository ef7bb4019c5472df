//! Checking releases: whether any is stuck, how much room their history takes, and which version wrote them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::finding::{CheckResult, Verdict, or_passed};
use super::objects::list_all;
use crate::api::{ReleaseCalendar, ReleaseEvent};
use crate::backup::history_size;
use crate::operations::lookup::StaticKind;
use crate::release::overview::Urgency;
use crate::release::waits_for_a_watch;
use crate::retired;
use crate::runtime::client::Client;
use crate::runtime::object::Object;

/// How many calendars a warning names.
const MAX_NAMED: usize = 5;

pub async fn check_releases(client: &Client) -> CheckResult {
    let releases = client.objects::<ReleaseEvent>("").pages::<Arc<ReleaseEvent>>(retired::current()).all().await?;
    let stuck = releases.iter().filter(|release| Urgency::of(release) == Urgency::Stuck).count();
    let stuck = (stuck > 0).then(|| format!("stuck: {stuck}. See `yardmaster release list -A --attention`"));
    let unsent = releases.iter().flat_map(|it| it.notifications()).flat_map(|it| &it.pending);
    let unsent: BTreeSet<_> =
        unsent.filter_map(|it| Some(format!("cannot notify {}: {}", it.sink, it.error.as_ref()?))).collect();
    let mut lost = BTreeMap::<_, i64>::new();
    for loss in releases.iter().flat_map(|release| release.lost_notifications()) {
        *lost.entry(&loss.sink).or_default() += i64::from(loss.count);
    }
    let lost = lost.into_iter().map(|(sink, count)| {
        format!("notifications that sink {sink} never got: {count}. See the releases' status.lostNotifications")
    });
    let later = later_version_warning(&releases, |release| release.execution().is_from_a_later_version());
    let warnings = stuck.into_iter().chain(unsent).chain(lost).chain(later);
    // The leader's summary of failing watches omits those that only some stages need, so look at the releases too.
    let unwatched = releases.iter().find_map(|it| Some((it.key(), it.waiting().filter(|it| waits_for_a_watch(it))?)));
    let unwatched = unwatched.map(|(key, waiting)| (Verdict::Failed, format!("{key}: {}", waiting.message)));
    or_passed(
        unwatched.into_iter().chain(warnings.map(|why| (Verdict::Warning, why))).collect(),
        "none is stuck".to_owned(),
    )
}

pub async fn check_history(client: &Client) -> CheckResult {
    let bytes = history_size::estimate(client).await?;
    Ok(vec![judge_history(bytes, &list_all(client).await?)])
}

fn judge_history(bytes: u64, calendars: &[Arc<ReleaseCalendar>]) -> (Verdict, String) {
    let size = format!("releases, reports and actions take about {} MiB of etcd", bytes.div_ceil(1 << 20));
    if bytes <= history_size::WARN_AT_BYTES {
        return (Verdict::Passed, size);
    }
    let is_unlimited =
        |it: &&Arc<ReleaseCalendar>| it.spec.history.as_ref().is_none_or(|it| it.keep.is_none() && it.ttl.is_none());
    let unlimited = Vec::from_iter(calendars.iter().filter(is_unlimited).map(|calendar| calendar.key().to_string()));
    let more = if unlimited.len() > MAX_NAMED { ", …" } else { "" };
    let fix = match Vec::from_iter(unlimited.into_iter().take(MAX_NAMED)).join(", ") {
        names if names.is_empty() => "lower the limits in the calendars' spec.history".to_owned(),
        names => format!("add `history: {{ttl: 90d}}` to the spec of {names}{more}"),
    };
    (Verdict::Warning, format!("{size}, whose default quota is 2 GiB: {fix}"))
}

pub async fn check_status_versions<K: StaticKind>(client: &Client, is_later: impl Fn(&K) -> bool) -> CheckResult {
    let later = later_version_warning(&list_all::<K>(client).await?, is_later);
    or_passed(Vec::from_iter(later.map(|why| (Verdict::Warning, why))), "none is from a later version".to_owned())
}

fn later_version_warning<K: StaticKind>(objects: &[Arc<K>], is_later: impl Fn(&K) -> bool) -> Option<String> {
    let mut later = objects.iter().filter(|object| is_later(object));
    let first = later.next()?.key();
    let others = Some(later.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
    Some(format!(
        "a later version wrote {first}{}, which a hub of this version leaves alone: upgrade the hub and this program",
        others.unwrap_or_default()
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_large_history_is_a_warning_that_names_the_calendars_without_a_limit() {
        let calendar = |name: &str, history: Value| {
            let spec = json!({"pipelines": [], "history": history});
            Arc::new(
                serde_json::from_value(json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec})).unwrap(),
            )
        };
        let calendars = [
            calendar("kept", json!({"keep": 9})),
            calendar("open", Value::Null),
            calendar("stored", json!({"bucket": "b"})),
        ];
        assert!(judge_history(512 << 20, &calendars).0 == Verdict::Passed);

        let (verdict, message) = judge_history(600 << 20, &calendars);
        assert!(verdict == Verdict::Warning && message.contains("600 MiB"), "{message}");
        assert!(message.ends_with("add `history: {ttl: 90d}` to the spec of shop/open, shop/stored"), "{message}");
        assert!(
            judge_history(600 << 20, &calendars[..1]).1.ends_with("lower the limits in the calendars' spec.history")
        );
    }
}
