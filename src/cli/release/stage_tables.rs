//! The tables of `release describe` that show a release's stages, their waits and their environments.

use jiff::Timestamp;

use crate::api::{CheckStatus, ReleaseCalendar, ReleaseEvent, RunRecord, StageState, Verification, Waiting};
use crate::cli::colour::{Cell, Tone};
use crate::cli::output::{section, section_with_optional_columns};
use crate::release::overview::{
    self, DeploymentHistory, EnvironmentView, StageView, VisibleDefinition, format_elapsed,
};

/// Where a release was found, and what else is known of it there.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Hub { calendar: Option<&'a ReleaseCalendar>, history: &'a DeploymentHistory },
    Archive,
}

impl<'a> Source<'a> {
    pub fn calendar(self) -> Option<&'a ReleaseCalendar> {
        match self {
            Self::Hub { calendar, .. } => calendar,
            Self::Archive => None,
        }
    }
}

pub fn stage_tables(release: &ReleaseEvent, source: Source, now: Timestamp) -> String {
    let stages = overview::stages(release, source.calendar());
    let (finally, ordinary): (Vec<_>, Vec<_>) = stages.iter().partition(|stage| stage.is_finally);
    let table = |title, stages: &[&StageView]| {
        let rows = stages.iter().flat_map(|stage| stage_rows(stage, release, now));
        let heading = [title, "ENVIRONMENT", "NEEDS", "CLUSTER", "STATUS", "STARTED", "TOOK", "DETAIL"];
        section_with_optional_columns(&heading, &["ENVIRONMENT", "NEEDS"], rows)
    };
    if overview::is_plain_chain(&stages) {
        // Its one wait is at the top of the description.
        return table("STAGE", &ordinary);
    }
    let waits = stages.iter().filter_map(|stage| Some(wait_row(stage.name, stage.waiting?, now)));
    let definition = VisibleDefinition::of(release, source.calendar());
    let environments = match source {
        Source::Hub { history, .. } => overview::environments(release, definition, &stages, history),
        // An archived release can no longer be rolled back.
        Source::Archive => {
            let all = overview::environments(release, definition, &stages, &DeploymentHistory::default());
            all.into_iter().map(|environment| EnvironmentView { rollback: None, ..environment }).collect()
        }
    };
    [
        table("STAGE", &ordinary),
        table("FINALLY", &finally),
        section_with_optional_columns(&["WAITING", "REASON", "UNTIL", "DIGEST", "DETAIL"], &["UNTIL", "DIGEST"], waits),
        section(&["ENVIRONMENT", "STATE", "ENTERED", "ROLLBACK", "DETAIL"], environments.iter().map(environment_row)),
    ]
    .concat()
}

/// Each check's values beside its bounds, from the latest round of each stage.
pub fn checks_section(release: &ReleaseEvent) -> String {
    let row = |round: &Verification, check: &CheckStatus| -> [Cell; 8] {
        let value = |value: &Option<String>| value.clone().unwrap_or("-".to_owned());
        [
            check.name.as_str().into(),
            round.stage.as_str().into(),
            overview::round_progress(round).into(),
            check.bounds.as_str().into(),
            value(&check.last).into(),
            Tone::of_check(check).cell(value(&check.worst)),
            if check.bad_samples > 0 { check.bad_samples.to_string() } else { String::new() }.into(),
            check.worst_series.as_str().into(),
        ]
    };
    let rows =
        release.execution().verifications.iter().flat_map(|round| round.checks.iter().map(move |it| row(round, it)));
    let heading = ["CHECK", "STAGE", "STATE", "BOUNDS", "LAST", "WORST", "BAD SAMPLES", "WORST SERIES"];
    section_with_optional_columns(&heading, &["BAD SAMPLES", "WORST SERIES"], rows)
}

/// One row for each attempt, and one more for the runs that have yet to start.
fn stage_rows(stage: &StageView, release: &ReleaseEvent, now: Timestamp) -> Vec<Vec<Cell>> {
    let needs = match &*stage.needs {
        _ if !stage.has_own_needs => String::new(),
        [] => "nothing".to_owned(),
        needs => needs.join(", "),
    };
    let row = |title: String, cells: [Cell; 5]| {
        let place = [title.into(), stage.environment.unwrap_or_default().into(), needs.as_str().into()];
        Vec::from_iter(place.into_iter().chain(cells))
    };
    let attempts = stage.records.iter().map(|it| row(overview::attempt_title(it), attempt_cells(it, now)));
    let mut rows = Vec::from_iter(attempts);
    let state = stage.state.to_string();
    let (tone, word, detail) = match (stage.state, stage.waiting) {
        _ if stage.ran_without_it => (Tone::Plain, &*state, "the group went on without this release"),
        (StageState::Waiting, Some(wait)) => (Tone::of_waiting_stage(stage, release), "Waiting", wait.reason.as_str()),
        (StageState::Running, wait) if stage.is_a_check => (Tone::Busy, "Running", wait.map_or("", |it| &it.reason)),
        (StageState::Waiting | StageState::NotStarted, _) if rows.is_empty() => (Tone::Plain, "Not started", ""),
        _ => return rows,
    };
    let is_untried = |cluster: &&String| stage.records.iter().all(|record| record.cluster != **cluster);
    let clusters = Vec::from_iter(stage.clusters.iter().filter(is_untried).map(String::as_str)).join(", ");
    rows.push(row(stage.name.to_owned(), [clusters.into(), tone.cell(word), "".into(), "".into(), detail.into()]));
    rows
}

fn attempt_cells(record: &RunRecord, now: Timestamp) -> [Cell; 5] {
    let tone = Tone::of_run(record);
    let detail = match (overview::why_no_run(record), &record.message) {
        (Some(why), _) => why,
        (None, Some(message)) if tone == Tone::Bad => format!("{}: {message}", record.name),
        _ => record.name.clone(),
    };
    [
        record.cluster.as_str().into(),
        tone.cell(overview::attempt_status(record)),
        record.start_time.as_ref().map(|time| time.0.to_string()).unwrap_or_default().into(),
        overview::attempt_duration(record, now).unwrap_or_default().into(),
        detail.into(),
    ]
}

fn wait_row(stage: &str, wait: &Waiting, now: Timestamp) -> [Cell; 5] {
    let until = overview::end_of_wait(wait).map(|time| format!("{time} (in {})", format_elapsed(now, time)));
    [
        stage.into(),
        Tone::of_wait(wait).cell(wait.reason.as_str()),
        until.unwrap_or_default().into(),
        wait.digest.as_deref().unwrap_or_default().into(),
        wait.message.as_str().into(),
    ]
}

fn environment_row(environment: &EnvironmentView) -> [Cell; 5] {
    [
        environment.name.into(),
        Tone::of_standing(environment.standing).cell(environment.standing.to_string()),
        environment.entered.map(|time| time.to_string()).unwrap_or_default().into(),
        environment.rollback.as_deref().unwrap_or_default().into(),
        environment.detail().unwrap_or_default().into(),
    ]
}
