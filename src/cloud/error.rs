//! Why a cloud gave no credentials.
//!
//! No message quotes a reply, apart from its error code. A reply may repeat the token that it refuses. It also differs
//! with every request, so a status that contained it would be rewritten again and again.

use std::io::ErrorKind;
use std::time::Duration;

/// A service that the hub asks for credentials.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Service {
    pub name: &'static str,
    /// What to do if the service refuses.
    pub advice: &'static str,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the hub's pod has no {cloud} identity, since {variable} is not set: {fix}, and restart the pod")]
    NoIdentity { cloud: &'static str, variable: &'static str, fix: &'static str },
    #[error("the hub's pod has an invalid {0}: correct that variable")]
    InvalidVariable(&'static str),
    #[error("the hub cannot read the file that {0} names ({1}): mount the token there")]
    TokenFile(&'static str, ErrorKind),
    #[error("the hub has no certificates to trust: add the public authorities to its image")]
    NoAuthorities,
    #[error("the hub cannot reach {}: check the pod's network policy and proxy", .0.name)]
    Unreachable(Service),
    #[error("{} did not answer within {:?}: check the pod's network policy and proxy", .0.name, .1)]
    Deadline(Service, Duration),
    #[error("{} is not available ({}); the hub keeps trying", .0.name, .1)]
    Unavailable(Service, String),
    #[error("{} refused ({}): {}", .0.name, .1, .0.advice)]
    Refused(Service, String),
    #[error("the reply of {} has no usable credentials: check its address", .0.name)]
    Malformed(Service),
    #[error("the cloud gave credentials that have expired: check the hub's clock")]
    Expired,
    #[error("the hub cannot sign a request with the keys that AWS gave it")]
    Signing,
}

impl Error {
    /// Whether the error may pass without anybody's help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Deadline(..) | Self::Unavailable(..))
    }
}
