//! Adding samples to a round of checks, until it has passed or failed.

use std::cmp::Reverse;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::reading::{Reading, describe_not_a_number, for_series};
use super::rules::Rules;
use crate::api::names::abridge;
use crate::api::{Check, CheckStatus, Verification, VerificationState};

const MAX_PROBLEM_BYTES: usize = 320;

/// How many values a check keeps, and how many rounds of one status keep any. That comes to about 60 KiB at most, so
/// the values leave room for everything else in a release.
const MAX_RECENT_VALUES: usize = 30;
const MAX_ROUNDS_WITH_VALUES: usize = 16;

/// A round that has no sample yet.
pub fn begin(stage: &str, digest: String, rules: &Rules, start_time: Time) -> Verification {
    let status = |check: &Check| {
        let bounds = [("min", check.min), ("max", check.max)].into_iter();
        let bounds = Vec::from_iter(bounds.filter_map(|(name, bound)| Some(format!("{name} {}", exact(bound?)))));
        let (min, max) = (check.min, check.max);
        CheckStatus { name: check.name.clone(), bounds: bounds.join(", "), min, max, ..CheckStatus::default() }
    };
    Verification {
        stage: stage.to_owned(),
        digest,
        state: VerificationState::Running,
        start_time,
        sample_time: None,
        samples: 0,
        unusable_samples: 0,
        problem: None,
        checks: rules.verify.checks.iter().map(status).collect(),
    }
}

/// `answers` has one for each check. A bad value counts even if another check has no answer.
pub fn add_sample(round: &mut Verification, rules: &Rules, answers: &[Result<Reading, String>], time: Time) {
    let (mut problem, mut has_failed) = (None, false);
    for ((check, status), answer) in rules.verify.checks.iter().zip(&mut round.checks).zip(answers) {
        answer.iter().for_each(|reading| add_reading(status, check, reading));
        has_failed |= status.bad_samples > rules.failure_limit(check);
        let why = answer
            .as_ref()
            .map_or_else(|why| Some(why.clone()), |it| it.not_a_number.as_deref().map(describe_not_a_number));
        problem = problem.or(why.map(|why| abridge(&format!("check {}: {why}", check.name), MAX_PROBLEM_BYTES)));
    }
    let count = if problem.is_none() { &mut round.samples } else { &mut round.unusable_samples };
    *count = count.saturating_add(1);
    (round.sample_time, round.problem) = (Some(time), problem);
    round.state = if has_failed {
        VerificationState::Failed
    } else if round.samples >= rules.samples {
        VerificationState::Passed
    } else if round.unusable_samples >= rules.unusable_samples {
        VerificationState::Inconclusive
    } else {
        VerificationState::Running
    };
}

fn add_reading(status: &mut CheckStatus, check: &Check, Reading { lowest, highest, .. }: &Reading) {
    let series = if excess(check, lowest.value) > excess(check, highest.value) { lowest } else { highest };
    let worst = status.worst.as_ref().and_then(|text| text.parse().ok());
    if worst.is_none_or(|worst| excess(check, series.value) > excess(check, worst)) {
        (status.worst, status.worst_series) = (Some(exact(series.value)), series.labels.clone());
    }
    status.last = Some(exact(series.value));
    status.recent.push(rounded(check, series.value));
    status.recent.drain(..status.recent.len().saturating_sub(MAX_RECENT_VALUES));
    status.bad_samples = status.bad_samples.saturating_add((excess(check, series.value) > 0.0).into());
}

/// How far the value lies outside the check's bounds. Within them, this is zero or less.
fn excess(check: &Check, value: f64) -> f64 {
    let beyond = [check.min.map(|min| min - value), check.max.map(|max| value - max)];
    beyond.into_iter().flatten().fold(f64::NEG_INFINITY, f64::max)
}

/// The shortest text that parses back to the value. Rounding could show a bad value as equal to its bound.
fn exact(value: f64) -> String {
    let text = format!("{value:?}");
    text.strip_suffix(".0").unwrap_or(&text).to_owned()
}

