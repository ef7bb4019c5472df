//! Reading manifests as kubectl does, and remembering the line of each field.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::problem::Problem;
use crate::runtime::config::paste_error_hint;
use crate::runtime::{object, text};

/// The limit for one file. `kubectl get -o yaml` prints about half of this for 10,000 releases.
const MAX_BYTES: usize = 64 << 20;
const MAX_DOCUMENTS: usize = 100_000;

/// The limit on keys, values, lists and maps in one file. Manifests have one for every ten bytes or so.
const MAX_NODES: usize = 8_000_000;

pub struct Document {
    pub file: String,
    pub value: Value,
    /// The line of each field, by a path such as `spec.hours[0].to`. The empty path has the document's first line.
    lines: BTreeMap<String, u64>,
}

impl Document {
    pub fn text(&self, pointer: &str) -> &str {
        object::text_at(&self.value, pointer)
    }

    /// A problem at the line of `field`, or if the document lacks it, of the nearest field that encloses it.
    pub fn problem(&self, field: &str, message: impl Into<String>) -> Problem {
        let enclosing_paths = std::iter::successors(Some(field), |path| path.get(..path.rfind(['.', '['])?));
        let name = [self.text("/metadata/name"), self.text("/metadata/generateName")].concat();
        Problem {
            file: self.file.clone(),
            line: enclosing_paths.chain([""]).find_map(|path| self.lines.get(path)).copied(),
            object: format!("{} {name}", self.text("/kind")).trim().to_owned(),
            field: field.to_owned(),
            message: message.into(),
        }
    }
}

/// A folder stands for the `.yaml`, `.yml` and `.json` files under it, and `-` for standard input.
pub fn read(path: &Path, problems: &mut Vec<Problem>) -> Vec<Document> {
    let (mut documents, file) = (Vec::new(), path.display().to_string());
    let found = if path.is_dir() {
        manifests_in(path)
            .map(|paths| paths.iter().flat_map(|path| read(path, problems)).collect())
            .map_err(|it| (None, it))
    } else {
        read_limited(path).map_err(|why| (None, why)).and_then(|text| parse(&file, &text))
    };
    match found {
        Ok(found) => documents = found,
        Err((line, message)) => problems.push(Problem { file, line, message, ..Problem::default() }),
    }
    documents
}

fn manifests_in(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let entries = std::fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let is_wanted = |entry: &std::fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        // A link to a folder is not followed, since it may lead in a circle.
        let is_a_file = !entry.path().is_dir() && [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end));
        !name.starts_with('.') && (is_a_file || entry.file_type().is_ok_and(|kind| kind.is_dir()))
    };
    let entries = entries.map_err(|error| format!("cannot read it: {error}"))?;
    let mut paths: Vec<_> = entries.into_iter().filter(is_wanted).map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

fn read_limited(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let limit = MAX_BYTES as u64 + 1;
    let read = match path == Path::new("-") {
        true => std::io::stdin().take(limit).read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)),
    };
    if read.map_err(|error| format!("cannot read it: {error}"))? > MAX_BYTES {
        return Err(format!("it is larger than {} MiB: split it", MAX_BYTES >> 20));
    }
    text::decode(&bytes).ok_or_else(|| "it is not text: save it as UTF-8".to_owned())
}

pub(super) fn parse(file: &str, text: &str) -> Result<Vec<Document>, (Option<u64>, String)> {
    if text.trim_start().starts_with("BEGIN:VCALENDAR") {
        let fix = "kubectl create configmap NAME --from-file FILE --dry-run=client -o yaml";
        return Err((None, format!("this is an iCalendar file: give it in a ConfigMap, as `{fix}` prints")));
    }
    let budget =
        serde_saphyr::budget! { max_documents: MAX_DOCUMENTS, max_nodes: MAX_NODES, max_events: 2 * MAX_NODES };
    // An unquoted `when: !params.migrate` is a tag without a value. Ignoring the tag would drop the condition.
    let options = serde_saphyr::options! {
        with_snippet: false, legacy_octal_numbers: true, reject_unsupported_tags: true, budget: budget
    };
    let trees = serde_saphyr::from_multiple_with_options::<Spanned<SpannedValue>>(text, options);
    let trees = trees.map_err(|error| {
        let fix = match error.to_string() {
            // YAML reads a commit hash such as 123e456 as an infinite number.
            message if message.contains("non-finite") => "; put it in quotes",
            message if message.contains("unsupported tag") => "; put a value that starts with ! in quotes",
            message if message.contains("budget") => {
                "; it is past the limits of one file, so split it or nest it less deeply"
            }
            _ => paste_error_hint(text),
        };
        (error.location().map(|at| at.line()), format!("{error}{fix}"))
    })?;
    let document = |tree: Spanned<SpannedValue>| {
        let mut lines = BTreeMap::from([(String::new(), tree.referenced.line())]);
        Document { file: file.to_owned(), value: tree.value.into_value("", &mut lines), lines }
    };
    Ok(trees.into_iter().flat_map(flatten_lists).map(document).filter(|document| !document.value.is_null()).collect())
}

