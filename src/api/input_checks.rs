//! Checking a calendar's `inputs`, and a release's params against them.

use std::collections::{BTreeMap, BTreeSet};

use super::calendar_input::{CalendarInput, InputType};
use super::names::{abridge, suggestion_or};
use super::pattern::Pattern;
use super::release_calendar::CalendarParam;
use super::values::Param;

/// The hub overwrites these, so a release's value would be ignored.
const SET_BY_THE_HUB: [&str; 15] = [
    "time",
    "tekton_id",
    "_time",
    "_tekton_id",
    "_calendar",
    "_namespace",
    "_name",
    "_id",
    "_group",
    "_results",
    "_runs",
    "_replica",
    "_replicas",
    "_previous",
    "_outcome",
];

/// Problems are added to a message while it stays within this.
const MAX_MESSAGE_BYTES: usize = 600;

/// Checks the declarations themselves.
pub fn check_inputs(inputs: &[CalendarInput], calendar_params: &[CalendarParam]) -> Result<(), String> {
    let (mut budget, mut names) = (PatternBudget::new(), BTreeSet::new());
    for (index, input) in inputs.iter().enumerate() {
        let param = calendar_params.iter().find(|entry| entry.param.name == input.name);
        let checked = if names.insert(&input.name) {
            check_can_be_set(input, param).and_then(|()| check_own_values(input, param, &mut budget))
        } else {
            Err("an earlier input has this name: remove one".to_owned())
        };
        checked.map_err(|problem| format!("spec.inputs[{index}] ({}): {problem}", short(&input.name)))?;
    }
    Ok(())
}

/// Checks a release's params against `inputs` that have passed [`check_inputs`].
pub fn check_against_inputs(inputs: &[CalendarInput], params: &[&Param]) -> Result<(), String> {
    let declared: BTreeMap<_, _> = inputs.iter().map(|input| (input.name.as_str(), input)).collect();
    let given: BTreeSet<_> = params.iter().map(|param| param.name.as_str()).collect();
    let mut budget = PatternBudget::new();
    let wrong = params.iter().filter_map(|param| match declared.get(param.name.as_str()) {
        Some(input) => check_given_value(input, &param.value, &mut budget)
            .err()
            .map(|problem| format!("param {}: {problem}", short(&param.name))),
        None => Some(undeclared_message(&param.name, inputs)),
    });
    let missing = inputs.iter().filter(|input| input.required && !given.contains(input.name.as_str()));
    one_message(wrong.chain(missing.map(missing_message)))
}

/// What the patterns of one check may still cost. A check runs on the planner's thread.
struct PatternBudget {
    compiled_bytes: usize,
    search_steps: usize,
}

impl PatternBudget {
    fn new() -> Self {
        Self { compiled_bytes: 2 << 20, search_steps: 8 << 20 }
    }

    fn compile(&mut self, source: &str) -> Result<Pattern, String> {
        Pattern::compile(source, &mut self.compiled_bytes).map_err(|problem| format!("the pattern {problem}"))
    }

    fn check_match(&mut self, pattern: &Pattern, source: &str, value: &str) -> Result<(), String> {
        self.search_steps = self.search_steps.checked_sub(pattern.search_cost(value)).ok_or_else(|| {
            format!("{} is too much to check against the pattern: shorten the values, or simplify it", quoted(value))
        })?;
        if pattern.is_match(value) {
            return Ok(());
        }
        Err(format!("{} does not match the pattern {}", quoted(value), one_line(source, 120)))
    }
}

/// `param` is the calendar's own param of the input's name.
fn check_can_be_set(input: &CalendarInput, param: Option<&CalendarParam>) -> Result<(), String> {
    let problem = match (param, input.required, input.default.is_some()) {
        _ if SET_BY_THE_HUB.contains(&input.name.as_str()) => "the hub always sets this param: choose another name",
        (_, true, true) => "it is required, so its default would never apply: remove one of the two",
        (Some(param), ..) if param.locked => {
            "spec.params locks this param, so no release may set it: remove one of the two"
        }
        (Some(_), _, true) => "it has a default, and spec.params gives it another: remove one of the two",
        (Some(_), true, _) => "it is required, so its value in spec.params would never apply: remove one of the two",
        _ => return Ok(()),
    };
    Err(problem.to_owned())
}

