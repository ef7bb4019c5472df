//! Selecting objects by the retired label, and setting it.

use serde_json::{Value, json};

use crate::api::labels::RETIRED;
use crate::api::names::{is_short_object_name, unique_name};
use crate::runtime::client::Selector;
use crate::runtime::object::Version;

/// The objects that are not retired.
pub fn current() -> Selector {
    Selector::labels(format!("!{RETIRED}"))
}

pub fn retired() -> Selector {
    Selector::labels(RETIRED)
}

/// The retired releases of this release name, or the retired reports and actions of the release of this object name.
pub fn belonging_to(name: &str) -> Selector {
    Selector::labels(format!("{RETIRED}={}", label_for(name)))
}

/// The label's value. A release name can be any text.
pub fn label_for(name: &str) -> String {
    if is_short_object_name(name) { name.to_owned() } else { unique_name(name, &[name]) }
}

/// The merge patch that sets the label for `name` or, for `None`, removes it.
pub fn patch(name: Option<&str>) -> Value {
    json!({"metadata": {"labels": {RETIRED: name.map(label_for)}}})
}

/// Makes a patch of metadata fail with a conflict unless the object has this version.
pub fn only_at(patch: &mut Value, version: Version) {
    if let Some(metadata) = patch.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.insert("resourceVersion".to_owned(), version.0.to_string().into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_gives_a_label_that_is_its_own_and_cannot_change_a_selector() {
        let long = "a".repeat(253);
        let labels = ["cart", "Cart", "cart,x!=y", "", "ü", &long].map(label_for);
        assert_eq!(labels[0], "cart");
        assert!(labels.iter().all(|label| is_short_object_name(label)), "{labels:?}");
        assert_eq!(std::collections::BTreeSet::from(labels).len(), 6);
    }
}
