//! Tests of the snapshot format, stored in a folder, and of how a restore rewrites objects.

use age::secrecy::ExposeSecret;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::rewrite::{Relations, rewrite_for_restore};
use super::writer::{PART_BYTES, SnapshotWriter};
use super::*;
use crate::api::{Provider, ProviderKind, Retention, labels};
use crate::backup::{Error, Storage, StorageAccess, layout};

fn storage() -> (TempDir, Storage) {
    let folder = TempDir::new().unwrap();
    let path = Some(folder.path().display().to_string());
    let provider = Provider { kind: ProviderKind::Filesystem, path, prefix: Some("a/b".into()), ..Provider::default() };
    (folder, Storage::open(&StorageAccess { provider, credentials: None }).unwrap())
}

fn at(hour: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_hours(hour)
}

fn object(name: &str, data: &str) -> Value {
    json!({"metadata": {"namespace": "team", "name": name}, "data": {"text": data}})
}

async fn write(
    storage: &Storage,
    hour: i64,
    schedule: Option<&str>,
    objects: &[(&str, Value)],
    to: &Recipients,
) -> Snapshot {
    let (hub, name) = ("hub".to_owned(), layout::snapshot_name(at(hour), "abcdef"));
    let manifest = json!({
        "name": name, "hub": hub, "namespace": "home", "time": at(hour), "version": "1", "schedule": schedule,
        "parts": [],
    });
    let mut writer = SnapshotWriter::new(storage, to, serde_json::from_value(manifest).unwrap());
    for (kind, object) in objects {
        writer.add(kind, object).await.unwrap();
    }
    writer.finish().await.unwrap();
    Snapshot { hub, name }
}

async fn small(storage: &Storage, hour: i64, schedule: Option<&str>) -> Snapshot {
    write(storage, hour, schedule, &[("ConfigMap", object("a", "x"))], &Recipients::default()).await
}

#[tokio::test]
async fn many_objects_make_more_parts_and_not_larger_ones() {
    let ((_folder, storage), text) = (storage(), "x".repeat(PART_BYTES / 4));
    let objects: Vec<_> = (0..9).map(|number| ("ConfigMap", object(&number.to_string(), &text))).collect();
    let snapshot = write(&storage, 0, None, &objects, &Recipients::default()).await;
    let manifest = snapshot.manifest(&storage).await.unwrap().unwrap();
    assert_eq!(manifest.parts.iter().map(|part| part.objects).collect::<Vec<_>>(), [4, 4, 1]);
    assert_eq!(snapshot.read(&storage, &manifest.parts[2], None).await.unwrap(), [objects[8].1.clone()]);
}

#[tokio::test]
async fn verify_detects_a_changed_byte_and_a_truncated_file() {
    let (_folder, storage) = storage();
    let snapshot = small(&storage, 0, None).await;
    for path in [layout::MANIFEST.to_owned(), layout::part(1, false)].map(|file| snapshot.path(&file)) {
        let intact = storage.get(&path).await.unwrap().unwrap();
        for position in (0..intact.len()).step_by(7) {
            let mut changed = intact.to_vec();
            changed[position] ^= 1;
            for damaged in [changed, intact[..position].to_vec()] {
                storage.put(&path, damaged).await.unwrap();
                let verdict = snapshot.verify(&storage, None).await;
                assert!(matches!(verdict, Err(Error::Damaged(..))), "{path} at {position}: {verdict:?}");
            }
        }
        storage.put(&path, intact).await.unwrap();
    }
    snapshot.verify(&storage, None).await.unwrap();
}

#[tokio::test]
#[expect(deprecated, reason = "classic keys must work too")]
async fn secrets_open_only_with_one_of_their_keys_of_either_kind() {
    let (classic, modern) = (age::x25519::Identity::generate(), age::pq::Identity::generate());
    let keys = [
        (classic.to_public().to_string(), classic.to_string().expose_secret().to_owned()),
        (modern.to_public().to_string(), modern.to_string().expose_secret().to_owned()),
    ];
    for ((public, private), (_, other)) in [(&keys[0], &keys[1]), (&keys[1], &keys[0])] {
        let ((_folder, storage), secret) = (storage(), object("s", "hidden"));
        let recipients = Recipients::parse(std::slice::from_ref(public)).unwrap();
        let snapshot = write(&storage, 0, None, &[("Secret", secret.clone())], &recipients).await;
        let part = &snapshot.verify(&storage, None).await.unwrap().parts[0];
        let open = async |key| snapshot.read(&storage, part, Some(&Identities::parse(key).unwrap())).await;
        assert_eq!(open(private).await.unwrap(), [secret]);
        assert!(open(other).await.unwrap_err().to_string().contains("another key"));
        assert!(!Recipients::parse(std::slice::from_ref(private)).err().unwrap().contains(private));
    }
    assert!(Recipients::parse(&keys.map(|(public, _)| public)).err().unwrap().contains("use one kind"));
}

