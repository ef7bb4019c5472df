//! `yardmaster check`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use super::cluster_access::ClusterArgs;
use super::colour::Tone;
use super::error::Error;
use super::output::{OutputArgs, table};
use super::terminal::print;
use crate::api::{
    self, BackupBucket, BackupSchedule, DeploymentRecord, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, ReleaseGroup,
    ReleaseSchedule, WorkerCluster, labels,
};
use crate::backup::history_size;
use crate::operations::lookup::{StaticKind, failed_to};
use crate::release::overview::{Urgency, format_elapsed};
use crate::release::waits_for_a_watch;
use crate::retired;
use crate::runtime::client::{ApiError, Client, Selector};
use crate::runtime::object::Object;
use crate::runtime::{conditions, failing_watches, hub_id, lease};

/// A leader renews its Lease every few seconds. The margin allows for skew in this machine's clock.
const MAX_LEASE_AGE: SignedDuration = SignedDuration::from_secs(60);
/// A ready worker's status is written about once a minute.
const MAX_CONTACT_AGE: SignedDuration = SignedDuration::from_mins(5);

/// Each policy's name, and what goes wrong without it.
const ADMISSION_POLICIES: [(&str, &str); 3] = [
    (
        "yardmaster-release-actions",
        "anyone who may create actions can approve, under any user name, and stages with an approvalPolicy cannot start",
    ),
    (
        "yardmaster-releases",
        "anyone who may write releases can do so under any user name, and unseal them, and stages with an approvalPolicy \
         cannot start",
    ),
    ("yardmaster-retirement", "anyone who may write releases can hide them from the hub"),
];

/// How many calendars a warning names.
const MAX_NAMED: usize = 5;

/// Diagnose an installation and its workers. It exits with 1 if a check fails.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster check --context hub")]
pub struct Args {
    #[command(flatten)]
    format: OutputArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
enum Verdict {
    Passed,
    Warning,
    Failed,
    /// The user lacks permission to read what the check needs.
    Skipped,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    message: String,
}

type CheckResult = Result<Vec<(Verdict, String)>, ApiError>;

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let (client, hub_namespace) = (&self.cluster.client().await?, &self.cluster.hub_namespace.0);
        let version: Value = client.read("/version").await.map_err(failed_to("reach the management cluster"))?;
        let version = format!("Kubernetes {}", version.get("gitVersion").and_then(Value::as_str).unwrap_or_default());
        let mut checks = vec![("cluster", Ok(vec![(Verdict::Passed, version)])), ("CRDs", check_crds(client).await)];
        if !checks.iter().flat_map(|(_, found)| found.iter().flatten()).any(|(verdict, _)| *verdict == Verdict::Failed)
        {
            checks.extend([
                ("admission", check_admission_policies(client).await),
                ("hub", check_hub(client, hub_namespace).await),
                ("workers", check_workers(client).await),
                (
                    "calendars",
                    check_conditions(client, |it: &ReleaseCalendar| it.status.as_ref().map(|it| &it.conditions)).await,
                ),
                (
                    "schedules",
                    check_conditions(client, |it: &ReleaseSchedule| it.status.as_ref().map(|it| &it.conditions)).await,
                ),
                (
                    "buckets",
                    check_conditions(client, |it: &BackupBucket| it.status.as_ref().map(|it| &it.conditions)).await,
                ),
                (
                    "backups",
                    check_conditions(client, |it: &BackupSchedule| it.status.as_ref().map(|it| &it.conditions)).await,
                ),
                ("freezes", check_freezes(client).await),
                ("releases", check_releases(client).await),
                ("history", check_history(client).await),
                (
                    "groups",
                    check_status_versions(client, |it: &ReleaseGroup| it.execution().is_from_a_later_version()).await,
                ),
                ("deployments", check_status_versions(client, DeploymentRecord::is_from_a_later_version).await),
            ]);
        }
        let findings: Vec<_> = checks.into_iter().flat_map(|(check, found)| into_findings(check, found)).collect();
        let row = |Finding { check, verdict, message }: &Finding| {
            let tone = match verdict {
                Verdict::Passed => Tone::Good,
                Verdict::Warning => Tone::Attention,
                Verdict::Failed => Tone::Bad,
                Verdict::Skipped => Tone::Plain,
            };
            [(*check).into(), tone.cell(verdict.to_string()), message.into()]
        };
        print(
            &self.format.output.render(&findings, |all| table(&["CHECK", "RESULT", "DETAIL"], all.iter().map(row)))?,
        )?;
        match findings.iter().filter(|finding| finding.verdict == Verdict::Failed).count() {
            0 => Ok(()),
            count => Err(format!("checks that failed: {count}").into()),
        }
    }
}

