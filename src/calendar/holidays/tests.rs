//! Tests of reading iCalendar files.

use jiff::tz::TimeZone;

use super::*;

/// The zone that Outlook defines for Berlin.
const OUTLOOK_ZONE: &str = "BEGIN:VTIMEZONE|TZID:W. Europe Standard Time|\
    BEGIN:STANDARD|DTSTART:16011028T030000|RRULE:FREQ=YEARLY;BYDAY=-1SU;BYMONTH=10|\
    TZOFFSETFROM:+0200|TZOFFSETTO:+0100|END:STANDARD|\
    BEGIN:DAYLIGHT|DTSTART:16010325T020000|RRULE:FREQ=YEARLY;BYDAY=-1SU;BYMONTH=3|\
    TZOFFSETFROM:+0100|TZOFFSETTO:+0200|END:DAYLIGHT|END:VTIMEZONE";

/// A file with these events. `|` stands for a line break, and `@` for the parameter that names Outlook's zone.
fn file(events: &[&str]) -> String {
    let events = events.iter().map(|lines| format!("BEGIN:VEVENT|{lines}|SUMMARY:Day off|UID:1|END:VEVENT|"));
    format!("BEGIN:VCALENDAR|VERSION:2.0|{OUTLOOK_ZONE}|{}END:VCALENDAR|", String::from_iter(events))
        .replace('@', ";TZID=\"W. Europe Standard Time\"")
        .replace('|', "\r\n")
}

fn parse(events: &[&str]) -> Holidays {
    Holidays::parse(&file(events)).unwrap_or_else(|error| panic!("{events:?}: {error}"))
}

/// The whole days that are closed from 2027 to 2029.
fn days(holidays: &Holidays) -> String {
    let all = Date::constant(2027, 1, 1).series(jiff::Span::new().days(1)).take_while(|date| date.year() < 2030);
    let closed = all.filter(|date| holidays.closes_whole_day(*date));
    Vec::from_iter(closed.map(|date| date.strftime("%y%m%d").to_string())).join(" ")
}

/// The starts and ends, in UTC, of the timed events of 2027.
fn times(holidays: &Holidays) -> String {
    let next = |time: &Timestamp| holidays.exact.next_edge(*time);
    let edges = std::iter::successors(next(&"2027-01-01T00:00Z".parse().unwrap()), next);
    let edges = edges.take_while(|time| TimeZone::UTC.to_datetime(*time).year() == 2027);
    Vec::from_iter(edges.map(|time| time.strftime("%m%dT%H%M").to_string())).join(" ")
}

#[test]
fn an_all_day_event_closes_its_dates_however_it_is_written() {
    let cases = [
        ("DTSTART;VALUE=DATE:20271224|DTEND;VALUE=DATE:20271225", "271224"),
        ("DTSTART;VALUE=DATE:20271224", "271224"),
        ("DTSTART:20271224|DTEND:20271224", "271224"),
        ("dtstart;value=date:20271231 |dtend;value=date:20280103", "271231 280101 280102"),
        ("DTSTART;VALUE=DATE:20271224|DURATION:P2D", "271224 271225"),
        ("DTSTART@:20271224T000000|DTEND@:20271226T000000|X-MICROSOFT-CDO-ALLDAYEVENT:TRUE", "271224 271225"),
        ("DTSTART@:20270328T000000|DTEND@:20270329T000000", "270328"),
        ("DTSTART;TZID=Tokyo Standard Time:20271224T000000|DURATION:PT24H", "271224"),
        ("DTSTART:20271224T000000|DTEND:20271225T000000", "271224"),
        ("DTSTART:20271224|BEGIN:VALARM|TRIGGER:-PT15M|DURATION:P3D|END:VALARM", "271224"),
        ("DTSTART:20291230|DTEND:99991231", "291230 291231"),
        ("DTSTART:20271224|STATUS:CANCELLED", ""),
    ];
    for (event, expected) in cases {
        let holidays = parse(&[event]);
        assert_eq!((days(&holidays).as_str(), times(&holidays).as_str()), (expected, ""), "{event}");
    }
}

