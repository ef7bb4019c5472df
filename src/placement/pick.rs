//! Picks the workers for a stage: filters the candidates, scores those that pass, and selects the best.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::candidate::Candidate;
use super::plugins::{Exclusion, Filter, FilterCategory, Scale};
use super::shortlist::{Points, RECORDED_SCORES, Shortlist, ShortlistEntry};
use super::unit::SchedulingUnit;
use super::webhook_cache::{WebhookLookup, WebhookWait};
use crate::api::{SchedulingMode, Score};

/// The most reasons for exclusion that a summary names. Each taint's key is one, so there may be many.
const MAX_REASONS: usize = 8;

pub struct Ranking<'c> {
    /// The workers to use, best first. It may be empty.
    pub selected: Vec<&'c Candidate<'c>>,
    /// How many workers could be used, before the limit on their number is applied.
    pub available: usize,
    /// The workers that lack only a free slot.
    pub full: Vec<&'c Candidate<'c>>,
    /// Such as `3/5 clusters are available: 2 not ready`.
    pub summary: String,
    /// The scores of the best workers, for the release's status.
    pub scores: Vec<Score>,
}

/// How many workers were excluded for each reason.
#[derive(Default)]
struct ExclusionCounts<'a>(BTreeMap<Exclusion<'a>, usize>);

/// Runs the profile's filters, scorers and selectors. At each point, webhooks are consulted through `lookup`.
///
/// In the mode `Duplicate`, only the membership filters apply: a worker is picked even while it is down or full.
pub fn pick_workers<'c>(
    unit: &SchedulingUnit,
    candidates: &'c [Candidate<'c>],
    lookup: &mut WebhookLookup,
) -> Result<Ranking<'c>, WebhookWait> {
    let mut exclusions = ExclusionCounts::default();
    let eligible = filter(unit, candidates, lookup, &mut exclusions)?;
    // Slots are checked after the webhooks, so that a webhook's replies stay valid while runs start and end.
    let (passed, full) = partition_by_free_slot(unit, eligible, &mut exclusions);
    let points = score(unit, &passed, lookup)?;
    let mut shortlist = select(unit, passed, &points, lookup, &mut exclusions)?;

    let available = shortlist.entries.len();
    let summary = exclusions.summary(available, candidates.len()) + &lookup.skipped_summary();
    shortlist.sort(unit.seed);
    let scores = shortlist.entries.iter().take(RECORDED_SCORES).map(|entry| entry.explain(&points)).collect();
    let in_use = candidates.iter().filter(|candidate| candidate.assigned > 0).count();
    Ok(Ranking { selected: shortlist.take_within_limit(in_use), available, full, summary, scores })
}

/// Why the worker is excluded, according to the built-in filters of the categories that `applies` accepts.
pub fn first_exclusion<'a>(
    unit: &SchedulingUnit,
    candidate: &Candidate<'a>,
    applies: impl Fn(FilterCategory) -> bool,
) -> Option<Exclusion<'a>> {
    let constraints = &unit.constraints();
    built_in_filters(unit, applies).find_map(|filter| filter.exclusion(constraints, candidate))
}

fn built_in_filters(
    unit: &SchedulingUnit,
    applies: impl Fn(FilterCategory) -> bool,
) -> impl Iterator<Item = &'static dyn Filter> {
    let enabled = unit.policy.profile.filters.built_in.iter().map(|(filter, _)| *filter);
    enabled.filter(move |filter| applies(filter.category()))
}

/// The candidates that pass the webhooks and the built-in filters, apart from those of slots.
fn filter<'c: 'e, 'e>(
    unit: &SchedulingUnit<'e>,
    candidates: &'c [Candidate<'c>],
    lookup: &mut WebhookLookup,
    exclusions: &mut ExclusionCounts<'e>,
) -> Result<Vec<&'c Candidate<'c>>, WebhookWait> {
    let applies = |category| match unit.mode {
        SchedulingMode::Duplicate => category == FilterCategory::Membership,
        SchedulingMode::Single | SchedulingMode::Divide => category != FilterCategory::Slots,
    };
    let (filters, constraints) = (Vec::from_iter(built_in_filters(unit, applies)), unit.constraints());
    let exclusion = |candidate| filters.iter().find_map(|filter| filter.exclusion(&constraints, candidate));
    let mut passed = Vec::from_iter(candidates.iter().filter(|candidate| exclusions.passes(exclusion(*candidate))));
    for (webhook, _) in &unit.policy.profile.filters.webhooks {
        let mut verdicts = lookup.filter(webhook, unit, &passed)?.into_iter().flatten();
        let refusal = Exclusion { reason: "refused by webhook", detail: &webhook.name };
        passed.retain(|_| exclusions.passes((verdicts.next() == Some(false)).then_some(refusal)));
    }
    Ok(passed)
}

