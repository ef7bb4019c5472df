//! `yardmaster release describe`.

use jiff::Timestamp;

use super::difference::format_differences;
use super::read_args::ReadArgs;
use super::stage_tables::{Source, checks_section, stage_tables};
use super::summary::table_text;
use crate::api::names::release_url;
use crate::api::{
    ActionRecord, Amendment, ApprovalRecord, DEFAULT_VERSION_PARAM, Reason, ReleaseCalendar, ReleaseEvent, Via, Waiting,
};
use crate::cli::archive;
use crate::cli::cluster_access::ClusterArgs;
use crate::cli::colour::{Cell, Tone};
use crate::cli::error::Error;
use crate::cli::output::{escape_controls, labelled_values, section};
use crate::cli::terminal::print;
use crate::operations::client::named_or_newest;
use crate::operations::lookup;
use crate::operations::summary::{creator_and_authors, origin_values, results_table};
use crate::release::overview::{self, VisibleDefinition, format_elapsed, summary};
use crate::runtime::object::Object;

/// Show a release's stages, their workers, and what it waits for. If the hub no longer has it, the archive is searched.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster release describe -n shop checkout-hbx6b")]
pub struct Args {
    /// The release's object name, or what is released (such as checkout) for its newest release
    name: String,
    #[command(flatten)]
    read_args: ReadArgs,
}

impl Args {
    pub async fn run(&self, cluster: &ClusterArgs, namespace: &str) -> Result<(), Error> {
        let Self { name, read_args } = self;
        let mut missing = archive::not_found_message(namespace, name);
        if !read_args.archived {
            let hub = cluster.client_in(namespace).await?;
            if let Some(release) = named_or_newest(&hub.client, namespace, name).await? {
                let (calendar, history) = tokio::join!(hub.calendar_of(&release), hub.deployment_history(&release));
                return self.show(&release, Source::Hub { calendar: calendar.as_deref(), history: &history });
            }
            missing = lookup::not_found_message::<ReleaseEvent>(&hub.client, namespace, name).await;
        }
        let read = archive::find_record(cluster, &read_args.bucket, namespace, name).await;
        let (record, completeness) = read.map_err(|error| match read_args.archived {
            true => error,
            false => format!("{missing}\nThe archive was not searched: {error}").into(),
        })?;
        match record {
            Some(record) => self.show(&record.release, Source::Archive).and(completeness),
            None => completeness.and(Err(missing.into())),
        }
    }

    fn show(&self, release: &ReleaseEvent, source: Source) -> Result<(), Error> {
        let to_text = |release: &_| describe(release, source, Timestamp::now());
        Ok(print(&self.read_args.format.output.render(release, to_text)?)?)
    }
}

fn describe(release: &ReleaseEvent, source: Source, now: Timestamp) -> String {
    let execution = release.execution();
    [
        head(release, source, now),
        stage_tables(release, source, now),
        checks_section(release),
        params_section(release, source.calendar()),
        table_text(results_table(release)),
        section(&["APPROVAL", "BY", "DETAIL"], execution.approvals.iter().map(approval_row)),
        section(&["ACTION", "STAGE", "BY", "TIME", "DETAIL"], execution.actions.iter().map(action_row)),
        release.amendments().iter().map(amendment_section).collect(),
    ]
    .concat()
}

/// The labelled values above the tables.
fn head(release: &ReleaseEvent, source: Source, now: Timestamp) -> String {
    let (calendar, is_archived) = (source.calendar(), matches!(source, Source::Archive));
    let (spec, waiting) = (&release.spec, release.waiting());
    let goes_on = overview::goes_on_at(release).map(|time| future_time(time, now));
    let console_url = calendar.and_then(|calendar| calendar.status.as_ref()?.console_url.as_ref());
    let page = console_url.map(|url| release_url(url, &release.key().namespace, &release.key().name));
    let unsent =
        release.notifications().iter().flat_map(|it| &it.pending).find_map(|it| Some((&it.sink, it.error.as_ref()?)));
    let lost = Vec::from_iter(release.lost_notifications().iter().map(|loss| loss.summary()));
    let ([creator, authors], execution) = (creator_and_authors(release), release.execution());
    // An archived release takes no more actions, so no commands are suggested.
    let (change, amend) = overview::describe_calendar_change(release).filter(|_| !is_archived).unzip();
    let next = if is_archived { Vec::new() } else { overview::next_commands(release) };
    let remark = match (is_archived, release.is_retired()) {
        (true, _) => " (archived)",
        (false, true) => " (retired)",
        (false, false) => "",
    };
    // Several digests are shown beside their stages.
    let digest = match &*overview::approval_offers(release) {
        [only] => Some(Cell::from(only.digest)),
        _ => None,
    };
    let version_param = calendar.map_or(DEFAULT_VERSION_PARAM, |calendar| calendar.spec.version_param());
    let identity = [
        ("Release", Some(format!("{}{remark}", release.key()).into())),
        ("Version", release.version_for(None, version_param).map(Cell::from)),
    ];
    labelled_values(identity.into_iter().chain(origin_values(release)).chain([
        ("Calendar", Some(spec.calendar.as_str().into())),
        ("Revision", execution.revision.as_ref().map(Cell::from)),
        ("Group", spec.group.as_ref().map(Cell::from)),
        ("Created", release.created().map(|time| format!("{time} ({} ago)", format_elapsed(time, now)).into())),
        creator,
        authors,
        ("State", Some(state_cell(release))),
        ("Status", Some(summary(release).into())),
        ("Waiting", waiting.map(|waiting| wait_text(waiting, now).into())),
        ("Goes on", goes_on.map(Cell::from)),
        ("Digest", digest),
        ("Changed", change.map(|change| Tone::Attention.cell(change))),
        ("To update", amend.flatten().filter(|amend| !next.contains(amend)).map(Cell::from)),
        ("Next", next.first().map(Cell::from)),
        ("Then", next.get(1).map(Cell::from)),
        ("Or", next.get(2).map(Cell::from)),
        ("Console", page.map(Cell::from)),
        ("Unsent", unsent.map(|(sink, error)| Tone::Bad.cell(format!("a notification to {sink}: {error}")))),
        ("Lost", Some(lost.join("; ")).filter(|it| !it.is_empty()).map(|it| Tone::Bad.cell(it))),
        ("Note", spec.note.as_ref().map(Cell::from)),
    ]))
}

