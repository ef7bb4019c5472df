//! Showing what the demo is doing: a spinner on a terminal, and one line for each thing done.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use kube::ResourceExt;
use tokio::time::Instant;

use crate::api::{Owner, ReleaseEvent};
use crate::cli::error::Error;
use crate::cli::terminal::print;
use crate::release::events_between;
use crate::release::overview::summary;
use crate::runtime::client::{ApiError, Selector};
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Watcher;
use crate::runtime::watch::Change;

/// Each step takes seconds. One that takes this long is stuck, and the demo says so and ends.
const STEP_TIMEOUT: Duration = Duration::from_secs(180);

pub async fn run_step<T>(what: &str, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let (spinner, began) = (spinner(what), Instant::now());
    let result =
        tokio::time::timeout(STEP_TIMEOUT, work).await.map_err(|_| format!("this step timed out: {what}"))??;
    spinner.finish_and_clear();
    print(&format!("{what}: done in {:.1} s\n", began.elapsed().as_secs_f64()))?;
    Ok(result)
}

/// Watches all releases, and prints each thing that happens to one.
pub struct ReleaseFeed {
    changes: BoxStream<'static, Result<Change<ReleaseEvent>, ApiError>>,
    releases: BTreeMap<Key, Arc<ReleaseEvent>>,
    began: Instant,
}

impl ReleaseFeed {
    pub fn new(user: &Watcher) -> Self {
        let changes = user.watch::<ReleaseEvent>("", Selector::default()).into_stream().boxed();
        Self { changes, releases: BTreeMap::new(), began: Instant::now() }
    }

    /// Prints what happens until the release passes `test`, and returns it as it is then.
    pub async fn until(&mut self, key: &Key, test: impl Fn(&ReleaseEvent) -> bool) -> Result<Arc<ReleaseEvent>, Error> {
        let (spinner, deadline) = (spinner("waiting for the hub"), Instant::now() + STEP_TIMEOUT);
        loop {
            match self.releases.get(key) {
                Some(release) if test(release) => return Ok(release.clone()),
                Some(release) if release.is_settled() => {
                    return Err(format!("release {key} ended too early: {}", summary(release)).into());
                }
                Some(release) => spinner.set_message(format!("{}: {}", key.name, summary(release))),
                None => {}
            }
            let change = tokio::time::timeout_at(deadline, self.changes.try_next()).await;
            let changed = match change.map_err(|_| format!("the release is stuck: {}", spinner.message()))?? {
                Some(Change::Listed(releases, _)) => releases,
                Some(Change::Applied(release)) => vec![release],
                Some(Change::Deleted(deleted, _)) if deleted != *key => Vec::new(),
                _ => return Err(format!("release {key} was deleted").into()),
            };
            changed.into_iter().try_for_each(|release| spinner.suspend(|| self.print_change(release)))?;
        }
    }

    fn print_change(&mut self, release: Arc<ReleaseEvent>) -> Result<(), Error> {
        let Some(before) = self.releases.insert(release.key(), release.clone()) else { return Ok(()) };
        let (seconds, name) = (self.began.elapsed().as_secs_f64(), release.name_any());
        for event in events_between(&Owner::Release(before), &Owner::Release(release)) {
            print(&format!("{seconds:>6.1} s  {name}  {}\n", event.message))?;
        }
        Ok(())
    }
}

/// The spinner is drawn only on a terminal, and is cleared when it is dropped.
fn spinner(message: &str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message.to_owned());
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}
