//! A group's members: who they are, how far each has come, and which of them leads.

use std::collections::BTreeMap;

use kube::ResourceExt;

use super::revision::{can_share, definition_of};
use crate::api::{Member, Phase, ReleaseEvent, ReleaseGroup, Stage, ordinary_stages_before};
use crate::release::model::series::{GroupKey, SeriesKey, sequence};
use crate::release::model::writes::Precondition;
use crate::release::run_spec::params::GroupMember;
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;
use crate::runtime::object::Object;

/// How a member has done in the ordinary stages before a shared stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemberProgress {
    Succeeded,
    /// The member has dropped out: it failed, was cancelled, superseded, rolled back or deleted, or its predecessor
    /// failed.
    Unsuccessful,
    /// The member has yet to get through those stages.
    Unfinished,
}

/// A group's members, in order of release name. Each comes with its release, unless that is gone.
pub struct Members<'a> {
    view: &'a View<'a>,
    entries: Vec<(Member, Option<&'a ReleaseEvent>)>,
    /// Members that the stored status lists as present, but that the cache lacks or shows in another group. A live read
    /// must confirm each before the status is written.
    pub newly_gone: Vec<Precondition>,
}

impl<'a> Members<'a> {
    pub fn load(view: &'a View<'a>, group: &ReleaseGroup) -> Self {
        let mut loaded = Self { view, entries: Vec::new(), newly_gone: Vec::new() };
        for member in group.members() {
            let key = group.key().sibling(&member.id);
            let release = view.release(&key).filter(|release| release.run_key() == member.key);
            // A listed release names another group if it left just as this one closed. It counts as gone.
            let release = release.filter(|release| release.group_name() == group.metadata.name.as_ref());
            if release.is_none() && !member.gone {
                loaded.newly_gone.push(Precondition::MemberIsGone {
                    release: key,
                    run_key: member.key.clone(),
                    group: group.name_any(),
                });
            }
            loaded.entries.push(
                release.map_or_else(|| (Member { gone: true, ..member.clone() }, None), |release| entry(release)),
            );
        }
        if group.accepts_members() {
            loaded.admit(view, group);
        }
        loaded
    }

    /// Rebuilds the list while the group accepts members. It takes the releases that ask to join, one of each release
    /// name, and drops those that are gone or finished without an attempt.
    fn admit(&mut self, view: &View<'a>, group: &ReleaseGroup) {
        let may_join = |release: &ReleaseEvent| {
            let has_dropped_out = release.phase().is_finished() && release.execution().pipeline_runs.is_empty();
            release.group_name() == group.metadata.name.as_ref()
                && !has_dropped_out
                && !release.execution().pipeline_runs.iter().any(|record| record.shared)
        };
        let mut joining: Vec<_> =
            view.unfinished_releases_with(&GroupKey::of_group(group)).map(|release| &**release).collect();
        joining.sort_by_key(|release| sequence(release));
        let mut by_name = BTreeMap::new();
        let eligible: Vec<_> = self.present().chain(joining).filter(|release| may_join(release)).collect();
        let group_definition =
            definition_of(view, group).or_else(|| Some(view.calendar_of(eligible.first()?).ok()?.definition));
        let fits = |release: &&ReleaseEvent| {
            group_definition.is_none_or(|group_definition| can_share(view, group, group_definition, release))
        };
        for (member, release) in eligible.into_iter().filter(fits).map(entry) {
            by_name.entry(member.name.clone()).or_insert((member, release));
        }
        self.entries = by_name.into_values().collect();
    }

    pub fn for_status(&self) -> Vec<Member> {
        self.entries.iter().map(|(member, _)| member.clone()).collect()
    }

