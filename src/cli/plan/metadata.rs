//! The API server's rules for names, labels and keys, which apply whatever an object's schema says.

use serde_json::Value;

use super::documents::Document;
use super::problem::Problem;
use crate::api::names::{MAX_LABEL, is_short_object_name};
use crate::operations::lookup::suggestion;

const FIELDS: &str = "name generateName namespace labels annotations finalizers ownerReferences uid resourceVersion \
    generation creationTimestamp deletionTimestamp deletionGracePeriodSeconds managedFields selfLink";
const MAX_NAME: usize = 253;

pub fn check(document: &Document) -> Result<(), Problem> {
    let entries = |map: &str| {
        let pointer = format!("/{}", map.replace('.', "/"));
        document.value.pointer(&pointer).and_then(Value::as_object).into_iter().flatten()
    };
    if let Some((field, _)) = entries("metadata").find(|(field, _)| FIELDS.split(' ').all(|known| known != *field)) {
        let message = format!("there is no such field{}", suggestion(field, FIELDS.split(' ')));
        return Err(document.problem(&format!("metadata.{field}"), message));
    }
    let namespace = document.text("/metadata/namespace");
    if !namespace.is_empty() && !is_short_object_name(namespace) {
        return Err(document.problem("metadata.namespace", "use up to 63 lower-case letters, digits and dashes"));
    }
    for map in ["metadata.labels", "metadata.annotations", "data", "stringData"] {
        for (key, value) in entries(map) {
            let is_a_key = if map.starts_with("metadata") {
                is_qualified_name(key)
            } else {
                has_only_key_characters(key, MAX_NAME)
            };
            let violation = match value.as_str() {
                None => "it must be text: put it in quotes",
                _ if !is_a_key => "this cannot be a key: use letters, digits, dashes, underscores and dots",
                Some(text) if map == "metadata.labels" && !text.is_empty() && !is_label_value(text) => {
                    "a label's value may have up to 63 letters, digits, dashes, underscores and dots"
                }
                Some(_) => continue,
            };
            return Err(document.problem(&format!("{map}.{key}"), violation));
        }
    }
    Ok(())
}

pub fn is_dns_subdomain(name: &str) -> bool {
    has_only_key_characters(name, MAX_NAME)
        && !name.contains(|letter: char| letter == '_' || letter.is_ascii_uppercase())
        && name.split('.').all(has_alphanumeric_ends)
}

fn is_qualified_name(key: &str) -> bool {
    key.split_once('/').map_or(is_label_value(key), |(prefix, name)| is_dns_subdomain(prefix) && is_label_value(name))
}

fn is_label_value(text: &str) -> bool {
    has_only_key_characters(text, MAX_LABEL) && has_alphanumeric_ends(text)
}

fn has_only_key_characters(text: &str, max: usize) -> bool {
    (1..=max).contains(&text.len()) && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it))
}

fn has_alphanumeric_ends(text: &str) -> bool {
    [text.bytes().next(), text.bytes().next_back()].iter().all(|end| end.is_some_and(|it| it.is_ascii_alphanumeric()))
}
