//! A sealed release's annotation and finalizers, and what must be done before the finalizers are removed.
//!
//! The `DeploymentRecord` is written only once the release has ended, so that the write never delays a stage.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::{Deployment, FINISHED, Reason, ReleaseEvent, ReportTo, labels};
use crate::release::execution::previous::own_completed_runs;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::completed_runs::{CompletedRuns, targets_undone_by};
use crate::release::model::deployments::{check_record_format, progress_of, updated_record};
use crate::release::model::time::time_after;
use crate::release::model::wait::{Because, Gate, wait_if};
use crate::release::model::writes::{ReleaseMetadata, Write, is_sealed};
use crate::release::store::view::View;
use crate::runtime::conditions;
use crate::runtime::object::Object;

/// How long a deleted release that has ended waits for its archive and its sinks. Deleting a namespace waits for this
/// too.
const MAX_WAIT_AFTER_DELETION: SignedDuration = SignedDuration::from_mins(10);

/// The calendar's sinks and bucket or, if the calendar is deleted, the `last` ones that it named.
pub fn report_to(view: &View, release: &ReleaseEvent, last: Option<&ReportTo>) -> ReportTo {
    match view.calendar(&CalendarRef::of(release)).and_then(|calendar| calendar.live()) {
        Ok(live) => {
            ReportTo { notify: live.notify.clone(), bucket: live.history.as_ref().and_then(|it| it.bucket.clone()) }
        }
        Err(_) => last.cloned().unwrap_or_default(),
    }
}

