//! What users do during a history.
//!
//! Start at [`steps`], which lists every step and picks one.

pub mod actions;
mod edits;
pub mod going_back;
mod graph_edits;
mod obstacles;
mod placement;
pub mod releases;
pub mod setup;
pub mod steps;
