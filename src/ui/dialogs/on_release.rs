//! The dialog of an action on one release.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::Path;
use axum::response::Response;
use kube::ResourceExt;
use maud::html;

use super::consequences::{consequences, shown_state};
use super::frame::{CHANGED, Dialog, HUB_TIMEOUT, Presence, outcome, reason_field, reason_of};
use super::{amend, approve};
use crate::api::{ReleaseActionSpec, ReleaseEvent, Verb};
use crate::operations::client::NamespacedClient;
use crate::operations::error::{Error, refused};
use crate::operations::pause::{PauseChange, pause_or_resume};
use crate::operations::submit::{create_action, wait_for_decision};
use crate::release::overview::skippable_stages;
use crate::runtime::object::Key;
use crate::ui::components::release_title;
use crate::ui::fields::Fields;
use crate::ui::links::{release_url, with_query};
use crate::ui::pages::caption;
use crate::ui::pages::release::NO_SUCH_RELEASE;
use crate::ui::problem::Problem;
use crate::ui::visit::{View, Visit};

const VERBS: [Verb; 10] = {
    use Verb::*;
    [Approve, Reject, Cancel, Retry, Skip, Rollback, Expedite, Pause, Resume, Amend]
};

type Address = Path<(String, String, String)>;

struct Request {
    visit: Visit,
    view: View,
    hub: NamespacedClient,
    verb: Verb,
    /// As the caches have it.
    release: Arc<ReleaseEvent>,
}

pub async fn show(visit: Visit, address: Address) -> Result<Response, Problem> {
    let request = Request::open(visit, address).await?;
    if request.visit.is_refresh() {
        return Ok(Dialog::state_only(request.state_of(&request.release), &request.view));
    }
    Ok(request.respond(&Fields::default(), None).await)
}

pub async fn submit(visit: Visit, address: Address, body: Bytes) -> Result<Response, Problem> {
    let (request, form) = (Request::open(visit, address).await?, Fields::parse(&body));
    Ok(match request.act(&form).await {
        Ok(response) => response,
        Err(error) => request.respond(&form, Some(error)).await,
    })
}

impl Request {
    async fn open(visit: Visit, Path((namespace, name, action)): Address) -> Result<Self, Problem> {
        let key = Key::new(&namespace, &name);
        let view = visit.view_of_release(&key).await?;
        let release = view.visible.release(&key).cloned().ok_or_else(|| Problem::not_found(NO_SUCH_RELEASE))?;
        let verb = VERBS.into_iter().find(|verb| verb.to_string().to_lowercase() == action);
        let verb = verb.ok_or_else(|| Problem::not_found("There is no such action."))?;
        let allowed = visit.access.require_for(verb, &namespace, &name).await;
        allowed.map_err(|problem| problem.with_link("Back", release_url(&release)))?;
        Ok(Self { hub: visit.access.client_in(&namespace)?, visit, view, verb, release })
    }

    fn stage(&self) -> Option<&str> {
        Some(self.visit.query.get("stage")).filter(|stage| !stage.is_empty())
    }

    fn state_of(&self, release: &ReleaseEvent) -> String {
        shown_state(release, self.verb, self.stage())
    }

    async fn respond(&self, form: &Fields, failure: Option<Error>) -> Response {
        let (dialog, failure) = match self.dialog(form).await {
            Ok(dialog) => (dialog, failure),
            Err(error) => (Dialog { submit: None, ..self.empty_dialog(&self.release) }, Some(error)),
        };
        dialog.respond(&self.view, failure.as_ref())
    }

    fn empty_dialog(&self, release: &ReleaseEvent) -> Dialog {
        Dialog {
            title: format!("{} {}", caption(self.verb), release_title(release)),
            back: release_url(release),
            state: self.state_of(release),
            body: html! {},
            submit: Some(if self.verb == Verb::Cancel { "Cancel the release".to_owned() } else { caption(self.verb) }),
            is_dangerous: matches!(self.verb, Verb::Reject | Verb::Cancel | Verb::Rollback | Verb::Skip),
        }
    }

