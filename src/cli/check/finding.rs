//! What a check finds, and how that is shown.

use serde::Serialize;

use crate::cli::colour::{Cell, Tone};
use crate::runtime::client::ApiError;

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
pub enum Verdict {
    Passed,
    Warning,
    Failed,
    /// The user lacks permission to read what the check needs.
    Skipped,
}

#[derive(Serialize)]
pub struct Finding {
    check: &'static str,
    pub verdict: Verdict,
    message: String,
}

/// One check's verdicts, each with its message.
pub type CheckResult = Result<Vec<(Verdict, String)>, ApiError>;

impl Finding {
    pub fn cells(&self) -> [Cell; 3] {
        let tone = match self.verdict {
            Verdict::Passed => Tone::Good,
            Verdict::Warning => Tone::Attention,
            Verdict::Failed => Tone::Bad,
            Verdict::Skipped => Tone::Plain,
        };
        [self.check.into(), tone.cell(self.verdict.to_string()), self.message.as_str().into()]
    }
}

pub fn into_findings(check: &'static str, found: CheckResult) -> impl Iterator<Item = Finding> {
    let found = found.unwrap_or_else(|error| match error.code() {
        Some(403) => vec![(Verdict::Skipped, "you lack permission to read what this check needs".to_owned())],
        _ => vec![(Verdict::Failed, error.to_string())],
    });
    found.into_iter().map(move |(verdict, message)| Finding { check, verdict, message })
}

/// `found`, or if that is empty, one pass with `message`.
pub fn or_passed(found: Vec<(Verdict, String)>, message: String) -> CheckResult {
    Ok(if found.is_empty() { vec![(Verdict::Passed, message)] } else { found })
}
