//! Leader election through a Lease.
//!
//! Dispatch is safe even with two leaders. The election only keeps replicas from overwriting each other's statuses.
//! Only the local monotonic clock is trusted: the times in the Lease are written for people.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::ObjectMeta;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::client::{ApiError, Client, Collection};
use super::object::{Object, Version};

const NAME: &str = "yardmaster";

const HOLDER_PATH: &str = "/spec/holderIdentity";

/// How long a Lease must stay unchanged before another replica takes it. A leader's crash stops work for this long.
const DURATION_SECONDS: u8 = 15;

/// A leader that has not renewed for this long steps down. The rest of the Lease's duration is a safety margin.
const STEP_DOWN_AFTER: Duration = Duration::from_secs(10);

/// A renewal does not wait for the last one's answer, so an answer may take up to [`STEP_DOWN_AFTER`] minus this. A new
/// leader has less time, since its claim and then its first renewal must both be answered within [`STEP_DOWN_AFTER`].
const RENEW_EVERY: Duration = Duration::from_secs(2);

/// How often a standby reads the Lease. A clean hand-over stops work for up to this long.
const POLL_EVERY: Duration = Duration::from_millis(500);

/// Each shard has a Lease of its own.
pub fn name(shard: Option<&str>) -> String {
    shard.map_or_else(|| NAME.to_owned(), |key| format!("{NAME}-{key}"))
}

pub struct LeaseCandidate {
    name: String,
    leases: Collection,
    identity: String,
    /// The version of the Lease while another replica holds it, and when that version was first seen.
    last_seen: Option<(Version, Instant)>,
}

pub struct Leader {
    candidate: LeaseCandidate,
    /// When the last successful write was sent, which is before anyone else could have seen it.
    renewed_at: Instant,
}

impl LeaseCandidate {
    pub fn new(client: &Client, namespace: &str, shard: Option<&str>, identity: String) -> Self {
        Self { name: name(shard), leases: client.objects::<Lease>(namespace), identity, last_seen: None }
    }

    /// Takes the Lease if it is free. Otherwise returns the candidate.
    pub async fn try_to_lead(mut self) -> Result<Leader, Self> {
        match self.try_acquire().await {
            Ok(Some(renewed_at)) => return Ok(Leader { candidate: self, renewed_at }),
            Err(error) if !error.is_conflict() => warn!(%error, "cannot take part in leader election"),
            _ => {}
        }
        Err(self)
    }

    /// Tries again and again, after [`Self::try_to_lead`] has failed.
    pub async fn wait_to_lead(mut self) -> Leader {
        loop {
            sleep(POLL_EVERY).await;
            match self.try_to_lead().await {
                Ok(leader) => return leader,
                Err(candidate) => self = candidate,
            }
        }
    }

    /// Returns when the claim was sent, or `None` if another replica holds the Lease.
    async fn try_acquire(&mut self) -> Result<Option<Instant>, ApiError> {
        match self.leases.get::<Lease>(&self.name).await? {
            Some(lease) if self.is_held_by_another(&lease) && !self.has_expired(lease.version()) => Ok(None),
            seen => self.claim(seen.as_deref()).await.map(Some),
        }
    }

    fn is_held_by_another(&self, lease: &Lease) -> bool {
        holder(lease).is_some_and(|holder| holder != self.identity)
    }

    fn has_expired(&mut self, version: Version) -> bool {
        let watched = self.last_seen.filter(|(watched, _)| *watched == version);
        let (_, since) = self.last_seen.insert(watched.unwrap_or((version, Instant::now())));
        since.elapsed() >= Duration::from_secs(DURATION_SECONDS.into())
    }

    /// Takes the Lease if it is still as `seen`, and returns when the request was sent.
    async fn claim(&self, seen: Option<&Lease>) -> Result<Instant, ApiError> {
        let sent_at = Instant::now();
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
        match seen {
            Some(lease) => self.leases.replace(&self.with_own_claim(lease)).await?,
            None => self.leases.create(&self.with_own_claim(&Lease { metadata, spec: None })).await?,
        };
        Ok(sent_at)
    }