/// Replaces a `List`, or a bare array, with its items.
fn flatten_lists(tree: Spanned<SpannedValue>) -> Vec<Spanned<SpannedValue>> {
    let is_a_list = |(key, value): &(Spanned<String>, SpannedValue)| {
        key.value == "kind" && matches!(value, SpannedValue::Scalar(Value::String(kind)) if kind.ends_with("List"))
    };
    match tree.value {
        SpannedValue::List(all) => all.into_iter().flat_map(flatten_lists).collect(),
        SpannedValue::Map(fields) if fields.iter().any(is_a_list) => {
            let inner = fields.into_iter().filter(|(key, _)| key.value == "items");
            inner.flat_map(|(key, value)| flatten_lists(Spanned::new(value, key.referenced, key.defined))).collect()
        }
        _ => vec![tree],
    }
}

/// A YAML value that knows the line of each key and item.
enum SpannedValue {
    Scalar(Value),
    List(Vec<Spanned<SpannedValue>>),
    Map(Vec<(Spanned<String>, SpannedValue)>),
}

impl SpannedValue {
    /// Converts to JSON, and records the line of each field in `lines`. Null fields are dropped, as the API server
    /// drops them.
    fn into_value(self, path: &str, lines: &mut BTreeMap<String, u64>) -> Value {
        let mut enter = |path: String, line, tree: Self| {
            lines.insert(path.clone(), line);
            tree.into_value(&path, lines)
        };
        match self {
            Self::Scalar(value) => value,
            Self::List(all) => (0..)
                .zip(all)
                .map(|(index, it)| enter(format!("{path}[{index}]"), it.referenced.line(), it.value))
                .collect(),
            Self::Map(fields) => {
                let field = |(key, tree): (Spanned<String>, Self)| {
                    let value = enter(field_path(path, &key.value), key.referenced.line(), tree);
                    (!value.is_null()).then_some((key.value, value))
                };
                fields.into_iter().filter_map(field).collect()
            }
        }
    }
}

pub fn field_path(path: &str, field: &str) -> String {
    if path.is_empty() { field.to_owned() } else { format!("{path}.{field}") }
}

impl<'de> Deserialize<'de> for SpannedValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SpannedValueVisitor)
    }
}

struct SpannedValueVisitor;

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {$(
        fn $method<E>(self, value: $kind) -> Result<SpannedValue, E> {
            Ok(SpannedValue::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for SpannedValueVisitor {
    type Value = SpannedValue;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("YAML or JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str);

    /// YAML reads an hour such as `09` as 9.0, which kubectl sends as 9.
    fn visit_f64<E>(self, value: f64) -> Result<SpannedValue, E> {
        Ok(SpannedValue::Scalar(value.to_string().parse::<i64>().map_or(value.into(), Value::from)))
    }

    fn visit_unit<E>(self) -> Result<SpannedValue, E> {
        Ok(SpannedValue::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<SpannedValue, E> {
        Ok(SpannedValue::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut all: A) -> Result<SpannedValue, A::Error> {
        std::iter::from_fn(|| all.next_element().transpose()).collect::<Result<_, _>>().map(SpannedValue::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut all: A) -> Result<SpannedValue, A::Error> {
        std::iter::from_fn(|| all.next_entry().transpose()).collect::<Result<_, _>>().map(SpannedValue::Map)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_as_large_as_helm_and_kubectl_give_are_read_and_far_larger_ones_are_refused() {
        let list = format!("kind: List\nitems:\n{}", "- {kind: A, a: [b, c, d, e, f, g]}\n".repeat(25_000));
        assert_eq!(parse("list", &list).unwrap().len(), 25_000);
        assert_eq!(parse("chart", &"---\nkind: A\n".repeat(5_000)).unwrap().len(), 5_000);
        let (_, refusal) = parse("endless", &"--- a\n".repeat(MAX_DOCUMENTS + 1)).err().unwrap();
        assert!(refusal.contains("split it"), "{refusal}");
        assert!(read_limited(Path::new("/dev/zero")).unwrap_err().contains("larger than 64 MiB"));
    }

    #[test]
    fn a_custom_tag_is_refused_at_its_line_and_a_quoted_or_standard_one_is_not() {
        for value in ["!params.migrate", "!params.migrate && params.deploy", "!Ref other", "!custom {a: b}"] {
            let (line, refusal) = parse("file", &format!("kind: A\nwhen: {value}\n")).err().unwrap();
            assert!(refusal.ends_with("put a value that starts with ! in quotes"), "{value}: {refusal}");
            assert_eq!(line, Some(2), "{value}");
        }
        for (value, expected) in [("'!params.migrate'", "!params.migrate"), ("!!str yes", "yes")] {
            assert_eq!(parse("file", &format!("when: {value}\n")).unwrap()[0].text("/when"), expected);
        }
    }
}
