//! Asks the product what is deployed, as `yardmaster status` does, and gives the answers to the checker.

use serde::Deserialize;
use serde_json::json;

use super::api_server::objects::Kind;
use super::check::query::groups::leads_a_busy_group;
use super::check::query::progress::is_busy;
use super::check::result::CheckResult;
use super::check::rules::deployed::check_listing;
use super::json::Json;
use super::names::RELEASE_NAMES;
use super::state::Simulation;
use crate::api::{DeploymentRecord, ReleaseCalendarSpec, ReleaseEvent};
use crate::release::what_is_deployed;

/// Once all releases of a name have settled, they may be deleted. So the record alone must then be enough.
pub fn check_what_is_deployed(Simulation { facts, coverage, .. }: &mut Simulation) -> CheckResult {
    let calendar = facts.truth.calendar().map(|it| ReleaseCalendarSpec::deserialize(&it["spec"]).unwrap());
    for name in RELEASE_NAMES {
        let named = |kind| facts.truth.all(kind).filter(|it| it.text("spec.releaseName") == name);
        let record = named(Kind::Deployments).next().map(|it| DeploymentRecord::deserialize(it).unwrap());
        let releases: Vec<_> = named(Kind::Release).map(|it| ReleaseEvent::deserialize(it).unwrap()).collect();
        let mut sources = vec![("with its releases", &releases[..])];
        if named(Kind::Release)
            .all(|release| release.is_finished() && !is_busy(release) && !leads_a_busy_group(release, &facts.truth))
        {
            coverage.record_if(record.is_some(), "deployed:recordAlone");
            sources.push(("by the record alone", &[]));
        }
        for (source, releases) in sources {
            let listing = json!(what_is_deployed(record.as_ref(), releases, calendar.as_ref()));
            check_listing(facts, name, listing.as_array().unwrap(), coverage)
                .map_err(|violation| format!("at rest, the status of {name} {source} {violation}"))?;
        }
    }
    Ok(())
}
