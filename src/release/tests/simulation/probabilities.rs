//! How likely each feature and each small fault is. Every history draws its own probabilities from its seed.

use std::time::Duration;

use super::names::{NAMESPACE, PLATFORM_NAMESPACE};
use super::random::Random;

/// How often each feature appears in one history, in percent. Each history leaves some features out altogether, so that
/// the others often meet.
#[derive(Debug, Default)]
pub struct FeatureMix {
    /// Tasks that fail.
    pub failures: u32,
    /// Stages that have a placement policy. At 0, no worker has a limit, a taint or a pause either.
    pub placement: u32,
    /// Pods that find no node at first.
    pub unschedulable_pods: u32,
    /// Runs that Tekton fails while their task goes on, and runs that it cannot cancel.
    pub lingering_tasks: u32,
    /// The hub's `maxConcurrentRequests`, if it is set so low that a few releases make a backlog.
    pub request_limit: Option<usize>,
    /// The hub's `retireAfter`, if it is set so short that releases are retired while users still act on them.
    pub retire_after: Option<Duration>,
    /// Approval gates that have an `approvalPolicy`.
    pub approval_policies: u32,
    /// Users' steps that edit, amend, delete or restore.
    pub edits: u32,
    pub has_secret_templates: bool,
    /// Whether the rollback's template fails without a `_previous`.
    pub needs_previous: bool,
    /// Hours, weekdays, skip days, freezes, offsets and soaks.
    pub time_rules: u32,
    /// Stages that need approval.
    pub approvals: u32,
    /// Stages that have a rollback.
    pub rollbacks: u32,
    /// Releases that are in a group.
    pub groups: u32,
    /// Other release names that a release lists in `runAfter`.
    pub run_after: u32,
    /// How many release names there are.
    pub release_names: usize,
    /// `None` if the calendar is a plain chain of stages.
    pub graph: Option<GraphMix>,
    /// `None` if nobody goes back or imports, and nothing is checked by metrics.
    pub recovery: Option<RecoveryMix>,
}

/// How often checks by metrics, going back and imports appear in one history, in percent.
#[derive(Clone, Copy, Debug)]
pub struct RecoveryMix {
    /// Stages that are checks.
    pub checks: u32,
    /// Changes after which a user also goes back, unpins or imports.
    pub steps: u32,
}

/// How often graphs, conditions, environments and `finally` stages appear in one history, in percent.
#[derive(Clone, Copy, Debug, Default)]
pub struct GraphMix {
    /// Stages that have `needs`.
    pub needs: u32,
    /// Stages that are in an environment.
    pub environments: u32,
    /// Environments that have a window.
    pub windows: u32,
    /// Environments whose order is `Sequential`.
    pub sequential: u32,
    /// Stages that have a `when`.
    pub conditions: u32,
    /// Each of the possible `finally` stages.
    pub finally: u32,
    /// Rollbacks that are a `rollbackRef`.
    pub rollback_refs: u32,
    pub has_inputs: bool,
    /// Whether the calendar is in another namespace than its releases.
    pub is_shared: bool,
}

impl GraphMix {
    /// Whether the calendar stays a chain, and so may have shared stages and `concurrentPolicy: Delete`.
    pub fn is_chain(&self) -> bool {
        self.needs == 0 && self.environments == 0
    }
}

impl FeatureMix {
    pub fn new(random: &mut Random) -> Self {
        let release_names = random.pick(&[1, 2, 2, 3, 3]);
        let placement = random.pick(&[0, 0, 0, 0, 20, 60, 100, 100]);
        Self {
            placement,
            unschedulable_pods: if placement > 0 { random.pick(&[0, 20, 50]) } else { 0 },
            failures: random.pick(&[0, 15, 30, 50]),
            time_rules: random.pick(&[0, 0, 25, 50]),
            approvals: random.pick(&[0, 0, 30, 50]),
            approval_policies: random.pick(&[0, 0, 60]),
            rollbacks: random.pick(&[45, 45, 100]),
            edits: random.pick(&[10, 10, 50]),
            has_secret_templates: random.chance(20),
            needs_previous: random.chance(25),
            groups: random.pick(&[0, 0, 0, 70, 100]),
            run_after: if release_names == 1 { 0 } else { random.pick(&[0, 30, 70]) },
            release_names,
            lingering_tasks: random.pick(&[0, 0, 10, 30]),
            request_limit: random.pick(&[None, None, Some(1), Some(2)]),
            retire_after: random.pick(&[None, Some(1), Some(1), Some(60)]).map(Duration::from_secs),
            graph: None,
            recovery: None,
        }
    }

    pub fn add_graphs(&mut self, random: &mut Random) {
        let graph = GraphMix {
            needs: random.pick(&[0, 50, 90]),
            environments: random.pick(&[0, 60, 80, 100]),
            windows: random.pick(&[0, 0, 60]),
            sequential: random.pick(&[0, 0, 50]),
            conditions: random.pick(&[0, 20, 50]),
            finally: random.pick(&[0, 50, 80]),
            rollback_refs: random.pick(&[0, 50]),
            has_inputs: random.chance(50),
            is_shared: random.chance(20),
        };
        if !graph.is_chain() {
            self.groups = 0;
            // With fewer names, more releases meet in an environment.
            self.release_names = self.release_names.min(random.pick(&[1, 2, 3]));
            self.failures = self.failures.min(random.pick(&[10, 25, 50]));
        }
        self.approval_policies = self.approval_policies.max(random.pick(&[0, 80]));
        self.edits = self.edits.max(random.pick(&[10, 40]));
        self.graph = Some(graph);
    }

    /// Going back needs environments, and releases of one name that have completed there.
    pub fn add_recovery(&mut self, random: &mut Random) {
        if let Some(graph) = self.graph.as_mut().filter(|graph| graph.environments == 0 && random.chance(60)) {
            graph.environments = 80;
        }
        self.groups = 0;
        self.release_names = self.release_names.min(random.pick(&[1, 1, 2]));
        self.failures = self.failures.min(random.pick(&[10, 25]));
        self.recovery = Some(RecoveryMix { checks: random.pick(&[0, 25, 40]), steps: random.pick(&[30, 60]) });
    }

    pub fn calendar_namespace(&self) -> &'static str {
        if self.graph.is_some_and(|graph| graph.is_shared) { PLATFORM_NAMESPACE } else { NAMESPACE }
    }
}

/// How often messages and runs meet small faults, in percent. The default has none.
#[derive(Debug, Default)]
pub struct FaultRates {
    /// Requests that are lost, late, repeated or refused.
    pub request_faults: u32,
    /// Requests, replies and watch events that take up to three seconds.
    pub slow_messages: u32,
    /// Ended runs that the pruner deletes.
    pub pruning: u32,
    /// The workers take seconds for each write.
    pub has_slow_workers: bool,
}

impl FaultRates {
    pub fn new(random: &mut Random) -> Self {
        Self {
            request_faults: random.pick(&[0, 5, 15, 40]),
            slow_messages: random.pick(&[0, 3, 20]),
            pruning: random.pick(&[0, 30, 100]),
            has_slow_workers: random.chance(20),
        }
    }
}
