//! How an operation ends when it does not succeed.

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The endings that callers tell apart from other errors.
#[derive(Debug, thiserror::Error)]
pub enum NotDone {
    #[error("{0}")]
    Refused(String),
    /// The hub has not answered. What was stored may still take effect.
    #[error("{0}")]
    TimedOut(String),
}

/// The error for an action that the hub has refused, or is sure to refuse.
pub fn refused(why: String) -> Error {
    NotDone::Refused(why).into()
}

pub fn timed_out(why: String) -> Error {
    NotDone::TimedOut(why).into()
}
