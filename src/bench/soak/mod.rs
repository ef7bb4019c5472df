//! `yardmaster bench soak`: two real hubs, many releases of every kind, and faults throughout.
//!
//! Start at [`run()`]. The [`script`] lists the releases, and [`users`] submit them and act on them. Meanwhile an
//! [`editor`] keeps changing a calendar, and [`faults`] break the hubs, the servers and the network, and close a
//! window with [`holidays`].
//!
//! Afterwards [`check`] tests the guarantees against the runs that the workers saw, [`hub_records`] compares the hub's
//! records with those runs, and [`leaks`] looks for resources that the hub has not freed. Last,
//! [`going_back`] returns to releases that have been retired. If the users give up waiting, the error lists the
//! [`stalled_runs`].

mod check;
mod editor;
mod faults;
mod going_back;
mod holidays;
mod hub_records;
mod leaks;
mod observations;
mod replicas;
mod retry;
mod run;
mod script;
mod stalled_runs;
mod users;

pub use self::run::run;
