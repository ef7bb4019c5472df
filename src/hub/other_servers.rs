//! The metric providers and the archive, as the release controller reaches them.

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::backup::archive_lookup;
use crate::checks::{ProviderClients, Reading};
use crate::release::{ArchiveLookup, ArchivedRelease, OtherServers};
use crate::runtime::client::Client;
use crate::runtime::config::{BucketUrl, Config};

pub struct RealServers {
    providers: ProviderClients,
    hub: Client,
    hub_id: String,
    hub_namespace: String,
    aws_identity_buckets: Vec<BucketUrl>,
}

impl RealServers {
    pub fn new(hub: Client, hub_id: String, config: &Config) -> Self {
        Self {
            providers: ProviderClients::new(hub.clone(), config),
            hub,
            hub_id,
            hub_namespace: config.namespace.0.clone(),
            aws_identity_buckets: config.backup.aws_identity_buckets.clone(),
        }
    }
}

impl OtherServers for RealServers {
    fn query<'a>(
        &'a self,
        provider: &'a str,
        namespace: &'a str,
        query: &'a str,
    ) -> BoxFuture<'a, Result<Reading, String>> {
        self.providers.query(provider, namespace, query).boxed()
    }

    fn read_archive<'a>(&'a self, lookup: &'a ArchiveLookup) -> BoxFuture<'a, Result<Option<ArchivedRelease>, String>> {
        archive_lookup::find(&self.hub, (&self.hub_id, &self.hub_namespace), &self.aws_identity_buckets, lookup).boxed()
    }
}
