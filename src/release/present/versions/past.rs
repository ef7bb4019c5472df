//! What an environment had at some time in the past.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

use super::go_back_target::{Target, all_targets};
use super::history::NameHistory;
use super::places::{NameStatus, PlaceState};
use crate::api::{ReleaseCalendarSpec, ReleaseEvent};
use crate::release::model::series::sequence;

/// A time that a user has given, in the zone that it was taken to be in.
#[derive(Debug)]
pub struct Moment(pub Zoned);

impl Moment {
    /// A date alone means the end of that day. Without an offset, the text is in `zone`. `None` if it is no date.
    pub fn parse(text: &str, zone: &TimeZone) -> Option<Self> {
        // The parsers would also take a build number such as 20270510.
        let date: Date = text.get(..10).filter(|date| date.matches('-').count() == 2)?.parse().ok()?;
        let local = match text.parse::<Timestamp>() {
            Ok(time) => return Some(Self(time.to_zoned(zone.clone()))),
            Err(_) if text.len() == 10 => date.at(23, 59, 59, 0),
            Err(_) => text.parse::<DateTime>().ok().filter(|_| !text.contains('['))?,
        };
        local.to_zoned(zone.clone()).ok().map(Self)
    }
}

impl std::fmt::Display for Moment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.0.strftime("%a %Y-%m-%d %H:%M:%S %Z"))?;
        match self.0.time_zone().iana_name().filter(|name| !name.ends_with("UTC")) {
            Some(name) => write!(f, " ({name})"),
            None => Ok(()),
        }
    }
}

/// What an environment had at some time, by the releases that are left.
pub struct PastTarget {
    /// The release that it had, or else the end of a sentence on what it had instead.
    pub found: Result<Target, String>,
    /// Whether any release is missing that could change the answer.
    pub lacks_a_release: bool,
}

pub fn target_at(
    history: &NameHistory,
    (calendar, registered): (Option<&ReleaseCalendarSpec>, Option<&BTreeSet<String>>),
    environment: &str,
    time: Timestamp,
) -> PastTarget {
    let releases = history.all_releases().map(|release| Arc::new(as_it_was(release, time))).collect();
    let then = NameStatus::of(&NameHistory { releases, ..NameHistory::default() }, calendar, registered);
    let place = then.environments().find(|place| place.name == environment);
    let keys = BTreeSet::from_iter(place.into_iter().flat_map(|place| place.counted()).map(|it| &it.key));
    let latest = place.and_then(|place| place.counted().max_by_key(|it| it.since));
    let target = all_targets(history, environment).into_iter().find(|it| it.key.as_ref() == latest.map(|it| &it.key));
    let found = match (place, target) {
        (Some(place), Some(target)) if place.state == PlaceState::Deployed => Ok(target),
        (Some(place), Some(_)) => Err(format!("was {}", place.versions_text(time))),
        _ => Err("had nothing on record".to_owned()),
    };
    let is_there = |release: &&Arc<ReleaseEvent>| keys.iter().any(|key| *key == release.run_key());
    let oldest_there = history.all_releases().filter(is_there).filter_map(|release| sequence(release)).min();
    PastTarget { found, lacks_a_release: lacks_a_release(history, oldest_there.unwrap_or(0), time) }
}

/// The release with only the runs that had ended by then.
fn as_it_was(release: &ReleaseEvent, time: Timestamp) -> ReleaseEvent {
    let mut release = release.clone();
    if let Some(status) = &mut release.status {
        status.execution.pipeline_runs.retain(|record| record.observed_end().is_some_and(|end| end.0 <= time));
    }
    release
}

