//! The presigned URL that EKS takes as a token.

use std::time::Duration;

use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::error::Error;
use super::region::Region;
use super::token::{Expiring, Token};

/// EKS accepts a token for 15 minutes, whatever its `X-Amz-Expires` says. The last minute allows for clock skew.
const TOKEN_LIFETIME: SignedDuration = SignedDuration::from_mins(14);

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// This has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Keys {
    pub key_id: String,
    pub secret_key: String,
    pub session_token: Option<String>,
}

/// A request for the keys' identity that is valid only with this cluster's name. The cluster sends it to STS to learn
/// who signed it, so the hub itself never contacts `region`.
pub fn eks_token(keys: &Expiring<Keys>, cluster: &str, region: &Region, now: Timestamp) -> Result<Token, Error> {
    let mut url = format!("{}?Action=GetCallerIdentity&Version=2011-06-15", region.sts_url());
    let request = SignableRequest::new("GET", &url, [("x-k8s-aws-id", cluster)].into_iter(), SignableBody::empty());

    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(Duration::from_secs(60));
    let Keys { key_id, secret_key, session_token } = keys.value.clone();
    let identity = aws_credential_types::Credentials::new(key_id, secret_key, session_token, None, "pod").into();
    let signer = SigningParams::builder().identity(&identity).region(region.as_str()).name("sts").time(now.into());
    let signer = signer.settings(settings).build().map_err(|_| Error::Signing)?.into();
    let (signed, _) = request.and_then(|request| sign(request, &signer)).map_err(|_| Error::Signing)?.into_parts();

    let (_, mut params) = signed.into_parts();
    // With the signature last, the token is the same as the AWS CLI's.
    params.sort_by_key(|(name, _)| *name == "X-Amz-Signature");
    url.extend(params.iter().map(|(name, value)| format!("&{name}={}", utf8_percent_encode(value, RESERVED))));
    Ok(Token {
        value: format!("k8s-aws-v1.{}", URL_SAFE_NO_PAD.encode(url)),
        expires_at: now.checked_add(TOKEN_LIFETIME).unwrap_or(now).min(keys.expires_at),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What botocore 1.43.62 made for `aws eks get-token`, with the keys, the cluster, the region and the time below.
    const FROM_BOTOCORE: &str = "k8s-aws-v1.\
        aHR0cHM6Ly9zdHMuZXUtd2VzdC0xLmFtYXpvbmF3cy5jb20vP0FjdGlvbj1HZXRDYWxsZXJJZGVudGl0eSZWZXJzaW9uPTIwMTEtMDYt\
        MTUmWC1BbXotQWxnb3JpdGhtPUFXUzQtSE1BQy1TSEEyNTYmWC1BbXotQ3JlZGVudGlhbD1BU0lBRVhBTVBMRSUyRjIwMjYwMzA0JTJG\
        ZXUtd2VzdC0xJTJGc3RzJTJGYXdzNF9yZXF1ZXN0JlgtQW16LURhdGU9MjAyNjAzMDRUMDUwNjA3WiZYLUFtei1FeHBpcmVzPTYwJlgt\
        QW16LVNpZ25lZEhlYWRlcnM9aG9zdCUzQngtazhzLWF3cy1pZCZYLUFtei1TZWN1cml0eS1Ub2tlbj1zZXNzaW9uJTJGdG9rZW4lMkJ3\
        aXRoJTNEc2lnbnMmWC1BbXotU2lnbmF0dXJlPTQzNGI0N2U1ZGE3NzA0OTNkMzJmZTI0MGVmMzIzMTBmZGMxNDgyOWIzY2NjM2ExNTA0\
        MGZjNTYwOGYwYzQ3MmI";

    fn token(keys_expire_at: &str) -> Token {
        let value = Keys {
            key_id: "ASIAEXAMPLE".into(),
            secret_key: "example/secret+key".into(),
            session_token: Some("session/token+with=signs".into()),
        };
        let keys = Expiring { value, expires_at: keys_expire_at.parse().unwrap() };
        let (region, now) = (Region::parse("eu-west-1").unwrap(), "2026-03-04T05:06:07Z".parse().unwrap());
        eks_token(&keys, "prod-eu", &region, now).unwrap()
    }

    #[test]
    fn an_eks_token_is_the_same_as_botocores() {
        assert_eq!(token("2026-03-04T06:00:00Z").value, FROM_BOTOCORE);
    }

    #[test]
    fn an_eks_token_lasts_14_minutes_or_until_its_keys_expire() {
        assert_eq!(token("2026-03-04T06:00:00Z").expires_at.to_string(), "2026-03-04T05:20:07Z");
        assert_eq!(token("2026-03-04T05:10:00Z").expires_at.to_string(), "2026-03-04T05:10:00Z");
    }
}
