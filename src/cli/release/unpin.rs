//! `yardmaster release unpin`.

use std::io::IsTerminal;

use super::calendar_choice::calendar_reference;
use super::named_environment::{choose_calendar, require_environment};
use super::submit::ActionArgs;
use crate::api::{Pin, ReleaseActionSpec, Verb};
use crate::cli::error::Error;
use crate::cli::names;
use crate::cli::output::escape_controls;
use crate::cli::terminal::{confirm, print_stderr};
use crate::operations::client::NamespacedClient;
use crate::operations::unpin::NextEntry;
use crate::release::versions::{KnownName, NameStatus, Place};

/// Let releases into an environment again, after `rollback --to` has pinned it.
///
/// It says which release will enter next. On a terminal, it asks first if one is waiting.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release unpin checkout --environment production")]
#[command(mut_arg("name", |arg| arg.help("What is released, such as checkout")))]
pub struct Args {
    #[command(flatten)]
    action: ActionArgs,
    /// The environment [default: the only one that is pinned]
    #[arg(short, long, alias = "env", value_name = "NAME")]
    environment: Option<String>,
    /// The calendar, if the name has gone through several
    #[arg(short, long, value_name = "[NAMESPACE/]NAME", value_parser = calendar_reference)]
    calendar: Option<String>,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

impl Args {
    pub async fn run(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let is_pinned = |known: &KnownName| self.pins(&known.status).next().is_some();
        let in_each_calendar = names::read_named(&hub.client, &hub.namespace, &self.action.name).await?;
        let known = choose_calendar(in_each_calendar, &self.action.name, self.calendar.as_deref(), is_pinned)?;
        let status = &known.status;
        let Some((place, pin)) = self.only_pin(status)? else {
            let place = self.environment.as_deref().unwrap_or("any environment");
            print_stderr(&format!("{} is not pinned in {place}, so there is nothing to do.", status.name));
            return Ok(());
        };
        let next = NextEntry::of(&known, place);
        print_stderr(&escape_controls(&format!("{}.", pin.summary())));
        print_stderr(&escape_controls(&next.text));
        if next.is_waiting && !self.yes && std::io::stdin().is_terminal() && !confirm("Unpin?", "--yes")? {
            return Err("nothing was unpinned".into());
        }
        let action = self.action.decide(hub, ReleaseActionSpec::on_name(&pin.release, Verb::Unpin, "")).await?;
        let done = format!("{}/{}: environment {} is no longer pinned", status.namespace, status.name, place.name);
        self.action.report(&action, &[done])
    }

    fn pins<'a>(&self, status: &'a NameStatus) -> impl Iterator<Item = (&'a Place, &'a Pin)> {
        let meant = status.environments().filter(|place| self.environment.as_ref().is_none_or(|it| *it == place.name));
        meant.filter_map(|place| Some((place, place.pin.as_ref()?)))
    }

    fn only_pin<'a>(&self, status: &'a NameStatus) -> Result<Option<(&'a Place, &'a Pin)>, Error> {
        self.environment.iter().try_for_each(|name| require_environment(status, name).map(drop))?;
        let names = Vec::from_iter(self.pins(status).map(|(place, _)| place.name.as_str()));
        if names.len() > 1 {
            let choices = names.join(" or --environment ");
            return Err(
                format!("{} is pinned in several environments: pass --environment {choices}", status.name).into()
            );
        }
        Ok(self.pins(status).next())
    }
}
