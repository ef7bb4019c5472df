//! Random calendars with `needs`, `when`, `environments`, `finally` and `rollbackRef`.

use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use super::check::query::graph;
use super::check::query::time::zone;
use super::generate::{self, add_approval_gate, with_random_fields};
use super::generate_checks;
use super::json::Json;
use super::names::{BUCKET, ENVIRONMENTS, FINALLY_STAGES, POLICIES, STAGES, WORKERS};
use super::probabilities::{FeatureMix, GraphMix};
use super::random::Random;

pub struct GraphGenerator<'a> {
    pub random: &'a mut Random,
    pub features: &'a FeatureMix,
    pub mix: GraphMix,
    pub now: Timestamp,
}

impl GraphGenerator<'_> {
    pub fn calendar(&mut self) -> Value {
        let mut calendar = generate::calendar(self.random, self.features, self.now);
        let (stages, environments) = self.stages_and_environments(&calendar);
        let spec = &mut calendar["spec"];
        (spec["pipelines"], spec["environments"]) = (stages.into(), environments.into());
        if self.mix.needs > 0 && self.random.chance(30) {
            self.list_out_of_order(spec);
        }
        for index in 0..spec.list("pipelines").len() {
            self.maybe_add_condition(spec, index);
        }
        spec["finally"] = self.finally_stages(spec);
        self.set_params_and_scope(spec, 0);
        if self.mix.has_inputs {
            let migrate = json!({"name": "migrate", "type": "boolean", "default": "false"});
            spec["inputs"] = json!([{"name": "version", "type": "string", "required": true}, migrate]);
        }
        if !self.mix.is_chain() {
            spec["concurrentPolicy"] = json!("Wait");
        }
        if self.features.recovery.is_some() {
            spec["history"] = json!({"bucket": BUCKET});
        }
        remove_what_is_refused(spec);
        calendar
    }

    /// Each stage needs only earlier ones, and an environment's stages follow each other, so there is no cycle.
    fn stages_and_environments(&mut self, calendar: &Value) -> (Vec<Value>, Vec<Value>) {
        let (mut stages, mut environments) = (Vec::<Value>::new(), Vec::<Value>::new());
        for name in &STAGES[..self.random.pick(&[2, 3, 3, 4, 4, 5])] {
            let mut stage = self.stage(name, &stages);
            if self.random.chance(self.mix.environments) {
                let stays = stages.last().is_some_and(|last| last.has("environment")) && self.random.chance(50);
                if !stays && environments.len() < 3 {
                    environments.push(self.environment(ENVIRONMENTS[environments.len()], calendar));
                    stage["environment"] = environments[environments.len() - 1]["name"].clone();
                } else {
                    stage["environment"] = stages[stages.len() - 1]["environment"].clone();
                }
            }
            stages.push(stage);
        }
        (stages, environments)
    }

    /// A stage in no environment, which may need some of `others`.
    pub fn stage(&mut self, name: &str, others: &[Value]) -> Value {
        let mut stage = generate::stage(self.random, self.features, name);
        if !self.mix.is_chain() {
            json_patch::merge(&mut stage, &json!({"runPolicy": null, "requireAllSucceeded": null}));
        }
        if self.mix.environments > 0 && self.random.chance(50) {
            json_patch::merge(&mut stage, &json!({"approval": null, "approvalPolicy": null}));
        }
        if stage.has("rollback") && self.random.chance(self.mix.rollback_refs) {
            json_patch::merge(
                &mut stage,
                &json!({"rollback": null, "rollbackRef": {"name": format!("restore-{name}")}}),
            );
        }
        // A window should often close while a release is inside.
        if self.random.chance(self.mix.windows / 3) {
            stage["soakBefore"] = json!("3h");
        }
        generate_checks::vary_stage(self.random, self.features, &mut stage, others.is_empty());
        stage["needs"] = self.needs(others);
        stage
    }

    pub fn needs(&mut self, others: &[Value]) -> Value {
        if !self.random.chance(self.mix.needs) {
            return Value::Null;
        }
        others.iter().filter(|_| self.random.chance(40)).map(|other| other["name"].clone()).collect()
    }

    /// Swaps two stages and keeps the graph, so that a stage may need one that is listed after it.
    fn list_out_of_order(&mut self, spec: &mut Value) {
        let mut stages = spec.list("pipelines").to_vec();
        for stage in &mut stages {
            stage["needs"] = json!(graph::needs(spec, stage.text("name")));
        }
        let [one, other] = [0; 2].map(|_| self.random.within(0..=stages.len() as i64 - 1) as usize);
        stages.swap(one, other);
        spec["pipelines"] = stages.into();
    }

    pub fn maybe_add_condition(&mut self, spec: &mut Value, index: usize) {
        let when = self.condition(&graph::ancestors(spec, spec["pipelines"][index].text("name")));
        spec["pipelines"][index]["when"] = when;
    }

    /// A `when` on a param or on the result of one of `sources`. Without `has`, it is an error if that was skipped.
    fn condition(&mut self, sources: &[&Value]) -> Value {
        if !self.random.chance(self.mix.conditions) {
            return Value::Null;
        }
        let source = self.random.pick_from(sources.iter()).filter(|_| self.random.chance(50));
        json!(match source.map(|source| format!("results.{}.verdict", source.text("name"))) {
            Some(result) if self.random.chance(50) => format!("has({result}) && {result} == 'good'"),
            Some(result) => format!("{result} == 'good'"),
            None if self.mix.has_inputs => format!("params.migrate == {}", self.random.chance(50)),
            None => format!("params.migrate == '{}'", self.random.chance(50)),
        })
    }

    pub fn environment(&mut self, name: &str, calendar: &Value) -> Value {
        let (field, value) = match self.random.chance(self.features.placement) {
            true => ("placement", self.random.pick(&POLICIES)),
            false => ("cluster", self.random.pick(&WORKERS)),
        };
        let options = [
            (85, field, json!(value)),
            (self.mix.windows, "window", self.window(calendar)),
            (self.mix.sequential, "order", json!("Sequential")),
        ];
        let mut environment = with_random_fields(self.random, json!({"name": name}), options);
        if self.random.chance(self.features.approvals) {
            add_approval_gate(self.random, self.features, &mut environment);
        }
        environment
    }

    /// A window that opens or closes at the next full hour.
    pub fn window(&mut self, calendar: &Value) -> Value {
        let local = self.now.to_zoned(zone(calendar));
        let (edge, length) = (i64::from(local.hour()) + 1, self.random.pick(&[1, 2, 8, 20]));
        let (from, first_day) = ((edge + self.random.pick(&[0, 24 - length])) % 24, self.random.within(0..=6));
        let options = [
            (30, "weekdays", json!([{"from": first_day, "to": (first_day + 4) % 7}])),
            (15, "skipDays", json!([(local.date() + self.random.within(0..=1).days()).to_string()])),
        ];
        with_random_fields(self.random, json!({"hours": [{"from": from, "to": (from + length) % 24}]}), options)
    }

    pub fn finally_stages(&mut self, spec: &Value) -> Value {
        let names: Vec<_> = FINALLY_STAGES.into_iter().filter(|_| self.random.chance(self.mix.finally)).collect();
        let stage = |name: &str| {
            let environment = self.random.pick_from(spec.list("environments").iter()).map(|it| it["name"].clone());
            let options = [
                (30, "pipelineRef", json!({"name": name})),
                (25, "retries", json!(1)),
                (45, "environment", json!(environment)),
                (50, "when", self.condition(&Vec::from_iter(spec.list("pipelines")))),
            ];
            with_random_fields(self.random, json!({"name": name}), options)
        };
        names.into_iter().map(stage).collect()
    }

    /// The calendar's params choose the workers, since a release's may not.
    pub fn set_params_and_scope(&mut self, spec: &mut Value, edition: usize) {
        let mut params = generate::calendar_params(edition).as_array().unwrap().clone();
        params.extend((!self.mix.has_inputs).then(|| json!({"name": "migrate", "value": "false"})));
        for stage in spec.list("pipelines") {
            let (name, share) = (stage.text("name"), if stage.has("environment") { 4 } else { 1 });
            if self.random.chance(self.features.placement / share) {
                params.push(json!({"name": format!("_placement_{name}"), "value": self.random.pick(&POLICIES)}));
            } else if self.random.chance(30 / share) {
                params.push(json!({"name": format!("_cluster_{name}"), "value": WORKERS[1]}));
            }
        }
        spec["params"] = params.into();
        spec["rollbackScope"] =
            json!(self.random.pick(&[None, None, Some("Stage"), Some("Environment"), Some("Release")]));
    }
}

