//! Whom each change, and each chore's end, concerns.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::{Errand, Keeper, Purpose};
use crate::api::{BackupBucket, BackupSchedule, ReleaseCalendar, ReleaseEvent};
use crate::backup::Error;
use crate::backup::keeper::jobs::Outcome;
use crate::backup::keeper::revisions::{NamesRevisions, is_of_a_revision};
use crate::backup::keeper::world::{archive_of, owed_to, runs_of, secret_of};
use crate::backup::keeper::{Done, Job, Subject, Target};
use crate::release::calendar_of;
use crate::runtime::backoff;
use crate::runtime::cache::Delta;
use crate::runtime::object::{Key, Object};

/// Finding what is due reads all of a calendar's releases, so a burst of changes shares one look.
const SETTLE: Duration = Duration::from_secs(1);

impl Keeper {
    pub(super) fn bucket_changed(&mut self, delta: Delta<BackupBucket>) -> Job {
        if delta.changes(|bucket| (bucket.uid(), bucket.shard().map(str::to_owned))) {
            self.findings.remove(&delta.key.name);
            for calendar in self.world.calendars_of_bucket.get(&delta.key.name).cloned().collect::<Vec<_>>() {
                self.touch_releases_of(&calendar);
                self.look_again(calendar);
            }
            let owed = self.world.owed_to_bucket.get(&delta.key.name);
            owed.for_each(|release| self.agenda.touch(Subject::Release(release.clone())));
        }
        delta.sides().filter_map(secret_of).for_each(|secret| self.agenda.touch(Subject::Secret(secret.clone())));
        self.touch_buckets_and_schedules();
        Job::MeasureBucket(delta)
    }

    pub(super) fn secret_changed(&mut self, delta: &Delta<Secret>) {
        let name = &delta.key.name;
        if delta.sides().any(is_of_a_revision) {
            self.revision_changed(name);
        }
        self.agenda.touch(Subject::Secret(name.clone()));
        let users = self.world.buckets.objects().filter(|bucket| secret_of(bucket) == Some(name));
        users.for_each(|bucket| self.agenda.touch(Subject::Bucket(bucket.name_any())));
    }

    pub(super) fn revision_changed(&mut self, name: &str) {
        self.revision_use.note(name);
        self.agenda.touch(Subject::Revisions);
        self.incomplete.keys().for_each(|release| self.agenda.touch(Subject::Release(release.clone())));
    }

    pub(super) fn follow_revisions(&mut self, delta: &Delta<impl NamesRevisions>) {
        if self.revision_use.follow(delta) {
            self.agenda.touch(Subject::Revisions);
        }
    }

    pub(super) fn schedule_changed(&mut self, delta: Delta<BackupSchedule>) -> Job {
        if delta.changes(|schedule| schedule.uid()) {
            self.outcomes.remove(&delta.key.name);
        }
        self.touch_buckets_and_schedules();
        Job::MeasureSchedule(delta)
    }

    /// Only the platform team makes these, so they are few.
    fn touch_buckets_and_schedules(&mut self) {
        let buckets = self.world.buckets.objects().map(|bucket| Subject::Bucket(bucket.name_any()));
        let schedules = self.world.backup_schedules.objects().map(|schedule| Subject::Schedule(schedule.name_any()));
        buckets.chain(schedules).for_each(|subject| self.agenda.touch(subject));
    }

    pub(super) fn calendar_changed(&mut self, delta: &Delta<ReleaseCalendar>) {
        self.follow_revisions(delta);
        self.world
            .calendars_of_bucket
            .follow(delta, |calendar| archive_of(calendar).cloned().zip(Some(calendar.key())));
        if delta.changes(|calendar| archive_of(calendar).cloned()) {
            delta.sides().filter_map(archive_of).for_each(|bucket| self.agenda.touch(Subject::Bucket(bucket.clone())));
            self.touch_releases_of(&delta.key);
        }
        if delta.changes(|calendar| calendar.spec.clone()) {
            self.look_again(delta.key.clone());
        }
    }

    fn touch_releases_of(&mut self, calendar: &Key) {
        let releases = self.world.releases_of_calendar.get(calendar);
        releases.for_each(|release| self.agenda.touch(Subject::Release(release.clone())));
    }

