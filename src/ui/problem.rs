//! Why a request gets no page.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use crate::runtime::secrets::NoRandomness;

/// [`super::layout::problem_page`] shows it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub status: StatusCode,
    /// The cause and the fix, in sentences.
    pub message: String,
    /// The caption and address of the link to go on with, in place of Home.
    pub link: Option<(&'static str, String)>,
}

impl Problem {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), link: None }
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    /// The problem with a request that the router has refused by itself.
    pub fn of_status(status: StatusCode) -> Self {
        let message = match status {
            StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST => "There is no page at this address.",
            StatusCode::METHOD_NOT_ALLOWED => "This address takes no such request.",
            StatusCode::PAYLOAD_TOO_LARGE => "The form is larger than 1 MiB, so nothing was done. Shorten it.",
            _ => "The request failed. Try again.",
        };
        Self::new(status, message)
    }

    pub fn with_link(self, caption: &'static str, address: String) -> Self {
        Self { link: Some((caption, address)), ..self }
    }
}

impl From<NoRandomness> for Problem {
    fn from(error: NoRandomness) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}
