//! The gate of metric providers: nothing is deployed that could then not be checked.

use crate::api::{Reason, Verify};
use crate::release::model::wait::{Because, Gate};
use crate::release::store::view::View;

/// Closed unless the releases of `namespace` may use the provider of each check.
pub fn check_providers_known<'v>(view: &View, namespace: &str, all: impl IntoIterator<Item = &'v Verify>) -> Gate {
    all.into_iter().flat_map(|verify| &verify.checks).try_for_each(|check| {
        let known = view.check_provider(&check.provider, namespace);
        known.map_err(|why| Reason::ProviderNotFound.because(format!("check {}: {why}", check.name)))
    })
}
