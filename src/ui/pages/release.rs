//! The page of one release: what it waits for, what the person can do, its stages, and who did what.

use std::sync::Arc;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::Response;
use jiff::Zoned;
use kube::ResourceExt;
use maud::{Markup, html};

use super::buttons::{button_bar, buttons_for};
use super::failed_steps::FailedSteps;
use super::stage_cards::stage_sections;
use crate::api::names::release_path;
use crate::api::{ActionPhase, ReleaseAction, ReleaseEvent, Via};
use crate::operations::lookup;
use crate::release::overview::{self, VisibleDefinition};
use crate::runtime::object::Key;
use crate::ui::components::{
    capitalized, differences, empty_list, goes_on, release_class, release_summary, release_title, sentence_case,
    state_pill,
};
use crate::ui::layout::{Page, Updates};
use crate::ui::links::{HOME, history_url};
use crate::ui::problem::Problem;
use crate::ui::times::relative_time;
use crate::ui::visit::{View, Visit};

/// The same words whether it exists or not, so that they tell nothing about another namespace.
pub const NO_SUCH_RELEASE: &str =
    "There is no such release that you may see. If it was archived, yardmaster release describe shows it.";

pub async fn show(visit: Visit, Path((namespace, name)): Path<(String, String)>) -> Result<Response, Problem> {
    let key = Key::new(&namespace, &name);
    let view = visit.view_of_release(&key).await?;
    let Some(release) = view.visible.release(&key) else {
        let page = Page::new(&name, HOME, html! { h1 { (name) } (empty_list(&view.visible, NO_SUCH_RELEASE)) });
        return Ok(Page { status: StatusCode::NOT_FOUND, ..page }.respond(&view));
    };
    let buttons = buttons_for(&visit.access, release, view.visible.calendar_of(release)).await?;
    let failed_steps = FailedSteps::read(&visit.access, release, view.now.timestamp()).await?;
    let action = read_action(&visit, &namespace).await?.filter(|action| is_for(action, &name));
    let body = html! {
        (heading(release, &view.now))
        div #answer { @if let Some(action) = &action { (answer(action)) } }
        (status(release, &view.now))
        (button_bar(&buttons))
        (failed_steps.markup(release))
        (stage_sections(&view.visible, release, &view.now))
        div.columns { (contents(release, &view)) (record(release, &view.now)) }
    };
    let is_expecting = failed_steps.is_expecting() || action.is_some_and(|action| action.status.is_none());
    let updates = if is_expecting { Updates::EverySecond } else { Updates::OnChange };
    Ok(Page { updates, ..Page::new(release_title(release), HOME, body) }.respond(&view))
}

/// The action that the person has just taken, which the address names.
async fn read_action(visit: &Visit, namespace: &str) -> Result<Option<Arc<ReleaseAction>>, Problem> {
    let hub = visit.access.client_in(namespace)?;
    Ok(lookup::try_get(&hub.client, namespace, visit.query.get("action")).await.ok().flatten())
}

fn is_for(action: &ReleaseAction, release: &str) -> bool {
    action.spec.release == release || action.status.as_ref().is_some_and(|it| it.release.as_deref() == Some(release))
}

fn answer(action: &ReleaseAction) -> Markup {
    let (verb, by) = (sentence_case(&action.spec.action.to_string()), &action.spec.by);
    let (class, outcome) = match &action.status {
        None => ("attention", "is stored. The hub has yet to answer.".to_owned()),
        Some(it) if it.phase == ActionPhase::Applied => ("good", format!("was applied: {}", it.message)),
        Some(it) => ("bad", format!("was refused: {}", it.message)),
    };
    html! { p class={"banner " (class)} role="status" { strong { (verb) } " by " (by) " " (outcome) } }
}

fn heading(release: &ReleaseEvent, now: &Zoned) -> Markup {
    html! {
        div.heading { h1 { (release_title(release)) } (state_pill(release)) }
        p.faint.facts {
            span { (release.namespace().unwrap_or_default()) " / " (release.name_any()) }
            span { "calendar " (release.spec.calendar) }
            @if let Some(group) = &release.spec.group { span { "group " (group) } }
            @if let Some(time) = release.created() { span { "created " (relative_time(time, now)) } }
            a href=(history_url(release)) { "History" }
        }
        @for (label, fact) in overview::origin_facts(release) { p.faint { strong { (label) ": " } (fact) } }
    }
}

