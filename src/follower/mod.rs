//! Followers: the objects that a run needs, copied to its worker for as long as it needs them.
//!
//! Start at [`copy_to_worker`], which runs before each PipelineRun is created. It finds the run's [`references`], asks
//! the [`name_cache`] whether any may be labelled, records the worker's namespace in [`locations`], and writes each
//! [`copy`]. Later, the [`controller`] decides when to sweep a location, and [`execute`] removes its unneeded copies.
//!
//! An approval stores the [`definitions`] that it covers, and its runs use [`approved`] copies of them.
//!
//! A copy lists the attempts that need it, and every write to it is a compare-and-swap. An attempt is taken off that
//! list only on a fact that cannot be undone, such as the end of its run. So even two leaders at once never remove a
//! copy that a run needs, and no clock is involved.

mod approved;
mod controller;
mod copy;
mod copy_to_worker;
mod definitions;
mod error;
mod execute;
mod kind;
mod locations;
mod manager;
mod name_cache;
mod references;

pub use controller::{FollowerController, Input};
pub use copy_to_worker::{ApprovedDefinitions, CopyBlocked};
pub use definitions::{Definitions, DefinitionsUnknown, WatchedDefinition, definitions_in};
pub use execute::FollowerExecutor;
pub use locations::{LOCATIONS_CONFIG_MAP, WorkerNamespace};
pub use manager::FollowerManager;
