//! An imported release: it runs nothing, and completes with a record for each stage and worker that has it already.

use std::sync::Arc;

use super::planner::ReleasePlanner;
use crate::api::end_reasons::{IMPORTED, RAN_BEFORE};
use crate::api::names::suggestion;
use crate::api::{
    Import, Phase, Reason, ReleaseEvent, ResultValue, Results, RunRecord, RunStatus, Stage, results_size,
};
use crate::release::execution::draft::Progress;
use crate::release::execution::records::{MAX_RECORDS, record_without_run};
use crate::release::execution::seal::{check_releases_sealed, seal};
use crate::release::model::deployments::{all_deployments, check_record_format};
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::model::watches::Watched;
use crate::release::run_spec::params::check_params_size;
use crate::release::stage::gates::watches::check_listed;
use crate::release::stage::next_run::run_spec;
use crate::release::stage::placement::assign::choose_duplicate_workers;
use crate::release::store::calendar::Calendar;
use crate::tekton::Run;

/// These end by themselves. Any other wait fails the import, so that it never keeps other releases waiting.
const BRIEF_WAITS: [Reason; 4] = [Reason::Sealing, Reason::WatchFailing, Reason::Webhook, Reason::Turn];

impl<'a> ReleasePlanner<'a> {
    pub(super) fn import(&mut self) -> Result<Progress, Blocked> {
        if self.plan.is_deleting {
            return Ok(self.end_as(Phase::Cancelled));
        }
        let records = self.imported_records();
        self.plan.execution.placements.clear();
        match records {
            Ok(records) => {
                self.plan.execution.pipeline_runs = records;
                Ok(self.end_as(Phase::Completed))
            }
            Err(blocked) => match blocked.waiting().filter(|_| !blocked.is_any_of(&BRIEF_WAITS)) {
                Some(mistake) => Ok(self.refuse(&mistake.message)),
                None => Err(blocked),
            },
        }
    }

    fn imported_records(&mut self) -> Result<Vec<RunRecord>, Blocked> {
        let (calendar, import) = (self.calendar()?, self.release.spec.imported.clone().unwrap_or_default());
        self.check_import(calendar, &import)?;
        let is_imported = |stage: &&Stage| {
            let is_named = |name: &String| import.environments.is_empty() || import.environments.contains(name);
            stage.verify.is_none()
                && (!calendar.definition.has_environments() || stage.environment.as_ref().is_some_and(is_named))
        };
        let imported = Vec::from_iter(calendar.spec.pipelines.iter().filter(is_imported));
        self.check_nothing_on_record(&imported)?;

        let mut records = Vec::new();
        for stage in calendar.definition.stages_in_order() {
            let (reason, workers) = match imported.contains(&stage) {
                true => (IMPORTED, self.workers_of(calendar, stage)?),
                false => (RAN_BEFORE, vec![String::new()]),
            };
            // Every stage sees the results of a stage that needs no other.
            let is_root = calendar.definition.graph.needs(&stage.name).next().is_none();
            let results = import
                .results
                .iter()
                .filter(|_| is_root)
                .map(|it| (it.name.clone(), ResultValue::Text(it.value.clone())));
            let (mut results, replicas) =
                (Results::from_iter(results), workers.len().try_into().ok().filter(|count| *count > 1));
            records.extend((0..).zip(workers).map(|(replica, cluster)| RunRecord {
                cluster,
                replica: replicas.and(Some(replica)),
                replicas,
                status: RunStatus::Skipped,
                reason: Some(reason.to_owned()),
                results: std::mem::take(&mut results),
                ..record_without_run(&self.plan, &stage.name, None)
            }));
        }
        let size: usize = records.iter().map(|record| results_size(&record.results)).sum();
        wait_if(records.len() > MAX_RECORDS || size > Run::MAX_RESULT_BYTES, || {
            Reason::TooManyRuns
                .because("it has too many workers or results to record: import one environment at a time")
        })?;
        // The finalizer keeps the release until the `DeploymentRecord` has it.
        seal(&mut self.plan)?;
        check_releases_sealed(&self.plan)?;
        let revision = &self.plan.execution.revision;
        Ok(records.into_iter().map(|record| RunRecord { revision: revision.clone(), ..record }).collect())
    }

    fn check_import(&self, calendar: Calendar, import: &Import) -> Gate {
        let (spec, known) = (&self.release.spec, || calendar.spec.environments.iter().map(|it| &it.name));
        let unknown = import.environments.iter().find(|name| calendar.spec.environment(name).is_none());
        let mistake = match unknown {
            // The admission policy lets anyone create a release that looks restored.
            _ if self.release.is_recreated() => "it was restored without its status: import it again".to_owned(),
            _ if spec.group.is_some() || !spec.run_after.is_empty() || spec.go_back.is_some() => {
                "an import runs nothing: remove its group, runAfter and goBack".to_owned()
            }
            Some(name) => format!("the calendar has no environment {name}{}", suggestion(name, known())),
            None => {
                check_listed(self.view, Watched::FOR_STARTS)?;
                check_params_size("release", self.release.params().into_iter())?;
                return calendar.definition.check_params(&self.release.params());
            }
        };
        Err(Reason::InvalidParams.because(mistake))
    }

    /// Closed if any of the stages has a deployment that a rollback could return to.
    fn check_nothing_on_record(&self, stages: &[&Stage]) -> Gate {
        let is_ahead = |older: &&Arc<ReleaseEvent>| older.is_imported() && !older.phase().is_finished();
        if let Some(older) = self.view.older(&self.series, &self.rank).find(is_ahead) {
            return Err(self.wait_for(older, "is being imported too"));
        }
        let record = self.view.deployment_record(&self.series).map(Arc::as_ref);
        check_record_format(record, &self.series.deployment_record_key())?;
        for deployment in all_deployments(record, self.view.series(&self.series).map(Arc::as_ref)) {
            let mut targets = deployment.targets.iter().filter(|target| target.state.can_be_restored());
            if let Some(stage) = targets.find_map(|target| stages.iter().find(|stage| stage.name == target.stage)) {
                let place = stage
                    .environment
                    .as_ref()
                    .map_or(format!("stage {}", stage.name), |name| format!("environment {name}"));
                return Err(Reason::InvalidParams.because(format!(
                    "{place} has release {} of {} on record already, and an import is only for what came before",
                    deployment.release, self.series.name
                )));
            }
        }
        Ok(())
    }

    /// The workers that the stage would run on now. An empty name stands for whichever a policy picks.
    fn workers_of(&mut self, calendar: Calendar<'a>, stage: &Stage) -> Result<Vec<String>, Blocked> {
        let spec = run_spec(self, calendar, stage)?;
        choose_duplicate_workers(&mut self.plan, &spec)?;
        Ok(match self.plan.execution.placement(&stage.name) {
            Some(placement) => placement.clusters.iter().map(|assignment| assignment.cluster.clone()).collect(),
            None => vec![spec.key.cluster.clone()],
        })
    }
}
