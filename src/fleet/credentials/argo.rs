//! An Argo CD cluster Secret, put in a kubeconfig's terms so that the same checks apply.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::Deserialize;

use super::decode::{nonempty, parse_documents};
use super::endpoint::Endpoint;
use super::error::{Error, join_names};
use super::exec::{Exec, Variable};
use super::kubeconfig::{Cluster, User};
use crate::runtime::config::ExecPlugin;
use crate::runtime::text;

pub const TYPE_LABEL: &str = "argocd.argoproj.io/secret-type";

/// Argo CD reaches this server with its own pod's account, which the Secret does not hold.
const IN_CLUSTER: &str = "https://kubernetes.default.svc";

pub fn is_cluster(secret: &Secret) -> bool {
    secret.labels().get(TYPE_LABEL).is_some_and(|kind| kind == "cluster")
}

/// The text under `key`, unless it is blank.
pub fn value(secret: &Secret, key: &str) -> Option<String> {
    let bytes = &secret.data.as_ref()?.get(key)?.0;
    nonempty(text::decode(bytes).or_else(|| Some(String::from_utf8_lossy(bytes).into_owned())))
}

pub(super) fn read(secret: &Secret, plugins: &[ExecPlugin]) -> Result<(Cluster, User), Error> {
    let no_key = |key: &str| Error::NoKey {
        wanted: key.to_owned(),
        found: join_names(secret.data.iter().flatten().filter(|(_, value)| !value.0.is_empty()).map(|(key, _)| key)),
    };
    let server = value(secret, "server").ok_or_else(|| no_key("server"))?;
    let text = value(secret, "config").ok_or_else(|| no_key("config"))?;
    let config: Config = parse_documents("Argo CD config", text.as_bytes())?.into_iter().next().unwrap_or_default();
    let tls = config.tls_client_config.unwrap_or_default();
    let cluster = Cluster {
        server: server.clone(),
        proxy_url: config.proxy_url,
        tls_server_name: tls.server_name,
        insecure_skip_tls_verify: tls.insecure,
        certificate_authority: None,
        certificate_authority_data: tls.ca_data,
        extensions: None,
    };
    let verified = Endpoint::new(cluster.clone()).ok().and_then(|endpoint| endpoint.verified_server());
    let lists_it = |plugin: &&ExecPlugin| verified.as_ref().is_some_and(|server| plugin.0.servers.allow(server));
    let for_this_server = Vec::from_iter(plugins.iter().filter(lists_it).cloned());
    // If none lists the server, the refusal names the entry that would have to.
    let plugins = if for_this_server.is_empty() { plugins } else { &for_this_server };
    let user = User {
        token: nonempty(config.bearer_token),
        client_certificate_data: nonempty(tls.cert_data),
        client_key_data: tls.key_data,
        password: config.password,
        exec: config
            .aws_auth_config
            .map(|aws| aws.into_exec(plugins))
            .or(config.exec_provider_config.map(Provider::into_exec)),
        ..User::default()
    };
    let has_login = user.token.is_some() || user.client_certificate_data.is_some() || user.exec.is_some();
    if server.trim_end_matches('/') == IN_CLUSTER && !has_login {
        return Err(Error::InCluster);
    }
    Ok((cluster, user))
}

/// The error, with the field called as Argo CD calls it.
pub(super) fn with_argo_field_names(mut error: Error) -> Error {
    if let Error::Unsafe { field, .. } | Error::Invalid { field, .. } | Error::Exec { field, .. } = &mut error {
        *field = match *field {
            "token" => "bearerToken",
            "proxy-url" => "proxyUrl",
            "tls-server-name" => "tlsClientConfig.serverName",
            "insecure-skip-tls-verify" => "tlsClientConfig.insecure",
            "certificate-authority-data" => "tlsClientConfig.caData",
            "client-certificate-data" => "tlsClientConfig.certData",
            "client-key-data" => "tlsClientConfig.keyData",
            "exec" => "awsAuthConfig` or `execProviderConfig",
            same => same,
        };
    }
    error
}

/// Go reads JSON keys in any case, so the aliases are spellings that work in Argo CD too.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    bearer_token: Option<String>,
    password: Option<String>,
    #[serde(alias = "proxyURL")]
    proxy_url: Option<String>,
    #[serde(alias = "TLSClientConfig")]
    tls_client_config: Option<Tls>,
    aws_auth_config: Option<Aws>,
    exec_provider_config: Option<Provider>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Tls {
    insecure: Option<bool>,
    server_name: Option<String>,
    #[serde(alias = "CAData")]
    ca_data: Option<String>,
    cert_data: Option<String>,
    key_data: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Aws {
    cluster_name: Option<String>,
    #[serde(alias = "roleARN")]
    role_arn: Option<String>,
    profile: Option<String>,
}

impl Aws {
    /// The command that Argo CD runs, or the equivalent of the AWS CLI if the hub's config lists only that.
    fn into_exec(self, plugins: &[ExecPlugin]) -> Exec {
        let flags = [("--cluster-name", self.cluster_name), ("--role-arn", self.role_arn), ("--profile", self.profile)];
        let flags = flags.into_iter().filter_map(|(flag, value)| Some(format!("{flag}={}", nonempty(value)?)));
        let exec = |command: &str, words: &[&str]| Exec {
            command: command.to_owned(),
            args: Some(words.iter().map(|word| (*word).to_owned()).chain(flags.clone()).collect()),
            ..Exec::default()
        };
        let is_listed = |exec: &Exec| !exec.validate(plugins).is_err_and(|refusal| refusal.is_for_lack_of_an_entry());
        let (argo, cli) = (exec("argocd-k8s-auth", &["aws"]), exec("aws", &["eks", "get-token"]));
        if is_listed(&cli) && !is_listed(&argo) { cli } else { argo }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Provider {
    api_version: Option<String>,
    command: String,
    args: Option<Vec<String>>,
    env: Option<BTreeMap<String, String>>,
}

impl Provider {
    fn into_exec(self) -> Exec {
        let env = self.env.map(|env| env.into_iter().map(|(name, value)| Variable { name, value }).collect());
        Exec { api_version: self.api_version, command: self.command, args: self.args, env, provide_cluster_info: None }
    }
}
