//! What the scenarios are written with.
//!
//! Most use [`hub::TestHub`], whose servers answer by themselves. A scenario that is about one decision uses
//! [`controller`] instead. Both take their calendars and releases from [`objects`] or [`environments`].

pub mod controller;
pub mod environments;
pub mod hub;
pub mod objects;
pub mod users;
