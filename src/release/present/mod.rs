//! A release's state in words, for the commands, the board, Events and notifications.
//!
//! Start at [`overview`], which describes a release as it is. [`status_change`] and [`notifications`] say what follows
//! from a change to its status. [`versions`] says which version is where.

pub mod deployed;
pub mod notifications;
pub mod overview;
pub mod status_change;
pub mod tone;
pub mod versions;