/// Whether a release is missing that came after the one numbered `after`, and may have been created by `time`. The hub
/// numbers a name's releases one by one, so a deleted one leaves a gap, or else is among the newest in the record.
fn lacks_a_release(history: &NameHistory, after: i64, time: Timestamp) -> bool {
    let numbers = BTreeSet::from_iter(history.all_releases().filter_map(|release| sequence(release)));
    let by_then = history.all_releases().filter(|release| release.created().is_some_and(|created| created <= time));
    let mut before_a_gap = by_then.filter_map(|it| sequence(it)).chain([0]).filter(|number| *number >= after);
    let is_missing = |number: i64| !numbers.contains(&number) && numbers.last().is_some_and(|last| number < *last);
    let newest = history.all_releases().filter(|it| it.is_ordinary()).map(|it| it.deployment_order()).max();
    let is_known = |key: &str| history.all_releases().any(|release| release.run_key() == key);
    let newer = history.recorded().filter(|it| Some(&it.order) > newest.as_ref() && !is_known(&it.key));
    // The record may have dropped those between the newest release that is left and its own.
    let may_be_in_time = newest.as_ref().is_none_or(|order| order.time.0 <= time);
    before_a_gap.any(|number| is_missing(number.saturating_add(1))) || may_be_in_time && newer.count() > 0
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use kube::ResourceExt;

    use super::super::examples::{day, history};
    use super::*;

    #[test]
    fn a_date_means_its_end_and_a_time_without_an_offset_is_local() {
        let zone = TimeZone::get("Europe/Berlin").unwrap();
        let cases = [
            ("2027-05-10", Some("Mon 2027-05-10 23:59:59 CEST (Europe/Berlin)")),
            ("2027-05-10 08:00", Some("Mon 2027-05-10 08:00:00 CEST (Europe/Berlin)")),
            ("2027-05-10T08:00:00Z", Some("Mon 2027-05-10 10:00:00 CEST (Europe/Berlin)")),
            ("2027-05-10T08:00-04:00", Some("Mon 2027-05-10 14:00:00 CEST (Europe/Berlin)")),
            ("2027-05-10T08:00[Asia/Tokyo]", None),
            ("2027-02-30", None),
            ("2027-05-10-rc1", None),
            ("20270510", None),
            ("1.4.2", None),
            ("ééééééééé", None),
        ];
        for (text, expected) in cases {
            assert_eq!(Moment::parse(text, &zone).map(|it| it.to_string()).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn a_time_means_what_the_workers_had_then_unless_a_release_is_missing() {
        let cases = [
            ("eu; eu; eu", "", (2, 23), "cart-2", false),
            ("eu; eu; eu", "", (2, 2), "cart-1", false),
            ("eu; eu -eu", "", (2, 3), "cart-2", false),
            ("eu; eu -eu", "", (2, 23), "cart-1", false),
            ("eu; eu; back:1 eu; eu", "", (3, 23), "cart-3", false),
            ("eu; eu", "", (0, 0), "had nothing on record", false),
            ("eu us; eu us~; eu us", "", (2, 23), "was mixed: 2 (20h) on eu; 1 (43h) on us", false),
            ("eu; eu!; eu", "", (2, 23), "was uncertain (20h) on eu", false),
            ("eu; eu; eu", "cart-1", (2, 23), "cart-2", false),
            ("eu; eu; eu; eu", "cart-4", (2, 23), "cart-2", false),
            ("eu; eu; eu", "cart-2", (2, 23), "cart-1", true),
            ("eu; eu; eu", "cart-2 cart-3", (2, 23), "cart-1", true),
            ("eu; eu; eu", "cart-1", (1, 23), "had nothing on record", true),
        ];
        for (text, deleted, (days, hours), expected, lacks_one) in cases {
            let mut history = history(text);
            history.releases.retain(|release| !deleted.contains(&release.name_any()));
            let time = day(days) + SignedDuration::from_hours(hours);
            let PastTarget { found, lacks_a_release } = target_at(&history, (None, None), "production", time);
            let found = found.map_or_else(|instead| instead, |target| target.name);
            assert_eq!((&*found, lacks_a_release), (expected, lacks_one), "{text} without {deleted}, at {time}");
        }
    }
}
