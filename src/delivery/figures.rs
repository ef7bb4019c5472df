//! The four figures of a period, by name and environment.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Serialize;

use super::changes::{Change, changes};
use super::commit_time::commit_time;
use super::outcome::{Outcome, Target, outcomes_of};
use crate::api::ReleaseEvent;

const SECONDS_IN_A_WEEK: f64 = 7.0 * 86_400.0;

/// Releases, each reduced to what the figures need, and each once however many copies of it are added.
#[derive(Default)]
pub struct History {
    /// By namespace and `status.key`.
    releases: BTreeMap<(String, String), Arc<Reduced>>,
}

/// What the figures need of one release.
#[derive(Debug)]
pub struct Reduced {
    key: (String, String),
    /// Of two copies, the later has more of this.
    progress: (i32, usize, usize),
    outcomes: Vec<(Target, Outcome)>,
    /// Why its commit time is ignored.
    note: Option<String>,
}

/// The fields and their values are the output of `-o json`.
#[derive(Debug, PartialEq, Serialize)]
pub struct Report {
    pub since: Timestamp,
    pub until: Timestamp,
    pub figures: Vec<Figures>,
    /// The commit times that were ignored.
    pub notes: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    #[serde(flatten)]
    pub target: Target,
    pub deployments: usize,
    pub deployments_per_week: f64,
    /// The median.
    pub lead_time_seconds: Option<i64>,
    /// The releases that were deployed or have failed.
    pub changes: usize,
    pub failures: usize,
    /// From 0 to 1.
    pub change_failure_rate: f64,
    /// The median, of the failures that have ended.
    pub time_to_restore_seconds: Option<i64>,
    pub not_restored: usize,
}

/// Figures with no target of their own. `None` for a period without changes.
pub struct Trend {
    pub whole: Option<Figures>,
    /// Oldest first.
    pub weeks: Vec<Option<Figures>>,
}

impl Reduced {
    pub fn of(release: &ReleaseEvent) -> Self {
        let (execution, namespace) = (release.execution(), release.namespace().unwrap_or_default());
        let ended = execution.pipeline_runs.iter().filter(|record| record.status.has_ended()).count();
        let progress = (execution.round, ended, execution.decided_action_count());
        let note = commit_time(release).err().map(|why| {
            format!("the lead time of release {namespace}/{} counts from its creation: {why}", release.name_any())
        });
        Self { key: (namespace, release.run_key().to_owned()), progress, outcomes: outcomes_of(release), note }
    }
}

impl History {
    pub fn add(&mut self, release: &ReleaseEvent) {
        self.add_reduced(Arc::new(Reduced::of(release)));
    }

    /// Of two copies that have come equally far, the first is kept.
    pub fn add_reduced(&mut self, release: Arc<Reduced>) {
        if self.releases.get(&release.key).is_none_or(|known| known.progress < release.progress) {
            self.releases.insert(release.key.clone(), release);
        }
    }

    /// The figures of the changes from `since` up to and including `until`. What became of them later counts too.
    pub fn report(&self, since: Timestamp, until: Timestamp) -> Report {
        let weeks = until.duration_since(since).as_secs_f64().max(1.0) / SECONDS_IN_A_WEEK;
        let (mut figures, mut notes) = (Vec::new(), Vec::new());
        for (target, all) in self.changes_by_target() {
            let (within, their_notes): (Vec<_>, Vec<_>) =
                all.into_iter().filter(|(it, _)| (since..=until).contains(&it.time)).unzip();
            notes.extend(their_notes.into_iter().flatten().cloned());
            figures.extend((!within.is_empty()).then(|| Figures::of(target.clone(), &within, weeks)));
        }
        notes.sort();
        notes.dedup();
        Report { since, until, figures, notes }
    }

    /// The figures of all targets that are `counted`, taken together, in the `weeks` weeks that end at `until`.
    pub fn trend(&self, counted: impl Fn(&Target) -> bool, until: Timestamp, weeks: usize) -> Trend {
        let mut by_week = vec![Vec::new(); weeks];
        for (change, _) in self.changes_by_target().filter(|(target, _)| counted(target)).flat_map(|(_, all)| all) {
            let weeks_ago = until.duration_since(change.time).as_secs_f64().max(0.0) / SECONDS_IN_A_WEEK;
            by_week.get_mut(weeks_ago as usize).into_iter().for_each(|week| week.push(change));
        }
        let figures = |changes: &[Change], weeks: usize| {
            (!changes.is_empty()).then(|| Figures::of(Target::default(), changes, weeks as f64))
        };
        Trend {
            whole: figures(&by_week.concat(), weeks),
            weeks: by_week.iter().rev().map(|it| figures(it, 1)).collect(),
        }
    }

    /// Each change comes with the note of its release.
    fn changes_by_target(&self) -> impl Iterator<Item = (&Target, Vec<(Change, &Option<String>)>)> {
        let mut by_target = BTreeMap::<&Target, Vec<(&Outcome, &Option<String>)>>::new();
        for release in self.releases.values() {
            for (target, outcome) in &release.outcomes {
                by_target.entry(target).or_default().push((outcome, &release.note));
            }
        }
        by_target.into_iter().map(|(target, mut releases)| {
            releases.sort_by_key(|(outcome, _)| &outcome.order);
            let (outcomes, notes): (Vec<_>, Vec<_>) = releases.into_iter().unzip();
            let all = changes(&outcomes).into_iter().zip(notes).filter_map(|(change, note)| Some((change?, note)));
            (target, all.collect())
        })
    }
}

impl Figures {
    fn of(target: Target, changes: &[Change], weeks: f64) -> Self {
        let lead_times = Vec::from_iter(changes.iter().filter_map(|change| change.lead_time));
        let times_to_restore = Vec::from_iter(changes.iter().filter_map(|change| change.time_to_restore));
        let failures = changes.iter().filter(|change| change.has_failed).count();
        Self {
            target,
            deployments: lead_times.len(),
            deployments_per_week: lead_times.len() as f64 / weeks,
            lead_time_seconds: median_seconds(lead_times),
            changes: changes.len(),
            failures,
            change_failure_rate: failures as f64 / changes.len() as f64,
            not_restored: failures - times_to_restore.len(),
            time_to_restore_seconds: median_seconds(times_to_restore),
        }
    }
}

fn median_seconds(mut times: Vec<SignedDuration>) -> Option<i64> {
    times.sort();
    let (lower, upper) = (times.get(times.len().checked_sub(1)? / 2)?, times.get(times.len() / 2)?);
    Some(lower.as_secs().midpoint(upper.as_secs()))
}
