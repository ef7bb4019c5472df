//! What an approval covers, for the person who is to give it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;

use super::client::NamespacedClient;
use super::error::{Error, refused};
use super::lookup;
use super::observed::ObservedRelease;
use super::summary::{Summary, Table, creator_and_authors, origin_values, results_table};
use crate::api::{Environment, ExecutionStatus, ReleaseCalendar, ReleaseEvent, ReleaseGroup, Stage};
use crate::release::Cell;
use crate::release::overview::{
    ApprovalOffer, VisibleDefinition, approval_offers, describe_calendar_change, gate_of_digest, gate_title,
    inherited_params, is_shared, next_run_clusters, summary,
};
use crate::runtime::object::Object;

pub struct ApprovalSummary {
    /// Such as `environment production`.
    pub gate: String,
    /// The workers of every stage that the approval covers.
    pub workers: Vec<String>,
    /// Who has approved the same already.
    pub approvers: Vec<String>,
    /// Whether the approval is for a stage that the release's group shares.
    pub is_shared: bool,
    pub details: Summary,
}

struct ApprovedStage<'a> {
    /// The release whose params the stage gets. For a shared stage, that is the group's leader.
    release: &'a ReleaseEvent,
    /// The group's members. Empty unless the stage is shared.
    members: &'a [Arc<ReleaseEvent>],
    /// The status of the release or group that runs the stage.
    execution: &'a ExecutionStatus,
    definition: VisibleDefinition<'a>,
    calendar: Option<&'a ReleaseCalendar>,
    stage: &'a str,
    digest: &'a str,
    /// What the stage waits for, unless the release's own summary says that.
    wait: Option<&'a str>,
}

/// Reads a release once the hub has said what it needs next.
pub async fn read_for_approval(
    hub: &NamespacedClient,
    name: &str,
    timeout: Duration,
) -> Result<ObservedRelease, Error> {
    let can_be_shown = |ObservedRelease { release, calendar }: &ObservedRelease| {
        if !approval_offers(release).is_empty() {
            return VisibleDefinition::of(release, calendar.as_deref()).is_some();
        }
        // Just after an Amend or a stage's end, the hub has yet to say what comes next.
        release.waiting().is_some() || release.phase().is_finished() || release.execution().has_open_attempt()
    };
    ObservedRelease::read(hub, name, timeout, can_be_shown).await
}

pub async fn approval_summary(
    hub: &NamespacedClient,
    ObservedRelease { release, calendar }: &ObservedRelease,
    offer: &ApprovalOffer<'_>,
) -> Result<ApprovalSummary, Error> {
    let calendar_changed = || refused(format!("calendar {} has just changed: try again", release.spec.calendar));
    let calendar = calendar.as_deref();
    let definition = VisibleDefinition::of(release, calendar).ok_or_else(calendar_changed)?;
    let (stage, digest, execution) = (offer.stage, offer.digest, release.execution());
    let wait = (release.waiting() != Some(offer.wait)).then_some(offer.wait.message.as_str());
    let own = ApprovedStage { release, members: &[], execution, definition, calendar, stage, digest, wait };
    let is_for_its_group = release.phase().is_finished() || is_shared(release, Some(definition), stage);
    let Some(name) = release.group_name().filter(|_| is_for_its_group) else {
        return Ok(own.summary());
    };
    let group = lookup::require::<ReleaseGroup>(&hub.client, &hub.namespace, name).await?;
    let status = group.status.clone().unwrap_or_default();
    let mut members = Vec::new();
    for member in &status.members {
        members.extend(lookup::get::<ReleaseEvent>(&hub.client, &hub.namespace, &member.id).await?);
    }
    let leader = members.iter().find(|member| member.metadata.name == status.leader);
    let leader = leader.ok_or(format!("the leader of group {name} cannot be read: see `kubectl get releasegroup`"))?;
    let definition = group_definition(&group, &members, calendar).ok_or_else(calendar_changed)?;
    let stage = status.stage.as_deref().unwrap_or(stage);
    let shared =
        ApprovedStage { release: leader, members: &members, execution: group.execution(), definition, stage, ..own };
    Ok(shared.summary())
}

/// A group's status has no copy of its sealed stages, but a member that is sealed with the same revision may have one.
fn group_definition<'a>(
    group: &ReleaseGroup,
    members: &'a [Arc<ReleaseEvent>],
    calendar: Option<&'a ReleaseCalendar>,
) -> Option<VisibleDefinition<'a>> {
    let sealed = group.execution().revision.as_ref();
    let mut same_revision = members.iter().filter(|member| member.execution().revision.as_ref() == sealed);
    same_revision
        .find_map(|member| VisibleDefinition::of(member, calendar))
        .or_else(|| VisibleDefinition::of_revision(sealed, calendar?))
}

