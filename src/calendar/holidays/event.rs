//! When one `VEVENT` takes place.

use std::collections::BTreeSet;
use std::ops::Range;

use ical::value::duration::IcalDuration;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::budget::Budget;
use super::rule;
use super::syntax::{Component, Property, quoted};
use super::times::{EventClock, Form, WrittenTime, timestamp};
use super::zones::{Zones, iana_zone};
use crate::api::names::abridge;

/// A longer summary is cut short, since every release that waits for the event shows it.
const MAX_SUMMARY: usize = 80;

const SECONDS_PER_DAY: i64 = 24 * 60 * 60;

#[derive(Clone, Copy)]
pub struct Event<'a>(pub Component<'a>);

/// The start of the occurrence that an event replaces. An error counts only if the series is in the file.
pub type ReplacedStart = Result<WrittenTime, String>;

pub struct Series {
    pub occurrences: Vec<Occurrence>,
    /// Whether a rule goes on after the last occurrence that is listed.
    pub goes_past_horizon: bool,
}

pub enum Occurrence {
    Days(Range<Date>),
    Local(Range<DateTime>),
    Exact(Range<Timestamp>),
}

/// How long each occurrence lasts: first `on_the_clock`, which stretches when the clocks change, and then `elapsed`.
#[derive(Clone, Copy, Default)]
struct Length {
    on_the_clock: SignedDuration,
    elapsed: SignedDuration,
}

/// The occurrences that were deleted or moved.
#[derive(Default)]
struct Exceptions {
    dates: BTreeSet<Date>,
    starts: BTreeSet<DateTime>,
}

impl Event<'_> {
    /// The summary on one line.
    pub fn summary(self) -> String {
        let text = self.0.property("SUMMARY").map(Property::text).unwrap_or_default();
        let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
        let summary = abridge(&Vec::from_iter(words).join(" "), MAX_SUMMARY);
        if summary.is_empty() { "unnamed".to_owned() } else { summary }
    }

    /// Names the event in an error.
    pub fn label(self) -> String {
        let start = self.0.property("DTSTART").and_then(|start| WrittenTime::of(start).ok());
        let date = start.map(|start| format!(" of {}", start.civil.date())).unwrap_or_default();
        format!("the event {:?}{date}", self.summary())
    }

    pub fn uid(self) -> String {
        self.0.property("UID").map(Property::value).unwrap_or_default()
    }

    pub fn is_cancelled(self) -> bool {
        self.0.says("STATUS", "CANCELLED")
    }

    /// Whether this is an edited or cancelled occurrence of the series with the same `UID`.
    pub fn replaces_an_occurrence(self) -> bool {
        self.0.property("RECURRENCE-ID").is_some()
    }

    /// `None` unless the event [replaces an occurrence](Self::replaces_an_occurrence).
    pub fn replaced_start(self) -> Option<ReplacedStart> {
        let property = self.0.property("RECURRENCE-ID")?;
        Some(check_no_range(property).and_then(|()| WrittenTime::of(property)))
    }

    /// Lists the occurrences, apart from the `replaced` ones.
    pub fn expand(self, replaced: &[ReplacedStart], zones: &Zones, budget: &mut Budget) -> Result<Series, String> {
        self.check_properties()?;
        let start = WrittenTime::of(self.0.property("DTSTART").ok_or("it has no start: give it a DTSTART")?)?;
        let end = self.0.property("DTEND").map(WrittenTime::of).transpose()?;
        let duration = self.0.property("DURATION").map(parse_duration).transpose()?;
        let is_all_day = self.is_all_day(&start, end.as_ref(), duration);
        let zone = if is_all_day { start.zone(zones).unwrap_or_default() } else { start.zone(zones)? };
        let clock = EventClock { is_all_day, zone, zones };
        let length = match &end {
            Some(end) => length_between(&start, end, &clock)?,
            None => duration.unwrap_or_default(),
        };
        if length.on_the_clock.is_negative() || length.elapsed.is_negative() {
            return Err("it ends before it starts: correct its DTEND or DURATION".to_owned());
        }
        let (starts, goes_past_horizon) = self.starts(start.civil, &clock, budget)?;
        let Exceptions { dates, starts: excepted } = self.exceptions(replaced, &clock, budget)?;
        let kept = starts.into_iter().filter(|start| !dates.contains(&start.date()) && !excepted.contains(start));
        Ok(Series { occurrences: kept.map(|start| occurrence(start, length, &clock)).collect(), goes_past_horizon })
    }

    fn check_properties(self) -> Result<(), String> {
        let is_repeated = |name: &&'static str| self.0.properties(name).nth(1).is_some();
        if let Some(name) = ["DTSTART", "DTEND", "DURATION"].into_iter().find(is_repeated) {
            return Err(format!("it has more than one {name}: remove the others"));
        }
        if self.0.property("EXRULE").is_some() {
            return Err("EXRULE is not supported: list the exceptions with EXDATE".to_owned());
        }
        Ok(())
    }

    /// Outlook may write an all-day event as midnight to midnight in a zone of Windows, and mostly marks it as such.
    fn is_all_day(self, start: &WrittenTime, end: Option<&WrittenTime>, duration: Option<Length>) -> bool {
        const MARK: &str = "X-MICROSOFT-CDO-ALLDAYEVENT";
        let ends_at_midnight = match (end, duration) {
            (Some(end), _) => end.is_midnight(),
            (None, duration) => duration.is_none_or(|length| length.elapsed.as_secs() % SECONDS_PER_DAY == 0),
        };
        match &start.form {
            Form::Date => true,
            _ if !start.is_midnight() || !ends_at_midnight => false,
            _ if self.0.property(MARK).is_some() => self.0.says(MARK, "TRUE"),
            Form::Floating => true,
            Form::Zoned(name) => iana_zone(name).is_none(),
            Form::Utc => false,
        }
    }

    /// The start of each occurrence on the event's clock, and whether a rule goes on after them.
    fn starts(self, first: DateTime, clock: &EventClock, budget: &mut Budget) -> Result<(Vec<DateTime>, bool), String> {
        budget.count_date()?;
        let (mut starts, mut goes_past_horizon) = (vec![first], false);
        // Some programs copy the rule of a series into its edited occurrences.
        if self.replaces_an_occurrence() {
            return Ok((starts, goes_past_horizon));
        }
        for property in self.0.properties("RRULE") {
            let repeats = rule::expand(&property.value(), first, clock, budget)?;
            starts.extend(repeats.starts);
            goes_past_horizon |= repeats.goes_past_horizon;
        }
        for property in self.0.properties("RDATE") {
            for time in listed_times(property, budget)? {
                let is_a_date = time.form == Form::Date;
                starts.push(if is_a_date {
                    time.civil.date().to_datetime(first.time())
                } else {
                    clock.reading(&time)?
                });
            }
        }
        Ok((starts, goes_past_horizon))
    }

    fn exceptions(
        self,
        replaced: &[ReplacedStart],
        clock: &EventClock,
        budget: &mut Budget,
    ) -> Result<Exceptions, String> {
        let mut exceptions = Exceptions::default();
        if self.replaces_an_occurrence() {
            return Ok(exceptions);
        }
        for property in self.0.properties("EXDATE") {
            check_no_range(property)?;
            listed_times(property, budget)?.iter().try_for_each(|time| exceptions.add(time, clock))?;
        }
        for start in replaced {
            budget.count_date()?;
            exceptions.add(start.as_ref()?, clock)?;
        }
        Ok(exceptions)
    }
}