    /// The members' releases, without those that are gone.
    pub fn present(&self) -> impl Iterator<Item = &'a ReleaseEvent> {
        self.entries.iter().filter_map(|(_, release)| *release)
    }

    /// The member with this object name.
    pub fn get(&self, id: &str) -> Option<&'a ReleaseEvent> {
        self.present().find(|release| release.metadata.name.as_deref() == Some(id))
    }

    pub fn has_unfinished(&self) -> bool {
        self.present().any(|release| !release.phase().is_finished())
    }

    /// Whether every member is cancelled or superseded, and none will resume with a shared stage.
    pub fn have_all_left(&self) -> bool {
        self.present().next().is_some() && self.present().all(|release| has_left(release) && !will_resume(release))
    }

    /// By each member's key, its current round plus `ahead`.
    pub fn rounds(&self, ahead: i32) -> BTreeMap<String, i32> {
        self.present()
            .map(|release| (release.run_key().to_owned(), release.execution().round.saturating_add(ahead)))
            .collect()
    }

    /// Whether any member was cancelled while it was at `stage`.
    pub fn was_cancelled_at(&self, stage: &str) -> bool {
        let mut cancelled = self.present().filter(|release| release.phase() == Phase::Cancelled);
        cancelled.any(|release| release.status.as_ref().is_some_and(|status| status.stage.as_deref() == Some(stage)))
    }

    /// Whether all members that have not failed or left are expedited. One hotfix must not take a whole group through a
    /// freeze.
    pub fn is_expedited(&self) -> bool {
        let is_still_in =
            |release: &&ReleaseEvent| matches!(release.phase(), Phase::Pending | Phase::Running | Phase::Completed);
        let mut members = self.present().filter(is_still_in).peekable();
        members.peek().is_some() && members.all(|release| release.execution().is_expedited())
    }

    /// The object name of the first member with the `wanted` progress before `stage`.
    pub fn first_with_progress(&self, stage: &Stage, wanted: MemberProgress) -> Option<&str> {
        self.entries
            .iter()
            .find(|(_, release)| self.progress(*release, stage) == wanted)
            .map(|(member, _)| member.id.as_str())
    }

    /// The present members with the `wanted` progress before `stage`.
    pub fn all_with_progress(&self, stage: &Stage, wanted: MemberProgress) -> impl Iterator<Item = &'a ReleaseEvent> {
        self.present().filter(move |release| self.progress(Some(release), stage) == wanted)
    }

    /// The first member to reach the shared stage leads. If no ordinary stage comes before it, all reach it at once,
    /// and the member that is due first leads.
    pub fn elect_leader(
        &self,
        calendar: Calendar,
        stage: &Stage,
        incumbent: Option<String>,
        accepts_members: bool,
    ) -> Option<String> {
        let is_a_tie = accepts_members && ordinary_stages_before(&calendar.spec.pipelines, stage).next().is_none();
        if let Some(leader) = incumbent.as_ref().and_then(|id| self.get(id)).filter(|_| !is_a_tie) {
            // Only the leader waits for the last shared stages, so a leader that has dropped out is replaced.
            let has_dropped_out = self.progress(Some(leader), stage) == MemberProgress::Unsuccessful;
            let goes_on = |release: &&ReleaseEvent| {
                !release.phase().is_finished() && self.progress(Some(release), stage) != MemberProgress::Unsuccessful
            };
            return self.present().find(goes_on).filter(|_| has_dropped_out).map(ResourceExt::name_any).or(incumbent);
        }
        // A member that has dropped out lacks results, so it leads only if no other member can.
        let are_all_finished = self.first_with_progress(stage, MemberProgress::Unfinished).is_none();
        let has_not_succeeded =
            |release: &ReleaseEvent| self.progress(Some(release), stage) != MemberProgress::Succeeded;
        let candidates = self.present().filter(|release| are_all_finished || !has_not_succeeded(release));
        candidates
            .min_by_key(|release| (has_not_succeeded(release), release.time(), release.created()))
            .map(ResourceExt::name_any)
    }

    /// The members as the `followers` param of `stage` lists them.
    pub fn for_params(&self, calendar: Calendar, stage: Option<&Stage>) -> Vec<GroupMember<'a>> {
        let stage = stage.filter(|stage| ordinary_stages_before(&calendar.spec.pipelines, stage).next().is_some());
        let for_param = |(member, release): &(Member, Option<&'a ReleaseEvent>)| GroupMember {
            name: member.name.clone(),
            id: member.id.clone(),
            time: member.time.as_ref().map(|time| time.0).unwrap_or_default(),
            release: *release,
            succeeded: stage.map(|stage| self.progress(*release, stage) == MemberProgress::Succeeded),
        };
        self.entries.iter().map(for_param).collect()
    }

    /// Judges a member by its own revision's stages, which may differ from the group's.
    fn progress(&self, release: Option<&ReleaseEvent>, stage: &Stage) -> MemberProgress {
        let Some(release) = release else { return MemberProgress::Unsuccessful };
        let (execution, phase) = (release.execution(), release.phase());
        let is_over = phase.is_finished() && !will_resume(release) || release.is_deleting();
        let is_past_earlier_stages = || {
            let stages = self.view.stages_of(release);
            !stages.is_empty() && ordinary_stages_before(stages, stage).all(|stage| execution.is_done(stage))
        };
        if phase == Phase::Completed && !execution.is_rolled_back() || !is_over && is_past_earlier_stages() {
            MemberProgress::Succeeded
        } else if (is_over || release.has_failed_predecessor()) && !execution.has_work_left() {
            MemberProgress::Unsuccessful
        } else {
            MemberProgress::Unfinished
        }
    }
}

fn entry(release: &ReleaseEvent) -> (Member, Option<&ReleaseEvent>) {
    let (key, time) = (release.run_key().to_owned(), release.status.as_ref().and_then(|status| status.time.clone()));
    (Member { name: SeriesKey::of(release).name, id: release.name_any(), key, time, gone: false }, Some(release))
}

/// Whether a member was cancelled or superseded. A deleted member does not count, since deleting a release must not
/// interrupt its group's run.
fn has_left(release: &ReleaseEvent) -> bool {
    matches!(release.phase(), Phase::Cancelled | Phase::Superseded) && !release.is_deleting()
}

/// Whether a member failed only because a shared stage did. It resumes with that stage, so it has not dropped out.
fn will_resume(release: &ReleaseEvent) -> bool {
    let execution = release.execution();
    execution.unresolved_failure().is_some_and(|record| record.shared)
        && release.overtaken_by().is_none()
        && !execution.is_rolled_back()
}
