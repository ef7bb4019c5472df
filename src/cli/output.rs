//! Formatting output as tables, JSON, YAML and CSV. Each format escapes what a terminal or a spreadsheet would act on.

use std::fmt::Write;

use jiff::Timestamp;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use super::colour::Cell;
use super::error::Error;
pub use crate::runtime::text::escape_controls;
use crate::runtime::text::is_terminal_control;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Yaml,
}

#[derive(clap::Args, Clone, Copy)]
pub struct OutputArgs {
    /// The output format
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    pub output: Format,
}

impl Format {
    /// `value` as JSON or YAML, or for `-o table`, the result of `to_text`.
    pub fn render<T: Serialize>(self, value: &T, to_text: impl FnOnce(&T) -> String) -> Result<String, Error> {
        Ok(match self {
            Self::Table => to_text(value),
            Self::Json => json(value)?,
            // If control characters remain, print JSON instead: it is valid YAML, and escapes them all.
            Self::Yaml => match serde_saphyr::to_string(value)? {
                yaml if yaml.chars().any(|character| character != '\n' && is_terminal_control(character)) => {
                    json(value)?
                }
                yaml => yaml,
            },
        })
    }

    /// What `kubectl apply` takes: YAML documents, unless JSON is asked for.
    pub fn manifests<T: Serialize>(self, objects: impl IntoIterator<Item = T>) -> Result<String, Error> {
        let objects: Vec<_> = objects.into_iter().collect();
        let document = |object| Ok(format!("---\n{}", Self::Yaml.render(object, |_| String::new())?));
        if self == Self::Json { json(&kubernetes_list(&objects)) } else { objects.iter().map(document).collect() }
    }
}

pub fn json(value: &impl Serialize) -> Result<String, Error> {
    let mut text = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        // serde_json leaves the control characters above 0x7e as they are. They can only be inside strings.
        match character != '\n' && is_terminal_control(character) {
            true => write!(text, "\\u{:04x}", u32::from(character))?,
            false => text.push(character),
        }
    }
    Ok(text + "\n")
}

/// Columns as kubectl lays them out.
pub fn table<R: IntoIterator<Item: Into<Cell>>>(heading: &[&str], rows: impl IntoIterator<Item = R>) -> String {
    let heading = heading.iter().copied().map(Cell::from).collect();
    let escaped = |Cell { text, tone }| Cell { text: escape_controls(&text), tone };
    let rows = rows.into_iter().map(|row| row.into_iter().map(|cell| escaped(cell.into())).collect());
    let rows: Vec<Vec<Cell>> = std::iter::once(heading).chain(rows).collect();
    let width = |column| rows.iter().filter_map(|row| row.get(column)).map(|cell: &Cell| cell.text.width()).max();
    let widths: Vec<_> = (0..).map_while(width).collect();
    let mut text = String::new();
    for row in rows.iter().filter(|row| !row.is_empty()) {
        let pad =
            |(cell, width): (&Cell, &usize)| cell.tone.paint(&cell.text) + &" ".repeat(width - cell.text.width() + 3);
        let _ = writeln!(text, "{}", row.iter().zip(&widths).map(pad).collect::<String>().trim_end());
    }
    text
}

/// One `Label: value` line for each value that is present.
pub fn labelled_values<'a>(values: impl IntoIterator<Item = (&'a str, Option<Cell>)>) -> String {
    table(&[], values.into_iter().filter_map(|(label, value)| Some([format!("{label}:").into(), value?])))
}

/// A table after a blank line, or nothing if it has no rows.
pub fn section<R: IntoIterator<Item: Into<Cell>>>(heading: &[&str], rows: impl IntoIterator<Item = R>) -> String {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() { String::new() } else { format!("\n{}", table(heading, rows)) }
}

/// A [`section`] without those of the `optional` columns that are empty in every row.
pub fn section_with_optional_columns<R: IntoIterator<Item: Into<Cell>>>(
    heading: &[&str],
    optional: &[&str],
    rows: impl IntoIterator<Item = R>,
) -> String {
    let rows: Vec<Vec<Cell>> = rows.into_iter().map(|row| row.into_iter().map(Into::into).collect()).collect();
    let is_used = |column: usize| rows.iter().filter_map(|row| row.get(column)).any(|cell| !cell.text.is_empty());
    let kept = Vec::from_iter(heading.iter().enumerate().map(|(column, it)| !optional.contains(it) || is_used(column)));
    let heading = Vec::from_iter(heading.iter().zip(&kept).filter_map(|(title, keep)| keep.then_some(*title)));
    let rows = rows.into_iter().map(|row| row.into_iter().zip(&kept).filter_map(|(cell, keep)| keep.then_some(cell)));
    section(&heading, rows)
}

