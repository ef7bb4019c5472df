//! The release controller, which calls the planners, and its executor, which does what they ask for.
//!
//! Start at [`state_machine`]. It applies each [`input`] to the stores, and wakes the objects that the change concerns.
//! [`decide`] turns an object's plan into [`job`]s, within the limits of [`pacing`] and [`throttle`]. [`execute`] runs
//! the jobs, with the HTTP requests in [`send`].

pub mod acknowledge;
#[cfg(feature = "sandbox")]
pub mod benchmark;
pub mod children;
pub mod decide;
pub mod execute;
pub mod input;
pub mod job;
pub mod other_servers;
pub mod pacing;
pub mod send;
pub mod state_machine;
pub mod throttle;
