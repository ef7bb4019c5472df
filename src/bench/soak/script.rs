//! The releases that the soak submits, and what users will do to each. The seed decides them.

use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::Verb;
use crate::bench::testbed::NAMESPACE;

const SECOND_NAMESPACE: &str = "team-b";
/// The namespaces that have releases. Only merges use the second.
pub const TEAM_NAMESPACES: [&str; 2] = [NAMESPACE, SECOND_NAMESPACE];
pub const PLATFORM_NAMESPACE: &str = "platform";

/// The shared calendars in `merges.yaml`, named after the `order` of their environments. A *merge* is a release of one.
pub const NEWEST: &str = "platform/newest";
pub const SEQUENTIAL: &str = "platform/sequential";

#[derive(Clone, Debug, Default)]
pub struct ScriptedRelease {
    /// Its object name, which is unique across the namespaces.
    pub name: String,
    pub is_in_second_team: bool,
    pub calendar: &'static str,
    /// Its `spec.releaseName`. Releases that share one take turns.
    pub release_name: String,
    pub group: Option<String>,
    /// The release that `runAfter` names. It is in the first namespace, and its `spec.releaseName` is its object name.
    pub predecessor: Option<String>,
    /// The stage that fails each time.
    pub failing_stage: Option<&'static str>,
    /// The failing stage times out, and its task goes on for a while after the run has ended.
    pub task_outlives_run: bool,
    /// The build's pod finds no node on `eu`.
    pub is_unschedulable: bool,
    /// For a merge: the input that the `when` of the stage `migrate` reads.
    pub migrates: bool,
    pub run_time: Duration,
    pub intervention: Option<Intervention>,
}

/// What a user does to a release, besides approving it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Intervention {
    Action(Verb),
    /// Creates it with a `spec.time` in the future.
    FutureTime,
    Pause,
    Delete,
    /// Edits its params before it is approved, and tries to edit them again afterwards.
    Edit,
    /// Once it has finished, deletes it and creates it again without its status, as a backup tool would.
    Recreate,
    /// While `deploy` runs, deletes a later Task of its Pipeline. Only the hub can then stop the task that is under
    /// way.
    DeleteTask,
    /// Approves a merge, and cancels it once it has entered production.
    CancelInProduction,
}

/// How many kinds of release `releases_of_kind` knows. Each round has all of them, shuffled. A round has 40 releases,
/// so that the smallest soak that CI runs leaves out none.
const KINDS: usize = 29;

pub fn releases(random: &mut Rng, count: usize) -> Vec<ScriptedRelease> {
    let mut releases = Vec::new();
    while releases.len() < count {
        let mut kinds: Vec<_> = (0..KINDS).collect();
        random.shuffle(&mut kinds);
        for kind in kinds {
            let more = releases_of_kind(kind, releases.len(), random);
            releases.extend(more);
        }
    }
    releases.truncate(count);
    releases
}

fn releases_of_kind(kind: usize, number: usize, random: &mut Rng) -> Vec<ScriptedRelease> {
    let (run_time, series) = (Duration::from_millis(random.u64(0..600)), random.usize(0..4));
    let name = |offset: usize| format!("r{}", number + offset);
    let on_calendar = |calendar| ScriptedRelease {
        name: name(0),
        release_name: name(0),
        calendar,
        run_time,
        ..ScriptedRelease::default()
    };
    let shop = |failing_stage, intervention| ScriptedRelease {
        release_name: format!("service{series}"),
        failing_stage,
        intervention,
        ..on_calendar("shop")
    };
    let action = |verb| Some(Intervention::Action(verb));
    vec![match kind {
        0 => shop(Some("test"), None),
        1 => shop(Some("deploy"), None),
        2 => shop(None, action(Verb::Cancel)),
        3 => ScriptedRelease { release_name: name(0), ..shop(Some("deploy"), action(Verb::Retry)) },
        4 => ScriptedRelease { release_name: name(0), ..shop(Some("test"), action(Verb::Skip)) },
        5 => shop(None, action(Verb::Rollback)),
        6 => shop(None, Some(Intervention::FutureTime)),
        7 => shop(None, Some(Intervention::Pause)),
        8 => shop(None, Some(Intervention::Delete)),
        9 => {
            let release_name = || format!("hot{series}");
            let hotfix =
                ScriptedRelease { name: name(1), release_name: release_name(), ..shop(None, action(Verb::Expedite)) };
            return vec![ScriptedRelease { release_name: release_name(), ..shop(None, None) }, hotfix];
        }
        12 => return (0..4).map(|offset| random_merge(name(offset), NEWEST, series, random)).collect(),
        10 | 11 => ScriptedRelease { release_name: format!("gate{series}"), ..on_calendar("gated") },
        13 => {
            let member = |offset: usize| ScriptedRelease {
                name: name(offset),
                release_name: name(offset),
                group: Some(format!("train{number}")),
                predecessor: offset.checked_sub(1).map(name),
                ..on_calendar("train")
            };
            return (0..3).map(member).collect();
        }
        14 => ScriptedRelease { release_name: format!("fleet{series}"), ..on_calendar("rollout") },
        15 => ScriptedRelease {
            failing_stage: Some("deploy"),
            release_name: format!("fleet{series}"),
            ..on_calendar("rollout")
        },
        16 => ScriptedRelease { is_unschedulable: true, ..on_calendar("mobile") },
        17 => ScriptedRelease { run_time: run_time * 20, ..on_calendar("mobile") },
        18 => shop(Some("deploy"), Some(Intervention::Delete)),
        19 => shop(None, Some(Intervention::Recreate)),
        20 => on_calendar("changing"),
        21 => ScriptedRelease { intervention: Some(Intervention::Edit), ..on_calendar("changing") },
        22 => ScriptedRelease { intervention: action(Verb::Amend), ..on_calendar("changing") },
        23 => ScriptedRelease { intervention: action(Verb::Reject), ..on_calendar("changing") },
        24 => ScriptedRelease { task_outlives_run: true, ..shop(Some("test"), None) },
        25 => shop(Some("deploy"), Some(Intervention::DeleteTask)),
        26 => {
            // The first gives the second's rollback something to restore.
            let first = ScriptedRelease { migrates: true, ..plain_merge(name(0), SEQUENTIAL, series, run_time) };
            let second =
                ScriptedRelease { failing_stage: Some("deploy"), ..plain_merge(name(1), SEQUENTIAL, series, run_time) };
            return vec![first, second, random_merge(name(2), SEQUENTIAL, series, random)];
        }
        27 => return merges_in_order_across_namespaces([name(0), name(1)], run_time).into(),
        _ => {
            let rolled_back = ScriptedRelease {
                intervention: action(Verb::Rollback),
                ..plain_merge(name(0), NEWEST, series, run_time)
            };
            return vec![
                rolled_back,
                random_merge(name(1), NEWEST, series + 1, random),
                random_merge(name(2), NEWEST, series + 2, random),
            ];
        }
    }]
}

