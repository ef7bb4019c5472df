//! Credentials with an end.

use jiff::Timestamp;

use super::error::{Error, Service};

/// This has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Expiring<T> {
    pub value: T,
    pub expires_at: Timestamp,
}

pub type Token = Expiring<String>;

impl Token {
    pub(super) fn new(service: Service, value: &str, expires_at: Option<Timestamp>) -> Result<Self, Error> {
        let expires_at = expires_at.filter(|_| fits_a_header(value)).ok_or(Error::Malformed(service))?;
        Ok(Self { value: value.to_owned(), expires_at })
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
    fn a_token_must_fit_a_header_and_have_an_end() {
        let (service, end) = (Service { name: "", advice: "" }, Some(Timestamp::MAX));
        let tokens = [("a", end), ("a\nb", end), ("", end), ("a", None)];
        assert_eq!(tokens.map(|(value, end)| Token::new(service, value, end).is_ok()), [true, false, false, false]);
    }
}
