//! The PipelineRun that the hub creates on a worker.

use serde_json::{Map, Value, json};

use super::identity::RunIdentity;
use super::paths::{GROUP, VERSION, collection_path};
use super::provenance::{RECORD_DIGEST, RECORD_RUN};
use super::spec_status::PENDING;
use super::wire::KUEUE_QUEUE_LABEL;
use crate::api::names::abridge;
use crate::api::{PipelineRef, labels};
use crate::runtime::object::Key;

/// etcd's default limit on one request.
const MAX_BYTES: usize = 1536 << 10;

/// A PipelineRun with `spec.status: PipelineRunPending`, which makes it safe to create at any time, and more than once.
#[derive(Debug)]
pub struct RunManifest {
    /// The collection to create it in, which depends on its `apiVersion`.
    pub path: String,
    pub body: Value,
}

impl RunManifest {
    /// The document of a run of `pipeline`, ready for [`Self::new`].
    pub fn document_for_pipeline(pipeline: &PipelineRef, params: impl Iterator<Item = (String, Value)>) -> Value {
        let params: Vec<_> = params.map(|(name, value)| json!({"name": name, "value": value})).collect();
        json!({
            "apiVersion": format!("{GROUP}/{VERSION}"),
            "kind": "PipelineRun",
            "spec": {"pipelineRef": pipeline, "params": params},
        })
    }

    /// Makes the hub's run from the PipelineRun that a template rendered. Of its metadata, only labels and annotations
    /// are kept, so that a template can choose neither a namespace nor another release's identity.
    pub fn new(document: Value, key: &Key, identity: &RunIdentity) -> Result<Self, String> {
        let Value::Object(mut body) = document else {
            return Err("it must give one PipelineRun, with apiVersion, kind and spec".to_owned());
        };
        let version = tekton_version(&body)?;
        let Some(Value::Object(spec)) = body.get_mut("spec") else {
            return Err("its PipelineRun has no spec; add one".to_owned());
        };
        spec.insert("status".to_owned(), json!(PENDING));
        let user_metadata = body.remove("metadata").unwrap_or_default();
        let (all_labels, mut annotations) =
            (merge_metadata(&user_metadata, "labels", identity.labels())?, identity.annotations());
        annotations
            .extend(all_labels.get(KUEUE_QUEUE_LABEL).map(|queue| (labels::OWN_QUEUE.to_owned(), queue.clone())));
        let metadata = json!({
            "namespace": key.namespace,
            "name": key.name,
            "labels": all_labels,
            "annotations": merge_metadata(&user_metadata, "annotations", annotations)?,
            "finalizers": [labels::FINALIZER],
        });
        body.insert("metadata".to_owned(), metadata);
        body.remove("status");
        let body = Value::Object(body);
        match size_in_etcd(&body) {
            size if size > MAX_BYTES => {
                Err(too_large_message(&format!("it takes {size} bytes, and etcd holds 1.5 MiB")))
            }
            _ => Ok(Self { path: collection_path(version, &key.namespace, "pipelineruns"), body }),
        }
    }

    /// Marks on the run how much of it may go on record. The collector sees only the run, and not its template.
    pub fn marked_for_the_record(mut self, is_secret: bool) -> Self {
        if let Some(annotations) = self.body.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
            annotations.insert(labels::RECORD.to_owned(), json!(if is_secret { RECORD_DIGEST } else { RECORD_RUN }));
        }
        self
    }

    /// The body for a dry run that detects tekton-kueue. It lacks the template's own queue label, so the reply has that
    /// label only if the worker has added it.
    pub fn body_without_kueue_queue(&self) -> Value {
        let mut body = self.body.clone();
        for (field, key) in [("/metadata/labels", KUEUE_QUEUE_LABEL), ("/metadata/annotations", labels::OWN_QUEUE)] {
            body.pointer_mut(field).and_then(Value::as_object_mut).map(|all| all.remove(key));
        }
        body
    }
}

pub fn too_large_message(detail: &str) -> String {
    format!("its PipelineRun is too large for a worker ({detail}): shorten the params, or pass fewer of them")
}

