//! The two requests that an agent makes. Agents are upgraded later than their hub, so these must keep their meaning.

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use crate::api::names::is_short_object_name;

/// How many credentials an agent keeps. A hub that is restored from a snapshot knows only an earlier one, and with a
/// new one each day, that snapshot may be two months old. The header stays under the 8 KiB that proxies allow.
pub const MAX_CREDENTIALS: usize = 64;

const CLUSTER_UID: HeaderName = HeaderName::from_static("yardmaster-cluster-uid");
const AGENT_PROCESS: HeaderName = HeaderName::from_static("yardmaster-agent-process");

/// A request through the tunnel that the agent answers itself. It says that another agent has shown its credential.
pub const RIVAL_PATH: &str = "/yardmaster/rival";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    OpenTunnel,
    RotateCredential,
}

impl Call {
    pub fn method_and_path(self, worker: &str) -> (Method, String) {
        match self {
            Self::OpenTunnel => (Method::GET, format!("/agents/{worker}/tunnel")),
            Self::RotateCredential => (Method::POST, format!("/agents/{worker}/credential")),
        }
    }

    /// The call, and the worker that it is for.
    pub fn recognise<'a>(method: &Method, path: &'a str) -> Option<(Self, &'a str)> {
        let worker = path.split('/').nth(2).filter(|name| is_short_object_name(name))?;
        let is_meant = |call: &Self| call.method_and_path(worker) == (method.clone(), path.to_owned());
        Some(([Self::OpenTunnel, Self::RotateCredential].into_iter().find(is_meant)?, worker))
    }
}

/// Who an agent says that it is.
///
/// It shows every secret that it has. The hub accepts it if it knows any of them, and from then on knows only the
/// newest. That one rule covers joining, rotation, a lost reply to either, and a hub that was restored.
#[derive(Clone, PartialEq)]
pub struct Claim {
    pub newest: String,
    /// The earlier credentials, and last the invitation.
    pub earlier: Vec<String>,
    pub cluster_uid: String,
    pub agent_process: String,
}

impl Claim {
    pub fn to_headers(&self) -> Result<HeaderMap, http::header::InvalidHeaderValue> {
        let mut secrets = HeaderValue::try_from(format!("Bearer {}.{}", self.newest, self.earlier.join(".")))?;
        secrets.set_sensitive(true);
        Ok(HeaderMap::from_iter([
            (AUTHORIZATION, secrets),
            (CLUSTER_UID, HeaderValue::try_from(&self.cluster_uid)?),
            (AGENT_PROCESS, HeaderValue::try_from(&self.agent_process)?),
        ]))
    }

    pub fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let text = |name| headers.get(name)?.to_str().ok();
        let id = |name| text(name).filter(|id| is_short_object_name(id)).map(str::to_owned);
        let (newest, earlier) = text(AUTHORIZATION)?.strip_prefix("Bearer ")?.split_once('.')?;
        let earlier = Vec::from_iter(earlier.split('.').take(MAX_CREDENTIALS).map(str::to_owned));
        // Otherwise an invitation could become the credential, and so work twice.
        let is_new = newest.len() >= 32 && earlier.iter().all(|secret| secret != newest);
        is_new.then_some(Self {
            newest: newest.to_owned(),
            earlier,
            cluster_uid: id(CLUSTER_UID)?,
            agent_process: id(AGENT_PROCESS)?,
        })
    }

    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.newest).chain(&self.earlier)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_calls_are_recognised_and_only_for_a_name() {
        let cases = [
            (Method::GET, "/agents/edge-7/tunnel", Some((Call::OpenTunnel, "edge-7"))),
            (Method::POST, "/agents/edge-7/credential", Some((Call::RotateCredential, "edge-7"))),
            (Method::GET, "/agents/edge-7/credential", None),
            (Method::GET, "/agents/../tunnel", None),
            (Method::GET, "/agents//tunnel", None),
            (Method::GET, "/other/edge-7/tunnel", None),
            (Method::GET, "/agents/edge-7/tunnel/more", None),
        ];
        for (method, path, expected) in cases {
            assert_eq!(Call::recognise(&method, path), expected, "{path}");
        }
    }

    #[test]
    fn a_claim_is_read_back_unless_its_newest_credential_is_weak_or_not_new() {
        let secret = |number: usize| format!("{number:048}");
        let claim = Claim {
            newest: secret(0),
            earlier: (1..=MAX_CREDENTIALS).map(secret).collect(),
            cluster_uid: "6f1c-42".into(),
            agent_process: "a1".into(),
        };
        let read_back = |claim: &Claim| Claim::from_headers(&claim.to_headers().unwrap());
        assert!(read_back(&claim).as_ref() == Some(&claim));
        assert!(claim.to_headers().unwrap()[AUTHORIZATION].len() < 8000);
        assert!(read_back(&Claim { newest: secret(MAX_CREDENTIALS), ..claim.clone() }).is_none());
        assert!(read_back(&Claim { newest: "short".into(), ..claim.clone() }).is_none());
        assert!(read_back(&Claim { cluster_uid: String::new(), ..claim }).is_none());
    }
}
