//! Holidays, read from an iCalendar file.
//!
//! Start at [`Holidays::parse`]. It lists every occurrence at once, so that a lookup is a binary search.

mod budget;
mod event;
mod periods;
mod rule;
mod syntax;
mod times;
mod zones;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::civil::{Date, DateTime};

use budget::Budget;
use event::{Event, Occurrence, ReplacedStart};
use periods::{Period, Periods};
use rule::HORIZON;
use syntax::Component;
use zones::Zones;

/// The events of one iCalendar file.
#[derive(Debug, PartialEq)]
pub struct Holidays {
    days: Periods<Date>,
    /// Events with times but no zone, which go by the calendar's clock.
    local: Periods<DateTime>,
    exact: Periods<Timestamp>,
}

/// The start or the end of a holiday.
#[derive(Clone, Copy)]
pub enum Edge {
    /// A time on the calendar's clock.
    Local(DateTime),
    Exact(Timestamp),
}

pub struct Holiday<'a> {
    pub summary: &'a str,
    pub end: Edge,
}

impl Holidays {
    /// Reads an iCalendar file. The error names the event that cannot be read, and the fix.
    pub fn parse(text: &str) -> Result<Self, String> {
        // Each of several files that were joined may start with a byte order mark.
        let text = text.replace('\u{feff}', "");
        // Some editors on the Mac end lines with a carriage return alone.
        let text = if text.trim().contains('\n') { text } else { text.replace('\r', "\n") };
        let calendars = syntax::parse(&text)?;
        let components = Vec::from_iter(calendars.iter().flat_map(|calendar| Component(calendar).children()));
        if components.iter().any(|component| component.is("VFREEBUSY")) {
            return Err("it has free and busy times (VFREEBUSY): export the calendar with its events".to_owned());
        }
        let events = Vec::from_iter(components.iter().copied().filter(|it| it.is("VEVENT")).map(Event));
        Self::from_events(&events, &Zones::new(&components))
    }

    fn from_events(events: &[Event], zones: &Zones) -> Result<Self, String> {
        // Each is read once, since any number of series may have the same UID.
        let mut replaced_by_uid = BTreeMap::<String, Vec<ReplacedStart>>::new();
        for (uid, start) in events.iter().filter_map(|event| Some(event.uid()).zip(event.replaced_start())) {
            replaced_by_uid.entry(uid).or_default().push(start);
        }
        let (mut days, mut local, mut exact) = (Vec::new(), Vec::new(), Vec::new());
        let mut budget = Budget::default();
        for event in events.iter().filter(|event| !event.is_cancelled()) {
            let replaced = replaced_by_uid.get(&event.uid()).map_or(&[][..], Vec::as_slice);
            let series = event.expand(replaced, zones, &mut budget);
            let series = series.map_err(|error| format!("{}: {error}", event.label()))?;
            let name = Arc::<str>::from(event.summary());
            for occurrence in series.occurrences {
                let summary = name.clone();
                match occurrence {
                    Occurrence::Days(range) => days.push(Period { range, summary }),
                    Occurrence::Local(range) => local.push(Period { range, summary }),
                    Occurrence::Exact(range) => exact.push(Period { range, summary }),
                }
            }
            if series.goes_past_horizon {
                // A day that may be a holiday is closed.
                let summary = format!("repeating events are not listed from {HORIZON} on").into();
                days.push(Period { range: HORIZON..Date::MAX, summary });
            }
        }
        Ok(Self { days: Periods::new(days), local: Periods::new(local), exact: Periods::new(exact) })
    }

    /// The holiday at `time`, when the calendar's clock shows `local`.
    pub(super) fn at(&self, time: Timestamp, local: DateTime) -> Option<Holiday<'_>> {
        let all_day = self.days.at(local.date()).map(|it| (&it.summary, Edge::Local(it.range.end.into())));
        let (summary, end) = all_day
            .or_else(|| self.local.at(local).map(|it| (&it.summary, Edge::Local(it.range.end))))
            .or_else(|| self.exact.at(time).map(|it| (&it.summary, Edge::Exact(it.range.end))))?;
        Some(Holiday { summary, end })
    }

    pub(super) fn closes_whole_day(&self, date: Date) -> bool {
        self.days.at(date).is_some()
    }

    /// The next start or end of each kind of event.
    pub(super) fn next_edges(&self, time: Timestamp, local: DateTime) -> impl Iterator<Item = Edge> {
        let midnight = self.days.next_edge(local.date()).map(|date| Edge::Local(date.into()));
        [midnight, self.local.next_edge(local).map(Edge::Local), self.exact.next_edge(time).map(Edge::Exact)]
            .into_iter()
            .flatten()
    }
}