#[tokio::test]
async fn pruning_spares_the_newest_good_snapshot_those_of_others_and_one_that_may_be_under_way() {
    let (_folder, storage) = storage();
    let mut all = Vec::new();
    for (hour, schedule) in [(1, "s"), (2, ""), (3, "other"), (4, "s"), (5, "s"), (6, "s"), (99, "s")] {
        all.push(small(&storage, hour, Some(schedule).filter(|name| !name.is_empty())).await);
    }
    for unfinished in [&all[3], &all[6]] {
        storage.delete(&unfinished.path(layout::MANIFEST)).await.unwrap();
    }
    storage.put(&all[5].path(&layout::part(1, false)), "rot").await.unwrap();

    let deleted = prune(&storage, "hub", "s", (Retention::default(), &TimeZone::UTC), at(100)).await.unwrap();

    assert_eq!(
        (deleted, list(&storage, None).await.unwrap()),
        (2, [1, 2, 4, 5, 6].map(|index| all[index].clone()).into())
    );
    let (intact, faults) = verify_all(&storage, "hub").await.unwrap();
    assert_eq!((intact, faults.len()), (3, 1));
}

fn stored(spec: Value, status: Value) -> Value {
    let metadata = json!({
        "namespace": "team", "name": "a", "uid": "old", "resourceVersion": "7", "finalizers": ["x/y"],
        "creationTimestamp": "1970-01-01T01:00:00Z",
    });
    let mut object = json!({"metadata": metadata, "spec": spec, "status": status});
    object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    object
}

#[test]
fn a_release_that_could_still_start_a_run_is_restored_as_held() {
    let pending_rollbacks = json!([{"stage": "s", "template": "t", "cluster": "eu"}]);
    let cases = [
        (json!({"phase": "Completed"}), "Completed", false),
        (json!({"phase": "Failed"}), "Running", true),
        (json!({"phase": "Failed", "rollbacksOwed": pending_rollbacks}), "Completed", true),
        (json!({"phase": "Running"}), "Completed", true),
        (Value::Null, "Completed", true),
    ];
    for (status, phase, is_held) in cases {
        let group =
            json!({"metadata": {}, "spec": {"calendar": "c", "group": "g", "number": 1}, "status": {"phase": phase}});
        let relations = Relations { group: serde_json::from_value(group).unwrap(), ..Relations::default() };
        let rewritten = rewrite_for_restore(
            "ReleaseEvent",
            stored(json!({"calendar": "c"}), status.clone()),
            &relations,
            "s",
            at(2),
        );
        assert_eq!(rewritten["metadata"]["labels"][labels::HELD].is_string(), is_held, "{status}");
        assert_eq!([&rewritten["metadata"]["uid"], &rewritten["metadata"]["finalizers"]], [&Value::Null; 2]);
    }
}

#[test]
fn a_release_without_a_status_keeps_its_run_names_and_its_order_of_arrival() {
    let rewritten = rewrite_for_restore(
        "ReleaseEvent",
        stored(json!({"calendar": "c"}), Value::Null),
        &Relations::default(),
        "s",
        at(2),
    );
    assert_eq!(rewritten["status"], json!({"key": "old", "firstSeen": at(1), "arrival": 7, "restored": at(2)}));
}

#[test]
fn a_sealed_release_keeps_its_annotation_and_our_finalizers_and_is_recreated_only_without_a_status() {
    for (status, recreated) in [(json!({"phase": "Running"}), Value::Null), (Value::Null, json!(true))] {
        let mut release = stored(json!({"calendar": "c"}), status);
        release["metadata"]["annotations"] = json!({labels::SEALED: "a"});
        release["metadata"]["finalizers"] = json!(["x/y", labels::RELEASE_FINALIZER, labels::ARCHIVE_FINALIZER]);
        let rewritten = rewrite_for_restore("ReleaseEvent", release, &Relations::default(), "s", at(2));
        assert_eq!(rewritten["metadata"]["annotations"][labels::SEALED], "a");
        assert_eq!(rewritten["metadata"]["finalizers"], json!(labels::RELEASE_FINALIZERS));
        assert_eq!(rewritten["status"]["recreated"], recreated);
    }
}

#[test]
fn an_undecided_action_gets_the_decision_in_its_releases_status_or_is_refused() {
    for (uid, phase) in [("old", "Applied"), ("another", "Refused")] {
        let record = json!({"name": "a", "uid": uid, "action": "Cancel", "by": "ann", "time": at(1)});
        let release = stored(json!({"calendar": "c"}), json!({"actions": [record]}));
        let relations = Relations { release: serde_json::from_value(release).unwrap(), ..Relations::default() };
        let rewritten = rewrite_for_restore("ReleaseAction", stored(json!({}), Value::Null), &relations, "s", at(2));
        assert_eq!(rewritten["status"]["phase"], phase);
    }
}

#[test]
fn a_restored_freeze_is_yet_to_be_acknowledged() {
    let freeze = stored(json!({"hard": true}), json!({"observedGeneration": 1}));
    let rewritten = rewrite_for_restore("ReleaseFreeze", freeze, &Relations::default(), "s", at(2));
    assert_eq!((&rewritten["spec"], rewritten.get("status")), (&json!({"hard": true}), None));
}
