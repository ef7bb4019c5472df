//! Everything that one attempt's PipelineRun is made from.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Value, json};

use super::expansion::ExpandableValues;
use super::params::{PREVIOUS, ParamScope};
use super::placement_request::PlacementRequest;
use super::source::{RunSource, check_available, settings_for};
use crate::api::names::{Digest, slug, unique_name};
use crate::api::{OwnerKind, PipelineRef, ReleaseRevision, RunSettings, Verify};
use crate::fleet::RunKey;
use crate::follower::ApprovedDefinitions;
use crate::release::model::validation::OUTCOME;
use crate::release::model::wait::Blocked;
use crate::runtime::object::Object;
use crate::tekton::{self, RunIdentity, RunManifest, apply_run_settings};
use crate::template::{Param, Params, reports_missing_param};

/// The length of a digest in hex digits. At 128 bits, nobody can craft two runs that share an approval.
pub const DIGEST_LENGTH: usize = 32;

/// The inputs of one run. The planner fixes them, and the executor renders them with [`Self::manifest`], so that a slow
/// template delays no plan.
#[derive(Clone, Debug)]
pub struct RunSpec {
    pub key: RunKey,
    pub identity: RunIdentity,
    /// How many runs the stage has, if it has several.
    pub replicas: Option<i32>,
    pub target: RunTarget,
    /// The environment of the stage that the run performs or undoes.
    pub environment: Option<String>,
    pub is_finally: bool,
    /// Whether the run's release goes back without gates, so that it passes freezes, pauses and checks.
    pub is_ungated: bool,
    /// Whether the run reads `_previous`, and that has a value.
    has_previous: bool,
    /// Whether the run is the rollback of a stage whose policy sets `disableFollowerScheduling`.
    pub is_rollback_without_followers: bool,
    /// Whether the template comes from a Secret. If so, the hub hides the worker's errors, which may quote it.
    pub is_secret: bool,
    pub origin: ParamOrigin,
    /// `Some` if an approval covers the run. The inner value is the revision with the followed definitions that were
    /// approved, if there are any.
    pub approval: Option<Option<Arc<ReleaseRevision>>>,
    /// Whether the run may also use followed definitions that `approval` lacks, in their current text.
    pub allows_other_followers: bool,
    /// Whether Kueue took charge of the last attempt's run. If so, the executor first makes a dry run, even on a worker
    /// that is not known to have Kueue.
    pub expects_kueue: bool,
    pub expandable: Arc<ExpandableValues>,
    source: Arc<RunSource>,
    /// The calendar's `runDefaults`, with the stage's `run`.
    settings: Arc<RunSettings>,
    params: Arc<Params>,
}

/// Where a run's params come from. The attempt's record keeps this, so that a rollback gets the same params.
#[derive(Clone, Debug)]
pub struct ParamOrigin {
    /// `None` until the owner is sealed.
    pub revision: Option<String>,
    /// How many of the release's amendments apply.
    pub amendment: i32,
    /// For a group's run, the member whose params it gets.
    pub leader: Option<String>,
}

/// Where a run goes.
#[derive(Clone, Debug)]
pub enum RunTarget {
    /// A named worker. `by` says what named it, for messages.
    Named { cluster: String, by: String },
    /// A policy picks the workers. The spec stands for the whole stage until [`RunSpec::for_run`] gives it one.
    Placed(Arc<PlacementRequest>),
}

