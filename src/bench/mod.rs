//! `yardmaster bench`: the hub as a process of its own on real API servers, measured from outside.
//!
//! Start at `run` in [`releases`], [`fleet`], [`history`], [`growth`], [`console`], [`tunnel`] or [`soak`]. Each starts a
//! [`testbed::Testbed`], runs a [`hub::HubProcess`] on it and returns a [`Table`]. `docs/performance.md` describes
//! their methods.

mod agents;
pub mod console;
mod error;
mod figures;
mod finished_releases;
mod first_run;
pub mod fleet;
mod floor;
pub mod growth;
pub mod history;
mod hub;
mod milestones;
mod peer;
mod process;
pub mod releases;
mod setup;
pub mod soak;
mod testbed;
pub mod tunnel;
mod wait;
mod workload;

pub use self::figures::{Table, percentile};
pub use self::peer::Peer;
pub use self::setup::Setup;
