//! What may go on record of a run that the hub created: the run itself, its digest, and its Pipeline's source.

use std::sync::Arc;

use ring::digest::{SHA256, digest};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::paths::{GROUP, VERSION};
use super::wire::Metadata;
use crate::api::names::{abridge, hex};
use crate::api::{CreatedRun, Omission, RefSource, labels, stored_size};

/// The values of the annotation [`labels::RECORD`].
pub(super) const RECORD_RUN: &str = "run";
pub(super) const RECORD_DIGEST: &str = "digest";

/// Half of what Kubernetes allows an object's annotations. With every character escaped, etcd still holds the report.
const MAX_RUN_BYTES: usize = 128 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Provenance {
    pub created: CreatedRun,
    /// The run as JSON, without its status. `None` if it is omitted, or was not asked for.
    pub json: Option<Arc<str>>,
    pub ref_source: Option<RefSource>,
}

impl Provenance {
    /// `None` for a run without the annotation [`labels::RECORD`], whose template may have come from a Secret.
    pub(super) fn new(
        metadata: &Metadata,
        spec: &RawValue,
        source: Option<RefSource>,
        wants_json: bool,
    ) -> Option<Self> {
        let is_secret = metadata.annotations.get(labels::RECORD)? != RECORD_RUN;
        let mut spec: Value = serde_json::from_str(spec.get()).ok()?;
        // The hub itself changes this field, to start and to cancel the run.
        spec.as_object_mut()?.remove("status");
        spec.sort_all_objects();
        let spec = to_raw_value(&spec).ok()?;
        let digest = format!("sha256:{}", hex(digest(&SHA256, spec.get().as_bytes()).as_ref()));

        let json = (wants_json && !is_secret).then(|| document(metadata, &spec));
        let is_too_large = json.as_ref().is_some_and(|json| json.len() > MAX_RUN_BYTES);
        let omitted = is_secret.then_some(Omission::Secret).or(is_too_large.then_some(Omission::TooLarge));
        Some(Self {
            created: CreatedRun { digest, omitted },
            json: json.filter(|_| omitted.is_none()).map(Arc::from),
            ref_source: source.map(|source| bounded(source, is_secret)).filter(|it| *it != RefSource::default()),
        })
    }

    pub(super) fn estimated_bytes(&self) -> usize {
        let source = self.ref_source.as_ref().map_or(0, |it| it.uri.len() + it.entry_point.len() + 1024);
        size_of::<Self>() + self.created.digest.len() + self.json.as_deref().map_or(0, str::len) + source
    }
}

/// The spec is most of a run, and is text already.
fn document(Metadata { namespace, name, labels, annotations, .. }: &Metadata, spec: &RawValue) -> String {
    let metadata = json!({"namespace": namespace, "name": name, "labels": labels, "annotations": annotations});
    format!(r#"{{"apiVersion":"{GROUP}/{VERSION}","kind":"PipelineRun","metadata":{metadata},"spec":{spec}}}"#)
}

/// The URI and the path repeat the resolver's params, which are part of the template.
fn bounded(RefSource { uri, digest, entry_point }: RefSource, is_secret: bool) -> RefSource {
    // A character takes at most six bytes in etcd.
    let cut = |text: String, max: usize| if stored_size(&text) <= max { text } else { abridge(&text, max / 6) };
    let digest = digest.into_iter().take(2).map(|(algorithm, value)| (cut(algorithm, 32), cut(value, 136))).collect();
    match is_secret {
        true => RefSource { digest, ..RefSource::default() },
        false => RefSource { uri: cut(uri, 512), digest, entry_point: cut(entry_point, 256) },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn provenance(record: Option<&str>, spec: &str, uri: &str) -> Option<Provenance> {
        let annotations = Value::from_iter(record.map(|record| (labels::RECORD, record)));
        let metadata = serde_json::from_value(json!({"name": "a", "annotations": annotations})).unwrap();
        let source = json!({"uri": uri, "digest": {"sha1": "f99d"}, "entryPoint": "hidden.yaml"});
        let spec = RawValue::from_string(spec.to_owned()).unwrap();
        Provenance::new(&metadata, &spec, serde_json::from_value(source).unwrap(), true)
    }

    #[test]
    fn the_digest_is_that_of_the_sorted_spec_whether_or_not_the_run_has_started() {
        let digest_of = |spec| provenance(Some("run"), spec, "").unwrap().created.digest;
        assert_eq!(digest_of("{}"), "sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a");
        assert_eq!(digest_of(r#"{"b": 1, "status": "PipelineRunPending", "a": 2}"#), digest_of(r#"{"a":2,"b":1}"#));
        assert_ne!(digest_of(r#"{"a":2}"#), digest_of(r#"{"a":3}"#));
    }

    #[test]
    fn only_digests_are_kept_of_a_run_that_is_not_known_to_be_free_of_secrets() {
        let spec = r#"{"params": "hidden"}"#;
        assert_eq!(provenance(None, spec, "hidden"), None);
        for record in ["digest", "something else"] {
            let kept = provenance(Some(record), spec, "hidden").unwrap();
            assert!(!format!("{kept:?}").contains("hidden"), "{kept:?}");
            assert_eq!(json!([kept.created.omitted, kept.ref_source]), json!(["Secret", {"digest": {"sha1": "f99d"}}]));
        }
        let kept = provenance(Some("run"), spec, "git+https://a.test").unwrap();
        assert_eq!(serde_json::from_str::<Value>(&kept.json.unwrap()).unwrap()["spec"]["params"], "hidden");
        assert_eq!(kept.ref_source.unwrap().uri, "git+https://a.test");
    }

    #[test]
    fn a_huge_run_leaves_only_its_digest() {
        let huge = "<".repeat(MAX_RUN_BYTES);
        let kept = provenance(Some("run"), &json!({"params": huge}).to_string(), &huge).unwrap();
        assert_eq!((kept.created.omitted, &kept.json), (Some(Omission::TooLarge), &None));
        assert!(kept.estimated_bytes() < 2048);
    }
}
