//! The building blocks that every controller shares.
//!
//! Start at [`controller`]. A controller is a synchronous state machine: it is fed the [`watch::Change`]s of some
//! objects, keeps them in [`cache::Cache`]s, takes the next key to reconcile from a [`work_queue::WorkQueue`], and
//! returns jobs, which its executor carries out through a [`client::Client`].
//!
//! The process around the controllers uses [`config`], [`lease`], [`http`], [`metrics`] and [`supervisor`].

pub mod backoff;
pub mod burst;
pub mod cache;
pub mod client;
pub mod conditions;
pub mod config;
pub mod controller;
pub mod endpoint;
pub mod events;
pub mod failing_watches;
pub mod feed;
pub mod http;
pub mod hub_id;
pub mod index;
pub mod keyed_queue;
pub mod keyed_semaphore;
pub mod later_version;
pub mod lease;
pub mod live_check;
pub mod logging;
pub mod metrics;
pub mod object;
pub mod object_watch;
pub mod open_files;
pub mod pages;
pub mod secrets;
pub mod shutdown;
pub mod standby;
pub mod supervisor;
pub mod text;
pub mod tls;
pub mod watch;
pub mod watch_health;
pub mod work_queue;
