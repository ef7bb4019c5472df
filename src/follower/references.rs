//! What a run, a Pipeline or a Task refers to in its own namespace. Nothing here does I/O.
//!
//! Whatever has the wrong shape refers to nothing. It is for the worker to refuse.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::kind::{Kind, Reference, is_name};
use crate::runtime::object::text;
use crate::tekton;

/// Where a workspace, a volume or a source of a projection names an object.
const IN_A_VOLUME: [(Kind, &str); 4] = [
    (Kind::ConfigMap, "/configMap/name"),
    (Kind::Secret, "/secret/secretName"),
    (Kind::Secret, "/secret/name"),
    (Kind::Secret, "/csi/nodePublishSecretRef/name"),
];

const IN_A_VARIABLE: [(Kind, &str); 2] =
    [(Kind::ConfigMap, "/valueFrom/configMapKeyRef/name"), (Kind::Secret, "/valueFrom/secretKeyRef/name")];

/// Of a PipelineRun, in v1 or v1beta1, or of a Pipeline or a Task. No two of those share a field that is read here.
pub fn of(object: &Value) -> BTreeSet<Reference> {
    Found::within(object).into_iter().map(|(reference, _)| reference).collect()
}

/// Points the references that have one to their new names.
pub fn rename(object: &mut Value, names: &BTreeMap<Reference, String>) {
    for (reference, pointer) in Found::within(object) {
        if let Some((name, place)) = names.get(&reference).zip(object.pointer_mut(&pointer)) {
            *place = name.as_str().into();
        }
    }
}

/// Each method takes the JSON pointer of what it looks at.
struct Found<'a> {
    object: &'a Value,
    /// Each with the pointer of its name.
    references: Vec<(Reference, String)>,
}

impl Found<'_> {
    fn within(object: &Value) -> Vec<(Reference, String)> {
        let mut found = Found { object, references: Vec::new() };
        found.run("/spec");
        found.pipeline("/spec");
        found.task("/spec");
        found.references
    }

    fn run(&mut self, spec: &str) {
        self.pipeline_of(spec);
        self.items(spec, "/workspaces").for_each(|workspace| self.volume(&workspace));
        self.pod_template(&format!("{spec}/taskRunTemplate/podTemplate"));
        self.pod_template(&format!("{spec}/podTemplate"));
        for task in self.items(spec, "/taskRunSpecs") {
            self.pod_template(&format!("{task}/podTemplate"));
            self.pod_template(&format!("{task}/taskPodTemplate"));
        }
    }

    /// `user` is a run's spec, or a Pipeline's task that is itself a Pipeline. The parsers bound the depth.
    fn pipeline_of(&mut self, user: &str) {
        self.definition(Kind::Pipeline, &format!("{user}/pipelineRef"));
        self.pipeline(&format!("{user}/pipelineSpec"));
    }

    fn pipeline(&mut self, spec: &str) {
        for task in self.items(spec, "/tasks").chain(self.items(spec, "/finally")) {
            let reference = format!("{task}/taskRef");
            if !is_custom(at(self.object, &reference)) {
                self.definition(Kind::Task, &reference);
            }
            self.task(&format!("{task}/taskSpec"));
            self.pipeline_of(&task);
        }
    }

    fn task(&mut self, spec: &str) {
        self.items(spec, "/steps").for_each(|step| self.definition(Kind::StepAction, &format!("{step}/ref")));
    }

    /// With a resolver or a bundle, the name is not that of an object in the namespace.
    fn definition(&mut self, kind: Kind, reference: &str) {
        if ["/resolver", "/bundle"].iter().all(|field| text(at(self.object, reference), field).is_empty()) {
            self.named(reference, &[(kind, "/name")]);
        }
    }

    fn pod_template(&mut self, template: &str) {
        self.items(template, "/volumes").for_each(|volume| self.volume(&volume));
        self.items(template, "/env").for_each(|variable| self.named(&variable, &IN_A_VARIABLE));
        self.items(template, "/imagePullSecrets").for_each(|secret| self.named(&secret, &[(Kind::Secret, "/name")]));
    }

    fn volume(&mut self, volume: &str) {
        self.named(volume, &IN_A_VOLUME);
        self.items(volume, "/projected/sources").for_each(|source| self.named(&source, &IN_A_VOLUME));
    }

    fn named(&mut self, holder: &str, fields: &[(Kind, &str)]) {
        for (kind, field) in fields {
            let pointer = format!("{holder}{field}");
            let name = text(self.object, &pointer);
            self.references.extend(is_name(name).then(|| (Reference { kind: *kind, name: name.to_owned() }, pointer)));
        }
    }

    fn items(&self, holder: &str, field: &str) -> impl Iterator<Item = String> + use<> {
        let list = format!("{holder}{field}");
        (0..at(self.object, &list).as_array().map_or(0, Vec::len)).map(move |index| format!("{list}/{index}"))
    }
}

