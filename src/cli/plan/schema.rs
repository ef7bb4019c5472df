//! Validating an object against its CRD, to find what the API server would refuse.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube_cel::{ErrorKind, Validator};
use regex::Regex;
use serde_json::{Map, Value, json};

use super::documents::field_path;
use crate::api;
use crate::api::names::abridge;
use crate::operations::lookup::suggestion;

/// A longer text is cut short where a message quotes it.
const MAX_QUOTED: usize = 60;

/// What the docs' prose and other tools call a field, and its name here.
const SYNONYMS: [(&str, &str); 6] = [
    ("stages", "pipelines"),
    ("dependsOn", "needs"),
    ("runAfter", "needs"),
    ("if", "when"),
    ("env", "environment"),
    ("parameters", "params"),
];

/// The path of each invalid field, and what is wrong with it.
type Violations = Vec<(String, String)>;

pub struct KindSchema {
    pub is_namespaced: bool,
    schema: Value,
}

pub fn schemas_by_kind() -> BTreeMap<String, KindSchema> {
    let kind = |CustomResourceDefinition { spec, .. }| {
        let schema =
            json!(spec.versions.first().and_then(|version| version.schema.as_ref()?.open_api_v3_schema.as_ref()));
        (spec.names.kind, KindSchema { is_namespaced: spec.scope == "Namespaced", schema })
    };
    api::crds().into_iter().map(kind).collect()
}

impl KindSchema {
    pub fn violations(&self, object: &Value) -> Violations {
        let (mut violations, mut body) = (Violations::new(), object.clone());
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|field, _| !["apiVersion", "kind", "metadata", "status"].contains(&field.as_str()));
        }
        check(&self.schema, &body, "", &mut violations);
        if !violations.is_empty() {
            return violations;
        }
        if let Some((fields, metadata)) = body.as_object_mut().zip(object.get("metadata")) {
            fields.insert("metadata".to_owned(), metadata.clone());
        }
        let errors = Validator::new().validate_with_defaults(&self.schema, &body, None).err();
        // A CEL rule that cannot be evaluated here is left to the API server.
        let broken =
            errors.into_iter().flat_map(|all| all.into_vec()).filter(|it| it.kind == ErrorKind::ValidationFailure);
        broken.map(|error| (error.field_path, error.message)).collect()
    }
}

fn check(schema: &Value, value: &Value, path: &str, violations: &mut Violations) {
    if path.ends_with("].when") && value.is_array() {
        let fix = r#"it is one CEL expression, not a list as in Tekton: write it like params.region == "eu""#;
        return violations.push((path.to_owned(), fix.to_owned()));
    }
    if let Some(violation) = type_violation(schema, value)
        .or_else(|| bounds_violation(schema, value))
        .or_else(|| format_violation(schema, value))
    {
        return violations.push((path.to_owned(), violation));
    }
    match value {
        Value::Object(fields) => {
            let known = schema.get("properties").and_then(Value::as_object);
            for (field, value) in fields {
                match known.and_then(|known| known.get(field)).or(schema.get("additionalProperties")) {
                    Some(schema) => check(schema, value, &field_path(path, field), violations),
                    None if schema.get("x-kubernetes-preserve-unknown-fields").is_some() => {}
                    None => {
                        let hint = field_suggestion(field, known);
                        violations.push((field_path(path, field), format!("there is no such field{hint}")));
                    }
                }
            }
            let missing = keyword_strings(schema, "required").filter(|field| !fields.contains_key(*field));
            violations.extend(missing.map(|field| (field_path(path, field), "it is required: add it".to_owned())));
        }
        Value::Array(items) => {
            let mut seen = BTreeSet::new();
            for (index, item) in items.iter().enumerate() {
                let path = format!("{path}[{index}]");
                check(schema.get("items").unwrap_or(&Value::Null), item, &path, violations);
                let keys = keyword_strings(schema, "x-kubernetes-list-map-keys").filter_map(|key| item.get(key));
                let mut key = keys.map(Value::to_string).collect::<String>();
                if schema.get("x-kubernetes-list-type").is_some_and(|kind| kind == "set") {
                    key = item.to_string();
                }
                if !key.is_empty() && !seen.insert(key.clone()) {
                    violations.push((path, format!("{key} is listed twice: remove one")));
                }
            }
        }
        _ => {}
    }
}

fn field_suggestion(field: &str, known: Option<&Map<String, Value>>) -> String {
    let Some(known) = known else { return String::new() };
    let synonym = SYNONYMS.iter().find(|(word, name)| word.eq_ignore_ascii_case(field) && known.contains_key(*name));
    suggestion(synonym.map_or(field, |(_, name)| name), known.keys())
}

