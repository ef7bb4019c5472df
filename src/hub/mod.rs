//! The hub process.
//!
//! Start at [`process`], which checks the management cluster with [`preflight`] and takes the Lease. The leader then
//! starts the watches in [`feeds`] and the [`controllers`] that they feed.

mod context;
mod controllers;
mod error;
mod feeds;
mod other_servers;
mod preflight;
mod process;
mod watches;

pub use process::Hub;
