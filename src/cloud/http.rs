//! Requests to a cloud's services, bounded in time and size.

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use reqwest::{Client, Request, StatusCode, Url};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::error::{Error, Service};
use crate::runtime::tls;

const DEADLINE: Duration = Duration::from_secs(10);

/// Many times the largest token.
const MAX_REPLY: usize = 256 << 10;

#[derive(Default)]
pub struct Http {
    direct: OnceCell<Client>,
    /// This one follows `HTTPS_PROXY`.
    proxied: OnceCell<Client>,
}

impl Http {
    /// Returns the body of a successful reply.
    pub async fn send(&self, service: Service, request: Request) -> Result<Bytes, Error> {
        let client = self.client(needs_no_proxy(request.url())).await?;
        let exchange = async {
            let reply = client.execute(request).await.map_err(|_| Error::Unreachable(service))?;
            let status = reply.status();
            let body = Limited::new(reqwest::Body::from(reply), MAX_REPLY).collect().await.map_err(|error| {
                if error.is::<LengthLimitError>() { Error::Malformed(service) } else { Error::Unreachable(service) }
            })?;
            let body = body.to_bytes();
            if status.is_success() { Ok(body) } else { Err(refusal(service, status, &body)) }
        };
        tokio::time::timeout(DEADLINE, exchange).await.unwrap_or(Err(Error::Deadline(service, DEADLINE)))
    }

    async fn client(&self, is_direct: bool) -> Result<&Client, Error> {
        let build = || async move {
            tls::install_provider();
            // A redirect would take the pod's token to a place that nobody configured.
            let builder = Client::builder().redirect(reqwest::redirect::Policy::none());
            let builder = if is_direct { builder.no_proxy() } else { builder };
            // Building a client reads the system's certificates from disk.
            tokio::task::spawn_blocking(|| builder.build().ok()).await.ok().flatten().ok_or(Error::NoAuthorities)
        };
        if is_direct { &self.direct } else { &self.proxied }.get_or_try_init(build).await
    }
}

/// The node's own services speak plain HTTP. A proxy would read their credentials, or answer with its own node's.
fn needs_no_proxy(url: &Url) -> bool {
    let address = url.host_str().and_then(|host| host.trim_matches(['[', ']']).parse::<IpAddr>().ok());
    url.scheme() == "http" || address.is_some_and(|address| address.is_loopback())
}

fn refusal(service: Service, status: StatusCode, body: &[u8]) -> Error {
    let code = error_code(&String::from_utf8_lossy(body));
    let is_busy = status == StatusCode::TOO_MANY_REQUESTS || code.as_deref() == Some("Throttling");
    let details = format!("{}HTTP {}", code.map(|code| code + ", ").unwrap_or_default(), status.as_u16());
    if status.is_server_error() || is_busy {
        Error::Unavailable(service, details)
    } else {
        Error::Refused(service, details)
    }
}

/// The code in an error of Entra's, Google's or STS's.
fn error_code(body: &str) -> Option<String> {
    let code = match serde_json::from_str::<Value>(body) {
        Ok(reply) => match reply.pointer("/error_codes/0").and_then(Value::as_u64) {
            Some(number) => format!("AADSTS{number}"),
            None => reply.pointer("/error/status").or(reply.get("error"))?.as_str()?.to_owned(),
        },
        Err(_) => body.split_once("<Code>")?.1.split_once("</Code>")?.0.to_owned(),
    };
    (code.len() <= 40 && code.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')).then_some(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_quotes_only_its_code() {
        let cases = [
            (403, "<Error><Code>AccessDenied</Code><Message>s3cret</Message></Error>", "(AccessDenied, HTTP 403): fix"),
            (400, "<Error><Code>Throttling</Code></Error>", "not available (Throttling, HTTP 400)"),
            (401, r#"{"error": "a", "error_codes": [700213], "error_description": "s3cret"}"#, "(AADSTS700213, "),
            (403, r#"{"error": {"status": "PERMISSION_DENIED", "message": "s3cret"}}"#, "(PERMISSION_DENIED, "),
            (400, r#"{"error": "s3cret.token"}"#, "refused (HTTP 400)"),
            (503, "s3cret", "not available (HTTP 503)"),
        ];
        for (status, body, expected) in cases {
            let (service, status) = (Service { name: "STS", advice: "fix" }, StatusCode::from_u16(status).unwrap());
            let message = refusal(service, status, body.as_bytes()).to_string();
            assert!(message.contains(expected) && !message.contains("s3cret"), "{message}");
        }
    }

    #[test]
    fn only_https_to_another_machine_may_go_through_a_proxy() {
        let urls = ["http://node.example/token", "https://127.0.0.1:1", "https://[::1]", "https://sts.example.com"];
        assert_eq!(urls.map(|url| needs_no_proxy(&url.parse().unwrap())), [true, true, true, false]);
    }
}
