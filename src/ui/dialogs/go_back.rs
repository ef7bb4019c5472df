//! The dialog for going back to an earlier version in one environment.

use axum::body::Bytes;
use axum::extract::Path;
use axum::response::Response;
use maud::html;

use super::frame::{CHANGED, Dialog, HUB_TIMEOUT, Presence, outcome, reason_field, reason_of, summary_markup};
use crate::api::names::{Digest, release_path};
use crate::api::{ReleaseActionSpec, Verb};
use crate::operations::error::{Error, refused};
use crate::operations::go_back::{go_back_action, going_back_summary};
use crate::operations::submit::{create_action, wait_for_decision};
use crate::release::versions::{KnownName, Place, Target, target_by_name, version_label};
use crate::runtime::object::Key;
use crate::ui::fields::Fields;
use crate::ui::links::{service_url, with_query};
use crate::ui::pages::service::view_of_name;
use crate::ui::problem::Problem;
use crate::ui::visit::{View, Visit};

struct GoBack<'a> {
    known: &'a KnownName,
    place: &'a Place,
    target: Target,
}

pub async fn show(visit: Visit, Path(namespace): Path<String>) -> Result<Response, Problem> {
    let (view, known) = view_of_name(&visit, &namespace).await?;
    Ok(GoBack::find(&visit, &known).await?.respond(&view, &Fields::default(), None))
}

pub async fn submit(visit: Visit, Path(namespace): Path<String>, body: Bytes) -> Result<Response, Problem> {
    let (view, known) = view_of_name(&visit, &namespace).await?;
    let (go_back, form) = (GoBack::find(&visit, &known).await?, Fields::parse(&body));
    Ok(go_back.act(&visit, &view, &form).await.unwrap_or_else(|error| go_back.respond(&view, &form, Some(error))))
}

impl<'a> GoBack<'a> {
    async fn find(visit: &Visit, known: &'a KnownName) -> Result<Self, Problem> {
        let (environment, to) = (visit.query.get("environment"), visit.query.get("to"));
        let place = known.status.environments().find(|place| place.name == environment);
        let found = place.zip(target_by_name(&known.history, environment, to));
        let (place, target) =
            found.ok_or_else(|| Problem::not_found("The name has no such environment or release."))?;
        visit.access.require_for(Verb::GoBack, &known.status.namespace, to).await?;
        Ok(Self { known, place, target })
    }

    /// What is there, what is on its way in, and what it is replaced with.
    fn state(&self) -> String {
        let Self { place, target, .. } = self;
        let there = Vec::from_iter(place.counted().map(|it| (&it.worker, &it.key, it.certain)));
        let inside =
            Vec::from_iter(place.incoming.iter().filter(|it| it.entered || it.goes_back).map(|it| &it.release));
        Digest::of(&[&format!(
            "{:?}",
            (there, inside, place.pin.as_ref().map(|pin| &pin.key), &target.key, &target.version)
        )])
    }

    fn title(&self) -> String {
        let Self { known, place, target } = self;
        format!("Go back to {} {} in {}", known.status.name, version_label(&target.version, &target.name), place.name)
    }

    fn history_url(&self) -> String {
        service_url("history", &self.known.history.calendar, &self.known.history.name)
    }

    fn respond(&self, view: &View, form: &Fields, failure: Option<Error>) -> Response {
        let Self { known, place, target } = self;
        let obstacle = target.obstacle(&place.name).map(refused);
        let dialog = Dialog {
            title: self.title(),
            back: self.history_url(),
            state: self.state(),
            body: html! {
                @if place.version.is_some() && place.version == target.version {
                    p.banner.attention { "Environment " (place.name) " has this version already." }
                }
                (summary_markup(&going_back_summary(known, place, target, None)))
                (reason_field(form, Presence::Required))
            },
            submit: obstacle
                .is_none()
                .then(|| format!("Deploy {} again", version_label(&target.version, &target.name))),
            is_dangerous: true,
        };
        dialog.respond(view, obstacle.or(failure).as_ref())
    }

    async fn act(&self, visit: &Visit, view: &View, form: &Fields) -> Result<Response, Error> {
        let (reason, namespace) = (reason_of(form, Presence::Required)?, &self.known.status.namespace);
        if self.state() != form.get("shown") {
            return Err(refused(CHANGED.to_owned()));
        }
        let hub = visit.access.client_in(namespace)?;
        let spec = ReleaseActionSpec { reason, ..go_back_action(self.known, self.place, &self.target) };
        let action = create_action(&hub, spec, &self.known.status.name).await?;
        let status = match wait_for_decision(&hub, &action, HUB_TIMEOUT).await {
            Ok(decided) => decided.status.clone().ok_or("the hub has not answered")?,
            Err(error) => {
                return Ok(outcome(view, &self.title(), ("attention", &[error.to_string()]), &self.history_url()));
            }
        };
        let release =
            status.release.ok_or_else(|| refused(format!("the hub refuses to go back: {}", status.message)))?;
        visit.until_cached(&Key::new(namespace, &release)).await;
        Ok(visit.redirect(&with_query(&release_path(namespace, &release), [("action", &*action)])))
    }
}
