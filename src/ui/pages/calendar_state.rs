//! The freezes that concern a calendar, and whether it is open in spite of them.

use std::collections::BTreeSet;
use std::ops::Range;

use jiff::{SignedDuration, Timestamp, Zoned};
use kube::ResourceExt;

use crate::api::{ClampedTime, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, ReleaseFreezeSpec};
use crate::calendar::{Timetable, first_common_opening, freeze_selects};
use crate::runtime::conditions::{self, READY};
use crate::ui::access::Visible;
use crate::ui::freezes::{by_tense, freeze_text, period_text, reason_suffix, selects_a_worker};
use crate::ui::times::local_time;

/// How far ahead the next opening is looked for.
const HORIZON: SignedDuration = SignedDuration::from_hours(366 * 24);

pub struct Freeze {
    pub period: Range<Timestamp>,
    pub text: String,
    /// Whether it leaves some of the calendar's workers or namespaces free.
    is_partial: bool,
}

/// A `ReleaseFreeze` selects releases by their namespace, which for a shared calendar is not the calendar's.
pub fn freezes_of(
    visible: &Visible,
    calendar: &ReleaseCalendar,
    releases: &[&ReleaseEvent],
    now: &Zoned,
) -> Vec<Freeze> {
    let namespaces: BTreeSet<_> = releases.iter().filter_map(|it| it.namespace()).chain(calendar.namespace()).collect();
    let own = calendar.spec.freezes.iter().map(|freeze| {
        let period = (Some(freeze.from.0), Some(freeze.to.0));
        let verb = by_tense(period, now, ["was", "is", "will be"]);
        let text = format!("The calendar {verb} frozen{}{}", period_text(period, now), reason_suffix(&freeze.reason));
        Freeze { period: freeze.from.0..freeze.to.0, text, is_partial: false }
    });
    let fleet_wide = |freeze: &ReleaseFreeze| {
        let labels = namespaces.iter().map(|name| Some(visible.namespaces.get(name)?.labels()));
        let selected = labels.filter(|labels| freeze_selects(freeze.spec.namespace_selector.as_ref(), *labels)).count();
        let from = freeze.spec.from.map(|it| it.0).or(freeze.creation_timestamp().map(|it| it.0)).unwrap_or_default();
        (selected > 0 && selects_a_worker(freeze, visible)).then(|| Freeze {
            period: from..freeze.spec.to.map_or(ClampedTime::NEVER, |to| to.0),
            text: freeze_text(freeze, now),
            is_partial: freeze.spec.cluster_selector.is_some() || selected < namespaces.len(),
        })
    };
    own.chain(visible.freezes.iter().filter_map(|freeze| fleet_wide(freeze))).collect()
}

/// Such as `frozen until Thu 7 Jan 09:00 CET`, which is when neither its hours nor a freeze hold it any more.
pub fn calendar_state(calendar: &ReleaseCalendar, freezes: &[Freeze], now: &Zoned) -> String {
    let condition =
        |kind| conditions::find(&calendar.status.as_ref()?.conditions, kind).filter(|it| it.status == "False");
    let fault = condition(READY).or(condition("Open").filter(|it| it.reason != "CalendarClosed"));
    let timetable = match (fault, Timetable::new(&calendar.spec)) {
        (Some(fault), _) => return fault.message.clone(),
        (None, Err(why)) => return why,
        (None, Ok(_)) if calendar.spec.paused => return "paused".to_owned(),
        (None, Ok(timetable)) => timetable.closed_during(holidays(calendar, None)),
    };
    let (time, whole) = (now.timestamp(), || freezes.iter().filter(|freeze| !freeze.is_partial).map(|it| &it.period));
    let specs = Vec::from_iter(whole().map(|period| ReleaseFreezeSpec {
        from: Some(ClampedTime(period.start)),
        to: Some(ClampedTime(period.end)),
        ..ReleaseFreezeSpec::default()
    }));
    let horizon = time..time.checked_add(HORIZON).unwrap_or(time);
    let (state, until) = match first_common_opening(&[&timetable], &Vec::from_iter(&specs), horizon) {
        Some(opening) if opening == time => {
            let next_freezes = whole().map(|period| period.start).filter(|start| *start > time);
            ("open", next_freezes.chain(timetable.next_change(time)).min())
        }
        opening if whole().any(|period| period.contains(&time)) => ("frozen", opening),
        opening => ("closed", opening),
    };
    let is_partly_frozen = state == "open" && freezes.iter().any(|freeze| freeze.period.contains(&time));
    let until = until.map(|time| format!(" until {}", local_time(time, now))).unwrap_or_default();
    format!("{state}{until}{}", if is_partly_frozen { ", but partly frozen" } else { "" })
}