    pub(super) fn release_changed(&mut self, delta: &Delta<ReleaseEvent>, now: Timestamp) {
        self.follow_revisions(delta);
        let world = &mut self.world;
        world.owed_to_bucket.follow(delta, |release| owed_to(release).cloned().zip(Some(delta.key.clone())));
        if delta.changes(|release| owed_to(release).cloned()) {
            let strays = delta.sides().filter(|release| world.calendars.get(&calendar_of(release)).is_none());
            strays.filter_map(owed_to).for_each(|bucket| self.agenda.touch(Subject::Bucket(bucket.clone())));
        }
        world.releases_of_calendar.follow(delta, |release| [(calendar_of(release), delta.key.clone())]);
        world.scheduled.follow(delta, |release| release.schedule().map(|_| (calendar_of(release), release.key())));
        world.releases_of_run.follow(delta, |release| {
            runs_of(release).filter(|_| release.is_settled()).map(|run| (run, delta.key.clone())).collect::<Vec<_>>()
        });
        self.archived.remove(&delta.key);
        if delta.sides().any(ReleaseEvent::is_settled) {
            self.agenda.touch(Subject::Release(delta.key.clone()));
        }
        for release in delta.sides() {
            // A newcomer may need what was due to go a moment ago.
            if delta.old.is_none() && !release.spec.run_after.is_empty() {
                self.due.remove(&calendar_of(release));
            }
            self.look_soon(calendar_of(release), now);
        }
    }

    pub(super) fn look_soon(&mut self, calendar: Key, now: Timestamp) {
        self.agenda.touch_at(Subject::Calendar(calendar), backoff::after(now, SETTLE));
    }

    /// Nothing goes by the old bounds.
    pub(super) fn look_again(&mut self, calendar: Key) {
        self.due.remove(&calendar);
        self.agenda.touch(Subject::Calendar(calendar));
    }

    pub(super) fn ended(&mut self, subject: Subject, result: Result<Done, Error>, now: Timestamp) -> Option<Job> {
        let Errand { target, purpose } = self.under_way.remove(&subject)?;
        // A bucket's failures, and a job's, have pauses of their own.
        let is_paced = matches!(result, Err(Error::Store(_))) || matches!(purpose, Purpose::Job { .. });
        self.agenda.end(subject.clone(), &if is_paced { Ok(()) } else { result.as_ref().map(drop) }, now);
        if let Some(target) = &target {
            self.note_finding(target, &purpose, &result, now);
        }
        if is_paced {
            self.agenda.touch(subject.clone());
        }
        let world = &mut self.world;
        match (subject, purpose, result) {
            (Subject::Schedule(name), Purpose::Job { task, slot, began }, result) => {
                let verdict =
                    result.map(|done| if let Done::Verdict(verdict) = done { verdict } else { Ok(String::new()) });
                let outcome = Outcome::new(slot, began, verdict.map_err(|error| error.to_string()), now);
                if world.backup_schedules.get(&Key::cluster_scoped(&name)).is_some() {
                    self.outcomes.entry(name).or_default().insert(task, outcome);
                }
            }
            (Subject::Release(key), Purpose::Archive(stamp), Ok(_)) if world.releases.get(&key).is_some() => {
                self.archived.insert(key, stamp);
            }
            (_, _, Ok(Done::Bucket(bucket))) => {
                return world.buckets.learn(bucket).map(|delta| self.bucket_changed(delta));
            }
            (_, _, Ok(Done::Schedule(schedule))) => {
                return world.backup_schedules.learn(schedule).map(|delta| self.schedule_changed(delta));
            }
            (_, _, Ok(Done::Secret(secret))) => drop(world.secrets.learn(secret)),
            _ => {}
        }
        None
    }

    fn note_finding(&mut self, target: &Target, purpose: &Purpose, result: &Result<Done, Error>, now: Timestamp) {
        self.touch_buckets_and_schedules();
        let Some(findings) = self.findings.get_mut(&target.name) else { return };
        if matches!(result, Ok(Done::Created(true))) {
            findings.created = Some(target.access.provider.container());
        }
        match (result, purpose) {
            _ if !findings.is_about(target) => {}
            (Err(Error::Store(error)), _) => findings.fail(error.clone(), now),
            (Ok(_), Purpose::Reach(stage)) => findings.reach(*stage),
            (Ok(_), _) => findings.served(),
            (Err(_), _) => {}
        }
    }
}
