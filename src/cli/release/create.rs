//! `yardmaster release create`.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::after;
use super::calendar_choice::{calendar_for, calendar_reference};
use super::until::require_target;
use super::watch::WaitArgs;
use crate::api::{
    ClampedTime, DeploymentRecord, Difference, Param, Reason, ReleaseCalendar, ReleaseEvent, RunAfter, labels,
};
use crate::cli::bucket_access::BucketArgs;
use crate::cli::cluster_access::ClusterArgs;
use crate::cli::error::Error;
use crate::cli::output::{Format, OutputArgs, escape_controls};
use crate::cli::terminal::{print, print_stderr};
use crate::cli::{archive, flag_values};
use crate::operations::client::NamespacedClient;
use crate::operations::create::NewRelease;
use crate::operations::lookup;
use crate::operations::preflight::{needs_an_author, why_it_cannot_run};
use crate::operations::templates::TemplateTexts;
use crate::release::CalendarRef;
use crate::runtime::object::Object;

/// Start a release.
///
/// The command refuses a release that it can tell would not run. With --id it is safe to repeat: it finds the release
/// that it created before. With --wait it has the exit codes of `watch`.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  yardmaster release create checkout -p version=1.10 --id build-812 --wait --timeout 1h"
)]
#[command(mut_arg("until", |arg| arg.requires("wait")), mut_arg("timeout", |arg| arg.requires("wait")))]
pub struct Args {
    /// What is released, such as a service. Releases of the same name run one at a time.
    name: String,
    /// The calendar. Give its namespace if another one shares it [default: the namespace's only one]
    #[arg(short, long, value_name = "[NAMESPACE/]NAME", value_parser = calendar_reference)]
    calendar: Option<String>,
    /// A param. It may be repeated.
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = flag_values::name_and_value)]
    param: Vec<(String, String)>,
    /// A key that makes the command safe to repeat, such as a CI job's id
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// When the release is due [default: now]
    #[arg(long, value_parser = flag_values::time)]
    time: Option<Timestamp>,
    /// When the change was committed. Its lead time in `yardmaster report` counts from then [default: now]
    #[arg(long, value_name = "TIME", value_parser = flag_values::time)]
    commit_time: Option<Timestamp>,
    /// The group to join, whose members run their shared stages together
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Wait for the release of this name, or for this stage of it, such as payments/payments:deploy. It may be
    /// repeated.
    ///
    /// Without a calendar, that is a release of any calendar if you give a namespace, and otherwise of this one's.
    #[arg(long, value_name = after::SYNTAX, value_parser = after::parse)]
    after: Vec<RunAfter>,
    /// The user name of another author, such as the commit's. It may be repeated.
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    author: Vec<String>,
    /// A free-text note, which `describe` and the board show
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// Create the release paused
    #[arg(long)]
    paused: bool,
    /// Print the manifest, and create nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// Print its progress until it ends
    #[arg(short, long)]
    wait: bool,
    #[command(flatten)]
    wait_args: WaitArgs,
    #[command(flatten)]
    format: OutputArgs,
}

impl Args {
    pub async fn run(&self, cluster: &ClusterArgs, hub: &NamespacedClient) -> Result<(), Error> {
        let calendar = calendar_for(hub, &self.name, self.calendar.as_deref()).await?;
        let format = self.format.output;
        let wanted = self.build_release(hub, &calendar, hub.user_name().await?);
        // A release that already has this id is used as it is, even if the calendar would refuse it now.
        let existing = if self.dry_run { None } else { self.find_by_id(cluster, hub, &calendar, &wanted).await? };
        let watched = existing.as_deref().unwrap_or(&wanted);
        self.wait_args.until.iter().try_for_each(|until| require_target(until, watched, Some(&calendar)))?;
        if existing.is_none() {
            require_runnable(hub, &wanted, &calendar).await?;
            note_pins(hub, &wanted.spec.calendar, &self.name).await;
        }
        if self.dry_run {
            return Ok(print(&format.manifests([&without_requester(wanted, &calendar)])?)?);
        }
        let (release, outcome) = match existing {
            Some(found) => (require_same_request(found, &wanted)?, "exists"),
            None => match hub.client.collection_of(&wanted).create::<ReleaseEvent>(&wanted).await {
                Err(error) if error.is_conflict() && self.id.is_some() => {
                    (require_same_request(hub.release(&wanted.name_any()).await?, &wanted)?, "exists")
                }
                created => (created.map_err(lookup::failed_to("create the release"))?, "created"),
            },
        };
        if format == Format::Table || !self.wait {
            print(&format.render(&release, |release| format!("release {} {outcome}\n", release.key()))?)?;
        }
        if self.wait { self.wait_args.wait(hub, release, format).await } else { Ok(()) }
    }

