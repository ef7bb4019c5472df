//! One planner for each kind of object. Start at [`release`]. The others are for a [`group`], an [`action`], a
//! [`calendar`], and the [`cleanup`] of a run.

pub mod action;
pub mod awaited_logs;
pub mod calendar;
pub mod cleanup;
mod finish;
mod going_back;
pub mod group;
pub mod release;
mod runners;