/// The value to six digits, unless that would put it on the other side of a bound.
fn rounded(check: &Check, value: f64) -> String {
    let is_bad = |value| excess(check, value) > 0.0;
    let short = format!("{value:.5e}").parse().ok();
    exact(short.filter(|short| is_bad(*short) == is_bad(value)).unwrap_or(value))
}

/// Drops the recent values of the rounds that there is no room for: first those that have passed, and the oldest.
pub fn drop_excess_values(rounds: &mut [Verification]) {
    let mut rounds = Vec::from_iter(rounds);
    rounds.sort_by_key(|round| (round.state == VerificationState::Passed, Reverse(round.start_time.0)));
    let excess = rounds.into_iter().skip(MAX_ROUNDS_WITH_VALUES).flat_map(|round| &mut round.checks);
    excess.for_each(|check| check.recent.clear());
}

/// Each check's last value beside its bounds, such as `errors is 0.002 (max 0.01)`.
pub fn describe_values(round: &Verification) -> String {
    let describe = |check: &CheckStatus| {
        let bad = if check.bad_samples > 0 {
            format!(", out of bounds in {}", samples(check.bad_samples))
        } else {
            String::new()
        };
        Some(format!("{} is {} ({}{bad})", check.name, check.last.as_ref()?, check.bounds))
    };
    Vec::from_iter(round.checks.iter().filter_map(describe)).join(", ")
}

/// Why a round that has ended did not pass.
pub fn describe_failure(round: &Verification, rules: &Rules) -> String {
    let mut checks = rules.verify.checks.iter().zip(&round.checks);
    let Some((_, check)) = checks.find(|(check, status)| status.bad_samples > rules.failure_limit(check)) else {
        let time = rules.interval.saturating_mul(round.unusable_samples);
        return format!("no usable answer for {time:#}: {}", round.problem.as_deref().unwrap_or_default());
    };
    let (name, worst, series) =
        (&check.name, check.worst.as_deref().unwrap_or_default(), for_series(&check.worst_series));
    let often = if check.bad_samples > 1 {
        format!(", and was out of bounds in {}", samples(check.bad_samples))
    } else {
        String::new()
    };
    format!("check {name} reached {worst} ({}){series}{often}", check.bounds)
}

