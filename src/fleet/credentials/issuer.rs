//! Who issues a worker's logins, if its Secret asks for a command: a listed plugin, or the hub's cloud identity.
//!
//! Either acts as the hub, so its token goes only to a server that the hub's config lists for it.

use super::cloud_tool;
use super::endpoint::Endpoint;
use super::exec::{Exec, Refusal};
use super::login::{ExpiringLogin, Login};
use super::plugin::Plugin;
use crate::cloud::{PodIdentity, TokenRequest};
use crate::runtime::config::{Server, Workers};

#[derive(PartialEq)]
pub enum Issuer {
    Plugin(Plugin),
    Cloud(TokenRequest),
}

impl Issuer {
    /// A plugin whose entry allows both the command and the server comes first.
    pub fn choose(exec: &Exec, endpoint: &Endpoint, config: &Workers) -> Result<Self, Refusal> {
        let server = endpoint.verified_server().ok_or(Refusal::Unverified)?;
        if let Ok(invocation) = exec.validate(config.exec_plugins.iter().filter(|it| it.0.servers.allow(&server))) {
            return Ok(Self::Plugin(Plugin::new(invocation, endpoint.cluster_info(), config.exec_timeout.0)));
        }
        let refusal = exec.validate(&config.exec_plugins).err();
        let refusal =
            refusal.unwrap_or_else(|| unlisted_server("the `servers` of its entry in workers.execPlugins", &server));
        let request = cloud_tool::recognise(exec, endpoint.server.host().unwrap_or_default());
        match request.map(|request| request.and_then(|request| check_listed(request, &server, config))) {
            Some(Ok(request)) => Ok(Self::Cloud(request)),
            Some(Err(for_the_cloud)) if refusal.is_for_lack_of_an_entry() => Err(for_the_cloud),
            _ => Err(refusal),
        }
    }

    /// The error is a message for the status.
    pub async fn issue(&self) -> Result<ExpiringLogin, String> {
        match self {
            Self::Plugin(plugin) => plugin.run().await.map_err(|failure| plugin.explain(&failure)),
            Self::Cloud(request) => {
                // Boxed, so that the task of a worker without a cloud does not carry this future's size.
                let token = Box::pin(PodIdentity::of_this_process().token(request)).await;
                let token = token.map_err(|error| error.to_string())?;
                let login = Login { token: Some(token.value), certificate: None, key: None };
                Ok(ExpiringLogin { login, expires_at: Some(token.expires_at) })
            }
        }
    }
}

fn check_listed(request: TokenRequest, server: &Server, config: &Workers) -> Result<TokenRequest, Refusal> {
    let (servers, list) = match request {
        TokenRequest::Eks { .. } => (&config.eks.servers, "workers.eks.servers"),
        TokenRequest::Gke { .. } => (&config.gke.servers, "workers.gke.servers"),
        TokenRequest::Aks => (&config.aks.servers, "workers.aks.servers"),
    };
    match &request {
        _ if !servers.allow(server) => Err(unlisted_server(list, server)),
        TokenRequest::Eks { role: Some(role), .. } if !config.eks.roles.iter().any(|it| it.matches(role)) => {
            Err(Refusal::UnlistedRole { list: "workers.eks.roles", entry: role.as_str().to_owned() })
        }
        TokenRequest::Gke { service_account: Some(account) } if !config.gke.service_accounts.contains(account) => {
            Err(Refusal::UnlistedRole { list: "workers.gke.serviceAccounts", entry: account.as_str().to_owned() })
        }
        _ => Ok(request),
    }
}

fn unlisted_server(list: &'static str, server: &Server) -> Refusal {
    Refusal::UnlistedServer { list, entry: server.to_string() }
}
