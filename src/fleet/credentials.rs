//! Reading a worker's credentials without trusting them.
//!
//! A client built straight from a kubeconfig runs its commands and reads its files, with the hub's
//! own identity. So only fields known to be harmless are carried over, and no message quotes a value
//! that could be secret.

pub mod argo;
mod cloud_tool;
mod decode;
mod endpoint;
mod error;
mod exec;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod issuer;
mod kubeconfig;
mod login;
mod plugin;
mod renewal;

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::config::AuthInfo;

use self::decode::{decode_pem_field, nonempty};
use self::endpoint::Endpoint;
use self::error::Error;
use self::issuer::Issuer;
use self::kubeconfig::{Cluster, User};
pub use self::login::ExpiringLogin;
use self::login::Login;
use crate::api::{ClusterIdentity, WorkerClusterSpec};
use crate::runtime::config::Workers;

const FLATTEN: &str = "embed it, as `kubectl config view --minify --flatten` does";
const USE_A_TOKEN: &str = "use a ServiceAccount token or a client certificate";

/// Enough to reach a worker. It reads no file, and runs no command but one that the hub's config lists.
#[derive(PartialEq)]
pub struct Credentials {
    endpoint: Endpoint,
    login: Login,
    /// An issuer, if there is one, takes the place of `login`.
    issuer: Option<Issuer>,
    impersonate: Option<String>,
    impersonate_groups: Option<Vec<String>>,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("server", &self.endpoint.server).finish_non_exhaustive()
    }
}

impl Credentials {
    pub fn read(secret: &Secret, spec: &WorkerClusterSpec, workers_config: &Workers) -> Result<Self, Error> {
        if argo::is_cluster(secret) && spec.secret_ref.key.is_none() {
            Self::validate(argo::read(secret, &workers_config.exec_plugins)?, workers_config)
                .map_err(argo::with_argo_field_names)
        } else {
            Self::validate(kubeconfig::read(secret, spec)?, workers_config)
        }
    }

    fn validate((cluster, user): (Cluster, User), workers_config: &Workers) -> Result<Self, Error> {
        refuse_unsafe(&cluster, &user, workers_config)?;
        let endpoint = Endpoint::new(cluster)?;
        let issuer = user.exec.map(|exec| Issuer::choose(&exec, &endpoint, workers_config)).transpose();
        let issuer = issuer.map_err(|refusal| Error::Exec { field: "exec", refusal })?;
        let certificate = decode_pem_field("client-certificate-data", user.client_certificate_data)?;
        Ok(Self {
            login: Login::new(user.token, certificate, decode_pem_field("client-key-data", user.client_key_data)?)?,
            issuer,
            endpoint,
            impersonate: nonempty(user.impersonate),
            impersonate_groups: user.impersonate_groups,
        })
    }

    pub fn address(&self) -> String {
        self.endpoint.address()
    }

    pub fn identity(&self, uid: Option<String>) -> ClusterIdentity {
        ClusterIdentity { address: self.address(), authority: Some(self.endpoint.authority_digest()), uid }
    }

    /// When someone must have renewed the Secret. An issuer's logins renew themselves.
    pub fn expiry(&self) -> Option<Timestamp> {
        self.login.expiry().filter(|_| self.issuer.is_none())
    }

    /// Whether the logins come from the cloud identity of the hub's pod.
    pub fn uses_cloud_identity(&self) -> bool {
        matches!(self.issuer, Some(Issuer::Cloud(_)))
    }

    /// The Secret's own login, or one from its issuer. The error is a message for the status.
    pub async fn obtain_login(&self) -> Result<ExpiringLogin, String> {
        match &self.issuer {
            Some(issuer) => issuer.issue().await,
            None => Ok(ExpiringLogin { login: self.login.clone(), expires_at: None }),
        }
    }

    /// Returns the login that follows `current`. Without an issuer it never returns.
    pub async fn renew_login(&self, current: &ExpiringLogin, cluster: &str) -> Result<ExpiringLogin, String> {
        match &self.issuer {
            Some(issuer) => renewal::renew(issuer, current, cluster).await,
            None => std::future::pending().await,
        }
    }

    pub fn to_config(&self, expiring: &ExpiringLogin) -> kube::Config {
        let Login { token, certificate, key } = expiring.login.clone();
        let mut config = self.endpoint.to_config();
        config.auth_info = AuthInfo {
            token: token.map(Into::into),
            client_certificate_data: certificate.map(|pem| BASE64.encode(pem)),
            client_key_data: key.map(|pem| BASE64.encode(pem).into()),
            impersonate: self.impersonate.clone(),
            impersonate_groups: self.impersonate_groups.clone(),
            ..AuthInfo::default()
        };
        config
    }
}

fn refuse_unsafe(cluster: &Cluster, user: &User, workers_config: &Workers) -> Result<(), Error> {
    const RUNS: &str = "would run a program on the hub";
    const READS: &str = "would read a file on the hub";
    const CLEAR: &str = "would let anyone on the path steal the credentials";
    let is_set = |field: &Option<String>| field.as_ref().is_some_and(|value| !value.is_empty());
    let skips_verify = cluster.insecure_skip_tls_verify == Some(true) && !workers_config.allow_insecure_tls;
    let is_plain_http = cluster.server.trim().to_ascii_lowercase().starts_with("http://");
    let checks = [
        (user.auth_provider.is_some(), "auth-provider", RUNS, USE_A_TOKEN),
        (is_set(&user.token_file), "tokenFile", READS, "put the token in `token`"),
        (is_set(&user.client_certificate), "client-certificate", READS, FLATTEN),
        (is_set(&user.client_key), "client-key", READS, FLATTEN),
        (is_set(&cluster.certificate_authority), "certificate-authority", READS, FLATTEN),
        (is_set(&user.password), "password", "is a login that Kubernetes no longer has", USE_A_TOKEN),
        (
            skips_verify,
            "insecure-skip-tls-verify",
            CLEAR,
            "give the server's CA certificate, or set workers.allowInsecureTls",
        ),
        (is_plain_http, "server", "is plain http://, which would send the credentials in the clear", "use https://"),
    ];
    match checks.into_iter().find(|(applies, ..)| *applies) {
        Some((_, field, danger, fix)) => Err(Error::Unsafe { field, danger, fix }),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests;
