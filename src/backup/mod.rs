//! The archive of finished releases, snapshots of the whole hub, and the buckets that they are stored in.
//!
//! Start at [`layout`], which names every object that the hub writes to a [`storage`]. [`archive`] and [`snapshot`] are
//! the two stored formats, and [`audit`] reads who did what from releases and archive records. A [`story`] adds what
//! ran for one release. In the hub, the [`controller`] decides when to write, verify and delete all of these.

pub mod archive;
pub mod archive_lookup;
pub mod audit;
mod controller;
pub mod created_runs;
mod error;
mod format;
pub mod history_size;
mod layout;
pub mod snapshot;
mod storage;
pub mod story;

pub use controller::{BackupController, BackupExecutor, Input};
pub use error::Error;
pub use storage::{S3Credentials, Storage, StorageAccess, StorageError};
