//! `SchedulerWebhook`: a placement plugin that the hub calls over HTTP.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// Where the webhook is, and how the hub calls it.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "SchedulerWebhook",
    doc = "A placement plugin outside the hub, for SchedulingProfiles to enable.",
    category = "yardmaster",
    derive = "PartialEq",
    printcolumn(name = "URL", type_ = "string", json_path = ".spec.urlPrefix"),
    printcolumn(name = "On failure", type_ = "string", json_path = ".spec.failurePolicy"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.urlPrefix.matches('^https?://[^/?#@ ]+(/[^?# ]*)?$')",
    "message": "write urlPrefix like https://scheduler.example.com/v1, without a login or a query"
}, {
    "rule": "!has(self.tlsConfig) || self.urlPrefix.startsWith('https://')",
    "message": "tlsConfig needs an https:// urlPrefix"
}, {
    "rule": "has(self.filterPath) || has(self.scorePath) || has(self.selectPath)",
    "message": "set at least one of filterPath, scorePath and selectPath"
}]))]
pub struct SchedulerWebhookSpec {
    /// The URL that each path is appended to.
    #[schemars(length(max = 2048))]
    pub url_prefix: String,
    /// The path that the hub calls to rule workers out.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub filter_path: Option<String>,
    /// The path that the hub calls to score workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub score_path: Option<String>,
    /// The path that the hub calls to select among the scored workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub select_path: Option<String>,
    /// The timeout of each call, up to 1m. Default: 5s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub http_timeout: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_config: Option<TlsConfig>,
    /// What a failed call does. `Fail`: the stage waits, and the hub calls again. `Ignore`: the hub decides without the
    /// webhook.
    #[serde(default)]
    pub failure_policy: FailurePolicy,
}

/// The certificates for an `https://` URL.
#[derive(Clone, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.certData) == has(self.keyData)",
    "message": "give certData and keyData together"
}]))]
pub struct TlsConfig {
    /// The CA certificates to trust, as base64 of PEM. Default: the system's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_data: Option<String>,
    /// The hub's client certificate, as base64 of PEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cert_data: Option<String>,
    /// The client certificate's key, as base64 of PEM. Anyone who can read this object can read the key, so prefer
    /// `secretName`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_data: Option<String>,
    /// In place of `caData`, `certData` and `keyData`: a Secret in the hub's namespace with `ca.crt`, `tls.crt` and
    /// `tls.key`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub secret_name: Option<String>,
    /// The name that the server's certificate must have. Default: the URL's host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
}

/// Prints no fields, so that the key stays out of logs.
impl std::fmt::Debug for TlsConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TlsConfig").finish_non_exhaustive()
    }
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum FailurePolicy {
    #[default]
    Fail,
    Ignore,
}
