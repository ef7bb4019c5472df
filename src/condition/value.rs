//! The values that a condition computes with. They borrow from the params and results.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::variables::{ParamValue, StageResults};
use crate::api::names::{abridge, suggestion_or};
use crate::api::{ResultValue, TOO_MANY_RESULTS};

#[derive(Clone)]
pub enum Value<'a> {
    Boolean(bool),
    Integer(i64),
    Double(f64),
    Text(Cow<'a, str>),
    List(Vec<Self>),
    Map(Map<'a>),
}

impl<'a> Value<'a> {
    pub fn text(text: &'a str) -> Self {
        Self::Text(Cow::Borrowed(text))
    }

    /// The bytes that making or copying this value writes.
    pub fn owned_bytes(&self) -> usize {
        match self {
            Self::Text(Cow::Owned(text)) => text.len(),
            Self::List(items) => items.iter().map(|item| size_of::<Self>() + item.owned_bytes()).sum(),
            _ => 0,
        }
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Boolean(_) => "a boolean",
            Self::Integer(_) => "an integer",
            Self::Double(_) => "a double",
            Self::Text(_) => "a string",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
        }
    }

    fn of_param(param: &'a ParamValue) -> Self {
        match param {
            ParamValue::Text(text) => Self::text(text),
            ParamValue::Integer(number) => Self::Integer(*number),
            ParamValue::Boolean(value) => Self::Boolean(*value),
        }
    }

    fn of_result(result: &'a ResultValue) -> Self {
        match result {
            ResultValue::Text(text) => Self::text(text),
            ResultValue::Array(items) => Self::List(items.iter().map(|item| Self::text(item)).collect()),
            ResultValue::Object(fields) => Self::Map(Map::Object(fields)),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Map<'a> {
    Params(&'a BTreeMap<String, ParamValue>),
    Results(&'a BTreeMap<String, StageResults>),
    Stage {
        name: &'a str,
        results: &'a StageResults,
    },
    /// The results of a stage that was skipped or never started, with its name unless that was computed.
    StageNotRun(Option<&'a str>),
    /// A result that is an object.
    Object(&'a BTreeMap<String, String>),
}

impl<'a> Map<'a> {
    /// An error if the entry was, or may have been, too large to keep.
    pub fn contains(self, key: &str) -> Result<bool, String> {
        match self {
            Self::Params(params) => Ok(params.contains_key(key)),
            Self::Results(stages) => Ok(stages.contains_key(key)),
            Self::Stage { results, .. } if results.values.contains_key(key) => Ok(true),
            Self::Stage { name, results } if results.omitted.iter().any(|it| it == key || it == TOO_MANY_RESULTS) => {
                Err(format!("result {} of stage {name} was too large to keep: return less", short(key)))
            }
            Self::Stage { .. } | Self::StageNotRun(_) => Ok(false),
            Self::Object(fields) => Ok(fields.contains_key(key)),
        }
    }

    pub fn get(self, key: &Cow<'a, str>) -> Option<Value<'a>> {
        match self {
            Self::Params(params) => params.get(key.as_ref()).map(Value::of_param),
            Self::Results(stages) => Some(Value::Map(match (stages.get_key_value(key.as_ref()), key) {
                (Some((name, results)), _) => Self::Stage { name, results },
                (None, Cow::Borrowed(name)) => Self::StageNotRun(Some(name)),
                (None, Cow::Owned(_)) => Self::StageNotRun(None),
            })),
            Self::Stage { results, .. } => results.values.get(key.as_ref()).map(Value::of_result),
            Self::StageNotRun(_) => None,
            Self::Object(fields) => fields.get(key.as_ref()).map(|field| Value::text(field)),
        }
    }

    /// An error if some entries were too large to keep.
    pub fn all_keys(self) -> Result<Vec<&'a String>, String> {
        match self {
            Self::Stage { name, results } if !results.omitted.is_empty() => {
                Err(format!("some results of stage {name} were too large to keep: return less"))
            }
            _ => Ok(self.kept_keys()),
        }
    }

    fn kept_keys(self) -> Vec<&'a String> {
        match self {
            Self::Params(params) => params.keys().collect(),
            Self::Results(stages) => stages.keys().collect(),
            Self::Stage { results, .. } => results.values.keys().collect(),
            Self::StageNotRun(_) => Vec::new(),
            Self::Object(fields) => fields.keys().collect(),
        }
    }

    pub fn missing_key_message(self, key: &str) -> String {
        let key = short(key);
        let problem = match self {
            Self::Params(_) => format!("param {key} is not set"),
            Self::Stage { name, .. } => format!("stage {name} has no result {key}"),
            Self::StageNotRun(Some(name)) => format!("stage {} did not run, so it has no result {key}", short(name)),
            Self::StageNotRun(None) => format!("the stage did not run, so it has no result {key}"),
            Self::Results(_) | Self::Object(_) => format!("the result has no key {key}"),
        };
        // Comparing names takes the product of their lengths.
        let candidates = self.kept_keys().into_iter().take(256).map(|other| short(other));
        problem + &suggestion_or(&key, candidates, ": if it is optional, test for it with has() first")
    }
}

fn short(name: &str) -> String {
    abridge(name, 63).replace(char::is_control, " ")
}
