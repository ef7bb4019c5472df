//! Taking in the results of the controller's own writes and requests.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{ReleaseController, WARN_AFTER_FAILURES};
use crate::api::Owner;
use crate::fleet::RunKey;
use crate::follower::WorkerNamespace;
use crate::release::controller::job::Job;
use crate::release::effects::request::{Answer, RequestId};
use crate::release::model::dependency::Dependency;
use crate::release::model::key::ReconcileKey;
use crate::release::model::slots::DispatchStep;
use crate::release::model::writes::Written;
use crate::release::store::stores::changes_in_deployment_record;
use crate::runtime::backoff;
use crate::runtime::client::ApiError;
use crate::runtime::events::{EventContent, EventType};
use crate::runtime::object::Object;
use crate::tekton::{Run, is_immutable_spec_error};

/// When to try again to remove a finalizer from a run whose worker refuses every change. Only an edit of Tekton's
/// defaults can help, and that may never come.
const STUCK_FINALIZER_RETRY_DELAY: Duration = Duration::from_mins(10);

impl ReleaseController {
    pub(super) fn job_done(
        &mut self,
        reconcile_key: ReconcileKey,
        mut result: Result<Written, ApiError>,
        now: Timestamp,
    ) {
        let revision = self.decider.take_created_revision(&reconcile_key);
        self.wake(revision.map(Dependency::Revision));
        self.decider.answered(&reconcile_key, None).into_iter().for_each(|next| self.queue.enqueue(next));
        if let ReconcileKey::Run(key) = &reconcile_key
            && result.as_ref().is_err_and(is_immutable_spec_error)
        {
            let dependencies = self.stores.forget_run_with_stuck_finalizer(key);
            self.wake(dependencies);
            self.queue.enqueue_at(reconcile_key.clone(), backoff::after(now, STUCK_FINALIZER_RETRY_DELAY));
            result = Ok(Written::Nothing);
        }
        let failures = self.queue.finish_job(reconcile_key.clone(), &result, now);
        if let Some(error) =
            result.as_ref().err().filter(|error| failures == WARN_AFTER_FAILURES && !error.is_conflict())
        {
            self.warn_of_failed_write(&reconcile_key, error);
        }
        self.apply_written(result.unwrap_or(Written::Nothing));
    }

    /// Caches the reply to a write, so that the next plan sees it before the watch does.
    fn apply_written(&mut self, written: Written) {
        let stores = &mut self.stores;
        match written {
            Written::Release(release) => stores.releases.apply_reply(release).map(|delta| self.release_changed(delta)),
            Written::Group(group) => stores.groups.apply_reply(group).map(|delta| self.group_changed(delta)),
            Written::Action(action) => stores.actions.apply_reply(action).map(|delta| self.action_changed(delta)),
            Written::Calendar(calendar) => {
                stores.calendars.apply_reply(calendar).map(|delta| self.calendar_changed(delta))
            }
            Written::Revision(revision, secret) => {
                let name = revision.key().name.clone();
                secret.and_then(|secret| stores.revisions.secrets.apply_reply(secret));
                stores.revisions.objects.apply_reply(revision);
                self.revision_changed(&name);
                None
            }
            Written::DeploymentRecord(record) => stores
                .deployment_records
                .apply_reply(record)
                .map(|delta| self.wake(changes_in_deployment_record(&delta))),
            Written::Run(cluster, run) => self.apply_returned_run(&cluster, run),
            Written::Nothing => None,
        };
    }

    /// Caches a run that a worker returned, unless the watch does not cover it and so would never update it.
    fn apply_returned_run(&mut self, cluster: &str, run: Arc<Run>) -> Option<()> {
        let is_watched = run.identity.hub == self.stores.hub_id && run.identity.cluster == cluster;
        let delta = is_watched.then(|| self.stores.workers.apply_reply(cluster, run))??;
        self.run_changed(cluster, delta);
        Some(())
    }

    /// Records an Event, since a status that cannot be written cannot report that itself.
    fn warn_of_failed_write(&mut self, reconcile_key: &ReconcileKey, error: &ApiError) {
        let owner = match reconcile_key {
            ReconcileKey::Release(key) => self.stores.releases.get(key).cloned().map(Owner::Release),
            ReconcileKey::Group(key) => self.stores.groups.get(key).cloned().map(Owner::Group),
            _ => None,
        };
        let event = EventContent::new(
            EventType::Warning,
            "WriteFailed",
            &format!("the hub cannot store its next step, and keeps trying: {error}"),
        );
        self.jobs.extend(owner.map(|owner| Job::RecordEvent(owner, event)));
    }

    pub(super) fn answered(&mut self, reconcile_key: ReconcileKey, request: RequestId, answer: Answer, now: Timestamp) {
        if let Answer::Run(run) = &answer {
            self.apply_returned_run(&request.run.cluster, run.clone());
        }
        if request.step == Some(DispatchStep::Create) {
            self.create_answered(&reconcile_key, &request.run, &answer, now);
        }
        self.decider
            .answered(&reconcile_key, Some(request.clone()))
            .into_iter()
            .for_each(|next| self.queue.enqueue(next));
        self.decider.state(reconcile_key.clone()).requests.answered(request, answer, now);
        self.queue.enqueue(reconcile_key);
    }

    fn create_answered(&mut self, owner: &ReconcileKey, run: &RunKey, answer: &Answer, now: Timestamp) {
        let (place, missing) =
            (WorkerNamespace::new(&run.cluster, &run.run.namespace), &mut self.stores.missing_namespaces);
        if answer.failure().is_some_and(|error| error.missing() == Some("namespaces")) {
            missing.found_missing(place, owner, now);
        } else if !missing.is_tried_by_another(&place, owner) && missing.forget(&place) {
            self.wake([Dependency::MissingNamespace(place)]);
        }
    }
}
