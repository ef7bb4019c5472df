//! The types that the other folders share.
//!
//! Start at [`wait`], which says why a release cannot go on, and [`definition`], which says what it runs. [`key`] and
//! [`dependency`] name what the controller plans and what wakes it.

pub mod admission_policies;
pub mod calendar_ref;
pub mod completed_runs;
pub mod definition;
pub mod dependency;
pub mod deployments;
pub mod difference;
pub mod first_retirement;
pub mod key;
pub mod missing_namespaces;
pub mod retirement;
pub mod revisions;
pub mod series;
pub mod slots;
pub mod template_watches;
pub mod templates;
pub mod time;
pub mod timetables;
pub mod upgrade;
pub mod validation;
pub mod wait;
pub mod watches;
pub mod worker_params;
pub mod writes;