fn into_findings(check: &'static str, found: CheckResult) -> impl Iterator<Item = Finding> {
    let found = found.unwrap_or_else(|error| match error.code() {
        Some(403) => vec![(Verdict::Skipped, "you lack permission to read what this check needs".to_owned())],
        _ => vec![(Verdict::Failed, error.to_string())],
    });
    found.into_iter().map(move |(verdict, message)| Finding { check, verdict, message })
}

/// `found`, or if that is empty, one pass with `message`.
fn or_passed(found: Vec<(Verdict, String)>, message: String) -> CheckResult {
    Ok(if found.is_empty() { vec![(Verdict::Passed, message)] } else { found })
}

async fn list_all<K: StaticKind>(client: &Client, namespace: &str) -> Result<Vec<Arc<K>>, ApiError> {
    client.objects::<K>(namespace).pages(Selector::default()).all().await
}

/// Checks that each CRD exists and has every field that this program knows. The API server drops fields that a CRD
/// lacks.
async fn check_crds(client: &Client) -> CheckResult {
    fn covers(stored: &Value, ours: &Value) -> bool {
        match ours {
            Value::Object(fields) => fields.iter().filter(|(_, inner)| inner.is_object()).all(|(field, inner)| {
                field == "default" || stored.get(field).is_some_and(|stored| covers(stored, inner))
            }),
            _ => true,
        }
    }
    let schema = |definition: &CustomResourceDefinition| json!(definition.spec.versions.first().map(|it| &it.schema));
    let (ours, mut missing, mut old) = (api::crds(), Vec::new(), Vec::new());
    for definition in &ours {
        match client.objects::<CustomResourceDefinition>("").get(&definition.name_any()).await? {
            None => missing.push(definition.spec.names.kind.as_str()),
            Some(stored) if !covers(&schema(&stored), &schema(definition)) => old.push(&definition.spec.names.kind),
            Some(_) => {}
        }
    }
    let fix = "`yardmaster crds | kubectl apply --server-side -f -`";
    let missing = match missing.len() {
        0 => None,
        count if count == ours.len() => {
            Some("there are none: install Yardmaster, or pass the hub's --context".to_owned())
        }
        _ => Some(format!("missing: {}. Run {fix}", missing.join(", "))),
    };
    let old = old.into_iter().map(|kind| {
        (
            Verdict::Warning,
            format!("{kind} is older than this program. If the hub is as new as this program, run {fix}"),
        )
    });
    or_passed(
        missing.map(|why| (Verdict::Failed, why)).into_iter().chain(old).collect(),
        format!("all {} are current", ours.len()),
    )
}

async fn check_admission_policies(client: &Client) -> CheckResult {
    let (policies, bindings) =
        (client.objects::<ValidatingAdmissionPolicy>(""), client.objects::<ValidatingAdmissionPolicyBinding>(""));
    let mut found = Vec::new();
    for (name, risk) in ADMISSION_POLICIES {
        let policy = policies.get::<ValidatingAdmissionPolicy>(name).await?;
        let binding = bindings.get::<ValidatingAdmissionPolicyBinding>(name).await?;
        let binding = binding.and_then(|it| it.spec.clone()).filter(|it| it.policy_name.as_deref() == Some(name));
        let fix = match policy.and(binding) {
            None => format!("install the policy {name} and its binding"),
            Some(binding) if binding.validation_actions.iter().flatten().any(|action| action == "Deny") => continue,
            Some(_) => format!("add Deny to the validationActions of the binding {name}"),
        };
        found.push((Verdict::Warning, format!("{risk}: {fix}")));
    }
    or_passed(
        found,
        "each action needs its own RBAC verb, and actions and releases must name their real author".to_owned(),
    )
}

