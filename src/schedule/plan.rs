//! Plans a `ReleaseSchedule`: its status, and the release to create. Nothing here does I/O.
//!
//! The hub first records a slot as fired, with `status.creating` set. It creates the release only once that is stored,
//! and clears `creating` when it sees the release. So a release that is later deleted is never created again.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::cron::Cron;
use super::cron_slots;
use crate::api::{
    ClampedTime, ConcurrencyPolicy, ReleaseEvent, ReleaseEventSpec, ReleaseSchedule, ReleaseScheduleStatus,
    ScheduledSpec, labels,
};
use crate::runtime::client::ApiError;
use crate::runtime::conditions::{ConditionStatus, Conditions, READY, STALLED};
use crate::runtime::object::{Key, Object};

pub struct PlanInput<'a> {
    pub schedule: &'a ReleaseSchedule,
    /// The schedule's releases that have something left to run.
    pub unsettled: Vec<&'a Arc<ReleaseEvent>>,
    /// Whether there is a release called `status.lastRelease`.
    pub has_last_release: bool,
    /// Why the last try to create that release failed.
    pub create_error: Option<&'a ApiError>,
    pub now: Timestamp,
}

pub struct Plan {
    pub status: ReleaseScheduleStatus,
    /// The release to create, once the status is stored.
    pub firing: Option<Firing>,
    pub wake_at: Option<Timestamp>,
}

#[derive(Debug)]
pub struct Firing {
    pub release: ReleaseEvent,
    /// The earlier releases to cancel first, under `concurrencyPolicy: Replace`.
    pub replaced: Vec<Arc<ReleaseEvent>>,
}

