//! What an approver is shown: what will change, where, and who has approved.

use std::sync::Arc;

use kube::ResourceExt;
use maud::{Markup, html};

use super::frame::{HUB_TIMEOUT, fact_list, summary_markup};
use crate::api::{Difference, ReleaseEvent};
use crate::operations::approval::{approval_summary, read_for_approval};
use crate::operations::client::NamespacedClient;
use crate::operations::compare::{ChangeFromDeployed, change_from_deployed};
use crate::operations::error::{Error, refused};
use crate::release::overview::{
    ApprovalOffer, approval_offers, describe_calendar_change, summary, why_may_not_approve,
};
use crate::ui::components::{capitalized, differences};
use crate::ui::times::in_viewers_zone;
use crate::ui::visit::View;

/// The offer for `stage` or, without one, the most pressing.
pub fn offer_at<'a>(release: &'a ReleaseEvent, stage: Option<&str>) -> Result<ApprovalOffer<'a>, Error> {
    let offer = approval_offers(release).into_iter().find(|offer| stage.is_none_or(|stage| offer.is_for(stage)));
    let what = stage.map_or_else(|| release.name_any(), |stage| format!("stage {stage}"));
    offer.ok_or_else(|| refused(format!("nothing can be approved for {what} now: {}", summary(release))))
}

/// Returns the release that it describes. The view has just the release's name.
pub async fn review(
    hub: &NamespacedClient,
    view: &View,
    name: &str,
    stage: Option<&str>,
) -> Result<(Arc<ReleaseEvent>, Markup), Error> {
    let observed = read_for_approval(hub, name, HUB_TIMEOUT).await?;
    let release = &*observed.release;
    let offer = offer_at(release, stage)?;
    if let Some(why) = why_may_not_approve(release, observed.calendar.as_deref(), &offer, &view.user) {
        return Err(refused(why));
    }
    let mut summary = approval_summary(hub, &observed, &offer).await?;
    let names = view.visible.with_statuses(view.visible.histories());
    let change = if summary.is_shared { None } else { change_from_deployed(hub, &names, &observed, offer.stage).await };
    // The first list has these.
    summary.details.facts.retain(|(label, _)| !["Status", "Approved by", "Note", "Changed"].contains(label));
    let or_else =
        |names: &[String], none: &str| Some(if names.is_empty() { none.into() } else { names.join(", ").into() });
    let facts = [
        ("For", Some(summary.gate.as_str().into())),
        ("On", or_else(&summary.workers, "no worker")),
        ("Approved by", or_else(&summary.approvers, "nobody yet")),
        ("Status", Some(in_viewers_zone(&offer.wait.message, Some(offer.wait), &view.now).into())),
        ("Note", release.spec.note.as_ref().map(Into::into)),
    ];
    let body = html! {
        div #scope { (fact_list(&facts)) }
        @if let Some((change, _)) = describe_calendar_change(release) { p.banner.attention { (capitalized(&change)) "." } }
        @if let Some(change) = &change { (what_changes(change, release)) }
        details #details open[change.is_none()] {
            summary { "All that you approve" }
            (summary_markup(&summary.details))
        }
    };
    Ok((observed.release.clone(), body))
}

fn what_changes(change: &ChangeFromDeployed, release: &ReleaseEvent) -> Markup {
    html! {
        section #change {
            h2 { "What changes" }
            p { (change.now) }
            @if change.comparisons.is_empty() { (differences(&Difference::of_params(&[], &release.params()))) }
            @for (title, comparison) in &change.comparisons {
                h3.faint { (title) }
                @if comparison.differences.is_empty() { p { "Nothing differs." } }
                (differences(&comparison.differences))
                @for note in &comparison.notes { p.faint { (capitalized(note)) } }
            }
        }
    }
}