impl RunSpec {
    /// This fills in the cluster and the digest of `identity`. `previous` gives the value of `_previous`.
    pub fn new(
        scope: &ParamScope,
        source: RunSource,
        target: RunTarget,
        mut identity: RunIdentity,
        revision: Option<String>,
        previous: impl FnOnce() -> Result<Option<Param>, Blocked>,
    ) -> Result<Self, Blocked> {
        let (cluster, approval_target) = match &target {
            RunTarget::Named { cluster, .. } => (cluster.as_str(), cluster),
            RunTarget::Placed(placement_request) => ("", &placement_request.approval_target),
        };
        // `_previous` changes when an earlier release ends. Take it only if the run reads it, so that no other run's
        // digest changes with it.
        let previous = source.reads_previous().then(previous).transpose()?.flatten();
        let has_previous = previous.is_some();
        let mut params = source.params(scope, cluster, previous)?;
        let expandable = Arc::new(ExpandableValues::among(&params, scope.calendar_values()));
        if source.pipeline_ref().is_some() {
            params.retain(|name, _| !name.starts_with('_') || name == OUTCOME && scope.outcome.is_some());
            params.values().try_for_each(check_available)?;
        }
        let stage = scope.calendar.spec.stage(&identity.stage);
        let settings = settings_for(scope.calendar.spec, stage, &source, identity.rollback.is_some());
        identity.cluster = cluster.to_owned();
        identity.digest = digest(&identity, approval_target, &source, &settings, &params);
        let key = RunKey::new(&identity.cluster, scope.release.key().sibling(&run_name(&identity)));
        let leader = scope.release.metadata.name.clone().filter(|_| identity.owner_kind == OwnerKind::Group);
        Ok(Self {
            environment: stage.and_then(|stage| stage.environment.clone()),
            is_finally: scope.calendar.spec.is_finally(&identity.stage),
            is_ungated: scope.release.execution().goes_back_without_gates(),
            allows_other_followers: identity.rollback.is_some(),
            has_previous,
            settings: Arc::new(settings),
            key,
            identity,
            replicas: None,
            target,
            is_rollback_without_followers: false,
            is_secret: matches!(source, RunSource::Template(_)) && !scope.calendar.spec.secret_templates.is_empty(),
            origin: ParamOrigin { revision, amendment: scope.amendment, leader },
            approval: None,
            expects_kueue: false,
            expandable,
            source: Arc::new(source),
            params: Arc::new(params),
        })
    }

    /// The spec for one run of a placed stage. It keeps the stage's digest, since that is what was approved.
    pub fn for_run(&self, identity: RunIdentity, replicas: Option<i32>) -> Self {
        let key = RunKey::new(&identity.cluster, self.key.run.sibling(&run_name(&identity)));
        Self { key, identity, replicas, ..self.clone() }
    }

    /// The rollback of a stage with several runs undoes all of a worker's at once. A `rollbackRef` is then replica 0 of
    /// 1, as a rollback template is.
    pub fn give_replica_params(&mut self) {
        let numbers = [("_replica", "0"), ("_replicas", "1")];
        Arc::make_mut(&mut self.params).extend(numbers.map(|(name, it)| (name.to_owned(), Param::Text(it.to_owned()))));
    }

    /// The same spec, covered by an approval. The digest then includes the approved `followers`, so a run that was
    /// created from other definitions is out of date.
    pub fn approved_with(&self, followers: Option<Arc<ReleaseRevision>>) -> Self {
        let mut spec = self.clone();
        if let Some(followers) = &followers {
            spec.identity.digest = Digest::of(&[&self.identity.digest, &followers.key().name]);
            spec.identity.digest.truncate(DIGEST_LENGTH);
        }
        Self { approval: Some(followers), ..spec }
    }

