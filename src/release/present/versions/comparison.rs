//! How two releases differ in their params, results and revisions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;
use serde::Serialize;

use super::history::NameHistory;
use crate::api::{
    CalendarChange, DEFAULT_VERSION_PARAM, DefinitionName, Deployment, Difference, Param, ReleaseEvent,
    ReleaseRevision, ResultValue, RunRecord, RunStatus, TOO_MANY_RESULTS,
};
use crate::release::model::deployments::all_deployments;
use crate::release::model::difference;
use crate::release::model::wait::name_list;
use crate::release::present::deployed::Deployed;

/// What a release ships.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Contents {
    /// The object name.
    pub release: String,
    pub version: Option<String>,
    /// `None` until the release is sealed.
    pub revision: Option<String>,
    #[serde(skip)]
    params: Vec<Param>,
    /// Earlier stages come first.
    #[serde(skip)]
    results: Vec<StageResult>,
    /// The stages that have ended. `None` for a DeploymentRecord, which does not say which stage gave a result.
    #[serde(skip)]
    ended: Option<BTreeSet<String>>,
    /// The params and results that were too large to keep.
    #[serde(skip)]
    omitted: BTreeSet<String>,
    /// By stage: the revision with the followed definitions.
    #[serde(skip)]
    followers: BTreeMap<String, String>,
    #[serde(skip)]
    calendar_change: Option<CalendarChange>,
}

#[derive(Clone, Debug)]
struct StageResult {
    stage: String,
    /// Only for a stage with several runs.
    worker: Option<String>,
    name: String,
    value: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Comparison {
    pub differences: Vec<Difference>,
    /// What could not be compared, and why.
    pub notes: Vec<String>,
}

impl Contents {
    pub fn of_release(release: &ReleaseEvent) -> Self {
        let execution = release.execution();
        let mut last = Vec::<&RunRecord>::new();
        let ended = execution.pipeline_runs.iter().filter(|it| it.is_main_attempt() && it.status.has_ended());
        for record in ended.filter(|it| !it.was_passed_over()) {
            match last.iter_mut().find(|it| (&it.pipeline, it.replica) == (&record.pipeline, record.replica)) {
                Some(earlier) => *earlier = record,
                None => last.push(record),
            }
        }
        let completed = || last.iter().filter(|it| it.status == RunStatus::Completed || it.completed_elsewhere());
        let results = completed().flat_map(|record| {
            record.results.iter().map(|(name, value)| StageResult {
                stage: record.pipeline.clone(),
                worker: (record.replicas > Some(1)).then(|| record.cluster.clone()),
                name: name.clone(),
                value: value.to_string(),
            })
        });
        let approved = execution.approvals.iter().filter_map(|it| Some((it.stage.clone(), it.followers.clone()?)));
        let used = last.iter().filter_map(|it| Some((it.pipeline.clone(), it.followers.clone()?)));
        Self {
            release: release.name_any(),
            version: release.version_for(None, DEFAULT_VERSION_PARAM),
            revision: execution.revision.clone(),
            params: release.params().into_iter().cloned().collect(),
            results: results.collect(),
            // An import's results are those of no stage in particular.
            ended: (!release.is_imported()).then(|| last.iter().map(|it| it.pipeline.clone()).collect()),
            omitted: completed().flat_map(|record| record.omitted_results.clone()).collect(),
            followers: approved.chain(used).collect(),
            calendar_change: release.status.as_ref().and_then(|status| status.calendar_changed.clone()),
        }
    }

    pub fn of_deployment(deployment: &Deployment) -> Self {
        let result = |(name, value): (&String, &ResultValue)| StageResult {
            stage: String::new(),
            worker: None,
            name: name.clone(),
            value: value.to_string(),
        };
        Self {
            release: deployment.release.clone(),
            version: deployment.version.clone(),
            revision: deployment.revision.clone(),
            params: deployment.params.clone(),
            results: deployment.results.iter().map(result).collect(),
            omitted: deployment.omitted.iter().cloned().collect(),
            ..Self::default()
        }
    }