/// Wraps objects in a `List`, as `kubectl get -o json` does.
pub fn kubernetes_list<T: Serialize>(items: &[T]) -> serde_json::Value {
    serde_json::json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// Every cell is text.
pub fn csv<R: IntoIterator<Item = String>>(
    heading: &[&str],
    rows: impl IntoIterator<Item = R>,
) -> Result<String, Error> {
    csv_of_escaped(heading, rows.into_iter().map(|row| row.into_iter().map(|cell| escape_for_spreadsheet(&cell))))
}

/// Starts with a byte order mark, without which Excel does not read the text as UTF-8.
pub fn csv_of_escaped<R: IntoIterator<Item = String>>(
    heading: &[&str],
    rows: impl IntoIterator<Item = R>,
) -> Result<String, Error> {
    let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    writer.write_record(heading)?;
    for row in rows {
        writer.write_record(row)?;
    }
    Ok(format!("\u{feff}{}", String::from_utf8(writer.into_inner()?)?))
}

/// Spreadsheets run what looks like a formula, and rewrite what looks like a number, a date or a boolean. A leading
/// apostrophe prevents that. RFC 3339 times need none, since no spreadsheet rewrites them.
pub fn escape_for_spreadsheet(cell: &str) -> String {
    let (cell, mut words) = (escape_controls(cell), cell.split(|character: char| !character.is_alphanumeric()));
    let is_a_month = |word: &str| {
        let letters = word.trim_end_matches(|character: char| character.is_ascii_digit());
        ["%b", "%B"].iter().any(|format| jiff::fmt::strtime::parse(format, letters).is_ok())
            || letters.eq_ignore_ascii_case("sept")
    };
    let is_plain = cell.starts_with(char::is_alphabetic)
        && !["true", "false"].contains(&cell.to_lowercase().as_str())
        && !(words.next().is_some_and(is_a_month) && cell.contains(|character: char| character.is_ascii_digit()));
    if is_plain || cell.is_empty() || cell.parse::<Timestamp>().is_ok() { cell } else { format!("'{cell}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn csv_cells_are_escaped_so_that_spreadsheets_neither_run_nor_rewrite_them() {
        for cell in ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "1.10", "007", "TRUE", "march-1", "SEPT2", "'x"] {
            assert_eq!(escape_for_spreadsheet(cell), format!("'{cell}"));
        }
        for cell in ["", "ann@example.test", "Ünï", "marcus2", "may go", "2027-05-10T08:00:00Z"] {
            assert_eq!(escape_for_spreadsheet(cell), cell);
        }
        let text = csv(&["a", "b"], [["x,\"y\"".to_owned(), "\n=1;\t".to_owned()]]).unwrap();
        assert_eq!(text, "\u{feff}\"a\",\"b\"\n\"x,\"\"y\"\"\",\"'\\n=1;\\t\"\n");
    }

    #[test]
    fn every_format_escapes_terminal_control_characters() {
        let text = "a\u{1b}[2J\u{9b}2J\r\u{7f}\u{202e}b".to_owned();
        for format in [Format::Table, Format::Json, Format::Yaml] {
            let printed = format.render(&[&text], |_| table(&["A"], [[text.clone()]])).unwrap();
            assert!(
                printed.chars().all(|character| character == '\n' || !is_terminal_control(character)),
                "{printed:?}"
            );
            if format != Format::Table {
                assert_eq!(serde_saphyr::from_str::<[String; 1]>(&printed).unwrap()[0], text);
            }
        }
    }

    #[test]
    fn columns_line_up_by_the_width_on_screen() {
        let rows = [["日本", "x"], ["a", ""]].map(|row| row.map(str::to_owned));
        assert_eq!(table(&["ONE", "TWO"], rows), "ONE    TWO\n日本   x\na\n");
    }
}