    /// The followed definitions that the run may use, if an approval covers it.
    pub fn approved_definitions(&self) -> Option<ApprovedDefinitions<'_>> {
        let definitions = self.approval.as_ref()?.as_ref().map_or(&[][..], |revision| &revision.spec.followers);
        Some(ApprovedDefinitions { definitions, allows_others: self.allows_other_followers })
    }

    /// Whether the executor must copy the run's followers to its worker before it creates the run.
    pub fn needs_followers_copied(&self) -> bool {
        !self.is_rollback_without_followers
            && self.placement_request().is_none_or(|request| !request.policy.spec.disable_follower_scheduling)
    }

    /// Whether this stands for a stage's `verify`, and so for no run.
    pub fn is_check(&self) -> bool {
        matches!(*self.source, RunSource::Checks(_))
    }

    /// Whether the run may go to a worker that is paused.
    pub fn passes_pauses(&self) -> bool {
        self.is_finally || self.is_ungated
    }

    /// False for a placed stage, whose runs get their workers later, and for a stage's `verify`.
    pub fn has_worker(&self) -> bool {
        self.placement_request().is_none() && !self.is_check()
    }

    /// The checks that must pass after each wave of the stage.
    pub fn checks_after_wave(&self) -> Option<&Verify> {
        let rollout = self.placement_request()?.policy.spec.rollout.as_ref()?;
        rollout.verify.as_ref().filter(|_| !self.is_finally && !self.is_ungated)
    }

    pub fn has_template(&self) -> bool {
        matches!(*self.source, RunSource::Template(_))
    }

    /// The name of the run's Pipeline, if the run omits params that Tekton would expand. The executor must then check
    /// that the Pipeline declares none of them.
    pub fn pipeline_with_omitted_params(&self) -> Option<&str> {
        let name = self.source.pipeline_ref()?.local_name()?;
        self.params.keys().any(|param| self.expandable.has_param(param)).then_some(name)
    }

    /// Whether the run is a `rollbackRef`'s, or its template mentions `_previous`.
    pub fn reads_previous(&self) -> bool {
        self.source.reads_previous()
    }

    /// Whether `error`, from [`Self::manifest`], says that the run needs a `_previous` that it lacks.
    pub fn failed_for_lack_of_previous(&self, error: &str) -> bool {
        !self.has_previous && (!self.has_template() || reports_missing_param(error, PREVIOUS)) && self.reads_previous()
    }

    pub fn placement_request(&self) -> Option<&Arc<PlacementRequest>> {
        if let RunTarget::Placed(request) = &self.target { Some(request) } else { None }
    }

    /// The version of `tekton.dev` that the run is written in, as far as that can be told without rendering.
    pub fn tekton_version(&self) -> &'static str {
        match &*self.source {
            RunSource::Template(template) if is_written_in_v1beta1(template.source()) => "v1beta1",
            _ => tekton::VERSION,
        }
    }

    /// The stage's params, plus those that differ between the runs of a placed stage.
    fn params(&self) -> Params {
        let (cluster, mut params) = (&self.identity.cluster, (*self.params).clone());
        let replica_of = self.identity.replica.zip(self.replicas);
        let numbers =
            replica_of.into_iter().flat_map(|(replica, replicas)| [("_replica", replica), ("_replicas", replicas)]);
        let mut per_run = vec![("tekton_id", cluster.clone())];
        per_run.extend(self.has_template().then(|| ("_tekton_id", cluster.clone())));
        per_run.extend(numbers.map(|(name, number)| (name, number.to_string())));
        params.extend(per_run.into_iter().map(|(name, value)| (name.to_owned(), Param::Text(value))));
        params
    }

    /// Renders the PipelineRun. This can be slow, so only the executor calls it.
    pub fn manifest(&self) -> Result<RunManifest, String> {
        let params = self.params();
        let in_template = |error| format!("template {}: {error}", self.identity.pipeline());
        let mut document = match &*self.source {
            RunSource::Template(template) => {
                let document = template.render(&params).map_err(|error| error.to_string())?;
                self.expandable
                    .check_not_printed(&document, &params, |it| template.render(&it).ok())
                    .map_err(in_template)?;
                document
            }
            RunSource::Checks(_) => return Err("a stage with verify has no run".to_owned()),
            RunSource::Restore(_) if !self.has_previous => {
                return Err("a rollbackRef runs with the params and results of _previous".to_owned());
            }
            RunSource::Pipeline(pipeline) | RunSource::Restore(pipeline) => {
                if pipeline.resolver.is_some() {
                    self.expandable.check_none_for_resolver(pipeline, params.keys())?;
                }
                let safe = params.iter().filter(|(name, _)| !self.expandable.has_param(name));
                RunManifest::document_for_pipeline(pipeline, safe.map(|(name, param)| (name.clone(), to_tekton(param))))
            }
        };
        apply_run_settings(&mut document, &self.settings).map_err(in_template)?;
        let manifest = RunManifest::new(document, &self.key.run, &self.identity).map_err(in_template)?;
        Ok(manifest.marked_for_the_record(self.is_secret))
    }
}

