//! What `yardmaster status` lists is what the workers last ran. This goes by the runs that started, and how they ended.

use std::collections::BTreeSet;

use serde_json::Value;

use super::imports::imported_at;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::definitions::{definition, definition_at};
use crate::release::tests::simulation::check::query::environments::has_environments;
use crate::release::tests::simulation::check::query::graph;
use crate::release::tests::simulation::check::query::policies::placement;
use crate::release::tests::simulation::check::query::progress::{has_ended, may_have_run, own_records, record_of};
use crate::release::tests::simulation::check::query::runs::is_rollback;
use crate::release::tests::simulation::check::query::series::is_older;
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{STAGES, WORKERS};
use crate::release::tests::simulation::templates::NO_PREVIOUS;

/// What a stage has left on a worker.
#[derive(Debug)]
enum Left<'a> {
    Nothing,
    /// Replicas that share a worker differ if an Amend came between them.
    Versions(BTreeSet<&'a str>),
    /// A run or a rollback of the release with this UID failed, and nothing has made up for that.
    Uncertain(&'a str),
    /// The hub could not see how the last run ended or which was the last, or a policy has moved the stage away.
    Unknown,
}

/// The runs and rollbacks of one stage and release name, in the order in which they started.
struct StageHistory<'a> {
    facts: &'a Facts,
    name: &'a str,
    stage: &'a str,
    runs: Vec<&'a Value>,
}

/// `listing` has an item for each stage and worker.
pub fn check_listing(facts: &Facts, name: &str, listing: &[Value], coverage: &mut Coverage) -> CheckResult {
    ensure!(listing.iter().all(|it| STAGES.contains(&it.text("stage"))), "lists a finally stage");
    for stage in STAGES {
        let history = StageHistory::new(facts, name, stage);
        for worker in WORKERS.into_iter().chain([""]) {
            let listed: Vec<_> = listing.iter().filter(|it| it["stage"] == stage && it["worker"] == worker).collect();
            let left = history.left_on(worker);
            let is_right = match listed[..] {
                [] => !history.must_be_listed(worker, &left),
                [item] => history.agrees(item, &left, coverage),
                _ => false,
            };
            ensure!(
                is_right,
                "has {} for {stage} on {worker:?}, which has {left:?}",
                Value::from_iter(listed.into_iter().cloned())
            );
        }
    }
    Ok(())
}

impl<'a> StageHistory<'a> {
    fn new(facts: &'a Facts, name: &'a str, stage: &'a str) -> Self {
        let runs = facts.started.iter().map(|(_, run)| facts.last_by_uid[run.uid()].as_ref());
        let runs = runs.filter(|run| (run.hub_metadata("release-name"), run.hub_metadata("stage")) == (name, stage));
        // A run whose pod never got a node has changed nothing.
        let runs = runs.filter(|run| record_of(facts.owner_of(run), run).is_none_or(may_have_run));
        Self { facts, name, stage, runs: runs.collect() }
    }

