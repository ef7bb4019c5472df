//! A controller with fake servers, for scenarios that take a release through several steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::Resource;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::controller::synced_controller;
use super::objects::{at_second, from_json};
use crate::api::{Phase, ReleaseCalendarStatus, ReleaseEvent, RunPhase};
use crate::api::{ReleaseActionStatus, ReleaseRevision, Verb};
use crate::checks::Reading;
use crate::fleet::{ClusterChange, ClusterEvent, Health, RunKey};
use crate::placement::WebhookReply;
use crate::release::controller::input::Input;
use crate::release::controller::job::Job;
use crate::release::controller::state_machine::ReleaseController;
use crate::release::effects::request::ArchivedRelease;
use crate::release::effects::request::{Answer, Request};
use crate::release::model::key::ReconcileKey;
use crate::release::model::writes::{Write, Written};
use crate::release::preview::fake_servers::{FakeServers, answer_without_run, run_after_request};
use crate::release::run_spec::spec::RunSpec;
use crate::runtime::client::ApiError;
use crate::runtime::controller::Controller;
use crate::runtime::object::Object;
use crate::runtime::object::Version;
use crate::runtime::watch::Change;
use crate::tekton::{Run, TasksSummary};

/// Begins with what [`synced_controller`] knows. The servers answer at once, unless a field says otherwise. A run ends
/// only when the test ends it.
pub struct TestHub {
    pub controller: ReleaseController,
    /// Every write of the status of the release of this name fails.
    pub unwritable_release: &'static str,
    /// No run of the release of this name can be rendered, and so none is created.
    pub unrenderable_release: &'static str,
    /// The worker of this name lacks the namespace `team`, and refuses every create there.
    pub worker_without_the_namespace: &'static str,
    pub refused_creates: usize,
    /// How many starts the workers have accepted.
    pub starts: usize,
    /// What a worker reports of the tasks of any run.
    pub tasks: TasksSummary,
    /// Every request that has reached a worker, in order, except the creates.
    pub sent_requests: Vec<Request>,
    /// What each run that was created is made from, in order.
    pub created_runs: Vec<Arc<RunSpec>>,
    /// The last status that the hub has given any calendar.
    pub calendar_status: ReleaseCalendarStatus,
    /// How many writes the management cluster has been sent.
    pub writes: usize,
    /// Those that came with writes of DeploymentRecords, in their `Debug` form.
    pub preconditions_of_records: Vec<String>,
    /// The workers refuse every start, withdrawal and cancel with this code.
    pub refusal_code: Option<u16>,
    /// While this is set, requests to workers collect here and get no answer.
    pub delayed_requests: Option<Vec<(ReconcileKey, Request)>>,
    /// While this is set, writes to the management cluster collect here and get no reply.
    pub delayed_writes: Option<Vec<Job>>,
    /// The params that every Pipeline declares.
    pub declared_params: BTreeSet<String>,
    /// The runs that the controller has asked to clean up, which removes their finalizers.
    pub cleaned_up_runs: Vec<RunKey>,
    /// What the provider answers to every query. While this is `None`, each check gets a good value.
    pub metric: Option<Result<f64, String>>,
    /// The text of every query, in order.
    pub queries: Vec<String>,
    /// The only release that the archive has.
    pub archived: Option<Arc<ArchivedRelease>>,
    /// The status of each GoBack and Unpin, in order.
    pub answers: Vec<ReleaseActionStatus>,
    /// Every revision that the hub has created.
    pub revisions: Vec<Arc<ReleaseRevision>>,
    /// The calendars whose metrics the controller has asked to remove, each as `<calendar>` or `users of <calendar>`.
    pub forgotten_metrics: Vec<String>,
    webhook_replies: Vec<Input>,
    releases: BTreeMap<String, Arc<ReleaseEvent>>,
    servers: FakeServers,
    /// The virtual clock.
    pub second: i64,
}

