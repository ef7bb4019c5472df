//! What people do to a [`TestHub`], and what they see of it. Each action settles the hub.

use serde_json::{Value, json};

use super::hub::TestHub;
use super::objects::{at_second, params};
use crate::api::{ActionPhase, ReleaseActionStatus};
use crate::api::{ReleaseEvent, RunPhase, StageStatus};
use crate::release::controller::input::Input;
use crate::runtime::watch::Change;

/// Gives each of the `stages` the Pipeline of its own name.
fn with_pipelines(mut stages: Value) -> Value {
    for stage in stages
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .filter(|stage| ["pipelineRef", "verify"].iter().all(|field| stage.get(field).is_none()))
    {
        stage["pipelineRef"] = json!({"name": stage["name"]});
    }
    stages
}

impl TestHub {
    /// A hub with the calendar `shop`. Its stages need no `pipelineRef`.
    pub fn with_calendar(spec: Value) -> Self {
        let mut hub = Self::new();
        hub.edit_calendar(spec);
        hub
    }

    pub fn edit_calendar(&mut self, spec: Value) {
        self.apply_calendar_as(json!({"namespace": "team", "name": "shop"}), spec);
    }

    pub fn apply_calendar_as(&mut self, metadata: Value, mut spec: Value) {
        for list in ["pipelines", "finally"] {
            spec.get_mut(list).into_iter().for_each(|stages| *stages = with_pipelines(stages.take()));
        }
        let calendar = self.store(json!({"metadata": metadata, "spec": spec}));
        self.observe(Input::Calendars(Change::Applied(calendar)));
        self.settle();
    }

    /// Creates a release of `app` with these params, and its object name as its `version`.
    pub fn merge(&mut self, name: &str, values: &[(&str, &str)]) {
        self.create("team", name, json!({"params": params(&[&[("version", name)], values].concat())}));
    }

    /// `spec` is merged into that of a release of `app` through `shop`.
    pub fn create(&mut self, namespace: &str, name: &str, spec: Value) {
        let metadata =
            json!({"namespace": namespace, "name": name, "uid": name, "creationTimestamp": at_second(self.second)});
        let mut release =
            json!({"metadata": metadata, "spec": {"calendar": "shop", "releaseName": "app", "requestedBy": "dev"}});
        json_patch::merge(&mut release["spec"], &spec);
        self.apply_release(serde_json::from_value(release).unwrap());
        self.settle();
    }

    pub fn edit_release(&mut self, name: &str, edit: impl FnOnce(&mut ReleaseEvent)) {
        let mut release = self.release(name);
        edit(&mut release);
        self.apply_release(release);
        self.settle();
    }

    /// Completes these stages, one after another. They are separated by spaces.
    #[track_caller]
    pub fn complete(&mut self, release: &str, stages: &str) {
        for stage in stages.split(' ') {
            self.end_stage_with(release, stage, RunPhase::Succeeded, json!({}));
        }
    }

    #[track_caller]
    pub fn fail(&mut self, release: &str, stage: &str) {
        self.end_stage_with(release, stage, RunPhase::Failed, json!({}));
    }

    /// Takes an action with these further fields. The error is the hub's refusal.
    pub fn act(&mut self, release: &str, verb: &str, fields: Value) -> Result<(), String> {
        let mut spec = json!({"release": release, "action": verb, "by": "ann"});
        json_patch::merge(&mut spec, &fields);
        let before = self.release(release).execution().actions.len();
        self.submit_action_spec(spec);
        self.settle();
        self.release(release).execution().actions[before].refused.clone().map_or(Ok(()), Err)
    }

    /// Goes back to `release` in production. Returns the name of the new release, or the hub's refusal.
    pub fn go_back(&mut self, release: &str, fields: Value) -> Result<String, String> {
        let mut spec = json!({"release": release, "action": "GoBack", "environment": "production", "reason": "errors"});
        json_patch::merge(&mut spec, &fields);
        Ok(self.answer_to(spec)?.release.unwrap())
    }

    /// Removes the pin that `release` has left.
    pub fn unpin(&mut self, release: &str) -> Result<(), String> {
        self.answer_to(json!({"release": release, "action": "Unpin"})).map(drop)
    }

    fn answer_to(&mut self, mut spec: Value) -> Result<ReleaseActionStatus, String> {
        spec["by"] = json!("oncall");
        self.submit_action_spec(spec);
        self.settle();
        let answer = self.answers.pop().unwrap();
        if answer.phase == ActionPhase::Applied { Ok(answer) } else { Err(answer.message) }
    }

    /// Approves the first digest that the release shows.
    #[track_caller]
    pub fn approve(&mut self, release: &str, by: &str) {
        let digest = self.release(release).stage_waits().find_map(|(_, wait)| wait.digest.clone());
        assert!(digest.is_some(), "{release} asks for no approval: {}", self.status(release));
        self.act(release, "Approve", json!({"digest": digest, "by": by})).unwrap();
    }

    /// The runs that have started and not ended, each as `<release> <stage>`, sorted and with commas between.
    pub fn running(&self) -> String {
        let started = self.unfinished_runs().into_iter().filter(|run| !run.ends_with(" pending"));
        let mut runs = Vec::from_iter(started.map(|run| run.rsplit_once(' ').unwrap().0.to_owned()));
        runs.sort();
        runs.join(", ")
    }

    /// Each stage as `<name>:<state>`, or `<name>:<reason>` if it waits.
    pub fn stages(&self, release: &str) -> String {
        let release = self.release(release);
        let state =
            |stage: &StageStatus| stage.waiting.as_ref().map_or(stage.state.to_string(), |it| it.reason.clone());
        Vec::from_iter(release.stages().iter().map(|stage| format!("{}:{}", stage.name, state(stage)))).join(" ")
    }

    /// `<reason>: <message>`, or an empty text.
    pub fn wait(&self, release: &str) -> String {
        self.release(release).waiting().map(|wait| format!("{}: {}", wait.reason, wait.message)).unwrap_or_default()
    }

    /// The spec of the last run that was created for a stage or a rollback, with its params as a map.
    pub fn last_run_of(&self, release: &str, stage: &str) -> Value {
        let run = self.created_runs.iter().rfind(|it| it.identity.owner == release && it.identity.pipeline() == stage);
        let mut spec = run.unwrap().manifest().unwrap().body["spec"].take();
        let params = spec["params"].as_array().unwrap().iter();
        spec["params"] =
            params.map(|param| (param["name"].as_str().unwrap().to_owned(), param["value"].clone())).collect();
        spec
    }

    /// A condition, as `<status> <message>`.
    pub fn condition(&self, release: &str, kind: &str) -> String {
        let conditions = self.release(release).status.unwrap().conditions;
        let found = conditions.iter().find(|condition| condition.type_ == kind);
        found.map(|condition| format!("{} {}", condition.status, condition.message)).unwrap_or_default()
    }
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, expected: &str) {
    assert!(text.as_ref().contains(expected), "{:?} lacks {expected:?}", text.as_ref());
}
