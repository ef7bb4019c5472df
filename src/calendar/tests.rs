//! Tests of opening hours, offsets and freezes, including changes of the clocks.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::*;

fn try_timetable(mut spec: Value) -> Result<Timetable, String> {
    spec["pipelines"] = spec.get("pipelines").cloned().unwrap_or(json!([]));
    Timetable::new(&serde_json::from_value(spec).unwrap())
}

fn berlin(mut spec: Value) -> Timetable {
    spec["timeZone"] = json!("Europe/Berlin");
    try_timetable(spec).unwrap()
}

/// Adds a file with these events, in which `|` stands for a line break.
fn with_events(timetable: Timetable, events: &[&str]) -> Timetable {
    let events = String::from_iter(events.iter().map(|lines| format!("BEGIN:VEVENT|{lines}|END:VEVENT|")));
    let holidays = Holidays::parse(&format!("BEGIN:VCALENDAR|{events}END:VCALENDAR").replace('|', "\n"));
    timetable.with_holidays(Ok(vec![Arc::new(holidays.unwrap())]))
}

/// A time in 2027, in Berlin unless it gives its own offset.
fn at(text: &str) -> Timestamp {
    format!("2027-{text}[Europe/Berlin]").parse::<jiff::Zoned>().unwrap().timestamp()
}

/// The next `count` openings and closings after `from`.
fn changes(timetable: &Timetable, from: &str, count: usize) -> Vec<String> {
    let changes = std::iter::successors(timetable.next_change(at(from)), |time| timetable.next_change(*time));
    let describe = |time| {
        let state = if timetable.closed_reason(time).is_none() { "opens" } else { "closes" };
        format!("{state} {}", timetable.local(time).strftime("%a %m-%d %H:%M %Z"))
    };
    changes.take(count).map(describe).collect()
}

#[test]
fn an_offset_skips_closed_days() {
    let timetable = berlin(json!({"weekdays": [{"from": 1, "to": 4}], "skipDays": ["2027-05-06"]}));
    let cases = [
        ("05-04T10:00", "-2h30m", "05-04T07:30"),
        ("05-10T09:00", "-24h,10:00", "05-05T10:00"),
        ("05-10T09:00", "-48h", "05-04T09:00"),
        ("05-05T20:00", "6h", "05-10T02:00"),
        ("05-04T15:00", "60h", "05-11T03:00"),
        ("03-25T12:00", "24h", "03-29T13:00"),
        ("03-25T12:00", "1d", "03-29T12:00"),
        ("03-25T02:30", "1d", "03-29T02:30"),
        ("11-01T12:00", "-1d", "10-28T12:00"),
        ("05-10T09:00", "-1d,10:00", "05-05T10:00"),
        ("05-04T09:00", "1d1.5h", "05-05T10:30"),
        ("05-08T09:00", "0,7:15", "05-08T07:15"),
        ("05-08T09:00", "", "05-08T09:00"),
    ];
    for (from, offset, expected) in cases {
        assert_eq!(timetable.shift(at(from), offset.parse().unwrap()), at(expected), "{from} {offset}");
    }
}

#[test]
fn a_malformed_offset_is_refused() {
    for text in [
        "2",
        "h",
        "1w",
        "1.5d",
        "--1h",
        "1h,",
        "1h,24:00",
        "1h 30m",
        "367d",
        "9000h",
        "1e3s",
        ".s",
        "99999999999d",
        "é",
    ] {
        assert!(text.parse::<Offset>().is_err(), "{text}");
    }
    for text in ["-1h", "1h,10:00", ""] {
        assert!(Offset::duration(text).is_err(), "{text}");
    }
}

#[test]
fn hours_include_their_start_and_exclude_their_end() {
    let timetable = berlin(json!({"weekdays": [{"from": 1, "to": 4}], "hours": [{"from": 9, "to": 17}]}));
    let is_open = |time| timetable.closed_reason(at(time)).is_none();
    assert_eq!(
        ["05-10T08:59:59", "05-10T09:00", "05-10T16:59:59", "05-10T17:00"].map(is_open),
        [false, true, true, false]
    );
    assert_eq!(changes(&timetable, "05-13T12:00", 2), ["closes Thu 05-13 17:00 CEST", "opens Mon 05-17 09:00 CEST"]);
}

