//! Random checks by metrics, for stages and for rollouts.

use serde_json::{Value, json};

use super::generate::with_random_fields;
use super::names::{EACH_WAVE, PROVIDER};
use super::probabilities::FeatureMix;
use super::random::Random;

/// Sometimes turns the stage into a check, or has a release that goes back leave it out.
pub fn vary_stage(random: &mut Random, features: &FeatureMix, stage: &mut Value, is_first: bool) {
    let Some(mix) = features.recovery else { return };
    if !is_first && random.chance(mix.checks) {
        let for_runs =
            ["pipelineRef", "rollback", "rollbackRef", "rollbackPolicy", "runPolicy", "retries", "idempotent"];
        stage.as_object_mut().unwrap().retain(|field, _| !for_runs.contains(&field.as_str()));
        stage["requireAllSucceeded"] = Value::Null;
        stage["verify"] = verify(random, stage["name"].as_str().unwrap());
    } else if random.chance(12) {
        stage["goBackPolicy"] = json!("Skip");
    }
}

/// Sometimes has the policy check each wave.
pub fn vary_policy(random: &mut Random, features: &FeatureMix, mut policy: Value) -> Value {
    if features.recovery.is_some_and(|mix| policy["rollout"].is_object() && random.chance(mix.checks * 2)) {
        policy["rollout"]["verify"] = verify(random, EACH_WAVE);
    }
    policy
}

/// The query tells the provider, and so the checker, what each sample is of.
fn verify(random: &mut Random, stage: &str) -> Value {
    let query = r#"errors{version="{{ .version }}",stage="STAGE",cluster=~"{{ ._clusters }}"}"#.replace("STAGE", stage);
    let check = json!({"name": "errors", "provider": PROVIDER, "max": 0.5, "query": query});
    let verify = json!({"duration": "6s", "interval": "2s", "inconclusiveAfter": "8s", "checks": [check]});
    with_random_fields(random, verify, [(30, "failureLimit", json!(1))])
}
