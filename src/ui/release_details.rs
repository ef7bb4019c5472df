//! The page of one release: its stages by worker, what it waits for, and its params, approvals and actions.

use jiff::Zoned;
use kube::ResourceExt;
use maud::{Markup, html};

use super::board::Board;
use super::components::{
    relative_time, release_class, sentence_case, stage_class_and_symbol, stage_graph, state_pill, tone_class,
    why_not_loaded,
};
use super::layout::Page;
use crate::api::{DEFAULT_VERSION_PARAM, Difference, ReleaseEvent, RunRecord, StageState, Verification};
use crate::release::Tone;
use crate::release::overview::{
    self, DeploymentHistory, EnvironmentView, StageView, VisibleDefinition, stages, summary,
};
use crate::runtime::object::Key;

pub fn page(board: &Board, key: &Key, now: &Zoned) -> Page {
    let body = match board.releases.get(key) {
        Some(release) => details(board, release, now),
        None => html! {
            h1 { (key.name) }
            p.card.empty {
                (why_not_loaded(board, "releaseevents", board.releases.is_synced()).unwrap_or(
                    "The hub has no such release. If it was archived, yardmaster release describe shows it."
                ))
            }
        },
    };
    Page { title: key.name.clone(), tab: "/", body }
}

fn details(board: &Board, release: &ReleaseEvent, now: &Zoned) -> Markup {
    let (spec, actions, namespace) =
        (&release.spec, &release.execution().actions, release.namespace().unwrap_or_default());
    let (calendar, authors) = (board.calendar_of(release), overview::other_authors(release).join(", "));
    let (own, inherited) =
        (release.params(), overview::inherited_params(release, VisibleDefinition::of(release, calendar)));
    let version_param = calendar.map_or(DEFAULT_VERSION_PARAM, |calendar| calendar.spec.version_param());
    html! {
        div.heading { h1 { (release.name_any()) } (state_pill(release)) }
        p.faint {
            (namespace) " / " (spec.calendar)
            @if let Some(version) = release.version_for(None, version_param) {
                " · version " strong #version { (version) }
            }
            @if let Some(group) = &spec.group { " · group " (group) }
            @if let Some(time) = release.created() { " · created " (relative_time(time, now)) }
        }
        p #origin.faint {
            @let facts = [
                ("Creator", overview::creator(release)),
                ("Authors", Some(&*authors).filter(|names| !names.is_empty())),
                ("Sealed as", release.execution().revision.as_deref()),
            ];
            @let known = facts.iter().filter_map(|(title, fact)| Some(format!("{title}: {}", (*fact)?)));
            (Vec::from_iter(known).join(" · "))
        }
        @for (label, fact) in overview::origin_facts(release) { p.faint { strong { (label) ": " } (fact) } }
        div #status class={"banner " (release_class(release))} {
            @if let Some(waiting) = release.waiting() { strong { (sentence_case(&waiting.reason)) ": " } }
            (summary(release))
            @if let Some(waiting) = release.waiting() {
                @if let Some(until) = &waiting.until { div { "This wait ends " (relative_time(until.0, now)) } }
                @if let Some(other) = &waiting.release {
                    div { a href={"/releases/" (Key::resolve(&namespace, other))} { "Open " (other) } }
                }
            }
            @if let Some(command) = overview::next_command(release) { div { code { (command) } } }
        }
        @let pending = release.notifications().iter().flat_map(|it| &it.pending);
        @for delivery in pending.filter(|it| it.error.is_some()).take(1) {
            p.banner.attention {
                "A notification to " (delivery.sink) " is unsent: " (delivery.error.as_deref().unwrap_or_default())
            }
        }
        @for loss in release.lost_notifications() {
            p.banner.attention { strong { "Lost: " } (loss.summary()) }
        }
        @if let Some((change, amend)) = overview::describe_calendar_change(release) {
            div #changed.banner.attention {
                strong { "Changed: " } (change)
                @if let Some(command) = amend { div { code { (command) } } }
            }
        }
        (stage_sections(board, release, now))
        div.columns {
            section {
                h2 { "Params" }
                div.card.padded {
                    @if own.is_empty() && inherited.is_empty() { span.faint { "It sets none." } }
                    dl #params {
                        @for param in own { dt { (param.name) } dd { (param.value) } }
                        @for param in inherited { dt { (param.name) " (calendar)" } dd { (param.value) } }
                    }
                }
                @if let Some(note) = &spec.note { h2 { "Note" } p #note.card.padded.verbatim { (note) } }
                (amendments(release, now))
            }
            section {
                (approvals(release))
                h2 { "Actions" }
                ol.card.padded.log {
                    @if actions.is_empty() { li.faint { "Nobody has acted on it." } }
                    @for action in actions { li {
                        (action.summary()) " " span.faint { (relative_time(action.time.0, now)) }
                        @if let Some(reason) = &action.reason { div.verbatim { (reason) } }
                        @if let Some(why) = &action.refused { div { span.pill.bad { "Refused" } " " (why) } }
                    } }
                }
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
                dl { @for change in &amendment.changes { (difference(change)) } }
            } } }
        }
    }
}

