//! `yardmaster check`. Start at [`Args::run`], which checks the [`installation`], its [`objects`] and its [`releases`].

mod finding;
mod installation;
mod objects;
mod releases;

use serde_json::Value;

use self::finding::{CheckResult, Finding, Verdict, into_findings};
use self::installation::{check_admission_policies, check_crds, check_hub};
use self::objects::{check_conditions, check_freezes, check_workers};
use self::releases::{check_history, check_releases, check_status_versions};
use super::cluster_access::ClusterArgs;
use super::error::Error;
use super::output::{OutputArgs, table};
use super::terminal::print;
use crate::api::{BackupBucket, BackupSchedule, DeploymentRecord, ReleaseCalendar, ReleaseGroup, ReleaseSchedule};
use crate::operations::lookup::failed_to;
use crate::runtime::client::Client;

/// Diagnose an installation and its workers. It exits with 1 if a check fails.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster check --context hub")]
pub struct Args {
    #[command(flatten)]
    format: OutputArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let (client, hub_namespace) = (&self.cluster.client().await?, &self.cluster.hub_namespace.0);
        let version: Value = client.read("/version").await.map_err(failed_to("reach the management cluster"))?;
        let version = format!("Kubernetes {}", version.get("gitVersion").and_then(Value::as_str).unwrap_or_default());
        let crds = check_crds(client).await;
        let lacks_a_crd = crds.iter().flatten().any(|(verdict, _)| *verdict == Verdict::Failed);
        let mut checks = vec![("cluster", Ok(vec![(Verdict::Passed, version)])), ("CRDs", crds)];
        if !lacks_a_crd {
            checks.extend(checks_that_need_the_crds(client, hub_namespace).await);
        }
        let findings: Vec<_> = checks.into_iter().flat_map(|(check, found)| into_findings(check, found)).collect();
        let to_text = |_: &_| table(&["CHECK", "RESULT", "DETAIL"], findings.iter().map(Finding::cells));
        print(&self.format.output.render(&findings, to_text)?)?;
        match findings.iter().filter(|finding| finding.verdict == Verdict::Failed).count() {
            0 => Ok(()),
            count => Err(format!("checks that failed: {count}").into()),
        }
    }
}

async fn checks_that_need_the_crds(client: &Client, hub_namespace: &str) -> Vec<(&'static str, CheckResult)> {
    vec![
        ("admission", check_admission_policies(client).await),
        ("hub", check_hub(client, hub_namespace).await),
        ("workers", check_workers(client).await),
        (
            "calendars",
            check_conditions(client, |it: &ReleaseCalendar| it.status.as_ref().map(|it| &it.conditions)).await,
        ),
        (
            "schedules",
            check_conditions(client, |it: &ReleaseSchedule| it.status.as_ref().map(|it| &it.conditions)).await,
        ),
        ("buckets", check_conditions(client, |it: &BackupBucket| it.status.as_ref().map(|it| &it.conditions)).await),
        ("backups", check_conditions(client, |it: &BackupSchedule| it.status.as_ref().map(|it| &it.conditions)).await),
        ("freezes", check_freezes(client).await),
        ("releases", check_releases(client).await),
        ("history", check_history(client).await),
        ("groups", check_status_versions(client, |it: &ReleaseGroup| it.execution().is_from_a_later_version()).await),
        ("deployments", check_status_versions(client, DeploymentRecord::is_from_a_later_version).await),
    ]
}
