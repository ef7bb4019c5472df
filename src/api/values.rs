//! Params, which go into a stage, and results, which come out of it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A named string that stages get, and that templates can print.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Param {
    /// The param's name. Names that start with `_`, such as `_cluster`, are instructions to the hub.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The value, which is always a string: quote values such as "1.10" and "no".
    #[schemars(length(max = 262_144))]
    pub value: String,
}

/// A run's results, by name.
pub type Results = BTreeMap<String, ResultValue>;

/// Results in a compact form, for when they are only stored and compared. The hub keeps two sets for each collected
/// run, and even the smallest `BTreeMap` allocates room for eleven entries.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(from = "Results", into = "Results")]
pub struct PackedResults(Box<[(String, ResultValue)]>);

impl PackedResults {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &ResultValue)> {
        self.0.iter().map(|(name, value)| (name, value))
    }
}

impl From<Results> for PackedResults {
    fn from(results: Results) -> Self {
        Self(results.into_iter().collect())
    }
}

impl From<PackedResults> for Results {
    fn from(PackedResults(entries): PackedResults) -> Self {
        entries.into_iter().collect()
    }
}

/// The three shapes of a Tekton result.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
pub enum ResultValue {
    Text(String),
    Array(Vec<String>),
    Object(BTreeMap<String, String>),
}

impl std::fmt::Display for ResultValue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            other => serde_json::json!(other).fmt(f),
        }
    }
}

impl ResultValue {
    /// An upper bound on the bytes that this takes in etcd.
    pub fn stored_size(&self) -> usize {
        match self {
            Self::Text(text) => stored_size(text),
            Self::Array(items) => 3 + items.iter().map(|item| stored_size(item)).sum::<usize>(),
            Self::Object(fields) => {
                3 + fields.iter().map(|(key, value)| stored_size(key) + stored_size(value)).sum::<usize>()
            }
        }
    }
}

/// An upper bound on the bytes that `text` takes in etcd, with its quotes and a separator. The API server's JSON
/// escapes some characters as six bytes, so the length alone can be far too low.
pub fn stored_size(text: &str) -> usize {
    let size = |c: char| match c {
        '"' | '\\' | '\n' | '\r' | '\t' => 2,
        '\0'..='\x1f' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => 6,
        _ => c.len_utf8(),
    };
    3 + text.chars().map(size).sum::<usize>()
}

/// Keeps each result, in order of name, that still fits in `budget` bytes. Returns those, and the names of the rest. A
/// result is kept whole or not at all.
pub fn results_within(results: &Results, mut budget: usize) -> (Results, Vec<String>) {
    let (mut kept, mut omitted) = (Results::new(), Vec::new());
    for (name, value) in results {
        if let Some(left) = budget.checked_sub(stored_size(name) + value.stored_size()) {
            budget = left;
            kept.insert(name.clone(), value.clone());
        } else {
            omitted.push(name.clone());
        }
    }
    (kept, omitted)
}

/// An upper bound on the bytes that `results` take in etcd.
pub fn results_size<'a>(results: impl IntoIterator<Item = (&'a String, &'a ResultValue)>) -> usize {
    results.into_iter().map(|(name, value)| stored_size(name) + value.stored_size()).sum()
}

/// Replaces a list of omitted results whose names are too many to keep.
pub const TOO_MANY_RESULTS: &str = "*";

/// Bounds a list of omitted results, which a run could otherwise make as long as it likes.
pub fn bounded_names(names: Vec<String>) -> Vec<String> {
    const MAX_SIZE: usize = 1024;
    let size: usize = names.iter().map(|name| stored_size(name)).sum();
    if size > MAX_SIZE { vec![TOO_MANY_RESULTS.to_owned()] } else { names }
}

impl JsonSchema for ResultValue {
    fn schema_name() -> Cow<'static, str> {
        "ResultValue".into()
    }

    /// A structural schema cannot offer a choice of types.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-preserve-unknown-fields": true})
    }
}

/// Converts a count from the API, which has no unsigned numbers. A negative one is 0.
pub fn as_count(number: i32) -> usize {
    number.try_into().unwrap_or(0)
}

pub(super) fn is_zero(number: &i32) -> bool {
    *number == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_characters_count_as_the_api_server_stores_them() {
        for (text, size) in [("", 3), ("é", 5), ("\"\n", 7), ("<&>\u{1}", 27)] {
            assert_eq!(stored_size(text), size, "{text:?}");
        }
    }

    #[test]
    fn a_large_result_does_not_push_out_a_small_one() {
        let text = |length| ResultValue::Text("x".repeat(length));
        let results = Results::from([("a".into(), text(500)), ("b".into(), text(5))]);
        let (kept, omitted) = results_within(&results, 100);
        assert_eq!(kept, Results::from([("b".into(), text(5))]));
        assert_eq!(omitted, ["a"]);
    }

    #[test]
    fn packed_results_are_stored_as_a_map_and_compare_in_any_order() {
        let read = |text| serde_json::from_str::<PackedResults>(text).unwrap();
        let stored = r#"{"a":"x","b":["y"],"c":{"k":"z"}}"#;
        assert_eq!(serde_json::to_string(&read(stored)).unwrap(), stored);
        assert_eq!(read(r#"{"c":{"k":"z"},"a":"x","b":["y"]}"#), read(stored));
    }

    #[test]
    fn too_many_omitted_names_become_an_asterisk() {
        assert_eq!(bounded_names(vec!["a".into()]), ["a"]);
        assert_eq!(bounded_names(vec!["a".repeat(100); 20]), [TOO_MANY_RESULTS]);
    }
}
