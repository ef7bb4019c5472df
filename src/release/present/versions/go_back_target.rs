//! Finding the release to go back to, from its object name or its version.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::history::NameHistory;
use crate::api::names::{is_safe_in_a_path, short_version};
use crate::api::{DEFAULT_VERSION_PARAM, Deployment, ReleaseEvent, RunRecord, RunStatus};

/// A release that an environment could go back to.
#[derive(Clone, Debug, Default)]
pub struct Target {
    /// The object name.
    pub name: String,
    /// The release's `status.key`. `None` if only its name is known.
    pub key: Option<String>,
    /// The version that it had in the environment.
    pub version: Option<String>,
    /// `None` if the release is deleted, and has not been read from the archive.
    pub release: Option<Arc<ReleaseEvent>>,
    pub is_on_the_hub: bool,
    /// Whether it completed in the environment, and was not rolled back.
    pub has_completed: bool,
    created: Option<Timestamp>,
}

impl Target {
    /// A release that only the hub can look for in the archive.
    pub fn unseen(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    fn of_release(release: &Arc<ReleaseEvent>, environment: &str, is_on_the_hub: bool) -> Self {
        Self {
            name: release.name_any(),
            key: Some(release.run_key().to_owned()),
            version: release.version_for(last_run_in(release, environment), DEFAULT_VERSION_PARAM),
            release: Some(release.clone()),
            is_on_the_hub,
            has_completed: !completed_runs(release, environment).is_empty(),
            created: release.created(),
        }
    }

    fn of_deployment(deployment: &Deployment, environment: &str) -> Self {
        let is_there = |name: &str| {
            deployment.stages.iter().any(|it| it.name == name && it.environment.as_deref() == Some(environment))
        };
        Self {
            key: Some(deployment.key.clone()),
            version: deployment.version.clone(),
            has_completed: deployment.targets.iter().any(|it| is_there(&it.stage) && it.state.can_be_restored()),
            created: Some(deployment.order.time.0),
            ..Self::unseen(&deployment.release)
        }
    }

    /// Why the hub is sure to refuse to go back to it.
    pub fn obstacle(&self, environment: &str) -> Option<String> {
        let (release, name) = (self.release.as_ref()?, &self.name);
        match &release.spec.go_back {
            _ if release.status.as_ref().is_some_and(|status| status.refusal.is_some()) => {
                Some(format!("the hub did not accept release {name}, so it never ran"))
            }
            Some(it) if it.environment != environment => Some(format!(
                "release {name} went back in environment {} only: pass --to {}",
                it.environment, it.release
            )),
            _ if !release.phase().is_finished() && !release.execution().has_entered(environment) => Some(format!(
                "release {name} is still on its way to environment {environment}: let it go there instead"
            )),
            _ => None,
        }
    }

    /// Of several releases with one version, the greatest is best. One that needs no gate goes before a newer one.
    fn merit(&self, environment: &str) -> impl Ord + use<> {
        let is_vouched_for = self.is_on_the_hub && self.release.as_ref().is_some_and(|it| !it.is_imported());
        (self.obstacle(environment).is_none(), self.has_completed, is_vouched_for, self.created)
    }
}

pub(super) fn last_run_in<'a>(release: &'a ReleaseEvent, environment: &str) -> Option<&'a RunRecord> {
    let mut records = release.execution().pipeline_runs.iter();
    records.rfind(|it| it.is_main_attempt() && it.is_in(environment) && it.may_have_run())
}

/// The release's completed runs in the environment. Empty unless all of its stages there are done.
pub(super) fn completed_runs<'a>(release: &'a ReleaseEvent, environment: &str) -> Vec<&'a RunRecord> {
    let stages = release.stages().iter().filter(|it| !it.finally && it.environment.as_deref() == Some(environment));
    let done: Option<Vec<_>> = stages.map(|it| release.execution().finished_stage_records(&it.name)).collect();
    let has_deployed = |it: &&RunRecord| it.status == RunStatus::Completed && !it.is_check() || it.is_imported();
    done.into_iter().flatten().flatten().filter(has_deployed).collect()
}

/// Every release that the hub, the archive or the record tells of, each once.
pub(super) fn all_targets(history: &NameHistory, environment: &str) -> Vec<Target> {
    let on_the_hub = history.releases.iter().map(|release| Target::of_release(release, environment, true));
    let archived = history.archived.iter().map(|release| Target::of_release(release, environment, false));
    let recorded = history.recorded().map(|deployment| Target::of_deployment(deployment, environment));
    let mut seen = BTreeSet::new();
    on_the_hub.chain(archived).chain(recorded).filter(|target| seen.insert(target.key.clone())).collect()
}

