//! `yardmaster release list`.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::describe::state_cell;
use super::read_args::ReadArgs;
use crate::api::{DEFAULT_VERSION_PARAM, ReleaseEvent};
use crate::backup::archive::ArchiveQuery;
use crate::cli::archive;
use crate::cli::cluster_access::ClusterArgs;
use crate::cli::colour::Cell;
use crate::cli::error::Error;
use crate::cli::output::{self, Format, section_with_optional_columns};
use crate::cli::terminal::{print, print_stderr};
use crate::operations::lookup;
use crate::release::calendar_of;
use crate::release::overview::{Urgency, current_stages, format_elapsed, summary};
use crate::release::versions::release_name;
use crate::retired;
use crate::runtime::client::{Client, Selector};

/// How many stages the STAGE column names.
const MAX_STAGES: usize = 3;

/// List releases: first those that need attention, and then the newest.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release list -A --attention")]
pub struct Args {
    /// Only releases of this release name, such as checkout
    name: Option<String>,
    /// All namespaces
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only releases that are stuck, have failed or wait for approval
    #[arg(long)]
    attention: bool,
    /// Only releases of this calendar. Without a namespace, any calendar of that name counts.
    #[arg(short, long, value_name = "[NAMESPACE/]NAME")]
    calendar: Option<String>,
    /// Only releases that match this label selector, as in kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR", conflicts_with = "archived")]
    selector: Option<String>,
    #[command(flatten)]
    read_args: ReadArgs,
}

impl Args {
    /// An empty `namespace` stands for all.
    pub async fn run(&self, cluster: &ClusterArgs, namespace: &str) -> Result<(), Error> {
        let (mut releases, completeness) = if self.read_args.archived {
            archive::read_releases(
                cluster,
                &self.read_args.bucket,
                ArchiveQuery { namespace, ..ArchiveQuery::default() },
            )
            .await?
        } else {
            (self.read_from_the_hub(&cluster.client().await?, namespace).await?, Ok(()))
        };
        let names = BTreeSet::from_iter(releases.iter().map(|release| release_name(release)));
        releases.retain(|release| {
            (!self.attention || Urgency::of(release).needs_attention())
                && self.name.as_ref().is_none_or(|name| release_name(release) == *name)
                && self.calendar.as_ref().is_none_or(|calendar| is_of_calendar(release, calendar))
        });
        releases
            .sort_by_cached_key(|it| (Urgency::of(it), std::cmp::Reverse(it.created()), it.namespace(), it.name_any()));
        if releases.is_empty() && self.read_args.format.output == Format::Table {
            let place = if namespace.is_empty() { String::new() } else { format!(" in namespace {namespace}") };
            let unknown = self.name.as_ref().filter(|name| !names.contains(*name));
            let hint = unknown.map(|name| lookup::suggestion(name, &names)).filter(|hint| !hint.is_empty());
            print_stderr(&format!("No releases found{place}{}", hint.as_deref().unwrap_or(".")));
            return completeness;
        }
        let (first_column, now) = (usize::from(!namespace.is_empty()), Timestamp::now());
        let heading = ["NAMESPACE", "NAME", "VERSION", "CALENDAR", "STATE", "STAGE", "AGE", "STATUS"];
        let rows = releases.iter().map(|release| cells(release, now).into_iter().skip(first_column));
        let to_text = |_: &_| {
            let text =
                section_with_optional_columns(heading.get(first_column..).unwrap_or_default(), &["VERSION"], rows);
            text.trim_start_matches('\n').to_owned()
        };
        print(&self.read_args.format.output.render(&output::kubernetes_list(&releases), to_text)?)?;
        completeness
    }

    /// Reads no retired release that would not be listed. None of them needs attention.
    async fn read_from_the_hub(&self, client: &Client, namespace: &str) -> Result<Vec<Arc<ReleaseEvent>>, Error> {
        let selector = self.selector.as_deref().unwrap_or_default();
        match &self.name {
            _ if self.attention => lookup::list(client, namespace, retired::current().and_labels(selector)).await,
            Some(name) => lookup::releases_with_past_of(client, (namespace, name), selector).await,
            None => lookup::list(client, namespace, Selector::default().and_labels(selector)).await,
        }
    }
}

fn is_of_calendar(release: &ReleaseEvent, wanted: &str) -> bool {
    let calendar = calendar_of(release);
    wanted == calendar.name || wanted == calendar.to_string()
}

/// Such as `unit,scan`, or `a,b,c,+2`.
fn stages_cell(release: &ReleaseEvent) -> Cell {
    let stages = current_stages(release);
    let more = (stages.len() > MAX_STAGES).then(|| format!("+{}", stages.len() - MAX_STAGES));
    Vec::from_iter(stages.into_iter().take(MAX_STAGES).chain(more.as_deref())).join(",").into()
}

fn cells(release: &ReleaseEvent, now: Timestamp) -> [Cell; 8] {
    [
        release.namespace().unwrap_or_default().into(),
        release.name_any().into(),
        release.version_for(None, DEFAULT_VERSION_PARAM).unwrap_or_default().into(),
        release.spec.calendar.as_str().into(),
        state_cell(release),
        stages_cell(release),
        release.created().map(|time| format_elapsed(time, now)).unwrap_or_default().into(),
        summary(release).into(),
    ]
}
