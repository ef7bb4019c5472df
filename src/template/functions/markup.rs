//! Functions that write YAML or JSON syntax. They return [`Markup`], so the values in that syntax
//! stay values.

use super::call::Call;
use super::function::{Evaluation, Function, UNLIMITED, function, special_form};
use crate::template::budget::Budget;
use crate::template::error::Result;
use crate::template::output::Output;
use crate::template::value::{Markup, Piece, PrintedValue, Value};
use crate::template::{text, yaml};

pub const FUNCTIONS: &[Function] = &[
    function("quote", 1..=UNLIMITED, |call| quote(call, text::quoted)),
    function("squote", 1..=UNLIMITED, |call| quote(call, |text| format!("'{text}'"))),
    function("indent", 2..=2, |call| indent(call, "")),
    function("nindent", 2..=2, |call| indent(call, "\n")),
    function("toJson", 1..=1, |call| to_json(call, |json| escape_html(&json.to_string()))),
    function("toPrettyJson", 1..=1, |call| to_json(call, |json| escape_html(&format!("{json:#}")))),
    function("toRawJson", 1..=1, |call| to_json(call, serde_json::Value::to_string)),
    function("toYaml", 1..=1, to_yaml),
    special_form("include", 2..=2, Evaluation::Include),
];

fn quote(call: &Call, enclose: fn(&str) -> String) -> Result<Value> {
    let texts = call.args.iter().map(|arg| call.display(arg));
    let texts = texts.collect::<Result<Vec<_>>>()?;
    let bytes: usize = texts.iter().map(|text| text.len()).sum();
    call.budget.check_bytes(bytes.saturating_mul(r"\x00".len()))?;
    let quoted: Vec<String> = texts.iter().map(|text| enclose(text)).collect();
    Ok(match texts.as_slice() {
        [only] => Markup::of_value(Value::Text(only.clone()), quoted.concat()).into(),
        _ => Value::text(quoted.join(" ")),
    })
}

/// Puts `lead` and then `width` spaces before the value's text, and `width` spaces after each of its line breaks.
fn indent(call: &Call, lead: &str) -> Result<Value> {
    let (value, width, budget) = (call.value(1)?, call.count(0)?, call.budget);
    let text = text::display(value, budget)?;
    budget.spend_bytes(width.saturating_mul(text.split('\n').count()))?;
    let margin = " ".repeat(width);
    let line_break = format!("\n{margin}");
    let mut pieces = vec![Piece::syntax(format!("{lead}{margin}"))];
    match value {
        Value::Markup(markup) => {
            budget.spend_items(markup.pieces.len())?;
            pieces.extend(markup.pieces.iter().map(|piece| piece.indented(&line_break)));
        }
        _ => pieces.push(Piece::Value(PrintedValue { value: value.clone(), text: text.clone(), indent: width })),
    }
    Ok(Markup { text: format!("{lead}{margin}{}", text.replace('\n', &line_break)), pieces, unindented_yaml_of: None }
        .into())
}

fn to_json(call: &Call, write: fn(&serde_json::Value) -> String) -> Result<Value> {
    let value = call.value(0)?;
    value.charge_for_traversal(call.budget)?;
    call.budget.spend_bytes(value.deep_size().max_json_bytes())?;
    Ok(Markup::of_value(value.clone(), write(&value.to_json()?)).into())
}

/// Go escapes these in JSON. Doing the same keeps a checksum of the text equal to Helm's.
fn escape_html(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => text::push_escape(&mut out, "\\u", 4, c),
            _ => out.push(c),
        }
    }
    out
}

fn to_yaml(call: &Call) -> Result<Value> {
    // Markup that held the markup before it could form a chain too long to drop: no limit on depth sees inside it.
    let value = match call.value(0)? {
        Value::Markup(markup) => Value::text(markup.text.as_str()),
        other => other.clone(),
    };
    let mut writer = YamlWriter { output: Output::default(), budget: call.budget };
    writer.write_node(&value, 0)?;
    Ok(Markup { unindented_yaml_of: Some(value), ..writer.output.into_markup() }.into())
}

/// Writes block-style YAML, whose keys and strings are printed values and not syntax.
struct YamlWriter<'a> {
    output: Output,
    budget: &'a Budget,
}

impl YamlWriter<'_> {
    /// Writes `value` from the current position, with any further lines at column `margin`.
    fn write_node(&mut self, value: &Value, margin: usize) -> Result<()> {
        match value {
            Value::List(list) if value.is_true() => {
                for (position, item) in list.items.iter().enumerate() {
                    self.start_item(position, margin)?;
                    self.write_syntax("- ")?;
                    self.write_node(item, margin + 2)?;
                }
                Ok(())
            }
            Value::Map(map) if value.is_true() => {
                for (position, (key, item)) in map.items.iter().enumerate() {
                    self.start_item(position, margin)?;
                    self.write_entry(&Value::Text(key.clone()), item, margin)?;
                }
                Ok(())
            }
            Value::List(_) => self.write_syntax("[]"),
            Value::Map(_) => self.write_syntax("{}"),
            Value::Nil => self.write_syntax("null"),
            Value::Bool(_) | Value::Int(_) | Value::Float(_) => self.output.print(value, self.budget),
            _ => {
                let text = text::display(value, self.budget)?;
                let spelled = if is_plain_scalar(&text) { text.to_string() } else { text::quoted(&text) };
                self.output.push(Piece::value(Value::Text(text), spelled), self.budget)
            }
        }
    }

    fn write_entry(&mut self, key: &Value, item: &Value, margin: usize) -> Result<()> {
        self.write_node(key, margin)?;
        let inner = match item {
            Value::List(_) if item.is_true() => margin,
            Value::Map(_) if item.is_true() => margin + 2,
            _ => return self.write_syntax(": ").and_then(|()| self.write_node(item, margin)),
        };
        self.write_syntax(&format!(":\n{}", " ".repeat(inner)))?;
        self.write_node(item, inner)
    }

    fn start_item(&mut self, position: usize, margin: usize) -> Result<()> {
        if position == 0 {
            return Ok(());
        }
        self.write_syntax(&format!("\n{}", " ".repeat(margin)))
    }

    fn write_syntax(&mut self, text: &str) -> Result<()> {
        self.output.push(Piece::syntax(text), self.budget)
    }
}

/// Whether every YAML parser, old or new, reads `text` as this same string without quotes.
fn is_plain_scalar(text: &str) -> bool {
    const OLD_BOOLEANS: [&str; 6] = ["y", "n", "yes", "no", "on", "off"];
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && (text.chars()).all(|c| c.is_ascii_alphanumeric() || " _-./:=@+".contains(c))
        && !text.ends_with([' ', ':'])
        && !text.contains(": ")
        && !OLD_BOOLEANS.iter().any(|word| word.eq_ignore_ascii_case(text))
        && yaml::resolve_plain_scalar(text).is_none()
}
