//! How a run is to behave, read from annotations.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::objects::{Run, parse_duration};

const PREFIX: &str = "sandbox.yardmaster.dev/";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Outcome {
    #[default]
    Succeeded,
    Failed,
    Timeout,
}

#[derive(Clone, Copy)]
pub enum Lack {
    Room,
    MatchingNode,
}

/// The three shapes that Tekton allows a result.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
pub enum ResultValue {
    Text(String),
    List(Vec<String>),
    Map(BTreeMap<String, String>),
}

#[derive(Default)]
pub struct Script {
    /// `forever` is [`Duration::MAX`].
    pub duration: Duration,
    pub outcome: Outcome,
    pub results: BTreeMap<String, ResultValue>,
    pub straggler: bool,
    /// Why its TaskRun says that its pod finds no node.
    pub unschedulable: Option<Lack>,
}

impl Script {
    /// Reads each annotation from the run or else its Pipeline. The error names the bad one.
    pub fn read(run: Run, pipeline: Option<&DynamicObject>) -> Result<Self, String> {
        let inherited = pipeline.into_iter().flat_map(ResourceExt::annotations);
        let annotations: BTreeMap<_, _> = inherited.chain(run.0.annotations()).collect();
        let mut script = Self::default();
        for (key, value) in annotations {
            if let Some(setting) = key.strip_prefix(PREFIX) {
                script.set(setting, value).map_err(|rule| format!("annotation {key} {rule}"))?;
            }
        }
        let params = run.params(pipeline);
        for text in script.results.values_mut().flat_map(ResultValue::texts) {
            *text = substitute(text, &params);
        }
        Ok(script)
    }

    fn set(&mut self, setting: &str, value: &str) -> Result<(), &'static str> {
        match (setting, value) {
            ("duration", "forever") => self.duration = Duration::MAX,
            ("duration", _) => self.duration = parse_duration(value).ok_or("must be like 300ms or 2s, or forever")?,
            ("outcome", "Succeeded") => self.outcome = Outcome::Succeeded,
            ("outcome", "Failed") => self.outcome = Outcome::Failed,
            ("outcome", "Timeout") => self.outcome = Outcome::Timeout,
            ("outcome", _) => return Err("must be Succeeded, Failed or Timeout"),
            ("results", _) => {
                self.results = serde_json::from_str(value)
                    .or(Err("must be a JSON object of strings, string arrays or string maps"))?;
            }
            ("straggler", _) => self.straggler = value.parse().or(Err("must be true or false"))?,
            ("unschedulable", "false") => self.unschedulable = None,
            ("unschedulable", "true") => self.unschedulable = Some(Lack::Room),
            ("unschedulable", "selector") => self.unschedulable = Some(Lack::MatchingNode),
            ("unschedulable", _) => return Err("must be true, false or selector"),
            _ => return Err("is not one of duration, outcome, results, straggler and unschedulable"),
        }
        Ok(())
    }
}

impl ResultValue {
    fn texts(&mut self) -> Vec<&mut String> {
        match self {
            Self::Text(text) => vec![text],
            Self::List(list) => list.iter_mut().collect(),
            Self::Map(map) => map.values_mut().collect(),
        }
    }
}

/// Replaces each `$(params.NAME)` in one pass, so that a param's own text is never expanded.
fn substitute(text: &str, params: &BTreeMap<&str, Option<&Value>>) -> String {
    const OPENING: &str = "$(params.";
    let expand = |piece: &str| {
        let (name, rest) = piece.split_once(')')?;
        match (*params.get(name)?)? {
            Value::String(value) => Some(format!("{value}{rest}")),
            // Tekton's webhook would have made strings of these.
            value @ (Value::Number(_) | Value::Bool(_)) => Some(format!("{value}{rest}")),
            _ => None,
        }
    };
    let mut pieces = text.split(OPENING);
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |done, piece| done + &expand(piece).unwrap_or_else(|| format!("{OPENING}{piece}")))
}
