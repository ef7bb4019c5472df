//! A release's graph of stages, with each one's attempts by worker.

use jiff::Zoned;
use maud::{Markup, html};

use super::charts::sample_chart;
use crate::api::{ReleaseEvent, RunRecord, StageState, Verification};
use crate::release::Tone;
use crate::release::overview::{self, EnvironmentView, StageView, VisibleDefinition, stages};
use crate::ui::access::Visible;
use crate::ui::components::{sentence_case, stage_class_and_symbol, stage_graph, tone_class};
use crate::ui::links::log_url;
use crate::ui::times::{in_viewers_zone, relative_time};

pub fn stage_sections(visible: &Visible, release: &ReleaseEvent, now: &Zoned) -> Markup {
    let calendar = visible.calendar_of(release);
    let history = visible.deployment_history(release);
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
                        (attempt(record, release, now))
                    }
                }
            }
            @for record in stage.records.iter().filter(|record| record.cluster.is_empty()) {
                div.cluster { (attempt(record, release, now)) }
            }
            @if let Some(round) = release.execution().verification(stage.name) { div.cluster { (checks(round)) } }
            @else if stage.is_a_check { p.cluster.faint { "Checks by metrics" } }
            @if let Some(wait) = wait { p.cluster { (in_viewers_zone(&wait.message, Some(wait), now)) } }
            @if let Some(placement) = release.execution().placement(stage.name) {
                p.cluster.faint { (placement.explanation) }
            }
        }
    }
}

fn attempt(record: &RunRecord, release: &ReleaseEvent, now: &Zoned) -> Markup {
    let tone = Tone::of_run(record);
    let (title, duration) = (overview::attempt_title(record), overview::attempt_duration(record, now.timestamp()));
    html! {
        div.attempt {
            span class={"pill " (tone_class(tone))} { (overview::attempt_status(record)) } " "
            @if let Some(more) = title.strip_prefix(record.stage()).filter(|more| !more.is_empty()) { (more) " · " }
            @if let Some((start, duration)) = record.start_time.as_ref().zip(duration) {
                span.faint { (duration) " · started " (relative_time(start.0, now)) }
            }
            @if let Some(why) = overview::why_no_run(record) { div { (why) } } @else {
                div.faint.name { (record.name) @if record.may_have_run() { " " a href=(log_url(release, record)) { "Log" } } }
                @if let Some(message) = record.message.as_ref().filter(|_| tone == Tone::Bad) { div { (message) } }
            }
            @if !record.results.is_empty() {
                dl { @for (name, value) in &record.results { dt { (name) } dd { (value) } } }
            }
        }
    }
}

fn checks(round: &Verification) -> Markup {
    html! {
        h4 { "Checks" }
        div.faint { (overview::round_progress(round)) }
        @if let Some(problem) = &round.problem { div { (problem) } }
        @for check in &round.checks {
            div.attempt.check {
                (check.name) @if check.bad_samples > 0 { " " span.pill.bad { "Out of bounds" } }
                (sample_chart(check))
                div.faint { (overview::check_values(check)) }
            }
        }
    }
}
