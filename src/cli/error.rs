//! How a command ends when it does not succeed: its last message, and its exit code.

use crate::operations::error::NotDone;
pub use crate::operations::error::{Error, refused};

/// An ending with an exit code of its own, so that scripts can tell it from others.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct ExitError(pub ExitStatus, pub String);

#[derive(Clone, Copy, Debug)]
pub enum ExitStatus {
    Failed,
    /// The release completed, and a rollback then undid it. Nothing went wrong, but it is no longer deployed.
    RolledBack,
    Cancelled,
    Superseded,
    TimedOut,
    Refused,
    NeedsAnEdit,
}

/// The codes that `docs/commands.md` promises. For wrong usage, clap exits with 2.
pub fn exit_code(error: &Error) -> u8 {
    match exit_status(error) {
        None => 1,
        Some(ExitStatus::Failed | ExitStatus::RolledBack) => 3,
        Some(ExitStatus::Cancelled) => 4,
        Some(ExitStatus::Superseded) => 5,
        Some(ExitStatus::TimedOut) => 6,
        Some(ExitStatus::Refused) => 7,
        Some(ExitStatus::NeedsAnEdit) => 8,
    }
}

/// The last thing that the command prints.
pub fn closing_message(error: &Error) -> String {
    match exit_status(error) {
        Some(ExitStatus::RolledBack) => error.to_string(),
        _ => format!("error: {error}"),
    }
}

fn exit_status(error: &Error) -> Option<ExitStatus> {
    match error.downcast_ref() {
        Some(NotDone::Refused(_)) => Some(ExitStatus::Refused),
        Some(NotDone::TimedOut(_)) => Some(ExitStatus::TimedOut),
        None => error.downcast_ref::<ExitError>().map(|exit| exit.0),
    }
}