/// Checks each value that the calendar itself gives for the input.
fn check_own_values(
    input: &CalendarInput,
    param: Option<&CalendarParam>,
    budget: &mut PatternBudget,
) -> Result<(), String> {
    let pattern = input.pattern.as_deref().map(|source| budget.compile(source).map(|it| (it, source))).transpose()?;
    let values = (input.allowed_values.iter().map(|value| ("the enum value", value)))
        .chain(input.default.iter().map(|value| ("the default", value)))
        .chain(param.map(|entry| ("in spec.params,", &entry.param.value)));
    for (place, value) in values {
        check_type_and_enum(input, value)
            .and_then(|()| pattern.as_ref().map_or(Ok(()), |(it, source)| budget.check_match(it, source, value)))
            .map_err(|problem| format!("{place} {problem}"))?;
    }
    Ok(())
}

fn check_given_value(input: &CalendarInput, value: &str, budget: &mut PatternBudget) -> Result<(), String> {
    check_type_and_enum(input, value)?;
    let is_known_to_match = !input.allowed_values.is_empty() || input.default.as_deref() == Some(value);
    match &input.pattern {
        Some(source) if !is_known_to_match => {
            let pattern = budget.compile(source)?;
            budget.check_match(&pattern, source, value)
        }
        _ => Ok(()),
    }
}

fn check_type_and_enum(input: &CalendarInput, value: &str) -> Result<(), String> {
    let allowed = &input.allowed_values;
    let expected = match input.input_type {
        _ if !allowed.is_empty() && !allowed.iter().any(|other| other == value) => {
            format!("one of {}", list(allowed.iter().map(|other| quoted(other))))
        }
        InputType::Boolean if !matches!(value, "true" | "false") => "a boolean: write true or false".to_owned(),
        InputType::Integer if InputType::parse_integer(value).is_none() => {
            "a 64-bit integer: write one such as 3 or -12, with no leading zeros".to_owned()
        }
        _ => return Ok(()),
    };
    Err(format!("{} is not {expected}", quoted(value)))
}

fn undeclared_message(name: &str, inputs: &[CalendarInput]) -> String {
    let (name, names) = (short(name), inputs.iter().map(|input| short(&input.name)));
    let otherwise =
        if inputs.is_empty() { ": it takes none".to_owned() } else { format!(", which are {}", list(names.clone())) };
    let hint = suggestion_or(&name, names, &otherwise);
    format!("param {name} is not among the calendar's inputs{hint}")
}

fn missing_message(input: &CalendarInput) -> String {
    let description = input.description.as_deref().map(|text| format!(" ({})", one_line(text, 160)));
    format!("param {}{} is required: set it", short(&input.name), description.unwrap_or_default())
}

/// Takes no more of `problems` than it can show, since finding one may be costly.
fn one_message(mut problems: impl Iterator<Item = String>) -> Result<(), String> {
    let Some(mut message) = problems.next() else { return Ok(()) };
    for problem in problems {
        message.push_str(if message.ends_with('?') { " Also, " } else { "; " });
        if message.len() + problem.len() > MAX_MESSAGE_BYTES {
            message.push_str("there are more problems");
            break;
        }
        message.push_str(&problem);
    }
    Err(message)
}

fn list(items: impl Iterator<Item = String>) -> String {
    abridge(&items.collect::<Vec<_>>().join(", "), 200)
}

fn short(name: &str) -> String {
    one_line(name, 63)
}

fn one_line(text: &str, max: usize) -> String {
    abridge(text.trim_end_matches('\n'), max).replace(char::is_control, " ")
}

