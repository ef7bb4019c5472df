//! The controller's caches and indexes ([`stores`]), and the [`view`] through which a plan reads them.

pub mod calendar;
pub mod stores;
pub mod view;