impl Exceptions {
    fn add(&mut self, time: &WrittenTime, clock: &EventClock) -> Result<(), String> {
        let start = clock.reading(time)?;
        if clock.is_all_day || time.form == Form::Date {
            self.dates.insert(start.date());
        } else {
            self.starts.insert(start);
        }
        Ok(())
    }
}

fn check_no_range(property: Property) -> Result<(), String> {
    if property.parameter("RANGE").is_some() {
        let fix = "end the series there, and start another";
        return Err(format!("a change to all later occurrences (RANGE) is not supported: {fix}"));
    }
    Ok(())
}

fn listed_times(property: Property, budget: &mut Budget) -> Result<Vec<WrittenTime>, String> {
    let (values, zone) = (property.value(), property.parameter("TZID"));
    let parse = |text| {
        budget.count_date()?;
        WrittenTime::parse(property.name, text, zone.as_deref())
    };
    values.split(',').map(parse).collect()
}

fn parse_duration(property: Property) -> Result<Length, String> {
    let text = property.value();
    // The parser would take a number without a unit as nothing, and a month as a minute.
    let upper = text.to_ascii_uppercase();
    let is_clear = upper.ends_with(['W', 'D', 'H', 'M', 'S']) && !upper.split('T').take(1).any(|it| it.contains('M'));
    let parts = IcalDuration::from(text.as_str()).nominal().filter(|_| is_clear);
    let (days, seconds) = parts.ok_or_else(|| format!("DURATION {} is not valid: write it like P1D", quoted(&text)))?;
    Ok(Length {
        on_the_clock: SignedDuration::from_secs(days.saturating_mul(SECONDS_PER_DAY)),
        elapsed: SignedDuration::from_secs(seconds),
    })
}

fn length_between(start: &WrittenTime, end: &WrittenTime, clock: &EventClock) -> Result<Length, String> {
    let Some(zone) = clock.zone.as_ref().filter(|_| !clock.is_all_day) else {
        return Ok(Length { on_the_clock: end.civil.duration_since(start.civil), ..Length::default() });
    };
    let end = timestamp(end.zone(clock.zones)?.as_ref().unwrap_or(zone), end.civil);
    Ok(Length { elapsed: end.duration_since(timestamp(zone, start.civil)), ..Length::default() })
}

fn occurrence(start: DateTime, length: Length, clock: &EventClock) -> Occurrence {
    let end_on_the_clock = start.saturating_add(length.on_the_clock);
    let local_end = end_on_the_clock.saturating_add(length.elapsed);
    match &clock.zone {
        _ if clock.is_all_day => Occurrence::Days(whole_days(start, local_end)),
        None => Occurrence::Local(start..local_end),
        Some(zone) => Occurrence::Exact(timestamp(zone, start)..later_by(zone, end_on_the_clock, length.elapsed)),
    }
}

/// The days that the period touches, and at least the first: some programs end a one-day event on its own date.
fn whole_days(start: DateTime, end: DateTime) -> Range<Date> {
    let day_after = |time: DateTime| time.date().tomorrow().unwrap_or(Date::MAX);
    let end = if end.time() == Time::midnight() { end.date() } else { day_after(end) };
    start.date()..end.max(day_after(start))
}

fn later_by(zone: &TimeZone, time: DateTime, elapsed: SignedDuration) -> Timestamp {
    timestamp(zone, time).checked_add(elapsed).unwrap_or(Timestamp::MAX)
}
