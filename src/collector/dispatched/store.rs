//! The claims of all releases and groups, and the write that each one's report needs.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;

use super::claim::{self, Claim};
use super::created_run::{add_created_run, lacks_created_run};
use crate::api::labels::RETIRED;
use crate::api::{Owner, OwnerKind, PipelineRunReport, ReleaseEvent, ReleaseGroup};
use crate::collector::write::{Absence, Write};
use crate::fleet::{RunKey, WorkerStore};
use crate::retired::Outline;
use crate::runtime::cache::{Cache, Delta};
use crate::runtime::index::Index;
use crate::runtime::object::Key;
use crate::runtime::watch::Change;
use crate::tekton::Run;

/// Each `…_changed` method returns the keys of the reports that the change concerns.
#[derive(Default)]
pub struct DispatchedRuns {
    releases: Cache<ReleaseEvent>,
    retired: Cache<Outline>,
    groups: Cache<ReleaseGroup>,
    /// By the key of their reports.
    claims: BTreeMap<Key, Claim>,
    claims_by_worker: Index<String, Key>,
    /// Runs that ended and were pruned before their reports said so.
    pruned: BTreeMap<Key, Arc<Run>>,
    /// Runs as they last were with their JSON, which their reports may not have yet.
    with_json: BTreeMap<Key, Arc<Run>>,
}

impl DispatchedRuns {
    pub fn is_synced(&self) -> bool {
        self.releases.is_synced() && self.groups.is_synced()
    }

    pub fn releases_changed(&mut self, change: Change<ReleaseEvent>) -> Vec<Key> {
        self.releases.apply(change).into_iter().flat_map(|delta| self.owner_changed(delta, Owner::Release)).collect()
    }

    /// This concerns no report by itself. Until it comes, deleting a retired release's report fails, and is tried again.
    pub fn retired_changed(&mut self, change: Change<Outline>) {
        self.retired.apply(change);
    }

    pub fn groups_changed(&mut self, change: Change<ReleaseGroup>) -> Vec<Key> {
        self.groups.apply(change).into_iter().flat_map(|delta| self.owner_changed(delta, Owner::Group)).collect()
    }

    pub fn run_changed(&mut self, cluster: &str, Delta { key, old, new }: Delta<Run>) -> Key {
        let key = claim::report_key(&RunKey::new(cluster, key));
        if let Some(run) = old.as_ref().filter(|old| has_json(old) && !new.as_deref().is_some_and(has_json)) {
            self.with_json.insert(key.clone(), run.clone());
        }
        if let Some(run) = old.filter(|run| new.is_none() && run.phase.has_ended()) {
            self.pruned.insert(key.clone(), run);
        }
        key
    }

    pub fn reports_of(&self, cluster: &String) -> impl Iterator<Item = &Key> {
        self.claims_by_worker.get(cluster)
    }

    /// The write that would make a report right.
    pub fn next_write(
        &self,
        key: &Key,
        stored: Option<&Arc<PipelineRunReport>>,
        workers: &WorkerStore,
    ) -> Option<Write> {
        let Some(claim) = self.claims.get(key) else { return self.follow_owner(key, stored?) };
        let live = workers.run(&claim.run()?).filter(|run| claim.is_for(run));
        let [pruned, with_json] =
            [&self.pruned, &self.with_json].map(|runs| runs.get(key).filter(|it| claim.is_for(it)));
        let (seen, known) = (live.or(pruned), stored.map(Arc::as_ref));
        let mut desired = claim.changed_report(key, seen.map(Arc::as_ref), known)?;
        let whole = live.filter(|run| has_json(run)).or(with_json);
        // If the worker still has the run, the executor can read what the cache lacks.
        if lacks_created_run(&desired, known) && (whole.is_some() || live.is_none()) {
            add_created_run(&mut desired, whole.and_then(|run| run.provenance.as_deref()));
        }
        Some(Write::create_or_replace(desired, stored))
    }

    /// Call this when the report needs no further write.
    pub fn mark_up_to_date(&mut self, key: &Key) {
        self.pruned.remove(key);
        self.with_json.remove(key);
    }

    fn owner_changed<T>(&mut self, delta: Delta<T>, into_owner: fn(Arc<T>) -> Owner) -> Vec<Key> {
        let [old, new] = [delta.old, delta.new].map(|object| object.map(into_owner));
        let (mut removed, mut concerned) = (BTreeMap::new(), Vec::new());
        for (run, claim) in old.iter().flat_map(Claim::all_of) {
            let key = claim::report_key(&run);
            self.claims_by_worker.update(&key, [run.cluster], []);
            self.claims.remove(&key);
            removed.insert(key, claim);
        }
        for (run, claim) in new.iter().flat_map(Claim::all_of) {
            let key = claim::report_key(&run);
            if removed.remove(&key).is_none_or(|before| !before.is_equivalent_to(&claim)) {
                concerned.push(key.clone());
            }
            self.claims_by_worker.update(&key, [], [run.cluster]);
            self.claims.insert(key, claim);
        }
        concerned.extend(removed.into_keys());
        concerned
    }

