//! Running releases, from the creation of a `ReleaseEvent` to the removal of its last finalizer.
//!
//! The controller caches what its watches see, and calls a planner for each object that a change concerns. The plan
//! says what the object's status should be and which requests to send, and the executor carries that out. Start at
//! [`reconcile::release`], which plans a release's next step.
//!
//! Each folder uses only those above it:
//!
//! | Folder | Holds |
//! |---|---|
//! | [`model`] | The shared types: keys, waits, definitions, worker slots and writes |
//! | [`store`] | The caches, and the view that notes what each plan reads |
//! | [`run_spec`] | What a PipelineRun is made from: its params, its template and its worker |
//! | [`effects`] | The requests that a plan makes, and their answers |
//! | [`execution`] | Changes to a status: recording attempts, retrying, sealing and choosing rollbacks |
//! | [`stage`] | Running one stage: gates, approval, placement, dispatch and rollback |
//! | [`actions`] | Applying or refusing a `ReleaseAction` |
//! | [`reconcile`] | The planners of releases, groups, actions and calendars, and the cleanup of runs |
//! | [`present`] | A release's state in words, for the commands, the board, Events and notifications |
//! | [`controller`] | The controller and its executor |
//! | [`preview`] | `yardmaster plan`, which runs the controller on a virtual clock |
//! | `tests` | Scenarios, and the fault simulator |
//!
//! Three words appear throughout:
//!
//! - A run's **owner** is the release that it belongs to or, for a shared stage, the `ReleaseGroup`.
//! - A **claim** is the write that records a run's worker and UID in its owner's status. The hub creates a run as
//!   `PipelineRunPending`, claims it by compare-and-swap, and only then starts it. So an attempt runs only once.
//! - A **series** is the releases of one calendar and release name. They take turns: one runs at a time, and never
//!   after a newer one has started. If the calendar has environments, that holds in each of them instead.

mod model;

mod store;

mod run_spec;

mod effects;

mod execution;

mod stage;

mod actions;

mod reconcile;

mod present;

mod controller;

pub mod preview;

#[cfg(test)]
mod tests;

#[cfg(feature = "sandbox")]
pub use controller::benchmark::{Timing, time_placements};
pub use controller::execute::ReleaseExecutor;
pub use controller::input::Input;
pub use controller::other_servers::OtherServers;
pub use controller::state_machine::ReleaseController;
pub use effects::request::{ArchiveLookup, ArchivedRelease};
pub use model::calendar_ref::CalendarRef;
pub use model::first_retirement::{Chosen, FirstRetirement};
pub use model::retirement::bound_predecessors;
pub use model::series::{calendar_of, sequence};
pub use model::watches::Watched;
#[cfg(test)]
pub use present::deployed::what_is_deployed;
pub use present::notifications::{StuckPlan, is_unplanned};
pub use present::overview;
pub use present::status_change::events_between;
pub use present::tone::{Cell, Tone};
pub use present::versions;
pub use reconcile::action::status_after_restore;
pub use stage::gates::watches::waits_for_a_watch;
