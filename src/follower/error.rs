//! The limits on a run's followers, the reasons why they cannot be copied, and the messages for `status.waiting`.

use super::copy::{MAX_COPY_USERS, WaitCause};
use super::kind::{FollowerKind, Reference};
use super::locations::{LOCATIONS_CONFIG_MAP, WorkerNamespace};
use crate::api::labels;
use crate::runtime::client::ApiError;

/// The limits for one run. Each follower costs three requests, and all are in memory at once.
pub const MAX_FOLLOWERS: usize = 100;
pub const MAX_REFERENCES: usize = 500;
pub const MAX_BYTES: usize = 8 << 20;

pub enum CopyError {
    /// The original cannot be read on the management cluster.
    Unreadable(Reference, ApiError),
    /// The definitions that an approval stored do not parse.
    DamagedApproval,
    TooMany,
    TooLarge,
    ServiceAccountToken(Reference),
    CannotRecordLocation(ApiError),
    /// This error and those below it come from the worker.
    CannotList(Reference, ApiError),
    CannotWrite(Reference, ApiError),
    MustWait(Reference, WaitCause),
}

impl CopyError {
    pub fn explain(&self, location: &WorkerNamespace) -> String {
        let follow_label = format!("the label {}", labels::FOLLOW);
        let cannot_copy = |follower: &Reference, why: &str| format!("cannot copy {follower} to {location}: {why}");
        match self {
            Self::Unreadable(follower, error) => {
                format!("cannot look for {follower} on the management cluster; trying again: {error}")
            }
            Self::DamagedApproval => {
                "the definitions that were approved cannot be read: amend the release, and approve again".to_owned()
            }
            Self::TooMany => format!(
                "a run may have {MAX_FOLLOWERS} followers among {MAX_REFERENCES} references: merge some, or put \
                 them on the worker yourself and remove {follow_label}"
            ),
            Self::TooLarge => format!(
                "a run's followers may take {} MiB: shrink some, or put them on the worker yourself and \
                 remove {follow_label}",
                MAX_BYTES >> 20
            ),
            Self::ServiceAccountToken(follower) => cannot_copy(
                follower,
                &format!(
                    "a ServiceAccount's token belongs to its cluster; use an Opaque Secret, or remove {follow_label}"
                ),
            ),
            Self::CannotRecordLocation(error) => format!(
                "cannot note the followers in ConfigMap {LOCATIONS_CONFIG_MAP} of the hub's namespace, which the \
                 hub must be allowed to create and patch; trying again: {error}"
            ),
            Self::CannotList(follower, error) => {
                cannot_copy(follower, &format!("{}: {error}", suggested_fix(follower, error)))
            }
            Self::CannotWrite(follower, error) => {
                let detail = match error.code() {
                    // An admission policy's answer may quote what it was sent.
                    Some(code) if follower.kind == FollowerKind::Secret => {
                        format!("HTTP {code}; the worker's words are withheld, since they may quote the Secret")
                    }
                    _ => error.to_string(),
                };
                cannot_copy(follower, &format!("{}: {detail}", suggested_fix(follower, error)))
            }
            Self::MustWait(follower, WaitCause::Terminating) => {
                cannot_copy(follower, "the last copy is being deleted; if that lasts, remove its finalizers")
            }
            Self::MustWait(follower, WaitCause::TypeChanged) => {
                cannot_copy(follower, "its type has changed, so the runs that use the last copy must end first")
            }
            Self::MustWait(follower, WaitCause::TooManyUsers) => {
                cannot_copy(follower, &format!("{MAX_COPY_USERS} runs use the copy, so one of them must end first"))
            }
        }
    }
}

fn suggested_fix(follower: &Reference, error: &ApiError) -> String {
    match error.code() {
        Some(404) if error.missing().is_none() && follower.kind.is_tekton_kind() => {
            format!("install a Tekton that serves {} in {}", follower.kind.plural(), follower.kind.api_version())
        }
        Some(403) => "apply and bind deploy/worker-rbac-followers.yaml there, or lift the quota or policy that \
                      forbids it"
            .to_owned(),
        Some(400 | 413 | 422) => "the worker refuses it; correct it on the management cluster".to_owned(),
        _ => "trying again".to_owned(),
    }
}
