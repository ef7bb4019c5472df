//! `yardmaster backup`.

use std::path::PathBuf;

use indicatif::{HumanBytes, ProgressBar};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Serialize;

use super::bucket_access::BucketArgs;
use super::cluster_access::ClusterArgs;
use super::error::Error;
use super::output::{Format, OutputArgs, escape_controls, table};
use super::terminal::{print, print_stderr};
use super::text_file::read_text;
use crate::api::labels;
use crate::backup::snapshot::{self, Backup, Identities, Manifest, Recipients, Restore, RestoreSummary, Snapshot};
use crate::backup::{self, Storage};
use crate::runtime::hub_id;

/// Take, list, verify and restore snapshots of the hub.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster backup list --bucket offsite")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    bucket: BucketArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Take a snapshot now. Schedules never prune a snapshot that is taken this way.
    #[command(after_help = "Example:\n  yardmaster backup create --age-recipient \"$(age-keygen -y key.txt)\"")]
    Create {
        /// Include the Secrets that the hub uses, encrypted to this age public key. It may be repeated.
        #[arg(long, value_name = "KEY")]
        age_recipient: Vec<String>,
    },
    /// List the snapshots, oldest first.
    #[command(after_help = "Example:\n  yardmaster backup list --bucket s3://backups/hub --region eu-west-1")]
    List(OutputArgs),
    /// Read a whole snapshot, and compare it with its checksums.
    #[command(after_help = "Example:\n  yardmaster backup verify --age-identity key.txt")]
    Verify(SnapshotArgs),
    /// Restore a snapshot into an empty cluster. Stop the old hub first.
    #[command(
        after_help = "Example:\n  yardmaster backup restore --bucket s3://backups/hub --age-identity key.txt --dry-run"
    )]
    Restore {
        #[command(flatten)]
        snapshot_args: SnapshotArgs,
        /// Verify the snapshot and show what would be restored, but write nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(clap::Args)]
struct SnapshotArgs {
    /// The snapshot's name [default: the newest finished one]
    snapshot: Option<String>,
    /// A file with the age private key for the snapshot's Secrets. Without it, the Secrets are left out.
    #[arg(long, value_name = "FILE")]
    age_identity: Option<PathBuf>,
}

#[derive(Serialize)]
struct SnapshotRow {
    name: String,
    hub: String,
    /// `Finished`, `Unfinished`, or why its manifest cannot be read.
    state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    manifest: Option<Manifest>,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let storage = self.bucket.open(&self.cluster).await?;
        match &self.command {
            Command::Create { age_recipient } => self.create(&storage, &Recipients::parse(age_recipient)?).await,
            Command::List(format) => list(&storage, format.output).await,
            Command::Verify(snapshot_args) => {
                let (_, manifest, _) = snapshot_args.find_and_verify(&storage).await?;
                Ok(print(&format!("{}, and matches its checksums\n", escape_controls(&manifest.summary())))?)
            }
            Command::Restore { snapshot_args, dry_run } => self.restore(&storage, snapshot_args, *dry_run).await,
        }
    }

    async fn create(&self, storage: &Storage, recipients: &Recipients) -> Result<(), Error> {
        let (client, hub_namespace) = (&self.cluster.client().await?, &self.cluster.hub_namespace.0);
        let stored = client.objects::<ConfigMap>(hub_namespace).get::<ConfigMap>(hub_id::CONFIG_MAP).await;
        let stored = stored.map_err(|error| format!("cannot read the hub's id: {error}"))?;
        let hub_id = &hub_id::from_config_map(
            &*stored.ok_or(format!("no hub has run in namespace {hub_namespace}: set --hub-namespace"))?,
        )?;
        let spinner = ProgressBar::new_spinner().with_message("taking a snapshot");
        let backup = Backup { client, storage, hub_id, hub_namespace, schedule: None, recipients };
        let manifest = backup.take(Timestamp::now(), || spinner.tick()).await;
        spinner.finish_and_clear();
        let manifest = manifest?;
        if !manifest.has_secrets() {
            print_stderr(
                "note: the snapshot has no Secrets, such as the workers' kubeconfigs: --age-recipient adds them",
            );
        }
        Ok(print(&format!("{}\n", escape_controls(&manifest.summary())))?)
    }

    async fn restore(&self, storage: &Storage, snapshot_args: &SnapshotArgs, is_dry_run: bool) -> Result<(), Error> {
        let (client, (snapshot, manifest, key)) =
            (&self.cluster.client().await?, snapshot_args.find_and_verify(storage).await?);
        print(&format!(
            "{}, as of {}, and matches its checksums\n",
            escape_controls(&manifest.summary()),
            manifest.time
        ))?;
        let bar = ProgressBar::new(manifest.objects());
        let restore =
            Restore { client, storage, snapshot: &snapshot, manifest: &manifest, key: key.as_ref(), is_dry_run };
        let outcome = restore.run(|| bar.inc(1)).await;
        bar.finish_and_clear();
        let RestoreSummary { counts, refusals, is_repeat, .. } = outcome?;
        let rows =
            counts.into_iter().map(|(kind, count)| [kind, count.restored.to_string(), count.present.to_string()]);
        print(&table(&["KIND", if is_dry_run { "TO RESTORE" } else { "RESTORED" }, "ALREADY THERE"], rows))?;
        match (manifest.has_secrets(), &key) {
            (true, Some(_)) => {}
            (true, None) => {
                print("\nThe snapshot's Secrets are left out. To restore them, run this with --age-identity.\n")?
            }
            (false, _) => {
                print("\nThe snapshot has no Secrets. Create the workers' and the buckets' Secrets again.\n")?
            }
        }
        if is_repeat {
            print(
                "\nThis snapshot was restored here before, so only Secrets are added. \
                 Objects that were deleted since then stay deleted.\n",
            )?;
        } else if !is_dry_run {
            let (kinds, held) = ("releaseevents,releaseschedules,backupschedules", labels::HELD);
            print(&format!(
                "\nStart the hub in namespace {}. With Helm, pass --set crds.install=false unless the chart is \
                 installed already.\n\
                 Unfinished releases and all schedules are held:\n  \
                 kubectl get {kinds} -A -l {held}\nOnce you have checked one, resume it:\n  \
                 kubectl label -n NAMESPACE releaseevent NAME {held}-\n",
                manifest.namespace
            ))?;
        }
        for ((kind, key), why) in &refusals {
            print(&format!("{}\n", escape_controls(&format!("Refused: {kind} {key}: {why}"))))?;
        }
        match refusals.len() {
            0 => Ok(()),
            count => Err(format!(
                "the cluster refused {count} of the objects, and the rest are restored: lift the rules that are named \
                 above, and run this again"
            )
            .into()),
        }
    }
}

