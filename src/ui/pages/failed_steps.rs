//! A release's failed attempts, each with what the hub kept of the steps that failed.

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use maud::{Markup, html};

use crate::api::{ReleaseEvent, RunLog, RunLogStatus, RunRecord, StepLog};
use crate::logs::text::sanitize_line;
use crate::operations::run_log::{kept_log, step_title};
use crate::release::overview::attempt_title;
use crate::ui::access::{Access, Right};
use crate::ui::components::capitalized;
use crate::ui::links::log_url;
use crate::ui::problem::Problem;

/// Each takes a request whenever the page is refreshed. Every attempt links to its own log.
const MAX_ATTEMPTS: usize = 4;
const LINES_SHOWN: usize = 40;

/// The hub keeps a log within moments of a failure, unless the worker is down.
const KEEPING_TIME: SignedDuration = SignedDuration::from_secs(20);

pub struct FailedSteps<'a> {
    /// Newest first.
    attempts: Vec<(&'a RunRecord, Option<RunLogStatus>)>,
    /// The right that the person lacks to read logs.
    lacks: Option<Right>,
    now: Timestamp,
}

impl<'a> FailedSteps<'a> {
    pub async fn read(access: &Access, release: &'a ReleaseEvent, now: Timestamp) -> Result<Self, Problem> {
        let has_failed =
            |it: &&RunRecord| it.is_failed_or_cancelled() && !it.was_cancelled() && it.may_have_run() && !it.resumed;
        let records =
            Vec::from_iter(release.execution().pipeline_runs.iter().rev().filter(has_failed).take(MAX_ATTEMPTS));
        let hub = access.client_in(&release.namespace().unwrap_or_default())?;
        let right = Right::to::<RunLog>("get", &hub.namespace);
        let lacks = (!records.is_empty() && !access.may(&right).await?).then_some(right);
        let readable = records.iter().filter(|_| lacks.is_none());
        let mut logs = join_all(Vec::from_iter(readable.map(|record| kept_log(&hub, record)))).await.into_iter();
        Ok(Self { attempts: records.into_iter().map(|record| (record, logs.next().flatten())).collect(), lacks, now })
    }

    pub fn is_expecting(&self) -> bool {
        self.attempts.iter().any(|(record, log)| log.is_none() && self.may_get_a_log(record))
    }

    fn may_get_a_log(&self, record: &RunRecord) -> bool {
        self.lacks.is_none() && record.observed_end().is_some_and(|end| self.now.duration_since(end.0) < KEEPING_TIME)
    }

    pub fn markup(&self, release: &ReleaseEvent) -> Markup {
        html! {
            section #failures {
                @if !self.attempts.is_empty() { h2 { "What failed" } }
                @for (record, log) in &self.attempts {
                    div.card.padded.failure.bad id={"failure-" (record.name)} {
                        h3 { (attempt_title(record)) " on " (record.cluster) }
                        p { (record.cause().trim_start_matches(": ")) }
                        @match (log, &self.lacks) {
                            (Some(log), _) => { (step_logs(&log.steps, LINES_SHOWN)) }
                            (None, Some(right)) => { p.faint { "To read its log, you need " (right.how_to_get()) "." } }
                            (None, None) if self.may_get_a_log(record) => { p.faint { "The hub is fetching the log…" } }
                            (None, None) => { p.faint { "The hub has kept no log of it." } }
                        }
                        @if self.lacks.is_none() { a href=(log_url(release, record)) { "Open the whole log" } }
                    }
                }
            }
        }
    }
}

/// The last `max_lines` lines of each step.
pub fn step_logs(steps: &[StepLog], max_lines: usize) -> Markup {
    html! {
        @for step in steps {
            @let lines = Vec::from_iter(step.text.lines());
            @let left_out = lines.len().saturating_sub(max_lines);
            h4 {
                (capitalized(&step_title(&step.task, &step.step)))
                @if let Some(code) = step.exit_code.filter(|code| *code != 0) { " " span.pill.bad { "Exit code " (code) } }
                @if step.truncated || left_out > 0 { " " span.faint { "last lines" } }
            }
            @if let Some(error) = &step.error { p.faint { "It has no log: " (error) } } @else {
                div.output tabindex="0" { pre { @for line in lines.iter().skip(left_out) { (sanitize_line(line.as_bytes())) "\n" } } }
            }
        }
    }
}
