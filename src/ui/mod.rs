//! The pages, which `yardmaster ui` serves to one person and `yardmaster console` to everyone who signs in.
//!
//! Start at [`routes`]. Every request for a page first gets an [`access::Access`], which is the only way to the
//! [`board`]'s cached objects and to the API server. The [`pages`] show what the person may see, and stay current. The
//! [`dialogs`] show what an action would do, and then take it. `assets/board.js` asks for the open page again and
//! again, and [`visit`] answers as soon as it has changed.

mod access;
mod board;
mod components;
mod dialogs;
mod fields;
mod freezes;
mod hub_silence;
mod layout;
mod links;
mod pages;
mod person;
mod problem;
mod retired;
mod routes;
mod security;
mod sign_in;
mod times;
mod visit;

pub use self::access::Login;
pub use self::routes::{Site, serve};
pub use self::sign_in::{ConsoleConfig, SignIn};
#[cfg(feature = "sandbox")]
pub use self::{links::REFRESH_HEADER, person::Person};
