//! The log of one attempt. Asking the worker for it creates a `RunLog`, so that takes a button.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Path;
use axum::response::Response;
use kube::ResourceExt;
use maud::{Markup, html};

use super::frame::{Dialog, sentence};
use crate::api::{ReleaseEvent, RunLog, RunLogPhase, RunLogSpec, RunRecord};
use crate::operations::run_log::{kept_log, request_log};
use crate::release::overview::attempt_title;
use crate::runtime::object::Key;
use crate::ui::access::Right;
use crate::ui::components::release_title;
use crate::ui::links::release_url;
use crate::ui::pages::release::NO_SUCH_RELEASE;
use crate::ui::pages::step_logs;
use crate::ui::problem::Problem;
use crate::ui::visit::{View, Visit};

const WORKER_TIMEOUT: Duration = Duration::from_secs(20);

type Address = Path<(String, String)>;

pub async fn show(visit: Visit, Path((namespace, name)): Address) -> Result<Response, Problem> {
    let (view, release, record) = open(&visit, &Key::new(&namespace, &name), "get").await?;
    if visit.is_refresh() {
        return Ok(Dialog::state_only(String::new(), &view));
    }
    let body = html! {
        @if let Some(kept) = kept_log(&visit.access.client_in(&namespace)?, &record).await {
            p { "This is what the hub kept of the steps that failed." }
            (step_logs(&kept.steps, usize::MAX))
        } @else {
            p { "The hub reads the last " (RunLog::MAX_LINES) " lines of each step from the worker." }
        }
    };
    Ok(dialog(&release, &record, body, "Fetch all steps").respond(&view, None))
}

pub async fn submit(visit: Visit, Path((namespace, name)): Address) -> Result<Response, Problem> {
    let (view, release, record) = open(&visit, &Key::new(&namespace, &name), "create").await?;
    let (release_name, run) = (Some(release.name_any()), Some(record.name.clone()));
    let spec = RunLogSpec { release: release_name, run, tail_lines: Some(RunLog::MAX_LINES), ..RunLogSpec::default() };
    let (body, failure) = match request_log(&visit.access.client_in(&namespace)?, spec, None, WORKER_TIMEOUT).await {
        Ok(log) if log.state.phase == RunLogPhase::Collected => {
            (html! { p.faint { (sentence(&log.state.message)) } (step_logs(&log.steps, usize::MAX)) }, None)
        }
        Ok(log) => (html! {}, Some(log.state.message.into())),
        Err(error) => (html! {}, Some(error)),
    };
    Ok(dialog(&release, &record, body, "Fetch again").respond(&view, failure.as_ref()))
}

async fn open(visit: &Visit, key: &Key, verb: &str) -> Result<(View, Arc<ReleaseEvent>, RunRecord), Problem> {
    let view = visit.view_of_release(key).await?;
    let release = view.visible.release(key).cloned().ok_or_else(|| Problem::not_found(NO_SUCH_RELEASE))?;
    visit.access.require(&Right::to::<RunLog>(verb, &key.namespace)).await?;
    let record =
        release.execution().pipeline_runs.iter().rfind(|record| record.name == visit.query.get("run")).cloned();
    Ok((view, release, record.ok_or_else(|| Problem::not_found("The release has no such run."))?))
}

fn dialog(release: &ReleaseEvent, record: &RunRecord, body: Markup, submit: &str) -> Dialog {
    Dialog {
        title: format!("Log of {} on {}", attempt_title(record), record.cluster),
        back: release_url(release),
        state: String::new(),
        body: html! { p.faint { (release_title(release)) " · " (record.name) } div #log { (body) } },
        submit: Some(submit.to_owned()),
        is_dangerous: false,
    }
}
