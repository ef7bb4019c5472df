//! A check passes only after enough good samples, and fails only after bad ones. This goes by the provider's own list.
//!
//! [`super::starts`] and [`super::rollouts`] check that nothing goes on before a check has passed, and
//! [`super::rollbacks`] that a failure is undone.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::checks::{is_check, is_failed_check};
use crate::release::tests::simulation::check::query::going_back::is_trusted;
use crate::release::tests::simulation::check::query::progress::{is_done, is_main_attempt, last_attempts};
use crate::release::tests::simulation::check::query::{definitions, graph, policies, time};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::EACH_WAVE;

/// The checks of one stage or wave.
struct Round<'a> {
    verify: &'a Value,
    /// When all that it checks had ended.
    since: Timestamp,
    /// The values that the provider has given since then.
    values: Vec<f64>,
}

impl<'a> Round<'a> {
    /// `after` has the records that must have ended before the first sample.
    fn new(
        facts: &Facts,
        release: &Value,
        verify: &'a Value,
        after: &[&Value],
        is_of_it: impl Fn(&Value) -> bool,
    ) -> Self {
        // Times are stored as whole seconds.
        let ends = after.iter().filter_map(|record| record.time("observedTime"));
        let since =
            ends.chain(release.time("metadata.creationTimestamp")).max().unwrap() - SignedDuration::from_secs(1);
        let version = &definitions::params(release, &facts.truth)["version"];
        let samples = facts.truth.all(Kind::Sample).filter(|it| it.time("metadata.creationTimestamp") >= Some(since));
        let samples = samples.map(|sample| &sample["spec"]).filter(|it| it["version"] == *version && is_of_it(it));
        Self { verify, since, values: samples.filter_map(|sample| sample["value"].as_f64()).collect() }
    }

    fn bad_samples(&self) -> i64 {
        let most = self.verify["checks"][0]["max"].as_f64().unwrap();
        self.values.iter().filter(|value| **value > most).count() as i64
    }

    fn check_passed(&self, now: Timestamp) -> CheckResult {
        let [duration, interval] = ["duration", "interval"].map(|field| time::duration(self.verify.text(field)));
        let (needed, usable) = (duration.as_secs() / interval.as_secs(), self.values.len() as i64);
        let has_enough = usable >= needed && usable - self.bad_samples() >= needed - self.verify.number("failureLimit");
        ensure!(has_enough, "a check passed with the samples {:?}", self.values);
        ensure!(now >= self.since + duration, "a check passed before its duration was over");
        Ok(())
    }

    fn check_failed(&self, record: &Value, now: Timestamp) -> CheckResult {
        let has_a_cause = match record.text("reason") {
            "CheckFailed" => self.bad_samples() > self.verify.number("failureLimit"),
            _ => now >= self.since + time::duration(self.verify.text("inconclusiveAfter")),
        };
        ensure!(has_a_cause, "a check ended as {} with the samples {:?}", record["reason"], self.values);
        Ok(())
    }
}

pub fn check_status(facts: &Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    for (_, record) in update.added_records().filter(|(_, record)| is_main_attempt(record)) {
        if is_check(record) && !record.has("replica") {
            check_stage(facts, update, record, coverage)?;
        } else if is_failed_check(record) {
            coverage.record("check:waveFailed");
            let (verify, runs) =
                (checks_of_waves(update, record).ok_or("a wave failed checks that it has not")?, [record]);
            Round::new(facts, update.new, verify, &[], |sample| is_of_wave(sample, &runs))
                .check_failed(record, update.sent.at)?;
        } else if record.has("uid") && record.has("replica") {
            let is_checked = checks_of_waves(update, record).is_some();
            ensure!(record.flag("unverified") == is_checked, "a run is wrong about whether it awaits checks");
        }
    }
    check_verified_waves(facts, update, coverage)
}

fn check_stage(facts: &Facts, update: &HubUpdate, record: &Value, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, new, sent } = update;
    let (name, definition) = (record.text("pipeline"), definitions::definition(new, &sent.known));
    let verify =
        definitions::stage(new, name, &sent.known).get("verify").ok_or("a stage without checks was checked")?;
    ensure!(!is_trusted(new), "a release that goes back without gates was checked");
    let ancestors: Vec<_> = graph::ancestors(definition, name).into_iter().map(|it| it.text("name")).collect();
    ensure!(
        ancestors.iter().all(|it| is_done(new, it)),
        "{name} was checked before the stages that it needs were done"
    );
    let earlier = ancestors.into_iter().chain([name]).flat_map(|stage| last_attempts(old, stage)).flatten();
    let earlier: Vec<_> = earlier.map(|(record, _)| record).collect();
    let round = Round::new(facts, new, verify, &earlier, |sample| sample["stage"] == name);
    coverage.record_if(round.bad_samples() > 0 && !is_failed_check(record), "check:withinLimit");
    if is_failed_check(record) { round.check_failed(record, sent.at) } else { round.check_passed(sent.at) }
}

/// A run stops awaiting its checks only if they pass, a person skips them, or the policy no longer has any.
fn check_verified_waves(facts: &Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, new, sent } = update;
    let is_cleared = |(before, after): &(&Value, &Value)| {
        before.flag("unverified")
            && !after.flag("unverified")
            && after["status"] == "Completed"
            && !after.flag("resumed")
    };
    let cleared: Vec<_> = old.records().iter().zip(new.records()).filter(is_cleared).map(|(_, after)| after).collect();
    for stage in cleared.iter().map(|record| record.text("pipeline")).collect::<BTreeSet<_>>() {
        let runs: Vec<_> = cleared.iter().copied().filter(|record| record["pipeline"] == stage).collect();
        if let Some(verify) = checks_of_waves(update, runs[0]).filter(|_| update.applied("Skip").is_none()) {
            coverage.record("check:wavePassed");
            Round::new(facts, new, verify, &runs, |sample| is_of_wave(sample, &runs)).check_passed(sent.at)?;
        }
    }
    Ok(())
}

fn checks_of_waves<'a>(HubUpdate { new, sent, .. }: &HubUpdate<'a>, record: &Value) -> Option<&'a Value> {
    policies::policy(new, record.text("pipeline"), &sent.known)?["rollout"].get("verify").filter(|_| !is_trusted(new))
}

fn is_of_wave(sample: &Value, runs: &[&Value]) -> bool {
    sample["stage"] == EACH_WAVE && runs.iter().all(|run| sample.text("workers").contains(run.text("cluster")))
}
