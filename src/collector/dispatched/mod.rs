//! The reports of the runs that releases and groups have claimed. Each lives as long as its owner.
//!
//! Start at [`store`], which tracks the claims. [`claim`] says what one claim's report should be, and
//! [`created_run`] how the run itself goes on record.

mod claim;
pub mod created_run;
mod store;

pub use claim::report_key;
pub use store::DispatchedRuns;
