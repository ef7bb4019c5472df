//! A duration in the config file that may be as long as a month.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct LongInterval(pub Duration);

impl TryFrom<String> for LongInterval {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let allowed = SignedDuration::from_secs(1)..=SignedDuration::from_hours(720);
        let duration = text.parse().and_then(|span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
        let duration = duration.ok().filter(|duration| allowed.contains(duration));
        let period = duration.map(|duration| Self(SignedDuration::unsigned_abs(duration)));
        period.ok_or_else(|| format!("{text:?} is not a duration from 1s to 30d: write it like 1h or 7d"))
    }
}

#[cfg(test)]
#[test]
fn days_may_be_written_as_in_a_calendar() {
    let hours = |text: &str| LongInterval::try_from(text.to_owned()).ok().map(|it| it.0.as_secs() / 3600);
    assert_eq!(
        ["7d", "1d12h", "720h", "1.5h", "31d", "-1d", "1mo", "7"].map(hours),
        [Some(168), Some(36), Some(720), Some(1), None, None, None, None]
    );
}
