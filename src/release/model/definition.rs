//! What a release runs: its calendar's stages, params and templates, as they are now or as they were sealed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::template_watches::MAX_PER_NAMESPACE;
use super::templates::{TemplateSource, Templates, keys_for};
use super::validation::{check_concurrent_policy, check_definition, parse_conditions};
use super::wait::{Blocked, Gate, wait_if};
use super::worker_params::{check_locked_params, misspelt_worker_param};
use crate::api::names::Digest;
use crate::api::{
    CalendarDefinition, FollowedDefinition, Param, Reason, ReleaseCalendar, ReleaseCalendarSpec, ReleaseRevision,
    ReleaseRevisionSpec, RunPolicy, Stage, StageGraph, TemplateKind, check_against_inputs, labels, stored_size,
};
use crate::calendar::Timetable;
use crate::condition::Condition;
use crate::release::model::wait::Because;
use crate::runtime::object::Object;
use crate::runtime::object_watch::Lookup;
use crate::template::Template;

/// The size limit of one `ReleaseRevision`, as JSON. By default, etcd takes 1.5 MiB.
pub const MAX_REVISION_BYTES: usize = 1400 << 10;

/// The part of a calendar that sealing fixes, with its templates parsed.
#[derive(Debug)]
pub struct Definition {
    /// The name of the `ReleaseRevision` that stores this content, or would. It is a digest of the content.
    pub name: String,
    pub spec: CalendarDefinition,
    pub graph: StageGraph,
    /// See [`CalendarDefinition::default_params`].
    pub default_params: Vec<Param>,
    /// Each `when`, by its stage.
    conditions: BTreeMap<String, Condition>,
    /// By the name of the stage or rollback.
    templates: BTreeMap<String, Result<Template, Blocked>>,
    /// Gives the time zone and the params of the calendar's `hours`. `None` if the zone is unknown.
    pub local_time_rules: Option<Timetable>,
    /// Why no revision can be stored: the calendar has a mistake, a template is missing or invalid, or the whole is too
    /// large.
    incomplete_because: Option<Blocked>,
    /// The mistake in a calendar param that is meant to choose a worker, if there is one.
    worker_param_error: Option<Blocked>,
}

impl Definition {
    /// The calendar as it is now. `lookup` is `None` if the calendar has no `templateRef`, or that object is not
    /// watched.
    pub fn live(calendar: &ReleaseCalendar, lookup: Option<&Lookup<Arc<Templates>>>) -> Self {
        let ReleaseCalendarSpec {
            pipelines,
            finally,
            environments,
            inputs,
            run_defaults,
            params,
            time_zone,
            mut hours,
            ..
        } = calendar.spec.clone();
        // A definition has the hours only for their params. When the calendar is open is never sealed.
        if hours.iter().all(|window| window.params.is_empty()) {
            hours.clear();
        }
        let rollback_scope = calendar.spec.rollback_scope();
        let mut spec = CalendarDefinition {
            pipelines,
            finally,
            environments,
            inputs,
            run_defaults,
            params,
            rollback_scope,
            time_zone,
            hours,
            ..Default::default()
        };
        let (source, mut templates, mut digests) =
            (usable_templates(calendar, lookup), BTreeMap::new(), BTreeMap::new());
        for name in template_names(&spec) {
            let found = source.clone().and_then(|(source, templates)| match templates.get(&name) {
                Some(found) => found.as_ref().map_err(|error| Reason::TemplateError.because(error)),
                None => Err(Reason::TemplateNotFound
                    .because(format!("{source} has no template for {name}: add the key {name} or {name}.yaml"))),
            });
            digests.extend(found.iter().map(|(template, digest)| (template.name().to_owned(), digest.clone())));
            templates.insert(name, found.map(|(template, _)| template.clone()));
        }
        let is_secret = source.is_ok_and(|(source, _)| source.kind == TemplateKind::Secret);
        let name = revision_name(&json!([spec, digests, is_secret && !digests.is_empty()]));
        let mut size = json!(spec).to_string().len();
        if is_secret {
            spec.secret_templates = digests;
        } else {
            spec.templates =
                templates.values().flatten().map(|it| (it.name().to_owned(), it.source().clone())).collect();
            size += spec.templates.values().map(|text| stored_size(text)).sum::<usize>();
        }

        let invalid = |why| Reason::InvalidCalendar.because(format!("calendar {}: {why}", calendar.key().name));
        let policy_mistake = check_concurrent_policy(calendar.spec.concurrent_policy, &spec).err().map(invalid);
        let mut definition = Self::new(name, spec, templates, invalid);
        let too_large = format!("its stages, params and templates take {size} bytes: shorten them to 1400 KiB");
        definition.incomplete_because = definition
            .incomplete_because
            .or(policy_mistake)
            .or((size > MAX_REVISION_BYTES).then(|| invalid(too_large)));
        let (calendar_params, windows) =
            (definition.spec.params.iter().map(|entry| &entry.param), definition.spec.hours.iter());
        let mistake_in_hours = || definition.misspelt_worker_param(windows.flat_map(|window| &window.params));
        let mistake = definition.misspelt_worker_param(calendar_params).map(|why| format!("spec.params: {why}"));
        definition.worker_param_error =
            mistake.or_else(|| Some(format!("spec.hours: {}", mistake_in_hours()?))).map(invalid);
        definition
    }

