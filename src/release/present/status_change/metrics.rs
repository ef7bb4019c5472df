//! Updating the release metrics for a change of status.

use kube::ResourceExt;

use super::records::{changed_records, new_outcome};
use crate::api::{Owner, Reason, ReleaseEvent};
use crate::delivery::{Increment, Target, Tracker, targets_of};
use crate::runtime::metrics::Metrics;

/// Moves a release from the gauges that counted it to those that now do.
pub fn update_release_gauges(metrics: &Metrics, old: Option<&Owner>, new: Option<&Owner>) {
    for (owner, step) in [(new, 1), (old, -1)] {
        let Some(Owner::Release(release)) = owner else { continue };
        let (namespace, calendar) = (&release.namespace().unwrap_or_default(), &release.spec.calendar);
        metrics.releases.add([namespace, calendar, release.phase().into()], step);
        if let Some(wait) = release.waiting() {
            metrics.releases_waiting.add([namespace, calendar, &wait.reason], step);
        }
    }
}

/// Counts the attempts that have just ended. A shared stage's attempt is counted for the group, and not for each
/// member.
pub fn count_ended_attempts(metrics: &Metrics, old: &Owner, new: &Owner) {
    for (before, record) in changed_records(old.execution(), new.execution()).filter(|(_, record)| !record.shared) {
        let Some(outcome) = new_outcome(before, record) else { continue };
        let labels = [
            new.meta().namespace.as_deref().unwrap_or_default(),
            new.calendar(),
            record.stage(),
            <&str>::from(outcome),
        ];
        if record.is_rollback() {
            metrics.rollbacks.with_label_values(&labels).inc();
        } else {
            let times = record.start_time.as_ref().zip(record.completion_time.as_ref());
            let seconds = times.map_or(0.0, |(start, end)| end.0.duration_since(start.0).as_secs_f64().max(0.0));
            metrics.stage_duration.with_label_values(&labels).observe(seconds);
        }
    }
}

/// Counts the deployments and failures that follow from a change to a release.
pub fn count_deliveries(metrics: &Metrics, tracker: &mut Tracker, old: Option<&Owner>, new: Option<&Owner>) {
    let [old, new] =
        [old, new].map(|owner| if let Some(Owner::Release(release)) = owner { Some(&**release) } else { None });
    let metrics = &metrics.delivery;
    // Neither a finished release nor one without a calendar may bring back the series of a calendar that is gone.
    let is_under_way = |release: &&ReleaseEvent| {
        !release.is_settled()
            && !release.stages().is_empty()
            && !release.waiting().is_some_and(|wait| Reason::CalendarNotFound.is(wait))
    };
    if let (None, Some(release)) = (old.filter(is_under_way), new.filter(is_under_way)) {
        targets_of(release).iter().for_each(|target| metrics.add_series(&labels_of(target)));
    }
    for (target, increment) in tracker.observe(old, new) {
        let labels = labels_of(&target);
        match increment {
            Increment::Change => metrics.changes.with_label_values(&labels).inc(),
            Increment::Deployment(lead_time) => {
                metrics.deployments.with_label_values(&labels).inc();
                metrics.lead_time.with_label_values(&labels).observe(lead_time.as_secs_f64());
            }
            Increment::Failure => metrics.failures.with_label_values(&labels).inc(),
            Increment::Restoration(time) => {
                metrics.time_to_restore.with_label_values(&labels).observe(time.as_secs_f64())
            }
        }
    }
}

fn labels_of(target: &Target) -> [&str; 3] {
    [&target.namespace, &target.calendar, target.environment.as_deref().unwrap_or_default()]
}
