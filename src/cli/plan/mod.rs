//! `yardmaster plan`. Start at [`Args::run`], which takes these steps:
//!
//! 1. [`documents`] reads the files.
//! 2. [`scenario`] checks each document against [`schema`] and [`metadata`], and collects the objects.
//! 3. [`preview`] runs the hub's planner on them.
//! 4. [`calendars`] spells out the opening hours, and [`report`] lists the runs, which [`release_table`] lays out.
//! 5. [`diagnosis`] finds the lines to blame for releases that get stuck, and [`unknown_results`] says which conditions
//!    a real release may decide otherwise. [`queries`] finds the checks whose queries do not render.

mod calendars;
mod diagnosis;
mod documents;
mod metadata;
mod problem;
mod queries;
mod release_table;
mod report;
mod scenario;
mod schema;
mod unknown_results;

use std::collections::BTreeSet;
use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use self::calendars::CalendarPlan;
use self::problem::Problem;
use self::scenario::Loader;
use super::error::Error;
use super::flag_values;
use super::output::OutputArgs;
use super::terminal::{print, print_stderr};
use crate::api::ResultValue;
use crate::operations::lookup::suggestion;
use crate::release::preview::{self, Forecast, Scenario};
use crate::runtime::conditions::whole_seconds;
use crate::runtime::config::Name;

/// Check manifests, and show when and where each stage would start, with no cluster.
///
/// This runs the hub's own planner, and assumes that every run succeeds, every worker is ready, and approvals are given
/// at once. It exits with 1 if a manifest would be refused, or a release would get stuck.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  yardmaster plan -f calendar.yaml release.yaml --at 2027-05-10T08:00:00Z --duration 10m"
)]
pub struct Args {
    /// Files or folders of YAML or JSON, or - for standard input
    #[arg(short, long, required = true, num_args = 1.., value_name = "FILE")]
    filename: Vec<PathBuf>,

    /// The time at which to pretend that the manifests are applied [default: now]
    #[arg(long, value_name = "TIME", value_parser = flag_values::time)]
    at: Option<Timestamp>,

    /// How long every run takes, or with STAGE=, the runs of that stage. It may be repeated. [default: 0s]
    #[arg(long, value_name = "[STAGE=]DURATION", value_parser = parse_stage_duration)]
    duration: Vec<(String, SignedDuration)>,

    /// A result to assume for a stage, as text or as a JSON array or object. It may be repeated.
    #[arg(long, value_name = "STAGE.NAME=VALUE", value_parser = flag_values::name_and_value)]
    result: Vec<(String, String)>,

    /// The hub's default worker
    #[arg(long, value_name = "NAME")]
    default_cluster: Option<Name>,

    /// The namespace of the objects that name none
    #[arg(short, long, default_value = "default", value_name = "NAME")]
    namespace: Name,

    /// Print the PipelineRuns that would be created, instead of the table
    #[arg(long)]
    render: bool,

    #[command(flatten)]
    format: OutputArgs,
}

impl Args {
    pub fn run(self) -> Result<(), Error> {
        let mut problems = Vec::new();
        let documents: Vec<_> = self.filename.iter().flat_map(|path| documents::read(path, &mut problems)).collect();
        let mut loader = Loader::new(self.base_scenario(), self.namespace.0.clone());
        documents.iter().for_each(|document| loader.add(document));
        problems.append(&mut loader.problems);
        problems.extend(queries::policy_problems(&loader.scenario, &loader.origins));
        let (mut forecast, mut notes) = (Forecast::default(), BTreeSet::new());
        if problems.is_empty() {
            if loader.origins.is_empty() {
                return Err("the files hold none of Yardmaster's objects: check the paths".into());
            }
            self.apply_assumptions(&mut loader)?;
            forecast = preview::forecast(&loader.scenario)?;
            problems = diagnosis::problems(&forecast, &loader.origins);
            problems.extend(queries::render_problems(&loader.scenario, &forecast, &loader.origins));
            notes = unknown_results::notes(&loader.scenario, &forecast);
        }
        if forecast.has_skipped_webhooks {
            print_stderr("note: scheduler webhooks are not called, and are assumed to have no preference");
        }
        notes.iter().for_each(|note| print_stderr(&format!("note: {note}")));
        self.print_forecast(&forecast, &problems, &notes)?;
        problems.iter().for_each(|problem| print_stderr(&problem.to_string()));
        match problems.len() {
            0 => Ok(()),
            1 => Err("the manifests have 1 problem".into()),
            count => Err(format!("the manifests have {count} problems").into()),
        }
    }

