//! The dialog for halting the fleet, and for ending the halt.

use axum::body::Bytes;
use axum::response::Response;
use jiff::SignedDuration;
use kube::ResourceExt;
use maud::html;

use super::frame::{CHANGED, Dialog, Presence, checkbox, outcome, reason_field, reason_of};
use crate::api::{ReleaseFreeze, Via};
use crate::operations::error::{Error, refused};
use crate::operations::halt::{FREEZE_NAME, Halt, confirm_halt, end_halt};
use crate::ui::access::Right;
use crate::ui::fields::Fields;
use crate::ui::links::HOME;
use crate::ui::problem::Problem;
use crate::ui::times::in_viewers_zone;
use crate::ui::visit::{View, Visit};

/// Long enough for a standby to take over from a leader that has crashed.
const ACKNOWLEDGEMENT_TIMEOUT: SignedDuration = SignedDuration::from_secs(20);

pub async fn show(visit: Visit) -> Result<Response, Problem> {
    let view = open(&visit).await?;
    Ok(dialog(&visit, &view, &Fields::default()).respond(&view, None))
}

pub async fn submit(visit: Visit, body: Bytes) -> Result<Response, Problem> {
    let (view, form) = (open(&visit).await?, Fields::parse(&body));
    let done = if is_for_ending(&visit) { end(&visit, &view, &form).await } else { halt(&visit, &view, &form).await };
    let view = visit.view_of_freezes().await.unwrap_or(view);
    Ok(match done {
        Ok((title, class, messages)) => outcome(&view, title, (class, &messages), HOME),
        Err(error) => dialog(&visit, &view, &form).respond(&view, Some(&error)),
    })
}

async fn open(visit: &Visit) -> Result<View, Problem> {
    let verb = if is_for_ending(visit) { "delete" } else { "create" };
    visit.access.require(&Right::to::<ReleaseFreeze>(verb, "").named(FREEZE_NAME)).await?;
    visit.view_of_freezes().await
}

/// Ending has an address of its own, so that a second person who halts at the same moment cannot end it by mistake.
fn is_for_ending(visit: &Visit) -> bool {
    visit.query.is_set("end")
}

fn current_halt(view: &View) -> Option<&ReleaseFreeze> {
    view.visible.freezes.iter().find(|freeze| freeze.name_any() == FREEZE_NAME).map(|freeze| &**freeze)
}

fn state_of_halt(view: &View) -> String {
    current_halt(view)
        .map(|it| format!("{}-{}", it.uid().unwrap_or_default(), it.metadata.generation.unwrap_or(0)))
        .unwrap_or_default()
}

fn dialog(visit: &Visit, view: &View, form: &Fields) -> Dialog {
    let (title, state, body, submit) = if is_for_ending(visit) {
        let body = html! {
            @if current_halt(view).is_some() { p { "Every release that the halt holds goes on at once, unless another gate is closed." } }
            @else { p { "The fleet is not halted." } }
        };
        ("End the halt", state_of_halt(view), body, current_halt(view).map(|_| "End the halt"))
    } else {
        let body = html! {
            @if current_halt(view).is_some() {
                p { "The fleet is halted already. You can change the reason, make the halt hard, or " a #end href="halt?end=yes" { "end the halt" } "." }
            }
            p { "No stage starts anywhere until someone ends the halt. Runs under way finish. Rollbacks, going back and cancels still work." }
            (checkbox(form, "hard", "yes", html! { "Stop expedited releases too" }))
            (reason_field(form, Presence::Optional))
        };
        ("Halt the fleet", String::new(), body, Some("Halt the fleet"))
    };
    Dialog {
        title: title.to_owned(),
        back: HOME.to_owned(),
        state,
        body,
        submit: submit.map(str::to_owned),
        is_dangerous: true,
    }
}

/// The outcome's title, its colour, and its sentences.
type Done = (&'static str, &'static str, Vec<String>);

async fn halt(visit: &Visit, view: &View, form: &Fields) -> Result<Done, Error> {
    let hub = visit.access.client_in("")?;
    let halt = Halt {
        by: Some(Via::after_user(hub.via(), &view.user)),
        reason: reason_of(form, Presence::Optional)?,
        hard: form.is_set("hard"),
    };
    let stored = halt.store(&hub.client).await?;
    Ok(match confirm_halt(&hub.client, &stored, ACKNOWLEDGEMENT_TIMEOUT).await {
        Ok(message) => ("Halted", "good", vec![message]),
        Err(error) => ("Not confirmed", "bad", vec![error.to_string()]),
    })
}

async fn end(visit: &Visit, view: &View, form: &Fields) -> Result<Done, Error> {
    if state_of_halt(view) != form.get("shown") {
        return Err(refused(CHANGED.to_owned()));
    }
    let sentences = end_halt(&visit.access.client_in("")?.client).await?;
    Ok(("End the halt", "good", sentences.iter().map(|it| in_viewers_zone(it, None, &view.now)).collect()))
}