fn status(release: &ReleaseEvent, now: &Zoned) -> Markup {
    let waited_for = release.waiting().and_then(|waiting| waiting.release.as_ref());
    let mut pending = release.notifications().iter().flat_map(|it| &it.pending);
    html! {
        div #status class={"banner " (release_class(release))} {
            @if let Some(waiting) = release.waiting() { strong { (sentence_case(&waiting.reason)) ": " } }
            (release_summary(release, now))
            (goes_on(release, now))
            @if let Some(other) = waited_for {
                @let key = Key::resolve(&release.namespace().unwrap_or_default(), other);
                div { a href=(release_path(&key.namespace, &key.name)) { "Open " (other) } }
            }
        }
        @if let Some((sink, error)) = pending.find_map(|it| Some((&it.sink, it.error.as_ref()?))) {
            p.banner.attention { "A notification to " (sink) " is unsent: " (error) }
        }
        @for loss in release.lost_notifications() { p.banner.attention { strong { "Lost: " } (loss.summary()) } }
        @if let Some((change, amend)) = overview::describe_calendar_change(release) {
            p #changed.banner.attention {
                (capitalized(&change)) "." @if amend.is_some() { " Amend it to use the calendar as it is now." }
            }
        }
    }
}

fn contents(release: &ReleaseEvent, view: &View) -> Markup {
    let definition = VisibleDefinition::of(release, view.visible.calendar_of(release));
    let (own, inherited) = (release.params(), overview::inherited_params(release, definition));
    let commands = overview::next_commands(release);
    html! {
        section {
            h2 { "Params" }
            div.card.padded {
                @if own.is_empty() && inherited.is_empty() { span.faint { "It sets none." } }
                dl #params {
                    @for param in own { dt { (param.name) } dd { (param.value) } }
                    @for param in inherited { dt { (param.name) " (calendar)" } dd { (param.value) } }
                    @if let Some(revision) = &release.execution().revision { dt { "Sealed as" } dd { (revision) } }
                }
            }
            @if let Some(note) = &release.spec.note { h2 { "Note" } p #note.card.padded.verbatim { (note) } }
            (amendments(release, &view.now))
            @if !commands.is_empty() {
                h2 { "In a terminal" }
                ul #commands.card.padded.log { @for command in commands { li { code { (command) } } } }
            }
        }
    }
}

fn record(release: &ReleaseEvent, now: &Zoned) -> Markup {
    let authors = overview::other_authors(release).join(", ");
    html! {
        section {
            (approvals(release))
            h2 { "Who did what" }
            ol #actions.card.padded.log {
                li #origin {
                    "Created"
                    @if let Some(name) = overview::creator(release) { " by " (Via::after_user(release.created_via(), name)) }
                    @if let Some(time) = release.created() { " " span.faint { (relative_time(time, now)) } }
                    @if !authors.is_empty() { div.faint { "Authors: " (authors) } }
                }
                @for action in &release.execution().actions { li {
                    (action.summary()) " " span.faint { (relative_time(action.time.0, now)) }
                    @if let Some(reason) = &action.reason { div.verbatim.faint { (reason) } }
                    @if let Some(why) = &action.refused { div { span.pill.bad { "Refused" } " " (why) } }
                } }
            }
        }
    }
}

fn approvals(release: &ReleaseEvent) -> Markup {
    let approvals = &release.execution().approvals;
    html! {
        @if !approvals.is_empty() {
            h2 { "Approvals" }
            ol #approvals.card.padded.log { @for approval in approvals { li {
                (overview::approved_stage(approval))
                @if !approval.by.is_empty() { " by " (approval.by.join(", ")) }
                @if let Some(why) = &approval.voided { div { span.pill.attention { "Void" } " " (why) } }
            } } }
        }
    }
}

fn amendments(release: &ReleaseEvent, now: &Zoned) -> Markup {
    html! {
        @if !release.amendments().is_empty() {
            h2 { "Amendments" }
            ol #amendments.card.padded.log { @for amendment in release.amendments() { li {
                "By " (amendment.by) " " span.faint { (relative_time(amendment.time.0, now)) }
                (differences(&amendment.changes))
            } } }
        }
    }
}
