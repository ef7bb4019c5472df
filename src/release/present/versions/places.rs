//! The table of what is where: for one name, what each environment or stage has, and what is on its way there.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::history::NameHistory;
use crate::api::{DEFAULT_VERSION_PARAM, Pin, ReleaseCalendarSpec, ReleaseEvent, StageState, StageStatus};
use crate::release::present::deployed::Deployed;

/// One row of the table.
#[derive(Debug, Serialize)]
pub struct NameStatus {
    pub namespace: String,
    /// Empty for the stages that the calendar's groups share.
    pub name: String,
    pub calendar: String,
    /// The calendar's environments or, if it has none, its stages.
    pub places: Vec<Place>,
}

/// One cell of the table.
#[derive(Debug, Serialize)]
pub struct Place {
    pub name: String,
    pub kind: PlaceKind,
    pub state: PlaceState,
    /// Only if the state is `Deployed`.
    pub version: Option<String>,
    /// When the last run or rollback there ended.
    pub since: Option<Timestamp>,
    /// One entry for each worker and stage.
    pub workers: Vec<WorkerStatus>,
    /// The releases that have yet to finish there: first those that have come furthest, and then the newest.
    pub incoming: Vec<Incoming>,
    pub pin: Option<Pin>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum PlaceKind {
    Environment,
    Stage,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
pub enum PlaceState {
    Empty,
    /// All workers have the same version.
    Deployed,
    Mixed,
    /// On some worker, a run or a rollback failed and nothing has run there since.
    Uncertain,
}

#[derive(Debug, Serialize)]
pub struct WorkerStatus {
    /// It has no version if it is not certain.
    #[serde(flatten)]
    pub deployed: Deployed,
    /// `None` if the workers cannot be listed.
    pub registered: Option<bool>,
}

/// A release that is on its way to a place, or is at work there.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Incoming {
    pub release: String,
    pub version: Option<String>,
    pub step: Step,
    /// The reason of its wait there.
    pub reason: Option<String>,
    pub needs_approval: bool,
    pub expedited: bool,
    pub goes_back: bool,
    /// Whether it has begun there.
    pub entered: bool,
}

/// In the order in which they matter.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Step {
    RollingBack,
    Running,
    Verifying,
    Waiting,
    /// It is still at an earlier stage.
    Approaching,
}

impl NameStatus {
    /// `registered` has the names of all workers, if those can be listed.
    pub fn of(
        history: &NameHistory,
        calendar: Option<&ReleaseCalendarSpec>,
        registered: Option<&BTreeSet<String>>,
    ) -> Self {
        let (deployed, (kind, names)) = (history.deployed(calendar), place_names(history, calendar));
        let place = |name: &str| {
            let there = deployed.iter().filter(|it| kind.holds(name, &it.stage, it.environment.as_deref()));
            let workers = there.map(|it| WorkerStatus::of(it, registered)).collect();
            let mut incoming = Vec::from_iter(history.releases.iter().filter_map(|it| incoming(it, kind, name)));
            incoming.sort_by_key(|it| (it.step, Reverse((it.entered, it.goes_back))));
            let pin = history.record.as_ref().and_then(|record| record.pin(name)).cloned();
            Place::new(name, kind, workers, incoming, pin.filter(|_| kind == PlaceKind::Environment))
        };
        Self {
            namespace: history.calendar.namespace.clone(),
            name: history.name.clone(),
            calendar: history.calendar.name(),
            places: names.into_iter().map(place).collect(),
        }
    }

    pub fn title(&self) -> &str {
        if self.name.is_empty() { "(shared stages)" } else { &self.name }
    }

    pub fn environments(&self) -> impl Iterator<Item = &Place> {
        self.places.iter().filter(|place| place.is_environment())
    }

    /// The place that a stage belongs to. `None` for a stage outside the environments of a calendar that has some.
    pub fn place_of(&self, stage: &str, environment: Option<&str>) -> Option<&Place> {
        self.places.iter().find(|place| place.kind.holds(&place.name, stage, environment))
    }
}

impl PlaceKind {
    fn holds(self, place: &str, stage: &str, environment: Option<&str>) -> bool {
        match self {
            Self::Environment => environment == Some(place),
            Self::Stage => stage == place,
        }
    }
}

impl WorkerStatus {
    fn of(deployed: &Deployed, registered: Option<&BTreeSet<String>>) -> Self {
        Self {
            deployed: Deployed { version: deployed.version.clone().filter(|_| deployed.certain), ..deployed.clone() },
            registered: registered.map(|all| deployed.worker.is_empty() || all.contains(&deployed.worker)),
        }
    }
}

impl Place {
    fn new(name: &str, kind: PlaceKind, workers: Vec<WorkerStatus>, incoming: Vec<Incoming>, pin: Option<Pin>) -> Self {
        let (name, state) = (name.to_owned(), PlaceState::Empty);
        let place = Self { name, kind, state, version: None, since: None, workers, incoming, pin };
        let groups = place.by_version();
        let (state, version) = match groups.as_slice() {
            _ if place.counted().any(|it| !it.certain) => (PlaceState::Uncertain, None),
            [] => (PlaceState::Empty, None),
            [only] => (PlaceState::Deployed, only.first().and_then(|it| it.version.clone())),
            _ => (PlaceState::Mixed, None),
        };
        let since = place.counted().filter_map(|it| it.since).max();
        Self { state, version, since, ..place }
    }