impl TestHub {
    pub fn new() -> Self {
        Self {
            controller: synced_controller(Vec::new()),
            unwritable_release: "",
            unrenderable_release: "",
            worker_without_the_namespace: "",
            refused_creates: 0,
            starts: 0,
            tasks: TasksSummary::default(),
            sent_requests: Vec::new(),
            created_runs: Vec::new(),
            calendar_status: ReleaseCalendarStatus::default(),
            writes: 0,
            preconditions_of_records: Vec::new(),
            refusal_code: None,
            delayed_requests: None,
            delayed_writes: None,
            declared_params: BTreeSet::new(),
            cleaned_up_runs: Vec::new(),
            metric: None,
            queries: Vec::new(),
            archived: None,
            answers: Vec::new(),
            revisions: Vec::new(),
            forgotten_metrics: Vec::new(),
            webhook_replies: Vec::new(),
            releases: BTreeMap::new(),
            // Later than the objects that a test gives the controller by hand.
            servers: FakeServers { version: 10, ..FakeServers::default() },
            second: 0,
        }
    }

    pub fn observe(&mut self, input: Input) {
        for job in self.controller.observe(input, at_second(self.second)) {
            match job {
                Job::ForgetCalendar(key) => self.forgotten_metrics.push(key.to_string()),
                Job::ForgetCalendarUsers(key) => self.forgotten_metrics.push(format!("users of {key}")),
                _ => {}
            }
        }
    }

    fn observe_watch_events(&mut self) {
        while let Some(input) = self.servers.inbox.pop_front() {
            self.observe(input);
        }
    }

    /// Decodes the object, and gives it the next `resourceVersion`.
    pub fn store<T: DeserializeOwned + Resource>(&mut self, object: Value) -> Arc<T> {
        self.servers.update(from_json(object))
    }

    pub fn apply_worker(&mut self, name: &str, mut spec: Value) {
        spec["secretRef"] = json!({"name": "s"});
        let cluster = self.store(json!({"metadata": {"name": name}, "spec": spec}));
        self.observe(Input::Clusters(Change::Applied(cluster)));
    }

    /// Reports in the worker's status that it had this many free CPUs at that second.
    pub fn report_free_cpus(&mut self, name: &str, cpus: u32, second: i64) {
        let resources = json!({"allocatable": {"cpu": "10"}, "free": {"cpu": cpus.to_string()}});
        let status = json!({"resources": resources, "lastContact": at_second(second)});
        let cluster =
            self.store(json!({"metadata": {"name": name}, "spec": {"secretRef": {"name": "s"}}, "status": status}));
        self.observe(Input::Clusters(Change::Applied(cluster)));
    }

    /// Adds a scoring webhook, and the profile `outside` that uses it. It replies once the controller has nothing else
    /// to decide.
    pub fn apply_scoring_webhook(&mut self) {
        let spec = json!({"urlPrefix": "https://hook.test", "scorePath": "score"});
        let webhook = self.store(json!({"metadata": {"name": "hook"}, "spec": spec}));
        self.observe(Input::Webhooks(Change::Applied(webhook)));
        let plugins = json!({"score": {"enabled": [{"name": "hook", "type": "Webhook"}]}});
        let profile = self.store(json!({"metadata": {"name": "outside"}, "spec": {"plugins": plugins}}));
        self.observe(Input::Profiles(Change::Applied(profile)));
    }

    pub fn set_worker_health(&mut self, name: &str, health: Health) {
        self.observe(Input::Fleet(ClusterEvent { cluster: name.into(), change: ClusterChange::Health(health) }));
    }

    pub fn set_worker_labels(&mut self, name: &str, labels: Value) {
        let cluster =
            self.store(json!({"metadata": {"name": name, "labels": labels}, "spec": {"secretRef": {"name": "s"}}}));
        self.observe(Input::Clusters(Change::Applied(cluster)));
    }

    pub fn apply_calendar(&mut self, spec: Value) {
        let calendar = self.store(json!({"metadata": {"namespace": "team", "name": "shop"}, "spec": spec}));
        self.observe(Input::Calendars(Change::Applied(calendar)));
    }

    /// Creates or replaces the policy `p`.
    pub fn apply_policy(&mut self, spec: Value) {
        self.apply_named_policy("p", spec);
    }

