//! What the report of a dispatched run should say.

use crate::api::names::{label_value, unique_name};
use crate::api::{
    Owner, PipelineRunReport, PipelineRunReportSpec, PipelineRunReportStatus, RunPhase, RunRecord, RunStatus, labels,
};
use crate::collector::report::{bounded_results, changed_report, status_from_run};
use crate::fleet::RunKey;
use crate::runtime::object::Key;
use crate::tekton::Run;

/// Reports of dispatched runs have no source; the empty name keeps them apart from those that do.
pub fn report_key(RunKey { cluster, run }: &RunKey) -> Key {
    run.sibling(&unique_name(&run.name, &["", cluster, &run.namespace, &run.name]))
}

/// A run that a release or a group has claimed. There is one for each run in history, so it copies nothing.
pub struct Claim {
    owner: Owner,
    /// The index of the run's record in the owner's `status.pipelineRuns`.
    position: usize,
}

impl Claim {
    /// A deleted owner has no claims once the hub has removed its finalizers, since its reports are about to be deleted
    /// too. Nor has an owner that a later version wrote, whose reports stay as they are.
    pub fn all_of(owner: &Owner) -> impl Iterator<Item = (RunKey, Self)> {
        let is_kept =
            owner.meta().finalizers.iter().flatten().any(|name| labels::RELEASE_FINALIZERS.contains(&&**name));
        let has_claims =
            (is_kept || owner.meta().deletion_timestamp.is_none()) && !owner.execution().is_from_a_later_version();
        let positions = (0..owner.execution().pipeline_runs.len()).filter(move |_| has_claims);
        positions
            .map(|position| Self { owner: owner.clone(), position })
            .filter_map(|claim| Some((claim.run()?, claim)))
    }

    pub fn run(&self) -> Option<RunKey> {
        let (namespace, record) = (self.owner.meta().namespace.as_deref().unwrap_or_default(), self.record()?);
        Some(RunKey::new(&record.cluster, Key::new(namespace, &record.name)))
    }

    /// Whether `run` is the claimed run, and not another with the same name.
    pub fn is_for(&self, run: &Run) -> bool {
        self.record().and_then(RunRecord::claimed_uid) == Some(&run.uid)
    }

    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        (&self.owner.meta().uid, self.record()) == (&other.owner.meta().uid, other.record())
    }

    /// The report as it should be, if that differs from the one `stored`.
    pub fn changed_report(
        &self,
        key: &Key,
        run: Option<&Run>,
        stored: Option<&PipelineRunReport>,
    ) -> Option<PipelineRunReport> {
        let (record, release) = (self.record()?, self.owner.release());
        let spec = PipelineRunReportSpec {
            cluster: record.cluster.clone(),
            namespace: key.namespace.clone(),
            name: record.name.clone(),
            uid: record.claimed_uid()?.clone(),
            release: release.cloned(),
            stage: Some(record.pipeline.clone()),
            source: None,
        };
        let known = stored.filter(|stored| stored.spec.uid == spec.uid).and_then(|stored| stored.status.as_ref());
        let run = run.filter(|run| self.is_for(run));
        let status = with_provenance(desired_status(record, run, known), run, known);
        let label = release.map(|release| (labels::RELEASE, label_value(release)));
        changed_report(key, self.owner.reference(), label, spec, status, stored)
    }

    fn record(&self) -> Option<&RunRecord> {
        self.owner.execution().pipeline_runs.get(self.position).filter(|record| record.claimed_uid().is_some())
    }
}

/// The status comes from the run where possible. It comes from the owner's record once the run is gone, or was ended by
/// something that Tekton does not know of.
fn desired_status(
    record: &RunRecord,
    run: Option<&Run>,
    known: Option<&PipelineRunReportStatus>,
) -> PipelineRunReportStatus {
    let mut status = match (run, known) {
        (Some(run), _) if record.status.has_ended() && (run.is_withdrawn || !run.phase.has_ended()) => {
            status_from_record(record, status_from_run(run))
        }
        (Some(run), _) => status_from_run(run),
        (None, Some(known)) if known.phase.has_ended() => known.clone(),
        (None, known) => status_from_record(record, known.cloned().unwrap_or_default()),
    };
    // Only the record names the task and the step that failed. An old record drops its message to save room, and the
    // report then keeps its own.
    if record.status.has_ended() && status.phase != RunPhase::Succeeded {
        let kept = known.filter(|known| known.phase.has_ended()).and_then(|known| known.message.as_ref());
        status.message = record.message.as_ref().or(kept).cloned().or(status.message);
    }
    status
}

/// What is on record of a run stays as it was first written.
fn with_provenance(
    status: PipelineRunReportStatus,
    run: Option<&Run>,
    known: Option<&PipelineRunReportStatus>,
) -> PipelineRunReportStatus {
    let seen = run.and_then(|run| run.provenance.as_deref());
    let created = known.and_then(|known| known.created.clone()).or_else(|| Some(Box::new(seen?.created.clone())));
    let ref_source =
        known.and_then(|known| known.ref_source.clone()).or_else(|| seen?.ref_source.clone().map(Box::new));
    PipelineRunReportStatus { created, ref_source, ..status }
}