    fn build_release(&self, hub: &NamespacedClient, calendar: &ReleaseCalendar, caller: String) -> ReleaseEvent {
        let (params, authors, id) = (self.param.clone(), self.author.clone(), self.id.clone());
        let new = NewRelease { name: self.name.clone(), params, authors, note: self.note.clone(), id };
        let mut release = new.manifest(hub, calendar, caller);
        let spec = &mut release.spec;
        (spec.time, spec.group) = (self.time.map(ClampedTime), self.group.clone());
        (spec.run_after, spec.paused) = (self.after.clone(), self.paused);
        if let Some(time) = self.commit_time {
            release.annotations_mut().insert(labels::COMMIT_TIME.to_owned(), time.to_string());
        }
        release
    }

    /// The release that an earlier call with this `--id` created. The calendar's `history` may have moved it to the
    /// archive.
    async fn find_by_id(
        &self,
        cluster: &ClusterArgs,
        hub: &NamespacedClient,
        calendar: &ReleaseCalendar,
        wanted: &ReleaseEvent,
    ) -> Result<Option<Arc<ReleaseEvent>>, Error> {
        let Some(name) = &wanted.metadata.name else { return Ok(None) };
        let on_the_hub = lookup::get(&hub.client, &hub.namespace, name).await?;
        let history = calendar.spec.history.as_ref().filter(|history| history.keep.is_some() || history.ttl.is_some());
        let (None, Some(bucket)) = (&on_the_hub, history.and_then(|history| history.bucket.as_ref())) else {
            return Ok(on_the_hub);
        };
        let read = archive::find_record(cluster, &BucketArgs::named(bucket), &hub.namespace, name).await;
        let (record, completeness) = read.unwrap_or_else(|error| (None, Err(error)));
        if let (None, Err(error)) = (&record, completeness) {
            print_stderr(&format!("warning: the archive was not searched for this id: {error}"));
        }
        Ok(record.map(|record| record.release))
    }
}

async fn require_runnable(
    hub: &NamespacedClient,
    release: &ReleaseEvent,
    calendar: &ReleaseCalendar,
) -> Result<(), Error> {
    let refusal = |why: String| Error::from(format!("the release would not run, so it was not created: {why}"));
    if let Some(wait) = why_it_cannot_run(release, calendar, TemplateTexts::read(hub, calendar).await.as_ref()) {
        let fix = if Reason::NoAuthor.is(&wait) { "; pass --author NAME" } else { "" };
        return Err(refusal(format!("{}{fix}", wait.message)));
    }
    for entry in &release.spec.run_after {
        after::check(hub, &CalendarRef::of(release), entry).await.map_err(refusal)?;
    }
    Ok(())
}

/// A pin is no reason to refuse the release, but a job that waits for it should say why that takes so long.
async fn note_pins(hub: &NamespacedClient, calendar: &str, name: &str) {
    let record = DeploymentRecord::name_for(calendar, name);
    let record = lookup::try_get::<DeploymentRecord>(&hub.client, &hub.namespace, &record).await.ok().flatten();
    for pin in record.iter().flat_map(|record| &record.spec.pins) {
        print_stderr(&escape_controls(&format!(
            "note: {}, so the release will wait there for an unpin",
            pin.summary()
        )));
    }
}

/// Removes `requestedBy`, which only that user may apply. A release without it may be applied by any of its authors, or
/// by anyone if it has none.
fn without_requester(mut release: ReleaseEvent, calendar: &ReleaseCalendar) -> ReleaseEvent {
    let (caller, authors) = (release.spec.requested_by.take(), &mut release.spec.authors);
    if !authors.is_empty() {
        let caller = caller.filter(|caller| !authors.contains(caller));
        authors.extend(caller);
        print_stderr(&format!("note: only its authors may apply this: {}", authors.join(", ")));
    } else if needs_an_author(&calendar.spec) {
        print_stderr("warning: this names no author, and the calendar's approvalPolicy needs one: pass --author NAME");
    }
    release
}

/// Checks that the release which has this id is the one that the user asks for.
///
/// Its note, time, pause and requester may differ: people edit the first three, a script may compute them anew, and
/// anyone may repeat the command. Its params may match either as created or as amended.
fn require_same_request(found: Arc<ReleaseEvent>, wanted: &ReleaseEvent) -> Result<Arc<ReleaseEvent>, Error> {
    let (old, new) = (&found.spec, &wanted.spec);
    let differing = |params: Vec<&Param>| Difference::of_params(&params, &wanted.params()).into_iter().next();
    let what = match differing(found.params()).and(differing(old.params.iter().collect())) {
        Some(difference) => difference.field,
        None if old.group != new.group => "--group".to_owned(),
        None if old.run_after != new.run_after => "--after".to_owned(),
        None => {
            for author in new.authors.iter().filter(|author| found.authors().all(|known| known != *author)) {
                print_stderr(&format!("warning: the release that has this id does not name {author} as an author"));
            }
            return Ok(found);
        }
    };
    Err(format!("release {} has this id, and differs in {what}: use another --id", found.name_any()).into())
}
