//! What a GoBack takes from the old release.
//!
//! The action's planner works this out to create the new release, and that release's planner does so again before it
//! accepts it. So nothing that it runs comes from a spec that a user could have written.
//!
//! Start at [`origin`], which finds the [`old_release`] and carries over its [`records`].

mod old_release;
mod origin;
mod records;

pub use self::origin::{Origin, check_environment_unmoved, release_key_for};
