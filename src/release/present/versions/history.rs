//! Sorting releases and DeploymentRecords by calendar and release name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use crate::api::{Deployment, DeploymentRecord, ReleaseCalendarSpec, ReleaseEvent};
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::series::{Rank, SeriesKey};
use crate::release::present::deployed::{Deployed, what_is_deployed};

/// What is known of one release name in one calendar.
#[derive(Clone, Debug, Default)]
pub struct NameHistory {
    pub calendar: CalendarRef,
    /// Empty for the stages that the calendar's groups share.
    pub name: String,
    pub record: Option<Arc<DeploymentRecord>>,
    /// The releases on the hub, newest first.
    pub releases: Vec<Arc<ReleaseEvent>>,
    /// The releases that only the archive has, newest first. Empty unless that has been read.
    pub archived: Vec<Arc<ReleaseEvent>>,
}

/// What the release is a release of, such as `checkout`.
pub fn release_name(release: &ReleaseEvent) -> String {
    SeriesKey::of(release).name
}

/// One history for each name and calendar, in the order of namespace, name and calendar.
pub fn histories(records: Vec<Arc<DeploymentRecord>>, mut releases: Vec<Arc<ReleaseEvent>>) -> Vec<NameHistory> {
    let mut found = BTreeMap::<SeriesKey, NameHistory>::new();
    for record in records {
        let calendar = CalendarRef::new(&record.namespace().unwrap_or_default(), &record.spec.calendar);
        let series = SeriesKey { name: record.spec.release_name.clone(), calendar };
        found.entry(series).or_default().record = Some(record);
    }
    releases.sort_by_cached_key(|release| Reverse(Rank::of(release)));
    for release in releases {
        found.entry(SeriesKey::of(&release)).or_default().releases.push(release);
    }
    let named = found.into_iter().map(|(SeriesKey { name, calendar }, it)| NameHistory { name, calendar, ..it });
    let mut all = Vec::from_iter(named);
    all.sort_by(|one, other| one.calendar.namespace.cmp(&other.calendar.namespace));
    all
}

impl NameHistory {
    /// Takes those of the `retired` releases that are of this name. Each replaces any copy that was read before.
    pub fn add_retired(&mut self, retired: &[Arc<ReleaseEvent>]) {
        let series = self.series();
        let all = self.releases.iter().chain(retired.iter().filter(|release| SeriesKey::of(release) == series));
        let by_name = BTreeMap::from_iter(all.map(|release| (release.name_any(), release.clone())));
        self.releases = by_name.into_values().collect();
        self.releases.sort_by_cached_key(|release| Reverse(Rank::of(release)));
    }

    /// Takes those of the `archived` releases that are of this name, and that the hub no longer has.
    pub fn add_archived(&mut self, archived: Vec<Arc<ReleaseEvent>>) {
        let series = self.series();
        let mut known = BTreeSet::from_iter(self.all_releases().map(|it| it.run_key().to_owned()));
        let is_new = |it: &Arc<ReleaseEvent>| SeriesKey::of(it) == series && known.insert(it.run_key().to_owned());
        self.archived.extend(archived.into_iter().filter(is_new));
        self.archived.sort_by_key(|release| Reverse(release.created()));
    }

    fn series(&self) -> SeriesKey {
        SeriesKey { name: self.name.clone(), calendar: self.calendar.clone() }
    }

    /// The releases on the hub, and then the archived ones.
    pub fn all_releases(&self) -> impl Iterator<Item = &Arc<ReleaseEvent>> {
        self.releases.iter().chain(&self.archived)
    }

    /// The deployments in the record, newest first.
    pub fn recorded(&self) -> impl Iterator<Item = &Deployment> {
        self.record.iter().flat_map(|record| &record.spec.deployments)
    }

    /// Whether a release of this object name is, or was, one of this name's.
    pub fn has_release(&self, object_name: &str) -> bool {
        self.all_releases().any(|release| release.name_any() == object_name)
            || self.recorded().any(|deployment| deployment.release == object_name)
    }

    /// Whether there is nothing but releases that the hub did not accept.
    pub fn is_empty(&self) -> bool {
        self.record.is_none()
            && self.releases.iter().all(|it| it.status.as_ref().is_some_and(|it| it.refusal.is_some()))
    }

    pub fn deployed(&self, calendar: Option<&ReleaseCalendarSpec>) -> Vec<Deployed> {
        what_is_deployed(self.record.as_deref(), self.releases.iter().map(Arc::as_ref), calendar)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(name: &str, calendar: &str, sequence: i64) -> Arc<ReleaseEvent> {
        let release = serde_json::json!({
            "metadata": {"namespace": "team", "name": name, "creationTimestamp": "2027-01-01T00:00:00Z"},
            "spec": {"calendar": calendar, "releaseName": "cart"},
            "status": {"sequence": sequence},
        });
        serde_json::from_value(release).unwrap()
    }

    #[test]
    fn retired_releases_join_their_own_history_once_and_in_order() {
        let mut history = histories(Vec::new(), vec![release("b", "shop", 3), release("c", "shop", 2)]).remove(0);
        history.add_retired(&[release("a", "shop", 1), release("c", "shop", 2), release("d", "other", 1)]);
        assert_eq!(Vec::from_iter(history.releases.iter().map(|release| release.name_any())), ["b", "c", "a"]);
    }
}
