//! `yardmaster report`.

use jiff::Timestamp;
use serde::Serialize;

use super::archive::{self, Completeness};
use super::error::Error;
use super::history_args::{Format, HistoryArgs, Source, earliest_write, parse_time_bound};
use super::output;
use super::terminal::{print, print_stderr};
use crate::api::ReleaseEvent;
use crate::backup::archive::ArchiveQuery;
use crate::delivery::{Figures, History, Report};
use crate::operations::lookup;
use crate::release::overview::format_elapsed;
use crate::runtime::client::Selector;

const TABLE_HEADING: [&str; 9] = [
    "NAMESPACE",
    "NAME",
    "CALENDAR",
    "ENVIRONMENT",
    "DEPLOYMENTS",
    "PER WEEK",
    "LEAD TIME",
    "FAILURE RATE",
    "TIME TO RESTORE",
];

const CSV_HEADING: [&str; 12] = [
    "NAMESPACE",
    "NAME",
    "CALENDAR",
    "ENVIRONMENT",
    "DEPLOYMENTS",
    "DEPLOYMENTS_PER_WEEK",
    "LEAD_TIME_SECONDS",
    "CHANGES",
    "FAILURES",
    "CHANGE_FAILURE_RATE",
    "TIME_TO_RESTORE_SECONDS",
    "NOT_RESTORED",
];

/// More notes than this would push the table off the screen. JSON has them all.
const MAX_NOTES_SHOWN: usize = 5;

/// Show deployment frequency, lead time, change failure rate and time to restore, by name and environment.
///
/// The figures come from the releases on the hub and in the archive. Times are medians.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster report -A --since 90d")]
pub struct Args {
    /// Start of the period: a time (RFC 3339), a date (from its start, in UTC), or how long ago (such as 36h or 7d)
    #[arg(long, default_value = "90d", value_name = "WHEN", value_parser = |text: &str| parse_time_bound(text, 0))]
    since: Timestamp,

    #[command(flatten)]
    history: HistoryArgs,
}

#[derive(Serialize)]
struct Printed<'a> {
    /// False if some releases could not be read.
    complete: bool,
    #[serde(flatten)]
    report: &'a Report,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        if self.history.until.unwrap_or_else(Timestamp::now) <= self.since {
            return Err("the period is empty: give a --since that is in the past, and before --until".into());
        }
        let (namespace, mut history) = (self.history.cluster.namespace(&self.history.scope).await?, History::default());
        // Read the hub first, so that a release which is archived meanwhile is found in the archive.
        let mut completeness = Ok(());
        if self.history.from.includes(Source::Hub) {
            let read = self.read_hub(&namespace, &mut history).await;
            completeness = read.map_err(|error| format!("{error}; or try --from archive"))?;
        }
        if self.history.from.includes(Source::Archive) {
            let read = self.read_archive(&namespace, &mut history).await.map_err(|error| {
                format!("cannot read the archive: {error}; for the releases that the hub still has, use --from hub")
            });
            completeness = read?.and(completeness);
        }
        // The hub rounds the end of a run up to a whole second.
        let now = Timestamp::from_second(Timestamp::now().as_second() + 1)?;
        let report = history.report(self.since, self.history.until.map_or(now, |until| until.min(now)));
        print(&render(&report, self.history.output, completeness.is_ok())?)?;
        print_notes(&report.notes);
        completeness.map_err(|error| format!("these figures are incomplete: {error}").into())
    }

    async fn read_hub(&self, namespace: &str, history: &mut History) -> Result<Completeness, Error> {
        let client = self.history.cluster.client().await?;
        let mut releases = client.objects::<ReleaseEvent>(namespace).pages::<ReleaseEvent>(Selector::default());
        let mut later = 0;
        while let Some(page) = releases.next().await.map_err(lookup::failed_to("list releases"))? {
            later += page.iter().filter(|release| release.execution().is_from_a_later_version()).count();
            page.iter().for_each(|release| history.add(release));
        }
        let why = format!("releases from a later version: {later}; use a newer yardmaster");
        Ok(if later == 0 { Ok(()) } else { Err(why.into()) })
    }

    async fn read_archive(&self, namespace: &str, history: &mut History) -> Result<Completeness, Error> {
        let storages = self.history.bucket.open_all(&self.history.cluster).await?;
        if storages.is_empty() {
            if self.history.from == Source::Archive {
                return Err("there is no BackupBucket: give --bucket s3://BUCKET/PREFIX, or a folder's path".into());
            }
            print_stderr("note: there is no BackupBucket, so releases that have been deleted are not counted");
        }
        let query = ArchiveQuery { namespace, name: None, since: earliest_write(self.since) };
        archive::for_each_record(&storages, query, |record| history.add(&record.release)).await
    }
}

