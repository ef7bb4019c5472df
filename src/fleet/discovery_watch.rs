//! Watching the Secrets that Argo CD and Cluster API keep.

use std::sync::Arc;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::mpsc;

use super::credentials::argo;
use super::discovery::{CLUSTER_API_LABEL, SecretKind, cluster_api_name, sources};
use super::input::Input;
use crate::api::labels;
use crate::runtime::client::Selector;
use crate::runtime::config::Config;
use crate::runtime::feed;
use crate::runtime::object::Object;
use crate::runtime::object_watch::Watcher;
use crate::runtime::standby::{Leadership, StandbyWatch};
use crate::runtime::watch::Change;

const CLUSTER_API_TYPE: &str = "cluster.x-k8s.io/secret";

/// Sends every discovered Secret to the fleet controller, until the future is dropped. Nothing should wait for its
/// lists.
pub fn watch_discovered_secrets(
    config: &Config,
    watcher: &Watcher,
    leadership: &Leadership,
    inbox: &mpsc::Sender<Input>,
) -> impl Future<Output = ()> + use<> {
    let watches = sources(config).into_iter().map(|source| {
        let selector = match source.kind {
            SecretKind::Labelled => Selector::labels(labels::CLUSTER),
            SecretKind::ArgoCd => Selector::labels(format!("{}=cluster", argo::TYPE_LABEL)),
            SecretKind::ClusterApi => {
                Selector::labels(CLUSTER_API_LABEL).and_fields(format!("type={CLUSTER_API_TYPE}"))
            }
        };
        let inbox = inbox.clone();
        StandbyWatch::new(watcher.watch::<Secret>(&source.namespace, selector), leadership).run(move |result| {
            let result = result.map(|seen| seen.map(only_workers));
            let (inbox, input) = (inbox.clone(), Input::Discovered(source.clone(), result));
            async move { feed::deliver(&inbox, input).await }
        })
    });
    // The future must stay pending even with no source, since its end would stop the hub.
    let watches = watches.map(FutureExt::boxed).chain([std::future::pending().boxed()]);
    futures::future::select_all(watches.collect::<Vec<_>>()).map(drop)
}

/// No selector tells Cluster API's kubeconfigs from its CA keys, which the hub must not keep.
fn only_workers(change: Change<Secret>) -> Change<Secret> {
    let is_worker = |secret: &Arc<Secret>| argo::is_cluster(secret) || cluster_api_name(secret).is_some();
    match change {
        Change::Listed(secrets, version) => Change::Listed(secrets.into_iter().filter(is_worker).collect(), version),
        Change::Applied(secret) if !is_worker(&secret) => Change::Deleted(secret.key(), secret.version()),
        other => other,
    }
}
