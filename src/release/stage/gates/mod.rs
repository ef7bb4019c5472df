//! The conditions for starting a stage. [`check`] calls them in order. The worker of a placed run is checked in
//! `placement::rollout`, once it has one, and a rollback checks its few gates in `rollback`.
//!
//! A gate is a `check_…` function. It returns `Ok` if it is open, and what the stage waits for if it is closed. Every
//! gate is checked before a run is created and again before it is started, for every attempt.

pub mod check;
pub mod expandable_params;
pub mod freezes;
pub mod pause;
pub mod providers;
pub mod stray_runs;
pub mod time;
pub mod watches;
pub mod worker;