#[test]
fn a_rule_repeats_an_event() {
    let cases = [
        ("19701225", "FREQ=YEARLY", "271225 281225 291225"),
        ("20240229", "FREQ=YEARLY", "280229"),
        ("20201225", "FREQ=YEARLY;BYMONTHDAY=25;BYMONTH=12;INTERVAL=2", "281225"),
        ("20201126", "FREQ=YEARLY;BYMONTH=11;BYDAY=4TH", "271125 281123 291122"),
        ("20201126", "FREQ=YEARLY;BYDAY=TH;BYMONTH=11;BYSETPOS=4", "271125 281123 291122"),
        ("20200525", "FREQ=YEARLY;BYMONTH=5;BYDAY=-1MO", "270531 280529 290528"),
        ("20261231", "FREQ=MONTHLY;INTERVAL=12;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1", "271231 281229 291231"),
        ("20261225", "FREQ=YEARLY;COUNT=3", "271225 281225"),
        ("20261225", "FREQ=YEARLY;UNTIL=20281225", "271225 281225"),
        ("20271203", "freq=weekly;count=2;wkst=su;", "271203 271210"),
        // The last day's midnight in Berlin, New York and Auckland, and then the second before each.
        ("20261225", "FREQ=YEARLY;UNTIL=20281224T230000Z", "271225 281225"),
        ("20261225", "FREQ=YEARLY;UNTIL=20281225T050000Z", "271225 281225"),
        ("20261225", "FREQ=YEARLY;UNTIL=20281224T110000Z", "271225 281225"),
        ("20261225", "FREQ=YEARLY;UNTIL=20281224T225959Z", "271225"),
        ("20261225", "FREQ=YEARLY;UNTIL=20281225T045959Z", "271225"),
        ("20261225", "FREQ=YEARLY;UNTIL=20281224T105959Z", "271225"),
    ];
    for (start, rule, expected) in cases {
        assert_eq!(days(&parse(&[&format!("DTSTART;VALUE=DATE:{start}|RRULE:{rule}")])), expected, "{rule}");
    }
}

#[test]
fn single_occurrences_can_be_added_deleted_moved_and_cancelled() {
    let yearly = |more: &str| format!("DTSTART;VALUE=DATE:20270501|RRULE:FREQ=YEARLY|{more}");
    let cases = [
        ("EXDATE;VALUE=DATE:20270501,20290501", None, "280501"),
        ("EXDATE@:20280501T000000|EXDATE:20290430T220000Z", None, "270501"),
        ("RDATE;VALUE=DATE:20270603,20270604", None, "270501 270603 270604 280501 290501"),
        ("SEQUENCE:0", Some("RECURRENCE-ID;VALUE=DATE:20280501|DTSTART:20280502"), "270501 280502 290501"),
        ("SEQUENCE:0", Some("RECURRENCE-ID@:20280501T000000|STATUS:CANCELLED"), "270501 290501"),
    ];
    for (more, edit, expected) in cases {
        let series = yearly(more);
        let events = Vec::from_iter(edit.into_iter().chain([series.as_str()]));
        assert_eq!(days(&parse(&events)), expected, "{events:?}");
    }
}

#[test]
fn a_timed_event_goes_by_its_own_zone() {
    let weekly = "DTSTART@:20270319T120000|DTEND@:20270319T130000|RRULE:FREQ=WEEKLY;UNTIL=20270402T100000Z";
    let cases = [
        ("DTSTART:20271224T110000Z|DTEND:20271224T170000Z", "1224T1100 1224T1700"),
        ("DTSTART;TZID=America/New_York:20270702T120000|DURATION:PT90M", "0702T1600 0702T1730"),
        ("DTSTART@:20271030T120000|DURATION:P1D", "1030T1000 1031T1100"),
        ("DTSTART@:20271224T120000|DTEND;TZID=Asia/Tokyo:20271225T120000", "1224T1100 1225T0300"),
        ("DTSTART@:20271224T000000|DTEND@:20271225T000000|X-MICROSOFT-CDO-ALLDAYEVENT:FALSE", "1223T2300 1224T2300"),
        (weekly, "0319T1100 0319T1200 0326T1100 0326T1200 0402T1000 0402T1100"),
        (&format!("{weekly}|EXDATE:20270326T110000Z|EXDATE;VALUE=DATE:20270319"), "0402T1000 0402T1100"),
        ("DTSTART:20271224T110000Z", ""),
    ];
    for (event, expected) in cases {
        let holidays = parse(&[event]);
        assert_eq!((times(&holidays).as_str(), days(&holidays).as_str()), (expected, ""), "{event}");
    }
}

