//! Which params a stage sees, and which worker or placement policy they choose.

use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use kube::ResourceExt;

use crate::api::names::short_version;
use crate::api::{
    self, Deployment, DeploymentTarget, Outcome, Reason, ReleaseEvent, ResultValue, RunRecord, RunStatus, Stage,
    TOO_MANY_RESULTS,
};
use crate::condition::{ParamValue, StageResults, Values};
use crate::release::model::series::SeriesKey;
use crate::release::model::validation::OUTCOME;
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::model::worker_params::{WorkerSetting, check_locked_params, worker_setting};
use crate::release::store::calendar::Calendar;
use crate::template::{Param, Params};

/// The size limit of a release's `spec.params`, and of a calendar's, as JSON.
const MAX_PARAM_BYTES: usize = 256 * 1024;

/// The param that holds the values of the previous release or deployment.
pub const PREVIOUS: &str = "_previous";

/// Everything that a stage's params come from: the calendar, a release, and the results so far.
pub struct ParamScope<'a> {
    pub calendar: Calendar<'a>,
    pub release: &'a ReleaseEvent,
    /// The release's own params, with the first `amendment` amendments applied.
    pub release_params: Vec<&'a api::Param>,
    pub amendment: i32,
    /// The release name, which all releases of the series share.
    pub name: String,
    pub time: Timestamp,
    /// The records whose results the stage sees, earliest first.
    pub records: Vec<&'a RunRecord>,
    /// The releases that a `LeaderOnly` stage runs for. Empty for other stages.
    pub members: Vec<GroupMember<'a>>,
    /// For a `finally` stage: how the release ended.
    pub outcome: Option<Outcome>,
}

/// One release that a `LeaderOnly` stage runs for. Templates see it as an entry of the param `followers`.
pub struct GroupMember<'a> {
    /// The release name.
    pub name: String,
    /// The name of the `ReleaseEvent`.
    pub id: String,
    pub time: Timestamp,
    /// `None` if the release has been deleted.
    pub release: Option<&'a ReleaseEvent>,
    /// Whether the member's ordinary stages before this one succeeded. `None` if there are none.
    pub succeeded: Option<bool>,
}

/// Where a stage runs.
#[derive(Debug, PartialEq)]
pub enum WorkerChoice {
    /// The worker's name and, for messages, the param or default that named it.
    Cluster { name: String, by: String },
    /// The name of the placement policy that picks the workers.
    Policy(String),
}

impl<'a> ParamScope<'a> {
    pub fn new(
        calendar: Calendar<'a>,
        release: &'a ReleaseEvent,
        time: Timestamp,
        records: Vec<&'a RunRecord>,
    ) -> Self {
        let (release_params, amendment, name) =
            (release.params(), release.amendment_count(), SeriesKey::of(release).name);
        Self { calendar, release, release_params, amendment, name, time, records, members: Vec::new(), outcome: None }
    }

    /// The same scope with the release's params as they were for `attempt`, before any later Amend.
    pub fn for_attempt(self, attempt: &RunRecord) -> Self {
        Self { release_params: self.release.params_of(attempt), amendment: attempt.amendment, ..self }
    }

    /// The stage's [`worker_setting`] decides, or else the hub's `default`. Results are ignored, so that a run cannot
    /// send a release to another worker.
    pub fn choose_worker(&self, stage: &Stage, default: Option<&str>) -> Result<WorkerChoice, Blocked> {
        let refuse = |message: String| Err(Reason::NoCluster.because(message));
        match (worker_setting(stage, &self.calendar.spec.environments, |key| self.param_value(key)), default) {
            (Some(WorkerSetting { name: "", by, .. }), _) => {
                refuse(format!("{by} is empty: give it a name, or remove it"))
            }
            (Some(WorkerSetting { name, is_policy: true, .. }), _) => Ok(WorkerChoice::Policy(name.to_owned())),
            (Some(WorkerSetting { name, by, .. }), _) => Ok(WorkerChoice::Cluster { name: name.to_owned(), by }),
            (None, Some(name)) => {
                Ok(WorkerChoice::Cluster { name: name.to_owned(), by: "the hub's default".to_owned() })
            }
            (None, None) => refuse(format!(
                "no worker is chosen for stage {0}: set the param _cluster or _cluster_{0}, or _placement",
                stage.name
            )),
        }
    }

