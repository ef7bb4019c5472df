//! `yardmaster cluster invite`.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::account::{self, Account, apply};
use super::{agent_manifests, registration};
use crate::cli::cluster_access::ClusterArgs;
use crate::cli::error::Error;
use crate::cli::flag_values;
use crate::cli::output::Format;
use crate::cli::terminal::{print, print_stderr};
use crate::operations::lookup::{self, failed_to};
use crate::runtime::client::Client;
use crate::runtime::conditions::whole_seconds;
use crate::runtime::config::Name;
use crate::tunnel::{AgentRecord, HubAddress, Invitation, SETTINGS_SECRET, agent_image};

const MAX_VALIDITY: SignedDuration = SignedDuration::from_hours(30 * 24);

/// Register a worker that the hub cannot reach, and print the manifests of an agent that dials the hub.
///
/// The manifests hold an invitation, which works once, and only for this name. Until then, keep them as you would a
/// password. Run the command again for a new invitation.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  yardmaster cluster invite edge-7 -l tier=edge | kubectl --context edge-7 apply -f -"
)]
pub struct Args {
    /// The worker's name
    name: Name,
    /// A label for placement policies and freezes. It may be repeated.
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = flag_values::name_and_value)]
    label: Vec<(String, String)>,
    /// Confine the hub to these namespaces of the worker
    #[arg(long, value_delimiter = ',', value_name = "NAME,…")]
    namespaces: Vec<Name>,
    /// How long the invitation is valid, up to 720h
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = flag_values::duration)]
    valid_for: SignedDuration,
    /// The agent's image [default: the hub's tunnels.agentImage]
    #[arg(long, value_name = "IMAGE")]
    image: Option<String>,
    /// A proxy through which the agent reaches the hub
    #[arg(long, value_name = "URL", value_parser = proxy_url)]
    https_proxy: Option<reqwest::Url>,
    /// Replace the agent or the kubeconfig of a worker that has this name. It is not Ready until the new agent
    /// connects.
    #[arg(long)]
    replace: bool,
}

impl Args {
    pub async fn run(&self, hub: &ClusterArgs) -> Result<(), Error> {
        if !self.valid_for.is_positive() || self.valid_for > MAX_VALIDITY {
            return Err("--valid-for must be more than 0s, and at most 720h".into());
        }
        let (client, namespace, name) = (hub.client().await?, &hub.hub_namespace.0, &self.name.0);
        let (address, image) = self.read_hub_settings(&client, namespace).await?;
        let existing = registration::find_existing(&client, name, namespace, &self.namespaces).await?;
        let is_in_use =
            |secret: &Arc<Secret>| !matches!(AgentRecord::read(secret), Some(Ok(AgentRecord::Invited { .. })));
        if existing.secret.as_ref().is_some_and(is_in_use) && !self.replace {
            return Err(format!("worker {name} is registered already: choose another name, or pass --replace").into());
        }

        let expires_at = whole_seconds(Timestamp::now() + self.valid_for).0;
        let invitation = Invitation::new(name, expires_at)?;
        let account = Account::new(name, self.namespaces.iter().map(|name| name.0.clone()).collect())?;
        let secret = invitation.agent_secret(account::NAMESPACE, &address);
        let agent = agent_manifests::manifests(name, &account.name, secret, &image, self.https_proxy.as_ref());
        let manifests = Format::Yaml.manifests(account.manifests.iter().chain(&agent))?;

        self.register(&client, namespace, &invitation, existing.secret).await?;
        print(&manifests)?;
        print_stderr(&format!("worker {name} is invited until {expires_at}. See it join: yardmaster cluster list"));
        Ok(())
    }

    async fn read_hub_settings(&self, client: &Client, namespace: &str) -> Result<(HubAddress, String), Error> {
        let settings = lookup::get::<Secret>(client, namespace, SETTINGS_SECRET).await?;
        let address = settings.as_deref().and_then(HubAddress::read).ok_or_else(|| {
            format!(
                "the hub in namespace {namespace} accepts no agents: set tunnels.enabled and tunnels.url in the \
                 chart's values, or tunnels.url in its config"
            )
        })?;
        let image = self.image.clone().or_else(|| agent_image(settings.as_deref()?));
        Ok((address, image.ok_or("the hub's config has no tunnels.agentImage: set it, or pass --image")?))
    }

    async fn register(
        &self,
        client: &Client,
        namespace: &str,
        invitation: &Invitation,
        existing: Option<Arc<Secret>>,
    ) -> Result<(), Error> {
        if let Some(confined) = registration::confined_worker(&self.name.0, &self.namespaces) {
            apply(client, &confined).await?;
        }
        let mut secret = existing.as_deref().cloned().unwrap_or_default();
        secret.labels_mut().extend(self.label.iter().cloned());
        // It would keep a copy of the kubeconfig that is replaced.
        secret.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
        let (secret, secrets) = (invitation.hub_secret(secret)?, client.objects::<Secret>(namespace));
        let written = match existing {
            Some(_) => secrets.replace(&secret).await,
            None => secrets.create(&secret).await,
        };
        written.map(drop).map_err(failed_to(format!("store the invitation in Secret {namespace}/{}", self.name.0)))
    }
}

/// `proxy:3128` is a valid URL too, whose scheme is `proxy`.
fn proxy_url(text: &str) -> Result<reqwest::Url, &'static str> {
    let url = reqwest::Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or("write it like http://proxy.example.com:3128")
}