impl ApprovedStage<'_> {
    fn summary(&self) -> ApprovalSummary {
        let Self { release, members, execution, stage, digest, .. } = *self;
        let names = members.iter().map(|member| member.name_any()).collect::<Vec<_>>().join(", ");
        let so_far =
            execution.approvals.iter().find(|it| it.digest == digest && it.voided.is_none() && !it.by.is_empty());
        let [creator, authors] = creator_and_authors(release);
        let gate = gate_of_digest(self.definition, (self.calendar, execution), stage, digest).unwrap_or_default();
        let of_environment = Environment::of_gate(&gate)
            .map(|name| format!("environment {name}: the approval covers all of its stages").into());
        let defined = self.definition.stage(stage);
        let identity = [
            (if members.is_empty() { "Release" } else { "Leader" }, Some(release.key().to_string().into())),
            ("Version", release.status.as_ref().and_then(|status| status.version.as_ref()).map(Cell::from)),
        ];
        let facts = Vec::from_iter(identity.into_iter().chain(origin_values(release)).chain([
            ("For all of", (!members.is_empty()).then(|| names.into())),
            creator,
            authors,
            ("Gate", of_environment),
            ("Stage", Some(stage.into())),
            ("Environment", defined.and_then(|stage| stage.environment.as_ref()).map(Cell::from)),
            ("When", defined.and_then(|stage| stage.when.as_ref()).map(Cell::from)),
            ("On", Some(self.workers(stage).into())),
            ("Runs", defined.map(|stage| self.run_source(stage).into())),
            ("Status", Some(self.wait.unwrap_or(summary(release)).into())),
            ("Approved by", so_far.map(|approval| approval.by.join(", ").into())),
            ("Changed", describe_calendar_change(release).map(|(change, _)| change.into())),
            ("Note", release.spec.note.as_ref().map(Cell::from)),
            ("Digest", Some(digest.into())),
        ]));
        let covered = self.covered_after(&gate);
        let with_runs = defined.into_iter().chain(covered.iter().copied()).filter(|stage| stage.verify.is_none());
        let tables = vec![self.stages_table(&covered), self.params_table(), results_table(release)];
        ApprovalSummary {
            gate: gate_title(if Environment::of_gate(&gate).is_some() { &gate } else { stage }),
            workers: BTreeSet::from_iter(with_runs.map(|stage| self.workers(&stage.name))).into_iter().collect(),
            approvers: so_far.map(|approval| approval.by.clone()).unwrap_or_default(),
            is_shared: !members.is_empty(),
            details: Summary { facts, tables },
        }
    }

    fn covered_after(&self, gate: &str) -> Vec<&Stage> {
        let mut covered = self.definition.covered_after(self.stage, gate, (self.calendar, self.execution));
        // A release and its group each approve their own stages.
        covered.retain(|it| is_shared(self.release, Some(self.definition), &it.name) != self.members.is_empty());
        // A stage on another branch may be done already.
        covered.retain(|stage| !self.execution.is_done(stage));
        covered
    }

    fn stages_table(&self, covered: &[&Stage]) -> Table {
        let row = |stage: &&Stage| {
            let [environment, when] = [&stage.environment, &stage.when].map(|it| it.clone().unwrap_or_default());
            [stage.name.clone(), environment, self.workers(&stage.name), self.run_source(stage), when]
        };
        let table = Table::new(&["ALSO COVERS", "ENVIRONMENT", "ON", "RUNS", "WHEN"], covered.iter().map(row));
        Table { optional: &["ENVIRONMENT", "WHEN"], ..table }
    }

    fn workers(&self, stage: &str) -> String {
        if self.definition.stage(stage).is_some_and(|stage| stage.verify.is_some()) {
            return "no worker".to_owned();
        }
        let clusters = next_run_clusters(self.release, Some(self.definition), stage, self.execution).join(", ");
        if clusters.is_empty() { "the hub's default worker".to_owned() } else { clusters }
    }

    fn run_source(&self, stage: &Stage) -> String {
        if let Some(verify) = &stage.verify {
            let checks = Vec::from_iter(verify.checks.iter().map(|check| check.name.as_str())).join(", ");
            return format!("checks by metrics for {}: {checks}", verify.duration);
        }
        let (name, source) = (&stage.name, self.calendar.and_then(|calendar| calendar.spec.template_ref.as_ref()));
        match (&stage.pipeline_ref, &self.execution.revision, source) {
            (Some(pipeline), ..) => format!("Pipeline {pipeline}"),
            (None, Some(revision), _) => format!("template {name} of {revision}"),
            (None, None, Some(source)) => format!("template {name} of {} {}", source.kind, source.name),
            (None, None, None) => format!("template {name}"),
        }
    }

    fn params_table(&self) -> Table {
        let own = self.release.params().into_iter().map(|param| (param, "release".to_owned()));
        let inherited = inherited_params(self.release, Some(self.definition));
        let inherited = inherited.iter().map(|param| (param, "calendar".to_owned()));
        let other_members = self.members.iter().filter(|member| member.key() != self.release.key());
        let theirs = other_members
            .flat_map(|it| it.params().into_iter().map(|param| (param, format!("member {}", it.name_any()))));
        let params =
            own.chain(inherited).chain(theirs).map(|(param, from)| [param.name.clone(), param.value.clone(), from]);
        Table::new(&["PARAM", "VALUE", "FROM"], params)
    }
}
