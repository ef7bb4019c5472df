//! The state of a release as a whole, and how urgently it needs a person.

use super::failures::{failed_finally_stages, failed_stages};
use crate::api::{Phase, Reason, ReleaseEvent, Waiting};
use crate::release::reconcile::release::ROLLED_BACK;
use crate::runtime::conditions::{self, READY};

/// The groups that lists sort releases into, most urgent first. Users see the names of the variants.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::Display, strum::EnumIter)]
pub enum Urgency {
    /// The release waits for something that is missing, wrong or down, even if it must first wait for a time.
    Stuck,
    /// A stage, a rollback or a `finally` stage has failed, and no newer release has overtaken this one.
    Failed,
    Approval,
    Running,
    /// The release waits as planned, such as for a time, its turn or the end of a pause.
    Waiting,
    Finished,
}

impl Urgency {
    pub fn of(release: &ReleaseEvent) -> Self {
        let has_failed = release.phase() == Phase::Failed
            || rollback_reason(release) == Some("RollbackFailed")
            || has_a_failed_stage(release)
            || has_a_failed_finally_stage(release);
        match release.waiting() {
            _ if was_refused(release) => Self::Finished,
            _ if release.stage_waits().any(|(_, wait)| wait.is_or_hides_a_fault()) => Self::Stuck,
            _ if release.stage_waits().any(|(_, wait)| wait.is_or_hides_an_approval()) => Self::Approval,
            _ if has_failed && release.overtaken_by().is_none() => Self::Failed,
            _ if release.is_settled() => Self::Finished,
            None if release.status.is_some() => Self::Running,
            Some(wait) if Reason::Verifying.is(wait) => Self::Running,
            _ => Self::Waiting,
        }
    }

    pub fn needs_attention(self) -> bool {
        matches!(self, Self::Stuck | Self::Failed | Self::Approval)
    }
}

/// Such a release has changed nothing, and whoever asked for it has been told.
fn was_refused(release: &ReleaseEvent) -> bool {
    release.status.as_ref().is_some_and(|status| status.refusal.is_some())
}

fn has_a_failed_stage(release: &ReleaseEvent) -> bool {
    release.status.iter().flat_map(failed_stages).next().is_some()
}

fn has_a_failed_finally_stage(release: &ReleaseEvent) -> bool {
    failed_finally_stages(release.execution()).next().is_some()
}

/// Whether the hub has seen the release's last edit.
pub fn status_is_current(release: &ReleaseEvent) -> bool {
    release.status.as_ref().and_then(|status| status.observed_generation) == release.metadata.generation
}

/// The stages that cannot go on until a person changes something, with their waits.
pub fn waits_for_an_edit(release: &ReleaseEvent) -> impl Iterator<Item = (&str, &Waiting)> {
    let is_current = !release.phase().is_finished() && status_is_current(release);
    release.stage_waits().filter(move |(_, wait)| is_current && (wait.needs_an_edit() || wait.revision.is_some()))
}

/// The reason of the release's `RolledBack` condition.
pub fn rollback_reason(release: &ReleaseEvent) -> Option<&str> {
    Some(&conditions::find(&release.status.as_ref()?.conditions, ROLLED_BACK)?.reason)
}

/// The word in the STATE column.
pub fn state_name(release: &ReleaseEvent) -> String {
    match (Urgency::of(release), rollback_reason(release)) {
        _ if was_refused(release) => "Refused".to_owned(),
        _ if release.is_imported() && release.phase() == Phase::Completed => "Imported".to_owned(),
        (Urgency::Stuck | Urgency::Approval | Urgency::Waiting, _) | (Urgency::Running, None) => {
            Urgency::of(release).to_string()
        }
        (Urgency::Failed, _) if !release.phase().is_finished() => "Failing".to_owned(),
        (Urgency::Failed, None | Some(ROLLED_BACK)) if release.phase() != Phase::Failed => "FinallyFailed".to_owned(),
        (_, Some(rollback)) if release.phase() == Phase::Completed || rollback != ROLLED_BACK => rollback.to_owned(),
        _ => release.phase().to_string(),
    }
}

/// One sentence on what the release is doing or waiting for.
pub fn summary(release: &ReleaseEvent) -> &str {
    let ready = release.status.as_ref().and_then(|status| conditions::find(&status.conditions, READY));
    ready.map_or("the hub has yet to see it", |ready| &ready.message)
}

#[cfg(test)]
mod tests {
    use super::super::examples::release;
    use super::*;

    #[test]
    fn any_stage_can_make_a_release_need_attention() {
        let cases = [
            ("a=Running b=Waiting/Soaking", Urgency::Running, "Running"),
            ("a=Running b=Waiting/Approval", Urgency::Approval, "Approval"),
            ("a=Waiting/Approval b=Waiting/ClusterNotReady", Urgency::Stuck, "Stuck"),
            ("a=Failed b=Running", Urgency::Failed, "Failing"),
            ("Cancelled: a=Failed b=Cancelled", Urgency::Finished, "Cancelled"),
            ("Completed: a=Completed !z=Running", Urgency::Running, "Running"),
            ("Completed: a=Completed !z=Failed", Urgency::Failed, "FinallyFailed"),
            ("Completed: a=Completed !z=Cancelled", Urgency::Finished, "Completed"),
            ("Failed: a=Failed !z=Failed", Urgency::Failed, "Failed"),
        ];
        for (text, urgency, name) in cases {
            assert_eq!((Urgency::of(&release(text)), &*state_name(&release(text))), (urgency, name), "{text}");
        }
        let mut overtaken = release("Completed: a=Completed !z=Failed");
        overtaken.status.as_mut().unwrap().overtaken_by = Some("newer".into());
        assert_eq!(Urgency::of(&overtaken), Urgency::Finished);
    }
}
