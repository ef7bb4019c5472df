//! The keys of every label, annotation and finalizer that the hub reads or writes.

/// What all of the hub's keys start with.
pub const PREFIX: &str = "yardmaster.dev/";

/// Label: on a Secret, the worker that it registers; on a run or report, the worker that runs it.
pub const CLUSTER: &str = "yardmaster.dev/cluster";
/// Label on a run: the hub that dispatched it.
pub const HUB: &str = "yardmaster.dev/hub";
/// Label on a run: its release's `status.key`.
pub const KEY: &str = "yardmaster.dev/key";
/// The object name of a run's release. The annotation has it whole, and the label has it cut to fit.
pub const RELEASE: &str = "yardmaster.dev/release";
/// Label on a report: its `ReportSource`, cut to fit.
pub const SOURCE: &str = "yardmaster.dev/source";
/// Label on a `WorkerCluster` or a `BackupBucket`: the `--shard` key of the hub instance that serves it.
pub const SHARD: &str = "yardmaster.dev/shard";
/// Label that lets other namespaces use a calendar, or the templates in a ConfigMap or Secret.
pub const SHARED: &str = "yardmaster.dev/shared";
/// Label that lets the hub copy an object to the workers whose runs refer to it.
pub const FOLLOW: &str = "yardmaster.dev/follow";
/// Label on a follower's copy: the hub that made it. Tekton passes a Pipeline's labels and annotations on to its runs,
/// so the keys on a copy must differ from those on a run.
pub const COPIED_BY: &str = "yardmaster.dev/copied-by";

/// Label on a release: the `ReleaseSchedule` that created it.
pub const SCHEDULE: &str = "yardmaster.dev/schedule";
/// Label on an object while a restore is under way: the snapshot's name. The hub's watches leave such objects out.
pub const RESTORING: &str = "yardmaster.dev/restoring";
/// Label on a Secret in the hub's namespace: it has the templates of the `ReleaseRevision` with the same name.
pub const REVISION: &str = "yardmaster.dev/revision";
/// Label on a restored release or schedule: the snapshot's name, or `recreated`. Nothing starts until a user removes
/// it.
pub const HELD: &str = "yardmaster.dev/held";
/// Label on a finished release that no other needs: its release name. On such a release's reports and actions: its
/// object name. The hub keeps none of these objects in memory.
pub const RETIRED: &str = "yardmaster.dev/retired";

