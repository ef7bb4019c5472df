//! A release as people ask about it: whether it needs attention, how far it has got, and what to do next.
//!
//! Start at [`state`], for the release as a whole. Everything here reads only the release, its calendar and its
//! [`DeploymentHistory`], so the commands and the board say the same.

mod advice;
mod approvals;
mod attempts;
mod changes;
mod checks;
mod definition;
mod deployment_history;
mod elapsed;
mod environments;
#[cfg(test)]
pub mod examples;
mod failures;
mod layout;
mod origin;
mod possible;
mod stages;
mod state;
mod times;

pub use self::advice::{describe_calendar_change, next_command, next_commands, without_amend_advice};
pub use self::approvals::{ApprovalOffer, approval_offers, approve_stage_flag, gate_of_digest, why_may_not_approve};
pub use self::attempts::{attempt_duration, attempt_status, attempt_title, why_no_run};
pub use self::changes::{approved_stage, changed_lines, creator, gate_title, other_authors};
pub use self::checks::{check_values, new_samples, round_progress};
pub use self::definition::{
    VisibleDefinition, calendar_change, calendar_status_is_current, inherited_params, latest_revision,
};
pub use self::deployment_history::DeploymentHistory;
pub use self::elapsed::format_elapsed;
pub use self::environments::{EnvironmentView, Standing, environments};
pub use self::failures::{failed_finally_stages, failed_stages};
pub use self::layout::{Block, Steps, steps};
pub use self::origin::origin_facts;
pub use self::possible::{can_be_retried, can_be_rolled_back, runs_to_undo};
pub use self::stages::{
    StageView, current_stages, is_plain_chain, is_shared, next_run_clusters, skippable_stages, stages,
};
pub use self::state::{Urgency, rollback_reason, state_name, status_is_current, summary, waits_for_an_edit};
pub use self::times::{changed_time, end_of_wait, goes_on_at};
