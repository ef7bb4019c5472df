//! Checking a stage name that the user has passed in a flag.

use crate::api::{ReleaseCalendar, ReleaseEvent};
use crate::cli::error::Error;
use crate::operations::lookup;
use crate::release::overview::{VisibleDefinition, stages};

/// Fails if the release is known to have no stage of that name.
pub fn require_stage(stage: &str, release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>) -> Result<(), Error> {
    match stage_names(release, calendar) {
        Some(names) if !names.contains(&stage) => {
            let hint = lookup::suggestion(stage, &names);
            Err(format!("no stage is called {stage}, only {}{hint}", names.join(", ")).into())
        }
        _ => Ok(()),
    }
}

/// The names of all of the release's stages. `None` if neither its status nor its calendar tells them.
pub fn stage_names<'a>(release: &'a ReleaseEvent, calendar: Option<&'a ReleaseCalendar>) -> Option<Vec<&'a str>> {
    let definition = VisibleDefinition::of(release, calendar);
    let mut names = Vec::from_iter(stages(release, calendar).iter().map(|stage| stage.name));
    let defined = definition.into_iter().flat_map(|it| it.stages.iter().chain(it.finally)).map(|it| &*it.name);
    for name in defined.chain(release.stages().iter().map(|it| &*it.name)) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    (definition.is_some() || !release.stages().is_empty()).then_some(names)
}
