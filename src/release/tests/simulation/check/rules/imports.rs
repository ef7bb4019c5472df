//! An import runs nothing, and stands for what its environments had before any release.

use serde_json::{Value, json};

use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::{self, params, revision_content};
use crate::release::tests::simulation::check::query::environments::has_environments;
use crate::release::tests::simulation::check::query::progress::{has_started, stages};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

pub fn check_status(
    facts: &mut Facts,
    HubUpdate { old, new, sent }: &HubUpdate,
    coverage: &mut Coverage,
) -> CheckResult {
    ensure!(!has_started(new), "an import claimed a run");
    ensure!(!old.is_finished() || old.records() == new.records(), "the records of an import changed");
    if old.is_finished() || new.text("status.phase") != "Completed" {
        return Ok(());
    }
    coverage.record("import:completed");
    let (definition, own) = (definitions::definition(new, &facts.truth), params(new, &facts.truth));
    let flavour = revision_content(new.text("status.revision"), &facts.truth)["params"]["flavour"].take();
    let named = new.list("spec.imported.environments");
    for stage in stages(definition) {
        let is_named = stage.has("environment") && (named.is_empty() || named.contains(&stage["environment"]));
        let is_imported = !stage.has("verify") && (is_named || !has_environments(definition));
        let records = new.records().iter().filter(|it| it["pipeline"] == stage["name"] && it["reason"] == "Imported");
        let workers: Vec<_> = records.map(|record| record.text("cluster")).collect();
        ensure!(is_imported != workers.is_empty(), "an import is wrong about {}", stage["name"]);
        ensure!(!is_imported || !is_on_record(new, stage, &sent.known), "an import came after a deployment");
        let (kind, chosen) = definitions::worker_choice(stage, definition, &own);
        for worker in workers {
            ensure!(kind == "_placement" || worker == chosen, "{} was imported on another worker", stage["name"]);
            let labels = json!({
                "yardmaster.dev/key": new.uid(),
                "yardmaster.dev/release-name": new.at("spec.releaseName"),
                "yardmaster.dev/stage": stage["name"],
                "yardmaster.dev/cluster": worker,
            });
            let params = json!([{"name": "version", "value": own["version"]}, {"name": "flavour", "value": flavour}]);
            facts.going_back.imported.push(json!({"metadata": {"labels": labels}, "spec": {"params": params}}));
        }
    }
    Ok(())
}

fn is_on_record(import: &Value, stage: &Value, known: &Objects) -> bool {
    let records = known.all(Kind::Deployments).filter(|it| it.at("spec.releaseName") == import.at("spec.releaseName"));
    // The release itself may show a rollback that the record has yet to get.
    let deployments = records.flat_map(|it| it.list("spec.deployments"));
    let settled =
        deployments.filter(|it| known.owner(it.text("key")).is_none_or(|release| release.number("status.round") == 0));
    settled.flat_map(|it| it.list("targets")).any(|target| target["stage"] == stage["name"] && !target.has("state"))
}

/// What a rollback returns to if no run has deployed the stage there: an import, or nothing. An import that the hub
/// learned of only after the rollback was due may count or not.
pub fn before_any_run<'a>(
    facts: &'a Facts,
    owner: &Value,
    stage: &str,
    worker: Option<&str>,
) -> Vec<Option<&'a Value>> {
    let imported = imported_at(facts, owner.text("spec.releaseName"), stage, worker);
    let was_known = |import: &Value| {
        let Some(known) = facts.going_back.known_at_rollback.get(owner.uid()) else { return false };
        let mut deployments = known.all(Kind::Deployments).flat_map(|record| record.list("spec.deployments"));
        let key = import.hub_metadata("key");
        known.owner(key).is_some_and(Json::is_finished) || deployments.any(|it| it["key"] == key)
    };
    let nothing = (!imported.iter().any(|import| was_known(import))).then_some(None);
    imported.into_iter().map(Some).chain(nothing).collect()
}

/// The stand-ins for the stage's runs on the worker or, if that is `None`, on any.
pub fn imported_at<'a>(facts: &'a Facts, name: &str, stage: &str, worker: Option<&str>) -> Vec<&'a Value> {
    let is_there = |run: &&Value| {
        (run.hub_metadata("release-name"), run.hub_metadata("stage")) == (name, stage)
            && worker.is_none_or(|worker| ["", worker].contains(&run.hub_metadata("cluster")))
    };
    facts.going_back.imported.iter().filter(is_there).collect()
}
