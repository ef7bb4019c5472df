//! Sending the notifications that releases keep in their statuses.
//!
//! Start at [`controller`], which decides what to send and when to remove it from the status. [`expiry`] says when to
//! give up, [`message`] words a notification from its [`facts`], with [`slack`] for that format, and [`execute`] sends
//! it. They share no task or client with releases, so a sink that hangs delays no release.

mod controller;
mod execute;
mod expiry;
mod facts;
mod message;
mod slack;

pub use controller::{Input, NotifyController};
pub use execute::NotifyExecutor;
