//! The [`events`] and [`metrics`] that follow from a change in the stored status of a release or group.
//!
//! They follow from what was stored, not from what the hub tried to store, so a lost reply loses
//! none and a retry repeats none.

mod events;
mod metrics;
mod records;

pub use self::events::{events_between, later_version_event};
pub use self::metrics::{count_deliveries, count_ended_attempts, update_release_gauges};