async fn check_hub(client: &Client, hub_namespace: &str) -> CheckResult {
    let id = client.objects::<ConfigMap>(hub_namespace).get::<ConfigMap>(hub_id::CONFIG_MAP).await?;
    let Some(id) = id else {
        return Ok(vec![(
            Verdict::Failed,
            format!("no hub has run in namespace {hub_namespace}: start one, or pass --hub-namespace"),
        )]);
    };
    if let Some(snapshot) = id.labels().get(labels::RESTORING) {
        return Ok(vec![(
            Verdict::Failed,
            format!("the restore of snapshot {snapshot} has not finished: run it again"),
        )]);
    }
    let workers = list_all::<WorkerCluster>(client, "").await.unwrap_or_default();
    let buckets = list_all::<BackupBucket>(client, "").await.unwrap_or_default();
    let shards = workers.iter().filter_map(|it| it.shard()).chain(buckets.iter().filter_map(|it| it.shard()));
    let names: BTreeSet<_> = shards.map(Some).chain([None]).map(lease::name).collect();
    let (mut found, now) = (Vec::new(), Timestamp::now());
    for name in names {
        let spec = client
            .objects::<Lease>(hub_namespace)
            .get::<Lease>(&name)
            .await?
            .map(|lease| lease.spec.clone().unwrap_or_default());
        let is_fresh = spec
            .as_ref()
            .and_then(|it| it.renew_time.as_ref())
            .is_some_and(|time| now.duration_since(time.0) < MAX_LEASE_AGE);
        found.push(match spec.map(|spec| spec.holder_identity.unwrap_or_default()) {
            Some(holder) if is_fresh && !holder.is_empty() => (Verdict::Passed, format!("{holder} holds Lease {name}")),
            Some(_) => {
                (Verdict::Failed, format!("nobody holds Lease {name}: see `kubectl -n {hub_namespace} get pods`"))
            }
            None => (
                Verdict::Warning,
                format!("there is no Lease {name}: no hub runs for it, or it runs without leader election"),
            ),
        });
        let failing = failing_watches::read_summary(client, hub_namespace, &name).await?;
        found.extend(failing.map(|why| (Verdict::Failed, format!("the leader of {name} {why}"))));
    }
    Ok(found)
}

async fn check_workers(client: &Client) -> CheckResult {
    let (workers, now) = (list_all::<WorkerCluster>(client, "").await?, Timestamp::now());
    let problem_of = |worker: &Arc<WorkerCluster>| {
        let (name, (state, message), status) =
            (worker.name_any(), worker.health_summary(), worker.status.clone().unwrap_or_default());
        let duplicate = status.conditions.iter().find(|condition| condition.type_ == WorkerCluster::DUPLICATE);
        let forbidden = conditions::find(&status.conditions, WorkerCluster::NAMESPACE_FORBIDDEN);
        match (status.last_contact.filter(|time| now.duration_since(time.0) > MAX_CONTACT_AGE), duplicate) {
            _ if !worker.is_ready() => Some((Verdict::Failed, format!("{name} is not ready ({state}): {message}"))),
            (Some(time), _) => {
                Some((Verdict::Failed, format!("no hub has reported on {name} for {}", format_elapsed(time.0, now))))
            }
            _ if let Some(forbidden) = forbidden => Some((Verdict::Failed, format!("{name}: {}", forbidden.message))),
            (_, Some(duplicate)) => Some((Verdict::Warning, format!("{name}: {}", duplicate.message))),
            _ => worker
                .spec
                .paused
                .then(|| (Verdict::Warning, format!("{name} is paused: `yardmaster cluster resume {name}`"))),
        }
    };
    let none = workers
        .is_empty()
        .then(|| (Verdict::Warning, "there are none: register one with `yardmaster cluster add CONTEXT`".to_owned()));
    or_passed(workers.iter().filter_map(problem_of).chain(none).collect(), format!("ready: {}", workers.len()))
}

/// Reports objects with a false condition. A tenant's mistake is not a fault of the installation, so a namespaced
/// object gives only a warning.
async fn check_conditions<K: StaticKind>(
    client: &Client,
    conditions: impl Fn(&K) -> Option<&Vec<Condition>>,
) -> CheckResult {
    let objects = list_all::<K>(client, "").await?;
    let problem_of = |object: &Arc<K>| {
        let is_a_fault =
            |it: &&Condition| it.status == "False" && ["Ready", "Archiving", "Notifying"].contains(&&*it.type_);
        let verdict = if object.namespace().is_some() { Verdict::Warning } else { Verdict::Failed };
        Some((verdict, format!("{}: {}", object.key(), conditions(object)?.iter().find(is_a_fault)?.message)))
    };
    let healthy = if objects.is_empty() { "there are none".to_owned() } else { format!("healthy: {}", objects.len()) };
    or_passed(objects.iter().filter_map(problem_of).collect(), healthy)
}

async fn check_freezes(client: &Client) -> CheckResult {
    let freezes = list_all::<ReleaseFreeze>(client, "").await?;
    let active = freezes.iter().filter(|freeze| freeze.spec.is_active_at(Timestamp::now()));
    let describe = |freeze: &Arc<ReleaseFreeze>| {
        let caveat = if freeze.is_acknowledged() { "" } else { ". No hub has acknowledged it yet" };
        (Verdict::Warning, freeze.summary() + caveat)
    };
    or_passed(active.map(describe).collect(), "none is active now".to_owned())
}

