//! `yardmaster agent`: keeping one tunnel open from a worker to the hub.
//!
//! [`store`] is the agent's Secret, [`dial`] makes its requests to the hub, and [`forward`] answers the hub's.

mod dial;
mod forward;
mod store;

use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use http::{Request, Response};
use hyper::body::Incoming;
use k8s_openapi::api::core::v1::Namespace;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use self::dial::Dialer;
use self::forward::ApiServer;
use self::store::{Settings, Store};
use super::multiplex::{self, empty_body};
use super::protocol::{Claim, RIVAL_PATH};
use crate::runtime::client::{Client, Limits, cause};
use crate::runtime::object::Key;
use crate::runtime::secrets::{random_bytes, random_token};

const LIMITS: Limits = Limits { deadline: Duration::from_secs(10), concurrency: 2, page_size: 1 };

const ROTATION_PERIOD: Duration = Duration::from_secs(24 * 3600);
const ROTATION_RETRY: Duration = Duration::from_secs(60);

/// A rival that reads the same Secret cannot be locked out, and must not use up the credentials that the agent keeps.
const RIVAL_PAUSE: Duration = Duration::from_secs(3600);

/// The pause before dialling again is random up to a limit, so that the agents of one replica do not all come back at
/// once. The limit doubles from the first of these to the second. A hub that returns must be in use within 30 s.
const FIRST_PAUSE_LIMIT: Duration = Duration::from_secs(2);
const LAST_PAUSE_LIMIT: Duration = Duration::from_secs(12);

/// A tunnel that closes sooner counts as a failure to connect.
const SETTLED_AFTER: Duration = Duration::from_secs(10);

pub struct Agent {
    client: Client,
    api_server: ApiServer,
    store: Store,
    process: String,
    /// Each start rotates at once. So of two copies of one agent, the first to connect locks the other out for good.
    rotation_due: Instant,
    ignores_rivals_until: Instant,
}

impl Agent {
    /// `secret` is the Secret that came with the invitation.
    pub fn new(mut cluster: kube::Config, secret: Key) -> Result<Self, String> {
        // `HTTPS_PROXY` is the way to the hub.
        cluster.proxy_url = None;
        let unusable = |error: &dyn std::error::Error| format!("cannot make a client for this cluster: {error}");
        let client = Client::unmeasured(cluster.clone(), LIMITS).map_err(|error| unusable(&error))?;
        Ok(Self {
            api_server: ApiServer::new(cluster).map_err(|error| unusable(&error))?,
            store: Store::new(&client, secret),
            client,
            process: random_token().map_err(|error| error.to_string())?,
            rotation_due: Instant::now(),
            ignores_rivals_until: Instant::now(),
        })
    }

    /// Never gives up. It reads its Secret for each try, so a new invitation needs no restart.
    pub async fn run(mut self) -> Infallible {
        let (mut failures, mut last_logged) = (0_u32, None);
        loop {
            let mut opened = None;
            let Err(why) = self.hold_a_tunnel(&mut opened).await;
            if last_logged.replace(why.clone()).as_ref() != Some(&why) || opened.is_some() {
                warn!("{why}");
            }
            let had_settled = opened.is_some_and(|time| time.elapsed() > SETTLED_AFTER);
            failures = if had_settled { 0 } else { failures.saturating_add(1) };
            sleep(pause(failures, random_bytes().map_or(u16::MAX, u16::from_le_bytes))).await;
        }
    }

    async fn hold_a_tunnel(&mut self, opened: &mut Option<Instant>) -> Result<Infallible, String> {
        let settings = self.store.read_with_a_credential().await?;
        let (dialer, claim) = (Dialer::new(&settings)?, self.claim(&settings).await?);
        let stream = dialer.open_tunnel(&claim).await?;
        info!(hub = settings.hub.url, worker = settings.worker, "connected");
        *opened = Some(Instant::now());
        let (api_server, rival) = (self.api_server.clone(), Notify::new());
        let answer = |request: Request<Incoming>| match request.uri().path() {
            RIVAL_PATH => {
                rival.notify_one();
                std::future::ready(Ok(Response::new(empty_body()))).boxed()
            }
            _ => api_server.clone().forward(request).boxed(),
        };
        tokio::select! {
            end = multiplex::serve(stream, answer) => Err(match end {
                Ok(()) => "the tunnel has closed; dialling again".to_owned(),
                Err(error) => format!("the tunnel broke: {}; dialling again", cause(&error)),
            }),
            never = self.keep_rotating(&dialer, settings, &rival) => match never {},
        }
    }

    /// `accepted` has the credential that the hub is known to have.
    async fn keep_rotating(&mut self, dialer: &Dialer, mut accepted: Settings, rival: &Notify) -> Infallible {
        loop {
            tokio::select! {
                () = sleep_until(self.rotation_due) => {}
                () = sleep_until(self.ignores_rivals_until).then(|()| rival.notified()) => {
                    warn!("another agent has shown this one's credential; replacing it");
                    (self.rotation_due, self.ignores_rivals_until) = (Instant::now(), Instant::now() + RIVAL_PAUSE);
                }
            }
            let rotation = async {
                let settings = self.store.add_credential_after(&accepted).await?;
                dialer.rotate_credential(&self.claim(&settings).await?).await.map(|()| settings)
            };
            let pause = match rotation.await {
                Ok(settings) => {
                    info!("rotated the credential");
                    accepted = settings;
                    ROTATION_PERIOD
                }
                Err(why) => {
                    warn!("cannot rotate the credential yet: {why}");
                    ROTATION_RETRY
                }
            };
            self.rotation_due = Instant::now() + pause;
        }
    }

    async fn claim(&self, settings: &Settings) -> Result<Claim, String> {
        let namespace = self.client.objects::<Namespace>("").get::<Namespace>("kube-system").await;
        let namespace = namespace.map_err(|error| format!("cannot read the namespace kube-system: {error}"))?;
        let mut secrets = settings.credentials.iter().chain([&settings.invitation]).cloned();
        Ok(Claim {
            newest: secrets.next().unwrap_or_default(),
            earlier: secrets.collect(),
            cluster_uid: namespace
                .and_then(|it| it.metadata.uid.clone())
                .ok_or("the namespace kube-system is missing")?,
            agent_process: self.process.clone(),
        })
    }
}

fn pause(failures: u32, random: u16) -> Duration {
    let limit = (FIRST_PAUSE_LIMIT * 2_u32.pow(failures.saturating_sub(1).min(8))).min(LAST_PAUSE_LIMIT);
    limit * u32::from(random) / u32::from(u16::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_are_spread_over_a_range_that_grows_to_a_limit() {
        let longest = [0, 1, 2, 3, 4, u32::MAX].map(|failures| pause(failures, u16::MAX).as_secs());
        assert_eq!(longest, [2, 2, 4, 8, 12, 12]);
        assert_eq!([0, u16::MAX / 4, u16::MAX / 2].map(|random| pause(9, random).as_millis()), [0, 2999, 5999]);
    }
}
