//! The first time at which several timetables are open together, and no freeze applies.

use std::ops::Range;

use jiff::Timestamp;

use super::Timetable;
use crate::api::ReleaseFreezeSpec;

/// The first time in `period` at which all `timetables` are open, and none of `freezes` is active. The freezes'
/// selectors are not looked at.
pub fn first_common_opening(
    timetables: &[&Timetable],
    freezes: &[&ReleaseFreezeSpec],
    period: Range<Timestamp>,
) -> Option<Timestamp> {
    let mut time = period.start;
    while time < period.end {
        let mut next = time;
        for freeze in freezes.iter().filter(|freeze| freeze.is_active_at(time)) {
            next = next.max(freeze.to?.0);
        }
        for timetable in timetables {
            next = timetable.first_open_in(next..period.end)?;
        }
        if next == time {
            return Some(time);
        }
        time = next;
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const HOURS: i64 = 24 * 21;

    fn at_hour(hour: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + hour * 3600).unwrap()
    }

    #[test]
    fn the_search_finds_what_trying_every_hour_finds() {
        let mut found = [0, 0];
        for seed in 0..300 {
            let number = |name: &str, below: i64| {
                (crate::api::names::fingerprint(&[name, &seed.to_string()]) % below.unsigned_abs()) as i64
            };
            let timetable = |name: &str| {
                let [from, to] = ["from", "to"].map(|end| number(&format!("{name} hour {end}"), 24));
                let [first, last] = ["from", "to"].map(|end| number(&format!("{name} day {end}"), 7));
                let spec = json!({
                    "pipelines": [], "timeZone": "Europe/Berlin",
                    "hours": [{"from": from, "to": to}], "weekdays": [{"from": first, "to": last}],
                });
                Timetable::new(&serde_json::from_value(spec).unwrap()).unwrap()
            };
            let freeze = |name: &str| -> ReleaseFreezeSpec {
                let (from, hours) = (number(name, 200) - 50, number(&format!("{name} length"), 150));
                let to = if hours < 10 { Value::Null } else { json!(at_hour(from + hours)) };
                serde_json::from_value(json!({"from": at_hour(from), "to": to})).unwrap()
            };
            let (timetables, freezes) = (["calendar", "window"].map(timetable), ["a", "b", "c"].map(freeze));
            // The search must also be right where it can use what the hub's last one has left.
            timetables[0].next_change(at_hour(number("now", 48) - 24));

            let is_open = |time: &Timestamp| {
                timetables.iter().all(|it| it.closed_reason(*time).is_none())
                    && !freezes.iter().any(|freeze| freeze.is_active_at(*time))
            };
            let expected = (0..HOURS).map(at_hour).find(is_open);
            let opening = first_common_opening(&timetables.each_ref(), &freezes.each_ref(), at_hour(0)..at_hour(HOURS));
            assert_eq!(opening, expected, "seed {seed}");
            found[usize::from(opening.is_some())] += 1;
        }
        assert!(found.iter().all(|count| *count > 30), "{found:?}");
    }
}
