//! Starting a release: choosing its namespace and calendar, and then a form that is made from the calendar's `inputs`.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::body::Bytes;
use axum::response::Response;
use kube::ResourceExt;
use maud::{Markup, html};

use super::frame::Dialog;
use super::param_fields::{other_params, other_params_field, param_field, typed_params, typed_value};
use crate::api::names::{Digest, is_short_object_name, release_path};
use crate::api::{ReleaseCalendar, ReleaseEvent};
use crate::operations::create::NewRelease;
use crate::operations::error::Error;
use crate::operations::lookup::failed_to;
use crate::operations::params;
use crate::operations::preflight::why_it_cannot_run;
use crate::operations::templates::TemplateTexts;
use crate::release::CalendarRef;
use crate::runtime::object::Key;
use crate::runtime::secrets::random_token;
use crate::ui::access::Right;
use crate::ui::fields::Fields;
use crate::ui::layout::{Page, Updates};
use crate::ui::links::{HOME, with_query};
use crate::ui::problem::Problem;
use crate::ui::visit::{View, Visit};

const TITLE: &str = "New release";

pub async fn show(visit: Visit) -> Result<Response, Problem> {
    let view = visit.view().await?;
    if !visit.query.is_set("calendar") {
        let calendars = view.visible.calendars.keys().map(|key| key.namespace.clone());
        let known = view.visible.releases.iter().filter_map(|release| release.namespace()).chain(calendars).collect();
        let namespaces = visit.access.namespaces_allowing::<ReleaseEvent>("create", known).await?;
        let page = Page::new(TITLE, "", choices(&view, &namespaces));
        return Ok(Page { updates: Updates::Never(String::new()), ..page }.respond(&view));
    }
    let (used, calendar) = chosen(&visit, &view).await?;
    Ok(form_dialog(&view, &used, &calendar, &visit.query)?.respond(&view, None))
}

pub async fn submit(visit: Visit, body: Bytes) -> Result<Response, Problem> {
    let (view, form) = (visit.view().await?, Fields::parse(&body));
    let (used, calendar) = chosen(&visit, &view).await?;
    match create(&visit, &used, &calendar, &form).await {
        Ok(name) => {
            visit.until_cached(&Key::new(&used.namespace, &name)).await;
            Ok(visit.redirect(&release_path(&used.namespace, &name)))
        }
        Err(error) => Ok(form_dialog(&view, &used, &calendar, &form)?.respond(&view, Some(&error))),
    }
}

async fn chosen(visit: &Visit, view: &View) -> Result<(CalendarRef, Arc<ReleaseCalendar>), Problem> {
    let (namespace, back) =
        (visit.query.get("namespace"), |problem: Problem| problem.with_link("Back", "new".to_owned()));
    if !is_short_object_name(namespace) {
        return Err(back(Problem::not_found("Name a namespace, in lower-case letters, digits and dashes.")));
    }
    visit.access.require(&Right::to::<ReleaseEvent>("create", namespace)).await.map_err(back)?;
    let used = CalendarRef::new(namespace, visit.query.get("calendar"));
    let calendar = view.visible.calendars.get(&used.key).filter(|calendar| used.may_use(calendar)).cloned();
    Ok((used, calendar.ok_or_else(|| back(Problem::not_found("There is no such calendar that you may use.")))?))
}

/// `namespaces` are those that have a release or a calendar already. A team's first release names its own.
fn choices(view: &View, namespaces: &BTreeSet<String>) -> Markup {
    let calendars = &view.visible.calendars;
    let shared = Vec::from_iter(calendars.iter().filter(|(_, calendar)| calendar.is_shared()).map(|(key, _)| key));
    html! {
        section.dialog.card {
            h1 { (TITLE) }
            @if namespaces.is_empty() {
                p { "To start a release, you need a calendar, and the role yardmaster-release in the release's namespace." }
            } @else { p { "Choose its namespace and its calendar." } }
            @for namespace in namespaces {
                h2 { (namespace) }
                div.buttons { @for (key, _) in calendars.iter().filter(|(key, it)| key.namespace == *namespace || it.is_shared()) {
                    @let name = key.reference_from(namespace);
                    a.button href=(with_query("new", [("namespace", &**namespace), ("calendar", &name)])) { (name) }
                } }
            }
            @if !shared.is_empty() {
                h2 { "Another namespace" }
                form action="new" {
                    label.field { span { "Namespace" } input type="text" name="namespace" required autocapitalize="none"; }
                    div.buttons { @for key in shared { button.button name="calendar" value=(key) { (key) } } }
                }
            }
        }
    }
}

