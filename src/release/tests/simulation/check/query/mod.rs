//! Questions that the rules ask of objects. Nothing here fails a history.
//!
//! Start at [`progress`], which reads a status.

pub mod checks;
pub mod conditions;
pub mod definitions;
pub mod environments;
pub mod failures;
pub mod going_back;
pub mod graph;
pub mod groups;
pub mod policies;
pub mod progress;
pub mod run_after;
pub mod runs;
pub mod series;
pub mod time;
pub mod waits;
