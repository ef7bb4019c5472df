//! What the tests are built from. Start at [`TestEnv`].
//!
//! Most tests need only `use crate::support::*`. Each public module serves the tests of one feature.

pub mod agents;
pub mod backup_jobs;
pub mod board;
pub mod browser;
pub mod bucket;
pub mod cli;
pub mod cloud;
mod clusters;
pub mod console;
pub mod credentials;
pub mod deploy;
pub mod golden;
mod hub;
mod json;
pub mod kueue;
pub mod nginx;
pub mod node;
mod objects;
pub mod openshift;
mod placement;
pub mod process;
pub mod prometheus;
pub mod provider;
pub mod rbac;
pub mod sink;
pub mod tekton_workers;
mod test_env;
pub mod tls;
pub mod user;
pub mod versions;
mod wait;

pub use clusters::{shared_clusters, with_cleanup};
pub use hub::{Hub, http_get, yardmaster};
pub use json::{
    assert_contains, attempts, condition, finalizers, items, params, records, run_params, text, waiting_message,
};
pub use objects::{Objects, client_with_token, token_for, user_name};
pub use test_env::{FOREVER, TestEnv, Worker, stage_template};
pub use wait::{until, with_timeout};
