//! The writes to an object's metadata that retire it, bring it back, or note that it is archived.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::label::label_for;
use crate::api::labels::{ARCHIVED, RETIRED, SEALED};
use crate::runtime::object::Version;

/// A merge patch of metadata, in which `None` removes a key.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Patch {
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_version: Option<String>,
    labels: BTreeMap<&'static str, Option<String>>,
    annotations: BTreeMap<&'static str, Option<String>>,
}

impl Patch {
    /// `name` is a release's release name or, for a report or an action, the object name of its release.
    pub fn retire(name: &str) -> Self {
        Self::of_label(Some(label_for(name)))
    }

    pub fn remove_label() -> Self {
        Self::of_label(None)
    }

    /// The admission policy guards the annotation [`ARCHIVED`] only beside the label. So whatever it said without the
    /// label may be a tenant's word, and must not keep the release out of the archive.
    fn of_label(value: Option<String>) -> Self {
        Self { labels: [(RETIRED, value)].into(), ..Self::set_archived(None) }
    }

    pub fn set_archived(bucket_digest: Option<String>) -> Self {
        Self { annotations: [(ARCHIVED, bucket_digest)].into(), ..Self::default() }
    }

    /// Also adds the annotation [`SEALED`] to the release of this object name.
    pub fn and_seal(mut self, name: &str) -> Self {
        self.annotations.insert(SEALED, Some(name.to_owned()));
        self
    }

    /// Makes the patch fail with a conflict unless the object has this version.
    pub fn only_at(self, version: Version) -> Self {
        Self { resource_version: Some(version.0.to_string()), ..self }
    }
}

impl From<Patch> for Value {
    fn from(patch: Patch) -> Self {
        json!({"metadata": patch})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_noting_the_archive_leaves_a_release_marked_as_archived() {
        let cases = [
            (Patch::retire("cart"), json!({"labels": {RETIRED: "cart"}, "annotations": {"own": "kept"}})),
            (Patch::remove_label(), json!({"labels": {}, "annotations": {"own": "kept"}})),
            (
                Patch::retire("cart").and_seal("cart-1").only_at(Version(7)),
                json!({
                    "resourceVersion": "7", "labels": {RETIRED: "cart"},
                    "annotations": {"own": "kept", SEALED: "cart-1"},
                }),
            ),
            (
                Patch::set_archived(Some("true".into())),
                json!({"labels": {RETIRED: "old"}, "annotations": {"own": "kept", ARCHIVED: "true"}}),
            ),
        ];
        for (patch, expected) in cases {
            let annotations = json!({"own": "kept", ARCHIVED: "forged"});
            let mut release = json!({"metadata": {"labels": {RETIRED: "old"}, "annotations": annotations}});
            json_patch::merge(&mut release, &patch.into());
            assert_eq!(release["metadata"], expected);
        }
    }
}
