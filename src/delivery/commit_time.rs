//! When a release's change was committed.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::api::names::abridge;
use crate::api::{ReleaseEvent, labels};

/// The clock of whoever commits may be this far ahead of the cluster's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

/// The start of 2000. An earlier time is a placeholder, such as the zero of a reproducible build.
const EARLIEST: Timestamp = Timestamp::constant(946_684_800, 0);

/// `None` if the release names no commit time. The error says why the one that it names makes no sense.
pub fn commit_time(release: &ReleaseEvent) -> Result<Option<Timestamp>, String> {
    let Some(text) = release.annotations().get(labels::COMMIT_TIME) else { return Ok(None) };
    let is_too_late = |time: Timestamp| release.created().is_some_and(|it| time.duration_since(it) > CLOCK_SKEW);
    let why = match text.trim().parse::<Timestamp>() {
        Err(_) => "is not a time such as 2027-05-10T08:00:00Z",
        Ok(time) if time < EARLIEST => "is before the year 2000",
        Ok(time) if is_too_late(time) => "is after the release was created",
        Ok(time) => return Ok(Some(time)),
    };
    Err(format!("its commit time {:?} {why}", abridge(text, 64)))
}
