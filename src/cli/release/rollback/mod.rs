//! `yardmaster release rollback`. Start at [`Args::run`].
//!
//! Without `--to`, it is an action like `retry`. With it, [`search`] finds the release to go back to.

mod search;

use std::io::Write;

use jiff::Timestamp;

use self::search::{Found, Search, version_choices};
use super::actions::StageActionArgs;
use super::calendar_choice::calendar_reference;
use super::named_environment::{choose_calendar, require_environment};
use super::summary::summary_text;
use crate::api::{ReleaseEvent, StageState, Verb};
use crate::cli::bucket_access::BucketArgs;
use crate::cli::cluster_access::ClusterArgs;
use crate::cli::error::{Error, refused};
use crate::cli::names;
use crate::cli::output::escape_controls;
use crate::cli::terminal::{confirm, print_stderr};
use crate::operations::client::NamespacedClient;
use crate::operations::go_back::{go_back_action, going_back_summary};
use crate::operations::lookup;
use crate::release::versions::{KnownName, NameStatus, Place, PlaceState, version_label};

/// Go back to an earlier version, or roll back one release that has ended.
///
/// With --to, the hub makes a new release that deploys the earlier version to one environment, and pins that
/// environment until `release unpin`. Without it, the hub runs the rollbacks of the release that you name.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release rollback checkout --to 1.4.2 --environment production")]
#[command(mut_arg("name", |arg| arg.help("The release to undo or, with --to, what is released")))]
pub struct Args {
    #[command(flatten)]
    one_release: StageActionArgs,
    /// A version, a release's object name, or a date or time, which means what the environment had then
    ///
    /// A date means the end of that day. Without an offset, a date or time is in this machine's zone. For an object
    /// name that looks like a version, write release/NAME.
    #[arg(long, value_name = "VERSION|RELEASE|DATE", conflicts_with_all = ["stage", "cluster"])]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    to: Option<String>,
    /// The environment to go back in [default: the calendar's only one]
    #[arg(short, long, alias = "env", value_name = "NAME", requires = "to")]
    environment: Option<String>,
    /// The calendar, if the name has gone through several
    #[arg(short, long, value_name = "[NAMESPACE/]NAME", value_parser = calendar_reference, requires = "to")]
    calendar: Option<String>,
    /// Go back even if the environment has that version already, which deploys it again and pins it
    #[arg(long, requires = "to")]
    force: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    bucket: BucketArgs,
}

impl Args {
    pub async fn run(&self, cluster: &ClusterArgs, hub: &NamespacedClient) -> Result<(), Error> {
        match &self.to {
            Some(to) => self.go_back(cluster, hub, to.trim()).await,
            None => {
                self.require_an_object_name(hub).await?;
                self.one_release.run(hub, Verb::Rollback).await
            }
        }
    }

    /// Whoever gives a release name has most likely forgotten `--to`.
    async fn require_an_object_name(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let name = &self.one_release.action.name;
        if lookup::get::<ReleaseEvent>(&hub.client, &hub.namespace, name).await?.is_some() {
            return Ok(());
        }
        let found = names::read_named(&hub.client, &hub.namespace, name).await.unwrap_or_default();
        if found.iter().all(|known| known.status.name != *name) {
            return Ok(());
        }
        Err(format!(
            "{name} has many releases: pass --to VERSION to go back, or give the object name of the one to undo, from \
             `yardmaster release list -n {} {name}`",
            hub.namespace
        )
        .into())
    }

    async fn go_back(&self, cluster: &ClusterArgs, hub: &NamespacedClient, to: &str) -> Result<(), Error> {
        let action_args = &self.one_release.action;
        let has_it = |place: &Place| self.environment.as_ref().is_none_or(|name| *name == place.name);
        let fits = |known: &KnownName| known.status.environments().any(has_it);
        let in_each_calendar = names::read_with_past(&hub.client, &hub.namespace, &action_args.name).await?;
        let known = choose_calendar(in_each_calendar, &action_args.name, self.calendar.as_deref(), fits)?;
        let place = self.choose_environment(&known.status)?;
        let found = Search::new(hub, (cluster, &self.bucket), &known, &place.name).find(to).await?;
        if let Some(why) = found.target.obstacle(&place.name) {
            return Err(refused(why));
        } else if !self.force && is_done_already(&known, place, &found)? {
            return Ok(());
        }
        let summary = going_back_summary(&known, place, &found.target, found.moment.as_ref());
        let _ = writeln!(std::io::stderr(), "{}", summary_text(summary));
        if !self.yes && !confirm("Go back?", "--yes")? {
            return Err("nothing was rolled back".into());
        }

        let action = action_args.decide(hub, go_back_action(&known, place, &found.target)).await?;
        let mut lines = Vec::new();
        if let Some(name) = action.status.as_ref().and_then(|status| status.release.as_ref()) {
            let release = lookup::get::<ReleaseEvent>(&hub.client, &hub.namespace, name).await.ok().flatten();
            lines = what_the_hub_made(&known.status, place, name, release.as_deref());
        }
        action_args.report(&action, &lines).map_err(|error| match found.target.key {
            Some(_) => error,
            None => {
                refused(format!("{error}\nCheck that {} is a release of {}.", found.target.name, known.status.name))
            }
        })
    }

