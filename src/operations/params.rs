//! The params that a person gives a release.

/// As the CRDs have it. Without this check, params would be compared and planned before the API server refuses them.
const MAX_PARAMS: usize = 256;

pub fn check_count(count: usize) -> Result<(), String> {
    match count {
        ..=MAX_PARAMS => Ok(()),
        _ => Err(format!("a release has at most {MAX_PARAMS} params, and these are {count}")),
    }
}
