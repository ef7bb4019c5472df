//! The agent's Secret: its invitation, and the credentials that it adds. Each is stored before the hub hears of it, so
//! that no crash leaves the hub with a credential which the agent has lost.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;

use crate::api::names::is_short_object_name;
use crate::runtime::client::{Client, Collection};
use crate::runtime::config::TunnelUrl;
use crate::runtime::object::Key;
use crate::runtime::secrets::random_token;
use crate::tunnel::invitation::{HubAddress, INVITATION_KEY, WORKER_KEY, text_of, with_entries};
use crate::tunnel::protocol::MAX_CREDENTIALS;
use crate::tunnel::record::digest;

/// One on each line, the newest first.
const CREDENTIALS_KEY: &str = "credentials";

/// The digest of the invitation that the credentials came from. Another invitation may be another hub's, which must not
/// be shown them.
const CREDENTIALS_FOR_KEY: &str = "credentials-for";

pub struct Settings {
    pub hub: HubAddress,
    pub worker: String,
    pub invitation: String,
    /// The newest first.
    pub credentials: Vec<String>,
    secret: Arc<Secret>,
}

impl Settings {
    fn read(secret: Arc<Secret>) -> Result<Self, String> {
        let lacks = |key| format!("it has no valid `{key}`: apply what `yardmaster cluster invite` prints");
        let mut hub = HubAddress::read(&secret).ok_or_else(|| lacks("url"))?;
        hub.url = TunnelUrl::try_from(hub.url)?.0;
        let worker = text_of(&secret, WORKER_KEY).filter(|name| is_short_object_name(name));
        let invitation = text_of(&secret, INVITATION_KEY).ok_or_else(|| lacks(INVITATION_KEY))?;
        let are_current = text_of(&secret, CREDENTIALS_FOR_KEY) == Some(digest(&invitation));
        let lines = text_of(&secret, CREDENTIALS_KEY).filter(|_| are_current).unwrap_or_default();
        let credentials = lines.split_whitespace().map(str::to_owned).collect();
        Ok(Self { hub, worker: worker.ok_or_else(|| lacks(WORKER_KEY))?, invitation, credentials, secret })
    }

    fn with_credential(&self, newest: String) -> Secret {
        let all = Vec::from_iter([newest].into_iter().chain(self.credentials.iter().cloned()).take(MAX_CREDENTIALS));
        let (lines, invitation) = (all.join("\n"), digest(&self.invitation));
        with_entries((*self.secret).clone(), [(CREDENTIALS_KEY, &*lines), (CREDENTIALS_FOR_KEY, &*invitation)])
    }
}

pub struct Store {
    secrets: Collection,
    key: Key,
}

impl Store {
    pub fn new(client: &Client, key: Key) -> Self {
        Self { secrets: client.objects::<Secret>(&key.namespace), key }
    }

    pub async fn read_with_a_credential(&self) -> Result<Settings, String> {
        let settings = self.read().await?;
        if settings.credentials.is_empty() { self.add_credential(&settings).await } else { Ok(settings) }
    }

    /// Adds none if an earlier try has, so that failures cannot push the `accepted` credential out of the list.
    pub async fn add_credential_after(&self, accepted: &Settings) -> Result<Settings, String> {
        match self.read().await? {
            now if now.invitation != accepted.invitation => Err("the Secret has another invitation now".to_owned()),
            now if now.credentials == accepted.credentials => self.add_credential(&now).await,
            now => Ok(now),
        }
    }

    async fn read(&self) -> Result<Settings, String> {
        let found = self.secrets.get(&self.key.name).await.map_err(|error| error.to_string());
        let secret = found.and_then(|found| found.ok_or_else(|| "it does not exist".to_owned()));
        secret.and_then(Settings::read).map_err(|why| format!("cannot use Secret {}: {why}", self.key))
    }

    async fn add_credential(&self, settings: &Settings) -> Result<Settings, String> {
        let changed = settings.with_credential(random_token().map_err(|error| error.to_string())?);
        let stored = self.secrets.replace(&changed).await;
        Settings::read(stored.map_err(|error| format!("cannot store a credential in Secret {}: {error}", self.key))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn invited(url: &str) -> Result<Settings, String> {
        let entries = [("url", url), (WORKER_KEY, "edge\n"), (INVITATION_KEY, "first")];
        Settings::read(with_entries(Secret::default(), entries).into())
    }

    #[test]
    fn the_newest_credentials_are_kept_until_another_invitation_comes() {
        let mut settings = invited("https://hub.example.com/\n").unwrap();
        for number in 0..100 {
            settings = Settings::read(settings.with_credential(number.to_string()).into()).unwrap();
        }
        assert_eq!((&*settings.hub.url, &*settings.worker), ("https://hub.example.com", "edge"));
        assert_eq!(settings.credentials, Vec::from_iter((36..100).rev().map(|number| number.to_string())));

        let invited_again = with_entries((*settings.secret).clone(), [(INVITATION_KEY, "second")]);
        assert!(Settings::read(invited_again.into()).unwrap().credentials.is_empty());
    }

    #[test]
    fn an_agent_never_dials_without_tls() {
        assert!(invited("http://hub.example.com").is_err_and(|why| why.contains("https://")));
    }
}
