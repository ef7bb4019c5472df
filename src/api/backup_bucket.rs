//! `BackupBucket`: the storage for archived releases and snapshots.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::labels::SHARD;

/// Where the storage is, and the credentials for it.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "BackupBucket",
    doc = "Object storage for archived releases and snapshots.",
    category = "yardmaster",
    status = "BackupBucketStatus",
    derive = "PartialEq",
    printcolumn(name = "Location", type_ = "string", json_path = ".status.location"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.lastOperation.description")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.provider.type == 's3' || !has(self.secretRef)",
    "message": "only type s3 takes a secretRef: remove it"
}]))]
pub struct BackupBucketSpec {
    pub provider: Provider,
    /// For type `s3`: the Secret with the access key. Without it, the hub uses its pod's AWS identity, if its config
    /// lists the bucket in `backup.awsIdentityBuckets`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<BucketSecretRef>,
    /// The namespaces whose calendars may archive to this bucket. For a shared calendar, its own namespace counts.
    /// Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::namespaces")]
    pub namespaces: Vec<String>,
    /// With `Delete`, deleting this BackupBucket also deletes the hub's archive and snapshots in it.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

/// An S3 bucket, or a folder on a volume.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.type != 's3' || (has(self.bucket) && !has(self.path))",
    "message": "type s3 needs a bucket and takes no path: for a folder in the bucket, use prefix"
}, {
    "rule": "self.type != 'filesystem' || (has(self.path) && self.path.startsWith('/') \
             && !has(self.bucket) && !has(self.endpoint) && !has(self.region))",
    "message": "type filesystem needs an absolute path, and takes no bucket, endpoint or region"
}]))]
pub struct Provider {
    #[serde(rename = "type")]
    pub kind: ProviderKind,
    /// The URL of an S3-compatible server. Default: Amazon's, for the region.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub endpoint: Option<String>,
    /// For `s3`: the region. Default: us-east-1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub region: Option<String>,
    /// For `s3`: the bucket's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub bucket: Option<String>,
    /// The folder inside the bucket or path that the hub uses.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub prefix: Option<String>,
    /// For `filesystem`: a folder that every replica of the hub has mounted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub path: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    #[default]
    S3,
    Filesystem,
}

/// Names the Secret with a bucket's credentials.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct BucketSecretRef {
    /// The name of a Secret in the hub's namespace.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize, strum::Display, strum::IntoStaticStr,
)]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

/// Whether the storage works, and what uses it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupBucketStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The storage's location, which `yardmaster backup --bucket` accepts without a management cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
    /// The bucket or folder, if the hub created it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created: Option<String>,
    /// The `--shard` key of the hub instance that serves this bucket, if that instance has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<String>,
    /// Up to 20 of the calendars and schedules that use this bucket, and so block its deletion.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub used_by: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_operation: Option<LastOperation>,
    /// What is wrong with the storage. Absent once it works again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<LastError>,
    /// The condition `Ready`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::conditions")]
    pub conditions: Vec<Condition>,
}

/// What the hub last did with the storage, and how that went.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastOperation {
    #[serde(rename = "type")]
    pub kind: OperationKind,
    pub state: OperationState,
    pub description: String,
    /// When one of the other fields last changed.
    pub last_update_time: Time,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize, strum::Display, strum::IntoStaticStr)]
pub enum OperationKind {
    Create,
    Reconcile,
    Delete,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize, strum::Display, strum::IntoStaticStr)]
pub enum OperationState {
    Pending,
    Succeeded,
    Error,
}

/// A failure of the storage.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastError {
    pub code: StorageFault,
    pub description: String,
    /// When the failure began.
    pub last_update_time: Time,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize, strum::Display, strum::IntoStaticStr)]
pub enum StorageFault {
    InvalidConfiguration,
    WrongCredentials,
    Forbidden,
    Unreachable,
    BucketNotFound,
    Failed,
}

impl BackupBucket {
    /// Why the bucket cannot be used, as a message for the status of an object that uses it.
    pub fn why_unusable(&self) -> Option<String> {
        let name = self.metadata.name.as_ref()?;
        if let Some(key) = self.awaited_shard() {
            return Some(format!(
                "BackupBucket {name} waits for an instance with --shard {key}: start one, or remove the label {SHARD}"
            ));
        }
        let error = self.status.as_ref()?.last_error.as_ref()?;
        Some(format!("BackupBucket {name} is not ready ({}): see `kubectl get backupbucket {name}`", error.code))
    }

    /// The key in the bucket's shard label, if it has one.
    pub fn shard(&self) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(SHARD).map(String::as_str).filter(|key| !key.is_empty())
    }

    /// The bucket's shard key, until an instance with that key has written the status.
    pub fn awaited_shard(&self) -> Option<&str> {
        self.shard().filter(|key| self.status.as_ref().and_then(|status| status.shard.as_deref()) != Some(key))
    }

    /// Whether the calendars in `namespace` may use the bucket. For the others, it is as if it did not exist.
    pub fn is_open_to(&self, namespace: &str) -> bool {
        self.spec.namespaces.is_empty() || self.spec.namespaces.iter().any(|it| it == namespace)
    }

    /// For a calendar. It does not reveal whether another team has a bucket of that name.
    pub fn not_open_message(name: &str, namespace: &str) -> String {
        format!(
            "BackupBucket {name} does not exist for namespace {namespace}: create it, add the namespace to its \
             spec.namespaces, or correct the name"
        )
    }

    pub fn not_found_message(name: &str) -> String {
        format!("BackupBucket {name} does not exist: create it, or correct the name")
    }
}
