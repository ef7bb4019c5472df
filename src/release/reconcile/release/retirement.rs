//! Retiring a release once nothing needs it. The write is the release's last.

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::release::model::retirement::{Standing, may_be_retired};
use crate::release::model::watches::Watched;
use crate::release::model::writes::{ReleaseMetadata, Write};
use crate::release::stage::gates::watches::check_working;
use crate::runtime::backoff;
use crate::runtime::object::Object;

impl ReleasePlanner<'_> {
    pub(super) fn retire_if_unneeded(&mut self) {
        let (release, view) = (self.release, self.view);
        let finished = release.finished_at().filter(|_| may_be_retired(release) && !release.is_retired());
        let Some(due) = finished.zip(view.retire_after()).map(|(time, delay)| backoff::after(time, delay)) else {
            return;
        };
        let newer = view.newer(&self.series, &self.rank).map(|newer| Standing::of(newer));
        let is_unneeded = self.plan.requester().is_past(due)
            && Standing::of(release).is_replaced_by(newer)
            && !self.is_named_elsewhere()
            && self.has_nothing_pending()
            && check_working(view, [Watched::Releases, Watched::Actions, Watched::DeploymentRecords]).is_ok();
        if let Some(seen) = view.release(&release.key()).filter(|_| is_unneeded) {
            let metadata = ReleaseMetadata { is_retired: true, ..ReleaseMetadata::of(release) };
            self.plan.effects.prerequisite_write.get_or_insert(Write::Metadata(seen.clone(), metadata));
        }
    }

    /// Whether the release is another's predecessor, has a pin, or was the last to enter an environment.
    fn is_named_elsewhere(&self) -> bool {
        self.view.successors_of(&self.release.key()).next().is_some()
            || self.view.releases_in_place(&self.series).any(|name| *name == self.release.name_any())
    }

    /// Whether its actions are answered, its runs are seen to have ended, and their reports say so.
    fn has_nothing_pending(&self) -> bool {
        let (view, key, execution) = (self.view, self.release.key(), self.release.execution());
        let mut actions = execution.actions.iter().filter_map(|record| view.action(&key.sibling(&record.name)));
        let mut claimed = execution.pipeline_runs.iter().filter_map(|record| record.claimed_uid());
        actions.all(|action| action.status.is_some())
            && view.unfinished_runs(&self.series).all(|run| run.identity.key != self.status.key)
            && claimed.all(|uid| !view.awaits_report(&key.sibling(uid)))
    }
}
