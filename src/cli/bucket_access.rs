//! Opening the bucket that the flags name: through its `BackupBucket`, or by its address, which needs no cluster.

use std::path::PathBuf;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::cluster_access::ClusterArgs;
use super::error::Error;
use super::text_file::read_text;
use crate::api::{BackupBucket, Provider, ProviderKind};
use crate::backup::{S3Credentials, Storage, StorageAccess};
use crate::runtime::client::Selector;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Bucket")]
pub struct BucketArgs {
    /// A BackupBucket's name, s3://BUCKET/PREFIX, or the path of a folder
    ///
    /// Without it, `backup` uses the only BackupBucket, and the archive is read from all of them.
    ///
    /// For s3://, credentials are read from AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, if set, AWS_SESSION_TOKEN.
    #[arg(long, global = true, env = "YARDMASTER_BUCKET", value_name = "BUCKET")]
    bucket: Option<String>,

    /// For s3://, the server [default: Amazon's]
    #[arg(long, global = true, env = "AWS_ENDPOINT_URL", hide_env_values = true, value_name = "URL")]
    endpoint: Option<String>,

    /// For s3://, the region [default: us-east-1]
    #[arg(long, global = true, env = "AWS_REGION", value_name = "NAME")]
    region: Option<String>,

    /// For s3://, a PEM file with the server's CA
    #[arg(long, global = true, env = "AWS_CA_BUNDLE", value_name = "FILE")]
    ca_bundle: Option<PathBuf>,
}

impl BucketArgs {
    /// As if `--bucket` had named this `BackupBucket`.
    pub fn named(name: &str) -> Self {
        Self { bucket: Some(name.to_owned()), endpoint: None, region: None, ca_bundle: None }
    }

    /// These flags, with this `BackupBucket` unless they name a bucket.
    pub fn or_named(&self, name: Option<&str>) -> Self {
        Self { bucket: self.bucket.clone().or(name.map(str::to_owned)), ..self.clone() }
    }

    pub async fn open(&self, cluster: &ClusterArgs) -> Result<Storage, Error> {
        let mut storages = self.open_all(cluster).await?.into_iter();
        match (storages.next(), storages.len()) {
            (Some(storage), 0) => Ok(storage),
            (None, _) => Err("there is no BackupBucket: give --bucket s3://BUCKET/PREFIX, or a folder's path".into()),
            _ => Err("there are several BackupBuckets: choose one with --bucket".into()),
        }
    }

    /// Opens the bucket that `--bucket` names, or without that flag, every `BackupBucket`.
    pub async fn open_all(&self, cluster: &ClusterArgs) -> Result<Vec<Storage>, Error> {
        if let Some(access) = self.access_from_address()? {
            return Ok(vec![Storage::open(&access)?]);
        }
        let hint = "; without a cluster, give --bucket s3://BUCKET/PREFIX or a folder's path";
        let client = cluster.client().await.map_err(|error| format!("{error}{hint}"))?;
        let buckets = client.objects::<BackupBucket>("").pages::<BackupBucket>(Selector::default()).all().await;
        let mut buckets = buckets.map_err(|error| format!("cannot list BackupBuckets: {error}{hint}"))?;
        if let Some(name) = &self.bucket {
            buckets.retain(|bucket| bucket.name_any() == *name);
            buckets.first().ok_or_else(|| format!("there is no BackupBucket {name}; for a folder, write ./{name}"))?;
        }
        let mut storages = Vec::new();
        for bucket in buckets {
            let mut credentials = None;
            if let Some(reference) = &bucket.spec.secret_ref {
                let (name, hub_namespace) = (&reference.name, &cluster.hub_namespace.0);
                let secret = client.objects::<Secret>(hub_namespace).get::<Secret>(name).await;
                let secret =
                    secret.map_err(|error| format!("cannot read Secret {hub_namespace}/{name}: {error}{hint}"))?;
                let missing =
                    || format!("there is no Secret {hub_namespace}/{name}: create it, or set --hub-namespace");
                credentials = Some(S3Credentials::from_secret(&*secret.ok_or_else(missing)?)?);
            } else if bucket.spec.provider.kind == ProviderKind::S3 {
                // The hub uses its pod's identity, which this command does not have.
                let explain = |error| format!("BackupBucket {} has no Secret, and {error}", bucket.name_any());
                credentials = Some(self.credentials_from_environment().map_err(explain)?);
            }
            storages.push(Storage::open(&StorageAccess { provider: bucket.spec.provider, credentials })?);
        }
        Ok(storages)
    }

    fn is_an_address(&self) -> bool {
        self.bucket.as_ref().is_some_and(|bucket| bucket.contains('/') || bucket.starts_with('.'))
    }

    fn access_from_address(&self) -> Result<Option<StorageAccess>, Error> {
        let Some(address) = self.bucket.as_ref().filter(|_| self.is_an_address()) else { return Ok(None) };
        let Some(rest) = address.strip_prefix("s3://") else {
            if address.contains("://") {
                return Err("--bucket takes s3://BUCKET/PREFIX: give a server's URL as --endpoint".into());
            }
            let path =
                std::fs::canonicalize(address).map_err(|error| format!("cannot find the folder {address}: {error}"))?;
            let path = Some(path.to_string_lossy().into_owned());
            let provider = Provider { kind: ProviderKind::Filesystem, path, ..Provider::default() };
            return Ok(Some(StorageAccess { provider, credentials: None }));
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let provider = Provider {
            endpoint: self.endpoint.clone(),
            region: self.region.clone(),
            bucket: Some(bucket.to_owned()),
            prefix: Some(prefix.to_owned()),
            ..Provider::default()
        };
        Ok(Some(StorageAccess { provider, credentials: Some(self.credentials_from_environment()?) }))
    }

    fn credentials_from_environment(&self) -> Result<S3Credentials, Error> {
        let ca_bundle = self.ca_bundle.as_deref().map(read_text).transpose()?;
        Ok(S3Credentials::new("the environment", |name| std::env::var(name).ok(), ca_bundle)?)
    }
}
