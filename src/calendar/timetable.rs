//! Whether a calendar is open at a given time, and when that changes.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use jiff::civil::{Date, DateTime};
use jiff::tz::{self, AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp, Zoned};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use parking_lot::Mutex;

use super::Offset;
use super::holidays::{Edge, Holiday, Holidays};
use super::weekly_hours::WeeklyHours;
use crate::api::{ApprovalPolicy, ClampedTime, Freeze, Param, ReleaseCalendarSpec, SkipDay, Window};

const DEFAULT_BATCH_WINDOW: SignedDuration = SignedDuration::from_secs(15);

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// If weekdays and hours do not close a calendar within this long, they never do. It is over two weeks because the
/// clocks may jump over the only closed minutes of one.
const OVER_TWO_WEEKS: SignedDuration = SignedDuration::from_hours(15 * 24);

/// The time zone, weekdays, hours, skip days, holidays and freezes of a calendar or a window, validated.
#[derive(Debug)]
pub struct Timetable {
    zone: TimeZone,
    weekly: WeeklyHours,
    /// The params of each entry of `hours`.
    params: Vec<Vec<Param>>,
    skip_days: BTreeSet<Date>,
    /// Whether the spec names any files of holidays, which only `with_holidays` supplies.
    names_holidays: bool,
    holidays: Result<Vec<Arc<Holidays>>, String>,
    freezes: Vec<Freeze>,
    pub batch_window: SignedDuration,
    /// The start and the result of the last search for an opening. Years of skip days or holidays make the search slow,
    /// and every waiting release needs it.
    last_search: Mutex<Option<(Timestamp, Option<Timestamp>)>>,
}