    fn last_on(&self, worker: &str) -> Option<&'a Value> {
        self.runs.iter().copied().rfind(|run| run.hub_metadata("cluster") == worker)
    }

    fn left_on(&self, worker: &str) -> Left<'a> {
        let Some(last) = self.last_on(worker) else { return self.imported_on(worker) };
        let key = last.hub_metadata("key");
        let own: Vec<_> = self.runs.iter().copied().filter(|run| run.hub_metadata("key") == key).collect();
        let is_here = |run: &Value| run.hub_metadata("cluster") == worker;
        if own.iter().any(|run| is_here(run) && !self.was_seen_to_end(run)) || self.ran_out_of_turn() {
            return Left::Unknown;
        } else if is_rollback(last) {
            return if has_succeeded(last) { self.restored_by(last) } else { Left::Uncertain(key) };
        }
        let since_undone = own.rsplit(|run| is_here(run) && is_rollback(run) && has_succeeded(run)).next().unwrap();
        let is_made_up_for = |index: usize| {
            let run = since_undone[index];
            let mut later = since_undone[index..].iter().filter(|it| has_succeeded(it) && !is_rollback(it));
            later.any(|later| match is_rollback(run) {
                true => is_here(later),
                false => {
                    ["", run.hub_metadata("replica")].contains(&later.hub_metadata("replica"))
                        && (is_here(later) || self.is_on_any_worker(later) && self.was_seen_to_end(later))
                }
            })
        };
        if (0..since_undone.len()).any(|index| is_here(since_undone[index]) && !is_made_up_for(index)) {
            return Left::Uncertain(key);
        }
        let versions =
            since_undone.iter().filter(|run| is_here(run) && has_succeeded(run)).filter_map(|run| run.param("version"));
        Some(versions.collect::<BTreeSet<_>>()).filter(|it| !it.is_empty()).map_or(Left::Unknown, Left::Versions)
    }

    fn imported_on(&self, worker: &str) -> Left<'a> {
        let imported = imported_at(self.facts, self.name, self.stage, None).into_iter();
        let here = imported.filter(|run| run.hub_metadata("cluster") == worker).filter_map(|run| run.param("version"));
        Some(here.collect::<BTreeSet<_>>()).filter(|it| !it.is_empty()).map_or(Left::Nothing, Left::Versions)
    }

    /// What the rollback's own params say that it returned to.
    fn restored_by(&self, rollback: &'a Value) -> Left<'a> {
        match rollback.param("previous") {
            // An import that came later says what was there.
            Some(NO_PREVIOUS) if !imported_at(self.facts, self.name, self.stage, None).is_empty() => Left::Unknown,
            Some(NO_PREVIOUS) => Left::Nothing,
            Some(previous) => Left::Versions(previous.split('/').take(1).collect()),
            None => Left::Versions(rollback.param("version").into_iter().collect()),
        }
    }

    /// Outside the environments, releases take no turns. An older one may then run the stage after a newer one, and the
    /// run that starts first may be the last that the hub sees end.
    fn ran_out_of_turn(&self) -> bool {
        let takes_no_turn = |run: &Value| {
            let (stage, definition) = self.facts.stage_of(run);
            has_environments(definition) && !stage.has("environment")
        };
        let seen_to_end = |run: &Value| record_of(self.facts.owner_of(run), run)?.time("observedTime");
        let is_reversed = |first: &Value, second: &Value| {
            first.hub_metadata("key") != second.hub_metadata("key")
                && (takes_no_turn(first) || takes_no_turn(second))
                && (is_older(self.facts.owner_of(second), self.facts.owner_of(first))
                    || seen_to_end(first) > seen_to_end(second))
        };
        self.runs.iter().enumerate().any(|(index, first)| self.runs[index..].iter().any(|it| is_reversed(first, it)))
    }

    fn was_seen_to_end(&self, run: &Value) -> bool {
        let is_out_of_sight = self.facts.erased.contains(run.uid()) || self.facts.abandoned.contains(run.uid());
        let record = record_of(self.facts.owner_of(run), run).filter(|record| has_ended(record));
        record.is_some_and(|record| !is_out_of_sight || (record["status"] == "Completed") == has_succeeded(run))
    }

    fn is_on_any_worker(&self, run: &Value) -> bool {
        placement(self.facts.owner_of(run), self.stage).is_some_and(|placement| placement["mode"] != "Duplicate")
    }

    /// The UIDs of the releases with a claimed run or rollback there that ended without starting. The hub cannot tell
    /// that such a run did nothing.
    fn claimed_in_vain(&self, worker: Option<&str>) -> Vec<&'a str> {
        let is_in_vain = |record: &Value| {
            [&record["pipeline"], &record["rollbackOf"]].contains(&&Value::from(self.stage))
                && worker.is_none_or(|worker| record["cluster"] == worker)
                && may_have_run(record)
                && has_ended(record)
                && self.runs.iter().all(|run| record["uid"] != run.uid())
        };
        self.releases().filter(|release| own_records(release).any(is_in_vain)).map(Json::uid).collect()
    }

    fn releases(&self) -> impl Iterator<Item = &'a Value> {
        let all = self.facts.last_by_uid.values().map(AsRef::as_ref);
        all.filter(|it: &&Value| it.has("status.sequence") && it.text("spec.releaseName") == self.name)
    }

    fn agrees(&self, item: &Value, left: &Left, coverage: &mut Coverage) -> bool {
        let (worker, is_certain) = (item.text("worker"), item.flag("certain"));
        match left {
            Left::Unknown => true,
            _ if !is_certain && self.claimed_in_vain(Some(worker)).contains(&item.text("key")) => true,
            Left::Nothing => false,
            Left::Uncertain(key) => {
                coverage.record("deployed:uncertain");
                !is_certain && item["key"] == *key
            }
            Left::Versions(versions) => {
                coverage.record(match self.last_on(worker) {
                    Some(run) if is_rollback(run) => "deployed:restored",
                    Some(_) => "deployed:completed",
                    None => "deployed:imported",
                });
                coverage.record_if(self.facts.going_back.origins.contains_key(item.text("key")), "deployed:wentBack");
                is_certain && versions.contains(item.text("version"))
            }
        }
    }

    fn must_be_listed(&self, worker: &str, left: &Left) -> bool {
        let imported = imported_at(self.facts, self.name, self.stage, Some(worker));
        let Some(last) = self.last_on(worker).or(imported.first().copied()) else { return false };
        matches!(left, Left::Versions(_) | Left::Uncertain(_))
            && !self.is_replaced_elsewhere(last)
            && self.deploys(last)
    }

    /// A `Single` or `Divide` policy replaces what an earlier release left on any worker.
    fn is_replaced_elsewhere(&self, last: &Value) -> bool {
        let later = self.runs.iter().rev().take_while(|run| run.uid() != last.uid());
        let mut later = later.filter(|run| run.hub_metadata("key") != last.hub_metadata("key"));
        let names_no_worker = last.hub_metadata("cluster").is_empty();
        later.any(|run| names_no_worker || self.is_on_any_worker(run))
            || self
                .claimed_in_vain(None)
                .iter()
                .any(|key| names_no_worker || placement(&self.facts.last_by_uid[*key], self.stage).is_some())
    }

    /// In an environment, only the stages with a rollback are listed if it has any, and none that a release had no need
    /// of. This is false if the releases of the name disagree on that.
    fn deploys(&self, last: &Value) -> bool {
        let truth = &self.facts.truth;
        let environment_in =
            |definition: &'a Value| definition.named("pipelines", self.stage).map_or("", |it| it.text("environment"));
        let (live, own) = (definition_at("", truth), definition(self.facts.owner_of(last), truth));
        if environment_in(live).is_empty() && environment_in(own).is_empty() {
            // An Amend may have removed the stage after it ran in an environment.
            let mut records = own_records(self.facts.owner_of(last));
            return !records.any(|record| record["pipeline"] == self.stage && record.has("environment"));
        }
        let has_a_rollback = |stage: &Value| stage.has("rollback") || stage.has("rollbackRef");
        let environment = environment_in(live);
        self.releases().filter(|release| release.has("status.revision")).all(|release| {
            let definition = definition(release, truth);
            let is_skipped = |it: &Value| {
                it["pipeline"] == self.stage
                    && matches!(it.text("reason"), "ConditionFalse" | "NotNeeded" | "RanBefore")
            };
            let has_run_there = release
                .records()
                .iter()
                .any(|it| it["environment"] == environment && (it.has("uid") || it["reason"] == "Imported"));
            let are_in_it =
                |it: &Value| Vec::from_iter(graph::stages_in(it, environment).map(|stage| stage["name"].clone()));
            // A stage is listed as it was when it ran, and an Amend may have given it a rollback since.
            let had_the_same_rollback = |record: &Value| {
                let then = definition_at(record.text("revision"), truth).named("pipelines", self.stage);
                then.map(has_a_rollback) == definition.named("pipelines", self.stage).map(has_a_rollback)
            };
            let revisions =
                release.records().iter().chain(release.list("status.amendments")).filter(|it| it.has("revision"));
            let earlier = revisions.map(|it| definition_at(it.text("revision"), truth));
            earlier.chain([definition]).all(|it| are_in_it(it) == are_in_it(live))
                && !definition.named("pipelines", self.stage).is_some_and(|stage| stage.has("verify"))
                && release
                    .records()
                    .iter()
                    .filter(|it| it["pipeline"] == self.stage && it.has("uid"))
                    .all(had_the_same_rollback)
                && environment_in(definition) == environment
                && !(has_run_there && release.records().iter().any(is_skipped))
                && (definition.named("pipelines", self.stage).is_some_and(has_a_rollback)
                    || !graph::stages_in(definition, environment).any(has_a_rollback))
        })
    }
}

fn has_succeeded(run: &Value) -> bool {
    run.outcome() == Some(true)
}
