//! Telling whether a pause is still the one that a person has put on record.

/// Whether an object that was paused at the generation `then`, and is paused `now`, was paused all the time between.
/// Resuming it and pausing it again takes two edits.
pub(super) fn is_same_pause(then: Option<i64>, now: Option<i64>) -> bool {
    matches!(now.unwrap_or(0).checked_sub(then.unwrap_or(0)), Some(0 | 1))
}
