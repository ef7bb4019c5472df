//! Sharing one exchange with a cloud among everything that needs the same credentials.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tracing::warn;

use super::error::Error;
use super::token::Expiring;

/// How long the outcome of an exchange is reused at least. Without this, each of a thousand workers would repeat an
/// exchange that fails.
const MIN_PAUSE: SignedDuration = SignedDuration::from_secs(2);

/// Credentials by key. An exchange that hangs delays only callers with its key who have nothing valid to use.
pub struct Cache<K, T>(Mutex<BTreeMap<K, Arc<Entry<T>>>>);

struct Entry<T> {
    last: Mutex<Option<Outcome<T>>>,
    /// Held during an exchange. If its holder is cancelled, the next caller takes over.
    turn: tokio::sync::Mutex<()>,
}

struct Outcome<T> {
    result: Result<Expiring<T>, Error>,
    renew_at: Timestamp,
}

impl<K, T> Default for Cache<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord, T: Clone> Cache<K, T> {
    /// Awaits `exchange` only if the credentials are past half of their life. If it fails, they are used to their end.
    pub async fn get(
        &self,
        key: K,
        exchange: impl Future<Output = Result<Expiring<T>, Error>>,
    ) -> Result<Expiring<T>, Error> {
        let entry = self.entry(key);
        let _turn = match (entry.turn.try_lock(), entry.valid(Timestamp::now())) {
            (Ok(turn), _) => turn,
            (Err(_), Some(valid)) => return Ok(valid),
            (Err(_), None) => entry.turn.lock().await,
        };
        match entry.recent(Timestamp::now()) {
            Some(result) => result,
            None => {
                let result = exchange.await;
                entry.record(result, Timestamp::now())
            }
        }
    }

    fn entry(&self, key: K) -> Arc<Entry<T>> {
        let mut entries = self.0.lock();
        if !entries.contains_key(&key) {
            // Secrets choose the keys, so forget those that are no longer used.
            let now = Timestamp::now();
            entries.retain(|_, it| Arc::strong_count(it) > 1 || it.recent(now).is_some() || it.valid(now).is_some());
        }
        let new_entry = || Arc::new(Entry { last: Mutex::new(None), turn: tokio::sync::Mutex::new(()) });
        entries.entry(key).or_insert_with(new_entry).clone()
    }
}

impl<T: Clone> Entry<T> {
    fn valid(&self, now: Timestamp) -> Option<Expiring<T>> {
        self.last.lock().as_ref()?.result.as_ref().ok().filter(|it| now < it.expires_at).cloned()
    }

    fn recent(&self, now: Timestamp) -> Option<Result<Expiring<T>, Error>> {
        self.last.lock().as_ref().filter(|last| now < last.renew_at).map(|last| last.result.clone())
    }

    fn record(&self, result: Result<Expiring<T>, Error>, now: Timestamp) -> Result<Expiring<T>, Error> {
        let result = result.and_then(|new| if now < new.expires_at { Ok(new) } else { Err(Error::Expired) });
        let (result, pause) = match (result, self.valid(now)) {
            (Ok(new), _) => {
                let half_life = now.duration_until(new.expires_at) / 2;
                (Ok(new), half_life.max(MIN_PAUSE))
            }
            (Err(error), Some(old)) => {
                warn!(%error, until = %old.expires_at, "cannot renew the cloud's credentials; using the last ones");
                (Ok(old), MIN_PAUSE)
            }
            (Err(error), None) => (Err(error), MIN_PAUSE),
        };
        let end = result.as_ref().map_or(Timestamp::MAX, |it| it.expires_at);
        let renew_at = now.checked_add(pause).unwrap_or(now).min(end);
        *self.last.lock() = Some(Outcome { result: result.clone(), renew_at });
        result
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use futures::FutureExt;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn lasting(value: u8) -> Result<Expiring<u8>, Error> {
        Ok(Expiring { value, expires_at: Timestamp::now() + SignedDuration::from_hours(1) })
    }

    #[tokio::test]
    async fn a_thousand_callers_share_one_exchange_whether_it_works_or_fails() {
        for result in [lasting(1), Err(Error::Signing)] {
            let (cache, exchanges) = (Cache::default(), AtomicU32::new(0));
            let exchange = async || {
                exchanges.fetch_add(1, Ordering::Relaxed);
                tokio::task::yield_now().await;
                result.clone()
            };
            let all = futures::future::join_all((0..1000).map(|_| cache.get((), exchange()))).await;
            assert!(all.iter().all(|each| each.is_ok() == result.is_ok()));
            assert_eq!(exchanges.load(Ordering::Relaxed), 1);
        }
    }

    #[tokio::test]
    async fn an_exchange_that_hangs_delays_no_other_key_and_nobody_with_valid_credentials() {
        let cache = Cache::default();
        let now_or_never = |key| cache.get(key, async { lasting(2) }).now_or_never().map(|it| it.unwrap().value);
        assert!(cache.entry("old").record(lasting(1), at(0)).is_ok());
        let mut hanging = ["new", "old"].map(|key| Box::pin(cache.get(key, std::future::pending())));
        assert!(hanging.iter_mut().all(|caller| caller.now_or_never().is_none()));
        assert_eq!(["new", "old", "other"].map(now_or_never), [None, Some(1), Some(2)]);

        drop(hanging);
        assert_eq!(["new", "old"].map(now_or_never), [Some(2); 2]);
    }

    #[test]
    fn credentials_are_renewed_at_half_life_and_outlast_failures_until_they_expire() {
        let entry = Cache::default().entry(());
        let record = |result, second| entry.record(result, at(second)).map(|it| it.value);
        let is_due = |second| entry.recent(at(second)).is_none();
        assert_eq!(record(Ok(Expiring { value: 1, expires_at: at(100) }), 0), Ok(1));
        assert_eq!([49, 50].map(is_due), [false, true]);
        assert_eq!(record(Err(Error::Signing), 50), Ok(1));
        assert_eq!([51, 52].map(is_due), [false, true]);
        assert_eq!(record(Err(Error::Signing), 99), Ok(1));
        assert!(is_due(100));
        assert_eq!(record(Ok(Expiring { value: 2, expires_at: at(100) }), 100), Err(Error::Expired));
    }
}
