//! When a release that waits goes on.

use jiff::Timestamp;

use super::state::{Urgency, status_is_current, summary};
use crate::api::{Reason, ReleaseEvent, StageState, Waiting};

/// The first time at which one of the release's stages can start. `None` while a person must act on any of them, while
/// one of them runs, and while one waits for something whose end nobody knows.
pub fn goes_on_at(release: &ReleaseEvent) -> Option<Timestamp> {
    let mut current =
        release.stages().iter().filter(|it| matches!(it.state, StageState::Running | StageState::Waiting));
    let is_known = status_is_current(release)
        && !Urgency::of(release).needs_attention()
        && current.all(|stage| stage.waiting.is_some());
    let times = release.stage_waits().map(|(_, wait)| wait.goes_on_at.as_ref().map(|time| time.0));
    // `None` is less than any time.
    times.min().flatten().filter(|_| is_known)
}

/// When the wait ends by itself, as far as that can be promised. An approval's timeout does not count.
pub fn end_of_wait(wait: &Waiting) -> Option<Timestamp> {
    let end = if wait.is_timed() { &wait.goes_on_at } else { &wait.until };
    end.as_ref().filter(|_| !Reason::Approval.is(wait)).map(|time| time.0)
}

/// What to say if the time has changed while the release's waiting reason has not, as when a freeze is extended.
pub fn changed_time(before: &ReleaseEvent, after: &ReleaseEvent) -> Option<String> {
    let (old, new) = (before.waiting()?, after.waiting()?);
    if old.reason != new.reason || old.goes_on_at == new.goes_on_at {
        return None;
    }
    Some(goes_on_at(after).map_or_else(|| summary(after).to_owned(), |time| format!("it now goes on at {time}")))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::super::examples::release;
    use super::*;

    /// A number in the place of a digest is the second of the stage's `goesOnAt`.
    fn with_times(text: &str) -> ReleaseEvent {
        let mut release = release(text);
        let status = release.status.as_mut().unwrap();
        for wait in status.stages.iter_mut().flat_map(|stage| &mut stage.waiting) {
            wait.goes_on_at = wait.digest.take().map(|it| Time(Timestamp::from_second(it.parse().unwrap()).unwrap()));
        }
        status.waiting = status.stages.iter().find_map(|stage| stage.waiting.clone());
        release
    }

    #[test]
    fn a_release_has_a_time_only_if_each_of_its_current_stages_has_one() {
        let cases = [
            ("a=Completed b=Waiting/Frozen/9 c", Some(9)),
            ("a=Waiting/Frozen/9 b=Waiting/Soaking/5", Some(5)),
            ("a=Waiting/Frozen/9 b=Waiting/Frozen", None),
            ("a=Waiting/Frozen/9 b=Waiting/Approval", None),
            ("a=Waiting/Frozen/9 b=Running", None),
            ("a=Waiting/Frozen/9 b=Failed", None),
            ("Completed: a=Completed", None),
        ];
        for (text, expected) in cases {
            assert_eq!(goes_on_at(&with_times(text)).map(|time| time.as_second()), expected, "{text}");
        }
        let mut edited = with_times("a=Waiting/Frozen/9");
        edited.metadata.generation = Some(2);
        assert_eq!(goes_on_at(&edited), None);
    }

    #[test]
    fn a_time_that_moves_is_told_unless_a_new_reason_tells_it() {
        let told = |after| changed_time(&with_times("a=Waiting/Frozen/9"), &with_times(after));
        assert_eq!(told("a=Waiting/Frozen/5").unwrap(), "it now goes on at 1970-01-01T00:00:05Z");
        assert!(told("a=Waiting/Frozen").is_some());
        assert_eq!([told("a=Waiting/Frozen/9"), told("a=Waiting/CalendarClosed/5")], [None, None]);
    }
}
