//! Amending a release, in two steps: the person edits its params, and then confirms the difference.

use kube::ResourceExt;
use maud::html;

use super::frame::{CHANGED, Dialog, HUB_TIMEOUT, Presence, checkbox, reason_field, sentence};
use super::param_fields::{other_params, other_params_field, param_field, typed_params, typed_value};
use crate::api::names::Digest;
use crate::api::{CalendarInput, ReleaseActionSpec, ReleaseCalendar, ReleaseEvent};
use crate::operations::amend::{AmendRequest, voided_approvals};
use crate::operations::client::NamespacedClient;
use crate::operations::error::{Error, refused};
use crate::release::overview::describe_calendar_change;
use crate::ui::components::differences;
use crate::ui::fields::{Fields, with_plain_line_ends};

/// The field with a digest of the difference that the person has seen.
const REVIEWED: &str = "reviewed";

pub fn edit(dialog: Dialog, release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>, form: &Fields) -> Dialog {
    let (own, inputs) = (release.params(), calendar.and_then(|calendar| calendar.spec.inputs.as_ref()));
    let declared = || inputs.into_iter().flatten();
    let body = html! {
        @for param in &own {
            @let undeclared = CalendarInput { name: param.name.clone(), ..CalendarInput::default() };
            @let input = declared().find(|input| input.name == param.name).unwrap_or(&undeclared);
            (param_field(input, typed_value(form, &param.name).unwrap_or(&param.value)))
        }
        @for input in declared().filter(|input| own.iter().all(|param| param.name != input.name)) {
            (param_field(input, typed_value(form, &input.name).unwrap_or_default()))
        }
        @if !own.is_empty() { p.faint { "Empty a field to remove its param." } }
        @if inputs.is_none() { (other_params_field("New params", form)) }
        @if describe_calendar_change(release).is_some() || release.benefits_from_empty_amend() {
            (checkbox(form, "latest", "yes", html! { "Use the calendar's stages, params and templates as they are now" }))
        }
        (reason_field(form, Presence::Required))
    };
    Dialog { body, submit: Some("Review the change".to_owned()), ..dialog }
}

pub enum Next {
    /// The person has yet to confirm the difference, which this dialog shows.
    Review(Dialog),
    /// They have confirmed exactly what this Amend changes.
    Send(Box<ReleaseActionSpec>),
}

pub async fn next_step(
    hub: &NamespacedClient,
    release: &ReleaseEvent,
    dialog: Dialog,
    form: &Fields,
) -> Result<Next, Error> {
    let request = request_of(release, form)?;
    let (release, draft) = request.draft(hub, &release.name_any(), HUB_TIMEOUT).await?;
    if request.set.is_empty() && request.unset.is_empty() && !request.latest_calendar {
        return Err("change a param first".into());
    } else if draft.is_pointless(&release) {
        return Err(request.why_nothing_changes(&release).into());
    }
    let digest = Digest::of(&[&serde_json::to_string(&(&draft.spec, &draft.changes))?]);
    if form.is_set(REVIEWED) {
        return if form.get(REVIEWED) == digest {
            Ok(Next::Send(Box::new(draft.spec)))
        } else {
            Err(refused(CHANGED.to_owned()))
        };
    }
    let body = html! {
        div #change { (differences(&draft.changes)) }
        @for typo in draft.likely_typos(&release) { p.banner.attention { (sentence(&typo)) } }
        p { (voided_approvals(&release)) " You become one of its authors." }
        @if release.phase().is_finished() { p { "It stays " (release.phase()) " until someone retries it." } }
        @for (name, value) in form.iter().filter(|(name, _)| name != "shown") { input type="hidden" name=(name) value=(value); }
        input type="hidden" name=(REVIEWED) value=(digest);
    };
    Ok(Next::Review(Dialog { body, ..dialog }))
}

/// A field that the person has left alone changes nothing, whatever a browser has done to its line ends.
fn request_of(release: &ReleaseEvent, form: &Fields) -> Result<AmendRequest, Error> {
    let (own, mut set, mut unset) = (release.params(), Vec::new(), Vec::new());
    for (name, typed) in typed_params(form) {
        match (own.iter().find(|param| param.name == name), typed.trim()) {
            (Some(param), _) if with_plain_line_ends(&param.value) == typed => {}
            (Some(_), "") => unset.push(name.to_owned()),
            (None, "") => {}
            (_, value) => set.push((name.to_owned(), if value.contains('\n') { typed } else { value }.to_owned())),
        }
    }
    set.extend(other_params(form)?);
    Ok(AmendRequest { set, unset, latest_calendar: form.is_set("latest") })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Param;
    use crate::release::overview::examples::release;

    #[test]
    fn only_the_fields_that_were_edited_are_amended() {
        let mut release = release("a");
        let params = [("same", " 1 "), ("lines", "a\r\nb\n"), ("blank", ""), ("edited", "1"), ("emptied", "1")];
        release.spec.params = params.map(|(name, value)| Param { name: name.into(), value: value.into() }).into();
        let form = "param.same=+1+&param.lines=a%0D%0Ab%0D%0A&param.blank=&param.edited=2+&param.emptied=&param.unused=&params=new%3D3";
        let request = request_of(&release, &Fields::parse(form.as_bytes())).unwrap();
        assert_eq!(request.set, [("edited".into(), "2".into()), ("new".into(), "3".into())]);
        assert_eq!(request.unset, ["emptied"]);
    }
}
