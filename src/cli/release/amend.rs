//! `yardmaster release amend`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use kube::ResourceExt;

use super::client::NamespacedClient;
use super::difference::format_differences;
use super::observed::ObservedRelease;
use super::submit::ActionArgs;
use crate::api::{Difference, Environment, Param, ReleaseActionSpec, ReleaseEvent, Verb, amended};
use crate::cli::console::{confirm, print_stderr};
use crate::cli::error::{Error, refused};
use crate::cli::output::{escape_controls, labelled_values};
use crate::cli::{flag_values, lookup};
use crate::release::overview::{calendar_change, gate_title, latest_revision, summary};
use crate::runtime::conditions::{self, READY};
use crate::runtime::object::Object;

/// Change a release's params, or update it to the latest version of its calendar.
///
/// The command shows the difference, and asks for confirmation. An amendment voids the release's approvals, and makes
/// you one of its authors.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release amend checkout-hbx6b -p version=1.11 --latest-calendar")]
#[command(
    group = clap::ArgGroup::new("change").args(["param", "unset", "latest_calendar"]).required(true).multiple(true)
)]
pub struct Args {
    /// A param to set. It may be repeated.
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = flag_values::name_and_value)]
    param: Vec<(String, String)>,
    /// A param to remove. It may be repeated.
    #[arg(long, value_name = "NAME")]
    unset: Vec<String>,
    /// Use the calendar's current stages, params and templates instead of the sealed ones
    #[arg(long)]
    latest_calendar: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    action: ActionArgs,
}

/// An Amend, and the difference that it would make.
#[derive(PartialEq)]
struct Draft {
    spec: ReleaseActionSpec,
    changes: Vec<Difference>,
}

impl Args {
    pub async fn run(&self, hub: &NamespacedClient<'_>) -> Result<(), Error> {
        let name = &self.action.name;
        let (release, draft) = self.draft(hub).await?;
        if draft.changes.is_empty() && !release.benefits_from_empty_amend() {
            print_stderr(&self.why_nothing_changes(&release));
            return Ok(());
        }
        let _ = std::io::stderr().write_all(describe_draft(&release, &draft).as_bytes());
        if !self.yes {
            if !confirm("Amend?", "--yes")? {
                return Err("nothing was amended".into());
            } else if self.draft(hub).await?.1 != draft {
                return Err(refused(format!(
                    "{name} or its calendar changed before you confirmed: run the command again"
                )));
            }
        }
        self.action.submit(hub, draft.spec).await?;
        if release.phase().is_finished() {
            print_stderr(&format!(
                "It stays {} until you retry it: yardmaster release retry -n {} {name}",
                release.phase(),
                hub.namespace
            ));
        }
        Ok(())
    }

    async fn draft(&self, hub: &NamespacedClient<'_>) -> Result<(std::sync::Arc<ReleaseEvent>, Draft), Error> {
        let ActionArgs { name, .. } = &self.action;
        let observed = match self.latest_calendar {
            true => ObservedRelease::read_with_latest_calendar(hub, name, self.action.timeout()).await?,
            false => ObservedRelease { release: hub.release(name).await?, calendar: None },
        };
        let release = &observed.release;
        // The hub decides. This check only avoids asking the user to confirm what the hub would refuse.
        if !release.can_be_amended() {
            return Err(refused(format!(
                "{name} can no longer be amended, so create a new release: {}",
                summary(release)
            )));
        }
        let (params, unset) = self.params_to_set_and_unset(release)?;
        let mut changes = Difference::of_params(&release.params(), &amended(release.params(), &params, &unset));
        let mut spec = ReleaseActionSpec { params, unset, ..ReleaseActionSpec::on(release, Verb::Amend, "") };
        let change = calendar_change(release);
        if self.latest_calendar && (change.is_some() || release.has_lost_a_revision()) {
            let latest =
                change.map_or(observed.calendar.as_deref().and_then(latest_revision), |it| it.revision.as_ref());
            let latest = latest.ok_or_else(|| unusable_calendar(&observed))?;
            changes.extend(Difference::between(
                "revision".into(),
                release.execution().revision.as_deref(),
                Some(latest),
            ));
            changes.extend(change.iter().flat_map(|change| &change.changes).cloned());
            (spec.latest_calendar, spec.revision) = (true, Some(latest.clone()));
        }
        Ok((observed.release, Draft { spec, changes }))
    }

