//! The gate of `ReleaseFreeze`s, including those that `yardmaster halt` creates.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::time::reason_suffix;
use crate::api::{ClampedTime, Reason, ReleaseFreeze, ReleaseFreezeSpec};
use crate::calendar::{StageLabels, freeze_applies, freeze_selects};
use crate::release::model::wait::{Because, Gate};
use crate::release::store::view::View;

/// The freezes that apply to one release now, on some workers or on all.
#[derive(Default)]
pub struct ActiveFreezes<'a>(Vec<&'a ReleaseFreeze>);

impl<'a> ActiveFreezes<'a> {
    pub fn new(view: &View<'a>, namespace: &str, is_expedited: bool, now: Timestamp) -> Self {
        let labels = StageLabels { namespace: view.namespace_labels(namespace), cluster: None };
        let freezes = view
            .freezes()
            .filter(|freeze| (freeze.spec.hard || !is_expedited) && freeze_applies(&freeze.spec, &labels, now));
        Self(freezes.map(Arc::as_ref).collect())
    }

    pub fn has_any(&self) -> bool {
        !self.0.is_empty()
    }

    /// Closed if a freeze selects a worker with these labels. `None` means that the labels are not known.
    pub fn check_worker(&self, labels: Option<&BTreeMap<String, String>>) -> Gate {
        Self::wait_for_longest(
            self.0.iter().filter(|freeze| freeze_selects(freeze.spec.cluster_selector.as_ref(), labels)),
        )
    }

    /// Closed if a freeze applies to all workers.
    pub fn check_fleet_wide(&self) -> Gate {
        Self::wait_for_longest(self.0.iter().filter(|freeze| freeze.spec.cluster_selector.is_none()))
    }

    /// The earliest time at which one of the freezes ends.
    pub fn first_end(&self) -> Option<Timestamp> {
        self.0.iter().filter_map(|freeze| Some(freeze.spec.to?.0)).min()
    }

    fn wait_for_longest<'f>(freezes: impl Iterator<Item = &'f &'f ReleaseFreeze>) -> Gate {
        let end = |freeze: &ReleaseFreeze| freeze.spec.to.map_or(ClampedTime::NEVER, |to| to.0);
        let Some(freeze) = freezes.max_by_key(|freeze| end(freeze)) else { return Ok(()) };
        let frozen = Reason::Frozen.because(format!(
            "ReleaseFreeze {} applies{}",
            freeze.name_any(),
            reason_suffix(&freeze.spec.reason)
        ));
        Err(if end(freeze) < ClampedTime::NEVER { frozen.until(end(freeze)) } else { frozen })
    }
}

/// The freezes that select the namespace, whenever they begin and end.
pub fn freezes_at_any_time<'a>(view: &View<'a>, namespace: &str, is_expedited: bool) -> Vec<&'a ReleaseFreezeSpec> {
    let labels = view.namespace_labels(namespace);
    let all = view.freezes().map(|freeze| &freeze.spec);
    all.filter(|it| (it.hard || !is_expedited) && freeze_selects(it.namespace_selector.as_ref(), labels)).collect()
}
