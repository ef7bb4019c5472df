//! The addresses that a `BackupBucket`'s `spec.provider` stands for.

use crate::api::{Provider, ProviderKind};

/// The bucket's URL or the folder's path, without the prefix.
pub fn container(provider: &Provider) -> String {
    match provider.kind {
        ProviderKind::S3 => format!("{}/{}", server(provider), provider.bucket.as_deref().unwrap_or_default()),
        ProviderKind::Filesystem => provider.path.as_deref().unwrap_or_default().trim_end_matches('/').to_owned(),
    }
}

/// Equal for two providers that address the same objects. Unlike [`location`], it includes the server.
pub fn address(provider: &Provider) -> String {
    format!("{} {}", container(provider), location(provider))
}

/// The bucket or folder with its prefix, as `--bucket` takes it.
pub fn location(provider: &Provider) -> String {
    let root = match provider.kind {
        ProviderKind::S3 => format!("s3://{}", provider.bucket.as_deref().unwrap_or_default()),
        ProviderKind::Filesystem => container(provider),
    };
    match provider.prefix.as_deref().unwrap_or_default().trim_matches('/') {
        "" => root,
        prefix => format!("{root}/{prefix}"),
    }
}

pub fn region(provider: &Provider) -> &str {
    provider.region.as_deref().filter(|region| !region.is_empty()).unwrap_or("us-east-1")
}

pub fn server(provider: &Provider) -> String {
    match provider.endpoint.as_deref().map(|endpoint| endpoint.trim().trim_end_matches('/')) {
        None | Some("") if region(provider).starts_with("cn-") => {
            format!("https://s3.{}.amazonaws.com.cn", region(provider))
        }
        None | Some("") => format!("https://s3.{}.amazonaws.com", region(provider)),
        Some(endpoint) if endpoint.contains("://") => endpoint.to_owned(),
        Some(host) => format!("https://{host}"),
    }
}

/// Refuses what cannot go into a URL or a header, on which `object_store` would panic.
pub fn validate_s3(provider: &Provider) -> Result<(), &'static str> {
    let is_safe_name = |text: &str| {
        text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let server = server(provider);
    let url = reqwest::Url::parse(&server).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    if !provider.bucket.as_deref().is_some_and(is_safe_name) {
        Err("the bucket's name may have only letters, digits, dots and dashes: put a folder in prefix")
    } else if !is_safe_name(region(provider)) {
        Err("the region is not a name such as eu-west-1")
    } else if url.is_none() || server.contains(['@', '?', '#']) || server.parse::<http::Uri>().is_err() {
        Err("the endpoint is not a URL such as https://s3.example.com, without a user or a query")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amazons_server_depends_on_the_region() {
        for (region, host) in [("eu-west-1", "eu-west-1.amazonaws.com"), ("cn-north-1", "cn-north-1.amazonaws.com.cn")]
        {
            let provider = Provider { region: Some(region.to_owned()), ..Provider::default() };
            assert_eq!(server(&provider), format!("https://s3.{host}"));
        }
    }
}
