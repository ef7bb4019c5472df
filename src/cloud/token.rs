//! Credentials with an end.

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::error::{Error, Service};

/// This has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Expiring<T> {
    pub value: T,
    pub expires_at: Timestamp,
}

pub type Token = Expiring<String>;

impl Token {
    /// Reads an OAuth 2.0 token response. Its lifetime counts from `asked_at`, which errs on the early side.
    pub(super) fn from_oauth_reply(service: Service, reply: &[u8], asked_at: Timestamp) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Reply {
            access_token: String,
            expires_in: u32,
        }
        let reply: Reply = serde_json::from_slice(reply).map_err(|_| Error::Malformed(service))?;
        let expires_at = asked_at.checked_add(SignedDuration::from_secs(reply.expires_in.into()));
        Self::new(service, reply.access_token, expires_at.unwrap_or(Timestamp::MAX))
    }

    pub(super) fn new(service: Service, value: String, expires_at: Timestamp) -> Result<Self, Error> {
        if fits_a_header(&value) { Ok(Self { value, expires_at }) } else { Err(Error::Malformed(service)) }
    }
}

/// Some libraries panic on a credential that a header cannot contain.
pub fn fits_a_header(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_needs_a_token_that_fits_a_header_and_a_lifetime() {
        let cases = [
            (r#"{"access_token": "a", "expires_in": 60, "token_type": "Bearer"}"#, Some(60)),
            (r#"{"access_token": "a\nb", "expires_in": 60}"#, None),
            (r#"{"access_token": "", "expires_in": 60}"#, None),
            (r#"{"access_token": "a", "expires_in": -1}"#, None),
            (r#"{"access_token": "a"}"#, None),
            ("<html>", None),
        ];
        for (reply, expected) in cases {
            let token =
                Token::from_oauth_reply(Service { name: "", advice: "" }, reply.as_bytes(), Timestamp::UNIX_EPOCH);
            assert_eq!(token.ok().map(|token| token.expires_at.as_second()), expected, "{reply}");
        }
    }
}
