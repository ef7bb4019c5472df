//! Amend, the only way to change a sealed release.

use super::planner::ReleasePlanner;
use crate::api::names::suggestion;
use crate::api::{ActionRecord, Amendment, Difference, Phase, ReleaseActionSpec, amended, stored_size};
use crate::release::actions::refusal::{Refusal, refusal_for_sealing, too_late_message};
use crate::release::execution::seal::store_definition;
use crate::release::model::difference;
use crate::release::run_spec::params::check_params_size;
use crate::release::stage::condition::reconsider_skipped_stages;

/// The most bytes of JSON in all of a release's amendments. With its spec and its runs, that stays within etcd's limit.
const MAX_AMENDMENT_BYTES: usize = 320 << 10;

/// As many as `spec.params` takes.
const MAX_PARAMS: usize = 256;

impl ReleasePlanner<'_> {
    /// Applies an Amend: records the new params and any new revision, and voids the approvals.
    pub(super) fn amend(&mut self, action: &ActionRecord, spec: &ReleaseActionSpec) -> Result<(), Refusal> {
        Refusal::unless(
            !matches!(self.plan.phase, Phase::Completed | Phase::Superseded),
            too_late_message(&self.plan),
        )?;
        Refusal::unless(!self.plan.is_deleting, "it is being deleted")?;
        self.check_not_overtaken()?;
        let before = self.release.params();
        if let Some(name) = spec.unset.iter().find(|name| before.iter().all(|param| param.name != **name)) {
            let hint = suggestion(name, before.iter().map(|param| &param.name));
            return Err(Refusal::Because(format!("the release has no param {name} to unset{hint}")));
        }
        let after = amended(before.clone(), &spec.params, &spec.unset);
        Refusal::unless(after.len() <= MAX_PARAMS, format!("a release may have {MAX_PARAMS} params: unset some"))?;
        check_params_size("release", after.iter().copied())?;

        let current = self.calendar().map(|calendar| calendar.definition);
        let latest = self.latest_definition(spec, current.as_ref().ok().copied(), &after)?;
        if let (None, Ok(current)) = (latest, &current) {
            current.check_params_allowed(&after)?;
            current.misspelt_worker_param(&spec.params).map_or(Ok(()), |why| Err(Refusal::Because(why)))?;
        }
        let mut changes = Difference::of_params(&before, &after);
        if let Some(latest) = latest {
            let revision =
                Difference::between("revision".into(), self.plan.execution.revision.as_deref(), Some(&latest.name));
            changes.extend(revision);
            changes.extend(current.iter().flat_map(|current| difference::between(&current.spec, &latest.spec)));
        }
        Refusal::unless(!changes.is_empty() || self.release.benefits_from_empty_amend(), "that would change nothing")?;

        let amendment = Amendment {
            action: action.uid.clone(),
            by: action.by.clone(),
            time: action.time.clone(),
            params: spec.params.clone(),
            unset: spec.unset.clone(),
            revision: latest.map(|latest| latest.name.clone()),
            previous_version: self.status.version.clone(),
            changes: difference::bounded(changes),
        };
        let size = stored_size(&serde_json::json!([self.status.amendments, amendment]).to_string());
        Refusal::unless(
            size <= MAX_AMENDMENT_BYTES,
            "its amendments would take more than 320 KiB: create a new release",
        )?;
        if let Some(latest) = latest {
            store_definition(&mut self.plan, latest).map_err(|blocked| refusal_for_sealing(&self.plan, blocked))?;
            let lost = self.plan.execution.revision.replace(latest.name.clone()).filter(|_| current.is_err());
            // If the old revision is lost, these attempts' rollbacks would otherwise wait for it for ever.
            let records = self.plan.execution.pipeline_runs.iter_mut();
            records
                .filter(|record| lost.is_some() && record.revision == lost)
                .for_each(|record| record.revision = None);
        }
        self.plan.execution.void_approvals(&format!("{} amended the release", action.by));
        if let Some(definition) = latest.or(current.ok()) {
            reconsider_skipped_stages(&mut self.plan, &definition.graph);
        }
        self.status.amendments.push(amendment);
        (self.status.calendar_changed, self.status.version) = (None, None);
        Ok(())
    }
}
