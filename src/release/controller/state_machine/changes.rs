//! Applying each input to the stores, and waking the objects that it concerns.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::ReleaseController;
use crate::api::{Owner, ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, ReleaseGroup};
use crate::fleet::{ClusterChange, ClusterEvent};
use crate::release::controller::input::Input;
use crate::release::controller::job::Job;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::dependency::Dependency;
use crate::release::model::key::ReconcileKey;
use crate::release::model::template_watches::WatchChanges;
use crate::release::model::templates::TemplateSource;
use crate::release::model::watches::Watched;
use crate::release::store::stores::changes_in_deployment_record;
use crate::release::store::view::View;
use crate::runtime::cache::Delta;
use crate::runtime::object::Object;
use crate::runtime::object_watch::Lookup;
use crate::runtime::watch_health::WatchHealth;
use crate::tekton::Run;

impl ReleaseController {
    pub(super) fn apply_input(&mut self, input: Input, now: Timestamp) {
        let stores = &mut self.stores;
        match input {
            Input::Releases(change) => {
                stores.releases.apply(change).into_iter().for_each(|delta| self.release_changed(delta))
            }
            Input::Groups(change) => {
                stores.groups.apply(change).into_iter().for_each(|delta| self.group_changed(delta))
            }
            Input::Actions(change) => {
                stores.actions.apply(change).into_iter().for_each(|delta| self.action_changed(delta))
            }
            Input::Calendars(change) => {
                stores.calendars.apply(change).into_iter().for_each(|delta| self.calendar_changed(delta))
            }
            Input::Freezes(change) => {
                stores.freezes.apply(change).into_iter().for_each(|delta| self.freeze_changed(delta))
            }
            Input::Namespaces(change) => stores
                .namespaces
                .apply(change)
                .into_iter()
                .for_each(|delta| self.wake([Dependency::Namespace(delta.key.name.clone())])),
            Input::Clusters(change) => {
                let dependencies: Vec<_> =
                    stores.clusters.apply(change).iter().flat_map(|delta| stores.cluster_changed(delta)).collect();
                self.wake(BTreeSet::from_iter(dependencies));
            }
            Input::Policies(change) => {
                let deltas = stores.policies.apply(change);
                self.wake(deltas.into_iter().map(|delta| Dependency::Policy(delta.key)));
            }
            Input::ClusterPolicies(change) => {
                let deltas = stores.cluster_policies.apply(change);
                self.wake(deltas.into_iter().map(|delta| Dependency::Policy(delta.key)));
            }
            Input::Profiles(change) => {
                let deltas = stores.profiles.apply(change);
                self.wake(deltas.into_iter().map(|delta| Dependency::Profile(delta.key.name.clone())));
            }
            Input::Webhooks(change) => {
                let deltas = stores.webhooks.apply(change);
                self.wake(deltas.into_iter().map(|delta| Dependency::Webhook(delta.key.name.clone())));
            }
            Input::Buckets(change) => {
                stores.buckets.apply(change);
                self.wake([Dependency::Buckets]);
            }
            Input::Templates(source, lookup) => {
                stores.templates.entry(source.clone()).and_modify(|known| *known = lookup);
                self.templates_changed(&source);
            }
            Input::Revisions(change) => {
                stores.revisions.objects.apply(change).iter().for_each(|delta| self.revision_changed(&delta.key.name))
            }
            Input::RevisionSecrets(change) => {
                stores.revisions.secrets.apply(change).iter().for_each(|delta| self.revision_changed(&delta.key.name))
            }
            Input::DeploymentRecords(change) => {
                let deltas = stores.deployment_records.apply(change);
                self.wake(deltas.iter().flat_map(changes_in_deployment_record));
            }
            Input::Reports(change) => {
                let deltas = stores.reports.as_mut().map(|reports| reports.apply(change)).unwrap_or_default();
                let dependencies = Vec::from_iter(deltas.iter().flat_map(|delta| stores.report_changed(delta)));
                self.wake(dependencies);
            }
            Input::Retired(change) => stores.retired_sequences.apply(change),
            Input::RunLogs(change) => {
                let runs = self.awaited_logs.as_mut().map(|logs| logs.apply(change));
                self.wake(runs.into_iter().flatten().map(Dependency::Run));
            }
            Input::Followed(kind, change) => match stores.followed.apply(kind, change) {
                Some(namespaces) => self.wake(namespaces.into_iter().map(Dependency::FollowedIn)),
                None => self.wake([Dependency::Followed]),
            },
            Input::AdmissionPolicy(name, kind, lookup) => {
                stores.admission_policies.0.insert((name, kind), lookup);
                self.wake([Dependency::AdmissionPolicies]);
            }
            Input::Watch(watched, health) => {
                let dependency = Dependency::of_watch(&watched);
                let has_changed = stores.watches.set(watched, health);
                self.wake(has_changed.then_some(dependency));
            }
            Input::Fleet(event) => self.apply_cluster_event(event),
            Input::Done(reconcile_key, result) => self.job_done(reconcile_key, result, now),
            Input::Answered(reconcile_key, request, answer) => self.answered(reconcile_key, request, answer, now),
            Input::WebhookReplied(reconcile_key, webhook_request, reply) => {
                self.decider.state(reconcile_key.clone()).webhook_cache.record_reply(webhook_request, reply, now);
                self.queue.enqueue(reconcile_key);
            }
        }
    }

