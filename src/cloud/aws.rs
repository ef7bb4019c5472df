//! AWS keys: the pod's own, from IRSA or EKS Pod Identity, and those of a role that it assumes.

use std::sync::Arc;

use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential, ECSCredentialProvider,
    RequestSigner, StaticCredentialProvider,
};
use reqsign_core::Signer;
use reqwest::Url;

use super::error::{Error, Service};
use super::exchange::{Exchange, timestamp};
use super::http::Http;
use super::region::Region;
use super::sigv4::Keys;
use super::token::{Expiring, fits_a_header};
use super::variables::Variables;
use crate::runtime::config::Role;

const WEB_IDENTITY_TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const AGENT_URL: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
const AGENT_TOKEN_FILE: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";

const STS_FOR_THE_POD: Service =
    Service { name: "AWS STS", advice: "let the hub's ServiceAccount assume its role, in that role's trust policy" };
const STS_FOR_A_ROLE: Service = Service {
    name: "AWS STS",
    advice: "allow the hub's role sts:AssumeRole and sts:TagSession on the worker's role, and in its trust policy",
};
const AGENT: Service = Service {
    name: "the EKS Pod Identity agent",
    advice: "check the Pod Identity association of the hub's ServiceAccount, and its role's trust policy",
};

/// CloudTrail and the worker's audit log show this name.
const SESSION_NAME: &str = "yardmaster";

/// As in Amazon's SDKs, IRSA comes first if the pod has both.
pub async fn pod_keys(http: &Arc<Http>, variables: &Variables) -> Result<Expiring<Keys>, Error> {
    match (variables.get("AWS_ROLE_ARN"), variables.get(AGENT_URL)) {
        (Some(role), _) if variables.get(WEB_IDENTITY_TOKEN_FILE).is_some() => {
            keys_from_web_identity(http, variables, role).await
        }
        (_, Some(url)) => keys_from_agent(http, variables, url).await,
        _ => Err(Error::NoIdentity {
            cloud: "AWS",
            variable: "AWS_WEB_IDENTITY_TOKEN_FILE or AWS_CONTAINER_CREDENTIALS_FULL_URI",
            fix: "give its ServiceAccount a role, with IRSA or EKS Pod Identity",
        }),
    }
}

pub async fn assume_role(
    http: &Arc<Http>,
    variables: &Variables,
    keys: &Keys,
    role: &Role,
) -> Result<Expiring<Keys>, Error> {
    let (exchange, region) = (Exchange::new(http, STS_FOR_A_ROLE), pod_region(variables)?);
    let own = StaticCredentialProvider::new(&keys.key_id, &keys.secret_key);
    let own = keys.session_token.iter().fold(own, |own, token| own.with_session_token(token));
    let signer = Signer::new(exchange.context(), own, RequestSigner::new("sts", region.as_str()));
    let provider = AssumeRoleCredentialProvider::new(role.as_str().to_owned(), signer)
        .with_role_session_name(SESSION_NAME.to_owned())
        .with_region(region.as_str().to_owned())
        .with_sts_endpoint(sts_url(variables)?);
    validate(exchange.run(provider).await?).ok_or(Error::Malformed(STS_FOR_A_ROLE))
}

pub fn pod_region(variables: &Variables) -> Result<Region, Error> {
    let found = ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().find_map(|name| Some((name, variables.get(name)?)));
    found.map_or(Ok(Region::default()), |(name, region)| Region::parse(region).ok_or(Error::InvalidVariable(name)))
}

/// Keys from one region's STS work in the others too, so no kubeconfig has a say in where the pod's token goes.
fn sts_url(variables: &Variables) -> Result<Url, Error> {
    variables.url("AWS_ENDPOINT_URL_STS", &pod_region(variables)?.sts_url(), &[])
}

async fn keys_from_web_identity(http: &Arc<Http>, variables: &Variables, role: &str) -> Result<Expiring<Keys>, Error> {
    let provider = AssumeRoleWithWebIdentityCredentialProvider::new()
        .with_role_arn(role)
        .with_role_session_name(variables.get("AWS_ROLE_SESSION_NAME").unwrap_or(SESSION_NAME).to_owned())
        .with_subject_token(variables.read_token_file(WEB_IDENTITY_TOKEN_FILE).await?)
        .with_sts_endpoint(sts_url(variables)?);
    validate(Exchange::new(http, STS_FOR_THE_POD).run(provider).await?).ok_or(Error::Malformed(STS_FOR_THE_POD))
}

async fn keys_from_agent(http: &Arc<Http>, variables: &Variables, url: &str) -> Result<Expiring<Keys>, Error> {
    let provider = ECSCredentialProvider::new()
        .with_endpoint(variables.url(AGENT_URL, url, &[])?)
        .with_auth_token(variables.read_token_file(AGENT_TOKEN_FILE).await?);
    validate(Exchange::new(http, AGENT).run(provider).await?).ok_or(Error::Malformed(AGENT))
}

fn validate(issued: Credential) -> Option<Expiring<Keys>> {
    let trim = |text: &String| text.trim().to_owned();
    let keys = Keys {
        key_id: trim(&issued.access_key_id),
        secret_key: trim(&issued.secret_access_key),
        session_token: issued.session_token.as_ref().map(trim).filter(|token| !token.is_empty()),
    };
    let is_valid = [&keys.key_id, &keys.secret_key].into_iter().chain(&keys.session_token).all(|it| fits_a_header(it));
    is_valid.then_some(Expiring { value: keys, expires_at: timestamp(issued.expires_in)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pods_variables_choose_its_sts() {
        let cases = [
            (("HOME", "/"), Ok("https://sts.us-east-1.amazonaws.com/")),
            (("AWS_REGION", "eu-west-1"), Ok("https://sts.eu-west-1.amazonaws.com/")),
            (("AWS_DEFAULT_REGION", "cn-north-1"), Ok("https://sts.cn-north-1.amazonaws.com.cn/")),
            (("AWS_ENDPOINT_URL_STS", "https://sts.example.com"), Ok("https://sts.example.com/")),
            (("AWS_ENDPOINT_URL_STS", "sts.example.com"), Err(Error::InvalidVariable("AWS_ENDPOINT_URL_STS"))),
            (("AWS_REGION", "Ireland"), Err(Error::InvalidVariable("AWS_REGION"))),
        ];
        for (variable, expected) in cases {
            assert_eq!(sts_url(&Variables::new([variable])).map(String::from), expected.map(String::from));
        }
    }
}
