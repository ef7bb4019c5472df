//! Which version of each name is where, how two of them differ, and what going back to one would do.
//!
//! Start at [`places`], which makes the table of `yardmaster status` from each name's [`history`]; [`place_text`] puts
//! it into words. Everything here reads only what the role `view` may read, and works without the calendar and the
//! workers.

mod comparison;
#[cfg(test)]
pub mod examples;
mod go_back_preview;
mod go_back_target;
mod history;
mod known_name;
mod past;
mod place_text;
mod places;

pub use self::comparison::{Comparison, Contents, compare};
pub use self::go_back_preview::{ExpectedGates, GoBackPreview};
pub use self::go_back_target::{Target, known_versions, looks_like_a_release, target_by_name, target_by_version};
pub use self::history::{NameHistory, histories, release_name};
pub use self::known_name::KnownName;
pub use self::past::{Moment, PastTarget, target_at};
pub use self::place_text::{describe_next_entry, version_label};
pub use self::places::{NameStatus, Place, PlaceState, WorkerStatus};
