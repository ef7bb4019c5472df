//! What all dialogs have: a form that stays as the person first saw it, a field for their reason, and their outcome.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use maud::{Markup, html};

use crate::operations::error::{Error, NotDone};
use crate::operations::summary::{Fact, Summary, Table};
use crate::runtime::text::escape_controls;
use crate::ui::components::{capitalized, table_heading, tone_class};
use crate::ui::fields::Fields;
use crate::ui::layout::{Page, Updates};
use crate::ui::visit::View;

/// How long a request waits for the hub. A release's page shows an answer that comes later.
pub const HUB_TIMEOUT: Duration = Duration::from_secs(10);

/// The limit of an action's `spec.reason`.
const MAX_REASON: usize = 1024;

pub const CHANGED: &str = "something changed after you opened this, so nothing was done. This is how it stands now";

pub struct Dialog {
    pub title: String,
    /// Where the person goes if they do nothing.
    pub back: String,
    /// A digest of what the dialog shows. The form sends it back, and it is compared before anything is done.
    pub state: String,
    /// What the action would do, and the form's fields.
    pub body: Markup,
    /// The caption of the button. `None` if there is nothing to do.
    pub submit: Option<String>,
    pub is_dangerous: bool,
}

impl Dialog {
    /// All that a refresh needs.
    pub fn state_only(state: String, view: &View) -> Response {
        Page { updates: Updates::Never(state), ..Page::new("", "", html! {}) }.respond(view)
    }

    /// `failure` is why the form that was just sent did nothing.
    pub fn respond(self, view: &View, failure: Option<&Error>) -> Response {
        let body = html! {
            section.dialog.card {
                h1 { (self.title) }
                @if let Some(error) = failure { p #failure.banner.bad role="alert" { (sentence(&error.to_string())) } }
                form #dialog method="post" action=(view.address) {
                    input type="hidden" name="shown" value=(self.state);
                    (self.body)
                    p #stale.banner.attention role="alert" hidden {
                        "This has changed since you opened it. " a href=(view.address) { "Review it again" }
                    }
                    div.buttons {
                        @if let Some(caption) = &self.submit {
                            button #submit.button.primary.danger[self.is_dangerous] { (caption) }
                        }
                        a.button href=(self.back) { "Close" }
                    }
                }
            }
        };
        let status = match failure {
            None => StatusCode::OK,
            Some(error) if error.is::<NotDone>() => StatusCode::CONFLICT,
            Some(_) => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Page { updates: Updates::Never(self.state), status, ..Page::new(self.title, "", body) }.respond(view)
    }
}

/// The answer to an action that has no page of its own to go on to. `class` gives it its colour.
pub fn outcome(view: &View, title: &str, (class, messages): (&str, &[String]), back: &str) -> Response {
    let body = html! {
        section.dialog.card {
            h1 { (title) }
            div #outcome class={"banner " (class)} role="status" { @for message in messages { p { (sentence(message)) } } }
            div.buttons { a.button.primary href=(back) { "Go on" } }
        }
    };
    Page { updates: Updates::Never(String::new()), ..Page::new(title, "", body) }.respond(view)
}

pub fn sentence(message: &str) -> String {
    capitalized(message.trim_end_matches('.')) + "."
}

/// Whether a field must be filled in.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Required,
    Optional,
}

pub fn reason_field(form: &Fields, presence: Presence) -> Markup {
    let is_required = presence == Presence::Required;
    html! {
        label.field {
            span { "Reason" @if !is_required { span.faint { " (optional)" } } }
            textarea #reason name="reason" rows="2" maxlength=(MAX_REASON) required[is_required] { (form.get("reason")) }
        }
    }
}

pub fn reason_of(form: &Fields, presence: Presence) -> Result<Option<String>, Error> {
    match form.optional("reason") {
        None if presence == Presence::Required => Err("give a reason, which is recorded with the action".into()),
        Some(reason) if reason.chars().count() > MAX_REASON => {
            Err(format!("shorten the reason to {MAX_REASON} characters").into())
        }
        reason => Ok(reason),
    }
}

pub fn checkbox(form: &Fields, name: &str, value: &str, caption: Markup) -> Markup {
    let is_checked = form.all(name).iter().any(|it| it == value);
    html! { label.choice { input type="checkbox" name=(name) value=(value) checked[is_checked]; span { (caption) } } }
}

pub fn fact_list(facts: &[Fact]) -> Markup {
    html! {
        dl.summary { @for (label, value) in facts { @if let Some(value) = value {
            dt { (label) } dd class=(tone_class(value.tone)) { (as_plain_lines(&value.text)) }
        } } }
    }
}

pub fn summary_markup(Summary { facts, tables }: &Summary) -> Markup {
    html! { (fact_list(facts)) @for table in tables.iter().filter(|it| !it.rows.is_empty()) { (table_markup(table)) } }
}

fn table_markup(Table { heading, rows, .. }: &Table) -> Markup {
    let is_used = |column: &usize| rows.iter().filter_map(|row| row.get(*column)).any(|cell| !cell.is_empty());
    let columns = heading.iter().enumerate().filter(|(column, _)| is_used(column));
    let columns = Vec::from_iter(columns.map(|(column, title)| (column, capitalized(&title.to_lowercase()))));
    html! {
        table.stacked.compact {
            (table_heading(&Vec::from_iter(columns.iter().map(|(_, title)| title.as_str()))))
            tbody { @for row in rows { tr { @for (column, title) in &columns {
                @let cell = row.get(*column).map_or("", String::as_str);
                td data-label=[Some(title).filter(|_| !cell.is_empty())] { span.verbatim { (as_plain_lines(cell)) } }
            } } } }
        }
    }
}

/// With its control characters escaped, a value cannot turn or hide the text around it.
fn as_plain_lines(text: &str) -> String {
    Vec::from_iter(text.lines().map(escape_controls)).join("\n")
}
