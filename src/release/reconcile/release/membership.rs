//! Which `ReleaseGroup` a release belongs to.
//!
//! A release names the group that it asks to join in its own status, and the group then lists it. So a release is never
//! in two groups. If the group closes without it, the release asks for the next one.

use std::sync::Arc;

use super::planner::ReleasePlanner;
use crate::api::names::unique_name;
use crate::api::{
    ConcurrentPolicy, GroupPolicy, GroupRef, Member, ReleaseGroup, ReleaseGroupSpec, Stage, ordinary_stages_before,
};
use crate::calendar::Timetable;
use crate::release::model::series::{GroupKey, Rank};
use crate::release::model::writes::Write;
use crate::release::reconcile::group;
use crate::release::store::calendar::Calendar;
use crate::runtime::object::Object;

impl<'a> ReleasePlanner<'a> {
    /// Sets `status.group` and `status.leader`, and creates the group if it does not exist.
    pub(super) fn choose_group(&mut self, calendar: Calendar, timetable: &Timetable) {
        let has_shared_stages = calendar.spec.pipelines.iter().any(|stage| self.release.is_shared_stage(stage));
        let Some(group_key) =
            GroupKey::of(self.release).filter(|_| has_shared_stages && !self.release.is_recreated_and_held())
        else {
            return;
        };
        let date = is_daily(calendar).then(|| timetable.local(self.time()).date().to_string());
        let spec = |number| ReleaseGroupSpec {
            calendar: group_key.calendar.name(),
            group: group_key.group.clone(),
            date: date.clone(),
            number,
        };

        if !self.keeps_requested_group(calendar, &spec) {
            let others = || self.view.groups_with(&group_key).filter(|group| group.spec.date == date);
            let open =
                others().filter(|group| self.would_be_accepted(group, calendar)).map(|group| group.spec.number).min();
            let number =
                open.unwrap_or_else(|| others().map(|group| group.spec.number).max().unwrap_or(0).saturating_add(1));
            self.status.group = Some(GroupRef { name: group_name(&spec(number)), number });
        }
        self.status.leader = self.joined_group().and_then(|group| group.status.as_ref()?.leader.clone());

        // The release's request is stored first. Otherwise the new group would find no member, and be deleted.
        let requested = self.status.group.as_ref().filter(|group| self.release.group_name() == Some(&group.name));
        if let Some(GroupRef { name, number }) =
            requested.filter(|_| self.requested_group().is_none() && !self.has_shared_records())
        {
            let mut group = ReleaseGroup::new(name, spec(*number));
            group.metadata.namespace.clone_from(&self.release.metadata.namespace);
            self.plan.effects.prerequisite_write = Some(Write::create_group(group));
        }
    }

    /// Whether the group that the release has asked for is still the right one.
    fn keeps_requested_group(&self, calendar: Calendar, spec: &impl Fn(i32) -> ReleaseGroupSpec) -> bool {
        let Some(requested) = &self.status.group else { return false };
        let is_locked_in =
            self.has_shared_records() || self.joined_group().is_some_and(|group| !group.accepts_members());
        let fits = requested.name == group_name(&spec(requested.number));
        is_locked_in || fits && self.requested_group().is_none_or(|group| self.would_be_accepted(group, calendar))
    }

    /// Whether the group would take this release. It takes only one release of each name, but one that has finished or
    /// is about to be superseded makes room.
    fn would_be_accepted(&self, group: &ReleaseGroup, calendar: Calendar) -> bool {
        let keeps_its_place = |member: &Member| {
            let namesake = self.view.release(&self.release.key().sibling(&member.id));
            namesake.is_some_and(|namesake| {
                let is_leaving = namesake.phase().is_finished()
                    || calendar.live().is_ok_and(|live| live.concurrent_policy == ConcurrentPolicy::Delete)
                        && Rank::of(namesake) < self.rank;
                // The group drops only members that have no record at all, not even of a Skip.
                !namesake.execution().pipeline_runs.is_empty() || !is_leaving
            })
        };
        let is_namesake = |member: &&Member| member.name == self.series.name && member.key != self.status.key;
        group.accepts_members()
            && !group.members().iter().filter(is_namesake).any(keeps_its_place)
            && group::definition_of(self.view, group)
                .is_none_or(|group_definition| group::can_share(self.view, group, group_definition, self.release))
    }

    /// The name of the release's group, if that is sealed or could be by now. The group can claim a run at any moment,
    /// unless this release has yet to end the ordinary `stages` before the first shared one. Only then is the group
    /// sure to see a change to the release before it is sealed.
    pub(super) fn group_that_may_be_sealed(&self, stages: &[Stage]) -> Option<&String> {
        let blocks_the_group = |shared: &Stage| {
            let mut before = ordinary_stages_before(stages, shared);
            !self.plan.phase.is_finished()
                && !self.release.has_failed_predecessor()
                && before.any(|stage| !self.plan.execution.is_done(stage))
        };
        let is_sealed = self.joined_group().is_some_and(|group| group.execution().revision.is_some());
        let may_be_sealed = stages
            .iter()
            .find(|stage| self.release.is_shared_stage(stage))
            .is_some_and(|first| !blocks_the_group(first));
        self.status.group.as_ref().map(|group| &group.name).filter(|_| is_sealed || may_be_sealed)
    }

    /// Whether a group has run a stage for the release. If so, the release joins no other group, which would repeat it.
    pub(super) fn has_shared_records(&self) -> bool {
        self.plan.execution.pipeline_runs.iter().any(|record| record.shared)
    }

    fn requested_group(&self) -> Option<&'a Arc<ReleaseGroup>> {
        self.view.group(&self.release.key().sibling(&self.status.group.as_ref()?.name))
    }

    /// The requested group, once it lists the release as a member.
    pub(super) fn joined_group(&self) -> Option<&'a Arc<ReleaseGroup>> {
        self.requested_group().filter(|group| group.has_member(&self.status.key))
    }
}

pub(super) fn is_daily(calendar: Calendar) -> bool {
    calendar.live().is_ok_and(|live| live.group_policy == GroupPolicy::Daily)
}

/// Every member computes the same name, so if two try to create the group, only one succeeds.
fn group_name(ReleaseGroupSpec { calendar, group, date, number }: &ReleaseGroupSpec) -> String {
    let (date, number) = (date.as_deref().unwrap_or_default(), number.to_string());
    unique_name(&format!("{calendar}-{group}-{date}-{number}"), &[calendar, group, date, &number])
}
