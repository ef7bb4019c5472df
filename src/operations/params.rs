//! The params that a person gives a release.

use std::collections::BTreeMap;

use crate::api::Param;

/// As the CRDs have it. Without this check, params would be compared and planned before the API server refuses them.
const MAX_PARAMS: usize = 256;

pub fn check_count(count: usize) -> Result<(), String> {
    match count {
        ..=MAX_PARAMS => Ok(()),
        _ => Err(format!("a release has at most {MAX_PARAMS} params, and these are {count}")),
    }
}

/// In the order of their names. If a name is repeated, the last value wins.
pub fn last_of_each(given: &[(String, String)]) -> Vec<Param> {
    BTreeMap::from_iter(given.iter().cloned()).into_iter().map(|(name, value)| Param { name, value }).collect()
}
