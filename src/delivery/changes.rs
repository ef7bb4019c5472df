//! Judging the releases of one name in one environment together: a later one can mark a failure, or end it.

use jiff::{SignedDuration, Timestamp};

use super::outcome::Outcome;

/// An ordinary release that has been deployed in the environment, or has failed there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    /// When it was deployed or failed, whichever came first.
    pub time: Timestamp,
    /// `None` unless it has been deployed.
    pub lead_time: Option<SignedDuration>,
    pub has_failed: bool,
    /// `None` unless it has failed, and service has been restored.
    pub time_to_restore: Option<SignedDuration>,
}

/// For each of `outcomes`, which are in order, the change that it is, if it is one.
pub fn changes(outcomes: &[&Outcome]) -> Vec<Option<Change>> {
    let mut replaced_by = vec![None; outcomes.len()];
    for position in 0..outcomes.len() {
        if let Some(mark) = replaced_by_going_back(outcomes, position).and_then(|old| replaced_by.get_mut(old)) {
            mark.get_or_insert(position);
        }
    }
    let first_deployment = |from: usize| outcomes.iter().skip(from).find_map(|later| later.deployed);
    let change = |(position, (outcome, replaced_by)): (usize, (&&Outcome, Option<usize>))| {
        let (failed, restored) = match (outcome.failed, replaced_by) {
            (Some(failed), _) => (Some(failed), outcome.restored.or_else(|| first_deployment(position + 1))),
            (None, Some(go_back)) => (outcome.last_deployed.or(outcome.last_run_end), first_deployment(go_back)),
            (None, None) => (None, None),
        };
        let between = |from: Timestamp, to: Timestamp| to.duration_since(from).max(SignedDuration::ZERO);
        Some(Change {
            time: outcome.deployed.into_iter().chain(failed).min().filter(|_| outcome.goes_back_to.is_none())?,
            lead_time: outcome.deployed.map(|deployed| between(outcome.lead_time_start, deployed)),
            has_failed: failed.is_some(),
            time_to_restore: failed.zip(restored).map(|(failed, restored)| between(failed, restored)),
        })
    };
    outcomes.iter().zip(replaced_by).enumerate().map(change).collect()
}

/// If the release at `position` goes back and has begun to: the position of the one that the environment had then.
fn replaced_by_going_back(outcomes: &[&Outcome], position: usize) -> Option<usize> {
    let (earlier, go_back) = (outcomes.get(..position)?, outcomes.get(position).filter(|it| it.has_run)?);
    let old_release = go_back.goes_back_to.as_ref()?;
    // It has the order of the last release that entered. If that one is not on record, no other takes the blame.
    let place = |outcome: &Outcome| (outcome.order.time.0, outcome.order.arrival);
    earlier.last().filter(|last| place(last) == place(go_back))?;
    let replaced = earlier.iter().rposition(|it| it.has_run && !it.is_undone)?;
    earlier.get(replaced).filter(|it| it.release != *old_release).map(|_| replaced)
}
