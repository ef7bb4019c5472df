//! The controller that keeps buckets working, archives and deletes finished releases, and runs `BackupSchedule`s.
//!
//! Start at [`decide`], which plans one key at a time with [`bucket`], [`schedule`], [`history`], [`retired`] and
//! [`revisions`]. [`observe`] updates the [`stores`] that those read, and [`execute`] performs the operations that they ask for.
//!
//! No task, client or lock is shared with the release controller, so a bucket that hangs delays no release.

mod archived_actions;
mod bucket;
mod decide;
mod delete_revisions;
mod execute;
mod history;
mod in_flight;
mod messages;
mod observe;
mod previous;
mod retired;
mod retired_record;
mod revision_references;
mod revisions;
mod schedule;
mod scheduled_job;
mod state;
mod stores;
#[cfg(test)]
mod tests;

pub use execute::BackupExecutor;
pub use messages::Input;
pub use state::BackupController;