    /// `lease` with this replica as its holder, renewed at this moment.
    fn with_own_claim(&self, lease: &Lease) -> Lease {
        let now = Some(MicroTime(Timestamp::now()));
        let mut spec = lease.spec.clone().unwrap_or_default();
        if holder(lease) != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        let spec = LeaseSpec { renew_time: now, lease_duration_seconds: Some(DURATION_SECONDS.into()), ..spec };
        Lease { metadata: lease.metadata.clone(), spec: Some(spec) }
    }

    /// Returns when the write was sent, or `None` if another replica holds the Lease.
    async fn renew(&self) -> Result<Option<Instant>, ApiError> {
        let (sent_at, now) = (Instant::now(), MicroTime(Timestamp::now()));
        match self.patch_if_held(json!({"op": "add", "path": "/spec/renewTime", "value": now})).await {
            // The Lease may have been taken, freed or deleted. A fresh read tells.
            Err(ApiError::Refused { .. }) => match self.leases.get::<Lease>(&self.name).await? {
                Some(lease) if self.is_held_by_another(&lease) => Ok(None),
                seen => self.claim(seen.as_deref()).await.map(Some),
            },
            other => other.map(|()| Some(sent_at)),
        }
    }

    /// The server refuses the patch unless this replica holds the Lease. The patch tests the holder and not the
    /// version, so that the leader's own writes never conflict, however late one lands.
    async fn patch_if_held(&self, operation: Value) -> Result<(), ApiError> {
        let is_held = json!({"op": "test", "path": HOLDER_PATH, "value": self.identity});
        self.leases.json_patch::<Lease>(&self.name, json!([is_held, operation])).await.map(drop)
    }
}

impl Leader {
    /// Renews the Lease, and returns when we can no longer be sure that we hold it.
    ///
    /// A renewal that is late is left to finish, since the server may only be slow. The client speaks HTTP/1.1, so the
    /// next renewal takes another connection.
    pub async fn keep_renewing(&mut self) {
        let candidate = &self.candidate;
        let mut due_at = self.renewed_at + RENEW_EVERY;
        let mut renewals = FuturesUnordered::new();
        let mut unanswered = UnansweredRenewals::default();
        loop {
            tokio::select! {
                biased;
                () = sleep_until(self.renewed_at + STEP_DOWN_AFTER) => return,
                Some((began_at, result)) = renewals.next() => {
                    unanswered.0.remove(&began_at);
                    match result {
                        Ok(Some(sent_at)) => {
                            self.renewed_at = self.renewed_at.max(sent_at);
                            unanswered.replace_pools_of_those_before(began_at);
                        }
                        Ok(None) => warn!("another replica holds the Lease"),
                        Err(error) => warn!(%error, "cannot renew the Lease"),
                    }
                }
                () = sleep_until(due_at) => {
                    if !unanswered.0.is_empty() {
                        warn!("a renewal of the Lease has no answer yet; sending the next");
                    }
                    let began_at = Instant::now();
                    due_at = began_at + RENEW_EVERY;
                    unanswered.0.insert(began_at, candidate.leases.pool_token());
                    renewals.push(async move { (began_at, candidate.renew().await) });
                }
            }
        }
    }

    /// Frees the Lease, so that a standby need not wait for it to expire.
    pub async fn resign(self) -> Result<(), ApiError> {
        self.candidate.patch_if_held(json!({"op": "remove", "path": HOLDER_PATH})).await
    }
}

/// When each began, and the token for the pool of connections that it went out on.
#[derive(Default)]
struct UnansweredRenewals(BTreeMap<Instant, CancellationToken>);

impl UnansweredRenewals {
    /// A renewal that a later one has overtaken is probably on a silent connection. Lateness alone is no reason to
    /// replace the hub's connections, since that would add to a slow server's load.
    fn replace_pools_of_those_before(&mut self, answered: Instant) {
        let later = self.0.split_off(&answered);
        std::mem::replace(&mut self.0, later).values().for_each(CancellationToken::cancel);
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
