//! What a policy needs to know to place one stage, gathered from the release and the management cluster.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::params::ParamScope;
use crate::api::{Placement, Reason, SchedulingMode, labels};
use crate::checks::check_verify;
use crate::placement::Policy;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::wait::{Because, Blocked};
use crate::release::store::view::View;
use crate::runtime::object::{Key, Object};

/// A placement policy, with what it needs to know of one stage of one release.
#[derive(Debug)]
pub struct PlacementRequest {
    /// The policy's name, as the param `_placement` gives it.
    pub policy_name: String,
    pub policy: Policy,
    /// The policy's mode, unless the stage started under another.
    pub mode: SchedulingMode,
    /// What an approval covers instead of one worker's name: the workers of a `Duplicate`, or else the policy's spec.
    pub approval_target: String,
    /// The workers that the previous stage ran on, sorted by name.
    pub previous_workers: Vec<String>,
    /// By worker: until when the release must stay off it, from the annotation [`labels::EVICT`].
    pub evictions: BTreeMap<String, Timestamp>,
    /// Whether the release has the annotation [`labels::NO_SCHEDULING`], which stops all placement decisions for it.
    pub is_scheduling_disabled: bool,
    release: Key,
    labels: BTreeMap<String, String>,
}

impl PlacementRequest {
    /// `stored` is the stage's placement so far. If the stage `has_started`, it keeps the mode of that placement.
    pub fn new(
        view: &View,
        scope: &ParamScope,
        policy_name: String,
        stored: Option<&Placement>,
        has_started: bool,
    ) -> Result<Self, Blocked> {
        let (release, annotations) = (scope.release.key(), scope.release.annotations());
        let policy = find_policy(view, &CalendarRef::of(scope.release), &policy_name)?;
        let mode = stored.filter(|_| has_started).map_or(policy.spec.scheduling_mode, |stored| stored.mode);
        let approval_target = match mode {
            SchedulingMode::Duplicate => {
                json!(
                    stored
                        .iter()
                        .flat_map(|stored| &stored.clusters)
                        .map(|assignment| &assignment.cluster)
                        .collect::<Vec<_>>()
                )
            }
            _ => json!(policy.spec),
        };
        let mut verify = policy.spec.rollout.iter().flat_map(|rollout| &rollout.verify);
        if let Err(why) = verify.try_for_each(check_verify) {
            return Err(Reason::InvalidPlacement.because(format!("{}: {why}", policy.title)));
        }
        Ok(Self {
            evictions: annotations.get(labels::EVICT).map(|text| evictions(text)).transpose()?.unwrap_or_default(),
            is_scheduling_disabled: annotations.get(labels::NO_SCHEDULING).is_some_and(|value| value != "false"),
            labels: scope.release.labels().clone(),
            approval_target: approval_target.to_string(),
            policy_name,
            policy,
            mode,
            previous_workers: scope.previous_workers(),
            release,
        })
    }

    /// The `schedulingUnit` that the hub sends to scheduler webhooks.
    pub fn scheduling_unit(&self, stage: &str, stored: Option<&Placement>) -> Value {
        let spec = &self.policy.spec;
        let current: Vec<_> =
            stored.iter().flat_map(|stored| &stored.clusters).map(|assignment| &assignment.cluster).collect();
        let optional = [
            ("desiredReplicas", json!(spec.replicas)),
            ("resourceRequest", json!(spec.resource_request)),
            ("clusterSelector", json!(Some(&spec.cluster_selector).filter(|selector| !selector.is_empty()))),
            ("tolerations", json!(Some(&spec.tolerations).filter(|tolerations| !tolerations.is_empty()))),
            ("maxClusters", json!(spec.max_clusters)),
        ];
        let fields = [
            ("apiVersion", json!("yardmaster.dev/v1alpha1")),
            ("kind", json!("ReleaseEvent")),
            ("resource", json!("releaseevents")),
            ("namespace", json!(self.release.namespace)),
            ("name", json!(self.release.name)),
            ("labels", json!(self.labels)),
            ("annotations", json!({labels::STAGE: stage})),
            ("schedulingMode", json!(self.mode)),
            ("currentClusters", json!(current)),
        ];
        fields.into_iter().chain(optional).filter(|(_, value)| !value.is_null()).collect()
    }
}

/// The `PlacementPolicy` of that name in the calendar's namespace, or else the `ClusterPlacementPolicy`. A tenant's own
/// policy cannot redirect the stages of a shared calendar.
pub fn find_policy(view: &View, calendar: &CalendarRef, name: &str) -> Result<Policy, Blocked> {
    let key = &calendar.key.sibling(name);
    let own = view.policy(key).map(|policy| ("PlacementPolicy", &policy.spec));
    let found = own.or_else(|| view.cluster_policy(name).map(|policy| ("ClusterPlacementPolicy", &policy.spec.policy)));
    let (kind, spec) = found.ok_or_else(|| {
        Reason::PolicyNotFound.because(format!(
            "there is no PlacementPolicy {name:?} in {}, and no ClusterPlacementPolicy: create one, \
             or correct the name",
            key.namespace
        ))
    })?;
    let title = format!("{kind} {name}");
    Policy::new(title.clone(), spec, |name| view.profile(name), |name| view.webhook(name))
        .map_err(|error| Reason::InvalidPlacement.because(format!("{title}: {error}")))
}

fn evictions(text: &str) -> Result<BTreeMap<String, Timestamp>, Blocked> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct Eviction {
        cluster: String,
        valid_until: Timestamp,
    }
    let list = serde_json::from_str(text).or_else(|_| serde_json::from_str(text).map(|one: Eviction| vec![one]));
    let mut list = list.map_err(|_| {
        let example = r#"{"cluster": "eu", "validUntil": "2027-05-10T12:00:00Z"}"#;
        Reason::InvalidPlacement
            .because(format!("write the annotation {} like {example}, or as a list of those", labels::EVICT))
    })?;
    list.sort_by_key(|eviction| eviction.valid_until);
    Ok(list.into_iter().map(|eviction| (eviction.cluster, eviction.valid_until)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_eviction_is_one_object_or_a_list_and_anything_else_is_explained() {
        let one = r#"{"cluster": "eu", "validUntil": "1970-01-01T01:00:07+01:00"}"#;
        for text in [one.to_owned(), format!("[{one}]")] {
            assert_eq!(evictions(&text), Ok([("eu".to_owned(), Timestamp::from_second(7).unwrap())].into()));
        }
        for text in ["eu", r#"{"cluster": "eu"}"#, r#"{"cluster": "eu", "validUntil": "noon"}"#] {
            assert!(evictions(text).unwrap_err().waiting().unwrap().message.contains("validUntil"), "{text}");
        }
    }
}