    /// A report is retired with its owner, and is deleted with it whether or not a garbage collector runs.
    fn follow_owner(&self, key: &Key, stored: &Arc<PipelineRunReport>) -> Option<Write> {
        let is_leaving = stored.metadata.deletion_timestamp.is_some() || stored.labels().contains_key(RETIRED);
        let reference = stored.owner_references().first().filter(|_| !is_leaving)?;
        let (owner, uid) = (key.sibling(&reference.name), reference.uid.clone());
        let (kind, current_uid) = match reference.kind.as_str() {
            "ReleaseEvent" if self.is_retired(&owner) => {
                return Some(Write::Retire(stored.clone(), reference.name.clone()));
            }
            "ReleaseEvent" => (OwnerKind::Release, self.releases.get(&owner).and_then(|release| release.uid())),
            "ReleaseGroup" => (OwnerKind::Group, self.groups.get(&owner).and_then(|group| group.uid())),
            _ => return None,
        };
        (current_uid.as_ref() != Some(&uid))
            .then(|| Write::Delete { stored: stored.clone(), absence: Absence::Owner(kind, owner, uid) })
    }

    fn is_retired(&self, release: &Key) -> bool {
        self.releases.get(release).is_none() && self.retired.get(release).is_some_and(|outline| outline.shared.is_final)
    }
}

fn has_json(run: &Run) -> bool {
    run.provenance.as_ref().is_some_and(|provenance| provenance.json.is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{Omission, labels};
    use crate::collector::dispatched::created_run::keeps_created_run;
    use crate::fleet::{ClusterChange, ClusterEvent};
    use crate::runtime::object::{Object, Version};

    fn run(version: u8, finalizers: &[&str]) -> Change<Run> {
        let metadata = json!({
            "namespace": "team", "name": "run", "uid": "u", "resourceVersion": version.to_string(),
            "annotations": {labels::RECORD: "run"}, "finalizers": finalizers,
        });
        let status = json!({"conditions": [{"type": "Succeeded", "status": "True", "reason": version.to_string()}]});
        let run = json!({"metadata": metadata, "spec": {"params": []}, "status": status});
        Change::Applied(serde_json::from_str(&run.to_string()).unwrap())
    }

    /// The report to write once the worker's watch has delivered `changes`.
    fn report_after(changes: &[Change<Run>], stored: Option<&Arc<PipelineRunReport>>) -> PipelineRunReport {
        let (mut runs, mut workers) = (DispatchedRuns::default(), WorkerStore::default());
        let record =
            json!({"pipeline": "a", "attempt": 1, "cluster": "eu", "name": "run", "uid": "u", "status": "Completed"});
        let metadata = json!({"namespace": "team", "name": "cart", "uid": "owner"});
        let release = json!({"metadata": metadata, "spec": {"calendar": "shop"}, "status": {"pipelineRuns": [record]}});
        let keys = runs.releases_changed(Change::Applied(serde_json::from_value(release).unwrap()));
        for change in changes {
            let event =
                ClusterEvent { cluster: "eu".into(), change: ClusterChange::Runs(String::new(), change.clone()) };
            workers.apply(event).into_iter().for_each(|delta| drop(runs.run_changed("eu", delta)));
        }
        runs.next_write(&keys[0], stored, &workers).unwrap().report().clone()
    }

    #[test]
    fn the_first_report_has_the_run_even_if_that_was_pruned_before_it() {
        let (held, freed) = (run(1, &[labels::FINALIZER]), run(2, &[]));
        let all = [held, freed, Change::Deleted(Key::new("team", "run"), Version(3))];
        for seen in 1..=3 {
            let report = report_after(&all[..seen], None);
            assert!(report.has_created_run() && report.annotations()[labels::CREATED_RUN].contains("params"));
        }
        // A hub that has started since never saw the run with its finalizer.
        assert!(lacks_created_run(&report_after(&all[1..2], None), None));
        assert_eq!(report_after(&all[1..], None).created().unwrap().omitted, Some(Omission::Pruned));
    }

    #[test]
    fn a_cached_report_lacks_the_run_and_a_later_write_keeps_it() {
        let mut cached = report_after(&[run(1, &[labels::FINALIZER])], None);
        cached.drop_unused_fields();
        assert_eq!(cached.metadata.annotations, None);
        let cached = Arc::new(cached);
        let next = report_after(&[run(2, &[])], Some(&cached));
        assert!(keeps_created_run(&next, Some(&cached)) && !lacks_created_run(&next, Some(&cached)));
        assert_eq!(next.created(), cached.created());
    }
}