/// A ClusterTask, or a custom task that another controller runs.
fn is_custom(reference: &Value) -> bool {
    let group = text(reference, "/apiVersion").split('/').next().unwrap_or_default();
    !matches!(text(reference, "/kind"), "" | "Task") || !matches!(group, "" | tekton::GROUP)
}

fn at<'a>(value: &'a Value, pointer: &str) -> &'a Value {
    value.pointer(pointer).unwrap_or(&Value::Null)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(found: &BTreeSet<Reference>) -> String {
        found.iter().map(Reference::to_string).collect::<Vec<_>>().join(", ")
    }

    fn object(spec: &str) -> Value {
        serde_saphyr::from_str(&format!("spec: {{{spec}}}")).unwrap()
    }

    #[test]
    fn a_run_refers_to_its_definitions_workspaces_and_pod_templates() {
        let cases = [
            ("pipelineRef: {name: a}", "Pipeline a"),
            (
                "pipelineSpec: {tasks: [{taskRef: {name: a}}], finally: [{taskRef: {name: b, kind: Task}}]}",
                "Task a, Task b",
            ),
            ("pipelineSpec: {finally: [{taskSpec: {steps: [{ref: {name: a}}, {image: b}]}}]}", "StepAction a"),
            ("pipelineSpec: {tasks: [{pipelineSpec: {tasks: [{pipelineRef: {name: a}}]}}]}", "Pipeline a"),
            (
                "workspaces: [{secret: {secretName: a}}, {configMap: {name: a}}, {emptyDir: {}}]",
                "ConfigMap a, Secret a",
            ),
            (
                "workspaces: [{projected: {sources: [{secret: {name: a}}, {configMap: {name: b}}]}}]",
                "ConfigMap b, Secret a",
            ),
            ("workspaces: [{csi: {nodePublishSecretRef: {name: a}}}]", "Secret a"),
            ("taskRunTemplate: {podTemplate: {imagePullSecrets: [{name: a}, {name: a}]}}", "Secret a"),
            ("podTemplate: {volumes: [{name: v, configMap: {name: a.b}}]}", "ConfigMap a.b"),
            ("taskRunSpecs: [{podTemplate: {env: [{valueFrom: {secretKeyRef: {name: a}}}]}}]", "Secret a"),
            ("taskRunSpecs: [{taskPodTemplate: {env: [{valueFrom: {configMapKeyRef: {name: a}}}]}}]", "ConfigMap a"),
        ];
        for (spec, expected) in cases {
            assert_eq!(names(&of(&object(spec))), expected, "{spec}");
        }
    }

    #[test]
    fn what_is_elsewhere_or_misshapen_is_no_reference() {
        for spec in [
            "pipelineRef: {name: a, resolver: git}",
            "pipelineRef: {name: a, bundle: image}",
            "pipelineSpec: {tasks: [{taskRef: {name: a, kind: ClusterTask}}]}",
            "pipelineSpec: {tasks: [{taskRef: {name: a, kind: Task, apiVersion: example.dev/v1}}]}",
            "pipelineRef: {name: $(params.which)}",
            "pipelineRef: {name: ../secrets/a}",
            "pipelineRef: {name: 'a,metadata.namespace=b'}",
            "pipelineRef: a, workspaces: {secret: {secretName: a}}, podTemplate: [1], taskRunSpecs: [~, 2]",
            "params: [{name: a, value: {secret: {secretName: a}}}]",
        ] {
            assert_eq!(names(&of(&object(spec))), "", "{spec}");
        }
    }

    #[test]
    fn pipelines_and_tasks_lead_further() {
        assert_eq!(names(&of(&object("tasks: [{taskRef: {name: a}}]"))), "Task a");
        assert_eq!(names(&of(&object("steps: [{ref: {name: b}}]"))), "StepAction b");
    }

    #[test]
    fn renaming_changes_the_references_of_that_kind_and_no_other_text() {
        let spec = |name| format!("tasks: [{{name: a, taskRef: {{name: {name}}}}}, {{pipelineRef: {{name: a}}}}]");
        let mut pipeline = object(&spec("a"));
        rename(&mut pipeline, &[(Reference { kind: Kind::Task, name: "a".into() }, "a-1".into())].into());
        assert_eq!(pipeline, object(&spec("a-1")));
    }
}
