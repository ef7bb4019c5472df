//! The rules, one topic in each file. Start at [`starts`].
//!
//! A start that is on its way cannot be recalled, and a user can close a gate at any moment. So [`gates`] are checked
//! against what the hub knew when it sent the start, which the code calls `known`.
//!
//! Whatever compare-and-swap protects is checked against what the servers store, which the code calls `truth`:
//! [`starts`], [`turns`], [`records`], [`rollouts`], [`moves`], [`targets`], [`rollbacks`], [`previous`] and
//! [`deletions`]. [`seals`] and [`approvals`] compare each run with what users wrote and were shown.
//!
//! Graphs add [`needs`], [`conditions`], [`gate_coverage`], [`entries`] and [`finally`]. Recovering from a
//! bad release adds [`checks`], [`going_back`], [`pins`] and [`imports`]. [`deployed`] judges `yardmaster status`.

pub mod actions;
pub mod approvals;
pub mod at_rest;
mod capacity;
pub mod checks;
pub mod conditions;
pub mod deletions;
pub mod deployed;
pub mod entries;
pub mod finally;
mod gate_coverage;
mod gates;
pub mod going_back;
mod imports;
pub mod membership;
mod moves;
pub mod needs;
pub mod pins;
pub mod predecessors;
pub mod previous;
pub mod records;
pub mod retirement;
pub mod rollbacks;
pub mod rollouts;
pub mod run_writes;
pub mod seals;
mod starts;
mod targets;
mod true_waits;
pub mod turns;
