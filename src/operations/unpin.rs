//! What follows from an Unpin, for the person who is to decide.

use crate::release::versions::{KnownName, Place, describe_next_entry};

pub struct NextEntry {
    /// Sentences on which release enters once the pin is gone.
    pub text: String,
    /// Whether a release waits to enter already.
    pub is_waiting: bool,
}

impl NextEntry {
    pub fn of(known: &KnownName, place: &Place) -> Self {
        let order = known.calendar.as_ref().and_then(|it| it.spec.environment(&place.name)).map(|it| it.order);
        let Some(mut text) = describe_next_entry(place, order.unwrap_or_default()) else {
            return Self { text: "No release waits, so the next to get there enters.".to_owned(), is_waiting: false };
        };
        if order.is_none() {
            text += " The calendar cannot be read. If the environment's order is Sequential, the oldest goes first.";
        }
        Self { text, is_waiting: true }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::api::ReleaseCalendar;
    use crate::release::versions::examples::{calendar, history};

    #[test]
    fn without_the_calendar_the_next_release_is_named_with_a_caveat() {
        let readable = Arc::new(ReleaseCalendar::new("shop", calendar()));
        for calendar in [Some(readable), None] {
            let known = KnownName { calendar, ..KnownName::new(history("wait:Pinned; wait:Pinned"), None, None) };
            let next = NextEntry::of(&known, known.status.places.last().unwrap());
            assert!(next.is_waiting && next.text.contains("cart-2 (2) enters production"), "{}", next.text);
            assert_eq!(next.text.contains("cannot be read"), known.calendar.is_none());
        }
    }
}
