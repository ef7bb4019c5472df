//! Noticing that the hub has stopped, from its Lease and from the heartbeats that it writes for its workers.

use jiff::{SignedDuration, Timestamp};

/// A leader renews its Lease every 2 s, and after a crash a standby takes it within 16 s.
const LEASE_PATIENCE: SignedDuration = SignedDuration::from_secs(25);
/// A heartbeat is written once a minute, after the next probe.
const HEARTBEAT_PATIENCE: SignedDuration = SignedDuration::from_secs(90);

/// Something that the hub writes at intervals.
#[derive(Clone, Copy, Default)]
pub struct Sign {
    /// The time in it, by the hub's clock.
    written: Option<Timestamp>,
    /// When that last moved on, by our clock. This keeps a clock that is wrong from raising the alarm.
    seen_to_change: Option<Timestamp>,
}

impl Sign {
    pub fn observe(&mut self, written: Option<Timestamp>, now: Timestamp) {
        if written > self.written {
            *self = Self { written, seen_to_change: self.written.map(|_| now) };
        }
    }
}

/// The hub's last sign of life, if the next is overdue. A hub without leader election has no current Lease, and few
/// users may read one.
pub fn silent_since(lease: Sign, heartbeat: Sign, now: Timestamp) -> Option<Timestamp> {
    let is_outlived =
        |renewed: Timestamp| heartbeat.written.is_some_and(|it| it.duration_since(renewed) > LEASE_PATIENCE);
    let (sign, patience) = match lease.written {
        Some(renewed) if !is_outlived(renewed) => (lease, LEASE_PATIENCE),
        _ => (heartbeat, HEARTBEAT_PATIENCE),
    };
    sign.seen_to_change.or(sign.written).filter(|last| now.duration_since(*last) > patience)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hub_is_silent_once_its_best_sign_is_overdue_whatever_its_clock_says() {
        let at = |second| Timestamp::from_second(second).unwrap();
        // Each observation is the time that the hub wrote, and the time at which it was seen.
        let cases: [(&[_], &[_], _); _] = [
            (&[], &[], None),
            (&[(990, 995)], &[(940, 995)], None),
            (&[(900, 995)], &[(901, 995)], Some(900)),
            (&[(960, 995)], &[(955, 995)], Some(960)),
            (&[], &[(930, 995)], None),
            (&[], &[(900, 995)], Some(900)),
            (&[(5, 995)], &[(950, 995)], None),
            (&[(100, 995), (102, 997)], &[], None),
            (&[(5000, 900), (5002, 902), (5002, 999)], &[], Some(902)),
        ];
        for (lease, heartbeat, expected) in cases {
            let [of_lease, of_heartbeat] = [lease, heartbeat].map(|observations| {
                let mut sign = Sign::default();
                observations.iter().for_each(|(written, seen)| sign.observe(Some(at(*written)), at(*seen)));
                sign
            });
            assert_eq!(silent_since(of_lease, of_heartbeat, at(1000)), expected.map(at), "{lease:?} {heartbeat:?}");
        }
    }
}
