//! The floor: a bare client that makes only the writes which a stage's start waits for.
//!
//! It decides nothing, renders nothing and has no watch of its own. It writes no report and leaves its
//! finalizers, since those may trail.

use serde_json::json;

use super::Result;
use super::milestones::{Milestone, Milestones};
use super::rig::{Rig, TEAM};
use super::workload::{self, OURS, STAGES};
use crate::api::{Ledger, Phase, ReleaseEvent, RunRecord, RunStatus};
use crate::runtime::client::Client;
use crate::runtime::object::Key;
use crate::tekton::{self, Manifest, Run, Stamp, patch};

pub struct Floor {
    hub: Client,
    workers: Vec<Client>,
}

impl Floor {
    pub fn new(rig: &Rig) -> Result<Self> {
        let workers = rig.workers.iter().map(|site| site.relayed_client()).collect::<Result<_>>()?;
        Ok(Self { hub: rig.hub.relayed_client()?, workers })
    }

    /// Submits the release, and for each stage creates, claims and starts a run.
    pub async fn release(&self, rig: &Rig, milestones: &Milestones, name: &str) -> Result<()> {
        let mut release = OURS.releases(&rig.hub, TEAM).create::<ReleaseEvent>(&OURS.release(name)).await?;
        let (releases, mut ledger) = (self.hub.objects::<ReleaseEvent>(TEAM), Ledger::default());
        let status = |phase: Phase, ledger: &Ledger| json!({"phase": phase, "pipelineRuns": ledger.pipeline_runs});
        for (stage, worker) in STAGES.iter().zip(self.workers.iter().cycle()) {
            let key = Key::new(TEAM, &format!("{name}-{stage}-0"));
            let manifest = Manifest::new(workload::run("0s", name, "1.10"), &key, &Stamp::default())?;
            let run = worker.at(manifest.path).create::<Run>(&manifest.body).await?;

            let (pipeline, uid) = ((*stage).to_owned(), Some(run.uid.clone()));
            ledger.pipeline_runs.push(RunRecord { pipeline, name: key.name.clone(), uid, ..RunRecord::default() });
            release = releases.replace_status(&*release, &status(Phase::Running, &ledger)).await?;

            worker.at(tekton::runs_path(TEAM)).json_patch::<Run>(&key.name, patch::start(&run.uid)).await?;
            milestones.when(Milestone::Ended, &format!("{name}-{stage}")).await?;
            ledger.pipeline_runs.iter_mut().for_each(|record| record.status = RunStatus::Completed);
        }
        releases.replace_status(&*release, &status(Phase::Completed, &ledger)).await?;
        Ok(())
    }
}
