//! Cron expressions, and the `ReleaseSchedule`s that create releases by them.
//!
//! Start at [`plan`]. A *slot* is one time at which a schedule fires. [`cron`] computes the slots, and [`cron_slots`]
//! records which have fired or been missed. `BackupSchedule`s use those two modules too.

mod controller;
mod cron;
pub mod cron_slots;
mod execute;
mod plan;
#[cfg(test)]
mod tests;

pub use controller::{Input, ScheduleController};
pub use cron::Cron;
pub use execute::ScheduleExecutor;
pub use plan::{cron_of, held_message, release_for_slot};