    /// All params that a stage on `cluster` sees. Each source below overrides those before it.
    pub fn params(&self, cluster: &str) -> Result<Params, Blocked> {
        check_locked_params(&self.release_params, self.calendar.spec)?;
        self.check_limits()?;
        let (built_ins, fixed) = (self.built_ins(), self.fixed_built_ins(cluster));
        let underscored: Params =
            built_ins.iter().chain(&fixed).map(|(name, param)| (format!("_{name}"), param.clone())).collect();
        let sources = result_sources(&self.records);
        let by_stage = sources.iter().rev().map(|record| (record.pipeline.clone(), Param::Map(results_of(record))));

        let mut params: Params = texts(self.window_params()).collect();
        params.extend(results(sources.iter().copied()));
        params.extend(built_ins);
        params.extend(texts(self.calendar_params()));
        params.extend(texts(self.release_params.iter().copied()));
        params.extend(fixed);
        params.extend(underscored);
        params.insert("_results".to_owned(), Param::Map(by_stage.collect()));
        params.insert("_runs".to_owned(), Param::Map(self.runs_by_stage()));
        params.extend(
            [("_replica", "0"), ("_replicas", "1")]
                .map(|(name, value)| (name.to_owned(), Param::Text(value.to_owned()))),
        );
        params.extend(self.outcome_param());
        params.remove(PREVIOUS);
        Ok(params)
    }

    /// The workers of the last stage with runs whose results this scope has, sorted by name and each once.
    pub fn previous_workers(&self) -> Vec<String> {
        let runs = self.records.iter().filter(|record| !record.is_check() && !record.cluster.is_empty());
        let last = runs.clone().next_back().map(|record| &record.pipeline);
        let workers = runs.filter(|record| Some(&record.pipeline) == last).map(|record| record.cluster.clone());
        Vec::from_iter(std::collections::BTreeSet::from_iter(workers))
    }

    /// The params of a `rollbackRef` on `cluster`: the values in `previous`, and none of this release's own.
    pub fn params_to_restore(&self, previous: Params, cluster: &str) -> Params {
        let mut params: Params = texts(self.window_params()).collect();
        params.extend(previous);
        // A param overrides a built-in, and a result does not.
        for (name, built_in) in self.built_ins() {
            if self.param_value(&name).is_none() || !params.contains_key(&name) {
                params.insert(name, built_in);
            }
        }
        params.extend(self.fixed_built_ins(cluster));
        params
    }

    /// What a `when` reads. Unlike a run's params, `params` has no results, so none can stand in for a param.
    pub fn condition_values(&self) -> Values {
        let mut params: Params = texts(self.window_params()).collect();
        params.extend(self.built_ins());
        params.extend(texts(self.calendar_params().chain(self.release_params.iter().copied())));
        params.extend(self.outcome_param());
        let typed = |(name, param): (String, Param)| {
            let Param::Text(text) = param else { return None };
            let input = self.calendar.spec.inputs.iter().flatten().find(|input| input.name == name);
            Some((name, ParamValue::of(&text, input.map(|input| input.input_type).unwrap_or_default())))
        };
        let results = result_sources(&self.records).into_iter().map(|record| {
            (
                record.pipeline.clone(),
                StageResults { values: record.results.clone(), omitted: record.omitted_results.clone() },
            )
        });
        Values { params: params.into_iter().filter_map(typed).collect(), results: results.collect() }
    }

    fn outcome_param(&self) -> Option<(String, Param)> {
        self.outcome.map(|outcome| (OUTCOME.to_owned(), Param::Text(outcome.to_string())))
    }

    /// The param `_runs`: for each stage, an entry for each of its runs.
    fn runs_by_stage(&self) -> Params {
        let mut stages = BTreeMap::<_, Vec<_>>::new();
        for record in &self.records {
            let fields = [
                ("cluster", Param::Text(record.cluster.clone())),
                ("replica", Param::Text(record.replica.unwrap_or(0).to_string())),
                ("status", Param::Text(status_of(record).to_string())),
                ("results", Param::Map(results_of(record))),
            ];
            let entry = Param::Map(fields.into_iter().map(|(name, field)| (name.to_owned(), field)).collect());
            stages.entry(record.pipeline.clone()).or_default().push(entry);
        }
        stages.into_iter().map(|(stage, runs)| (stage, Param::List(runs))).collect()
    }

