//! What the hub would do with some objects: the real controller, on a virtual clock, with servers that answer at once
//! and runs that succeed.
//!
//! Start at [`forecast`], which turns a [`Scenario`] into a [`Forecast`].

pub(super) mod fake_servers;
mod hub;
mod outcome;
mod scenario;

pub use hub::forecast;
pub use outcome::{Forecast, UnrenderedQuery};
pub use scenario::Scenario;
