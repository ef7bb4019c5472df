//! Passing another replica's requests into the tunnels that this one has.

use futures::FutureExt;
use http::Request;
use hyper::body::Incoming;
use tokio::net::TcpStream;

use super::accept::Session;
use super::tunnels::Tunnels;
use crate::tunnel::multiplex::{self, boxed};

pub async fn authenticate(socket: TcpStream, tunnels: Tunnels) -> Option<Session> {
    let stream = tunnels.relay_key().await?.accept(socket).await.ok()?;
    let forward = move |request: Request<Incoming>| tunnels.clone().send(request.map(boxed)).boxed();
    Some(multiplex::serve(stream, forward).map(drop).boxed())
}
