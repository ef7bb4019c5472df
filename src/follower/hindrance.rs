//! Why a run's followers are not on its worker yet, in words for `status.waiting`.

use super::copy::{MAX_HOLDERS, Obstacle};
use super::kind::{Kind, Reference};
use super::supply::{MAX_BYTES, MAX_FOLLOWERS, MAX_REFERENCES};
use super::{Place, REGISTER};
use crate::api::labels;
use crate::runtime::client::ApiError;

pub enum Hindrance {
    /// On the hub cluster.
    Unreadable(Reference, ApiError),
    /// What an approval stored does not parse.
    Damaged,
    TooMany,
    TooLarge,
    Token(Reference),
    Unregistered(ApiError),
    /// On the worker, as are the rest.
    CannotLook(Reference, ApiError),
    CannotWrite(Reference, ApiError),
    Obstructed(Reference, Obstacle),
}

impl Hindrance {
    pub fn explain(&self, place: &Place) -> String {
        let unlabel = format!("the label {}", labels::FOLLOW);
        let cannot_copy = |follower: &Reference, why: &str| format!("cannot copy {follower} to {place}: {why}");
        match self {
            Self::Unreadable(follower, error) => {
                format!("cannot look for {follower} on the hub cluster; trying again: {error}")
            }
            Self::Damaged => {
                "the definitions that were approved cannot be read: amend the release, and approve again".to_owned()
            }
            Self::TooMany => format!(
                "a run may have {MAX_FOLLOWERS} followers among {MAX_REFERENCES} references: merge some, or put \
                 them on the worker yourself and remove {unlabel}"
            ),
            Self::TooLarge => format!(
                "a run's followers may take {} MiB: shrink some, or put them on the worker yourself and remove {unlabel}",
                MAX_BYTES >> 20
            ),
            Self::Token(follower) => cannot_copy(
                follower,
                &format!("a ServiceAccount's token belongs to its cluster; use an Opaque Secret, or remove {unlabel}"),
            ),
            Self::Unregistered(error) => format!(
                "cannot note the followers in ConfigMap {REGISTER} of the hub's namespace, which the hub must be \
                 allowed to create and patch; trying again: {error}"
            ),
            Self::CannotLook(follower, error) => cannot_copy(follower, &format!("{}: {error}", fix(follower, error))),
            Self::CannotWrite(follower, error) => {
                let said = match error.code() {
                    // An admission policy's answer may quote what it was sent.
                    Some(code) if follower.kind == Kind::Secret => {
                        format!("HTTP {code}; the worker's words are withheld, since they may quote the Secret")
                    }
                    _ => error.to_string(),
                };
                cannot_copy(follower, &format!("{}: {said}", fix(follower, error)))
            }
            Self::Obstructed(follower, Obstacle::Terminating) => {
                cannot_copy(follower, "the last copy is being deleted; if that lasts, remove its finalizers")
            }
            Self::Obstructed(follower, Obstacle::OtherType) => {
                cannot_copy(follower, "its type has changed, so the runs that use the last copy must end first")
            }
            Self::Obstructed(follower, Obstacle::TooManyHolders) => {
                cannot_copy(follower, &format!("{MAX_HOLDERS} runs use the copy, so one of them must end first"))
            }
        }
    }
}

fn fix(follower: &Reference, error: &ApiError) -> String {
    match error.code() {
        Some(404) if error.missing() == Some("namespaces") => "create that namespace".to_owned(),
        Some(404) if error.missing().is_none() && follower.kind.is_tektons() => {
            format!("install a Tekton that serves {} in {}", follower.kind.plural(), follower.kind.api_version())
        }
        Some(403) => "apply and bind deploy/worker-rbac-followers.yaml there, or lift the quota or policy that \
                      forbids it"
            .to_owned(),
        Some(400 | 413 | 422) => "the worker refuses it; correct it on the hub cluster".to_owned(),
        _ => "trying again".to_owned(),
    }
}
