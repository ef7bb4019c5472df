//! `yardmaster release import`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::TryStreamExt;
use kube::ResourceExt;

use super::calendar_choice::{calendar_for, calendar_reference};
use crate::api::names::{nearest, slug, suggestion};
use crate::api::{Import, Phase, ReleaseCalendar, ReleaseEvent, ReleaseEventSpec};
use crate::cli::error::{Error, ExitError, ExitStatus, refused};
use crate::cli::flag_values;
use crate::cli::output::{OutputArgs, escape_controls};
use crate::cli::terminal::{print, print_stderr};
use crate::operations::client::NamespacedClient;
use crate::operations::lookup;
use crate::operations::params::last_of_each;
use crate::release::overview::summary;
use crate::release::versions::version_label;
use crate::runtime::object::Object;

/// With a dash and the five characters that the API server adds, the object name still fits in a label.
const MAX_STEM: usize = 48;

/// Record what was deployed before Yardmaster, so that the first release has something to roll back to.
///
/// It runs nothing, and works only where the name has no deployment on record. It needs the verb import on
/// releaseevents, which no tenant's role has.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release import checkout -c golden -p version=1.3.0")]
pub struct Args {
    /// What is released, such as a service
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// The calendar. Give its namespace if another one shares it [default: the namespace's only one]
    #[arg(short, long, value_name = "[NAMESPACE/]NAME", value_parser = calendar_reference)]
    calendar: Option<String>,
    /// A param of what is deployed. It may be repeated.
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = flag_values::name_and_value)]
    param: Vec<(String, String)>,
    /// An environment that has it. It may be repeated. [default: all]
    #[arg(short, long, alias = "env", value_name = "NAME")]
    environment: Vec<String>,
    /// A result that a rollback needs, such as the image that the build would have returned. It may be repeated.
    #[arg(long, value_name = "NAME=VALUE", value_parser = flag_values::name_and_value)]
    result: Vec<(String, String)>,
    /// A free-text note, which `describe` and the board show
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// How long to wait for the hub's answer
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = flag_values::duration)]
    timeout: jiff::SignedDuration,
    #[command(flatten)]
    format: OutputArgs,
}

impl Args {
    pub async fn run(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let calendar = calendar_for(hub, &self.name, self.calendar.as_deref()).await?;
        self.check(&calendar)?;
        let wanted = self.build_release(&hub.namespace, &calendar, hub.user_name().await?);
        let created = hub.client.collection_of(&wanted).create::<ReleaseEvent>(&wanted).await;
        let name = created.map_err(lookup::failed_to(format!("import {}", self.name)))?.name_any();

        let answer = tokio::time::timeout(self.timeout.unsigned_abs(), wait_for_answer(hub, &name)).await;
        let late = format!("release {name} is stored, and takes effect once the hub answers: see `yardmaster check`");
        let release = answer.map_err(|_| ExitError(ExitStatus::TimedOut, late))??;
        let is_imported = release.phase() == Phase::Completed;
        let to_text = |_: &_| if is_imported { what_it_recorded(&release) } else { String::new() };
        print(&self.format.output.render(&release, to_text)?)?;
        let why = release.status.as_ref().and_then(|status| status.refusal.as_deref()).unwrap_or(summary(&release));
        if is_imported { Ok(()) } else { Err(refused(format!("the hub refuses to import {}: {why}", self.name))) }
    }

    /// An import cannot be repeated, so a slip must be caught before it is on record.
    fn check(&self, calendar: &ReleaseCalendar) -> Result<(), Error> {
        if let Some(unknown) = self.environment.iter().find(|name| calendar.spec.environment(name).is_none()) {
            let hint = suggestion(unknown, calendar.spec.environments.iter().map(|it| &it.name));
            return Err(format!("calendar {} has no environment {unknown}{hint}", calendar.name_any()).into());
        }
        let (version, given) = (calendar.spec.version_param(), || self.param.iter().chain(&self.result));
        let refusal = match (given().rfind(|(name, _)| name == version), nearest(version, given().map(|it| &it.0))) {
            (Some((_, value)), _) if value.is_empty() => format!("{version} is empty: give it a value"),
            (Some(_), _) => return Ok(()),
            (None, Some(typo)) => format!("there is no {version}; did you mean that for {typo}?"),
            (None, None) if given().next().is_none() => format!("say what is deployed: pass -p {version}=VERSION"),
            (None, None) => {
                print_stderr(&format!("warning: without {version}, `yardmaster status` shows no version for it"));
                return Ok(());
            }
        };
        Err(format!("nothing was imported: {refusal}").into())
    }

    fn build_release(&self, namespace: &str, calendar: &ReleaseCalendar, caller: String) -> ReleaseEvent {
        let environments = BTreeSet::from_iter(self.environment.iter().cloned()).into_iter().collect();
        let spec = ReleaseEventSpec {
            calendar: calendar.key().reference_from(namespace),
            release_name: Some(self.name.clone()),
            params: last_of_each(&self.param),
            requested_by: Some(caller),
            note: self.note.clone(),
            imported: Some(Import { environments, results: last_of_each(&self.result) }),
            ..ReleaseEventSpec::default()
        };
        let mut release = ReleaseEvent { metadata: Default::default(), spec, status: None };
        release.metadata.namespace = Some(namespace.to_owned());
        release.metadata.generate_name = Some(slug(&format!("imported-{}", self.name), MAX_STEM) + "-");
        release
    }
}

async fn wait_for_answer(hub: &NamespacedClient, name: &str) -> Result<Arc<ReleaseEvent>, Error> {
    let mut states = lookup::watch_object::<ReleaseEvent>(&hub.client, &hub.namespace, name)?;
    loop {
        let release = states.try_next().await?.flatten().ok_or(format!("release {name} was deleted"))?;
        if release.phase().is_finished() {
            return Ok(release);
        }
    }
}

fn what_it_recorded(release: &ReleaseEvent) -> String {
    let mut workers_by_place = BTreeMap::<_, BTreeSet<_>>::new();
    for record in release.execution().pipeline_runs.iter().filter(|record| record.is_imported()) {
        let worker = if record.cluster.is_empty() { "any worker" } else { &record.cluster };
        workers_by_place.entry(record.environment.as_ref().unwrap_or(&record.pipeline)).or_default().insert(worker);
    }
    let (version, name) = (release.status.as_ref().and_then(|status| status.version.clone()), release.name_any());
    let line = |(place, workers): (&String, BTreeSet<&str>)| {
        let workers = Vec::from_iter(workers).join(", ");
        escape_controls(&format!("  {place} has {} on {workers}", version_label(&version, &name))) + "\n"
    };
    format!("release {} imported\n{}", release.key(), String::from_iter(workers_by_place.into_iter().map(line)))
}
