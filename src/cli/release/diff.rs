//! `yardmaster release diff`.

use std::sync::Arc;

use serde_json::json;

use super::difference::comparison_text;
use super::read_args::ReadArgs;
use crate::api::{DeploymentRecord, ReleaseEvent, ReleaseRevision};
use crate::cli::archive;
use crate::cli::cluster_access::ClusterArgs;
use crate::cli::error::Error;
use crate::cli::output::escape_controls;
use crate::cli::terminal::{print, print_stderr};
use crate::operations::client::{NamespacedClient, named_or_newest};
use crate::operations::compare::{compare_with_revisions, comparison_title};
use crate::operations::lookup;
use crate::release::versions::Contents;
use crate::runtime::client::Selector;

/// Compare two releases' params, results and revisions. If the hub no longer has one, the archive is searched.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release diff checkout-hbx6b checkout-x7k2p")]
pub struct Args {
    /// The older release's object name, or what is released (such as checkout) for its newest release
    from: String,
    /// The newer release, likewise
    to: String,
    #[command(flatten)]
    read_args: ReadArgs,
}

/// A release, with the revisions that its archive record has.
type Found = (Contents, Vec<Arc<ReleaseRevision>>);

impl Args {
    pub async fn run(&self, cluster: &ClusterArgs, namespace: &str) -> Result<(), Error> {
        let hub = if self.read_args.archived { None } else { Some(cluster.client_in(namespace).await?) };
        let (from, old_revisions) = self.find(hub.as_ref(), (cluster, namespace), &self.from).await?;
        let (to, new_revisions) = self.find(hub.as_ref(), (cluster, namespace), &self.to).await?;
        let comparison =
            compare_with_revisions(hub.as_ref(), (&from, &to), [old_revisions, new_revisions].concat()).await;
        let all = json!({"from": from, "to": to, "differences": comparison.differences, "notes": comparison.notes});
        let to_text =
            |_: &_| format!("{}:\n{}", escape_controls(&comparison_title(&from, &to)), comparison_text(&comparison));
        Ok(print(&self.read_args.format.output.render(&all, to_text)?)?)
    }

    /// Looks on the hub, then in the archive, and then in the DeploymentRecords, which keep the least.
    async fn find(
        &self,
        hub: Option<&NamespacedClient>,
        (cluster, namespace): (&ClusterArgs, &str),
        name: &str,
    ) -> Result<Found, Error> {
        let Some(hub) = hub else {
            let found = self.find_archived(cluster, namespace, name).await?;
            return Ok(found.ok_or_else(|| archive::not_found_message(namespace, name))?);
        };
        if let Some(release) = named_or_newest(&hub.client, namespace, name).await? {
            return Ok((Contents::of_release(&release), Vec::new()));
        }
        let unsearched = match self.find_archived(cluster, namespace, name).await {
            Ok(Some(found)) => return Ok(found),
            Ok(None) => String::new(),
            Err(error) => format!("\nThe archive was not searched: {error}"),
        };
        let records = lookup::list::<DeploymentRecord>(&hub.client, namespace, Selector::default()).await?;
        let mut deployments = records.iter().flat_map(|record| &record.spec.deployments);
        // A record drops the values of a release that no rollback could return to.
        match deployments.find(|it| it.release == name && it.targets.iter().any(|it| it.state.can_be_restored())) {
            Some(deployment) => {
                print_stderr(&format!("note: release {name} is deleted, so this is what its DeploymentRecord keeps"));
                Ok((Contents::of_deployment(deployment), Vec::new()))
            }
            None => {
                let missing = lookup::not_found_message::<ReleaseEvent>(&hub.client, namespace, name).await;
                Err(format!("{missing}{unsearched}").into())
            }
        }
    }

    async fn find_archived(&self, cluster: &ClusterArgs, namespace: &str, name: &str) -> Result<Option<Found>, Error> {
        let (record, completeness) = archive::find_record(cluster, &self.read_args.bucket, namespace, name).await?;
        match record {
            Some(record) => Ok(Some((Contents::of_release(&record.release), record.revisions))),
            None => completeness.map(|()| None),
        }
    }
}
