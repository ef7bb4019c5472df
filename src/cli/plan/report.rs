//! A forecast's releases: when and where each run would start, and why.

use std::collections::BTreeSet;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use kube::ResourceExt;
use serde::Serialize;

use crate::api::end_reasons::CONDITION_FALSE;
use crate::api::{
    Environment, Reason, ReleaseCalendarSpec, ReleaseEvent, RunRecord, RunStatus, Stage, StageGraph, StageState,
    StageStatus, Waiting,
};
use crate::calendar;
use crate::release::calendar_of;
use crate::release::overview::{summary, why_no_run, without_amend_advice};
use crate::release::preview::Forecast;
use crate::runtime::object::Object;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReleasePlan {
    pub namespace: String,
    pub name: String,
    pub calendar: String,
    pub phase: String,
    /// How the release ends, or what it would wait for indefinitely.
    pub outcome: String,
    superseded_by: Option<String>,
    /// Each after those that it needs, with the `finally` stages last.
    pub stages: Vec<PlannedStage>,
    pub runs: Vec<PlannedRun>,
    #[serde(skip)]
    pub zone: TimeZone,
    /// Whether every stage runs, one after another, in no environment.
    #[serde(skip)]
    pub is_plain_chain: bool,
}

#[derive(Serialize)]
pub struct PlannedStage {
    pub name: String,
    pub environment: Option<String>,
    pub needs: Vec<String>,
    pub finally: bool,
    pub state: StageState,
    /// Why the stage is skipped, or what it would wait for indefinitely.
    pub why: Vec<String>,
}

#[derive(Serialize)]
pub struct PlannedRun {
    pub stage: String,
    environment: Option<String>,
    pub cluster: String,
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    pub name: String,
    /// What the stage waits for, in order, and how its workers are chosen.
    pub why: Vec<String>,
}

pub fn plans(forecast: &Forecast) -> Vec<ReleasePlan> {
    let missing = ReleaseCalendarSpec::default();
    let plan = |release: &ReleaseEvent| {
        let calendar = forecast.calendars.get(&calendar_of(release)).map_or(&missing, |calendar| &calendar.spec);
        ForecastRelease { forecast, calendar, release }.plan()
    };
    forecast.releases.values().map(|release| plan(release)).collect()
}

/// One release of a forecast, with its calendar.
struct ForecastRelease<'a> {
    forecast: &'a Forecast,
    calendar: &'a ReleaseCalendarSpec,
    release: &'a ReleaseEvent,
}