    fn params_to_set_and_unset(&self, release: &ReleaseEvent) -> Result<(Vec<Param>, Vec<String>), Error> {
        // If a name is repeated, the last value wins.
        let (set, unset): (BTreeMap<_, _>, BTreeSet<_>) =
            (self.param.iter().cloned().collect(), self.unset.iter().collect());
        let names: Vec<_> = release.params().into_iter().map(|param| &param.name).collect();
        // Unsetting a param that an earlier amendment removed is allowed, so that the command can be repeated.
        let was_unset = |name: &String| release.amendments().iter().any(|earlier| earlier.unset.contains(name));
        for name in &unset {
            if set.contains_key(*name) {
                return Err(format!("param {name} is both set and unset: keep one of them").into());
            } else if !names.contains(name) && !was_unset(name) {
                let hint = lookup::suggestion(name, &names);
                return Err(format!("{} has no param {name} of its own{hint}", release.name_any()).into());
            }
        }
        let params = set.into_iter().map(|(name, value)| Param { name, value });
        Ok((params.collect(), unset.into_iter().cloned().collect()))
    }

    fn why_nothing_changes(&self, release: &ReleaseEvent) -> String {
        let params = (!self.param.is_empty() || !self.unset.is_empty()).then_some("has those params already");
        let calendar = self.latest_calendar.then_some(match release.execution().revision {
            Some(_) => "has the latest calendar",
            None => "follows its calendar until it is sealed",
        });
        let why = params.into_iter().chain(calendar).collect::<Vec<_>>().join(", and ");
        format!("Nothing would change: {} {why}.", release.name_any())
    }
}

fn unusable_calendar(ObservedRelease { release, calendar }: &ObservedRelease) -> Error {
    let ready = calendar.as_ref().and_then(|it| conditions::find(&it.status.as_ref()?.conditions, READY));
    let why = ready.map_or("it does not exist", |ready| &ready.message);
    refused(format!("calendar {} cannot be used: {why}", release.spec.calendar))
}

fn describe_draft(release: &ReleaseEvent, Draft { spec, changes }: &Draft) -> String {
    let head = labelled_values([
        ("Release", Some(release.key().to_string().into())),
        ("Status", Some(summary(release).into())),
    ]);
    let valid_approvals = release.execution().approvals.iter().filter(|it| it.voided.is_none() && !it.by.is_empty());
    let valid_approvals: Vec<_> = valid_approvals
        .map(|it| {
            let given_at = if Environment::of_gate(&it.gate).is_some() { &it.gate } else { &it.stage };
            format!("of {} by {}", gate_title(given_at), it.by.join(", "))
        })
        .collect();
    let approvals = match valid_approvals.join("; ") {
        none if none.is_empty() => "This voids any approval that it has.".to_owned(),
        some => format!("This voids its approvals: {some}."),
    };
    let names: Vec<_> = release.params().into_iter().map(|param| &param.name).collect();
    let kept = || names.iter().filter(|name| !spec.unset.contains(name));
    // Warn of new names that look like typos. Short names are left out, since any two of them are similar.
    let new = spec.params.iter().map(|param| &param.name).filter(|name| !names.contains(name) && name.len() > 3);
    let typo_warnings = new.map(|name| (name, lookup::suggestion(name, kept()))).filter(|(_, hint)| !hint.is_empty());
    let typo_warnings: String = typo_warnings
        .map(|(name, hint)| escape_controls(&format!("warning: param {name} is new{hint}")) + "\n")
        .collect();
    format!("{head}\n{}\n{typo_warnings}{}\n", format_differences(changes), escape_controls(&approvals))
}