fn print_notes(notes: &[String]) {
    for note in notes.iter().take(MAX_NOTES_SHOWN) {
        print_stderr(&format!("note: {note}"));
    }
    if notes.len() > MAX_NOTES_SHOWN {
        print_stderr(&format!("note: {} commit times are ignored in all; -o json lists them", notes.len()));
    }
}

fn render(report: &Report, format: Format, complete: bool) -> Result<String, Error> {
    match format {
        Format::Table => Ok(output::table(&TABLE_HEADING, report.figures.iter().map(table_row))),
        Format::Json => output::json(&Printed { complete, report }),
        Format::Csv => csv(&report.figures),
    }
}

fn names(Figures { target, .. }: &Figures, no_environment: &str) -> [String; 4] {
    let environment = target.environment.as_deref().unwrap_or(no_environment);
    [target.namespace.as_str(), &target.name, &target.calendar, environment].map(str::to_owned)
}

fn table_row(figures: &Figures) -> Vec<String> {
    let time = |seconds: Option<i64>| {
        let end = seconds.and_then(|seconds| Timestamp::from_second(seconds).ok());
        end.map_or("-".to_owned(), |end| format_elapsed(Timestamp::UNIX_EPOCH, end))
    };
    let open =
        if figures.not_restored > 0 { format!(" ({} not restored)", figures.not_restored) } else { String::new() };
    let numbers = [
        figures.deployments.to_string(),
        format!("{:.2}", figures.deployments_per_week),
        time(figures.lead_time_seconds),
        format!("{:.0}% ({} of {})", figures.change_failure_rate * 100.0, figures.failures, figures.changes),
        time(figures.time_to_restore_seconds) + &open,
    ];
    names(figures, "-").into_iter().chain(numbers).collect()
}

/// A spreadsheet is to read the names as text, and the figures as numbers.
fn csv(all: &[Figures]) -> Result<String, Error> {
    let row = |figures: &Figures| {
        let seconds = |time: Option<i64>| time.map(|seconds| seconds.to_string()).unwrap_or_default();
        let numbers = [
            figures.deployments.to_string(),
            format!("{:.4}", figures.deployments_per_week),
            seconds(figures.lead_time_seconds),
            figures.changes.to_string(),
            figures.failures.to_string(),
            format!("{:.4}", figures.change_failure_rate),
            seconds(figures.time_to_restore_seconds),
            figures.not_restored.to_string(),
        ];
        names(figures, "").map(|name| output::escape_for_spreadsheet(&name)).into_iter().chain(numbers)
    };
    output::csv_of_escaped(&CSV_HEADING, all.iter().map(row))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::delivery::Target;

    #[test]
    fn names_stay_text_in_csv_and_figures_stay_numbers() {
        let target =
            Target { namespace: "007".into(), name: "=1+1".into(), calendar: "shop".into(), environment: None };
        let figures = Figures {
            target,
            deployments: 5,
            deployments_per_week: 2.5,
            lead_time_seconds: Some(18_000),
            changes: 8,
            failures: 2,
            change_failure_rate: 0.25,
            time_to_restore_seconds: None,
            not_restored: 2,
        };
        assert_eq!(table_row(&figures)[3..], ["-", "5", "2.50", "5h", "25% (2 of 8)", "- (2 not restored)"]);
        let expected = r#""'007","'=1+1","shop","","5","2.5000","18000","8","2","0.2500","","2""#;
        assert_eq!(csv(&[figures]).unwrap().lines().nth(1), Some(expected));
    }
}