/// Each calendar has four series: two release names, each of which both namespaces use.
fn plain_merge(name: String, calendar: &'static str, series: usize, run_time: Duration) -> ScriptedRelease {
    let release_name = format!("{}{}", calendar.replace('/', "-"), series / 2 % 2);
    let is_in_second_team = series.is_multiple_of(2);
    ScriptedRelease { name, is_in_second_team, calendar, release_name, run_time, ..ScriptedRelease::default() }
}

fn random_merge(name: String, calendar: &'static str, series: usize, random: &mut Rng) -> ScriptedRelease {
    let action = |verb| Some(Intervention::Action(verb));
    let (failing_stage, intervention) = match random.usize(0..14) {
        0 => (Some("unit"), None),
        1 => (Some("preview"), None),
        2 => (Some("deploy"), None),
        3 => (Some("deploy"), action(Verb::Retry)),
        4 => (Some("teardown"), None),
        5 => (None, action(Verb::Rollback)),
        6 => (None, action(Verb::Reject)),
        7 => (None, action(Verb::Cancel)),
        8 => (None, Some(Intervention::CancelInProduction)),
        9 => (None, Some(Intervention::Delete)),
        _ => (None, None),
    };
    let plain = plain_merge(name, calendar, series, Duration::from_millis(random.u64(0..600)));
    ScriptedRelease { failing_stage, intervention, migrates: random.bool(), ..plain }
}

/// Two merges of different namespaces and calendars. The second runs after the first.
pub fn merges_in_order_across_namespaces([first, second]: [String; 2], run_time: Duration) -> [ScriptedRelease; 2] {
    let merge = |name: &String, calendar| ScriptedRelease {
        name: name.clone(),
        release_name: name.clone(),
        calendar,
        run_time,
        ..ScriptedRelease::default()
    };
    let predecessor = Some(first.clone());
    [merge(&first, SEQUENTIAL), ScriptedRelease { is_in_second_team: true, predecessor, ..merge(&second, NEWEST) }]
}

impl ScriptedRelease {
    pub fn namespace(&self) -> &'static str {
        if self.is_in_second_team { SECOND_NAMESPACE } else { NAMESPACE }
    }

    /// Releases take turns if this is the same.
    pub fn series(&self) -> (&str, &str) {
        (self.namespace(), &self.release_name)
    }

    pub fn is_merge(&self) -> bool {
        [NEWEST, SEQUENTIAL].contains(&self.calendar)
    }

    /// The release's params. Its `version` is its object name until a user changes that.
    pub fn params(&self, version: &str) -> Value {
        let params = [
            Some(("version".to_owned(), version.to_owned())),
            Some(("duration".to_owned(), format!("{}ms", self.run_time.as_millis()))),
            self.failing_stage.map(|stage| match self.is_merge() {
                true => ("failing".to_owned(), stage.to_owned()),
                false => {
                    (format!("outcome_{stage}"), if self.task_outlives_run { "Timeout" } else { "Failed" }.to_owned())
                }
            }),
            self.migrates.then(|| ("migrate".to_owned(), "true".to_owned())),
            self.task_outlives_run.then(|| ("stopping".to_owned(), "1500ms".to_owned())),
            (self.intervention == Some(Intervention::DeleteTask))
                .then(|| ("has_later_task".to_owned(), "true".to_owned())),
            self.is_unschedulable.then(|| ("stuck".to_owned(), "true".to_owned())),
        ];
        params.iter().flatten().map(|(name, value)| json!({"name": name, "value": value})).collect()
    }

    pub fn manifest(&self, time: Option<Timestamp>) -> Value {
        let namespace = self.is_in_second_team.then_some(NAMESPACE);
        let run_after = self.predecessor.iter().map(|name| json!({"name": name, "namespace": namespace}));
        let spec = json!({
            "calendar": self.calendar,
            "releaseName": self.release_name,
            "group": self.group,
            "runAfter": Value::from_iter(run_after),
            "params": self.params(&self.name),
            "time": time,
            "paused": self.intervention == Some(Intervention::Pause),
        });
        json!({"metadata": {"name": self.name}, "spec": spec})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forty_releases_are_one_of_each_kind_and_twelve_of_them_are_merges() {
        let mut random = Rng::with_seed(1);
        let round: Vec<_> = (0..KINDS).flat_map(|kind| releases_of_kind(kind, 0, &mut random)).collect();
        assert_eq!((round.len(), round.iter().filter(|release| release.is_merge()).count()), (40, 12));
    }
}