/// The candidates that may take a run now, and those that are full.
fn partition_by_free_slot<'c: 'e, 'e>(
    unit: &SchedulingUnit,
    candidates: Vec<&'c Candidate<'c>>,
    exclusions: &mut ExclusionCounts<'e>,
) -> (Vec<&'c Candidate<'c>>, Vec<&'c Candidate<'c>>) {
    let applies = |category| category == FilterCategory::Slots && unit.mode != SchedulingMode::Duplicate;
    let (filters, constraints) = (Vec::from_iter(built_in_filters(unit, applies)), unit.constraints());
    let exclusion = |candidate| filters.iter().find_map(|filter| filter.exclusion(&constraints, candidate));
    candidates.into_iter().partition(|candidate| exclusions.passes(exclusion(*candidate)))
}

fn score(unit: &SchedulingUnit, candidates: &[&Candidate], lookup: &mut WebhookLookup) -> Result<Points, WebhookWait> {
    let (scorers, mut points) = (&unit.policy.profile.scorers, Points::new());
    let constraints = &unit.constraints();
    for (plugin, weight) in &scorers.built_in {
        let raw = candidates.iter().map(|candidate| plugin.score(constraints, candidate)).collect();
        points.push((plugin.name().to_owned(), weighted(raw, plugin.scale(), *weight)));
    }
    for (webhook, weight) in &scorers.webhooks {
        let raw = lookup.score(webhook, unit, candidates)?;
        points.extend(raw.map(|raw| (webhook.name.clone(), weighted(raw, Scale::Relative, *weight))));
    }
    Ok(points)
}

fn select<'c, 'e>(
    unit: &SchedulingUnit<'e>,
    candidates: Vec<&'c Candidate<'c>>,
    points: &Points,
    lookup: &mut WebhookLookup,
    exclusions: &mut ExclusionCounts<'e>,
) -> Result<Shortlist<'c>, WebhookWait> {
    let entry = |(position, candidate)| {
        let score = points.iter().filter_map(|(_, points)| points.get(position)).sum();
        ShortlistEntry { candidate, priority: 0, score, position }
    };
    let limit = if unit.mode == SchedulingMode::Single { 1 } else { usize::MAX };
    let mut shortlist = Shortlist { entries: candidates.into_iter().enumerate().map(entry).collect(), limit };
    let (selectors, constraints) = (&unit.policy.profile.selectors, unit.constraints());
    for (webhook, _) in &selectors.webhooks {
        let Some(chosen) = lookup.select(webhook, unit, &shortlist.entries)? else { continue };
        let refusal = Exclusion { reason: "not selected by webhook", detail: &webhook.name };
        let exclusion = |entry: &ShortlistEntry| (!chosen.contains(&entry.candidate.worker.name)).then_some(refusal);
        shortlist.entries.retain(|entry| exclusions.passes(exclusion(entry)));
    }
    selectors.built_in.iter().for_each(|(plugin, _)| plugin.select(&constraints, &mut shortlist));
    Ok(shortlist)
}

/// Scales the scores to between 0 and 100, and multiplies them by `weight`.
fn weighted(mut scores: Vec<i64>, scale: Scale, weight: i64) -> Vec<i64> {
    let (worst, best) = match scale {
        Scale::Percent => (0, 100),
        Scale::Relative => (scores.iter().copied().min().unwrap_or(0), scores.iter().copied().max().unwrap_or(0)),
    };
    // Floats, because a webhook may give any number.
    let step = if best == worst { 0.0 } else { 100.0 / best.abs_diff(worst) as f64 };
    for score in &mut scores {
        *score = ((*score).clamp(worst, best).abs_diff(worst) as f64 * step + 0.5) as i64 * weight;
    }
    scores
}

impl<'a> ExclusionCounts<'a> {
    /// Counts the exclusion, if there is one. Returns true if there is none.
    fn passes(&mut self, exclusion: Option<Exclusion<'a>>) -> bool {
        exclusion.map(|exclusion| *self.0.entry(exclusion).or_default() += 1).is_none()
    }

    fn summary(&self, available: usize, all: usize) -> String {
        let mut reasons: Vec<_> = self.0.iter().collect();
        reasons.sort_by_key(|(_, count)| Reverse(**count));
        let reasons: Vec<_> =
            reasons.iter().take(MAX_REASONS).map(|(exclusion, count)| format!("{count} {exclusion}")).collect();
        let colon = if reasons.is_empty() { "" } else { ": " };
        format!("{available}/{all} clusters are available{colon}{}", reasons.join(", "))
    }
}