    pub fn is_environment(&self) -> bool {
        self.kind == PlaceKind::Environment
    }

    /// What the workers have. Those that are no longer registered count only if there is no other.
    pub fn counted(&self) -> impl Iterator<Item = &Deployed> {
        let has_none_left = self.has_no_registered_worker();
        self.workers.iter().filter(move |it| has_none_left || it.registered != Some(false)).map(|it| &it.deployed)
    }

    pub fn has_no_registered_worker(&self) -> bool {
        self.workers.iter().all(|worker| worker.registered == Some(false))
    }

    /// The counted workers that are certain, grouped by version, the latest first. A release without a version is a
    /// group of its own.
    pub fn by_version(&self) -> Vec<Vec<&Deployed>> {
        let mut groups = Vec::<Vec<&Deployed>>::new();
        for worker in self.counted().filter(|it| it.certain) {
            let is_alike =
                |it: &&Deployed| it.version == worker.version && (it.version.is_some() || it.key == worker.key);
            match groups.iter_mut().find(|group| group.first().is_some_and(is_alike)) {
                Some(group) => group.push(worker),
                None => groups.push(vec![worker]),
            }
        }
        groups.sort_by_key(|group| Reverse(group.iter().filter_map(|it| it.since).max()));
        groups
    }
}

/// The columns of the name's row. Without the calendar, the releases and the record tell them.
fn place_names<'a>(history: &'a NameHistory, calendar: Option<&'a ReleaseCalendarSpec>) -> (PlaceKind, Vec<&'a str>) {
    let (mut environments, mut stages) = (Vec::new(), Vec::new());
    if let Some(calendar) = calendar {
        environments.extend(calendar.environments.iter().map(|it| it.name.as_str()));
        stages.extend(calendar.pipelines.iter().filter(|it| it.verify.is_none()).map(|it| it.name.as_str()));
    } else {
        // A release that goes back has the stages of an old calendar.
        let newest = history.releases.iter().find(|it| !it.goes_back() && !it.stages().is_empty());
        let listed = newest.into_iter().flat_map(|it| it.stages()).filter(|it| !it.finally && !it.verify);
        let recorded = history.recorded().flat_map(|it| &it.stages).map(|it| (&it.name, &it.environment));
        for (stage, environment) in listed.map(|it| (&it.name, &it.environment)).chain(recorded) {
            stages.push(stage.as_str());
            environments.extend(environment.as_deref());
        }
        stages.extend(history.recorded().flat_map(|it| &it.targets).map(|target| target.stage.as_str()));
    }
    // A pin outlives an edit that removes its environment, and someone has to find it.
    environments.extend(history.record.iter().flat_map(|it| &it.spec.pins).map(|pin| pin.environment.as_str()));
    let (kind, mut names) =
        if environments.is_empty() { (PlaceKind::Stage, stages) } else { (PlaceKind::Environment, environments) };
    let mut seen = BTreeSet::new();
    names.retain(|name| seen.insert(*name));
    (kind, names)
}

fn incoming(release: &ReleaseEvent, kind: PlaceKind, place: &str) -> Option<Incoming> {
    let execution = release.execution();
    let is_there = |it: &&StageStatus| !it.finally && kind.holds(place, &it.name, it.environment.as_deref());
    let stages = Vec::from_iter(release.stages().iter().filter(is_there));
    let step = step_at(release, &stages, kind, place)?;
    let wait = stages.iter().find_map(|stage| stage.waiting.as_ref());
    Some(Incoming {
        release: release.name_any(),
        version: release.version_for(None, DEFAULT_VERSION_PARAM),
        step,
        reason: wait.map(|wait| wait.reason.clone()),
        needs_approval: wait.is_some_and(|wait| wait.digest.is_some()),
        expedited: execution.is_expedited(),
        goes_back: release.goes_back(),
        entered: step < Step::Waiting || kind == PlaceKind::Environment && execution.is_inside(place),
    })
}

/// `stages` are the release's stages at the place. `None` if it has nothing left to do there.
fn step_at(release: &ReleaseEvent, stages: &[&StageStatus], kind: PlaceKind, place: &str) -> Option<Step> {
    let execution = release.execution();
    let any_is = |state| stages.iter().any(|stage| stage.state == state);
    let is_elsewhere = release.is_imported() || release.spec.go_back.as_ref().is_some_and(|it| it.environment != place);
    let is_overtaken = release.overtaken_by().is_some() || execution.overtaker_in(place).is_some();
    if execution.rollbacks_owed.iter().any(|owed| stages.iter().any(|stage| stage.name == owed.stage)) {
        Some(Step::RollingBack)
    } else if release.phase().is_finished() || is_elsewhere || is_overtaken {
        None
    } else if stages.iter().any(|stage| execution.is_verifying(&stage.name)) {
        Some(Step::Verifying)
    } else if any_is(StageState::Running) {
        Some(Step::Running)
    } else if any_is(StageState::Waiting) {
        Some(Step::Waiting)
    } else {
        let may_get_there = kind == PlaceKind::Environment && !execution.cancelling && !release.is_deleting();
        (may_get_there && any_is(StageState::NotStarted)).then_some(Step::Approaching)
    }
}