    /// The release's value if it has one, or else the calendar's, or else that of the window in the calendar's `hours`.
    fn param_value(&self, name: &str) -> Option<&'a str> {
        let mut params = self.release_params.iter().copied().chain(self.calendar_params()).chain(self.window_params());
        params.find(|param| param.name == name).map(|param| param.value.as_str())
    }

    /// The values of the params that the calendar sets, in `params` or in the window that applies.
    pub fn calendar_values(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.calendar_params().chain(self.window_params()).map(|param| param.value.as_str())
    }

    fn calendar_params(&self) -> impl Iterator<Item = &'a api::Param> + use<'a> {
        self.calendar.definition.default_params.iter()
    }

    fn window_params(&self) -> &'a [api::Param] {
        self.calendar.definition.local_time_rules.as_ref().map_or(&[], |rules| rules.window_params(self.time))
    }

    /// A release that goes back has the old one's, since that may be part of what was built, as in an image's tag.
    fn id(&self) -> String {
        self.release.execution().go_back.as_ref().map_or_else(|| self.release.name_any(), |it| it.release.clone())
    }

    /// The param that the calendar's `versionParam` names, or else the result.
    pub fn version(&self) -> Option<String> {
        let name = self.calendar.version_param();
        let result = || result_sources(&self.records).into_iter().find_map(|record| record.results.get(name));
        let version = self.param_value(name).map(str::to_owned).or_else(|| Some(result()?.to_string()));
        version.filter(|it| !it.is_empty()).map(|it| short_version(&it))
    }

    fn built_ins(&self) -> Params {
        let values = [
            ("calendar", self.release.spec.calendar.clone()),
            ("namespace", self.release.namespace().unwrap_or_default()),
            ("name", self.name.clone()),
            ("id", self.id()),
            ("group", self.release.spec.group.clone().unwrap_or_default()),
        ];
        values.into_iter().map(|(name, value)| (name.to_owned(), Param::Text(value))).collect()
    }

    /// The built-ins that no param overrides.
    fn fixed_built_ins(&self, cluster: &str) -> Params {
        let mut fixed = Params::from([
            ("time".to_owned(), self.local_time(self.time)),
            ("tekton_id".to_owned(), Param::Text(cluster.to_owned())),
        ]);
        if let Some(earliest) = self.members.iter().map(|member| member.time).min() {
            fixed.insert("minTime".to_owned(), self.local_time(earliest));
            fixed.insert(
                "followers".to_owned(),
                Param::List(self.members.iter().map(|member| self.member_fields(member)).collect()),
            );
        }
        fixed
    }

    fn member_fields(&self, member: &GroupMember) -> Param {
        let mut fields = member.release.map(|release| own_values(release, release.params())).unwrap_or_default();
        fields
            .retain(|name, _| !self.calendar.spec.params.iter().any(|entry| entry.locked && entry.param.name == *name));
        fields.insert("name".to_owned(), Param::Text(member.name.clone()));
        fields.insert("id".to_owned(), Param::Text(member.id.clone()));
        fields.insert("time".to_owned(), self.local_time(member.time));
        fields.remove("status");
        fields.extend(member.succeeded.map(|succeeded| ("status".to_owned(), Param::Bool(succeeded))));
        Param::Map(fields)
    }

    fn local_time(&self, time: Timestamp) -> Param {
        let rules = self.calendar.definition.local_time_rules.as_ref();
        Param::Time(rules.map_or_else(|| time.to_zoned(TimeZone::UTC), |rules| rules.local(time)))
    }

    fn check_limits(&self) -> Gate {
        check_params_size("release", self.release_params.iter().copied())?;
        check_params_size("calendar", self.calendar_params())?;
        // If even the names of the omitted results were dropped, the hub cannot tell whether a stage needs one.
        match self
            .records
            .iter()
            .find(|run| run.status == RunStatus::Completed && run.omitted_results == [TOO_MANY_RESULTS])
        {
            Some(run) => Err(Reason::ResultTooLarge.because(format!(
                "stage {} returned too many results to keep: return fewer, and create a new release",
                run.pipeline
            ))),
            None => Ok(()),
        }
    }
}