impl ReleasePlanner<'_> {
    /// Plans the next write that the annotation and finalizers need, as the plan's prerequisite write. An error says
    /// what a deleted release still waits for after it has ended.
    pub(super) fn update_metadata(&mut self) -> Gate {
        let (release, mut metadata) = (self.release, ReleaseMetadata::of(self.release));
        let has_finalizers =
            [labels::RELEASE_FINALIZER, labels::ARCHIVE_FINALIZER].iter().any(|it| release.has_finalizer(it));
        let lacks_annotation = is_sealed(release) && !metadata.is_sealed;
        let has_work_left = !release.is_settled() || !self.plan.is_settled();
        let is_done_for_good =
            !has_work_left && !has_finalizers && !lacks_annotation && release.overtaken_by().is_some();
        if is_done_for_good && !self.leads_a_shared_run() {
            self.retire_if_unneeded();
            return Ok(());
        }
        metadata.is_sealed |= lacks_annotation;
        let waits = if has_work_left || self.leads_a_shared_run() {
            self.add_finalizers(&mut metadata);
            wait_if(!has_work_left, || Reason::Deleting.because("its group has yet to end a run that it leads"))
        } else if lacks_annotation && self.next_newer_lacks_annotation() {
            return Ok(());
        } else {
            self.remove_finalizers(&mut metadata, has_finalizers)
        };
        if let Some(seen) = self.view.release(&release.key()).filter(|_| metadata != ReleaseMetadata::of(release)) {
            self.plan.effects.prerequisite_write.get_or_insert(Write::Metadata(seen.clone(), metadata));
        }
        if release.is_deleting() { waits } else { Ok(()) }
    }

    /// Adds the finalizers to a sealed release, and notes the calendar's sinks and bucket in the status.
    fn add_finalizers(&mut self, metadata: &mut ReleaseMetadata) {
        if self.plan.execution.revision.is_none() && !is_sealed(self.release) {
            return;
        }
        let report_to = report_to(self.view, self.release, self.status.report_to.as_ref());
        if is_sealed(self.release) && !self.release.is_deleting() {
            metadata.set_finalizer(labels::RELEASE_FINALIZER, true);
            metadata.set_finalizer(labels::ARCHIVE_FINALIZER, report_to.bucket.is_some());
        }
        self.status.report_to = Some(report_to).filter(|it| *it != ReportTo::default());
    }

    /// Removes each finalizer of a settled release once its work is done, or the deadline has passed.
    fn remove_finalizers(&mut self, metadata: &mut ReleaseMetadata, has_finalizers: bool) -> Gate {
        self.record_deployments()?;
        if !has_finalizers {
            return Ok(());
        }
        let deadline = self.deadline().filter(|deadline| self.now < *deadline);
        let may_wait = deadline.is_some() || !self.release.is_deleting();
        let bucket = report_to(self.view, self.release, self.status.report_to.as_ref()).bucket;
        let bucket = bucket.filter(|_| may_wait && self.release.has_finalizer(labels::ARCHIVE_FINALIZER));
        let delivery = self.release.notifications().iter().flat_map(|it| &it.pending).next().filter(|_| may_wait);
        metadata.set_finalizer(labels::ARCHIVE_FINALIZER, bucket.is_some());
        if delivery.is_none() {
            metadata.set_finalizer(labels::RELEASE_FINALIZER, false);
        }
        let sink = delivery.map(|delivery| format!("sink {} has accepted its notifications", delivery.sink));
        match sink.or(bucket.map(|bucket| format!("it is archived in BackupBucket {bucket}"))).zip(deadline) {
            Some((what, deadline)) => Err(Reason::Deleting.because(format!("it goes once {what}")).until(deadline)),
            None => Ok(()),
        }
    }

    /// Writes what the release deployed into its `DeploymentRecord`. The newest release of a name checks this on every
    /// plan, and so restores a record that someone deleted.
    fn record_deployments(&mut self) -> Gate {
        let shared = self.joined_group().map(|group| CompletedRuns::shared(self.release, group));
        for runs in shared.into_iter().chain([own_completed_runs(self.view, self.release)]).filter(|it| it.count() > 0)
        {
            let (key, stored) =
                (runs.series().deployment_record_key(), self.view.deployment_record(&runs.series()).map(|it| &**it));
            check_record_format(stored, &key)?;
            // Nothing can be created in such a namespace, and its records go with it.
            let record = updated_record(stored, &runs, |recorded| match runs.are_shared() {
                true => self.may_be_undone_by_its_group(recorded),
                false => self.has_run_since(recorded),
            });
            if let Some(record) = record.filter(|_| !self.view.is_terminating(&key.namespace)) {
                self.plan.effects.prerequisite_write = Some(Write::DeploymentRecord(Box::new(record)));
                return Err(Reason::Deleting.because(format!(
                    "it goes once DeploymentRecord {key} says what it deployed; if this lasts, \
                     the Event WriteFailed says why"
                )));
            }
        }
        Ok(())
    }

    /// Whether the release of a `recorded` deployment has gone on since.
    fn has_run_since(&self, recorded: &Deployment) -> bool {
        let release = self.view.release(&self.release.key().sibling(&recorded.release));
        release
            .is_some_and(|it| it.run_key() == recorded.key && progress_of(recorded) < CompletedRuns::own(it).progress())
    }

    fn may_be_undone_by_its_group(&self, recorded: &Deployment) -> bool {
        let groups = self.view.groups_untracked(&self.series.calendar);
        let own = groups.filter(|group| group.has_member(&recorded.key));
        own.filter_map(|group| self.view.group(&group.key()))
            .any(|group| !group.execution().rollbacks_owed.is_empty() || !targets_undone_by(group, recorded).is_empty())
    }

    /// After an upgrade, the old releases of a name are recorded one at a time, newest first. If all wrote at once,
    /// they would conflict, and most entries would be dropped again straight away.
    fn next_newer_lacks_annotation(&self) -> bool {
        self.view.next_newer(&self.series, &self.rank).is_some_and(|newer| {
            newer.is_settled()
                && is_sealed(newer)
                && !newer.has_sealed_annotation()
                && !newer.execution().is_from_a_later_version()
        })
    }

    /// When a deleted release stops waiting for its archive and its sinks. `None` if it is not deleted.
    fn deadline(&self) -> Option<Timestamp> {
        let finished = conditions::find(&self.status.conditions, FINISHED).map(|it| it.last_transition_time.0);
        let deleted = self.release.metadata.deletion_timestamp.as_ref()?.0;
        Some(time_after(deleted.max(finished.unwrap_or(deleted)), MAX_WAIT_AFTER_DELETION))
    }

    /// Whether the release's group has an open attempt or an owed rollback with this release's params, on a registered
    /// worker.
    pub(super) fn leads_a_shared_run(&self) -> bool {
        self.joined_group().is_some_and(|group| {
            let execution = group.execution();
            let mut clusters = execution
                .open_attempts()
                .map(|it| &it.cluster)
                .chain(execution.rollbacks_owed.iter().map(|it| &it.cluster));
            // Another member leads the rollbacks of a leader that is gone, and must stay to record them.
            let mut latest = execution.last_attempt().into_iter().chain(execution.pipeline_runs.last());
            latest.any(|record| group.leader_of(record) == Some(&self.release.name_any()))
                && clusters.any(|cluster| self.view.worker_health(cluster).is_some())
        })
    }
}
