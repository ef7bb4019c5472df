//! Entra's access token for AKS, in exchange for the pod's federated token.

use std::sync::Arc;

use reqsign_azure_storage::{Credential, WorkloadIdentityCredentialProvider};
use reqwest::Url;

use super::error::{Error, Service};
use super::exchange::{Exchange, timestamp};
use super::http::Http;
use super::token::Token;
use super::variables::Variables;

/// The application that stands for every AKS cluster. It is the only audience that the hub asks a token for.
pub const AKS_SERVER_ID: &str = "6dae42f8-4368-4678-94ff-3960e28e3630";

const TOKEN_FILE: &str = "AZURE_FEDERATED_TOKEN_FILE";

const ENTRA: Service = Service {
    name: "Microsoft Entra",
    advice: "give the managed identity a federated credential for the hub's ServiceAccount, and check its client id",
};

pub async fn pod_token(http: &Arc<Http>, variables: &Variables) -> Result<Token, Error> {
    required(variables, TOKEN_FILE)?;
    let provider = WorkloadIdentityCredentialProvider::new()
        .with_authority_host(authority(variables)?)
        .with_tenant_id(required(variables, "AZURE_TENANT_ID")?)
        .with_client_id(required(variables, "AZURE_CLIENT_ID")?)
        .with_subject_token(variables.read_token_file(TOKEN_FILE).await?)
        .with_scope(format!("{AKS_SERVER_ID}/.default"));
    match &Exchange::new(http, ENTRA).run(provider).await? {
        Credential::BearerToken { token, expires_in } => Token::new(ENTRA, token, timestamp(*expires_in)),
        _ => Err(Error::Malformed(ENTRA)),
    }
}

fn authority(variables: &Variables) -> Result<Url, Error> {
    variables.url("AZURE_AUTHORITY_HOST", "https://login.microsoftonline.com", &[])
}

fn required<'a>(variables: &'a Variables, variable: &'static str) -> Result<&'a str, Error> {
    let fix = "label it azure.workload.identity/use=true, annotate its ServiceAccount with the client id";
    variables.get(variable).ok_or(Error::NoIdentity { cloud: "Azure", variable, fix })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_authority_is_the_public_clouds_unless_the_pod_names_another() {
        for (set, host) in [("", "login.microsoftonline.com"), ("https://login.example.us/", "login.example.us")] {
            let variables = Variables::new([("AZURE_AUTHORITY_HOST", set)]);
            assert_eq!(authority(&variables).unwrap().as_str(), format!("https://{host}/"));
        }
    }
}