    fn freeze_changed(&mut self, delta: Delta<ReleaseFreeze>) {
        self.wake(delta.differs_in(|freeze| freeze.spec.clone()).then_some(Dependency::Freezes));
        self.jobs.push(Job::Acknowledge(delta.key, delta.new.filter(|freeze| !freeze.is_acknowledged())));
    }

    pub(super) fn release_changed(&mut self, delta: Delta<ReleaseEvent>) {
        let dependencies = self.stores.release_changed(&delta);
        self.wake(dependencies);
        self.publish_change(delta.old.map(Owner::Release), delta.new.map(Owner::Release));
    }

    pub(super) fn group_changed(&mut self, delta: Delta<ReleaseGroup>) {
        let dependencies = self.stores.group_changed(&delta);
        self.wake(dependencies);
        self.publish_change(delta.old.map(Owner::Group), delta.new.map(Owner::Group));
    }

    /// A run may end after its calendar was deleted or unshared. Counting it would bring the calendar's metrics back.
    fn publish_change(&mut self, old: Option<Owner>, new: Option<Owner>) {
        let forget = old.as_ref().zip(new.as_ref()).and_then(|(old, new)| {
            let used = CalendarRef::new(new.meta().namespace.as_deref()?, new.calendar());
            let job = match self.stores.calendars.get(&used.key) {
                Some(calendar) if used.may_use(calendar) => return None,
                Some(_) => Job::ForgetCalendarUsers(used.key),
                None => Job::ForgetCalendar(used.key),
            };
            (old.execution().pipeline_runs != new.execution().pipeline_runs).then_some(job)
        });
        self.jobs.push(Job::PublishChange(old, new));
        self.jobs.extend(forget);
    }

    pub(super) fn action_changed(&mut self, delta: Delta<ReleaseAction>) {
        let dependencies = self.stores.action_changed(&delta);
        self.wake(dependencies);
    }

    pub(super) fn calendar_changed(&mut self, delta: Delta<ReleaseCalendar>) {
        let dependency = self.stores.calendar_changed(&delta);
        self.wake(dependency);
        self.queue.enqueue(ReconcileKey::Calendar(delta.key.clone()));
        let WatchChanges { watch, unwatch } = self.template_watches.calendar_changed(&delta);
        for source in unwatch {
            self.stores.templates.remove(&source);
            self.stores.watches.set(Watched::Templates(source.clone()), WatchHealth::Working);
            self.templates_changed(&source);
            self.jobs.push(Job::UnwatchTemplates(source));
        }
        for source in watch {
            self.stores.templates.insert(source.clone(), Lookup::Loading);
            self.templates_changed(&source);
            self.jobs.push(Job::WatchTemplates(source));
        }
        let [was_shared, is_shared] = [&delta.old, &delta.new].map(|it| it.as_ref().is_some_and(|it| it.is_shared()));
        if delta.new.is_none() {
            self.jobs.push(Job::ForgetCalendar(delta.key));
        } else if was_shared && !is_shared {
            self.jobs.push(Job::ForgetCalendarUsers(delta.key));
        }
    }

    fn templates_changed(&mut self, source: &TemplateSource) {
        for calendar in self.stores.calendars_of_source.get(source).cloned().collect::<Vec<_>>() {
            let dependency =
                self.stores.source_changed(&calendar, source).then(|| Dependency::Calendar(calendar.clone()));
            self.wake(dependency);
            self.queue.enqueue(ReconcileKey::Calendar(calendar));
        }
    }

    pub(super) fn revision_changed(&mut self, name: &str) {
        self.stores.revisions.refresh(name);
        self.wake([Dependency::Revision(name.to_owned())]);
    }

    fn apply_cluster_event(&mut self, event: ClusterEvent) {
        let cluster = event.cluster.clone();
        if !matches!(event.change, ClusterChange::Runs(..)) {
            self.wake([Dependency::Worker(cluster.clone()), Dependency::Fleet]);
        }
        self.stores.apply_cluster_event(event).into_iter().for_each(|delta| self.run_changed(&cluster, delta));
    }

    pub(super) fn run_changed(&mut self, cluster: &str, delta: Delta<Run>) {
        let dependencies = self.stores.run_changed(cluster, &delta);
        self.wake(dependencies);
        // A run may end and be removed before its owner has stored the outcome. Keep it for the owner's next plan.
        if let Some(run) =
            delta.old.filter(|old| old.phase.has_ended() && delta.new.is_none_or(|new| new.uid != old.uid))
        {
            let is_open =
                |owner: &Owner| owner.execution().open_attempts().any(|open| open.uid.as_ref() == Some(&run.uid));
            let reconcile_key = match View::new(&self.stores).owner_of(&run).filter(is_open) {
                Some(Owner::Release(release)) => ReconcileKey::Release(release.key()),
                Some(Owner::Group(group)) => ReconcileKey::Group(group.key()),
                None => return,
            };
            self.decider.state(reconcile_key).removed_runs.push(run);
        }
    }
}
