//! A release's story as one list in order of time, for `audit --release`.

use jiff::Timestamp;

use super::changes;
use crate::api::{CheckStatus, Omission, RefSource, RunStatus, Verification, VerificationState};
use crate::backup::audit::AuditEntry;
use crate::backup::story::{Attempt, Story};
use crate::cli::colour::Cell;
use crate::cli::error::Error;
use crate::cli::output;

const HEADING: [&str; 11] =
    ["TIME", "BY", "WHAT", "STAGE", "ENVIRONMENT", "CLUSTERS", "OUTCOME", "RUN", "DIGEST", "SOURCE", "DETAILS"];

/// `sha256:` and twelve digits.
const DIGEST_IN_A_TABLE: usize = 19;

#[derive(Default)]
struct Row {
    time: Option<Timestamp>,
    by: String,
    what: String,
    stage: String,
    environment: String,
    clusters: String,
    outcome: String,
    run: String,
    digest: String,
    source: String,
    details: Vec<String>,
}

impl Row {
    fn cells(self) -> [String; 11] {
        let Self { time, by, what, stage, environment, clusters, outcome, run, digest, source, mut details } = self;
        details.retain(|detail| !detail.is_empty());
        let time = time.map(|time| time.to_string()).unwrap_or_default();
        [time, by, what, stage, environment, clusters, outcome, run, digest, source, details.join("; ")]
    }
}

pub fn table(story: &Story) -> String {
    let summary = output::labelled_values([
        ("Release", Some(Cell::from(format!("{}/{}", story.namespace, story.release)))),
        ("Calendar", Some(Cell::from(story.calendar.clone()))),
        ("Version", story.version.clone().map(Cell::from)),
        ("Phase", Some(Cell::from(story.phase.to_string()))),
    ]);
    let shortened = |row: Row| Row { digest: row.digest.chars().take(DIGEST_IN_A_TABLE).collect(), ..row }.cells();
    summary + &output::section_with_optional_columns(&HEADING, &HEADING, rows(story).into_iter().map(shortened))
}

pub fn csv(stories: &[Story]) -> Result<String, Error> {
    let heading = Vec::from_iter(["NAMESPACE", "RELEASE"].into_iter().chain(HEADING));
    let of_story = |story: &Story| {
        let release = [story.namespace.clone(), story.release.clone()];
        rows(story).into_iter().map(move |row| release.clone().into_iter().chain(row.cells()))
    };
    output::csv(&heading, stories.iter().flat_map(of_story))
}

/// Within one second, what people did comes before what ran.
fn rows(story: &Story) -> Vec<Row> {
    let mut rows = Vec::from_iter(story.entries.iter().map(|entry| (Some(entry.time), entry_row(story, entry))));
    // A worker's clock may be wrong, so no attempt goes before the first entry or before an earlier attempt.
    let mut latest = story.entries.first().map(|entry| entry.time);
    for row in story.attempts.iter().map(attempt_row) {
        latest = latest.max(row.time);
        rows.push((latest, row));
    }
    let has_a_record = |round: &Verification| {
        let mut records = story.attempts.iter().map(|attempt| &attempt.record);
        records
            .any(|it| it.is_check() && it.pipeline == round.stage && it.start_time.as_ref() == Some(&round.start_time))
    };
    let other_rounds = story.checks.iter().filter(|round| !has_a_record(round));
    rows.extend(other_rounds.map(|round| (Some(round.start_time.0), check_row(round))));
    rows.sort_by_key(|(time, _)| *time);
    rows.into_iter().map(|(_, row)| row).collect()
}

fn entry_row(story: &Story, entry: &AuditEntry) -> Row {
    let other_release = (entry.release != story.release).then(|| format!("as release {}", entry.release));
    let authors = (!entry.authors.is_empty()).then(|| format!("authors: {}", entry.authors.join(", ")));
    let via = entry.via.map(|via| via.phrase().to_owned());
    let details =
        [via, Some(changes::describe(entry)), other_release, authors, entry.reason.clone(), entry.refusal.clone()];
    Row {
        time: Some(entry.time),
        by: entry.by.clone(),
        what: entry.action.to_string(),
        stage: entry.stage.clone().unwrap_or_default(),
        environment: entry.environment.clone().unwrap_or_default(),
        clusters: entry.clusters.join(" "),
        outcome: entry.outcome.to_string(),
        details: details.into_iter().flatten().collect(),
        ..Row::default()
    }
}

