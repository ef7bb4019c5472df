//! Asking a worker whether it is there, and what it serves.

use std::time::Duration;

use futures::Stream;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroupList;
use k8s_openapi::apimachinery::pkg::version::Info;

use tokio::time::sleep;

use super::health::Outage;
use crate::api::names::abridge;
use crate::runtime::backoff;
use crate::runtime::client::{Client, retry_while_throttled};
use crate::tekton;

const KUEUE_GROUP: &str = "kueue.x-k8s.io";

/// While pings and watches notice an outage, probes are this many intervals apart. They are then needed only to notice
/// Kueue, and for the worker's `lastContact`.
const INTERVALS_BETWEEN_PINGED_PROBES: u32 = 6;

/// How many probes there are for each that reads the server's version.
const PROBES_PER_VERSION: usize = 10;

/// The answer to a probe.
#[derive(Clone, Debug, PartialEq)]
pub struct ProbeResult {
    pub time: Timestamp,
    pub server_version: String,
    pub tekton_versions: Vec<String>,
    pub has_kueue: bool,
}

/// Probes the worker for ever, after the probe that gave `first`. `is_pinged` says whether pings would find a dead
/// connection, provided that it speaks HTTP/2.
pub fn repeat(
    client: Client,
    first: &ProbeResult,
    interval: Duration,
    is_pinged: bool,
) -> impl Stream<Item = Result<ProbeResult, Outage>> + use<> {
    futures::stream::unfold((client, first.server_version.clone(), 1), move |(client, version, count)| async move {
        let is_pinged = || is_pinged && client.speaks_http2();
        sleep(if count == 1 { backoff::staggered(interval, Timestamp::now()) } else { interval }).await;
        for _ in 1..INTERVALS_BETWEEN_PINGED_PROBES {
            if is_pinged() {
                sleep(interval).await;
            }
        }
        let result = match count % PROBES_PER_VERSION {
            0 => probe(&client).await,
            _ => read_groups(&client, version.clone()).await,
        };
        let version = result.as_ref().map_or(version, |result| result.server_version.clone());
        Some((result, (client, version, count + 1)))
    })
}

pub async fn probe(client: &Client) -> Result<ProbeResult, Outage> {
    let server: Info = retry_while_throttled(|| client.read("/version")).await?;
    read_groups(client, abridge(&server.git_version, 64)).await
}

/// Reading the API groups needs valid credentials, so this also notices a token that has expired under an open watch.
async fn read_groups(client: &Client, server_version: String) -> Result<ProbeResult, Outage> {
    let APIGroupList { groups } = retry_while_throttled(|| client.read("/apis")).await?;
    let group = |name: &str| groups.iter().find(|group| group.name == name);
    let served = group(tekton::GROUP).into_iter().flat_map(|group| &group.versions);
    let tekton_versions: Vec<_> = served.take(8).map(|served| abridge(&served.version, 32)).collect();
    if !tekton_versions.iter().any(|version| version == tekton::VERSION) {
        return Err(Outage::no_tekton());
    }
    Ok(ProbeResult { time: Timestamp::now(), server_version, tekton_versions, has_kueue: group(KUEUE_GROUP).is_some() })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::fleet::OutageReason;

    #[tokio::test]
    async fn one_list_of_the_groups_tells_of_tekton_and_of_kueue() {
        let cases: [(&'static [(&str, &str)], _); _] = [
            (&[("tekton.dev", "v1")], Ok(false)),
            (&[("kueue.x-k8s.io", "v1beta2"), ("tekton.dev", "v1")], Ok(true)),
            (&[("tekton.dev", "v1beta1")], Err(OutageReason::NoTekton)),
            (&[("triggers.tekton.dev", "v1")], Err(OutageReason::NoTekton)),
        ];
        for (served, expected) in cases {
            let client = Client::in_memory(Arc::new(move |request| {
                let group = |(name, version): &(&str, &str)| json!({"name": name, "versions": [{"version": version}]});
                let groups: Vec<_> = served.iter().map(group).collect();
                let reply = if request.uri() == "/apis" { json!({"groups": groups}) } else { json!({}) };
                std::future::ready(Ok(reply.to_string())).boxed()
            }));
            assert_eq!(probe(&client).await.map(|it| it.has_kueue).map_err(|it| it.reason), expected, "{served:?}");
        }
    }
}
