//! `yardmaster console`, in a browser, with a real provider and the chart's own roles.

mod access;
mod actions;
mod approving;
mod chart;
mod signing_in;