#[test]
fn a_window_from_22_to_5_belongs_to_the_weekday_on_which_it_opens() {
    for to in [5, 29] {
        let timetable = berlin(json!({"weekdays": [{"from": 5, "to": 5}], "hours": [{"from": 22, "to": to}]}));
        let expected = ["opens Fri 05-14 22:00 CEST", "closes Sat 05-15 05:00 CEST", "opens Fri 05-21 22:00 CEST"];
        assert_eq!(changes(&timetable, "05-14T01:00", 3), expected);
    }
}

#[test]
fn a_skip_day_closes_its_whole_date_even_in_the_middle_of_a_window() {
    let timetable = berlin(json!({"hours": [{"from": 22, "to": 5}], "skipDays": ["2027-05-15"]}));
    let expected = ["closes Sat 05-15 00:00 CEST", "opens Sun 05-16 00:00 CEST", "closes Sun 05-16 05:00 CEST"];
    assert_eq!(changes(&timetable, "05-14T23:00", 3), expected);
}

#[test]
fn skip_days_work_without_weekdays() {
    let timetable = berlin(json!({"skipDays": ["2027-12-24", "2027-12-25"]}));
    assert_eq!(changes(&timetable, "01-01T00:00", 9), ["closes Fri 12-24 00:00 CET", "opens Sun 12-26 00:00 CET"]);
    assert_eq!(timetable.shift(at("12-23T10:00"), "24h".parse().unwrap()), at("12-26T10:00"));
}

#[test]
fn weekday_ranges_may_wrap() {
    let timetable = berlin(json!({"weekdays": [{"from": 5, "to": 1}]}));
    assert_eq!(changes(&timetable, "05-12T12:00", 2), ["opens Fri 05-14 00:00 CEST", "closes Tue 05-18 00:00 CEST"]);
}

#[test]
fn windows_keep_their_local_hours_across_both_clock_changes() {
    let early = berlin(json!({"hours": [{"from": 2, "to": 4}]}));
    assert_eq!(changes(&early, "03-28T00:00", 2), ["opens Sun 03-28 03:00 CEST", "closes Sun 03-28 04:00 CEST"]);
    assert_eq!(changes(&early, "10-31T00:00", 2), ["opens Sun 10-31 02:00 CEST", "closes Sun 10-31 04:00 CET"]);

    let only_the_lost_hour = berlin(json!({"weekdays": [{"from": 0, "to": 0}], "hours": [{"from": 2, "to": 3}]}));
    assert_eq!(changes(&only_the_lost_hour, "03-27T00:00", 1), ["opens Sun 04-04 02:00 CEST"]);
}

#[test]
fn a_freeze_closes_from_its_start_until_the_next_open_moment() {
    let freezes = json!([{"from": "2027-11-25T10:30:00Z", "to": "2027-11-29T20:00:00Z"}]);
    let timetable = berlin(json!({"hours": [{"from": 9, "to": 17}], "freezes": freezes}));
    assert_eq!(changes(&timetable, "11-25T10:00", 2), ["closes Thu 11-25 11:30 CET", "opens Tue 11-30 09:00 CET"]);
}

#[test]
fn a_calendar_that_never_opens_has_no_next_change() {
    let for_ever = json!([{"from": "2027-01-01T00:00:00Z", "to": "9999-12-31T23:59:59Z"}]);
    for spec in [json!({"hours": [{"from": 9, "to": 9}]}), json!({"freezes": for_ever})] {
        let timetable = berlin(spec);
        assert!(timetable.closed_reason(at("05-10T09:00")).is_some());
        assert_eq!(timetable.next_change(at("05-10T09:00")), None);
    }
}

