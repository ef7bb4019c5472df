//! What going back would do, for the person who is to decide, and what the hub then made of it.

use jiff::Timestamp;

use super::search::Found;
use crate::api::{ReleaseEvent, StageState};
use crate::cli::colour::{Cell, Tone};
use crate::cli::names::KnownName;
use crate::cli::output::{labelled_values, section};
use crate::release::versions::{ExpectedGates, GoBackPreview, NameStatus, Place, Target, WorkerStatus, version_label};

pub fn going_back_summary(known: &KnownName, place: &Place, Found { target, moment, .. }: &Found) -> String {
    let (status, calendar) = (&known.status, known.calendar.as_deref());
    let preview = GoBackPreview::of(target, &place.name, calendar);
    let environment = calendar.and_then(|calendar| calendar.spec.environment(&place.name));
    let by_policy = |policy: &String| format!("the workers that policy {policy} picks now");
    let workers = environment.and_then(|it| it.cluster.clone().or(it.placement.as_ref().map(by_policy)));
    let left_out = preview.left_out.iter().map(|(stage, why)| format!("{stage} ({why})"));
    let unknown = calendar.is_none().then(|| "any stage with goBackPolicy: Skip (the calendar cannot be read)".into());
    let inside = place.incoming.iter().filter(|it| it.entered || it.goes_back);
    let head = labelled_values([
        ("Name", Some(format!("{}/{}, in calendar {}", status.namespace, status.name, status.calendar).into())),
        ("Environment", Some(place.name.as_str().into())),
        ("From", Some(place.tone().cell(place.versions_text(Timestamp::now())))),
        ("To", Some(describe_target(target).into())),
        ("As of", moment.as_ref().map(|moment| moment.to_string().into())),
        ("On", workers.map(Cell::from)),
        ("Runs", listed(preview.runs.iter().cloned())),
        ("Leaves out", listed(left_out.chain(unknown))),
        ("Gates", Some(describe_gates(&preview.gates, target))),
        ("Supersedes", listed(inside.map(|it| format!("{}, once its runs there have ended", it.title())))),
        ("Pinned", place.pin.as_ref().map(|pin| format!("{}; this replaces that", pin.summary()).into())),
        ("Then", Some(format!("no other release enters {} until `yardmaster release unpin`", place.name).into())),
    ]);
    let row = |WorkerStatus { deployed, .. }: &WorkerStatus| {
        let has = if deployed.certain { version_label(&deployed.version, &deployed.release) } else { "uncertain" };
        let is_run = preview.runs.is_empty() || preview.runs.contains(&deployed.stage);
        let gets = if is_run { version_label(&target.version, &target.name) } else { "unchanged" };
        [deployed.stage.clone(), has.to_owned(), gets.to_owned()]
    };
    let workers = place.workers.iter().filter(|worker| worker.registered != Some(false));
    let rows = workers.map(|worker| [worker.title()].into_iter().chain(row(worker)));
    format!("{head}{}\n", section(&["WORKER", "STAGE", "FROM", "TO"], rows))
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

/// The new release, and the commands to go on with. `release` is `None` if it could not be read.
pub fn what_the_hub_made(
    status: &NameStatus,
    place: &Place,
    name: &str,
    release: Option<&ReleaseEvent>,
) -> Vec<String> {
    let (namespace, environment) = (&status.namespace, &place.name);
    let version = release.and_then(|it| it.status.as_ref()?.version.as_ref()).map(|it| format!(" to {it}"));
    let to_run = release
        .into_iter()
        .flat_map(ReleaseEvent::stages)
        .filter(|it| !it.finally && it.state != StageState::Skipped && it.environment.as_ref() == Some(environment));
    let to_run = Some(Vec::from_iter(to_run.map(|stage| stage.name.as_str())).join(", ")).filter(|it| !it.is_empty());
    let gated_because = release.and_then(|it| it.execution().go_back.as_ref()?.gated_because.as_ref());
    let lines = [
        Some(format!(
            "release {namespace}/{name} goes back{} in {environment}{}",
            version.unwrap_or_default(),
            to_run.map(|stages| format!(", and runs {stages}")).unwrap_or_default()
        )),
        gated_because.map(|why| format!("It must pass the gates, since {why}.")),
        gated_because.map(|_| format!("To see what it waits for: yardmaster release describe -n {namespace} {name}")),
        Some(format!("To watch it: yardmaster release watch -n {namespace} {name}")),
        Some(format!(
            "Once the fault is fixed: yardmaster release unpin -n {namespace} {} --environment {environment}",
            status.name
        )),
    ];
    lines.into_iter().flatten().collect()
}
