//! Starting and stopping the hub that is measured, and reading its metrics.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::error::Result;
use super::process::MeasuredProcess;
use super::setup::Setup;
use super::testbed::Testbed;
use super::wait::{poll_until, with_timeout};

/// The allocator's environment variables, as the container image sets them.
pub const ALLOCATOR_SETTINGS: [(&str, &str); 2] = [("MALLOC_ARENA_MAX", "2"), ("MALLOC_MMAP_THRESHOLD_", "131072")];

/// Long enough that a hub that waits for a page of a list is not taken for an idle one.
const QUIET_WINDOW: Duration = Duration::from_secs(3);
const MIN_QUIET_WINDOW: Duration = Duration::from_millis(500);
/// Of one core. A thousand idle workers take less, and decoding a list takes more.
const MAX_QUIET_PERCENT: f64 = 8.0;

pub struct HubProcess {
    pub process: MeasuredProcess,
    address: String,
}

impl HubProcess {
    /// Starts a hub, and waits until it is ready.
    pub async fn start(setup: &Setup, testbed: &Testbed) -> Result<Self> {
        Self::start_with(setup, testbed, json!({})).await
    }

    pub async fn start_with(setup: &Setup, testbed: &Testbed, extra_config: Value) -> Result<Self> {
        let hub = Self::spawn(setup, testbed, &testbed.hub.kubeconfig(), extra_config).await?;
        hub.until_readiness_is("ok").await.map(|()| hub)
    }

    /// Starts a hub while another leads, and waits until it has read all that it is going to.
    pub async fn start_standby(setup: &Setup, testbed: &Testbed) -> Result<Self> {
        let hub = Self::spawn(setup, testbed, &testbed.hub.kubeconfig(), json!({})).await?;
        hub.until_readiness_is("ok: standby").await?;
        hub.until_quiet(setup).await.map(|()| hub)
    }

    async fn until_readiness_is(&self, text: &str) -> Result<()> {
        let is_ready = async || Ok(self.get("/readyz").await.ok().filter(|answer| answer.trim() == text).map(drop));
        self.process.while_running(poll_until("the hub to be ready", Duration::from_millis(20), is_ready)).await
    }

    /// Starts a hub, and waits only until it listens. Its config has the keys of `setup` and of `extra_config`.
    pub async fn spawn(setup: &Setup, testbed: &Testbed, kubeconfig: &str, extra_config: Value) -> Result<Self> {
        let id = crate::runtime::hub_id::random_id()?;
        let kubeconfig = testbed.write_file(&format!("{id}.kubeconfig"), kubeconfig)?;
        let required = json!({"kubeconfig": kubeconfig, "listen": "127.0.0.1:0"});
        let config = Value::from_iter(
            [&setup.config, &extra_config, &required]
                .into_iter()
                .flat_map(Value::as_object)
                .flatten()
                .map(|(key, value)| (key, value.clone())),
        );
        let config = testbed.write_file(&format!("{id}.yaml"), &config.to_string())?;
        let arguments = ["run", "--log-format=json", "--log-level=info", "--config", &config].map(String::from);
        let process =
            MeasuredProcess::new(testbed.sandbox.run("the hub", &setup.hub, arguments.into(), &ALLOCATOR_SETTINGS)?);
        Ok(Self { address: process.until_listening().await?, process })
    }

    pub fn agents_address(&self) -> Option<String> {
        self.process.logged("agents")
    }

    /// Stops the hub with SIGTERM, as Kubernetes does, so that it frees its Lease.
    pub async fn stop(self) -> Result<()> {
        self.process.signal(Signal::TERM)?;
        poll_until("the hub to stop", Duration::from_millis(20), async || {
            Ok(self.process.check_running().err().map(drop))
        })
        .await
    }

    /// The sum of all metric series whose names begin with `yardmaster_<series>`.
    pub async fn metric(&self, series: &str) -> Result<f64> {
        let (metrics, prefix) = (self.get("/metrics").await?, format!("yardmaster_{series}"));
        let lines = metrics.lines().filter(|line| line.starts_with(&prefix));
        Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
    }

    pub async fn until_workers_are_up(&self, count: usize) -> Result<()> {
        let are_up = async || Ok((self.metric("cluster_up{").await? >= count as f64).then_some(()));
        poll_until("the workers to be connected", Duration::from_millis(100), are_up).await
    }

    /// Waits until the hub lists nothing more, and reconciles hardly at all.
    pub async fn until_quiet(&self, setup: &Setup) -> Result<()> {
        let window = setup.scaled_duration(QUIET_WINDOW).max(MIN_QUIET_WINDOW);
        let reconciles = async || self.metric("reconcile_duration_seconds_count").await;
        let is_quiet = async || {
            let before = reconciles().await?;
            let is_at_rest = self.process.percent_busy_for(window).await? < MAX_QUIET_PERCENT;
            Ok((is_at_rest && reconciles().await? - before < 200.0).then_some(()))
        };
        poll_until("the hub to rest", Duration::ZERO, is_quiet).await
    }

    /// Uses a new connection each time, so that none stays open and counts among the hub's sockets.
    async fn get(&self, path: &str) -> Result<String> {
        let client = kube::Client::try_from(kube::Config::new(format!("http://{}", self.address).parse()?))?;
        let reply = client.request_text(http::Request::get(path).body(Vec::new())?);
        Ok(with_timeout("the hub to answer", reply).await??)
    }
}

#[cfg(test)]
#[test]
fn the_hub_is_measured_with_the_allocator_settings_of_the_image() {
    let settings = ALLOCATOR_SETTINGS.map(|(name, value)| format!("{name}={value}")).join(" ");
    assert!(include_str!("../../Dockerfile").contains(&format!("\nENV {settings}\n")));
}