fn attempt_row(Attempt { record, created, ref_source, pipeline_run }: &Attempt) -> Row {
    let what = match () {
        () if record.is_check() => "Check",
        () if record.uid.is_none() => "NoRun",
        () if record.is_rollback() => "RollbackRun",
        () => "Run",
    };
    let omission = created.as_ref().filter(|_| pipeline_run.is_none()).map(|created| match created.omitted {
        Some(Omission::Secret) => "only its digest is kept: its template is from a Secret",
        Some(Omission::TooLarge) => "only its digest is kept: it is too large",
        Some(Omission::Pruned) | None => "only its digest is kept",
    });
    let details = [
        (record.attempt > 1).then(|| format!("attempt {}", record.attempt)),
        record.reason.clone().filter(|_| record.status != RunStatus::Completed),
        record.message.clone(),
        omission.map(str::to_owned),
    ];
    // The status `Rollback` would read as if this were the rollback.
    let outcome = match record.status {
        RunStatus::Rollback if record.was_cancelled() => RunStatus::Cancelled,
        RunStatus::Rollback => RunStatus::Failed,
        status => status,
    };
    Row {
        time: record.start_time.as_ref().or(record.completion_time.as_ref()).map(|time| time.0),
        what: what.to_owned(),
        stage: record.stage().to_owned(),
        environment: record.environment.clone().unwrap_or_default(),
        clusters: record.cluster.clone(),
        outcome: outcome.to_string(),
        run: record.name.clone(),
        digest: created.as_ref().map(|created| created.digest.clone()).unwrap_or_default(),
        source: ref_source.as_ref().map(describe_source).unwrap_or_default(),
        details: details.into_iter().flatten().collect(),
        ..Row::default()
    }
}

/// Such as `git+https://example.com/pipelines build.yaml sha1:f99d13e5`.
fn describe_source(RefSource { uri, digest, entry_point }: &RefSource) -> String {
    let digests = digest.iter().map(|(algorithm, value)| format!("{algorithm}:{value}"));
    let parts = [uri.clone(), entry_point.clone()].into_iter().chain(digests);
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join(" ")
}

/// For checks that have no attempt of their own: those that are under way, were stopped, or passed after a wave.
fn check_row(round: &Verification) -> Row {
    let worst = |it: &CheckStatus| Some(format!("{} was {} at worst ({})", it.name, it.worst.as_ref()?, it.bounds));
    let outcome = match round.state {
        VerificationState::Passed => RunStatus::Completed.to_string(),
        state => state.to_string(),
    };
    Row {
        time: Some(round.start_time.0),
        what: "Check".to_owned(),
        stage: round.stage.clone(),
        outcome,
        details: round.checks.iter().filter_map(worst).chain(round.problem.clone()).collect(),
        ..Row::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::backup::story::Stories;

    #[test]
    fn each_round_of_checks_is_told_once_with_its_values() {
        let time = |minute: u8| format!("2027-01-01T00:0{minute}:00Z");
        let checks = json!([{"name": "errors", "bounds": "max 0.01", "worst": "0.002"}]);
        let round = |stage, state, minute| json!({"stage": stage, "digest": "", "state": state, "startTime": time(minute), "checks": checks});
        let failed = json!({
            "pipeline": "check", "attempt": 1, "status": "Failed", "reason": "CheckFailed", "startTime": time(2),
            "message": "check errors reached 0.05 (max 0.01)",
        });
        let rounds = [round("check", "Failed", 2), round("waves", "Passed", 1)];
        let status = json!({"pipelineRuns": [failed], "verifications": rounds});
        let mut stories = Stories::default();
        stories.add_release(
            serde_json::from_value(json!({"metadata": {}, "spec": {"calendar": "a"}, "status": status})).unwrap(),
        );

        let told =
            rows(&stories.tell(&[])[0]).into_iter().map(|row| format!("{} {}", row.stage, row.details.join("; ")));
        let expected =
            ["waves errors was 0.002 at worst (max 0.01)", "check CheckFailed; check errors reached 0.05 (max 0.01)"];
        assert_eq!(Vec::from_iter(told), expected);
    }
}
