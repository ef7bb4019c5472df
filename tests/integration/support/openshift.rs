//! A model of what OpenShift's default policy, the SecurityContextConstraints `restricted-v2`, does with a pod.

use serde_json::{Value, json};

use super::items;

/// Makes `helm template` see the API by which the chart knows OpenShift.
pub const HELM_FLAG: &str = "--api-versions=security.openshift.io/v1";

/// The start of the range that OpenShift has given to the namespace. No image's `/etc/passwd` has it.
pub const ASSIGNED_ID: u32 = 1_000_680_000;

const VOLUME_KINDS: [&str; 6] =
    ["configMap", "downwardAPI", "emptyDir", "persistentVolumeClaim", "projected", "secret"];

/// Returns a pod's spec with its assigned ids, or the field for which it is refused. This is stricter than OpenShift,
/// which also admits ids from the namespace's range: a manifest cannot know those.
pub fn admit(spec: &Value) -> Result<Value, String> {
    let containers = || items(&spec["initContainers"]).iter().chain(items(&spec["containers"]));
    let refuse_if = |is_wrong: bool, field: &str| if is_wrong { Err(field.to_owned()) } else { Ok(()) };
    for field in ["hostIPC", "hostNetwork", "hostPID"] {
        refuse_if(spec[field] == true, field)?;
    }
    for volume in items(&spec["volumes"]) {
        refuse_if(VOLUME_KINDS.iter().all(|kind| volume[kind].is_null()), "volumes")?;
    }
    for port in containers().flat_map(|container| items(&container["ports"])) {
        refuse_if(!port["hostPort"].is_null(), "hostPort")?;
    }
    for context in containers().chain([spec]).map(|owner| &owner["securityContext"]) {
        for field in ["runAsUser", "fsGroup", "seLinuxOptions"] {
            refuse_if(!context[field].is_null(), field)?;
        }
        for field in ["privileged", "allowPrivilegeEscalation"] {
            refuse_if(context[field] == true, field)?;
        }
        refuse_if(items(&context["capabilities"]["add"]).iter().any(|it| it != "NET_BIND_SERVICE"), "capabilities")?;
        refuse_if(
            context["seccompProfile"]["type"].as_str().is_some_and(|it| it != "RuntimeDefault"),
            "seccompProfile",
        )?;
    }
    let mut admitted = spec.clone();
    json_patch::merge(&mut admitted, &json!({"securityContext": {"runAsUser": ASSIGNED_ID, "fsGroup": ASSIGNED_ID}}));
    Ok(admitted)
}
