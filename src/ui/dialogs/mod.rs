//! The dialogs: each shows what an action would do, and takes it only if that still holds. Start at [`on_release`].
//!
//! A dialog's `show` and `submit` have the same address. If `submit` does nothing, it shows the dialog again, with the
//! cause and with what the person had typed.

mod amend;
mod approve;
mod consequences;
mod frame;
pub mod go_back;
pub mod halt;
pub mod log;
pub mod new_release;
mod on_release;
mod param_fields;
pub mod unpin;

pub use self::on_release::{show, submit};