/// Status, reason and message.
struct ReadyCondition(ConditionStatus, &'static str, String);

pub fn plan(input: &PlanInput) -> Plan {
    let PlanInput { schedule, now, .. } = *input;
    let generation = schedule.metadata.generation;
    let status =
        ReleaseScheduleStatus { observed_generation: generation, ..schedule.status.clone().unwrap_or_default() };
    let mut plan = Plan { status, firing: None, wake_at: None };
    let cron = cron_of(schedule);
    let ReadyCondition(ready, reason, message) = match &cron {
        Ok(cron) => plan.advance(input, cron),
        Err(problem) => {
            // Record an empty expression, so that the fix counts as an edit and fires no slot from the past.
            (plan.status.slots.effective_schedule, plan.status.slots.next_schedule_time) = (Some(String::new()), None);
            ReadyCondition(ConditionStatus::False, "InvalidSchedule", problem.clone())
        }
    };
    let mut conditions = Conditions { list: &mut plan.status.conditions, generation, now };
    conditions.set(READY, ready, reason, &message);
    conditions.set_while(cron.is_err(), STALLED, reason, &message);
    plan
}

/// The message for the `Held` reason, if the object has the held label from a restore.
pub fn held_message(metadata: &ObjectMeta) -> Option<String> {
    metadata.labels.as_ref()?.get(labels::HELD)?;
    Some(format!("it was restored from a snapshot: remove the label {} to go on", labels::HELD))
}

impl Plan {
    fn advance(&mut self, input: &PlanInput, cron: &Cron) -> ReadyCondition {
        let PlanInput { schedule, now, .. } = *input;
        cron_slots::sync_with_cron(
            &mut self.status.slots,
            cron,
            schedule.creation_timestamp().map_or(now, |time| time.0),
            now,
        );
        self.status.creating &= !input.has_last_release;
        if let Some(message) = held_message(&schedule.metadata) {
            return ReadyCondition(ConditionStatus::False, "Held", message);
        } else if schedule.spec.suspend {
            return ReadyCondition(
                ConditionStatus::True,
                "Suspended",
                "no slot fires until spec.suspend is false".to_owned(),
            );
        }
        let due = cron_slots::catch_up(&mut self.status.slots, cron, now);
        self.wake_at = cron.after(now);
        let blocked = match due {
            Some(slot) => self.fire_slot(input, cron, slot),
            None => self.create_release(input),
        };
        blocked.unwrap_or_else(|| {
            let next = cron_slots::next(&self.status.slots).map_or("never".to_owned(), |next| cron.format_local(next));
            ReadyCondition(ConditionStatus::True, "Scheduled", format!("the next slot is {next}"))
        })
    }

    /// Records a due slot as fired or missed. Returns a condition if the slot has to wait.
    fn fire_slot(&mut self, input: &PlanInput, cron: &Cron, slot: Timestamp) -> Option<ReadyCondition> {
        let PlanInput { schedule, now, .. } = *input;
        self.give_up_creating(now);
        if self.is_past_its_deadline(input, slot) {
            cron_slots::mark_missed(&mut self.status.slots, cron, slot, now);
            return None;
        }
        if let Some(earlier) = input.unsettled.first()
            && schedule.spec.concurrency_policy == ConcurrencyPolicy::Forbid
        {
            let (slot, earlier) = (cron.format_local(slot), earlier.name_any());
            let message = format!("the slot of {slot} waits for release {earlier}, as concurrencyPolicy is Forbid");
            return Some(ReadyCondition(ConditionStatus::True, "Waiting", message));
        }
        cron_slots::mark_fired(&mut self.status.slots, cron, slot);
        self.status.last_release = Some(format!("{}-{}", schedule.name_any(), slot.strftime("%Y%m%d-%H%M")));
        self.status.creating = true;
        None
    }

    /// Asks for the release of the last slot, while `creating` is set. Returns a condition if the last try failed.
    fn create_release(&mut self, input: &PlanInput) -> Option<ReadyCondition> {
        let slot = self.status.slots.last_schedule_time.as_ref().filter(|_| self.status.creating)?.0;
        if self.is_past_its_deadline(input, slot) {
            self.give_up_creating(input.now);
            return None;
        }
        let (schedule, name) = (input.schedule, self.status.last_release.as_ref()?);
        // A rollback that is under way is left to finish.
        let is_replaced = |earlier: &&&Arc<ReleaseEvent>| {
            schedule.spec.concurrency_policy == ConcurrencyPolicy::Replace
                && !earlier.phase().is_finished()
                && !earlier.execution().is_from_a_later_version()
        };
        let replaced = input.unsettled.iter().filter(is_replaced).map(|earlier| Arc::clone(earlier)).collect();
        self.firing = Some(Firing { release: release_for_slot(schedule, name, slot), replaced });
        let message = format!("cannot create release {name}; trying again: {}", input.create_error?);
        Some(ReadyCondition(ConditionStatus::False, "CreateFailed", message))
    }

    fn give_up_creating(&mut self, now: Timestamp) {
        let was_creating = std::mem::take(&mut self.status.creating);
        cron_slots::count_missed(&mut self.status.slots, was_creating.into(), now);
    }

    /// Also sets a wake-up for the deadline, if that is still to come.
    fn is_past_its_deadline(&mut self, input: &PlanInput, slot: Timestamp) -> bool {
        let seconds = input.schedule.spec.starting_deadline_seconds;
        let end = seconds.and_then(|seconds| slot.as_second().checked_add(seconds)?.checked_add(1));
        let Some(end) = end.and_then(|end| Timestamp::from_second(end).ok()) else { return false };
        self.wake_at = self.wake_at.into_iter().chain((end > input.now).then_some(end)).min();
        end <= input.now
    }
}

pub fn cron_of(schedule: &ReleaseSchedule) -> Result<Cron, String> {
    let seed = [schedule.metadata.namespace.as_deref().unwrap_or_default(), &schedule.name_any(), "release"];
    Cron::new(&schedule.spec.schedule, schedule.spec.time_zone.as_ref(), seed)
}

/// Builds a slot's release, apart from `requestedBy`, which the caller sets. The release has no owner reference,
/// because deleting the schedule must not delete releases that were never archived.
pub fn release_for_slot(schedule: &ReleaseSchedule, name: &str, slot: Timestamp) -> ReleaseEvent {
    let template = schedule.spec.event_template.clone();
    let ScheduledSpec { calendar, params, group, run_after, note, paused } = template.spec;
    let (release_name, time) = (Some(schedule.name_any()), Some(ClampedTime(slot)));
    let (requested_by, authors) = (None, schedule.spec.authors.clone());
    let spec = ReleaseEventSpec {
        calendar,
        release_name,
        params,
        time,
        group,
        run_after,
        requested_by,
        via: None,
        go_back: None,
        imported: None,
        authors,
        note,
        paused,
    };
    let (mut release, metadata) = (ReleaseEvent::new(name, spec), template.metadata.unwrap_or_default());
    release.metadata.namespace = schedule.namespace();
    // With the sealed annotation, the release would pass for one that was restored.
    release.annotations_mut().extend(metadata.annotations.into_iter().filter(|(key, _)| key != labels::SEALED));
    let own_labels = metadata.labels.into_iter().filter(|(key, _)| key != labels::RETIRED);
    release.labels_mut().extend(own_labels.chain([(labels::SCHEDULE.to_owned(), schedule.name_any())]));
    release
}

pub fn schedule_of(release: &ReleaseEvent) -> Option<Key> {
    Some(release.key().sibling(release.schedule()?))
}
