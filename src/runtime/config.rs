//! The hub's config file. `config/yardmaster.yaml` explains each key.

mod cloud_identity;
mod endpoint;
mod exec_plugin;
mod long_interval;
mod metric_providers;
mod notifications;
mod origin;
mod paste_errors;
mod section;
mod servers;
mod tunnels;
mod values;

use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::cloud_identity::{Aks, BucketUrl, Eks, Gke, Role, ServiceAccount};
pub use self::endpoint::Endpoint;
pub use self::exec_plugin::{ExecPlugin, Pattern};
pub use self::long_interval::LongInterval;
pub use self::metric_providers::MetricProviders;
pub use self::notifications::{Notifications, Sink, SinkFormat};
pub use self::origin::ConsoleUrl;
pub use self::paste_errors::paste_error_hint;
use self::section::section;
pub use self::servers::Server;
pub use self::tunnels::{TunnelUrl, Tunnels};
pub use self::values::{Interval, Listen, Name};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the config file {0}: {1}")]
    Read(PathBuf, std::io::Error),
    #[error("the config file {0} is not valid: {1}")]
    Parse(PathBuf, String),
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    pub kubeconfig: Option<PathBuf>,
    pub namespace: Name,
    pub default_cluster: Option<Name>,
    pub listen: Listen,
    pub leader_elect: bool,
    pub shard: Option<Name>,
    pub watch_period: Interval,
    pub retire_after: LongInterval,
    pub events: EventLevel,
    pub people: People,
    pub console_url: Option<ConsoleUrl>,
    #[serde(deserialize_with = "section")]
    pub log: Log,
    #[serde(deserialize_with = "section")]
    pub workers: Workers,
    #[serde(deserialize_with = "section")]
    pub discovery: Discovery,
    #[serde(deserialize_with = "section")]
    pub collector: Collector,
    #[serde(deserialize_with = "section")]
    pub backup: Backup,
    #[serde(deserialize_with = "section")]
    pub notifications: Notifications,
    #[serde(deserialize_with = "section")]
    pub metric_providers: MetricProviders,
    #[serde(deserialize_with = "section")]
    pub run_logs: RunLogs,
    #[serde(deserialize_with = "section")]
    pub tunnels: Tunnels,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum EventLevel {
    #[default]
    All,
    Warnings,
}

/// Which user names belong to people.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
pub struct People(Option<Pattern>);

