//! `yardmaster bench console`: how soon a change shows on many open pages, and what that costs the console.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum_extra::extract::CookieJar;
use futures::future::try_join_all;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use serde_json::json;
use tokio::net::TcpListener;

use super::error::Result;
use super::figures::{AtMost, Table, millis, percentile};
use super::finished_releases;
use super::hub::{ALLOCATOR_SETTINGS, HubProcess};
use super::process::MeasuredProcess;
use super::setup::Setup;
use super::testbed::{NAMESPACE, Testbed};
use super::wait::{poll_until, with_timeout};
use super::workload::YARDMASTER;
use crate::api::ReleaseEvent;
use crate::api::names::release_path;
use crate::runtime::config::parse_file;
use crate::runtime::secrets::random_token;
use crate::ui::{Person, REFRESH_HEADER, SignIn};

const RELEASES: usize = 2000;
const PAGES: usize = 50;
const CHANGES: usize = 200;

/// Long enough in all that every person's rights are reviewed again several times.
const CHANGE_INTERVAL: Duration = Duration::from_millis(500);
/// As in the pages' script.
const PAUSE_BETWEEN_REFRESHES: Duration = Duration::from_millis(250);

/// The release that changes. Every page shows its version, which is this and the number of the change.
const CHANGING: &str = "changing";
const VERSION_PREFIX: &str = "change-";
const GROUP: &str = "viewers";

pub async fn run(setup: &Setup) -> Result<Table> {
    let (releases, pages, changes) = (setup.scaled(RELEASES), setup.scaled(PAGES), setup.scaled(CHANGES));
    (setup.progress)(&format!("Creating {releases} releases"));
    let testbed = Testbed::start().await?;
    let changing = create_releases(setup, &testbed, releases).await?;
    allow_viewing(&testbed).await?;
    // The people get their cookies from here, so the provider need only have an address.
    let provider = TcpListener::bind("127.0.0.1:0").await?;
    let (console, sign_in) = start_console(setup, &testbed, &provider).await?;
    let address = console.until_listening().await?;

    (setup.progress)(&format!("Making {changes} changes, with {pages} pages open"));
    let mut changing = set_version(&testbed, &changing, 0).await?;
    let mut open = (0..pages).map(|number| OpenPage::new(&address, &sign_in, number)).collect::<Result<Vec<_>>>()?;
    with_timeout("the pages to open", try_join_all(open.iter_mut().map(|page| page.follow_until(0)))).await??;
    let (began, cpu_before) = (Instant::now(), console.cpu_time()?);
    let change_all = async {
        let mut times = Vec::new();
        for number in 1..=changes {
            tokio::time::sleep(CHANGE_INTERVAL).await;
            times.push(Instant::now());
            changing = set_version(&testbed, &changing, number).await?;
        }
        Ok(times)
    };
    let follow_all = try_join_all(open.iter_mut().map(|page| page.follow_until(changes)));
    let (made, shown) = console.while_running(async { tokio::try_join!(change_all, follow_all) }).await?;
    let busy = 100.0 * (console.cpu_time()? - cpu_before).div_duration_f64(began.elapsed());

    let delays =
        Vec::from_iter(shown.iter().flat_map(|times| times.iter().zip(&made).map(|(shown, made)| *shown - *made)));
    let delay = |percent| [Some(millis(percentile(delays.iter().copied(), percent)))];
    let mut table = Table::new([format!("{releases} RELEASES, {pages} PAGES")]);
    table.add("A change shows, median (ms)", delay(50), None);
    table.add("A change shows, 99th percentile (ms)", delay(99), None);
    table.add("A change shows, slowest (ms)", delay(100), Some(AtMost(1000.0)));
    table.add("Peak memory (MiB)", [Some(console.peak_mib()?)], Some(AtMost(100.0)));
    table.add("CPU (% of a core)", [Some(busy)], None);
    Ok(table)
}

/// Has a hub run one release and hold another, and then stops it. Returns the one that waits.
async fn create_releases(setup: &Setup, testbed: &Testbed, count: usize) -> Result<Arc<ReleaseEvent>> {
    testbed.register_both_workers().await?;
    YARDMASTER.install_calendar(&testbed.hub).await?;
    let (hub, releases) = (HubProcess::start(setup, testbed).await?, YARDMASTER.releases(&testbed.hub, NAMESPACE));
    let mut paused: ReleaseEvent = serde_json::from_value(YARDMASTER.release_manifest(CHANGING))?;
    paused.spec.paused = true;
    releases.create::<ReleaseEvent>(&paused).await?;
    YARDMASTER.submit(&testbed.hub, NAMESPACE, "model").await?;
    let both = async || {
        let model = releases.get::<ReleaseEvent>("model").await?.filter(|it| it.is_settled());
        Ok(releases.get::<ReleaseEvent>(CHANGING).await?.and_then(|it| it.waiting().and(model)?.status.clone()))
    };
    let model = hub.process.while_running(poll_until("the first releases", Duration::from_millis(100), both)).await?;
    hub.stop().await?;
    finished_releases::add(setup, testbed, &model, (count, jiff::SignedDuration::ZERO)).await?;
    Ok(releases.get(CHANGING).await?.ok_or("a release has gone")?)
}

