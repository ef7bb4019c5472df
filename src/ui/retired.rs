//! What the board keeps of retired releases: the last week's whole, and a few fields of each older one.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::pages::WEEKS;
use crate::api::ReleaseEvent;
use crate::delivery::Reduced;
use crate::release::versions::release_name;
use crate::release::{CalendarRef, sequence};
use crate::runtime::cache::Cache;
use crate::runtime::object::{Key, Object, Version};
use crate::runtime::watch::Change;

/// How long after its end a retired release stays on the front page and the timeline.
pub const WHOLE_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);

/// A week more than the charts show, since a release is judged together with the one before it.
const COUNTED_FOR: SignedDuration = SignedDuration::from_hours((WEEKS as i64 + 1) * 7 * 24);

/// What the board keeps of one retired release. How much is decided when it is read, so the board lists them all again
/// every day.
#[derive(Debug, Deserialize)]
#[serde(from = "ReleaseEvent")]
pub struct RetiredEntry {
    pub key: Key,
    pub version: Version,
    /// The namespace and the release name.
    name: Key,
    pub calendar: Key,
    pub sequence: Option<i64>,
    pub run_key: String,
    pub figures: Option<Arc<Reduced>>,
    whole: Option<Arc<ReleaseEvent>>,
}

/// The releases of one release name that are not kept whole, by object name.
pub type OlderReleases = BTreeMap<String, Arc<RetiredEntry>>;

#[derive(Default)]
pub struct RetiredReleases {
    all: Cache<RetiredEntry>,
    pub recent: BTreeMap<Key, Arc<ReleaseEvent>>,
    /// By namespace and release name. Each page shares these, so that its cost does not grow with them.
    pub older: BTreeMap<Key, Arc<OlderReleases>>,
}

impl RetiredEntry {
    fn at(release: ReleaseEvent, now: Timestamp) -> Self {
        let age = release.finished_at().map(|time| now.duration_since(time)).unwrap_or_default();
        let key = release.key();
        Self {
            version: release.version(),
            name: key.sibling(&release_name(&release)),
            key,
            calendar: CalendarRef::of(&release).key,
            sequence: sequence(&release),
            run_key: release.run_key().to_owned(),
            figures: (WHOLE_FOR..COUNTED_FOR).contains(&age).then(|| Arc::new(Reduced::of(&release))),
            whole: (age < WHOLE_FOR).then(|| Arc::new(release)),
        }
    }
}

impl From<ReleaseEvent> for RetiredEntry {
    fn from(release: ReleaseEvent) -> Self {
        Self::at(release, Timestamp::now())
    }
}

impl Object for RetiredEntry {
    fn key(&self) -> Key {
        self.key.clone()
    }

    fn version(&self) -> Version {
        self.version
    }
}

impl RetiredReleases {
    pub fn apply(&mut self, change: Change<RetiredEntry>) {
        if matches!(change, Change::Listed(..)) {
            *self = Self::default();
        }
        for delta in self.all.apply(change) {
            delta.old.inspect(|old| self.remove(old));
            delta.new.inspect(|new| self.insert(new));
        }
    }

    fn insert(&mut self, release: &Arc<RetiredEntry>) {
        if let Some(whole) = &release.whole {
            self.recent.insert(release.key.clone(), whole.clone());
        } else {
            let of_name = Arc::make_mut(self.older.entry(release.name.clone()).or_default());
            of_name.insert(release.key.name.clone(), release.clone());
        }
    }

    fn remove(&mut self, release: &RetiredEntry) {
        self.recent.remove(&release.key);
        if let Some(of_name) = self.older.get_mut(&release.name).map(Arc::make_mut) {
            of_name.remove(&release.key.name);
            if of_name.is_empty() {
                self.older.remove(&release.name);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn finished(name: &str, days_ago: i64) -> Arc<RetiredEntry> {
        let time = Timestamp::UNIX_EPOCH;
        let condition = json!({"type": "Finished", "status": "True", "reason": "Completed", "message": "", "lastTransitionTime": time});
        let release = json!({
            "metadata": {"namespace": "shop", "name": name, "resourceVersion": "1"},
            "spec": {"calendar": "web", "releaseName": "cart"},
            "status": {"phase": "Completed", "releaseName": "cart", "key": name, "conditions": [condition]},
        });
        let now = time + SignedDuration::from_hours(24 * days_ago);
        Arc::new(RetiredEntry::at(serde_json::from_value(release).unwrap(), now))
    }

    #[test]
    fn less_is_kept_of_a_release_the_older_it_is_and_nothing_once_it_is_deleted() {
        let mut retired = RetiredReleases::default();
        retired.apply(Change::Listed(vec![finished("a", 400), finished("b", 30), finished("c", 6)], Version(1)));
        assert_eq!(Vec::from_iter(retired.recent.keys().map(|key| &*key.name)), ["c"]);
        let older = retired.older[&Key::new("shop", "cart")].iter().map(|(name, it)| (&**name, it.figures.is_some()));
        assert_eq!(Vec::from_iter(older), [("a", false), ("b", true)]);

        retired.apply(Change::Listed(vec![finished("c", 7)], Version(2)));
        assert!(retired.recent.is_empty() && retired.older[&Key::new("shop", "cart")].len() == 1);
        retired.apply(Change::Deleted(Key::new("shop", "c"), Version(3)));
        assert!(retired.older.is_empty());
    }
}
