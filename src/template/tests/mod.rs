//! Tests through the public interface. Each file covers one promise of the renderer.

mod bounds;
mod errors;
mod functions;
mod language;
mod params_stay_text;
mod queries;

use serde_json::Value as Json;

use super::{Error, Param, Params, Template};

fn text(text: &str) -> Param {
    Param::Text(text.to_owned())
}

fn params<const N: usize>(entries: [(&str, Param); N]) -> Params {
    entries.map(|(name, param)| (name.to_owned(), param)).into()
}

fn sample() -> Params {
    let too_large = Param::Unavailable("result `log` is over 256 KiB".to_owned());
    params([
        ("name", text("shop")),
        ("list", Param::List(vec![text("a"), text("b"), text("c")])),
        ("map", Param::Map(params([("k", text("v")), ("l", text("w"))]))),
        ("lines", text("one\ntwo")),
        ("ok", Param::Bool(true)),
        ("time", Param::Time("2027-05-10T08:00+02:00[Europe/Berlin]".parse().unwrap())),
        ("results", Param::Map(params([("log", too_large.clone()), ("id", text("7"))]))),
        ("logs", Param::List(vec![too_large])),
    ])
}

fn render(source: &str, params: &Params) -> Result<Json, Error> {
    Template::parse("deploy", source)?.render(params)
}

/// Each template renders the sample params to the JSON beside it.
#[track_caller]
fn assert_renders(cases: &[(&str, &str)]) {
    let wrong = cases.iter().filter_map(|(source, expected)| {
        let expected: Json = serde_json::from_str(expected).unwrap();
        match render(source, &sample()) {
            Ok(found) if found == expected => None,
            Ok(found) => Some(format!("{source}\n  gave {found}\n  not  {expected}\n")),
            Err(error) => Some(format!("{source}\n  failed: {error}\n")),
        }
    });
    let report: String = wrong.collect();
    assert!(report.is_empty(), "{report}");
}

/// Each template fails on the sample params, with a short message that holds the text beside it.
#[track_caller]
fn assert_fails(cases: &[(&str, &str)]) {
    let wrong = cases.iter().filter_map(|(source, expected)| {
        let found = match render(source, &sample()).map_err(|error| error.to_string()) {
            Err(message) if message.contains(expected) && message.len() < 400 => return None,
            Err(message) => message,
            Ok(document) => document.to_string(),
        };
        Some(format!("{source:.200}\n  gave {found:.400}\n  not  {expected}\n"))
    });
    let report: String = wrong.collect();
    assert!(report.is_empty(), "{report}");
}