/// The results of the release's own stages, overridden by `params`.
fn own_values(release: &ReleaseEvent, params: Vec<&api::Param>) -> Params {
    let own: Vec<_> = release.execution().done_records().filter(|record| !record.shared).collect();
    let mut values = results(result_sources(&own).into_iter());
    values.extend(texts(params));
    values
}

/// The value of `_previous` for a stage: the params that a completed release last ran with, and its results.
pub fn values_of_completed(release: &ReleaseEvent) -> Param {
    let mut runs =
        release.execution().pipeline_runs.iter().filter(|it| !it.shared && it.is_main_attempt() && it.may_have_run());
    Param::Map(own_values(release, runs.next_back().map_or_else(|| release.params(), |last| release.params_of(last))))
}

/// The value of `_previous` for a rollback: the params and results of the run that deployed to `target`. `calendar` is
/// the calendar's params in that deployment's revision.
pub fn values_of_deployed(deployment: &Deployment, target: &DeploymentTarget, calendar: &[api::Param]) -> Param {
    let too_large = |name: &str| {
        Param::Unavailable(format!("{name} of release {} was too large to keep on record", deployment.release))
    };
    if deployment.omitted == [TOO_MANY_RESULTS] {
        return too_large("a value");
    }
    let seen = deployment.results.iter().filter(|(name, _)| !target.unseen.contains(name));
    let results = seen.chain(&target.results).filter(|(name, _)| !name.starts_with('_'));
    let mut values: Params = results.map(|(name, value)| (name.clone(), from_result(value))).collect();
    values.extend(texts(calendar));
    values.extend(deployment.omitted.iter().map(|name| (name.clone(), too_large(name))));
    values.extend(texts(&deployment.params));
    Param::Map(values)
}

/// Closed if the params are too large. `whose` is "release" or "calendar", for the message.
pub fn check_params_size<'p>(whose: &str, params: impl Iterator<Item = &'p api::Param>) -> Gate {
    let bytes: usize = params.map(|param| api::stored_size(&param.name) + api::stored_size(&param.value)).sum();
    wait_if(bytes > MAX_PARAM_BYTES, || {
        Reason::InvalidParams
            .because(format!("the {whose}'s spec.params take {bytes} bytes as JSON: shorten them to 256 KiB"))
    })
}

/// The results as params. The earliest stage wins, and no result sets a name that starts with `_`.
fn results<'a>(records: impl DoubleEndedIterator<Item = &'a RunRecord>) -> Params {
    records.rev().flat_map(results_of).filter(|(name, _)| !name.starts_with('_')).collect()
}

/// For each stage, the record whose results become params. Of several runs, that is the first that completed, or else
/// the first.
fn result_sources<'a>(records: &[&'a RunRecord]) -> Vec<&'a RunRecord> {
    let stages = records.chunk_by(|one, next| one.pipeline == next.pipeline);
    stages
        .filter_map(|runs| runs.iter().find(|run| status_of(run) == RunStatus::Completed).or(runs.first()))
        .copied()
        .collect()
}

/// The status as later stages see it.
fn status_of(record: &RunRecord) -> RunStatus {
    if record.completed_elsewhere() { RunStatus::Completed } else { record.status }
}

fn results_of(record: &RunRecord) -> Params {
    let omitted = record.omitted_results.iter().map(|name| {
        let stage = &record.pipeline;
        let why =
            format!("result {name} of stage {stage} was too large to keep: set a param of that name on the release");
        (name.clone(), Param::Unavailable(why))
    });
    record.results.iter().map(|(name, value)| (name.clone(), from_result(value))).chain(omitted).collect()
}

fn from_result(value: &ResultValue) -> Param {
    let text = |text: &String| Param::Text(text.clone());
    match value {
        ResultValue::Text(value) => text(value),
        ResultValue::Array(items) => Param::List(items.iter().map(text).collect()),
        ResultValue::Object(fields) => {
            Param::Map(fields.iter().map(|(key, field)| (key.clone(), text(field))).collect())
        }
    }
}

fn texts<'a>(params: impl IntoIterator<Item = &'a api::Param>) -> impl Iterator<Item = (String, Param)> {
    params.into_iter().map(|param| (param.name.clone(), Param::Text(param.value.clone())))
}
