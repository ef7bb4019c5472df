//! Times in the viewer's zone.

use std::sync::LazyLock;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{Timestamp, Zoned};
use maud::{Markup, html};
use regex::{Captures, Regex};

use crate::api::Waiting;
use crate::release::overview::format_elapsed;

/// The two ways in which the hub writes a time in a message: in a calendar's zone, and in RFC 3339.
static TIME_IN_A_MESSAGE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let (date, time) = ("[0-9]{4}-[0-9]{2}-[0-9]{2}", "[0-9]{2}:[0-9]{2}:[0-9]{2}");
    Regex::new(&format!("[A-Z][a-z]{{2}} (?<civil>{date} {time}) [-+A-Za-z0-9]+(?::[0-9]{{2}})?|{date}T{time}Z")).ok()
});

/// Such as `Tue 5 Jan 09:00 CET`.
pub fn local_time(time: Timestamp, now: &Zoned) -> String {
    let local = time.to_zoned(now.time_zone().clone());
    local.strftime(if local.year() == now.year() { "%a %-d %b %H:%M %Z" } else { "%a %-d %b %Y %H:%M %Z" }).to_string()
}

/// Such as `5m ago` or `in 2h`, with the local time as a tooltip.
pub fn relative_time(time: Timestamp, now: &Zoned) -> Markup {
    let (title, now) = (local_time(time, now), now.timestamp());
    html! {
        time datetime=(time) title=(title) {
            @if time <= now { (format_elapsed(time, now)) " ago" } @else { "in " (format_elapsed(now, time)) }
        }
    }
}

/// Both at once, for a time that people plan by. A phone shows no tooltip.
pub fn full_time(time: Timestamp, now: &Zoned) -> Markup {
    html! { (local_time(time, now)) " (" (relative_time(time, now)) ")" }
}

/// A message of the hub's, with its times in the viewer's zone. A zone's abbreviation is ambiguous, so a time that has
/// one is converted only if it is the end of `wait`.
pub fn in_viewers_zone(message: &str, wait: Option<&Waiting>, now: &Zoned) -> String {
    let ends = wait.into_iter().flat_map(|wait| wait.until.iter().chain(&wait.goes_on_at)).map(|time| time.0);
    let convert = |found: &Captures| {
        let whole = found.get(0).map_or("", |it| it.as_str());
        let time = match found.name("civil") {
            Some(civil) => {
                civil.as_str().parse().ok().and_then(|civil| ends.clone().find(|end| may_read_as(*end, civil)))
            }
            None => whole.parse().ok(),
        };
        time.map_or_else(|| whole.to_owned(), |time| local_time(time, now))
    };
    TIME_IN_A_MESSAGE.as_ref().map_or_else(|| message.to_owned(), |it| it.replace_all(message, convert).into_owned())
}

/// Whether a clock in some zone shows `civil` at `time`, which the hub may have rounded up.
fn may_read_as(time: Timestamp, civil: DateTime) -> bool {
    let offset = civil.duration_since(Offset::UTC.to_datetime(time)).as_secs();
    offset.abs() <= 14 * 3600 + 1 && (offset + 1).rem_euclid(15 * 60) <= 1
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;

    #[test]
    fn the_times_in_a_message_are_in_the_viewers_zone_where_they_are_certain() {
        let now = "2027-01-04T12:00[America/New_York]".parse().unwrap();
        let wait = Waiting { until: Some(Time("2027-01-05T08:00:00Z".parse().unwrap())), ..Waiting::default() };
        let cases = [
            ("closed until Tue 2027-01-05 09:00:00 CET (frozen)", "closed until Tue 5 Jan 03:00 EST (frozen)"),
            ("due at Tue 2027-01-05 13:45:00 +0545: soon", "due at Tue 5 Jan 03:00 EST: soon"),
            ("due at Tue 2027-01-05 07:59:59 UTC", "due at Tue 5 Jan 03:00 EST"),
            ("since 2026-12-31T23:00:00Z.", "since Thu 31 Dec 2026 18:00 EST."),
            ("since Fri 2027-01-01 09:00:00 CET", "since Fri 2027-01-01 09:00:00 CET"),
            ("since 2027-13-45T99:00:00Z", "since 2027-13-45T99:00:00Z"),
        ];
        for (message, expected) in cases {
            assert_eq!(in_viewers_zone(message, Some(&wait), &now), expected);
        }
    }
}
