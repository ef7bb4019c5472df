//! Turning PipelineRuns into `PipelineRunReport`s.
//!
//! Start at [`controller`]. [`dispatched`] says what the reports of the hub's own runs should be, and [`sources`] does
//! so for the runs that `ReportSource`s select. The controller compares that with what is stored whenever either side
//! changes, and again in a periodic [`pass`]. Its writes wait in [`write_queues`]. No release waits for the collector.

mod controller;
mod dispatched;
mod execute;
mod pass;
mod report;
mod send;
mod sources;
mod write;
mod write_queues;

pub use controller::{CollectorController, Input};
pub use dispatched::report_key;
pub use execute::CollectorExecutor;
