//! Workers that dial home.
//!
//! An [`Agent`] on the worker opens a [`websocket`] to any replica of the hub, and then serves HTTP/2 on it
//! ([`multiplex`]), so that the hub can send it requests for the worker's API server. Start at [`agent`] and [`hub`].
//! [`protocol`] is what they say to each other first.
//!
//! The hub keeps a [`record`] in the worker's Secret, which begins as an [`invitation`]. The record names the replica
//! that has the tunnel, and so the others know where to send their requests.

mod agent;
mod hub;
mod invitation;
mod multiplex;
mod protocol;
mod record;
mod websocket;

pub use self::agent::Agent;
pub use self::hub::{Listeners, StartError, TunnelRoute, Tunnels};
pub use self::invitation::{HubAddress, Invitation, SETTINGS_SECRET, agent_image, agent_name};
pub use self::record::{AgentRecord, TunnelAddress};
