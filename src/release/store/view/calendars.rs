//! Reading calendars, their revisions and their templates.

use std::sync::Arc;

use super::View;
use crate::api::{Reason, ReleaseCalendar, ReleaseEvent, Stage, labels};
use crate::follower::Definitions;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::definition::{Definition, revision_not_found};
use crate::release::model::dependency::Dependency;
use crate::release::model::revisions::Revisions;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::release::model::wait::{Because, Blocked};
use crate::release::store::calendar::Calendar;
use crate::runtime::object_watch::Lookup;

impl<'a> View<'a> {
    /// The calendar as it is now.
    pub fn calendar(&self, reference: &CalendarRef) -> Result<Calendar<'a>, Blocked> {
        let key = &reference.key;
        let stores = self.depend_on(Dependency::Calendar(key.clone()));
        let live = stores.calendars.get(key).filter(|object| reference.may_use(object)).zip(stores.timetables.get(key));
        let definition = live.and(stores.definitions.get(key)).ok_or_else(|| {
            // "Missing" and "not shared" get the same message, so that a tenant cannot probe for another's calendars.
            Reason::CalendarNotFound.because(match reference.is_in_another_namespace() {
                true => {
                    format!("ReleaseCalendar {key} does not exist, or is not labelled {}: \"true\"", labels::SHARED)
                }
                false => format!("ReleaseCalendar {key} does not exist: create it"),
            })
        })?;
        Ok(Calendar { definition, spec: &definition.spec, live })
    }

    /// The calendar as it was sealed in `revision` or, for `None`, as it is now.
    pub fn calendar_at(&self, reference: &CalendarRef, revision: Option<&String>) -> Result<Calendar<'a>, Blocked> {
        let now = self.calendar(reference);
        let is_unchanged = |name: &&String| {
            now.as_ref().is_ok_and(|now| now.definition.name == **name && now.definition.check_complete().is_ok())
        };
        let Some(name) = revision.filter(|name| !is_unchanged(name)) else { return now };
        let definition =
            self.revisions(name).definition(name).ok_or_else(|| revision_not_found("ReleaseRevision", name))?;
        Ok(Calendar { definition, spec: &definition.spec, live: now.ok().and_then(|now| now.live) })
    }

    /// The calendar with the definition that the release is sealed with, if it is sealed.
    pub fn calendar_of(&self, release: &ReleaseEvent) -> Result<Calendar<'a>, Blocked> {
        self.calendar_at(&CalendarRef::of(release), release.execution().revision.as_ref())
    }

    /// The definition that the release is sealed with. This notes no dependency, since a revision never changes.
    pub fn sealed_definition_untracked(&self, release: &ReleaseEvent) -> Option<&'a Definition> {
        self.stores.revisions.definition(release.execution().revision.as_ref()?)
    }

    /// The release's stages. Empty if its calendar or revision is missing.
    pub fn stages_of(&self, release: &ReleaseEvent) -> &'a [Stage] {
        self.calendar_of(release).map_or(&[], |calendar| &calendar.spec.pipelines)
    }

    /// All revisions. The caller depends only on the one called `name`, and must read no other.
    pub fn revisions(&self, name: &str) -> &'a Revisions {
        &self.depend_on(Dependency::Revision(name.to_owned())).revisions
    }

    /// The followed definitions. The caller depends only on those of `namespace`. The first call starts their watches.
    pub fn followed(&self, namespace: &str) -> &'a Definitions {
        self.depend_on(Dependency::FollowedIn(namespace.to_owned()));
        &self.depend_on(Dependency::Followed).followed
    }

    /// The calendar's templates, or `None` if they are not watched. This notes no dependency: it is for the calendar's
    /// own status, which is planned again whenever they change.
    pub fn templates_of(&self, calendar: &ReleaseCalendar) -> Option<&'a Lookup<Arc<Templates>>> {
        self.stores.templates.get(&TemplateSource::of(calendar)?)
    }
}