    pub fn apply_named_policy(&mut self, name: &str, spec: Value) {
        let policy = self.store(json!({"metadata": {"namespace": "team", "name": name}, "spec": spec}));
        self.observe(Input::Policies(Change::Applied(policy)));
    }

    pub fn submit_action(&mut self, release: &str, verb: &str, clusters: &[&str]) {
        self.submit_action_spec(json!({"release": release, "action": verb, "clusters": clusters, "by": "ann"}));
    }

    pub fn apply_hard_freeze(&mut self) {
        let freeze = self.store(json!({"metadata": {"name": "halt"}, "spec": {"hard": true}}));
        self.observe(Input::Freezes(Change::Applied(freeze)));
    }

    /// Answers the requests that have collected. Later ones are delayed again.
    pub fn answer_delayed_requests(&mut self) {
        let requests = self.delayed_requests.take().unwrap_or_default();
        requests.into_iter().for_each(|(key, request)| self.execute(Job::Send(key, request)));
        self.delayed_requests = Some(Vec::new());
    }

    /// Applies the writes that have collected. Later ones are delayed again.
    pub fn finish_delayed_writes(&mut self) {
        self.delayed_writes.take().into_iter().flatten().for_each(|job| self.execute(job));
        self.delayed_writes = Some(Vec::new());
    }

    /// Lets the hub work for this many minutes.
    pub fn run_for_minutes(&mut self, minutes: usize) {
        (0..minutes * 2).for_each(|_| self.settle());
    }

    pub fn submit_action_spec(&mut self, spec: Value) {
        let name = format!("action-{}", self.servers.version);
        let action = self.store(json!({"metadata": {"namespace": "team", "name": name, "uid": name}, "spec": spec}));
        self.observe(Input::Actions(Change::Applied(action)));
    }

    pub fn apply_release(&mut self, release: ReleaseEvent) {
        let release = self.store(json!(release));
        self.observe_release(release);
    }

    /// Removes the release, whatever finalizers it has.
    pub fn remove_release(&mut self, name: &str) {
        let release = self.releases.remove(name).unwrap();
        self.servers.version += 1;
        self.observe(Input::Releases(Change::Deleted(release.key(), Version(self.servers.version))));
        self.settle();
    }

    /// Removes every revision, as happens to those that nothing names.
    pub fn remove_revisions(&mut self) {
        self.servers.version += 1;
        self.observe(Input::Revisions(Change::Listed(Vec::new(), Version(self.servers.version))));
    }

    fn observe_release(&mut self, release: Arc<ReleaseEvent>) {
        self.releases.insert(release.key().name.clone(), release.clone());
        if release.is_retired() {
            self.observe(Input::Retired(Change::Applied(Arc::new(ReleaseEvent::clone(&release).into()))));
        }
        self.observe(Input::Releases(match release.is_retired() {
            true => Change::Deleted(release.key(), release.version()),
            false => Change::Applied(release),
        }));
    }

    /// The names of the retired releases, with spaces between them.
    pub fn retired(&self) -> String {
        Vec::from_iter(self.releases.iter().filter(|(_, it)| it.is_retired()).map(|(name, _)| name.as_str())).join(" ")
    }

    pub fn release(&self, release: &str) -> ReleaseEvent {
        (*self.releases[release]).clone()
    }

