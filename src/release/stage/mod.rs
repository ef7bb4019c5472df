//! Running one stage for its [`owner`], which is a release or a group.
//!
//! Start at [`advance`]. It checks the [`approval`] and the other [`gates`], asks [`placement`] for workers, and has
//! [`dispatch`] start the runs. [`observe`] then keeps their records up to date, and [`rollback`] undoes them.
//! [`condition`] skips a stage, [`verify`] checks one by its metrics, and [`finally`] runs those that follow a
//! release's end. While a stage waits for a time, [`look_ahead`] says when it goes on, or what a person must do first.

pub mod adopt;
pub mod advance;
pub mod approval;
pub mod capacity;
pub mod condition;
pub mod dispatch;
pub mod finally;
pub mod followers;
pub mod gates;
pub mod look_ahead;
pub mod next_run;
pub mod next_workers;
pub mod observe;
pub mod outcome;
pub mod owner;
pub mod placement;
pub mod rollback;
pub mod runner;
pub mod stuck_tasks;
pub mod trial_render;
pub mod unrecorded_runs;
pub mod verify;
