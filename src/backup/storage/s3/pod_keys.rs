//! The keys of the pod's AWS identity, as `object_store` asks for them before each request.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;

use crate::cloud::PodIdentity;

#[derive(Debug)]
pub struct PodKeys;

#[async_trait]
impl CredentialProvider for PodKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let keys = PodIdentity::of_this_process().aws_keys().await;
        let keys = keys.map_err(|error| object_store::Error::Generic { store: "S3", source: Box::new(error) })?.value;
        Ok(Arc::new(AwsCredential { key_id: keys.key_id, secret_key: keys.secret_key, token: keys.session_token }))
    }
}
