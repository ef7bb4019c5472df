//! The pages that stay current. Each has a route, `show`, which reads, and then a pure function that renders.

mod buttons;
mod calendar_state;
mod charts;
mod failed_steps;
mod filter;
pub mod fleet;
pub mod home;
pub mod release;
pub mod service;
pub mod services;
mod stage_cards;
pub mod timeline;

pub use self::buttons::caption;
pub use self::charts::WEEKS;
pub use self::failed_steps::step_logs;
