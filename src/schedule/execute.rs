//! Doing what the schedules' planner asks for.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::{Resource, ResourceExt};

use super::controller::{Input, Job, Schedules};
use super::plan::Firing;
use crate::api::names::unique;
use crate::api::{ReleaseAction, ReleaseActionSpec, ReleaseEvent, ReleaseSchedule, Verb};
use crate::runtime::cache::Delta;
use crate::runtime::client::{ApiError, Client, log_failure};
use crate::runtime::controller::Executor;
use crate::runtime::events::{Notice, Recorder, Severity};
use crate::runtime::metrics::{Metrics, set_or_remove};
use crate::runtime::object::Object;

pub struct ScheduleExecutor {
    pub client: Client,
    pub recorder: Recorder,
    pub metrics: Arc<Metrics>,
}

impl Executor<Schedules> for ScheduleExecutor {
    fn execute(&mut self, job: Job) -> Option<BoxFuture<'static, Input>> {
        let (client, recorder) = (self.client.clone(), self.recorder.clone());
        match job {
            Job::Store(seen, status) => Some(
                async move {
                    let result = client.beside(&*seen).replace_status(&*seen, &status).await;
                    log_failure(&result, "store a schedule's status", &seen.key());
                    let missed = status.slots.missed - seen.status.as_ref().map_or(0, |status| status.slots.missed);
                    if result.is_ok() && missed > 0 {
                        let notice =
                            Notice::new(Severity::Warning, "Missed", &format!("slots that never fired: {missed}"));
                        recorder.record(seen.object_ref(&()), notice);
                    }
                    Input::Stored(seen.key(), result)
                }
                .boxed(),
            ),
            Job::Fire(seen, firing) => Some(
                async move {
                    let result = fire(&client, &seen, &firing).await;
                    log_failure(&result, "create a scheduled release", &firing.release.key());
                    if let Ok(Some(release)) = &result {
                        let notice = Notice::new(Severity::Normal, "Fired", &format!("created {}", release.name_any()));
                        recorder.record(seen.object_ref(&()), notice);
                    }
                    Input::Fired(seen.key(), result)
                }
                .boxed(),
            ),
            Job::Measure(delta) => {
                self.measure(&delta);
                None
            }
        }
    }
}

impl ScheduleExecutor {
    fn measure(&self, Delta { key, new, .. }: &Delta<ReleaseSchedule>) {
        let (metrics, labels) = (&self.metrics.upkeep, [key.namespace.as_str(), &key.name]);
        let slots = new.as_ref().and_then(|schedule| schedule.status.as_ref()).map(|status| &status.slots);
        let is_on = new.as_ref().is_some_and(|schedule| !schedule.spec.suspend);
        let next = slots.filter(|_| is_on).map(|slots| slots.next().map_or(0, |next| next.as_second()));
        set_or_remove(&metrics.schedule_next, &labels, next);
        set_or_remove(&metrics.schedule_missed, &labels, slots.map(|slots| slots.missed));
        let last_missed = slots.and_then(|slots| slots.last_missed_time.as_ref());
        set_or_remove(&metrics.schedule_last_missed, &labels, last_missed.map(|time| time.0.as_second()));
    }
}

async fn fire(client: &Client, seen: &ReleaseSchedule, firing: &Firing) -> Result<Option<Arc<ReleaseEvent>>, ApiError> {
    let (user, mut release) = (client.user_name().await?, firing.release.clone());
    for earlier in &firing.replaced {
        is_unchanged(client, seen).await?;
        cancel(client, &user, earlier, &release).await?;
    }
    release.spec.requested_by = Some(user);
    is_unchanged(client, seen).await?;
    unless_there(client.beside(&release).create(&release).await)
}

/// A deposed leader's cache may still show a slot whose release has since run and gone.
async fn is_unchanged(client: &Client, seen: &ReleaseSchedule) -> Result<(), ApiError> {
    let current = client.beside(seen).get::<ReleaseSchedule>(&seen.name_any()).await?;
    if current.is_none_or(|current| current.version() != seen.version()) {
        return Err(ApiError::Refused { code: 409, message: "the schedule has changed".to_owned(), missing: None });
    }
    Ok(())
}

/// Through an action like anyone's, so that it is applied once and shows in the audit.
async fn cancel(client: &Client, user: &str, earlier: &ReleaseEvent, successor: &ReleaseEvent) -> Result<(), ApiError> {
    let reason = Some(format!("its schedule replaces it with {}", successor.name_any()));
    let spec = ReleaseActionSpec { reason, ..ReleaseActionSpec::on(earlier, Verb::Cancel, user) };
    let name = unique(&format!("replace-{}", spec.release), &[earlier.run_key(), &successor.name_any()]);
    let actions = client.objects::<ReleaseAction>(&earlier.key().namespace);
    unless_there(actions.create::<ReleaseAction>(&ReleaseAction::new(&name, spec)).await).map(drop)
}

fn unless_there<T>(created: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    created.map(Some).or_else(|error| if error.is_conflict() { Ok(None) } else { Err(error) })
}
