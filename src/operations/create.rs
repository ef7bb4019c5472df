//! The manifest of a release that a person starts.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::client::NamespacedClient;
use super::params::last_of_each;
use crate::api::names::{slug, unique_name};
use crate::api::{ReleaseCalendar, ReleaseEvent, ReleaseEventSpec, labels};
use crate::runtime::object::Object;

/// With the suffix that makes it unique, the object name still fits in a label.
const MAX_STEM: usize = 40;

pub struct NewRelease {
    /// What is released, such as a service.
    pub name: String,
    /// If a name is repeated, the last value wins.
    pub params: Vec<(String, String)>,
    pub authors: Vec<String>,
    pub note: Option<String>,
    /// Decides the object name, so that a second request with the same id creates nothing.
    pub id: Option<String>,
}

impl NewRelease {
    pub fn manifest(self, hub: &NamespacedClient, calendar: &ReleaseCalendar, creator: String) -> ReleaseEvent {
        let spec = ReleaseEventSpec {
            calendar: calendar.key().reference_from(&hub.namespace),
            release_name: Some(self.name.clone()),
            params: last_of_each(&self.params),
            requested_by: Some(creator),
            via: hub.via(),
            authors: BTreeSet::from_iter(self.authors).into_iter().collect(),
            note: self.note,
            ..ReleaseEventSpec::default()
        };
        let mut release = ReleaseEvent { metadata: Default::default(), spec, status: None };
        release.metadata.namespace = Some(hub.namespace.clone());
        let stem = Some(slug(&self.name, MAX_STEM)).filter(|stem| !stem.is_empty()).unwrap_or("release".to_owned());
        match self.id {
            Some(id) => {
                release.metadata.name = Some(unique_name(&stem, &[&release.spec.calendar, &self.name, &id]));
                release.annotations_mut().insert(labels::ID.to_owned(), id);
            }
            None => release.metadata.generate_name = Some(format!("{stem}-")),
        }
        release
    }
}
