//! Adds a checksum to each PUT. Without one, Amazon refuses a write to a bucket that has Object Lock.
//!
//! `object_store` offers only the `x-amz-checksum-` headers, which some other servers refuse. `Content-MD5` is as old
//! as S3 itself, and satisfies Object Lock too.

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Method};
use http_body_util::BodyExt;
use md5::{Digest, Md5};
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};

/// The HTTP client beneath `object_store`. It sees every PUT, including the parts of a multipart upload.
#[derive(Clone, Debug)]
pub struct ChecksumClient {
    pub http: HttpClient,
    pub keys: AwsCredentialProvider,
    pub region: String,
}

impl HttpConnector for ChecksumClient {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for ChecksumClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if request.method() != Method::PUT {
            return self.http.execute(request).await;
        }
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let checksum = HeaderValue::try_from(BASE64.encode(Md5::digest(&body))).map_err(http_error)?;
        head.headers.insert("content-md5", checksum);
        // Sign the request again, because the signature must cover the checksum.
        head.headers.remove(AUTHORIZATION);
        let mut request = HttpRequest::from_parts(head, body.into());
        let keys = self.keys.get_credential().await.map_err(http_error)?;
        AwsAuthorizer::new(&keys, "s3", &self.region).try_authorize(&mut request, None).map_err(http_error)?;
        self.http.execute(request).await
    }
}

fn http_error(error: impl std::error::Error + Send + Sync + 'static) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, error)
}
