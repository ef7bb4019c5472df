//! Selecting objects by the retired label.

use crate::api::labels::RETIRED;
use crate::api::names::{is_short_object_name, unique_name};
use crate::runtime::client::Selector;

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