#[test]
fn a_zone_from_outlook_agrees_with_the_database_all_year() {
    let daily = |zone| format!("DTSTART{zone}:20270101T023000|DURATION:PT1H|RRULE:FREQ=DAILY;COUNT=800");
    assert_eq!(parse(&[&daily("@")]), parse(&[&daily(";TZID=Europe/Berlin")]));

    let renamed = file(&[&daily("@")])
        .replace("TZID:W. Europe Standard Time", r"TZID:(UTC+01:00) Amsterdam\, Berlin")
        .replace("W. Europe Standard Time", "(UTC+01:00) Amsterdam, Berlin");
    assert_eq!(Holidays::parse(&renamed), Ok(parse(&[&daily("@")])));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = file(&["DTSTART;VALUE=DATE:20271225|RRULE:FREQ=YEARLY", "DTSTART@:20271224T120000|DURATION:PT6H"]);
    let variants = [
        format!("\u{feff}{clean}"),
        clean.replace("\r\n", "\n"),
        clean.replace("\r\n", "\r"),
        clean.replace("\r\n", "\r") + "\n",
        clean.replace("\r\n", "\r\n\r\n"),
        format!("\r\n{}", clean.trim_end()),
        clean.replace("Day off", "Day \r\n off").replace("FREQ=", "FR\r\n\tEQ=").replace("DTSTART", "DT\n START"),
        format!("\u{feff}{clean}\u{feff}{clean}"),
    ];
    for variant in variants {
        assert_eq!(Holidays::parse(&variant).unwrap(), Holidays::parse(&clean).unwrap(), "{variant}");
    }
}

#[test]
fn a_summary_becomes_one_short_line() {
    let long = "ä".repeat(200);
    let cases = [(r"Tag\, frei; ganz\nund gar", "Tag, frei; ganz und gar"), ("\u{1b}[2J", "[2J"), ("", "unnamed")];
    for (written, shown) in cases.into_iter().chain([(long.as_str(), format!("{}…", "ä".repeat(38)).as_str())]) {
        let holidays = parse(&[&format!("DTSTART:20271224|SUMMARY;LANGUAGE=de:{written}")]);
        assert_eq!(&*holidays.days.at(Date::constant(2027, 12, 24)).unwrap().summary, shown);
    }
}

#[test]
fn an_event_that_cannot_be_evaluated_is_an_error_that_names_it() {
    let cases = [
        ("DTEND:20271224", "give it a DTSTART"),
        ("DTSTART:2027-12-24", "write it like 20271224"),
        ("DTSTART:20270230", "write it like 20271224"),
        ("DTSTART:20271224|DTSTART:20271225", "more than one DTSTART"),
        ("DTSTART:20271224|DTEND:20271223", "of 2027-12-24: it ends before it starts"),
        ("DTSTART:20271224|DURATION:-P1D", "ends before it starts"),
        ("DTSTART:20271224|DURATION:P1M", "write it like P1D"),
        ("DTSTART:20271224|DURATION:P2", "write it like P1D"),
        ("DTSTART;TZID=Mars:20271224T120000|DURATION:PT1H", "the time zone \"Mars\" is unknown"),
        ("DTSTART:20271224|RRULE:FREQ=YEARLY;BYEASTER=1", "\"BYEASTER=1\" is not supported"),
        ("DTSTART:20271224|RRULE:RSCALE=HEBREW;FREQ=YEARLY", "\"RSCALE=HEBREW\" is not supported"),
        ("DTSTART:20271224|RRULE:FREQ=SECONDLY", "more often than daily"),
        ("DTSTART:20271224|RRULE:FREQ=WEEKLY;BYDAY=2MO", "list the dates as events"),
        ("DTSTART:20271224|RRULE:FREQ=YEARLY;INTERVAL=0", "list the dates as events"),
        ("DTSTART:20271224|RRULE:", "list the dates as events"),
        ("DTSTART:20271224|EXRULE:FREQ=YEARLY", "with EXDATE"),
        ("DTSTART:20271224|RDATE;VALUE=PERIOD:20281224T000000Z/P1D", "RDATE"),
        ("DTSTART:20271224|RECURRENCE-ID;RANGE=THISANDFUTURE:20271225", "end the series there"),
        ("DTSTART:19000101|RRULE:FREQ=DAILY", "more than 50000 occurrences"),
    ];
    for (event, expected) in cases {
        let error = Holidays::parse(&file(&["DTSTART:20261225|RRULE:FREQ=YEARLY", event])).unwrap_err();
        assert!(error.starts_with("the event \"Day off\"") && error.contains(expected), "{event}: {error}");
    }
}

