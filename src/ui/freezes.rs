//! Freezes in words, in the viewer's zone.

use jiff::{Timestamp, Zoned};
use kube::ResourceExt;

use super::access::Visible;
use super::times::local_time;
use crate::api::ReleaseFreeze;
use crate::calendar::freeze_selects;

/// True also if the workers cannot be seen.
pub fn selects_a_worker(freeze: &ReleaseFreeze, visible: &Visible) -> bool {
    let Some((selector, workers)) = freeze.spec.cluster_selector.as_ref().zip(visible.workers.as_ref()) else {
        return true;
    };
    workers.iter().any(|worker| freeze_selects(Some(selector), Some(worker.labels())))
}

pub fn freeze_text(freeze: &ReleaseFreeze, now: &Zoned) -> String {
    let spec = &freeze.spec;
    let scope = match (&spec.namespace_selector, &spec.cluster_selector) {
        (None, None) => "all releases",
        (Some(_), None) => "the releases of some namespaces",
        (_, Some(_)) => "stages on some workers",
    };
    let (from, to) = (spec.from.map(|it| it.0), spec.to.map(|it| it.0));
    let verb = by_tense((from, to), now, ["stopped", "stops", "will stop"]);
    let hard = if spec.hard { ", even expedited ones" } else { "" };
    let (period, reason) = (period_text((from, to), now), reason_suffix(&spec.reason));
    format!("ReleaseFreeze {} {verb} {scope}{hard}{period}{reason}", freeze.name_any())
}

pub type Period = (Option<Timestamp>, Option<Timestamp>);

/// The word for a period that is over, has begun, or is to come.
pub fn by_tense<'a>((from, to): Period, now: &Zoned, [past, present, future]: [&'a str; 3]) -> &'a str {
    match now.timestamp() {
        now if to.is_some_and(|to| to <= now) => past,
        now if from.is_some_and(|from| now < from) => future,
        _ => present,
    }
}

/// Such as ` until Wed 6 Jan 22:00 CET`. The start is left out while the period lasts.
pub fn period_text((from, to): Period, now: &Zoned) -> String {
    let is_over = to.is_some_and(|to| to <= now.timestamp());
    let from = from.filter(|from| is_over || now.timestamp() < *from);
    let ends = [("from", from), ("until", to)].into_iter().filter_map(|(word, time)| Some((word, time?)));
    ends.map(|(word, time)| format!(" {word} {}", local_time(time, now))).collect()
}

pub fn reason_suffix(reason: &Option<String>) -> String {
    reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
}
