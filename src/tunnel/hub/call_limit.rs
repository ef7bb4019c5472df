//! How often one worker's agent may call. Each call costs the management cluster a read and a write.

use std::time::{Duration, Instant};

/// An agent that works makes two calls when it starts, and one for each tunnel after that.
const MAX_CALLS: u32 = 10;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct CallLimit {
    period_ends: Option<Instant>,
    calls: u32,
}

impl CallLimit {
    pub fn allows_another(&mut self, now: Instant) -> bool {
        if self.period_ends.is_none_or(|end| end <= now) {
            *self = Self { period_ends: Some(now + PERIOD), calls: 0 };
        }
        self.calls = self.calls.saturating_add(1);
        self.calls <= MAX_CALLS
    }
}

#[cfg(test)]
#[test]
fn a_flood_gets_ten_calls_in_each_ten_seconds() {
    let (mut limit, start) = (CallLimit::default(), Instant::now());
    let allowed = (0..3000).filter(|tick| limit.allows_another(start + Duration::from_millis(10 * tick)));
    assert_eq!(Vec::from_iter(allowed), Vec::from_iter([0..10, 1000..1010, 2000..2010].into_iter().flatten()));
}
