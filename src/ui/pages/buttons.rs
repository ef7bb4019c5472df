//! The actions that a release's page offers, and why the person may not take one.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use kube::ResourceExt;
use maud::{Markup, html};

use crate::api::{Phase, ReleaseCalendar, ReleaseEvent, StageState, Verb};
use crate::release::CalendarRef;
use crate::release::overview::{approval_offers, can_be_retried, can_be_rolled_back, why_may_not_approve};
use crate::release::versions::release_name;
use crate::ui::access::Access;
use crate::ui::links::{go_back_url, release_url, with_query};
use crate::ui::problem::Problem;

pub struct Button {
    verb: Verb,
    caption: String,
    address: String,
    /// Why the person may not press it.
    obstacle: Option<String>,
}

pub fn caption(verb: Verb) -> String {
    match verb {
        Verb::Rollback => "Roll back".to_owned(),
        Verb::GoBack => "Go back to this version".to_owned(),
        other => other.to_string(),
    }
}

pub fn action_url(release: &ReleaseEvent, verb: Verb, stage: Option<&str>) -> String {
    let path = format!("{}/{}", release_url(release), verb.to_string().to_lowercase());
    with_query(&path, [("stage", stage.unwrap_or_default())])
}

pub async fn buttons_for(
    access: &Access,
    release: &ReleaseEvent,
    calendar: Option<&ReleaseCalendar>,
) -> Result<Vec<Button>, Problem> {
    let (namespace, name) = (release.namespace().unwrap_or_default(), release.name_any());
    let mut buttons = possible_actions(release, calendar, access.user());
    let barred =
        try_join_all(Vec::from_iter(buttons.iter().map(|it| access.lacks_for(it.verb, &namespace, &name)))).await?;
    for (button, barred) in buttons.iter_mut().zip(barred) {
        // By role, several buttons share one short reason. Each one's dialog names the verb.
        let needed =
            barred.map(|right| right.role().map_or_else(|| right.to_string(), |role| format!("the role {role}")));
        button.obstacle = needed.map(|needed| format!("you need {needed}")).or(button.obstacle.take());
    }
    Ok(buttons)
}

/// The actions that the hub may take in the release's state, the likeliest first.
fn possible_actions(release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>, user: &str) -> Vec<Button> {
    let button = |verb, stage| Button {
        verb,
        caption: caption(verb),
        address: action_url(release, verb, stage),
        obstacle: None,
    };
    let (offers, mut buttons) = (approval_offers(release), Vec::new());
    for offer in &offers {
        let which = if offers.len() > 1 { format!(" {}", offer.stage) } else { String::new() };
        let named = |verb| Button { caption: caption(verb) + &which, ..button(verb, Some(offer.stage)) };
        buttons.push(Button { obstacle: why_may_not_approve(release, calendar, offer, user), ..named(Verb::Approve) });
        buttons.push(named(Verb::Reject));
    }
    let (is_open, is_paused) = (!release.phase().is_finished(), release.spec.paused || release.is_held());
    let others = [
        (Verb::Resume, is_paused),
        (Verb::Retry, can_be_retried(release)),
        (Verb::Rollback, can_be_rolled_back(release)),
        (Verb::Skip, can_skip_a_stage(release)),
        (Verb::Expedite, is_open && !release.execution().is_expedited()),
        (Verb::Pause, is_open && !is_paused),
        (Verb::Amend, release.can_be_amended()),
        (Verb::Cancel, !release.is_settled()),
    ];
    buttons.extend(others.into_iter().filter(|(_, is_possible)| *is_possible).map(|(verb, _)| button(verb, None)));
    buttons.extend(environments_to_go_back_in(release).into_iter().map(|environment| Button {
        caption: format!("{} in {environment}", caption(Verb::GoBack)),
        address: go_back_url(&CalendarRef::of(release), &release_name(release), environment, &release.name_any()),
        ..button(Verb::GoBack, None)
    }));
    buttons
}

fn can_skip_a_stage(release: &ReleaseEvent) -> bool {
    let execution = release.execution();
    let is_in_the_way = |name: &str, state| match state {
        StageState::Failed | StageState::Cancelled => true,
        StageState::Waiting => approval_offers(release).iter().all(|offer| !offer.is_for(name)),
        StageState::Running => execution.is_verifying(name) || execution.started_rollout(name).is_some(),
        _ => false,
    };
    let may_go_on = matches!(release.phase(), Phase::Pending | Phase::Running) || can_be_retried(release);
    may_go_on && release.stages().iter().any(|it| !it.finally && is_in_the_way(&it.name, it.state))
}

/// The environments that the release has deployed to, and that a newer release has entered since.
pub fn environments_to_go_back_in(release: &ReleaseEvent) -> Vec<&str> {
    let execution = release.execution();
    let runs = execution.pipeline_runs.iter().filter(|it| it.is_imported() || it.counts_as_done() && it.may_have_run());
    let mut names = Vec::<&str>::new();
    for name in runs.filter_map(|record| record.environment.as_deref()) {
        let is_replaced = release.is_imported() || execution.overtaker_in(name).or(release.overtaken_by()).is_some();
        if is_replaced && !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

pub fn button_bar(buttons: &[Button]) -> Markup {
    let mut obstacles = BTreeMap::<&str, Vec<&str>>::new();
    for button in buttons {
        button.obstacle.iter().for_each(|why| obstacles.entry(why).or_default().push(&button.caption));
    }
    html! {
        div #buttons.buttons { @for button in buttons {
            @if let Some(why) = &button.obstacle {
                a.button.barred href=(button.address) aria-disabled="true" title=(why) { (button.caption) }
            } @else {
                @let is_primary = matches!(button.verb, Verb::Approve | Verb::Retry | Verb::Resume);
                a.button.primary[is_primary] href=(button.address) { (button.caption) }
            }
        } }
        ul #obstacles.faint { @for (why, captions) in obstacles { li { strong { (captions.join(", ")) } ": " (why) "." } } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::overview::examples::release;

    #[test]
    fn a_page_offers_what_the_hub_could_do_in_the_releases_state() {
        let cases = [
            ("a=Running b", "Expedite, Pause, Amend, Cancel"),
            ("a=Completed b=Waiting/Approval/1", "Approve, Reject, Expedite, Pause, Amend, Cancel"),
            (
                "a=Waiting/Approval/1 b=Waiting/Approval/2",
                "Approve a, Reject a, Approve b, Reject b, Expedite, Pause, Amend, Cancel",
            ),
            ("a=Completed b=Waiting/Soaking", "Skip, Expedite, Pause, Amend, Cancel"),
            ("Failed: a=Completed b=Failed", "Retry, Roll back, Skip, Amend"),
            ("Completed: a=Completed", "Roll back"),
            ("Superseded: a", ""),
        ];
        for (text, expected) in cases {
            let mut release = release(text);
            release.status.iter_mut().flat_map(|it| &mut it.stages).for_each(|stage| stage.has_rollback = true);
            let captions = Vec::from_iter(possible_actions(&release, None, "ann").into_iter().map(|it| it.caption));
            assert_eq!(captions.join(", "), expected, "{text}");
        }
    }
}