fn type_violation(schema: &Value, value: &Value) -> Option<String> {
    let is_whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
    let (fits, wanted) = match schema.get("type").and_then(Value::as_str) {
        Some("string") => (value.is_string(), "text"),
        Some("integer") => (is_whole, "a whole number"),
        Some("number") => (value.is_number(), "a number"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        Some("array") => (value.is_array(), "a list"),
        Some("object") => (value.is_object(), "a map"),
        _ if schema.get("x-kubernetes-int-or-string").is_some() => (is_whole || value.is_string(), "text"),
        _ => return None,
    };
    let choices = Vec::from_iter(keyword_strings(schema, "enum"));
    (!fits).then(|| match value {
        _ if !choices.is_empty() => format!("it must be one of {}, not {}", choices.join(", "), describe(value)),
        Value::Number(_) if wanted == "text" => {
            "YAML reads this as a number, and it must be text: put it in quotes".into()
        }
        Value::Bool(_) if wanted == "text" => {
            "YAML reads this as true or false, and it must be text: put it in quotes".into()
        }
        _ => match allowed_range(schema, ["minimum", "maximum"]) {
            Some(range) => format!("it must be {wanted} ({range}), not {}", describe(value)),
            None => format!("it must be {wanted}, not {}", describe(value)),
        },
    })
}

fn bounds_violation(schema: &Value, value: &Value) -> Option<String> {
    let (subject, size, keywords) = match value {
        Value::Number(number) => ("it", number.as_f64()?, ["minimum", "maximum"]),
        Value::String(text) => ("its length", text.chars().count() as f64, ["minLength", "maxLength"]),
        Value::Array(items) => ("its number of items", items.len() as f64, ["minItems", "maxItems"]),
        Value::Object(fields) => ("its number of entries", fields.len() as f64, ["minProperties", "maxProperties"]),
        _ => return None,
    };
    let [least, most] = bounds(schema, keywords);
    let is_outside = least.is_some_and(|least| size < least) || most.is_some_and(|most| size > most);
    let range = allowed_range(schema, keywords).filter(|_| is_outside)?;
    Some(format!("{subject} must be {range}, not {size}"))
}

/// The schema's lower and upper bound, under `keywords` such as `minimum` and `maximum`.
fn bounds(schema: &Value, keywords: [&str; 2]) -> [Option<f64>; 2] {
    keywords.map(|keyword| schema.get(keyword)?.as_f64())
}

/// The bounds in words, or `None` if the schema has none.
fn allowed_range(schema: &Value, keywords: [&str; 2]) -> Option<String> {
    match bounds(schema, keywords) {
        [Some(least), Some(most)] => Some(format!("from {least} to {most}")),
        [Some(least), None] => Some(format!("at least {least}")),
        [None, Some(most)] => Some(format!("at most {most}")),
        [None, None] => None,
    }
}

/// A value of the wrong type, in words.
fn describe(value: &Value) -> String {
    match value {
        Value::String(text) => format!("the text {:?}", abridge(text, MAX_QUOTED)),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a map".to_owned(),
        scalar => scalar.to_string(),
    }
}

fn format_violation(schema: &Value, value: &Value) -> Option<String> {
    let (text, allowed) = (value.as_str()?, keyword_strings(schema, "enum").collect::<Vec<_>>());
    let pattern = schema.get("pattern").and_then(Value::as_str);
    let is_a_time = || text.contains(['T', 't']) && api::ClampedTime::try_from(text.to_owned()).is_ok();
    let is_a_date = || text.parse::<jiff::civil::Date>().is_ok_and(|date| date.to_string() == text);
    if !allowed.is_empty() && !allowed.contains(&text) {
        Some(format!("{text:?} is not one of {}", allowed.join(", ")))
    } else if schema.get("format").is_some_and(|format| format == "date-time") && !is_a_time() {
        Some(format!("{text:?} is not a time: write it like 2027-05-10T08:00:00Z"))
    } else if let Some(pattern) = pattern.filter(|it| Regex::new(it).is_ok_and(|pattern| !pattern.is_match(text))) {
        Some(format!("{text:?} does not match {pattern}"))
    } else if schema.get("format").is_some_and(|format| format == "date") && !is_a_date() {
        Some(format!("{text:?} is not a date: write it like 2027-05-06"))
    } else {
        None
    }
}

fn keyword_strings<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = &'a str> {
    schema.get(keyword).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_type_or_size_is_reported_with_the_value_and_the_allowed_range() {
        let count = json!({"type": "integer", "minimum": 1.0, "maximum": 16.0});
        let at_least_zero = json!({"type": "integer", "minimum": 0.0});
        let list = json!({"type": "array", "minItems": 1});
        let choice = json!({"type": "string", "enum": ["None", "Required"]});
        let cases = [
            (&count, json!("2"), "it must be a whole number (from 1 to 16), not the text \"2\""),
            (&count, json!(17), "it must be from 1 to 16, not 17"),
            (&at_least_zero, json!(1.5), "it must be a whole number (at least 0), not 1.5"),
            (&at_least_zero, json!(-1), "it must be at least 0, not -1"),
            (&json!({"type": "boolean"}), json!([]), "it must be true or false, not a list"),
            (&json!({"type": "string", "maxLength": 2}), json!("abc"), "its length must be at most 2, not 3"),
            (&choice, json!(true), "it must be one of None, Required, not true"),
            (&list, json!({}), "it must be a list, not a map"),
            (&list, json!([]), "its number of items must be at least 1, not 0"),
        ];
        for (schema, value, expected) in cases {
            let mut violations = Violations::new();
            check(schema, &value, "spec.field", &mut violations);
            assert_eq!(violations, [("spec.field".to_owned(), expected.to_owned())]);
        }
    }
}