fn difference(change: &Difference) -> Markup {
    html! {
        dt { (change.field) }
        dd { @for (sign, line) in overview::changed_lines(change) {
            div class={"line " (if sign == '-' { "bad" } else { "good" })} { (sign) " " (line) }
        } }
    }
}

fn stage_sections(board: &Board, release: &ReleaseEvent, now: &Zoned) -> Markup {
    let calendar = board.calendar_of(release);
    let history = DeploymentHistory::default().with_releases(release, board.releases.objects());
    let stages = stages(release, calendar);
    let environments = overview::environments(release, VisibleDefinition::of(release, calendar), &stages, &history);
    let card = |stage: &StageView| stage_card(stage, release, now);
    let heading = |name: &str| {
        html! { @for view in environments.iter().filter(|it| it.name == name) { (environment_heading(view, now)) } }
    };
    let finally = Vec::from_iter(stages.iter().filter(|stage| stage.is_finally));
    html! {
        h2 { "Stages" }
        @if overview::is_plain_chain(&stages) {
            ol.pipeline { @for stage in &stages { (card(stage)) } }
        } @else {
            div #graph.large { (stage_graph(&overview::steps(&stages), &card, &heading)) }
        }
        @if !finally.is_empty() {
            h2 { "Finally" }
            ul #finally.pipeline { @for stage in finally { (card(stage)) } }
        }
    }
}

fn environment_heading(environment: &EnvironmentView, now: &Zoned) -> Markup {
    let tone = tone_class(Tone::of_standing(environment.standing));
    html! {
        div.heading { h3 { (environment.name) } span class={"pill " (tone)} { (environment.standing) } }
        p.faint {
            @if let Some(time) = environment.entered { span { "Entered " (relative_time(time, now)) } }
            @if let Some(detail) = environment.detail() { span { (detail) } }
            @if let Some(rollback) = &environment.rollback { span { "Rollback " (rollback) } }
        }
    }
}

fn stage_card(stage: &StageView, release: &ReleaseEvent, now: &Zoned) -> Markup {
    let (class, symbol) = stage_class_and_symbol(stage, release);
    // The banner has the release's own wait, which need not be repeated at a stage that runs.
    let wait = stage.waiting.filter(|wait| stage.state == StageState::Waiting || Some(*wait) != release.waiting());
    html! {
        li class={"card stage " (class)} {
            h3 {
                span.sign aria-hidden="true" { (symbol) } (stage.name)
                span.faint { (sentence_case(&stage.state.to_string())) }
            }
            @if stage.has_own_needs && !stage.needs.is_empty() { p.cluster.faint { "Needs " (stage.needs.join(", ")) } }
            @if let Some(name) = stage.environment.filter(|_| stage.is_finally) { p.cluster.faint { "In " (name) } }
            @for cluster in &stage.clusters {
                div.cluster {
                    h4 { (cluster) }
                    @for record in stage.records.iter().filter(|record| record.cluster == *cluster) {
                        (attempt(record, now))
                    }
                }
            }
            @for record in stage.records.iter().filter(|record| record.cluster.is_empty()) {
                div.cluster { (attempt(record, now)) }
            }
            @if let Some(round) = release.execution().verification(stage.name) { (checks(round)) }
            @else if stage.is_a_check { p.cluster.faint { "Checks by metrics" } }
            @if let Some(wait) = wait { p.cluster { (wait.message) } }
            @if let Some(placement) = release.execution().placement(stage.name) {
                p.cluster.faint { (placement.explanation) }
            }
        }
    }
}

fn checks(round: &Verification) -> Markup {
    html! {
        div.cluster {
            h4 { "Checks" }
            div.attempt {
                span.faint { (overview::round_progress(round)) }
                dl { @for check in &round.checks {
                    dt { (check.name) @if check.bad_samples > 0 { " " span.pill.bad { "Out of bounds" } } }
                    dd { (overview::check_values(check)) }
                } }
            }
        }
    }
}

fn attempt(record: &RunRecord, now: &Zoned) -> Markup {
    let tone = tone_class(Tone::of_run(record.status));
    let (title, duration) = (overview::attempt_title(record), overview::attempt_duration(record, now.timestamp()));
    html! {
        div.attempt {
            span class={"pill " (tone)} { (overview::attempt_status(record)) } " "
            @if let Some(more) = title.strip_prefix(record.stage()).filter(|more| !more.is_empty()) { (more) " · " }
            @if let Some((start, duration)) = record.start_time.as_ref().zip(duration) {
                span.faint { (duration) " · started " (relative_time(start.0, now)) }
            }
            @if let Some(why) = overview::why_no_run(record) { div { (why) } } @else {
                div.faint.name { (record.name) }
                @if let Some(message) = record.message.as_ref().filter(|_| tone == "bad") { div { (message) } }
            }
            @if !record.results.is_empty() {
                dl { @for (name, value) in &record.results { dt { (name) } dd { (value) } } }
            }
        }
    }
}
