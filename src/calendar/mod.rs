//! When a calendar is open, where an offset leads, and which freezes apply.
//!
//! Start at [`Timetable`]. Nothing here reads a clock.

mod freeze;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod holidays;
mod offset;
mod opening;
mod timetable;
mod weekly_hours;

#[cfg(test)]
mod tests;

pub use freeze::{StageLabels, freeze_applies, freeze_selects};
pub use holidays::Holidays;
pub use offset::Offset;
pub use opening::first_common_opening;
pub use timetable::{ClosedReason, Timetable, parse_time_zone};
