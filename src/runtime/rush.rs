//! Letting a burst of releases go ahead of the work that may trail it.
//!
//! Each report or Event that an API server stores takes time from the claims and starts. The release
//! controller notices a [`Rush`], and tells the writers of those through a [`Signal`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::backoff::after;

/// It is a rush while so many subjects have each written within the window. With fewer, or a longer
/// window, the reports of a fleet that is merely busy would trail.
const CROWD: usize = 50;
const WINDOW: Duration = Duration::from_secs(5);

/// The longest that anything gives way for. The next rush waits for as long as this one has lasted, so
/// trailing work has at least half of all time.
const LONGEST: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Rush<S> {
    /// The last to write, each once, oldest first.
    writers: VecDeque<(S, Timestamp)>,
    began: Timestamp,
    ends: Timestamp,
}

impl<S> Default for Rush<S> {
    fn default() -> Self {
        Self { writers: VecDeque::new(), began: Timestamp::MIN, ends: Timestamp::MIN }
    }
}

impl<S: PartialEq> Rush<S> {
    /// When it will end, if one is on.
    pub fn end(&self, now: Timestamp) -> Option<Timestamp> {
        (self.began..self.ends).contains(&now).then_some(self.ends)
    }

    /// Returns how much longer the rush lasts, if this write begins or prolongs it.
    pub fn note_write(&mut self, subject: S, now: Timestamp) -> Option<Duration> {
        self.writers.retain(|(writer, time)| *writer != subject && *time <= now);
        self.writers.push_back((subject, now));
        let (_, since) = (self.writers.len() >= CROWD).then(|| self.writers.pop_front())??;
        let rest = self.ends..after(self.ends, self.ends.duration_since(self.began).unsigned_abs());
        if after(since, WINDOW) <= now || rest.contains(&now) {
            return None;
        }
        if self.end(now).is_none() {
            self.began = now;
        }
        self.ends = after(since, WINDOW).min(after(self.began, LONGEST));
        Some(self.ends.duration_since(now).unsigned_abs())
    }
}

#[derive(Clone, Default)]
pub struct Signal(Arc<Mutex<Option<Instant>>>);

impl Signal {
    pub fn raise_for(&self, time: Duration) {
        *self.0.lock() = Instant::now().checked_add(time);
    }

    /// Ends once there is no rush.
    pub async fn give_way(&self) {
        let end = || self.0.lock().filter(|end| *end > Instant::now());
        while let Some(end) = end() {
            tokio::time::sleep_until(end.into()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millisecond: i64) -> Timestamp {
        Timestamp::from_millisecond(1_000_000 + millisecond).unwrap()
    }

    #[test]
    fn a_rush_takes_a_crowd_and_lasts_while_all_of_it_is_within_the_window() {
        let mut rush = Rush::default();
        for subject in (1..CROWD).chain(1..CROWD) {
            assert_eq!(rush.note_write(subject, at(0)), None);
        }
        assert_eq!(rush.note_write(0, at(1000)), Some(Duration::from_secs(4)));
        assert_eq!([-1, 4999, 5000].map(|time| rush.end(at(time))), [None, Some(at(5000)), None]);
        assert_eq!(rush.note_write(CROWD, at(60_000)), None);
    }

    #[test]
    fn under_any_load_no_rush_is_long_and_rushes_take_at_most_half_of_the_time() {
        for seed in 1..10 {
            let (mut dice, mut rush) = (fastrand::Rng::with_seed(seed), Rush::default());
            let (mut rushed, mut in_a_row, longest) = (0, 0, LONGEST.as_millis() as i64 / 100);
            for step in 0..3000 {
                for _ in 0..dice.u64(..=seed + 1) {
                    rush.note_write(dice.u16(..), at(step * 100));
                }
                let is_on = i64::from(rush.end(at(step * 100)).is_some());
                (rushed, in_a_row) = (rushed + is_on, (in_a_row + 1) * is_on);
                assert!(in_a_row <= longest && rushed <= (step + 1 + longest) / 2, "seed {seed}, step {step}");
            }
            assert!(rushed > 0, "seed {seed}");
        }
    }
}