async fn allow_viewing(testbed: &Testbed) -> Result<()> {
    let rules = json!([{"apiGroups": ["yardmaster.dev"], "resources": ["*"], "verbs": ["get", "list", "watch"]}]);
    testbed.hub.create::<Role>(NAMESPACE, json!({"metadata": {"name": GROUP}, "rules": rules})).await?;
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": GROUP});
    let binding = json!({"metadata": {"name": GROUP}, "roleRef": role, "subjects": [{"kind": "Group", "name": GROUP}]});
    testbed.hub.create::<RoleBinding>(NAMESPACE, binding).await
}

async fn start_console(setup: &Setup, testbed: &Testbed, provider: &TcpListener) -> Result<(MeasuredProcess, SignIn)> {
    testbed.write_file("cookie-key", &random_token()?)?;
    let config = json!({
        "url": "http://127.0.0.1",
        "listen": "127.0.0.1:0",
        "kubeconfig": testbed.write_file("console.kubeconfig", &testbed.hub.cluster.kubeconfig())?,
        "secretsFolder": testbed.sandbox.dir(),
        "oidc": {"issuerUrl": format!("http://{}", provider.local_addr()?), "clientId": "bench"},
        "log": {"format": "json"},
    })
    .to_string();
    let arguments = ["console", "--config", &testbed.write_file("console.yaml", &config)?].map(String::from);
    let process = testbed.sandbox.run("the console", &setup.hub, arguments.into(), &ALLOCATOR_SETTINGS)?;
    Ok((MeasuredProcess::new(process), SignIn::new(&parse_file(&config)?)?))
}

async fn set_version(testbed: &Testbed, release: &ReleaseEvent, number: usize) -> Result<Arc<ReleaseEvent>> {
    let mut status = release.status.clone().unwrap_or_default();
    status.version = Some(format!("{VERSION_PREFIX}{number}"));
    Ok(YARDMASTER.releases(&testbed.hub, NAMESPACE).replace_status(release, &status).await?)
}

/// One person's tab, which asks for its page again as the script does.
struct OpenPage {
    browser: reqwest::Client,
    url: String,
    cookies: String,
    version: String,
}

impl OpenPage {
    /// Of ten pages, six are Home, two are the release's, one is Services and one the Timeline.
    fn new(address: &str, sign_in: &SignIn, number: usize) -> Result<Self> {
        let path = match number % 10 {
            0..6 => String::new(),
            6 | 7 => release_path(NAMESPACE, CHANGING),
            8 => "services".to_owned(),
            _ => "timeline".to_owned(),
        };
        let person = Person { name: format!("person-{number}"), groups: vec![GROUP.to_owned()] };
        let jar = sign_in.with_session(CookieJar::new(), &person).ok_or("the session does not fit")?;
        let cookies = Vec::from_iter(jar.iter().map(|cookie| cookie.stripped().to_string())).join("; ");
        // Plain HTTP needs no certificates, and the system's would be read for each page.
        let browser = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        Ok(Self { browser, url: format!("http://{address}/{path}"), cookies, version: "none".to_owned() })
    }

    /// Returns when each change from the first was first seen, which may be together with a later one.
    async fn follow_until(&mut self, last: usize) -> Result<Vec<Instant>> {
        let mut times = Vec::new();
        loop {
            let request =
                self.browser.get(&self.url).header("cookie", &self.cookies).header(REFRESH_HEADER, &self.version);
            let page = with_timeout("a page", request.send()).await??.text().await?;
            let word_after =
                |start: &str| page.split(start).nth(1)?.split(|it: char| !it.is_ascii_alphanumeric()).next();
            self.version =
                word_after("data-version=\"").ok_or_else(|| format!("the console answers: {page}"))?.to_owned();
            let shown = word_after(VERSION_PREFIX).and_then(|number| number.parse().ok());
            times.resize(times.len().max(shown.unwrap_or(0)), Instant::now());
            if shown == Some(last) {
                return Ok(times);
            }
            tokio::time::sleep(PAUSE_BETWEEN_REFRESHES).await;
        }
    }
}
