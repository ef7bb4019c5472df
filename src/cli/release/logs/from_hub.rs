//! Printing the last lines of the logs through `RunLog`s, for a user who cannot reach the worker.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use super::source::LogSource;
use crate::api::{RunLog, RunLogPhase, RunLogSpec, RunLogStatus, StepLog};
use crate::cli::error::Error;
use crate::cli::terminal::{print, print_stderr};
use crate::logs::text::sanitize_line;
use crate::operations::run_log::{MayNotReadLogs, kept_log, request_log, step_title};

/// The time between requests with `--follow`. For each, the hub reads every step again and writes the lines to its
/// cluster.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

pub struct HubLogPrinter<'a> {
    source: &'a LogSource<'a>,
    /// How far each step has been printed, by pod and step.
    cursors: BTreeMap<(String, String), LogCursor>,
}

/// How far a step has been printed: the time of its last line, and how many lines had that time.
#[derive(Clone, Copy, Default)]
struct LogCursor(Option<Timestamp>, usize);

/// One answer of the hub's, and how to print it.
struct Answer<'a> {
    status: &'a RunLogStatus,
    /// Whether each line begins with its time.
    has_times: bool,
    /// Whether no further answer will be asked for.
    is_last: bool,
}

impl<'a> HubLogPrinter<'a> {
    pub fn new(source: &'a LogSource<'a>) -> Self {
        Self { source, cursors: BTreeMap::new() }
    }

    pub async fn print(&mut self) -> Result<(), Error> {
        let follow = self.source.follow;
        loop {
            let status = match self.request_log().await {
                Ok(status) => status,
                Err(error) => return self.print_failure_log(error).await,
            };
            let is_under_way = status.state.run.as_ref().is_some_and(|run| !run.status.has_ended());
            let is_last = match status.state.reason.as_str() {
                _ if !follow => true,
                "TooMany" => false,
                "Collected" | "Incomplete" | "PodsNotFound" => !is_under_way,
                _ => true,
            };
            match status.state.phase {
                RunLogPhase::Collected => self.print_steps(Answer { status: &status, has_times: follow, is_last })?,
                _ if !is_last => {}
                _ => return self.print_failure_log(status.state.message.into()).await,
            }
            if is_last {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Prints the log that the hub saved when the attempt failed. `why` says why no other log is available, and is
    /// returned if the hub saved none.
    pub async fn print_failure_log(&mut self, why: Error) -> Result<(), Error> {
        let Some(kept) = kept_log(self.source.hub, self.source.record).await.filter(|_| self.cursors.is_empty()) else {
            return Err(why);
        };
        print_stderr(&format!("note: {why}\nnote: this is what the hub kept of the steps that failed"));
        self.print_steps(Answer { status: &kept, has_times: false, is_last: true })
    }

    async fn request_log(&self) -> Result<RunLogStatus, Error> {
        let LogSource { hub, release, record, follow, tail, timeout, .. } = self.source;
        let tail = tail.filter(|_| self.cursors.is_empty()).and_then(|lines| i32::try_from(lines).ok());
        let spec = RunLogSpec {
            release: Some(release.name_any()),
            run: Some(record.name.clone()),
            // With `--follow`, even `--tail 0` needs one line, whose time says where to go on.
            tail_lines: Some(tail.unwrap_or(RunLog::MAX_LINES).clamp((*follow).into(), RunLog::MAX_LINES)),
            timestamps: *follow,
            ..RunLogSpec::default()
        };
        let unless_kept = self.cursors.is_empty().then_some(*record);
        request_log(hub, spec, unless_kept, *timeout).await.map_err(|error| match error.is::<MayNotReadLogs>() {
            true => format!("{error}, or pass --worker-context").into(),
            false => error,
        })
    }

    fn print_steps(&mut self, Answer { status, has_times, is_last }: Answer) -> Result<(), Error> {
        let tail = self.source.tail.filter(|_| self.cursors.is_empty()).map(|tail| tail as usize);
        for StepLog { task, pod, step, text, truncated, error, .. } in &status.steps {
            let title = step_title(task, step);
            if let Some(error) = error {
                if is_last {
                    print_stderr(&format!("warning: {title} has no log: {error}"));
                }
                continue;
            }
            let key = (pod.clone(), step.clone());
            let (earlier, all) = (self.cursors.get(&key).copied(), Vec::from_iter(text.lines()));
            let (mut lines, cursor) =
                if has_times { earlier.unwrap_or_default().advance(&all) } else { (all.clone(), LogCursor::default()) };
            let has_a_gap = *truncated && lines.len() == all.len();
            if has_a_gap && tail.is_none_or(|tail| lines.len() < tail) {
                print_stderr(&format!(
                    "note: {title} wrote more than a RunLog can hold, so lines before these are missing"
                ));
            }
            lines.drain(..tail.map_or(0, |tail| lines.len().saturating_sub(tail)));
            let prefix = self.source.line_prefix(task, step);
            lines.iter().try_for_each(|line| print(&format!("{prefix} {}\n", sanitize_line(line.as_bytes()))))?;
            self.cursors.insert(key, cursor);
        }
        if is_last && status.state.reason == "Incomplete" {
            print_stderr(&format!("note: {}", status.state.message));
        }
        Ok(())
    }
}

impl LogCursor {
    /// Returns the lines that have not been printed yet, without their times, and the cursor after them.
    fn advance<'t>(self, lines: &[&'t str]) -> (Vec<&'t str>, Self) {
        let timed = |line: &&'t str| {
            let (time, rest) = line.split_once(' ').unwrap_or((line, ""));
            time.parse::<Timestamp>().map_or((None, *line), |time| (Some(time), rest))
        };
        let lines: Vec<_> = lines.iter().map(timed).collect();
        // Times can go backwards, since stdout and stderr get theirs separately. So find the exact line that was
        // printed last.
        let same = lines.iter().enumerate().filter(|(_, (time, _))| *time == self.0).take(self.1);
        let start = same.last().map_or(0, |(position, _)| position + 1);
        let next =
            lines.last().map_or(self, |(last, _)| Self(*last, lines.iter().filter(|(time, _)| time == last).count()));
        (lines.into_iter().skip(start).map(|(_, text)| text).collect(), next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_poll_gives_only_the_lines_that_were_not_printed_before() {
        let polls: [(&[_], &[&str]); _] = [
            (&[(0, ""); 0], &[]),
            (&[(1, "a"), (2, "same")], &["a", "same"]),
            (&[(1, "a"), (2, "same")], &[]),
            (&[(2, "same"), (2, "same"), (1, "stamped earlier")], &["same", "stamped earlier"]),
            (&[(8, "after a gap"), (9, "")], &["after a gap", ""]),
        ];
        let mut cursor = LogCursor::default();
        for (lines, expected) in polls {
            let lines = Vec::from_iter(lines.iter().map(|(time, text)| format!("2027-01-01T00:00:00.{time}Z {text}")));
            let (new_lines, next) = cursor.advance(&Vec::from_iter(lines.iter().map(String::as_str)));
            assert_eq!(new_lines, expected);
            cursor = next;
        }
    }
}
