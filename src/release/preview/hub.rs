//! Runs a preview: moves the clock, and plays the users, the approvers and Tekton around the real controller.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::{Resource, ResourceExt};
use serde_json::Value;

use super::fake_servers::{FakeServers, InitialObjects, answer_without_run, run_after_request};
use super::outcome::{Forecast, UnrenderedQuery};
use super::scenario::Scenario;
use crate::api::{
    Reason, ReleaseAction, ReleaseActionSpec, ReleaseEvent, ResultValue, Results, RunPhase, TemplateKind, Verb, Waiting,
};
use crate::checks::Reading;
use crate::fleet::RunKey;
use crate::release::controller::input::Input;
use crate::release::controller::job::Job;
use crate::release::controller::state_machine::ReleaseController;
use crate::release::effects::request::{Answer, Query, Request};
use crate::release::model::key::ReconcileKey;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::release::model::time::time_after;
use crate::release::model::writes::{Write, Written};
use crate::runtime::conditions::whole_seconds;
use crate::runtime::controller::Controller;
use crate::runtime::object::{Key, Object, Version};
use crate::runtime::object_watch::Lookup;
use crate::runtime::watch::Change;
use crate::tekton::{Run, StopMode, TasksSummary, declared_params};

/// How long after the last change the preview honours the controller's own wake-up times. Later ones are retries of
/// what cannot work, so from then on only the times that statuses name count.
const RETRY_WINDOW: SignedDuration = SignedDuration::from_mins(2);

/// No input may keep a preview going for ever.
const MAX_DECISIONS: usize = 5_000_000;

/// Runs the scenario until nothing more can happen.
pub fn forecast(scenario: &Scenario) -> Result<Forecast, String> {
    let mut hub = PreviewHub::new(scenario);
    for _ in 0..MAX_DECISIONS {
        if hub.step() {
            continue;
        }
        // A status names the end of its checks, but not the time of each sample.
        let is_in_window =
            |time: &Timestamp| time.duration_since(hub.last_change) <= RETRY_WINDOW || hub.is_verifying();
        let wake_at = hub.controller.next_due().filter(is_in_window);
        match wake_at.into_iter().chain(hub.next_event()).min() {
            Some(time) => hub.advance_to(time),
            None => return Ok(hub.forecast),
        }
    }
    Err("there is too much to plan at once: give fewer releases".to_owned())
}

struct PreviewHub<'a> {
    scenario: &'a Scenario,
    controller: ReleaseController,
    servers: FakeServers,
    forecast: Forecast,
    now: Timestamp,
    /// When a release or a run last changed, or a wait ended.
    last_change: Timestamp,
    /// The releases that have yet to be created, with their times. The next is at the end.
    future_releases: Vec<(Timestamp, ReleaseEvent)>,
    run_end_times: BTreeMap<RunKey, Timestamp>,
    /// Each state in which a release has asked for approval, and been sent one.
    answered_requests: BTreeSet<(Key, String)>,
}

impl<'a> PreviewHub<'a> {
    fn new(scenario: &'a Scenario) -> Self {
        let created_at = |release: &ReleaseEvent| release.creation_timestamp().map_or(scenario.start, |time| time.0);
        let mut future_releases: Vec<_> =
            scenario.releases.iter().map(|release| (created_at(release), release.clone())).collect();
        future_releases.sort_by_key(|(time, _)| *time);
        future_releases.reverse();
        let mut hub = Self {
            scenario,
            controller: ReleaseController::new("preview".to_owned(), scenario.default_cluster.clone()),
            servers: FakeServers::default(),
            forecast: Forecast::default(),
            now: scenario.start,
            last_change: scenario.start,
            future_releases,
            run_end_times: BTreeMap::new(),
            answered_requests: BTreeSet::new(),
        };
        hub.create_initial_objects();
        hub.advance_to(scenario.start);
        hub
    }

    fn create_initial_objects(&mut self) {
        let scenario = self.scenario;
        let objects = InitialObjects {
            releases: Vec::new(),
            calendars: self.create_all(&scenario.calendars),
            freezes: self.create_all(&scenario.freezes),
            namespaces: self.create_all(&scenario.namespaces),
            workers: self.create_all(&scenario.workers),
            policies: self.create_all(&scenario.policies),
            cluster_policies: self.create_all(&scenario.cluster_policies),
            profiles: self.create_all(&scenario.profiles),
            webhooks: self.create_all(&scenario.webhooks),
        };
        self.servers.inbox.extend(objects.into_first_lists(Version(self.servers.version)));
    }

    fn create_all<K: Resource + Clone>(&mut self, objects: &[K]) -> Vec<Arc<K>> {
        objects.iter().map(|object| self.servers.create(object.clone(), self.now)).collect()
    }

    /// Lets the controller observe one input or make one decision. Returns `false` if it has nothing to do for now.
    fn step(&mut self) -> bool {
        let jobs = match self.servers.inbox.pop_front() {
            Some(input) => Some(self.controller.observe(input, self.now)),
            None => self.controller.decide(self.now),
        };
        jobs.map(|jobs| jobs.into_iter().for_each(|job| self.execute(job))).is_some()
    }

