//! What going back would do, for the person who is to decide, and the action that does it.

use jiff::Timestamp;

use super::summary::{Summary, Table};
use crate::api::{InArchive, ReleaseActionSpec, Verb};
use crate::release::versions::{
    ExpectedGates, GoBackPreview, KnownName, Moment, Place, Target, WorkerStatus, version_label,
};
use crate::release::{Cell, Tone};

/// `moment` is the time by which the person chose the target, if they did.
pub fn going_back_summary(known: &KnownName, place: &Place, target: &Target, moment: Option<&Moment>) -> Summary {
    let (status, calendar) = (&known.status, known.calendar.as_deref());
    let preview = GoBackPreview::of(target, &place.name, calendar);
    let environment = calendar.and_then(|calendar| calendar.spec.environment(&place.name));
    let by_policy = |policy: &String| format!("the workers that policy {policy} picks now");
    let workers = environment.and_then(|it| it.cluster.clone().or(it.placement.as_ref().map(by_policy)));
    let left_out = preview.left_out.iter().map(|(stage, why)| format!("{stage} ({why})"));
    let unknown = calendar.is_none().then(|| "any stage with goBackPolicy: Skip (the calendar cannot be read)".into());
    let inside = place.incoming.iter().filter(|it| it.entered || it.goes_back);
    let facts = Vec::from([
        ("Name", Some(format!("{}/{}, in calendar {}", status.namespace, status.name, status.calendar).into())),
        ("Environment", Some(place.name.as_str().into())),
        ("From", Some(place.tone().cell(place.versions_text(Timestamp::now())))),
        ("To", Some(describe_target(target).into())),
        ("As of", moment.map(|moment| moment.to_string().into())),
        ("On", workers.map(Cell::from)),
        ("Runs", listed(preview.runs.iter().cloned())),
        ("Leaves out", listed(left_out.chain(unknown))),
        ("Gates", Some(describe_gates(&preview.gates, target))),
        ("Supersedes", listed(inside.map(|it| format!("{}, once its runs there have ended", it.title())))),
        ("Pinned", place.pin.as_ref().map(|pin| format!("{}; this replaces that", pin.summary()).into())),
        ("Then", Some(format!("no other release enters {} until someone unpins it", place.name).into())),
    ]);
    let row = |WorkerStatus { deployed, .. }: &WorkerStatus| {
        let has = if deployed.certain { version_label(&deployed.version, &deployed.release) } else { "uncertain" };
        let is_run = preview.runs.is_empty() || preview.runs.contains(&deployed.stage);
        let gets = if is_run { version_label(&target.version, &target.name) } else { "unchanged" };
        [deployed.stage.clone(), has.to_owned(), gets.to_owned()]
    };
    let workers = place.workers.iter().filter(|worker| worker.registered != Some(false));
    let rows = workers.map(|worker| [worker.title()].into_iter().chain(row(worker)));
    Summary { facts, tables: vec![Table::new(&["WORKER", "STAGE", "FROM", "TO"], rows)] }
}

fn listed(items: impl Iterator<Item = String>) -> Option<Cell> {
    Some(Vec::from_iter(items).join(", ")).filter(|text| !text.is_empty()).map(Cell::from)
}

fn describe_target(target: &Target) -> String {
    let source = match (target.is_on_the_hub, &target.key) {
        (true, _) => "",
        (false, Some(_)) => ", from the archive",
        (false, None) => ", if the hub finds it in the archive",
    };
    match &target.version {
        Some(version) => format!("{version} (release {}{source})", target.name),
        None => format!("release {}{source}", target.name),
    }
}

fn describe_gates(gates: &ExpectedGates, target: &Target) -> Cell {
    const NONE: &str = "none expected: no approval, window or freeze holds it";
    match gates {
        ExpectedGates::None => NONE.into(),
        ExpectedGates::OnlyIfApprovalIsRequired => {
            format!("{NONE}, unless the calendar now asks for an approval that release {} never had", target.name)
                .into()
        }
        ExpectedGates::All(why) => Tone::Attention
            .cell(format!("expected: approvals, windows and freezes all apply, since release {} {why}", target.name)),
    }
}

pub fn go_back_action(known: &KnownName, place: &Place, target: &Target) -> ReleaseActionSpec {
    let environment = Some(place.name.clone());
    if let Some(release) = target.release.as_ref().filter(|_| target.is_on_the_hub) {
        return ReleaseActionSpec { environment, ..ReleaseActionSpec::on(release, Verb::GoBack, "") };
    }
    // The record's UID also makes the hub refuse an archived release of another name, which the user cannot see.
    let record_uid = known.history.record.as_ref().and_then(|record| record.metadata.uid.clone());
    let archived = Some(InArchive { calendar: known.status.calendar.clone(), key: target.key.clone(), record_uid });
    ReleaseActionSpec { environment, archived, ..ReleaseActionSpec::on_name(&target.name, Verb::GoBack, "") }
}