fn form_dialog(view: &View, used: &CalendarRef, calendar: &ReleaseCalendar, form: &Fields) -> Result<Dialog, Problem> {
    let names =
        view.visible.histories().into_iter().filter(|it| it.calendar == *used && !it.name.is_empty()).map(|it| it.name);
    let stages = Vec::from_iter(calendar.spec.pipelines.iter().map(|stage| stage.name.as_str())).join(", ");
    let body = html! {
        p.faint { "In namespace " (used.namespace) ", through calendar " (used.name()) ": " (stages) "." }
        input type="hidden" name="form" value=(form.optional("form").map_or_else(random_token, Ok)?);
        label.field {
            span { "What is released" }
            input #name type="text" name="name" value=(form.get("name")) list="names" required maxlength="253" autocapitalize="none";
            datalist #names { @for name in names { option value=(name) {} } }
            small.faint { "Such as a service. Releases of one name take turns." }
        }
        @if let Some(inputs) = &calendar.spec.inputs {
            @for input in inputs { (param_field(input, typed_value(form, &input.name).unwrap_or_default())) }
        } @else { (other_params_field("Params", form)) }
        label.field {
            span { "Other authors" span.faint { " (optional)" } }
            input type="text" name="authors" value=(form.get("authors")) autocapitalize="none";
            small.faint { "User names, with commas between. Where a policy asks for it, no author may approve." }
        }
        label.field { span { "Note" span.faint { " (optional)" } } textarea name="note" rows="2" { (form.get("note")) } }
    };
    let (title, submit) = (TITLE.to_owned(), Some("Start the release".to_owned()));
    Ok(Dialog { title, back: HOME.to_owned(), state: String::new(), body, submit, is_dangerous: false })
}

/// Returns the release's object name. A form that is sent twice with the same values creates one release.
async fn create(
    visit: &Visit,
    used: &CalendarRef,
    calendar: &Arc<ReleaseCalendar>,
    form: &Fields,
) -> Result<String, Error> {
    let hub = visit.access.client_in(&used.namespace)?;
    let filled = typed_params(form)
        .map(|(name, value)| (name.to_owned(), value.trim().to_owned()))
        .filter(|it| !it.1.is_empty());
    let all_fields =
        Vec::from_iter(form.iter().flat_map(|(name, value)| [name.as_str(), value]).chain([visit.access.user()]));
    let new = NewRelease {
        name: form.optional("name").ok_or("say what is released")?,
        params: filled.chain(other_params(form)?).collect(),
        authors: form.get("authors").split(',').map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()).collect(),
        note: form.optional("note"),
        id: Some(Digest::of(&all_fields)),
    };
    params::check_count(new.params.len())?;
    let release = new.manifest(&hub, calendar, visit.access.user().to_owned());
    let (planned, calendar, templates) = (release.clone(), calendar.clone(), TemplateTexts::read(&hub, calendar).await);
    // This runs the hub's planner through every stage, which takes too long for a thread that serves pages.
    if let Some(wait) =
        tokio::task::spawn_blocking(move || why_it_cannot_run(&planned, &calendar, templates.as_ref())).await?
    {
        return Err(format!("the release would not run, so it was not created: {}", wait.message).into());
    }
    match hub.client.collection_of(&release).create::<ReleaseEvent>(&release).await {
        Err(error) if !error.is_conflict() => Err(failed_to("create the release")(error)),
        _ => Ok(release.name_any()),
    }
}
