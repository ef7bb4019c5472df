//! The gate of the hub's own watches: no stage starts while a cache that its gates read may be out of date.

use crate::api::{DefinitionKind, Reason, Waiting};
use crate::release::model::admission_policies::AdmissionPolicies;
use crate::release::model::dependency::Dependency;
use crate::release::model::templates::TemplateSource;
use crate::release::model::wait::{Because, Blocked, Gate};
use crate::release::model::watches::Watched;
use crate::release::store::view::View;
use crate::runtime::watch_health::WatchHealth;

/// Closed unless all of `watches` are working. One that is only interrupted delays the stage, and changes no status.
pub fn check_working(view: &View, watches: impl IntoIterator<Item = Watched>) -> Gate {
    let mut gate = Ok(());
    for watched in watches {
        match view.watch_health(&watched) {
            WatchHealth::Working => {}
            WatchHealth::Interrupted => gate = Err(Blocked::Undetermined),
            WatchHealth::Failing(error) => {
                return Err(Reason::WatchFailing.because(format!(
                    "the hub cannot watch {watched}, so it cannot tell whether the release may go on. Its operator \
                     must fix its role or its connection: {error}"
                )));
            }
        }
    }
    gate
}

/// Closed until each of `watches` has listed its objects. Check this first, since an empty cache would give a false
/// reason, such as that a policy does not exist.
pub fn check_listed(view: &View, watches: impl IntoIterator<Item = Watched>) -> Gate {
    let mut unlisted = watches.into_iter().filter(|watched| !view.has_listed(watched)).peekable();
    if unlisted.peek().is_none() { Ok(()) } else { check_working(view, unlisted).and(Err(Blocked::Undetermined)) }
}

/// Checks every watch that a stage's gates read. This is the last gate, so that a stage which waits for something else
/// keeps that reason. `sources` are the objects with the templates and holidays that the stage relies on.
pub fn check_for_stage_start(view: &View, sources: Vec<TemplateSource>) -> Gate {
    let admission = AdmissionPolicies::objects().map(|(name, kind)| Watched::AdmissionPolicy(name, kind));
    let admission = admission.filter(|_| view.has_read(&Dependency::AdmissionPolicies));
    // A kind is not followed if the management cluster lacks it, or has never let the hub list it.
    let is_followed = |watched: &Watched| {
        view.has_read(&Dependency::Followed)
            && view.has_listed(watched)
            && !matches!(view.watch_health(watched), WatchHealth::Failing(error) if error.code() == Some(404))
    };
    let followed = DefinitionKind::ALL.into_iter().map(Watched::Followed).filter(is_followed);
    let always = Watched::FOR_PLANS.into_iter().chain(Watched::FOR_STARTS);
    check_working(view, always.chain(sources.into_iter().map(Watched::Templates)).chain(admission).chain(followed))
}

pub fn waits_for_a_watch(waiting: &Waiting) -> bool {
    Reason::WatchFailing.is(waiting)
}
