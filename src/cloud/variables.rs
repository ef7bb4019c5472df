//! The pod's environment, in which a cloud's webhook says where the identity is.

use std::collections::BTreeMap;

use reqwest::Url;

use super::error::Error;

pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn of_this_process() -> Self {
        Self::new(std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())))
    }

    pub fn new(all: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self(all.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// A blank variable counts as not set.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// The URL in the variable, or else `default`, with `path` added.
    pub fn url(&self, name: &'static str, default: &str, path: &[&str]) -> Result<Url, Error> {
        join_url(self.get(name).unwrap_or(default), path).ok_or(Error::InvalidVariable(name))
    }

    /// Reads the file anew each time, since the kubelet replaces the token in it.
    pub async fn read_token_file(&self, name: &'static str) -> Result<String, Error> {
        let text = tokio::fs::read_to_string(self.get(name).unwrap_or_default()).await;
        text.map(|text| text.trim().to_owned()).map_err(|error| Error::TokenFile(name, error.kind()))
    }
}

/// `None` unless `base` is an HTTP or HTTPS URL.
pub fn join_url(base: &str, path: &[&str]) -> Option<Url> {
    let mut url = Url::parse(base).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
    if !path.is_empty() {
        url.path_segments_mut().ok()?.pop_if_empty().extend(path);
    }
    Some(url)
}