    fn choose_environment<'a>(&self, status: &'a NameStatus) -> Result<&'a Place, Error> {
        let NameStatus { name, calendar, .. } = status;
        match (&self.environment, &*Vec::from_iter(status.environments())) {
            (_, []) => Err(refused(format!(
                "calendar {calendar} has no environments, so the hub cannot tell which stages deploy: release that \
                 version anew with `yardmaster release create {name}`, or undo the last release without --to"
            ))),
            (Some(wanted), _) => require_environment(status, wanted),
            (None, [only]) => Ok(*only),
            (None, several) => {
                let line =
                    |it: &&Place| format!("\n  --environment {}, now {}", it.name, it.versions_text(Timestamp::now()));
                let lines = String::from_iter(several.iter().map(line));
                Err(format!("say in which environment {name} is to go back:{lines}").into())
            }
        }
    }
}

/// True if an earlier call has done the same. An error if the environment has the version without that, since the user
/// has then most likely typed the version to leave.
fn is_done_already(known: &KnownName, place: &Place, Found { target, is_by_name, .. }: &Found) -> Result<bool, Error> {
    let is_the_target = |version: &Option<String>, release: &str| {
        release == target.name || !is_by_name && version.is_some() && *version == target.version
    };
    let (version, namespace) = (version_label(&target.version, &target.name), &known.status.namespace);
    let has_it = place.state == PlaceState::Deployed
        && place.counted().all(|it| is_the_target(&it.version, &it.release))
        && place.incoming.iter().all(|it| !it.entered && !it.goes_back);
    let going_back = place.incoming.iter().find(|it| it.goes_back).filter(|it| is_the_target(&it.version, &it.release));
    let news = match (going_back, &place.pin) {
        (Some(it), _) => format!(
            "Release {0} is going back to {version} already: yardmaster release watch -n {namespace} {0}",
            it.release
        ),
        _ if !has_it => return Ok(false),
        (None, Some(pin)) if pin.version == target.version => {
            format!("There is nothing to do: {}, and all workers have that.", pin.summary())
        }
        (None, _) => {
            return Err(format!(
                "{} has {version} already, and --to takes the version to return to{}. To deploy it again and pin it, \
                 pass --force",
                place.name,
                version_choices(&known.history, &place.name)
            )
            .into());
        }
    };
    print_stderr(&escape_controls(&news));
    Ok(true)
}

/// The new release, and the commands to go on with. `release` is `None` if it could not be read.
fn what_the_hub_made(status: &NameStatus, place: &Place, name: &str, release: Option<&ReleaseEvent>) -> Vec<String> {
    let (namespace, environment) = (&status.namespace, &place.name);
    let version = release.and_then(|it| it.status.as_ref()?.version.as_ref()).map(|it| format!(" to {it}"));
    let to_run = release
        .into_iter()
        .flat_map(ReleaseEvent::stages)
        .filter(|it| !it.finally && it.state != StageState::Skipped && it.environment.as_ref() == Some(environment));
    let to_run = Some(Vec::from_iter(to_run.map(|stage| stage.name.as_str())).join(", ")).filter(|it| !it.is_empty());
    let gated_because = release.and_then(|it| it.execution().go_back.as_ref()?.gated_because.as_ref());
    let lines = [
        Some(format!(
            "release {namespace}/{name} goes back{} in {environment}{}",
            version.unwrap_or_default(),
            to_run.map(|stages| format!(", and runs {stages}")).unwrap_or_default()
        )),
        gated_because.map(|why| format!("It must pass the gates, since {why}.")),
        gated_because.map(|_| format!("To see what it waits for: yardmaster release describe -n {namespace} {name}")),
        Some(format!("To watch it: yardmaster release watch -n {namespace} {name}")),
        Some(format!(
            "Once the fault is fixed: yardmaster release unpin -n {namespace} {} --environment {environment}",
            status.name
        )),
    ];
    lines.into_iter().flatten().collect()
}
