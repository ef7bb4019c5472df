//! A stand-in for Tekton on a worker: it moves runs through Tekton's statuses, but runs no steps.
//!
//! Start at [`plan`], which decides what Tekton would do next, given the [`script`] in a run's annotations.
//! [`controller`] queues the runs to look at, and [`execute`] makes the changes.

mod child;
mod controller;
mod definitions;
mod execute;
mod history;
mod objects;
mod pipeline;
mod plan;
mod resolver;
mod script;
mod status;
mod task_status;
#[cfg(test)]
mod tests;

pub use self::controller::run;
pub use self::definitions::definitions;
pub use self::history::{RunStart, SimulatorHistory};
pub use self::objects::is_finished;