    fn is_verifying(&self) -> bool {
        let mut waits = self.forecast.releases.values().flat_map(|release| release.stage_waits());
        waits.any(|(_, wait)| Reason::Verifying.is(wait) && wait.until.as_ref().is_some_and(|end| end.0 > self.now))
    }

    /// The next time at which a release is created, a run ends, or a status says that its wait ends.
    fn next_event(&self) -> Option<Timestamp> {
        let waits = self.forecast.releases.values().flat_map(|release| release.stage_waits());
        let waits = waits.filter_map(|(_, wait)| Some(wait.until.as_ref()?.0));
        let next_release = self.future_releases.last().map(|(time, _)| *time);
        waits.filter(|time| *time > self.now).chain(next_release).chain(self.run_end_times.values().copied()).min()
    }

    /// Sets the clock, creates the releases that are due, and lets the runs that are due succeed.
    fn advance_to(&mut self, time: Timestamp) {
        if self.next_event().is_some_and(|event| event <= time) {
            self.last_change = time;
        }
        self.now = self.now.max(time);
        while let Some((_, mut release)) = self.future_releases.pop_if(|(time, _)| *time <= self.now) {
            // An `approvalPolicy` needs an author, and nobody knows yet who will create the release.
            if release.authors().next().is_none() {
                release.spec.requested_by = Some("preview".to_owned());
            }
            let release = self.servers.create(release, self.now);
            self.record_release(&release);
            self.servers.inbox.push_back(Input::Releases(Change::Applied(release)));
        }
        for (key, _) in self.run_end_times.extract_if(.., |_, time| *time <= self.now).collect::<Vec<_>>() {
            let Some(run) = self.servers.run(&key) else { continue };
            let (results, completion_time) = (self.results_of(&run), Some(whole_seconds(self.now)));
            self.store_run(Run { phase: RunPhase::Succeeded, completion_time, results, ..run });
        }
    }

    fn execute(&mut self, job: Job) {
        let input = match job {
            Job::Write(key, write, _) => Input::Done(key, Ok(self.apply_write(write))),
            Job::CleanUp(key, _) => {
                self.servers.delete_run(&key);
                Input::Done(ReconcileKey::Run(key), Ok(Written::Nothing))
            }
            Job::Send(key, request) => Input::Answered(key, request.id(), self.answer(&request)),
            Job::CallWebhook(key, question) => {
                self.forecast.has_skipped_webhooks = true;
                Input::WebhookReplied(key, question.id, Ok(question.neutral_reply()))
            }
            Job::WatchTemplates(source) => Input::Templates(source.clone(), self.find_templates(&source)),
            _ => return,
        };
        self.servers.inbox.push_back(input);
    }

    fn apply_write(&mut self, write: Write) -> Written {
        let written = self.servers.apply_write(write, self.now);
        match &written {
            Written::Release(release) => self.record_release(release),
            Written::Calendar(calendar) => _ = self.forecast.calendars.insert(calendar.key(), calendar.clone()),
            _ => {}
        }
        written
    }

    /// Adds a release's new state to the forecast, with each wait that is new, and approves what it has on offer.
    fn record_release(&mut self, release: &Arc<ReleaseEvent>) {
        let before = self.forecast.releases.insert(release.key(), release.clone());
        self.last_change = self.now;
        let mut offered = BTreeSet::new();
        for (stage, wait) in release.stage_waits() {
            let waits = self.forecast.waits.entry((release.key(), stage.to_owned())).or_default();
            let digest = digest_to_approve(release, wait);
            let is_listed = |listed: &Waiting| Reason::Approval.is(listed) && listed.digest == wait.digest;
            if digest.is_some() && !Reason::Approval.is(wait) && !waits.iter().any(is_listed) {
                waits.push(Waiting { reason: Reason::Approval.to_string(), ..wait.clone() });
            }
            if before.iter().flat_map(|old| old.stage_waits()).all(|old| old != (stage, wait)) {
                waits.push(wait.clone());
            }
            if let Some(digest) = digest.filter(|digest| offered.insert(*digest)) {
                self.approve(release, digest, &wait.message);
            }
        }
    }

    /// Has a further person approve, unless the last one's approval has yet to show in the release's status.
    fn approve(&mut self, release: &ReleaseEvent, digest: &str, message: &str) {
        // A group keeps the approvals of a shared stage. Its members show their number only in the message.
        let given: usize = release.execution().approvals.iter().map(|approval| approval.by.len()).sum();
        if !self.answered_requests.insert((release.key(), format!("{digest} {given} {message}"))) {
            return;
        }
        let approver = format!("approver-{}", self.servers.version);
        let spec = ReleaseActionSpec::on(release, Verb::Approve, &approver);
        let mut action = ReleaseAction::new(&approver, ReleaseActionSpec { digest: Some(digest.to_owned()), ..spec });
        action.metadata.namespace = release.namespace();
        let action = self.servers.create(action, self.now);
        self.servers.inbox.push_back(Input::Actions(Change::Applied(action)));
    }