fn samples(count: i32) -> String {
    format!("{count} sample{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::Verify;

    /// Each word of `answers` is a sample: values with `/` between the two checks, `-` for an error, or `a..b` for
    /// two series. `?` after a value adds a series that is NaN.
    fn outcome(failure_limit: i32, answers: &str) -> (VerificationState, String) {
        let checks = json!([
            {"name": "errors", "provider": "p", "query": "a", "max": 0.01},
            {"name": "load", "provider": "p", "query": "b", "min": 1, "max": 9, "failureLimit": 0},
        ]);
        let verify =
            json!({"duration": "3m", "inconclusiveAfter": "2m", "failureLimit": failure_limit, "checks": checks});
        let verify: Verify = serde_json::from_value(verify).unwrap();
        let (rules, time) = (Rules::new(&verify).unwrap(), Time(jiff::Timestamp::UNIX_EPOCH));
        let mut round = begin("check", String::new(), &rules, time.clone());
        let answer = |word: &str| {
            let values = word.trim_end_matches('?');
            let (low, high) = values.split_once("..").unwrap_or((values, values));
            let [low, high] = [low, high].map(|text| text.parse().map(Reading::of).map_err(|_| "down".to_owned()));
            Ok(Reading { lowest: low?.lowest, not_a_number: word.ends_with('?').then(String::new), ..high? })
        };
        for sample in answers.split(' ') {
            assert_eq!(round.state, VerificationState::Running, "{answers}");
            let (errors, load) = sample.split_once('/').unwrap_or((sample, "5"));
            add_sample(&mut round, &rules, &[answer(errors), answer(load)], time.clone());
        }
        let has_failed = matches!(round.state, VerificationState::Failed | VerificationState::Inconclusive);
        (round.state, if has_failed { describe_failure(&round, &rules) } else { describe_values(&round) })
    }

    #[test]
    fn only_enough_usable_samples_pass() {
        use VerificationState::*;
        let cases = [
            (0, "0 0.01 0/1..9", Passed, "errors is 0 (max 0.01), load is 9 (min 1, max 9)"),
            (0, "0 - 0", Running, "errors is 0 (max 0.01), load is 5 (min 1, max 9)"),
            (0, "0 - 0 0/2..5", Passed, "errors is 0 (max 0.01), load is 2 (min 1, max 9)"),
            (0, "0 0.0100001", Failed, "check errors reached 0.0100001 (max 0.01)"),
            (0, "0 0 inf", Failed, "check errors reached inf (max 0.01)"),
            (0, "-/0..5", Failed, "check load reached 0 (min 1, max 9)"),
            (0, "0.5?", Failed, "check errors reached 0.5 (max 0.01)"),
            (
                0,
                "0? 0 0?",
                Inconclusive,
                "no usable answer for 2m: check errors: the value is NaN, as after a division by zero",
            ),
            (0, "0/- 0/-", Inconclusive, "no usable answer for 2m: check load: down"),
            (1, "0.5 0 0", Passed, "errors is 0 (max 0.01, out of bounds in 1 sample), load is 5 (min 1, max 9)"),
            (1, "0.5 0 0.2", Failed, "check errors reached 0.5 (max 0.01), and was out of bounds in 2 samples"),
            (1, "0/10", Failed, "check load reached 10 (min 1, max 9)"),
        ];
        for (failure_limit, answers, state, message) in cases {
            assert_eq!(outcome(failure_limit, answers), (state, message.to_owned()), "{answers}");
        }
    }

    fn round_with(values: impl IntoIterator<Item = Result<f64, String>>) -> Verification {
        let checks = json!([{"name": "errors", "provider": "p", "query": "a", "max": 0.5}]);
        let verify: Verify = serde_json::from_value(json!({"duration": "1h", "checks": checks})).unwrap();
        let (rules, time) = (Rules::new(&verify).unwrap(), Time(jiff::Timestamp::UNIX_EPOCH));
        let mut round = begin("check", String::new(), &rules, time.clone());
        values.into_iter().for_each(|value| add_sample(&mut round, &rules, &[value.map(Reading::of)], time.clone()));
        round
    }

    #[test]
    fn a_check_keeps_its_last_thirty_values_short_and_each_on_its_side_of_the_bound() {
        let values = [Ok(1.0 / 3.0), Err("down".to_owned()), Ok(0.500_000_01), Ok(f64::INFINITY), Ok(-1e-300 / 3.0)];
        let check = round_with(values).checks.remove(0);
        assert_eq!(check.recent, ["0.333333", "0.50000001", "inf", "-3.33333e-301"]);
        assert_eq!((check.min, check.max), (None, Some(0.5)));

        let recent = round_with((1..=40).map(|number| Ok(-f64::from(number)))).checks.remove(0).recent;
        assert_eq!((recent.len(), &*recent[0], &*recent[29]), (30, "-11", "-40"));
    }

    #[test]
    fn the_oldest_rounds_that_have_passed_lose_their_values_first() {
        let round = |second| Verification {
            start_time: Time(jiff::Timestamp::from_second(second).unwrap()),
            state: if second == 0 { VerificationState::Failed } else { VerificationState::Passed },
            ..round_with([Ok(0.0)])
        };
        let mut rounds = Vec::from_iter((0..18).map(round));
        drop_excess_values(&mut rounds);
        let emptied = rounds.iter().filter(|it| it.checks[0].recent.is_empty()).map(|it| it.start_time.0.as_second());
        assert_eq!(Vec::from_iter(emptied), [1, 2]);
    }
}
