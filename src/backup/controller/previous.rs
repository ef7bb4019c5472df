//! Which releases of a name a stage may yet read as `_previous`, so that history limits spare them.
//!
//! A stage reads that from the release itself. A rollback reads it from the `DeploymentRecord`, and needs no release.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::api::{Phase, ReleaseCalendar, ReleaseEvent, StageStatus};

type Release<'a> = &'a Arc<ReleaseEvent>;

/// `series` is oldest first. A stage in an environment reads the last release that completed that stage, and any other
/// stage the last that was deployed.
pub fn read_as_previous<'a>(series: &[Release<'a>], calendar: &ReleaseCalendar) -> Vec<Release<'a>> {
    let may_change = |release: &ReleaseEvent| may_run_or_be_undone(release, calendar);
    let mut read = last_before_each_reader(series, ReleaseEvent::is_deployed, may_change);

    // The next release gets the calendar's stages. The others keep those that they were sealed with.
    let of_calendar = calendar.spec.pipelines.iter().map(|stage| (&stage.name, &stage.environment));
    let sealed = series.iter().filter(|release| may_change(release)).flat_map(|release| stages_of(release));
    for (stage, environment) in BTreeSet::from_iter(of_calendar.chain(sealed.map(|it| (&it.name, &it.environment)))) {
        let Some(environment) = environment else { continue };
        let is_reader = |it: &ReleaseEvent| may_change(it) && it.execution().overtaker_in(environment).is_none();
        read.extend(last_before_each_reader(
            series,
            |release| release.execution().has_deployed_stage(stage),
            is_reader,
        ));
    }
    read
}

/// For each reader, and for the next release to be created: of the older releases that count, the one that deployed
/// last. That need not be the newest, since an import or a release that goes back deploys out of order.
fn last_before_each_reader<'a>(
    series: &[Release<'a>],
    counts: impl Fn(&ReleaseEvent) -> bool,
    is_reader: impl Fn(&ReleaseEvent) -> bool,
) -> Vec<Release<'a>> {
    let (mut last, mut read) = (None::<Release>, Vec::new());
    for &release in series {
        read.extend(last.filter(|_| is_reader(release)));
        if counts(release) && last.is_none_or(|last| last.deployment_order() <= release.deployment_order()) {
            last = Some(release);
        }
    }
    read.extend(last);
    read
}

/// Once a release is rolled back, its own `_previous` becomes that of the next release.
fn may_run_or_be_undone(release: &ReleaseEvent, calendar: &ReleaseCalendar) -> bool {
    let has_rollback = stages_of(release).iter().any(|stage| stage.has_rollback)
        || calendar.spec.pipelines.iter().any(|stage| stage.rollback_name().is_some());
    !release.is_settled() || release.overtaken_by().is_none() && (has_rollback || release.phase() != Phase::Completed)
}

fn stages_of(release: &ReleaseEvent) -> &[StageStatus] {
    release.status.as_ref().map_or(&[], |status| &status.stages)
}
