//! Deployment frequency, lead time, change failure rate and time to restore. Nothing here does I/O or reads a clock.
//!
//! Start at [`History`], which takes releases and gives the figures that `docs/report.md` defines. [`outcome`] reduces
//! a release to what it did in each environment, and [`changes`] judges those of one name and environment together. The
//! hub's metrics come from a [`Tracker`], which applies the same rules as each release goes on.

mod changes;
mod commit_time;
mod figures;
mod outcome;
#[cfg(test)]
mod tests;
mod tracker;

pub use figures::{Figures, History, Reduced, Report, Trend};
pub use outcome::{Target, targets_of};
pub use tracker::{Increment, Tracker};
