//! Drafting an Amend, so that a person sees what it changes before they send it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;

use super::client::NamespacedClient;
use super::error::{Error, refused};
use super::observed::ObservedRelease;
use super::{lookup, params};
use crate::api::{Difference, Environment, Param, ReleaseActionSpec, ReleaseEvent, Verb, amended};
use crate::release::overview::{calendar_change, gate_title, latest_revision, summary};
use crate::runtime::conditions::{self, READY};

/// What a person asks to change.
pub struct AmendRequest {
    pub set: Vec<(String, String)>,
    pub unset: Vec<String>,
    pub latest_calendar: bool,
}

/// An Amend, and the difference that it would make.
#[derive(PartialEq)]
pub struct Draft {
    pub spec: ReleaseActionSpec,
    pub changes: Vec<Difference>,
}

impl AmendRequest {
    pub async fn draft(
        &self,
        hub: &NamespacedClient,
        name: &str,
        timeout: Duration,
    ) -> Result<(Arc<ReleaseEvent>, Draft), Error> {
        let observed = match self.latest_calendar {
            true => ObservedRelease::read_with_latest_calendar(hub, name, timeout).await?,
            false => ObservedRelease { release: hub.release(name).await?, calendar: None },
        };
        let release = &observed.release;
        // The hub decides. This check only avoids asking the user to confirm what the hub would refuse.
        if !release.can_be_amended() {
            return Err(refused(format!(
                "{name} can no longer be amended, so create a new release: {}",
                summary(release)
            )));
        }
        let (params, unset) = self.params_to_set_and_unset(release)?;
        let mut changes = Difference::of_params(&release.params(), &amended(release.params(), &params, &unset));
        let mut spec = ReleaseActionSpec { params, unset, ..ReleaseActionSpec::on(release, Verb::Amend, "") };
        let change = calendar_change(release);
        if self.latest_calendar && (change.is_some() || release.has_lost_a_revision()) {
            let latest =
                change.map_or(observed.calendar.as_deref().and_then(latest_revision), |it| it.revision.as_ref());
            let latest = latest.ok_or_else(|| unusable_calendar(&observed))?;
            changes.extend(Difference::between(
                "revision".into(),
                release.execution().revision.as_deref(),
                Some(latest),
            ));
            changes.extend(change.iter().flat_map(|change| &change.changes).cloned());
            (spec.latest_calendar, spec.revision) = (true, Some(latest.clone()));
        }
        Ok((observed.release, Draft { spec, changes }))
    }

    fn params_to_set_and_unset(&self, release: &ReleaseEvent) -> Result<(Vec<Param>, Vec<String>), Error> {
        let (set, unset) = (params::last_of_each(&self.set), BTreeSet::from_iter(&self.unset));
        params::check_count(set.len().max(unset.len()))?;
        let names: Vec<_> = release.params().into_iter().map(|param| &param.name).collect();
        // Unsetting a param that an earlier amendment removed is allowed, so that the command can be repeated.
        let was_unset = |name: &String| release.amendments().iter().any(|earlier| earlier.unset.contains(name));
        for name in &unset {
            if set.iter().any(|param| param.name == **name) {
                return Err(format!("param {name} is both set and unset: keep one of them").into());
            } else if !names.contains(name) && !was_unset(name) {
                let hint = lookup::suggestion(name, &names);
                return Err(format!("{} has no param {name} of its own{hint}", release.name_any()).into());
            }
        }
        Ok((set, unset.into_iter().cloned().collect()))
    }

    pub fn why_nothing_changes(&self, release: &ReleaseEvent) -> String {
        let params = (!self.set.is_empty() || !self.unset.is_empty()).then_some("has those params already");
        let calendar = self.latest_calendar.then_some(match release.execution().revision {
            Some(_) => "has the latest calendar",
            None => "follows its calendar until it is sealed",
        });
        let why = params.into_iter().chain(calendar).collect::<Vec<_>>().join(", and ");
        format!("Nothing would change: {} {why}.", release.name_any())
    }
}

fn unusable_calendar(ObservedRelease { release, calendar }: &ObservedRelease) -> Error {
    let ready = calendar.as_ref().and_then(|it| conditions::find(&it.status.as_ref()?.conditions, READY));
    let why = ready.map_or("it does not exist", |ready| &ready.message);
    refused(format!("calendar {} cannot be used: {why}", release.spec.calendar))
}

impl Draft {
    pub fn is_pointless(&self, release: &ReleaseEvent) -> bool {
        self.changes.is_empty() && !release.benefits_from_empty_amend()
    }

    /// A warning for each new param whose name looks like a typo. Short names are left out, since any two of them are
    /// similar.
    pub fn likely_typos(&self, release: &ReleaseEvent) -> Vec<String> {
        let names: Vec<_> = release.params().into_iter().map(|param| &param.name).collect();
        let kept = || names.iter().filter(|name| !self.spec.unset.contains(name));
        let new = self.spec.params.iter().map(|it| &it.name).filter(|name| !names.contains(name) && name.len() > 3);
        let hints = new.map(|name| (name, lookup::suggestion(name, kept()))).filter(|(_, hint)| !hint.is_empty());
        hints.map(|(name, hint)| format!("param {name} is new{hint}")).collect()
    }
}

/// A sentence on the approvals that any Amend voids.
pub fn voided_approvals(release: &ReleaseEvent) -> String {
    let valid = release.execution().approvals.iter().filter(|it| it.voided.is_none() && !it.by.is_empty());
    let titles = valid.map(|it| {
        let given_at = if Environment::of_gate(&it.gate).is_some() { &it.gate } else { &it.stage };
        format!("of {} by {}", gate_title(given_at), it.by.join(", "))
    });
    match Vec::from_iter(titles).join("; ") {
        none if none.is_empty() => "This voids any approval that it has.".to_owned(),
        some => format!("This voids its approvals: {some}."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::overview::examples::release;

    #[test]
    fn more_params_than_a_release_can_have_are_refused_before_they_are_compared() {
        let request = |count| AmendRequest {
            set: (0..count).map(|number| (format!("p{number}"), String::new())).collect(),
            unset: Vec::new(),
            latest_calendar: false,
        };
        assert!(request(256).params_to_set_and_unset(&release("a")).is_ok());
        let refusal = request(257).params_to_set_and_unset(&release("a")).unwrap_err();
        assert!(refusal.to_string().contains("at most 256 params"));
    }
}