    /// The calendar as `revision` stores it, or `None` if the revision holds followed definitions instead. `secret` is
    /// the Secret of the same name, which has the templates if they came from a Secret.
    pub fn sealed(revision: &ReleaseRevision, secret: Option<&Secret>) -> Option<Self> {
        let (name, spec) = (revision.key().name.clone(), revision.spec.calendar.clone()?);
        let from_secret = |key: &String| Some(str::from_utf8(&secret?.data.as_ref()?.get(key)?.0).ok()?.into());
        let template = |key: &String| {
            Some(Template::from_checked_source(key, spec.templates.get(key).cloned().or_else(|| from_secret(key))?))
        };
        let find =
            |stage: &str| keys_for(stage).iter().find_map(template).ok_or_else(|| revision_not_found("Secret", &name));
        let templates = template_names(&spec).into_iter().map(|stage| (stage.clone(), find(&stage))).collect();
        let invalid = |why| Reason::InvalidCalendar.because(format!("ReleaseRevision {name}: {why}"));
        Some(Self::new(name.clone(), spec, templates, invalid))
    }

    /// `invalid` makes the wait for a mistake in `spec`.
    fn new(
        name: String,
        spec: CalendarDefinition,
        templates: BTreeMap<String, Result<Template, Blocked>>,
        invalid: impl Fn(String) -> Blocked,
    ) -> Self {
        let rules =
            ReleaseCalendarSpec { time_zone: spec.time_zone.clone(), hours: spec.hours.clone(), ..Default::default() };
        let parsed = check_definition(&spec)
            .and_then(|()| StageGraph::new(&spec.pipelines))
            .and_then(|graph| Ok((parse_conditions(&spec, &graph)?, graph)));
        let ((conditions, graph), mistake) = match parsed {
            Ok(parsed) => (parsed, None),
            Err(why) => ((BTreeMap::new(), StageGraph::in_listed_order(&spec.pipelines)), Some(invalid(why))),
        };
        let template_error = || template_names(&spec).iter().find_map(|name| templates.get(name)?.clone().err());
        Self {
            incomplete_because: mistake.or_else(template_error),
            default_params: spec.default_params(),
            local_time_rules: Timetable::new(&rules).ok(),
            worker_param_error: None,
            name,
            spec,
            graph,
            conditions,
            templates,
        }
    }

    /// The stages of `pipelines`, each after those that it needs.
    pub fn stages_in_order(&self) -> impl Iterator<Item = &Stage> {
        self.graph.names().filter_map(|name| self.spec.stage(name))
    }

    pub fn condition(&self, stage: &str) -> Option<&Condition> {
        self.conditions.get(stage)
    }

    pub fn has_environments(&self) -> bool {
        !self.spec.environments.is_empty()
    }

