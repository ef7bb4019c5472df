//! Keeping other web sites from reading, embedding or posting to the pages.

use axum::http::{HeaderMap, HeaderValue, Method, header};

use super::problem::Problem;

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'self'; frame-ancestors 'none'";

pub fn set_headers(headers: &mut HeaderMap) {
    let wanted = [
        ("content-security-policy", CONTENT_SECURITY_POLICY),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
        // With `no-referrer`, a browser would leave the origin out of the pages' own forms.
        ("referrer-policy", "same-origin"),
        ("cache-control", "no-store"),
    ];
    for (name, value) in wanted {
        headers.insert(name, HeaderValue::from_static(value));
    }
}

/// Refuses a write that does not come from one of the pages. `origin` is the console's. Without one, the pages are on
/// loopback, and any other `Host` is refused: a site could point its own name at 127.0.0.1 (DNS rebinding).
pub fn check_request(method: &Method, headers: &HeaderMap, origin: Option<&str>) -> Result<(), Problem> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let own = match origin {
        Some(origin) => origin.to_owned(),
        None if is_loopback(text(header::HOST)) => format!("http://{}", text(header::HOST)),
        None => return Err(Problem::forbidden("The board answers only to localhost and to loopback addresses.")),
    };
    if method.is_safe() || text(header::ORIGIN) == own {
        return Ok(());
    }
    Err(Problem::forbidden(format!("Nothing was done, since the form did not come from a page of {own}.")))
}

/// `host` may have a port.
pub fn is_loopback(host: &str) -> bool {
    let Some(authority) = host.parse::<axum::http::uri::Authority>().ok().filter(|_| !host.contains('@')) else {
        return false;
    };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost")
        || name.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_localhost_and_loopback_addresses_are_accepted_as_the_host() {
        for host in ["localhost", "LOCALHOST:80", "127.0.0.1:8470", "[::1]:8470"] {
            assert!(is_loopback(host), "{host}");
        }
        for host in
            ["", "site.test", "localhost.site.test", "127.0.0.1.site.test:8470", "site.test@localhost", "0.0.0.0"]
        {
            assert!(!is_loopback(host), "{host}");
        }
    }

    #[test]
    fn a_write_must_come_from_the_very_same_origin() {
        let console = Some("https://ym.test");
        let cases = [
            (console, "https://ym.test", true),
            (console, "https://other.ym.test", false),
            (console, "https://ym.test.other.test", false),
            (console, "http://ym.test", false),
            (console, "null", false),
            (console, "", false),
            (None, "http://127.0.0.1:8470", true),
            (None, "http://127.0.0.1:9999", false),
        ];
        for (own, origin, is_allowed) in cases {
            let headers = [(header::HOST, "127.0.0.1:8470"), (header::ORIGIN, origin)];
            let headers = HeaderMap::from_iter(headers.map(|(name, value)| (name, value.parse().unwrap())));
            assert_eq!(check_request(&Method::POST, &headers, own).is_ok(), is_allowed, "{origin}");
            assert!(check_request(&Method::GET, &headers, own).is_ok(), "{origin}");
        }
    }
}
