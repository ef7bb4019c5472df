//! Keeping params and results from being expanded by Tekton.
//!
//! Tekton takes text such as `$(params.token)` for a variable: it substitutes it, or rejects the run if it cannot. A
//! value must stay text, so the hub sends no run into which a value would put a variable.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::api::PipelineRef;
use crate::api::names::abridge;
use crate::tekton::{variables, variables_in_document};
use crate::template::{Param, Params};

/// The values among a run's params that contain a Tekton variable.
#[derive(Clone, Debug, Default)]
pub struct ExpandableValues {
    /// By param name: the first variable in its value.
    params: BTreeMap<String, String>,
    /// By variable: how a message names the value that contains it, such as "param zones".
    descriptions: BTreeMap<String, String>,
    /// The calendar's own values are exempt, since its author wrote their variables on purpose.
    from_calendar: BTreeSet<String>,
}

impl ExpandableValues {
    /// Finds such values among `params`.
    pub fn among<'t>(params: &Params, calendar_values: impl Iterator<Item = &'t str>) -> Self {
        let from_calendar =
            calendar_values.filter(|text| variables(text).next().is_some()).map(str::to_owned).collect();
        let mut found = Self { from_calendar, ..Self::default() };
        // A variable keeps its first description. Start with `_results`, since only that says which stage a result came
        // from.
        if let Some(Param::Map(stages)) = params.get("_results") {
            for (stage, results) in stages {
                let Param::Map(results) = results else { continue };
                results.iter().for_each(|(name, it)| _ = found.add(it, || format!("result {name} of stage {stage}")));
            }
        }
        for (name, param) in params.iter().rev() {
            let variable = found.add(param, || format!("param {name}"));
            found.params.extend(variable.map(|variable| (name.clone(), variable)));
        }
        found
    }

    /// Notes each variable in `param`, and returns the first.
    fn add(&mut self, param: &Param, description: impl Fn() -> String) -> Option<String> {
        let texts = texts_of(param).into_iter().filter(|text| !self.from_calendar.contains(*text));
        let found: Vec<_> = texts.flat_map(variables).collect();
        found
            .iter()
            .for_each(|variable| _ = self.descriptions.entry((*variable).to_owned()).or_insert_with(&description));
        found.first().map(|variable| (*variable).to_owned())
    }

    pub fn is_empty(&self) -> bool {
        self.params.is_empty()
    }

    /// Whether the value of this param contains a variable.
    pub fn has_param(&self, param: &str) -> bool {
        self.params.contains_key(param)
    }

    /// Fails if the Pipeline declares a param whose value contains a variable.
    pub fn check_not_declared(&self, pipeline: &str, declared: &BTreeSet<String>) -> Result<(), String> {
        let used = self.params.iter().find(|(name, _)| declared.contains(*name) && !name.starts_with('_'));
        used.map_or(Ok(()), |(name, variable)| {
            let fix = format!("Set a param {name} without it, or have its source encode it");
            Err(format!("Pipeline {pipeline} declares {name}, and {}. {fix}", self.describe(variable)))
        })
    }

    /// Fails if any of `params` contains a variable. The hub cannot see which params a resolver's Pipeline declares,
    /// and leaving one out would hide that the Pipeline used its default.
    pub fn check_none_for_resolver<'p>(
        &self,
        pipeline: &PipelineRef,
        params: impl Iterator<Item = &'p String>,
    ) -> Result<(), String> {
        self.check_not_declared(&pipeline.to_string(), &params.cloned().collect())
            .map_err(|why| format!("the hub cannot read what a resolver fetches, so it takes it that {why}"))
    }

    /// Fails if a value has put a variable into `document`, which `render` made from `params`.
    ///
    /// The template's own variables are allowed. To tell them apart, this renders again with the values' variables
    /// broken up, and compares how often each variable occurs.
    pub fn check_not_printed(
        &self,
        document: &Value,
        params: &Params,
        render: impl FnOnce(Params) -> Option<Value>,
    ) -> Result<(), String> {
        let Some(spec) = document.get("spec").filter(|_| !self.is_empty()) else { return Ok(()) };
        let mut surplus = BTreeMap::<_, isize>::new();
        variables_in_document(spec).into_iter().for_each(|variable| *surplus.entry(variable).or_default() += 1);
        let mut defused = params.clone();
        defused.values_mut().for_each(|param| self.defuse_variables(param));
        match render(defused).as_ref().and_then(|other| other.get("spec")) {
            Some(other) => {
                variables_in_document(other).into_iter().for_each(|it| _ = surplus.get_mut(it).map(|count| *count -= 1))
            }
            None => surplus.retain(|variable, _| self.descriptions.contains_key(*variable)),
        }
        surplus.into_iter().find(|(_, count)| *count > 0).map_or(Ok(()), |(variable, _)| {
            let fix = "Print it with b64enc and decode it in the step, or set a param of that name without it";
            Err(format!("{}. {fix}", self.describe(variable)))
        })
    }

    fn defuse_variables(&self, param: &mut Param) {
        match param {
            Param::Text(text) if !self.from_calendar.contains(text) => *text = text.replace("$(", "$ ("),
            Param::List(items) => items.iter_mut().for_each(|item| self.defuse_variables(item)),
            Param::Map(fields) => fields.values_mut().for_each(|field| self.defuse_variables(field)),
            _ => {}
        }
    }

    fn describe(&self, variable: &str) -> String {
        let description = self.descriptions.get(variable).map_or("a param or a result", String::as_str);
        format!("{description} holds $({}), which Tekton would take for a variable", abridge(variable, 100))
    }
}

