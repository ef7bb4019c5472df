//! `yardmaster release watch`, and the wait of `create --wait`.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;
use jiff::{SignedDuration, Zoned};
use kube::ResourceExt;

use super::until::{goes_on_without, require_target, targets};
use crate::api::{Owner, Phase, ReleaseCalendar, ReleaseEvent};
use crate::cli::colour::Tone;
use crate::cli::error::{Error, ExitError, ExitStatus};
use crate::cli::flag_values;
use crate::cli::output::{Format, OutputArgs, escape_controls};
use crate::cli::terminal::{print, print_stderr};
use crate::operations::client::NamespacedClient;
use crate::operations::lookup;
use crate::release::events_between;
use crate::release::overview::{
    changed_time, failed_finally_stages, new_samples, next_command, rollback_reason, stages, summary, waits_for_an_edit,
};
use crate::runtime::events::EventType;

/// Print what happens to a release, until it and its finally stages end.
///
/// It exits with 0 if the release completed, 3 if it failed or was rolled back, 4 if it was cancelled, 5 if it
/// was superseded, 6 if the time ran out, and 8 if it needs an edit to go on.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release watch checkout-hbx6b --until test --timeout 30m")]
pub struct Args {
    /// The release's object name, or what is released (such as checkout) for its newest release
    name: String,
    #[command(flatten)]
    wait_args: WaitArgs,
    #[command(flatten)]
    format: OutputArgs,
}

#[derive(clap::Args)]
pub struct WaitArgs {
    /// Stop waiting once this stage, or every stage of this environment, has completed or been skipped. For an
    /// environment that has a stage's name, write environment/NAME.
    #[arg(long, value_name = "NAME")]
    pub until: Option<String>,
    /// Stop waiting after this long. The release goes on. [default: never]
    #[arg(long, value_name = "DURATION", value_parser = flag_values::duration)]
    pub timeout: Option<SignedDuration>,
}

impl Args {
    pub async fn run(&self, hub: &NamespacedClient) -> Result<(), Error> {
        let release = hub.release_or_newest(&self.name).await?;
        if let Some(until) = &self.wait_args.until {
            require_target(until, &release, hub.calendar_of(&release).await.as_deref())?;
        }
        self.wait_args.wait(hub, release, self.format.output).await
    }
}

impl WaitArgs {
    /// Prints the release's progress until the wait is over. With `-o json` or `yaml`, the progress goes to standard
    /// error, and standard output gets the release's last state.
    pub async fn wait(
        &self,
        hub: &NamespacedClient,
        mut release: Arc<ReleaseEvent>,
        format: Format,
    ) -> Result<(), Error> {
        let limit = self.timeout.map_or(std::time::Duration::MAX, SignedDuration::unsigned_abs);
        let outcome = tokio::time::timeout(limit, self.print_progress(hub, &mut release, format)).await;
        print(&format.render(&release, |_| String::new())?)?;
        outcome.unwrap_or_else(|_| {
            Err(ExitError(
                ExitStatus::TimedOut,
                format!("the time ran out, and {} goes on: {}", release.name_any(), summary(&release)),
            )
            .into())
        })
    }

    async fn print_progress(
        &self,
        hub: &NamespacedClient,
        release: &mut Arc<ReleaseEvent>,
        format: Format,
    ) -> Result<(), Error> {
        let print_line = |tone: Tone, message: &str| {
            let time = Zoned::now().strftime("%H:%M:%S");
            match format {
                Format::Table => print(&format!("{time}  {}\n", tone.paint(&escape_controls(message)))),
                _ => {
                    print_stderr(&format!("{time}  {}", escape_controls(message)));
                    Ok(())
                }
            }
        };
        if release.status.is_some() {
            print_line(Tone::Plain, summary(release))?;
        }
        let mut printed = BTreeSet::from_iter(release.waiting().map(|wait| wait.message.clone()));
        for (_, wait) in release.stage_waits().filter(|(_, wait)| printed.insert(wait.message.clone())) {
            print_line(Tone::of_wait(wait), &wait.message)?;
        }
        // Only the calendar tells which stages lie on the way to the one that is waited for.
        let calendar = if self.until.is_some() { hub.calendar_of(release).await } else { None };
        let (name, mut states) = (
            release.name_any(),
            lookup::watch_object::<ReleaseEvent>(&hub.client, &hub.namespace, &release.name_any())?,
        );
        loop {
            if let Some(outcome) = self.outcome(release, calendar.as_deref()) {
                for record in failed_finally_stages(release.execution()) {
                    print_stderr(&escape_controls(&format!("warning: {}", record.describe_failure())));
                }
                return Ok(outcome?);
            }
            let latest = states.try_next().await?.flatten().filter(|latest| latest.uid() == release.uid());
            let latest = latest.ok_or_else(|| format!("release {name} was deleted"))?;
            for event in events_between(&Owner::Release(release.clone()), &Owner::Release(latest.clone())) {
                print_line(
                    if event.event_type == EventType::Warning { Tone::Bad } else { Tone::Plain },
                    &event.message,
                )?;
            }
            let mut lines = new_samples(release, &latest).into_iter().chain(changed_time(release, &latest));
            lines.try_for_each(|line| print_line(Tone::Plain, &line))?;
            *release = latest;
        }
    }

