//! Whether a worker's credentials still lead to the cluster that has its runs under way.
//!
//! Another cluster would answer that those runs do not exist. They would count as deleted while they go on, and their
//! retries and rollbacks would run in the wrong place.

use std::sync::Arc;

use kube::core::PartialObjectMeta;
use parking_lot::Mutex;

use super::health::Outage;
use crate::api::{ClusterIdentity, ExecutionStatus, ReleaseEvent, ReleaseGroup};
use crate::retired;
use crate::runtime::client::{ApiError, Client, retry_while_throttled};
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};
use crate::tekton;

/// How many of a worker's runs are looked for. Each costs a request at every try.
const SAMPLE_SIZE: usize = 16;

/// A run that must exist on its worker: an attempt is still open for it, or its rollback is owed.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ActiveClaim {
    pub cluster: String,
    run: Key,
    uid: String,
}

impl ActiveClaim {
    pub fn all_of(owner: &Key, execution: &ExecutionStatus) -> Vec<Self> {
        let undone = execution.rollbacks_owed.iter().filter_map(|owed| {
            let mut runs = execution.pipeline_runs.iter().filter(|it| !it.is_rollback() && it.claimed_uid().is_some());
            runs.rfind(|record| (&record.pipeline, &record.cluster) == (&owed.stage, &owed.cluster))
        });
        let claims = execution.open_attempts().chain(undone).filter_map(|record| {
            let (cluster, uid) = (record.cluster.clone(), record.claimed_uid()?.clone());
            Some(Self { cluster, run: owner.sibling(&record.name), uid })
        });
        claims.collect()
    }
}

/// Every claim by worker, as the fleet controller last saw them. The connections read it.
#[derive(Clone, Default)]
pub struct ActiveClaims(Arc<Mutex<Index<String, ActiveClaim>>>);

impl ActiveClaims {
    pub fn replace(&self, before: &[ActiveClaim], after: &[ActiveClaim]) {
        let mut index = self.0.lock();
        before.iter().for_each(|claim| index.update(claim, [claim.cluster.clone()], []));
        after.iter().for_each(|claim| index.update(claim, [], [claim.cluster.clone()]));
    }

    pub fn sample(&self, cluster: &String) -> Vec<ActiveClaim> {
        self.0.lock().get(cluster).take(SAMPLE_SIZE).cloned().collect()
    }
}

/// As [`ActiveClaims::sample`], but by a live read of the management cluster.
pub async fn read_claims(hub: &Client, cluster: &str) -> Result<Vec<ActiveClaim>, ApiError> {
    let mut claims = read_claims_of(hub, cluster, ReleaseEvent::execution).await?;
    claims.extend(read_claims_of(hub, cluster, ReleaseGroup::execution).await?);
    claims.truncate(SAMPLE_SIZE);
    Ok(claims)
}

async fn read_claims_of<K: Object + kube::Resource<DynamicType = ()>>(
    hub: &Client,
    cluster: &str,
    execution: fn(&K) -> &ExecutionStatus,
) -> Result<Vec<ActiveClaim>, ApiError> {
    let (mut pages, mut claims) = (hub.objects::<K>("").pages::<K>(retired::current()), Vec::new());
    while let Some(page) = pages.next().await? {
        let all = page.iter().flat_map(|owner| ActiveClaim::all_of(&owner.key(), execution(owner)));
        claims.extend(all.filter(|claim| claim.cluster == cluster));
    }
    Ok(claims)
}

/// Whether two identities are those of one cluster, judged without looking at its runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IdentityMatch {
    Same,
    Different,
    Unknown,
}

impl IdentityMatch {
    pub fn of(known: Option<&ClusterIdentity>, found: &ClusterIdentity) -> Self {
        let Some(known) = known else { return Self::Unknown };
        let has_same_authority = known.authority.is_none() || known.authority == found.authority;
        match known.uid.as_ref().zip(found.uid.as_ref()) {
            Some((known, found)) if known == found => Self::Same,
            Some(_) => Self::Different,
            None if known.address == found.address && has_same_authority => Self::Same,
            None => Self::Unknown,
        }
    }

    /// Whether the cluster may be used, if it has `found` of the `claimed` runs. A run's UID exists on one cluster
    /// only, so one run settles a doubt. A cluster with a different UID needs all of them, which shows that the stored
    /// identity is older than those runs.
    fn accepts(self, found: usize, claimed: usize) -> bool {
        match self {
            Self::Same => true,
            Self::Different => found == claimed,
            Self::Unknown => found > 0 || claimed == 0,
        }
    }

    /// Looks for the claimed runs on the cluster that `worker` leads to.
    pub async fn confirm(self, worker: &Client, claims: &[ActiveClaim]) -> Result<(), Outage> {
        let (mut found, mut missing) = (0, None);
        for claim in claims {
            let runs = worker.collection_at(tekton::runs_path(&claim.run.namespace));
            match retry_while_throttled(|| runs.get::<PartialObjectMeta>(&claim.run.name)).await {
                Ok(Some(run)) if run.metadata.uid.as_ref() == Some(&claim.uid) => found += 1,
                Err(error) if error.code() != Some(403) => return Err(Outage::from_tekton(error)),
                _ => missing = missing.or(Some(&claim.run)),
            }
        }
        missing.filter(|_| !self.accepts(found, claims.len())).map_or(Ok(()), |run| Err(Outage::identity_changed(run)))
    }
}

#[cfg(test)]
mod tests {
    use super::IdentityMatch::*;
    use super::*;

    fn identity(address: &str, authority: &str, uid: &str) -> ClusterIdentity {
        let optional = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        ClusterIdentity { address: address.to_owned(), authority: optional(authority), uid: optional(uid) }
    }

    #[test]
    fn uids_decide_and_without_them_only_the_same_route_is_the_same_cluster() {
        let cases = [
            (identity("a", "x", "1"), identity("b", "y", "1"), Same),
            (identity("a", "x", "1"), identity("a", "x", "2"), Different),
            (identity("a", "x", "1"), identity("a", "x", ""), Same),
            (identity("a", "x", ""), identity("a", "x", "2"), Same),
            (identity("a", "", ""), identity("a", "x", ""), Same),
            (identity("a", "x", ""), identity("a", "y", ""), Unknown),
            (identity("a", "x", "1"), identity("b", "x", ""), Unknown),
        ];
        for (known, found, expected) in cases {
            assert_eq!(IdentityMatch::of(Some(&known), &found), expected, "{known:?} {found:?}");
            assert_eq!(IdentityMatch::of(None, &found), Unknown);
        }
    }

    #[test]
    fn any_cluster_will_do_without_runs_and_else_the_runs_must_be_there() {
        for (found, claimed, expected) in
            [(0, 0, [true; 3]), (2, 2, [true; 3]), (1, 2, [true, true, false]), (0, 2, [true, false, false])]
        {
            assert_eq!(
                [Same, Unknown, Different].map(|identity_match| identity_match.accepts(found, claimed)),
                expected
            );
        }
    }
}
