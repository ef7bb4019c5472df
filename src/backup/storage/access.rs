//! The settings and credentials that open a bucket or folder.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::error::StorageError;
use super::provider;
use crate::api::{Provider, ProviderKind};
use crate::runtime::config::BucketUrl;
use crate::runtime::text;

#[derive(Clone, PartialEq)]
pub struct StorageAccess {
    pub provider: Provider,
    /// Needed only for S3.
    pub credentials: Option<S3Credentials>,
}

/// This type has no `Debug`, so that the keys cannot end up in a log.
#[derive(Clone, PartialEq)]
pub struct S3Credentials {
    pub(super) keys: Keys,
    /// In PEM.
    pub(super) ca_bundle: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Keys {
    Stored {
        key_id: String,
        secret_key: String,
        token: Option<String>,
    },
    /// Temporary keys from the AWS identity of the hub's pod.
    OfThePod,
}

impl S3Credentials {
    /// The credentials for a `BackupBucket` that names no Secret. A folder needs none.
    pub fn without_secret(provider: &Provider, listed: &[BucketUrl]) -> Result<Option<Self>, StorageError> {
        let url = BucketUrl(provider::container(provider));
        match provider.kind {
            ProviderKind::Filesystem => Ok(None),
            ProviderKind::S3 if listed.contains(&url) => Ok(Some(Self { keys: Keys::OfThePod, ca_bundle: None })),
            ProviderKind::S3 => {
                // The next message quotes the URL, so it must have no login.
                provider::validate_s3(provider).map_err(|fix| StorageError::invalid(fix.to_owned()))?;
                Err(StorageError::invalid(format!(
                    "it has no secretRef: add one, or to use the hub's AWS identity, add this line to \
                     backup.awsIdentityBuckets in the hub's config: - {}",
                    url.0
                )))
            }
        }
    }

    /// Reads Amazon's variable names, or else the names that Gardener gives the two keys.
    pub fn from_secret(secret: &Secret) -> Result<Self, StorageError> {
        let value = |key: &str| text::decode(&secret.data.as_ref()?.get(key)?.0);
        let lookup = |key: &str| match key {
            "AWS_ACCESS_KEY_ID" => value(key).or_else(|| value("accessKeyID")),
            "AWS_SECRET_ACCESS_KEY" => value(key).or_else(|| value("secretAccessKey")),
            _ => value(key),
        };
        Self::new(&format!("Secret {}", secret.name_any()), lookup, value("ca.crt"))
    }

    /// `lookup` returns the value of one of Amazon's variables. `source` names where they come from, for errors.
    pub fn new(
        source: &str,
        lookup: impl Fn(&str) -> Option<String>,
        ca_bundle: Option<String>,
    ) -> Result<Self, StorageError> {
        // The values go into HTTP headers, and the signer panics on bytes that a header cannot contain.
        let optional = |key| match lookup(key).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()) {
            Some(value) if !value.bytes().all(|byte| byte.is_ascii_graphic()) => Err(StorageError::invalid(format!(
                "{key} in {source} has spaces or odd characters: set it to the key alone"
            ))),
            value => Ok(value),
        };
        let required =
            |key| optional(key)?.ok_or_else(|| StorageError::invalid(format!("{source} has no {key}: set it")));
        let keys = Keys::Stored {
            key_id: required("AWS_ACCESS_KEY_ID")?,
            secret_key: required("AWS_SECRET_ACCESS_KEY")?,
            token: optional("AWS_SESSION_TOKEN")?,
        };
        Ok(Self { keys, ca_bundle })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    fn credentials(key_id: &[u8]) -> Result<S3Credentials, StorageError> {
        let data = [("AWS_ACCESS_KEY_ID", key_id), ("secretAccessKey", b"hidden")];
        let data = data.map(|(key, value)| (key.to_owned(), ByteString(value.to_vec())));
        S3Credentials::from_secret(&Secret { data: Some(data.into()), ..Secret::default() })
    }

    #[test]
    fn the_pods_identity_is_only_for_a_listed_bucket_on_its_listed_server() {
        let listed = [BucketUrl("https://s3.eu-west-1.amazonaws.com/backups".into())];
        let text = |text: &str| Some(text.to_owned());
        let good = Provider { bucket: text("backups"), region: text("eu-west-1"), ..Provider::default() };
        assert!(S3Credentials::without_secret(&good, &listed).unwrap().unwrap().keys == Keys::OfThePod);
        let cases = [
            (Provider { bucket: text("backups2"), ..good.clone() }, "- https://s3.eu-west-1.amazonaws.com/backups2"),
            (Provider { region: text("other.elb"), ..good.clone() }, "- https://s3.other.elb.amazonaws.com/backups"),
            (Provider { endpoint: text("other.example"), ..good.clone() }, "- https://other.example/backups"),
            (Provider { endpoint: text("https://ann:hidden@host"), ..good.clone() }, "without a user or a query"),
        ];
        for (provider, expected) in cases {
            let message = S3Credentials::without_secret(&provider, &listed).err().unwrap().to_string();
            assert!(message.ends_with(expected) && !message.contains("hidden"), "{message}");
        }
    }

    #[test]
    fn a_key_is_read_however_its_file_was_saved_and_is_never_quoted() {
        for saved in [&b"id"[..], b"id\n", b"\xef\xbb\xbfid\r\n", b"\xff\xfei\0d\0"] {
            assert!(matches!(credentials(saved).unwrap().keys, Keys::Stored { key_id, .. } if key_id == "id"));
        }
        for saved in [&b""[..], b"hidden key", b"hidden\nkey", "hidden\u{e9}".as_bytes()] {
            let message = credentials(saved).err().unwrap().to_string();
            assert!(message.contains("AWS_ACCESS_KEY_ID") && !message.contains("hidden"), "{message}");
        }
    }
}
