//! The plan that is being made for a release or a group.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::work::Work;
use crate::api::{ApprovalRecord, ExecutionStatus, Phase, Placement, ReleaseEvent, ReleaseRevision, RunRecord};
use crate::fleet::RunKey;
use crate::placement::ComputeResources;
use crate::release::effects::output::Effects;
use crate::release::effects::request::{Answer, Request, RunRef};
use crate::release::effects::requester::Requester;
use crate::release::effects::state::ReconcileState;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::slots::QueueEntry;
use crate::release::model::upgrade::upgraded;
use crate::release::model::wait::{Blocked, Gate};
use crate::release::run_spec::spec::RunSpec;
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;
use crate::tekton::{Run, RunIdentity};

/// What the owner is doing, if nothing blocks it. `cluster` lists the workers, for a message.
#[derive(Clone, Debug)]
pub enum Progress {
    /// Runs are being created, claimed or started.
    Dispatching {
        cluster: String,
    },
    Running {
        cluster: String,
    },
    /// The owner has finished, and has nothing left to run.
    Settled,
}

/// The status and the effects of one owner, while a plan works on them. The status starts as the stored one.
pub struct PlanDraft<'a> {
    pub view: &'a View<'a>,
    pub now: Timestamp,
    pub execution: ExecutionStatus,
    pub phase: Phase,
    pub effects: Effects,
    pub state: &'a ReconcileState,
    /// The releases that the stages run for: the owner itself, or a group's members.
    pub releases: Vec<&'a ReleaseEvent>,
    /// The revision that an owner uses instead of the current calendar until it is sealed. A release inherits its
    /// group's, and a group that of a member.
    pub inherited_revision: Option<&'a String>,
    /// Whether all of `releases` are being deleted, or their namespace is. No further attempt is made then.
    pub is_deleting: bool,
    /// Whether this plan found an action to decide, so that more may be waiting.
    pub has_actions_to_decide: bool,
    pub calendar: CalendarRef,
    /// The labels and annotations that all of the owner's runs share.
    pub identity: RunIdentity,
    /// The owner's entry for any worker's queue. Each stage sets its own `stage`, and each run its own `replica`.
    pub queue_entry: QueueEntry,
    /// The runs that this plan has created, claimed, started or withdrawn, or is waiting to. A pending run that is not
    /// among them is idle, and may lose its slot.
    pub advanced_runs: BTreeMap<RunKey, Work>,
    /// By gate: the new approval that this plan asks for. Stages that run side by side behind one gate share it.
    pub asked_approvals: BTreeMap<String, Result<NewApproval, Blocked>>,
    /// By worker: the CPU and memory that the owner's other stages need there, while one stage is placed.
    pub reserved_by_other_stages: BTreeMap<String, ComputeResources>,
    /// A plan asks for its calendar dozens of times. The caches do not change meanwhile, and the view has noted the
    /// first read, so the answers are kept.
    current_calendar: OnceCell<Result<Calendar<'a>, Blocked>>,
    last_sealed_calendar: Cell<Option<Calendar<'a>>>,
}

/// The record that the first Approve will store, and the revision with the followed definitions that it will cover.
pub type NewApproval = (ApprovalRecord, Option<Arc<ReleaseRevision>>);

impl<'a> PlanDraft<'a> {
    /// An empty draft, for [`Self::with_stored`] to fill. `identity` need only name the owner: each attempt adds the
    /// rest.
    pub fn new(
        view: &'a View<'a>,
        state: &'a ReconcileState,
        now: Timestamp,
        calendar: CalendarRef,
        identity: RunIdentity,
        queue_entry: QueueEntry,
    ) -> Self {
        let identity = RunIdentity { hub: view.hub_id().to_owned(), calendar: calendar.name(), ..identity };
        Self {
            view,
            now,
            execution: ExecutionStatus::default(),
            phase: Phase::Pending,
            effects: Effects::default(),
            state,
            releases: Vec::new(),
            inherited_revision: None,
            is_deleting: false,
            has_actions_to_decide: false,
            calendar,
            identity,
            queue_entry,
            advanced_runs: BTreeMap::new(),
            asked_approvals: BTreeMap::new(),
            reserved_by_other_stages: BTreeMap::new(),
            current_calendar: OnceCell::new(),
            last_sealed_calendar: Cell::new(None),
        }
    }