#[test]
fn a_file_that_is_not_a_whole_calendar_is_an_error() {
    let good = file(&["DTSTART:20271224", "DTSTART:20271225"]);
    let cases = [
        (String::new(), "it is empty"),
        ("Subject,Start Date\nChristmas,12/25/2027".to_owned(), "does not start with BEGIN:VCALENDAR"),
        (good.replace("END:VCALENDAR", ""), "ends in the middle"),
        (good.replacen("END:VEVENT", "", 1), "ends in the middle"),
        (good.replacen("BEGIN:VEVENT", "", 1), "export the calendar again"),
        (good.replace("UID:1", "stray words"), "the line \"stray words\""),
        (good.replace("VEVENT", "VFREEBUSY"), "with its events"),
        (format!("BEGIN:VCALENDAR\n{}", "BEGIN:A\n".repeat(100_000)), "lack their END lines"),
        (good.repeat(3000), "larger than 1 MiB"),
    ];
    for (text, expected) in cases {
        let error = Holidays::parse(&text).unwrap_err();
        assert!(error.contains(expected), "{expected}: {error}");
    }
    assert_eq!(days(&parse(&[])), "");
}

#[test]
fn rules_that_match_no_day_count_against_the_limit_too() {
    let never = "DTSTART:00010101|RRULE:FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=30";
    assert!(Holidays::parse(&file(&[never; 5000])).unwrap_err().contains("too many repeating events"));
}

#[test]
fn a_long_zone_name_is_refused_before_each_date_of_a_list_gets_a_copy() {
    let (zone, dates) = ("z".repeat(500_000), ["20281224T000000"; 100].join(","));
    let error = Holidays::parse(&file(&[&format!("DTSTART:20271224|EXDATE;TZID={zone}:{dates}")])).unwrap_err();
    assert!(error.contains("the TZID of EXDATE is longer than 256 bytes"), "{error:.200}");
}

#[test]
fn a_large_replacement_applies_to_each_of_thousands_of_series_with_its_uid() {
    let replacement = format!("{}RECURRENCE-ID:20271224|DTSTART:20271227", "X:1|".repeat(80_000));
    let mut events = vec!["DTSTART:20271224"; 8000];
    events.push(&replacement);
    assert_eq!(days(&Holidays::parse(&file(&events)).unwrap()), "271227");
}

#[test]
fn the_days_after_the_horizon_are_closed_only_if_a_rule_reaches_them() {
    for (end, is_closed) in [("", true), (";COUNT=500", true), (";COUNT=5", false), (";UNTIL=20500101", false)] {
        let holidays = parse(&[&format!("DTSTART:20271225|RRULE:FREQ=YEARLY{end}")]);
        assert_eq!(holidays.closes_whole_day(Date::constant(2100, 6, 1)), is_closed, "{end}");
    }
}

#[test]
fn overlapping_periods_cover_exactly_what_any_of_them_covers() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..300 {
        let ranges = Vec::from_iter((0..6).map(|_| random.u8(..30)..random.u8(..30)));
        let period = |range: &std::ops::Range<u8>| Period { range: range.clone(), summary: "".into() };
        let periods = Periods::new(ranges.iter().map(period).collect());
        for time in 0..31 {
            assert_eq!(periods.at(time).is_some(), ranges.iter().any(|range| range.contains(&time)), "{ranges:?}");
        }
    }
}
