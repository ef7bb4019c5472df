//! What a person is shown before they decide, apart from its layout.

use crate::api::{ReleaseEvent, Via};
use crate::release::{Cell, overview};

/// A label, and its value if it has one.
pub type Fact = (&'static str, Option<Cell>);

pub struct Summary {
    pub facts: Vec<Fact>,
    pub tables: Vec<Table>,
}

pub struct Table {
    pub heading: &'static [&'static str],
    /// The columns that are left out if they are empty in every row.
    pub optional: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<R: IntoIterator<Item = String>>(
        heading: &'static [&'static str],
        rows: impl Iterator<Item = R>,
    ) -> Self {
        Self { heading, optional: &[], rows: rows.map(Vec::from_iter).collect() }
    }
}

pub fn creator_and_authors(release: &ReleaseEvent) -> [Fact; 2] {
    let authors = Some(overview::other_authors(release).join(", ")).filter(|names| !names.is_empty());
    let creator = overview::creator(release).map(|name| Via::after_user(release.created_via(), name));
    [("Creator", creator.map(Cell::from)), ("Authors", authors.map(Cell::from))]
}

/// What sets apart a release that goes back or is imported.
pub fn origin_values(release: &ReleaseEvent) -> impl Iterator<Item = Fact> {
    overview::origin_facts(release).into_iter().map(|(label, value)| (label, Some(value.into())))
}

pub fn results_table(release: &ReleaseEvent) -> Table {
    let rows = release.execution().pipeline_runs.iter().flat_map(|record| {
        record
            .results
            .iter()
            .map(|(name, value)| [record.pipeline.clone(), record.cluster.clone(), name.clone(), value.to_string()])
    });
    Table::new(&["STAGE", "CLUSTER", "RESULT", "VALUE"], rows)
}
