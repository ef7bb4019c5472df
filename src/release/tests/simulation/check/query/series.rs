//! The releases that have the same release name, and their order.

use serde_json::Value;

use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::json::Json;

pub fn share_a_release_name(one: &Value, other: &Value) -> bool {
    one.uid() != other.uid() && one.text("spec.releaseName") == other.text("spec.releaseName")
}

pub fn others_of_its_name<'a>(release: &'a Value, objects: &'a Objects) -> impl Iterator<Item = &'a Value> {
    objects.all(Kind::Release).filter(|other| share_a_release_name(release, other))
}

/// Timestamps have whole seconds. Within one, `status.sequence` decides, unless a deleted release's number was
/// given out again.
pub fn is_older(one: &Value, other: &Value) -> bool {
    let position = |release: &Value| {
        let sequence = release.at("status.sequence").as_i64().unwrap_or(i64::MAX);
        (release.time("metadata.creationTimestamp"), sequence)
    };
    let was_done_before = |first: &Value, second: &Value| {
        first.has("status.sequence") && (first.version() as i64) < second.number("status.arrival")
    };
    match position(one).0 == position(other).0 {
        true if was_done_before(one, other) => true,
        true if was_done_before(other, one) => false,
        _ => position(one) < position(other),
    }
}
