//! `yardmaster status`.

use jiff::Timestamp;

use super::cluster_access::{ClusterArgs, ScopeArgs};
use super::colour::{Cell, Tone};
use super::error::Error;
use super::names;
use super::output::{Format, escape_controls, section, section_with_optional_columns};
use super::terminal::{print, print_stderr};
use crate::release::overview::format_elapsed;
use crate::release::versions::{NameStatus, Place, WorkerStatus};

/// Show which version of each name is in each environment, and what is on its way there.
///
/// A calendar without environments shows its stages instead.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster status checkout -n shop -o wide")]
pub struct Args {
    /// Only this release name, such as checkout
    name: Option<String>,
    #[command(flatten)]
    scope: ScopeArgs,
    /// The output format. All but the table go by worker.
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: StatusFormat,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum StatusFormat {
    Table,
    Wide,
    Json,
    Yaml,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let (client, namespace) = (self.cluster.client().await?, self.cluster.namespace(&self.scope).await?);
        let found = match &self.name {
            Some(name) => names::read_named(&client, &namespace, name).await?,
            None => names::read_all(&client, &namespace).await?,
        };
        let rows = Vec::from_iter(found.into_iter().map(|known| known.status));
        let format = match self.output {
            StatusFormat::Table | StatusFormat::Wide => Format::Table,
            StatusFormat::Json => Format::Json,
            StatusFormat::Yaml => Format::Yaml,
        };
        if rows.is_empty() && format == Format::Table {
            let place = if namespace.is_empty() { String::new() } else { format!(" in namespace {namespace}") };
            print_stderr(&format!("Nothing has been released{place}."));
        }
        let layout = Layout { has_namespaces: namespace.is_empty(), is_wide: self.output == StatusFormat::Wide };
        Ok(print(&format.render(&rows, |rows| layout.text(rows, Timestamp::now()))?)?)
    }
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub has_namespaces: bool,
    /// One row for each worker.
    pub is_wide: bool,
}

impl Layout {
    pub fn text(self, rows: &[NameStatus], now: Timestamp) -> String {
        let tables = if self.is_wide { self.by_worker(rows, now) } else { self.by_name(rows, now) };
        let notes_of = |row: &NameStatus| {
            let name =
                if self.has_namespaces { format!("{}/{}", row.namespace, row.title()) } else { row.title().into() };
            let notes = row.places.iter().flat_map(|place| place.notes(now));
            String::from_iter(notes.map(|note| escape_controls(&format!("{name}: {note}")) + "\n"))
        };
        let notes = String::from_iter(rows.iter().map(notes_of));
        let separator = if notes.is_empty() { "" } else { "\n" };
        format!("{}{separator}{notes}", tables.trim_start_matches('\n'))
    }

    /// Names whose calendars have the same columns share a table.
    fn by_name(self, rows: &[NameStatus], now: Timestamp) -> String {
        let mut tables = Vec::<(Vec<String>, Vec<Vec<Cell>>)>::new();
        for row in rows {
            let columns = Vec::from_iter(row.places.iter().map(|place| place.name.to_uppercase()));
            let cells = self.line(row, row.places.iter().map(|place| place.tone().cell(place.cell_text(now))));
            match tables.iter_mut().find(|(known, _)| *known == columns) {
                Some((_, lines)) => lines.push(cells),
                None => tables.push((columns, vec![cells])),
            }
        }
        let text = |(columns, lines): (Vec<String>, _)| section(&self.heading(columns.iter().map(|it| &**it)), lines);
        tables.into_iter().map(text).collect()
    }

    fn by_worker(self, rows: &[NameStatus], now: Timestamp) -> String {
        let mut lines = Vec::new();
        for (row, place) in rows.iter().flat_map(|row| row.places.iter().map(move |place| (row, place))) {
            let workers = place.workers.iter().map(Some).chain(place.workers.is_empty().then_some(None));
            for (position, worker) in workers.enumerate() {
                let incoming = Vec::from_iter(place.incoming.iter().filter(|_| position == 0).map(|it| it.text()));
                let cells = worker_cells(place, worker, now).into_iter().chain([incoming.join("; ").into()]);
                lines.push(self.line(row, cells));
            }
        }
        let heading = self.heading(["ENVIRONMENT", "STAGE", "WORKER", "VERSION", "RELEASE", "AGE", "ON ITS WAY"]);
        section_with_optional_columns(&heading, &["ENVIRONMENT", "ON ITS WAY"], lines)
    }

    fn heading<'a>(self, more: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
        ["NAMESPACE", "NAME", "CALENDAR"].into_iter().skip((!self.has_namespaces).into()).chain(more).collect()
    }

    fn line(self, row: &NameStatus, more: impl Iterator<Item = Cell>) -> Vec<Cell> {
        let first = [row.namespace.as_str(), row.title(), row.calendar.as_str()].map(Cell::from);
        first.into_iter().skip((!self.has_namespaces).into()).chain(more).collect()
    }
}

fn worker_cells(place: &Place, worker: Option<&WorkerStatus>, now: Timestamp) -> [Cell; 6] {
    let (environment, stage) = if place.is_environment() { (&*place.name, "") } else { ("", &*place.name) };
    let Some(worker) = worker else { return [environment, stage, "", "-", "", ""].map(Cell::from) };
    let deployed = &worker.deployed;
    let version = deployed.version.as_deref().unwrap_or_default();
    [
        environment.into(),
        deployed.stage.as_str().into(),
        worker.title().into(),
        if deployed.certain { version.into() } else { Tone::Bad.cell("uncertain") },
        deployed.release.as_str().into(),
        deployed.since.map(|time| format_elapsed(time, now)).unwrap_or_default().into(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::versions::examples::{calendar, day, history};

    #[test]
    fn names_with_the_same_columns_share_a_table_and_the_notes_come_last() {
        let mut plain = calendar();
        plain.environments.clear();
        plain.pipelines.truncate(1);
        let rows = [("eu; eu; back:1 eu", calendar()), ("eu", plain), ("version:\u{1b} eu", calendar())];
        let rows = rows.map(|(text, calendar)| NameStatus::of(&history(text), Some(&calendar), None));
        let text = Layout { has_namespaces: true, is_wide: false }.text(&rows, day(10));
        let expected = [
            "NAMESPACE   NAME   CALENDAR   STAGING   PRODUCTION",
            "team        cart   shop       -         1 (6d); pinned",
            "team        cart   shop       -         \\u{1b} (8d)",
            "",
            "NAMESPACE   NAME   CALENDAR   BUILD",
            "team        cart   shop       1 (8d)",
            "",
            "team/cart: ann pinned environment production to 1, 7d ago",
        ];
        assert_eq!(Vec::from_iter(text.lines()), expected);
    }

    #[test]
    fn the_wide_table_has_a_row_for_each_worker_even_one_that_is_gone() {
        let registered = ["eu".to_owned()].into();
        let row = NameStatus::of(&history("eu us; eu; building"), Some(&calendar()), Some(&registered));
        let text = Layout { has_namespaces: false, is_wide: true }.text(&[row], day(10));
        let lines = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
        let expected = [
            "NAME CALENDAR ENVIRONMENT STAGE WORKER VERSION RELEASE AGE ON ITS WAY",
            "cart shop staging - 3 is on its way",
            "cart shop production deploy eu 2 cart-2 7d 3 is on its way",
            "cart shop production deploy us (not registered) 1 cart-1 8d",
        ];
        assert_eq!(lines, expected);
    }
}