/// Annotation on a retired release: a digest of the address of the bucket that has its archive record.
pub const ARCHIVED: &str = "yardmaster.dev/archived";
/// Annotation on the ConfigMap with the hub's id: the last snapshot whose restore completed.
pub const RESTORED_FROM: &str = "yardmaster.dev/restored-from";
/// Annotation on a Namespace: the namespaces whose releases may wait for its releases, with commas between, or `*`.
pub const ALLOW_RUN_AFTER: &str = "yardmaster.dev/allow-run-after";
/// Annotation on a release: the `--id` that it was created with.
pub const ID: &str = "yardmaster.dev/id";
/// Annotation on a sealed release: its object name. A release with this and no status was re-created from a backup.
pub const SEALED: &str = "yardmaster.dev/sealed";
/// Annotation on a restored action: its original UID, by which its release's `status.actions` lists it.
pub const FIRST_UID: &str = "yardmaster.dev/first-uid";
/// Annotation on a run: its stage.
pub const STAGE: &str = "yardmaster.dev/stage";
/// Annotation on a run: which attempt at its stage it is, from 1.
pub const ATTEMPT: &str = "yardmaster.dev/attempt";
/// Annotation on a run of a stage with several runs: its replica number, from 0.
pub const REPLICA: &str = "yardmaster.dev/replica";
/// Annotation on a release: the hub neither places nor moves any of its runs.
pub const NO_SCHEDULING: &str = "yardmaster.dev/no-scheduling";
/// Annotation on a release: the workers that placement must avoid, each until a given time.
pub const EVICT: &str = "yardmaster.dev/evict";
/// Annotation on a rollback's run: its template. [`STAGE`] is then the stage that it undoes.
pub const ROLLBACK: &str = "yardmaster.dev/rollback";
/// On a shared stage's run, in place of [`RELEASE`]: its `ReleaseGroup`.
pub const GROUP: &str = "yardmaster.dev/group";
/// Annotation on a run: its calendar.
pub const CALENDAR: &str = "yardmaster.dev/calendar";
/// Annotation on a run: its release's release name. Later releases of that name wait until the run has ended.
pub const RELEASE_NAME: &str = "yardmaster.dev/release-name";
/// Annotation on a run: its owner's `status.round`.
pub const ROUND: &str = "yardmaster.dev/round";
/// Annotation on a run: a digest of everything that it was made from.
pub const DIGEST: &str = "yardmaster.dev/digest";
/// Annotation on a run: what its report may keep of it. That is `run`, or `digest` if its template is from a Secret.
pub const RECORD: &str = "yardmaster.dev/record";
/// Annotation on a report: its run as it was created, in JSON. The hub's caches drop it.
pub const CREATED_RUN: &str = "yardmaster.dev/created-run";
/// Annotation on a release: when its change was committed, in RFC 3339. Its lead time counts from then.
pub const COMMIT_TIME: &str = "yardmaster.dev/commit-time";
/// Annotation on a run that the hub cancelled before it started.
pub const WITHDRAWN: &str = "yardmaster.dev/withdrawn";
/// Annotation on a run that the hub cancelled because Tekton did not end it at its timeout.
pub const TIMED_OUT: &str = "yardmaster.dev/timed-out";
/// Annotation on a run whose template names a Kueue queue for its pods.
pub const OWN_QUEUE: &str = "yardmaster.dev/own-queue";
/// Annotation on a run that a `ReportSource` collects: when its final report was stored.
pub const COLLECTED: &str = "yardmaster.dev/collected";
/// Annotation on a restored `WorkerCluster`, until the hub sees its Secret. Without it, the hub would delete the worker
/// for having no Secret.
pub const AWAITS_SECRET: &str = "yardmaster.dev/awaits-secret";
/// Annotation on a `WorkerCluster` that the hub created: the Secret that registered it.
pub const REGISTERED_BY: &str = "yardmaster.dev/registered-by";
/// Annotation on a `WorkerCluster`: who paused it, by that person's own account.
pub const PAUSED_BY: &str = "yardmaster.dev/paused-by";
/// Annotation on a `WorkerCluster`: why it was paused.
pub const PAUSE_REASON: &str = "yardmaster.dev/pause-reason";
/// Annotation on a `WorkerCluster`: the `<uid>/<generation>` that [`PAUSED_BY`] and [`PAUSE_REASON`] are about.
pub const PAUSED_GENERATION: &str = "yardmaster.dev/paused-generation";
/// Annotation on a `WorkerCluster`: which of its labels came from its Secret.
pub const COPIED_LABELS: &str = "yardmaster.dev/copied-labels";
/// Annotation on a `WorkerCluster`: the `spec.namespaces` that last came from its Secret.
pub const COPIED_NAMESPACES: &str = "yardmaster.dev/copied-namespaces";
/// Annotation on a follower's copy: the namespace and name under which the hub created it.
pub const COPY_OF: &str = "yardmaster.dev/copy-of";
/// Annotation on a follower's copy: the original's `resourceVersion`.
pub const COPIED_VERSION: &str = "yardmaster.dev/copied-version";
/// Annotation on a follower's copy: the attempts that still need it.
pub const NEEDED_BY: &str = "yardmaster.dev/needed-by";

/// Finalizer that keeps a run on its worker until the hub has stored the outcome.
pub const FINALIZER: &str = "yardmaster.dev/outcome";
/// Finalizer on a sealed release, until it has ended, its `DeploymentRecord` is written, and its notifications are
/// sent.
pub const RELEASE_FINALIZER: &str = "yardmaster.dev/release";
/// Finalizer on a sealed release whose calendar has a `history.bucket`, until it has ended and is archived.
pub const ARCHIVE_FINALIZER: &str = "yardmaster.dev/archive";
pub const RELEASE_FINALIZERS: [&str; 2] = [RELEASE_FINALIZER, ARCHIVE_FINALIZER];
/// Finalizer on a `BackupBucket` and on its Secret, while either is needed.
pub const BUCKET_FINALIZER: &str = "yardmaster.dev/bucket";

/// Whether the object has the label [`SHARED`], with the value `true`.
pub fn is_shared(metadata: &kube::api::ObjectMeta) -> bool {
    metadata.labels.as_ref().and_then(|labels| labels.get(SHARED)).is_some_and(|value| value == "true")
}

/// Whether a Namespace's annotation [`ALLOW_RUN_AFTER`] lets the releases of the namespace `other` wait for its own.
pub fn allows_run_after(metadata: &kube::api::ObjectMeta, other: &str) -> bool {
    let list = metadata.annotations.as_ref().and_then(|annotations| annotations.get(ALLOW_RUN_AFTER));
    list.is_some_and(|list| list.split([',', ' ', '\n']).any(|name| name == "*" || name == other))
}
