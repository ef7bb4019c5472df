//! The hub process.
//!
//! Start at [`process`], which checks the management cluster with [`preflight`] and takes the Lease. Every replica
//! starts the watches in [`feeds`] and the [`controllers`], but only the leader's watches feed them.

mod context;
mod controllers;
mod error;
mod feeds;
mod first_retirement;
mod history_size;
mod other_servers;
mod preflight;
mod process;
mod watches;

#[cfg(feature = "sandbox")]
pub use self::first_retirement::MARKER as RETIREMENT_MARKER;
pub use process::Hub;
