//! Checking documents, and collecting their objects into the preview's [`Scenario`].

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::documents::Document;
use super::metadata;
use super::problem::Problem;
use super::schema::{self, KindSchema};
use crate::api::names::is_short_object_name;
use crate::api::{
    BackupSchedule, ReleaseCalendar, ReleaseCalendarSpec, ReleaseEvent, ReleaseSchedule, WorkerCluster, labels,
};
use crate::operations::lookup::suggestion;
use crate::operations::preflight::needs_an_author;
use crate::release::calendar_of;
use crate::release::preview::Scenario;
use crate::runtime::object::{Key, Object};
use crate::schedule::{self, Cron};
use crate::tekton::unknown_run_fields;

const API_VERSION: &str = "yardmaster.dev/v1alpha1";

/// The kinds of Kubernetes' core group that a preview reads.
const CORE_KINDS: [&str; 3] = ["ConfigMap", "Secret", "Namespace"];

/// The document of each object, by kind and key.
pub type Origins<'a> = BTreeMap<(String, Key), &'a Document>;

pub struct Loader<'a> {
    pub scenario: Scenario,
    pub origins: Origins<'a>,
    pub problems: Vec<Problem>,
    namespace: String,
    kinds: BTreeMap<String, KindSchema>,
}

impl<'a> Loader<'a> {
    /// `namespace` is for the objects that name none.
    pub fn new(scenario: Scenario, namespace: String) -> Self {
        Self { scenario, origins: Origins::new(), problems: Vec::new(), namespace, kinds: schema::schemas_by_kind() }
    }

    /// Adds the document's object or its problems. Kinds that do not affect releases are ignored.
    pub fn add(&mut self, document: &'a Document) {
        let (version, kind) = (document.text("/apiVersion"), document.text("/kind"));
        let is_namespaced = match (self.kinds.get(kind), version.split('/').next()) {
            _ if !document.value.is_object() || kind.is_empty() || version.is_empty() => {
                let message = "this is not a Kubernetes object: it needs an apiVersion and a kind";
                return self.problems.push(document.problem("", message));
            }
            (Some(ours), _) if version == API_VERSION => {
                let violations = ours.violations(&document.value);
                if !violations.is_empty() {
                    return self
                        .problems
                        .extend(violations.into_iter().map(|(field, why)| document.problem(&field, why)));
                }
                ours.is_namespaced
            }
            (Some(_), Some(group)) if resembles_our_api_group(group) => {
                return self.problems.push(document.problem("apiVersion", format!("it must be {API_VERSION}")));
            }
            (None, Some("yardmaster.dev")) => {
                let message = format!("there is no such kind{}", kind_suggestion(kind, self.kinds.keys()));
                return self.problems.push(document.problem("kind", message));
            }
            (_, Some("v1")) if CORE_KINDS.contains(&kind) => kind != "Namespace",
            (_, Some("v1")) if let Some(meant) = CORE_KINDS.iter().find(|core| is_misspelling_of(kind, core)) => {
                return self
                    .problems
                    .push(document.problem("kind", format!("there is no such kind; did you mean {meant}?")));
            }
            (_, Some("tekton.dev")) if kind == "Pipeline" => {
                let spec = document.value.get("spec").cloned().unwrap_or_default();
                return drop(self.scenario.pipelines.insert(document.text("/metadata/name").to_owned(), spec));
            }
            _ => return,
        };
        let added =
            self.register_as_new(document, is_namespaced).and_then(|object| self.add_to_scenario(document, object));
        self.problems.extend(added.err());
    }

