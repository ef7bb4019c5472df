//! A kubeconfig: where it is in a Secret, and the cluster and user that it selects.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::decode::{nonempty, parse_documents};
use super::error::{Error, join_names};
use super::exec::Exec;
use crate::api::WorkerClusterSpec;

/// Where people and their tools put a kubeconfig, in the order tried.
const KEYS: [&str; 4] = ["kubeconfig", "value", "value.yaml", "config"];

pub fn read(secret: &Secret, spec: &WorkerClusterSpec) -> Result<(Cluster, User), Error> {
    let documents = parse_documents("kubeconfig", select_key(secret, spec)?)?;
    let Kubeconfig { clusters, users, contexts, current_context } =
        documents.into_iter().reduce(Kubeconfig::merge).unwrap_or_default();
    let context = select_context(contexts, spec.context.clone().or(nonempty(current_context)))?;
    let cluster = take_entry("cluster", clusters, &context.cluster)?;
    let user = nonempty(context.user).map(|name| take_entry("user", users, &name)).transpose()?.unwrap_or_default();
    Ok((cluster, user))
}

fn select_key<'a>(secret: &'a Secret, spec: &WorkerClusterSpec) -> Result<&'a [u8], Error> {
    static EMPTY: BTreeMap<String, k8s_openapi::ByteString> = BTreeMap::new();
    let data = secret.data.as_ref().unwrap_or(&EMPTY);
    let only = data.values().next().filter(|_| data.len() == 1);
    let (value, wanted) = match &spec.secret_ref.key {
        Some(key) => (data.get(key), key.clone()),
        None => (KEYS.iter().find_map(|key| data.get(*key)).or(only), KEYS.join(" or ")),
    };
    value.map(|value| value.0.as_slice()).ok_or_else(|| Error::NoKey { wanted, found: join_names(data.keys()) })
}

fn select_context(contexts: Entries<Context>, wanted: Option<String>) -> Result<Context, Error> {
    let name = match (wanted, contexts.as_deref().unwrap_or_default()) {
        (_, []) => return Err(Error::NoContext),
        (Some(name), _) => name,
        (None, [only]) => only.name.clone(),
        (None, several) => return Err(Error::AmbiguousContext(join_names(several.iter().map(|entry| &entry.name)))),
    };
    take_entry("context", contexts, &name)
}

fn take_entry<T: Default>(kind: &'static str, entries: Entries<T>, name: &str) -> Result<T, Error> {
    let entries = entries.unwrap_or_default();
    let found = join_names(entries.iter().map(|entry| &entry.name));
    let entry = entries.into_iter().find(|entry| entry.name == name);
    entry.map(|entry| entry.value.unwrap_or_default()).ok_or(Error::NoEntry { kind, name: name.to_owned(), found })
}

/// kubectl writes an empty list as `null`.
type Entries<T> = Option<Vec<Entry<T>>>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Kubeconfig {
    clusters: Entries<Cluster>,
    users: Entries<User>,
    contexts: Entries<Context>,
    current_context: Option<String>,
}

impl Kubeconfig {
    /// As kubectl merges files: the first to set something wins.
    fn merge(self, later: Self) -> Self {
        fn both<T>(first: Entries<T>, second: Entries<T>) -> Entries<T> {
            Some(first.into_iter().chain(second).flatten().collect())
        }
        Self {
            clusters: both(self.clusters, later.clusters),
            users: both(self.users, later.users),
            contexts: both(self.contexts, later.contexts),
            current_context: nonempty(self.current_context).or(later.current_context),
        }
    }
}

#[derive(Deserialize)]
struct Entry<T> {
    #[serde(default)]
    name: String,
    #[serde(rename = "cluster", alias = "user", alias = "context")]
    value: Option<T>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Context {
    cluster: String,
    user: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cluster {
    pub server: String,
    pub proxy_url: Option<String>,
    pub tls_server_name: Option<String>,
    pub insecure_skip_tls_verify: Option<bool>,
    pub certificate_authority: Option<String>,
    pub certificate_authority_data: Option<String>,
    pub extensions: Option<Vec<Extension>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Extension {
    pub name: String,
    pub extension: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct User {
    pub token: Option<String>,
    #[serde(rename = "tokenFile", alias = "token-file")]
    pub token_file: Option<String>,
    pub client_certificate: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key: Option<String>,
    pub client_key_data: Option<String>,
    pub password: Option<String>,
    #[serde(rename = "as")]
    pub impersonate: Option<String>,
    #[serde(rename = "as-groups")]
    pub impersonate_groups: Option<Vec<String>>,
    pub exec: Option<Exec>,
    pub auth_provider: Option<IgnoredAny>,
}