#[test]
fn a_zone_is_a_name_or_whole_hours() {
    for (zone, hour) in [(json!(-8), 2), (json!("-8"), 2), (json!("Asia/Kolkata"), 15), (json!(null), 10)] {
        assert_eq!(try_timetable(json!({"timeZone": zone})).unwrap().local(at("05-10T12:00")).hour(), hour, "{zone}");
    }
}

#[test]
fn an_error_names_its_field() {
    let cases = [
        (json!({"timeZone": "Europe/Berln"}), "spec.timeZone: \"Europe/Berln\""),
        (json!({"skipDays": ["2027-02-30"]}), "spec.skipDays"),
        (json!({"weekdays": [{"from": "mon", "to": "thur"}]}), "spec.weekdays[0]: weekdays go from 0"),
        (
            json!({"environments": [{"name": "a", "window": {"hours": [{"from": 9, "to": "4pm"}]}}]}),
            "spec.environments[0].window.hours[0].to: \"4pm\" is not a time of day",
        ),
        (json!({"hours": [{"from": 570, "to": 16}]}), "spec.hours[0].from: 570 is not a time of day"),
        (
            json!({"environments": [{"name": "a", "approvalPolicy": {"timeout": "400d"}}]}),
            "spec.environments[0].approvalPolicy.timeout",
        ),
        (json!({"batchWindow": "400d"}), "spec.batchWindow"),
        (json!({"pipelines": [{"name": "a"}, {"name": "b", "timeOffset": "400d"}]}), "spec.pipelines[1].timeOffset"),
    ];
    for (spec, expected) in cases {
        let error = try_timetable(spec).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_time_gets_the_params_of_the_window_that_includes_it() {
    let window = |from, to, team| json!({"from": from, "to": to, "params": [{"name": "oncall", "value": team}]});
    let timetable = berlin(json!({"hours": [window(9, 17, "emea"), window(22, 5, "apac")]}));
    let on_call = |time| timetable.window_params(at(time)).first().map(|param| param.value.as_str());
    assert_eq!(["05-10T09:00", "05-10T04:00", "05-10T18:00"].map(on_call), [Some("emea"), Some("apac"), None]);
}

#[test]
fn the_next_change_is_the_first_moment_that_differs() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..150 {
        let zone = random.choice(["Europe/Berlin", "Australia/Lord_Howe", "America/Santiago", "Asia/Kathmandu"]);
        let timetable = try_timetable(json!({
            "timeZone": zone,
            "weekdays": [{"from": random.i32(0..7), "to": random.i32(0..7)}],
            "hours": [
                {"from": random.i32(0..12), "to": random.i32(12..24)},
                {"from": random.i32(0..24), "to": random.i32(0..24)},
            ],
            "skipDays": [format!("2027-04-0{}", random.u8(1..10))],
        }))
        .unwrap();
        let quarter = |number: i64| at("03-26T00:00") + jiff::SignedDuration::from_mins(15 * number);
        let start = random.i64(0..1200);
        let is_open = |time| timetable.closed_reason(time).is_none();
        let by_search = (start..start + 2000).map(quarter).find(|time| is_open(*time) != is_open(quarter(start)));
        assert_eq!(timetable.next_change(quarter(start)), by_search, "{timetable:?} from {}", quarter(start));
    }
}

#[test]
fn a_freeze_stops_what_all_of_its_selectors_match_while_it_lasts() {
    let (team, production) = ([("team".into(), "shop".into())].into(), [("tier".into(), "prod".into())].into());
    let stage_labels = StageLabels { namespace: Some(&team), cluster: Some(&production) };
    let tier = |operator| json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": ["prod"]}]});
    let cases = [
        (json!({}), true),
        (json!({"from": "2027-05-10T10:00:00Z"}), true),
        (json!({"from": "2027-05-10T10:00:01Z"}), false),
        (json!({"to": "2027-05-10T10:00:00Z"}), false),
        (json!({"clusterSelector": tier("In")}), true),
        (json!({"clusterSelector": tier("NotIn")}), false),
        (json!({"clusterSelector": tier("In"), "namespaceSelector": {"matchLabels": {"team": "shop"}}}), true),
        (json!({"clusterSelector": tier("In"), "namespaceSelector": {"matchLabels": {"team": "bank"}}}), false),
    ];
    for (spec, expected) in cases {
        assert_eq!(
            freeze_applies(&serde_json::from_value(spec.clone()).unwrap(), &stage_labels, at("05-10T12:00")),
            expected,
            "{spec}"
        );
    }
}

#[test]
fn a_closed_calendar_knows_when_its_reason_changes() {
    let timetable = berlin(json!({"hours": [{"from": 9, "to": 17}], "skipDays": ["2027-05-11"]}));
    let next = |time| timetable.next_reason_change(at(time));
    assert_eq!(
        ["05-10T20:00", "05-11T12:00", "05-12T01:00"].map(next),
        [Some(at("05-11T00:00")), Some(at("05-12T00:00")), None]
    );
}

#[test]
fn names_and_times_mean_the_same_as_numbers_and_are_stored_as_written() {
    let spec = |[first, last, from, to]: [Value; 4]| {
        json!({
            "weekdays": [{"from": first, "to": last}], "hours": [{"from": from, "to": to}], "pipelines": [],
        })
    };
    let cases = [
        [json!(1), json!(4), json!(9), json!(24)],
        [json!("mon"), json!("Thu"), json!("9"), json!("24:00")],
        [json!("MONDAY"), json!("tHuRsDaY"), json!("09:00"), json!(0)],
        [json!("1"), json!(4), json!("9:00"), json!("24")],
    ];
    for written in cases.map(spec) {
        assert_eq!(berlin(written.clone()).describe(), "Mon to Thu, 09:00 to 24:00 (15 hours), Europe/Berlin");
        let stored = json!(serde_json::from_value::<crate::api::ReleaseCalendarSpec>(written.clone()).unwrap());
        assert_eq!((&stored["weekdays"], &stored["hours"]), (&written["weekdays"], &written["hours"]));
    }
}

#[test]
fn a_time_that_is_not_on_the_clock_is_refused() {
    for text in ["", "9:3", "9:60", "009", "+9", "9:+5", "9.30", "9am", "09:30:00", "24:01", "26", "٩"] {
        for hours in [json!({"from": text, "to": 1}), json!({"from": 9, "to": text})] {
            assert!(try_timetable(json!({"hours": [hours]})).is_err(), "{hours}");
        }
    }
    for (from, to) in [(json!("24:00"), 1), (json!(-1), 1), (json!(9), 34), (json!("22:30"), 26), (json!(0), i32::MAX)]
    {
        assert!(try_timetable(json!({"hours": [{"from": from, "to": to}]})).is_err(), "{from} {to}");
    }
}

#[test]
fn a_window_opens_to_the_minute_and_its_errors_name_its_own_fields() {
    let zone = k8s_openapi::apimachinery::pkg::util::intstr::IntOrString::String("Europe/Berlin".into());
    let window = |window| Timetable::for_window(Some(&zone), &serde_json::from_value(window).unwrap());
    let night = window(json!({"hours": [{"from": "22:45", "to": "2:30"}]})).unwrap();
    assert_eq!(changes(&night, "03-27T12:00", 2), ["opens Sat 03-27 22:45 CET", "closes Sun 03-28 03:00 CEST"]);
    assert_eq!(
        changes(&night, "10-31T00:00", 3),
        ["closes Sun 10-31 02:30 CEST", "opens Sun 10-31 02:00 CET", "closes Sun 10-31 02:30 CET"]
    );
    assert!(window(json!({"hours": [{"from": 9, "to": "5pm"}]})).unwrap_err().starts_with("hours[0].to: "));
    assert!(window(json!({"skipDays": ["soon"]})).unwrap_err().starts_with("skipDays: "));
}

#[test]
fn the_rules_are_spelled_out() {
    let hours = |from: Value, to: Value| json!({"hours": [{"from": from, "to": to}]});
    let cases = [
        (json!({}), "every day, all day, UTC"),
        (hours(json!("09:30"), json!(16)), "every day, 09:30 to 16:00 (6 h 30 min), UTC"),
        (hours(json!(9), json!(4)), "every day, 09:00 to 04:00 the next day (19 hours), UTC"),
        (hours(json!(9), json!(9)), "every day, 09:00 to 09:00 (no time at all), UTC"),
        (
            json!({"timeZone": -8, "hours": [{"from": 9, "to": 10}, {"from": 12, "to": "12:05"}]}),
            "every day, 09:00 to 10:00 (1 hour) and 12:00 to 12:05 (5 min), UTC-08",
        ),
        (
            json!({"weekdays": [{"from": 5, "to": 1}, {"from": 3, "to": 3}], "skipDays": ["2027-05-06"],
                "holidays": [{"configMap": "a", "key": "b"}]}),
            "Fri to Mon and Wed, all day, UTC, except for 1 skip day and holidays",
        ),
    ];
    for (spec, expected) in cases {
        assert_eq!(try_timetable(spec).unwrap().describe(), expected);
    }
}

#[test]
fn a_calendar_is_always_open_only_if_nothing_can_close_it() {
    let cases = [
        (json!({}), true),
        (json!({"weekdays": [{"from": "mon", "to": "sun"}], "hours": [{"from": 6, "to": 30}]}), true),
        (json!({"hours": [{"from": "9:30", "to": 17}, {"from": 17, "to": "9:30"}]}), true),
        (json!({"hours": [{"from": "9:30", "to": 17}, {"from": 17, "to": "9:29"}]}), false),
        (json!({"weekdays": [{"from": 1, "to": 6}]}), false),
        (json!({"skipDays": ["2027-05-06"]}), false),
        (json!({"holidays": [{"configMap": "a", "key": "b"}]}), false),
    ];
    for (spec, expected) in cases {
        assert_eq!(berlin(spec.clone()).is_always_open(), expected, "{spec}");
    }
}

#[test]
fn a_holiday_closes_the_calendar_by_name_and_offsets_pass_over_whole_ones() {
    let events = ["SUMMARY:Ascension|DTSTART:20270506", "SUMMARY:Party|DTSTART:20270507T123000|DURATION:PT2H"];
    let timetable = with_events(berlin(json!({"hours": [{"from": 9, "to": 17}]})), &events);
    assert_eq!(timetable.closed_reason(at("05-06T00:00")), Some(ClosedReason::Holiday("Ascension")));
    assert_eq!(timetable.closed_reason(at("05-07T13:00")), Some(ClosedReason::Holiday("Party")));
    assert_eq!(
        changes(&timetable, "05-05T18:00", 3),
        ["opens Fri 05-07 09:00 CEST", "closes Fri 05-07 12:30 CEST", "opens Fri 05-07 14:30 CEST"]
    );
    assert_eq!(timetable.next_reason_change(at("05-05T18:00")), Some(at("05-06T00:00")));
    assert_eq!(timetable.shift(at("05-05T13:00"), "1d".parse().unwrap()), at("05-07T13:00"));

    let otherwise_open = with_events(berlin(json!({})), &events);
    assert_eq!(changes(&otherwise_open, "01-01T00:00", 1), ["closes Thu 05-06 00:00 CEST"]);
}

#[test]
fn holidays_that_cannot_be_read_close_the_calendar_until_they_can() {
    let timetable = berlin(json!({"hours": [{"from": 9, "to": 17}]})).with_holidays(Err("it is missing".into()));
    assert_eq!(timetable.closed_reason(at("05-10T12:00")), Some(ClosedReason::HolidaysUnreadable("it is missing")));
    assert_eq!(timetable.next_change(at("05-10T12:00")), None);
    assert_eq!(timetable.with_holidays(Ok(Vec::new())).next_change(at("05-10T20:00")), Some(at("05-11T09:00")));
}

#[test]
fn searches_end_even_if_every_day_is_a_holiday() {
    for event in ["DTSTART:20270101|RRULE:FREQ=DAILY", "DTSTART:20270101|DTEND:99991231"] {
        let timetable = with_events(berlin(json!({})), &[event]);
        assert_eq!(timetable.next_change(at("05-10T12:00")), None);
        assert_eq!(timetable.shift(at("05-10T12:00"), "1d".parse().unwrap()), crate::api::ClampedTime::NEVER);
    }
}

#[test]
fn the_next_change_is_the_first_minute_that_differs_with_minutes_and_holidays() {
    let mut random = fastrand::Rng::with_seed(11);
    for _ in 0..200 {
        // Each zone changes its clocks on the given day.
        let zones =
            [("Europe/Berlin", 328), ("Europe/Berlin", 1031), ("Australia/Lord_Howe", 404), ("America/Santiago", 905)];
        let (zone, day) = random.choice(zones).unwrap();
        let mut clock = |separator: &str| {
            let latest = if random.bool() { 4 } else { 24 };
            format!("{:02}{separator}{:02}", random.u8(..latest), random.u8(..60))
        };
        let hours = json!([{"from": clock(":"), "to": clock(":")}, {"from": clock(":"), "to": clock(":")}]);
        let events = [
            format!("DTSTART:2027{day:04}T{}00|DURATION:PT47M", clock("")),
            format!("DTSTART:2027{:04}T{}00Z|DURATION:PT5H|RRULE:FREQ=DAILY;COUNT=3", day - 1, clock("")),
            format!("DTSTART:2027{:04}", day - random.i32(0..4)),
        ];
        let spec = json!({"timeZone": zone, "weekdays": [{"from": "thu", "to": "tue"}], "hours": hours});
        let timetable = with_events(try_timetable(spec).unwrap(), &events.each_ref().map(String::as_str));
        let noon_before = at(&format!("{:02}-{:02}T12:00", day / 100, day % 100 - 1));
        let minute = |number: i64| noon_before + SignedDuration::from_mins(number);
        let is_open = |number| timetable.closed_reason(minute(number)).is_none();
        let mut now = random.i64(-600..600);
        for _ in 0..4 {
            let was_open = is_open(now);
            let next = (now..now + 20_000).find(|number| is_open(*number) != was_open).unwrap();
            let late_in_the_minute = minute(now) + SignedDuration::from_millis(59_500);
            assert_eq!(timetable.next_change(late_in_the_minute), Some(minute(next)), "{timetable:?} {}", minute(now));
            now = next;
        }
    }
}

#[test]
fn a_calendar_that_never_opens_names_the_one_cause() {
    let for_ever = json!([{"from": "2027-01-01T00:00:00Z", "to": "9999-12-31T23:59:59Z"}]);
    let one_day = json!([{"from": "2027-05-10T00:00:00Z", "to": "2027-05-11T00:00:00Z"}]);
    let mondays = "BEGIN:VCALENDAR\nBEGIN:VEVENT\nUID:1\nDTSTART;VALUE=DATE:20270104\nRRULE:FREQ=WEEKLY\n\
                   END:VEVENT\nEND:VCALENDAR\n";
    let mondays = Arc::new(Holidays::parse(mondays).unwrap());
    let cases = [
        (json!({"hours": [{"from": 9, "to": 9}]}), "from and to are the same"),
        (json!({"hours": [{"from": "09:30", "to": "09:30"}], "freezes": one_day}), "from and to are the same"),
        (json!({"freezes": for_ever}), "a freeze that never ends"),
        (json!({"weekdays": [{"from": "mon", "to": "mon"}], "freezes": one_day}), "its holidays"),
    ];
    for (spec, expected) in cases {
        let timetable = berlin(spec).with_holidays(Ok(vec![mondays.clone()]));
        assert_eq!(timetable.next_change(at("05-10T09:00")), None, "{expected}");
        assert!(timetable.why_it_never_opens().contains(expected), "{expected}");
    }
}