    fn base_scenario(&self) -> Scenario {
        Scenario {
            start: whole_seconds(self.at.unwrap_or_else(Timestamp::now)).0,
            default_cluster: self.default_cluster.clone().map(|name| name.0),
            durations: self.duration.iter().cloned().collect(),
            ..Scenario::default()
        }
    }

    /// Adds what the files leave out and the flags supply, and tells the user what was assumed.
    fn apply_assumptions(&self, loader: &mut Loader) -> Result<(), Error> {
        let assumed_workers = Vec::from_iter(loader.add_implied_objects());
        if !assumed_workers.is_empty() && !loader.scenario.releases.is_empty() {
            print_stderr(&format!(
                "note: the files define no worker, so these are assumed: {}",
                assumed_workers.join(", ")
            ));
        }
        let without_author = scenario::releases_lacking_an_author(&loader.scenario);
        if !without_author.is_empty() {
            print_stderr(&format!(
                "note: an approvalPolicy needs a person in requestedBy or authors, so one is assumed for: {}",
                without_author.join(", ")
            ));
        }
        let Scenario { calendars, results, durations, .. } = &mut loader.scenario;
        let stages =
            || calendars.iter().flat_map(|it| it.spec.pipelines.iter().chain(&it.spec.finally)).map(|it| &it.name);
        if let Some(unknown) = durations.keys().find(|name| !name.is_empty() && stages().all(|stage| stage != *name)) {
            return Err(format!("--duration: no stage is called {unknown}{}", suggestion(unknown, stages())).into());
        }
        for (key, text) in &self.result {
            // Stage names and result names may both contain dots, so take the longest stage name that fits.
            let splits = stages().filter_map(|stage| Some((stage, key.strip_prefix(stage)?.strip_prefix('.')?)));
            let (stage, name) = splits.max().ok_or(format!("--result: begin {key} with a stage's name and a dot"))?;
            let structured = serde_json::from_str(text).ok().filter(|_| text.starts_with(['[', '{']));
            let value = structured.unwrap_or(ResultValue::Text(text.clone()));
            results.entry(stage.clone()).or_default().insert(name.to_owned(), value);
        }
        Ok(())
    }

    fn print_forecast(&self, forecast: &Forecast, problems: &[Problem], notes: &BTreeSet<String>) -> Result<(), Error> {
        let (calendars, plans) = (calendars::plans(forecast), report::plans(forecast));
        if self.render {
            let mut seen = BTreeSet::new();
            let names = plans.iter().flat_map(|plan| &plan.runs).map(|run| &run.name).filter(|name| seen.insert(*name));
            return Ok(print(&self.format.output.manifests(names.filter_map(|name| forecast.runs.get(name)))?)?);
        }
        let to_text = |_: &_| {
            let advice = (plans.is_empty() && problems.is_empty()).then(|| {
                "The manifests are valid. Add a ReleaseEvent to see its stages, and to have the templates rendered.\n"
                    .to_owned()
            });
            let (hours, releases) =
                (calendars.iter().filter_map(CalendarPlan::to_text), plans.iter().map(release_table::to_text));
            Vec::from_iter(hours.chain(releases).chain(advice)).join("\n")
        };
        let all = json!({"calendars": calendars, "releases": plans, "problems": problems, "notes": notes});
        Ok(print(&self.format.output.render(&all, to_text)?)?)
    }
}

fn parse_stage_duration(text: &str) -> Result<(String, SignedDuration), String> {
    let (stage, duration) = text.rsplit_once('=').unwrap_or(("", text));
    Ok((stage.to_owned(), flag_values::duration(duration)?))
}
