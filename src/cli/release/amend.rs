//! `yardmaster release amend`.

use std::io::Write;

use super::difference::format_differences;
use super::submit::ActionArgs;
use crate::api::ReleaseEvent;
use crate::cli::error::{Error, refused};
use crate::cli::flag_values;
use crate::cli::output::{escape_controls, labelled_values};
use crate::cli::terminal::{confirm, print_stderr};
use crate::operations::amend::{AmendRequest, Draft, voided_approvals};
use crate::operations::client::NamespacedClient;
use crate::release::overview::summary;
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

impl Args {
    pub async fn run(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let name = &self.action.name;
        let (set, unset, timeout) = (self.param.clone(), self.unset.clone(), self.action.timeout());
        let request = AmendRequest { set, unset, latest_calendar: self.latest_calendar };
        let (release, draft) = request.draft(hub, name, timeout).await?;
        if draft.is_pointless(&release) {
            print_stderr(&request.why_nothing_changes(&release));
            return Ok(());
        }
        let _ = std::io::stderr().write_all(describe_draft(&release, &draft).as_bytes());
        if !self.yes {
            if !confirm("Amend?", "--yes")? {
                return Err("nothing was amended".into());
            } else if request.draft(hub, name, timeout).await?.1 != draft {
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
}

fn describe_draft(release: &ReleaseEvent, draft: &Draft) -> String {
    let head = labelled_values([
        ("Release", Some(release.key().to_string().into())),
        ("Status", Some(summary(release).into())),
    ]);
    let notes =
        draft.likely_typos(release).into_iter().map(|it| format!("warning: {it}")).chain([voided_approvals(release)]);
    format!(
        "{head}\n{}\n{}",
        format_differences(&draft.changes),
        String::from_iter(notes.map(|it| escape_controls(&it) + "\n"))
    )
}
