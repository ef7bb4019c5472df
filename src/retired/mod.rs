//! Retired releases: those that have finished for good, and that no other release needs.
//!
//! They stay in the management cluster, but with a label that leaves them, their reports and their actions out of the
//! hub's caches. So what the hub lists and keeps does not grow with history. Of each it has only an [`Outline`], from a
//! watch that no stage waits for. `release::model::retirement` says which releases are retired.

mod label;
mod outline;
mod patch;

pub use label::{belonging_to, current, label_for, retired};
pub use outline::{FinishOrder, Outline};
pub use patch::Patch;
