//! The dialog for letting releases into an environment again.

use axum::body::Bytes;
use axum::extract::Path;
use axum::response::Response;
use maud::html;

use super::frame::{CHANGED, Dialog, HUB_TIMEOUT, Presence, outcome, reason_field, reason_of};
use crate::api::names::Digest;
use crate::api::{ActionPhase, Pin, ReleaseActionSpec, Verb};
use crate::operations::error::{Error, refused};
use crate::operations::submit::{create_action, wait_for_decision};
use crate::operations::unpin::NextEntry;
use crate::release::versions::{KnownName, Place};
use crate::ui::fields::Fields;
use crate::ui::links::service_url;
use crate::ui::pages::service::view_of_name;
use crate::ui::problem::Problem;
use crate::ui::times::relative_time;
use crate::ui::visit::{View, Visit};

struct Unpin<'a> {
    known: &'a KnownName,
    pin: &'a Pin,
    /// Which release enters next, in words.
    next: String,
}

pub async fn show(visit: Visit, Path(namespace): Path<String>) -> Result<Response, Problem> {
    let (view, known) = view_of_name(&visit, &namespace).await?;
    Ok(match Unpin::find(&visit, &known).await? {
        Some(unpin) => unpin.dialog(&view, &Fields::default()).respond(&view, None),
        None => not_pinned(&view, &known),
    })
}

pub async fn submit(visit: Visit, Path(namespace): Path<String>, body: Bytes) -> Result<Response, Problem> {
    let ((view, known), form) = (view_of_name(&visit, &namespace).await?, Fields::parse(&body));
    let Some(unpin) = Unpin::find(&visit, &known).await? else { return Ok(not_pinned(&view, &known)) };
    Ok(unpin
        .act(&visit, &view, &form)
        .await
        .unwrap_or_else(|error| unpin.dialog(&view, &form).respond(&view, Some(&error))))
}

fn not_pinned(view: &View, known: &KnownName) -> Response {
    outcome(view, "Unpin", ("idle", &["the environment is not pinned".to_owned()]), &history_url(known))
}

fn history_url(known: &KnownName) -> String {
    service_url("history", &known.history.calendar, &known.history.name)
}

impl<'a> Unpin<'a> {
    async fn find(visit: &Visit, known: &'a KnownName) -> Result<Option<Self>, Problem> {
        let place = known.status.environments().find(|place| place.name == visit.query.get("environment"));
        let Some(place @ Place { pin: Some(pin), .. }) = place else { return Ok(None) };
        visit.access.require_for(Verb::Unpin, &known.status.namespace, &pin.release).await?;
        Ok(Some(Self { known, pin, next: NextEntry::of(known, place).text }))
    }

    fn state(&self) -> String {
        Digest::of(&[&self.pin.key, &self.next])
    }

    fn title(&self) -> String {
        format!("Unpin {} in {}", self.known.status.name, self.pin.environment)
    }

    fn dialog(&self, view: &View, form: &Fields) -> Dialog {
        let body = html! {
            p { (self.pin.summary()) ", " (relative_time(self.pin.time.0, &view.now)) "." }
            p { (self.next) }
            (reason_field(form, Presence::Required))
        };
        let submit = Some("Unpin".to_owned());
        Dialog {
            title: self.title(),
            back: history_url(self.known),
            state: self.state(),
            body,
            submit,
            is_dangerous: false,
        }
    }

    async fn act(&self, visit: &Visit, view: &View, form: &Fields) -> Result<Response, Error> {
        let spec = ReleaseActionSpec {
            reason: reason_of(form, Presence::Required)?,
            ..ReleaseActionSpec::on_name(&self.pin.release, Verb::Unpin, "")
        };
        if self.state() != form.get("shown") {
            return Err(refused(CHANGED.to_owned()));
        }
        let hub = visit.access.client_in(&self.known.status.namespace)?;
        let action = create_action(&hub, spec, &self.known.status.name).await?;
        let (class, message) = match wait_for_decision(&hub, &action, HUB_TIMEOUT).await.map(|it| it.status.clone()) {
            Ok(Some(status)) if status.phase == ActionPhase::Refused => {
                return Err(refused(format!("the hub refuses to unpin: {}", status.message)));
            }
            Ok(_) => ("good", format!("environment {} is no longer pinned", self.pin.environment)),
            Err(error) => ("attention", error.to_string()),
        };
        Ok(outcome(view, &self.title(), (class, &[message]), &history_url(self.known)))
    }
}