    /// Records the document in `origins`, and returns its object as if it were just created: without what an API server
    /// or a hub wrote.
    fn register_as_new(&mut self, document: &'a Document, is_namespaced: bool) -> Result<Value, Problem> {
        let (kind, mut object) = (document.text("/kind").to_owned(), document.value.clone());
        metadata::check(document)?;
        let given: ObjectMeta =
            deserialize(document, "metadata", object.get("metadata").cloned().unwrap_or(json!({})))?;
        let namespace = given.namespace.filter(|name| !name.is_empty()).unwrap_or(self.namespace.clone());
        let key = |name: &str| (kind.clone(), Key::new(if is_namespaced { &namespace } else { "" }, name));
        let generated =
            |prefix| (1..).map(|number| format!("{prefix}{number}")).find(|it| !self.origins.contains_key(&key(it)));
        let name = given.name.or(given.generate_name.as_ref().and_then(generated)).unwrap_or_default();
        if !metadata::is_dns_subdomain(&name) {
            return Err(
                document.problem("metadata.name", "give it a name of lower-case letters, digits, dashes and dots")
            );
        } else if let Some(earlier) = self.origins.insert(key(&name), document) {
            return Err(document.problem("metadata.name", format!("{} defines it too: remove one", earlier.file)));
        }
        let metadata = ObjectMeta {
            name: Some(name),
            namespace: is_namespaced.then_some(namespace),
            generate_name: given.generate_name,
            labels: given.labels,
            annotations: given
                .annotations
                .map(|all| all.into_iter().filter(|(key, _)| key != labels::SEALED).collect()),
            ..ObjectMeta::default()
        };
        if let Some(fields) = object.as_object_mut() {
            fields.insert("metadata".to_owned(), json!(metadata));
            fields.retain(|field, _| field != "status" || kind == "WorkerCluster");
        }
        Ok(object)
    }

    fn add_to_scenario(&mut self, document: &'a Document, object: Value) -> Result<(), Problem> {
        let scenario = &mut self.scenario;
        match document.text("/kind") {
            "ReleaseEvent" => scenario.releases.push(deserialize(document, "", object)?),
            "ReleaseCalendar" => {
                let calendar: ReleaseCalendar = deserialize(document, "", object)?;
                self.problems.extend(run_field_problems(document, &calendar.spec));
                scenario.calendars.push(calendar);
            }
            "ReleaseFreeze" => scenario.freezes.push(deserialize(document, "", object)?),
            "PlacementPolicy" => scenario.policies.push(deserialize(document, "", object)?),
            "ClusterPlacementPolicy" => scenario.cluster_policies.push(deserialize(document, "", object)?),
            "SchedulingProfile" => scenario.profiles.push(deserialize(document, "", object)?),
            "SchedulerWebhook" => scenario.webhooks.push(deserialize(document, "", object)?),
            "Namespace" => scenario.namespaces.push(deserialize(document, "", object)?),
            "ConfigMap" => scenario.config_maps.push(deserialize(document, "", object)?),
            "WorkerCluster" => {
                let mut worker: WorkerCluster = deserialize(document, "", object)?;
                worker.status.iter_mut().for_each(|status| status.conditions.clear());
                scenario.workers.push(worker);
            }
            "Secret" => {
                // The parser's message would quote the secret value.
                let secret = serde_json::from_value::<Secret>(object);
                let mut secret = secret.map_err(|_| document.problem("data", "its values must be base64"))?;
                let plain = secret.string_data.take().into_iter().flatten();
                secret.data.get_or_insert_default().extend(plain.map(|(key, text)| (key, ByteString(text.into()))));
                scenario.secrets.push(secret);
            }
            "ReleaseSchedule" => return self.add_next_scheduled_release(document, &deserialize(document, "", object)?),
            "BackupSchedule" => return check_cron_expressions(document, &deserialize(document, "", object)?),
            _ => {}
        }
        Ok(())
    }

    fn add_next_scheduled_release(
        &mut self,
        document: &'a Document,
        schedule: &ReleaseSchedule,
    ) -> Result<(), Problem> {
        let cron = schedule::cron_of(schedule).map_err(|why| document.problem("spec.schedule", why))?;
        if let Some(slot) = cron.after(self.scenario.start).filter(|_| !schedule.spec.suspend) {
            let mut release = schedule::release_for_slot(schedule, &format!("{}-next", schedule.name_any()), slot);
            release.metadata.creation_timestamp = Some(Time(slot));
            self.origins.insert(("ReleaseEvent".to_owned(), release.key()), document);
            self.scenario.releases.push(release);
        }
        Ok(())
    }

