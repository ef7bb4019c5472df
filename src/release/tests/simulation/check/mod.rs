//! Checks a history against the documented rules. It shares no code with the planner or the calendar.
//!
//! Start at [`writes`], which gives each write to the [`rules`] that apply to it. Once the faults have stopped,
//! [`rules::at_rest`] checks every wait. The rules read objects through [`query`], and remember [`facts`].

mod approval_log;
mod ending_log;
pub mod facts;
mod going_back_log;
mod hub_update;
pub mod query;
pub mod result;
pub mod rules;
mod start;
pub mod writes;
