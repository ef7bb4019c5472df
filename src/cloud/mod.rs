//! The identity that a cloud gives the hub's pod, and the tokens and keys that are made from it.
//!
//! Start at [`PodIdentity`]. Callers check the hub's config first: nothing here runs, and no address is asked, until
//! one of them wants a token. The pod's variables alone say where requests go. No source of credentials falls back to
//! another, so a pod without an identity never gets its node's from EC2's or Azure's metadata service.

mod aws;
mod azure;
mod cache;
mod error;
mod exchange;
mod google;
mod http;
mod pod_identity;
mod region;
mod sigv4;
mod token;
mod variables;

pub use azure::AKS_SERVER_ID;
pub use error::Error;
pub use pod_identity::{PodIdentity, TokenRequest};
pub use region::Region;