    /// Plays the executor and the worker. A run is really rendered, so that a preview shows a template's mistakes.
    fn answer(&mut self, request: &Request) -> Answer {
        let (key, pipelines) = (request.id().run, &self.scenario.pipelines);
        if let Request::Query(query) = request {
            return self.sample(key.run, query);
        }
        let params_of = |pipeline: &str| declared_params(pipelines.get(pipeline));
        if let Some(answer) = answer_without_run(request, &TasksSummary::default(), params_of) {
            return answer;
        }
        let run = match (request, self.servers.run(&key)) {
            (Request::Create(spec), None)
                if let Some(pipeline) = spec.pipeline_with_omitted_params()
                    && let Err(why) = spec.expandable.check_not_declared(pipeline, &params_of(pipeline)) =>
            {
                return Answer::Postponed(Reason::InvalidParams, why);
            }
            (Request::Create(spec), None) => match spec.manifest() {
                Ok(manifest) => {
                    self.forecast.runs.insert(key.run.name.clone(), manifest.body);
                    run_after_request(request, Run { uid: format!("run-{}", self.servers.version), ..Run::default() })
                }
                Err(why) => return Answer::Unrenderable(why),
            },
            (_, None) => return Answer::Absent,
            (Request::Start(_), Some(run)) => {
                let durations = &self.scenario.durations;
                let duration = durations.get(&run.identity.stage).or(durations.get("")).copied().unwrap_or_default();
                self.run_end_times.insert(key, time_after(self.now, duration));
                Run { start_time: Some(whole_seconds(self.now)), ..run_after_request(request, run) }
            }
            // A run of a preview has no tasks to wait for, so it ends at once.
            (Request::Withdraw(_) | Request::Cancel(..), Some(run)) => {
                self.run_end_times.remove(&key);
                Run {
                    is_withdrawn: run.is_spec_pending,
                    is_spec_pending: false,
                    stop: StopMode::AtOnce,
                    phase: RunPhase::Cancelled,
                    ..run
                }
            }
            (_, Some(run)) => run,
        };
        Answer::Run(self.store_run(run))
    }

    /// Every check passes, so that the stages after it are previewed even if its query does not render.
    fn sample(&mut self, owner: Key, query: &Query) -> Answer {
        let (check, unrendered) = (&query.check, &mut self.forecast.unrendered_queries);
        if unrendered.iter().all(|known| (&known.owner, &known.check) != (&owner, check)) {
            unrendered.extend(query.text().err().map(|why| UnrenderedQuery { owner, check: check.clone(), why }));
        }
        Answer::Sample(Ok(Reading::of(check.min.or(check.max).unwrap_or_default())))
    }

    fn store_run(&mut self, run: Run) -> Arc<Run> {
        self.last_change = self.now;
        self.servers.store_run(run)
    }

    /// The scenario's results for the run's stage, and a placeholder for each other that its Pipeline declares.
    fn results_of(&self, run: &Run) -> Results {
        let (stage, manifest) = (&run.identity.stage, self.forecast.runs.get(&run.key.name));
        let reference =
            manifest.and_then(|it| it.pointer("/spec/pipelineRef")).filter(|it| it.get("resolver").is_none());
        let named = || self.scenario.pipelines.get(reference?.get("name")?.as_str()?);
        let pipeline = manifest.and_then(|manifest| manifest.pointer("/spec/pipelineSpec")).or_else(named);
        let declared = pipeline.and_then(|pipeline| pipeline.get("results")?.as_array()).into_iter().flatten();
        let placeholder = |result: &Value| {
            let name = result.get("name")?.as_str()?;
            let text = format!("<{stage}.{name}>");
            let is_a_list = result.get("type").is_some_and(|kind| kind == "array");
            Some((name.to_owned(), if is_a_list { ResultValue::Array(vec![text]) } else { ResultValue::Text(text) }))
        };
        declared.filter_map(placeholder).chain(self.scenario.results.get(stage).cloned().unwrap_or_default()).collect()
    }

    fn find_templates(&self, TemplateSource { kind, key }: &TemplateSource) -> Lookup<Arc<Templates>> {
        fn find<'a, K: Object>(objects: &'a [K], key: &Key) -> Option<&'a K> {
            objects.iter().find(|object| object.key() == *key)
        }
        let found = match kind {
            TemplateKind::ConfigMap => find(&self.scenario.config_maps, key).map(Templates::from_config_map),
            TemplateKind::Secret => find(&self.scenario.secrets, key).map(Templates::from_secret),
        };
        found.map_or(Lookup::Missing, |templates| Lookup::Found(Arc::new(templates)))
    }
}

/// With environments, a release is approved while it still waits for something else. Otherwise the order of the
/// approvals, and not the calendar, would decide which candidate enters when a window opens.
fn digest_to_approve<'a>(release: &ReleaseEvent, wait: &'a Waiting) -> Option<&'a str> {
    let has_environments = release.stages().iter().any(|stage| stage.environment.is_some());
    wait.digest.as_deref().filter(|_| has_environments || Reason::Approval.is(wait))
}
