//! How many histories reach each feature and fault. A check that is never reached proves nothing.

use std::collections::BTreeMap;
use std::fmt;

/// What a long run must reach. The simulator and the checker record each as they meet it in a history.
const REQUIRED: [&str; 23] = [
    "Crash SecondLeader StaleCache Relist WorkerOutage HubOutage RunDeleted RunErased Pruning StragglingTask \
     SlowWorker Backlog FailingWatch TaskOutlivesFailure CouldntCancel LostRequest LostReply LateRequest \
     RepeatedRequest ServerError StrayNotFound InvalidRun",
    "start:hours start:weekdays start:skipDays start:freezes start:timeOffset start:soakBefore start:approved \
     start:expedited start:retry start:rollback start:earlierRollback start:shared start:daily start:afterOlder \
     start:runAfter start:lockstep start:optional",
    "phase:Completed phase:Failed phase:Cancelled phase:Superseded record:Replaced record:RunDeleted \
     record:RunRefused",
    "applied:Approve applied:Cancel applied:Retry applied:Skip applied:Rollback applied:Expedite refused:Approve \
     refused:Cancel refused:Retry refused:Skip refused:Rollback refused:Expedite",
    "wait:Paused wait:CalendarPaused wait:Approval wait:NotDue wait:Soaking wait:CalendarClosed wait:Frozen \
     wait:Turn wait:Predecessor wait:PredecessorNotFound wait:PredecessorFailed wait:Cycle wait:ClusterNotFound",
    "claim:Single claim:Duplicate claim:Divide claim:shared claim:maxParallel claim:waveLabel claim:priority \
     claim:soak claim:afterFailure claim:retriedByName start:lastSlot record:tolerated record:skippedByName \
     owed:several",
    "move:noNode move:NoExecute record:Unschedulable record:FailedOver wait:Unschedulable wait:PolicyNotFound",
    "edit:params edit:paramsRefused edit:addStage edit:removeStage edit:renameStage edit:reorderStages \
     edit:redefineStage edit:addGate edit:removeGate edit:calendarParams edit:openingTimes edit:templates",
    "seal:secret start:calendarChanged rollback:calendarChanged applied:Amend refused:Amend amend:unsealed \
     amend:sealed amend:latestCalendar start:amended wait:InvalidParams refusalDropped",
    "start:covered start:approvedByTwo start:approvedAfterAmend applied:Reject refused:Reject record:Rejected \
     record:ApprovalTimedOut wait:NoAuthor",
    "previous:nothing previous:own previous:deleted previous:unfinished previous:elsewhere record:NothingToRestore",
    "deleted:afterRun retired",
    "recreated wait:Held start:recreated",
    "start:parallel start:join start:secondRoot start:forwardNeed start:siblingResult start:twoGates \
     failure:besideARun record:skippedByStage",
    "when:true when:falseParam when:falseResult when:finally when:evaluatedAgain wait:ConditionError",
    "entry:first entry:again entry:approved entry:runAfter entry:sequential entry:pastAnOlder entry:wholeTurn \
     superseded:byEntry start:besideAnotherRelease start:addedEnvironment wait:WindowClosed",
    "rollback:inOrder previous:rollbackRef",
    "finally:Completed finally:Failed finally:RolledBack finally:Cancelled finally:Deleted finally:again \
     finally:retry finally:environment finally:beforeARetry finally:pausedOrClosed record:NotInEnvironment",
    "edit:needs edit:finally edit:addEnvironment edit:removeEnvironments edit:renameEnvironment edit:moveStage \
     edit:redefineEnvironment edit:environmentGate edit:order",
    "deployed:completed deployed:restored deployed:uncertain deployed:imported deployed:wentBack deployed:recordAlone",
    "applied:GoBack refused:GoBack applied:Unpin refused:Unpin goBack:trusted goBack:gated goBack:archived \
     goBack:refusedRelease goBack:sameRun pin:replaced pin:removed wait:Pinned import:completed import:refused",
    "goBack:Cancel goBack:toAGoBack goBack:toAnImport goBack:displacesInside goBack:displacesGoBack entry:afterUnpin",
    "record:Verified record:CheckFailed record:Inconclusive",
];

/// What only a long run must reach, since few histories do.
const RARE: &str = "\
    record:Abandoned start:afterGivenUp move:outage move:evicted wait:ClusterPaused start:addedGate \
    start:approvedAfterRollback previous:shared deleted:afterRollback start:approvedAtASibling entry:approvedByTwo \
    start:afterWindowClosed finally:Superseded edit:window start:afterFailureElsewhere entry:expedited \
    rollback:newerIsElsewhere rollback:leftToANewer check:withinLimit check:wavePassed check:waveFailed \
    rollback:failedCheck goBack:pausedOrClosed goBack:Retry goBack:Rollback pin:removedAfterDeletion \
    entry:olderAfterUnpin wait:EnvironmentMoved previous:wentBack previous:imported retired:Applied retired:Refused";

#[derive(Default)]
pub struct Coverage(BTreeMap<String, u64>);

impl Coverage {
    /// A feature counts once in a history, however often it is recorded.
    pub fn record(&mut self, feature: impl Into<String>) {
        self.0.insert(feature.into(), 1);
    }

    pub fn record_if(&mut self, holds: bool, feature: &str) {
        if holds {
            self.record(feature);
        }
    }

    pub fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(feature, count)| *self.0.entry(feature).or_default() += count);
    }

    pub fn missing_rare(&self) -> Vec<&'static str> {
        RARE.split_whitespace().filter(|feature| !self.0.contains_key(*feature)).collect()
    }

    pub fn missing(&self) -> Vec<&'static str> {
        REQUIRED.into_iter().flat_map(str::split_whitespace).filter(|feature| !self.0.contains_key(*feature)).collect()
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(feature, count)| writeln!(f, "{count:>8} {feature}"))
    }
}
