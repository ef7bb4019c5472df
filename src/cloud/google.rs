//! Google's access tokens: the pod's own, from GKE's metadata server, and those of an account that it impersonates.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use reqsign_google::{
    Credential, ServiceAccountImpersonationCredentialProvider, ServiceAccountImpersonationGrant,
    TokenCredentialProvider, VmMetadataCredentialProvider,
};
use reqwest::Url;

use super::error::{Error, Service};
use super::exchange::{Exchange, timestamp};
use super::http::Http;
use super::token::Token;
use super::variables::{Variables, join_url};
use crate::runtime::config::ServiceAccount;

const METADATA_SERVER: Service = Service {
    name: "GKE's metadata server",
    advice: "check the workload identity of the hub's ServiceAccount, and its role roles/iam.workloadIdentityUser",
};
const IAM: Service = Service {
    name: "Google's IAM Credentials API",
    advice: "give the hub's identity the role roles/iam.serviceAccountTokenCreator on the worker's service account",
};

/// Without the second, a worker knows the account only by its number, and a binding to its address does not apply.
const SCOPES: [&str; 2] =
    ["https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/userinfo.email"];

pub async fn pod_token(http: &Arc<Http>, variables: &Variables) -> Result<Token, Error> {
    let provider = VmMetadataCredentialProvider::new().with_endpoint(metadata_host(variables)?);
    token_of(METADATA_SERVER, &Exchange::new(http, METADATA_SERVER).run(provider.with_scope(SCOPES.join(","))).await?)
}

pub async fn impersonate(
    http: &Arc<Http>,
    variables: &Variables,
    pod_token: &Token,
    account: &ServiceAccount,
) -> Result<Token, Error> {
    let left = Duration::try_from(Timestamp::now().duration_until(pod_token.expires_at)).map_err(|_| Error::Expired)?;
    let provider = ServiceAccountImpersonationCredentialProvider::new(
        TokenCredentialProvider::new(&pod_token.value).with_expires_in(left),
        ServiceAccountImpersonationGrant::new(account.as_str(), SCOPES),
    );
    token_of(IAM, &Exchange::new(http, IAM).sent_to(iam_url(variables, account)?).run(provider).await?)
}

fn token_of(service: Service, credential: &Credential) -> Result<Token, Error> {
    let token = credential.token().ok_or(Error::Malformed(service))?;
    Token::new(service, token.access_token(), timestamp(token.expires_at()))
}

/// The default is an address, since a pod would look a name up under each of its search domains first.
fn metadata_host(variables: &Variables) -> Result<&str, Error> {
    const HOST: &str = "GCE_METADATA_HOST";
    let is_a_host = |host: &&str| !host.contains('/') && join_url(&format!("http://{host}"), &[]).is_some();
    Some(variables.get(HOST).unwrap_or("169.254.169.254")).filter(is_a_host).ok_or(Error::InvalidVariable(HOST))
}

fn iam_url(variables: &Variables, account: &ServiceAccount) -> Result<Url, Error> {
    let method = format!("{}:generateAccessToken", account.as_str());
    let path = ["v1", "projects", "-", "serviceAccounts", &method];
    variables.url("CLOUDSDK_API_ENDPOINT_OVERRIDES_IAMCREDENTIALS", "https://iamcredentials.googleapis.com", &path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_addresses_are_googles() {
        let (variables, account) = (Variables::new([("HOME", "/")]), "a@b.example".to_owned().try_into().unwrap());
        assert_eq!(metadata_host(&variables), Ok("169.254.169.254"));
        assert_eq!(
            iam_url(&variables, &account).unwrap().as_str(),
            "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/a@b.example:generateAccessToken"
        );
    }
}
