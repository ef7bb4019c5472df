//! What a provider's answer to an instant query says.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::api::names::abridge;

const MAX_LABEL_BYTES: usize = 100;

/// The extremes of an answer that has at least one number.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub lowest: SeriesValue,
    pub highest: SeriesValue,
    /// The labels of a series that is NaN. The other series can then fail the check, but not pass it.
    pub not_a_number: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SeriesValue {
    pub value: f64,
    /// Such as `{cluster="eu"}`. Empty if the series has none.
    pub labels: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    status: String,
    data: Option<Data>,
    error: Option<String>,
    /// Prometheus, Thanos and Mimir report a partial answer here.
    warnings: Option<Vec<String>>,
    /// VictoriaMetrics reports it here.
    #[serde(default)]
    is_partial: bool,
}

#[derive(Deserialize)]
#[serde(tag = "resultType", content = "result", rename_all = "lowercase")]
enum Data {
    Vector(Option<Vec<Series>>),
    Scalar(Point),
    Matrix(IgnoredAny),
    String(IgnoredAny),
}

#[derive(Deserialize)]
struct Series {
    #[serde(default)]
    metric: BTreeMap<String, String>,
    /// Absent for a native histogram.
    value: Option<Point>,
}

/// A time and a value.
type Point = (IgnoredAny, String);

impl Reading {
    /// The reading of a single series without labels.
    pub fn of(value: f64) -> Self {
        let series = SeriesValue { value, labels: String::new() };
        Self { lowest: series.clone(), highest: series, not_a_number: None }
    }

    /// Reads the answer to `query`. The error says why it can neither pass nor fail a check.
    pub fn from_reply(query: &str, status: http::StatusCode, body: &[u8]) -> Result<Self, String> {
        // Anything else may be a proxy's page, which is not for tenants to read.
        let reply: Reply = serde_json::from_slice(body).map_err(|_| match status.is_success() {
            true => "the provider's answer is not that of Prometheus's query API: check its url".to_owned(),
            false => format!("the provider answered {status}"),
        })?;
        if !status.is_success() || reply.status != "success" {
            let cause = reply.error.filter(|_| matches!(status.as_u16(), 200 | 400 | 422 | 503));
            return Err(format!(
                "the provider answered {status}{}",
                String::from_iter(cause.map(|it| format!(": {it}")))
            ));
        } else if let Some(warning) = reply.warnings.iter().flatten().next() {
            return Err(format!("the answer may be partial: {warning}"));
        } else if reply.is_partial {
            return Err("the answer is partial".to_owned());
        }
        let all = match reply.data {
            Some(Data::Vector(series)) => series.unwrap_or_default(),
            Some(Data::Scalar(point)) => vec![Series { metric: BTreeMap::new(), value: Some(point) }],
            Some(Data::Matrix(_)) => return Err("the query gives a range: use a function such as max_over_time".into()),
            Some(Data::String(_)) | None => return Err("the query gives no number".to_owned()),
        };
        let values = all.iter().map(Series::value).collect::<Result<Vec<_>, _>>()?;
        let (unknown, mut known): (Vec<_>, Vec<_>) = values.into_iter().partition(|it| it.value.is_nan());
        known.sort_by(|one, other| one.value.total_cmp(&other.value));
        let not_a_number = unknown.into_iter().next().map(|series| series.labels);
        match (known.first().zip(known.last()), not_a_number) {
            (Some((lowest, highest)), not_a_number) => {
                Ok(Self { lowest: lowest.clone(), highest: highest.clone(), not_a_number })
            }
            (None, Some(labels)) => Err(describe_not_a_number(&labels)),
            (None, None) => Err(format!("no data for {query}")),
        }
    }
}

impl Series {
    fn value(&self) -> Result<SeriesValue, String> {
        let (_, text) =
            self.value.as_ref().ok_or("the query gives a histogram: use a function such as histogram_quantile")?;
        let labels = self.metric.iter().filter(|(name, _)| *name != "__name__");
        let labels = Vec::from_iter(labels.map(|(name, value)| format!("{name}={value:?}")));
        Ok(SeriesValue {
            value: text.parse().map_err(|_| "the answer has a value that is no number")?,
            labels: if labels.is_empty() {
                String::new()
            } else {
                format!("{{{}}}", abridge(&labels.join(", "), MAX_LABEL_BYTES))
            },
        })
    }
}

pub fn describe_not_a_number(labels: &str) -> String {
    format!("the value{} is NaN, as after a division by zero", for_series(labels))
}

/// ` for {…}`, or nothing for a series without labels.
pub fn for_series(labels: &str) -> String {
    if labels.is_empty() { String::new() } else { format!(" for {labels}") }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn vector(values: &[&str]) -> Value {
        let series = |(n, value)| json!({"metric": {"__name__": "up", "n": format!("{n}")}, "value": [1.5, value]});
        let result = Value::from_iter(values.iter().enumerate().map(series));
        json!({"status": "success", "data": {"resultType": "vector", "result": result}})
    }

    fn read(code: u16, body: &Value) -> Result<Reading, String> {
        Reading::from_reply("up", code.try_into().unwrap(), body.to_string().as_bytes())
    }

    fn with(mut reply: Value, fields: Value) -> Value {
        json_patch::merge(&mut reply, &fields);
        reply
    }

    #[test]
    fn the_extremes_of_all_series_are_kept() {
        let reading = read(200, &with(vector(&["2", "NaN", "+Inf", "-1e-3"]), json!({"infos": ["hm"]}))).unwrap();
        assert_eq!(reading.lowest, SeriesValue { value: -0.001, labels: r#"{n="3"}"#.into() });
        assert_eq!((reading.highest.value, reading.not_a_number.as_deref()), (f64::INFINITY, Some(r#"{n="1"}"#)));
        let scalar = json!({"status": "success", "data": {"resultType": "scalar", "result": [1, "7"]}});
        assert_eq!(read(200, &scalar), Ok(Reading::of(7.0)));
    }

    #[test]
    fn an_answer_that_proves_nothing_says_why() {
        let data = |data: Value| with(vector(&[]), json!({"data": data}));
        let error = json!({"status": "error", "error": "parse error"});
        let cases = [
            (200, vector(&[]), "no data for up"),
            (200, vector(&["NaN"]), r#"the value for {n="0"} is NaN, as after a division by zero"#),
            (200, vector(&["many"]), "the answer has a value that is no number"),
            (200, with(vector(&["0"]), json!({"warnings": ["eu is down"]})), "the answer may be partial: eu is down"),
            (200, with(vector(&["0"]), json!({"isPartial": true})), "the answer is partial"),
            (
                200,
                data(json!({"resultType": "matrix"})),
                "the query gives a range: use a function such as max_over_time",
            ),
            (
                200,
                data(json!({"result": [{"histogram": []}]})),
                "the query gives a histogram: use a function such as histogram_quantile",
            ),
            (200, json!("<html>"), "the provider's answer is not that of Prometheus's query API: check its url"),
            (400, error.clone(), "the provider answered 400 Bad Request: parse error"),
            (401, error, "the provider answered 401 Unauthorized"),
            (502, vector(&["0"]), "the provider answered 502 Bad Gateway"),
        ];
        for (code, body, expected) in cases {
            assert_eq!(read(code, &body), Err(expected.to_owned()));
        }
    }
}