async fn check_releases(client: &Client) -> CheckResult {
    let releases = client.objects::<ReleaseEvent>("").pages::<Arc<ReleaseEvent>>(retired::current()).all().await?;
    let stuck = releases.iter().filter(|release| Urgency::of(release) == Urgency::Stuck).count();
    let stuck = (stuck > 0).then(|| format!("stuck: {stuck}. See `yardmaster release list -A --attention`"));
    let unsent = releases.iter().flat_map(|it| it.notifications()).flat_map(|it| &it.pending);
    let unsent: BTreeSet<_> =
        unsent.filter_map(|it| Some(format!("cannot notify {}: {}", it.sink, it.error.as_ref()?))).collect();
    let mut lost = BTreeMap::<_, i64>::new();
    for loss in releases.iter().flat_map(|release| release.lost_notifications()) {
        *lost.entry(&loss.sink).or_default() += i64::from(loss.count);
    }
    let lost = lost.into_iter().map(|(sink, count)| {
        format!("notifications that sink {sink} never got: {count}. See the releases' status.lostNotifications")
    });
    let later = later_version_warning(&releases, |release| release.execution().is_from_a_later_version());
    let warnings = stuck.into_iter().chain(unsent).chain(lost).chain(later);
    // The leader's summary of failing watches omits those that only some stages need, so look at the releases too.
    let unwatched = releases.iter().find_map(|it| Some((it.key(), it.waiting().filter(|it| waits_for_a_watch(it))?)));
    let unwatched = unwatched.map(|(key, waiting)| (Verdict::Failed, format!("{key}: {}", waiting.message)));
    or_passed(
        unwatched.into_iter().chain(warnings.map(|why| (Verdict::Warning, why))).collect(),
        "none is stuck".to_owned(),
    )
}

async fn check_history(client: &Client) -> CheckResult {
    let bytes = history_size::estimate(client).await?;
    Ok(vec![judge_history(bytes, &list_all(client, "").await?)])
}

fn judge_history(bytes: u64, calendars: &[Arc<ReleaseCalendar>]) -> (Verdict, String) {
    let size = format!("releases, reports and actions take about {} MiB of etcd", bytes.div_ceil(1 << 20));
    if bytes <= history_size::WARN_AT_BYTES {
        return (Verdict::Passed, size);
    }
    let is_unlimited =
        |it: &&Arc<ReleaseCalendar>| it.spec.history.as_ref().is_none_or(|it| it.keep.is_none() && it.ttl.is_none());
    let unlimited = Vec::from_iter(calendars.iter().filter(is_unlimited).map(|calendar| calendar.key().to_string()));
    let more = if unlimited.len() > MAX_NAMED { ", …" } else { "" };
    let fix = match Vec::from_iter(unlimited.into_iter().take(MAX_NAMED)).join(", ") {
        names if names.is_empty() => "lower the limits in the calendars' spec.history".to_owned(),
        names => format!("add `history: {{ttl: 90d}}` to the spec of {names}{more}"),
    };
    (Verdict::Warning, format!("{size}, whose default quota is 2 GiB: {fix}"))
}

async fn check_status_versions<K: StaticKind>(client: &Client, is_later: impl Fn(&K) -> bool) -> CheckResult {
    let later = later_version_warning(&list_all::<K>(client, "").await?, is_later);
    or_passed(Vec::from_iter(later.map(|why| (Verdict::Warning, why))), "none is from a later version".to_owned())
}

fn later_version_warning<K: StaticKind>(objects: &[Arc<K>], is_later: impl Fn(&K) -> bool) -> Option<String> {
    let mut later = objects.iter().filter(|object| is_later(object));
    let first = later.next()?.key();
    let others = Some(later.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
    Some(format!(
        "a later version wrote {first}{}, which a hub of this version leaves alone: upgrade the hub and this program",
        others.unwrap_or_default()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_history_is_a_warning_that_names_the_calendars_without_a_limit() {
        let calendar = |name: &str, history: Value| {
            let spec = json!({"pipelines": [], "history": history});
            Arc::new(
                serde_json::from_value(json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec})).unwrap(),
            )
        };
        let calendars = [
            calendar("kept", json!({"keep": 9})),
            calendar("open", Value::Null),
            calendar("stored", json!({"bucket": "b"})),
        ];
        assert!(judge_history(512 << 20, &calendars).0 == Verdict::Passed);

        let (verdict, message) = judge_history(600 << 20, &calendars);
        assert!(verdict == Verdict::Warning && message.contains("600 MiB"), "{message}");
        assert!(message.ends_with("add `history: {ttl: 90d}` to the spec of shop/open, shop/stored"), "{message}");
        assert!(
            judge_history(600 << 20, &calendars[..1]).1.ends_with("lower the limits in the calendars' spec.history")
        );
    }
}
