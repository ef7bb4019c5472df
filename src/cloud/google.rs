//! Google's access tokens: the pod's own, from GKE's metadata server, and those of an account that it impersonates.

use jiff::Timestamp;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, Request, Url};
use serde::Deserialize;
use serde_json::json;

use super::error::{Error, Service};
use super::http::{Http, post};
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

pub async fn pod_token(http: &Http, variables: &Variables) -> Result<Token, Error> {
    let (mut request, asked_at) = (Request::new(Method::GET, metadata_url(variables)?), Timestamp::now());
    request.headers_mut().insert("metadata-flavor", HeaderValue::from_static("Google"));
    Token::from_oauth_reply(METADATA_SERVER, &http.send(METADATA_SERVER, request).await?, asked_at)
}

pub async fn impersonate(
    http: &Http,
    variables: &Variables,
    pod_token: &str,
    account: &ServiceAccount,
) -> Result<Token, Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Reply {
        access_token: String,
        expire_time: Timestamp,
    }
    let mut request = post(iam_url(variables, account)?, "application/json", json!({"scope": SCOPES}).to_string());
    let bearer = HeaderValue::try_from(format!("Bearer {pod_token}")).map_err(|_| Error::Malformed(METADATA_SERVER))?;
    request.headers_mut().insert(AUTHORIZATION, bearer);
    let reply: Reply = serde_json::from_slice(&http.send(IAM, request).await?).map_err(|_| Error::Malformed(IAM))?;
    Token::new(IAM, reply.access_token, reply.expire_time)
}

/// The default is an address, since a pod would look a name up under each of its search domains first.
fn metadata_url(variables: &Variables) -> Result<Url, Error> {
    const HOST: &str = "GCE_METADATA_HOST";
    let path = ["computeMetadata", "v1", "instance", "service-accounts", "default", "token"];
    let host = Some(variables.get(HOST).unwrap_or("169.254.169.254")).filter(|host| !host.contains('/'));
    let mut url =
        host.and_then(|host| join_url(&format!("http://{host}"), &path)).ok_or(Error::InvalidVariable(HOST))?;
    url.query_pairs_mut().append_pair("scopes", &SCOPES.join(","));
    Ok(url)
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
        let metadata = "http://169.254.169.254/computeMetadata/v1/instance/service-accounts/default/token?scopes=";
        assert!(metadata_url(&variables).unwrap().as_str().starts_with(metadata));
        assert_eq!(
            iam_url(&variables, &account).unwrap().as_str(),
            "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/a@b.example:generateAccessToken"
        );
    }
}
