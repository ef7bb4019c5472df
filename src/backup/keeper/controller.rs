//! Feeding the keeper's planners, and keeping track of the work under way.

mod news;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::bucket::{self, Findings, Stage};
use super::jobs::{self, Bucket, Outcome, Task};
use super::revisions::RevisionUse;
use super::world::{World, archive_of};
use super::{Chore, Input, Job, Subject, Target, history};
use crate::api::labels::ARCHIVE_FINALIZER;
use crate::api::{BackupBucket, PipelineRunReport};
use crate::backup::archive::Record;
use crate::release::calendar_of;
use crate::runtime::agenda::Agenda;
use crate::runtime::backoff;
use crate::runtime::config::Config;
use crate::runtime::controller::Controller;
use crate::runtime::object::{Key, Object, Version};

/// Releases that are archived to one bucket at once, or deleted without one.
const LANES: usize = 4;

/// How long a finalizer waits for a report or a revision that the record lacks. A report takes a second or two, but
/// none comes in a namespace that is terminating or out of quota.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Keeper {
    world: World,
    agenda: Agenda<Subject>,
    findings: BTreeMap<String, Findings>,
    outcomes: BTreeMap<String, BTreeMap<Task, Outcome>>,
    /// By calendar: the releases that are due to go, as long as they have these versions.
    due: BTreeMap<Key, BTreeMap<Key, Version>>,
    /// What each finished release's record was made from when it was last seen in its bucket.
    archived: BTreeMap<Key, Stamp>,
    /// By bucket, or under the empty name: the releases that wait for it to work, or for a lane.
    queues: BTreeMap<String, BTreeSet<Key>>,
    /// The releases whose records lack something, and until when they wait for it.
    incomplete: BTreeMap<Key, Timestamp>,
    revision_use: RevisionUse,
    under_way: BTreeMap<Subject, Errand>,
}

type Stamp = (String, Vec<Version>);

/// What a chore's end means.
struct Errand {
    target: Option<Target>,
    purpose: Purpose,
}

enum Purpose {
    Write,
    Reach(Stage),
    Job { task: Task, slot: Timestamp, began: Timestamp },
    Archive(Stamp),
}

impl Controller for Keeper {
    type Input = Input;
    type Job = Job;

    fn observe(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        let (world, mut jobs) = (&mut self.world, Vec::new());
        match input {
            Input::Buckets(change) => {
                jobs.extend(world.buckets.apply(change).into_iter().map(|delta| self.bucket_changed(delta)))
            }
            Input::Secrets(change) => world.secrets.apply(change).iter().for_each(|delta| self.secret_changed(delta)),
            Input::BackupSchedules(change) => {
                jobs.extend(world.backup_schedules.apply(change).into_iter().map(|delta| self.schedule_changed(delta)));
            }
            Input::ReleaseSchedules(change) => {
                let deltas = world.release_schedules.apply(change);
                for delta in deltas.iter().filter(|delta| delta.changes(|schedule| schedule.spec.clone())) {
                    let calendars =
                        self.world.calendars.beginning(delta.key.sibling("")).map(|calendar| calendar.key());
                    calendars.collect::<Vec<_>>().into_iter().for_each(|calendar| self.look_again(calendar));
                }
            }
            Input::Calendars(change) => {
                world.calendars.apply(change).iter().for_each(|delta| self.calendar_changed(delta))
            }
            Input::Releases(change) => {
                world.releases.apply(change).iter().for_each(|delta| self.release_changed(delta, now))
            }
            Input::Groups(change) => {
                for delta in world.groups.apply(change) {
                    self.follow_revisions(&delta);
                    delta.sides().for_each(|group| self.look_soon(delta.key.sibling(&group.spec.calendar), now));
                }
            }
            Input::Actions(change) => {
                for delta in world.actions.apply(change) {
                    world
                        .actions_of_release
                        .follow(&delta, |action| [(delta.key.sibling(&action.spec.release), action.key())]);
                    delta.sides().for_each(|action| {
                        self.agenda.touch(Subject::Release(delta.key.sibling(&action.spec.release)))
                    });
                }
            }
            Input::Reports(change) => {
                for delta in world.reports.apply(change) {
                    let run = |report: &PipelineRunReport| {
                        report.spec.source.is_none().then(|| delta.key.sibling(&report.spec.uid))
                    };
                    world.reports_of_run.follow(&delta, |report| run(report).zip(Some(delta.key.clone())));
                    let releases = delta.sides().filter_map(run).flat_map(|run| world.releases_of_run.get(&run));
                    releases.for_each(|release| self.agenda.touch(Subject::Release(release.clone())));
                }
            }
            Input::Revisions(change) => {
                world.revisions.apply(change).iter().for_each(|delta| self.revision_changed(&delta.key.name))
            }
            Input::Deployments(change) => {
                world.deployments.apply(change).iter().for_each(|delta| self.follow_revisions(delta))
            }
            Input::Done(subject, result) => jobs.extend(self.ended(subject, result, now)),
        }
        self.call_the_next();
        // Gauges come from statuses. The instance without a key has them all, so they outlast a shard.
        jobs.retain(|job| {
            self.world.shard.is_none() || matches!(job, Job::MeasureBucket(delta) if delta.new.is_none())
        });
        jobs
    }

