//! Addresses that have only a scheme, a host and a port.

use serde::Deserialize;

/// The address that links to the console begin with. It has no `/` at the end.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct ConsoleUrl(pub String);

impl TryFrom<String> for ConsoleUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_origin(&text, "the console's URL", &["http", "https"], "https://console.example.com").map(Self)
    }
}

/// The error does not quote the text, which may have a password.
pub fn parse_origin(text: &str, what: &str, schemes: &[&str], example: &str) -> Result<String, String> {
    let url = reqwest::Url::parse(text.trim()).ok().filter(|url| schemes.contains(&url.scheme()));
    let url =
        url.ok_or_else(|| format!("{what} is not an {} address: write it like {example}", schemes.join(" or ")))?;
    let extras = [
        (!url.username().is_empty() || url.password().is_some(), "a user name or a password"),
        (url.path() != "/", "a path"),
        (url.query().is_some(), "a query"),
        (url.fragment().is_some(), "a fragment"),
    ];
    let origin = url.origin().ascii_serialization();
    match extras.into_iter().find(|(is_present, _)| *is_present) {
        Some((_, extra)) => Err(format!("{what} may not have {extra}: write just {origin}")),
        None => Ok(origin),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_scheme_a_host_and_a_port_are_accepted() {
        let cases = [
            ("https://console.example.com", Ok("https://console.example.com")),
            (" HTTPS://Console.Example.com:443/\n", Ok("https://console.example.com")),
            ("http://[::1]:8080", Ok("http://[::1]:8080")),
            ("", Err("write it like https://")),
            ("console.example.com:8080", Err("write it like https://")),
            ("javascript:alert(1)", Err("write it like https://")),
            ("https://example.com/console", Err("a path: write just https://example.com")),
            ("https://example.com?a=b", Err("a query")),
            ("https://example.com/#top", Err("a fragment")),
            ("https://ann:secret@example.com", Err("a user name")),
        ];
        for (text, expected) in cases {
            match (ConsoleUrl::try_from(text.to_owned()), expected) {
                (Ok(url), Ok(expected)) => assert_eq!(url.0, expected),
                (Err(why), Err(expected)) => assert!(why.contains(expected) && !why.contains("secret"), "{why}"),
                (found, _) => panic!("{text:?}: {found:?}"),
            }
        }
    }
}
