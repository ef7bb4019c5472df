//! Yardmaster is a hub for a fleet of Tekton clusters: it runs multi-stage releases on them, pulls
//! every run's status back, and exposes per-cluster metrics.
//!
//! The product is the `yardmaster` program and its custom resources; this library is its inside,
//! and offers only [`main`]. Each module below uses only those before it.

mod api;

mod runtime;

mod calendar;
mod retired;
mod tekton;
mod template;

mod checks;
mod cloud;
mod condition;
mod delivery;
mod tunnel;

mod fleet;

mod collector;
mod follower;
mod placement;

mod release;

mod logs;
mod notify;
mod schedule;

mod backup;

mod hub;

/// Public for the integration tests only. It may change in any version.
#[cfg(feature = "sandbox")]
#[doc(hidden)]
pub mod sandbox;

/// Public for the fuzzer only. It may change in any version.
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;

mod operations;

mod ui;

#[cfg(feature = "sandbox")]
mod bench;

mod cli;

pub use cli::main;