    fn decide(&mut self, now: Timestamp) -> Option<Vec<Job>> {
        let subject = self.world.is_synced().then(|| self.agenda.pop(now))??;
        let (chore, wake_at) = match &subject {
            Subject::Bucket(name) => self.plan_bucket(name, now),
            Subject::Secret(name) => {
                let secret = self.world.secrets.get(&Key::new(&self.world.home, name));
                (
                    secret
                        .filter(|_| self.world.serves(None))
                        .and_then(|secret| bucket::plan_secret(&self.world, secret)),
                    None,
                )
            }
            Subject::Schedule(name) => self.plan_schedule(name, now),
            Subject::Calendar(key) => (None, self.plan_calendar(key, now)),
            Subject::Release(key) => {
                (self.plan_release(key, now), self.incomplete.get(key).copied().filter(|deadline| *deadline > now))
            }
            Subject::Revisions => {
                let (unused, wake_at) = self.revision_use.plan(&self.world, now);
                ((!unused.is_empty()).then_some(Chore::Sweep(unused)), wake_at)
            }
        };
        wake_at.into_iter().for_each(|time| self.agenda.touch_at(subject.clone(), time));
        match &chore {
            Some(chore) => {
                self.under_way.insert(subject.clone(), Errand::of(chore, now));
                self.agenda.begin(subject.clone());
            }
            None => self.agenda.settle(&subject),
        }
        self.call_the_next();
        Some(Vec::from_iter(chore.map(|chore| Job::Do(subject, chore))))
    }

    fn next_due(&self) -> Option<Timestamp> {
        self.agenda.next_due().filter(|_| self.world.is_synced())
    }

    fn depth(&self) -> usize {
        self.agenda.depth() + self.queues.values().map(BTreeSet::len).sum::<usize>()
    }
}

impl Keeper {
    pub fn new(config: &Config) -> Self {
        let (home, default_bucket) =
            (config.namespace.0.clone(), config.backup.default_bucket.clone().map(|name| name.0));
        let shard = config.shard.clone().map(|key| key.0);
        let revision_use = RevisionUse::new(config.backup.revision_grace_period);
        Self { world: World { home, default_bucket, shard, ..World::default() }, revision_use, ..Self::default() }
    }

    fn plan_bucket(&mut self, name: &String, now: Timestamp) -> (Option<Chore>, Option<Timestamp>) {
        let is_in_use = self.errands_at(name).next().is_some();
        let Some(bucket) = self.world.buckets.get(&Key::cluster_scoped(name)) else { return (None, None) };
        if !self.world.serves(Some(name)) {
            return (bucket::plan_absence(bucket, now).filter(|_| self.world.stands_in_for(Some(name))), None);
        }
        bucket::plan(&self.world, bucket, self.findings.entry(name.clone()).or_default(), is_in_use, now)
    }

    fn plan_schedule(&self, name: &str, now: Timestamp) -> (Option<Chore>, Option<Timestamp>) {
        let Some(schedule) = self.world.backup_schedules.get(&Key::cluster_scoped(name)) else { return (None, None) };
        let (bucket, none) = (self.world.bucket_of(schedule), BTreeMap::new());
        if !self.world.serves(bucket) && !self.world.stands_in_for(bucket) {
            return (None, None);
        }
        jobs::plan(schedule, (bucket, self.standing(bucket)), self.outcomes.get(name).unwrap_or(&none), now)
    }

    fn standing(&self, name: Option<&String>) -> Bucket {
        let Some(name) = name else {
            return Bucket::Unusable(
                "it names no bucket: set spec.bucket, or the hub's backup.defaultBucket".to_owned(),
            );
        };
        let Some(bucket) = self.world.buckets.get(&Key::cluster_scoped(name)) else {
            return Bucket::Unusable(BackupBucket::missing(name));
        };
        let has_a_job = |errand: &Errand| {
            let place = errand.target.as_ref().map(|target| target.access.provider.place());
            matches!(errand.purpose, Purpose::Job { .. }) && place == Some(bucket.spec.provider.place())
        };
        match self.target(name) {
            Some(_) if self.under_way.values().any(has_a_job) => Bucket::Busy,
            Some(target) => Bucket::Free(target),
            None => bucket.fault().map_or(Bucket::Busy, Bucket::Unusable),
        }
    }