fn quoted(value: &str) -> String {
    format!("{:?}", abridge(value, 40))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check_declared(inputs: Value, params: Value) -> Result<(), String> {
        let inputs: Vec<_> = serde_json::from_value(inputs).unwrap();
        check_inputs(&inputs, &serde_json::from_value::<Vec<_>>(params).unwrap())
    }

    fn check_given(params: &[(&str, &str)]) -> Result<(), String> {
        let inputs: Vec<_> = serde_json::from_value(json!([
            {"name": "version", "required": true, "pattern": r"^\d+\.\d+$", "description": "What to ship\n"},
            {"name": "migrate", "type": "boolean", "default": "false"},
            {"name": "replicas", "type": "integer"},
            {"name": "tier", "enum": ["gold", "silver"]},
        ]))
        .unwrap();
        check_inputs(&inputs, &[]).unwrap();
        let params: Vec<_> =
            params.iter().map(|&(name, value)| Param { name: name.into(), value: value.into() }).collect();
        check_against_inputs(&inputs, &params.iter().collect::<Vec<_>>())
    }

    #[test]
    fn a_declaration_that_cannot_work_is_refused_with_its_place() {
        let params = json!([{"name": "fixed", "value": "x", "locked": true}, {"name": "open", "value": "x"}]);
        for (input, reason) in [
            (json!({"name": "open"}), "an earlier input"),
            (json!({"name": "time"}), "the hub always sets"),
            (json!({"name": "fixed"}), "locks this param"),
            (json!({"name": "a", "required": true, "default": "x"}), "default would never apply"),
            (json!({"name": "a", "pattern": "("}), "the pattern is not a valid regular expression: unclosed group"),
            (json!({"name": "a", "type": "boolean", "default": "no"}), r#"the default "no" is not a boolean"#),
            (json!({"name": "a", "enum": ["x"], "default": "y"}), r#"the default "y" is not one of "x""#),
            (json!({"name": "a", "type": "integer", "enum": ["1", "x"]}), r#"the enum value "x" is not a 64-bit"#),
            (json!({"name": "a", "pattern": "^v", "enum": ["1"]}), "does not match the pattern ^v"),
        ] {
            let error = check_declared(json!([{"name": "open"}, input]), params.clone()).unwrap_err();
            assert!(error.starts_with("spec.inputs[1] (") && error.contains(reason), "{error}");
        }
    }

    #[test]
    fn a_calendar_param_may_stand_in_for_a_default_if_it_fits() {
        let check = |input| check_declared(json!([input]), json!([{"name": "a", "value": "x"}]));
        assert_eq!(check(json!({"name": "a", "pattern": "x"})), Ok(()));
        assert!(check(json!({"name": "a", "type": "integer"})).unwrap_err().contains(r#"in spec.params, "x" is not"#));
        assert!(check(json!({"name": "a", "default": "y"})).unwrap_err().contains("gives it another"));
        assert!(check(json!({"name": "a", "required": true})).unwrap_err().contains("would never apply"));
    }

    #[test]
    fn every_input_may_have_a_plain_pattern_but_not_a_large_one() {
        let inputs = |pattern| (0..256).map(|n| json!({"name": format!("p{n}"), "pattern": pattern})).collect();
        assert_eq!(check_declared(inputs(r"^\d+\.\d+\.\d+$"), json!([])), Ok(()));
        assert!(check_declared(inputs("^.{1,200}$"), json!([])).unwrap_err().contains("too complex"));
    }

    #[test]
    fn params_that_fit_are_accepted() {
        assert_eq!(check_given(&[("version", "1.2")]), Ok(()));
        let all = [("version", "1.2"), ("migrate", "true"), ("replicas", "-3"), ("tier", "gold")];
        assert_eq!(check_given(&all), Ok(()));
    }

    #[test]
    fn a_param_that_does_not_fit_is_refused_with_the_reason() {
        for (name, value, reason) in [
            ("version", "v1.2", r#"param version: "v1.2" does not match the pattern ^\d+\.\d+$"#),
            ("version", "١.٢", "does not match"),
            ("version", &"1".repeat(256 << 10), "too much to check"),
            ("migrate", "True", "write true or false"),
            ("replicas", "03", "integer"),
            ("replicas", "+3", "integer"),
            ("replicas", "9223372036854775808", "integer"),
            ("tier", "bronze", r#"is not one of "gold", "silver""#),
            ("migrat", "true", "did you mean migrate?"),
            ("_cluster", "eu", "inputs, which are version, migrate, replicas, tier"),
            ("tier", "gold", "param version (What to ship) is required"),
        ] {
            let error = check_given(&[(name, value)]).unwrap_err();
            assert!(error.contains(reason) && error.len() < 300, "{error}");
        }
    }

    #[test]
    fn problems_are_reported_together_while_they_fit() {
        let error = check_given(&[("migrate", "1"), ("tier", "")]).unwrap_err();
        assert!(["param migrate", "param tier", "param version"].iter().all(|it| error.contains(it)), "{error}");
        let error = check_given(&[("unheard-of", ""); 500]).unwrap_err();
        assert!(error.len() < 650 && error.ends_with("there are more problems"), "{error}");
    }
}
