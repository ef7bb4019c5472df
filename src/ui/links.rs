//! The addresses of pages. They are relative to the document's base, which for `yardmaster ui` has its token.

use kube::ResourceExt;

use crate::api::names::release_path;
use crate::api::{ReleaseEvent, RunRecord};
use crate::release::CalendarRef;
use crate::release::versions::release_name;

/// The script sends this when it asks for the open page again, with the version that it shows.
pub const REFRESH_HEADER: &str = "yardmaster-shown";

pub const HOME: &str = "./";

/// Leaves out empty values.
pub fn with_query<'a>(path: &str, fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
    match form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish() {
        query if query.is_empty() => path.to_owned(),
        query => format!("{path}{}{query}", if path.contains('?') { '&' } else { '?' }),
    }
}

pub fn release_url(release: &ReleaseEvent) -> String {
    release_path(&release.namespace().unwrap_or_default(), &release.name_any())
}

/// A page about one release name. `page` is `history`, `go-back` or `unpin`. A release name may be any text, and so is
/// not part of the path.
pub fn service_url(page: &str, calendar: &CalendarRef, name: &str) -> String {
    with_query(&format!("services/{}/{page}", calendar.namespace), [("name", name), ("calendar", &calendar.name())])
}

pub fn history_url(release: &ReleaseEvent) -> String {
    service_url("history", &CalendarRef::of(release), &release_name(release))
}

/// `release` is the object name of the one to go back to.
pub fn go_back_url(calendar: &CalendarRef, name: &str, environment: &str, release: &str) -> String {
    with_query(&service_url("go-back", calendar, name), [("environment", environment), ("to", release)])
}

pub fn log_url(release: &ReleaseEvent, record: &RunRecord) -> String {
    with_query(&format!("{}/log", release_url(release)), [("run", &*record.name)])
}
