//! Where an outside service is, and which namespaces may use it.

use super::values::Name;

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub url: Option<reqwest::Url>,
    /// A Secret in the hub's namespace. Its `url` overrides the one here.
    pub secret_name: Option<String>,
    /// Empty for all.
    namespaces: Vec<Name>,
}

impl Endpoint {
    /// `kind` is what errors call the service, such as `sink`.
    pub fn new(
        kind: &str,
        url: Option<String>,
        secret_name: Option<String>,
        namespaces: Vec<Name>,
    ) -> Result<Self, String> {
        if url.is_none() && secret_name.is_none() {
            return Err(format!("a {kind} needs a url, or the secretName of a Secret that has one"));
        }
        Ok(Self { url: url.map(|url| Self::parse_url(kind, &url)).transpose()?, secret_name, namespaces })
    }

    /// The error does not quote the URL, since a webhook's URL is its password.
    pub fn parse_url(kind: &str, text: &str) -> Result<reqwest::Url, String> {
        let url = reqwest::Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        url.ok_or_else(|| format!("the {kind}'s url is not valid: begin it with https:// or http://"))
    }

    pub fn is_open_to(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|it| it.0 == namespace)
    }
}
