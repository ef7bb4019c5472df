//! Finding the one release name and environment that `rollback --to` or `unpin` is for.

use crate::cli::error::Error;
use crate::operations::lookup::suggestion;
use crate::release::versions::{KnownName, NameStatus, Place};

/// Of the calendars that `name` was `found` in, the one that the user means. If there are several, and `calendar` names
/// none of them, that is the only one which `fits`.
pub fn choose_calendar(
    mut found: Vec<KnownName>,
    name: &str,
    calendar: Option<&str>,
    fits: impl Fn(&KnownName) -> bool,
) -> Result<KnownName, Error> {
    let calendars = Vec::from_iter(found.iter().map(|known| known.status.calendar.clone())).join(" or ");
    found.retain(|known| {
        let key = &known.history.calendar.key;
        calendar.is_none_or(|wanted| wanted == key.name || wanted == key.to_string())
    });
    if found.iter().any(&fits) {
        found.retain(&fits);
    }
    let only = found.pop().filter(|_| found.is_empty());
    Ok(only.ok_or_else(|| format!("{name} has gone through calendar {calendars}: name one with --calendar"))?)
}

pub fn require_environment<'a>(status: &'a NameStatus, name: &str) -> Result<&'a Place, Error> {
    let names = Vec::from_iter(status.environments().map(|place| place.name.as_str()));
    let unknown = || {
        let known = if names.is_empty() { String::new() } else { format!(", only {}", names.join(", ")) };
        let longer = names.iter().find(|known| !name.is_empty() && known.starts_with(name));
        let hint = suggestion(longer.copied().unwrap_or(name), &names);
        format!("calendar {} has no environment {name}{known}{hint}", status.calendar)
    };
    Ok(status.environments().find(|place| place.name == name).ok_or_else(unknown)?)
}
