//! Deciding whether an agent is who it says, and what the hub then keeps of it.

use jiff::Timestamp;

use crate::tunnel::protocol::Claim;
use crate::tunnel::record::{AgentRecord, TunnelAddress, digest};

/// Why an agent is refused. It logs the message.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, thiserror::Error)]
pub enum Refusal {
    /// A stranger learns nothing from it, not even whether the worker exists.
    #[error(
        "this agent's invitation is used, replaced or for another name, or its worker was removed: run `yardmaster \
         cluster invite` again"
    )]
    Unknown,
    #[error("the invitation expired at {0}: run `yardmaster cluster invite` again")]
    Expired(Timestamp),
    #[error(
        "this credential belongs to another cluster: invite this one under its own name or, if it takes the other's \
         place, with `yardmaster cluster invite --replace`"
    )]
    OtherCluster,
    #[error("another agent is connected as this worker: stop one of them, or invite this cluster under its own name")]
    OtherAgent,
}

pub fn authenticate(record: &AgentRecord, claim: &Claim, now: Timestamp) -> Result<(), Refusal> {
    let is_digest_of = |known: &String, secret: &String| *known == digest(secret);
    match record {
        AgentRecord::Invited { invitation_digest, expires_at } => {
            if !claim.earlier.iter().any(|secret| is_digest_of(invitation_digest, secret)) {
                Err(Refusal::Unknown)
            } else if now >= *expires_at {
                Err(Refusal::Expired(*expires_at))
            } else {
                Ok(())
            }
        }
        AgentRecord::Joined { credential_digest, cluster_uid, .. } => {
            if !claim.secrets().any(|secret| is_digest_of(credential_digest, secret)) {
                Err(Refusal::Unknown)
            } else if *cluster_uid != claim.cluster_uid {
                Err(Refusal::OtherCluster)
            } else {
                Ok(())
            }
        }
    }
}

/// The tunnel that must be dead before this agent may open one. A copy of a whole cluster has the same UID and the same
/// credential, and the two would otherwise take the worker from each other in turn, and each get some of its runs.
pub fn rival<'a>(record: &'a AgentRecord, claim: &Claim) -> Option<&'a TunnelAddress> {
    record.tunnel().filter(|tunnel| tunnel.agent_process != claim.agent_process)
}

/// The record of an authenticated agent that has `tunnel`.
pub fn joined(claim: &Claim, tunnel: TunnelAddress) -> AgentRecord {
    AgentRecord::Joined { credential_digest: digest(&claim.newest), cluster_uid: claim.cluster_uid.clone(), tunnel }
}

/// Only the agent that has the tunnel may rotate, or a copy could lock it out.
pub fn rotated(record: &AgentRecord, claim: &Claim) -> Result<AgentRecord, Refusal> {
    let own = record.tunnel().filter(|_| rival(record, claim).is_none());
    Ok(joined(claim, own.ok_or(Refusal::OtherAgent)?.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::constant(1000, 0);

    /// `secrets` has the newest first.
    fn claim(secrets: &str, cluster: &str, process: &str) -> Claim {
        let mut secrets = secrets.split(' ').map(str::to_owned);
        let newest = secrets.next().unwrap();
        Claim { newest, earlier: secrets.collect(), cluster_uid: cluster.into(), agent_process: process.into() }
    }

    fn invited(expires_at: Timestamp) -> AgentRecord {
        AgentRecord::Invited { invitation_digest: digest("invitation"), expires_at }
    }

    fn after_joining(claim: &Claim) -> AgentRecord {
        let relay = ([127, 0, 0, 1], 1).into();
        joined(claim, TunnelAddress { id: "t".into(), agent_process: claim.agent_process.clone(), relay })
    }

    #[test]
    fn an_agent_is_known_by_any_secret_that_it_has_and_only_from_the_cluster_that_joined() {
        let (open, used) = (invited(Timestamp::MAX), after_joining(&claim("one invitation", "eu", "a")));
        let cases = [
            ("joining", &open, "one invitation", "eu", Ok(())),
            ("another name's invitation", &open, "one other", "eu", Err(Refusal::Unknown)),
            ("the invitation as the credential", &open, "invitation other", "eu", Err(Refusal::Unknown)),
            ("too late", &invited(NOW), "one invitation", "eu", Err(Refusal::Expired(NOW))),
            ("a stranger at an expired one", &invited(NOW), "one other", "eu", Err(Refusal::Unknown)),
            ("the reply to joining was lost", &used, "one invitation", "eu", Ok(())),
            ("the hub was restored", &used, "three two one invitation", "eu", Ok(())),
            ("a used invitation", &used, "another invitation", "eu", Err(Refusal::Unknown)),
            ("a copy of the Secret", &used, "one invitation", "us", Err(Refusal::OtherCluster)),
        ];
        for (what, record, secrets, cluster, expected) in cases {
            assert_eq!(authenticate(record, &claim(secrets, cluster, "a"), NOW), expected, "{what}");
        }
    }

    #[test]
    fn a_rotation_locks_out_a_copy_and_a_copy_cannot_rotate() {
        let (record, copy) = (after_joining(&claim("one invitation", "eu", "a")), claim("2 one invitation", "eu", "b"));
        assert!(rival(&record, &copy).is_some());
        assert_eq!(rotated(&record, &copy), Err(Refusal::OtherAgent));
        assert_eq!(rotated(&invited(Timestamp::MAX), &copy), Err(Refusal::OtherAgent));

        let original = claim("two one invitation", "eu", "a");
        let after = rotated(&record, &original).unwrap();
        assert_eq!((after.tunnel(), rival(&after, &original)), (record.tunnel(), None));
        assert_eq!([&original, &copy].map(|it| authenticate(&after, it, NOW)), [Ok(()), Err(Refusal::Unknown)]);
    }
}