impl People {
    /// A ServiceAccount is never a person, whatever the pattern, since whoever may create pods in its namespace can act
    /// as it.
    pub fn includes(&self, name: &str) -> bool {
        match &self.0 {
            Some(pattern) => pattern.0.is_match(name) && !name.starts_with("system:serviceaccount:"),
            None => !name.starts_with("system:"),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Workers {
    pub request_timeout: Interval,
    pub probe_interval: Interval,
    pub max_concurrent_requests: NonZeroU16,
    pub survey_interval: Interval,
    pub allow_insecure_tls: bool,
    #[serde(deserialize_with = "section")]
    pub eks: Eks,
    #[serde(deserialize_with = "section")]
    pub gke: Gke,
    #[serde(deserialize_with = "section")]
    pub aks: Aks,
    #[serde(deserialize_with = "section")]
    pub exec_plugins: Vec<ExecPlugin>,
    pub exec_timeout: Interval,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Discovery {
    #[serde(deserialize_with = "section")]
    pub argo_cd: Search,
    #[serde(deserialize_with = "section")]
    pub cluster_api: Search,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Search {
    #[serde(deserialize_with = "section")]
    pub namespaces: Vec<Name>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Collector {
    pub interval: Interval,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Backup {
    pub default_bucket: Option<Name>,
    pub revision_grace_period: LongInterval,
    #[serde(deserialize_with = "section")]
    pub aws_identity_buckets: Vec<BucketUrl>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct RunLogs {
    pub retention: LongInterval,
}

impl Default for Backup {
    /// A snapshot that takes longer than the grace period may lack a revision that one of its releases names.
    fn default() -> Self {
        let revision_grace_period = LongInterval(Duration::from_secs(3600));
        Self { default_bucket: None, revision_grace_period, aws_identity_buckets: Vec::new() }
    }
}

impl Default for RunLogs {
    /// The default outlasts a weekend.
    fn default() -> Self {
        Self { retention: LongInterval(Duration::from_secs(72 * 3600)) }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            kubeconfig: None,
            namespace: Name("yardmaster-system".to_owned()),
            default_cluster: None,
            listen: Listen((Ipv4Addr::UNSPECIFIED, 8080).into()),
            leader_elect: true,
            shard: None,
            watch_period: Interval(Duration::from_secs(20)),
            retire_after: LongInterval(Duration::from_secs(3600)),
            events: EventLevel::default(),
            people: People::default(),
            console_url: None,
            log: Log::default(),
            workers: Workers::default(),
            discovery: Discovery::default(),
            collector: Collector::default(),
            backup: Backup::default(),
            notifications: Notifications::default(),
            metric_providers: MetricProviders::default(),
            run_logs: RunLogs::default(),
            tunnels: Tunnels::default(),
        }
    }
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            request_timeout: Interval(Duration::from_secs(10)),
            probe_interval: Interval(Duration::from_secs(10)),
            max_concurrent_requests: NonZeroU16::MIN.saturating_add(15),
            survey_interval: Interval(Duration::from_secs(60)),
            allow_insecure_tls: false,
            eks: Eks::default(),
            gke: Gke::default(),
            aks: Aks::default(),
            exec_plugins: Vec::new(),
            exec_timeout: Interval(Duration::from_secs(20)),
        }
    }
}

impl Default for Collector {
    fn default() -> Self {
        Self { interval: Interval(Duration::from_secs(10)) }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Error> {
        load_file(path)
    }
}

/// Reads the hub's config, or another service's.
pub fn load_file<T: DeserializeOwned + Default>(path: &Path) -> Result<T, Error> {
    let bytes = std::fs::read(path).map_err(|error| Error::Read(path.to_owned(), error))?;
    let text = super::text::decode(&bytes).ok_or_else(|| "it is not text; save it as UTF-8".to_owned());
    text.and_then(|text| parse_file(&text)).map_err(|error| Error::Parse(path.to_owned(), error))
}

pub fn parse_file<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    let options = serde_saphyr::options! { with_snippet: false };
    let documents = serde_saphyr::from_multiple_with_options::<T>(text, options);
    let mut documents = documents.map_err(|error| {
        let blank = serde_saphyr::from_str(text).ok().and_then(|file| find_blank_key::<T>(&file, &|value| value));
        let explain = |key| format!("`{key}` has no value: give it one, or remove the line to use the default");
        blank.map_or_else(|| format!("{error}{}", paste_error_hint(text)), explain)
    })?;
    match (documents.pop(), documents.is_empty()) {
        (config, true) => Ok(config.unwrap_or_default()),
        (_, false) => Err("it holds several YAML documents; keep one".to_owned()),
    }
}

/// The path of a key that needs a value and has none. The parser reports such a key without naming it. `in_file` builds
/// a whole file that has the given value in the place of `section`.
fn find_blank_key<T: DeserializeOwned>(section: &Value, in_file: &dyn Fn(Value) -> Value) -> Option<String> {
    section.as_object()?.iter().find_map(|(key, value)| {
        let in_file = |value| in_file(json!({key: value}));
        if value.is_null() {
            let error = T::deserialize(in_file(Value::Null)).err()?;
            return error.to_string().starts_with("invalid type").then(|| key.clone());
        }
        Some(format!("{key}.{}", find_blank_key::<T>(value, &in_file)?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_file_states_the_defaults() {
        assert_eq!(parse_file::<Config>(include_str!("../../config/yardmaster.yaml")), Ok(Config::default()));
    }

    #[test]
    fn a_file_with_no_keys_changes_nothing() {
        for text in ["", "# nothing yet\n", "---\n", "{}", "log:\nworkers:\n"] {
            assert_eq!(parse_file::<Config>(text), Ok(Config::default()), "{text:?}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        let cases = [
            ("namespce: a", "namespce", "line 1"),
            ("workers:\n  timeout: 1s", "timeout", "line 2"),
            ("\ncollector: {interval: 10}", "write it like 10s", "line 2"),
            ("watchPeriod: 0s", "from 1s to 4m", "line 1"),
            ("consoleUrl: https://example.com/console", "may not have a path", "line 1"),
            ("tunnels: {url: 'http://agents.example.com'}", "not an https address", "line 1"),
            ("tunnels: {ca: /etc/ca.crt}", "not a PEM certificate", "line 1"),
            ("tunnels: {ca: '-----BEGIN PRIVATE KEY-----'}", "has a private key", "line 1"),
            ("listen: 8080", "not an address", "line 1"),
            ("defaultCluster: Prod_EU", "not a name", "line 1"),
            ("log: {format: xml}", "xml", "line 1"),
            ("namespce:", "unknown field", "line 1"),
            ("shard:\nnamespace:\n", "has no value", "`namespace`"),
            ("log:\nworkers:\n  probeInterval: # 5s\n", "has no value", "`workers.probeInterval`"),
            ("log: {level: }", "has no value", "`log.level`"),
            ("workers:\n  eks: {servers: ['https://*.eks.amazonaws.com']}", "other people's servers", "line 2"),
            ("workers:\n  eks: {roles: ['*']}", "not a role", "line 2"),
            ("backup: {awsIdentityBuckets: ['s3://backups']}", "not a bucket's URL", "line 1"),
            ("workers: {execPlugins: [{command: aws eks}]}", "under `args`", "line 1"),
            ("workers: {execPlugins: [{command: aws, flags: {region: }}]}", "like --region", "line 1"),
            ("workers: {execPlugins: [{command: aws, env: {A: 'a)|(b'}}]}", "regular expression", "line 1"),
        ];
        for (text, cause, place) in cases {
            let error = parse_file::<Config>(text).unwrap_err();
            assert!(error.contains(cause) && error.contains(place), "{text:?}: {error}");
        }
    }

    #[test]
    fn a_service_account_is_never_a_person() {
        let names = ["ann@example.com", "ann@example.com.evil", "system:admin", "system:serviceaccount:ci:bot"];
        let cases = [
            ("", [true, true, false, false]),
            ("people: '.+@example\\.com'", [true, false, false, false]),
            ("people: '.*'", [true, true, true, false]),
        ];
        for (text, expected) in cases {
            let people = parse_file::<Config>(text).unwrap().people;
            assert_eq!(names.map(|name| people.includes(name)), expected, "{text}");
        }
    }

    #[test]
    fn addresses_may_leave_out_the_host() {
        for (text, expected) in [(":90", "0.0.0.0:90"), ("localhost:90", "127.0.0.1:90"), ("[::1]:90", "[::1]:90")] {
            assert_eq!(text.parse::<Listen>().unwrap().0.to_string(), expected);
        }
    }
}
