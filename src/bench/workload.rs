//! The three-stage releases that the hub, the peer and the floor are all given, and their hand-over times.

use std::ops::Range;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::PartialObjectMeta;
use serde_json::{Value, json};

use super::error::Result;
use super::figures::percentile;
use super::milestones::{Milestone, Milestones, RUN_LABEL};
use super::testbed::{NAMESPACE, RelayedCluster, Testbed, WORKERS, for_each_concurrently, with_type_meta};
use crate::api::labels;
use crate::runtime::client::Collection;
use crate::tekton;

/// The middle stage runs on the other worker, so that every hand-over crosses clusters.
pub const STAGES: [&str; 3] = ["build", "test", "deploy"];
pub const CALENDAR: &str = "shop";

/// The `apiVersion` of calendars and releases, which is all that differs between ours and the peer's.
#[derive(Clone, Copy)]
pub struct ApiVersion(pub &'static str);

pub const YARDMASTER: ApiVersion = ApiVersion("yardmaster.dev/v1alpha1");

impl ApiVersion {
    pub fn releases(self, hub: &RelayedCluster, namespace: &str) -> Collection {
        hub.client.collection_at(format!("/apis/{}/namespaces/{namespace}/releaseevents", self.0))
    }

    /// The manifest includes the labels that the peer needs.
    pub fn release_manifest(self, name: &str) -> Value {
        json!({
            "apiVersion": self.0,
            "kind": "ReleaseEvent",
            "metadata": {"name": name, "labels": {"calendar": CALENDAR, "name": name}},
            "spec": {"calendar": CALENDAR, "params": [{"name": "version", "value": "1.10"}]},
        })
    }

    pub async fn submit(self, hub: &RelayedCluster, namespace: &str, name: &str) -> Result<()> {
        self.releases(hub, namespace).create::<PartialObjectMeta>(&self.release_manifest(name)).await?;
        Ok(())
    }

    /// Creates the calendar and its templates, whose runs finish at once.
    pub async fn install_calendar(self, hub: &RelayedCluster) -> Result<()> {
        add_templates(hub, "0s").await?;
        let [eu, us] = WORKERS;
        let spec = json!({
            "templateRef": {"name": "stages"},
            "timeZone": 0,
            "params": [{"name": "_cluster", "value": eu}, {"name": "_cluster_test", "value": us}],
            "pipelines": STAGES.map(|name| json!({"name": name})),
        });
        let metadata = json!({"name": CALENDAR, "namespace": NAMESPACE});
        let calendar = json!({"apiVersion": self.0, "kind": "ReleaseCalendar", "metadata": metadata, "spec": spec});
        Ok(hub.cluster.apply(&calendar.to_string()).await?)
    }
}

/// Creates or replaces the ConfigMap `stages`, which any namespace may use. Each of its runs takes `duration`.
pub async fn add_templates(hub: &RelayedCluster, duration: &str) -> Result<()> {
    let template = serde_saphyr::to_string(&run_manifest(duration, "{{ .name }}", "{{ .version }}"))?;
    let data = Value::from_iter(STAGES.map(|stage| (stage, template.as_str())));
    let metadata = json!({"name": "stages", "labels": {labels::SHARED: "true"}});
    let templates = with_type_meta::<ConfigMap>(json!({"metadata": metadata, "data": data}));
    hub.client.objects::<ConfigMap>(NAMESPACE).apply::<PartialObjectMeta>("stages", &templates).await?;
    Ok(())
}

/// A PipelineRun in `v1beta1`, since the peer knows no other version.
pub fn run_manifest(duration: &str, name: &str, version: &str) -> Value {
    let step = json!({"name": "work", "image": "busybox", "command": ["echo", "$(params.name)", "$(params.version)"]});
    json!({
        "apiVersion": "tekton.dev/v1beta1",
        "kind": "PipelineRun",
        "metadata": {"labels": {RUN_LABEL: "yes"}, "annotations": {"sandbox.yardmaster.dev/duration": duration}},
        "spec": {
            "params": [{"name": "name", "value": name}, {"name": "version", "value": format!("v{version}")}],
            "pipelineSpec": {"tasks": [{"name": "work", "taskSpec": {"steps": [step]}}]},
        },
    })
}

/// Creates finished runs that no release started, each with `padding` bytes in a param.
pub async fn add_unrelated_runs(testbed: &Testbed, numbers: Range<usize>, padding: usize) -> Result<()> {
    for_each_concurrently(numbers, async |number| {
        let (runs, name) =
            (testbed.worker(number).client.collection_at(tekton::runs_path(NAMESPACE)), format!("foreign-{number}"));
        // `managedBy` names another controller, so that the simulator leaves the run alone.
        let spec = json!({
            "managedBy": "example.com/other",
            "pipelineRef": {"name": "nightly"},
            "params": [{"name": "padding", "value": "x".repeat(padding)}],
        });
        let metadata = json!({"name": name, "labels": {"foreign": "yes"}});
        let run = json!({"apiVersion": "tekton.dev/v1", "kind": "PipelineRun", "metadata": metadata, "spec": spec});
        let mut run = std::sync::Arc::unwrap_or_clone(runs.create::<kube::api::DynamicObject>(&run).await?);
        let (message, time) = ("Tasks Completed: 4 (Failed: 0, Cancelled 0), Skipped: 0", "2026-01-01T00:00:00Z");
        run.data = json!({"status": {
            "conditions": [{"type": "Succeeded", "status": "True", "reason": "Succeeded", "message": message}],
            "startTime": time,
            "completionTime": time,
            "results": [{"name": "image", "value": format!("registry.example.com/nightly:{number}")}],
        }});
        runs.replace_status_with(&run).await?;
        Ok(())
    })
    .await
}

/// `count` numbered names. They have no dash, which in a run's name separates the release from the stage.
pub fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number}")).collect()
}

/// The id that [`Milestones`] has for each stage of each release.
pub fn stage_ids(releases: &[String]) -> impl Iterator<Item = String> {
    releases.iter().flat_map(|release| STAGES.map(|stage| format!("{release}-{stage}")))
}

/// The release's hand-overs: each from one stage's end to the next stage's start.
pub async fn hand_overs(milestones: &Milestones, release: &str) -> Result<Vec<Range<Instant>>> {
    let mut times = Vec::new();
    for (stage, next) in STAGES.iter().zip(STAGES.iter().skip(1)) {
        let ended = milestones.time_of(Milestone::Ended, &format!("{release}-{stage}")).await?;
        times.push(ended..milestones.time_of(Milestone::Started, &format!("{release}-{next}")).await?);
    }
    Ok(times)
}

pub async fn median_hand_over(milestones: &Milestones, releases: &[String]) -> Result<Duration> {
    let mut times = Vec::new();
    for release in releases {
        times.extend(hand_overs(milestones, release).await?.into_iter().map(|time| time.end - time.start));
    }
    Ok(percentile(times, 50))
}

/// Waits for what the hub may do after a release has ended: writing its reports, and removing its runs' finalizers.
pub async fn until_cleaned_up(milestones: &Milestones, releases: &[String]) -> Result<()> {
    for stage in stage_ids(releases) {
        milestones.time_of(Milestone::Reported, &stage).await?;
        milestones.time_of(Milestone::FinalizerRemoved, &stage).await?;
    }
    Ok(())
}