fn texts_of(param: &Param) -> Vec<&str> {
    match param {
        Param::Text(text) => vec![text],
        Param::List(items) => items.iter().flat_map(texts_of).collect(),
        Param::Map(fields) => fields.values().flat_map(texts_of).collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::template::Template;

    const DIGEST: &str = "use $(tasks.build.results.digest)";
    const FROM_CALENDAR: &str = "$(context.pipelineRun.name)";

    fn params() -> Params {
        let text = |text: &str| Param::Text(text.to_owned());
        let results = Param::Map([("build".into(), Param::Map([("note".into(), text(DIGEST))].into()))].into());
        let zones = Param::List(vec![text("a"), text("$(params.token)")]);
        let plain = [("note", text(DIGEST)), ("_results", results), ("zones", zones), ("run", text(FROM_CALENDAR))];
        plain
            .into_iter()
            .chain([("shell", text("$(date +%s)"))])
            .map(|(name, param)| (name.to_owned(), param))
            .collect()
    }

    #[test]
    fn a_template_is_refused_only_for_a_variable_that_a_value_puts_into_the_run() {
        let cases = [
            ("{{ .note }}", Some("result note of stage build holds $(tasks.build.results.digest)")),
            ("[{{ .note }}, $(tasks.build.results.digest)]", Some("result note")),
            ("{{ toJson .zones }}", Some("param zones holds $(params.token)")),
            ("{{ replace `digest` `image` .note }}", Some("a param or a result holds $(tasks.build.results.image)")),
            ("$(tasks.build.results.digest)", None),
            ("{{ b64enc .note }}", None),
            ("{{ .run }} {{ .shell }}", None),
        ];
        let (params, expandable) = (params(), ExpandableValues::among(&params(), [FROM_CALENDAR].into_iter()));
        for (value, expected) in cases {
            let template = Template::parse("t", &format!("spec:\n  value: {value}")).unwrap();
            let document = template.render(&params).unwrap();
            let error = expandable.check_not_printed(&document, &params, |it| template.render(&it).ok()).err();
            assert_eq!(
                error.as_ref().map(|it| it.starts_with(expected.unwrap_or("?"))),
                expected.map(|_| true),
                "{error:?}"
            );
        }
    }

    #[test]
    fn a_pipeline_is_refused_only_if_it_declares_a_param_that_tekton_would_expand() {
        let expandable = ExpandableValues::among(&params(), [FROM_CALENDAR].into_iter());
        for (declared, is_fine) in
            [("note", false), ("zones", false), ("run", true), ("shell", true), ("_results", true)]
        {
            assert_eq!(
                expandable.check_not_declared("p", &[declared.to_owned()].into()).is_ok(),
                is_fine,
                "{declared}"
            );
        }
    }
}
