//! `yardmaster audit`.

mod changes;
mod story;

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::archive::{self, Completeness};
use super::error::Error;
use super::history_args::{Format, HistoryArgs, Source, earliest_write, parse_time_bound};
use super::output;
use super::terminal::print;
use crate::api::names::label_value;
use crate::api::{ReleaseAction, ReleaseEvent};
use crate::backup::archive::ArchiveQuery;
use crate::backup::audit::{Audit, AuditEntry};
use crate::backup::created_runs::list_reports;
use crate::backup::story::{Stories, Story};
use crate::operations::lookup;
use crate::runtime::client::{Client, Selector};

const HEADING: [&str; 13] = [
    "TIME",
    "BY",
    "ACTION",
    "NAMESPACE",
    "RELEASE",
    "STAGE",
    "CLUSTERS",
    "OUTCOME",
    "REASON",
    "REFUSAL",
    "AUTHORS",
    "CHANGES",
    "VIA",
];

/// List who did what to releases, from the hub and from the archive.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  yardmaster audit -A --since 2027-01-01 --until 2027-03-31 -o csv > first-quarter.csv"
)]
pub struct Args {
    /// Tell the story of the release with this object name: who did what to it, and what ran where
    #[arg(long, value_name = "NAME", conflicts_with_all = ["since", "until"])]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    release: Option<String>,

    /// Start of the period: a time (RFC 3339), a date (from its start, in UTC), or how long ago (such as 36h or 7d)
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| parse_time_bound(text, 0))]
    since: Option<Timestamp>,

    #[command(flatten)]
    history: HistoryArgs,
}

/// What has been read so far. `stories` stays empty without `--release`.
struct Findings {
    audit: Audit,
    stories: Stories,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        if self.since.zip(self.history.until).is_some_and(|(since, until)| until <= since) {
            return Err("--until is not after --since: swap them".into());
        }
        let namespace = self.history.cluster.namespace(&self.history.scope).await?;
        let mut found = Findings { audit: Audit::new(self.since, self.history.until), stories: Stories::default() };
        // Read the hub first, so that a release which is archived meanwhile is found in the archive.
        let mut completeness = Ok(());
        if self.history.from.includes(Source::Hub) {
            let read = self.read_hub(&namespace, &mut found).await;
            completeness = read.map_err(|error| format!("{error}; or try --from archive"))?;
        }
        if self.history.from.includes(Source::Archive) {
            completeness = self.read_archive(&namespace, &mut found).await?.and(completeness);
        }
        let entries = found.audit.entries();
        print(&match (&self.release, self.history.output) {
            (Some(name), format) => match found.stories.tell(&entries) {
                none if none.is_empty() => return completeness.and(Err(self.not_found(&namespace, name))),
                stories => render_stories(&stories, format)?,
            },
            (None, Format::Table) => output::table(&HEADING, entries.iter().map(cells)),
            (None, Format::Json) => output::json(&entries)?,
            (None, Format::Csv) => output::csv(&HEADING, entries.iter().map(cells))?,
        })?;
        completeness
    }

    /// Releases that a later version wrote make the result incomplete.
    async fn read_hub(&self, namespace: &str, found: &mut Findings) -> Result<Completeness, Error> {
        let (client, list_error) =
            (self.history.cluster.client().await?, |error| format!("cannot list releases and actions: {error}"));
        let mut releases = client.objects::<ReleaseEvent>(namespace).pages::<Arc<ReleaseEvent>>(Selector::default());
        let mut later = 0;
        while let Some(page) = releases.next().await.map_err(list_error)? {
            later += page.iter().filter(|release| release.execution().is_from_a_later_version()).count();
            page.iter().for_each(|release| found.audit.add_release(release));
            for release in page.into_iter().filter(|it| self.release.is_some() && it.metadata.name == self.release) {
                add_with_reports(&client, release, &mut found.stories).await?;
            }
        }
        let mut actions = client.objects::<ReleaseAction>(namespace).pages(Selector::default());
        while let Some(page) = actions.next().await.map_err(list_error)? {
            page.iter().for_each(|action| found.audit.add_action(action));
        }
        let why =
            format!("releases from a later version, whose entries may be missing: {later}; use a newer yardmaster");
        Ok(if later == 0 { Ok(()) } else { Err(why.into()) })
    }

    async fn read_archive(&self, namespace: &str, found: &mut Findings) -> Result<Completeness, Error> {
        let storages = self
            .history
            .bucket
            .open_all(&self.history.cluster)
            .await
            .map_err(|error| format!("{error}; or try --from hub"))?;
        let (mut since, mut completeness) = (self.since, Ok(()));
        if let Some(name) = &self.release {
            let query = ArchiveQuery { namespace, name: Some(name), since: None };
            completeness = archive::for_each_record(&storages, query, |record| {
                found.audit.add_record(&record);
                found.stories.add_record(record);
            })
            .await?;
            // A GoBack is in the record of the release that it created. Only a release with environments has any.
            let with_environments =
                |it: &&Arc<ReleaseEvent>| it.stages().iter().any(|stage| stage.environment.is_some());
            since = found.stories.releases().filter(with_environments).filter_map(|it| it.created()).min();
            if since.is_none() {
                return Ok(completeness);
            }
        }
        let query = ArchiveQuery { namespace, name: None, since: since.and_then(earliest_write) };
        Ok(completeness
            .and(archive::for_each_record(&storages, query, |record| found.audit.add_record(&record)).await?))
    }

    fn not_found(&self, namespace: &str, name: &str) -> Error {
        let scope = if namespace.is_empty() { String::new() } else { format!(" in namespace {namespace}") };
        let place = match self.history.from {
            Source::Both => "on the hub or in the archive",
            Source::Hub => "on the hub",
            Source::Archive => "in the archive",
        };
        format!("there is no release {name}{scope} {place}: give an object name from `yardmaster release list`").into()
    }
}

async fn add_with_reports(client: &Client, release: Arc<ReleaseEvent>, stories: &mut Stories) -> Result<(), Error> {
    // The report of a shared stage has the label of the group's leader.
    let leaders = release.execution().pipeline_runs.iter().filter_map(|record| record.leader.as_ref());
    let names = leaders.chain(release.status.iter().flat_map(|status| &status.leader)).chain(&release.metadata.name);
    let labels = BTreeSet::from_iter(names.map(|name| label_value(name)));
    let reports = list_reports(client, &release.namespace().unwrap_or_default(), labels).all().await;
    reports.map_err(lookup::failed_to("list reports"))?.into_iter().for_each(|it| stories.add_report(Arc::new(it)));
    stories.add_release(release);
    Ok(())
}

fn render_stories(stories: &[Story], format: Format) -> Result<String, Error> {
    match format {
        Format::Table => Ok(Vec::from_iter(stories.iter().map(story::table)).join("\n")),
        Format::Json => output::json(&stories),
        Format::Csv => story::csv(stories),
    }
}

fn cells(entry: &AuditEntry) -> [String; 13] {
    let AuditEntry { time, by, action, namespace, release, stage, clusters, outcome, refusal, reason, authors, .. } =
        entry.clone();
    let [stage, reason, refusal] = [stage, reason, refusal].map(Option::unwrap_or_default);
    [
        time.to_string(),
        by,
        action.to_string(),
        namespace,
        release,
        stage,
        clusters.join(" "),
        outcome.to_string(),
        reason,
        refusal,
        authors.join(" "),
        changes::describe(entry),
        entry.via.map(|via| via.to_string()).unwrap_or_default(),
    ]
}
