//! The credentials that the whole process shares, and the token for each kind of cluster.

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;

use super::cache::Cache;
use super::error::Error;
use super::http::Http;
use super::region::Region;
use super::sigv4::{self, Keys};
use super::token::{Expiring, Token};
use super::variables::Variables;
use super::{aws, azure, google};
use crate::runtime::config::{Role, ServiceAccount};

/// The token that a worker needs.
#[derive(Debug, PartialEq)]
pub enum TokenRequest {
    /// The region defaults to the pod's.
    Eks {
        cluster: String,
        region: Option<Region>,
        role: Option<Role>,
    },
    Gke {
        service_account: Option<ServiceAccount>,
    },
    Aks,
}

pub struct PodIdentity {
    variables: Variables,
    http: Arc<Http>,
    /// In this cache and the next, the key `None` is for the pod's own credentials.
    aws: Cache<Option<Role>, Keys>,
    google: Cache<Option<ServiceAccount>, String>,
    azure: Cache<(), String>,
}

impl PodIdentity {
    /// A process has one environment, and so one identity.
    pub fn of_this_process() -> &'static Self {
        static IDENTITY: LazyLock<PodIdentity> = LazyLock::new(|| PodIdentity {
            variables: Variables::of_this_process(),
            http: Arc::default(),
            aws: Cache::default(),
            google: Cache::default(),
            azure: Cache::default(),
        });
        &IDENTITY
    }

    pub async fn token(&self, request: &TokenRequest) -> Result<Token, Error> {
        match request {
            TokenRequest::Eks { cluster, region, role } => {
                let region = region.clone().map_or_else(|| aws::pod_region(&self.variables), Ok)?;
                let keys = match role {
                    Some(role) => self.keys_of_role(role).await?,
                    None => self.aws_keys().await?,
                };
                sigv4::eks_token(&keys, cluster, &region, Timestamp::now())
            }
            TokenRequest::Gke { service_account: Some(account) } => self.token_of_account(account).await,
            TokenRequest::Gke { service_account: None } => self.google_token().await,
            TokenRequest::Aks => self.azure.get((), azure::pod_token(&self.http, &self.variables)).await,
        }
    }

    pub async fn aws_keys(&self) -> Result<Expiring<Keys>, Error> {
        self.aws.get(None, aws::pod_keys(&self.http, &self.variables)).await
    }

    async fn keys_of_role(&self, role: &Role) -> Result<Expiring<Keys>, Error> {
        let assume = async { aws::assume_role(&self.http, &self.variables, &self.aws_keys().await?.value, role).await };
        self.aws.get(Some(role.clone()), assume).await
    }

    async fn google_token(&self) -> Result<Token, Error> {
        self.google.get(None, google::pod_token(&self.http, &self.variables)).await
    }

    async fn token_of_account(&self, account: &ServiceAccount) -> Result<Token, Error> {
        let impersonate =
            async { google::impersonate(&self.http, &self.variables, &self.google_token().await?, account).await };
        self.google.get(Some(account.clone()), impersonate).await
    }
}
