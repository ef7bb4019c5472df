//! The console's config file. `config/console.yaml` explains each key.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Url;
use serde::Deserialize;

use crate::runtime::config::{self, Config, ConsoleUrl, Listen, Log, LongInterval, Name};
use crate::ui::security::is_loopback;

const MAX_SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ConsoleConfig {
    pub url: Option<ConsoleUrl>,
    pub listen: Listen,
    pub kubeconfig: Option<PathBuf>,
    pub namespace: Name,
    pub secrets_folder: PathBuf,
    pub session_lifetime: LongInterval,
    pub oidc: Option<Oidc>,
    pub log: Log,
}

impl Default for ConsoleConfig {
    fn default() -> Self {
        Self {
            url: None,
            listen: Listen((Ipv4Addr::UNSPECIFIED, 8080).into()),
            kubeconfig: None,
            namespace: Config::default().namespace,
            secrets_folder: "/etc/yardmaster-secrets".into(),
            session_lifetime: LongInterval(Duration::from_secs(3600)),
            oidc: None,
            log: Log::default(),
        }
    }
}

/// The keys for claims have the meaning and the defaults of an API server's `--oidc-…` flags.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Oidc {
    pub issuer_url: String,
    pub client_id: String,
    pub scopes: Vec<String>,
    pub username_claim: String,
    pub username_prefix: Option<String>,
    pub groups_claim: Option<String>,
    pub groups_prefix: Option<String>,
    pub required_claims: BTreeMap<String, String>,
}

impl Default for Oidc {
    fn default() -> Self {
        Self {
            issuer_url: String::new(),
            client_id: String::new(),
            scopes: vec!["email".to_owned(), "profile".to_owned()],
            username_claim: "sub".to_owned(),
            username_prefix: None,
            groups_claim: None,
            groups_prefix: None,
            required_claims: BTreeMap::new(),
        }
    }
}

impl ConsoleConfig {
    pub fn load(path: &Path) -> Result<Self, config::Error> {
        config::load_file(path)
    }

    /// The console's address and its provider, if they are there and safe to use.
    pub(super) fn checked(&self) -> Result<(Url, Oidc), String> {
        let oidc = self.oidc.clone().filter(|oidc| !oidc.issuer_url.is_empty() && !oidc.client_id.is_empty());
        let oidc =
            oidc.ok_or("the console needs a provider to sign people in: set oidc.issuerUrl and oidc.clientId")?;
        let url =
            self.url.as_ref().ok_or("set url to the console's address, such as https://yardmaster.example.com")?;
        secure_url("oidc.issuerUrl", &oidc.issuer_url)?;
        if self.session_lifetime.0 > MAX_SESSION_LIFETIME {
            return Err("sessionLifetime is over 12h, and a session cannot be revoked: shorten it".to_owned());
        }
        Ok((secure_url("url", &url.0)?, oidc))
    }
}

/// Sessions, codes and keys travel over it, so plain HTTP will do only on this machine. An error calls it `what`.
pub fn secure_url(what: &str, text: &str) -> Result<Url, String> {
    let is_secure = |url: &Url| url.scheme() == "https" || url.scheme() == "http" && is_loopback(url.authority());
    Url::parse(text).ok().filter(is_secure).ok_or_else(|| format!("{what} must begin with https://, but is {text:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str) -> Result<(), String> {
        config::parse_file::<ConsoleConfig>(text)?.checked().map(drop)
    }

    #[test]
    fn the_shipped_file_states_the_defaults_beside_its_examples() {
        let shipped: ConsoleConfig = config::parse_file(include_str!("../../../config/console.yaml")).unwrap();
        let (_, oidc) = shipped.checked().unwrap();
        assert_eq!(Oidc { issuer_url: String::new(), client_id: String::new(), ..oidc }, Oidc::default());
        assert_eq!(ConsoleConfig { url: None, oidc: None, ..shipped }, ConsoleConfig::default());
    }

    #[test]
    fn a_config_that_is_unsafe_or_lacks_a_provider_is_refused_with_the_fix() {
        let good = "url: https://ym.test\noidc: {issuerUrl: 'https://id.test', clientId: ym}\n";
        assert_eq!(check(good), Ok(()));
        assert_eq!(check(&good.replace("https://ym.test", "http://127.0.0.1:1")), Ok(()));
        let cases = [
            ("url: https://ym.test".to_owned(), "needs a provider"),
            (good.replace(", clientId: ym", ""), "oidc.clientId"),
            (good.replace("url: https://ym.test", ""), "set url"),
            (good.replace("https://ym", "http://ym"), "url must begin with https://"),
            (good.replace("https://id", "http://id"), "oidc.issuerUrl must begin with https://"),
            (good.replace("issuerUrl", "issuerURL"), "unknown field"),
            (format!("{good}sessionLifetime: 24h"), "shorten it"),
        ];
        for (text, expected) in cases {
            assert!(check(&text).is_err_and(|error| error.contains(expected)), "{text}: {:?}", check(&text));
        }
    }
}
