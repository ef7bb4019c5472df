//! Replacing a login before it expires.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::sleep;
use tracing::warn;

use super::issuer::Issuer;
use super::login::ExpiringLogin;
use crate::runtime::backoff;

/// An issuer with a cache gives the same token until shortly before its end, and is asked no faster.
const MIN_PAUSE: Duration = Duration::from_secs(1);

/// A sleep does not advance while the machine is suspended, but a login still expires.
const MAX_PAUSE: Duration = Duration::from_secs(3600);

/// The login that follows `current`. It asks the issuer after a half to two thirds of the remaining time, so that
/// workers do not renew in step, and fails only once `current` has expired.
pub async fn renew(issuer: &Issuer, current: &ExpiringLogin, cluster: &str) -> Result<ExpiringLogin, String> {
    let Some(mut expires_at) = current.expires_at else { return std::future::pending().await };
    let mut failures = 0_u32;
    loop {
        let now = Timestamp::now();
        let left = now.duration_until(expires_at).max(SignedDuration::ZERO).unsigned_abs();
        let pause = if failures == 0 {
            left / 60 * (30 + now.subsec_microsecond().unsigned_abs() % 11)
        } else {
            backoff::delay(failures, now)
        };
        sleep(pause.clamp(MIN_PAUSE, MAX_PAUSE)).await;
        match issuer.issue().await {
            Ok(expiring) if expiring.login != current.login => return Ok(expiring),
            Ok(same) => (expires_at, failures) = (same.expires_at.unwrap_or(Timestamp::MAX), 0),
            Err(error) if expires_at <= Timestamp::now() => return Err(error),
            Err(error) => {
                warn!(cluster, error, "cannot renew the credentials; trying again");
                failures = failures.saturating_add(1);
            }
        }
    }
}