/// Whether v1beta1 is the only version that the template names outside YAML comments. A step's script may name either
/// version. In doubt this is false, which rules out no worker.
fn is_written_in_v1beta1(template: &str) -> bool {
    let code = template.lines().filter_map(|line| line.split('#').next());
    let versions: Vec<_> = code.flat_map(|line| line.split("tekton.dev/v1").skip(1)).collect();
    !versions.is_empty() && versions.iter().all(|rest| rest.starts_with("beta1"))
}

/// An attempt always gets the same name, so creating it twice makes one run. The name depends on the round, so a
/// reopened release never claims a run that it gave up when it finished.
fn run_name(identity: &RunIdentity) -> String {
    let readable = format!("{}-{}", run_name_prefix(&identity.owner), slug(identity.pipeline(), 19));
    let [attempt, replica, round] =
        [identity.attempt, identity.replica.unwrap_or(0), identity.round].map(|number| number.to_string());
    let direction = if identity.rollback.is_some() { "rollback" } else { "run" };
    unique_name(&readable, &[&identity.key, &identity.stage, &attempt, &identity.cluster, &replica, direction, &round])
}

/// How the names of all of an owner's runs begin.
pub fn run_name_prefix(owner: &str) -> String {
    slug(owner, 30)
}

/// The digest covers the owner, the stage, its target, its Pipeline or template, its settings and its params. It is the
/// same for every attempt.
fn digest(identity: &RunIdentity, target: &str, source: &RunSource, settings: &RunSettings, params: &Params) -> String {
    let (kind, text) = match source {
        RunSource::Pipeline(PipelineRef { name: Some(name), api_version: None, resolver: None, .. }) => {
            ("pipeline", name.into())
        }
        RunSource::Pipeline(pipeline) | RunSource::Restore(pipeline) => {
            ("pipelineRef", json!(pipeline).to_string().into())
        }
        RunSource::Checks(verify) => ("verify", json!(verify).to_string().into()),
        RunSource::Template(template) => ("template", Cow::Borrowed(&**template.source())),
    };
    let params = params.iter().map(|(name, param)| (name.clone(), to_json(param))).collect::<Value>().to_string();
    let settings = (!settings.0.is_empty()).then(|| json!(settings).to_string());
    let parts = [&identity.key, &identity.stage, identity.pipeline(), target, kind, &text, &params];
    let mut digest = Digest::of(&Vec::from_iter(parts.into_iter().chain(settings.as_deref())));
    digest.truncate(DIGEST_LENGTH);
    digest
}

/// Tekton's arrays hold only strings, so a list of maps, such as `followers`, is passed as JSON text.
fn to_tekton(param: &Param) -> Value {
    match to_json(param) {
        Value::Array(items) if !items.iter().all(Value::is_string) => json!(Value::Array(items).to_string()),
        other => other,
    }
}

fn to_json(param: &Param) -> Value {
    match param {
        Param::Text(text) => json!(text),
        Param::Bool(truth) => json!(truth),
        Param::Time(time) => json!(time.timestamp()),
        Param::List(items) => items.iter().map(to_json).collect(),
        Param::Map(fields) => fields.iter().map(|(key, field)| (key.clone(), to_json(field))).collect(),
        Param::Unavailable(_) => Value::Null,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_template_that_names_no_other_version_needs_v1beta1() {
        let cases = [
            ("apiVersion: tekton.dev/v1beta1", true),
            (r#"{"apiVersion": "tekton.dev/v1beta1"}"#, true),
            ("apiVersion: tekton.dev/v1beta1 # soon tekton.dev/v1", true),
            ("# was tekton.dev/v1beta1\napiVersion: tekton.dev/v1", false),
            ("{{/* was tekton.dev/v1beta1 */}}\napiVersion: tekton.dev/v1", false),
            ("apiVersion: tekton.dev/v1\nscript: kubectl get --raw /apis/tekton.dev/v1beta1", false),
            ("apiVersion: {{ .api }} # or tekton.dev/v1beta1", false),
        ];
        for (template, expected) in cases {
            assert_eq!(is_written_in_v1beta1(template), expected, "{template}");
        }
    }
}
