//! Base64, digests, and reading JSON and YAML.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest;

use super::call::Call;
use super::function::{Function, function};
use crate::api::names::hex;
use crate::template::error::{RenderError, Result, fail};
use crate::template::value::{Piece, Value};
use crate::template::yaml;

/// Parsed JSON can take this many times the memory of its text.
const JSON_EXPANSION: usize = 32;

pub const FUNCTIONS: &[Function] = &[
    function("b64enc", 1..=1, |call| Ok(Value::text(STANDARD.encode(&*call.text(0)?)))),
    function("b64dec", 1..=1, b64dec),
    function("sha1sum", 1..=1, |call| checksum(call, &digest::SHA1_FOR_LEGACY_USE_ONLY)),
    function("sha256sum", 1..=1, |call| checksum(call, &digest::SHA256)),
    function("sha512sum", 1..=1, |call| checksum(call, &digest::SHA512)),
    function("urlquery", 1..=1, |call| Ok(Value::text(gotmpl::url_encode(&call.text_to_scan(0)?)))),
    function("fromJson", 1..=1, from_json),
    function("fromJsonArray", 1..=1, from_json),
    function("fromYaml", 1..=1, from_yaml),
    function("fromYamlArray", 1..=1, from_yaml),
];

fn b64dec(call: &Call) -> Result<Value> {
    let encoded = call.text(0)?.replace(['\r', '\n'], "");
    let bytes = STANDARD.decode(encoded).or_else(|_| fail("the text is not base64"))?;
    let text = String::from_utf8(bytes).or_else(|_| fail("the decoded bytes are not UTF-8 text"))?;
    Ok(Value::text(text))
}

fn checksum(call: &Call, algorithm: &'static digest::Algorithm) -> Result<Value> {
    Ok(Value::text(hex(digest::digest(algorithm, call.text(0)?.as_bytes()).as_ref())))
}

/// Markup is read piece by piece, so that the params in `include "x" . | fromYaml` stay text.
fn from_yaml(call: &Call) -> Result<Value> {
    let text = call.text(0)?;
    let document = match call.value(0)? {
        Value::Markup(markup) => {
            call.budget.spend_items(markup.pieces.len())?;
            yaml::read(&markup.pieces, call.budget)?
        }
        _ => yaml::read(&[Piece::syntax(text)], call.budget)?,
    };
    Ok(document.unwrap_or(Value::Nil))
}

fn from_json(call: &Call) -> Result<Value> {
    if let Value::Markup(_) = call.value(0)? {
        return from_yaml(call);
    }
    let text = call.text(0)?;
    call.budget.spend_bytes(text.len().saturating_mul(JSON_EXPANSION))?;
    let json =
        serde_json::from_str(&text).map_err(|error| RenderError::new(format!("the text is not JSON: {error}")))?;
    value_from_json(json)
}

fn value_from_json(json: serde_json::Value) -> Result<Value> {
    use serde_json::Value as Json;
    match json {
        Json::Null => Ok(Value::Nil),
        Json::Bool(flag) => Ok(Value::Bool(flag)),
        Json::Number(number) => match number.as_i64() {
            Some(whole) => Ok(Value::Int(whole)),
            None => Value::float(number.as_f64().unwrap_or(f64::NAN)),
        },
        Json::String(text) => Ok(Value::text(text)),
        Json::Array(items) => Value::list(items.into_iter().map(value_from_json).collect::<Result<Vec<_>>>()?),
        Json::Object(entries) => {
            let entries = entries.into_iter().map(|(key, item)| Ok((key.into(), value_from_json(item)?)));
            Value::map(entries.collect::<Result<_>>()?)
        }
    }
}