/// Why a calendar is closed.
#[derive(Debug, PartialEq)]
pub enum ClosedReason<'a> {
    /// Why a file of holidays cannot be read.
    HolidaysUnreadable(&'a str),
    Frozen(&'a Freeze),
    SkipDay(Date),
    /// The event's summary.
    Holiday(&'a str),
    OutOfHours,
}

impl Timetable {
    /// A calendar's timetable, without its holidays. The error names the field.
    pub fn new(spec: &ReleaseCalendarSpec) -> Result<Self, String> {
        let in_spec = |error| format!("spec.{error}");
        check_durations(spec).map_err(in_spec)?;
        for (position, environment) in spec.environments.iter().enumerate() {
            let window = environment.window.as_ref().map(|window| Self::for_window(None, window)).transpose();
            window.map_err(|error| format!("spec.environments[{position}].window.{error}"))?;
        }
        let batch_window = spec.batch_window.as_deref().map(Offset::duration).transpose();
        let batch_window = batch_window.map_err(|error| format!("spec.batchWindow: {error}"))?;
        let hours = spec.hours.iter().map(|hours| (&hours.from, &hours.to));
        let weekly = WeeklyHours::new(&spec.weekdays, hours).map_err(in_spec)?;
        Ok(Self {
            params: spec.hours.iter().map(|hours| hours.params.clone()).collect(),
            names_holidays: !spec.holidays.is_empty(),
            freezes: spec.freezes.clone(),
            batch_window: batch_window.unwrap_or(DEFAULT_BATCH_WINDOW),
            ..Self::from_rules(spec.time_zone.as_ref(), weekly, &spec.skip_days).map_err(in_spec)?
        })
    }

    /// The timetable of an environment's window, without its holidays. The error names the field inside the window.
    pub fn for_window(time_zone: Option<&IntOrString>, window: &Window) -> Result<Self, String> {
        let weekly = WeeklyHours::new(&window.weekdays, window.hours.iter().map(|hours| (&hours.from, &hours.to)))?;
        Ok(Self {
            names_holidays: !window.holidays.is_empty(),
            ..Self::from_rules(time_zone, weekly, &window.skip_days)?
        })
    }

    fn from_rules(time_zone: Option<&IntOrString>, weekly: WeeklyHours, skip_days: &[SkipDay]) -> Result<Self, String> {
        let date = |SkipDay(text): &SkipDay| {
            text.parse().map_err(|_| format!("skipDays: {text:?} is not a date: write it like 2027-05-06"))
        };
        Ok(Self {
            zone: time_zone.map_or(Ok(TimeZone::UTC), parse_time_zone).map_err(|error| format!("timeZone: {error}"))?,
            weekly,
            params: Vec::new(),
            skip_days: skip_days.iter().map(date).collect::<Result<_, _>>()?,
            names_holidays: false,
            holidays: Ok(Vec::new()),
            freezes: Vec::new(),
            batch_window: DEFAULT_BATCH_WINDOW,
            last_search: Mutex::default(),
        })
    }

    /// Sets the holidays. With an error, which says why a file cannot be read, the timetable is always closed.
    pub fn with_holidays(self, holidays: Result<Vec<Arc<Holidays>>, String>) -> Self {
        Self { holidays, last_search: Mutex::default(), ..self }
    }

    /// Also closes the timetable during these periods.
    pub fn closed_during(mut self, periods: impl Iterator<Item = Range<Timestamp>>) -> Self {
        let freeze = |Range { start, end }| Freeze { from: ClampedTime(start), to: ClampedTime(end), reason: None };
        self.freezes.extend(periods.map(freeze));
        Self { last_search: Mutex::default(), ..self }
    }

    /// The holidays that begin after `time`, each with its summary. Those that overlap come in several parts.
    pub fn holidays_after(&self, time: Timestamp) -> impl Iterator<Item = (Range<Timestamp>, &str)> {
        let next_edge = |time: &Timestamp| {
            let edges = self.holiday_files().flat_map(|file| file.next_edges(*time, self.zone.to_datetime(*time)));
            edges.filter_map(|edge| self.time_of(edge, *time)).filter(|edge| edge > time).min()
        };
        std::iter::successors(next_edge(&time), next_edge)
            .filter_map(move |start| Some((start..next_edge(&start)?, self.holiday_at(start)?.summary)))
    }

    /// The rules in words, such as `Mon to Thu, 09:30 to 16:00 (6 h 30 min), Europe/Berlin`.
    pub fn describe(&self) -> String {
        let zone = match self.zone.iana_name() {
            Some(name) => name.to_owned(),
            None => format!("UTC{}", self.zone.to_offset(Timestamp::UNIX_EPOCH)),
        };
        let count = |count, noun| (count > 0).then(|| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }));
        let holidays = self.has_holidays().then(|| "holidays".to_owned());
        let exceptions = [count(self.skip_days.len(), "skip day"), count(self.freezes.len(), "freeze"), holidays];
        let exceptions = Vec::from_iter(exceptions.into_iter().flatten()).join(" and ");
        let except = if exceptions.is_empty() { "" } else { ", except for " };
        format!("{}, {zone}{except}{exceptions}", self.weekly)
    }

    /// Whether there is no rule that could close the calendar.
    pub fn is_always_open(&self) -> bool {
        self.skip_days.is_empty() && self.freezes.is_empty() && !self.has_holidays() && self.weekly.is_always_open()
    }

    pub fn local(&self, time: Timestamp) -> Zoned {
        time.to_zoned(self.zone.clone())
    }

    /// `None` if the calendar is open.
    pub fn closed_reason(&self, time: Timestamp) -> Option<ClosedReason<'_>> {
        let local = self.zone.to_datetime(time);
        if let Err(why) = &self.holidays {
            Some(ClosedReason::HolidaysUnreadable(why))
        } else if let Some(freeze) = self.freezes.iter().find(|freeze| (freeze.from.0..freeze.to.0).contains(&time)) {
            Some(ClosedReason::Frozen(freeze))
        } else if self.skip_days.contains(&local.date()) {
            Some(ClosedReason::SkipDay(local.date()))
        } else if let Some(holiday) = self.holiday_at(time) {
            Some(ClosedReason::Holiday(holiday.summary))
        } else {
            (!self.weekly.is_open(local)).then_some(ClosedReason::OutOfHours)
        }
    }

    /// When the calendar next opens if it is closed, or closes if it is open. `None` if that never happens.
    pub fn next_change(&self, time: Timestamp) -> Option<Timestamp> {
        match self.closed_reason(time) {
            Some(_) => self.next_opening(time),
            None => self.next_closing(time),
        }
    }

    /// The first time in `period` at which the calendar is open. This is for looking ahead, so it leaves the result of
    /// the last search, which is about the present, in its place.
    pub fn first_open_in(&self, period: Range<Timestamp>) -> Option<Timestamp> {
        let opening = match self.last_search_covering(period.start) {
            Some((_, opening)) => opening,
            None => self.search_for_opening(period.clone()),
        };
        opening.filter(|opening| period.contains(opening))
    }

    /// The cause and the fix, for a calendar that is closed and has no [`Self::next_change`].
    pub fn why_it_never_opens(&self) -> &'static str {
        let has_endless_freeze = self.freezes.iter().any(|freeze| freeze.to.0 >= ClampedTime::NEVER);
        if !self.weekly.ever_opens() {
            "from and to are the same in all of its hours: correct them, or remove hours to be open all day"
        } else if self.has_holidays() && !has_endless_freeze {
            "its holidays cover all of its open hours: correct their file"
        } else {
            "it has a freeze that never ends: remove the freeze, or give it an earlier end"
        }
    }

    /// When a freeze, a skip day or a holiday next begins or ends, which may change why the calendar is closed.
    pub fn next_reason_change(&self, time: Timestamp) -> Option<Timestamp> {
        let local = self.zone.to_datetime(time);
        let today = local.date();
        let skip_day = self.skip_days.range(today..).next();
        let midnight = skip_day.and_then(|date| if *date == today { date.tomorrow().ok() } else { Some(*date) });
        let holidays = self.holiday_files().flat_map(|file| file.next_edges(time, local));
        let edges = holidays.chain(midnight.map(|date| Edge::Local(date.into())));
        let freezes = self.freezes.iter().flat_map(|freeze| [freeze.from.0, freeze.to.0]);
        freezes.chain(edges.filter_map(|edge| self.time_of(edge, time))).filter(|edge| *edge > time).min()
    }

    /// The params of the window whose hours include `time`, whatever the day.
    pub fn window_params(&self, time: Timestamp) -> &[Param] {
        let position = self.weekly.position_of(self.zone.to_datetime(time));
        position.and_then(|position| self.params.get(position)).map_or(&[], Vec::as_slice)
    }

    /// `time` plus `offset`. The days that `weekdays`, `skipDays` and all-day holidays close do not count.
    pub fn shift(&self, time: Timestamp, offset: Offset) -> Timestamp {
        let is_open_day = |date| {
            self.weekly.allows_weekday(date)
                && !self.skip_days.contains(&date)
                && !self.holiday_files().any(|file| file.closes_whole_day(date))
        };
        offset
            .apply_to(self.local(time), is_open_day)
            .map_or(ClampedTime::NEVER, |shifted| shifted.min(ClampedTime::NEVER))
    }

    fn has_holidays(&self) -> bool {
        self.names_holidays || !self.holidays.as_ref().is_ok_and(Vec::is_empty)
    }

    fn holiday_files(&self) -> impl Iterator<Item = &Arc<Holidays>> {
        self.holidays.iter().flatten()
    }

    fn holiday_at(&self, time: Timestamp) -> Option<Holiday<'_>> {
        self.holiday_files().find_map(|file| file.at(time, self.zone.to_datetime(time)))
    }

    fn next_opening(&self, time: Timestamp) -> Option<Timestamp> {
        let search = || (time, self.search_for_opening(time..ClampedTime::NEVER));
        let result = self.last_search_covering(time).unwrap_or_else(search);
        self.last_search.lock().insert(result).1
    }

    fn last_search_covering(&self, time: Timestamp) -> Option<(Timestamp, Option<Timestamp>)> {
        self.last_search.lock().filter(|(from, opening)| *from <= time && opening.is_none_or(|opening| time < opening))
    }

    /// The search ends, because skip days, holidays and freezes are finite, and some hours open every week.
    fn search_for_opening(&self, Range { start: mut time, end }: Range<Timestamp>) -> Option<Timestamp> {
        while self.weekly.ever_opens() && time < end {
            time = match self.closed_reason(time) {
                None => return Some(time),
                Some(ClosedReason::HolidaysUnreadable(_)) => return None,
                Some(ClosedReason::Frozen(freeze)) => freeze.to.0,
                Some(ClosedReason::Holiday(_)) => self.end_of_holiday(time)?,
                Some(ClosedReason::SkipDay(_) | ClosedReason::OutOfHours) => self.next_weekly_edge(time)?,
            };
        }
        None
    }

    /// When the holiday at `time` ends, or the clocks change soon after `time`, which may put them back before it.
    fn end_of_holiday(&self, time: Timestamp) -> Option<Timestamp> {
        let end = self.time_of(self.holiday_at(time)?.end, time)?;
        let change = self.next_clock_change(time).filter(|change| change.duration_since(time) < DAY);
        Some(change.map_or(end, |change| change.min(end)))
    }

    fn next_closing(&self, from: Timestamp) -> Option<Timestamp> {
        let next_edge = |time: &Timestamp| {
            let weekly = self.next_weekly_edge(*time).filter(|edge| edge.duration_since(from) < OVER_TWO_WEEKS);
            weekly.into_iter().chain(self.next_reason_change(*time)).min()
        };
        std::iter::successors(next_edge(&from), next_edge).find(|time| self.closed_reason(*time).is_some())
    }

    /// The next midnight, start or end of any hours, or change of the clocks.
    fn next_weekly_edge(&self, time: Timestamp) -> Option<Timestamp> {
        let seconds = self.weekly.seconds_to_next_edge(self.zone.to_datetime(time).time());
        let edge = Timestamp::from_second(time.as_second() + seconds).ok()?;
        Some(self.next_clock_change(time).map_or(edge, |change| change.min(edge)))
    }

    fn next_clock_change(&self, time: Timestamp) -> Option<Timestamp> {
        self.zone.following(time).next().map(|transition| transition.timestamp())
    }

    /// When an edge that lies ahead at `now` is reached.
    fn time_of(&self, edge: Edge, now: Timestamp) -> Option<Timestamp> {
        match edge {
            Edge::Exact(time) => Some(time),
            Edge::Local(local) => self.when_clock_reaches(local, now),
        }
    }

    fn when_clock_reaches(&self, local: DateTime, now: Timestamp) -> Option<Timestamp> {
        let readings = self.zone.to_ambiguous_timestamp(local);
        let (earlier, later) = (readings.earlier().ok()?, readings.later().ok()?);
        match readings.offset() {
            AmbiguousOffset::Gap { .. } => self.next_clock_change(earlier),
            _ => Some(if earlier > now { earlier } else { later }),
        }
    }
}

