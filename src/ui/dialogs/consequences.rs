//! What pressing a button would do to a release, and which changes to the release make that out of date.

use std::collections::BTreeSet;

use kube::ResourceExt;
use maud::{Markup, html};

use super::approve::offer_at;
use super::frame::{checkbox, fact_list};
use crate::api::names::Digest;
use crate::api::{ReleaseEvent, Verb};
use crate::operations::error::Error;
use crate::release::overview::{self, VisibleDefinition, calendar_change, describe_calendar_change, skippable_stages};
use crate::ui::components::{capitalized, release_summary};
use crate::ui::fields::Fields;
use crate::ui::visit::View;

/// A digest of what a person who takes the action relies on. For a stop that is only which release it is, since a stop
/// must work however fast the release moves.
pub fn shown_state(release: &ReleaseEvent, verb: Verb, stage: Option<&str>) -> String {
    let execution = release.execution();
    let definition = format!("{:?}", (&execution.revision, release.amendment_count(), release.params()));
    let ended = execution.pipeline_runs.iter().filter(|record| record.status.has_ended() && !record.finally).count();
    let relied_on = match verb {
        // The digest covers the definition. The first approval seals the release, and must not disturb the second.
        Verb::Approve | Verb::Reject => {
            offer_at(release, stage).map(|offer| offer.digest.to_owned()).unwrap_or_default()
        }
        Verb::Skip => format!("{definition} {:?}", skippable_stages(release, &[])),
        Verb::Retry | Verb::Rollback => format!("{definition} {} {} {ended}", release.phase(), execution.round),
        Verb::Amend => format!("{:?} {:?}", release.params(), calendar_change(release).map(|it| &it.revision)),
        Verb::Expedite | Verb::Resume => format!("{:?}", (release.amendment_count(), release.params())),
        _ => String::new(),
    };
    Digest::of(&[&release.uid().unwrap_or_default(), &relied_on])
}

pub fn consequences(
    release: &ReleaseEvent,
    (verb, stage): (Verb, Option<&str>),
    view: &View,
    form: &Fields,
) -> Result<Markup, Error> {
    let effects = match verb {
        Verb::Reject => {
            let offer = offer_at(release, stage)?;
            html! { p {
                "Stage " strong { (offer.stage) } " does not run, and the release is cancelled. If it is inside an "
                "environment already, what it has done there is rolled back."
            } }
        }
        Verb::Cancel => html! {
            p { "Its runs under way are cancelled, and no further stage starts. Finally tasks and stages still run. Nothing is rolled back." }
            (checkbox(form, "force", "yes", html! { "Force: skip what is to run finally, and give up on a run that does not end within a minute" }))
        },
        Verb::Retry => html! {
            p { "The stages that failed, were cancelled or were rolled back run again, and the release goes on from there." }
            @if let Some((change, _)) = describe_calendar_change(release) {
                p.banner.attention { (capitalized(&change)) ". To use the calendar as it is now, amend the release first." }
            }
            (worker_choices(release, &overview::current_stages(release), form))
        },
        Verb::Skip => skip(release, form),
        Verb::Rollback => roll_back(release, view, form),
        Verb::Expedite => html! { p {
            "It becomes a hotfix: it ignores closed calendars and windows and all but hard freezes, and goes ahead of older "
            "releases. It still needs its approvals. This cannot be undone."
        } },
        Verb::Pause => {
            html! { p { "No further stage or automatic rollback starts until someone resumes it. A run under way finishes." } }
        }
        _ => html! { p { "It goes on as soon as its other gates are open." } },
    };
    Ok(html! { (fact_list(&[("Now", Some(release_summary(release, &view.now).into()))])) (effects) })
}

fn skip(release: &ReleaseEvent, form: &Fields) -> Markup {
    let stages = skippable_stages(release, &[]);
    html! {
        @if let [only] = stages.as_slice() {
            p { "Stage " strong { (only) } " counts as done without running, and the release goes on with the next." }
        } @else {
            p { "The stage that you choose counts as done without running, and the release goes on with the next." }
            @for stage in &stages {
                label.choice { input type="radio" name="stage" value=(stage) required checked[form.get("stage") == *stage]; span { (stage) } }
            }
        }
        (worker_choices(release, &stages, form))
    }
}

fn roll_back(release: &ReleaseEvent, view: &View, form: &Fields) -> Markup {
    let calendar = view.visible.calendar_of(release);
    let (stages, history) = (overview::stages(release, calendar), view.visible.deployment_history(release));
    let environments = overview::environments(release, VisibleDefinition::of(release, calendar), &stages, &history);
    let undone = overview::runs_to_undo(release);
    let undone_stages = BTreeSet::from_iter(undone.iter().map(|(stage, _)| *stage));
    html! {
        p { "These stages are undone, the last first. Each one's rollback gets what was deployed before this release." }
        ul.plain { @for (stage, worker) in &undone { li { strong { (stage) } " on " (worker) } } }
        @for environment in &environments { @if let Some(rollback) = &environment.rollback {
            p.faint { "A rollback in " (environment.name) " is " (rollback) "." }
        } }
        @if undone_stages.len() > 1 {
            label.field {
                span { "Undo" }
                select name="stage" {
                    option value="" { "All of these" }
                    @for stage in undone_stages { option value=(stage) selected[form.get("stage") == stage] { "Only " (stage) } }
                }
            }
        }
        (choices_among(undone.iter().map(|(_, worker)| *worker).collect(), form))
    }
}

/// A choice among the workers of those `stages` that have several.
fn worker_choices(release: &ReleaseEvent, stages: &[&str], form: &Fields) -> Markup {
    let placements =
        stages.iter().filter_map(|stage| release.execution().placement(stage)).filter(|it| it.clusters.len() > 1);
    choices_among(placements.flat_map(|it| &it.clusters).map(|it| it.cluster.as_str()).collect(), form)
}

fn choices_among(workers: BTreeSet<&str>, form: &Fields) -> Markup {
    html! {
        @if workers.len() > 1 {
            fieldset {
                legend { "Only on these workers" span.faint { " (optional)" } }
                @for worker in workers { (checkbox(form, "cluster", worker, html! { (worker) })) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::overview::examples::release;

    #[test]
    fn a_dialog_is_out_of_date_only_if_what_it_relies_on_has_changed() {
        let waiting = "a=Running b=Waiting/Approval/1";
        let cases = [
            (Verb::Approve, waiting, "a=Completed b=Waiting/WindowClosed/1", false),
            (Verb::Approve, waiting, "a=Running b=Waiting/Approval/2", true),
            (Verb::Reject, waiting, "a=Running b=Running", true),
            (Verb::Skip, "a=Waiting/Soaking b", "a=Completed b=Waiting/Soaking", true),
            (Verb::Retry, "Failed: a=Failed b", "Failed: a=Completed b=Failed", true),
            (Verb::Retry, "Failed: a=Failed !z=Running", "Failed: a=Failed !z=Completed", false),
            (Verb::Cancel, "a=Running b", "a=Completed b=Running", false),
            (Verb::Pause, "a=Running b", "a=Completed b=Running", false),
        ];
        for (verb, before, after, is_stale) in cases {
            let [shown, current] = [before, after].map(|text| shown_state(&release(text), verb, Some("b")));
            assert_eq!(shown != current, is_stale, "{verb}: {before} to {after}");
        }
        let mut namesake = release(waiting);
        namesake.metadata.uid = Some("another".into());
        assert_ne!(shown_state(&namesake, Verb::Cancel, None), shown_state(&release(waiting), Verb::Cancel, None));
    }
}