    /// Starts from the owner's stored status.
    pub fn with_stored(self, execution: ExecutionStatus, phase: Phase, releases: Vec<&'a ReleaseEvent>) -> Self {
        let is_active = !phase.is_finished() || execution.has_work_left();
        let are_all_deleted = !releases.is_empty() && releases.iter().all(|release| release.is_deleting());
        let is_deleting = are_all_deleted || is_active && self.view.is_terminating(&self.calendar.namespace);
        Self { execution: upgraded(execution), phase, releases, is_deleting, ..self }
    }

    /// The calendar with the owner's sealed or inherited definition, or else with the current one.
    pub fn calendar(&self) -> Result<Calendar<'a>, Blocked> {
        self.calendar_of(None)
    }

    /// The calendar as it was for `attempt`. An Amend may have moved the owner to another revision since.
    pub fn calendar_of(&self, attempt: Option<&RunRecord>) -> Result<Calendar<'a>, Blocked> {
        let revision = attempt.and_then(|attempt| attempt.revision.as_ref()).or(self.execution.revision.as_ref());
        let Some(revision) = revision.or(self.inherited_revision) else { return self.current_calendar() };
        if let Some(known) = self.last_sealed_calendar.get().filter(|known| known.definition.name == *revision) {
            return Ok(known);
        }
        let sealed = self.view.calendar_at(&self.calendar, Some(revision))?;
        self.last_sealed_calendar.set(Some(sealed));
        Ok(sealed)
    }

    /// The calendar as it is now, whatever the owner is sealed with.
    pub fn current_calendar(&self) -> Result<Calendar<'a>, Blocked> {
        self.current_calendar.get_or_init(|| self.view.calendar(&self.calendar)).clone()
    }

    /// Whether the owner is at one stage at a time, as far as the hub can tell.
    pub fn is_chain(&self) -> bool {
        self.calendar().ok().is_none_or(|calendar| calendar.definition.graph.is_chain())
    }

    /// Whether the owner has finished, and has nothing left to run.
    pub fn is_settled(&self) -> bool {
        self.phase.is_finished() && !self.execution.has_work_left()
    }

    pub fn is_failed_or_cancelled(&self) -> bool {
        matches!(self.phase, Phase::Failed | Phase::Cancelled)
    }

    pub fn identity_for(&self, stage: &str) -> RunIdentity {
        RunIdentity { stage: stage.to_owned(), round: self.execution.round, ..self.identity.clone() }
    }

    /// Sets the attempt number: that of the open attempt at the same work, or else the next.
    pub fn with_next_attempt(&self, identity: RunIdentity) -> RunIdentity {
        RunIdentity { attempt: identity.next_attempt_in(&self.execution), ..identity }
    }

    pub fn run_ref(&self, record: &RunRecord) -> RunRef {
        let key = RunKey::new(&record.cluster, self.calendar.sibling(&record.name));
        RunRef { key, uid: record.uid.clone().unwrap_or_default() }
    }

    /// The run for `spec`, once its worker has it. Another owner's run of the same name does not count.
    pub fn created_run(&self, spec: &RunSpec) -> Option<&'a Arc<Run>> {
        self.view.run(&spec.key).filter(|run| run.identity.has_same_owner(&spec.identity))
    }

    pub fn placement_mut(&mut self, stage: &str) -> Option<&mut Placement> {
        self.execution.placements.iter_mut().find(|placement| placement.stage == stage)
    }

    pub fn requester(&mut self) -> Requester<'a, '_> {
        Requester { state: self.state, effects: &mut self.effects, now: self.now }
    }

    /// See [`Requester::answer`].
    pub fn answer(&mut self, request: &Request) -> Option<&'a Answer> {
        self.requester().answer(request)
    }

    /// See [`Requester::send`].
    pub fn send(&mut self, request: Request) -> Gate {
        self.requester().send(request)
    }
}