/// The API server stores each `<`, `>` and `&` as an escape of six bytes.
fn size_in_etcd(body: &Value) -> usize {
    body.to_string().bytes().map(|byte| if b"<>&".contains(&byte) { 6 } else { 1 }).sum()
}

fn tekton_version(body: &Map<String, Value>) -> Result<&'static str, String> {
    if body.get("kind").and_then(Value::as_str) != Some("PipelineRun") {
        return Err("its kind must be PipelineRun".to_owned());
    }
    match body.get("apiVersion").and_then(Value::as_str) {
        Some("tekton.dev/v1") => Ok("v1"),
        Some("tekton.dev/v1beta1") => Ok("v1beta1"),
        _ => Err("its apiVersion must be tekton.dev/v1 or tekton.dev/v1beta1".to_owned()),
    }
}

/// Adds the user's labels or annotations to the hub's `entries`, except for those under the hub's prefix.
fn merge_metadata(
    metadata: &Value,
    field: &str,
    mut entries: Map<String, Value>,
) -> Result<Map<String, Value>, String> {
    let user_entries = match metadata.get(field) {
        None | Some(Value::Null) => return Ok(entries),
        Some(Value::Object(user_entries)) => user_entries,
        Some(_) => return Err(format!("its metadata.{field} must be a map")),
    };
    for (key, value) in user_entries.iter().filter(|(key, _)| !key.starts_with(labels::PREFIX)) {
        if !value.is_string() {
            return Err(format!("its metadata.{field} entry {:?} must be a string; quote it", abridge(key, 317)));
        }
        entries.insert(key.clone(), value.clone());
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tekton::Run;

    fn identity() -> RunIdentity {
        let [hub, cluster, key, stage, digest] = ["h", "eu", "k", "Deploy_Prod", "d"].map(String::from);
        let rollback = Some("undo".to_owned());
        RunIdentity {
            hub,
            cluster,
            key,
            owner: "r".repeat(253),
            stage,
            rollback,
            attempt: 2,
            round: 1,
            digest,
            ..RunIdentity::default()
        }
    }

    fn manifest_of(document: Value) -> Result<RunManifest, String> {
        RunManifest::new(document, &Key::new("team", "run"), &identity())
    }

    #[test]
    fn a_template_cannot_choose_the_runs_name_namespace_or_owner_or_start_it() {
        let manifest = manifest_of(json!({
            "apiVersion": "tekton.dev/v1beta1",
            "kind": "PipelineRun",
            "metadata": {
                "generateName": "mine-",
                "namespace": "kube-system",
                "labels": {"app": "shop", labels::KEY: "another"},
                "annotations": {labels::WITHDRAWN: "x"},
            },
            "spec": {"status": ""},
        }))
        .unwrap();

        assert_eq!(manifest.path, "/apis/tekton.dev/v1beta1/namespaces/team/pipelineruns");
        assert_eq!(manifest.body["metadata"]["labels"]["app"], "shop");
        assert_eq!(manifest.body["metadata"]["annotations"].get(labels::WITHDRAWN), None);
        let run: Run = serde_json::from_str(&manifest.body.to_string()).unwrap();
        assert_eq!(
            (run.key, run.identity, run.is_spec_pending, run.finalizer_index),
            (Key::new("team", "run"), identity(), true, Some(0))
        );
    }

    #[test]
    fn a_document_that_is_not_a_pipeline_run_is_refused_with_advice() {
        let run =
            |metadata| json!({"apiVersion": "tekton.dev/v1", "kind": "PipelineRun", "metadata": metadata, "spec": {}});
        let cases = [
            (json!("text"), "one PipelineRun"),
            (json!({"apiVersion": "v1", "kind": "Pod", "spec": {}}), "kind must be"),
            (json!({"apiVersion": "tekton.dev/v1/../..", "kind": "PipelineRun", "spec": {}}), "apiVersion must be"),
            (json!({"apiVersion": "tekton.dev/v1", "kind": "PipelineRun"}), "no spec"),
            (run(json!({"labels": ["a"]})), "must be a map"),
            (run(json!({"labels": {"replicas": 3}})), "\"replicas\" must be a string"),
        ];
        for (document, expected) in cases {
            let error = manifest_of(document).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