    /// Removes the runs of a stage from their workers.
    pub fn prune_runs(&mut self, stage: &str) {
        let runs = self.servers.runs.iter().filter(|(_, run)| run.identity.stage == stage);
        for key in runs.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.servers.delete_run(&key);
        }
        self.observe_watch_events();
    }

    pub fn status(&self, release: &str) -> Value {
        json!(self.releases[release].status)
    }

    pub fn phase(&self, release: &str) -> Phase {
        self.releases[release].phase()
    }

    /// The runs that have not ended, each as `<release> <stage> <worker>`, and then `pending` if it is.
    pub fn unfinished_runs(&self) -> Vec<String> {
        let describe = |run: &Arc<Run>| {
            let (identity, suffix) = (&run.identity, if run.is_spec_pending { " pending" } else { "" });
            format!("{} {} {}{suffix}", identity.owner, identity.pipeline(), identity.cluster)
        };
        self.servers.runs.values().filter(|run| !run.phase.has_ended()).map(describe).collect()
    }

    /// Changes the release's unfinished run on that worker.
    pub fn edit_run(&mut self, release: &str, cluster: &str, edit: impl FnOnce(&mut Run)) {
        let mut unfinished = self.servers.runs.values().filter(|run| !run.phase.has_ended());
        let found = unfinished.find(|run| run.identity.owner == release && run.identity.cluster == cluster);
        let mut run = Run::clone(found.unwrap());
        edit(&mut run);
        self.store_run(run);
    }

    /// Ends the release's unfinished run on that worker, and settles. The run's result `from` names the worker.
    pub fn end_run(&mut self, release: &str, cluster: &str, phase: RunPhase) {
        self.edit_run(release, cluster, |run| (run.phase, run.results) = (phase, from_json(json!({"from": cluster}))));
        self.settle();
    }

    /// Ends all unfinished runs of a stage or a rollback with these results, and settles.
    #[track_caller]
    pub fn end_stage_with(&mut self, release: &str, stage: &str, phase: RunPhase, results: Value) {
        let is_its = |run: &&Arc<Run>| run.identity.owner == release && run.identity.pipeline() == stage;
        let runs =
            Vec::from_iter(self.servers.runs.values().filter(is_its).filter(|it| !it.phase.has_ended()).cloned());
        assert!(
            runs.iter().any(|run| !run.is_spec_pending),
            "{release} is not running {stage}: {}",
            self.status(release)
        );
        for run in runs {
            self.store_run(Run { phase, results: from_json(results.clone()), ..Run::clone(&run) });
        }
        self.settle();
    }

    /// Lets the hub make this many decisions at most.
    pub fn decide_at_most(&mut self, decisions: usize) {
        for _ in 0..decisions {
            self.controller.decide(at_second(self.second)).into_iter().flatten().for_each(|job| self.execute(job));
        }
    }

    /// Lets the hub work for half a minute.
    pub fn settle(&mut self) {
        self.settle_until(|_| false);
    }

    pub fn settle_until(&mut self, should_stop: impl Fn(&Self) -> bool) {
        for _ in 0..30 {
            self.second += 1;
            loop {
                if should_stop(self) {
                    return;
                } else if let Some(jobs) = self.controller.decide(at_second(self.second)) {
                    jobs.into_iter().for_each(|job| self.execute(job));
                } else if let Some(reply) = self.webhook_replies.pop() {
                    self.observe(reply);
                } else {
                    break;
                }
            }
        }
    }

    fn execute(&mut self, job: Job) {
        self.writes += usize::from(matches!(job, Job::Write(..)));
        if let Job::Write(_, Write::DeploymentRecord(_), preconditions) = &job {
            self.preconditions_of_records.extend(preconditions.iter().map(|it| format!("{it:?}")));
        }
        match job {
            Job::Write(..) if let Some(delayed) = &mut self.delayed_writes => delayed.push(job),
            Job::Write(key, Write::Release(seen, _), _) if seen.key().name == self.unwritable_release => {
                let error = ApiError::Refused { code: 403, message: "denied".into(), missing: None };
                self.observe(Input::Done(key, Err(error)));
            }
            Job::Write(
                key,
                write @ (Write::Release(..)
                | Write::Metadata(..)
                | Write::CreateRelease(_)
                | Write::CreateRevision(_)
                | Write::DeploymentRecord(_)),
                _,
            ) => {
                let written = self.apply_write(write);
                self.observe(Input::Done(key, Ok(written)));
            }
            Job::Write(key, Write::Calendar(seen, status), _) => {
                self.calendar_status = status.clone();
                let written = self.apply_write(Write::Calendar(seen, status));
                self.observe(Input::Done(key, Ok(written)));
            }
            Job::Write(key, Write::Action(seen, status), _)
                if matches!(seen.spec.action, Verb::GoBack | Verb::Unpin) =>
            {
                self.answers.push(status.clone());
                let written = self.apply_write(Write::Action(seen, status));
                self.observe(Input::Done(key, Ok(written)));
            }
            Job::CallWebhook(key, question) => {
                self.webhook_replies.push(Input::WebhookReplied(key, question.id, Ok(WebhookReply::Score(0))));
            }
            Job::Send(ReconcileKey::Release(key), request) if key.name == self.unrenderable_release => {
                let answer = Answer::Unrenderable("no".into());
                self.observe(Input::Answered(ReconcileKey::Release(key), request.id(), answer));
            }
            Job::Send(key, request) if let Some(delayed) = &mut self.delayed_requests => delayed.push((key, request)),
            Job::Send(key, request) => {
                self.sent_requests.extend((!matches!(request, Request::Create(_))).then(|| request.clone()));
                let answer = self.answer(&request);
                self.observe(Input::Answered(key, request.id(), answer));
            }
            // A cleanup never gets a reply, and neither does a write of any other kind.
            Job::CleanUp(key, _) => self.cleaned_up_runs.push(key),
            _ => {}
        }
    }

    /// The controller learns of a release's new state from its watch, and of other objects from the reply.
    fn apply_write(&mut self, write: Write) -> Written {
        match self.servers.apply_write(write, at_second(self.second)) {
            Written::Release(release) => {
                self.observe_release(through_json(&*release));
                Written::Nothing
            }
            Written::Revision(revision, secret) => {
                self.revisions.push(revision.clone());
                Written::Revision(through_json(&*revision), secret)
            }
            Written::DeploymentRecord(record) => Written::DeploymentRecord(through_json(&*record)),
            other => other,
        }
    }

    fn answer(&mut self, request: &Request) -> Answer {
        match request {
            Request::ReadArchive(_) => return Answer::Archived(Ok(self.archived.clone())),
            Request::ReadRelease(key) => return Answer::Release(self.releases.get(&key.name).cloned()),
            Request::Create(spec)
                if spec.key.cluster == self.worker_without_the_namespace && spec.key.run.namespace == "team" =>
            {
                self.refused_creates += 1;
                let (message, missing) = ("namespaces \"team\" not found".into(), Some("namespaces".into()));
                return Answer::Failed(ApiError::Refused { code: 404, message, missing });
            }
            Request::Query(query) => {
                self.queries.extend(query.text());
                if let Some(metric) = self.metric.clone() {
                    return Answer::Sample(metric.map(Reading::of));
                }
            }
            _ => {}
        }
        if let Some(answer) = answer_without_run(request, &self.tasks, |_| self.declared_params.clone()) {
            return answer;
        }
        let key = request.id().run;
        let run = match (request, self.servers.run(&key)) {
            (Request::Cancel(..) | Request::Withdraw(_) | Request::Start(_), _)
                if let Some(code) = self.refusal_code =>
            {
                let message = "Once the PipelineRun has started, only status updates are allowed".into();
                return Answer::Failed(ApiError::Refused { code, message, missing: None });
            }
            (Request::Read(_), None) => return Answer::Absent,
            (Request::Relabel(..), _) => panic!("no test expects to {}", request.id()),
            (Request::Create(spec), _)
                if spec.reads_previous()
                    && let Err(why) = spec.manifest() =>
            {
                return Answer::Unrenderable(why);
            }
            (Request::Create(spec), run) => {
                self.created_runs.push(spec.clone());
                Run { uid: key.run.name.clone(), finalizer_index: Some(0), ..run.unwrap_or_default() }
            }
            (_, run) => run.unwrap_or_default(),
        };
        self.starts += usize::from(matches!(request, Request::Start(_)));
        Answer::Run(self.store_run(run_after_request(request, run)))
    }

    fn store_run(&mut self, run: Run) -> Arc<Run> {
        let run = self.servers.store_run(run);
        self.observe_watch_events();
        run
    }
}

/// The object as a real server would return it, without whatever does not survive being stored.
fn through_json<T: Serialize + DeserializeOwned>(object: &T) -> Arc<T> {
    Arc::new(from_json(json!(object)))
}
