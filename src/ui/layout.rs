//! The head, tabs and banners that surround every page. `maud` escapes every value that is put into markup.

use jiff::{Timestamp, Zoned};
use maud::{DOCTYPE, Markup, html};

use super::board::Board;

pub struct Page {
    pub title: String,
    /// The path of the tab to highlight.
    pub tab: &'static str,
    pub body: Markup,
}

pub fn render_page(board: &Board, page: Page, version: &str, now: &Zoned) -> Markup {
    let down = board.workers.objects().filter(|worker| !worker.is_ready()).count();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · Yardmaster" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/board.css";
                script type="module" src="/board.js" {}
            }
            body {
                a.skip href="#main" { "Skip to the content" }
                p #offline.banner.bad role="alert" hidden { "This page is out of date: yardmaster ui does not answer." }
                div #live data-version=(version) {
                    header {
                        a.brand href="/" { img src="/icon.svg" alt="" width="24" height="24"; "Yardmaster" }
                        nav aria-label="Pages" {
                            @for (path, name) in [("/", "Releases"), ("/timeline", "Timeline"), ("/fleet", "Fleet")] {
                                a href=(path) aria-current=[(path == page.tab).then_some("page")] {
                                    (name)
                                    @if path == "/fleet" && down > 0 { " " span.pill.bad { (down) " down" } }
                                }
                            }
                        }
                        span.faint { (now.strftime("%a %H:%M %Z")) }
                    }
                    main #main tabindex="-1" {
                        div { (banners(board, now.timestamp())) }
                        (page.body)
                    }
                }
            }
        }
    }
}

fn banners(board: &Board, now: Timestamp) -> Markup {
    let outage =
        board.watch_errors.iter().find(|(resource, error)| error.code() != Some(403) || *resource == "releaseevents");
    html! {
        @if let Some((_, error)) = outage {
            p.banner.bad role="alert" {
                "This page may be out of date: the management cluster cannot be read. " (error)
            }
        }
        @for freeze in board.freezes.objects().filter(|freeze| freeze.spec.is_active_at(now)) {
            p.banner.frozen { (freeze.summary()) }
        }
    }
}