/// Checks the offsets and durations of the stages and environments. The error names the field.
fn check_durations(spec: &ReleaseCalendarSpec) -> Result<(), String> {
    let check = |field: String, text: Option<&str>| {
        text.map(Offset::duration).transpose().map_err(|error| format!("{field}: {error}"))
    };
    let check_timeout = |owner: String, policy: Option<&ApprovalPolicy>| {
        check(format!("{owner}.approvalPolicy.timeout"), policy.and_then(|policy| policy.timeout.as_deref()))
    };
    for (position, stage) in spec.pipelines.iter().enumerate() {
        let offset = stage.time_offset.as_deref().map(str::parse::<Offset>).transpose();
        offset.map_err(|error| format!("pipelines[{position}].timeOffset: {error}"))?;
        check(format!("pipelines[{position}].soakBefore"), stage.soak_before.as_deref())?;
        check_timeout(format!("pipelines[{position}]"), stage.approval_policy.as_ref())?;
    }
    for (position, environment) in spec.environments.iter().enumerate() {
        check_timeout(format!("environments[{position}]"), environment.approval_policy.as_ref())?;
    }
    Ok(())
}

/// Accepts an IANA name, or whole hours from UTC.
pub fn parse_time_zone(given: &IntOrString) -> Result<TimeZone, String> {
    let name = match given {
        IntOrString::Int(hours) => hours.to_string(),
        IntOrString::String(name) if name.is_empty() => return Ok(TimeZone::UTC),
        IntOrString::String(name) => name.clone(),
    };
    let zone = match name.parse::<i8>() {
        Ok(hours) => tz::Offset::from_hours(hours).ok().filter(|_| (-12..=14).contains(&hours)).map(TimeZone::fixed),
        // Use the bundled database, so that replicas agree whatever their images contain.
        Err(_) => tz::TimeZoneDatabase::bundled().get(&name).ok(),
    };
    zone.ok_or_else(|| format!("{name:?} is not a time zone: write a name like Europe/Berlin, or whole hours from UTC"))
}
