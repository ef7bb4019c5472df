//! The little that the hub keeps of a retired release.

use std::collections::BTreeSet;

use internment::ArcIntern;
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Deserialize;

use crate::api::{Phase, ReleaseEvent, labels};
use crate::runtime::object::{Key, Object, Version};

/// Enough to count a release, to apply history limits to it, and to keep its revisions. There is one for each release in
/// history, so every byte counts.
#[derive(Debug, Deserialize)]
#[serde(from = "ReleaseEvent")]
pub struct Outline {
    key: Key,
    version: Version,
    pub finish_order: Option<FinishOrder>,
    pub shared: ArcIntern<SharedFields>,
}

/// Orders releases by when they finished. Times have whole seconds, so the other fields break ties.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct FinishOrder {
    finished: i64,
    created: i64,
    pub sequence: i64,
}

/// What many releases have in common, and is stored once for them all.
#[derive(Debug, Eq, Hash, PartialEq)]
pub struct SharedFields {
    /// As in `spec.calendar`.
    pub calendar: String,
    pub release_name: String,
    pub phase: Phase,
    pub schedule: Option<String>,
    pub revisions: BTreeSet<String>,
    /// The annotation [`labels::ARCHIVED`].
    pub archived: Option<String>,
    /// False if someone has put the label on a release that could still run.
    pub is_final: bool,
    pub is_deleting: bool,
    pub is_tracked_by_gitops: bool,
    pub is_from_a_later_version: bool,
}

impl From<ReleaseEvent> for Outline {
    fn from(release: ReleaseEvent) -> Self {
        let shared = SharedFields {
            calendar: release.spec.calendar.clone(),
            release_name: release.status.as_ref().map(|status| status.release_name.clone()).unwrap_or_default(),
            phase: release.phase(),
            schedule: release.schedule().cloned(),
            revisions: release.revisions().cloned().collect(),
            archived: release.annotations().get(labels::ARCHIVED).cloned(),
            is_final: release.is_final(),
            is_deleting: release.is_deleting(),
            is_tracked_by_gitops: release.is_tracked_by_gitops(),
            is_from_a_later_version: release.execution().is_from_a_later_version(),
        };
        let (key, version) = (release.key(), release.version());
        Self { key, version, finish_order: FinishOrder::of(&release), shared: ArcIntern::new(shared) }
    }
}

impl Object for Outline {
    fn key(&self) -> Key {
        self.key.clone()
    }

    fn version(&self) -> Version {
        self.version
    }
}

impl FinishOrder {
    /// `None` until the release is settled.
    pub fn of(release: &ReleaseEvent) -> Option<Self> {
        Some(Self {
            finished: release.finished_at()?.as_second(),
            created: release.created().map_or(0, Timestamp::as_second),
            sequence: release.status.as_ref()?.sequence.unwrap_or(0),
        })
    }

    pub fn time(self) -> Timestamp {
        Timestamp::from_second(self.finished).unwrap_or_default()
    }
}
