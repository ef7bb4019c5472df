//! Turns the failure of a request to a bucket or folder into a reason and a message for the status.
//!
//! The hub writes its own messages. A server's message may quote the access key's id. It also differs with every
//! request, so a status that contained it would be rewritten again and again.

use std::io::ErrorKind;

use object_store::client::HttpError;

use crate::api::StorageFault;
use crate::cloud;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct StorageError {
    pub fault: StorageFault,
    message: String,
}

impl StorageError {
    pub fn new(fault: StorageFault, message: String) -> Self {
        Self { fault, message }
    }

    pub fn invalid(message: String) -> Self {
        Self::new(StorageFault::InvalidConfiguration, message)
    }
}

/// Whether the error says that the bucket exists and the object does not.
pub(super) fn is_object_missing(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. }) && s3_error_code(&error.to_string()) != Some("NoSuchBucket")
}

/// `step` completes "cannot …" in the message, such as `write to`.
pub(super) fn classify(error: &(dyn std::error::Error + 'static), step: &str, location: &str) -> StorageError {
    let causes = || std::iter::successors(Some(error), |error| error.source());
    let text = error.to_string();
    if let Some(error) = causes().find_map(|cause| cause.downcast_ref::<cloud::Error>()) {
        let fault = if error.is_transient() { StorageFault::Unreachable } else { StorageFault::WrongCredentials };
        StorageError::new(fault, format!("there are no keys for {location}, as {error}"))
    } else if causes().any(|cause| cause.is::<HttpError>()) {
        let cause = causes().last().map(ToString::to_string).unwrap_or_default();
        StorageError::new(StorageFault::Unreachable, format!("cannot reach {location}: {cause}; check the endpoint"))
    } else if let Some(error) = causes().find_map(|cause| cause.downcast_ref::<std::io::Error>()) {
        from_io_error(error, step, location)
    } else {
        // `object_store` does not export the type of its HTTP errors, so the status is read from the text.
        let status = text.split_once("status code: ").and_then(|(_, rest)| rest.get(..3)?.parse().ok());
        from_http_reply(status.or(text.contains("redirect").then_some(301)), &text, step, location)
    }
}

pub(super) fn from_http_reply(status: Option<u16>, body: &str, step: &str, location: &str) -> StorageError {
    use StorageFault::*;
    let (fault, advice) = match (s3_error_code(body).unwrap_or_default(), status.unwrap_or_default()) {
        ("InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "ExpiredToken", _) | (_, 401) => {
            (WrongCredentials, "the credentials are wrong; correct them")
        }
        ("RequestTimeTooSkewed", _) => (Failed, "this clock and the server's differ; correct one"),
        ("AuthorizationHeaderMalformed", _) | (_, 301 | 307) => (InvalidConfiguration, "check the region"),
        (_, 403) => (Forbidden, "these credentials may not; allow them to list, read, write and delete there"),
        ("NoSuchBucket", _) => (BucketNotFound, "the bucket does not exist"),
        (_, 502..=504) => (Unreachable, "the server is not available"),
        _ => (Failed, "check that the endpoint speaks S3"),
    };
    let details: Vec<_> =
        s3_error_code(body).map(str::to_owned).into_iter().chain(status.map(|it| format!("HTTP {it}"))).collect();
    let details = if details.is_empty() { "an unreadable reply".to_owned() } else { details.join(", ") };
    StorageError::new(fault, format!("cannot {step} {location} ({details}): {advice}"))
}

pub(super) fn from_io_error(error: &std::io::Error, step: &str, location: &str) -> StorageError {
    let is_forbidden = matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem);
    let fault = if is_forbidden { StorageFault::Forbidden } else { StorageFault::Failed };
    StorageError::new(fault, format!("cannot {step} {location}: {}; mount a writable volume there", error.kind()))
}

pub(super) fn s3_error_code(body: &str) -> Option<&str> {
    let (code, _) = body.split_once("<Code>")?.1.split_once("</Code>")?;
    (code.len() < 64 && code.bytes().all(|byte| byte.is_ascii_alphanumeric())).then_some(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_is_classified_by_its_code_and_its_body_is_never_quoted() {
        let cases = [
            (403, "InvalidAccessKeyId", StorageFault::WrongCredentials),
            (403, "SignatureDoesNotMatch", StorageFault::WrongCredentials),
            (400, "ExpiredToken", StorageFault::WrongCredentials),
            (403, "AccessDenied", StorageFault::Forbidden),
            (404, "NoSuchBucket", StorageFault::BucketNotFound),
            (301, "PermanentRedirect", StorageFault::InvalidConfiguration),
            (503, "SlowDown", StorageFault::Unreachable),
            (500, "<b>hidden</b>", StorageFault::Failed),
        ];
        for (status, code, fault) in cases {
            let body = format!("<Error><Code>{code}</Code><AWSAccessKeyId>hidden</AWSAccessKeyId></Error>");
            let error = from_http_reply(Some(status), &body, "list", "s3://b");
            assert!(error.fault == fault && !error.to_string().contains("hidden"), "{error:?}");
        }
    }
}