    /// How the command ends, or `None` while there is more to wait for, such as a rollback or a `finally` stage.
    fn outcome(&self, release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>) -> Option<Result<(), ExitError>> {
        let stages = stages(release, calendar);
        let targets = self.until.as_ref().map(|until| targets(until, &stages)).unwrap_or_default();
        if !targets.is_empty() && targets.iter().all(|stage| stage.is_done()) {
            return Some(Ok(()));
        }
        // Before the first run, a mistake holds back every stage, wherever the status shows it.
        let is_beside_the_way = |stage| release.execution().has_started() && goes_on_without(stage, &targets, &stages);
        if let Some((_, wait)) = waits_for_an_edit(release).find(|(stage, _)| !is_beside_the_way(stage)) {
            let next = next_command(release).map(|command| format!("\nNext: {command}")).unwrap_or_default();
            let message = format!("{} needs an edit: {}{next}", release.name_any(), wait.message);
            return Some(Err(ExitError(ExitStatus::NeedsAnEdit, message)));
        }
        let status = match release.phase() {
            _ if !release.is_settled() => return None,
            Phase::Completed if targets.iter().any(|stage| stage.is_finally) => ExitStatus::Failed,
            Phase::Completed if rollback_reason(release).is_none() => return Some(Ok(())),
            Phase::Completed if rollback_reason(release) == Some("RolledBack") => ExitStatus::RolledBack,
            Phase::Cancelled => ExitStatus::Cancelled,
            Phase::Superseded => ExitStatus::Superseded,
            _ => ExitStatus::Failed,
        };
        Some(Err(ExitError(status, format!("{}: {}", release.name_any(), summary(release)))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cli::error::{closing_message, exit_code};
    use crate::release::overview::examples::{calendar, release};

    #[test]
    fn a_completed_release_that_was_rolled_back_exits_with_3_and_is_not_called_an_error() {
        let cases = [
            ("Completed", "RolledBack", "cart: what happened"),
            ("Completed", "RollbackFailed", "error: cart: what happened"),
            ("Failed", "RolledBack", "error: cart: what happened"),
        ];
        for (phase, reason, expected) in cases {
            let (time, message) = (jiff::Timestamp::UNIX_EPOCH, "what happened");
            let conditions = ["Ready", "RolledBack"].map(|kind| {
                json!({
                    "type": kind, "reason": reason, "status": "False", "message": message,
                    "lastTransitionTime": time,
                })
            });
            let status = json!({"phase": phase, "conditions": conditions});
            let release = json!({"metadata": {"name": "cart"}, "spec": {"calendar": "shop"}, "status": status});
            let outcome =
                WaitArgs { until: None, timeout: None }.outcome(&serde_json::from_value(release).unwrap(), None);
            let error = Error::from(outcome.unwrap().unwrap_err());
            assert_eq!((exit_code(&error), &*closing_message(&error)), (3, expected), "{phase} {reason}");
        }
    }

    #[test]
    fn a_wait_ends_once_the_release_has_got_there_or_no_longer_can() {
        let calendar = calendar("a b@test c@test d@prod x:a !z");
        let cases = [
            ("a=Completed b@test=Completed c@test=Running", "test", None),
            ("a=Completed b@test=Completed c@test=Skipped d@prod", "test", Some(0)),
            ("Superseded: a=Completed b@test=Completed c@test=Completed d@prod", "test", Some(0)),
            ("Superseded: a=Completed b@test=Completed c@test=Completed d@prod", "prod", Some(5)),
            ("Failed: a=Failed b@test !z=Running", "test", None),
            ("Failed: a=Failed b@test !z=Completed", "test", Some(3)),
            ("Completed: a=Completed !z=Running", "", None),
            ("Completed: a=Completed !z=Failed", "", Some(0)),
            ("Completed: a=Completed !z=Failed", "z", Some(3)),
            ("a=Completed b@test=Running x=Waiting/ConditionError", "test", None),
            ("a=Completed b@test=Running x=Waiting/ConditionError", "", Some(8)),
            ("a=Completed b@test=Waiting/ConditionError c@test d@prod x=Running", "prod", Some(8)),
        ];
        for (text, until, expected) in cases {
            let args = WaitArgs { until: Some(until.to_owned()).filter(|it| !it.is_empty()), timeout: None };
            let outcome = args.outcome(&release(text), Some(&calendar));
            let code = outcome.map(|outcome| outcome.map_or_else(|error| exit_code(&error.into()), |()| 0));
            assert_eq!(code, expected, "{text}, until {until}");
        }
    }
}
