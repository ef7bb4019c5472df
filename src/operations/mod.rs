//! What a person does to releases, and what they are shown before they do it. The commands and the pages both call
//! this.
//!
//! Start at [`client`], which every operation goes through, and at [`submit`], which sends an action to the hub.
//! Nothing here asks, or prints more than a warning: it returns a [`summary`], and the caller lays that out as text or
//! as a page.

pub mod amend;
pub mod approval;
pub mod client;
pub mod compare;
pub mod create;
pub mod error;
pub mod go_back;
pub mod halt;
pub mod lookup;
pub mod observed;
pub mod params;
pub mod pause;
pub mod preflight;
pub mod run_log;
pub mod submit;
pub mod summary;
pub mod templates;
pub mod unpin;
