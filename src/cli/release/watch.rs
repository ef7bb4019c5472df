//! Following a release to its end, or to the end of a stage.

use std::sync::Arc;

use futures::TryStreamExt;
use jiff::{SignedDuration, Zoned};
use kube::ResourceExt;

use super::{Place, check_stage};
use crate::api::{Owner, Phase, ReleaseEvent};
use crate::cli::output::{Format, OutputArgs, inert};
use crate::cli::style::Tone;
use crate::cli::{Code, Error, Exit, lookup, note, print, values};
use crate::release::notices;
use crate::release::overview::{StageState, needs_an_edit, next_command, stages, summary};
use crate::runtime::events::Severity;

/// Print what happens to a release, until it ends.
///
/// It exits with 0 if the release completed, 3 if it failed or was rolled back, 4 if it was cancelled, 5 if it
/// was superseded, 6 if the time ran out, and 8 if it needs an edit to go on.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release watch checkout-hbx6b --until test --timeout 30m")]
pub struct Args {
    /// The release, or what it releases for the newest of those
    name: String,
    #[command(flatten)]
    goal: Goal,
    #[command(flatten)]
    format: OutputArgs,
}

#[derive(clap::Args)]
pub struct Goal {
    /// End once this stage has completed or been skipped
    #[arg(long, value_name = "STAGE")]
    pub until: Option<String>,
    /// Give up after this long. The release goes on. [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub timeout: Option<SignedDuration>,
}

impl Args {
    pub async fn run(&self, place: &Place<'_>) -> Result<(), Error> {
        let release = place.release_to_look_at(&self.name).await?;
        if let Some(stage) = &self.goal.until {
            check_stage(stage, &release, place.calendar_of(&release).await.as_deref())?;
        }
        self.goal.await_it(place, release, self.format.output).await
    }
}

impl Goal {
    /// As JSON or YAML, it prints the release's last state, and the progress goes to standard error.
    pub async fn await_it(
        &self,
        place: &Place<'_>,
        mut release: Arc<ReleaseEvent>,
        format: Format,
    ) -> Result<(), Error> {
        let limit = self.timeout.map_or(std::time::Duration::MAX, SignedDuration::unsigned_abs);
        let followed = tokio::time::timeout(limit, self.follow(place, &mut release, format)).await;
        print(&format.render(&release, |_| String::new())?)?;
        followed.unwrap_or_else(|_| {
            Err(Exit(
                Code::TimedOut,
                format!("the time ran out, and {} goes on: {}", release.name_any(), summary(&release)),
            )
            .into())
        })
    }

    async fn follow(&self, place: &Place<'_>, release: &mut Arc<ReleaseEvent>, format: Format) -> Result<(), Error> {
        let say = |tone: Tone, message: &str| {
            let time = Zoned::now().strftime("%H:%M:%S");
            match format {
                Format::Table => print(&format!("{time}  {}\n", tone.paint(&inert(message)))),
                _ => {
                    note(&format!("{time}  {}", inert(message)));
                    Ok(())
                }
            }
        };
        if release.status.is_some() {
            say(Tone::Plain, summary(release))?;
        }
        let (name, mut states) =
            (release.name_any(), lookup::states::<ReleaseEvent>(&place.client, &place.namespace, &release.name_any())?);
        loop {
            if let Some(verdict) = self.verdict(release) {
                return Ok(verdict?);
            }
            let latest = states.try_next().await?.flatten().filter(|latest| latest.uid() == release.uid());
            let latest = latest.ok_or_else(|| format!("release {name} was deleted"))?;
            for notice in notices(&Owner::Release(release.clone()), &Owner::Release(latest.clone())) {
                say(if notice.severity == Severity::Warning { Tone::Bad } else { Tone::Plain }, &notice.message)?;
            }
            *release = latest;
        }
    }

    /// `None` while there is more to wait for, such as a rollback.
    fn verdict(&self, release: &ReleaseEvent) -> Option<Result<(), Exit>> {
        let has_passed = |until: &String| {
            let mut stages = stages(release, None).into_iter();
            stages.any(|it| it.name == until && matches!(it.state, StageState::Completed | StageState::Skipped))
        };
        let code = match release.phase() {
            _ if self.until.as_ref().is_some_and(has_passed) => return Some(Ok(())),
            _ if needs_an_edit(release) => {
                let next = next_command(release).map(|command| format!("\nNext: {command}")).unwrap_or_default();
                let message = format!("{} needs an edit: {}{next}", release.name_any(), summary(release));
                return Some(Err(Exit(Code::NeedsAnEdit, message)));
            }
            _ if !release.is_settled() => return None,
            Phase::Completed if crate::release::overview::rollback(release).is_none() => return Some(Ok(())),
            Phase::Cancelled => Code::Cancelled,
            Phase::Superseded => Code::Superseded,
            _ => Code::Failed,
        };
        Some(Err(Exit(code, format!("{}: {}", release.name_any(), summary(release)))))
    }
}
