//! Reading the files in `deploy/`, and rendering the chart.

use std::path::{Path, PathBuf};

use serde_json::Value;
use yardmaster::sandbox::Tool;

use super::process::{command, ensure_tool, try_run};

pub const MANIFEST: &str = include_str!("../../../deploy/install.yaml");

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy").join(name)
}

pub fn read(name: &str) -> String {
    std::fs::read_to_string(path(name)).unwrap()
}

pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple::<Value>(yaml).unwrap().into_iter().filter(|object| !object.is_null()).collect()
}

pub fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
}

/// The chart's objects for these values, or helm's error message.
pub async fn render_chart(values: Value) -> Result<Vec<Value>, String> {
    render_chart_in("system", values).await
}

pub async fn render_chart_in(namespace: &str, values: Value) -> Result<Vec<Value>, String> {
    render_chart_with_flags(namespace, values, &[]).await
}

pub async fn render_chart_with_flags(namespace: &str, values: Value, flags: &[&str]) -> Result<Vec<Value>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, values.to_string()).unwrap();
    let mut helm = command(ensure_tool(Tool::HELM).await);
    helm.args(["template", "hub", "--namespace", namespace, "--kube-version=1.30.0"]).arg(path("chart"));
    Ok(documents(&try_run(helm.args(flags).arg("--values").arg(file.path())).await?))
}
