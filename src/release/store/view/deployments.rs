//! Reading what is deployed where.

use std::sync::Arc;

use super::View;
use crate::api::{DeploymentRecord, EnvironmentEntry, Pin};
use crate::release::model::dependency::Dependency;
use crate::release::model::series::SeriesKey;
use crate::runtime::object::{Key, Object};

impl<'a> View<'a> {
    pub fn deployment_record(&self, series: &SeriesKey) -> Option<&'a Arc<DeploymentRecord>> {
        self.depend_on(Dependency::DeploymentRecord(series.deployment_record_key()))
            .deployment_records
            .get(&series.deployment_record_key())
    }

    /// The last entry into the environment. What the releases have deployed does not wake the caller.
    pub fn environment_entry(&self, series: &SeriesKey, environment: &str) -> Option<&'a EnvironmentEntry> {
        let key = series.deployment_record_key();
        self.depend_on(Dependency::EnvironmentEntries(key.clone())).deployment_records.get(&key)?.entry(environment)
    }

    /// The pins of the series. What the releases have deployed does not wake the caller.
    pub fn pins(&self, series: &SeriesKey) -> &'a [Pin] {
        let key = series.deployment_record_key();
        let record = self.depend_on(Dependency::EnvironmentEntries(key.clone())).deployment_records.get(&key);
        record.map_or(&[], |record| &record.spec.pins)
    }

    /// See [`DeploymentRecord::releases_in_place`].
    pub fn releases_in_place(&self, series: &SeriesKey) -> impl Iterator<Item = &'a String> + use<'a> {
        let key = series.deployment_record_key();
        let record = self.depend_on(Dependency::EnvironmentEntries(key.clone())).deployment_records.get(&key);
        record.into_iter().flat_map(|record| record.releases_in_place())
    }

    /// Finds a record by scanning the namespace's. This is for an Unpin, whose release may be gone.
    pub fn find_deployment_record(
        &self,
        namespace: &str,
        test: impl Fn(&DeploymentRecord) -> bool,
    ) -> Option<&'a Arc<DeploymentRecord>> {
        let record = self.stores.deployment_records.with_name_prefix(Key::new(namespace, "")).find(|it| test(it))?;
        self.depend_on(Dependency::DeploymentRecord(record.key()));
        Some(record)
    }
}