    /// What a worker has: the release as it ran there, whether it has been amended or deleted since.
    pub fn of_deployed(history: &NameHistory, deployed: &Deployed) -> Option<Self> {
        let release = history.releases.iter().find(|release| release.run_key() == deployed.key);
        let all = all_deployments(history.record.as_deref(), release.map(Arc::as_ref));
        let is_there = |deployment: &Deployment| {
            let mut targets = deployment.targets.iter();
            targets.any(|target| target.stage == deployed.stage && target.cluster == deployed.worker)
        };
        let as_it_ran =
            Self::of_deployment(all.iter().filter(|it| it.key == deployed.key).min_by_key(|it| !is_there(it))?);
        let whole = release.map(|release| Self::of_release(release));
        let is_unamended = |whole: &Self| whole.revision == as_it_ran.revision && whole.params == as_it_ran.params;
        Some(Self { version: deployed.version.clone(), ..whole.filter(is_unamended).unwrap_or(as_it_ran) })
    }

    /// Without the results that `other` cannot have yet, since it is still on its way.
    pub fn limited_to_results_of(mut self, other: &Self) -> Self {
        self.results.retain(|result| match self.ended.as_ref().and(other.ended.as_ref()) {
            Some(ended) => ended.contains(&result.stage),
            None => other.results.iter().any(|it| it.name == result.name),
        });
        self
    }

    /// The revisions that [`compare`] would read. Those that both have need no reading.
    pub fn differing_revisions<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a String> {
        self.revision_pairs(other).into_iter().flat_map(<[_; 2]>::from).collect()
    }

    fn revision_pairs<'a>(&'a self, other: &'a Self) -> BTreeSet<(&'a String, &'a String)> {
        let followers = self.followers.iter().filter_map(|(stage, own)| Some((own, other.followers.get(stage)?)));
        let pairs = self.revision.as_ref().zip(other.revision.as_ref()).into_iter().chain(followers);
        pairs.filter(|(own, other)| own != other).collect()
    }

    /// The params and results by the names that a difference gives them. If two stages give the same result, and stages
    /// are not told apart, the earlier wins.
    fn values(&self, by_stage: bool, omitted: &BTreeSet<&String>) -> BTreeMap<String, &str> {
        let params = self.params.iter().map(|it| (&it.name, format!("param {}", it.name), it.value.as_str()));
        let results = self.results.iter().rev().map(|StageResult { stage, worker, name, value }| {
            let field = match worker {
                _ if !by_stage => format!("result {name}"),
                Some(worker) => format!("result {stage}.{name} on {worker}"),
                None => format!("result {stage}.{name}"),
            };
            (name, field, value.as_str())
        });
        let known = params.chain(results).filter(|(name, ..)| !omitted.contains(name));
        known.map(|(_, field, value)| (field, value)).collect()
    }
}

/// `revisions` are those of [`Contents::differing_revisions`] that could be read.
pub fn compare(from: &Contents, to: &Contents, revisions: &[Arc<ReleaseRevision>]) -> Comparison {
    let (by_stage, omitted) = (from.ended.is_some() && to.ended.is_some(), from.omitted.union(&to.omitted).collect());
    let [old, new] = [from, to].map(|contents| contents.values(by_stage, &omitted));
    let differs = |field: &String| Difference::between(field.clone(), old.get(field).copied(), new.get(field).copied());
    let fields = BTreeSet::from_iter(old.keys().chain(new.keys()));
    let mut comparison =
        Comparison { differences: fields.into_iter().filter_map(differs).collect(), notes: Vec::new() };
    if !omitted.is_empty() {
        let names = omitted.iter().map(|name| if *name == TOO_MANY_RESULTS { "many results" } else { name.as_str() });
        comparison.notes.push(format!("these were too large to keep, and may differ: {}", name_list(names)));
    }
    for unsealed in [from, to].into_iter().filter(|contents| contents.revision.is_none()) {
        comparison.notes.push(format!("release {} is not sealed, so it has no revision to compare", unsealed.release));
    }
    for (old, new) in from.revision_pairs(to) {
        let what = if from.revision.as_ref() == Some(old) { "revision" } else { "followed definitions" };
        comparison.differences.extend(Difference::between(what.to_owned(), Some(old), Some(new)));
        match between_revisions(revisions, old, new).or_else(|| from_a_status(from, to).filter(|_| what == "revision"))
        {
            Some(details) => comparison.differences.extend(details),
            None => comparison.notes.push(format!(
                "what differs between {old} and {new} is not shown: that takes reading the ReleaseRevisions in the \
                 hub's namespace, which no tenant's role may"
            )),
        }
    }
    comparison
}