/// Such as `Frozen, and Approval`. The end of a gate of time is left out, since another may be closed then.
fn wait_text(wait: &Waiting, now: Timestamp) -> String {
    let also = wait.also.as_ref().map(|hidden| format!(", and {}", hidden.reason));
    let word = if Reason::Approval.is(wait) { "times out at" } else { "until" };
    let end =
        wait.until.as_ref().filter(|_| !wait.is_timed()).map(|end| format!(", {word} {}", future_time(end.0, now)));
    format!("{}{}", wait.reason, also.or(end).unwrap_or_default())
}

fn future_time(time: Timestamp, now: Timestamp) -> String {
    format!("{time} (in {})", format_elapsed(now, time))
}

fn params_section(release: &ReleaseEvent, calendar: Option<&ReleaseCalendar>) -> String {
    let inherited = overview::inherited_params(release, VisibleDefinition::of(release, calendar));
    let rows = [(release.params(), "release"), (inherited.iter().collect(), "calendar")]
        .into_iter()
        .flat_map(|(params, from)| params.into_iter().map(move |param| [&param.name, &param.value, from]));
    section(&["PARAM", "VALUE", "FROM"], rows)
}

fn approval_row(record: &ApprovalRecord) -> [String; 3] {
    let detail = record.voided.as_ref().map(|why| format!("void: {why}"));
    [overview::approved_stage(record), record.by.join(", "), detail.unwrap_or_default()]
}

fn amendment_section(amendment: &Amendment) -> String {
    format!(
        "\nAmended by {} at {}:\n{}",
        escape_controls(&amendment.by),
        amendment.time.0,
        format_differences(&amendment.changes)
    )
}

pub fn state_cell(release: &ReleaseEvent) -> Cell {
    Tone::of_release(release).cell(overview::state_name(release))
}

fn action_row(record: &ActionRecord) -> [String; 5] {
    let detail = record.refused.as_ref().map(|why| format!("refused: {why}")).or(record.reason.clone());
    let stage = record.stage.clone().unwrap_or_default();
    let by = Via::after_user(record.via, &record.by);
    [record.action.to_string(), stage, by, record.time.0.to_string(), detail.unwrap_or_default()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_shows_its_link_its_origin_and_only_the_time_at_which_it_goes_on() {
        use serde_json::{from_value, json};
        let wait = json!({
            "reason": "CalendarClosed", "message": "",
            "until": "1970-01-01T09:00:00Z", "goesOnAt": "1970-01-03T09:00:00Z",
        });
        let spec = json!({"calendar": "shop", "requestedBy": "ann", "via": "Console"});
        let release =
            json!({"metadata": {"namespace": "team", "name": "cart"}, "spec": spec, "status": {"waiting": wait}});
        let calendar =
            json!({"metadata": {}, "spec": {"pipelines": []}, "status": {"consoleUrl": "https://console.test"}});
        let (release, calendar) = (from_value(release).unwrap(), from_value(calendar).unwrap());

        let source = Source::Hub { calendar: Some(&calendar), history: &Default::default() };
        let text = describe(&release, source, Timestamp::UNIX_EPOCH);
        let words = Vec::from_iter(text.split_whitespace()).join(" ");
        for line in [
            "Creator: ann, through the console",
            "Waiting: CalendarClosed Goes on: 1970-01-03T09:00:00Z",
            "Console: https://console.test/releases/team/cart",
        ] {
            assert!(words.contains(line), "{text}");
        }
    }
}
