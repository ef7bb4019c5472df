//! Label and field selectors.

/// Which objects of a collection a list or watch covers. The server does the filtering.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    pub(super) labels: Option<String>,
    pub(super) fields: Option<String>,
}

impl Selector {
    pub fn labels(selector: impl Into<String>) -> Self {
        Self { labels: Some(selector.into()), fields: None }
    }

    pub fn and_labels(self, selector: &str) -> Self {
        let all = Vec::from_iter(self.labels.as_deref().into_iter().chain([selector]).filter(|it| !it.is_empty()));
        Self { labels: Some(all.join(",")), ..self }
    }

    pub fn and_fields(self, selector: impl Into<String>) -> Self {
        Self { fields: Some(selector.into()), ..self }
    }

    pub fn name(name: &str) -> Self {
        Self { labels: None, fields: Some(format!("metadata.name={name}")) }
    }

    /// Narrows the label selector to the object called `name`.
    pub fn named(self, name: &str) -> Self {
        Self { labels: self.labels, ..Self::name(name) }
    }
}
