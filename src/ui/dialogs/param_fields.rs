//! The fields of a form for a release's params.

use maud::{Markup, html};

use crate::api::{CalendarInput, InputType};
use crate::ui::fields::Fields;

const PREFIX: &str = "param.";

/// The field for params that have none of their own.
const OTHERS: &str = "params";

/// What the form has for the param, if it has been sent.
pub fn typed_value<'a>(form: &'a Fields, name: &str) -> Option<&'a str> {
    form.as_typed(&format!("{PREFIX}{name}"))
}

/// The params that have a field of their own, as typed.
pub fn typed_params(form: &Fields) -> impl Iterator<Item = (&str, &str)> {
    form.iter().filter_map(|(name, value)| Some((name.strip_prefix(PREFIX)?, value.as_str())))
}

pub fn other_params(form: &Fields) -> Result<Vec<(String, String)>, String> {
    form.assignments(OTHERS)
}

/// A pattern is only shown: a browser's regular expressions are not the hub's, which checks it.
pub fn param_field(input: &CalendarInput, value: &str) -> Markup {
    let name = format!("{PREFIX}{}", input.name);
    let choices = match input.input_type {
        InputType::Boolean if input.allowed_values.is_empty() => vec!["false", "true"],
        _ => input.allowed_values.iter().map(String::as_str).collect(),
    };
    let is_required = input.required && input.default.is_none();
    html! {
        label.field {
            span { (input.name) @if !is_required { span.faint { " (optional)" } } }
            @if !choices.is_empty() && (value.is_empty() || choices.contains(&value)) {
                select name=(name) required[is_required] {
                    option value="" { @if let Some(default) = &input.default { "Default: " (default) } }
                    @for choice in choices { option value=(choice) selected[choice == value] { (choice) } }
                }
            } @else if value.contains(['\n', '\r']) {
                // A browser drops a line end that directly follows the tag.
                textarea name=(name) rows="4" spellcheck="false" { "\n" (value) }
            } @else {
                input type="text" name=(name) value=(value) required[is_required] placeholder=[&input.default]
                    autocapitalize="none" autocorrect="off" spellcheck="false";
            }
            @if let Some(description) = &input.description { small.faint { (description) } }
            @if input.input_type == InputType::Integer { small.faint { "A whole number" } }
            @if let Some(pattern) = &input.pattern { small.faint { "Must match " code { (pattern) } } }
        }
    }
}

pub fn other_params_field(caption: &str, form: &Fields) -> Markup {
    html! {
        label.field {
            span { (caption) span.faint { " (optional)" } }
            textarea name=(OTHERS) rows="3" placeholder="version=1.4.2" autocapitalize="none" spellcheck="false" { (form.get(OTHERS)) }
            small.faint { "One NAME=VALUE on each line" }
        }
    }
}