    /// See [`CalendarDefinition::has_same_environments`].
    pub fn has_same_environments(&self, other: &Self) -> bool {
        self.name == other.name || self.spec.has_same_environments(&other.spec)
    }

    /// The template for a stage or a rollback.
    pub fn template(&self, name: &str) -> Result<&Template, Blocked> {
        let unknown = || Reason::TemplateNotFound.because(format!("the calendar no longer uses the template {name}"));
        self.templates.get(name).ok_or_else(unknown)?.as_ref().map_err(Blocked::clone)
    }

    /// The templates that have loaded.
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        self.templates.values().flatten()
    }

    /// Open if a release can be sealed with this definition: every template has loaded, and it all fits in a revision.
    pub fn check_complete(&self) -> Gate {
        self.incomplete_because.clone().map_or(Ok(()), Err)
    }

    /// Open if the definition is complete, and none of its params for choosing a worker is misspelt.
    pub fn check_valid(&self) -> Gate {
        self.check_complete()?;
        self.worker_param_error.clone().map_or(Ok(()), Err)
    }

    /// Open if the definition is valid, and a release with these `params` may start with it.
    pub fn check_params(&self, params: &[&Param]) -> Gate {
        self.check_valid()?;
        self.check_params_allowed(params)?;
        self.misspelt_worker_param(params.iter().copied()).map_or(Ok(()), |why| Err(Reason::InvalidParams.because(why)))
    }

    /// Open if a release may set these `params`: none is locked, and they fit the calendar's inputs.
    pub fn check_params_allowed(&self, params: &[&Param]) -> Gate {
        check_locked_params(params, &self.spec)?;
        let undeclared_instruction = params.iter().find(|param| self.has_environments() && param.name.starts_with('_'));
        match (&self.spec.inputs, undeclared_instruction) {
            (Some(inputs), _) => check_against_inputs(inputs, params),
            (None, Some(Param { name, .. })) => Err(format!(
                "the calendar has environments, so a release may set param {name} only if its inputs declare it: \
                 remove it"
            )),
            (None, None) => Ok(()),
        }
        .map_err(|why| Reason::InvalidParams.because(why))
    }

    /// Describes the first of `params` that is meant to choose a worker, but is misspelt.
    pub fn misspelt_worker_param<'p>(&self, params: impl IntoIterator<Item = &'p Param>) -> Option<String> {
        misspelt_worker_param(params, &self.spec, &Vec::from_iter(self.templates()))
    }

    /// Whether both have the same `LeaderOnly` stages in the same order. Only then can their releases share a group.
    pub fn has_same_shared_stages(&self, other: &Self) -> bool {
        fn names(definition: &Definition) -> impl Iterator<Item = &String> {
            let shared = definition.spec.pipelines.iter().filter(|stage| stage.run_policy == RunPolicy::LeaderOnly);
            shared.map(|stage| &stage.name)
        }
        names(self).eq(names(other))
    }

    /// The objects that store the definition: its revision, and a Secret if the templates come from one.
    pub fn objects(&self, hub_namespace: &str) -> (ReleaseRevision, Option<Secret>) {
        let spec = ReleaseRevisionSpec { calendar: Some(self.spec.clone()), followers: Vec::new() };
        let secret = (!self.spec.secret_templates.is_empty()).then(|| {
            let text = |template: &Template| k8s_openapi::ByteString(template.source().as_bytes().to_vec());
            let data = self.templates().map(|template| (template.name().to_owned(), text(template))).collect();
            let mut secret = Secret { data: Some(data), immutable: Some(true), ..Secret::default() };
            (secret.metadata.namespace, secret.metadata.name) =
                (Some(hub_namespace.to_owned()), Some(self.name.clone()));
            secret.metadata.labels = Some([(labels::REVISION.to_owned(), "true".to_owned())].into());
            secret
        });
        (revision(hub_namespace, &self.name, spec), secret)
    }
}

