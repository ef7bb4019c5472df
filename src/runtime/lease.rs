//! Leader election through a Lease.
//!
//! Dispatch is safe even with two leaders. The election only keeps replicas from overwriting each other's statuses.
//! Only the local monotonic clock is trusted: the times in the Lease are written for people.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::ObjectMeta;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use super::client::{ApiError, Client, Collection};
use super::object::{Object, Version};

const NAME: &str = "yardmaster";

/// How long a Lease must stay unchanged before another replica takes it. A leader's crash stops work for this long.
const DURATION_SECONDS: u8 = 15;

/// A leader that has not renewed for this long steps down. The rest of the Lease's duration is a safety margin.
const STEP_DOWN_AFTER: Duration = Duration::from_secs(10);

const RENEW_EVERY: Duration = Duration::from_secs(2);

/// Short enough that one request which hangs leaves time for another.
const RENEW_DEADLINE: Duration = Duration::from_secs(3);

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
    lease: Arc<Lease>,
    /// When the last successful write was sent, which is before anyone else could have seen it.
    renewed_at: Instant,
}

impl LeaseCandidate {
    pub fn new(client: &Client, namespace: &str, shard: Option<&str>, identity: String) -> Self {
        Self { name: name(shard), leases: client.objects::<Lease>(namespace), identity, last_seen: None }
    }

    /// Takes the Lease if it is free. Otherwise returns the candidate.
    pub async fn try_to_lead(mut self) -> Result<Leader, Self> {
        let renewed_at = Instant::now();
        match self.try_acquire().await {
            Ok(Some(lease)) => return Ok(Leader { candidate: self, lease, renewed_at }),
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

    async fn try_acquire(&mut self) -> Result<Option<Arc<Lease>>, ApiError> {
        let Some(lease) = self.leases.get::<Lease>(&self.name).await? else {
            let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
            return self.leases.create(&self.with_own_claim(&Lease { metadata, spec: None })).await.map(Some);
        };
        let is_free = holder(&lease).is_none_or(|holder| holder == self.identity);
        if is_free || self.has_expired(lease.version()) {
            return self.leases.replace(&self.with_own_claim(&lease)).await.map(Some);
        }
        Ok(None)
    }

    fn has_expired(&mut self, version: Version) -> bool {
        let watched = self.last_seen.filter(|(watched, _)| *watched == version);
        let (_, since) = self.last_seen.insert(watched.unwrap_or((version, Instant::now())));
        since.elapsed() >= Duration::from_secs(DURATION_SECONDS.into())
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
}

impl Leader {
    /// Renews the Lease, and returns when we can no longer be sure that we hold it.
    pub async fn keep_renewing(&mut self) {
        loop {
            let step_down_at = self.renewed_at + STEP_DOWN_AFTER;
            let renewal = async {
                sleep(RENEW_EVERY).await;
                let pool_token = self.candidate.leases.pool_token();
                if timeout(RENEW_DEADLINE, self.renew()).await.is_err() {
                    pool_token.cancel();
                }
            };
            if timeout_at(step_down_at, renewal).await.is_err() || self.renewed_at.elapsed() >= STEP_DOWN_AFTER {
                return;
            }
        }
    }

    async fn renew(&mut self) {
        let sent_at = Instant::now();
        let renewed = match self.candidate.leases.replace(&self.candidate.with_own_claim(&self.lease)).await {
            // Either a reply was lost, or the Lease was taken or deleted. A fresh read tells.
            Err(error) if error.code().is_some() => self.candidate.try_acquire().await,
            other => other.map(Some),
        };
        match renewed {
            Ok(Some(lease)) => (self.lease, self.renewed_at) = (lease, sent_at),
            Ok(None) => warn!("another replica holds the Lease"),
            Err(error) => warn!(%error, "cannot renew the Lease"),
        }
    }

    /// Frees the Lease, so that a standby need not wait for it to expire.
    pub async fn resign(self) -> Result<(), ApiError> {
        let LeaseCandidate { name, leases, identity, .. } = self.candidate;
        let current = leases.get::<Lease>(&name).await?;
        if let Some(lease) = current.filter(|lease| holder(lease) == Some(&identity)) {
            let spec = lease.spec.clone().map(|spec| LeaseSpec { holder_identity: None, ..spec });
            leases.replace(&Lease { metadata: lease.metadata.clone(), spec }).await?;
        }
        Ok(())
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
