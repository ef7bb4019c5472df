//! The checker's own account of how often a release has ended, and so of the `finally` stages that it should run.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct EndingLog {
    /// The release has ended on a revision with `finally` stages, and its runs and rollbacks have not.
    pub is_ending: bool,
    /// The endings for which no `finally` stage has a record yet, oldest first.
    pub unserved: Vec<Ending>,
    /// The endings that the latest records of `finally` stages may be for.
    pub served: Vec<Ending>,
    /// By a run's UID, the values of `_outcome` that would be true.
    pub outcomes: BTreeMap<String, Vec<&'static str>>,
}

pub struct Ending {
    /// A deletion may come at the same moment as another cause, so two outcomes may be true.
    pub outcomes: Vec<&'static str>,
    /// How many records the release had before it ended.
    pub earlier_records: usize,
    /// The `finally` stages that must get a record. A Cancel or a Rollback empties this.
    pub stages: Vec<String>,
}
