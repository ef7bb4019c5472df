//! Checking what is installed: the CRDs, the admission policies and the hub itself.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::finding::{CheckResult, Verdict, or_passed};
use super::objects::list_all;
use crate::api::{self, BackupBucket, WorkerCluster, labels};
use crate::runtime::client::Client;
use crate::runtime::{failing_watches, hub_id, lease};

/// A leader renews its Lease every few seconds. The margin allows for skew in this machine's clock.
const MAX_LEASE_AGE: SignedDuration = SignedDuration::from_secs(60);

/// Each policy's name, and what goes wrong without it.
const ADMISSION_POLICIES: [(&str, &str); 3] = [
    (
        "yardmaster-release-actions",
        "anyone who may create actions can approve, under any user name, and stages with an approvalPolicy cannot start",
    ),
    (
        "yardmaster-releases",
        "anyone who may write releases can do so under any user name, and unseal them, and stages with an approvalPolicy \
         cannot start",
    ),
    ("yardmaster-retirement", "anyone who may write releases can hide them from the hub"),
];

/// Checks that each CRD exists and has every field that this program knows. The API server drops fields that a CRD
/// lacks.
pub async fn check_crds(client: &Client) -> CheckResult {
    fn covers(stored: &Value, ours: &Value) -> bool {
        match ours {
            Value::Object(fields) => fields.iter().filter(|(_, inner)| inner.is_object()).all(|(field, inner)| {
                field == "default" || stored.get(field).is_some_and(|stored| covers(stored, inner))
            }),
            _ => true,
        }
    }
    let schema = |definition: &CustomResourceDefinition| json!(definition.spec.versions.first().map(|it| &it.schema));
    let (ours, mut missing, mut old) = (api::crds(), Vec::new(), Vec::new());
    for definition in &ours {
        match client.objects::<CustomResourceDefinition>("").get(&definition.name_any()).await? {
            None => missing.push(definition.spec.names.kind.as_str()),
            Some(stored) if !covers(&schema(&stored), &schema(definition)) => old.push(&definition.spec.names.kind),
            Some(_) => {}
        }
    }
    let fix = "`yardmaster crds | kubectl apply --server-side -f -`";
    let missing = match missing.len() {
        0 => None,
        count if count == ours.len() => {
            Some("there are none: install Yardmaster, or pass the hub's --context".to_owned())
        }
        _ => Some(format!("missing: {}. Run {fix}", missing.join(", "))),
    };
    let old = old.into_iter().map(|kind| {
        (
            Verdict::Warning,
            format!("{kind} is older than this program. If the hub is as new as this program, run {fix}"),
        )
    });
    or_passed(
        missing.map(|why| (Verdict::Failed, why)).into_iter().chain(old).collect(),
        format!("all {} are current", ours.len()),
    )
}

pub async fn check_admission_policies(client: &Client) -> CheckResult {
    let (policies, bindings) =
        (client.objects::<ValidatingAdmissionPolicy>(""), client.objects::<ValidatingAdmissionPolicyBinding>(""));
    let mut found = Vec::new();
    for (name, risk) in ADMISSION_POLICIES {
        let policy = policies.get::<ValidatingAdmissionPolicy>(name).await?;
        let binding = bindings.get::<ValidatingAdmissionPolicyBinding>(name).await?;
        let binding = binding.and_then(|it| it.spec.clone()).filter(|it| it.policy_name.as_deref() == Some(name));
        let fix = match policy.and(binding) {
            None => format!("install the policy {name} and its binding"),
            Some(binding) if binding.validation_actions.iter().flatten().any(|action| action == "Deny") => continue,
            Some(_) => format!("add Deny to the validationActions of the binding {name}"),
        };
        found.push((Verdict::Warning, format!("{risk}: {fix}")));
    }
    or_passed(
        found,
        "each action needs its own RBAC verb, and actions and releases must name their real author".to_owned(),
    )
}

pub async fn check_hub(client: &Client, hub_namespace: &str) -> CheckResult {
    let id = client.objects::<ConfigMap>(hub_namespace).get::<ConfigMap>(hub_id::CONFIG_MAP).await?;
    let Some(id) = id else {
        return Ok(vec![(
            Verdict::Failed,
            format!("no hub has run in namespace {hub_namespace}: start one, or pass --hub-namespace"),
        )]);
    };
    if let Some(snapshot) = id.labels().get(labels::RESTORING) {
        return Ok(vec![(
            Verdict::Failed,
            format!("the restore of snapshot {snapshot} has not finished: run it again"),
        )]);
    }
    let workers = list_all::<WorkerCluster>(client).await.unwrap_or_default();
    let buckets = list_all::<BackupBucket>(client).await.unwrap_or_default();
    let shards = workers.iter().filter_map(|it| it.shard()).chain(buckets.iter().filter_map(|it| it.shard()));
    let names: BTreeSet<_> = shards.map(Some).chain([None]).map(lease::name).collect();
    let mut found = Vec::new();
    for name in names {
        let lease = client.objects::<Lease>(hub_namespace).get::<Lease>(&name).await?;
        found.push(judge_lease(lease.as_deref(), &name, hub_namespace, Timestamp::now()));
        let failing = failing_watches::read_summary(client, hub_namespace, &name).await?;
        found.extend(failing.map(|why| (Verdict::Failed, format!("the leader of {name} {why}"))));
    }
    Ok(found)
}

fn judge_lease(lease: Option<&Lease>, name: &str, hub_namespace: &str, now: Timestamp) -> (Verdict, String) {
    let Some(lease) = lease else {
        let why = format!("there is no Lease {name}: no hub runs for it, or it runs without leader election");
        return (Verdict::Warning, why);
    };
    let spec = lease.spec.clone().unwrap_or_default();
    let is_fresh = spec.renew_time.is_some_and(|time| now.duration_since(time.0) < MAX_LEASE_AGE);
    match spec.holder_identity.filter(|holder| is_fresh && !holder.is_empty()) {
        Some(holder) => (Verdict::Passed, format!("{holder} holds Lease {name}")),
        None => (Verdict::Failed, format!("nobody holds Lease {name}: see `kubectl -n {hub_namespace} get pods`")),
    }
}