impl SnapshotArgs {
    async fn find_and_verify(&self, storage: &Storage) -> Result<(Snapshot, Manifest, Option<Identities>), Error> {
        let read_key = |path: &PathBuf| -> Result<_, Error> {
            Ok(Identities::parse(&read_text(path)?).map_err(|why| format!("cannot use {}: {why}", path.display()))?)
        };
        let (key, snapshot) = (self.age_identity.as_ref().map(read_key).transpose()?, self.find(storage).await?);
        let manifest = snapshot.verify(storage, key.as_ref()).await.map_err(|error| match error {
            backup::Error::Damaged(..) => format!("{error}. Name another: `yardmaster backup list` shows them"),
            other => other.to_string(),
        })?;
        Ok((snapshot, manifest, key))
    }

    /// The named snapshot, or else the newest finished one. A damaged one is not skipped: the user must know that they
    /// are restoring an older state.
    async fn find(&self, storage: &Storage) -> Result<Snapshot, Error> {
        let (all, location) = (snapshot::list(storage, None).await?, &storage.location);
        if let Some(name) = &self.snapshot {
            let named = all.into_iter().find(|snapshot| snapshot.name == *name);
            return Ok(named.ok_or(format!("{location} has no snapshot {name}: `yardmaster backup list` shows them"))?);
        } else if all.iter().any(|snapshot| all.first().is_some_and(|first| first.hub != snapshot.hub)) {
            return Err(
                format!("{location} has snapshots of several hubs: name one, from `yardmaster backup list`").into()
            );
        }
        for snapshot in all.into_iter().rev() {
            if snapshot.manifest(storage).await != Ok(None) {
                return Ok(snapshot);
            }
        }
        Err(format!("{location} has no finished snapshot: check the bucket and its prefix").into())
    }
}

async fn list(storage: &Storage, format: Format) -> Result<(), Error> {
    let mut rows = Vec::new();
    for snapshot in snapshot::list(storage, None).await? {
        let (state, manifest) = match snapshot.manifest(storage).await {
            Ok(manifest) => (if manifest.is_some() { "Finished" } else { "Unfinished" }.to_owned(), manifest),
            Err(error @ backup::Error::Storage(_)) => return Err(error.into()),
            Err(error) => (error.to_string(), None),
        };
        rows.push(SnapshotRow { name: snapshot.name, hub: snapshot.hub, state, manifest });
    }
    let cells = |SnapshotRow { name, hub, state, manifest }: &SnapshotRow| {
        let details = manifest.as_ref().map(|manifest| {
            let (schedule, secrets) =
                (manifest.schedule.clone(), if manifest.has_secrets() { "encrypted" } else { "none" });
            [
                schedule.unwrap_or_default(),
                manifest.objects().to_string(),
                HumanBytes(manifest.bytes()).to_string(),
                secrets.into(),
            ]
        });
        [name.clone(), hub.clone()].into_iter().chain(details.unwrap_or_default()).chain([state.clone()])
    };
    let heading = ["NAME", "HUB", "SCHEDULE", "OBJECTS", "SIZE", "SECRETS", "STATE"];
    Ok(print(&format.render(&rows, |rows| table(&heading, rows.iter().map(cells)))?)?)
}
