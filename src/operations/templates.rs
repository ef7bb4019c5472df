//! Reading a calendar's templates, if the user has permission to.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;

use super::client::NamespacedClient;
use super::lookup;
use crate::api::{ReleaseCalendar, TemplateKind};
use crate::runtime::text;

pub struct TemplateTexts {
    /// The `resourceVersion` of the object that holds them.
    pub version: Option<String>,
    pub by_key: BTreeMap<String, String>,
}

impl TemplateTexts {
    /// `None` if there are none, or they cannot be read.
    pub async fn read(hub: &NamespacedClient, calendar: &ReleaseCalendar) -> Option<Self> {
        let reference = calendar.spec.template_ref.as_ref()?;
        let (client, namespace) = (&hub.client, reference.namespace.as_ref().or(calendar.metadata.namespace.as_ref())?);
        Some(match reference.kind {
            TemplateKind::ConfigMap => {
                let found = lookup::get::<ConfigMap>(client, namespace, &reference.name).await.ok()??;
                let texts = found.data.clone().into_iter().flatten().chain(decoded(found.binary_data.as_ref()));
                Self { version: found.resource_version(), by_key: texts.collect() }
            }
            TemplateKind::Secret => {
                let found = lookup::get::<Secret>(client, namespace, &reference.name).await.ok()??;
                Self { version: found.resource_version(), by_key: decoded(found.data.as_ref()).collect() }
            }
        })
    }

    /// The stage's key and template.
    pub fn of_stage(&self, name: &str) -> Option<(&String, &String)> {
        self.by_key.get_key_value(name).or_else(|| self.by_key.get_key_value(&format!("{name}.yaml")))
    }
}

fn decoded(data: Option<&BTreeMap<String, ByteString>>) -> impl Iterator<Item = (String, String)> {
    data.into_iter().flatten().filter_map(|(key, bytes)| Some((key.clone(), text::decode(&bytes.0)?)))
}