    /// From a live read, since the person decides on it.
    async fn dialog(&self, form: &Fields) -> Result<Dialog, Error> {
        let (name, visible) = (self.release.name_any(), &self.view.visible);
        if self.verb == Verb::Approve {
            let (release, body) = approve::review(&self.hub, &self.view, &name, self.stage()).await?;
            return Ok(Dialog {
                body: html! { (body) (reason_field(form, Presence::Optional)) },
                ..self.empty_dialog(&release)
            });
        }
        let release = self.hub.release(&name).await?;
        let dialog = self.empty_dialog(&release);
        Ok(match self.verb {
            Verb::Amend => amend::edit(dialog, &release, visible.calendar_of(&release), form),
            verb => {
                let effects = consequences(&release, (verb, self.stage()), &self.view, form)?;
                Dialog { body: html! { (effects) (reason_field(form, self.reason_presence())) }, ..dialog }
            }
        })
    }

    fn reason_presence(&self) -> Presence {
        if matches!(self.verb, Verb::Approve | Verb::Resume) { Presence::Optional } else { Presence::Required }
    }

    async fn act(&self, form: &Fields) -> Result<Response, Error> {
        let (hub, reason) = (&self.hub, reason_of(form, self.reason_presence())?);
        let release = hub.release(&self.release.name_any()).await?;
        if self.state_of(&release) != form.get("shown") {
            return Err(refused(CHANGED.to_owned()));
        }
        let spec = match self.verb {
            Verb::Pause | Verb::Resume => {
                return Ok(self.after_pause(pause_or_resume(hub, &release, (self.verb, reason), HUB_TIMEOUT).await?));
            }
            Verb::Amend => match amend::next_step(hub, &release, self.empty_dialog(&release), form).await? {
                amend::Next::Send(spec) => *spec,
                amend::Next::Review(review) => return Ok(review.respond(&self.view, None)),
            },
            _ => self.spec(&release, form)?,
        };
        let action = create_action(hub, ReleaseActionSpec { reason, ..spec }, &release.name_any()).await?;
        // The action is stored whatever comes of this, and the release's page says where it stands.
        let _ = wait_for_decision(hub, &action, HUB_TIMEOUT).await;
        Ok(self.show_answer(&action))
    }

    /// An action names its stage or its digest, so that one which arrives a moment late does not hit the next.
    fn spec(&self, release: &ReleaseEvent, form: &Fields) -> Result<ReleaseActionSpec, Error> {
        let spec = ReleaseActionSpec::on(release, self.verb, "");
        let offer = || approve::offer_at(release, self.stage());
        Ok(match self.verb {
            Verb::Approve => ReleaseActionSpec { digest: Some(offer()?.digest.to_owned()), ..spec },
            Verb::Reject => ReleaseActionSpec { stage: Some(offer()?.stage.to_owned()), ..spec },
            Verb::Cancel => ReleaseActionSpec { force: form.is_set("force"), ..spec },
            Verb::Skip => {
                let stage = form.optional("stage").or(skippable_stages(release, &[]).first().map(ToString::to_string));
                ReleaseActionSpec { stage, clusters: form.all("cluster"), ..spec }
            }
            Verb::Retry | Verb::Rollback => {
                ReleaseActionSpec { stage: form.optional("stage"), clusters: form.all("cluster"), ..spec }
            }
            _ => spec,
        })
    }

    fn after_pause(&self, PauseChange { acknowledgement, record }: PauseChange) -> Response {
        match record {
            Ok(action) => self.show_answer(&action),
            Err(error) => {
                let unrecorded = format!("the release is changed, but your name is not on record: {error}");
                let messages =
                    Vec::from_iter(acknowledgement.err().map(|it| it.to_string()).into_iter().chain([unrecorded]));
                outcome(&self.view, &caption(self.verb), ("attention", &messages), &release_url(&self.release))
            }
        }
    }

    fn show_answer(&self, action: &str) -> Response {
        self.visit.redirect(&with_query(&release_url(&self.release), [("action", action)]))
    }
}