/// Removes whatever would make the hub refuse the calendar, except a cycle. Null fields and empty lists go too.
pub fn remove_what_is_refused(spec: &mut Value) {
    let before = spec.clone();
    let is_a_stage = |name: &str| before.named("pipelines", name).is_some();
    let runs_on_a_worker = |name: &str| before.named("pipelines", name).is_some_and(|stage| !stage.has("verify"));
    let is_used = |environment: &str| graph::stages_in(&before, environment).next().is_some();
    retain(spec, "environments", |environment| is_used(environment.text("name")));
    retain(spec, "params", |param| {
        let name = param.text("name");
        name.strip_prefix("_cluster_").or(name.strip_prefix("_placement_")).is_none_or(runs_on_a_worker)
    });
    let has_environments = !spec.list("environments").is_empty();
    for stage in spec["pipelines"].as_array_mut().unwrap() {
        retain(stage, "needs", |need| need.as_str().is_some_and(is_a_stage));
        if has_environments && !stage.has("environment") {
            json_patch::merge(stage, &json!({"rollback": null, "rollbackRef": null}));
        }
        if !stage.has("environment") {
            stage["goBackPolicy"] = Value::Null;
        }
        if source_of_condition(stage).is_some_and(|source| !graph::is_ancestor(&before, source, stage.text("name"))) {
            stage["when"] = Value::Null;
        }
        remove_nulls(stage);
    }
    for stage in spec["finally"].as_array_mut().into_iter().flatten() {
        if !is_used(stage.text("environment")) {
            stage["environment"] = Value::Null;
        }
        if source_of_condition(stage).is_some_and(|source| !is_a_stage(source)) {
            stage["when"] = Value::Null;
        }
        remove_nulls(stage);
    }
    spec["environments"].as_array_mut().into_iter().flatten().for_each(remove_nulls);
    if !has_environments && spec["rollbackScope"] == "Environment" {
        spec["rollbackScope"] = Value::Null;
    }
    spec.as_object_mut().unwrap().retain(|_, value| !value.is_null() && *value != json!([]));
}

fn source_of_condition(stage: &Value) -> Option<&str> {
    stage.text("when").split_once("results.")?.1.split('.').next()
}

fn retain(object: &mut Value, field: &str, keep: impl Fn(&Value) -> bool) {
    if let Some(items) = object.get_mut(field).and_then(Value::as_array_mut) {
        items.retain(keep);
    }
}

fn remove_nulls(object: &mut Value) {
    object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
}
