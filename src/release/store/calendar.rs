//! A calendar as a plan sees it.

use std::sync::Arc;

use crate::api::{
    CalendarDefinition, DEFAULT_VERSION_PARAM, Environment, Reason, ReleaseCalendar, ReleaseCalendarSpec,
};
use crate::calendar::Timetable;
use crate::release::model::definition::Definition;
use crate::release::model::timetables::Timetables;
use crate::release::model::wait::{Because, Blocked, Gate};

/// A calendar as one release or group sees it: what it runs, which may be sealed, and the rules that are never sealed.
#[derive(Clone, Copy)]
pub struct Calendar<'a> {
    /// The sealed definition if the owner has one, or else the current one.
    pub definition: &'a Definition,
    pub spec: &'a CalendarDefinition,
    /// `None` if the `ReleaseCalendar` has been deleted, or is no longer shared.
    pub(super) live: Option<(&'a Arc<ReleaseCalendar>, &'a Result<Timetables, Blocked>)>,
}

impl<'a> Calendar<'a> {
    /// The current `ReleaseCalendar`.
    pub fn object(&self) -> Result<&'a Arc<ReleaseCalendar>, Blocked> {
        Ok(self.live.ok_or_else(deleted)?.0)
    }

    /// The environment that the current calendar has put the stage in since the seal, if the stage would enter it. Its
    /// approval and window apply at once, like those that an edit adds to a stage or to the calendar.
    pub fn environment_added_at(&self, stage: &str) -> Option<&'a Environment> {
        let live = self.live().ok()?;
        let environment_of = |stage: &str| live.pipelines.iter().find(|it| it.name == stage)?.environment.as_ref();
        let added = environment_of(stage).filter(|name| self.spec.stage(stage).is_some_and(|it| !it.is_in(name)))?;
        let enters = self.definition.graph.ancestors(stage).all(|ancestor| environment_of(ancestor) != Some(added));
        live.environment(added).filter(|_| enters)
    }

    /// The current spec, for pauses, gates, and how releases take turns and form groups. What runs always comes from
    /// `definition`.
    pub fn live(&self) -> Result<&'a ReleaseCalendarSpec, Blocked> {
        Ok(&self.object()?.spec)
    }

    /// The name of the param that holds a release's version. It is never sealed.
    pub fn version_param(&self) -> &'a str {
        self.live().map_or(DEFAULT_VERSION_PARAM, ReleaseCalendarSpec::version_param)
    }

    /// The current rules of time. Rollbacks and cancels do not need them, so that a mistyped zone blocks neither.
    pub fn timetable(&self) -> Result<&'a Timetable, Blocked> {
        Ok(&self.timetables()?.calendar)
    }

    /// Like [`Self::timetable`], with the environments' windows.
    pub fn timetables(&self) -> Result<&'a Timetables, Blocked> {
        self.live.ok_or_else(deleted)?.1.as_ref().map_err(Blocked::clone)
    }

    /// Open if a release may start with this calendar.
    pub fn check_usable(&self) -> Gate {
        self.timetable()?;
        self.definition.check_valid()
    }
}

fn deleted() -> Blocked {
    Reason::CalendarNotFound.because(
        "its ReleaseCalendar was deleted or is no longer shared, and no stage starts without its rules: restore it",
    )
}
