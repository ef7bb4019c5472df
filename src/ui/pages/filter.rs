//! Which releases the text in the filter means.

use kube::ResourceExt;

use crate::api::{ReleaseCalendar, ReleaseEvent};
use crate::release::calendar_of;
use crate::release::overview::{Urgency, stages, state_name, summary};
use crate::release::versions::release_name;
use crate::ui::components::sentence_case;

/// Before a word, this asks for exactly that worker.
pub const WORKER_PREFIX: &str = "worker:";

/// More words than anyone types.
const MAX_WORDS: usize = 16;

pub struct Filter(Vec<String>);

impl Filter {
    pub fn new(text: &str) -> Self {
        Self(text.split_whitespace().take(MAX_WORDS).map(str::to_lowercase).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether every word is found in the release.
    pub fn matches(&self, release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>) -> bool {
        let (workers, state) = (workers_of(release, calendar), state_name(release));
        let words = [
            format!("{}/{}", release.namespace().unwrap_or_default(), release.name_any()),
            release_name(release),
            calendar_of(release).to_string(),
            release.status.as_ref().and_then(|status| status.version.clone()).unwrap_or_default(),
            sentence_case(&state),
            state,
            Urgency::of(release).to_string(),
            release.waiting().map(|wait| wait.reason.clone()).unwrap_or_default(),
            summary(release).to_owned(),
            workers.join(" "),
        ];
        let text = words.join(" ").to_lowercase();
        self.0.iter().all(|word| match word.strip_prefix(WORKER_PREFIX) {
            Some(worker) => workers.iter().any(|it| it == worker),
            None => text.contains(word),
        })
    }
}

/// Those that it has run on, and those that its later stages are bound for.
fn workers_of(release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>) -> Vec<String> {
    match release.is_settled() {
        true => release.execution().pipeline_runs.iter().map(|record| record.cluster.clone()).collect(),
        false => stages(release, calendar).into_iter().flat_map(|stage| stage.clusters).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Param;
    use crate::release::overview::examples::{calendar, release};

    #[test]
    fn a_release_is_found_by_its_release_name_state_version_and_the_workers_ahead() {
        let (mut release, calendar) =
            (release("build=Completed test=Waiting/Approval/1 deploy"), calendar("build test deploy"));
        let long_name = "the-checkout-service-of-the-northern-european-shop";
        release.spec.params.push(Param { name: "_cluster_deploy".into(), value: "us-2".into() });
        let status = release.status.as_mut().unwrap();
        (status.release_name, status.version) = (long_name.into(), Some("1.4.2".into()));
        for text in [long_name, "APPROVAL", " 1.4.2  team/cart ", "us-2", "worker:us-2", "worker:eu"] {
            assert!(Filter::new(text).matches(&release, Some(&calendar)), "{text}");
        }
        for text in ["failed", "1.4.2 payments", "worker:us"] {
            assert!(!Filter::new(text).matches(&release, Some(&calendar)), "{text}");
        }
    }
}
