//! How a request can fail, and what that proves.

use std::error::Error;
use std::fmt::Display;
use std::time::Duration;

use tracing::{debug, trace, warn};

use crate::api::names::abridge;

/// An error's text ends up in statuses, and a proxy may answer with a whole web page.
const MAX_MESSAGE: usize = 768;

/// The bounds on a pause that a server asks for. With no pause the hub would spin, and with a mistaken day it would see
/// nothing for that long.
const MIN_RETRY_AFTER: Duration = Duration::from_secs(1);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    /// The server answered with an error status.
    #[error("{message} (HTTP {code})")]
    Refused {
        code: u16,
        message: String,
        /// For a 404 about one object, that object's resource, such as `namespaces`.
        missing: Option<String>,
    },
    /// The server did nothing, and asks for a pause before the next try.
    #[error("{message} (HTTP 429)")]
    Throttled { message: String, retry_after: Duration },
    /// There was no answer that we could read, so a write may or may not have happened.
    #[error("{0}")]
    Unanswered(String),
    #[error("the list would take too much memory")]
    ListTooLarge,
}

impl ApiError {
    /// A conflict that the hub found itself, by a live read. Controllers treat it like the server's.
    pub fn conflict(message: impl Into<String>) -> Self {
        Self::Refused { code: 409, message: message.into(), missing: None }
    }

    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::Throttled { .. } => Some(429),
            _ => None,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Throttled { retry_after, .. } => Some(*retry_after),
            _ => None,
        }
    }

    /// Whether someone else wrote first. That is no fault: the watch will bring their version.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// Whether the object is larger than the server or its etcd accepts. etcd's refusals arrive as internal errors.
    pub fn is_object_too_large(&self) -> bool {
        let etcd = ["request is too large", "larger than max"];
        matches!(self, Self::Refused { code, message, .. }
            if *code == 413 || *code == 500 && etcd.iter().any(|words| message.contains(words)))
    }

    /// The resource of which an object is missing. A 404 from a proxy, or for a kind that is not
    /// installed, names none, and proves nothing about any object.
    pub fn missing(&self) -> Option<&str> {
        match self {
            Self::Refused { missing, .. } => missing.as_deref(),
            _ => None,
        }
    }

    pub(super) fn throttled(status: &kube::core::Status, header: Option<Duration>) -> Self {
        let detail = status.details.as_ref().map(|details| Duration::from_secs(details.retry_after_seconds.into()));
        let retry_after = header.or(detail).unwrap_or_default().clamp(MIN_RETRY_AFTER, MAX_RETRY_AFTER);
        Self::Throttled { message: abridge(&status.message, MAX_MESSAGE), retry_after }
    }

    pub(super) fn unanswered(error: &dyn Error) -> Self {
        Self::Unanswered(abridge(&cause(error), MAX_MESSAGE))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => (*status).into(),
            kube::Error::Service(cause) => {
                cause.downcast_ref::<Self>().cloned().unwrap_or_else(|| Self::unanswered(&*cause))
            }
            other => Self::unanswered(&other),
        }
    }
}

impl From<kube::core::Status> for ApiError {
    fn from(status: kube::core::Status) -> Self {
        if status.code == 429 {
            return Self::throttled(&status, None);
        }
        let details = status.details.filter(|details| status.code == 404 && !details.name.is_empty());
        let message = abridge(&status.message, MAX_MESSAGE);
        Self::Refused { code: status.code, message, missing: details.map(|details| details.kind) }
    }
}

impl From<kube::core::request::Error> for ApiError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::unanswered(&error)
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Unanswered(abridge(&format!("unreadable JSON: {error}"), MAX_MESSAGE))
    }
}

/// The innermost error. The outer ones only name the libraries that it passed through.
pub fn cause(error: &dyn Error) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// Logs a request that failed and will be tried again.
pub fn log_failure<T>(result: &Result<T, ApiError>, action: &str, object: &dyn Display) {
    match result {
        Ok(_) => trace!(%object, "did {action}"),
        Err(error) if error.is_conflict() => debug!(%object, "cannot {action}: it has changed"),
        Err(error) => warn!(%object, error = error.to_string(), "cannot {action}; trying again"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_object_is_too_large_whether_the_server_or_its_etcd_says_so() {
        let cases = [
            (413, "Request entity too large: limit is 3145728", true),
            (500, "etcdserver: request is too large", true),
            (500, "rpc error: code = ResourceExhausted desc = trying to send message larger than max", true),
            (500, "etcdserver: request timed out", false),
        ];
        for (code, message, expected) in cases {
            assert_eq!(
                ApiError::Refused { code, message: message.into(), missing: None }.is_object_too_large(),
                expected
            );
        }
    }

    #[test]
    fn only_the_api_server_can_say_that_an_object_is_missing() {
        let cases = [
            (json!({"code": 404, "details": {"name": "a", "kind": "pipelineruns"}}), Some("pipelineruns")),
            (json!({"code": 404, "message": "404 page not found"}), None),
            (json!({"code": 404, "reason": "NotFound", "details": {}}), None),
            (json!({"code": 403, "details": {"name": "a", "kind": "pipelineruns"}}), None),
        ];
        for (status, expected) in cases {
            let error = ApiError::from(serde_json::from_value::<kube::core::Status>(status).unwrap());
            assert_eq!(error.missing(), expected, "{error}");
        }
    }
}
