//! The head, tabs and banners that surround every page. `maud` escapes every value that is put into markup.
//!
//! The script replaces each element that has `data-live` with its newer self.

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use kube::ResourceExt;
use maud::{DOCTYPE, Markup, html};

use super::freezes::{freeze_text, selects_a_worker};
use super::links::HOME;
use super::problem::Problem;
use super::times::full_time;
use super::visit::View;
use crate::operations::halt::FREEZE_NAME;

const TABS: [(&str, &str); 4] =
    [(HOME, "Home"), ("services", "Services"), ("timeline", "Timeline"), ("fleet", "Fleet")];

pub struct Page {
    pub title: String,
    /// The address of the tab to highlight.
    pub tab: &'static str,
    pub body: Markup,
    pub updates: Updates,
    pub status: StatusCode,
}

pub enum Updates {
    OnChange,
    /// The page waits for something that is not in the caches.
    EverySecond,
    /// The body stays as the person first saw it. Once this digest differs from its form's, the script says so.
    Never(String),
}

impl Page {
    pub fn new(title: impl Into<String>, tab: &'static str, body: Markup) -> Self {
        Self { title: title.into(), tab, body, updates: Updates::OnChange, status: StatusCode::OK }
    }

    pub fn respond(self, view: &View) -> Response {
        let (version, state) = match &self.updates {
            Updates::OnChange => (&*view.version, None),
            Updates::EverySecond => ("", None),
            Updates::Never(state) => (&*view.version, Some(state)),
        };
        let body = html! {
            a.skip href={(view.address) "#main"} { "Skip to the content" }
            div.sticky {
                p #offline.banner.bad role="alert" hidden { "This page is out of date: it cannot be refreshed." }
                (header(view, self.tab))
            }
            main #main tabindex="-1" {
                div #banners data-live data-version=(version) data-state=[state] { (banners(view)) }
                div #content data-live[state.is_none()] { (self.body) }
            }
            footer #footer.faint data-live {
                span { "Times are in " (view.now.time_zone().iana_name().unwrap_or("the server's zone")) "." }
                span #user { (view.user) }
                @if view.has_signed_in { form method="post" action="/sign-out" { button.button { "Sign out" } } }
            }
        };
        (self.status, Html(document(&self.title, &view.base, body).into_string())).into_response()
    }
}

pub fn problem_page(problem: &Problem, base: &str) -> Markup {
    let title = match problem.status {
        StatusCode::OK | StatusCode::UNAUTHORIZED => "Signed out",
        StatusCode::FORBIDDEN => "Not allowed",
        StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST => "Not found",
        StatusCode::SERVICE_UNAVAILABLE => "Not available",
        _ => "Not done",
    };
    let (caption, address) = problem.link.as_ref().map_or(("Home", HOME), |(caption, address)| (caption, address));
    let body = html! {
        header { (brand()) }
        main #main { section #problem.dialog.card {
            h1 { (title) }
            p { (problem.message) }
            div.buttons { a.button.primary href=(address) { (caption) } }
        } }
    };
    document(title, base, body)
}

fn document(title: &str, base: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Yardmaster" }
                base href=(base);
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/board.css";
                script type="module" src="/board.js" {}
            }
            body { (body) }
        }
    }
}

fn brand() -> Markup {
    html! { a.brand href=(HOME) { img src="/icon.svg" alt="" width="24" height="24"; "Yardmaster" } }
}

fn header(view: &View, tab: &str) -> Markup {
    let down = view.visible.workers.iter().flatten().filter(|worker| !worker.is_ready()).count();
    let is_halted = view.visible.freezes.iter().any(|freeze| freeze.name_any() == FREEZE_NAME);
    html! {
        header #header data-live {
            (brand())
            nav aria-label="Pages" {
                @for (address, name) in TABS {
                    a href=(address) aria-current=[(address == tab).then_some("page")] {
                        (name)
                        @if address == "fleet" && down > 0 { " " span.pill.bad { (down) " down" } }
                    }
                }
            }
            div.buttons {
                a.button href="new" { "New release" }
                @if view.may_halt { a #halt.button.danger href="halt" { @if is_halted { "Halted" } @else { "Halt" } } }
            }
        }
    }
}

fn banners(View { visible, now, .. }: &View) -> Markup {
    let freezes =
        visible.freezes.iter().filter(|it| it.spec.is_active_at(now.timestamp()) && selects_a_worker(it, visible));
    html! {
        @if let Some(error) = &visible.outage {
            p #outage.banner.bad role="alert" {
                "This page may be out of date: the management cluster cannot be read. " (error)
            }
        } @else if let Some(time) = visible.hub_silent_since {
            p #silence.banner.bad role="alert" {
                "The hub has been silent since " (full_time(time, now)) ". No stage starts, and what you see is from "
                "before then. " code { "yardmaster check" } " says why."
            }
        }
        @for freeze in freezes { p.banner.frozen { (freeze_text(freeze, now)) } }
    }
}