fn between_revisions(revisions: &[Arc<ReleaseRevision>], old: &str, new: &str) -> Option<Vec<Difference>> {
    let find = |name: &str| revisions.iter().find(|it| it.name_any() == name).map(|it| &it.spec);
    let (old, new) = (find(old)?, find(new)?);
    if let Some((old, new)) = old.calendar.as_ref().zip(new.calendar.as_ref()) {
        return Some(difference::between(old, new));
    }
    let differs = |id: &DefinitionName| {
        let [old, new] = [old, new].map(|spec| spec.followers.iter().find(|it| it.id == *id).map(|it| &*it.digest));
        Difference::between(format!("digest of {id}"), old, new)
    };
    let ids = BTreeSet::from_iter(old.followers.iter().chain(&new.followers).map(|it| &it.id));
    Some(ids.into_iter().filter_map(differs).collect())
}

/// A release that can still be amended says how the calendar differs from it. That may be the other's revision.
fn from_a_status(from: &Contents, to: &Contents) -> Option<Vec<Difference>> {
    let changes = |one: &Contents, other: &Contents| {
        one.calendar_change.as_ref().filter(|change| change.revision == other.revision).map(|it| it.changes.clone())
    };
    let reversed = |it: Difference| Difference { field: it.field, from: it.to, to: it.from };
    changes(from, to).or_else(|| Some(changes(to, from)?.into_iter().map(reversed).collect()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::examples::{history, without_releases};
    use super::*;

    fn lines(comparison: &Comparison) -> Vec<String> {
        let side = |value: &Option<String>| value.clone().unwrap_or("none".into());
        comparison.differences.iter().map(|it| format!("{}: {} > {}", it.field, side(&it.from), side(&it.to))).collect()
    }

    #[test]
    fn a_candidate_is_compared_with_what_is_deployed_even_if_that_release_is_deleted() {
        let mut whole = history("eu; wait:Approval");
        for release in &mut whole.releases {
            let execution = &mut Arc::make_mut(release).status.as_mut().unwrap().execution;
            execution.revision = Some("first".into());
            let deploys = execution.pipeline_runs.iter_mut().filter(|record| record.pipeline == "deploy");
            deploys.for_each(|record| record.results = serde_json::from_value(json!({"url": "x"})).unwrap());
        }
        let candidate = Contents::of_release(&whole.releases[0]);
        for (history, result) in [(whole.clone(), "result build.image"), (without_releases(&whole), "result image")] {
            let deployed = history.deployed(None).pop().unwrap();
            let comparison = compare(
                &Contents::of_deployed(&history, &deployed).unwrap().limited_to_results_of(&candidate),
                &candidate,
                &[],
            );
            assert_eq!(lines(&comparison), ["param version: 1 > 2".to_owned(), format!("{result}: cart:1 > cart:2")]);
            assert_eq!(comparison.notes, [""; 0]);
        }
    }

    #[test]
    fn revisions_are_compared_as_far_as_they_can_be_read() {
        let sealed = |name: &str| Contents { revision: Some(name.into()), ..Contents::default() };
        let revision = |name: &str, stage: &str| {
            let spec = json!({"calendar": {"pipelines": [{"name": stage}]}});
            Arc::new(ReleaseRevision::new(name, serde_json::from_value(spec).unwrap()))
        };
        let change =
            json!({"revision": "one", "pipelines": [], "changes": [{"field": "stages", "from": "b", "to": "a"}]});
        let telling = Contents { calendar_change: Some(serde_json::from_value(change).unwrap()), ..sealed("two") };
        let (both, expected) = ([revision("one", "a"), revision("two", "b")], ["revision: one > two", "stages: a > b"]);
        assert_eq!(lines(&compare(&sealed("one"), &sealed("two"), &both)), expected);
        assert_eq!(lines(&compare(&sealed("one"), &telling, &[])), expected);
        let unread = compare(&sealed("one"), &sealed("two"), &both[..1]);
        assert_eq!((lines(&unread), unread.notes.len()), (vec![expected[0].to_owned()], 1));
    }

    #[test]
    fn a_value_that_was_too_large_to_keep_is_not_shown_as_removed() {
        let params = vec![Param { name: "notes".into(), value: "long".into() }];
        let whole = Contents { params, revision: Some("one".into()), ..Contents::default() };
        let cut = Contents { params: Vec::new(), omitted: ["notes".to_owned()].into(), ..whole.clone() };
        let comparison = compare(&whole, &cut, &[]);
        assert_eq!((lines(&comparison).len(), comparison.notes.len()), (0, 1));
    }
}
