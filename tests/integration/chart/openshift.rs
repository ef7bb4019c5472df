//! The pods' user and groups, on OpenShift and elsewhere.

use serde_json::json;

use super::{DEPLOYMENTS, pod_template, values_with};
use crate::support::deploy::{MANIFEST, documents, render_chart, render_chart_with_flags};
use crate::support::openshift::{HELM_FLAG, admit};

#[tokio::test]
async fn openshift_admits_every_pod_if_the_chart_detects_it_or_is_told() {
    let refused = Err("runAsUser".to_owned());
    for (value, flags, expected) in [
        (json!("auto"), &[HELM_FLAG][..], Ok(())),
        (json!(true), &[], Ok(())),
        (json!("auto"), &[], refused.clone()),
        (json!(false), &[HELM_FLAG], refused),
    ] {
        let values = values_with(json!({"openShift": value, "tunnels": {"tlsSecretName": "tls"}}));
        let objects = render_chart_with_flags("system", values, flags).await.unwrap();
        for name in DEPLOYMENTS {
            assert_eq!(admit(&pod_template(&objects, name)["spec"]).map(drop), expected, "{name} {value} {flags:?}");
        }
    }
}

#[test]
fn openshift_admits_the_plain_manifest_without_the_lines_that_the_docs_remove() {
    let kept = Vec::from_iter(MANIFEST.lines().filter(|line| !line.ends_with(": 65532")));
    admit(&pod_template(&documents(&kept.join("\n")), "yardmaster")["spec"]).unwrap();
}

#[tokio::test]
async fn an_id_in_the_values_replaces_only_its_own_default() {
    let values = json!({"podSecurityContext": {"runAsUser": 1234, "fsGroup": 0}});
    let objects = render_chart(values_with(values)).await.unwrap();
    for name in DEPLOYMENTS {
        let context = &pod_template(&objects, name)["spec"]["securityContext"];
        assert_eq!([&context["runAsUser"], &context["runAsGroup"], &context["fsGroup"]], [1234, 65532, 0]);
    }
}
