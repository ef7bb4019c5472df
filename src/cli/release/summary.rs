//! Laying out a [`Summary`] as text.

use crate::cli::output::{labelled_values, section_with_optional_columns};
use crate::operations::summary::{Summary, Table};

pub fn summary_text(Summary { facts, tables }: Summary) -> String {
    labelled_values(facts) + &String::from_iter(tables.into_iter().map(table_text))
}

pub fn table_text(Table { heading, optional, rows }: Table) -> String {
    section_with_optional_columns(heading, optional, rows)
}
