//! AWS keys: the pod's own, from IRSA or EKS Pod Identity, and those of a role that it assumes.

use jiff::Timestamp;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, Request, Url};
use serde::Deserialize;

use super::error::{Error, Service};
use super::http::{Http, post_form};
use super::region::Region;
use super::sigv4::{self, Keys};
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
const STS_VERSION: &str = "2011-06-15";

/// As in Amazon's SDKs, IRSA comes first if the pod has both.
pub async fn pod_keys(http: &Http, variables: &Variables) -> Result<Expiring<Keys>, Error> {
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
    http: &Http,
    variables: &Variables,
    keys: &Keys,
    role: &Role,
) -> Result<Expiring<Keys>, Error> {
    let fields = [
        ("Action", "AssumeRole"),
        ("Version", STS_VERSION),
        ("RoleArn", role.as_str()),
        ("RoleSessionName", SESSION_NAME),
    ];
    let mut request = post_form(sts_url(variables)?, &fields);
    sigv4::authorize(&mut request, keys, &pod_region(variables)?, Timestamp::now())?;
    ask_sts(http, STS_FOR_A_ROLE, request).await
}

pub fn pod_region(variables: &Variables) -> Result<Region, Error> {
    let found = ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().find_map(|name| Some((name, variables.get(name)?)));
    found.map_or(Ok(Region::default()), |(name, region)| Region::parse(region).ok_or(Error::InvalidVariable(name)))
}

/// Keys from one region's STS work in the others too, so no kubeconfig has a say in where the pod's token goes.
fn sts_url(variables: &Variables) -> Result<Url, Error> {
    variables.url("AWS_ENDPOINT_URL_STS", &pod_region(variables)?.sts_url(), &[])
}

async fn keys_from_web_identity(http: &Http, variables: &Variables, role: &str) -> Result<Expiring<Keys>, Error> {
    let token = variables.read_token_file(WEB_IDENTITY_TOKEN_FILE).await?;
    let fields = [
        ("Action", "AssumeRoleWithWebIdentity"),
        ("Version", STS_VERSION),
        ("RoleArn", role),
        ("RoleSessionName", variables.get("AWS_ROLE_SESSION_NAME").unwrap_or(SESSION_NAME)),
        ("WebIdentityToken", &token),
    ];
    ask_sts(http, STS_FOR_THE_POD, post_form(sts_url(variables)?, &fields)).await
}

async fn keys_from_agent(http: &Http, variables: &Variables, url: &str) -> Result<Expiring<Keys>, Error> {
    let mut request = Request::new(Method::GET, variables.url(AGENT_URL, url, &[])?);
    let token = HeaderValue::try_from(variables.read_token_file(AGENT_TOKEN_FILE).await?);
    request.headers_mut().insert(AUTHORIZATION, token.map_err(|_| Error::InvalidVariable(AGENT_TOKEN_FILE))?);
    let reply = http.send(AGENT, request).await?;
    serde_json::from_slice(&reply).ok().and_then(IssuedKeys::validate).ok_or(Error::Malformed(AGENT))
}

async fn ask_sts(http: &Http, service: Service, request: Request) -> Result<Expiring<Keys>, Error> {
    #[derive(Deserialize)]
    struct Reply {
        #[serde(rename = "AssumeRoleResult", alias = "AssumeRoleWithWebIdentityResult")]
        session: Session,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Session {
        credentials: IssuedKeys,
    }
    let reply: Option<Reply> = quick_xml::de::from_reader(http.send(service, request).await?.as_slice()).ok();
    reply.and_then(|reply| reply.session.credentials.validate()).ok_or(Error::Malformed(service))
}

/// Keys as STS and the agent write them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct IssuedKeys {
    access_key_id: String,
    secret_access_key: String,
    #[serde(alias = "Token")]
    session_token: Option<String>,
    expiration: String,
}

impl IssuedKeys {
    fn validate(self) -> Option<Expiring<Keys>> {
        let trim = |text: String| text.trim().to_owned();
        let keys = Keys {
            key_id: trim(self.access_key_id),
            secret_key: trim(self.secret_access_key),
            session_token: self.session_token.map(trim),
        };
        let is_valid =
            [&keys.key_id, &keys.secret_key].into_iter().chain(&keys.session_token).all(|it| fits_a_header(it));
        is_valid.then_some(Expiring { value: keys, expires_at: self.expiration.trim().parse().ok()? })
    }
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