/// The revision that stores the followed Pipelines, Tasks and StepActions that an approval covers.
pub fn revision_of_followers(
    hub_namespace: &str,
    followers: Vec<FollowedDefinition>,
) -> Result<ReleaseRevision, Blocked> {
    let size: usize = followers.iter().map(|it| stored_size(&it.content) + it.id.name.len() + 128).sum();
    wait_if(size > MAX_REVISION_BYTES, || {
        Reason::Followers.because(format!(
            "the followed Pipelines, Tasks and StepActions that one approval covers take {size} bytes: shorten them to \
             1400 KiB, or add a gate between the stages"
        ))
    })?;
    Ok(revision(hub_namespace, &revision_name(&json!(followers)), ReleaseRevisionSpec { calendar: None, followers }))
}

/// A revision from the archive, under the name that its content calls for. Whoever can write to the bucket could
/// otherwise put other content under the name of a revision that releases will come to need.
pub fn revision_from_archive(hub_namespace: &str, spec: ReleaseRevisionSpec) -> ReleaseRevision {
    let content = match spec.calendar.clone() {
        Some(mut calendar) => {
            let templates = std::mem::take(&mut calendar.templates).into_iter();
            let digests = BTreeMap::from_iter(templates.map(|(key, text)| (key, Digest::of(&[&text]))));
            json!([calendar, digests, false])
        }
        None => json!(spec.followers),
    };
    let followers = if spec.calendar.is_some() { Vec::new() } else { spec.followers };
    revision(hub_namespace, &revision_name(&content), ReleaseRevisionSpec { followers, ..spec })
}

/// The wait for a revision that has been lost. `kind` is what is missing: the `ReleaseRevision` or its `Secret`.
pub fn revision_not_found(kind: &str, name: &str) -> Blocked {
    Reason::RevisionNotFound.because(format!("the hub's namespace has no {kind} {name}: restore it from a snapshot"))
}

/// The templates that the calendar's `templateRef` names, if they have loaded and its namespace may use them.
pub fn usable_templates<'a>(
    calendar: &ReleaseCalendar,
    lookup: Option<&'a Lookup<Arc<Templates>>>,
) -> Result<(TemplateSource, &'a Templates), Blocked> {
    let not_found = |message: String| Reason::TemplateNotFound.because(message);
    let source = TemplateSource::of(calendar)
        .ok_or_else(|| not_found("a template is needed: set the calendar's templateRef".to_owned()))?;
    let is_in_another_namespace = calendar.key().namespace != source.key.namespace;
    let too_many = || {
        not_found(format!("the calendars of one namespace may use {MAX_PER_NAMESPACE} template objects: merge some"))
    };
    match lookup.ok_or_else(too_many)? {
        Lookup::Found(templates) if templates.is_shared || !is_in_another_namespace => Ok((source, templates)),
        Lookup::Loading => Err(Blocked::Undetermined),
        Lookup::Unreadable(error) => Err(not_found(format!("the hub cannot read {source}: {error}"))),
        // "Missing" and "not shared" get the same message, so that a tenant cannot probe for another's objects.
        _ if is_in_another_namespace => {
            Err(not_found(format!("{source} does not exist, or is not labelled yardmaster.dev/shared: \"true\"")))
        }
        _ => Err(not_found(format!("{source} does not exist: create it, or correct the calendar's templateRef"))),
    }
}
fn revision(hub_namespace: &str, name: &str, spec: ReleaseRevisionSpec) -> ReleaseRevision {
    let mut revision = ReleaseRevision::new(name, spec);
    revision.metadata.namespace = Some(hub_namespace.to_owned());
    revision
}

/// A digest of 128 bits, so that nobody can craft two contents that share a name.
fn revision_name(content: &serde_json::Value) -> String {
    format!("revision-{:.32}", Digest::of(&[&content.to_string()]))
}

/// The templates that the stages and their rollbacks need, each once, in the order of the stages.
fn template_names(spec: &CalendarDefinition) -> Vec<String> {
    let stages = spec.all_stages();
    let names = stages.flat_map(|stage| [stage.template_name(), stage.rollback.as_ref()]);
    let mut seen = BTreeSet::new();
    names.flatten().filter(|name| seen.insert(*name)).cloned().collect()
}
