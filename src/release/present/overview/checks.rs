//! A release's checks by metrics, in words.

use crate::api::{CheckStatus, ReleaseEvent, Verification, VerificationState};

/// Such as `Running, 3 samples`, or `Inconclusive, 2 samples and 10 unusable`.
pub fn round_progress(round: &Verification) -> String {
    let unusable = (round.unusable_samples > 0).then(|| format!(" and {} unusable", round.unusable_samples));
    let plural = if round.samples == 1 { "" } else { "s" };
    format!("{}, {} sample{plural}{}", round.state, round.samples, unusable.unwrap_or_default())
}

/// Such as `last 0.002, worst 0.004 (max 0.01)`.
pub fn check_values(check: &CheckStatus) -> String {
    match check.last.as_ref().zip(check.worst.as_ref()) {
        Some((last, worst)) => format!("last {last}, worst {worst} ({})", check.bounds),
        None => format!("no value ({})", check.bounds),
    }
}

/// One line for each round of checks that is under way, and has taken a sample since the release was `before`.
pub fn new_samples(before: &ReleaseEvent, after: &ReleaseEvent) -> Vec<String> {
    let is_new = |round: &&Verification| {
        let earlier = before.execution().verification(&round.stage);
        round.state == VerificationState::Running && round.samples > earlier.map_or(0, |it| it.samples)
    };
    let line = |round: &Verification| {
        let values = Vec::from_iter(round.checks.iter().map(|it| format!("{}: {}", it.name, check_values(it))));
        format!("stage {}, sample {}: {}", round.stage, round.samples, values.join("; "))
    };
    after.execution().verifications.iter().filter(is_new).map(line).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::examples::release;
    use super::*;

    #[test]
    fn each_usable_sample_gives_one_line_with_the_values_beside_the_bounds() {
        let with = |samples: i32, state: &str| {
            let checks = json!([{"name": "errors", "bounds": "max 0.01", "last": "0.002", "worst": "0.004"}]);
            let round = json!({
                "stage": "check", "digest": "", "state": state, "startTime": "2027-01-01T00:00:00Z",
                "samples": samples, "checks": checks,
            });
            let mut release = release("check=Running");
            release.status.as_mut().unwrap().execution.verifications.push(serde_json::from_value(round).unwrap());
            release
        };
        let line = "stage check, sample 2: errors: last 0.002, worst 0.004 (max 0.01)";
        assert_eq!(new_samples(&with(1, "Running"), &with(2, "Running")), [line]);
        assert_eq!(new_samples(&with(2, "Running"), &with(2, "Running")), [""; 0]);
        assert_eq!(new_samples(&with(2, "Running"), &with(3, "Passed")), [""; 0]);
    }
}
