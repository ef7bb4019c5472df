//! Connects to S3, and creates and removes buckets, which `object_store` cannot do.

mod checksum;
mod pod_keys;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use http::Method;
use http_body_util::{BodyExt, Limited};
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsAuthorizer, AwsCredential, AwsCredentialProvider};
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use object_store::{BackoffConfig, Certificate, ClientOptions, ObjectStore, RetryConfig, StaticCredentialProvider};

use self::checksum::ChecksumClient;
use self::pod_keys::PodKeys;
use super::access::{Keys, StorageAccess};
use super::error::{self, StorageError};
use super::provider;
use crate::api::{Provider, StorageFault};

/// A snapshot's largest object takes this long to transfer at 1 Mbit/s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(45);

pub struct BucketClient {
    http: HttpClient,
    /// Addresses the whole bucket, whatever the provider's prefix.
    objects: AmazonS3,
    keys: AwsCredentialProvider,
    provider: Provider,
}

pub fn open(StorageAccess { provider, credentials }: &StorageAccess) -> Result<(AmazonS3, BucketClient), StorageError> {
    provider::validate_s3(provider).map_err(|fix| StorageError::invalid(fix.to_owned()))?;
    // Without credentials, `object_store` would ask the machine's metadata service for some.
    let credentials = credentials.clone().ok_or_else(|| StorageError::invalid("S3 needs credentials".to_owned()))?;
    let invalid = |error: object_store::Error| StorageError::invalid(error.to_string());
    crate::runtime::tls::install_provider();

    let mut options = ClientOptions::new().with_allow_http(true).with_timeout(REQUEST_TIMEOUT);
    if let Some(pem) = &credentials.ca_bundle {
        let certificates = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|all| !all.is_empty());
        let certificates = certificates.ok_or_else(|| StorageError::invalid("the CA is not in PEM".to_owned()))?;
        options = certificates.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    let keys: AwsCredentialProvider = match credentials.keys {
        Keys::Stored { key_id, secret_key, token } => {
            Arc::new(StaticCredentialProvider::new(AwsCredential { key_id, secret_key, token }))
        }
        Keys::OfThePod => Arc::new(PodKeys),
    };
    let builder = AmazonS3Builder::new()
        .with_endpoint(provider::server(provider))
        .with_region(provider::region(provider))
        .with_bucket_name(provider.bucket.clone().unwrap_or_default())
        .with_credentials(keys.clone())
        .with_disable_bulk_delete(true)
        .with_retry(RetryConfig {
            backoff: BackoffConfig::default(),
            max_retries: 2,
            retry_timeout: REQUEST_TIMEOUT / 4,
        })
        .with_client_options(options.clone());
    let http = ReqwestConnector::default().connect(&options).map_err(invalid)?;
    let connector =
        ChecksumClient { http: http.clone(), keys: keys.clone(), region: provider::region(provider).into() };
    let objects = builder.with_http_connector(connector).build().map_err(invalid)?;
    Ok((objects.clone(), BucketClient { http, objects, keys, provider: provider.clone() }))
}

impl BucketClient {
    /// Returns whether this call created the bucket.
    pub async fn create(&self) -> Result<bool, StorageError> {
        let body = match provider::region(&self.provider) {
            "us-east-1" => String::new(),
            region => format!(
                "<CreateBucketConfiguration><LocationConstraint>{region}</LocationConstraint>\
                 </CreateBucketConfiguration>"
            ),
        };
        self.send(Method::PUT, body, "create", "BucketAlreadyOwnedByYou").await
    }

    /// Lists the bucket first, because some servers delete a bucket together with its contents.
    pub async fn remove_if_empty(&self) -> Result<(), StorageError> {
        match self.objects.list(None).next().await {
            None => self.send(Method::DELETE, String::new(), "remove", "BucketNotEmpty").await.map(drop),
            Some(Ok(_)) => Ok(()),
            Some(Err(error)) => Err(error::classify(&error, "list", &provider::location(&self.provider))),
        }
    }

    /// Returns whether the request succeeded. A refusal with the S3 error code `harmless_code` gives `Ok(false)`.
    async fn send(&self, method: Method, body: String, step: &str, harmless_code: &str) -> Result<bool, StorageError> {
        let location = provider::location(&self.provider);
        let request_error = |error: &dyn std::error::Error| StorageError::new(StorageFault::Failed, error.to_string());
        let request = http::Request::builder().method(method).uri(provider::container(&self.provider));
        let request = request.header(http::header::CONTENT_LENGTH, body.len());
        let mut request = request.body(body.into()).map_err(|error| request_error(&error))?;
        let keys = self.keys.get_credential().await.map_err(|error| error::classify(&error, step, &location))?;
        let signer = AwsAuthorizer::new(&keys, "s3", provider::region(&self.provider));
        signer.try_authorize(&mut request, None).map_err(|error| request_error(&error))?;

        let reply = self.http.execute(request).await.map_err(|error| error::classify(&error, step, &location))?;
        let status = reply.status();
        let body = Limited::new(reply.into_body(), 1 << 16).collect().await;
        let body = String::from_utf8_lossy(&body.map(|body| body.to_bytes()).unwrap_or_default()).into_owned();
        if status.is_success() || error::s3_error_code(&body) == Some(harmless_code) {
            return Ok(status.is_success());
        }
        Err(error::from_http_reply(Some(status.as_u16()), &body, step, &location))
    }
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderMap;
    use http::header::AUTHORIZATION;
    use object_store::multipart::MultipartStore;
    use object_store::{ObjectStoreExt, PutPayload};
    use tokio::net::TcpListener;
    use tokio::sync::mpsc;

    use super::*;
    use crate::backup::storage::access::S3Credentials;

    #[tokio::test]
    async fn an_object_and_a_part_each_have_a_signed_md5_and_no_newer_checksum() {
        let (listener, (sender, mut puts)) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), mpsc::unbounded_channel());
        let endpoint = Some(format!("http://{}", listener.local_addr().unwrap()));
        let record_put = async move |headers: HeaderMap, body: String| {
            sender.send((headers, body)).unwrap();
            [("etag", "1")]
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(record_put)).into_future());
        let provider = Provider { bucket: Some("b".into()), endpoint, ..Provider::default() };
        let credentials = S3Credentials::new("the test", |_| Some("word".into()), None).ok();
        let (objects, _) = open(&StorageAccess { provider, credentials }).unwrap();

        objects.put(&"whole".into(), "abc".into()).await.unwrap();
        let pieces = PutPayload::from_iter(["a", "bc"].map(bytes::Bytes::from));
        objects.put_part(&"parted".into(), &"upload".into(), 0, pieces).await.unwrap();

        for _ in 0..2 {
            let (headers, body) = puts.recv().await.unwrap();
            assert_eq!((&*body, headers["content-md5"].to_str().unwrap()), ("abc", "kAFQmDzST7DWlj99KOF/cg=="));
            assert!(headers[AUTHORIZATION].to_str().unwrap().contains("SignedHeaders=content-md5;"));
            assert!(headers.keys().all(|name| !name.as_str().contains("checksum")), "{headers:?}");
        }
    }
}