    fn plan_calendar(&mut self, key: &Key, now: Timestamp) -> Option<Timestamp> {
        let before = self.due.remove(key).unwrap_or_default();
        let calendar = self.world.calendars.get(key).filter(|calendar| self.world.serves(archive_of(calendar)))?;
        let (due, wake_at) = history::due(&self.world, calendar, now);
        let due: BTreeMap<_, _> = due.into_iter().map(|release| (release.key(), release.version())).collect();
        let news = due.iter().filter(|(release, version)| before.get(release) != Some(version));
        news.for_each(|(release, _)| self.agenda.touch(Subject::Release(release.clone())));
        self.due.extend((!due.is_empty()).then(|| (key.clone(), due)));
        wake_at
    }

    fn plan_release(&mut self, key: &Key, now: Timestamp) -> Option<Chore> {
        self.queues.retain(|_, queue| !(queue.remove(key) && queue.is_empty()));
        let (world, deadline) = (&self.world, self.incomplete.remove(key));
        let release = world.releases.get(key).filter(|it| it.is_settled() && !it.ledger().is_from_a_later_version())?;
        let bucket = Some(world.archive_for(release)).filter(|bucket| world.serves(*bucket))?;
        let is_decided = world.actions_on(release).all(|action| action.status.is_some());
        let version = self.due.get(&calendar_of(release)).and_then(|due| due.get(key));
        let is_due = is_decided && version == Some(&release.version());
        let record = (is_due || bucket.is_some()).then(|| world.record(release))?;
        let (target, is_owed) =
            (bucket.and_then(|bucket| self.target(bucket)), release.has_finalizer(ARCHIVE_FINALIZER));

        let has_reports = bucket.is_none() || world.has_final_reports(release);
        let is_whole = bucket.is_none() || has_reports && world.revisions_of(release).all(|found| found.is_some());
        let deadline = (!is_whole && (is_owed || is_due)).then(|| deadline.unwrap_or(backoff::after(now, PATIENCE)));
        self.incomplete.extend(deadline.map(|deadline| (key.clone(), deadline)));
        let is_final = is_decided && deadline.is_none_or(|deadline| deadline <= now);
        let (may_let_go, may_go) = (is_final && is_owed, is_final && is_due && has_reports && !is_owed);

        let is_archived = |target: &Target| self.archived.get(key) == Some(&stamp(target, &record));
        if !may_let_go && !may_go && target.as_ref().is_some_and(is_archived) {
            return None;
        }
        let lane = bucket.cloned().unwrap_or_default();
        if !self.has_a_lane(&lane) {
            self.queues.entry(lane).or_default().insert(key.clone());
            return None;
        }
        Some(match (may_go, may_let_go) {
            (true, _) => Chore::Retire(target, record),
            (_, true) => Chore::LetGo(target?, record),
            _ => Chore::Archive(target?, record),
        })
    }

    fn target(&self, bucket: &str) -> Option<Target> {
        self.findings.get(bucket)?.target(self.world.buckets.get(&Key::cluster_scoped(bucket))?)
    }

    fn errands_at(&self, bucket: &str) -> impl Iterator<Item = &Subject> {
        let is_there = move |errand: &Errand| errand.target.as_ref().map_or("", |target| &target.name) == bucket;
        self.under_way.iter().filter(move |(_, errand)| is_there(errand)).map(|(subject, _)| subject)
    }

    fn has_a_lane(&self, bucket: &str) -> bool {
        let busy = self.errands_at(bucket).filter(|subject| matches!(subject, Subject::Release(_))).count();
        busy < LANES && (bucket.is_empty() || self.target(bucket).is_some())
    }

    /// One at a time, so that a long queue costs nothing while its bucket is down.
    fn call_the_next(&mut self) {
        let open: Vec<_> = self.queues.keys().filter(|bucket| self.has_a_lane(bucket)).cloned().collect();
        for first in open.iter().filter_map(|bucket| self.queues.get(bucket)?.first()) {
            self.agenda.touch(Subject::Release(first.clone()));
        }
    }
}

impl Errand {
    fn of(chore: &Chore, now: Timestamp) -> Self {
        let (target, purpose) = match chore {
            Chore::Create(target) => (Some(target), Purpose::Reach(Stage::Exists)),
            Chore::Probe(target) => (Some(target), Purpose::Reach(Stage::Works)),
            Chore::Purge { target, .. } => (Some(target), Purpose::Reach(Stage::Purged)),
            Chore::Run { target, task, slot, .. } => {
                (Some(target), Purpose::Job { task: *task, slot: *slot, began: now })
            }
            Chore::Archive(target, record) => (Some(target), Purpose::Archive(stamp(target, record))),
            Chore::LetGo(target, _) => (Some(target), Purpose::Write),
            Chore::Retire(target, _) => (target.as_ref(), Purpose::Write),
            _ => (None, Purpose::Write),
        };
        Self { target: target.cloned(), purpose }
    }
}

fn stamp(target: &Target, Record { release, reports, actions, revisions, .. }: &Record) -> Stamp {
    let versions = reports.iter().map(|report| report.version()).chain(actions.iter().map(|action| action.version()));
    let versions = versions.chain(revisions.iter().map(|revision| revision.version()));
    (target.access.provider.place(), versions.chain([release.version()]).collect())
}