fn status_from_record(record: &RunRecord, earlier: PipelineRunReportStatus) -> PipelineRunReportStatus {
    let phase = match record.status {
        // A record that has not ended adds nothing to what the report already says.
        RunStatus::Pending | RunStatus::Running if earlier.reason.is_some() => return earlier,
        RunStatus::Pending => RunPhase::Pending,
        RunStatus::Running => RunPhase::Running,
        RunStatus::Completed | RunStatus::Skipped => RunPhase::Succeeded,
        RunStatus::Failed | RunStatus::Rollback => RunPhase::Failed,
        RunStatus::Cancelled => RunPhase::Cancelled,
        RunStatus::Unknown => RunPhase::Unknown,
    };
    let (results, truncated) = bounded_results(&record.results, &record.omitted_results);
    PipelineRunReportStatus {
        phase,
        reason: record.reason.clone(),
        message: record.message.clone(),
        pipeline: earlier.pipeline,
        start_time: record.start_time.clone(),
        completion_time: record.completion_time.clone(),
        results,
        tasks: None,
        truncated,
        gone_since: None,
        created: None,
        ref_source: None,
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use serde_json::json;

    use super::*;
    use crate::api::ResultValue;

    fn claim(status: &str, reason: &str) -> Claim {
        let record = json!({
            "pipeline": "s".repeat(128), "attempt": 1, "cluster": "eu", "name": "run", "uid": "u1",
            "status": status, "reason": reason,
        });
        let release = json!({
            "metadata": {"namespace": "team", "name": "r".repeat(253), "uid": "owner"},
            "spec": {"calendar": "shop"},
            "status": {"pipelineRuns": [record]},
        });
        Claim::all_of(&Owner::Release(serde_json::from_value(release).unwrap())).next().unwrap().1
    }

    fn run(phase: RunPhase) -> Run {
        Run { uid: "u1".into(), phase, reason: Some("FromTekton".into()), ..Run::default() }
    }

    fn verdict(report: &PipelineRunReport) -> (RunPhase, &str) {
        let status = report.status.as_ref().unwrap();
        (status.phase, status.reason.as_deref().unwrap())
    }

    #[test]
    fn a_report_that_is_right_is_not_written_again() {
        let (claim, run) = (claim("Running", "Running"), run(RunPhase::Succeeded));
        let mut report = claim.changed_report(&Key::new("team", "report"), Some(&run), None).unwrap();
        assert_eq!(verdict(&report), (RunPhase::Succeeded, "FromTekton"));
        assert_eq!(report.owner_references()[0].uid, "owner");
        report.labels_mut().insert("added-by".into(), "someone".into());
        assert_eq!(claim.changed_report(&Key::new("team", "report"), Some(&run), Some(&report)), None);
    }

    #[test]
    fn a_run_that_is_missing_from_the_cache_changes_no_report() {
        for phase in [RunPhase::Running, RunPhase::Succeeded] {
            let claim = claim("Running", "Running");
            let report = claim.changed_report(&Key::new("team", "report"), Some(&run(phase)), None).unwrap();
            assert_eq!(claim.changed_report(&Key::new("team", "report"), None, Some(&report)), None);
        }
    }

    #[test]
    fn the_record_ends_the_report_of_a_run_that_tekton_never_ended() {
        let running = claim("Running", "Running")
            .changed_report(&Key::new("team", "report"), Some(&run(RunPhase::Running)), None)
            .unwrap();
        let namesake = Run { uid: "u2".into(), ..run(RunPhase::Succeeded) };
        for seen in [None, Some(&run(RunPhase::Running)), Some(&namesake)] {
            let report = claim("Failed", "RunDeleted")
                .changed_report(&Key::new("team", "report"), seen, Some(&running))
                .unwrap();
            assert_eq!(verdict(&report), (RunPhase::Failed, "RunDeleted"));
        }
    }

    #[test]
    fn a_failed_runs_report_has_the_records_message_and_keeps_it() {
        let (key, plain) = (Key::new("team", "report"), claim("Failed", "Failed"));
        let run = Run { message: Some("Tasks Completed".into()), ..run(RunPhase::Failed) };
        let record = RunRecord { message: Some("task a".into()), ..plain.record().unwrap().clone() };
        let mut report = plain.changed_report(&key, Some(&run), None).unwrap();
        report.status = Some(desired_status(&record, Some(&run), report.status.as_ref()));
        assert_eq!(report.status.as_ref().unwrap().message.as_deref(), Some("task a"));
        assert_eq!(plain.changed_report(&key, Some(&run), Some(&report)), None);
    }

    #[test]
    fn the_largest_report_fits_in_32_kib_and_says_that_it_is_cut() {
        let results = (0..200).map(|number| (number.to_string(), ResultValue::Text("x".repeat(1000)))).collect();
        let text = |length| Some("\u{1}".repeat(length));
        let run = Run { results, message: text(1024), reason: text(128), pipeline: text(253), ..run(RunPhase::Failed) };
        let report = claim("Running", "Running").changed_report(&Key::new("team", "report"), Some(&run), None).unwrap();
        assert!(serde_json::to_vec(&report).unwrap().len() < 31 * 1024);
        assert!(report.status.unwrap().truncated);
    }

    #[test]
    fn runs_of_one_name_on_different_clusters_have_different_reports() {
        let on = |cluster| report_key(&RunKey::new(cluster, Key::new("team", "run")));
        assert_ne!(on("eu"), on("us"));
    }
}
