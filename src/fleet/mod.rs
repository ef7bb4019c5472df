//! Registering workers, and staying connected to them.
//!
//! Start at [`controller`]. [`registration`] turns labelled Secrets, and those from [`discovery`], into
//! `WorkerCluster`s, and [`access`] reads the [`credentials`] or the tunnel that each Secret gives. Each worker then
//! gets one [`connection`].
//!
//! Other controllers receive a connection's [`ClusterEvent`]s and keep them in a [`WorkerStore`]. Their executors send
//! requests through [`ClusterClients`].

mod access;
mod capacity;
mod clients;
mod connection;
mod connection_state;
mod controller;
mod credentials;
mod discovery;
mod discovery_watch;
mod duplicates;
mod execute;
mod health;
mod http_stack;
mod identity;
mod input;
mod namespace_watch;
mod probe;
mod registration;
mod renewable_token;
mod run_counts;
mod secrets;
mod status;
mod store;
mod survey;

pub use clients::{ClientSet, ClusterClients};
pub use connection::Connector;
pub use controller::FleetController;
#[cfg(any(test, feature = "fuzz"))]
pub use credentials::fuzz;
pub use discovery_watch::watch_discovered_secrets;
pub use execute::FleetExecutor;
pub use health::Health;
#[cfg(test)]
pub use health::{Outage, OutageReason};
pub use input::Input;
pub use namespace_watch::{Denial, remove_finalizers_command};
pub use store::{ClusterChange, ClusterEvent, RunKey, WorkerStore};
