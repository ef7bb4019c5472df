//! The requests that go to no worker, but to a metric provider or the archive.

use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::Semaphore;

use super::send::render;
use crate::checks::Reading;
use crate::release::effects::request::{Answer, ArchiveLookup, ArchivedRelease, Query, Request};

/// The hub reaches these through modules that build on this one, and the fault simulator has fakes.
pub trait OtherServers: Send + Sync {
    /// Runs an instant query for a release in `namespace`. The error says why there is no usable answer.
    fn query<'a>(
        &'a self,
        provider: &'a str,
        namespace: &'a str,
        query: &'a str,
    ) -> BoxFuture<'a, Result<Reading, String>>;

    /// `None` if the archive lacks the release. The error says why it cannot be read.
    fn read_archive<'a>(&'a self, lookup: &'a ArchiveLookup) -> BoxFuture<'a, Result<Option<ArchivedRelease>, String>>;
}

/// `None` for any other request.
pub async fn answer(servers: &dyn OtherServers, renders: &Semaphore, request: &Request) -> Option<Answer> {
    match request {
        Request::Query(query) => Some(Answer::Sample(match render(query.clone(), Query::text, renders).await {
            Ok(text) => servers.query(&query.check.provider, query.namespace(), &text).await,
            Err(why) => Err(why),
        })),
        Request::ReadArchive(lookup) => {
            Some(Answer::Archived(servers.read_archive(lookup).await.map(|found| found.map(Arc::new))))
        }
        _ => None,
    }
}