    /// Adds the namespaces and the workers that the files only imply. Returns the workers that it had to assume.
    pub fn add_implied_objects(&mut self) -> BTreeSet<String> {
        let scenario = &mut self.scenario;
        let known: BTreeSet<_> = scenario.namespaces.iter().map(ResourceExt::name_any).collect();
        let used: BTreeSet<_> = scenario.releases.iter().filter_map(ResourceExt::namespace).collect();
        scenario.namespaces.extend(
            used.difference(&known).map(|name| Namespace { metadata: metadata_named(name), ..Default::default() }),
        );
        for namespace in &mut scenario.namespaces {
            let name = namespace.name_any();
            namespace.labels_mut().insert("kubernetes.io/metadata.name".to_owned(), name);
        }

        for secret in &scenario.secrets {
            let mut labels = secret.labels().clone();
            let name =
                labels.remove(labels::CLUSTER).filter(|name| scenario.workers.iter().all(|it| it.name_any() != *name));
            scenario
                .workers
                .extend(name.map(|name| worker(ObjectMeta { labels: Some(labels), ..metadata_named(&name) })));
        }
        if !scenario.workers.is_empty() {
            return BTreeSet::new();
        }
        let of_calendars = scenario.calendars.iter().flat_map(|it| &it.spec.params).map(|it| &it.param);
        let params = scenario.releases.iter().flat_map(|release| &release.spec.params).chain(of_calendars);
        let names = params.filter(|param| param.name.starts_with("_cluster")).map(|param| param.value.clone());
        let environments = scenario.calendars.iter().flat_map(|calendar| &calendar.spec.environments);
        let names = names.chain(environments.filter_map(|environment| environment.cluster.clone()));
        let names: BTreeSet<_> =
            names.chain(scenario.default_cluster.clone()).filter(|it| is_short_object_name(it)).collect();
        scenario.workers.extend(names.iter().map(|name| worker(metadata_named(name))));
        names
    }
}

/// The names of the releases that have no author, although their calendar has an `approvalPolicy`.
pub fn releases_lacking_an_author(Scenario { releases, calendars, .. }: &Scenario) -> Vec<String> {
    let needs_one = |release: &ReleaseEvent| {
        calendars.iter().any(|calendar| calendar.key() == calendar_of(release) && needs_an_author(&calendar.spec))
    };
    releases
        .iter()
        .filter(|it| it.is_ordinary() && it.authors().next().is_none() && needs_one(it))
        .map(ResourceExt::name_any)
        .collect()
}

/// The API server takes any field in `runDefaults` and `run`, so without this a mistake shows only on the worker.
fn run_field_problems(document: &Document, spec: &ReleaseCalendarSpec) -> Vec<Problem> {
    let mut all = vec![("spec.runDefaults".to_owned(), &spec.run_defaults)];
    for (list, stages) in [("pipelines", &spec.pipelines), ("finally", &spec.finally)] {
        all.extend(stages.iter().enumerate().map(|(index, stage)| (format!("spec.{list}[{index}].run"), &stage.run)));
    }
    let mut problems = Vec::new();
    for (path, settings) in all {
        let mistakes = settings.iter().flat_map(unknown_run_fields);
        problems.extend(mistakes.map(|(field, why)| document.problem(&format!("{path}{field}"), format!("it {why}"))));
    }
    problems
}

/// Also knows the short words that the docs and kubectl use for our kinds.
fn kind_suggestion<'a>(kind: &str, known: impl Iterator<Item = &'a String> + Clone) -> String {
    let full_names = [format!("Release{kind}"), format!("{kind}Event"), format!("{kind}Cluster")];
    let meant = known.clone().find(|known| full_names.iter().any(|name| name.eq_ignore_ascii_case(known)));
    suggestion(meant.map_or(kind, String::as_str), known)
}

fn check_cron_expressions(document: &Document, BackupSchedule { spec, .. }: &BackupSchedule) -> Result<(), Problem> {
    ["backup", "check", "prune"].into_iter().try_for_each(|job| match document.text(&format!("/spec/{job}/schedule")) {
        "" => Ok(()),
        expression => Cron::new(expression, spec.time_zone.as_ref(), [""; 3])
            .map(drop)
            .map_err(|why| document.problem(&format!("spec.{job}.schedule"), why)),
    })
}

fn is_misspelling_of(given: &str, kind: &str) -> bool {
    strsim::damerau_levenshtein(&given.to_lowercase(), &kind.to_lowercase()) <= 1
}

/// Whether `group` is probably a mistake for ours. Other projects have kinds of the same names, which must be ignored.
fn resembles_our_api_group(group: &str) -> bool {
    group.contains("yardmaster")
        || strsim::damerau_levenshtein(group, "yardmaster.dev") <= 3
        || ["fleet.crd.tess.io", "v1alpha1", "v1"].contains(&group)
}

fn deserialize<T: DeserializeOwned>(document: &Document, field: &str, value: Value) -> Result<T, Problem> {
    serde_json::from_value(value).map_err(|error| document.problem(field, error.to_string()))
}

fn metadata_named(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() }
}

fn worker(metadata: ObjectMeta) -> WorkerCluster {
    WorkerCluster { metadata, spec: Default::default(), status: None }
}