impl ForecastRelease<'_> {
    fn plan(&self) -> ReleasePlan {
        let Self { calendar, release, .. } = self;
        let graph = StageGraph::new(&calendar.pipelines).unwrap_or_default();
        let zone = calendar.time_zone.as_ref().and_then(|zone| calendar::parse_time_zone(zone).ok());
        let has_conditions = calendar.pipelines.iter().any(|stage| stage.when.is_some());
        ReleasePlan {
            namespace: release.namespace().unwrap_or_default(),
            name: release.name_any(),
            calendar: release.spec.calendar.clone(),
            phase: release.phase().to_string(),
            outcome: without_amend_advice(summary(release)).to_owned(),
            superseded_by: release.status.as_ref().and_then(|status| status.superseded_by()).cloned(),
            stages: release.stages().iter().map(|stage| self.planned_stage(&graph, stage)).collect(),
            runs: self.planned_runs(),
            zone: zone.unwrap_or(TimeZone::UTC),
            is_plain_chain: graph.is_chain() && calendar.finally.is_empty() && !has_conditions && release.is_ordinary(),
        }
    }

    fn planned_stage(&self, graph: &StageGraph, stage: &StageStatus) -> PlannedStage {
        let mut records = self.release.execution().pipeline_runs.iter();
        let skip = records.rfind(|record| record.is_attempt_at(&stage.name) && record.status == RunStatus::Skipped);
        let wait = stage.waiting.as_ref().map(|wait| without_amend_advice(&wait.message).to_owned());
        PlannedStage {
            name: stage.name.clone(),
            environment: stage.environment.clone(),
            needs: graph.needs(&stage.name).map(str::to_owned).collect(),
            finally: stage.finally,
            state: stage.state,
            why: skip.and_then(|record| self.explain_skip(record)).into_iter().chain(wait).collect(),
        }
    }

    fn planned_runs(&self) -> Vec<PlannedRun> {
        let mut explained = BTreeSet::new();
        let run = |record: &RunRecord| PlannedRun {
            stage: record.pipeline.clone(),
            environment: record.environment.clone(),
            cluster: record.cluster.clone(),
            start: record.start_time.as_ref().map(|time| time.0),
            end: record.completion_time.as_ref().map(|time| time.0),
            name: record.name.clone(),
            why: if explained.insert(record.pipeline.clone()) { self.explain_start(record) } else { Vec::new() },
        };
        self.release.execution().pipeline_runs.iter().filter(|record| record.start_time.is_some()).map(run).collect()
    }

    fn stage(&self, name: &str) -> Option<&Stage> {
        self.calendar.pipelines.iter().chain(&self.calendar.finally).find(|stage| stage.name == name)
    }

    fn explain_skip(&self, record: &RunRecord) -> Option<String> {
        match self.stage(&record.pipeline)?.when.as_ref().filter(|_| record.has_reason(CONDITION_FALSE)) {
            Some(when) => Some(format!("its `when` is false: {}", when.trim())),
            None if record.is_made_up_front() => why_no_run(record),
            None => record.message.clone().or(record.reason.clone()),
        }
    }

    fn explain_start(&self, record: &RunRecord) -> Vec<String> {
        let stage = &record.pipeline;
        let waits = self.forecast.waits.get(&(self.release.key(), stage.clone())).into_iter().flatten();
        let mut waits: Vec<_> = waits.filter(|wait| !Reason::Sealing.is(wait) && !Reason::Verifying.is(wait)).collect();
        // An approval has a line of its own, so a wait is told as it was once that had been given.
        waits.dedup_by(|later, kept| {
            let is_the_same = later.reason == kept.reason;
            if is_the_same && kept.also.is_some() {
                *kept = *later;
            }
            is_the_same
        });
        let describe = |wait: &Waiting| match Reason::Approval.is(wait) {
            true => self.explain_approval(stage, wait),
            false => without_amend_advice(&wait.message).to_owned(),
        };
        let checked = self.release.execution().verification(stage).map(|round| {
            let checks =
                Vec::from_iter(round.checks.iter().map(|it| format!("{} ({})", it.name, it.bounds))).join(", ");
            let when = if record.is_check() { "" } else { "after each wave, " };
            format!("{when}the hub checks {checks}, which is taken to pass")
        });
        let shared = record.shared.then(|| "it runs once for the whole group".to_owned());
        let placed = self.release.execution().placement(stage).map(|placement| placement.explanation.clone());
        waits.into_iter().map(describe).chain(shared).chain(placed).chain(checked).collect()
    }

    fn explain_approval(&self, stage: &str, wait: &Waiting) -> String {
        let given = self.release.execution().approvals.iter().find(|it| Some(&it.digest) == wait.digest.as_ref());
        let gate = given.map_or(stage, |approval| &approval.gate);
        let (subject, policy) = match Environment::of_gate(gate).and_then(|name| self.calendar.environment(name)) {
            Some(environment) => (environment.name.as_str(), environment.approval_policy.as_ref()),
            None => ("it", self.stage(gate).and_then(|stage| stage.approval_policy.as_ref())),
        };
        match policy.map(|policy| policy.count) {
            Some(count @ 2..) => format!("{subject} needs {count} approvals, which are taken as given at once"),
            _ => format!("{subject} needs approval, which is taken as given at once"),
        }
    }
}