/// The holidays of the calendar or of an environment's window. The hub lists them, so the board need not read the
/// files.
pub fn holidays(calendar: &ReleaseCalendar, environment: Option<&String>) -> impl Iterator<Item = Range<Timestamp>> {
    let listed = calendar.status.iter().flat_map(|status| &status.holidays);
    listed
        .filter(move |holiday| holiday.environment.as_ref() == environment)
        .map(|holiday| holiday.from.0..holiday.to.0)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, json};

    use super::*;
    use crate::api::WorkerCluster;

    /// On a Monday at noon, for a viewer in New York, of a calendar that is open from 9 to 17 in UTC.
    fn state_and_freezes(own: Value, fleet_wide: Value) -> (String, String) {
        let spec = json!({"pipelines": [], "hours": [{"from": 9, "to": 17}], "freezes": own});
        let calendar = serde_json::from_value(json!({"metadata": {"namespace": "team"}, "spec": spec})).unwrap();
        let freeze = |spec| Arc::new(ReleaseFreeze::new("sales", spec));
        let freezes = serde_json::from_value::<Vec<_>>(fleet_wide).unwrap().into_iter().map(freeze).collect();
        let mut worker = WorkerCluster::new("eu", Default::default());
        worker.labels_mut().insert("tier".into(), "prod".into());
        let visible = Visible { freezes, workers: Some(vec![Arc::new(worker)]), ..Visible::default() };
        let now = "2027-01-04T07:00[America/New_York]".parse().unwrap();
        let found = freezes_of(&visible, &calendar, &[], &now);
        (calendar_state(&calendar, &found, &now), Vec::from_iter(found.into_iter().map(|it| it.text)).join("; "))
    }

    #[test]
    fn a_calendar_is_headed_open_only_if_no_freeze_holds_it_and_each_freeze_has_its_tense() {
        let on = |tier| json!([{"clusterSelector": {"matchLabels": {"tier": tier}}}]);
        let open = "open until Mon 4 Jan 12:00 EST";
        let cases = [
            (json!([]), json!([]), open, ""),
            (
                json!([]),
                json!([{"to": "2027-01-06T22:00:00Z"}]),
                "frozen until Thu 7 Jan 04:00 EST",
                "ReleaseFreeze sales stops all releases until Wed 6 Jan 17:00 EST",
            ),
            (json!([]), json!([{"reason": "INC-7"}]), "frozen", "ReleaseFreeze sales stops all releases: INC-7"),
            (
                json!([]),
                json!([{"from": "2027-01-04T15:00:00Z"}]),
                "open until Mon 4 Jan 10:00 EST",
                "ReleaseFreeze sales will stop all releases from Mon 4 Jan 10:00 EST",
            ),
            (
                json!([{"from": "2027-01-02T15:00:00Z", "to": "2027-01-03T15:00:00Z"}]),
                json!([]),
                open,
                "The calendar was frozen from Sat 2 Jan 10:00 EST until Sun 3 Jan 10:00 EST",
            ),
            (json!([]), on("test"), open, ""),
            (
                json!([]),
                on("prod"),
                "open until Mon 4 Jan 12:00 EST, but partly frozen",
                "ReleaseFreeze sales stops stages on some workers",
            ),
        ];
        for (own, fleet_wide, state, texts) in cases {
            assert_eq!(state_and_freezes(own, fleet_wide), (state.to_owned(), texts.to_owned()));
        }
    }
}
