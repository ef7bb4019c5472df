//! A `verify`, with its durations parsed and its defaults filled in.

use jiff::SignedDuration;

use crate::api::{Check, Verify};
use crate::calendar::Offset;
use crate::template::Template;

const DEFAULT_INTERVAL: SignedDuration = SignedDuration::from_mins(1);

/// Each sample costs a write of the release's status.
const MIN_INTERVAL: SignedDuration = SignedDuration::from_secs(1);

/// Long enough for a provider to restart, and for a new series to fill a window of five minutes.
const DEFAULT_INCONCLUSIVE_AFTER: SignedDuration = SignedDuration::from_mins(10);

/// Times are counted in samples, so that the time in which no hub was running counts for nothing.
#[derive(Clone, Copy, Debug)]
pub struct Rules<'a> {
    pub verify: &'a Verify,
    pub interval: SignedDuration,
    /// How many usable samples it takes to pass.
    pub samples: i32,
    /// How many unusable samples make the checks inconclusive.
    pub unusable_samples: i32,
}

impl<'a> Rules<'a> {
    /// The error names the field that is wrong.
    pub fn new(verify: &'a Verify) -> Result<Self, String> {
        let parse = |field: &str, text: &String| Offset::duration(text).map_err(|why| format!("verify.{field}: {why}"));
        let duration = parse("duration", &verify.duration)?;
        let interval = verify.interval.as_ref().map(|text| parse("interval", text)).transpose()?;
        let interval = interval.unwrap_or(DEFAULT_INTERVAL.min(duration));
        if duration < MIN_INTERVAL {
            return Err(format!("verify.duration is {duration:#}: make it at least {MIN_INTERVAL:#}"));
        }
        if !(MIN_INTERVAL..=duration).contains(&interval) {
            return Err(format!(
                "verify.interval is {interval:#}: make it at least {MIN_INTERVAL:#}, and at most the duration of \
                 {duration:#}"
            ));
        }
        let bound = verify.inconclusive_after.as_ref().map(|text| parse("inconclusiveAfter", text)).transpose()?;
        let bound = bound.unwrap_or(DEFAULT_INCONCLUSIVE_AFTER.max(interval.saturating_mul(3)));
        if let Some(check) = verify.checks.iter().find(|it| it.min.zip(it.max).is_some_and(|(min, max)| min > max)) {
            return Err(format!("the min of check {} is above its max: correct one", check.name));
        }
        let in_samples = |time: SignedDuration| {
            let count = time.unsigned_abs().as_nanos().div_ceil(interval.unsigned_abs().as_nanos());
            count.try_into().unwrap_or(i32::MAX).max(1)
        };
        let rules = Self { verify, interval, samples: in_samples(duration), unusable_samples: in_samples(bound) };
        match verify.checks.iter().find(|check| rules.failure_limit(check) >= rules.samples) {
            Some(check) => Err(format!(
                "check {} could never fail, with a failureLimit of {} in {} samples: lower that, or shorten the \
                 interval",
                check.name,
                rules.failure_limit(check),
                rules.samples
            )),
            None => Ok(rules),
        }
    }

    pub fn failure_limit(&self, check: &Check) -> i32 {
        check.failure_limit.unwrap_or(self.verify.failure_limit)
    }
}

/// Finds the mistakes in the rules and in the queries' templates, so that they show before anything is deployed.
pub fn check_verify(verify: &Verify) -> Result<(), String> {
    Rules::new(verify)?;
    verify.checks.iter().try_for_each(check_query)
}

pub fn check_query(check: &Check) -> Result<(), String> {
    Template::parse("query", &check.query).map(drop).map_err(|error| format!("check {}: {error}", check.name))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn counts(mut verify: Value) -> Result<(i64, i32, i32), String> {
        verify["checks"] = verify.get("checks").cloned().unwrap_or(json!([]));
        let verify = serde_json::from_value(verify).unwrap();
        Rules::new(&verify).map(|rules| (rules.interval.as_secs(), rules.samples, rules.unusable_samples))
    }

    #[test]
    fn durations_become_counts_of_samples() {
        assert_eq!(counts(json!({"duration": "10m"})), Ok((60, 10, 10)));
        assert_eq!(counts(json!({"duration": "30s"})), Ok((30, 1, 20)));
        assert_eq!(counts(json!({"duration": "1h", "interval": "25m"})), Ok((1500, 3, 3)));
        assert_eq!(counts(json!({"duration": "5m", "inconclusiveAfter": "0"})), Ok((60, 5, 1)));
    }

    #[test]
    fn a_mistake_names_its_field() {
        let swapped = json!([{"name": "a", "provider": "p", "query": "up", "min": 2, "max": 1}]);
        let plain = json!([{"name": "a", "provider": "p", "query": "up", "min": 1}]);
        let cases = [
            (json!({"duration": "0"}), "verify.duration is 0s"),
            (json!({"duration": "1m", "interval": "5m"}), "verify.interval is 5m"),
            (json!({"duration": "1m", "interval": "10ms"}), "at least 1s, and at most the duration of 1m"),
            (json!({"duration": "soon"}), "verify.duration"),
            (json!({"duration": "2m", "failureLimit": 2, "checks": plain}), "check a could never fail"),
            (json!({"duration": "1m", "checks": swapped}), "min of check a"),
        ];
        for (verify, expected) in cases {
            assert!(counts(verify).is_err_and(|error| error.contains(expected)), "{expected}");
        }
    }
}