/// The release of this object name. If several have had it, the one on the hub, or else the newest.
pub fn target_by_name(history: &NameHistory, environment: &str, name: &str) -> Option<Target> {
    let named = all_targets(history, environment).into_iter().filter(|target| target.name == name);
    named.max_by_key(|target| (target.is_on_the_hub, target.created))
}

/// The best release with this version. A leading `v` matters only if there are releases both with and without it.
pub fn target_by_version(history: &NameHistory, environment: &str, version: &str) -> Option<Target> {
    let (all, wanted) = (all_targets(history, environment), short_version(version));
    let best = |is_meant: &dyn Fn(&str) -> bool| {
        let found = all.iter().filter(|target| target.version.as_deref().is_some_and(is_meant));
        found.max_by_key(|target| target.merit(environment)).cloned()
    };
    best(&|version| version == wanted).or_else(|| best(&|version| without_v(version) == without_v(&wanted)))
}

/// The versions that have completed in the environment, newest first.
pub fn known_versions(history: &NameHistory, environment: &str) -> Vec<String> {
    let mut all = all_targets(history, environment);
    all.sort_by_key(|target| std::cmp::Reverse(target.created));
    let (completed, mut seen) = (all.into_iter().filter(|target| target.has_completed), BTreeSet::new());
    completed.map(|target| target.version.unwrap_or(target.name)).filter(|it| seen.insert(it.clone())).collect()
}

/// Whether the text could be an object name, and is unlike a version or a date.
pub fn looks_like_a_release(text: &str) -> bool {
    is_safe_in_a_path(text)
        && text.ends_with(|last: char| last.is_ascii_alphanumeric())
        && without_v(text).starts_with(|first: char| first.is_ascii_lowercase())
        && !text.contains(|letter: char| letter.is_ascii_uppercase())
}

fn without_v(version: &str) -> &str {
    version.strip_prefix(['v', 'V']).filter(|rest| rest.starts_with(|it: char| it.is_ascii_digit())).unwrap_or(version)
}

#[cfg(test)]
mod tests {
    use super::super::examples::{history, without_releases};
    use super::*;

    #[test]
    fn a_version_means_the_newest_release_that_completed_there() {
        let cases = [
            ("eu; eu; eu", "2", Some("cart-2")),
            ("eu; eu; eu", "v2", Some("cart-2")),
            ("eu; version:v2 eu", "2", Some("cart-2")),
            ("version:2 eu; version:v2 eu", "2", Some("cart-1")),
            ("eu; version:1 eu; eu", "1", Some("cart-2")),
            ("eu; version:1 eu!; version:1 eu -eu; version:1 wait:Approval", "1", Some("cart-1")),
            ("eu!; version:1 wait:Approval", "1", Some("cart-1")),
            ("eu; eu; back:1 eu; eu", "1", Some("cart-3")),
            ("eu; eu", "3", None),
            ("version:ery eu", "very", None),
        ];
        for (text, version, expected) in cases {
            let found = target_by_version(&history(text), "production", version);
            assert_eq!(found.map(|it| it.name).as_deref(), expected, "{version} of {text}");
        }
    }

    #[test]
    fn a_deleted_release_is_found_in_the_record_or_the_archive_and_one_on_the_hub_goes_first() {
        let whole = history("eu; version:1 eu; eu; eu");
        let found = |history: &NameHistory, version| {
            target_by_version(history, "production", version)
                .map(|it| (it.name, it.is_on_the_hub, it.release.is_some()))
        };
        let mut deleted = without_releases(&whole);
        assert_eq!([found(&deleted, "3"), found(&deleted, "1")], [Some(("cart-3".into(), false, false)), None]);
        deleted.add_archived(whole.releases.clone());
        assert_eq!(found(&deleted, "1"), Some(("cart-2".into(), false, true)));
        deleted.releases.push(deleted.archived.pop().unwrap());
        assert_eq!(found(&deleted, "1"), Some(("cart-1".into(), true, true)));
        assert_eq!(known_versions(&deleted, "production"), ["4", "3", "1"]);
    }

    #[test]
    fn a_version_or_a_date_is_not_taken_for_an_object_name() {
        for text in ["checkout-x7k2p", "vault-1.2", "back-to-a-1"] {
            assert!(looks_like_a_release(text), "{text}");
        }
        for text in ["1.4.2", "v1.4.2", "2027-05-10", "", "Cart-1", "cart-", "a/b", "a b"] {
            assert!(!looks_like_a_release(text), "{text}");
        }
    }
}
