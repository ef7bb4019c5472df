//! The dates and times that an event states, and their readings on the event's own clock.

use ical::recur::IcalRecurDateTime;
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::syntax::{Property, quoted};
use super::zones::Zones;

/// Each time in a list gets a copy of the list's `TZID`, so a long one would take gigabytes. Real names have under 100.
const MAX_ZONE_NAME_BYTES: usize = 256;

/// A value such as `20271224`, `20271224T120000` or `20271224T110000Z`.
pub struct WrittenTime {
    pub civil: DateTime,
    pub form: Form,
}

#[derive(PartialEq)]
pub enum Form {
    Date,
    /// A time without a zone.
    Floating,
    Utc,
    /// A time in the zone with this `TZID`.
    Zoned(String),
}

impl WrittenTime {
    pub fn of(property: Property) -> Result<Self, String> {
        Self::parse(property.name, &property.value(), property.parameter("TZID").as_deref())
    }

    pub fn parse(field: &str, text: &str, zone: Option<&str>) -> Result<Self, String> {
        let text = text.trim();
        let civil = IcalRecurDateTime::parse(text).ok().and_then(to_jiff).ok_or_else(|| {
            format!("{field} {} is not a date or a time: write it like 20271224 or 20271224T120000Z", quoted(text))
        })?;
        let form = match zone {
            _ if !text.contains(['T', 't']) => Form::Date,
            _ if text.ends_with(['Z', 'z']) => Form::Utc,
            Some(name) if name.len() > MAX_ZONE_NAME_BYTES => {
                let fix = "use one such as Europe/Berlin";
                return Err(format!("the TZID of {field} is longer than {MAX_ZONE_NAME_BYTES} bytes: {fix}"));
            }
            Some(name) => Form::Zoned(name.to_owned()),
            None => Form::Floating,
        };
        Ok(Self { civil, form })
    }

    pub fn is_midnight(&self) -> bool {
        self.civil.time() == Time::midnight()
    }

    /// `None` for a date, or a time without a zone.
    pub fn zone(&self, zones: &Zones) -> Result<Option<TimeZone>, String> {
        match &self.form {
            Form::Date | Form::Floating => Ok(None),
            Form::Utc => Ok(Some(TimeZone::UTC)),
            Form::Zoned(name) => zones.get(name).map(Some).ok_or_else(|| {
                let fix = "use a TZID such as Europe/Berlin, or make it an all-day event";
                format!("the time zone {} is unknown, and the file has no yearly rules for it: {fix}", quoted(name))
            }),
        }
    }
}

/// The clock that an event repeats by.
pub struct EventClock<'a> {
    pub is_all_day: bool,
    /// The zone of the event's start, if it has one.
    pub zone: Option<TimeZone>,
    pub zones: &'a Zones,
}

impl EventClock<'_> {
    /// What this clock shows at `time`.
    pub fn reading(&self, time: &WrittenTime) -> Result<DateTime, String> {
        if self.is_all_day && time.form != Form::Utc {
            return Ok(time.civil);
        }
        Ok(match (time.zone(self.zones)?, &self.zone) {
            (Some(from), Some(to)) if from != *to => to.to_datetime(timestamp(&from, time.civil)),
            (Some(_), None) if self.is_all_day => local_midnight(time.civil),
            _ => time.civil,
        })
    }
}

/// For all-day events, Outlook and Google write a local midnight in UTC, or the second before it, and name no zone.
/// This finds that midnight, for any zone from UTC-10 to UTC+13.
fn local_midnight(utc: DateTime) -> DateTime {
    let early_by = SignedDuration::from_secs((utc.second() == 59).into());
    utc.saturating_add(early_by + SignedDuration::from_hours(13)).start_of_day().saturating_sub(early_by)
}

/// The year 9999, which people write for "never", ends after the last `Timestamp`.
pub fn timestamp(zone: &TimeZone, civil: DateTime) -> Timestamp {
    zone.to_timestamp(civil).unwrap_or(Timestamp::MAX)
}

pub fn to_jiff(time: IcalRecurDateTime) -> Option<DateTime> {
    // A leap second is read as the second before it.
    let [month, day, hour, minute, second] =
        [time.month, time.day, time.hour, time.minute, time.second.min(59)].map(u8::cast_signed);
    DateTime::new(time.year.try_into().ok()?, month, day, hour, minute, second, 0).ok()
}

pub fn from_jiff(time: DateTime) -> IcalRecurDateTime {
    let [month, day, hour, minute, second] =
        [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(i8::cast_unsigned);
    IcalRecurDateTime { year: time.year().into(), month, day, hour, minute, second }
}
